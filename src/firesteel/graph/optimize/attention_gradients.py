"""The backward pass of attention that was written out, and its replacement by the fused operator's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.nodes import is_view, op_name
from firesteel.graph.optimize.attention_operands import number_in
from firesteel.graph.optimize.editing import move_to
from firesteel.graph.optimize.rewrite import replace
from firesteel.runtime.ops.attention import attend_backward
from firesteel.support.fx_nodes import value_of

aten = torch.ops.aten


class Gradients(NamedTuple):
    first: Node  # the earliest node that reads `given`
    given: Node  # of the result
    found: dict[int, Node]  # of the query, the transposed key and the value, as far as they are needed


def forward_readers(node: Node) -> list[Node]:
    """Those of its users that are not there for the backward pass alone."""
    forward = [user for user in node.users if not user.meta.get("backward")]
    return [user for user in forward if not (is_view(user) and user.users and not forward_readers(user))]


def is_differentiated(softmax: Node) -> bool:
    return len(forward_readers(softmax)) < len(softmax.users) or _slopes(softmax) is not None


def _slopes(weights: Node) -> Node | None:
    for user in weights.users:
        if user.target is aten._softmax_backward_data.default:
            return user
        if op_name(user) in ("detach", "alias") and (found := _slopes(user)):
            return found
    return None


def gradients_of(
    product: Node, scale: float, softmax: Node, mixing: Node, passes_through: Callable[[Node], bool]
) -> Gradients | None:
    """None unless they lie just as autograd makes them, with no gradient for a mask and none from elsewhere."""
    slopes = _slopes(softmax)
    if slopes is None or not (product.target is mixing.target is aten.bmm.default):
        return None
    of_weights = slopes.args[0]
    while passes_through(of_weights):
        of_weights = of_weights.args[0]
    if not _multiplies(of_weights, 1, mixing.args[1]):
        return None
    given, of_scores, factor = of_weights.args[0], slopes, 1.0
    while len(of_scores.users) == 1 and (user := next(iter(of_scores.users))).target is not aten.bmm.default:
        if op_name(user) in ("mul", "div") and user.args[0] is of_scores and (number := number_in(user.args[1])):
            factor = factor * number if op_name(user) == "mul" else factor / number
        elif not passes_through(user) and op_name(user) not in ("masked_fill", "where"):
            return None
        of_scores = user
    if not math.isclose(factor, scale):  # the scores were scaled out of autograd's sight
        return None
    query, key = product.args
    sought = [(of_scores, 1, key), (of_scores, 0, query), (given, 0, mixing.args[0])]
    found = {
        position: user
        for position, (gradient, side, matrices) in enumerate(sought)
        for user in gradient.users
        if _multiplies(user, side, matrices)
    }
    if not set(of_scores.users) <= set(found.values()) or len(set(found.values())) < len(found):
        return None
    return Gradients(min([of_weights, *found.values()]), given, found)


def _multiplies(node: Node, side: int, matrices: Node) -> bool:
    """Whether it is a product with the transpose of `matrices` on one side."""
    if node.target is not aten.bmm.default:
        return False
    return bool(node.args[side].target is aten.transpose.int and node.args[side].args == (matrices, 1, 2))


def fuse_gradients(builder: GraphBuilder, attention: Node, gradients: Gradients) -> None:
    with move_to(builder, attention.next):
        result, logsumexp = builder.item(attention, 0), builder.item(attention, 1)
    with move_to(builder, gradients.first):
        given = builder.call(aten.view.default, builder.contiguous(gradients.given), list(value_of(result).shape))
        fused = builder.call(attend_backward, given, *attention.args, result, logsumexp, **attention.kwargs)
        results = {}
        for position, node in gradients.found.items():
            gradient = builder.item(fused, position)
            gradient = builder.call(aten.transpose.int, gradient, 2, 3) if position == 1 else gradient
            results[node] = builder.reshape(gradient, value_of(node).shape)
    for node, gradient in results.items():
        replace(builder, node, gradient)
