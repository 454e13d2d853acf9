"""Reductions and scans."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.loops import ir
from firesteel.loops.ir import HALVES
from firesteel.loops.ir.axes import Indices, axes_of, dense, replaced
from firesteel.loops.ir.index import Index, dot, product
from firesteel.loops.lower import layout, splits
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.promotion import ScalarArg, element, require_float, times
from firesteel.loops.lower.operators.views import axis_of, diagonal, without_axes
from firesteel.loops.lower.rules import Reason, Rule, aten, aten_ops, lowers, require, static
from firesteel.loops.lower.stages import Computed, Lazy
from firesteel.loops.lower.term_math import exp, larger, log, log_add_exp, sqrt
from firesteel.loops.lower.terms import Term, apply, from_index, holds, mask_of, where, widened
from firesteel.support.trees import map_leaves

MIN_INNER_LENGTH = 256  # if the other axes of a long reduction have so many elements, they are reduced first

Reduced = Sequence[int]  # axes, counted from the first
Dims = int | Sequence[int] | None


def axes_for(x: Lazy, dims: Dims) -> list[int]:
    """Normalize a `dim` argument. If it names none, it means all."""
    listed = dims if isinstance(dims, Sequence) else [] if dims is None else [dims]
    require(len({axis_of(x, dim) for dim in listed}) == len(listed), "it names a dimension twice")
    return sorted({axis_of(x, dim) for dim in listed}) if listed and x.rank else list(range(x.rank))


def reduce(
    cx: Context, combine: ir.Combine, x: Lazy, axes: Reduced, each: Callable[[Term], Term] = lambda v: v
) -> Lazy:
    """Combine `each(element)` over `axes`, which stay with size 1. The result is not rounded to 16 bits.

    A long reduction into few results is split along one axis into parts, which run in parallel.
    """
    sizes = tuple(1 if axis in axes else size for axis, size in enumerate(x.sizes))
    over = [x.sizes[axis] for axis in axes]

    def merged(point: Indices, step: Indices) -> Indices:
        return tuple(step[axes.index(axis)] if axis in axes else i for axis, i in enumerate(point))

    if combine == "add" and all(size == 1 for size in over):
        return cx.map(sizes, lambda point: _from_zero(each(x.at(point))))
    split = cx.target.reduction_split
    if split is None or not splits.wants_parts(cx, split, x, axes):
        return cx.fold(combine, sizes, over, lambda point, step: each(x.at(merged(point, step))))
    order = layout.order_of(cx.layout_of(x), cx.hint)
    long_enough = [axis for axis in order if axis in axes and cx.hint(x.sizes[axis]) >= split.parts]
    axis = long_enough[0] if long_enough else max(axes, key=lambda axis: cx.hint(x.sizes[axis]))
    if cx.count(over) >= MIN_INNER_LENGTH * cx.hint(x.sizes[axis]) > MIN_INNER_LENGTH:
        return reduce(cx, combine, reduce(cx, combine, x, [other for other in axes if other != axis], each), [axis])
    # Equal parts need no mask, so the loops of a part can be coalesced.
    count = next((n for n in range(split.parts, split.parts // 2, -1) if x.sizes[axis] % n == 0), split.parts)
    length = (x.sizes[axis] + count - 1) // count

    def part(point: Indices, step: Indices) -> Term:
        at = merged(point, step)
        at = replaced(at, axis, point[axis] * length + at[axis])
        inside = mask_of((at[axis], None, x.sizes[axis]))
        value = each(x.at(at, inside))
        return where(holds(inside), value, ir.identity(combine, value.dtype))

    parts = cx.fold(combine, replaced(sizes, axis, count), replaced(over, axes.index(axis), length), part)
    return reduce(cx, combine, parts, [axis])


def _from_zero(value: Term) -> Term:
    """A sum starts at 0, so that of a lone -0 is 0."""
    return value + 0.0 if value.dtype.is_floating_point else value


def finish(x: Lazy, axes: Reduced, keepdim: bool) -> Lazy:
    return x if keepdim else without_axes(x, axes)


def count_of(x: Lazy, axes: Reduced) -> Index:
    return product(x.sizes[axis] for axis in axes)


def average(cx: Context, x: Lazy, axes: Reduced, each: Callable[[Term], Term] = lambda v: v) -> Lazy:
    total = reduce(cx, "add", x, axes, each)
    return cx.pointwise(lambda value: value / element(count_of(x, axes), value.dtype), total)


def squared_deviations(cx: Context, x: Lazy, axes: Reduced, rough: Lazy | None = None) -> tuple[Lazy, Lazy]:
    """Compute the mean, and the sum of squares about it.

    Two passes keep their accuracy however large the mean is. The second also measures the rounding of the first, so
    equal values have just that value as their mean, and no spread.
    """
    rough = average(cx, x, axes) if rough is None else rough
    deviations = cx.pointwise(Term.__sub__, x, rough)
    excess = reduce(cx, "add", deviations, axes)
    squares = reduce(cx, "add", deviations, axes, lambda d: d * d)
    drift = cx.pointwise(lambda total: total / element(count_of(x, axes), total.dtype), excess)

    def about_the_mean(total: Term, d: Term, e: Term) -> Term:
        return where(total < math.inf, larger(total - d * e, 0), total)

    mean = cx.pointwise(lambda m, d: where(abs(d) < math.inf, m + d, m), rough, drift)
    return mean, cx.pointwise(about_the_mean, squares, drift, excess)


def _squared_deviations_in_float64(cx: Context, x: Lazy, axes: Reduced) -> tuple[Lazy, Lazy]:
    """With digits to spare, the first element serves as the rough mean. A computed `x` would be stored for that."""
    wide = cx.cast(x, torch.float64)
    if x.dtype == torch.float64 or isinstance(x.stage, Computed):
        return squared_deviations(cx, wide, axes)
    first = cx.map([1 if axis in axes else size for axis, size in enumerate(x.sizes)], wide.at)
    mean, squares = squared_deviations(cx, wide, axes, first)
    return mean, cx.pointwise(lambda total: where(total < math.inf, total, math.nan), squares)  # of an infinite element


def reduction(*operators: object, any_sizes: bool = False, **settings: object) -> Callable[[Rule], Rule]:
    """Register a rule that gets `axes` in place of `dim` and `keepdim`, and keeps those axes in its results."""

    def register(function: Rule) -> Rule:
        @lowers(*operators, any_sizes=any_sizes, **settings)
        def rule(cx: Context, x: Lazy, dim: Dims = None, keepdim: bool = False, **options: Any) -> Any:
            axes = axes_for(x, dim)
            return map_leaves(lambda each: finish(each, axes, keepdim), function(cx, x, axes, **options), Lazy)

        return function

    return register


def accumulated(x: Lazy, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)


@reduction(aten.sum.default, aten.sum.dim_IntList, any_sizes=True, combine="add")
@reduction(aten.prod.default, aten.prod.dim_int, any_sizes=True, combine="mul")
def sum_or_product(cx: Context, x: Lazy, axes: Reduced, combine: ir.Combine, dtype: torch.dtype | None = None) -> Lazy:
    return reduce(cx, combine, x, axes, lambda value: value.to(accumulated(x, dtype)))


@reduction(aten.nansum.default, any_sizes=True)
def nansum(cx: Context, x: Lazy, axes: Reduced, dtype: torch.dtype | None = None) -> Lazy:
    require(dtype is None or dtype.is_floating_point, "its result is not floating-point")
    numbers = cx.pointwise(lambda value: where(value.is_nan(), 0, value), x, dtype=x.dtype)
    return sum_or_product(cx, numbers, axes, "add", dtype)


@reduction(aten.count_nonzero.default, aten.count_nonzero.dim_IntList, any_sizes=True)
def count_nonzero(cx: Context, x: Lazy, axes: Reduced) -> Lazy:
    return reduce(cx, "add", x, axes, lambda value: value.ne(0).to(torch.int64))


@reduction(aten.mean.default, aten.mean.dim, any_sizes=True)
def mean(cx: Context, x: Lazy, axes: Reduced, dtype: torch.dtype | None = None) -> Lazy:
    result = widened(dtype or x.dtype)
    require(result.is_floating_point, "its result is not floating-point")
    return average(cx, x, axes, lambda value: value.to(result))


@reduction(aten.amax.default, aten.max.default, combine="max")
@reduction(aten.amin.default, aten.min.default, combine="min")
def extreme(cx: Context, x: Lazy, axes: Reduced, combine: ir.Combine) -> Lazy:
    cx.require_nonempty(count_of(x, axes))
    return reduce(cx, combine, x, axes)


@reduction(aten.aminmax.default)
def both_extremes(cx: Context, x: Lazy, axes: Reduced) -> tuple[Lazy, Lazy]:
    return extreme(cx, x, axes, "min"), extreme(cx, x, axes, "max")


@reduction(aten.max.dim, combine="max")
@reduction(aten.min.dim, combine="min")
def extreme_and_position(cx: Context, x: Lazy, axes: Reduced, combine: ir.Combine) -> tuple[Lazy, Lazy]:
    """The position is the first one, in logical order. A NaN is the extreme if there is one."""
    best = extreme(cx, x, axes, combine)
    strides = dense(tuple(x.sizes[axis] for axis in axes))

    def candidate(point: Indices) -> Term:
        value = x.at(point)
        found = from_index(dot([point[axis] for axis in axes], strides))
        return where(value.eq(best.at(point)) | value.is_nan(), found, ir.identity("min", torch.int64))

    return best, reduce(cx, "min", cx.map(x.sizes, candidate), axes)


@reduction(aten.argmax.default, combine="max")
@reduction(aten.argmin.default, combine="min")
def position(cx: Context, x: Lazy, axes: Reduced, combine: ir.Combine) -> Lazy:
    require(x.dtype != torch.bool, Reason.IS_BOOL)
    return extreme_and_position(cx, x, axes, combine)[1]


@lowers(*aten_ops("any _is_any_true", "default", "dim", "dims"), any_sizes=True, combine="max")
@lowers(*aten_ops("all _is_all_true", "default", "dim", "dims"), any_sizes=True, combine="min")
def truth(cx: Context, x: Lazy, dim: Dims = None, keepdim: bool = False, *, combine: ir.Combine) -> Lazy:
    axes = [] if isinstance(dim, Sequence) and not dim else axes_for(x, dim)
    return finish(reduce(cx, combine, x, axes, lambda value: value.to(torch.bool)), axes, keepdim)


@reduction(aten.var.correction, root=False, with_mean=False)
@reduction(aten.std.correction, root=True, with_mean=False)
@reduction(aten.var_mean.correction, root=False, with_mean=True)
@reduction(aten.std_mean.correction, root=True, with_mean=True)
def variance(cx: Context, x: Lazy, axes: Reduced, root: bool, with_mean: bool, correction: float | None = None) -> Any:
    (taken,) = static(1 if correction is None else correction)
    count = count_of(x, axes)
    require_float(x)
    # Capture repeats eager's warning only for a static count.
    require(isinstance(count, int) or cx.hint(count) > taken, "it has no degrees of freedom, of which eager warns")
    # As in eager, the CPU takes float64, in which no square of a float32 overflows or vanishes.
    center, squares = (_squared_deviations_in_float64 if cx.on_the_cpu else squared_deviations)(cx, x, axes)

    def spread(total: Term) -> Term:
        quotient = total / larger(element(count, total.dtype) - taken, 0)
        return sqrt(quotient) if root else quotient

    result = cx.pointwise(spread, squares)
    if not with_mean:
        return result
    return result, cx.pointwise(lambda m, total: where(total.is_nan(), total, m), center, squares)  # as a running mean


@lowers(aten.logsumexp.default)
def log_sum_exp(cx: Context, x: Lazy, dim: Dims, keepdim: bool = False) -> Lazy:
    require_float(x)
    require(dim, "it names no dimension")
    axes = axes_for(x, dim)
    shift = cx.pointwise(lambda top: where(abs(top).eq(math.inf), 0, top), reduce(cx, "max", x, axes))
    total = reduce(cx, "add", cx.pointwise(lambda value, top: exp(value - top), x, shift), axes)
    return finish(cx.pointwise(lambda value, top: log(value) + top, total, shift), axes, keepdim)


@lowers(aten.linalg_vector_norm.default)
@lowers(*aten_ops("norm", "Scalar", "ScalarOpt_dim", "ScalarOpt_dtype", "ScalarOpt_dim_dtype"))
def norm(
    cx: Context, x: Lazy, ord: object = 2, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Lazy:
    axes = axes_for(x, dim)
    (p,) = static(2 if ord is None else ord)
    require_float(x)
    cx.require_nonempty(count_of(x, axes))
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


@lowers(aten.renorm.default)
def renorm(cx: Context, x: Lazy, p: float, dim: int, limit: float) -> Lazy:
    require(x.dtype not in HALVES, Reason.IS_16_BIT)
    require(x.rank > 1 and static(p, limit)[0] > 0 <= limit, "it needs two dimensions, p > 0 and maxnorm >= 0")
    norms = norm(cx, x, p, [axis for axis in range(x.rank) if axis != axis_of(x, dim)], keepdim=True)
    return cx.pointwise(Term.__mul__, x, cx.pointwise(lambda n: where(n > limit, limit / (n + 1e-7), 1), norms))


@lowers(aten.dist.default)
def distance(cx: Context, a: Lazy, b: Lazy, p: ScalarArg = 2) -> Lazy:
    return norm(cx, cx.emit(aten.sub.Tensor, a, b), p)


@lowers(aten.dot.default, aten.vdot.default)
def inner_product(cx: Context, a: Lazy, b: Lazy) -> Lazy:
    require(a.dtype == b.dtype != torch.bool, Reason.BOOL_OR_MIXED)
    return reduce(cx, "add", times(cx, a, b), [0]).reshape([])


@lowers(aten.trace.default)
def trace(cx: Context, x: Lazy) -> Lazy:
    require(x.dtype != torch.bool, Reason.IS_BOOL)
    return sum_or_product(cx, diagonal(cx, x), [0], "add").reshape([])


@lowers(aten.addr.default)
def add_outer_product(cx: Context, x: Lazy, a: Lazy, b: Lazy, *, beta: float = 1, alpha: float = 1) -> Lazy:
    require_float(x, a, b)
    static(beta, alpha)
    outer = cx.pointwise(lambda row, column: alpha * row * column, a.reshape([*a.sizes, 1]), b)
    return outer if beta == 0 else cx.pointwise(lambda old, new: beta * old + new, x, outer)


@lowers(aten.linalg_cross.default)
def cross_product(cx: Context, a: Lazy, b: Lazy, *, dim: int = -1) -> Lazy:
    require(a.dtype == b.dtype != torch.bool, Reason.BOOL_OR_MIXED)
    axis = axis_of(a, dim)

    def rotated(x: Lazy, by: int) -> Lazy:
        return x.view(x.sizes, lambda at: replaced(at, axis, (at[axis] + by) % 3))

    return cx.pointwise(lambda p, q, r, s: p * q - r * s, rotated(a, 1), rotated(b, 2), rotated(a, 2), rotated(b, 1))


def scan(cx: Context, combine: ir.Combine, x: Lazy, axis: int, dtype: torch.dtype) -> Lazy:
    if not x.rank or x.sizes[axis] == 1:
        return reduce(cx, combine, cx.cast(x, dtype), [axis]) if x.rank and combine == "add" else cx.cast(x, dtype)
    precise = dtype == torch.float32 and combine in ("add", "mul")  # as eager is
    value = lambda point: x.at(point).to(dtype).to(torch.float64 if precise else widened(dtype))
    result = Computed(x.sizes, dtype, cx.layout_of(x))
    may_overflow = combine == "mul" and dtype.is_floating_point  # in a block, where the running product would not
    if not may_overflow and splits.wants_parts(cx, cx.target.ordered_split, x, [axis]):
        return splits.scan_in_blocks(cx, combine, cx.map(x.sizes, value), axis, result)
    return splits.serial_scan(cx, combine, value(axes_of(x.sizes)), axis, result)


@lowers(aten.cumsum.default, combine="add")
@lowers(aten.cumprod.default, combine="mul")
def running_total(cx: Context, x: Lazy, dim: int, *, combine: ir.Combine, dtype: torch.dtype | None = None) -> Lazy:
    require(accumulated(x, dtype) != torch.bool, "it accumulates in bool")
    return scan(cx, combine, x, axis_of(x, dim), accumulated(x, dtype))


@lowers(aten.cummax.default, combine="max")
@lowers(aten.cummin.default, combine="min")
def running_extreme(cx: Context, x: Lazy, dim: int, *, combine: ir.Combine) -> tuple[Lazy, Lazy]:
    """The position is that of the last element to reach the extreme, or of the last NaN."""
    require(x.rank, Reason.NO_AXES)
    axis = axis_of(x, dim)
    best = scan(cx, combine, x, axis, x.dtype)

    def record(point: Indices) -> Term:
        return where(x.at(point).eq(best.at(point)) | x.at(point).is_nan(), from_index(point[axis]), 0)

    return best, scan(cx, "max", cx.map(x.sizes, record), axis, torch.int64)


@lowers(aten.logcumsumexp.default)
def running_log_sum(cx: Context, x: Lazy, dim: int) -> Lazy:
    """A Hillis-Steele scan: each round doubles the span that an element sums. Unlike a serial scan, it vectorizes."""
    require(x.rank, Reason.NO_AXES)
    require_float(x)
    axis = axis_of(x, dim)
    (size,) = static(x.sizes[axis])

    def joined(sums: Lazy, reach: int, at: Indices) -> Term:
        inside = mask_of((at[axis], reach, None))
        earlier = sums.at(replaced(at, axis, at[axis] - reach), inside)
        return log_add_exp(sums.at(at), where(holds(inside), earlier, -math.inf))

    for doublings in range((size - 1).bit_length()):
        x = cx.map(x.sizes, functools.partial(joined, x, 1 << doublings))
    return x
