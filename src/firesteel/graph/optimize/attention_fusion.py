"""Fuses attention that is written out as GEMM, scale, mask, softmax and GEMM, and its backward pass too."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import equal, same_sizes
from firesteel.graph.nodes import is_view, named_arguments, op_name
from firesteel.graph.optimize.affine import AffineAnalysis
from firesteel.graph.optimize.attention_operands import MASKING_SCORE, known_number, simplify_attention_operands
from firesteel.graph.optimize.rewrite import NewCall, build, replace
from firesteel.graph.optimize.simplify import eliminate_common_subexpressions, eliminate_dead_code
from firesteel.report.counters import count
from firesteel.runtime.ops.attention import attend, attend_backward
from firesteel.support.fx_nodes import args_of, is_backward, is_tensor, operand, tensor_of
from firesteel.torch_api import aten_properties
from firesteel.torch_api.symbolic import statically_known_true

aten = torch.ops.aten
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_GEMMS = (aten.bmm.default, aten.mm.default)
_MAX_HEAD_WIDTH = 512
_MAX_SCORE_STEPS = 16  # between the first GEMM and the softmax
_SCALED_MASKING_SCORE = MASKING_SCORE / 100  # a fill may be scaled down this far, and still mask


class _Mask(NamedTuple):
    """A term of the scores: `values * factor`, or else `fill` where `values` is `hides`."""

    values: Node
    factor: float
    fill: float | None = None
    hides: bool = True
    leading: Sequence[Any] = ()  # the sizes of the scores ahead of the last two, where it is applied


class _Scores(NamedTuple):
    """What the softmax reads: `scale * score_gemm`, with the masks applied."""

    score_gemm: Node
    scale: float
    masks: list[_Mask]


def fuse_attention(builder: GraphBuilder, *, with_gradients: bool = False) -> None:
    """Fuse the attentions that have a backward pass in the same graph if `with_gradients`, and otherwise the others."""
    graph = builder.graph
    fused = 0
    known = functools.cache(lambda: AffineAnalysis(graph))
    for softmax in [node for op in _SOFTMAXES for node in graph.find_nodes(op="call_function", target=op)]:
        rank = tensor_of(softmax).ndim
        is_differentiated = len(_forward_readers(softmax)) < len(softmax.users) or bool(_softmax_backward(softmax))
        if rank < 2 or softmax.args[1] not in (-1, rank - 1) or is_differentiated != with_gradients:
            continue
        value_gemm = _value_gemm(softmax)
        scores = _match_scores(operand(softmax))
        if not (value_gemm and scores and _is_supported(scores.score_gemm, softmax, value_gemm)):
            continue
        if not with_gradients:
            _fuse(builder, softmax, scores, value_gemm)
        elif _has_plain_gradients(scores, known()) and (gradients := _match_gradients(scores, softmax, value_gemm)):
            fuse_gradients(builder, _fuse(builder, softmax, scores, value_gemm), gradients)
        else:
            continue
        fused += 1
    if fused:
        count("attentions_fused", fused)
        eliminate_dead_code(builder)
        eliminate_common_subexpressions(builder)
        simplify_attention_operands(builder)


def _has_plain_gradients(scores: _Scores, known: AffineAnalysis) -> bool:
    """A row that finite numbers hide whole has even weights, which its log-sum-exp is too coarse to give back."""
    if all(mask.fill == -math.inf for mask in scores.masks):
        return True
    return len(scores.masks) == 1 and _is_causal(known, scores.masks[0])


def _passes_through(node: Node) -> bool:
    """Tell whether a node gives its operand's elements in the same order, but for rounding."""
    if op_name(node) not in aten_properties.RESHAPES:
        return False
    old, new = tensor_of(operand(node)), tensor_of(node)
    if op_name(node) == "permute":  # einsum moves axes of size 1 about
        moved = [axis % old.ndim for axis in args_of(node)[1] if not equal(old.shape[axis], 1)]
        return moved == sorted(moved)
    alike = old.device == new.device and old.is_floating_point() and new.is_floating_point()
    return alike and node.target is not aten.view.dtype and equal(old.numel(), new.numel())


def _same_matrices(*nodes: Node) -> bool:
    return all(same_sizes(tensor_of(nodes[0]).shape[-2:], tensor_of(node).shape[-2:]) for node in nodes)


def _value_gemm(weights: Node) -> Node | None:
    """Find the GEMM of the weights with the values, if nothing else reads the weights."""
    steps = [weights]
    while len(readers := _forward_readers(steps[-1])) == 1:
        (user,) = readers
        if user.target in _GEMMS:
            is_left_operand = operand(user) is steps[-1] and user.args[1] is not steps[-1]
            return user if is_left_operand and all(_keeps_precision(step, user) for step in steps) else None
        if not _passes_through(user):
            break
        steps.append(user)
    return None


