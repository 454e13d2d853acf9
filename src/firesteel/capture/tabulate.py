"""Turns the guards of common shapes into rows of a table. The others stay Python, and are checked after them."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable

from firesteel.capture.sources import Guard, Source
from firesteel.runtime.guard_table import Step

# The step that gives each kind of source from its operands.
SOURCES = {"{}[{}]": Step.ITEM, "getattr({}, {})": Step.ATTRIBUTE, "tuple({})": Step.TUPLE}
# By the test and the template of its first operand, which the step takes apart: the step and its number.
FUSED_TESTS = {
    ("{} is {}", "type({})"): (Step.TYPE_IS, 0),
    ("{}", "({1} in {0})"): (Step.CONTAINS, 1),
    ("not {}", "({1} in {0})"): (Step.CONTAINS, 0),
    ("{}", "len({})"): (Step.LONGER, 0),
    ("not {}", "len({})"): (Step.LENGTH, 0),
}
TESTS = {"{} is {}": (Step.IS, 1), "{} is not {}": (Step.IS, 0), "{}": (Step.TRUTH, 1), "not {}": (Step.TRUTH, 0)}
_ATTRIBUTE, _LENGTH = re.compile(r"\{\}\.(\w+)"), re.compile(r"len\(\{\}\) (==|>) (\d{1,9})")
_IS_NAMED = re.compile(r"\{\} is (None|torch\.\w+)")
_WEAK = re.compile(r"\w+_\d+\(\)")
_CONSTANT = re.compile(r"[\w.+-]+|torch\.device\(.*|['(b].*", re.DOTALL)  # a name or a literal: no call of note

Register = tuple[int, int]  # its bank, and its place there
CONSTANTS, INPUTS, RESULTS = range(3)


class Tabulation:
    def __init__(self, parameters: list[str], guards: Iterable[Guard], reads: Iterable[Source]) -> None:
        self.constants: list[str] = []  # as expressions
        self.kept: dict[Source, None] = {}  # what the table hands on to the Python that follows it
        self._rows: list[tuple[Step, Register, Register, int | Register]] = []
        self._registers: dict[str, Register | None] = {name: (INPUTS, at) for at, name in enumerate(parameters)}
        self._inputs, self._results = len(parameters), 0
        self.others = [guard for guard in guards if guard.unless is not None or not self._add_guard(guard)]
        needed = [source for guard in self.others for source in (*guard.operands, guard.unless) if source]
        self._keep([*needed, *reads])

    def __len__(self) -> int:
        return len(self._rows)

    def encode(self) -> bytes:
        starts = (0, len(self.constants), len(self.constants) + self._inputs)
        cells = [cell if isinstance(cell, int) else starts[cell[0]] + cell[1] for row in self._rows for cell in row]
        return struct.pack(f"{4 + len(cells)}i", len(self._rows), len(self.kept), 0, 0, *cells)

    def _add_guard(self, guard: Guard) -> bool:
        test, operands = guard.test, list(guard.operands)
        if test is None:
            return self._register(operands[0]) is not None
        if named := _IS_NAMED.fullmatch(test):
            test, operands = "{} is {}", [*operands, Source(named[1])]
        if operands and (test, operands[0].template) in FUSED_TESTS:
            step, number = FUSED_TESTS[test, operands[0].template]
            operands[:1] = operands[0].operands
        elif test == "{} == {}" and not operands[1].operands:  # a literal, so no NaN, which the API takes for itself
            step, number = Step.EQUALS, 0
        elif length := _LENGTH.fullmatch(test):
            step, number = Step.LENGTH if length[1] == "==" else Step.LONGER, int(length[2])
        elif test in TESTS:
            step, number = TESTS[test]
        else:
            return False
        return self._add_row(step, operands, number)

    def _add_row(self, step: Step, operands: list[Source], number: int | Register = 0) -> bool:
        first, second = self._register(operands[0]), self._register(operands[-1])
        if first is not None and second is not None:
            self._rows.append((step, first, second, number))
        return first is not None and second is not None

    def _register(self, source: Source) -> Register | None:
        """Where the value of `source` is, once the rows so far have run. None if only Python can work it out."""
        if source.text not in self._registers:
            self._registers[source.text] = self._compute(source)
        return self._registers[source.text]

    def _compute(self, source: Source) -> Register | None:
        template, operands = source.template, list(source.operands)
        if not operands and _CONSTANT.fullmatch(source.text):
            self.constants.append(source.text)
            return CONSTANTS, len(self.constants) - 1
        if template in SOURCES:
            added = self._add_row(SOURCES[template], operands)
        elif attribute := _ATTRIBUTE.fullmatch(template):
            added = self._add_row(Step.ATTRIBUTE, [*operands, Source(repr(attribute[1]))])
        elif template == "read_field({}, {})":
            added = self._add_row(Step.CALL, operands, self._register(Source("read_field")) or 0)
        else:
            added = bool(_WEAK.fullmatch(template)) and self._add_row(Step.DEREFERENCE, [Source(template[:-2])])
        self._results += added
        return (RESULTS, self._results - 1) if added else None

    def _keep(self, sources: list[Source]) -> None:
        seen = set()
        while sources:
            source = sources.pop()
            if source not in seen and source.operands:
                seen.add(source)
                if self._registers.get(source.text) is None:
                    sources += source.operands
                else:
                    self._add_row(Step.KEEP, [source], len(self.kept))
                    self.kept[source] = None
