"""Lowers fused attention and its gradients: the contraction, its callbacks, and the summary of what its masks hide."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from firesteel.loops.ir.axes import Indices, axes_of, replaced, varying
from firesteel.loops.ir.contraction import (
    ATTENTION_OPERANDS,
    MASKING_GAP,
    Attention,
    AttentionGradients,
    AttentionOperands,
)
from firesteel.loops.ir.index import Index, Symbol
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.matmul import widen
from firesteel.loops.lower.operators.promotion import require_float
from firesteel.loops.lower.rules import Reason, aten, lowers, require, static
from firesteel.loops.lower.stages import Callback, Computed, Lazy, Read, Stage, subterms
from firesteel.loops.lower.terms import (
    ConstantTerm,
    ContractionTerm,
    Mask,
    Term,
    constant,
    holds,
    mask_of,
    where,
    widened,
)
from firesteel.runtime.ops.attention import FLASH, FLASH_BACKWARD, attend, attend_backward

MIN_SKIPPED_QUERIES, MIN_SKIPPED_KEYS = 96, 192  # with fewer, hardly a block is hidden whole
MAX_STAGES_FOLLOWED = 48
MIN_SHARING_HEADS = 4  # a mask of floats is read twice to summarize it, so that many must gain by it


class _Call(NamedTuple):
    """A call of either fused operator. Its masks have four axes and a value for each key, and may else broadcast."""

    kind: Attention
    operands: AttentionOperands[Lazy]
    dots: Lazy | None
    modified: Lazy | None

    @property
    def sizes(self) -> Indices:
        """Of the scores."""
        return (*self.operands.query.sizes[:3], self.operands.key.sizes[2])


def _call_of(
    cx: Context,
    query: Lazy,
    key: Lazy,
    value: Lazy,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    attn_mask: Lazy | None = None,
    visible: Lazy | None = None,
    keep: Lazy | None = None,
    dots: Lazy | None = None,
    modified: Lazy | None = None,
    **steps: Any,
) -> _Call:
    """ATen's operator has no keywords but the first two."""
    require_float(query, key, value)
    width, _ = static(query.sizes[3], value.sizes[3])
    require(dropout_p == 0, "it has dropout")
    require(isinstance(scale, int | float | None), "its scale is known only at run time")
    require(key.sizes[:3] == value.sizes[:3] and key.sizes[0] == query.sizes[0], Reason.SHAPES_DIFFER)
    require(query.sizes[1] % key.sizes[1] == 0, "its query heads are not a multiple of its key heads")
    # ATen scales the -inf of hidden scores too.
    require(steps or not is_causal or scale is None or scale > 0, "it is causal, and its scale is not positive")
    is_additive = attn_mask is None or (attn_mask.dtype.is_floating_point and attn_mask.rank <= 4)
    require(is_additive, "its mask is not a float tensor of up to four dimensions")
    scale = 1 / math.sqrt(width) if scale is None else float(scale)
    kind = Attention(scale, bool(is_causal), **steps, as_written=bool(steps))

    def by_key(mask: Lazy) -> Lazy:
        return mask.expand([*((1,) * (4 - mask.rank) + mask.sizes)[:3], key.sizes[2]])

    masks = [each and by_key(each) for each in (attn_mask, visible, keep)]
    return _with_summary(cx, _Call(kind, AttentionOperands(widen(cx, query), key, value, *masks), dots, modified))


# Which keys each strip of queries sees


