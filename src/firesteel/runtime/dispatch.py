"""Finds the segment that applies to a call or to an exit, and has one compiled when none does."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from firesteel.errors import CompilerError, FiresteelWarning, GraphBreakError, RecompileLimitError, report_fault
from firesteel.lines import format_stack
from firesteel.options import Options
from firesteel.report.counters import count
from firesteel.report.logs import log
from firesteel.runtime.segment import Action, GuardNote, Place, Record, Segment
from firesteel.runtime.trampoline import Trampoline

MANY_SITES, LONG_CHAIN = 48, 96  # past either, a segment is no longer given frames whose places repeat
MOST_BORROWED = 32
OUR_OWN_MISTAKES = (NameError, AttributeError, KeyError, TypeError)  # operators fail on data in other ways

_compile_lock = threading.RLock()
_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
os.register_at_fork(after_in_child=_compile_lock._at_fork_reinit)  # type: ignore[attr-defined]


@dataclass
class Site:
    """Where segments start: at the call itself, or with a chain of frames at given places."""

    chain: tuple[Place, ...]
    segments: tuple[Segment, ...] = ()  # newest first; replaced whole, so that readers need no lock
    compiled: int = 0
    history: dict[str, Any] = field(default_factory=dict)  # the sizes and numbers that compiles have seen
    failures: Counter[str] = field(default_factory=Counter)  # the guards that led to recompiles


class Compiler(Protocol):
    """The stages, which are imported only when one of these is called."""

    def capture(self, site: Site, inputs: tuple[Any, ...]) -> Segment:
        """Compile the stretch that starts at `site`. `inputs` are the arguments of the segment."""

    def finish(self, place: Place, frame: Record) -> Any:
        """Have CPython run a frame to its end."""

    def catch(self, place: Place, frame: Record, error: BaseException) -> tuple[int, int | None]:
        """The frame's line, and the index of its handler, for which its stack is made ready."""

    def report_break(self, text: str) -> None: ...


