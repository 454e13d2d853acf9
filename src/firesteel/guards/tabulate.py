"""Turns the guards of common shapes into rows of a table. The others stay Python, and are checked after them."""

from __future__ import annotations

import re
from collections.abc import Iterable

from firesteel.guards.sources import Guard, Source
from firesteel.guards.table import MOST_ARGUMENTS, Row, Step, encode

# The step that gives each kind of source from its operands.
SOURCES = {
    "{}[{}]": Step.ITEM,
    "getattr({}, {})": Step.ATTRIBUTE,
    "tuple({})": Step.TUPLE,
    **{f"{{}}({', '.join(['{}'] * count)})": Step.CALL for count in range(1, MOST_ARGUMENTS + 1)},
}
# The others are calls of these functions.
OPERATORS = dict(
    zip(
        "+ - * / // % & | < <= == != > >=".split(),
        "add sub mul truediv floordiv mod and_ or_ lt le eq ne gt ge".split(),
    )
)
FUNCTIONS = {
    "len({})": "len",
    **{f"{name}({{}}, {{}})": name for name in ("read_field", "same_value")},
    **{f"({{}} {symbol} {{}})": f"operator.{name}" for symbol, name in OPERATORS.items()},
}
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
_WEAK, _DISPLAY = re.compile(r"\w+_\d+\(\)"), re.compile(r"\((\{\}, )+\{\}\)")
_CONSTANT = re.compile(r"[\w.+-]+|torch\.device\(.*|(\(|b?').*", re.DOTALL)  # a name or a literal: no call of note

Register = tuple[int, int]  # its bank, and its place there
CONSTANTS, INPUTS, RESULTS = range(3)


class Tabulation:
    def __init__(self, parameters: list[str], guards: Iterable[Guard], reads: Iterable[Source]) -> None:
        self.constants: list[str] = []  # as expressions
        self.kept: dict[Source, None] = {}  # what the table hands on to the Python that follows it
        self._rows: list[tuple[Step, list[Register], int]] = []
        self._registers: dict[str, Register | None] = {name: (INPUTS, at) for at, name in enumerate(parameters)}
        self._inputs, self._results = len(parameters), 0
        self.others = [guard for guard in guards if guard.unless is not None or not self._add_guard(guard)]
        for condition in dict.fromkeys(guard.unless for guard in self.others if guard.unless):
            self._register(condition)
        needed = [source for guard in self.others for source in (*guard.operands, guard.unless) if source]
        self._keep([*needed, *reads])
        self._add_row(Step.PACK, list(self.kept))

    def __len__(self) -> int:
        return len(self._rows)

    def encode(self) -> bytes:
        starts = (0, len(self.constants), len(self.constants) + self._inputs)
        return encode([Row(step, tuple([starts[bank] + at for bank, at in used]), n) for step, used, n in self._rows])

    def _add_guard(self, guard: Guard) -> bool:
        test, operands = guard.test, list(guard.operands)
        if test is None:
            return self._register(operands[0]) is not None
        if test == "{} is {} is not None":
            return self._add_row(Step.IS, operands, 1) and self._add_row(Step.IS, [operands[1], Source("None")])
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
        elif template := next((each for each in (test, f"({test})") if each in FUNCTIONS), None):
            step, number, operands = Step.TRUTH, 1, [Source(template, *operands)]
        else:
            return False
        return self._add_row(step, operands, number)

    def _add_row(self, step: Step, operands: list[Source], number: int = 0) -> bool:
        registers = [register for each in operands if (register := self._register(each))]
        if len(registers) == len(operands):
            self._rows.append((step, registers, number))
        return len(registers) == len(operands)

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
        elif template in FUNCTIONS:
            added = self._add_row(Step.CALL, [Source(FUNCTIONS[template]), *operands])
        elif _DISPLAY.fullmatch(template):
            added = self._add_row(Step.PACK, operands)
        else:
            added = bool(_WEAK.fullmatch(template)) and self._add_row(Step.CALL, [Source(template[:-2])])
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
                    self.kept[source] = None