def _with_summary(cx: Context, call: _Call) -> _Call:
    """Give a call the operand `seen`, if its masks may hide whole blocks and finding them costs little."""
    kind, (batch, heads, queries, keys) = call.kind, call.sizes
    mask, visible = call.operands.mask, call.operands.visible
    if not cx.target.attention_strip or cx.hint(queries) < MIN_SKIPPED_QUERIES or cx.hint(keys) < MIN_SKIPPED_KEYS:
        return call
    if visible and kind.fill == -math.inf and _varies_by_query(visible):
        return call._replace(operands=call.operands._replace(seen=_any_in_strips(cx, visible)))
    given = [_unexpanded(each) for each in (mask, visible) if each]
    is_unbounded = call.modified is not None and kind.slope is None
    if is_unbounded or not any(map(_varies_by_query, given)):
        return call
    sizes = cx.broadcast(given)
    is_two_valued = mask is None or _is_zero_or_hidden(mask)
    if not is_two_valued and cx.count([batch, heads]) < MIN_SHARING_HEADS * cx.count(sizes[:2]):
        return call

    def term(at: Indices) -> Term:
        added = constant(0, call.operands.query.dtype) if mask is None else mask.at(at)
        return added if visible is None else where(visible.at(at), added, kind.fill)

    if is_two_valued and visible is None:
        shown = cx.map(sizes, lambda at: term(at).ne(-math.inf))
    else:

        def counted(row: Indices, key: Indices) -> Term:
            above_diagonal: Mask = mask_of((key[0] - row[2], 1, None))
            return where(holds(above_diagonal), -math.inf, term((*row, *key))) if kind.causal else term((*row, *key))

        highest = cx.fold("max", sizes[:3], sizes[3:], counted)
        shown = cx.map(sizes, lambda at: term(at).ne(-math.inf) & ~(highest.at(at[:3]) - term(at) >= MASKING_GAP))
    operands = call.operands._replace(seen=_any_in_strips(cx, shown))
    return call._replace(kind=replace(kind, hides_by_adding=True), operands=operands)


def _unexpanded(mask: Lazy) -> Lazy:
    """Give size 1 to the axes ahead of the keys' along which it is only repeated."""
    moving = _varies_with(mask.place(axes_of(mask.sizes)), {})
    sizes = [size if axis in moving else 1 for size, axis in zip(mask.sizes[:3], axes_of(mask.sizes))]
    return mask.view([*sizes, mask.sizes[3]], lambda at: at)


def _varies_with(term: Term, known: dict[Stage, frozenset[Symbol]]) -> frozenset[Symbol]:
    """The loops that a value changes along. A stage that `vmap` has made is often constant along some of its own."""
    indices: list[Index] = []
    for each in subterms(term):
        if not (isinstance(each, Read) and isinstance(stage := each.stage, Computed) and stage.body is not None):
            indices += each.indices
            continue
        if stage not in known:
            known[stage] = varying(axes_of(stage.sizes))
            known[stage] &= _varies_with(stage.body, known) if len(known) < MAX_STAGES_FOLLOWED else known[stage]
        indices += [at for at, axis in zip(each.coordinates, axes_of(stage.sizes)) if axis in known[stage]]
        indices += [condition.value for condition in each.mask]
    return varying(tuple(indices))


def _varies_by_query(mask: Lazy) -> bool:
    return _unexpanded(mask).sizes[2] != 1


def _is_zero_or_hidden(mask: Lazy) -> bool:
    """Whether it is a choice between 0 and -inf, as `scaled_dot_product_attention` makes of a boolean mask."""
    body = mask.stage.body if isinstance(mask.stage, Computed) else None
    while body is not None and body.op == "cast":
        body = body.args[0]
    if body is None or body.op != "where":
        return False
    return all(isinstance(each, ConstantTerm) and each.value in (0, -math.inf) for each in body.args[1:])


