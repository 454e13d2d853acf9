"""Computes only the rows that are read, as when a classifier takes one token or a sampler takes the last logits.

This is slice propagation: a window moves up the graph while each operator treats the rows independently, and all its
readers want the same window.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import fx
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import Size, equal, same_sizes, size_hint
from firesteel.graph.nodes import is_pointwise, is_view, named_arguments, op_name
from firesteel.graph.optimize.attention_operands import ATTENTIONS, masks_of
from firesteel.graph.optimize.rewrite import reinfer
from firesteel.graph.optimize.simplify import eliminate_dead_code
from firesteel.report.counters import count
from firesteel.support.fx_nodes import args_of, has_effect, is_tensor, operand, tensor_of, value_of
from firesteel.support.trees import map_leaves
from firesteel.torch_api.symbolic import statically_known_true

aten = torch.ops.aten
_COSTLY = (aten.mm.default, aten.addmm.default, *ATTENTIONS)


class Window(NamedTuple):
    """The positions from `start` to `start + length`, in each run of `period` positions along an axis."""

    axis: int
    period: Size
    start: Size
    length: int

    def sizes(self, whole: Sequence[Size]) -> list[Size]:
        return [size // self.period * self.length if at == self.axis else size for at, size in enumerate(whole)]


Windows = dict[Node, Window]  # of a node's operands. The others are read whole


class _Narrowing(NamedTuple):
    own: Window | None  # the part of the node that is read. None for the slice that starts it all
    operands: Windows


def narrow_to_what_is_read(builder: GraphBuilder) -> None:
    narrowings = _profitable(_propagate_windows(builder.graph))
    narrowed: dict[Node, Node] = {}
    slices: dict[Node, Node] = {}
    for node, (own, windows) in reversed(narrowings.items()):
        with builder.before(node):
            parts = {old: narrowed.get(old) or _sliced(builder, old, window) for old, window in windows.items()}
            if own is None:
                slices[node] = builder.reshape(parts[operand(node)], tensor_of(node).shape)
            else:
                narrowed[node] = _narrowed(builder, node, own, parts)
    for node, part in slices.items():
        with builder.before(node):
            replace_slice(builder, node, part)
    if narrowings:
        count("products_narrowed", sum(node.target in _COSTLY for node in narrowings))
        eliminate_dead_code(builder)


def _propagate_windows(graph: fx.Graph) -> dict[Node, _Narrowing]:
    """Return the nodes that could be narrowed, last first."""
    found: dict[Node, _Narrowing] = {}
    for node in reversed(graph.nodes):
        wanted = [found[user].operands.get(node) if user in found else None for user in node.users]
        if wanted and (window := wanted[0]) and all(other and same_sizes(window, other) for other in wanted):
            if not has_effect(node) and (windows := _operand_windows(node, window)) is not None:
                found[node] = _Narrowing(window, windows)
                continue
        if (taken := _window_taken_by(node)) is not None:
            found[node] = _Narrowing(None, {operand(node): taken})
    return found


def _profitable(found: dict[Node, _Narrowing]) -> dict[Node, _Narrowing]:
    """Keep the narrowings that reach a GEMM or an attention, and those that feed them."""
    sources = {node: [each for each in found[node].operands if each in found and found[each].own] for node in found}
    kept: set[Node] = set()
    for node in reversed(found):
        if node.target in _COSTLY or not kept.isdisjoint(sources[node]):
            kept.add(node)
    for node in found:
        if node in kept:
            kept.update(sources[node])
    return {node: each for node, each in found.items() if node in kept}


def _window_taken_by(node: Node) -> Window | None:
    if node.target not in (aten.select.int, aten.slice.Tensor) or not all(map(ignores_strides, node.users)):
        return None
    named = named_arguments(node)
    whole = tensor_of(operand(node)).shape
    axis = named["dim"] % len(whole)
    start = named.get("index", named.get("start") or 0)
    length = 1 if node.target is aten.select.int else tensor_of(node).shape[axis]
    if type(start) is not int or type(length) is not int or named.get("step", 1) != 1 or not length:
        return None
    start = start + whole[axis] if start < 0 else start
    is_small_part = statically_known_true(start >= 0) and statically_known_true(2 * length <= whole[axis])
    return Window(axis, whole[axis], start, length) if is_small_part else None


def ignores_strides(node: Node) -> bool:
    if node.op == "output" or has_effect(node) or op_name(node) == "as_strided" or node.target is aten.view.dtype:
        return False
    return not is_view(node) or all(map(ignores_strides, node.users))


def _operand_windows(node: Node, window: Window) -> Windows | None:
    """Return what a node needs of its operands to compute just a window, or None if it cannot."""
    if not node.args:
        return None
    kind = op_name(node)
    source, *rest = args_of(node)
    if node.target is operator.getitem:
        is_alone = rest[0] == 0 and len(source.users) == 1 and not has_effect(source)
        return {source: window} if is_alone and _operand_windows(source, window) else None
    if not is_tensor(source):
        return None
    rank = tensor_of(source).ndim
    if node.target is aten.view.default:
        return _through_view(node, window)
    if kind in ("transpose", "permute"):
        order = list(rest[0]) if kind == "permute" else list(range(rank))
        if kind == "transpose":
            first, second = rest
            order[first], order[second] = order[second], order[first]
        return {source: window._replace(axis=order[window.axis] % rank)}
    if is_pointwise(node) and is_tensor(node):
        return _broadcast(node.all_input_nodes, window, tensor_of(node).ndim)
    named = named_arguments(node) if kind else {}
    if node.target in (aten.mm.default, aten.addmm.default) and window.axis == 0:
        return _unless_read_whole(_broadcast(node.args[:-2], window, 2) | {operand(node, -2): window}, node.args[-1])
    if node.target in ATTENTIONS and window.axis == 2 and not named["is_causal"] and "modified" not in named:
        rows = _broadcast([*masks_of(node), named.get("keep")], window, 4) | {source: window}
        return _unless_read_whole(rows, named["key"], named["value"])
    if kind == "native_layer_norm" and window.axis < rank - len(named["normalized_shape"]):
        return _unless_read_whole({source: window}, *node.args[2:4])
    if kind in ("_softmax", "_log_softmax") and named["dim"] % rank != window.axis:
        return {source: window}
    if node.target in (aten.mean.dim, aten.sum.dim_IntList) and named["keepdim"] and named["dim"]:
        return {source: window} if window.axis not in [axis % rank for axis in named["dim"]] else None
    return None


def _broadcast(operands: Iterable[object], window: Window, rank: int) -> Windows:
    axes = {each: window.axis - rank + tensor_of(each).ndim for each in operands if is_tensor(each)}
    long = {each: axis for each, axis in axes.items() if axis >= 0 and not equal(tensor_of(each).shape[axis], 1)}
    return {each: window._replace(axis=axis) for each, axis in long.items()}


def _unless_read_whole(windows: Windows, *whole: object) -> Windows | None:
    return None if any(each in windows for each in whole) else windows


def _through_view(node: Node, window: Window) -> Windows | None:
    inner = math.prod(tensor_of(node).shape[window.axis + 1 :])
    sizes = tensor_of(operand(node)).shape
    for axis, size in enumerate(sizes):
        if equal(math.prod(sizes[axis + 1 :]), inner) and equal(size % window.period, 0):
            return {operand(node): window._replace(axis=axis)}
    return None


def _sliced(builder: GraphBuilder, node: Node, window: Window) -> Node:
    sizes = list(tensor_of(node).shape)
    axis = window.axis
    if not equal(sizes[axis], window.period):
        runs = [*sizes[:axis], sizes[axis] // window.period, window.period, *sizes[axis + 1 :]]
        node = builder.call(aten.view.default, node, runs)
        axis += 1
    part = builder.call(aten.slice.Tensor, node, axis, window.start, window.start + window.length)
    return builder.reshape(part, window.sizes(sizes))


def _narrowed(builder: GraphBuilder, node: Node, window: Window, parts: dict[Node, Node]) -> Node:
    if node.target is aten.view.default:
        return builder.reshape(parts[operand(node)], window.sizes(tensor_of(node).shape))
    args, kwargs = map_leaves(lambda each: parts.get(each, each), (node.args, node.kwargs), Node)
    return builder.item(*args) if node.target is operator.getitem else builder.call(node.target, *args, **kwargs)


def replace_slice(builder: GraphBuilder, node: Node, part: Node) -> None:
    """Replace a slice by the dense `part`, and infer the new strides of its views."""
    views = [user for user in node.replace_all_uses_with(_in_order_of(builder, part, value_of(node))) if is_view(user)]
    for view in views:
        with builder.before(view):
            reinfer(builder, view)
        views += filter(is_view, view.users)


def _in_order_of(builder: GraphBuilder, part: Node, like: torch.Tensor) -> Node:
    """Make `part` dense with its axes in the order of `like`, which decides later strides and random draws."""
    long = [axis for axis, size in enumerate(like.shape) if not equal(size, 1)]
    by_stride = iter(sorted(long, key=lambda axis: -size_hint(like.stride(axis))))
    order = [next(by_stride) if axis in long else axis for axis in range(like.ndim)]
    if order == sorted(order):
        return builder.contiguous(part)
    dense = builder.contiguous(builder.call(aten.permute.default, part, order))
    return builder.call(aten.permute.default, dense, [order.index(axis) for axis in range(like.ndim)])
