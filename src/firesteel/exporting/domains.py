"""The sizes that one trace serves, worked out from its guards."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from firesteel.capture.whole.size_guards import Applied, SizeFacts, Term
from firesteel.exporting.arguments import Dimension, Point
from firesteel.exporting.program import Condition
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.lower.context import MAX_EXACT_NUMERATOR, index_function, is_division, scaled_size
from firesteel.loops.lower.rules import Declined
from firesteel.support.interrupts import suppress, synchronous
from firesteel.support.lines import Stack, line_of
from firesteel.support.records import record
from firesteel.targets.cpu.standalone import scalars

_MARGINS: dict[str, Callable[[ix.Index], ix.Index]] = {  # from the difference of the two sides
    ">=": lambda d: d,
    ">": lambda d: d - 1,
    "<=": lambda d: -d,
    "<": lambda d: -d - 1,
    "==": lambda d: ix.minimum(d, -d),
    "!=": lambda d: ix.maximum(d, -d) - 1,
}
_OPPOSITES = {">=": "<", ">": "<=", "<=": ">", "<": ">=", "==": "!=", "!=": "=="}
_RELATIONS = {getattr(operator, name): sign for name, sign in zip("ge gt le lt eq ne".split(), _MARGINS)}
_AS_IN_SYMPY: dict[object, str] = {
    operator.add: "Add",
    operator.mul: "Mul",
    operator.floordiv: "FloorDiv",
    operator.mod: "Mod",
    min: "Min",
    max: "Max",
    operator.pow: "Pow",
}
_MOST_SKIPPED = 4096  # sizes at the start of a range, among which its true ends are looked for
_MOST_ENUMERATED = 256  # points, at all of which a condition is tested to see if it is needed


def compare(left: ix.Index, relation: str, right: ix.Index) -> Condition:
    match left, relation, right:
        case ix.Minimum(2, first), "==", ix.Minimum(2, second):  # as capture ties the sizes of one batch
            return Condition(_MARGINS[relation](left - right), f"{first} and {second} are both 1, or neither is")
    return Condition(_MARGINS[relation](left - right), f"{left} {relation} {right}")


def all_of(conditions: Sequence[Condition]) -> Condition:
    margin = functools.reduce(ix.minimum, [each.margin for each in conditions] or [0])
    return Condition(margin, " and ".join(each.text for each in conditions))


def any_of(conditions: Sequence[Condition]) -> Condition:
    margin = functools.reduce(ix.maximum, [each.margin for each in conditions])
    return Condition(margin, f"({' or '.join(each.text for each in conditions)})")


def symbol_of(dimension: Dimension) -> ix.Symbol:
    return ix.Symbol(dimension.name, low=1)


def by_name(index: ix.Index, values: Mapping[str, ix.Index]) -> ix.Index:
    return ix.substitute(index, {each: values[each.name] for each in ix.symbols_of(index) if each.name in values})


def value_at(index: ix.Index, point: Point) -> int:
    value = by_name(index, point)
    return value if isinstance(value, int) else 0  # as for a divisor of 0


@record
class Domain:
    ranges: Mapping[str, tuple[int, int]]  # of each dimension
    equal: Mapping[str, ix.Index]  # the dimensions that follow from others, or are fixed
    conditions: tuple[Condition, ...]  # the rest
    fixed_by: Mapping[str, Stack]  # the line that has fixed each such dimension, if it is known

    def completed(self, free: Point) -> Point:
        return {**free, **{name: value_at(size, free) for name, size in self.equal.items()}}

    def holds(self, point: Point) -> bool:
        return (
            all(low <= point[name] <= high for name, (low, high) in self.ranges.items())
            and all(point[name] == value_at(size, point) for name, size in self.equal.items())
            and all(value_at(each.margin, point) >= 0 for each in self.conditions)
        )


class DomainBuilder:
    """Converts the terms of one trace. One that native code cannot compute fixes the sizes that it is made of."""

    def __init__(
        self, dimensions: Sequence[Dimension], point: Point, facts: SizeFacts | None, symbols: Mapping[Any, Dimension]
    ) -> None:
        self._point, self._symbols = point, symbols
        self._facts = facts or SizeFacts({}, {}, {}, [])
        self._ranges = {each.name: (each.low, each.high) for each in dimensions}
        self._equal: dict[str, ix.Index] = {}
        self._conditions: list[tuple[Condition, Stack]] = []
        self._fixed_by: dict[str, Stack] = {}
        self.prologue: list[ir.Call] = []

    def has_size(self, dimension: Dimension, traced: Term) -> None:
        size = self.integer(traced, self._point[dimension.name])
        if size != symbol_of(dimension):
            self._equal[dimension.name] = size

    def assume(self, margin: ix.Index) -> None:
        self._conditions.append((compare(margin, ">=", 0), ()))

    def finish(self) -> Domain:
        """Call it last, since converting a term may fix a size."""
        for term, stack in self._facts.guards:
            try:
                self._conditions.append((self._condition(term), stack))
            except synchronous(Declined):
                self._fix(term, stack)
        equal = self._equalities()
        self._ranges |= {name: (size, size) for name, size in equal.items() if isinstance(size, int)}
        rest = []
        for condition, stack in self._conditions:
            if len(names := {each.name for each in ix.symbols_of(condition.margin)}) == 1 and "==" in condition.text:
                self._fixed_by.setdefault(names.pop(), stack)
            if not self._narrows(margin := by_name(condition.margin, equal)):
                rest.append(Condition(margin, condition.text + (f" ({line_of(stack)})" if stack else "")))
        needed = {each.margin: each for each in reversed(rest) if not self._always_holds(each.margin)}
        return Domain(dict(self._ranges), equal, tuple(reversed(needed.values())), self._fixed_by)

    def _equalities(self) -> dict[str, ix.Index]:
        """Of dimensions that must be equal, the first stands for all, so that every case chooses the same."""
        equal = {name: by_name(size, self._equal) for name, size in self._equal.items()}
        symbols = [ix.Symbol(name, low=1) for name in self._ranges]
        for first, later in itertools.combinations(symbols, 2):
            one, other = (by_name(each, equal) for each in (first, later))
            if isinstance(one, ix.Symbol) and isinstance(other, ix.Symbol):
                margins = {by_name(each.margin, equal) for each, _ in self._conditions}
                if one == other or {one - other, other - one} <= margins:
                    head = next(each for each in symbols if by_name(each, equal) in (one, other))
                    merged = {one.name: head, other.name: head}
                    equal = {name: by_name(size, merged) for name, size in equal.items()} | merged
                    equal.pop(head.name, None)
        return equal

    def _narrows(self, margin: ix.Index) -> bool:
        """Take a bound on one size into its range. Tell whether the range then says it all."""
        match ix.terms_of(margin):
            case [((ix.Symbol(name),), slope), *rest] if all(not monomial for monomial, _ in rest):
                (low, high), offset = self._ranges[name], sum(constant for _, constant in rest)
                if slope > 0:
                    self._ranges[name] = max(low, -(offset // slope)), high
                else:
                    self._ranges[name] = low, min(high, offset // -slope)
                return True
        match [each.name for each in ix.symbols_of(margin)]:
            case [name]:  # as where a window has to fit after several strides
                low, high = self._ranges[name]
                sizes, holds = range(low, high + 1)[:_MOST_SKIPPED], lambda size: value_at(margin, {name: size}) >= 0
                last = next(filter(holds, reversed(sizes)), high) if high in sizes else high
                self._ranges[name] = next(filter(holds, sizes), low), last
        return False

    def _always_holds(self, margin: ix.Index) -> bool:
        spans = {each.name: self._ranges[each.name] for each in ix.symbols_of(margin)}
        if math.prod(high - low + 1 for low, high in spans.values()) > _MOST_ENUMERATED:
            return ix.at_most(0, by_name(margin, {name: ix.Symbol(name) + low for name, (low, _) in spans.items()}))
        points = itertools.product(*(range(low, high + 1) for low, high in spans.values()))
        return all(value_at(margin, dict(zip(spans, point))) >= 0 for point in points)

    def _fix(self, term: Term, stack: Stack) -> None:
        for dimension in self._dimensions_in(term):
            self._equal[dimension.name] = self._point[dimension.name]
            self._fixed_by.setdefault(dimension.name, stack)

    def _dimensions_in(self, term: Term) -> Iterator[Dimension]:
        parts: Iterable[Term] = term.args if isinstance(term, Applied) else ()
        for symbol in getattr(term, "free_symbols", ()):
            if symbol in self._symbols:
                yield self._symbols[symbol]
            elif symbol in self._facts.numbers:
                parts = [*parts, self._facts.numbers[symbol]]
        for part in parts:
            yield from self._dimensions_in(part)

    # The graph's scalar inputs

    def integer(self, term: Term, present: int, stack: Stack = ()) -> ix.Index:
        with suppress(Declined):
            return self._index(term)
        self._fix(term, stack)
        return present

    def compute(self, scalar: ir.Scalar, term: Term, present: float, stack: Stack) -> None:
        """Have the prologue define a float."""
        try:
            value = self._operand(term)
        except synchronous(Declined):
            self._fix(term, stack)
            value = present
        self.prologue.append(ir.Call(float, (value,), {}, scalar))

    def _operand(self, term: Term) -> object:
        with suppress(Declined):
            return term if type(term) is float else self._index(term)
        if not isinstance(term, Applied):
            if term not in self._facts.numbers:
                raise Declined
            return self._operand(self._facts.numbers[term])
        args = tuple(map(self._operand, term.args))
        result = scalars.result_type(term.function, list(map(scalars.type_of, args)))
        if result is None or term.function is None:
            raise Declined
        self.prologue.append(ir.Call(term.function, args, {}, scalar := ir.Scalar(f"#{len(self.prologue)}", result)))
        return scalar

    # Terms as index expressions and conditions

    def _index(self, term: Term) -> ix.Index:
        match term:
            case bool():
                raise Declined
            case int() if abs(term) < 2**62:
                return term
            case Applied(operator.sub, (left, right)):
                return self._index(left) - self._index(right)
            case Applied(operator.neg, (operand,)):
                return -self._index(operand)
            case Applied(function, args) if function in _AS_IN_SYMPY:
                return self._applied(_AS_IN_SYMPY[function], list(map(self._index, args)))
            case Applied(function, (operand,)) if function in (int, operator.index, math.trunc, math.floor, math.ceil):
                above, below = self._ratio(operand)
                if ix.at_most(0, above) or function in (math.floor, math.ceil):
                    return (above + (below - 1) * (function is math.ceil)) // below
            case _ if hasattr(term, "free_symbols"):
                return self._from_sympy(term)
        raise Declined

    def _from_sympy(self, form: Any) -> ix.Index:
        if form.is_Integer:
            return self._index(int(form))
        if form in self._symbols:
            return symbol_of(self._symbols[form])
        if form in self._facts.values:  # a number, or a size of something other than an input
            return self._index(self._facts.numbers.get(form, self._facts.values[form]))
        if (scaled := scaled_size(form, self._from_sympy)) is not None:
            return scaled
        return self._applied(type(form).__name__, list(map(self._from_sympy, form.args)))

    def _applied(self, function: str, args: list[ix.Index]) -> ix.Index:
        """A divisor that is positive in the traced call has to stay so."""
        if is_division(function) and not ix.at_most(1, args[1]) and value_at(args[1], self._point) > 0:
            self.assume(args[1] - 1)
            args[1] = ix.maximum(args[1], 1)
        return index_function(function, args)

    def _ratio(self, term: Term) -> tuple[ix.Index, int]:
        """Give a number as a fraction, if its float rounds to the same integers."""
        match term:
            case Applied(operator.truediv, (above, int(below))) if 0 < below <= MAX_EXACT_NUMERATOR:
                return self._index(above), below
            case Applied(operator.mul, (float(factor), size) | (size, float(factor))) if 0 < factor < math.inf:
                above, below = factor.as_integer_ratio()
                if max(above, below) <= MAX_EXACT_NUMERATOR:
                    return self._index(size) * above, below
        return self._index(term), 1

    def _condition(self, term: Term, holds: bool = True) -> Condition:
        relation = lambda sign: sign if holds else _OPPOSITES[sign]
        match term:
            case Applied(operator.not_, (operand,)):
                return self._condition(operand, not holds)
            case Applied(function, (operand,)) if function in (bool, operator.truth):
                return self._condition(operand, holds)
            case Applied(function, sides) if function in _RELATIONS:
                (left, left_below), (right, right_below) = map(self._ratio, sides)
                return compare(left * right_below, relation(_RELATIONS[function]), right * left_below)
            case _ if getattr(term, "is_Relational", False):
                return compare(self._index(term.lhs), relation(term.rel_op), self._index(term.rhs))
            case _ if type(term).__name__ == "Not":
                return self._condition(term.args[0], not holds)
            case _ if (kind := type(term).__name__) in ("And", "Or") and hasattr(term, "free_symbols"):
                combine = all_of if (kind == "And") == holds else any_of
                return combine([self._condition(each, holds) for each in term.args])
        return compare(self._index(term), relation("!="), 0)
