"""Index expressions as LLVM IR."""

from __future__ import annotations

import math
from collections.abc import Callable

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, SSAValue
from firesteel.loops.ir import index as ix


def emit_index(b: IRBuilder, index: ix.Index, lookup: Callable[[ix.Symbol], IntValue]) -> IntValue:
    """Emit an expression in the ints, scalars and vectors that `lookup` gives. A divisor of 0 counts as 1."""
    if isinstance(index, int):
        return index
    if isinstance(index, ix.Symbol):
        return lookup(index)
    if isinstance(index, ix.Operation):
        return _operation(b, index, emit_index(b, index.left, lookup), emit_index(b, index.right, lookup))
    terms = [
        math.prod(sorted((emit_index(b, atom, lookup) for atom in monomial), key=_outermost_first), start=coefficient)
        for monomial, coefficient in index.terms
    ]
    return sum(sorted(terms, key=_outermost_first))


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
        quotient = floor_divide(b, *b.alike(left, right))
    return quotient if isinstance(operation, ix.Quotient) else left - quotient * right


def floor_divide(b: IRBuilder, left: SSAValue, right: SSAValue) -> SSAValue:
    divisor = right if right.number else b.select(right.eq(0), 1, right)
    truncated = left // divisor
    inexact = (truncated * divisor).ne(left)
    return truncated - (inexact & ((left ^ divisor) < 0)).to(left.dtype)
