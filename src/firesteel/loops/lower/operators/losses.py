"""Losses and their gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from firesteel.loops.ir.index import Index, product
from firesteel.loops.lower.axes import Indices, removed
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.lazy import Lazy, Lookup
from firesteel.loops.lower.operators.promotion import aten, element, overloads
from firesteel.loops.lower.operators.reductions import average, reduce
from firesteel.loops.lower.rules import lowers, require, static
from firesteel.loops.lower.terms import (
    Term,
    clamp,
    constant,
    exp,
    larger,
    log,
    log1p,
    position,
    smaller,
    where,
    widened,
)

NONE, MEAN, SUM = range(3)


def _class_weights(cx: Context, x: Lazy, target: Lazy, weight: Lazy | None, ignored: Index) -> tuple[int, Lazy, Lazy]:
    """The axis of the classes, whether each target counts, and by how much."""
    axis = min(1, x.rank - 1)
    classes, skipped = x.sizes[axis], element(ignored, torch.int64)
    require(x.dtype.is_floating_point and target.dtype == torch.int64 and target.sizes == removed(x.sizes, axis))
    require(cx.never_empty(classes) and (weight is None or (weight.sizes, weight.dtype) == ((classes,), x.dtype)))
    cx.check(lambda t: t.eq(skipped) | ((t >= 0) & (t < element(classes, torch.int64))), target)

    def share(t: Term) -> Term:
        return where(
            t.eq(skipped), 0, constant(1, widened(x.dtype)) if weight is None else weight.at([Lookup(t, classes)])
        )

    return axis, cx.pointwise(lambda t: t.ne(skipped), target), cx.pointwise(share, target)


def _total(cx: Context, x: Lazy) -> Lazy:
    return reduce(cx, "add", x, range(x.rank)).reshape([])


@lowers(*overloads("nll_loss_forward nll_loss2d_forward"))
def log_likelihood(
    cx: Context, x: Lazy, target: Lazy, weight: Any, reduction: int, ignored: Index
) -> tuple[Lazy, Lazy]:
    axis, counts, shares = _class_weights(cx, x, target, weight, ignored)

    def loss(point: Indices) -> Term:
        chosen = x.at([*point[:axis], Lookup(target.at(point), x.sizes[axis]), *point[axis:]])
        return where(counts.at(point), -chosen * shares.at(point), 0)

    losses = cx.map(target.sizes, loss)
    if reduction == NONE and x.rank > 1:
        return losses, cx.map([], lambda _: constant(0, losses.dtype))
    total, total_weight = _total(cx, losses), _total(cx, shares)
    return cx.pointwise(Term.__truediv__, total, total_weight) if reduction == MEAN else total, total_weight


@lowers(*overloads("nll_loss_backward nll_loss2d_backward"))
def log_likelihood_backward(
    cx: Context, gradient: Lazy, x: Lazy, target: Lazy, weight: Any, reduction: int, ignored: Index, total_weight: Lazy
) -> Lazy:
    """Not a scatter but a comparison with the class, so that it fuses into the backward of the log-softmax."""
    axis, counts, shares = _class_weights(cx, x, target, weight, ignored)
    require(gradient.dtype == total_weight.dtype == x.dtype and gradient.rank <= target.rank)
    strides = cx.symbols.indices(cx.node.args[1].meta["val"].stride())
    spans = [cx.hint(stride) for stride, size in zip(strides, x.sizes, strict=True) if size != 1 and stride != 0]
    require(x.rank < 4 or spans == sorted(spans, reverse=True))  # or else eager raises

    def slope(counted: Term, share: Term, g: Term, total: Term) -> Term:
        return where(counted, -share * (g / total if reduction == MEAN else g), 0)

    slopes = cx.pointwise(slope, counts, shares, gradient, total_weight.reshape([]))
    return cx.map(
        x.sizes, lambda at: where(target.at(removed(at, axis)).eq(position(at[axis])), slopes.at(removed(at, axis)), 0)
    )


def _reduced(cx: Context, losses: Lazy, reduction: int) -> Lazy:
    if reduction == NONE:
        return losses
    return average(cx, losses, range(losses.rank)).reshape([]) if reduction == MEAN else _total(cx, losses)


def _slopes(cx: Context, gradient: Lazy, slopes: Lazy, reduction: int) -> Lazy:
    count = element(product(slopes.sizes) if reduction == MEAN else 1, slopes.dtype)
    return cx.pointwise(lambda g, slope: slope * (g.to(slope.dtype) / count), gradient, slopes)


def _require_alike(x: Lazy, *others: Lazy | None) -> None:
    require(x.dtype.is_floating_point and all(each is None or each.dtype == x.dtype for each in others))


def _times(cx: Context, losses: Lazy, weight: Lazy | None) -> Lazy:
    return losses if weight is None else cx.pointwise(Term.__mul__, losses, weight)


@lowers(aten.binary_cross_entropy.default)
def binary_cross_entropy(cx: Context, x: Lazy, target: Lazy, weight: Any = None, reduction: int = MEAN) -> Lazy:
    _require_alike(x, target, weight)
    require(x.sizes == target.sizes)
    cx.check(lambda p, t: (p >= 0) & (p <= 1) & (t >= 0) & (t <= 1), x, target)
    losses = cx.pointwise(lambda p, t: (t - 1) * larger(log1p(-p), -100) - t * larger(log(p), -100), x, target)
    return _reduced(cx, _times(cx, losses, weight), reduction)


@lowers(aten.binary_cross_entropy_backward.default)
def binary_cross_entropy_backward(
    cx: Context, gradient: Lazy, x: Lazy, target: Lazy, weight: Any = None, reduction: int = MEAN
) -> Lazy:
    _require_alike(x, target, weight)
    slopes = cx.pointwise(lambda p, t: (p - t) / larger((1 - p) * p, 1e-12), x, target)
    return _slopes(cx, gradient, _times(cx, slopes, weight), reduction)


@lowers(aten.binary_cross_entropy_with_logits.default)
def logistic_loss(
    cx: Context, x: Lazy, target: Lazy, weight: Any = None, pos_weight: Any = None, reduction: int = MEAN
) -> Lazy:
    _require_alike(x, target, weight, pos_weight)

    def loss(logit: Term, t: Term, emphasis: Term | None) -> Term:
        log_chance = smaller(logit, 0) - log1p(exp(-abs(logit)))
        return (1 - t) * logit - (log_chance if emphasis is None else log_chance * ((emphasis - 1) * t + 1))

    return _reduced(cx, _times(cx, cx.pointwise(loss, x, target, pos_weight), weight), reduction)


def _register(name: str, loss: Callable[..., Term], slope: Callable[..., Term], gain: int = 1) -> None:
    """Both take an element, its target, and the width of the quadratic part if the loss has one.

    The slope's `gain` is applied to the gradient, since a slope near the largest float has no room for it.
    """

    def elements(cx: Context, function: Callable[..., Term], x: Lazy, target: Lazy, *width: Any) -> Lazy:
        _require_alike(x, target)
        require(all(each > 0 for each in static(*width)))
        return cx.pointwise(function, x, target, *width)

    @lowers(*overloads(name))
    def forward(cx: Context, x: Lazy, target: Lazy, reduction: int = MEAN, *width: Any) -> Lazy:
        return _reduced(cx, elements(cx, loss, x, target, *width), reduction)

    @lowers(*overloads(f"{name}_backward"))
    def backward(cx: Context, gradient: Lazy, x: Lazy, target: Lazy, reduction: int, *width: Any) -> Lazy:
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
