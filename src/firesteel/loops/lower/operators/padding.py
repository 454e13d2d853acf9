"""Padding, and the other operators that put constants around their operand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.loops.ir.index import Index, at_most, maximum, minimum
from firesteel.loops.lower.axes import Indices, axes_of
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.lazy import Lazy, Write
from firesteel.loops.lower.operators.promotion import aten, element, overloads, representable
from firesteel.loops.lower.operators.writes import accumulate, writing
from firesteel.loops.lower.rules import lowers, require, static
from firesteel.loops.lower.terms import Term, holds, mask_of, where

Locate = Callable[[Indices], Indices]


def _margins(x: Lazy, padding: Sequence[Index]) -> list[tuple[Index, Index]]:
    pairs = [(padding[n], padding[n + 1]) for n in range(0, len(padding), 2)]
    return [*[(0, 0)] * (x.rank - len(pairs)), *reversed(pairs)]


@lowers(aten.constant_pad_nd.default)
def pad(cx: Context, x: Lazy, padding: Sequence[Index], value: Any = 0) -> Lazy:
    representable(cx, value, x.dtype)
    require(not cx.symbols.data_dependent(padding))
    if all(side == 0 for side in padding):
        return x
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


def _replicated(i: Index, last: Index) -> Index:
    return minimum(maximum(i, 0), last)


def _reflected(i: Index, last: Index) -> Index:
    return minimum(maximum(i, -i), 2 * last - i)


def _register(name: str, fold: Callable[[Index, Index], Index]) -> None:
    """`fold` takes a coordinate that may be outside, and the last one inside, to one inside."""

    def source(x: Lazy, padding: Sequence[Index], point: Indices) -> list[Index]:
        places = zip(point, _margins(x, padding), x.sizes, strict=True)
        return [i if margin == (0, 0) else fold(i - margin[0], size - 1) for i, margin, size in places]

    def require_inside(cx: Context, x: Lazy, padding: Sequence[Index]) -> None:
        require(x.dtype != torch.bool and cx.never_empty(*x.sizes))
        require(fold is _replicated or all(at_most(0, side) for side in padding))

    @lowers(*overloads(f"{name}_pad1d {name}_pad2d {name}_pad3d"))
    def forward(cx: Context, x: Lazy, padding: Sequence[Index]) -> Lazy:
        require_inside(cx, x, padding)
        return x.view(cx.sizes, lambda point: source(x, padding, point))

    @lowers(*overloads(f"{name}_pad1d_backward {name}_pad2d_backward {name}_pad3d_backward"))
    def backward(cx: Context, gradient: Lazy, x: Lazy, padding: Sequence[Index]) -> Lazy:
        require_inside(cx, x, padding)
        padded = range(x.rank - len(padding) // 2, x.rank)
        return accumulate(cx, gradient, x.sizes, padded, lambda point, g: [(source(x, padding, point), g)])


_register("replication", _replicated)
_register("reflection", _reflected)


@lowers(aten.tril.default)
def lower_triangle(cx: Context, x: Lazy, diagonal: Index = 0) -> Lazy:
    return cx.map(
        x.sizes, lambda at: where(holds(mask_of((at[-1] - at[-2], None, diagonal + 1))), x.at(at), 0), x.dtype
    )


@lowers(aten.triu.default)
def upper_triangle(cx: Context, x: Lazy, diagonal: Index = 0) -> Lazy:
    return cx.map(x.sizes, lambda at: where(holds(mask_of((at[-1] - at[-2], diagonal, None))), x.at(at), 0), x.dtype)


@lowers(aten.diag_embed.default)
def on_a_diagonal(cx: Context, x: Lazy, offset: Any = 0, dim1: int = -2, dim2: int = -1) -> Lazy:
    row, column = (dim % (x.rank + 1) for dim in (dim1, dim2))

    def value(point: Indices) -> Term:
        others = [i for axis, i in enumerate(point) if axis not in (row, column)]
        step = point[row if static(offset)[0] >= 0 else column]
        found = x.at([*others, step], mask_of((step, None, x.sizes[-1])))
        return where(holds(mask_of((point[column] - point[row], offset, offset + 1))), found, 0)

    return cx.map(cx.sizes, value, x.dtype)


def _patches(image: Indices, *settings: Sequence[Index]) -> tuple[Indices, Indices, Locate]:
    """The sizes of the padded image and of its patches, by tap and then by place, and where each element lies."""
    kernel, dilation, padding, stride = (static(*each) * (2 // len(each)) for each in settings)
    padded = (*image[:-2], *(size + 2 * margin for size, margin in zip(image[-2:], padding)))
    counts = [
        (size - gap * (taps - 1) - 1) // step + 1
        for size, taps, gap, step in zip(padded[-2:], kernel, dilation, stride)
    ]

    def locate(at: Indices) -> Indices:
        return (*at[:-4], at[-4] * dilation[0] + at[-2] * stride[0], at[-3] * dilation[1] + at[-1] * stride[1])

    return padded, (*image[:-2], *kernel, *counts), locate


@lowers(aten.im2col.default)
def image_to_columns(cx: Context, x: Lazy, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Lazy:
    _, sizes, locate = _patches(x.sizes, kernel, dilation, padding, stride)
    return pad(cx, x, [padding[-1]] * 2 + [padding[0]] * 2).view(sizes, locate).reshape(cx.sizes)


@lowers(aten.col2im.default)
def columns_to_image(cx: Context, x: Lazy, _: Any, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Lazy:
    require(x.dtype.is_floating_point)
    padded, sizes, locate = _patches(cx.sizes, kernel, dilation, padding, stride)
    ordered = range(len(sizes) - 4, len(sizes))
    sums = accumulate(cx, x.reshape(sizes), padded, ordered, lambda at, value: [(locate(at), value)])
    return sums.view(cx.sizes, lambda at: (*at[:-2], at[-2] + padding[0], at[-1] + padding[-1]))