class Dispatcher:
    """The compiled code of one function or module. It holds no reference to that."""

    def __init__(self, name: str, family: int, options: Options, compiler: Callable[[], Compiler]) -> None:
        self.name, self.options = name, options
        self.family = family  # the same for closures of one code, and for instances of one class
        self._new_compiler = compiler
        self.reset()
        with _compile_lock:
            _dispatchers.add(self)

    def reset(self) -> None:
        self.compiler = self._new_compiler()
        self.entry = Site(())
        self.sites: dict[tuple[Place, ...], Site] = {(): self.entry}
        self._warned = False

    def call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        misses = ()
        for segment in self.entry.segments:
            outcome = segment.run(target, args, kwargs)
            if type(outcome) is tuple and len(outcome) == 1:
                return outcome[0]
            if type(outcome) is not int:
                break
            misses += ((segment, outcome),)  # type: ignore[assignment]
        else:
            segment, outcome = self._on_miss(self.entry, (target, args, kwargs), misses)
        if not self._made_progress(segment, outcome):
            return target(*args, **kwargs)
        return outcome[0] if len(outcome) == 1 else Trampoline(self).run(segment, outcome)

    def resume(self, places: list[Place], frames: list[Record]) -> tuple[Segment | None, Any, int]:
        """Run the next segment. Gives it (None to leave the frames to CPython), its outcome and its frame count."""
        site = self.sites.get(tuple(places)) or self._site_for(places)
        given = frames[-len(site.chain) :]
        misses = []
        for segment in site.segments:
            outcome = segment.run(given)
            if type(outcome) is not int:
                break
            misses.append((segment, outcome))
        else:
            segment, outcome = self._on_miss(site, (given,), misses)
        return segment if self._made_progress(segment, outcome) else None, outcome, len(given)

    def report_late_break(self, text: str) -> None:
        if self.options.fullgraph:
            raise GraphBreakError(text)
        self.compiler.report_break(text)

    def _made_progress(self, segment: Segment | None, outcome: Any) -> bool:
        if segment is None:
            return False
        if type(outcome) is tuple:
            return segment.exit is None or segment.exit.action is not Action.EAGER
        # The graph failed and changed nothing. Plain Python will raise at the user's line, after the right effects.
        count("reruns")
        log("perf_hints", lambda: f"{self.name}: a graph raised {outcome!r}, so its stretch is run again eagerly")
        if isinstance(outcome, OUR_OWN_MISTAKES):
            fault = CompilerError(f"The code compiled for {self.name} failed: {outcome!r}")
            fault.__cause__ = outcome
            segment.run = lambda *inputs: 0
            report_fault(fault)
        return False

    def _site_for(self, places: list[Place]) -> Site:
        """Recursion would make a new chain at every depth, so its outer frames are kept out of the segment's sight."""
        crowded = len(self.sites) > MANY_SITES or len(places) > LONG_CHAIN
        start, seen = len(places) - 1, {places[-1]}
        while start and places[start - 1].code is not places[start].code:
            if crowded and places[start - 1] in seen:
                break
            start -= 1
            seen.add(places[start])
        chain = tuple(places[start:])
        return self.sites.get(chain) or self.sites.setdefault(chain, Site(chain))

    def _on_miss(self, site: Site, inputs: tuple[Any, ...], misses: Sequence[tuple[Segment, int]]) -> tuple[Any, Any]:
        tried = {segment for segment, _ in misses}
        failed = misses[0][0].guards.get(misses[0][1]) if misses else None
        for _ in range(3):  # another thread may change what a new segment assumes before it runs
            with _compile_lock:
                candidates = [segment for segment in self._candidates(site) if segment not in tried][:MOST_BORROWED]
            for segment in candidates:
                if type(outcome := segment.run(*inputs)) is not int:
                    return self._keep(site, segment), outcome
                tried.add(segment)
            with _compile_lock:
                if any(segment not in tried for segment in site.segments):
                    continue  # another thread has compiled one meanwhile
                if not self._may_compile(site, failed):
                    return None, None
                segment = self._keep(site, self.compiler.capture(site, inputs))
                site.compiled += 1
            if type(outcome := segment.run(*inputs)) is not int:
                return segment, outcome
            tried.add(segment)
            failed = segment.guards.get(outcome)
        if threading.active_count() == 1:
            report_fault(CompilerError(f"A guard of {self.name} fails as soon as it is made: {failed}"))
        return None, None

    def _candidates(self, site: Site) -> Iterator[Segment]:
        """Guards alone decide whether a segment applies, so one compiled for a sibling is as good as our own."""
        yield from site.segments
        siblings = [other for other in _dispatchers if other.family == self.family and other.options == self.options]
        theirs = [other.sites[site.chain] for other in siblings if other is not self and site.chain in other.sites]
        yield from {segment: None for other in theirs for segment in other.segments if segment.guards}

    def _keep(self, site: Site, segment: Segment) -> Segment:
        with _compile_lock:
            if segment not in site.segments:
                # One that only leaves everything to CPython must not hide those that are compiled.
                site.segments = (segment, *site.segments) if segment.guards else (*site.segments, segment)
        return segment

    def _may_compile(self, site: Site, failed: GuardNote | None) -> bool:
        alive = tuple(segment for segment in site.segments if not segment.is_dead)
        site.compiled -= len(site.segments) - len(alive)
        site.segments = alive
        if failed is not None and not self._warned:
            site.failures[f"{failed.text}\n{format_stack(failed.cause[-1:])}".rstrip()] += 1
        if site.compiled < self.options.recompile_limit:
            if site.compiled:
                count("recompiles")
                log("recompiles", lambda: f"Recompiling {self.name}, because this guard failed: {failed}")
            return True
        culprit = site.failures.most_common(1)[0][0] if site.failures else "none"
        text = f"{self.name} has reached recompile_limit={self.options.recompile_limit}."
        text += f" The guard that keeps failing: {culprit}"
        if self.options.fullgraph:
            raise RecompileLimitError(text)
        if not self._warned:
            self._warned = True
            warnings.warn(f"{text}\nNew variants run eagerly.", FiresteelWarning, stacklevel=5)
        return False


def reset_all() -> None:
    with _compile_lock:
        for dispatcher in _dispatchers:
            dispatcher.reset()
