"""`dtype=`: computes in another float type. Inputs, outputs, integers and random streams keep their own."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import equal
from firesteel.graph.nodes import arguments, bind, is_pointwise, is_view, op_name
from firesteel.graph.optimize.attention_operands import HIDING
from firesteel.graph.optimize.cleanup import remove_dead_code
from firesteel.graph.optimize.editing import move_to, recompute
from firesteel.options import DTYPES
from firesteel.passes.shapes import is_decided_by_data
from firesteel.support.fx_nodes import has_effect, value_of
from firesteel.support.trees import leaves, map_leaves

aten = torch.ops.aten

# These only move the elements of their first operand, so a table or a cache is not cast whole for their sake.
_MOVES = frozenset(
    "clone copy embedding gather index index_copy index_put index_select select_scatter slice_scatter".split()
)
# The CPU has these for every float type. Others, such as linear algebra and FFTs, may lack the narrow ones.
_EVERY_TYPE = frozenset(
    """
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _log_softmax _log_softmax_backward_data
    _native_batch_norm_legit_no_training _safe_softmax _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward _softmax _softmax_backward_data addmm addmv amax amin attend
    attend_backward avg_pool2d avg_pool2d_backward baddbmm bmm cat constant_pad_nd convolution convolution_backward
    cumsum flip full max_pool2d_with_indices mean mm mv native_group_norm native_layer_norm native_layer_norm_backward
    ones scalar_tensor stack sum upsample_bilinear2d upsample_nearest2d var var_mean zeros
    """.split()
)
_NEED_EVERY_DIGIT = frozenset("ceil cos floor round sin trunc".split())


def compute_in(builder: GraphBuilder, dtype: torch.dtype) -> None:
    graph = builder.graph
    original = {node: value_of(node) for node in graph.nodes}
    positions, scores = _positions(graph), _scores(graph)
    casts: dict[tuple[Node, torch.dtype], Node] = {}

    def cast(operand: Any, to: torch.dtype | None) -> Any:
        """None stands for the type that the operand had."""
        if not isinstance(operand, Node) or not _is_float(value_of(operand)):
            return operand
        to = to or original[operand].dtype
        if value_of(operand).dtype is not to and (operand, to) not in casts:
            casts[operand, to] = _cast(builder, operand, to, saturating=operand in scores)
        return casts.get((operand, to), operand)

    for node in list(graph.nodes):
        with move_to(builder, node):
            if node.op == "output":
                node.args = (tuple(_as_it_was(builder, cast(each, None), original.get(each)) for each in node.args[0]),)
            elif node.op == "call_function" and node.target is not aten.copy_.default:
                is_fixed = is_decided_by_data(builder.fakes, node)  # its sizes cannot be worked out again
                to = None if is_fixed else _type_for(node, dtype, node in positions)
                named = bind(node.target, node.args, node.kwargs) if op_name(node) else {}
                wide = named.get("logsumexp")  # which attention keeps in the type that it sums in

                def convert(leaf: Any, node: Node = node, to: torch.dtype | None = to, wide: Any = wide) -> Any:
                    if to is not None and leaf is wide:
                        return cast(leaf, torch.promote_types(to, torch.float32))
                    return cast(leaf, to) if to is None or isinstance(leaf, Node) else _setting(node, leaf, to)

                node.args, node.kwargs = map_leaves(convert, node.args), map_leaves(convert, dict(node.kwargs))
                if to is not None or node.target is operator.getitem:
                    recompute(builder, node)
    remove_dead_code(graph)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in DTYPES


def _type_for(node: Node, dtype: torch.dtype, is_position: bool) -> torch.dtype | None:
    """None leaves the node as it was."""
    tensors = [each for each in leaves([value_of(each) for each in (node, *node.all_input_nodes)]) if _is_tensor(each)]
    floats = [each for each in tensors if _is_float(each)]
    if not op_name(node) or not floats or has_effect(node) or node.target is aten.view.dtype:
        return None
    if any(each.is_complex() or (each.is_floating_point() and not _is_float(each)) for each in tensors):
        return None
    if is_view(node) or op_name(node) in _MOVES:
        source = value_of(node.args[0])
        return source.dtype if _is_float(source) and op_name(node) != "as_strided" else None
    if (
        all(each.itemsize < dtype.itemsize or each.dtype is dtype for each in floats)
        and op_name(node) != "empty_strided"
    ):
        return dtype
    return dtype if not is_position and (is_pointwise(node) or op_name(node) in _EVERY_TYPE) else None


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def _setting(node: Node, value: Any, dtype: torch.dtype) -> Any:
    """A number that stood for "very large" in the old type stays finite in the new one."""
    if isinstance(value, torch.dtype) and value in DTYPES:
        return dtype
    if type(value) is float and math.isfinite(value):
        if op_name(node) == "div" or (
            op_name(node) == "mul" and abs(value) < -HIDING
        ):  # a factor is applied in float32
            return value
        return max(torch.finfo(dtype).min, min(value, torch.finfo(dtype).max))
    return value


def _cast(builder: GraphBuilder, node: Node, dtype: torch.dtype, *, saturating: bool) -> Node:
    if node.target is aten.expand.default:  # cast the few elements, and not their many repeats
        few = _cast(builder, node.args[0], dtype, saturating=saturating)
        return builder.call(aten.expand.default, few, *node.args[1:])
    if saturating and (largest := torch.finfo(dtype).max) < torch.finfo(value_of(node).dtype).max:
        clamped = builder.call(aten.clamp.default, node, -largest, largest)
        node = builder.call(aten.where.self, builder.call(aten.isinf.default, node), node, clamped)
    return builder.call(aten._to_copy.default, node, dtype=dtype)


def _as_it_was(builder: GraphBuilder, node: Any, example: Any) -> Any:
    return builder.fit(node, example) if isinstance(example, Tensor) else node


def _scores(graph: torch.fx.Graph) -> set[Node]:
    """The terms of what a softmax reads. If a mask's finite numbers overflowed, a row that it hides would be NaN."""
    terms: set[Node] = set()
    for node in reversed(graph.nodes):
        if op_name(node) in ("_softmax", "_safe_softmax", "_log_softmax"):
            terms.add(node.args[0])
        elif op_name(node) and (mask := arguments(node).get("attn_mask")) is not None:
            terms.add(mask)
        elif node in terms and (is_view(node) or is_pointwise(node) or op_name(node) == "cat"):
            terms.update(node.all_input_nodes)
    return terms