def _keeps_precision(step: Node, gemm: Node) -> bool:
    """A cast to fewer digits than the GEMM has must round, and the fused operator would not."""
    dtype = tensor_of(step).dtype
    return dtype is tensor_of(gemm).dtype or dtype.itemsize > tensor_of(gemm).itemsize


def _match_scores(node: object, depth: int = _MAX_SCORE_STEPS) -> _Scores | None:
    """Match the steps between the first GEMM and the softmax."""
    if not is_tensor(node) or len(node.users) != 1 or not depth:
        return None
    if node.target in _GEMMS:
        return _Scores(node, 1.0, [])
    if node.target is aten.baddbmm.default:
        named = named_arguments(node)
        alpha, beta = known_number(named["alpha"]), known_number(named["beta"])
        if alpha is None or beta is None:
            return None
        return _Scores(node, alpha, [_Mask(operand(node), beta, leading=tensor_of(node).shape[:-2])] if beta else [])
    if _passes_through(node):
        inner = _match_scores(operand(node), depth - 1)
        return inner if inner and _keeps_precision(node, inner.score_gemm) else None
    for source, factor, mask in _linear_readings(node):
        if is_tensor(source) and same_sizes(tensor_of(source).shape, tensor_of(node).shape):
            if (inner := _match_scores(source, depth - 1)) is not None and _same_matrices(inner.score_gemm, node):
                return _extended(inner, factor, mask, tensor_of(node).shape[:-2])
    return None


def _linear_readings(node: Node) -> list[tuple[Any, float, _Mask | None]]:
    """Return the ways to read a node as `factor * source + mask`."""
    kind = op_name(node)
    args = args_of(node)
    if kind in ("mul", "div") and not node.kwargs.get("rounding_mode"):
        pairs = [args[:2], args[1::-1]] if kind == "mul" else [args[:2]]
        numbers = [(source, known_number(other)) for source, other in pairs]
        return [(source, n if kind == "mul" else 1 / n, None) for source, n in numbers if n and math.isfinite(n)]
    if kind == "add" and is_tensor(args[1]) and named_arguments(node)["alpha"] == 1:
        return [(a, 1.0, _Mask(b, 1.0)) for a, b in (args[:2], args[1::-1])]
    if kind == "masked_fill":
        choices = [(args[0], args[1], args[2], True)]
    else:
        choices = [(args[2], args[0], args[1], True), (args[1], args[0], args[2], False)] if kind == "where" else []
    return [
        (scores, 1.0, _Mask(condition, 1.0, fill, hides))
        for scores, condition, filler, hides in choices
        if (fill := known_number(filler)) is not None and fill <= MASKING_SCORE
    ]


def _extended(inner: _Scores, factor: float, mask: _Mask | None, leading: Sequence[Any]) -> _Scores | None:
    masks = [each._replace(factor=each.factor * factor) for each in inner.masks]
    masks += [] if mask is None else [mask._replace(leading=leading)]
    if any(each.fill is not None and not each.fill * each.factor <= _SCALED_MASKING_SCORE for each in masks):
        return None
    if any(tensor_of(each.values).dtype is torch.float64 is not tensor_of(inner.score_gemm).dtype for each in masks):
        return None  # float32 may not hold its numbers
    # In a row that is all hidden, the exact size of a finite fill beside the other masks decides the weights.
    if len(masks) > 1 and any(each.fill not in (None, -math.inf) for each in masks):
        return None
    return _Scores(inner.score_gemm, inner.scale * factor, masks)


def _is_supported(score_gemm: Node, softmax: Node, value_gemm: Node) -> bool:
    if not _same_matrices(score_gemm, softmax, operand(value_gemm)):
        return False
    query, key, value = map(tensor_of, (*args_of(score_gemm)[-2:], operand(value_gemm, 1)))
    width = query.shape[-1]
    if type(width) is not int or not 0 < width <= _MAX_HEAD_WIDTH or not equal(width, value.shape[-1]):
        return False
    if query.dtype != value.dtype or not query.is_floating_point() or query.itemsize == 1:
        return False
    return query.device.type == "cpu" and all(statically_known_true(size > 0) for size in (*query.shape, *key.shape))


