"""Type promotion, and the elements that tensors and Python scalars contribute to an operation."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from firesteel.loops import ir
from firesteel.loops.ir.index import Expr, Symbol
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.lazy import Lazy
from firesteel.loops.lower.rules import Unsupported, require
from firesteel.loops.lower.terms import INTEGERS, Term, constant, position
from firesteel.support.trees import leaves

aten = torch.ops.aten


def overloads(names: str, *kinds: str) -> list[Any]:
    """Those of the overloads `kinds` that the named operators have in this version of torch."""
    packets = [getattr(aten, name) for name in names.split() if hasattr(aten, name)]
    return [getattr(packet, kind) for packet in packets for kind in kinds or ["default"] if hasattr(packet, kind)]


def on_the_cpu(cx: Context) -> bool:
    """For the few operators whose kernels in ATen differ by device in more than rounding."""
    return all(each.device.type == "cpu" for each in leaves(cx.node.meta["val"], torch.Tensor))


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _scalar_dtype(value: Any) -> torch.dtype:
    kind = value.type if isinstance(value, ir.Scalar) else int if isinstance(value, Expr) else type(value)
    require(kind in (bool, int, float))
    return {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}[kind]


def promote(*operands: Any) -> torch.dtype:
    """Tensors with axes come before those with none, and those before numbers, unless of a higher category."""
    tiers: list[list[torch.dtype]] = [[], [], []]
    for operand in operands:
        if isinstance(operand, Lazy):
            tiers[operand.rank == 0].append(operand.dtype)
        else:
            tiers[2].append(_scalar_dtype(operand))
    return max((functools.reduce(torch.promote_types, tier) for tier in tiers if tier), key=_category)


def floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def element(value: Any, dtype: torch.dtype) -> Term:
    """An element of a tensor, or a scalar, converted to `dtype`."""
    match value:
        case Term():
            return value.to(dtype)
        case Expr():
            return position(value).to(dtype)
        case ir.Scalar(name, kind):
            return (Term("argument", torch.float64, detail=name) if kind is float else position(Symbol(name))).to(dtype)
        case bool() | int() | float() if dtype not in INTEGERS or fits(value, dtype):
            return constant(value, dtype)
    raise Unsupported


def fits(value: float, dtype: torch.dtype) -> bool:
    if dtype in INTEGERS:
        return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max
    return dtype == torch.bool or not math.isfinite(value) or abs(value) <= torch.finfo(dtype).max


def representable(cx: Context, value: Any, dtype: torch.dtype) -> None:
    """Eager refuses to fill or bound a tensor with a number that overflows its dtype."""
    if isinstance(value, int | float):
        require(fits(value, dtype))
    elif isinstance(value, Expr | ir.Scalar) and dtype not in (torch.bool, torch.float64):
        if _scalar_dtype(value) != torch.bool and not (isinstance(value, Expr) and fits(2**62, dtype)):
            wide, limits = element(value, torch.float64), (torch.iinfo if dtype in INTEGERS else torch.finfo)(dtype)
            inside = (wide >= limits.min) & (wide <= limits.max)
            cx.check(lambda: inside if dtype in INTEGERS else inside | ~(abs(wide) < math.inf))


def elementwise(
    cx: Context, function: Callable[..., Term], *operands: Any, dtype: torch.dtype | None = None, exact: bool = False
) -> Lazy:
    """Applies `function` to the operands, all converted to one dtype. A bool result stays a bool.

    With `exact`, a Python scalar beside a 16-bit tensor keeps the precision of float32.
    """
    common = dtype or promote(*operands)
    scalars = torch.float32 if exact and common.itemsize == 2 and common.is_floating_point else common

    def body(*values: Any) -> Term:
        result = function(*[element(value, common if isinstance(value, Term) else scalars) for value in values])
        return result if result.dtype == torch.bool else result.stored_as(common)

    return cx.pointwise(body, *operands)
