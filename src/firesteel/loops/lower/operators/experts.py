"""Lowers the products of a mixture of experts, and their weights' gradient."""

from __future__ import annotations

import torch

from firesteel.loops.ir.axes import Indices
from firesteel.loops.ir.contraction import ExpertGradient, ExpertMatmul
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.matmul import widen
from firesteel.loops.lower.operators.promotion import element, require_float
from firesteel.loops.lower.rules import Reason, aten_ops, lowers, require
from firesteel.loops.lower.stages import Indirect, Lazy
from firesteel.loops.lower.terms import Term, holds, mask_of, where, widened
from firesteel.runtime.ops.experts import expert_mm


@lowers(expert_mm)
def by_experts(cx: Context, x: Lazy, stack: Lazy, experts: Lazy) -> Lazy:
    require_float(x, stack)
    count = element(stack.sizes[0], torch.int64)
    cx.check(lambda expert: (expert >= 0) & (expert < count), experts)
    if cx.hint(experts.sizes[0]) < cx.hint(stack.sizes[0]) and cx.has_gaps(stack, 1, 2):
        stack, experts = _taken(cx, stack, experts)
    operands = [x if cx.target.dot_product(x.dtype) else widen(cx, x), stack, experts]
    return cx.contract(ExpertMatmul(), operands, cx.sizes, widened(x.dtype), innermost=[1, (1, 2), 0])[0]


def _taken(cx: Context, stack: Lazy, experts: Lazy) -> tuple[Lazy, Lazy]:
    """A matrix for each row, which is less to copy than the whole stack."""
    matrix = lambda at: stack.at([Indirect(experts.at(at[:1]), stack.sizes[0]), *at[1:]])
    places = cx.map(experts.sizes, lambda at: element(at[0], torch.int64))
    return cx.map([*experts.sizes, *stack.sizes[1:]], matrix, stack.dtype), places


@lowers(*aten_ops("_grouped_mm"))
def grouped_sums(cx: Context, left: Lazy, right: Lazy, offs: Lazy | None = None, *_: object, **__: object) -> Lazy:
    """A graph pass has made `expert_mm` of the other forms."""
    require(offs and left.rank == right.rank == 2, Reason.OTHER_DEVICE)
    require(left.sizes[1] == right.sizes[0], "its operands are not known to be equally deep")
    require_float(left, right)
    assert offs is not None
    ends, depth = cx.cast(offs, torch.int64), element(left.sizes[1], torch.int64)

    def start(at: Indices) -> Term:
        follows = mask_of((at[0], 1, None))
        return where(holds(follows), ends.at([at[0] - 1], follows), 0)

    cx.check(lambda start, end: (start <= end) & (end <= depth), cx.map(ends.sizes, start), ends)
    operands = [widen(cx, left), widen(cx, right), ends]
    return cx.contract(ExpertGradient(), operands, cx.sizes, widened(left.dtype), innermost=[None, (1, 0), 0])[0]
