"""Operators that make a tensor of constants, or put one together: factories, padding and concatenation."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.loops.ir import INTEGERS
from firesteel.loops.ir.axes import Indices, axes_of, dense, replaced, with_innermost
from firesteel.loops.ir.index import Expr, Index, at_most, maximum, minimum
from firesteel.loops.lower import layout
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators import views
from firesteel.loops.lower.operators.promotion import ScalarArg, element, full, representable, require_float
from firesteel.loops.lower.rules import Reason, aten, aten_ops, lowers, require, static
from firesteel.loops.lower.stages import BufferStage, Computed, Lazy, StageWrite, reads_in
from firesteel.loops.lower.term_math import fma
from firesteel.loops.lower.terms import Term, constant, from_index, holds, mask_of, where, widened

MAX_INLINED_PIECES = 3  # of a concatenation; a reader computes every piece, under a mask


@lowers(*aten_ops("zeros zeros_like new_zeros zero"), any_sizes=True, value=0)
@lowers(*aten_ops("ones ones_like new_ones"), any_sizes=True, value=1)
@lowers(*aten_ops("full full_like new_full scalar_tensor"), aten.fill.Scalar, any_sizes=True)
def filled(cx: Context, *args: object, value: int | None = None, **options: object) -> Lazy:
    return full(cx, cx.sizes, args[-1] if value is None else value, cx.dtype)


@lowers(aten.empty.memory_format, any_sizes=True)
@lowers(*aten_ops("empty_like empty_strided empty_permuted new_empty new_empty_strided"), any_sizes=True)
def empty(cx: Context, *_: object, **options: object) -> Lazy:
    """Kernels read zeros. ATen gets memory that nothing has written, as when it draws random numbers like it."""
    tensor = filled(cx, value=0)
    assert isinstance(tensor.stage, Computed)
    tensor.stage.undefined = True
    return tensor


@lowers(*aten_ops("arange", "default", "start", "start_step"), any_sizes=True)
def arange(cx: Context, *args: Any, **options: object) -> Lazy:
    start, _, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    whole = all(isinstance(arg, int | Expr) for arg in args)
    require(cx.dtype.is_floating_point or (whole and cx.dtype in INTEGERS), "it makes integers from float bounds")
    if whole:
        return cx.map(cx.sizes, lambda at: from_index(start + at[0] * step), cx.dtype)
    first, stride = element(start, torch.float64), element(step, torch.float64)
    return cx.map(cx.sizes, lambda at: first + stride * from_index(at[0]).to(torch.float64), cx.dtype)


@lowers(aten.eye.default, aten.eye.m)
def eye(cx: Context, *_: object, **options: object) -> Lazy:
    return cx.map(cx.sizes, lambda at: holds(mask_of((at[1] - at[0], 0, 1))), cx.dtype)


@lowers(aten.linspace.default)
def linspace(cx: Context, start: ScalarArg, end: ScalarArg, _: object, **options: object) -> Lazy:
    """Count each half from its own end, so that both ends are exact."""
    require(cx.dtype in (torch.float32, torch.float64), "its dtype is not float32 or float64")
    first, last = element(start, cx.dtype), element(end, cx.dtype)
    (count,) = cx.sizes
    if count == 1:
        return cx.map(cx.sizes, lambda _: first)
    require(cx.symbols.ensures(2, count), "it may have fewer than two steps")
    step = (last - first) / element(count - 1, cx.dtype)

    def value(at: Indices) -> Term:
        rising = fma(step, element(at[0], cx.dtype), first)
        falling = fma(-step, element(count - 1 - at[0], cx.dtype), last)
        return where(holds(mask_of((at[0], None, count // 2))), rising, falling)

    return cx.map(cx.sizes, value)


def stored(cx: Context, x: Lazy, strides: Indices) -> Lazy:
    """Copy `x` into a layout that its readers need to be fast. Unlike a plain copy, this one is never inlined."""
    stage = Computed(x.sizes, x.dtype, strides, pinned=True)
    return cx.assemble(stage, None, lambda copy: [StageWrite.copying(x, copy)])


def contiguous_along(cx: Context, x: Lazy, axis: int) -> Lazy:
    view = layout.strided(x) if isinstance(x.stage, BufferStage) else None
    is_ready = x.sizes[axis] == 1 or (view and view.strides[axis] == 1)
    return x if is_ready else stored(cx, x, with_innermost(x.sizes, axis))


def jointly(cx: Context, sizes: Indices, order: Sequence[int], compute: Callable[[Indices], Sequence[Term]]) -> Lazy:
    """Compute several values at each point in one kernel, so that they share their work. They make a last axis.

    `order` lists the axes, that one too, from the outermost in memory.
    """
    point = axes_of(sizes)
    values = compute(point)
    whole = (*sizes, len(values))

    def write(result: Lazy) -> list[StageWrite]:
        (place, value), *others = ((result.place([*point, n]), value) for n, value in enumerate(values))
        return [StageWrite(sizes, place, value, also=tuple(others))]

    return cx.assemble(Computed(whole, values[0].dtype, dense(whole, tuple(order)), pinned=True), None, write)


def _margins(x: Lazy, padding: Sequence[Index]) -> list[tuple[Index, Index]]:
    pairs = [(padding[n], padding[n + 1]) for n in range(0, len(padding), 2)]
    return [*[(0, 0)] * (x.rank - len(pairs)), *reversed(pairs)]


@lowers(aten.constant_pad_nd.default)
def pad(cx: Context, x: Lazy, padding: Sequence[Index], value: ScalarArg = 0) -> Lazy:
    representable(cx, value, x.dtype)
    cx.require_traced(*padding)
    if all(side == 0 for side in padding):
        return x
    margins = _margins(x, padding)
    fill = element(value, x.dtype)
    sizes = tuple(before + size + after for size, (before, after) in zip(x.sizes, margins, strict=True))
    point = axes_of(sizes)
    shifts = [before for before, _ in margins]
    inside = mask_of(*[(i, shift, shift + size) for i, shift, size in zip(point, shifts, x.sizes, strict=True)])
    body = where(holds(inside), x.at([i - shift for i, shift in zip(point, shifts, strict=True)], inside), fill)
    stage = cx.computed(sizes, body.stored_as(x.dtype))
    if not inside or not all(at_most(0, side) for side in padding):
        return Lazy.of(cx.add(stage))

    def writes(result: Lazy) -> list[StageWrite]:
        """Write the interior by itself, so that it can be the epilogue of a contraction."""
        interior = result.view(x.sizes, lambda at: [i + shift for i, shift in zip(at, shifts, strict=True)])
        border = StageWrite(sizes, result.place(point), fill, only_where=~holds(inside))
        return [border, StageWrite.copying(x, interior)]

    return cx.assemble(stage, None, writes)


def _unpadding(cx: Context, x: Lazy, padding: Indices, reflects: bool) -> Callable[[Indices], list[Index]]:
    """Make the map from a point of the padded tensor to the element of `x` that it repeats."""
    require(x.dtype != torch.bool, Reason.IS_BOOL)
    cx.require_nonempty(*x.sizes)
    require(not reflects or all(at_most(0, side) for side in padding), "its padding may be negative")

    def source(i: Index, margin: tuple[Index, Index], size: Index) -> Index:
        if margin == (0, 0):
            return i
        i, last = i - margin[0], size - 1
        return minimum(maximum(i, -i), 2 * last - i) if reflects else minimum(maximum(i, 0), last)

    return lambda point: list(map(source, point, _margins(x, padding), x.sizes))


@lowers(*aten_ops("replication_pad1d replication_pad2d replication_pad3d"), reflects=False)
@lowers(*aten_ops("reflection_pad1d reflection_pad2d reflection_pad3d"), reflects=True)
def pad_with_edges(cx: Context, x: Lazy, padding: Indices, *, reflects: bool) -> Lazy:
    return x.view(cx.sizes, _unpadding(cx, x, padding, reflects))


@lowers(*aten_ops("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward"), reflects=False)
@lowers(*aten_ops("reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward"), reflects=True)
def pad_with_edges_backward(cx: Context, gradient: Lazy, x: Lazy, padding: Indices, *, reflects: bool) -> Lazy:
    source = _unpadding(cx, x, padding, reflects)
    padded = range(x.rank - len(padding) // 2, x.rank)
    if not all(at_most(0, side) for side in padding):
        return cx.scatter_add(gradient, x.sizes, padded, lambda point, g: [(source(point), g)])
    # Copy the interior, and add only the border to it: on each side of each axis, a slab that spans the later ones.
    corner: Indices = (0,) * x.rank
    sizes, slabs = gradient.sizes, []
    for axis, (before, after) in enumerate(_margins(x, padding)):
        for start, length in (0, before), (before + x.sizes[axis], after):
            slabs.append((replaced(corner, axis, start), replaced(sizes, axis, length)))
        corner, sizes = replaced(corner, axis, before), replaced(sizes, axis, x.sizes[axis])
    shifted = lambda point, by: tuple(i + offset for i, offset in zip(point, by, strict=True))

    def write(sums: Lazy, start: Indices, slab: Indices) -> StageWrite:
        point = shifted(axes_of(slab), start)
        return StageWrite(slab, sums.place(source(point)), gradient.at(point), tuple(padded), "add")

    interior = cx.map(x.sizes, lambda at: gradient.at(shifted(at, corner)) + 0, widened(gradient.dtype))
    return cx.update(interior, lambda sums: [write(sums, *slab) for slab in slabs if 0 not in slab[1]])


@lowers(aten.tril.default, upper=False)
@lowers(aten.triu.default, upper=True)
def triangle(cx: Context, x: Lazy, diagonal: Index = 0, *, upper: bool) -> Lazy:
    first, stop = (diagonal, None) if upper else (None, diagonal + 1)
    return cx.map(x.sizes, lambda at: where(holds(mask_of((at[-1] - at[-2], first, stop))), x.at(at), 0), x.dtype)


@lowers(aten.diag_embed.default)
def diag_embed(cx: Context, x: Lazy, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Lazy:
    row, column = (dim % (x.rank + 1) for dim in (dim1, dim2))

    def value(point: Indices) -> Term:
        others = [i for axis, i in enumerate(point) if axis not in (row, column)]
        step = point[row if static(offset)[0] >= 0 else column]
        found = x.at([*others, step], mask_of((step, None, x.sizes[-1])))
        return where(holds(mask_of((point[column] - point[row], offset, offset + 1))), found, 0)

    return cx.map(cx.sizes, value, x.dtype)


def _patches(image: Indices, *settings: Sequence[Index]) -> tuple[Indices, Indices, Callable[[Indices], Indices]]:
    """Return the sizes of the padded image and of its patches, by tap and then by place, and the map between them."""
    kernel, dilation, padding, stride = (static(*each) * (2 // len(each)) for each in settings)
    padded = (*image[:-2], *(size + 2 * margin for size, margin in zip(image[-2:], padding)))
    axes = zip(padded[-2:], kernel, dilation, stride)
    counts = [(size - gap * (taps - 1) - 1) // step + 1 for size, taps, gap, step in axes]

    def locate(at: Indices) -> Indices:
        return (*at[:-4], at[-4] * dilation[0] + at[-2] * stride[0], at[-3] * dilation[1] + at[-1] * stride[1])

    return padded, (*image[:-2], *kernel, *counts), locate


@lowers(aten.im2col.default)
def im2col(cx: Context, x: Lazy, kernel: Indices, dilation: Indices, padding: Indices, stride: Indices) -> Lazy:
    _, sizes, locate = _patches(x.sizes, kernel, dilation, padding, stride)
    return pad(cx, x, [padding[-1]] * 2 + [padding[0]] * 2).view(sizes, locate).reshape(cx.sizes)


@lowers(aten.col2im.default)
def col2im(cx: Context, x: Lazy, _: object, kernel: Indices, gaps: Indices, padding: Indices, stride: Indices) -> Lazy:
    require_float(x)
    padded, sizes, locate = _patches(cx.sizes, kernel, gaps, padding, stride)
    ordered = range(len(sizes) - 4, len(sizes))
    sums = cx.scatter_add(x.reshape(sizes), padded, ordered, lambda at, value: [(locate(at), value)])
    return sums.view(cx.sizes, lambda at: (*at[:-2], at[-2] + padding[0], at[-1] + padding[-1]))


@lowers(aten.cat.default, any_sizes=True)
def concatenate(cx: Context, tensors: Sequence[Lazy], dim: int = 0) -> Lazy:
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    pieces = [cx.cast(tensor, dtype) for tensor in tensors if 0 not in tensor.sizes]
    if not pieces:
        return cx.map(cx.sizes, lambda _: constant(0, dtype), dtype)
    axis = views.axis_of(pieces[0], dim)
    across = {replaced(tensor.sizes, axis, 1) for tensor in tensors if tensor.sizes != (0,)}
    if len(across) > 1:
        cx.require_traced(*itertools.chain(*across))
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
    if len(pieces) <= MAX_INLINED_PIECES:
        body = read(len(pieces) - 1)
        for number in reversed(range(len(pieces) - 1)):
            body = where(holds(mask_of((point[axis], None, starts[number + 1]))), read(number), body)
        stage.body = body.stored_as(dtype)
        stage.depth = len(pieces) + 2
        stage.loads = len(pieces)

    def writes(result: Lazy) -> list[StageWrite]:
        regions = (views.narrow(result, axis, start, piece.sizes[axis]) for start, piece in zip(starts, pieces))
        return list(map(StageWrite.copying, pieces, regions))

    return cx.assemble(stage, None, writes)


@lowers(aten.stack.default)
def stack(cx: Context, tensors: Sequence[Lazy], dim: int = 0) -> Lazy:
    return concatenate(cx, [views.unsqueeze(cx, tensor, dim) for tensor in tensors], dim)


@lowers(aten.roll.default)
def roll(cx: Context, x: Lazy, shifts: Sequence[Index], dims: Sequence[int] = ()) -> Lazy:
    if not dims:
        return roll(cx, x.flatten(), shifts, [0]).reshape(x.sizes)
    require(x.rank, Reason.NO_AXES)
    cx.require_nonempty(*x.sizes)
    for shift, dim in zip(shifts, dims, strict=True):
        axis = views.axis_of(x, dim)
        size = x.sizes[axis]
        wrapped = shift % size
        tail, head = views.narrow(x, axis, size - wrapped, wrapped), views.narrow(x, axis, 0, size - wrapped)
        x = concatenate(cx, [tail, head], axis)
    return x


@lowers(aten.block_diag.default)
def block_diagonal(cx: Context, tensors: Sequence[Lazy]) -> Lazy:
    require(all(tensor.rank <= 2 for tensor in tensors), "a block has more than two dimensions")
    blocks = [cx.cast(tensor, cx.dtype).reshape((1, 1, *tensor.sizes)[-2:]) for tensor in tensors]
    starts = list(itertools.accumulate([block.sizes[1] for block in blocks], initial=0))
    rows = [pad(cx, block, [start, starts[-1] - end]) for block, start, end in zip(blocks, starts, starts[1:])]
    return concatenate(cx, rows)
