"""Type promotion, and the elements that tensors and Python scalars contribute to an operation."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import torch

from firesteel.loops import ir
from firesteel.loops.ir import INTEGERS
from firesteel.loops.ir.index import Expr, Index, Symbol
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.rules import Declined, Reason, require
from firesteel.loops.lower.stages import Lazy
from firesteel.loops.lower.terms import ArgumentTerm, Formula, Term, TermFunction, constant, from_index

ScalarArg: TypeAlias = bool | int | float | Expr | ir.Scalar  # a Python number, known now or at run time
Argument: TypeAlias = Lazy | ScalarArg


def require_float(x: Lazy, *alike: Lazy | None) -> None:
    """Decline unless `x` has a float dtype, and all the others that are given have the same."""
    require(x.dtype.is_floating_point, Reason.NOT_FLOAT)
    require(all(each is None or each.dtype == x.dtype for each in alike), Reason.MIXED_DTYPES)


def python_type(value: object) -> type:
    """The type that a number has at run time."""
    return value.type if isinstance(value, ir.Scalar) else int if isinstance(value, Expr) else type(value)


def _scalar_dtype(value: object) -> torch.dtype:
    kind = python_type(value)
    require(kind in (bool, int, float), Reason.NOT_REAL)
    return {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}[kind]


def promote(*operands: Argument) -> torch.dtype:
    """Promote as eager does: tensors with axes outrank those with none, and those numbers, within a category."""
    tiers: list[list[torch.dtype]] = [[], [], []]
    for operand in operands:
        if isinstance(operand, Lazy):
            tiers[operand.rank == 0].append(operand.dtype)
        else:
            tiers[2].append(_scalar_dtype(operand))
    candidates = (functools.reduce(torch.promote_types, tier) for tier in tiers if tier)
    return max(candidates, key=lambda dtype: (dtype.is_floating_point, dtype != torch.bool))


def floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def element(value: object, dtype: torch.dtype) -> Term:
    """Convert an element of a tensor, or a scalar, to `dtype`."""
    match value:
        case Term():
            return value.to(dtype)
        case Expr():
            return from_index(value).to(dtype)
        case Formula():
            return value.term.to(dtype)
        case ir.Scalar(name, kind):
            return (ArgumentTerm(name) if kind is float else from_index(Symbol(name))).to(dtype)
        case bool() | int() | float():
            require(dtype not in INTEGERS or fits(value, dtype), Reason.OVERFLOWS)
            return constant(value, dtype)
    raise Declined(Reason.NOT_REAL)


def fits(value: float, dtype: torch.dtype) -> bool:
    if dtype in INTEGERS:
        return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max
    return dtype == torch.bool or not math.isfinite(value) or abs(value) <= torch.finfo(dtype).max


def representable(cx: Context, value: object, dtype: torch.dtype) -> None:
    """Check that a number fits `dtype`, since eager refuses to fill or bound a tensor with one that does not."""
    if isinstance(value, int | float):
        require(fits(value, dtype), Reason.OVERFLOWS)
    elif isinstance(value, Expr | ir.Scalar) and dtype not in (torch.bool, torch.float64):
        if _scalar_dtype(value) != torch.bool and not (isinstance(value, Expr) and fits(2**62, dtype)):
            wide = element(value, torch.float64)
            limits = torch.iinfo(dtype) if dtype in INTEGERS else torch.finfo(dtype)
            inside = (wide >= limits.min) & (wide <= limits.max)
            cx.check(lambda: inside if dtype in INTEGERS else inside | ~(abs(wide) < math.inf))


def full(cx: Context, sizes: Sequence[Index], value: object, dtype: torch.dtype) -> Lazy:
    representable(cx, value, dtype)
    return cx.map(sizes, lambda _: element(value, dtype), dtype)


def elementwise(
    cx: Context, function: TermFunction, *operands: Argument, dtype: torch.dtype | None = None, exact: bool = False
) -> Lazy:
    """Apply `function` to the operands, all converted to one dtype. A bool result stays a bool.

    With `exact`, a Python scalar beside a 16-bit tensor keeps the precision of float32.
    """
    common = dtype or promote(*operands)
    scalars = torch.float32 if exact and common.itemsize == 2 and common.is_floating_point else common

    def body(*values: object) -> Term:
        result = function(*[element(value, common if isinstance(value, Term) else scalars) for value in values])
        return result if result.dtype == torch.bool else result.stored_as(common)

    return cx.pointwise(body, *operands)


def times(cx: Context, x: Lazy, factor: Lazy | None) -> Lazy:
    """Multiply by an optional factor, with no promotion and no rounding to 16 bits."""
    return x if factor is None else cx.pointwise(Term.__mul__, x, factor)
