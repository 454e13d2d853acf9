"""Softmax and the normalization layers, forward and backward. Fusion makes each of them one kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from firesteel.loops.ir.axes import Indices, dense, with_innermost
from firesteel.loops.ir.index import maximum
from firesteel.loops.lower import layout
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.construction import stored
from firesteel.loops.lower.operators.promotion import ScalarArg, element, require_float, times
from firesteel.loops.lower.operators.reductions import average, axes_for, count_of, reduce, squared_deviations
from firesteel.loops.lower.rules import Reason, aten, aten_ops, lowers, require, static
from firesteel.loops.lower.stages import Lazy
from firesteel.loops.lower.term_math import exp, fma, log, sqrt
from firesteel.loops.lower.terms import Term, holds, mask_of, where, widened

ATEN_VECTOR_BYTES = 32  # of eager's kernel for moments, whose overflows these rules reproduce
NO_STATISTICS = "it lacks the statistics that it needs"

Results = Sequence[Lazy | None]


def _floats(x: Lazy, *others: Lazy | None) -> None:
    """Parameters may be float32 beside 16-bit activations."""
    require_float(x)
    require(all(each is None or each.dtype in (x.dtype, widened(x.dtype)) for each in others), Reason.MIXED_DTYPES)


def _exponentials(cx: Context, x: Lazy, axes: Sequence[int]) -> tuple[Lazy, Lazy, Lazy]:
    require_float(x)
    top = reduce(cx, "max", x, axes)
    powers = cx.pointwise(lambda value, shift: exp(value - shift), x, top)
    return top, powers, reduce(cx, "add", powers, axes)


@lowers(aten._softmax.default, any_sizes=True)
@lowers(aten._log_softmax.default, any_sizes=True, as_log=True)
def softmax(cx: Context, x: Lazy, dim: int, half_to_float: bool = False, *, as_log: bool = False) -> Lazy:
    if half_to_float:  # which CUDA's autocast sets
        require(x.dtype == torch.float16 and cx.example.is_cuda, "half_to_float is only for float16 on CUDA")
        x = cx.cast(x, cx.dtype)
    top, powers, total = _exponentials(cx, x, axes_for(x, dim))
    if as_log:
        return cx.pointwise(lambda value, m, rest: value - m - rest, x, top, cx.pointwise(log, total), dtype=x.dtype)
    return cx.pointwise(Term.__mul__, powers, cx.pointwise(lambda value: 1 / value, total), dtype=x.dtype)


@lowers(aten._safe_softmax.default, any_sizes=True)
def safe_softmax(cx: Context, x: Lazy, dim: int, dtype: torch.dtype | None = None) -> Lazy:
    """A row that is all masked out gives zeros."""
    x = cx.cast(x, dtype or x.dtype)
    top, powers, total = _exponentials(cx, x, axes_for(x, dim))
    scale = cx.pointwise(lambda value: 1 / value, total)
    return cx.pointwise(lambda power, s, m: where(m.eq(-math.inf), 0, power * s), powers, scale, top, dtype=x.dtype)


@lowers(aten._softmax_backward_data.default, any_sizes=True, as_log=False)
@lowers(aten._log_softmax_backward_data.default, any_sizes=True, as_log=True)
def softmax_backward(cx: Context, gradient: Lazy, result: Lazy, dim: int, _: torch.dtype, *, as_log: bool) -> Lazy:
    _floats(gradient, result)
    total = reduce(cx, "add", gradient if as_log else times(cx, gradient, result), axes_for(result, dim))
    slope = lambda g, y, s: g - exp(y) * s if as_log else y * (g - s)
    return cx.pointwise(slope, gradient, result, total, dtype=cx.dtype)


def _inverse_root(variance: Term, epsilon: ScalarArg) -> Term:
    return 1 / sqrt(variance + element(epsilon, variance.dtype))


def _statistics(cx: Context, x: Lazy, axes: Sequence[int], epsilon: ScalarArg) -> tuple[Lazy, Lazy, Lazy]:
    """Compute the mean, the inverse of the standard deviation, and the sum of squared deviations."""
    mean, squares = squared_deviations(cx, x, axes)
    count = count_of(x, axes)
    scale = cx.pointwise(lambda total: _inverse_root(total / element(count, total.dtype), epsilon), squares)
    return mean, scale, squares


def _unless_overflowing(cx: Context, x: Lazy, axes: Sequence[int], mean: Lazy, scale: Lazy) -> Lazy:
    """Eager merges the moments of a row's whole vectors with those of its tail. If either has no element, it weighs
    the square of the mean by 0. So a row too large to be normalized gives NaN, and not a silent 0."""
    if not cx.on_the_cpu:
        return scale
    count = count_of(x, axes)
    lanes = ATEN_VECTOR_BYTES // x.dtype.itemsize
    is_lopsided = holds(mask_of((count % lanes, None, 1))) | holds(mask_of((count, None, lanes)))
    return cx.pointwise(lambda m, s: where(is_lopsided & (m * m).eq(math.inf), math.nan, s), mean, scale)


def _normalized(cx: Context, x: Lazy, mean: Lazy, scale: Lazy, weight: Lazy | None, bias: Lazy | None) -> Lazy:
    def value(v: Term, m: Term, s: Term, w: Term | None, b: Term | None) -> Term:
        unit = (v - m) * s
        if w is None:
            return unit if b is None else unit + b
        return unit * w if b is None else fma(unit, w, b)

    return cx.pointwise(value, x, mean, scale, weight, bias, dtype=x.dtype)


def _backward(
    cx: Context, gradient: Lazy, x: Lazy, mean: Lazy, scale: Lazy, weight: Lazy | None, first: int, shared: list[int]
) -> Results:
    """Compute the gradients of a norm over the axes from `first` on, whose parameters are `shared` along some axes.

    Each reader has its own copy of the normalized input, which is cheaper to rematerialize than to store.
    """
    axes = range(first, x.rank)
    mean, scale = (each.reshape((*x.sizes[:first], *[1] * len(axes))) for each in (mean, scale))

    def unit() -> Lazy:
        return cx.pointwise(lambda v, m, s: (v - m) * s, x, mean, scale)

    for_weight = reduce(cx, "add", times(cx, gradient, unit()), shared)
    for_bias = reduce(cx, "add", gradient, shared)
    weighted = times(cx, gradient, weight)
    own = unit()
    drift = average(cx, weighted, axes)
    tilt = average(cx, times(cx, weighted, own), axes)
    result = cx.pointwise(lambda g, u, a, b, s: (g - a - u * b) * s, weighted, own, drift, tilt, scale, dtype=x.dtype)
    return _as_results(cx, result, for_weight, for_bias)


def _as_results(cx: Context, *results: Lazy) -> list[Lazy | None]:
    """Give results the operator's shapes. It leaves out, or leaves empty, those that nobody asked for."""

    def shaped(result: Lazy, sizes: Indices) -> Lazy:
        return cx.zeros(sizes, torch.float32) if 0 in sizes else result.reshape(sizes)

    pairs = zip(results, cx.example, strict=True)
    return [None if example is None else shaped(each, cx.symbols.indices(example.shape)) for each, example in pairs]


