"""Shortens a guard table that keeps passing.

Nearly all its rows are about a model that does not change, and chase pointers through a cold cache to find that out.
A snapshot lists the words of memory that decide those rows. Comparing them takes the rows' place, and if any word
differs, the whole table runs again.
"""

from __future__ import annotations

import itertools
import types
from array import array
from typing import Any, NamedTuple

import torch

from firesteel.guards.table import GIVES_RESULT, MEANINGS, Opcode, TableRow, decode, encode
from firesteel.guards.watch import RULES, Watcher, WatchList, is_inert
from firesteel.torch_api.unsafe import DictVersions

ROOT_TYPES = (torch.nn.Module, types.FunctionType, types.ModuleType, type)


class GuardFails(Exception):
    """Another thread has changed something since the table passed."""


class _RunRow(NamedTuple):
    row: TableRow
    result: int | None  # its register
    is_settled: bool  # watched words decide it


class Snapshot:
    """Runs the rows in Python, and learns which of them are *settled* by words of memory.

    `volatile` are the registers of dicts and roots that have differed from one snapshot to the next.
    """

    def __init__(
        self,
        rows: bytes,
        constants: tuple[Any, ...],
        inputs: tuple[Any, ...],
        volatile: set[int],
        versions: DictVersions,
    ) -> None:
        self.stamps: dict[int, object] = {}  # by register: each root's address, and each watched dict's version
        self._values = list(constants)  # the registers
        self._constant_count = len(constants)
        self._input_count = len(inputs)
        self._known = set(range(len(constants)))
        self._roots = {0: WatchList()}  # by register; the first constant stands for them all
        self._volatile = volatile
        self._avoided = {id(constants[at]) for at in volatile if at < len(constants)}
        self._watcher = Watcher(self._avoided, versions)
        self._watcher.lists.update(dict.fromkeys(map(id, constants), self._roots[0]))
        for each in inputs:
            self._add_unknown(each)
        self._rows = [self._run(row) for row in decode(rows)]
        for at in self._known:
            if (version := self._watcher.versions.get(id(self._values[at]))) is not None:
                self.stamps[at] = version

    def _run(self, row: TableRow) -> _RunRow:
        operands = [self._values[at] for at in row.operands]
        result = len(self._values) if row.opcode in GIVES_RESULT else None
        if result in self._volatile:
            self._avoided.add(id(MEANINGS[row.opcode](row.number, *operands)))
        # Words are read before the row runs, so that a write in between shows.
        is_settled = self._known.issuperset(row.operands) and RULES[row.opcode](self._watcher, *operands)
        outcome = MEANINGS[row.opcode](row.number, *operands)
        if result is None:
            if not outcome:
                raise GuardFails
        elif is_settled:
            if row.opcode is not Opcode.PACK and not is_inert(outcome):
                self._watcher.adopt(outcome, operands)
            self._known.add(result)
            self._values.append(outcome)
        else:
            self._add_unknown(outcome)
        return _RunRow(row, result, is_settled)

    def _add_unknown(self, value: object) -> None:
        """An object that usually lasts becomes a root: each call finds it anew, and compares its address."""
        register = len(self._values)
        self._values.append(value)
        if issubclass(type(value), ROOT_TYPES) and register not in self._volatile:
            self._roots[register] = WatchList()
            self.stamps[register] = id(value)
            self._watcher.lists.setdefault(id(value), self._roots[register])
            if self._watcher.identify(value, value):
                self._known.add(register)

    def shortened(self) -> tuple[bytes, tuple[Any, ...]]:
        """Return the rows that are left, with one to check each root's words, and their constants. They own no root."""
        live, folded = self._live_rows()
        constants = [*[self._values[at] for at in folded], *map(self._packed, self._roots), self._watcher.held]
        snapshots = {root: len(folded) + at for at, root in enumerate(self._roots)}
        renumbered = {register: at for at, register in enumerate(folded)}
        free = itertools.count(len(constants))
        rows = []

        def define(register: int) -> None:
            renumbered[register] = next(free)

        def check_if_root(register: int) -> None:
            if watched := self._roots.get(register):
                operands = (snapshots[register], renumbered[register])
                rows.append(TableRow(Opcode.SNAPSHOT, operands, len(watched.registers)))
                for each in watched.registers:
                    define(each)

        inputs = range(self._constant_count, self._constant_count + self._input_count)
        for register in inputs:
            define(register)
        for register in (0, *inputs):
            check_if_root(register)
        for row, result, _ in live:
            rows.append(row._replace(operands=tuple([renumbered[at] for at in row.operands])))
            if result is not None:
                define(result)
                check_if_root(result)
        return encode(rows), tuple(constants)

    def _live_rows(self) -> tuple[list[_RunRow], list[int]]:
        """Drop the settled rows. Return the others, and the registers that are constants from now on.

        A settled result that is still needed is folded if it is inert, and otherwise comes from its root's snapshot.
        """
        *others, last = self._rows
        needed = {*self._roots, *last.row.operands}
        live = [last]
        folded = list(range(self._constant_count))
        for run in reversed(others):
            if run.is_settled and run.result not in needed:
                continue
            if run.is_settled and run.result is not None:
                value = self._values[run.result]
                if is_inert(value):
                    folded.append(run.result)
                    continue
                if _outlives_its_row(run.row, value):
                    self._watcher.lists[id(value)].registers.append(run.result)
                    continue
            live.append(run)
            needed.update(run.row.operands)
        return live[::-1], folded

    def _packed(self, root: int) -> bytes:
        """Pack the root's address, those of the objects that it gives, each word's address and value, and a 0."""
        watched = self._roots[root]
        addresses = [id(self._values[at]) for at in (root, *watched.registers)]
        return array("Q", [*addresses, *itertools.chain.from_iterable(watched.words.items()), 0]).tobytes()


def _outlives_its_row(row: TableRow, value: object) -> bool:
    """Whether a settled result belongs to what it was read from, and was not made by the row."""
    return row.opcode not in (Opcode.PACK, Opcode.TUPLE) and type(value) is not types.MappingProxyType