def _positions(graph: torch.fx.Graph) -> set[Node]:
    """Floats that count, on their way to an angle or an index. bfloat16 cannot tell 256 from 257."""

    def is_simple(node: Node) -> bool:
        outer_product = op_name(node) in ("mm", "bmm") and equal(value_of(node.args[0]).shape[-1], 1)
        return _is_float(value_of(node)) and (
            is_view(node) or is_pointwise(node) or op_name(node) == "cat" or outer_product
        )

    counting: set[Node] = set()
    for node in graph.nodes:
        operands = [value_of(each) for each in node.all_input_nodes]
        from_integers = any(_is_tensor(each) and each.dtype in (torch.int32, torch.int64) for each in operands)
        if op_name(node) in ("arange", "linspace") and _is_float(value_of(node)):
            counting.add(node)
        elif is_simple(node) and (from_integers or not counting.isdisjoint(node.all_input_nodes)):
            counting.add(node)
    kept: set[Node] = set()
    for node in reversed(graph.nodes):
        to_integers = op_name(node) == "_to_copy" and not _is_float(value_of(node))
        if (op_name(node) in _NEED_EVERY_DIGIT or to_integers) and (node in counting or node.args[0] in counting):
            kept.add(node)
        elif (node in counting or is_simple(node)) and not kept.isdisjoint(node.users):
            kept.add(node)
    return kept
