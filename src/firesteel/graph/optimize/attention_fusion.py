"""Attention that is written out as matmul, scale, mask, softmax and matmul becomes the fused operator."""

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
from firesteel.graph.nodes import arguments, op_name
from firesteel.graph.optimize.affine import Half, Positions
from firesteel.graph.optimize.attention_gradients import (
    forward_readers,
    fuse_gradients,
    gradients_of,
    is_differentiated,
)
from firesteel.graph.optimize.attention_operands import HIDING, number_in, simplify_operands
from firesteel.graph.optimize.cleanup import merge_equal_nodes, remove_dead_code
from firesteel.graph.optimize.editing import move_to
from firesteel.graph.optimize.rewrite import Call, build, replace
from firesteel.report.counters import count
from firesteel.runtime.ops.attention import attend
from firesteel.support.fx_nodes import is_tensor, value_of
from firesteel.torch_api.symbolic import statically_known_true

aten = torch.ops.aten
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_PRODUCTS = (aten.bmm.default, aten.mm.default)
_RESHAPES = frozenset("_to_copy alias clone detach expand permute squeeze unsqueeze view".split())
WIDEST_HEAD = 512


class _Mask(NamedTuple):
    """A term of the scores: `values * factor`, or else `fill` where `values` is `hides`."""

    values: Node
    factor: float
    fill: float | None = None
    hides: bool = True
    leading: Sequence[Any] = ()  # the sizes of the scores ahead of the last two, where it is applied


class _Scores(NamedTuple):
    product: Node
    scale: float
    masks: list[_Mask]


def fuse_attention(builder: GraphBuilder, *, with_gradients: bool = False) -> None:
    """`with_gradients` takes those that have a backward pass in the same graph, and without it the others."""
    graph, fused = builder.graph, 0
    known = functools.cache(lambda: Positions(graph))
    for softmax in [node for op in _SOFTMAXES for node in graph.find_nodes(op="call_function", target=op)]:
        rank = value_of(softmax).ndim
        if rank < 2 or softmax.args[1] not in (-1, rank - 1) or is_differentiated(softmax) != with_gradients:
            continue
        mixing, scores = _mixing(softmax), _scores(softmax.args[0])
        if not (mixing and scores and _fits(scores.product, softmax, mixing)):
            continue
        if not with_gradients:
            _fuse(builder, softmax, scores, mixing)
        elif _has_plain_gradients(scores, known()) and (
            gradients := gradients_of(scores.product, scores.scale, softmax, mixing, _passes_through)
        ):
            fuse_gradients(builder, _fuse(builder, softmax, scores, mixing), gradients)
        else:
            continue
        fused += 1
    if fused:
        count("attentions_fused", fused)
        remove_dead_code(graph)
        merge_equal_nodes(graph)
        simplify_operands(builder)


def _has_plain_gradients(scores: _Scores, known: Positions) -> bool:
    """A row that finite numbers hide whole has even weights, which its log-sum-exp is too coarse to give back."""
    if all(mask.fill == -math.inf for mask in scores.masks):
        return True
    return len(scores.masks) == 1 and _is_causal(known, scores.masks[0])


def _passes_through(node: Node) -> bool:
    """Whether it gives its operand's elements in the same order, but for rounding."""
    if op_name(node) not in _RESHAPES:
        return False
    old, new = value_of(node.args[0]), value_of(node)
    if op_name(node) == "permute":  # einsum moves axes of size 1 about
        moved = [axis % old.ndim for axis in node.args[1] if not equal(old.shape[axis], 1)]
        return moved == sorted(moved)
    alike = old.device == new.device and old.is_floating_point() and new.is_floating_point()
    return alike and node.target is not aten.view.dtype and equal(old.numel(), new.numel())


def _same_matrices(*nodes: Node) -> bool:
    return all(same_sizes(value_of(nodes[0]).shape[-2:], value_of(node).shape[-2:]) for node in nodes)


def _mixing(weights: Node) -> Node | None:
    """The product with the values, if nothing else reads the weights."""
    steps = [weights]
    while len(readers := forward_readers(steps[-1])) == 1:
        (user,) = readers
        if user.target in _PRODUCTS:
            is_mixing = user.args[0] is steps[-1] and user.args[1] is not steps[-1]
            return user if is_mixing and all(_holds(step, user) for step in steps) else None
        if not _passes_through(user):
            break
        steps.append(user)
    return None


def _holds(step: Node, product: Node) -> bool:
    """A cast to fewer digits than the product has must round, and the fused operator would not."""
    dtype = value_of(step).dtype
    return dtype is value_of(product).dtype or dtype.itemsize > value_of(product).itemsize


def _scores(node: Any, depth: int = 16) -> _Scores | None:
    """Reads the steps between the first product and the softmax as `scale * product + masks`."""
    if not is_tensor(node) or len(node.users) != 1 or not depth:
        return None
    if node.target in _PRODUCTS:
        return _Scores(node, 1.0, [])
    if node.target is aten.baddbmm.default:
        named = arguments(node)
        alpha, beta = number_in(named["alpha"]), number_in(named["beta"])
        if alpha is None or beta is None:
            return None
        return _Scores(node, alpha, [_Mask(node.args[0], beta, leading=value_of(node).shape[:-2])] if beta else [])
    if _passes_through(node):
        inner = _scores(node.args[0], depth - 1)
        return inner if inner and _holds(node, inner.product) else None
    for operand, factor, mask in _readings(node):
        if is_tensor(operand) and same_sizes(value_of(operand).shape, value_of(node).shape):
            if (inner := _scores(operand, depth - 1)) is not None and _same_matrices(inner.product, node):
                return _extended(inner, factor, mask, value_of(node).shape[:-2])
    return None


