"""Decides when a guard table is worth a snapshot (see guard_snapshot.py), and when to take another."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from firesteel.errors import CompilerError, report_fault
from firesteel.guards.table import Check, GuardTable
from firesteel.platform import current_platform
from firesteel.report.counters import count
from firesteel.runtime.polyfills.stdlib import is_only_thread
from firesteel.support.interrupts import synchronous
from firesteel.support.tested import Shortcut, is_tested

FIRST_WAIT, LONGEST_WAIT = 32, 4096  # calls. Taking a snapshot costs about as much as a hundred of the whole table
MOST_ERRORS = 4  # in a row

_one_at_a_time = threading.Lock()
current_platform().register_at_fork(after_in_child=_one_at_a_time._at_fork_reinit)  # type: ignore[attr-defined]


class Checker:
    """Passes to `install` the quickest check that is right, whenever that changes."""

    def __init__(self, table: GuardTable, constants: tuple[Any, ...], install: Callable[[Check], None]) -> None:
        self._table, self._constants, self._install = table, constants, install
        self._whole = table.load(constants)
        self._wait = self._calls_left = FIRST_WAIT
        self._stamps: dict[int, object] = {}
        self._restless: set[int] = set()
        self._errors = 0
        install(self._counting)

    def _counting(self, *inputs: Any) -> tuple[Any, ...] | None:
        if (answer := self._whole(*inputs)) is not None:
            self._calls_left -= 1
            if self._calls_left <= 0 and not _one_at_a_time.locked():
                with _one_at_a_time:
                    self._wait = self._calls_left = min(2 * self._wait, LONGEST_WAIT)
                    self._shorten(inputs)
        return answer

    def _stale(self, *inputs: Any) -> tuple[Any, ...] | None:
        count("guard_snapshots_stale")
        self._install(self._counting)
        return self._whole(*inputs)

    def _shorten(self, inputs: tuple[Any, ...]) -> None:
        from firesteel.guards.snapshot import GuardFails

        try:
            check = self._shortened(inputs)
        except GuardFails:
            return
        except synchronous(Exception) as error:
            # What another thread changes under a rule can make it raise, though hardly time after time.
            self._errors += 1
            if self._errors >= MOST_ERRORS or is_only_thread():
                self._install(self._whole)
                fault = CompilerError(f"firesteel failed to take a snapshot of guards: {error!r}")
                fault.__cause__ = error
                count("faults")
                report_fault(fault, "All of them are checked on each call instead.")
            return
        self._errors = 0
        self._install(check or self._whole)

    def _shortened(self, inputs: tuple[Any, ...]) -> Check | None:
        """None where objects may not be laid out as a snapshot expects."""
        from firesteel.guards.snapshot import Snapshot
        from firesteel.guards.watch import dict_versions_if_usable

        versions = is_tested(Shortcut.GUARD_SNAPSHOTS) and dict_versions_if_usable(self._table.library())
        if not versions:
            return None
        snapshot = Snapshot(self._table.rows, self._constants, inputs, self._restless, versions)
        changed = {at for at, stamp in snapshot.stamps.items() if self._stamps.get(at, stamp) != stamp}
        self._stamps = snapshot.stamps
        if changed and len(changed) <= max(len(self._stamps) // 4, 2):  # more is a new state, as after `eval()`
            self._restless |= changed
            snapshot = Snapshot(self._table.rows, self._constants, inputs, self._restless, versions)
        rows, constants = snapshot.shortened()
        count("guard_snapshots")
        return self._table._replace(rows=rows).load(constants, self._stale)
