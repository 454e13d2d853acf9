"""Which passes a forward or backward graph takes on its own, in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from firesteel.graph.autodiff.dropout_masks import shrink_masks
from firesteel.graph.optimize import simplify
from firesteel.graph.optimize.attention_fusion import fuse_attention
from firesteel.graph.optimize.attention_operands import inline_numbers, simplify_operands
from firesteel.graph.optimize.cleanup import merge_equal_nodes, remove_dead_code
from firesteel.graph.optimize.decompose import decompose
from firesteel.graph.optimize.devices import move_numbers
from firesteel.graph.optimize.editing import Edit, as_pass
from firesteel.graph.optimize.freezing import freeze
from firesteel.graph.optimize.narrowing import narrow_to_what_is_read
from firesteel.graph.optimize.precision import compute_in
from firesteel.graph.optimize.user_passes import adopted
from firesteel.options import Options
from firesteel.passes import chain
from firesteel.torch_api.fakes.inference import Fakes


def joint_passes(is_lowered: Callable[[Any], bool]) -> dict[str, Edit]:
    return {
        "remove_dead_code": lambda builder: remove_dead_code(builder.graph),
        "inline_numbers": inline_numbers,
        "shrink_masks": shrink_masks,
        "simplify": simplify.rewrites.apply,
        "decompose": lambda builder: decompose(builder, is_lowered),
        "move_numbers": lambda builder: move_numbers(builder, is_lowered),
        "merge_equal_nodes": lambda builder: merge_equal_nodes(builder.graph),
        "fuse_attention_and_gradients": lambda builder: fuse_attention(builder, with_gradients=True),
        "attention_operands": simplify_operands,
        "remove_leftovers": lambda builder: remove_dead_code(builder.graph),
    }


def late_passes(options: Options, fakes: Fakes, early: Mapping[str, Edit], weights: Mapping[str, Tensor]) -> chain:
    """What follows the `early` passes, which see forward and backward as one graph."""
    users = [adopted(each, fakes) for each in chain(*options.passes).passes]
    edits: list[tuple[str, Edit]] = list(early.items()) if users else []
    edits += [("fuse_attention", fuse_attention), ("narrow", narrow_to_what_is_read)]
    if (dtype := options.dtype) is not None:
        edits += [("dtype", lambda builder: compute_in(builder, dtype)), ("simplify", early["simplify"])]
        edits.append(("remove_dead_code", early["remove_dead_code"]))
    if weights:
        edits += [("freeze", lambda builder: freeze(builder, weights)), ("attention_operands", simplify_operands)]
    return chain(*users, *(as_pass(name, edit, fakes) for name, edit in edits))
