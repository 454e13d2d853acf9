"""Losses and their gradients."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from firesteel.loops.ir.axes import Indices, removed
from firesteel.loops.ir.index import Index, product
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.promotion import ScalarArg, element, require_float, times
from firesteel.loops.lower.operators.reductions import average, reduce
from firesteel.loops.lower.rules import Reason, aten, aten_ops, lowers, require, static
from firesteel.loops.lower.stages import Indirect, Lazy
from firesteel.loops.lower.term_math import clamp, exp, larger, log, log1p, smaller
from firesteel.loops.lower.terms import Term, TermFunction, constant, from_index, where, widened

NONE, MEAN, SUM = range(3)  # values of `reduction`


def _class_weights(cx: Context, x: Lazy, target: Lazy, weight: Lazy | None, ignored: Index) -> tuple[int, Lazy, Lazy]:
    """Return the axis of the classes, whether each target counts, and by how much."""
    axis = min(1, x.rank - 1)
    classes = x.sizes[axis]
    skipped = element(ignored, torch.int64)
    require_float(x, weight)
    require(target.dtype == torch.int64, "its targets are not int64")
    require(target.sizes == removed(x.sizes, axis), Reason.SHAPES_DIFFER)
    require(weight is None or weight.sizes == (classes,), Reason.SHAPES_DIFFER)
    cx.require_nonempty(classes)
    cx.check(lambda t: t.eq(skipped) | ((t >= 0) & (t < element(classes, torch.int64))), target)

    def share(t: Term) -> Term:
        own = constant(1, widened(x.dtype)) if weight is None else weight.at([Indirect(t, classes)])
        return where(t.eq(skipped), 0, own)

    return axis, cx.pointwise(lambda t: t.ne(skipped), target), cx.pointwise(share, target)


@lowers(*aten_ops("nll_loss_forward nll_loss2d_forward"))
def nll_loss(cx: Context, x: Lazy, target: Lazy, weight: Lazy | None, reduction: int, ignored: Index) -> Sequence[Lazy]:
    axis, counts, shares = _class_weights(cx, x, target, weight, ignored)

    def loss(point: Indices) -> Term:
        chosen = x.at([*point[:axis], Indirect(target.at(point), x.sizes[axis]), *point[axis:]])
        return where(counts.at(point), -chosen * shares.at(point), 0)

    losses = cx.map(target.sizes, loss)
    if reduction == NONE and x.rank > 1:
        return losses, cx.zeros([], losses.dtype)
    total, total_weight = _reduced(cx, losses, SUM), _reduced(cx, shares, SUM)
    return cx.pointwise(Term.__truediv__, total, total_weight) if reduction == MEAN else total, total_weight


@lowers(*aten_ops("nll_loss_backward nll_loss2d_backward"))
def nll_loss_backward(
    cx: Context, gradient: Lazy, x: Lazy, target: Lazy, weight: Lazy | None, reduction: int, ignored: Index, total: Lazy
) -> Lazy:
    """Compare with the class instead of scattering, so that this fuses into the backward of the log-softmax."""
    axis, counts, shares = _class_weights(cx, x, target, weight, ignored)
    require_float(x, gradient, total)
    require(gradient.rank <= target.rank, Reason.SHAPES_DIFFER)
    strides = cx.eager_strides(1)
    spans = [cx.hint(stride) for stride, size in zip(strides, x.sizes, strict=True) if size != 1 and stride != 0]
    require(x.rank < 4 or spans == sorted(spans, reverse=True), "its input is not contiguous")

    def slope(counted: Term, share: Term, g: Term, total: Term) -> Term:
        return where(counted, -share * (g / total if reduction == MEAN else g), 0)

    slopes = cx.pointwise(slope, counts, shares, gradient, total.reshape([]))

    def element_at(at: Indices) -> Term:
        return where(target.at(removed(at, axis)).eq(from_index(at[axis])), slopes.at(removed(at, axis)), 0)

    return cx.map(x.sizes, element_at)


def _reduced(cx: Context, losses: Lazy, reduction: int) -> Lazy:
    if reduction == NONE:
        return losses
    axes = range(losses.rank)
    return (average(cx, losses, axes) if reduction == MEAN else reduce(cx, "add", losses, axes)).reshape([])


def _slopes(cx: Context, gradient: Lazy, slopes: Lazy, reduction: int) -> Lazy:
    count = element(product(slopes.sizes) if reduction == MEAN else 1, slopes.dtype)
    return cx.pointwise(lambda g, slope: slope * (g.to(slope.dtype) / count), gradient, slopes)


@lowers(aten.binary_cross_entropy.default)
def binary_cross_entropy(cx: Context, x: Lazy, target: Lazy, weight: Lazy | None = None, reduction: int = MEAN) -> Lazy:
    require_float(x, target, weight)
    require(x.sizes == target.sizes, Reason.SHAPES_DIFFER)
    cx.check(lambda p, t: (p >= 0) & (p <= 1) & (t >= 0) & (t <= 1), x, target)
    losses = cx.pointwise(lambda p, t: (t - 1) * larger(log1p(-p), -100) - t * larger(log(p), -100), x, target)
    return _reduced(cx, times(cx, losses, weight), reduction)


@lowers(aten.binary_cross_entropy_backward.default)
def binary_cross_entropy_backward(
    cx: Context, gradient: Lazy, x: Lazy, target: Lazy, weight: Lazy | None = None, reduction: int = MEAN
) -> Lazy:
    require_float(x, target, weight)
    slopes = cx.pointwise(lambda p, t: (p - t) / larger((1 - p) * p, 1e-12), x, target)
    return _slopes(cx, gradient, times(cx, slopes, weight), reduction)


@lowers(aten.binary_cross_entropy_with_logits.default)
def logistic_loss(
    cx: Context, x: Lazy, target: Lazy, weight: Lazy | None = None, emphasis: Lazy | None = None, reduction: int = MEAN
) -> Lazy:
    """`emphasis` is ATen's `pos_weight`."""
    require_float(x, target, weight, emphasis)

    def loss(logit: Term, t: Term, emphasis: Term | None) -> Term:
        log_chance = smaller(logit, 0) - log1p(exp(-abs(logit)))
        return (1 - t) * logit - (log_chance if emphasis is None else log_chance * ((emphasis - 1) * t + 1))

    return _reduced(cx, times(cx, cx.pointwise(loss, x, target, emphasis), weight), reduction)