def _any_in_strips(cx: Context, shown: Lazy) -> Lazy:
    shown, strip = _unexpanded(shown), cx.target.attention_strip
    queries = shown.sizes[2]

    def is_shown(at: Indices, row: Indices) -> Term:
        query: Index = at[2] * strip + row[0]
        inside = mask_of((query, None, queries))
        return holds(inside) & shown.at(replaced(at, 2, query), inside)

    return cx.fold("or", replaced(shown.sizes, 2, (queries + strip - 1) // strip), [strip], is_shown)


# Callbacks


def _with_callback(cx: Context, call: _Call) -> tuple[_Call, list[Callback]]:
    """Have the kernel compute what modifies the scores, and large masks that would else be stored for it alone."""
    kind, sizes, (query, _, _, mask, visible, *_) = call.kind, call.sizes, call.operands
    point, dtype = axes_of(sizes), query.dtype
    score = call.modified.at(point).to(dtype) if call.modified else ContractionTerm(dtype)
    arguments = (call.dots.stage,) if call.dots else ()

    def is_worth_computing(each: Lazy | None) -> bool:
        if each is None or not isinstance(each.stage, Computed) or not _varies_by_query(each):
            return False
        return not cx.target.fits_cache(cx.count(each.stage.sizes))

    if is_worth_computing(mask) or is_worth_computing(visible):
        score = score * kind.scale
        score = score if mask is None else score + mask.at(point).to(dtype)
        score = score if visible is None else where(visible.at(point), score, kind.fill)
        operands = call.operands._replace(mask=None, visible=None)
        call = call._replace(kind=replace(kind, is_prescaled=True), operands=operands)
    elif not call.modified:
        return call, []
    return call, [Callback(sizes, score, arguments)]


def _operands(cx: Context, call: _Call) -> AttentionOperands[Lazy]:
    mask, visible = (each and _unexpanded(each) for each in (call.operands.mask, call.operands.visible))
    return call.operands._replace(mask=mask and widen(cx, mask), visible=visible)


@lowers(FLASH, attend)
def attention(cx: Context, *args: Any, **settings: Any) -> Sequence[Lazy]:
    call, mask = _call_of(cx, *args, **settings), settings.get("attn_mask")
    if mask is not None and call.kind.causal and not call.kind.as_written and not _is_zero_or_hidden(mask):
        # ATen adds the mask to the -inf above the diagonal, where the kernel does not read it.
        assert call.operands.mask is not None
        cx.check(lambda added: added < math.inf, _unexpanded(call.operands.mask))
    call, callbacks = _with_callback(cx, call)
    query, _, value, *_ = operands = _operands(cx, call)
    rows = query.sizes[:3]
    return cx.contract(
        call.kind,
        operands,
        (*rows, value.sizes[3]),
        widened(query.dtype),
        innermost=[3] * ATTENTION_OPERANDS,
        extras=[(*rows, 2) if call.kind.in_parts else rows],
        callbacks=callbacks,
    )


@lowers(FLASH_BACKWARD, attend_backward)
def attention_gradients(
    cx: Context,
    gradient: Lazy,
    *args: Any,
    grad_modified: Lazy | None = None,
    grad_dots: Lazy | None = None,
    **settings: Any,
) -> Sequence[Lazy]:
    query, key, value, result, logsumexp, *options = args
    call = _call_of(cx, query, key, value, *options, **settings)
    kind = AttentionGradients(call.kind)
    if isinstance(group := query.sizes[1] // key.sizes[1], int):
        parts, shares = cx.target.split_attention_gradients(cx.count(key.sizes[:2]), group, cx.hint(key.sizes[2]))
        kind = AttentionGradients(kind.forward, parts, shares)
    gradient = widen(cx, gradient)
    callbacks = []
    if call.dots and call.modified and grad_modified and grad_dots:
        point, arguments = axes_of(call.sizes), (call.dots.stage, grad_modified.stage)
        values = (each.at(point).to(gradient.dtype) for each in (call.modified, grad_dots))
        callbacks = [Callback(call.sizes, each, arguments) for each in values]
    # A plain softmax sums the weights' gradients. An infinite gradient gives those both signs, and their sum is NaN.
    # ATen's fused operator does not. Its causal masks come here as added fills.
    steps = kind.forward
    was_fused = not steps.as_written or (steps.is_safe and steps.adds_fill and not call.operands.keep)
    term = Term.__mul__ if was_fused else lambda g, y: g * y + g * 0
    overlap = cx.emit(aten.sum.dim_IntList, cx.pointwise(term, gradient, result), [3])
    operands = [*_operands(cx, call), gradient, logsumexp, overlap]
    innermost = [*[3] * (ATTENTION_OPERANDS + 1), 3 if call.kind.in_parts else None, None]
    pieces = (query, kind.parts), (key, kind.shares), (value, kind.shares)
    extras = [replaced(each.sizes, 1, each.sizes[1] * count) for each, count in pieces]
    results = cx.contract(kind, operands, None, gradient.dtype, innermost=innermost, extras=extras, callbacks=callbacks)

    def summed(parts: Lazy, sizes: Indices, count: int) -> Lazy:
        return cx.fold("add", sizes, (count,), lambda at, by: parts.at(replaced(at, 1, at[1] * count + by[0])))

    return [
        result if count == 1 else summed(result, each.sizes, count) for result, (each, count) in zip(results, pieces)
    ]
