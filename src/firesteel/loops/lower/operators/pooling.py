"""Max, average and adaptive pooling in two and three dimensions. ATen maps one dimension to two."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from firesteel.loops import ir
from firesteel.loops.ir.index import Index, dot, maximum, minimum, product
from firesteel.loops.lower.axes import Indices, axes_of, dense
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.lazy import Lazy, Write
from firesteel.loops.lower.operators.indexing import checked
from firesteel.loops.lower.operators.promotion import element, overloads
from firesteel.loops.lower.operators.reductions import average
from firesteel.loops.lower.rules import lowers, require, static
from firesteel.loops.lower.terms import (
    Mask,
    Term,
    apply,
    constant,
    extreme,
    holds,
    mask_of,
    position,
    where,
    widened,
)

MOST_UNROLLED = 9


class Window(NamedTuple):
    """Along one axis: where the window of an output begins and ends, and its longest count of taps."""

    bounds: Callable[[Index], tuple[Index, Index]]
    taps: Index
    dilation: int = 1


def _sliding(rank: int, kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,)) -> list[Window]:
    def window(taps: int, step: int, margin: int, gap: int) -> Window:
        return Window(lambda i: (i * step - margin, i * step - margin + (taps - 1) * gap + 1), taps, gap)

    settings = [
        each if isinstance(each, Sequence) else [each] for each in (kernel, stride or kernel, padding, dilation)
    ]
    return [window(*row) for row in zip(*[static(*each) * (rank // len(each)) for each in settings], strict=True)]


def _adaptive(sizes: Indices, counts: Indices) -> list[Window]:
    def window(size: Index, count: int) -> Window:
        exact = size % count == 0
        taps = size // count if exact else size // count + 2
        if isinstance(size, int):
            taps = max(-(-(i + 1) * size // count) - i * size // count for i in range(count))
        return Window(lambda i: (i * size // count, ((i + 1) * size + count - 1) // count), taps)

    return [window(size, count) for size, count in zip(sizes, static(*counts), strict=True)]


def _pool(
    cx: Context, combine: str, x: Lazy, windows: Sequence[Window], each: Callable[[Term, Indices, Indices], Term]
) -> Lazy:
    """Combines `each(element, the output's point, the element's)` over the part of each window that is inside."""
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
        value = each(x.at(at, inside), point, at)
        return where(holds(inside), value, ir.identity(combine, value.dtype))

    taps = [size if is_whole else each.taps for each, size, is_whole in zip(windows, x.sizes[first:], whole)]
    if not all(isinstance(count, int) for count in taps) or math.prod(static(*taps)) > MOST_UNROLLED:
        return cx.fold(combine, cx.sizes, taps, tap)
    steps = list(itertools.product(*map(range, static(*taps))))
    return cx.map(cx.sizes, lambda at: functools.reduce(lambda a, b: apply(combine, a, b), [tap(at, s) for s in steps]))


def _largest(cx: Context, x: Lazy, windows: Sequence[Window]) -> tuple[Lazy, Lazy]:
    """The position is that of the first maximum or of the last NaN, for which reason a NaN's is negated."""
    require(x.dtype != torch.bool)
    best = _pool(cx, "max", x, windows, lambda value, *_: value)
    strides = dense(x.sizes[-len(windows) :])

    def candidate(value: Term, point: Indices, at: Indices) -> Term:
        found = position(dot(at[-len(windows) :], strides))
        return where(value.is_nan(), ~found, where(value.eq(best.at(point)), found, extreme(torch.int64, True)))

    return best, cx.pointwise(lambda found: where(found < 0, ~found, found), _pool(cx, "min", x, windows, candidate))


def _divisor(sizes: Indices, windows: Sequence[Window], point: Indices, with_padding: bool) -> Index:
    """The count of a window's elements, which takes in the padding or not, but never what lies past it."""
    lengths = []
    for window, i, size in zip(windows, point[-len(windows) :], sizes[-len(windows) :], strict=True):
        (start, end), margin = window.bounds(i), -window.bounds(0)[0] if with_padding else 0
        lengths.append(minimum(end, size + margin) - maximum(start, -margin))
    return product(lengths)


def _divided(cx: Context, x: Lazy, sizes: Indices, windows: Sequence[Window], with_padding: bool, divisor: Any) -> Lazy:
    require(x.dtype.is_floating_point and divisor != 0)

    def quotient(point: Indices) -> Term:
        count = _divisor(sizes, windows, point, with_padding) if divisor is None else divisor
        return x.at(point) / element(count, widened(x.dtype))

    return cx.map(x.sizes, quotient)


