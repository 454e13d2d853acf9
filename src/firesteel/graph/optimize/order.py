"""The order of the passes. A name here is what verification reports when it finds a pass at fault."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.optimize import simplify
from firesteel.graph.optimize.attention_fusion import fuse_attention
from firesteel.graph.optimize.attention_operands import simplify_attention_operands
from firesteel.graph.optimize.call_hoisting import hoist_out_of_calls
from firesteel.graph.optimize.code_motion import move_code_out_of_loops
from firesteel.graph.optimize.experts import find_experts
from firesteel.graph.optimize.fourier import prune_transforms
from firesteel.graph.optimize.freezing import freeze
from firesteel.graph.optimize.lookups import lookups
from firesteel.graph.optimize.narrowing import narrow_to_what_is_read
from firesteel.graph.optimize.precision import compute_in
from firesteel.graph.optimize.prequantized import find_quantized_products, specialize_frozen_products
from firesteel.graph.optimize.products import simplify_products
from firesteel.graph.optimize.quantization import quantize
from firesteel.graph.optimize.regions import in_bodies, prune_regions, rewrite_bodies
from firesteel.graph.optimize.rewrite import Edit, as_pass, as_user_pass
from firesteel.graph.optimize.sinking import sink_into_loops
from firesteel.options import Options
from firesteel.passes import chain
from firesteel.torch_api.fakes.inference import Fakes


def joint_passes(is_lowered: Callable[[Any], bool]) -> dict[str, Edit]:
    """Return the passes that see the forward and backward passes as one graph, before it is partitioned."""

    def optimize(builder: GraphBuilder) -> None:
        for edit in passes.values():
            edit(builder)

    passes: dict[str, Edit] = {
        "eliminate_dead_code": simplify.eliminate_dead_code,
        "prune_regions": prune_regions,
        "optimize_bodies": lambda builder: rewrite_bodies(builder, as_pass("optimize", optimize, builder.fakes)),
        "move_code_out_of_loops": move_code_out_of_loops,
        "inline_scalars": simplify.inline_scalars,
        "shrink_dropout_masks": simplify.shrink_dropout_masks,
        "simplify": simplify.simplifications.apply,
        "move_scalars_to_device": lambda builder: simplify.move_scalars_to_device(builder, is_lowered),
        "find_experts": find_experts,
        "multiply_tables": lookups.apply,
        "prune_transforms": prune_transforms,
        "eliminate_common_subexpressions": simplify.eliminate_common_subexpressions,
        "fuse_attention_and_gradients": lambda builder: fuse_attention(builder, with_gradients=True),
        "attention_operands": simplify_attention_operands,
        "eliminate_dead_code_again": simplify.eliminate_dead_code,
        "prune_regions_again": prune_regions,
    }
    return passes


def late_passes(options: Options, fakes: Fakes, joint: Mapping[str, Edit], weights: Mapping[str, Tensor]) -> chain:
    """Return the passes that each forward or backward graph then takes on its own. `weights` are to be frozen."""
    users = [as_user_pass(each, fakes) for each in chain(*options.passes).passes]
    edits = list(joint.items()) if users else []  # again, on what the user's passes left
    edits += [("fuse_attention", fuse_attention), ("narrow", narrow_to_what_is_read)]
    edits += [("quantized_products", find_quantized_products), ("products", simplify_products)]
    if (dtype := options.dtype) is not None:
        edits += [
            ("dtype", lambda builder: compute_in(builder, dtype)),
            ("simplify", simplify.simplifications.apply),
            ("eliminate_dead_code", simplify.eliminate_dead_code),
        ]
    local = chain(*users, *(as_pass(name, edit, fakes) for name, edit in edits))
    edits = [("hoist_out_of_calls", hoist_out_of_calls)]
    edits += [("move_code_out_of_loops", move_code_out_of_loops)] if dtype is not None else []  # the weights' casts
    edits.append(("sink_into_loops", sink_into_loops))
    if weights:
        edits.append(("freeze", lambda builder: freeze(builder, weights)))
        edits.append(("frozen_products", specialize_frozen_products))
        edits.append(("attention_operands", simplify_attention_operands))
    if options.quantize:
        edits.append(("quantize", lambda builder: quantize(builder, options)))
    return chain(in_bodies(local, fakes), local, *(as_pass(name, edit, fakes) for name, edit in edits))