@lowers(aten.native_layer_norm.default, any_sizes=True)
def layer_norm(cx: Context, x: Lazy, shape: Indices, weight: Lazy | None, bias: Lazy | None, eps: ScalarArg) -> Results:
    _floats(x, weight, bias)
    cx.require_nonempty(*shape)
    cx.require_traced(*x.sizes[-len(shape) :])
    axes = range(x.rank - len(shape), x.rank)
    mean, scale, _ = _statistics(cx, x, axes, eps)
    scale = _unless_overflowing(cx, x, axes, mean, scale)
    return _normalized(cx, x, mean, scale, weight, bias), mean, scale


@lowers(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    cx: Context, gradient: Lazy, x: Lazy, shape: Indices, mean: Lazy, scale: Lazy, weight: Lazy | None, *_: object
) -> Results:
    _floats(x, gradient, mean, scale, weight)
    first = x.rank - len(shape)
    return _backward(cx, gradient, x, mean, scale, weight, first, [*range(first)])


def _all_but(x: Lazy, dim: int) -> list[int]:
    return [axis for axis in range(x.rank) if axis != dim]


@lowers(aten._weight_norm_interface.default)
def weight_norm(cx: Context, direction: Lazy, length: Lazy, dim: int = 0) -> Results:
    _floats(direction, length)
    norms = cx.pointwise(sqrt, reduce(cx, "add", direction, _all_but(direction, dim), lambda value: value * value))
    require(dim in (0, direction.rank - 1), "its dim is not the first or the last")
    require(length.sizes == norms.sizes, Reason.SHAPES_DIFFER)
    return cx.pointwise(Term.__mul__, direction, cx.pointwise(Term.__truediv__, length, norms)), norms


