"""What the compiler has done in this process, and how long each phase took."""

from __future__ import annotations

import atexit
import csv
import functools
import io
import logging
import sys
import time
from collections import Counter, defaultdict
from contextlib import AbstractContextManager
from contextvars import ContextVar

from firesteel.errors import OptionError
from firesteel.report.journal import Span, compile_context, journals
from firesteel.report.logs import log

counts: Counter[str] = Counter()
durations: defaultdict[str, list[float]] = defaultdict(list)
_phases: ContextVar[tuple[str, ...]] = ContextVar("firesteel_phases", default=())  # being timed, outermost first
_logger = functools.cache(logging.getLogger)  # which takes a lock that an interrupt could leave held


def count(event: str, times: int = 1) -> None:
    counts[event] += times


class timed(AbstractContextManager[None]):
    """Times one run of a phase, and reports it on `logger`: by default, that of the module that runs it."""

    def __init__(self, phase: str, logger: str = "") -> None:
        self.phase = phase
        self.logger = _logger(logger or sys._getframe(1).f_globals.get("__name__", __name__))

    def __enter__(self) -> None:
        self.logger.debug("%s starts", self.phase)
        self.outer = _phases.get()
        _set_phases((*self.outer, self.phase))
        self.start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        seconds = time.perf_counter() - self.start
        _set_phases(self.outer)
        durations[self.phase].append(seconds)
        for journal in journals:
            journal.spans.append(Span(self.phase, self.start, seconds, len(self.outer)))
        self.logger.info("%s took %.1f ms", self.phase, seconds * 1e3)


def _set_phases(phases: tuple[str, ...]) -> None:
    _phases.set(phases)
    if context := compile_context.get():
        context.phase = "".join(phases[-1:])


def stats() -> Counter[str]:
    """Return a snapshot of the event counts. One that has not happened reads as 0, and snapshots subtract."""
    return Counter(dict(counts))


def compile_times(format: str = "text", aggregate: bool = True) -> str:
    """Tabulate the seconds spent in each phase, as "text" or "csv": summed, or one row for each run of it.

    A phase that runs inside another counts in both.
    """
    if format not in ("text", "csv"):
        raise OptionError(f"format must be 'text' or 'csv', not {format!r}")
    rows = [
        (phase, len(runs), f"{sum(runs):.6f}")
        for phase, all_runs in list(durations.items())
        for runs in ([all_runs] if aggregate else [[run] for run in all_runs])
    ]
    table = [("phase", "runs", "seconds"), *rows]
    if format == "csv":
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(table)
        return text.getvalue()
    width = max(len(phase) for phase, _, _ in table)
    return "\n".join(f"{phase:{width}}  {runs:>5}  {seconds:>10}" for phase, runs, seconds in table)


def clear() -> None:
    counts.clear()
    durations.clear()


atexit.register(log, "compile_times", compile_times)
