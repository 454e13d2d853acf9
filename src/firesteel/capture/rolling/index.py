"""A rolled loop's index, and the count of turns for which all that was assumed of it holds.

The index is a symbol whose hint is 0, so whatever the turn asks of it is answered as in the first turn, and leaves a
guard. The loop's own test is one of these, and a subscript's bounds are another. Each linear one bounds the count.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from firesteel.capture.interpreter.values import Concrete, Const, Symbolic, Value
from firesteel.capture.rolling.state import Unrollable
from firesteel.capture.tensors.recording.graph_inputs import INT64
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, scalars_in
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.torch_api.symbolic import expression, hint_of

# By the name of a sympy class
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv,
    "Mod": operator.mod, "PythonMod": operator.mod, "Max": torch.sym_max, "Min": torch.sym_min,
}  # fmt: skip
IRREGULAR = "what a turn does depends on its number"
_POWERS_OF_TWO = [2**bits for bits in (48, 31, 20, 15, 12)]  # the limits that may be put on symbols against overflow


class TooShort(Exception):
    """Only `turns` more turns are like this one."""

    def __init__(self, turns: int) -> None:
        self.turns = turns


def present_value(number: Value) -> int | None:
    """Return an int's value in the call that is being traced, with no guard, or None if it depends on data."""
    assert isinstance(number, (Concrete, Symbolic))
    value = number.obj if isinstance(number, Concrete) else hint_of(number.example)
    return None if value is None else int(value)


def holds(compare: Callable[[Any, Any], Any], left: Value, right: Value) -> bool:
    """Compare two constant or symbolic ints, under a guard that later operators can rely on."""
    return bool(compare(example_of(left), example_of(right)))


def example_of(number: Value) -> Any:
    assert isinstance(number, (Const, Symbolic))
    return number.obj if isinstance(number, Const) else number.example


class _Depths(dict[Any, int]):
    """For the symbol of each index, how many rolled loops are around its own."""


class Index:
    """It gets its symbol when it is first asked for, since that imports sympy. `before_symbol` may object."""

    def __init__(self, tracer: TorchTracer, before_symbol: Callable[[], None]) -> None:
        self.tracer, self._before_symbol, self._depth = tracer, before_symbol, tracer.graph.loop_depth
        self.op = RecordedOp.placeholder(0, tracer.stack())
        self._symbol: Any = None
        self._settled = 0  # how many of the assumptions have been turned into bounds

    def value(self) -> Value:
        graph = self.tracer.graph
        if self._symbol is None:
            self._before_symbol()
            self._settled = len(graph.inputs.fakes.assumptions())
            self.op.example = graph.inputs.fakes.index()
            self._symbol = expression(self.op.example)
            graph.inputs.indices[self._symbol] = self.op
            self.tracer.scratch(_Depths)[self._symbol] = self._depth
        return graph.number(self.op)

    def shapes(self, op: RecordedOp) -> bool:
        """Tell whether the sizes or strides of an op's result depend on the index."""
        scalars = scalars_in(op.example) if isinstance(op.example, torch.Tensor) else ()
        return any(self._symbol in expression(scalar).free_symbols for scalar in scalars)

    def bounds(self) -> list[Value]:
        """Return an upper bound on the count for each new assumption that needs one."""
        if self._symbol is None:
            return []
        assumed = self.tracer.graph.inputs.fakes.assumptions()
        fresh, self._settled = assumed[self._settled :], len(assumed)
        return [bound for relation in fresh for bound in self._bounds_from(relation)]

    def bounds_against_overflow(self, ops: Iterable[RecordedOp]) -> list[Value]:
        """Native code computes what follows from an index in 64 bits. Limit the count and the symbols to suit."""
        inputs = self.tracer.graph.inputs
        known = {*inputs.symbols, *inputs.indices}
        forms = [expression(op.example) for op in ops if type(op.example) is torch.SymInt]
        forms = [form for form in forms if form.free_symbols <= known and form.free_symbols & inputs.indices.keys()]
        if not forms:
            return []
        limit = next((each for each in _POWERS_OF_TWO if all(_magnitude(form, each) in INT64 for form in forms)), 0)
        others = {symbol for form in forms for symbol in form.free_symbols} - {self._symbol}
        numbers = map(self._value_of, sorted(others, key=str))
        is_within = lambda each: holds(operator.le, each, Const(limit)) and holds(operator.ge, each, Const(-limit))
        if not (limit and all(map(is_within, numbers))):
            raise Unrollable("an int that follows from the number of the turn may not fit in 64 bits")
        return [Const(limit)]

    def _bounds_from(self, relation: Any) -> Iterator[Value]:
        symbol, kind = self._symbol, type(relation).__name__
        if symbol not in relation.free_symbols:
            return
        if kind == "And":
            yield from (bound for part in relation.args for bound in self._bounds_from(part))
            return
        if not relation.is_Relational:
            raise Unrollable(IRREGULAR)
        # An inner loop's count answers for its later turns.
        inner = {each: 0 for each, depth in self.tracer.scratch(_Depths).items() if depth > self._depth}
        difference = (relation.lhs - relation.rhs).subs(inner).expand()
        factor = difference.coeff(symbol)
        rest = (difference - factor * symbol).expand()
        if symbol in factor.free_symbols | rest.free_symbols:
            raise Unrollable(IRREGULAR)
        if relation.rel_op == "==":
            raise TooShort(1)
        # Bring it to the form `factor * index < limit`. An inequality holds at least until the sign changes.
        is_less = "<" in relation.rel_op
        if relation.rel_op == "!=":
            is_less = holds(operator.lt, self._value_of(rest), Const(0))
        factor, limit = (factor, -rest) if is_less else (-factor, rest)
        limit += int(relation.rel_op in ("<=", ">="))
        if holds(operator.gt, divisor := self._value_of(factor), Const(0)):
            yield self.tracer.apply(operator.floordiv, self._value_of(limit + factor - 1), divisor)
        else:
            holds(operator.gt, self._value_of(limit), Const(0))  # it holds in all turns, if it does in the first

    def _value_of(self, form: Any) -> Value:
        graph, kind = self.tracer.graph, type(form).__name__
        if form.is_Integer:
            return Const(int(form))
        if op := graph.inputs.symbols.get(form) or graph.inputs.indices.get(form):
            return graph.number(op)
        if kind not in _FUNCTIONS:
            raise Unrollable(IRREGULAR)
        return functools.reduce(functools.partial(self.tracer.apply, _FUNCTIONS[kind]), map(self._value_of, form.args))


def _magnitude(form: Any, limit: int) -> int:
    """Bound the absolute value of an expression and of its parts, if no symbol's exceeds `limit`."""
    if form.is_Atom:
        return abs(int(form)) if form.is_Integer else limit
    parts = [_magnitude(each, limit) for each in form.args]
    if form.is_Pow:
        return int(parts[0] ** min(parts[1], 64))
    return math.prod(parts) if form.is_Mul else sum(parts) if form.is_Add else max(parts)


def least(bounds: list[Value]) -> Value:
    """Return the least of some ints, under guards that it stays so. Of equal ones it takes the first."""
    if None in map(present_value, bounds):
        raise Unrollable("the number of turns depends on the data of a tensor")
    count = min(bounds, key=lambda bound: present_value(bound) or 0)
    for bound in bounds:
        holds(operator.le, count, bound)
    return count
