"""What is still unchecked about a segment, and hence which code serves its calls and whether it may be stored.

A pending check takes the place of the code that it checks. Once none is pending, nothing refers to this state, and a
call pays nothing for it.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable
from typing import Any

from firesteel.errors import FiresteelError, report_fault
from firesteel.runtime.artifact import Run
from firesteel.runtime.cache.segment_cache import CacheEntry
from firesteel.runtime.segment import Segment

MOST_ATTEMPTS = 8  # calls that a check may take without a verdict, before it is waived


class CheckKind(enum.Enum):
    PYTHON = enum.auto()  # the whole segment, against the user's real Python
    FORWARD = enum.auto()  # the compiled graph, against the captured one
    BACKWARD = enum.auto()  # the backward graphs, against the operators that eager autograd would call


class VerificationState:
    """With `repeats`, a check that has passed stays pending, as `verify="always"` asks."""

    def __init__(self, segment: Segment, entry: CacheEntry | None, *, repeats: bool) -> None:
        self._segment = segment
        self._entry = entry
        self.repeats = repeats
        self._segment_code = self._installed = segment.run
        self._graph_code = segment.graph.run if segment.graph else None  # its fallback, once it has failed
        self.pending: dict[CheckKind, Callable[..., Any]] = {}  # each with the function that serves calls meanwhile
        self.attempts: Counter[CheckKind] = Counter()
        self.unverified_backward: tuple[str, ...] = ()  # which a process that loads the segment must still check
        self._stored_with: tuple[str, ...] | None = None

    def passed(self, *checks: CheckKind) -> None:
        if CheckKind.BACKWARD in checks:
            self.unverified_backward = ()
        if not self.repeats:
            self.waive(*checks)

    def waive(self, *checks: CheckKind) -> None:
        for check in checks:
            self.pending.pop(check, None)
        self.apply()

    def graph_failed(self, fault: FiresteelError, fallback: Run) -> None:
        """Put the captured graph in the place of the compiled code, and report the first fault only."""
        is_first = self._graph_code is not fallback
        if self._entry:
            self._entry.discard()
        self._graph_code = fallback
        self.waive(*CheckKind)
        if is_first:
            report_fault(fault)

    def capture_failed(self, fault: FiresteelError) -> None:
        self._segment.withdraw()
        report_fault(fault)

    def apply(self) -> None:
        """Install the code that is to serve calls now, and store the segment if only backward checks remain."""
        segment = self._segment
        if segment.run is self._installed:  # and not withdrawn
            segment.run = self._installed = self.pending.get(CheckKind.PYTHON, self._segment_code)
        installed = None
        while (serve := self._graph_server()) is not installed:  # another thread may report a failure meanwhile
            segment.namespace["graph"] = installed = serve
        is_verified = CheckKind.PYTHON not in self.pending and CheckKind.FORWARD not in self.pending
        if self._entry and is_verified and self._stored_with != (unverified := self.unverified_backward):
            self._entry.store(unverified)
            self._stored_with = unverified

    def _graph_server(self) -> Run | None:
        return self.pending.get(CheckKind.FORWARD) or self.pending.get(CheckKind.BACKWARD) or self._graph_code

    def run_graph_unchecked(self, *inputs: Any) -> tuple[Any, ...]:
        self.apply()  # in case an interrupt cut the last transition short
        assert self._graph_code is not None
        return self._graph_code(*inputs)
