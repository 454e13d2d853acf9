"""Selects the instructions for the loop IR's operations and index expressions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial

import torch

from firesteel.llvm import vector_math
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import HALVES, IntValue, SSAValue
from firesteel.loops import ir
from firesteel.loops.ir import index as ix


def emit_combine(how: ir.Combine, total: SSAValue, value: SSAValue) -> SSAValue:
    if total.dtype in HALVES:
        return emit_combine(how, total.to(torch.float32), value.to(torch.float32)).to(total.dtype)
    return OPERATIONS["or" if how == "add" and total.dtype == torch.bool else how](total, value)


def _extreme(choose: Callable[[IRBuilder, SSAValue, SSAValue], SSAValue], x: SSAValue, y: SSAValue) -> SSAValue:
    if x.number is not None:
        x, y = y, x
    result = choose(x.builder, y, x)  # keeps a NaN in x
    never_nan = not x.dtype.is_floating_point or (y.number is not None and not math.isnan(y.number))
    return result if never_nan else x.builder.select(y.ne(y), y, result)


def _intrinsic(name: str) -> Callable[..., SSAValue]:
    return lambda *operands: operands[0].builder.elementwise(name, *operands)


OPERATIONS: Mapping[str, Callable[..., SSAValue]] = {
    **vector_math.VECTORIZED,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor", "lt", "le", "gt", "ge")},
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "copysign")},
    "round": _intrinsic("roundeven"),
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "eq": SSAValue.eq,
    "ne": SSAValue.ne,
    "min": partial(_extreme, IRBuilder.min),
    "max": partial(_extreme, IRBuilder.max),
    "div": lambda x, y: x / y if x.dtype.is_floating_point else x // y,
    "rem": lambda x, y: vector_math.fmod(x, y) if x.dtype.is_floating_point else x % y,
    "fma": lambda x, y, z: x.builder.fma(x, y, z),
    "where": lambda condition, x, y: x.builder.select(condition, x, y),
}


def evaluate_index(b: IRBuilder, index: ix.Index, lookup: Callable[[ix.Symbol], IntValue]) -> IntValue:
    """Emit an index expression. `lookup` gives ints, or scalars and vectors of one integer dtype."""
    if isinstance(index, int):
        return index
    if isinstance(index, ix.Symbol):
        return lookup(index)
    if isinstance(index, ix.Operation):
        return _operation(b, index, evaluate_index(b, index.left, lookup), evaluate_index(b, index.right, lookup))
    constant = 0
    terms = []
    for monomial, coefficient in index.terms:
        term: IntValue = coefficient
        for factor in sorted((evaluate_index(b, atom, lookup) for atom in monomial), key=_outermost_first):
            term = term * factor
        if isinstance(term, int):
            constant += term
        else:
            terms.append(term)
    return sum(sorted(terms, key=_outermost_first), constant)


def _outermost_first(value: IntValue) -> tuple[int, int]:
    """In this order, LICM hoists the partial results that a loop does not change."""
    return (0, 0) if isinstance(value, int) else (value.lanes, value.depth)


def _operation(b: IRBuilder, operation: ix.Operation, left: IntValue, right: IntValue) -> IntValue:
    if isinstance(operation, ix.Minimum):
        return b.min(left, right)
    if isinstance(operation, ix.Maximum):
        return b.max(left, right)
    if isinstance(left, int) and isinstance(right, int):
        quotient: IntValue = left // (right or 1)
    elif ix.at_most(0, operation.left) and ix.at_most(0, operation.right):
        quotient = b.divide(left, right)
    else:
        quotient = _floor_divide(b, *b.alike(left, right))
    return quotient if isinstance(operation, ix.Quotient) else left - quotient * right


def _floor_divide(b: IRBuilder, left: SSAValue, right: SSAValue) -> SSAValue:
    divisor = right if right.number else b.select(right.eq(0), 1, right)
    truncated = left // divisor
    inexact = (truncated * divisor).ne(left)
    return truncated - (inexact & ((left ^ divisor) < 0)).to(left.dtype)
