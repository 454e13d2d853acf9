"""Rematerialization: a minimum cut decides which forward values the backward pass saves, and which it recomputes."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterable
from typing import TypeAlias

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder, ancestors
from firesteel.graph.geometry import contiguous_strides, estimated_bytes, is_contiguous, is_dense, may_self_overlap
from firesteel.graph.nodes import has_tag, is_pointwise, is_view, op_name, storage_owner
from firesteel.process.shield import import_uninterrupted
from firesteel.support.fx_nodes import (
    checkpoint_of,
    defines_symbol,
    has_effect,
    is_backward,
    is_tensor,
    meta,
    operand,
    provenance_of,
    stack_of,
    tensor_of,
    value_of,
)
from firesteel.support.trees import leaves
from firesteel.torch_api import aten_properties
from firesteel.torch_api.operators import Operator
from firesteel.torch_api.symbolic import SYMBOLIC, unbacked_scalars

_CHECKPOINT_PENALTY = 1 << 20  # per byte, so that what the user asked to have recomputed is saved only if it must be
_FUSIBLE = {*aten_properties.FACTORIES, *aten_properties.ASSEMBLING}  # beside views and pointwise operators
_GATHERS = "index", "index_select", "embedding"
_MIN_REPEATS = 2
_MIN_CHANNELS = 8  # of an image that is worth saving with its channels last
_FlowEdge: TypeAlias = tuple[Hashable, Hashable, int | None]  # start, end and capacity. None cannot be cut


def choose_saved(
    builder: GraphBuilder, gradients: Iterable[Node], free: set[Node], exposed: set[Node], given: Collection[Node] = ()
) -> set[Node]:
    """Return the forward nodes to save, with the fewest bytes. What eager saves is one of the cuts considered.

    The `free` nodes stay in memory anyway. The user may overwrite the `exposed` ones, so saving one takes a copy.
    So does recomputing from a free one: a write through `.data` does not reach what eager made of it earlier.
    The backward pass has the `given` ones anyway, as they were: a body has its invariants so.
    """
    wanted = _read_by_backward(gradients)
    pinned = _pinned(wanted)
    edges: list[_FlowEdge] = [((node, "out"), "backward", None) for node in wanted]
    stack = list(wanted)
    seen = set(wanted)
    copied: dict[Node, list[Node]] = {}  # with their readers
    while stack:
        if (node := stack.pop()) in given:
            edges += [("forward", (node, "in"), None), ((node, "in"), (node, "out"), 0)]
            continue
        edges.append(((node, "in"), (node, "out"), _saving_cost(node, free, exposed)))
        if not _can_recompute(node) or (node in pinned and not _is_checkpointed(node)) or _joins_checkpoints(node):
            edges.append(("forward", (node, "in"), None))
            continue
        for source in node.all_input_nodes:
            if _is_view_of_any(source, free) and not is_view(node) and not checkpoint_of(node):
                cost = estimated_bytes(tensor_of(source)) + 1 if is_dense(tensor_of(source)) else None
                edges += [("forward", (source, "copy"), cost), ((source, "copy"), (node, "in"), None)]
                copied.setdefault(source, []).append(node)
                continue
            edges.append(((source, "out"), (node, "in"), None))
            if source not in seen:
                seen.add(source)
                stack.append(source)
    backward_side = _minimum_cut(edges)
    saved = {node for node in seen if (node, "out") in backward_side and (node, "in") not in backward_side}
    for node, readers in copied.items():
        if readers := [each for each in readers if (each, "in") in backward_side]:
            builder.provenance = {"stack": stack_of(node)}
            with builder.graph.inserting_before(min(readers)):
                saved.add(copy := builder.copy(node, tensor_of(node), tensor_of(node).stride()))
            for reader in readers:
                reader.replace_input_with(node, copy)
    return _with_channels_last(builder, saved, free | exposed | set(given))


def _is_view_of_any(node: Node, owners: Collection[Node]) -> bool:
    while node not in owners and is_view(node):
        node = operand(node)
    return node in owners and is_tensor(node)


def _read_by_backward(gradients: Iterable[Node]) -> dict[Node, list[Node]]:
    """Return the forward nodes that the backward pass reads, each with its readers."""
    reached = ancestors(gradients, operands=lambda node: node.all_input_nodes if is_backward(node) else ())
    backward = set(filter(is_backward, reached))
    return {node: [user for user in node.users if user in backward] for node in reached if node not in backward}


def _pinned(readers: dict[Node, list[Node]]) -> set[Node]:
    """Return the values that are better saved, as eager does, than recomputed.

    A GEMM needs its operands in memory, so recomputing one would cost a pass of its own. And a
    comparison, such as the one that finds where a maximum was, must see the very same bits.
    """

    def needs_original(reader: Node) -> bool:
        if is_view(reader):
            return any(map(needs_original, reader.users))
        fuses = _is_fusible(reader) or has_tag(reader.target, torch.Tag.reduction)
        return op_name(reader) in aten_properties.COMPARISONS or not fuses

    needed = [node for node, users in readers.items() if is_tensor(node) and any(map(needs_original, users))]
    return {owner for owner in map(storage_owner, needed) if not _is_constant(owner)}


def _is_constant(node: Node) -> bool:
    return op_name(node) in aten_properties.FACTORIES or node.op == "get_attr"


def _is_fusible(node: Node) -> bool:
    return is_view(node) or is_pointwise(node) or op_name(node) in _FUSIBLE


def _is_checkpointed(node: Node) -> bool:
    """Tell whether the node lies within a checkpointed call, and is not one of its results."""
    if not (checkpoint := checkpoint_of(node)):
        return False
    users = [user for user in node.users if not is_backward(user)]
    return all(checkpoint_of(user) == checkpoint and (not is_view(user) or _is_checkpointed(user)) for user in users)


def _joins_checkpoints(node: Node) -> bool:
    """Tell whether one checkpoint hands the node to another. To recompute it would bring both into memory at once."""
    checkpoint = checkpoint_of(node)
    if not checkpoint or not is_tensor(node) or is_view(node) or _is_constant(node):
        return False

    def reaches_another(reader: Node) -> bool:
        if is_backward(reader):
            return False
        is_in_another = checkpoint_of(reader) not in (None, checkpoint)
        return is_in_another or (is_view(reader) and any(map(reaches_another, reader.users)))

    return any(map(reaches_another, node.users))


def _can_recompute(node: Node) -> bool:
    if node.op != "call_function" or has_effect(node):
        return node.op == "get_attr"
    if isinstance(value_of(node), SYMBOLIC):
        return not isinstance(node.target, Operator) and not defines_symbol(node)
    if any(isinstance(value_of(source), (tuple, list)) for source in node.all_input_nodes):
        return _can_recompute(operand(node))  # an item of a tuple
    is_checkpointed = bool(checkpoint_of(node) and (_is_checkpointed(node) or not is_tensor(node)))
    return _is_fusible(node) or _repeats_rows(node) or is_checkpointed


def _repeats_rows(node: Node) -> bool:
    """A gather that is much larger than its source, as of a graph's nodes for each edge, is faster from the source."""
    if op_name(node) not in _GATHERS or unbacked_scalars(result := tensor_of(node)):
        return False
    return estimated_bytes(result) >= _MIN_REPEATS * estimated_bytes(tensor_of(operand(node)))