def _covering(windows: Sequence[Window]) -> list[Window]:
    """Along each axis, the sliding windows that hold an element."""

    def covering(window: Window) -> Window:
        first, end = window.bounds(0)
        step = window.bounds(1)[0] - first
        return Window(lambda i: ((i - end) // step + 1, (i - first) // step + 1), (window.taps + step - 1) // step)

    return [covering(window) for window in windows]


def _sums(cx: Context, x: Lazy, windows: Sequence[Window]) -> Lazy:
    return _pool(cx, "add", x, windows, lambda value, *_: value)


def _put_back(cx: Context, x: Lazy, indices: Lazy, rank: int, combine: ir.Combine | None) -> Lazy:
    """Zeros, but for each element at the place in its plane that `indices` names."""
    planes, point = (*cx.sizes[:-rank], product(cx.sizes[-rank:])), axes_of(x.sizes)
    place = [*point[:-rank], checked(cx, indices, planes[-1])(point)]
    ordered, zeros = tuple(range(x.rank - rank, x.rank)), cx.map(planes, lambda _: constant(0, widened(x.dtype)))
    return cx.update(zeros, lambda out: [Write(x.sizes, out.place(place), x.at(point), ordered, combine)]).reshape(
        cx.sizes
    )


def _register(rank: int) -> None:
    @lowers(*overloads(f"max_pool{rank}d_with_indices"))
    def max_pool(cx: Context, x: Lazy, *settings: Any) -> tuple[Lazy, Lazy]:
        windows = _sliding(rank, *settings[:4])
        require(all(window.dilation <= cx.hint(size) for window, size in zip(windows, x.sizes[-rank:], strict=True)))
        return _largest(cx, x, windows)

    @lowers(*overloads(f"adaptive_max_pool{rank}d"))
    def adaptive_max_pool(cx: Context, x: Lazy, _: Any) -> tuple[Lazy, Lazy]:
        require(x.dtype.is_floating_point)
        return _largest(cx, x, _adaptive(x.sizes[-rank:], cx.sizes[-rank:]))

    @lowers(*overloads(f"max_pool{rank}d_with_indices_backward adaptive_max_pool{rank}d_backward"))
    def max_pool_backward(cx: Context, gradient: Lazy, x: Lazy, *rest: Any) -> Lazy:
        return _put_back(cx, gradient, rest[-1], rank, "add")

    @lowers(*overloads(f"avg_pool{rank}d"))
    def average_pool(
        cx: Context,
        x: Lazy,
        kernel: Any,
        stride: Any = (),
        padding: Any = (0,),
        ceil_mode: bool = False,
        with_padding: bool = True,
        divisor: Any = None,
    ) -> Lazy:
        windows = _sliding(rank, kernel, stride, padding)
        return _divided(cx, _sums(cx, x, windows), x.sizes, windows, with_padding, divisor)

    @lowers(*overloads(f"avg_pool{rank}d_backward"))
    def average_pool_backward(cx: Context, gradient: Lazy, x: Lazy, *settings: Any) -> Lazy:
        windows = _sliding(rank, *settings[:3])
        return _sums(cx, _divided(cx, gradient, x.sizes, windows, *settings[4:]), _covering(windows))

    @lowers(*overloads(f"_adaptive_avg_pool{rank}d"))
    def adaptive_average_pool(cx: Context, x: Lazy, _: Any) -> Lazy:
        require(x.dtype.is_floating_point)
        if product(cx.sizes[-rank:]) == 1:
            return average(cx, x, range(x.rank - rank, x.rank))
        windows = _adaptive(x.sizes[-rank:], cx.sizes[-rank:])
        return _divided(cx, _sums(cx, x, windows), x.sizes, windows, False, None)

    @lowers(*overloads(f"_adaptive_avg_pool{rank}d_backward"))
    def adaptive_average_pool_backward(cx: Context, gradient: Lazy, x: Lazy) -> Lazy:
        """The windows that hold an element are its own window, when pooling the other way."""
        sizes, counts = x.sizes[-rank:], gradient.sizes[-rank:]
        return _sums(
            cx, _divided(cx, gradient, x.sizes, _adaptive(sizes, counts), False, None), _adaptive(counts, sizes)
        )

    @lowers(*overloads(f"max_unpool{rank}d"))
    def max_unpool(cx: Context, x: Lazy, indices: Lazy, *_: Any) -> Lazy:
        require(x.dtype.is_floating_point and indices.dtype == torch.int64 and indices.sizes == x.sizes)
        return _put_back(cx, x, indices, rank, None)


_register(2)
_register(3)
