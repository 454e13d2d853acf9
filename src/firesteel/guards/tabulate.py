"""Prints guards as the rows of a table, and allocates the rows' registers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from firesteel.guards.kinds import Assumption, Guard
from firesteel.guards.sources import Source
from firesteel.guards.table import Opcode, encode

# The registers hold the constants, then the segment's inputs, and then the rows' results.
CONSTANTS, INPUTS, RESULTS = range(3)
Register = tuple[int, int]  # its bank, and its place there


class Tabulation:
    """The table for some guards. Those that have no rows are `residual`: Python checks them after the table.

    The last row packs `kept`, the sources that the table has computed and that this Python or `reads` need.
    """

    def __init__(self, parameters: Sequence[str], assumptions: Iterable[Assumption], reads: Iterable[Source]) -> None:
        self.constants: list[str] = []  # as expressions
        self._rows: list[tuple[Opcode, list[Register], int]] = []
        self._registers: dict[str, Register | None] = {name: (INPUTS, at) for at, name in enumerate(parameters)}
        self._input_count = len(parameters)
        self._result_count = 0
        self.residual = [each for each in assumptions if not self._add_guard(each.guard)]
        needed = [source for guard, _ in self.residual for source in guard.operands]
        self.kept = self._computed_parts([*needed, *reads])
        self._add_row(Opcode.PACK, self.kept)

    def __len__(self) -> int:
        return len(self._rows)

    def encode(self) -> bytes:
        starts = (0, len(self.constants), len(self.constants) + self._input_count)
        return encode([(opcode, [starts[bank] + at for bank, at in used], n) for opcode, used, n in self._rows])

    def _add_guard(self, guard: Guard) -> bool:
        rows = guard.rows()
        if rows == []:  # computing the subject is the whole test
            return self._register(guard.subject) is not None
        return rows is not None and all(self._add_row(*row) for row in rows)

    def _add_row(self, opcode: Opcode, operands: Sequence[Source], number: int = 0) -> bool:
        registers = []
        for operand in operands:
            if (register := self._registers.get(operand.text) or self._register(operand)) is None:
                return False
            registers.append(register)
        self._rows.append((opcode, registers, number))
        return True

    def _register(self, source: Source) -> Register | None:
        """Return where the value of `source` is once the rows so far have run, or None if it needs Python."""
        if source.text not in self._registers:
            self._registers[source.text] = self._compute(source)
        return self._registers[source.text]

    def _compute(self, source: Source) -> Register | None:
        row = source.row()
        if row is None and not source.operands:
            self.constants.append(source.text)
            return CONSTANTS, len(self.constants) - 1
        if row is None or not self._add_row(*row):
            return None
        self._result_count += 1
        return RESULTS, self._result_count - 1

    def _computed_parts(self, sources: list[Source]) -> list[Source]:
        """Return the largest parts of `sources` that are in registers."""
        computed = []
        seen = set()
        while sources:
            source = sources.pop()
            if source.operands and source.text not in seen:
                seen.add(source.text)
                if self._registers.get(source.text) is None:
                    sources += source.operands
                else:
                    computed.append(source)
        return computed