def _readings(node: Node) -> list[tuple[Any, float, _Mask | None]]:
    """The ways to read a node as `factor * operand + mask`."""
    kind, args = op_name(node), node.args
    if kind in ("mul", "div") and not node.kwargs.get("rounding_mode"):
        pairs = [args[:2], args[1::-1]] if kind == "mul" else [args[:2]]
        return [(a, n if kind == "mul" else 1 / n, None) for a, b in pairs if (n := number_in(b)) and math.isfinite(n)]
    if kind == "add" and is_tensor(args[1]) and arguments(node)["alpha"] == 1:
        return [(a, 1.0, _Mask(b, 1.0)) for a, b in (args[:2], args[1::-1])]
    if kind == "masked_fill":
        choices = [(args[0], args[1], args[2], True)]
    else:
        choices = [(args[2], args[0], args[1], True), (args[1], args[0], args[2], False)] if kind == "where" else []
    return [
        (scores, 1.0, _Mask(condition, 1.0, fill, hides))
        for scores, condition, filler, hides in choices
        if (fill := number_in(filler)) is not None and fill <= HIDING
    ]


def _extended(inner: _Scores, factor: float, mask: _Mask | None, leading: Sequence[Any]) -> _Scores | None:
    masks = [each._replace(factor=each.factor * factor) for each in inner.masks]
    masks += [] if mask is None else [mask._replace(leading=leading)]
    if any(each.fill is not None and not each.fill * each.factor <= HIDING / 100 for each in masks):
        return None
    if any(value_of(each.values).dtype is torch.float64 is not value_of(inner.product).dtype for each in masks):
        return None  # float32 may not hold its numbers
    # In a row that is all hidden, the exact size of a finite fill beside the other masks decides the weights.
    if len(masks) > 1 and any(each.fill not in (None, -math.inf) for each in masks):
        return None
    return _Scores(inner.product, inner.scale * factor, masks)


def _fits(product: Node, softmax: Node, mixing: Node) -> bool:
    if not _same_matrices(product, softmax, mixing.args[0]):
        return False
    query, key, value = map(value_of, (*product.args[-2:], mixing.args[1]))
    width = query.shape[-1]
    if type(width) is not int or not 0 < width <= WIDEST_HEAD or not equal(width, value.shape[-1]):
        return False
    alike = query.dtype == value.dtype and query.is_floating_point() and query.itemsize > 1
    return (
        alike
        and query.device.type == "cpu"
        and all(statically_known_true(size > 0) for size in (*query.shape, *key.shape))
    )


def _fuse(builder: GraphBuilder, softmax: Node, scores: _Scores, mixing: Node) -> Node:
    """Gives the call of the fused operator."""
    leading = list(scores.masks[-1].leading if scores.masks else value_of(softmax).shape[:-2])
    groups = [math.prod(leading[:-1]), leading[-1] if leading else 1]
    with move_to(builder, mixing):
        query, turned, value = (
            _with_heads(builder, each, groups) for each in (*scores.product.args[-2:], mixing.args[1])
        )
        is_turn = turned.target is aten.transpose.int and {axis % 4 for axis in turned.args[1:]} == {2, 3}
        key = turned.args[0] if is_turn else builder.call(aten.transpose.int, turned, 2, 3)
        operands = [
            each if equal(value_of(each).stride(-1), 1) else builder.contiguous(each) for each in (query, key, value)
        ]
    masks = [(*mask[:-1], list(mask.leading)) for mask in scores.masks]
    dtype = value_of(query).dtype
    added, visible = build(builder, mixing, Call(_joined_masks, masks, leading, dtype))[0]
    fill = next((mask.fill * mask.factor for mask in scores.masks if mask.fill is not None), -math.inf)
    with move_to(builder, mixing):
        attention = builder.call(
            attend,
            *operands,
            scale=scores.scale,
            attn_mask=added,
            visible=visible,
            is_causal=False,
            fill=fill if fill >= torch.finfo(value_of(softmax.args[0]).dtype).min else -math.inf,
            adds_fill=False,
            is_safe=softmax.target is aten._safe_softmax.default,
        )
        result = builder.reshape(builder.item(attention, 0), value_of(mixing).shape)
    replace(builder, mixing, result)
    return attention


def _choices(mask: _Mask) -> list[float | None]:
    """The two numbers that an added mask is made of."""
    return [number_in(each) for each in mask.values.args[1:]] if op_name(mask.values) == "where" else [None, None]


def _is_causal(known: Positions, mask: _Mask) -> bool:
    if mask.fill is None:
        condition, hides = mask.values.args[0] if _choices(mask)[0] == 0 else None, False
    else:
        condition, hides = mask.values, mask.hides
    return isinstance(form := known.truth(condition), Half) and (form.opposite() if hides else form).is_causal()


def _with_heads(builder: GraphBuilder, matrices: Node, groups: list[Any]) -> Node:
    """The operand with four axes. `matmul` copied it to have three, so this looks for what it was before."""
    sizes, node, found = [*groups, *value_of(matrices).shape[-2:]], matrices, None
    while True:
        if same_sizes(value_of(node).shape, sizes):
            found = node
        if op_name(node) not in ("view", "clone") or value_of(node.args[0]).dtype != value_of(node).dtype:
            return found or builder.call(aten.view.default, matrices, sizes)
        node = node.args[0]


def _joined_masks(masks: Sequence[Any], leading: list[Any], dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    """The sum of those that are added, and where no other fills the scores."""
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
