"""Nearest, linear and cubic resampling, one axis after another, with source positions computed as eager does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.loops.axes import Indices, replaced
from firesteel.loops.context import Context
from firesteel.loops.index import Index, divide_exactly
from firesteel.loops.lazy import Lazy, Lookup
from firesteel.loops.operators.promotion import aten, element, overloads
from firesteel.loops.rules import lowers, require, static
from firesteel.loops.terms import Term, clamp, constant, floor, larger, position, smaller, where, widened

_CUBIC = -0.75


def _step(size: Index, count: Index, factor: Any, corners: bool, dtype: torch.dtype) -> Term:
    """The distance between two outputs, in inputs."""
    if corners:
        return constant(0, dtype) if count == 1 else element(size - 1, dtype) / larger(element(count - 1, dtype), 1)
    return constant(1 / factor, dtype) if factor and factor > 0 else element(size, dtype) / element(count, dtype)


def _by_axis(cx: Context, x: Lazy, factors: Sequence[Any], resample: Callable[[Lazy, int, Index, Any], Lazy]) -> Lazy:
    require(x.dtype.is_floating_point and cx.never_empty(*x.sizes))
    static(*[factor for factor in factors if factor is not None])
    padded = [*factors, *[None] * x.rank]
    for axis in reversed(range(2, x.rank)):
        x = resample(x, axis, cx.sizes[axis], padded[axis - 2])
    return x


def _pick(x: Lazy, point: Indices, axis: int, index: Term) -> Term:
    return x.at([*point[:axis], Lookup(index, x.sizes[axis]), *point[axis + 1 :]])


def _nearest(shift: float) -> Callable[..., Lazy]:
    def rule(cx: Context, x: Lazy, _: Any, *factors: Any) -> Lazy:
        def resample(x: Lazy, axis: int, count: Index, factor: Any) -> Lazy:
            size, sizes = x.sizes[axis], replaced(x.sizes, axis, count)
            times = divide_exactly(count, size)
            if times in (1, 2, 4, 8, 16) and factor in (None, times):
                return x.view(sizes, lambda point: replaced(point, axis, point[axis] // times))
            # Eager ignores the factor where the sizes stay or double, but only in some layouts.
            require(factor is None or not 1 <= factor < 3 or (isinstance(size, int) and times not in (1, 2)))
            step, last = _step(size, count, factor, False, widened(x.dtype)), element(size - 1, torch.int64)

            def source(point: Indices) -> Term:
                return smaller(floor((position(point[0]).to(step.dtype) + shift) * step).to(torch.int64), last)

            require(x.dtype != torch.float64)  # there the precision of the position depends on the layout too
            table = cx.map([count], source)
            return cx.map(sizes, lambda point: _pick(x, point, axis, table.at([point[axis]])), x.dtype)

        return _by_axis(cx, x, factors, resample)

    return rule


lowers(*overloads("upsample_nearest1d upsample_nearest2d upsample_nearest3d"))(_nearest(0.0))
lowers(*overloads("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d"))(_nearest(0.5))


def _linear_weights(t: Term) -> dict[int, Term]:
    return {0: 1 - t, 1: t}


def _cubic_weights(t: Term) -> dict[int, Term]:
    def near(d: Term) -> Term:
        return ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1

    def far(d: Term) -> Term:
        return ((_CUBIC * d - 5 * _CUBIC) * d + 8 * _CUBIC) * d - 4 * _CUBIC

    return {-1: far(t + 1), 0: near(t), 1: near(1 - t), 2: far(2 - t)}


def _weighted(weights_at: Callable[[Term], dict[int, Term]]) -> Callable[..., Lazy]:
    def rule(cx: Context, x: Lazy, _: Any, corners: bool, *factors: Any) -> Lazy:
        def resample(x: Lazy, axis: int, count: Index, factor: Any) -> Lazy:
            size, dtype = x.sizes[axis], widened(x.dtype)
            require(factor in (None, 1) or corners or not 1 <= factor < 2 or (isinstance(size, int) and count != size))
            if count == size:
                return x
            step, last = _step(size, count, factor, corners, dtype), element(size - 1, torch.int64)

            def source(point: Indices) -> Term:
                i = position(point[0]).to(dtype)
                real = step * i if corners else step * (i + 0.5) - 0.5
                return where(real < 0, 0, real) if weights_at is _linear_weights else real

            real = cx.map([count], source)
            below = cx.pointwise(lambda value: smaller(floor(value).to(torch.int64), last), real)
            fraction = cx.pointwise(lambda value, whole: clamp(value - whole.to(dtype), 0, 1), real, below)

            def blend(point: Indices) -> Term:
                first, weights = below.at([point[axis]]), weights_at(fraction.at([point[axis]]))
                terms = [_pick(x, point, axis, clamp(first + n, 0, last)) * weight for n, weight in weights.items()]
                return sum(terms[1:], terms[0])

            return cx.map(replaced(x.sizes, axis, count), blend)

        return _by_axis(cx, x, factors, resample)

    return rule


lowers(*overloads("upsample_linear1d upsample_bilinear2d upsample_trilinear3d"))(_weighted(_linear_weights))
lowers(aten.upsample_bicubic2d.default)(_weighted(_cubic_weights))
