"""Running sums, products and extremes."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from firesteel.loops.lower.axes import Indices, axes_of, replaced
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.lazy import Computed, Lazy, Write
from firesteel.loops.lower.operators.arithmetic import log_add_exp
from firesteel.loops.lower.operators.promotion import aten, overloads
from firesteel.loops.lower.operators.reductions import accumulated
from firesteel.loops.lower.operators.views import axis_of
from firesteel.loops.lower.rules import lowers, require, static
from firesteel.loops.lower.terms import Term, combining, holds, mask_of, position, where, widened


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


@lowers(aten.logcumsumexp.default)
def running_log_sum(cx: Context, x: Lazy, dim: int) -> Lazy:
    """Each round doubles the stretch that an element sums. Unlike one pass along the axis, it runs on whole vectors."""
    require(x.rank and x.dtype.is_floating_point)
    axis = axis_of(x, dim)
    (size,) = static(x.sizes[axis])

    def joined(sums: Lazy, reach: int, at: Indices) -> Term:
        inside = mask_of((at[axis], reach, None))
        earlier = sums.at(replaced(at, axis, at[axis] - reach), inside)
        return log_add_exp(sums.at(at), where(holds(inside), earlier, -math.inf))

    for doublings in range((size - 1).bit_length()):
        x = cx.map(x.sizes, functools.partial(joined, x, 1 << doublings))
    return x


_register_total("cumsum", "add")
_register_total("cumprod", "mul")
_register_extreme("cummax", "max")
_register_extreme("cummin", "min")
