"""Prints guards as Python and as the rows of a table. Both do CSE: a source that is used twice is evaluated once."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from firesteel.guards.kinds import Assumption, Exists, Guard, Pin
from firesteel.guards.sources import ReferenceSource, Source, reachable
from firesteel.guards.table import Opcode, encode
from firesteel.support.lines import Stack, UserLine
from firesteel.support.source import execute

DEEPEST_INLINE = 12  # Python's parser limits the nesting of an expression


class Prologue:
    """The lines that check `assumptions` in order, and then assign each source in `reads` to its variable.

    A guard that fails returns the number of its line, counted from `first_line`, or else `failure` if that is given.
    The sources in `given` are in variables already.
    """

    def __init__(
        self,
        assumptions: Iterable[Assumption],
        reads: Mapping[Source, str],
        *,
        first_line: int = 1,
        failure: int | None = None,
        given: Mapping[Source, str] = {},
    ) -> None:
        self.lines: list[str] = []
        self.by_line: dict[int, Assumption] = {}  # for each line that can fail
        self.bindable: set[str] = set()  # the references that a guard compares with before any other use
        self._first_line = first_line
        self._failure = failure
        self._wanted = {source.text: name for source, name in reads.items()}
        self._variables = {source.text: name for source, name in given.items()}
        self._referred: set[str] = set()
        self._cause: Stack | None = None
        self._commented: UserLine | None = None
        parts = [(part, cause) for guard, cause in assumptions for part in guard.parts()]
        self._uses = self._count_uses([*[source for guard, _ in parts for source in guard.operands], *reads])
        tested = {guard.subject.text for guard, _ in parts if type(guard) is not Exists}
        for guard, self._cause in parts:
            if type(guard) is Exists:
                text = guard.subject.text
                if text in tested and self._uses[text] == 2:  # its only other use is in a guard, which evaluates it
                    self._uses[text] = 1
                else:
                    self._assign(guard.subject)
                continue
            if isinstance(guard, Pin) and guard.reference.name not in self._referred:
                self.bindable.add(guard.reference.name)
            condition = guard.python(self._express)
            self._add(f"if not ({condition}): return {failure or self._next_line}", Assumption(guard, self._cause))
        self._cause = None
        for source in reads:
            self._assign(source)

    @property
    def _next_line(self) -> int:
        return self._first_line + len(self.lines)

    def _count_uses(self, sources: list[Source]) -> Counter[str]:
        uses = Counter[str]()
        while sources:
            source = sources.pop()
            if source.operands:
                uses[source.text] += 1
                if uses[source.text] == 1 and source.text not in self._variables:
                    sources += source.operands
        return uses

    def _add(self, line: str, assumption: Assumption | None) -> None:
        if assumption is not None and self._failure is None:
            self.by_line[self._next_line] = assumption
            if assumption.cause and assumption.cause[-1] != self._commented:
                self._commented = assumption.cause[-1]
                line += f"  # {self._commented}"
        self.lines.append(line)

    def _express(self, source: Source, depth: int = 0) -> str:
        """Return an expression for `source`, after adding the lines that it needs."""
        text = source.text
        if not source.operands:
            if type(source) is ReferenceSource:
                self._referred.add(source.name)
            return text
        if text in self._variables or text in self._wanted or self._uses[text] > 1 or depth > DEEPEST_INLINE:
            return self._assign(source)
        return source.python(lambda operand: self._express(operand, depth + 1))

    def _assign(self, source: Source) -> str:
        if not source.operands:
            return source.text
        if source.text not in self._variables:
            expression = source.python(self._express)
            name = self._variables[source.text] = self._wanted.get(source.text) or f"v{len(self._variables)}"
            assumption = None if self._cause is None else Assumption(Exists(source), self._cause)
            self._add(f"{name} = {expression}", assumption)
        return self._variables[source.text]


def evaluate(source: Source, scope: Mapping[str, Any]) -> Any:
    """Return the value of `source`, where `scope` has the globals and the parameters of its segment."""
    lines = Prologue([], {source: "value"}).lines or [f"value = {source.text}"]
    return execute("\n".join(lines), "source", dict(scope))["value"]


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
        self.kept = list(filter(self._is_computed, reachable([*needed, *reads], stops_at=self._is_computed)))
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

    def _is_computed(self, source: Source) -> bool:
        return bool(source.operands and self._registers.get(source.text))
