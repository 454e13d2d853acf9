"""Decides, by a minimum cut, which forward values the backward pass saves and which it computes again."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import dense_order, estimated_bytes, repeats_elements
from firesteel.graph.nodes import FACTORIES, has_tag, is_pointwise, is_view, op_name
from firesteel.process.shield import import_uninterrupted
from firesteel.support.fx_nodes import has_effect, is_tensor, value_of
from firesteel.torch_api.operators import Operator
from firesteel.torch_api.symbolic import SYMBOLIC

_COMPARISONS = frozenset("eq ne lt le gt ge".split())
_DATA_MOVES = frozenset("cat constant_pad_nd select_scatter slice_scatter".split())
_CHECKPOINT_PENALTY = 1 << 20  # per byte, so that what the user asked to have recomputed is saved only if it must be


def choose_saved(
    builder: GraphBuilder, gradients: Iterable[Node], free: Collection[Node], exposed: Collection[Node]
) -> set[Node]:
    """The forward nodes to save, with the fewest bytes. What eager saves is one of the cuts considered.

    The `free` nodes stay in memory anyway. The user may overwrite the `exposed` ones, so saving one takes a copy.
    So does computing again from a free one: a write through `.data` does not reach what eager made of it earlier.
    """
    wanted = _frontier(gradients)
    pinned = _pinned(wanted)
    edges: list[tuple[object, object, int | None]] = [((node, "out"), "backward", None) for node in wanted]
    stack, seen = list(wanted), set(wanted)
    copied: dict[Node, list[Node]] = {}  # with their readers
    while stack:
        node = stack.pop()
        edges.append(((node, "in"), (node, "out"), _cost(node, free, exposed)))
        if not _can_recompute(node) or (node in pinned and not _is_checkpointed(node)) or _joins_checkpoints(node):
            edges.append(("forward", (node, "in"), None))
            continue
        for operand in node.all_input_nodes:
            if _lies_in(operand, free) and not is_view(node) and not node.meta.get("recompute"):
                edges += [("forward", (operand, "copy"), _copy_cost(operand)), ((operand, "copy"), (node, "in"), None)]
                copied.setdefault(operand, []).append(node)
                continue
            edges.append(((operand, "out"), (node, "in"), None))
            if operand not in seen:
                seen.add(operand)
                stack.append(operand)
    late = _minimum_cut(edges)
    saved = {node for node in seen if (node, "out") in late and (node, "in") not in late}
    for node, readers in copied.items():
        if readers := [each for each in readers if (each, "in") in late]:
            saved.add(_copy_for(builder, node, readers))
    return saved


def _lies_in(node: Node, owners: Collection[Node]) -> bool:
    while node not in owners and is_view(node):
        node = node.args[0]
    return node in owners and is_tensor(node)


def _copy_cost(node: Node) -> int | None:
    value = value_of(node)
    return None if dense_order(value) is None else estimated_bytes(value) + 1


def _copy_for(builder: GraphBuilder, node: Node, readers: list[Node]) -> Node:
    builder.stamp = {"stack": node.meta.get("stack", ())}
    with builder.graph.inserting_before(min(readers)):
        copy = builder.copy(node, value_of(node), value_of(node).stride())
    for reader in readers:
        reader.replace_input_with(node, copy)
    return copy


def _is_backward(node: Node) -> bool:
    return bool(node.meta.get("backward"))


def _frontier(gradients: Iterable[Node]) -> dict[Node, list[Node]]:
    """The forward nodes that the backward pass reads, each with its readers."""
    readers: dict[Node, list[Node]] = {}
    stack = list(dict.fromkeys(gradients))
    seen = set(stack)
    while stack:
        node = stack.pop()
        if not _is_backward(node):
            readers.setdefault(node, [])
            continue
        for operand in node.all_input_nodes:
            if not _is_backward(operand):
                readers.setdefault(operand, []).append(node)
            if operand not in seen:
                seen.add(operand)
                stack.append(operand)
    return readers


def _pinned(readers: dict[Node, list[Node]]) -> set[Node]:
    """Values that are better saved, as eager does, than computed again.

    A product needs its operands in memory, so recomputing one would cost a pass of its own. And a
    comparison, such as the one that finds where a maximum was, must see the very same bits.
    """

    def needs_original(reader: Node) -> bool:
        if is_view(reader):
            return any(map(needs_original, reader.users))
        return op_name(reader) in _COMPARISONS or not (_fuses(reader) or has_tag(reader.target, torch.Tag.reduction))

    pinned = set()
    for node, users in readers.items():
        if is_tensor(node) and any(map(needs_original, users)):
            while is_view(node):
                node = node.args[0]
            if op_name(node) not in FACTORIES and node.op != "get_attr":
                pinned.add(node)
    return pinned


def _fuses(node: Node) -> bool:
    return is_view(node) or is_pointwise(node) or op_name(node) in FACTORIES or op_name(node) in _DATA_MOVES


def _is_checkpointed(node: Node) -> bool:
    """Whether the node lies within a checkpointed call, and is not one of its results."""
    call = node.meta.get("recompute")
    if not call:
        return False
    users = [user for user in node.users if not _is_backward(user)]
    return all(user.meta.get("recompute") == call and (not is_view(user) or _is_checkpointed(user)) for user in users)


def _joins_checkpoints(node: Node) -> bool:
    """Whether one checkpoint hands the node to another. To recompute it would bring both into memory at once."""
    call = node.meta.get("recompute")
    if not call or not is_tensor(node) or is_view(node) or op_name(node) in FACTORIES or node.op == "get_attr":
        return False

    def reaches_another(reader: Node) -> bool:
        if _is_backward(reader):
            return False
        return (reader.meta.get("recompute") or call) != call or (
            is_view(reader) and any(map(reaches_another, reader.users))
        )

    return any(map(reaches_another, node.users))


def _can_recompute(node: Node) -> bool:
    if node.op != "call_function" or has_effect(node):
        return node.op == "get_attr"
    if isinstance(value_of(node), SYMBOLIC):
        return not isinstance(node.target, Operator) and "symbol" not in node.meta
    if any(isinstance(value_of(operand), (tuple, list)) for operand in node.all_input_nodes):
        return _can_recompute(node.args[0])  # an item of a tuple
    return _fuses(node) or bool(node.meta.get("recompute") and (_is_checkpointed(node) or not is_tensor(node)))


def _cost(node: Node, free: Collection[Node], exposed: Collection[Node]) -> int | None:
    """The price of saving a node, or None if it cannot be saved."""
    value = value_of(node)
    if node in free or isinstance(value, SYMBOLIC):
        return None if isinstance(value, SYMBOLIC) and _can_recompute(node) else 0
    if not is_tensor(node) or is_view(node) or node.op == "get_attr":
        return None
    cost = max(estimated_bytes(value), 1)
    if node in exposed or repeats_elements(value):
        cost += 1
    return cost * _CHECKPOINT_PENALTY if _is_checkpointed(node) else cost


def _minimum_cut(edges: list[tuple[object, object, int | None]]) -> set[object]:
    """The backward side of the cheapest cut. Among equals it is the smallest, which recomputes least."""
    import_uninterrupted("networkx")
    import networkx

    network = networkx.DiGraph()
    network.add_nodes_from(["forward", "backward"])
    network.add_edges_from((start, end, {} if cost is None else {"capacity": cost}) for start, end, cost in edges)
    flow = networkx.algorithms.flow.boykov_kolmogorov
    _, (_, late) = networkx.minimum_cut(network, "forward", "backward", flow_func=flow)
    return set(late)