@lowers(aten._weight_norm_interface_backward.default)
def weight_norm_backward(cx: Context, gradient: Lazy, direction: Lazy, length: Lazy, norms: Lazy, dim: int) -> Results:
    _floats(direction, gradient, length, norms)
    overlap = reduce(cx, "add", times(cx, gradient, direction), _all_but(direction, dim))
    require(length.sizes == norms.sizes == overlap.sizes, Reason.SHAPES_DIFFER)
    for_length, scale = (cx.pointwise(Term.__truediv__, each, norms) for each in (overlap, length))
    along = cx.pointwise(lambda s, d, n: s * d / n, scale, for_length, norms)
    return cx.pointwise(lambda g, v, s, a: s * g - a * v, gradient, direction, scale, along), for_length


def _in_groups(x: Lazy, groups: int, *parameters: Lazy | None) -> list[Any]:
    members = x.sizes[1] // static(groups)[0]
    each = (groups, members, *[1] * (x.rank - 2))
    return [x.reshape((x.sizes[0], groups, members, *x.sizes[2:])), *[p and p.reshape(each) for p in parameters]]


def _has_channels_last(cx: Context, x: Lazy) -> bool:
    """A group is then too narrow for a vector, so its sums are put together from those of its channels."""
    return x.rank > 3 and cx.layout_of(x)[2] == 1


def _for_each_channel(cx: Context, x: Lazy, by_group: Lazy) -> Lazy:
    """Repeat a group's value for its channels, so that a loop over all the channels is not cut into groups."""
    sizes = (*x.sizes[:3], *by_group.sizes[3:])
    return stored(cx, by_group.expand(sizes), dense(sizes))


@lowers(aten.native_group_norm.default)
def group_norm(cx: Context, x: Lazy, weight: Lazy | None, bias: Lazy | None, *settings: Any) -> Results:
    *_, groups, eps = settings
    _floats(x, weight, bias)
    given = cx.eager_strides(0)
    at_least_one = tuple(maximum(size, 1) for size in x.sizes)  # as torch computes strides
    layouts = [each for sizes in (x.sizes, at_least_one) for each in (dense(sizes), with_innermost(sizes, 1))]
    require(any(layout.same_strides(x.sizes, given, each) for each in layouts), "its input is not contiguous")
    x, weight, bias = _in_groups(x, groups, weight, bias)
    if not (is_by_channel := _has_channels_last(cx, x)):
        mean, scale, _ = _statistics(cx, x, range(2, x.rank), eps)
    else:
        pixels = count_of(x, range(3, x.rank))
        means, within = squared_deviations(cx, x, range(3, x.rank))
        mean, between = squared_deviations(cx, means, [2])

        def inverse_deviation(a: Term, b: Term) -> Term:
            return _inverse_root((a / element(pixels, a.dtype) + b) / element(x.sizes[2], a.dtype), eps)

        scale = cx.pointwise(inverse_deviation, reduce(cx, "add", within, [2]), between)
    scale = _unless_overflowing(cx, x, range(2, x.rank), mean, scale)
    center, factor = (_for_each_channel(cx, x, each) if is_by_channel else each for each in (mean, scale))
    return _as_results(cx, _normalized(cx, x, center, factor, weight, bias), mean, scale)


@lowers(aten.native_group_norm_backward.default)
def group_norm_backward(
    cx: Context, gradient: Lazy, x: Lazy, mean: Lazy, scale: Lazy, weight: Lazy | None, *settings: Any
) -> Results:
    *_, groups, _ = settings
    _floats(x, gradient, mean, scale, weight)
    x, weight = _in_groups(x, groups, weight)
    gradient, pixels = gradient.reshape(x.sizes), range(3, x.rank)
    if not _has_channels_last(cx, x):
        return _backward(cx, gradient, x, mean, scale, weight, 2, [0, *pixels])
    mean, scale = (each.reshape((*x.sizes[:2], *[1] * (x.rank - 2))) for each in (mean, scale))
    mean, scale = (_for_each_channel(cx, x, each) for each in (mean, scale))
    unit = lambda: cx.pointwise(lambda v, m, s: (v - m) * s, x, mean, scale)
    sums = reduce(cx, "add", gradient, pixels), reduce(cx, "add", times(cx, gradient, unit()), pixels)
    share = lambda total: total / element(count_of(x, range(2, x.rank)), total.dtype)
    by_group = (cx.pointwise(share, reduce(cx, "add", times(cx, each, weight), [2])) for each in sums)
    drift, tilt = (_for_each_channel(cx, x, each) for each in by_group)
    operands = times(cx, gradient, weight), unit(), drift, tilt, scale
    result = cx.pointwise(lambda g, u, a, b, s: (g - a - u * b) * s, *operands, dtype=x.dtype)
    return _as_results(cx, result, *(reduce(cx, "add", each, [0]) for each in reversed(sums)))


