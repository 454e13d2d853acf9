"""Max, average and adaptive pooling in two and three dimensions. ATen maps one dimension to two."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from firesteel.loops import ir
from firesteel.loops.ir.axes import Indices, dense, operations_in
from firesteel.loops.ir.index import Index, Symbol, at_most, dot, maximum, minimum, product
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.filters import cheapest_passes
from firesteel.loops.lower.operators.gather_scatter import checked, scatter_into
from firesteel.loops.lower.operators.promotion import element, require_float
from firesteel.loops.lower.operators.reductions import average
from firesteel.loops.lower.rules import Reason, aten_ops, lowers, require, static
from firesteel.loops.lower.stages import Indirect, Lazy
from firesteel.loops.lower.terms import Mask, Term, apply, from_index, holds, mask_of, where, widened

MAX_UNROLLED = 9  # taps
MAX_REREADS = 2  # of each element, up to which windows hardly overlap
NOT_INDICES = "its indices are not int64 of its shape"

Setting = Index | Sequence[Index]  # one for all axes, or one for each


class PoolWindow(NamedTuple):
    """Along one axis: where the window of an output begins and ends, and its longest count of taps."""

    bounds: Callable[[Index], tuple[Index, Index]]
    taps: Index
    dilation: int = 1


Windows = list[PoolWindow]  # for each of the last axes
UNPOOLED = PoolWindow(lambda i: (i, i + 1), 1)


def _sliding(rank: int, kernel: Setting, stride: Setting = (), padding: Setting = 0, dilation: Setting = 1) -> Windows:
    def window(taps: int, step: int, margin: int, gap: int) -> PoolWindow:
        return PoolWindow(lambda i: (i * step - margin, i * step - margin + (taps - 1) * gap + 1), taps, gap)

    given = kernel, stride or kernel, padding, dilation
    settings = [each if isinstance(each, Sequence) else [each] for each in given]
    return [window(*row) for row in zip(*[static(*each) * (rank // len(each)) for each in settings], strict=True)]


def _adaptive(sizes: Indices, counts: Indices) -> Windows:
    def window(size: Index, count: int) -> PoolWindow:
        exact = size % count == 0
        taps = size // count if exact else size // count + 2
        if isinstance(size, int):
            taps = max(-(-(i + 1) * size // count) - i * size // count for i in range(count))
        return PoolWindow(lambda i: (i * size // count, ((i + 1) * size + count - 1) // count), taps)

    return [window(size, count) for size, count in zip(sizes, static(*counts), strict=True)]


def _passes(cx: Context, x: Lazy, windows: Windows) -> list[tuple[Indices, Windows]]:
    """Give the result's sizes and the windows of each pass. Large windows that overlap go one axis at a time."""
    first = x.rank - len(windows)
    is_sliding = all(not operations_in(each.bounds(Symbol("i"))[0]) for each in windows)
    taps = math.prod(min(cx.hint(each.taps), cx.hint(size)) for each, size in zip(windows, x.sizes[first:]))
    if (is_sliding and taps <= MAX_UNROLLED) or taps * cx.count(cx.sizes) <= MAX_REREADS * cx.count(x.sizes):
        return [(cx.sizes, windows)]
    sizes, passes = x.sizes, []
    for axes in cheapest_passes(cx, x, {axis: (cx.sizes[axis], each.taps) for axis, each in enumerate(windows, first)}):
        sizes = tuple(cx.sizes[axis] if axis in axes else size for axis, size in enumerate(sizes))
        passes.append((sizes, [each if axis in axes else UNPOOLED for axis, each in enumerate(windows, first)]))
    return passes


def _summed(cx: Context, x: Lazy, windows: Windows) -> Lazy:
    for sizes, some in _passes(cx, x, windows):
        x = _pool(cx, "add", x, sizes, some)
    return x


