"""Decides when a guard table is worth a snapshot, and when to take another."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from firesteel.errors import CompilerError, report_fault
from firesteel.guards.table import GuardFails, GuardTable, TableCheck
from firesteel.platform import Library, unlock_after_fork
from firesteel.process.collector import without_collector
from firesteel.process.shield import is_only_thread
from firesteel.report.counters import count
from firesteel.support.interrupts import synchronous
from firesteel.torch_api import unsafe
from firesteel.torch_api.tracing import transforms_active

# In calls. Taking a snapshot costs about as much as a hundred runs of the whole table.
FIRST_WAIT = 32
LONGEST_WAIT = 4096
MOST_ERRORS = 4  # in a row

_one_at_a_time = threading.Lock()
unlock_after_fork(_one_at_a_time)


class Checker:
    """Passes to `install` the quickest check that is right, whenever that changes."""

    def __init__(self, table: GuardTable, constants: tuple[Any, ...], install: Callable[[TableCheck], None]) -> None:
        self._table = table
        self._constants = constants
        self._install = install
        self._whole_table = table.load(constants)
        self._wait = self._calls_left = FIRST_WAIT
        self._stamps: dict[int, object] = {}  # of the last snapshot
        self._volatile: set[int] = set()
        self._errors = 0
        install(self._check_and_count)

    def _check_and_count(self, *inputs: Any) -> tuple[Any, ...] | None:
        if (answer := self._whole_table(*inputs)) is not None:
            self._calls_left -= 1
            if self._calls_left <= 0 and not _one_at_a_time.locked():
                with _one_at_a_time:
                    self._wait = self._calls_left = min(2 * self._wait, LONGEST_WAIT)
                    self._try_snapshot(inputs)
        return answer

    def _when_stale(self, *inputs: Any) -> tuple[Any, ...] | None:
        count("guard_snapshots_stale")
        self._install(self._check_and_count)
        return self._whole_table(*inputs)

    def _try_snapshot(self, inputs: tuple[Any, ...]) -> None:
        if transforms_active():  # tensors are then wrappers, with no storage of their own to read
            return
        try:
            check = without_collector(lambda: self._take_snapshot(inputs))  # its many objects soon die
        except GuardFails:
            return
        except synchronous(Exception) as error:
            # What another thread changes under a rule can make it raise, though hardly time after time.
            self._errors += 1
            if self._errors >= MOST_ERRORS or is_only_thread():
                self._install(self._whole_table)
                fault = CompilerError(f"firesteel failed to take a snapshot of guards: {error!r}")
                fault.__cause__ = error
                count("faults")
                report_fault(fault, "All of them are checked on each call instead.")
            return
        self._errors = 0
        self._install(check)

    def _take_snapshot(self, inputs: tuple[Any, ...]) -> TableCheck:
        """Return the shortened table, or the whole one where objects may not be laid out as a snapshot expects."""
        from firesteel.guards.snapshot import Snapshot

        if not (unsafe.can_watch_objects() and (versions := _dict_versions(self._table.library()))):
            return self._whole_table
        snapshot = Snapshot(self._table.rows, self._constants, inputs, self._volatile, versions)
        changed = {at for at, stamp in snapshot.stamps.items() if self._stamps.get(at, stamp) != stamp}
        self._stamps = snapshot.stamps
        if changed and len(changed) <= max(len(self._stamps) // 4, 2):  # more is a new state, as after `eval()`
            self._volatile |= changed
            snapshot = Snapshot(self._table.rows, self._constants, inputs, self._volatile, versions)
        rows, constants = snapshot.shortened()
        count("guard_snapshots")
        return self._table._replace(rows=rows).load(constants, self._when_stale)


@functools.cache
def _dict_versions(loop: Library) -> unsafe.DictVersions | None:
    return unsafe.dict_versions(lambda number: loop.address(f"unwatch_{number}"), loop)
