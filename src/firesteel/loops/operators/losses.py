"""The losses that check their targets. The others are arithmetic, which the graph spells out."""

from __future__ import annotations

from typing import Any

import torch

from firesteel.loops.axes import Indices, removed
from firesteel.loops.context import Context
from firesteel.loops.index import Index
from firesteel.loops.lazy import Lazy, Lookup
from firesteel.loops.operators.promotion import aten, element, elementwise, overloads
from firesteel.loops.operators.reductions import average, reduce
from firesteel.loops.rules import lowers, require
from firesteel.loops.terms import Term, constant, larger, log, log1p, position, where, widened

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

    def slope(counted: Term, share: Term, g: Term, total: Term) -> Term:
        return where(counted, -share * (g / total if reduction == MEAN else g), 0)

    slopes = cx.pointwise(slope, counts, shares, gradient, total_weight.reshape([]))
    return cx.map(
        x.sizes, lambda at: where(target.at(removed(at, axis)).eq(position(at[axis])), slopes.at(removed(at, axis)), 0)
    )


@lowers(aten.binary_cross_entropy.default)
def binary_cross_entropy(cx: Context, x: Lazy, target: Lazy, weight: Any = None, reduction: int = MEAN) -> Lazy:
    require(x.dtype.is_floating_point and (x.dtype, x.sizes) == (target.dtype, target.sizes))
    cx.check(lambda p, t: (p >= 0) & (p <= 1) & (t >= 0) & (t <= 1), x, target)
    losses = elementwise(cx, lambda p, t: (t - 1) * larger(log1p(-p), -100) - t * larger(log(p), -100), x, target)
    if weight is not None:
        losses = elementwise(cx, Term.__mul__, losses, weight)
    if reduction == NONE:
        return losses
    return average(cx, losses, range(x.rank)).reshape([]) if reduction == MEAN else _total(cx, losses)