def _register(name: str, loss: TermFunction, slope: TermFunction, gain: int = 1) -> None:
    """`loss` and `slope` take an element, its target, and the width of the quadratic part if the loss has one.

    The slope's `gain` is applied to the gradient, since a slope near the largest float has no room for it.
    """

    def elements(cx: Context, function: TermFunction, x: Lazy, target: Lazy, *width: ScalarArg) -> Lazy:
        require_float(x, target)
        require(all(each > 0 for each in static(*width)), "delta or beta is not positive")
        return cx.pointwise(function, x, target, *width)

    @lowers(*aten_ops(name))
    def forward(cx: Context, x: Lazy, target: Lazy, reduction: int = MEAN, *width: ScalarArg) -> Lazy:
        return _reduced(cx, elements(cx, loss, x, target, *width), reduction)

    @lowers(*aten_ops(f"{name}_backward"))
    def backward(cx: Context, gradient: Lazy, x: Lazy, target: Lazy, reduction: int, *width: ScalarArg) -> Lazy:
        gradient = gradient if gain == 1 else cx.pointwise(lambda g: g * gain, gradient)
        return _slopes(cx, gradient, elements(cx, slope, x, target, *width), reduction)


def _huber(x: Term, target: Term, width: float = 1.0) -> Term:
    gap = abs(x - target)
    return where(gap < width, 0.5 * gap * gap, width * (gap - 0.5 * width))


def _smooth_l1(x: Term, target: Term, width: float = 1.0) -> Term:
    gap = abs(x - target)
    return where(gap < width, 0.5 * gap * gap / width, gap - 0.5 * width)


_register("mse_loss", lambda x, t: (x - t) * (x - t), Term.__sub__, gain=2)
_register("huber_loss", _huber, lambda x, t, width: clamp(x - t, -width, width))
_register("smooth_l1_loss", _smooth_l1, lambda x, t, width: clamp((x - t) / width, -1, 1))
_register("soft_margin_loss", lambda x, t: log1p(exp(-x * t)), lambda x, t: -t * (z := exp(-x * t)) / (1 + z))
