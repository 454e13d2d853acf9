"""Running sums, products and extremes."""

from __future__ import annotations

from typing import Any

import torch

from firesteel.loops.axes import Indices, axes_of
from firesteel.loops.context import Context
from firesteel.loops.lazy import Computed, Lazy, Write
from firesteel.loops.operators.promotion import overloads
from firesteel.loops.operators.reductions import accumulated
from firesteel.loops.operators.views import axis_of
from firesteel.loops.rules import lowers, require
from firesteel.loops.terms import Term, combining, position, where, widened


def scan(cx: Context, combine: str, x: Lazy, axis: int, dtype: torch.dtype) -> Lazy:
    if not x.rank or x.sizes[axis] == 1:
        return cx.cast(x, dtype)
    point = axes_of(x.sizes)
    precise = dtype == torch.float32 and combine in ("add", "mul")  # as eager is
    value = x.at(point).to(dtype).to(torch.float64 if precise else widened(dtype))
    running = Term("scan", value.dtype, (value,), combining(combine, value.dtype))
    stage = Computed(x.sizes, dtype, cx.layout_of(x))
    return cx.assemble(stage, None, lambda out: [Write(x.sizes, out.place(point), running, ordered=(axis,))])


def _register_total(name: str, combine: str) -> None:
    @lowers(*overloads(name))
    def running_total(cx: Context, x: Lazy, dim: int, *, dtype: Any = None) -> Lazy:
        require(accumulated(x, dtype) != torch.bool)
        return scan(cx, combine, x, axis_of(x, dim), accumulated(x, dtype))


def _register_extreme(name: str, combine: str) -> None:
    @lowers(*overloads(name))
    def running_extreme(cx: Context, x: Lazy, dim: int) -> tuple[Lazy, Lazy]:
        """The position is that of the last element to reach the extreme, or of the last NaN."""
        require(x.rank)
        axis = axis_of(x, dim)
        best = scan(cx, combine, x, axis, x.dtype)

        def record(point: Indices) -> Term:
            return where(x.at(point).eq(best.at(point)) | x.at(point).is_nan(), position(point[axis]), 0)

        return best, scan(cx, "max", cx.map(x.sizes, record), axis, torch.int64)


_register_total("cumsum", "add")
_register_total("cumprod", "mul")
_register_extreme("cummax", "max")
_register_extreme("cummin", "min")
