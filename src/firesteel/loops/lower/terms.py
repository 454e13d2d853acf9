"""The value of one element, as an expression tree that lowering rules build with Python's operators.

A Python number takes the dtype of the term beside it. No term computes in a 16-bit float: such a value is held
widened to float32, and `to` rounds it.
"""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch

from firesteel.loops import ir
from firesteel.loops.ir import HALVES, INTEGERS
from firesteel.loops.ir.axes import Indices
from firesteel.loops.ir.index import Index, at_most, symbols_of, terms_of

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Term | Number"
TermFunction: TypeAlias = Callable[..., "Term"]

_ON_BOOLS: dict[str, ir.Combine] = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_ORDERINGS = {"lt": (None, 0), "le": (None, 1), "ge": (0, None), "gt": (1, None)}  # as bounds on `a - b`
_SMALL_COEFFICIENT = 1 << 15
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the least value that rounds to infinity
_COSTS = {
    **dict.fromkeys(["constant", "argument", "contraction"], 0),
    **dict.fromkeys(["div", "rem", "sqrt"], 8),
    **dict.fromkeys([*ir.VECTOR_MATH, "hadamard", "checked"], 20),
    **dict.fromkeys(ir.LIBRARY_MATH, 100),
}


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def _binary(op: str, swap: bool = False) -> Callable[[Term, Operand], Term]:
    return lambda a, b: apply(op, b, a) if swap else apply(op, a, b)


class Term:
    """An operation of `ir.Apply` on `args`. Subclasses are the leaves, reductions and scans. `==` is identity."""

    __slots__ = ("args", "dtype", "indices", "op")

    def __init__(self, op: str, dtype: torch.dtype, args: tuple[Term, ...] = (), indices: Indices = ()) -> None:
        self.op, self.dtype, self.args = op, dtype, args
        self.indices = indices  # those that it varies with, apart from those of its `args`

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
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
        """About how many vector instructions it takes, without its `args`."""
        return _COSTS.get(self.op, 1)

    def as_index(self) -> Index | None:
        """The index that an int64 term equals, if it is too small for one more operation to wrap it."""
        if self.dtype != torch.int64 or not isinstance(self, IndexTerm | ConstantTerm):
            return None
        index = self.index if isinstance(self, IndexTerm) else int(self.value)
        is_small = all(abs(c) < _SMALL_COEFFICIENT for _, c in terms_of(index))
        return index if is_small and all(symbol.low is not None for symbol in symbols_of(index)) else None

    def is_nan(self) -> Term:
        return self.ne(self) if self.dtype.is_floating_point else constant(False, torch.bool)

    def to(self, dtype: torch.dtype) -> Term:
        """Convert as `Tensor.to` does, and widen a 16-bit float again."""
        return self.stored_as(dtype).stored_as(torch.float32) if dtype in HALVES else self.stored_as(dtype)

    def stored_as(self, dtype: torch.dtype) -> Term:
        """Convert to exactly `dtype`, for a store."""
        if self.dtype == dtype:
            return self
        if self.op == "cast" and self.args[0].dtype == dtype and dtype in HALVES:
            return self.args[0]
        if (dtype in HALVES or self.dtype in HALVES) and torch.float32 not in (dtype, self.dtype):
            return self.stored_as(torch.float32).stored_as(dtype)
        truncates = dtype in INTEGERS and self.dtype.is_floating_point
        if isinstance(self, ConstantTerm) and dtype not in HALVES and not truncates:
            return constant(self.value, dtype)
        return Term("cast", dtype, (self,))


class Formula(ir.Scalar):
    """A Python float or bool that follows from the index of a loop. Kernels compute it, so the host need not."""

    term: Term
    call: tuple[Callable[..., object], tuple[object, ...]]  # how the host would, for an operator that is left to ATen


class Range(NamedTuple):
    """The condition `low <= value < high`. A bound of None always holds."""

    value: Index
    low: Index | None
    high: Index | None


Mask: TypeAlias = tuple[Range, ...]  # a conjunction


class ConstantTerm(Term):
    __slots__ = ("value",)

    def __init__(self, value: Number, dtype: torch.dtype) -> None:
        super().__init__("constant", dtype)
        self.value = value


class ArgumentTerm(Term):
    """A float scalar of the program."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        super().__init__("argument", torch.float64)
        self.name = name


class ContractionTerm(Term):
    """What a contraction hands to its epilogue, or to a callback."""

    __slots__ = ("position",)

    def __init__(self, dtype: torch.dtype, position: int = 0) -> None:
        super().__init__("contraction", dtype)
        self.position = position


class IndexTerm(Term):
    __slots__ = ("index",)

    def __init__(self, index: Index) -> None:
        super().__init__("index", torch.int64, indices=(index,))
        self.index = index


class RangeTerm(Term):
    __slots__ = ("range",)

    def __init__(self, condition: Range) -> None:
        super().__init__("range", torch.bool, indices=(condition.value,))
        self.range = condition


class ReduceTerm(Term):
    """Combines its operand over the variables `axes_of(over, "r")`. In a stage's body, it is the whole."""

    __slots__ = ("combine", "nest", "over")

    def __init__(self, combine: ir.Combine, operand: Term, over: Indices, nest: int = -1) -> None:
        super().__init__("reduce", operand.dtype, (operand,))
        self.combine = combine_for(combine, operand.dtype)
        self.over = over
        self.nest = nest  # in a kernel: the serial loops that stand for those variables


