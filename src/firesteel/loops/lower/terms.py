"""The value of one element, as a tree that lowering rules build with Python's operators.

A Python number takes the dtype of the term beside it. No term computes in a 16-bit float: such a value is held
widened to float32, and `to` rounds it.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from firesteel.loops import ir
from firesteel.loops.ir.index import Index, at_most, symbols_of, terms_of

HALVES = (torch.float16, torch.bfloat16)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = frozenset({torch.bool, *INTEGERS, *HALVES, torch.float32, torch.float64})

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Term | Number"

_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_ORDERINGS = {"lt": (None, 0), "le": (None, 1), "ge": (0, None), "gt": (1, None)}  # as bounds on `a - b`
_SMALL_COEFFICIENT = 1 << 15
_COSTS = {
    **dict.fromkeys(["constant", "argument", "produced"], 0),
    **dict.fromkeys(["div", "rem", "sqrt"], 8),
    **dict.fromkeys(ir.VECTOR_MATH, 20),
    **dict.fromkeys(ir.LIBRARY_MATH, 100),
}


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def _binary(op: str, swap: bool = False) -> Callable[[Term, Operand], Term]:
    return lambda a, b: apply(op, b, a) if swap else apply(op, a, b)


class Term:
    """`op` is an operation of `ir.Apply`, or one of these, with this `detail`.

    constant: its value. argument: a scalar's name. position: an index. within: a `Range`. produced: None.
    scan: how it combines. reduce: how it combines, and over which loops. read: see `lazy.Read`.
    """

    __slots__ = ("args", "detail", "dtype", "op")

    def __init__(self, op: str, dtype: torch.dtype, args: tuple[Term, ...] = (), detail: Any = None) -> None:
        self.op, self.dtype, self.args, self.detail = op, dtype, args, detail

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    eq, ne = _binary("eq"), _binary("ne")

    def __neg__(self) -> Term:
        return apply("neg", self)

    def __abs__(self) -> Term:
        return self if self.dtype in (torch.uint8, torch.bool) else apply("abs", self)

    def __invert__(self) -> Term:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a term has no value until its kernel runs")

    @property
    def cost(self) -> int:
        """Roughly, in vector instructions."""
        return _COSTS.get(self.op, 1)

    def is_nan(self) -> Term:
        return self.ne(self) if self.dtype.is_floating_point else constant(False, torch.bool)

    def to(self, dtype: torch.dtype) -> Term:
        """Converted as `Tensor.to` converts, and then widened."""
        return self.stored_as(dtype).stored_as(torch.float32) if dtype in HALVES else self.stored_as(dtype)

    def stored_as(self, dtype: torch.dtype) -> Term:
        if self.dtype == dtype:
            return self
        if self.op == "cast" and self.args[0].dtype == dtype and dtype in HALVES:
            return self.args[0]
        if (dtype in HALVES or self.dtype in HALVES) and torch.float32 not in (dtype, self.dtype):
            return self.stored_as(torch.float32).stored_as(dtype)
        if self.op == "constant" and dtype not in HALVES and not (dtype in INTEGERS and self.dtype.is_floating_point):
            return constant(self.detail, dtype)
        return Term("cast", dtype, (self,))


class Range(NamedTuple):
    """The condition `low <= index < high`. A bound of None always holds."""

    value: Index
    low: Index | None
    high: Index | None


Mask: TypeAlias = tuple[Range, ...]


def mask_of(*ranges: tuple[Index, Index | None, Index | None]) -> Mask:
    """All of `ranges` at once, less the bounds that are sure to hold."""
    mask = []
    for index, low, high in ranges:
        low = None if low is None or at_most(low, index) else low
        high = None if high is None or at_most(index + 1, high) else high
        if low is not None or high is not None:
            mask.append(Range(index, low, high))
    return tuple(dict.fromkeys(mask))


def never(mask: Mask) -> bool:
    return any(
        (low is not None and at_most(index + 1, low)) or (high is not None and at_most(high, index))
        for index, low, high in mask
    )


def holds(mask: Mask) -> Term:
    result = constant(not never(mask), torch.bool)
    if result.detail:
        for condition in mask:
            result = result & Term("within", torch.bool, detail=condition)
    return result


def position(index: Index) -> Term:
    return constant(index, torch.int64) if isinstance(index, int) else Term("position", torch.int64, detail=index)


def constant(value: Number, dtype: torch.dtype) -> Term:
    """`value`, rounded or wrapped to `dtype`."""
    if dtype in HALVES:
        return constant(value, torch.float32).to(dtype)
    if dtype == torch.bool:
        value = bool(value)
    elif dtype == torch.float32:
        too_large = abs(value) >= 2.0**128 - 2.0**103
        value = math.copysign(math.inf, value) if too_large else struct.unpack("f", struct.pack("f", value))[0]
    elif dtype == torch.float64:
        value = float(value)
    else:
        lowest, count = (-(1 << (dtype.itemsize * 8 - 1)) if dtype.is_signed else 0), 1 << (dtype.itemsize * 8)
        value = (int(value) - lowest) % count + lowest
    return Term("constant", dtype, detail=value)


def extreme(dtype: torch.dtype, largest: bool) -> Number:
    if dtype.is_floating_point:
        return math.inf if largest else -math.inf
    return largest if dtype == torch.bool else torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min


def _alike(operands: tuple[Operand, ...]) -> tuple[Term, ...]:
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Term))
    terms = tuple(operand if isinstance(operand, Term) else constant(operand, dtype) for operand in operands)
    assert all(term.dtype == dtype for term in terms), [term.dtype for term in terms]
    return terms


def combining(op: str, dtype: torch.dtype) -> Any:
    """The name of `op` for values of `dtype`."""
    return _ON_BOOLS.get(op, op) if dtype == torch.bool else op


def as_index(term: Term) -> Index | None:
    """The index that an int64 term equals, if it is too small for one more operation to wrap it."""
    if term.dtype != torch.int64 or term.op not in ("position", "constant"):
        return None
    small = all(abs(c) < _SMALL_COEFFICIENT for _, c in terms_of(term.detail))
    return term.detail if small and all(symbol.low is not None for symbol in symbols_of(term.detail)) else None


def _on_indices(op: str, a: Index, b: Index) -> Term | None:
    """Arithmetic on positions stays an index, so that `x[arange(n) + 1]` is a view and needs no check."""
    if op in ("add", "sub"):
        return position(getattr(operator, op)(a, b))
    if op == "mul" and int in (type(a), type(b)) and all(each.extent is not None for each in symbols_of(a + b)):
        return position(a * b)
    if op in _ORDERINGS:
        condition = holds(mask_of((a - b, *_ORDERINGS[op])))
        return condition if condition.op == "constant" else None
    return None


def apply(op: str, *operands: Operand) -> Term:
    args = _alike(operands)
    dtype = args[0].dtype
    if dtype == torch.int64 and len(args) == 2:
        a, b = map(as_index, args)
        if a is not None and b is not None and (folded := _on_indices(op, a, b)) is not None:
            return folded
    if op in ir.COMPARISONS:
        return Term(op, torch.bool, tuple(arg.to(torch.uint8) for arg in args) if dtype == torch.bool else args)
    op = combining(op, dtype)
    if dtype == torch.bool and op in ("and", "or"):
        for known, other in (args, args[::-1]):
            if known.op == "constant":
                return other if known.detail == (op == "and") else known
    return Term(op, dtype, args)


def where(condition: Term, a: Operand, b: Operand) -> Term:
    a, b = _alike((a, b))
    if condition.op == "constant":
        return a if condition.detail else b
    return Term("where", a.dtype, (condition, a, b))


def fma(a: Term, b: Operand, c: Operand) -> Term:
    return apply("fma", a, b, c) if a.dtype.is_floating_point else a * b + c


def _function(op: str) -> Callable[..., Term]:
    return lambda *operands: apply(op, *operands)


exp, log, sqrt, tanh, erf = map(_function, ["exp", "log", "sqrt", "tanh", "erf"])
floor, trunc, copysign, smaller, larger = map(_function, ["floor", "trunc", "copysign", "min", "max"])


def clamp(x: Term, low: Operand, high: Operand) -> Term:
    return smaller(larger(x, low), high)


def sigmoid(x: Term) -> Term:
    return 1 / (1 + exp(-x))


def log1p(x: Term) -> Term:
    """The last factor makes up for the rounding of `1 + x`. Unlike the library's, this runs on whole vectors."""
    rounded = 1 + x
    return where(rounded.eq(1) | rounded.eq(math.inf), x, log(rounded) * (x / (rounded - 1)))


def expm1(x: Term) -> Term:
    """Near zero, where subtracting would cancel, it goes by the tangent of the half."""
    half = tanh(x * 0.5)
    return where(abs(x) < 0.5, where(abs(x) < 1e-17, x, 2 * half / (1 - half)), exp(x) - 1)
