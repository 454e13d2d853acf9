"""Removes dead code and common subexpressions."""

from __future__ import annotations

import struct
from collections.abc import Hashable
from typing import Any

from torch import fx
from torch.fx import Node

from firesteel.graph.nodes import can_fail, is_view, viewed
from firesteel.support.fx_nodes import has_effect, is_tensor


def supersede(old: Node, new: Node) -> None:
    """Put `new` in the place of `old`. A second derivative may ask for the old value, so `derivation` follows this."""
    old.replace_all_uses_with(new)
    old.meta["replaced_by"] = new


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
        if first is not node and _can_stand_for(first, node):
            supersede(node, first)
            graph.erase_node(node)


def _can_stand_for(first: Node, later: Node) -> bool:
    if first.meta.get("backward"):
        return bool(later.meta.get("backward"))  # a forward node must not come to depend on the backward pass
    # The backward pass reads what the user holds as it then is.
    return not later.meta.get("backward") or is_view(later) or not any(map(_is_exposed, later.all_input_nodes))


def _is_exposed(node: Node) -> bool:
    owner = viewed(node)
    return is_tensor(owner) and (owner.op == "placeholder" or any(user.op == "output" for user in owner.users))


def _binds_a_size(node: Node) -> bool:
    return any("symbol" in each.meta for user in node.users for each in (user, *user.users))


def _key(value: Any) -> Any:
    """Tells 1, 1.0 and True apart, and 0.0 from -0.0."""
    if isinstance(value, (tuple, list)):
        return tuple(map(_key, value))
    if isinstance(value, (float, complex)):
        return type(value), struct.pack("dd", value.real, value.imag)
    return value if isinstance(value, Node) else (type(value), value)
