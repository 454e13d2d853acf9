"""Fuses attention that is written out as GEMM, elementwise steps, softmax, dropout and GEMM, and its backward pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import equal, same_sizes
from firesteel.graph.nodes import op_name
from firesteel.graph.optimize.affine import AffineAnalysis
from firesteel.graph.optimize.attention_gradients import fuse_gradients, match_gradients, softmax_backward
from firesteel.graph.optimize.attention_operands import known_number, simplify_attention_operands
from firesteel.graph.optimize.attention_patterns import (
    Mask,
    Scores,
    Weights,
    forward_readers,
    match_scores,
    match_weights,
    same_matrices,
)
from firesteel.graph.optimize.rewrite import NewCall, build, replace
from firesteel.graph.optimize.simplify import eliminate_common_subexpressions, eliminate_dead_code
from firesteel.report.counters import count
from firesteel.runtime.ops.attention import attend, logsumexp_from
from firesteel.support.fx_nodes import args_of, operand, tensor_of
from firesteel.torch_api.symbolic import statically_known_true

aten = torch.ops.aten
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_MAX_HEAD_WIDTH = 512


def fuse_attention(builder: GraphBuilder, *, with_gradients: bool = False) -> None:
    """Fuse the attentions that have a backward pass in the same graph if `with_gradients`, and otherwise the others."""
    graph = builder.graph
    fused = 0
    known = functools.cache(lambda: AffineAnalysis(graph))
    softmaxes = lambda: [node for op in _SOFTMAXES for node in graph.find_nodes(op="call_function", target=op)]
    if softmaxes():
        eliminate_dead_code(builder)  # dropout leaves a reader of the weights behind
    for softmax in softmaxes():
        rank = tensor_of(softmax).ndim
        is_differentiated = len(forward_readers(softmax)) < len(softmax.users) or bool(softmax_backward(softmax))
        if rank < 2 or softmax.args[1] not in (-1, rank - 1) or is_differentiated != with_gradients:
            continue
        if (weights := match_weights(softmax)) is None:
            continue
        sums = [] if with_gradients else _logsumexps(operand(softmax), weights.value_gemm)
        scores = match_scores(operand(softmax), users=1 + len(sums))
        if not (scores and _is_supported(scores.score_gemm, softmax, weights.value_gemm)):
            continue
        if not with_gradients:
            attention = _fuse(builder, softmax, scores, weights, in_parts=bool(sums))
            for each in sums:
                with builder.before(each):
                    total = NewCall(logsumexp_from, builder.item(attention, 1))
                replace(builder, each, build(builder, each, NewCall(torch.reshape, total, tensor_of(each).shape)))
        elif gradients := match_gradients(scores, softmax, weights):
            attention = _fuse(builder, softmax, scores, weights, in_parts=_may_hide_rows(scores, known()))
            fuse_gradients(builder, attention, softmax, gradients)
        else:
            continue
        fused += 1
    if fused:
        count("attentions_fused", fused)
        eliminate_dead_code(builder)
        eliminate_common_subexpressions(builder)
        simplify_attention_operands(builder)


def _logsumexps(scores: Node, value_gemm: Node) -> list[Node]:
    """Find the readers of the scores that fused attention can answer."""
    last = [-1], [tensor_of(scores).ndim - 1]
    sums = [user for user in scores.users if user.target is aten.logsumexp.default and user > value_gemm]
    return [each for each in sums if list(args_of(each)[1]) in last]


def _may_hide_rows(scores: Scores, known: AffineAnalysis) -> bool:
    """A row that finite numbers hide whole has even weights, which one log-sum-exp is too coarse to give back."""
    if scores.modified and scores.slope is None:
        return True
    if all(mask.fill == -math.inf for mask in scores.masks):
        return False
    return len(scores.masks) > 1 or not _is_causal(known, scores.masks[0])


def _is_supported(score_gemm: Node, softmax: Node, value_gemm: Node) -> bool:
    if not same_matrices(score_gemm, softmax, operand(value_gemm)):
        return False
    query, key, value = map(tensor_of, (*args_of(score_gemm)[-2:], operand(value_gemm, 1)))
    if not all(type(width) is int and 0 < width <= _MAX_HEAD_WIDTH for width in (query.shape[-1], value.shape[-1])):
        return False
    if query.dtype != value.dtype or not query.is_floating_point() or query.itemsize == 1:
        return False
    return query.device.type == "cpu" and all(statically_known_true(size > 0) for size in (*query.shape, *key.shape))


def _fuse(builder: GraphBuilder, softmax: Node, scores: Scores, weights: Weights, in_parts: bool) -> Node:
    """Replace the second GEMM by the fused operator, and return its call."""
    value_gemm, dropout = weights
    leading = list(scores.masks[-1].leading if scores.masks else tensor_of(softmax).shape[:-2])
    groups = [math.prod(leading[:-1]), leading[-1] if leading else 1]
    with builder.before(value_gemm):
        matrices = *args_of(scores.score_gemm)[-2:], operand(value_gemm, 1)
        query, transposed, value = (_with_heads(builder, each, groups) for each in matrices)
        swapped = args_of(transposed)[1:] if transposed.target is aten.transpose.int else ()
        is_transpose = {axis % 4 for axis in swapped} == {2, 3}
        key = operand(transposed) if is_transpose else builder.call(aten.transpose.int, transposed, 2, 3)
        operands = [x if equal(tensor_of(x).stride(-1), 1) else builder.contiguous(x) for x in (query, key, value)]
    masks = [(*mask[:-1], list(mask.leading)) for mask in scores.masks]
    dtype = tensor_of(query).dtype
    is_summed = bool(_logsumexps(operand(softmax), value_gemm))
    added, visible = build(builder, value_gemm, NewCall(_joined_masks, masks, leading, dtype, is_summed))
    fill = next((mask.fill * mask.factor for mask in scores.masks if mask.fill is not None), -math.inf)
    with builder.before(value_gemm):
        sizes = [*groups, *tensor_of(softmax).shape[-2:]]
        steps: dict[str, Any] = {"in_parts": True} if in_parts else {}
        if dropout:
            steps |= {"keep": builder.reshape(dropout.keep, sizes), "gain": dropout.gain}
        if scores.modified:
            steps |= {"dots": scores.score_gemm, "modified": builder.reshape(scores.modified, sizes)}
        if scores.slope is not None:
            steps["slope"] = scores.slope
        attention = builder.call(
            attend,
            *operands,
            scale=scores.scale,
            attn_mask=added,
            visible=visible,
            is_causal=False,
            fill=fill if fill >= torch.finfo(tensor_of(operand(softmax)).dtype).min else -math.inf,
            adds_fill=False,
            is_safe=softmax.target is aten._safe_softmax.default,
            **steps,
        )
        result = builder.reshape(builder.item(attention, 0), tensor_of(value_gemm).shape)
    replace(builder, value_gemm, result)
    return attention


def _is_causal(known: AffineAnalysis, mask: Mask) -> bool:
    if mask.fill is not None:
        return known.is_causal(mask.values, inverted=mask.hides)
    is_where = mask.factor > 0 and op_name(mask.values) == "where" and known_number(mask.values.args[1]) == 0
    return is_where and known.is_causal(mask.values.args[0])


def _with_heads(builder: GraphBuilder, matrices: Node, groups: list[Any]) -> Node:
    """Return an operand with four axes. `matmul` copied it to have three, so look for what it was before."""
    sizes = [*groups, *tensor_of(matrices).shape[-2:]]
    node = matrices
    found = None
    while True:
        if same_sizes(tensor_of(node).shape, sizes):
            found = node
        if op_name(node) not in ("view", "clone") or tensor_of(operand(node)).dtype != tensor_of(node).dtype:
            return found or builder.call(aten.view.default, matrices, sizes)
        node = operand(node)


def _joined_masks(
    masks: Sequence[Any], leading: list[Any], dtype: torch.dtype, is_summed: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Return the sum of the masks that are added, and a boolean mask of where no other fills the scores."""
    added = visible = None
    for values, factor, fill, hides, own in masks:
        if not same_sizes(own, leading):
            matrix = [1, 1, *values.shape][-2:]
            values = values.expand(*own, *matrix).reshape(*leading, *matrix)
        if len(leading) > 2 and values.ndim > 3:
            values = values.expand(*leading[:-1], *values.shape[-3:]).flatten(0, -4)
        if fill is None:
            term = values.to(torch.promote_types(dtype, torch.float32))
            term = term if factor == 1 else term * factor
            if is_summed and visible is not None:  # only a log-sum-exp tells +inf from the NaN that it makes of a fill
                term = term.where(visible | (term < math.inf), math.nan)
            added = term if added is None else added + term
            visible = None if visible is None else visible | ~(term < math.inf)  # which an earlier fill does not hide
        else:
            shown = ~values if hides else values
            visible = shown if visible is None else visible & shown
    return None if added is None else added[(None,) * (4 - added.ndim)], visible