def _saving_cost(node: Node, free: Collection[Node], exposed: Collection[Node]) -> int | None:
    """Return the price of saving a node, or None if it cannot be saved."""
    value = value_of(node)
    if isinstance(value, SYMBOLIC):
        return None if _can_recompute(node) else 0
    if node in free:
        return 0
    if not is_tensor(node) or is_view(node) or node.op == "get_attr":
        return None
    cost = max(estimated_bytes(value), 1)
    if node in exposed or may_self_overlap(value):
        cost += 1  # it takes a copy, so it loses a tie
    return cost * _CHECKPOINT_PENALTY if _is_checkpointed(node) else cost


def _minimum_cut(edges: list[_FlowEdge]) -> set[Hashable]:
    """Return the backward side of the cheapest cut. Among equals it is the smallest, which recomputes least."""
    import_uninterrupted("networkx")
    import networkx

    # What the backward pass reads and cannot recompute is saved in any cut, so it need not be in the network.
    ahead = {end for start, end, cost in edges if start == "forward" and cost is None}
    behind = {start for start, end, _ in edges if end == "backward"}
    forced = [(start, end) for start, end, cost in edges if cost is not None and start in ahead and end in behind]
    decided = set(itertools.chain(*forced))
    edges = [edge for edge in edges if decided.isdisjoint(edge[:2])]
    network = networkx.DiGraph()
    network.add_nodes_from(["forward", "backward"])
    network.add_edges_from((start, end, {} if cost is None else {"capacity": cost}) for start, end, cost in edges)
    flow = networkx.algorithms.flow.boykov_kolmogorov
    _, (_, backward_side) = networkx.minimum_cut(network, "forward", "backward", flow_func=flow)
    return set(backward_side) | behind


# The layout of saved images


def _with_channels_last(builder: GraphBuilder, saved: set[Node], visible: set[Node]) -> set[Node]:
    """Save images as convolution kernels leave them, apart from the `visible` ones, which have eager's strides anyway.

    A channels-last copy takes the place of each. Its readers get a copy of that with eager's strides, which fuses away.
    """
    replaced = set(saved)
    hidden = saved.difference(visible, builder.graph.output_node().all_input_nodes)
    for node in _images(builder.graph):
        if node in hidden and _suits_channels_last(image := tensor_of(node)):
            readers = list(node.users)
            batch, *spatial, channel = contiguous_strides([image.shape[0], *image.shape[2:], image.shape[1]])
            builder.provenance = provenance_of(node)
            with builder.graph.inserting_before(node.next):
                stored = builder.copy(node, image, (batch, channel, *spatial))
                restored = builder.copy(stored, image, image.stride())
            for reader in readers:
                reader.replace_input_with(node, restored)
            meta(node)["replaced_by"] = restored
            replaced ^= {node, stored}
    return replaced


def _images(graph: fx.Graph) -> list[Node]:
    """Return the results of convolutions, and what is made of them without a change of rank."""
    ranks: dict[Node, int] = {}
    for node in graph.nodes:
        first = next(leaves(value_of(node), Tensor), None)
        if first is not None and not is_backward(node) and not is_view(node):
            is_convolution = node.target is torch.ops.aten.convolution.default
            if is_convolution or any(ranks.get(source) == first.ndim for source in node.all_input_nodes):
                ranks[node] = first.ndim
    return list(filter(is_tensor, ranks))


def _suits_channels_last(image: Tensor) -> bool:
    is_wide = isinstance(image.shape[1], int) and image.shape[1] >= _MIN_CHANNELS
    return image.is_cpu and is_wide and not unbacked_scalars(image) and is_contiguous(image)
