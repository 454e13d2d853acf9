"""The loop IR's operations, as instructions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence

import torch

from firesteel.llvm import vector_math
from firesteel.llvm.ssa import HALVES, SSAValue
from firesteel.loops import ir


def apply(op: str, operands: Sequence[SSAValue], dtype: torch.dtype) -> SSAValue:
    if op == "cast":
        return operands[0].to(dtype)
    if op == "bitcast":
        return operands[0].view(dtype)
    if op in OPERATIONS:
        return OPERATIONS[op](*operands)
    return vector_math.apply(op, *operands)


def combine(how: ir.Combine, total: SSAValue, value: SSAValue) -> SSAValue:
    if total.dtype in HALVES:
        return combine(how, total.to(torch.float32), value.to(torch.float32)).to(total.dtype)
    return OPERATIONS["or" if how == "add" and total.dtype == torch.bool else how](total, value)


def cost(statements: Sequence[ir.Statement]) -> int:
    """About how many instructions one vector of these statements takes, passes aside."""
    return sum(COSTS.get(each.op, 1) if isinstance(each, ir.Apply) else _is_work(each) for each in statements)


def _is_work(statement: ir.Statement) -> bool:
    return not isinstance(statement, ir.Constant | ir.Argument | ir.SerialLoop)


def _extreme(name: str) -> Callable[[SSAValue, SSAValue], SSAValue]:
    def extreme(x: SSAValue, y: SSAValue) -> SSAValue:
        b = x.builder
        if x.number is not None:
            x, y = y, x
        result: SSAValue = getattr(b, name)(y, x)  # keeps a NaN in x
        never_nan = not x.dtype.is_floating_point or (y.number is not None and not math.isnan(y.number))
        return result if never_nan else b.select(y.ne(y), y, result)

    return extreme


def _intrinsic(name: str) -> Callable[..., SSAValue]:
    return lambda *operands: operands[0].builder.elementwise(name, *operands)


OPERATIONS: Mapping[str, Callable[..., SSAValue]] = {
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
    "min": _extreme("min"),
    "max": _extreme("max"),
    "div": lambda x, y: x / y if x.dtype.is_floating_point else x // y,
    "rem": lambda x, y: vector_math.fmod(x, y) if x.dtype.is_floating_point else x % y,
    "fma": lambda x, y, z: x.builder.fma(x, y, z),
    "where": lambda condition, x, y: x.builder.select(condition, x, y),
}

COSTS = {
    **dict.fromkeys(ir.LIBRARY_MATH, 300),
    **dict.fromkeys(vector_math.VECTORIZED, 20),
    "exp": 13,
    "pow": 100,
    "rem": 20,
    "div": 4,
    "sqrt": 6,
}
