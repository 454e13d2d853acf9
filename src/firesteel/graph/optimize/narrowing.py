"""Computes only the rows that are read, as when a classifier takes one token or a sampler takes the last logits.

A cut moves up the graph for as long as each operator treats the rows apart and all its readers want the same cut.
"""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import equal, estimate, same_sizes
from firesteel.graph.nodes import arguments, is_pointwise, is_view, op_name
from firesteel.graph.optimize.attention_operands import FORWARD, masks_of
from firesteel.graph.optimize.cleanup import remove_dead_code
from firesteel.graph.optimize.editing import move_to, recompute
from firesteel.report.counters import count
from firesteel.support.fx_nodes import has_effect, is_tensor, value_of
from firesteel.torch_api.symbolic import statically_known_true

aten = torch.ops.aten
_COSTLY = (aten.mm.default, aten.addmm.default, *FORWARD)


class Cut(NamedTuple):
    """The positions from `start` to `start + length`, in each run of `period` positions along an axis."""

    axis: int
    period: Any
    start: Any
    length: int

    def sizes(self, whole: Any) -> list[Any]:
        return [size // self.period * self.length if at == self.axis else size for at, size in enumerate(whole)]


Cuts = dict[Node, Cut]  # of a node's operands. The others are read whole


def narrow_to_what_is_read(builder: GraphBuilder) -> None:
    graph, plans = builder.graph, dict[Node, tuple[Cut | None, Cuts]]()
    for node in reversed(graph.nodes):
        wanted = [plans[user][1].get(node) if user in plans else None for user in node.users]
        if wanted and (cut := wanted[0]) and all(other and same_sizes(cut, other) for other in wanted):
            if not has_effect(node) and (cuts := _operand_cuts(node, cut)) is not None:
                plans[node] = cut, cuts
                continue
        if (own := _cut_made_by(node)) is not None:
            plans[node] = None, {node.args[0]: own}
    pays, narrowed, results = set[Node](), dict[Node, Node](), dict[Node, Node]()
    for node, (_, cuts) in reversed(plans.items()):
        if node.target in _COSTLY or any(operand in pays and plans[operand][0] for operand in cuts):
            pays.add(node)
    for node, (_, cuts) in plans.items():  # what feeds a part that pays goes with it
        pays.update(operand for operand in cuts if node in pays and operand in plans and plans[operand][0])
    for node, (cut, cuts) in reversed(plans.items()):
        if node in pays:
            with move_to(builder, node):
                parts = {old: narrowed.get(old) or _sliced(builder, old, its) for old, its in cuts.items()}
                if cut is None:
                    results[node] = builder.reshape(parts[node.args[0]], value_of(node).shape)
                else:
                    narrowed[node] = _narrowed(builder, node, cut, parts)
    for node, part in results.items():
        with move_to(builder, node):
            _replace(builder, node, part)
    if pays:
        count("products_narrowed", sum(node.target in _COSTLY for node in pays))
        remove_dead_code(graph)


def _cut_made_by(node: Node) -> Cut | None:
    if node.target not in (aten.select.int, aten.slice.Tensor) or not all(map(_minds_no_strides, node.users)):
        return None
    named, whole = arguments(node), value_of(node.args[0]).shape
    axis, start = named["dim"] % len(whole), named.get("index", named.get("start") or 0)
    length = 1 if node.target is aten.select.int else value_of(node).shape[axis]
    if type(start) is not int or type(length) is not int or named.get("step", 1) != 1 or not length:
        return None
    start = start + whole[axis] if start < 0 else start
    is_small_part = statically_known_true(start >= 0) and statically_known_true(2 * length <= whole[axis])
    return Cut(axis, whole[axis], start, length) if is_small_part else None


def _minds_no_strides(node: Node) -> bool:
    if node.op == "output" or has_effect(node) or op_name(node) == "as_strided" or node.target is aten.view.dtype:
        return False
    return not is_view(node) or all(map(_minds_no_strides, node.users))


def _operand_cuts(node: Node, cut: Cut) -> Cuts | None:
    """None if the node cannot be computed for the cut alone."""
    if not node.args:
        return None
    kind, source = op_name(node), node.args[0]
    if node.target is operator.getitem:
        is_alone = node.args[1] == 0 and len(source.users) == 1 and not has_effect(source)
        return {source: cut} if is_alone and _operand_cuts(source, cut) else None
    if not is_tensor(source):
        return None
    rank = value_of(source).ndim
    if node.target is aten.view.default:
        return _through_view(node, cut)
    if kind in ("transpose", "permute"):
        order = list(node.args[1]) if kind == "permute" else list(range(rank))
        if kind == "transpose":
            order[node.args[1]], order[node.args[2]] = order[node.args[2]], order[node.args[1]]
        return {source: cut._replace(axis=order[cut.axis] % rank)}
    if is_pointwise(node) and is_tensor(node):
        return _broadcast(node.all_input_nodes, cut, value_of(node).ndim)
    named = arguments(node) if kind else {}
    if node.target in (aten.mm.default, aten.addmm.default) and cut.axis == 0:
        return _apart(_broadcast(node.args[:-2], cut, 2) | {node.args[-2]: cut}, node.args[-1])
    if node.target in FORWARD and cut.axis == 2 and not named["is_causal"]:
        return _apart(_broadcast(masks_of(node), cut, 4) | {source: cut}, named["key"], named["value"])
    if kind == "native_layer_norm" and cut.axis < rank - len(named["normalized_shape"]):
        return _apart({source: cut}, *node.args[2:4])
    if kind in ("_softmax", "_log_softmax") and named["dim"] % rank != cut.axis:
        return {source: cut}
    if node.target in (aten.mean.dim, aten.sum.dim_IntList) and named["keepdim"] and named["dim"]:
        return {source: cut} if cut.axis not in [axis % rank for axis in named["dim"]] else None
    return None


def _broadcast(operands: Any, cut: Cut, rank: int) -> Cuts:
    axes = {each: cut.axis - rank + value_of(each).ndim for each in operands if is_tensor(each)}
    long = {each: axis for each, axis in axes.items() if axis >= 0 and not equal(value_of(each).shape[axis], 1)}
    return {each: cut._replace(axis=axis) for each, axis in long.items()}


def _apart(cuts: Cuts, *whole: Any) -> Cuts | None:
    return None if any(each in cuts for each in whole) else cuts


def _through_view(node: Node, cut: Cut) -> Cuts | None:
    inner, sizes = math.prod(value_of(node).shape[cut.axis + 1 :]), value_of(node.args[0]).shape
    for axis, size in enumerate(sizes):
        if equal(math.prod(sizes[axis + 1 :]), inner) and equal(size % cut.period, 0):
            return {node.args[0]: cut._replace(axis=axis)}
    return None


def _sliced(builder: GraphBuilder, node: Node, cut: Cut) -> Node:
    sizes, axis = list(value_of(node).shape), cut.axis
    if not equal(sizes[axis], cut.period):
        runs = [*sizes[:axis], sizes[axis] // cut.period, cut.period, *sizes[axis + 1 :]]
        node, axis = builder.call(aten.view.default, node, runs), axis + 1
    part = builder.call(aten.slice.Tensor, node, axis, cut.start, cut.start + cut.length)
    return builder.reshape(part, cut.sizes(sizes))


def _narrowed(builder: GraphBuilder, node: Node, cut: Cut, parts: dict[Node, Node]) -> Node:
    if node.target is aten.view.default:
        return builder.reshape(parts[node.args[0]], cut.sizes(value_of(node).shape))
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda operand: parts.get(operand, operand))
    return builder.item(*args) if node.target is operator.getitem else builder.call(node.target, *args, **kwargs)


def _replace(builder: GraphBuilder, node: Node, part: Node) -> None:
    """The part lies densely, where the slice had gaps, so its views get other strides."""
    views = [user for user in node.replace_all_uses_with(_in_order_of(builder, part, value_of(node))) if is_view(user)]
    for view in views:
        with move_to(builder, view):
            recompute(builder, view)
        views += filter(is_view, view.users)


def _in_order_of(builder: GraphBuilder, part: Node, like: torch.Tensor) -> Node:
    """The order of the axes in memory decides the strides of what is computed from a tensor, and random draws."""
    long = [axis for axis, size in enumerate(like.shape) if not equal(size, 1)]
    turns = iter(sorted(long, key=lambda axis: -estimate(like.stride(axis))))
    order = [next(turns) if axis in long else axis for axis in range(like.ndim)]
    if order == sorted(order):
        return builder.contiguous(part)
    dense = builder.contiguous(builder.call(aten.permute.default, part, order))
    return builder.call(aten.permute.default, dense, [order.index(axis) for axis in range(like.ndim)])
