"""Reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.loops import ir
from firesteel.loops.ir.index import Index, dot, product
from firesteel.loops.lower import layout
from firesteel.loops.lower.axes import Indices, dense, replaced
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.lazy import Computed, Lazy
from firesteel.loops.lower.operators.promotion import aten, element, on_the_cpu, overloads
from firesteel.loops.lower.operators.views import axis_of, diagonal, without_axes
from firesteel.loops.lower.rules import lowers, require, static
from firesteel.loops.lower.terms import (
    HALVES,
    Term,
    apply,
    exp,
    extreme,
    holds,
    larger,
    log,
    mask_of,
    position,
    sqrt,
    where,
    widened,
)

LONG = 1 << 17  # a reduction of more elements into few results is split into parts, for threads to share
FEW = 4
PARTS = 64

Dims = int | Sequence[int] | None


def axes_for(x: Lazy, dims: Dims) -> list[int]:
    """No dimension named means all of them."""
    listed = dims if isinstance(dims, Sequence) else [] if dims is None else [dims]
    require(len({axis_of(x, dim) for dim in listed}) == len(listed))  # or else eager raises
    return sorted({axis_of(x, dim) for dim in listed}) if listed and x.rank else list(range(x.rank))


def reduce(cx: Context, combine: str, x: Lazy, axes: Sequence[int], each: Callable[[Term], Term] = lambda v: v) -> Lazy:
    """Combines `each(element)` over `axes`, which stay with size 1. The result is not rounded to 16 bits."""
    sizes = tuple(1 if axis in axes else size for axis, size in enumerate(x.sizes))
    over = [x.sizes[axis] for axis in axes]

    def merged(point: Indices, step: Indices) -> Indices:
        return tuple(step[axes.index(axis)] if axis in axes else i for axis, i in enumerate(point))

    if cx.count(sizes) >= FEW or cx.count(over) <= LONG:
        return cx.fold(combine, sizes, over, lambda point, step: each(x.at(merged(point, step))))
    order = layout.order_of(cx.layout_of(x), cx.hint)
    long_enough = [axis for axis in order if axis in axes and cx.hint(x.sizes[axis]) >= PARTS]
    axis = long_enough[0] if long_enough else max(axes, key=lambda axis: cx.hint(x.sizes[axis]))
    if cx.count(over) >= 256 * cx.hint(x.sizes[axis]) > 256:
        return reduce(cx, combine, reduce(cx, combine, x, [other for other in axes if other != axis], each), [axis])
    length = (x.sizes[axis] + PARTS - 1) // PARTS

    def part(point: Indices, step: Indices) -> Term:
        at = merged(point, step)
        at = replaced(at, axis, point[axis] * length + at[axis])
        inside = mask_of((at[axis], None, x.sizes[axis]))
        value = each(x.at(at, inside))

        return where(holds(inside), value, ir.identity(combine, value.dtype))

    parts = cx.fold(combine, replaced(sizes, axis, PARTS), replaced(over, axes.index(axis), length), part)
    return reduce(cx, combine, parts, [axis])


def finish(x: Lazy, axes: Sequence[int], keepdim: bool) -> Lazy:
    return x if keepdim else without_axes(x, axes)


def count_of(x: Lazy, axes: Sequence[int]) -> Index:
    return product(x.sizes[axis] for axis in axes)


def average(cx: Context, x: Lazy, axes: Sequence[int], each: Callable[[Term], Term] = lambda v: v) -> Lazy:
    total = reduce(cx, "add", x, axes, each)
    return cx.pointwise(lambda value: value / element(count_of(x, axes), value.dtype), total)


def squared_deviations(cx: Context, x: Lazy, axes: Sequence[int], rough: Lazy | None = None) -> tuple[Lazy, Lazy]:
    """The mean, and the sum of squares about it.

    Two passes keep their accuracy however large the mean is. The second also measures the rounding of the first, so
    equal values have just that value as their mean, and no spread.
    """
    rough = average(cx, x, axes) if rough is None else rough
    deviations = cx.pointwise(Term.__sub__, x, rough)
    excess, squares = reduce(cx, "add", deviations, axes), reduce(cx, "add", deviations, axes, lambda d: d * d)

    drift = cx.pointwise(lambda total: total / element(count_of(x, axes), total.dtype), excess)

    def about_the_mean(total: Term, d: Term, e: Term) -> Term:
        return where(total < math.inf, larger(total - d * e, 0), total)

    mean = cx.pointwise(lambda m, d: where(abs(d) < math.inf, m + d, m), rough, drift)
    return mean, cx.pointwise(about_the_mean, squares, drift, excess)


def _squared_deviations_in_float64(cx: Context, x: Lazy, axes: Sequence[int]) -> tuple[Lazy, Lazy]:
    """With digits to spare, the first element serves as the rough mean. A computed `x` would be stored for that."""
    wide = cx.cast(x, torch.float64)
    if x.dtype == torch.float64 or isinstance(x.stage, Computed):
        return squared_deviations(cx, wide, axes)
    first = cx.map([1 if axis in axes else size for axis, size in enumerate(x.sizes)], wide.at)
    mean, squares = squared_deviations(cx, wide, axes, first)
    return mean, cx.pointwise(lambda total: where(total < math.inf, total, math.nan), squares)  # of an infinite element


def accumulated(x: Lazy, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)


def _total(combine: str) -> Callable[..., Lazy]:
    def rule(cx: Context, x: Lazy, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Lazy:
        axes, result = axes_for(x, dim), accumulated(x, dtype)
        return cx.cast(finish(reduce(cx, combine, x, axes, lambda value: value.to(result)), axes, keepdim), result)

    return rule


lowers(aten.sum.default, aten.sum.dim_IntList, any_sizes=True)(_total("add"))
lowers(aten.prod.default, aten.prod.dim_int, any_sizes=True)(_total("mul"))


@lowers(aten.mean.default, aten.mean.dim, any_sizes=True)
def mean(cx: Context, x: Lazy, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Lazy:
    axes, result = axes_for(x, dim), widened(dtype or x.dtype)
    require(result.is_floating_point)
    return finish(average(cx, x, axes, lambda value: value.to(result)), axes, keepdim)


def _extreme(cx: Context, combine: str, x: Lazy, axes: Sequence[int]) -> Lazy:
    require(cx.never_empty(count_of(x, axes)))
    return reduce(cx, combine, x, axes)


def _first_position(cx: Context, x: Lazy, best: Lazy, axes: Sequence[int]) -> Lazy:
    """Of the extreme, counted in logical order. A NaN is the extreme if there is one."""
    strides = dense(tuple(x.sizes[axis] for axis in axes))

    def candidate(point: Indices) -> Term:
        value, found = x.at(point), position(dot([point[axis] for axis in axes], strides))
        return where(value.eq(best.at(point)) | value.is_nan(), found, extreme(torch.int64, largest=True))

    return reduce(cx, "min", cx.map(x.sizes, candidate), axes)


def _register_extremes(name: str) -> None:
    @lowers(*overloads(f"a{name} {name}"))
    def values(cx: Context, x: Lazy, dim: Dims = None, keepdim: bool = False) -> Lazy:
        axes = axes_for(x, dim)
        return finish(_extreme(cx, name, x, axes), axes, keepdim)

    @lowers(*overloads(name, "dim"))
    def both(cx: Context, x: Lazy, dim: Dims = None, keepdim: bool = False) -> tuple[Lazy, Lazy]:
        axes = axes_for(x, dim)
        best = _extreme(cx, name, x, axes)
        return finish(best, axes, keepdim), finish(_first_position(cx, x, best, axes), axes, keepdim)

    @lowers(*overloads(f"arg{name}"))
    def positions(cx: Context, x: Lazy, dim: Dims = None, keepdim: bool = False) -> Lazy:
        require(x.dtype != torch.bool)
        return both(cx, x, dim, keepdim)[1]


_register_extremes("max")
_register_extremes("min")


def _truth(combine: str) -> Callable[..., Lazy]:
    def rule(cx: Context, x: Lazy, dim: Dims = None, keepdim: bool = False) -> Lazy:
        axes = [] if isinstance(dim, Sequence) and not dim else axes_for(x, dim)
        return finish(reduce(cx, combine, x, axes, lambda value: value.to(torch.bool)), axes, keepdim)

    return rule


lowers(*overloads("any", "default", "dim", "dims"), any_sizes=True)(_truth("max"))
lowers(*overloads("all", "default", "dim", "dims"), any_sizes=True)(_truth("min"))


def _spread(root: bool, with_mean: bool) -> Callable[..., Any]:
    def rule(cx: Context, x: Lazy, dim: Dims = None, *, correction: Any = None, keepdim: bool = False) -> Any:
        axes, (taken,) = axes_for(x, dim), static(1 if correction is None else correction)
        count = count_of(x, axes)
        require(x.dtype.is_floating_point and cx.hint(count) > taken)  # or else eager warns
        # As in eager, the CPU takes float64, in which no square of a float32 overflows or vanishes.
        center, squares = (_squared_deviations_in_float64 if on_the_cpu(cx) else squared_deviations)(cx, x, axes)

        def spread(total: Term) -> Term:
            variance = total / larger(element(count, total.dtype) - taken, 0)
            return sqrt(variance) if root else variance

        result = finish(cx.pointwise(spread, squares), axes, keepdim)
        if not with_mean:
            return result
        center = cx.pointwise(lambda m, total: where(total.is_nan(), total, m), center, squares)  # as a running mean is
        return result, finish(center, axes, keepdim)

    return rule


for _name in ("var", "std", "var_mean", "std_mean"):
    lowers(*overloads(_name, "correction"))(_spread(_name.startswith("std"), _name.endswith("mean")))


@lowers(aten.logsumexp.default)
def log_sum_exp(cx: Context, x: Lazy, dim: Dims, keepdim: bool = False) -> Lazy:
    require(x.dtype.is_floating_point and dim)
    axes = axes_for(x, dim)
    shift = cx.pointwise(lambda top: where(abs(top).eq(math.inf), 0, top), reduce(cx, "max", x, axes))
    total = reduce(cx, "add", cx.pointwise(lambda value, top: exp(value - top), x, shift), axes)
    return finish(cx.pointwise(lambda value, top: log(value) + top, total, shift), axes, keepdim)


@lowers(aten.linalg_vector_norm.default)
def norm(cx: Context, x: Lazy, ord: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Lazy:
    axes, (p,) = axes_for(x, dim), static(ord)
    require(x.dtype.is_floating_point and cx.never_empty(count_of(x, axes)))
    x = cx.cast(x, dtype or x.dtype)
    if p == 0:
        result = reduce(cx, "add", x, axes, lambda value: value.ne(0).to(value.dtype))
    elif p in (1, math.inf, -math.inf) or count_of(x, axes) == 1:
        result = reduce(cx, "add" if p == 1 else "max" if p > 0 else "min", x, axes, abs)
    elif p == 2:
        result = cx.pointwise(sqrt, reduce(cx, "add", x, axes, lambda value: value * value))
    else:
        total = reduce(cx, "add", x, axes, lambda value: apply("pow", abs(value), p))
        result = cx.pointwise(lambda value: apply("pow", value, 1 / p), total)
    return finish(result, axes, keepdim)


@lowers(*overloads("norm", "Scalar", "ScalarOpt_dim", "ScalarOpt_dtype", "ScalarOpt_dim_dtype"))
def older_norm(cx: Context, x: Lazy, p: Any = None, *rest: Any, **options: Any) -> Lazy:
    return norm(cx, x, 2 if p is None else p, *rest, **options)


@lowers(aten.renorm.default)
def limit_norms(cx: Context, x: Lazy, p: Any, dim: int, limit: Any) -> Lazy:
    require(x.rank > 1 and x.dtype not in HALVES and static(p, limit)[0] > 0 <= limit)
    norms = norm(cx, x, p, [axis for axis in range(x.rank) if axis != axis_of(x, dim)], keepdim=True)
    return cx.pointwise(Term.__mul__, x, cx.pointwise(lambda n: where(n > limit, limit / (n + 1e-7), 1), norms))


@lowers(aten.dist.default)
def distance(cx: Context, a: Lazy, b: Lazy, p: Any = 2) -> Lazy:
    return norm(cx, cx.emit(aten.sub.Tensor, a, b), p)


@lowers(aten.aminmax.default)
def both_extremes(cx: Context, x: Lazy, *, dim: Dims = None, keepdim: bool = False) -> list[Lazy]:
    axes = axes_for(x, dim)
    return [finish(_extreme(cx, combine, x, axes), axes, keepdim) for combine in ("min", "max")]


@lowers(aten.count_nonzero.default, aten.count_nonzero.dim_IntList, any_sizes=True)
def count_nonzero(cx: Context, x: Lazy, dim: Dims = None) -> Lazy:
    axes = axes_for(x, dim)
    return without_axes(reduce(cx, "add", x, axes, lambda value: value.ne(0).to(torch.int64)), axes)


@lowers(aten.nansum.default, any_sizes=True)
def sum_of_numbers(cx: Context, x: Lazy, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Lazy:
    require(dtype is None or dtype.is_floating_point)
    numbers = cx.pointwise(lambda value: where(value.is_nan(), 0, value), x, dtype=x.dtype)
    return _total("add")(cx, numbers, dim, keepdim, dtype=dtype)


@lowers(aten.dot.default, aten.vdot.default)
def inner_product(cx: Context, a: Lazy, b: Lazy) -> Lazy:
    require(a.dtype == b.dtype != torch.bool)
    return reduce(cx, "add", cx.pointwise(Term.__mul__, a, b), [0]).reshape([])


@lowers(aten.trace.default)
def trace(cx: Context, x: Lazy) -> Lazy:
    require(x.dtype != torch.bool)
    return _total("add")(cx, diagonal(cx, x))


@lowers(aten.addr.default)
def add_outer_product(cx: Context, x: Lazy, a: Lazy, b: Lazy, *, beta: Any = 1, alpha: Any = 1) -> Lazy:
    require(x.dtype == a.dtype == b.dtype and x.dtype.is_floating_point and static(beta, alpha))
    outer = cx.pointwise(lambda row, column: alpha * row * column, a.reshape([*a.sizes, 1]), b)
    return outer if beta == 0 else cx.pointwise(lambda old, new: beta * old + new, x, outer)


@lowers(aten.linalg_cross.default)
def cross_product(cx: Context, a: Lazy, b: Lazy, *, dim: int = -1) -> Lazy:
    require(a.dtype == b.dtype != torch.bool)
    axis = axis_of(a, dim)

    def turned(x: Lazy, turns: int) -> Lazy:
        return x.view(x.sizes, lambda at: replaced(at, axis, (at[axis] + turns) % 3))

    return cx.pointwise(lambda p, q, r, s: p * q - r * s, turned(a, 1), turned(b, 2), turned(a, 2), turned(b, 1))
