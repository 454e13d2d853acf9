"""Makes dropout masks cheap to keep for the backward pass. The numbers drawn are the same."""

from __future__ import annotations

import torch
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import is_contiguous
from firesteel.graph.optimize.cleanup import supersede
from firesteel.graph.optimize.rewrite import move_to
from firesteel.runtime.autograd.checkpoint_masks import draw_mask, mask_from
from firesteel.support.fx_nodes import value_of
from firesteel.torch_api.dispatch_modes import real_tensors

aten = torch.ops.aten


def shrink_masks(builder: GraphBuilder) -> None:
    """Draw each mask as bools. In a checkpoint, draw it from a noted state, which is then all that need be saved."""
    for node in builder.graph.find_nodes(op="call_function", target=aten.bernoulli.p):
        value = value_of(node)
        if value.device.type == "cpu" and value.is_floating_point() and is_contiguous(value):
            move_to(builder, node)
            with builder.graph.inserting_before(node):
                blank = builder.call(aten.empty.memory_format, value.shape, dtype=torch.bool, device=value.device)
                draw = _repeatable if node.meta.get("recompute") else _once
                mask = draw(builder, blank, node.args[1])
                supersede(node, builder.call(aten._to_copy.default, mask, dtype=value.dtype))
            builder.graph.erase_node(node)


def _once(builder: GraphBuilder, blank: Node, chance: float) -> Node:
    return builder.call(aten.bernoulli.p, blank, chance)


def _repeatable(builder: GraphBuilder, blank: Node, chance: float) -> Node:
    with real_tensors():
        length = len(torch.get_rng_state())
    mask, state = value_of(blank), torch.empty(length, dtype=torch.uint8, device="cpu")
    before = builder.add(draw_mask, (mask.shape, chance), {}, state)
    before.meta["effect"] = True
    return builder.add(mask_from, (before, mask.shape, chance), {}, mask)
