"""Recognizes the backward pass of attention that is written out, and replaces it by the fused operator."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from firesteel.graph.builder import GraphBuilder, ancestors
from firesteel.graph.nodes import named_arguments, op_name, storage_owner
from firesteel.graph.optimize.attention_operands import known_number
from firesteel.graph.optimize.attention_patterns import (
    Scores,
    Weights,
    fills_of,
    is_elementwise,
    passes_through,
    steps_between,
)
from firesteel.graph.optimize.rewrite import replace
from firesteel.runtime.ops.attention import attend_backward
from firesteel.support.fx_nodes import args_of, operand, tensor_of, value_of

aten = torch.ops.aten
_AFTER_LINEAR_STEPS = (aten.bmm.default, aten.tanh_backward.default)


class Gradients(NamedTuple):
    first: Node  # the earliest node that reads `given`
    given: Node  # of the result
    found: dict[int, Node]  # of the query, the transposed key and the value, as far as they are needed
    modified: Node  # the last step of the scores that the kernel does not know
    of_modified: Node
    of_dots: Node  # of the first GEMM


def softmax_backward(weights: Node) -> Node | None:
    for user in weights.users:
        if user.target is aten._softmax_backward_data.default:
            return user
        if op_name(user) in ("detach", "alias") and (found := softmax_backward(user)):
            return found
    return None


def match_gradients(scores: Scores, softmax: Node, weights: Weights) -> Gradients | None:
    """Match the gradients if they are just as autograd makes them, with none for a mask and none from elsewhere."""
    score_gemm, (value_gemm, dropout) = scores.score_gemm, weights
    of_scores = softmax_backward(softmax)
    if of_scores is None or not (score_gemm.target is value_gemm.target is aten.bmm.default):
        return None
    of_weights = _source(operand(of_scores))
    if dropout:
        if of_weights.target is not aten.mul.Tensor or of_weights.args[1] is not dropout.noise:
            return None
        of_weights = _source(operand(of_weights))
    if scores.modified and scores.slope is None:  # a hidden score's derivative may be NaN, so masks are steps too
        modified, of_modified = operand(softmax), of_scores
    elif of_linear := _through_linear_steps(of_scores, scores):
        modified, of_modified = scores.modified or score_gemm, of_linear
    else:
        return None
    of_dots = _through_any_steps(of_modified) if scores.modified else of_modified
    if of_dots is None or not _multiplies(of_weights, 1, operand(value_gemm, 1)):
        return None
    given = operand(of_weights)
    query, key = args_of(score_gemm)
    sought = [(of_dots, 1, key), (of_dots, 0, query), (given, 0, operand(value_gemm))]
    found = {
        position: user
        for position, (gradient, side, matrices) in enumerate(sought)
        for user in gradient.users
        if _multiplies(user, side, matrices)
    }
    if not set(of_dots.users) <= set(found.values()) or len(set(found.values())) < len(found):
        return None
    return Gradients(min([of_weights, *found.values()]), given, found, modified, of_modified, of_dots)


def _source(node: Node) -> Node:
    while passes_through(node):
        node = operand(node)
    return node


def _through_linear_steps(gradient: Node, scores: Scores) -> Node | None:
    """Follow the derivatives of the scale and the fills. None may be missing, as after `no_grad`, and none added."""
    factor, fills = 1.0, set()
    while len(gradient.users) == 1 and (user := next(iter(gradient.users))).target not in _AFTER_LINEAR_STEPS:
        if op_name(user) in ("mul", "div") and user.args[0] is gradient and (number := known_number(user.args[1])):
            factor = factor * number if op_name(user) == "mul" else factor / number
        elif zeroed := [fill for fill in fills_of(user) if fill.source is gradient and fill.number == 0]:
            fills.add((zeroed[0].condition, zeroed[0].hides))
        elif not passes_through(user):
            return None
        gradient = user
    expected = {(mask.values, mask.hides) for mask in scores.masks if mask.fill is not None}
    return gradient if math.isclose(factor, scores.scale) and fills == expected else None


def _through_any_steps(gradient: Node) -> Node | None:
    """Follow elementwise steps to the one node that anything else reads."""
    steps = [gradient]
    for step in steps:
        steps += [user for user in step.users if is_elementwise(user) and user not in steps]
    ends = [step for step in steps if any(user not in steps for user in step.users)]
    return ends[0] if len(ends) == 1 else None


def _multiplies(node: Node, side: int, matrices: Node) -> bool:
    """Tell whether a node is a GEMM with the transpose of `matrices` on one side."""
    if node.target is not aten.bmm.default:
        return False
    return operand(node, side).target is aten.transpose.int and operand(node, side).args == (matrices, 1, 2)


def fuse_gradients(builder: GraphBuilder, attention: Node, softmax: Node, gradients: Gradients) -> None:
    with builder.before(attention.next):
        result, logsumexp = builder.item(attention, 0), builder.item(attention, 1)
    with builder.before(gradients.first):
        given = builder.call(aten.view.default, builder.contiguous(gradients.given), list(tensor_of(result).shape))
        settings = dict(attention.kwargs)
        if "modified" in settings:
            settings |= _recomputed(builder, attention, softmax, gradients)
        fused = builder.call(attend_backward, given, *attention.args, result, logsumexp, **settings)
        results = {}
        for position, node in gradients.found.items():
            gradient = builder.item(fused, position)
            gradient = builder.call(aten.transpose.int, gradient, 2, 3) if position == 1 else gradient
            results[node] = builder.reshape(gradient, tensor_of(node).shape)
    for node, gradient in results.items():
        replace(builder, node, gradient)
    if "modified" in settings:
        forward = named_arguments(attention)
        _renew(builder, steps_between(forward["dots"], forward["modified"]))


def _renew(builder: GraphBuilder, nodes: list[Node]) -> None:
    """Put copies in the place of nodes that autograd saved. A second derivative then computes those, if it comes."""
    for node in nodes:
        with builder.before(node):
            node.replace_all_uses_with(builder.add(node.target, node.args, node.kwargs, value_of(node)))
        builder.graph.erase_node(node)


def _recomputed(builder: GraphBuilder, attention: Node, softmax: Node, gradients: Gradients) -> dict[str, Any]:
    """Copy all steps from the first GEMM to its gradient into the backward pass, so that none of them is saved."""
    dots = named_arguments(attention)["dots"]
    forward = {*steps_between(dots, operand(softmax)), softmax}
    is_copied = lambda node: node >= gradients.first or storage_owner(node) in forward or node in forward
    sources = lambda node: [] if node is dots else filter(is_copied, node.all_input_nodes)
    # Without the alias, CSE would take the forward GEMM for its copy.
    copies = {operand(dots): builder.call(aten.alias.default, operand(dots))}
    for node in ancestors([gradients.modified, gradients.of_dots], operands=sources):
        args, kwargs = map_arg((node.args, node.kwargs), lambda each: copies.get(each, each))
        copies[node] = builder.add(node.target, args, kwargs, value_of(node))
    sizes = [*tensor_of(operand(attention)).shape[:2], *tensor_of(dots).shape[1:]]
    modified, grad_dots = (builder.reshape(copies[each], sizes) for each in (gradients.modified, gradients.of_dots))
    steps = {"dots": copies[dots], "modified": modified, "grad_modified": copies[gradients.of_modified]}
    unmasked = {} if "slope" in attention.kwargs else {"scale": 1.0, "attn_mask": None, "visible": None}
    return {"grad_dots": grad_dots, **steps, **unmasked}