def _pool(
    cx: Context, combine: ir.Combine, x: Lazy, sizes: Indices, windows: Windows, each: Callable[..., Term] | None = None
) -> Lazy:
    """Combine the part of each window that is inside: its elements, or what `each` makes of them.

    That is given an element, the output's point, the element's point and its mask.
    """
    first = x.rank - len(windows)
    # A window that is longer than its axis goes through the axis instead.
    whole = [each.dilation == 1 and cx.hint(each.taps) > cx.hint(size) for each, size in zip(windows, x.sizes[first:])]

    def tap(point: Indices, step: Sequence[Index]) -> Term:
        at: Indices = point[:first]
        inside: Mask = ()
        for window, i, j, size, is_whole in zip(windows, point[first:], step, x.sizes[first:], whole, strict=True):
            start, end = window.bounds(i)
            at += (j if is_whole else start + j * window.dilation,)
            inside += mask_of((at[-1] - start, 0, None) if is_whole else (at[-1], 0, size), (at[-1] - end, None, 0))
        value = each(x.at(at, inside), point, at, inside) if each else x.at(at, inside)
        return where(holds(inside), value, ir.identity(combine, value.dtype))

    taps = [size if is_whole else each.taps for each, size, is_whole in zip(windows, x.sizes[first:], whole)]
    if not all(isinstance(count, int) for count in taps) or math.prod(static(*taps)) > MAX_UNROLLED:
        return cx.fold(combine, sizes, taps, tap)
    steps = list(itertools.product(*map(range, static(*taps))))
    return cx.map(sizes, lambda at: functools.reduce(lambda a, b: apply(combine, a, b), [tap(at, s) for s in steps]))


def _largest(cx: Context, x: Lazy, windows: Windows) -> tuple[Lazy, Lazy]:
    """Find each maximum, and the position of the first one or else of the last NaN, whose positions are negated."""
    require(x.dtype != torch.bool, Reason.IS_BOOL)
    strides = dense(x.sizes[-len(windows) :])
    dtype = torch.int32 if at_most(product(x.sizes[-len(windows) :]), torch.iinfo(torch.int32).max) else torch.int64

    def candidate(best: Lazy, earlier: Lazy | None, value: Term, point: Indices, at: Indices, inside: Mask) -> Term:
        found = earlier.at(at, inside) if earlier else from_index(dot(at[-len(windows) :], strides)).to(dtype)
        is_best = value.eq(best.at(point))
        return where(value.is_nan(), found if earlier else ~found, where(is_best, found, ir.identity("min", dtype)))

    places = None
    for sizes, some in _passes(cx, x, windows):
        best = _pool(cx, "max", x, sizes, some)
        x, places = best, _pool(cx, "min", x, sizes, some, functools.partial(candidate, best, places))
    return x, cx.pointwise(lambda found: where(found < 0, ~found, found), places)


def _divided(
    cx: Context, x: Lazy, sizes: Indices, windows: Windows, with_padding: bool = True, divisor: Index | None = None
) -> Lazy:
    """Divide by the count of each window's elements, with its padding or not, but never with what lies past it."""
    require_float(x)
    require(divisor != 0, "its divisor is 0")

    def length(window: PoolWindow, i: Index, size: Index) -> Index:
        start, end = window.bounds(i)
        margin = -window.bounds(0)[0] if with_padding else 0
        return minimum(end, size + margin) - maximum(start, -margin)

    def quotient(point: Indices) -> Term:
        count = divisor or product(map(length, windows, point[-len(windows) :], sizes[-len(windows) :]))
        return x.at(point) / element(count, widened(x.dtype))

    return cx.map(x.sizes, quotient)


