"""Exact rewrites that make any graph simpler."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from firesteel.graph.geometry import same_sizes, same_strides, same_type
from firesteel.graph.nodes import arguments
from firesteel.graph.optimize.rewrite import Call, Replacement, Rules
from firesteel.support.fx_nodes import is_tensor, value_of

aten = torch.ops.aten
rewrites = Rules()

_FILLS = {
    aten.zeros_like.default: 0,
    aten.ones_like.default: 1,
    aten.new_zeros.default: 0,
    aten.new_ones.default: 1,
    aten.zero.default: 0,
}


def _full(node: Node, fill: Any) -> Call:
    value = value_of(node)
    return Call(aten.full.default, list(value.shape), fill, dtype=value.dtype, device=value.device)


@rewrites(*_FILLS, aten.full_like.default, aten.fill.Scalar, aten.new_full.default)
def fill_without_model(node: Node) -> Call:
    """These read only the shape of their operand, so it need be neither computed nor saved."""
    return _full(node, _FILLS[node.target] if node.target in _FILLS else node.args[-1])


@rewrites(aten.empty_like.default, aten.new_empty.default, aten.new_empty_strided.default)
def allocate_without_model(node: Node) -> Call:
    value = value_of(node)
    return Call(aten.empty_strided.default, value.shape, list(value.stride()), dtype=value.dtype, device=value.device)


@rewrites(aten.fill.Tensor)
def fill_by_copy(node: Node) -> Call:
    return Call(aten.copy.default, allocate_without_model(node), node.args[1])


@rewrites(aten.clone.default, aten._to_copy.default)
def drop_plain_copy(node: Node) -> Node | None:
    """Nothing is written here, so a copy with the same type and strides is its source."""
    source = node.args[0]
    same = same_type(value_of(node), value_of(source)) and same_strides(value_of(node), value_of(source))
    return source if same and not node.kwargs.get("pin_memory") else None


@rewrites(aten.view.default, aten.expand.default, aten.slice.Tensor)
def drop_whole_view(node: Node) -> Node | None:
    """A view of these kinds that keeps the shape keeps each element in its place."""
    return node.args[0] if same_sizes(value_of(node).shape, value_of(node.args[0]).shape) else None


@rewrites(aten.view.default)
def merge_views(node: Node) -> Replacement | None:
    """Two reshapes are one."""
    match node.args:
        case Node(target=aten.view.default, args=(source, _)), sizes:
            return Call(aten.view.default, source, sizes)
    return None


@rewrites(aten.t.default)
def drop_double_transpose(node: Node) -> Node | None:
    match node.args:
        case (Node(target=aten.t.default, args=(source,)),):
            return source
    return None


@rewrites(aten.slice_scatter.default)
def drop_overwritten_base(node: Node) -> Node | None:
    """A slice that is as large as the whole replaces the whole."""
    return node.args[1] if same_type(value_of(node), value_of(node.args[1])) else None


@rewrites(aten.slice_scatter.default, aten.select_scatter.default)
def drop_idle_scatter(node: Node) -> Node | None:
    """`x[i] += y` ends by storing `x[i]` where it already is."""
    base, part, *where = node.args
    view = aten.slice.Tensor if node.target is aten.slice_scatter.default else aten.select.int
    return base if part.target is view and part.args == (base, *where) else None


@rewrites(aten.native_batch_norm_backward.default)
def ignore_running_statistics(node: Node) -> Call | None:
    """In training the gradient does not depend on them, so their new values need not be saved."""
    named = arguments(node)
    if not named["train"] or not is_tensor(named["running_mean"]):
        return None
    return Call(node.target, *(named | {"running_mean": None, "running_var": None}).values())


# For each decomposition: its flag for the vectors, and the position of the values among its results.
_DECOMPOSITIONS = {aten._linalg_svd.default: ("compute_uv", 1), aten._linalg_eigh.default: ("compute_v", 0)}


@rewrites(*_DECOMPOSITIONS)
def skip_unread_vectors(node: Node) -> Call | None:
    """`svdvals` and `eigvalsh` ask for them only while they are recorded, and LAPACK then takes another method."""
    (flag, values), named = _DECOMPOSITIONS[node.target], arguments(node)
    if not named[flag] or any(item.args[1] != values for item in node.users):
        return None
    matrices = named.pop("A")
    return Call(lambda each: node.target(each, **named | {flag: False}), matrices)