def _by_channel(x: Lazy, *parameters: Lazy | None) -> list[Any]:
    _floats(x, *parameters)
    require(x.rank >= 2 and all(p is None or p.sizes == x.sizes[1:2] for p in parameters), Reason.SHAPES_DIFFER)
    return [p and p.reshape((1, x.sizes[1], *[1] * (x.rank - 2))) for p in parameters]


def _scaled_and_shifted(cx: Context, x: Lazy, mean: Lazy, scale: Lazy, weight: Lazy | None, bias: Lazy | None) -> Lazy:
    """As in eager, a channel's statistics and parameters become one factor and one term."""
    factor = times(cx, scale, weight)
    term = cx.pointwise(lambda m, f, b: -(m * f) if b is None else fma(-m, f, b), mean, factor, bias)
    return cx.pointwise(fma, x, factor, term, dtype=x.dtype)


@lowers(aten._native_batch_norm_legit_no_training.default, any_sizes=True)
def frozen_batch_norm(cx: Context, x: Lazy, *args: Any) -> Results:
    weight, bias, mean, variance, momentum, eps = args
    return batch_norm(cx, x, weight, bias, mean, variance, False, momentum, eps)


@lowers(aten._native_batch_norm_legit_functional.default, any_sizes=True)
def batch_norm(cx: Context, x: Lazy, weight: Lazy | None, bias: Lazy | None, *rest: Any) -> Results:
    """The results include the new running statistics, if there are old ones."""
    old_mean, old_variance, training, momentum, eps = rest
    require(0 not in x.sizes, Reason.MAY_BE_EMPTY)
    cx.require_nonempty(*(x.sizes if training else x.sizes[1:2]))
    weight, bias, old_mean, old_variance = _by_channel(x, weight, bias, old_mean, old_variance)
    axes = _all_but(x, 1)
    running = [] if old_mean is None else [old_mean, old_variance]
    if training:
        mean, scale, squares = _statistics(cx, x, axes, eps)
        share = element(momentum, mean.dtype)
        count = element(count_of(x, axes), mean.dtype)
        seen = mean, cx.pointwise(lambda total: total / (count - 1), squares)
        running = [cx.pointwise(lambda a, b: share * b + (1 - share) * a, *pair) for pair in zip(running, seen)]
    else:
        require(old_mean and old_variance, NO_STATISTICS)
        mean = old_mean
        scale = cx.pointwise(_inverse_root, old_variance, eps)
    result = _scaled_and_shifted(cx, x, mean, scale, weight, bias)
    return _as_results(cx, *[result, mean, scale, *running][: len(cx.example)])


@lowers(aten.native_batch_norm.default, any_sizes=True)
def plain_batch_norm(
    cx: Context, x: Lazy, weight: Lazy | None, bias: Lazy | None, mean: Any, variance: Any, training: bool, *rest: Any
) -> Results:
    require((mean is None) == (variance is None) == training, "it writes the running statistics in place")
    return batch_norm(cx, x, weight, bias, mean, variance, training, *rest)


@lowers(*aten_ops("_native_batch_norm_legit", "no_stats"))
def batch_norm_without_statistics(cx: Context, x: Lazy, weight: Lazy | None, bias: Lazy | None, *rest: Any) -> Results:
    return batch_norm(cx, x, weight, bias, None, None, *rest)


@lowers(aten.native_batch_norm_backward.default, any_sizes=True)
def batch_norm_backward(cx: Context, gradient: Lazy, x: Lazy, weight: Lazy | None, *rest: Any) -> Results:
    old_mean, old_variance, mean, scale, training, eps, _ = rest
    statistics = (mean, scale) if training else (old_mean, old_variance)
    cx.require_nonempty(*x.sizes)
    require(None not in statistics, NO_STATISTICS)
    weight, mean, scale = _by_channel(x, weight, *statistics)
    if not training:
        scale = cx.pointwise(_inverse_root, scale, eps)
    axes = _all_but(x, 1)
    for_bias = reduce(cx, "add", gradient, axes)
    overlap = reduce(cx, "add", cx.pointwise(lambda g, v, m: g * (v - m), gradient, x, mean), axes)
    for_weight = times(cx, overlap, scale)
    factor = times(cx, scale, weight)
    if not training:
        return _as_results(cx, times(cx, gradient, factor), for_weight, for_bias)
    count = element(count_of(x, axes), for_bias.dtype)
    drift = cx.pointwise(lambda total: total / count, for_bias)
    tilt = cx.pointwise(lambda total, s: total * s / count, for_weight, scale)
    result = cx.pointwise(lambda g, v, m, a, b, f: (g - a - (v - m) * b) * f, gradient, x, mean, drift, tilt, factor)
    return _as_results(cx, result, for_weight, for_bias)