class ScanTerm(Term):
    """A running total along the ordered axis of the write whose value it is."""

    __slots__ = ("combine",)

    def __init__(self, combine: ir.Combine, operand: Term) -> None:
        super().__init__("scan", operand.dtype, (operand,))
        self.combine = combine_for(combine, operand.dtype)


class HadamardTerm(Term):
    """A rotation of each `block` along the ordered axis of the write that holds it."""

    __slots__ = ("block",)

    def __init__(self, block: int, operand: Term) -> None:
        super().__init__("hadamard", operand.dtype, (operand,))
        self.block = block


def checked(value: Term, condition: Term) -> Term:
    """`value` itself. Wherever it is computed, the call fails unless `condition` holds."""
    return Term("checked", value.dtype, (value, condition))


def combine_for(combine: ir.Combine, dtype: torch.dtype) -> ir.Combine:
    """Name `combine` as the IR does for `dtype`: arithmetic on bools is logic."""
    return _ON_BOOLS.get(combine, combine) if dtype == torch.bool else combine


def mask_of(*ranges: tuple[Index, Index | None, Index | None]) -> Mask:
    """Conjoin `ranges`, dropping the bounds that are sure to hold."""
    mask = []
    for index, low, high in ranges:
        low = None if low is None or at_most(low, index) else low
        high = None if high is None or at_most(index + 1, high) else high
        if low is not None or high is not None:
            mask.append(Range(index, low, high))
    return tuple(dict.fromkeys(mask))


def never(mask: Mask) -> bool:
    """Whether `mask` is sure to be false."""
    return any(
        (low is not None and at_most(index + 1, low)) or (high is not None and at_most(high, index))
        for index, low, high in mask
    )


def holds(mask: Mask) -> Term:
    if never(mask):
        return constant(False, torch.bool)
    return functools.reduce(operator.and_, map(RangeTerm, mask), constant(True, torch.bool))


def from_index(index: Index) -> Term:
    return constant(index, torch.int64) if isinstance(index, int) else IndexTerm(index)


def constant(value: Number, dtype: torch.dtype) -> Term:
    """Round or wrap `value` to `dtype`."""
    if dtype in HALVES:
        return constant(value, torch.float32).to(dtype)
    if dtype == torch.bool:
        value = bool(value)
    elif dtype == torch.float32:
        overflows = abs(value) >= _FLOAT32_OVERFLOW
        value = math.copysign(math.inf, value) if overflows else struct.unpack("f", struct.pack("f", value))[0]
    elif dtype == torch.float64:
        value = float(value)
    else:
        count = 1 << (dtype.itemsize * 8)
        lowest = -count // 2 if dtype.is_signed else 0
        value = (int(value) - lowest) % count + lowest
    return ConstantTerm(value, dtype)


def _in_one_dtype(operands: tuple[Operand, ...]) -> tuple[Term, ...]:
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Term))
    terms = tuple(operand if isinstance(operand, Term) else constant(operand, dtype) for operand in operands)
    assert all(term.dtype == dtype for term in terms), [term.dtype for term in terms]
    return terms


def _fold_indices(op: str, a: Index, b: Index) -> Term | None:
    """Keep arithmetic on indices an index, so that `x[arange(n) + 1]` is a view and needs no check."""
    if op in ("add", "sub"):
        return from_index(getattr(operator, op)(a, b))
    if op == "mul" and int in (type(a), type(b)) and all(each.extent is not None for each in symbols_of(a + b)):
        return from_index(a * b)
    if op in _ORDERINGS:
        condition = holds(mask_of((a - b, *_ORDERINGS[op])))
        return condition if isinstance(condition, ConstantTerm) else None
    return None


def apply(op: str, *operands: Operand) -> Term:
    """Build an operation, folding it where indices or constant bools decide it."""
    args = _in_one_dtype(operands)
    dtype = args[0].dtype
    if dtype == torch.int64 and len(args) == 2:
        a, b = map(Term.as_index, args)
        if a is not None and b is not None and (folded := _fold_indices(op, a, b)) is not None:
            return folded
    if op in ir.COMPARISONS:
        return Term(op, torch.bool, tuple(arg.to(torch.uint8) for arg in args) if dtype == torch.bool else args)
    if dtype == torch.bool and (op := _ON_BOOLS.get(op, op)) in ("and", "or"):
        for known, other in (args, args[::-1]):
            if isinstance(known, ConstantTerm):
                return other if known.value == (op == "and") else known
    return Term(op, dtype, args)


def where(condition: Term, a: Operand, b: Operand) -> Term:
    a, b = _in_one_dtype((a, b))
    if isinstance(condition, ConstantTerm):
        return a if condition.value else b
    return Term("where", a.dtype, (condition, a, b))