def _fuse(builder: GraphBuilder, softmax: Node, scores: _Scores, value_gemm: Node) -> Node:
    """Replace the second GEMM by the fused operator, and return its call."""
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
    added, visible = build(builder, value_gemm, NewCall(_joined_masks, masks, leading, dtype))
    fill = next((mask.fill * mask.factor for mask in scores.masks if mask.fill is not None), -math.inf)
    with builder.before(value_gemm):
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
        )
        result = builder.reshape(builder.item(attention, 0), tensor_of(value_gemm).shape)
    replace(builder, value_gemm, result)
    return attention


def _is_causal(known: AffineAnalysis, mask: _Mask) -> bool:
    if mask.fill is not None:
        return known.is_causal(mask.values, inverted=mask.hides)
    is_where = op_name(mask.values) == "where" and known_number(mask.values.args[1]) == 0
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


def _joined_masks(masks: Sequence[Any], leading: list[Any], dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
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
            added = term if added is None else added + term
            visible = None if visible is None else visible | ~(term < math.inf)  # which an earlier fill does not hide
        else:
            shown = ~values if hides else values
            visible = shown if visible is None else visible & shown
    return None if added is None else added[(None,) * (4 - added.ndim)], visible


# The backward pass


class _Gradients(NamedTuple):
    first: Node  # the earliest node that reads `given`
    given: Node  # of the result
    found: dict[int, Node]  # of the query, the transposed key and the value, as far as they are needed


def _forward_readers(node: Node) -> list[Node]:
    """Return the users that are not there for the backward pass alone."""
    forward = [user for user in node.users if not is_backward(user)]
    return [user for user in forward if not (is_view(user) and user.users and not _forward_readers(user))]


def _softmax_backward(weights: Node) -> Node | None:
    for user in weights.users:
        if user.target is aten._softmax_backward_data.default:
            return user
        if op_name(user) in ("detach", "alias") and (found := _softmax_backward(user)):
            return found
    return None


def _match_gradients(scores: _Scores, softmax: Node, value_gemm: Node) -> _Gradients | None:
    """Match the gradients if they are just as autograd makes them, with none for a mask and none from elsewhere."""
    score_gemm, scale, _ = scores
    softmax_backward = _softmax_backward(softmax)
    if softmax_backward is None or not (score_gemm.target is value_gemm.target is aten.bmm.default):
        return None
    of_weights = operand(softmax_backward)
    while _passes_through(of_weights):
        of_weights = operand(of_weights)
    if not _multiplies(of_weights, 1, operand(value_gemm, 1)):
        return None
    given = operand(of_weights)
    of_scores = softmax_backward
    factor = 1.0
    while len(of_scores.users) == 1 and (user := next(iter(of_scores.users))).target is not aten.bmm.default:
        if op_name(user) in ("mul", "div") and user.args[0] is of_scores and (number := known_number(user.args[1])):
            factor = factor * number if op_name(user) == "mul" else factor / number
        elif not _passes_through(user) and op_name(user) not in ("masked_fill", "where"):
            return None
        of_scores = user
    if not math.isclose(factor, scale):  # the scores were scaled out of autograd's sight
        return None
    query, key = args_of(score_gemm)
    sought = [(of_scores, 1, key), (of_scores, 0, query), (given, 0, operand(value_gemm))]
    found = {
        position: user
        for position, (gradient, side, matrices) in enumerate(sought)
        for user in gradient.users
        if _multiplies(user, side, matrices)
    }
    if not set(of_scores.users) <= set(found.values()) or len(set(found.values())) < len(found):
        return None
    return _Gradients(min([of_weights, *found.values()]), given, found)


def _multiplies(node: Node, side: int, matrices: Node) -> bool:
    """Tell whether a node is a GEMM with the transpose of `matrices` on one side."""
    if node.target is not aten.bmm.default:
        return False
    return operand(node, side).target is aten.transpose.int and operand(node, side).args == (matrices, 1, 2)


def fuse_gradients(builder: GraphBuilder, attention: Node, gradients: _Gradients) -> None:
    with builder.before(attention.next):
        result, logsumexp = builder.item(attention, 0), builder.item(attention, 1)
    with builder.before(gradients.first):
        given = builder.call(aten.view.default, builder.contiguous(gradients.given), list(tensor_of(result).shape))
        fused = builder.call(attend_backward, given, *attention.args, result, logsumexp, **attention.kwargs)
        results = {}
        for position, node in gradients.found.items():
            gradient = builder.item(fused, position)
            gradient = builder.call(aten.transpose.int, gradient, 2, 3) if position == 1 else gradient
            results[node] = builder.reshape(gradient, tensor_of(node).shape)
    for node, gradient in results.items():
        replace(builder, node, gradient)
