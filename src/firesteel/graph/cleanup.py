"""Removes dead code and common subexpressions."""

from __future__ import annotations

import struct
from collections.abc import Hashable
from typing import Any

from torch import fx
from torch.fx import Node

from firesteel.graph.nodes import can_fail, has_effect


def remove_dead_code(graph: fx.Graph) -> None:
    """Drop what nobody reads, unless it draws random numbers or is a check that eager would make."""
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users and "symbol" not in node.meta:
            if not has_effect(node) and (node.meta.get("backward") or not can_fail(node)):
                graph.erase_node(node)


def merge_equal_nodes(graph: fx.Graph) -> None:
    seen: dict[Hashable, Node] = {}
    for node in graph.nodes:
        if node.op != "call_function" or has_effect(node) or "symbol" in node.meta or _binds_a_size(node):
            continue
        checkpoint = node.meta.get("recompute")  # what two of them shared would have to be saved
        first = seen.setdefault((node.target, _key(node.args), _key(sorted(node.kwargs.items())), checkpoint), node)
        # A forward node must not come to depend on the backward pass.
        if first is not node and (node.meta.get("backward") or not first.meta.get("backward")):
            node.replace_all_uses_with(first)
            graph.erase_node(node)


def _binds_a_size(node: Node) -> bool:
    return any("symbol" in each.meta for user in node.users for each in (user, *user.users))


def _key(value: Any) -> Any:
    """Tells 1, 1.0 and True apart, and 0.0 from -0.0."""
    if isinstance(value, (tuple, list)):
        return tuple(map(_key, value))
    if isinstance(value, (float, complex)):
        return type(value), struct.pack("dd", value.real, value.imag)
    return value if isinstance(value, Node) else (type(value), value)
