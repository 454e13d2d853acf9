"""Shortens a guard table that keeps passing.

Nearly all its rows are about a model that does not change, and chase pointers through a cold cache to find that out.
A snapshot lists the words of memory that decide those rows. Comparing them takes the rows' place, and if any word
differs, the whole table runs again.
"""

from __future__ import annotations

import types
from array import array
from collections.abc import Callable
from typing import Any

import torch

from firesteel.guards.dict_versions import Versions
from firesteel.guards.table import GIVES_RESULT, Row, Step, decode, encode
from firesteel.guards.watch import RULES, Watch, Watcher, is_plain

ROOTS = torch.nn.Module, types.FunctionType, types.ModuleType, type

# What `guards/native.py` does natively.
MEANINGS: dict[Step, Callable[..., Any]] = {
    Step.CONTAINS: lambda n, a, b: (b in a) == n,
    Step.ITEM: lambda n, a, b: a[b],
    Step.TYPE_IS: lambda n, a, b: type(a) is b,
    Step.TRUTH: lambda n, a: bool(a) == n,
    Step.EQUALS: lambda n, a, b: a == b,
    Step.ATTRIBUTE: lambda n, a, b: getattr(a, b),
    Step.IS: lambda n, a, b: (a is b) == n,
    Step.LENGTH: lambda n, a: len(a) == n,
    Step.LONGER: lambda n, a: len(a) > n,
    Step.CALL: lambda n, a, *arguments: a(*arguments),
    Step.TUPLE: lambda n, a: tuple(a),
    Step.PACK: lambda n, *items: items,
}


class GuardFails(Exception):
    """Another thread has changed something since the table passed."""


class Snapshot:
    """Runs the rows in Python, and learns which are *settled* by words of memory.

    `restless` are the registers of dicts and roots that have differed from one snapshot to the next.
    """

    def __init__(
        self, rows: bytes, constants: tuple[Any, ...], inputs: tuple[Any, ...], restless: set[int], versions: Versions
    ) -> None:
        self.values, self.constants, self.inputs = [*constants], len(constants), len(inputs)
        self.known = set(range(len(constants)))
        self.stamps: dict[int, object] = {}  # by register: each root's address, and each watched dict's version
        self.roots: dict[int, Watch] = {0: Watch()}  # the first constant stands for them all
        self.rows: list[tuple[Row, int | None, bool]] = []  # with its register, and whether it is settled
        self._restless, avoided = restless, {id(constants[at]) for at in restless if at < len(constants)}
        self.watcher = watcher = Watcher(avoided, versions)
        watcher.homes.update(dict.fromkeys(map(id, constants), self.roots[0]))
        for each in inputs:
            self._add_unknown(each)
        for row in decode(rows):
            operands, gives = [self.values[at] for at in row.operands], row.step in GIVES_RESULT
            if gives and len(self.values) in restless:
                avoided.add(id(MEANINGS[row.step](row.number, *operands)))
            # Words are read before the row runs, so that a write in between shows.
            is_settled = self.known.issuperset(row.operands) and RULES[row.step](watcher, *operands)
            outcome = MEANINGS[row.step](row.number, *operands)
            self.rows.append((row, len(self.values) if gives else None, is_settled))
            if not gives and not outcome:
                raise GuardFails
            if gives and is_settled:
                self._add_known(outcome, row, operands)
            elif gives:
                self._add_unknown(outcome)
        dicts = ((at, watcher.versions.get(id(value))) for at, value in enumerate(self.values) if at in self.known)
        self.stamps.update((at, version) for at, version in dicts if version is not None)

    def _add_known(self, value: object, row: Row, operands: list[Any]) -> None:
        if row.step is not Step.PACK and not is_plain(value):
            self.watcher.settle(value, operands)
        self.known.add(len(self.values))
        self.values.append(value)

    def _add_unknown(self, value: object) -> None:
        """One that usually lasts becomes a root: each call finds it anew, and compares its address."""
        register = len(self.values)
        self.values.append(value)
        if issubclass(type(value), ROOTS) and register not in self._restless:
            self.roots[register], self.stamps[register] = Watch(), id(value)
            self.watcher.homes.setdefault(id(value), self.roots[register])
            if self.watcher.identify(value, value):
                self.known.add(register)

    def shortened(self) -> tuple[bytes, tuple[Any, ...]]:
        """The rows that are left, with one to recall each root's snapshot, and their constants. They own no root."""
        values, first_result = self.values, self.constants + self.inputs
        answer, register, _ = self.rows[-1]
        needed, left, plain = {*self.roots, *answer.operands}, [(answer, register)], list(range(self.constants))
        for row, register, is_settled in reversed(self.rows[:-1]):
            if is_settled and register not in needed:
                continue
            if is_settled and register is not None and is_plain(values[register]):
                plain.append(register)
            elif is_settled and register is not None and _lasts(row, values[register]):
                self.watcher.homes[id(values[register])].recalled.append(register)
            else:
                left.append((row, register))
                needed.update(row.operands)

        constants = [*[values[at] for at in plain], *map(self._packed, self.roots), self.watcher.held]
        numbers = {at: number for number, at in enumerate(plain)}
        numbers.update({self.constants + at: len(constants) + at for at in range(self.inputs)})
        snapshots, rows = {root: len(plain) + at for at, root in enumerate(self.roots)}, list[Row]()

        def give(*registers: int) -> None:
            for register in registers:
                numbers[register] = len(numbers) + len(self.roots) + 1

        def recall(root: int) -> None:
            rows.append(Row(Step.RECALL, (snapshots[root], numbers[root]), len(self.roots[root].recalled)))
            give(*self.roots[root].recalled)

        for root in [at for at in self.roots if at < first_result]:
            recall(root)
        for row, register in reversed(left):
            rows.append(row._replace(operands=tuple([numbers[at] for at in row.operands])))
            if register is not None:
                give(register)
                if register in self.roots:
                    recall(register)
        return encode(rows), tuple(constants)

    def _packed(self, root: int) -> bytes:
        """The root's address, those of the objects to recall, and then each word's address and value."""
        watch = self.roots[root]
        addresses = [id(self.values[at]) for at in (root, *watch.recalled)]
        return array("Q", [*addresses, *[number for pair in watch.words.items() for number in pair], 0]).tobytes()


def _lasts(row: Row, value: object) -> bool:
    """Whether a settled result belongs to what it was read from, and was not made by the row."""
    return row.step not in (Step.PACK, Step.TUPLE) and type(value) is not types.MappingProxyType
