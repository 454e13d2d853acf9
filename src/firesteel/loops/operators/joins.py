"""Concatenation, padding, and writes through views.

Most have two forms. Inlined, an element is chosen by masked loads. Stored, each piece is a dense kernel that
writes its own region, so a growing cache is copied at the speed of memory.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.loops import layout
from firesteel.loops.axes import Indices, axes_of, bindings, replaced, rewrite
from firesteel.loops.context import Context
from firesteel.loops.index import Index, at_most, maximum, minimum, product
from firesteel.loops.lazy import Computed, Lazy, Read, Write, reads_in
from firesteel.loops.operators import views
from firesteel.loops.operators.promotion import aten, element, overloads, representable
from firesteel.loops.rules import lowers, require, static
from firesteel.loops.terms import Term, constant, holds, mask_of, where, widened

MOST_INLINED_PIECES = 3


def writing(region: Lazy, value: Lazy) -> Write:
    point = axes_of(value.sizes)
    return Write(value.sizes, region.place(point), value.at(point))


@lowers(aten.cat.default, any_sizes=True)
def concatenate(cx: Context, tensors: Sequence[Lazy], dim: int = 0) -> Lazy:
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    pieces = [cx.cast(tensor, dtype) for tensor in tensors if 0 not in tensor.sizes]
    if not pieces:
        return cx.map(cx.sizes, lambda _: constant(0, dtype), dtype)
    axis = views.axis_of(pieces[0], dim)
    across = {replaced(tensor.sizes, axis, 1) for tensor in tensors if tensor.sizes != (0,)}
    require(len(across) == 1 or not cx.symbols.data_dependent([size for sizes in across for size in sizes]))
    if len(pieces) == 1:
        return pieces[0]
    starts = list(itertools.accumulate([piece.sizes[axis] for piece in pieces], initial=0))
    sizes = replaced(pieces[0].sizes, axis, starts[-1])
    point = axes_of(sizes)

    def read(number: int) -> Term:
        mask = mask_of((point[axis], starts[number], starts[number + 1]))
        return pieces[number].at(replaced(point, axis, point[axis] - starts[number]), mask)

    largest = max(range(len(pieces)), key=lambda number: cx.count(pieces[number].sizes))
    stage = Computed(sizes, dtype, layout.preferred(sizes, reads_in(read(largest)), cx.hint))
    if len(pieces) <= MOST_INLINED_PIECES:
        body = read(len(pieces) - 1)
        for number in reversed(range(len(pieces) - 1)):
            body = where(holds(mask_of((point[axis], None, starts[number + 1]))), read(number), body)
        stage.body, stage.depth, stage.loads = body.stored_as(dtype), len(pieces) + 2, len(pieces)

    def writes(result: Lazy) -> list[Write]:
        regions = (
            views.narrow(result, axis, start, piece.sizes[axis]) for start, piece in zip(starts, pieces, strict=False)
        )
        return [writing(region, piece) for region, piece in zip(regions, pieces, strict=True)]

    return cx.assemble(stage, None, writes)


@lowers(aten.stack.default)
def stack(cx: Context, tensors: Sequence[Lazy], dim: int = 0) -> Lazy:
    return concatenate(cx, [views.unsqueeze(cx, tensor, dim) for tensor in tensors], dim)


@lowers(aten.roll.default)
def roll(cx: Context, x: Lazy, shifts: Sequence[Index], dims: Sequence[int] = ()) -> Lazy:
    if not dims:
        return roll(cx, x.reshape([product(x.sizes)]), shifts, [0]).reshape(x.sizes)
    require(x.rank and cx.never_empty(*x.sizes))
    for shift, dim in zip(shifts, dims, strict=True):
        axis = views.axis_of(x, dim)
        size = x.sizes[axis]
        wrapped = shift % size
        x = concatenate(
            cx, [views.narrow(x, axis, size - wrapped, wrapped), views.narrow(x, axis, 0, size - wrapped)], axis
        )
    return x


def _margins(x: Lazy, padding: Sequence[Index]) -> list[tuple[Index, Index]]:
    pairs = [(padding[n], padding[n + 1]) for n in range(0, len(padding), 2)]
    return [*[(0, 0)] * (x.rank - len(pairs)), *reversed(pairs)]


@lowers(aten.constant_pad_nd.default)
def pad(cx: Context, x: Lazy, padding: Sequence[Index], value: Any = 0) -> Lazy:
    representable(cx, value, x.dtype)
    require(not cx.symbols.data_dependent(padding))
    margins, fill = _margins(x, padding), element(value, x.dtype)
    sizes = tuple(before + size + after for size, (before, after) in zip(x.sizes, margins, strict=True))
    point, shifts = axes_of(sizes), [before for before, _ in margins]
    inside = mask_of(*[(i, shift, shift + size) for i, shift, size in zip(point, shifts, x.sizes, strict=True)])
    body = where(holds(inside), x.at([i - shift for i, shift in zip(point, shifts, strict=True)], inside), fill)
    stage = cx.computed(sizes, body.stored_as(x.dtype))
    if not inside or not all(at_most(0, side) for side in padding):
        return Lazy.of(cx.add(stage))

    def writes(result: Lazy) -> list[Write]:
        """The interior is written apart, so that it can be the epilogue of a product."""
        interior = result.view(x.sizes, lambda at: [i + shift for i, shift in zip(at, shifts, strict=True)])
        border = Write(sizes, result.place(point), fill, only_where=~holds(inside))
        return [border, writing(interior, x)]

    return cx.assemble(stage, None, writes)


def _padded_by(x: Lazy, sizes: Indices, padding: Sequence[Index], fold: Callable[[Index, Index], Index]) -> Lazy:
    """`fold` takes a coordinate that may be outside, and the last one inside, to one inside."""
    margins = _margins(x, padding)

    def locate(point: Indices) -> list[Index]:
        places = zip(point, margins, x.sizes, strict=True)
        return [i if margin == (0, 0) else fold(i - margin[0], size - 1) for i, margin, size in places]

    return x.view(sizes, locate)


@lowers(*overloads("replication_pad1d replication_pad2d replication_pad3d"))
def replicate(cx: Context, x: Lazy, padding: Sequence[Index]) -> Lazy:
    require(x.dtype != torch.bool and cx.never_empty(*x.sizes))
    return _padded_by(x, cx.sizes, padding, lambda i, last: minimum(maximum(i, 0), last))


@lowers(*overloads("reflection_pad1d reflection_pad2d reflection_pad3d"))
def reflect(cx: Context, x: Lazy, padding: Sequence[Index]) -> Lazy:
    require(x.dtype != torch.bool and min(static(*padding)) >= 0)
    return _padded_by(x, cx.sizes, padding, lambda i, last: minimum(maximum(i, -i), 2 * last - i))


@lowers(aten.tril.default)
def lower_triangle(cx: Context, x: Lazy, diagonal: Index = 0) -> Lazy:
    return cx.map(
        x.sizes, lambda at: where(holds(mask_of((at[-1] - at[-2], None, diagonal + 1))), x.at(at), 0), x.dtype
    )


@lowers(aten.triu.default)
def upper_triangle(cx: Context, x: Lazy, diagonal: Index = 0) -> Lazy:
    return cx.map(x.sizes, lambda at: where(holds(mask_of((at[-1] - at[-2], diagonal, None))), x.at(at), 0), x.dtype)


def write_through(cx: Context, base: Lazy, value: Lazy, region_of: Callable[[Lazy], Lazy]) -> Lazy:
    """`base`, with `value` in the view that `region_of` makes of it."""
    old = region_of(base)
    if old is base:
        return cx.cast(value, base.dtype)
    stage = value.stage
    if isinstance(stage, Computed) and stage.base is not None and value.whole and value.dtype == base.dtype:
        if (stage.base.stage, stage.base.sizes, stage.base.coordinates) == (old.stage, old.sizes, old.coordinates):
            return cx.update(base, lambda result: [_moved(write, region_of(result)) for write in stage.writes])
    value = cx.apart_from(base, cx.cast(value, base.dtype))
    return cx.update(base, lambda result: [writing(region_of(result), value)])


def _moved(write: Write, region: Lazy) -> Write:
    """An update of a region that is then written back is an update of the whole, and a smaller one."""
    place = write.place
    coordinates = rewrite(region.coordinates, bindings(axes_of(region.sizes), place.coordinates))
    return write._replace(place=Read(region.stage, coordinates, (), dict(zip(place.detail, place.args, strict=True))))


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
