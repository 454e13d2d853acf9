"""Saves images for the backward pass as convolutions leave them, with the channels last."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import contiguous_strides, is_contiguous
from firesteel.graph.nodes import is_view
from firesteel.support.fx_nodes import is_tensor, value_of
from firesteel.support.trees import leaves
from firesteel.torch_api.symbolic import depends_on_data

FEWEST_CHANNELS = 8


def save_channels_last(builder: GraphBuilder, saved: set[Node], visible: Collection[Node]) -> set[Node]:
    """Puts a copy in the place of each. Its readers get a copy of that with eager's strides, which costs nothing.

    The `visible` nodes are stored with eager's strides anyway.
    """
    graph, replaced = builder.graph, set(saved)
    visible = {*visible, *graph.output_node().all_input_nodes}
    for node in _images(builder):
        if node in saved and node not in visible and _suits(image := value_of(node)):
            readers = list(node.users)
            outer, *inner, channel = contiguous_strides([image.shape[0], *image.shape[2:], image.shape[1]])
            builder.stamp = {key: node.meta[key] for key in ("stack", "recompute") if key in node.meta}
            with graph.inserting_before(node.next):
                stored = builder.copy(node, image, (outer, channel, *inner))
                restored = builder.copy(stored, image, image.stride())
            for reader in readers:
                reader.replace_input_with(node, restored)
            node.meta["replaced_by"] = restored
            replaced ^= {node, stored}
    return replaced


def _images(builder: GraphBuilder) -> list[Node]:
    """The results of convolutions, and what is made of them without a change of rank."""
    ranks: dict[Node, int] = {}
    for node in builder.graph.nodes:
        first = next((each for each in leaves(node.meta.get("val")) if isinstance(each, torch.Tensor)), None)
        if first is not None and not node.meta.get("backward") and not is_view(node):
            is_source = node.target is torch.ops.aten.convolution.default
            if is_source or any(ranks.get(operand) == first.dim() for operand in node.all_input_nodes):
                ranks[node] = first.dim()
    return [node for node in ranks if is_tensor(node)]


def _suits(image: torch.Tensor) -> bool:
    is_wide = isinstance(image.shape[1], int) and image.shape[1] >= FEWEST_CHANNELS
    is_known = all(isinstance(size, int) or not depends_on_data(size) for size in image.shape)
    return image.is_cpu and is_wide and is_known and is_contiguous(image)
