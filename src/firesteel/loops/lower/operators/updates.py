"""Writes through a view, in functional form, and the gradients of views."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from firesteel.loops.ir.index import Index, at_most
from firesteel.loops.lower.axes import Indices, axes_of, bindings, replaced, rewrite
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.lazy import Computed, Lazy
from firesteel.loops.lower.operators import views
from firesteel.loops.lower.operators.padding import pad
from firesteel.loops.lower.operators.promotion import aten
from firesteel.loops.lower.operators.writes import accumulate, moved, writing
from firesteel.loops.lower.rules import lowers, require
from firesteel.loops.lower.terms import Term, constant, widened


def write_through(cx: Context, base: Lazy, value: Lazy, region_of: Callable[[Lazy], Lazy]) -> Lazy:
    """`base`, with `value` in the view that `region_of` makes of it."""
    old = region_of(base)
    if old is base:
        return cx.cast(value, base.dtype)
    stage = value.stage
    if isinstance(stage, Computed) and stage.base is not None and value.whole and value.dtype == base.dtype:
        if (stage.base.stage, stage.base.sizes, stage.base.coordinates) == (old.stage, old.sizes, old.coordinates):
            return cx.update(base, lambda result: [moved(write, region_of(result)) for write in stage.writes])
    value = cx.apart_from(base, cx.cast(value, base.dtype))
    return cx.update(base, lambda result: [writing(region_of(result), value)])


def _over_constant(cx: Context, base: Lazy, value: Lazy, axis: int, first: Index) -> Lazy | None:
    """A slice written over a constant, as in gradients, is padding, which can be inlined."""
    stage = base.stage
    if not isinstance(stage, Computed) or stage.body is None or stage.body.op != "constant":
        return None
    after = base.sizes[axis] - first - value.sizes[axis]
    return pad(cx, cx.cast(value, base.dtype), [0, 0] * (base.rank - 1 - axis) + [first, after], stage.body.detail)


def _start_of(region: Lazy, axis: int) -> Index:
    return rewrite(region.coordinates, bindings(axes_of(region.sizes), [0] * region.rank))[axis]


@lowers(aten.slice_scatter.default)
def slice_scatter(
    cx: Context, base: Lazy, value: Lazy, dim: int = 0, start: Any = None, end: Any = None, step: Index = 1
) -> Lazy:
    axis = views.axis_of(base, dim)
    region = views.slice_of(cx, base, dim, start, end, step)
    require(list(map(cx.hint, region.sizes)) == list(map(cx.hint, value.sizes)))
    if step == 1 and base.whole and (padded := _over_constant(cx, base, value, axis, _start_of(region, axis))):
        return padded
    return write_through(cx, base, value, lambda tensor: views.slice_of(cx, tensor, dim, start, end, step))


@lowers(aten.select_scatter.default)
def select_scatter(cx: Context, base: Lazy, value: Lazy, dim: int, index: Index) -> Lazy:
    axis, region = views.axis_of(base, dim), views.select(cx, base, dim, index)
    require(list(map(cx.hint, region.sizes)) == list(map(cx.hint, value.sizes)))
    if base.whole and (
        padded := _over_constant(cx, base, views.unsqueeze(cx, value, axis), axis, _start_of(region, axis))
    ):
        return padded
    return write_through(cx, base, value, lambda tensor: views.select(cx, tensor, dim, index))


@lowers(aten.diagonal_scatter.default)
def diagonal_scatter(cx: Context, base: Lazy, value: Lazy, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Lazy:
    require(views.diagonal(cx, base, offset, dim1, dim2).sizes == value.sizes)
    return write_through(cx, base, value, lambda tensor: views.diagonal(cx, tensor, offset, dim1, dim2))


@lowers(aten.as_strided_scatter.default)
def strided_scatter(
    cx: Context, base: Lazy, value: Lazy, sizes: Sequence[Index], strides: Sequence[Index], offset: Any = None
) -> Lazy:
    reach: Index = 1
    for size, stride in sorted(zip(sizes, strides, strict=True), key=lambda pair: cx.hint(pair[1])):
        require(size == 1 or at_most(reach, stride))  # or else elements overlap
        reach = reach + (size - 1) * stride
    require(tuple(sizes) == value.sizes)
    return write_through(cx, base, value, lambda tensor: views.as_strided(cx, tensor, sizes, strides, offset))


def _zeros(cx: Context, like: Lazy) -> Lazy:
    return cx.map(cx.sizes, lambda _: constant(0, widened(like.dtype)))


@lowers(aten.slice_backward.default)
def slice_backward(cx: Context, gradient: Lazy, _: Any, dim: int, start: Any, end: Any, step: Index) -> Lazy:
    return slice_scatter(cx, _zeros(cx, gradient), gradient, dim, start, end, step)


@lowers(aten.select_backward.default)
def select_backward(cx: Context, gradient: Lazy, _: Any, dim: int, index: Index) -> Lazy:
    return select_scatter(cx, _zeros(cx, gradient), gradient, dim, index)


@lowers(aten.diagonal_backward.default)
def diagonal_backward(cx: Context, gradient: Lazy, _: Any, offset: int, dim1: int, dim2: int) -> Lazy:
    return diagonal_scatter(cx, _zeros(cx, gradient), gradient, offset, dim1, dim2)


@lowers(aten.unfold_backward.default)
def windows_backward(cx: Context, gradient: Lazy, _: Any, dim: int, size: Index, step: Index) -> Lazy:
    require(cx.sizes and gradient.dtype.is_floating_point)
    axis = dim % len(cx.sizes)

    def shares(point: Indices, g: Term) -> list[tuple[Indices, Term]]:
        return [(replaced(point[:-1], axis, point[axis] * step + point[-1]), g)]

    return accumulate(cx, gradient, cx.sizes, [axis, gradient.rank - 1], shares)
