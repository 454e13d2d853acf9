"""Concatenation."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch

from firesteel.loops.ir.index import Index, product
from firesteel.loops.lower import layout
from firesteel.loops.lower.axes import axes_of, replaced
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.lazy import Computed, Lazy, Write, reads_in
from firesteel.loops.lower.operators import views
from firesteel.loops.lower.operators.padding import pad
from firesteel.loops.lower.operators.promotion import aten
from firesteel.loops.lower.operators.writes import writing
from firesteel.loops.lower.rules import lowers, require
from firesteel.loops.lower.terms import Term, constant, holds, mask_of, where

MOST_INLINED_PIECES = 3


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


@lowers(aten.block_diag.default)
def block_diagonal(cx: Context, tensors: Sequence[Lazy]) -> Lazy:
    require(all(tensor.rank <= 2 for tensor in tensors))
    blocks = [cx.cast(tensor, cx.dtype).reshape((1, 1, *tensor.sizes)[-2:]) for tensor in tensors]
    starts = list(itertools.accumulate([block.sizes[1] for block in blocks], initial=0))
    bands = [pad(cx, block, [start, starts[-1] - end]) for block, start, end in zip(blocks, starts, starts[1:])]
    return concatenate(cx, bands)