def _covering(window: PoolWindow) -> PoolWindow:
    """Transpose a sliding window, to give the outputs whose windows hold an element."""
    first, end = window.bounds(0)
    step = window.bounds(1)[0] - first
    return PoolWindow(lambda i: ((i - end) // step + 1, (i - first) // step + 1), (window.taps + step - 1) // step)


def _put_back(cx: Context, x: Lazy, indices: Lazy, rank: int, combine: ir.Combine | None) -> Lazy:
    """Scatter into zeros: each element goes to the place in its plane that `indices` names."""
    planes = (*cx.sizes[:-rank], product(cx.sizes[-rank:]))
    if combine is None:
        found = checked(cx, indices, planes[-1])
    else:  # eager checks no index of a gradient, and skips those of -1
        require(indices.dtype == torch.int64 and indices.sizes == x.sizes, NOT_INDICES)
        cx.require_nonempty(planes[-1])
        found = lambda at: Indirect(indices.at(at), planes[-1])
        x = cx.pointwise(lambda g, index: where(index < 0, 0, g), x, indices)
    ordered = range(x.rank - rank, x.rank)
    result = scatter_into(cx, cx.zeros(planes, x.dtype), x, lambda at: [*at[:-rank], found(at)], ordered, combine)
    return result.reshape(cx.sizes)


def _register(rank: int) -> None:
    @lowers(*aten_ops(f"max_pool{rank}d_with_indices"))
    def max_pool(cx: Context, x: Lazy, *settings: Any) -> tuple[Lazy, Lazy]:
        windows = _sliding(rank, *settings[:4])
        for window, size in zip(windows, x.sizes[-rank:], strict=True):
            require(window.dilation <= cx.hint(size), "its dilation is larger than the image")
        return _largest(cx, x, windows)

    @lowers(*aten_ops(f"adaptive_max_pool{rank}d"))
    def adaptive_max_pool(cx: Context, x: Lazy, _: object) -> tuple[Lazy, Lazy]:
        require_float(x)
        return _largest(cx, x, _adaptive(x.sizes[-rank:], cx.sizes[-rank:]))

    @lowers(*aten_ops(f"max_pool{rank}d_with_indices_backward adaptive_max_pool{rank}d_backward"))
    def max_pool_backward(cx: Context, gradient: Lazy, x: Lazy, *rest: Any) -> Lazy:
        return _put_back(cx, gradient, rest[-1], rank, "add")

    @lowers(*aten_ops(f"avg_pool{rank}d"))
    def average_pool(cx: Context, x: Lazy, *settings: Any) -> Lazy:
        """The settings are `kernel, stride, padding, ceil_mode, count_include_pad, divisor`."""
        windows = _sliding(rank, *settings[:3])
        return _divided(cx, _summed(cx, x, windows), x.sizes, windows, *settings[4:])

    @lowers(*aten_ops(f"avg_pool{rank}d_backward"))
    def average_pool_backward(cx: Context, gradient: Lazy, x: Lazy, *settings: Any) -> Lazy:
        windows = _sliding(rank, *settings[:3])
        shares = _divided(cx, gradient, x.sizes, windows, *settings[4:])
        return _summed(cx, shares, list(map(_covering, windows)))

    @lowers(*aten_ops(f"_adaptive_avg_pool{rank}d"))
    def adaptive_average_pool(cx: Context, x: Lazy, _: object) -> Lazy:
        require_float(x)
        if product(cx.sizes[-rank:]) == 1:
            return average(cx, x, range(x.rank - rank, x.rank))
        windows = _adaptive(x.sizes[-rank:], cx.sizes[-rank:])
        return _divided(cx, _summed(cx, x, windows), x.sizes, windows, with_padding=False)

    @lowers(*aten_ops(f"_adaptive_avg_pool{rank}d_backward"))
    def adaptive_average_pool_backward(cx: Context, gradient: Lazy, x: Lazy) -> Lazy:
        """The windows that hold an element are its own window, when pooling the other way."""
        sizes, counts = x.sizes[-rank:], gradient.sizes[-rank:]
        shares = _divided(cx, gradient, x.sizes, _adaptive(sizes, counts), with_padding=False)
        return _summed(cx, shares, _adaptive(counts, sizes))

    @lowers(*aten_ops(f"max_unpool{rank}d"))
    def max_unpool(cx: Context, x: Lazy, indices: Lazy, *_: object) -> Lazy:
        require_float(x)
        require(indices.dtype == torch.int64 and indices.sizes == x.sizes, NOT_INDICES)
        return _put_back(cx, x, indices, rank, None)


_register(2)
_register(3)
