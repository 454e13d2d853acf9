"""Prints guards as Python and as the rows of a table. Both do CSE: a source that is used twice is evaluated once."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from firesteel.guards.kinds import Assumption, Exists, Guard, Like, Pattern, Pin
from firesteel.guards.sources import ReferenceSource, Source, reachable
from firesteel.guards.table import GIVES_RESULT, Opcode, encode
from firesteel.support.lines import Stack, UserLine
from firesteel.support.source import block, execute, function

FIRST_GUARD_LINE = 3  # after `def` and `try`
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
            return self._variables.get(text, text)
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


def define(pattern: Pattern, reads: Sequence[Source] = (), *, first_line: int = 1) -> tuple[str, dict[int, Assumption]]:
    """Return a pattern's function, and the guard on each line. If there are `reads`, it gives a list of those."""
    given = {source: f"given{at}" for at, source in enumerate(pattern.parameters)}
    names = given | {source: f"read{at}" for at, source in enumerate(reads) if source not in given}
    prologue = Prologue(pattern.assumptions, names, first_line=first_line + FIRST_GUARD_LINE - 1, given=given)
    result = f"[{', '.join(names[source] for source in reads)}]" if reads else None
    body = [*trying(prologue.lines or ["pass"], "error.__traceback__.tb_lineno"), f"return {result}"]
    return function(pattern.name, given.values(), body), prologue.by_line


def trying(lines: list[str], failure: str) -> list[str]:
    return block("try", lines) + block("except synchronous(Exception) as error", [f"return {failure}"])


def evaluate(source: Source, scope: Mapping[str, Any], given: Mapping[Source, str] = {}) -> Any:
    """Evaluate `source`. `scope` has the globals and parameters of its segment, and the variables `given`."""
    lines = Prologue([], {source: "value"}, given=given).lines or [f"value = {given.get(source, source.text)}"]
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
        self._results: dict[tuple[object, ...], Register] = {}  # by the row that gives each
        self._patterns: dict[str, Tabulation] = {}
        self.residual = [each for each in assumptions if not self._add_guard(each.guard)]
        needed = [source for guard, _ in self.residual for source in guard.operands]
        needed += reads
        self._find_copied(needed if self._patterns else ())
        self.kept = list(filter(self._is_computed, reachable(needed, stops_at=self._is_computed)))
        self._rows.append((Opcode.PACK, self._operands(self.kept) or [], 0))

    def __len__(self) -> int:
        return len(self._rows)

    def encode(self) -> bytes:
        starts = (0, len(self.constants), len(self.constants) + self._input_count)
        return encode([(opcode, [starts[bank] + at for bank, at in used], n) for opcode, used, n in self._rows])

    def _add_guard(self, guard: Guard) -> bool:
        if type(guard) is Like:
            return self._add_copy(guard)
        rows = guard.rows()
        if rows == []:  # computing the subject is the whole test
            return self._register(guard.subject) is not None
        return rows is not None and all(self._add_row(*row) for row in rows)

    def _add_copy(self, guard: Like) -> bool:
        """Add the rows of a pattern, on other registers."""
        pattern = guard.pattern
        if pattern.name not in self._patterns:
            self._patterns[pattern.name] = Tabulation(
                [each.text for each in pattern.parameters], pattern.assumptions, ()
            )
        table = self._patterns[pattern.name]
        if table.residual or (inputs := self._operands([guard.subject, *guard.others])) is None:
            return False
        banks: tuple[list[Register], ...] = list(map(self._constant, table.constants)), inputs, []
        for opcode, used, number in table._rows[:-1]:
            registers = [banks[bank][at] for bank, at in used]
            if opcode in GIVES_RESULT:
                banks[RESULTS].append(self._result(opcode, registers))
            else:
                self._rows.append((opcode, registers, number))
        return True

    def _add_row(self, opcode: Opcode, operands: Sequence[Source], number: int) -> bool:
        if (registers := self._operands(operands)) is not None:
            self._rows.append((opcode, registers, number))
        return registers is not None

    def _operands(self, sources: Sequence[Source]) -> list[Register] | None:
        registers = []
        for source in sources:
            if (register := self._registers.get(source.text) or self._register(source)) is None:
                return None
            registers.append(register)
        return registers

    def _register(self, source: Source) -> Register | None:
        """Return where the value of `source` is once the rows so far have run, or None if it needs Python."""
        if source.text not in self._registers:
            self._registers[source.text] = self._compute(source)
        return self._registers[source.text]

    def _compute(self, source: Source) -> Register | None:
        row = source.row()
        if row is None and not source.operands:
            return self._constant(source.text)
        if row is None or (registers := self._operands(row[1])) is None:
            return None
        return self._result(row[0], registers)

    def _constant(self, text: str) -> Register:
        if (register := self._registers.get(text)) is None:
            register = self._registers[text] = CONSTANTS, len(self.constants)
            self.constants.append(text)
        return register

    def _result(self, opcode: Opcode, registers: list[Register]) -> Register:
        if (row := (opcode, *registers)) not in self._results:
            self._results[row] = RESULTS, len(self._results)
            self._rows.append((opcode, registers, 0))
        return self._results[row]

    def _find_copied(self, sources: Iterable[Source]) -> None:
        """Find the registers of the sources that the copies of patterns have computed."""
        unknown = reachable(sources, stops_at=lambda source: source.text in self._registers)
        for source in sorted(unknown, key=lambda source: len(source.text)):  # operands first
            if source.text not in self._registers and (row := source.row()):
                key = row[0], *[self._registers.get(each.text) for each in row[1]]
                if key in self._results:
                    self._registers[source.text] = self._results[key]

    def _is_computed(self, source: Source) -> bool:
        return bool(source.operands and self._registers.get(source.text))
