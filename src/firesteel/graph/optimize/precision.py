"""`dtype=`: computes in another float type. Inputs, outputs, integers and random streams keep their own."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.node import map_arg

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import equal
from firesteel.graph.nodes import is_pointwise, is_view, named_arguments, op_name
from firesteel.graph.optimize.attention_operands import MASKING_SCORE
from firesteel.graph.optimize.rewrite import reinfer
from firesteel.graph.optimize.simplify import eliminate_dead_code
from firesteel.options import DTYPES
from firesteel.passes import is_decided_by_data
from firesteel.support.fx_nodes import has_effect, is_tensor, operand, tensor_of, value_of
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api import aten_properties

aten = torch.ops.aten
_RETYPABLE = aten_properties.ALL_FLOAT_TYPES | {"attend", "attend_backward", "expert_mm"}


def compute_in(builder: GraphBuilder, dtype: torch.dtype) -> None:
    graph = builder.graph
    original = {node: value_of(node) for node in graph.nodes}
    counters = _counters(graph)
    scores = _score_terms(graph)
    casts: dict[tuple[Node, torch.dtype], Node] = {}

    def cast(argument: object, to: torch.dtype | None) -> Any:
        """Cast a float operand, once for all its readers. None stands for the type that it had."""
        if not isinstance(argument, Node) or not _is_float(value_of(argument)):
            return argument
        to = to or original[argument].dtype
        if tensor_of(argument).dtype is not to and (argument, to) not in casts:
            casts[argument, to] = _cast(builder, argument, to, saturating=argument in scores)
        return casts.get((argument, to), argument)

    def retype(node: Node) -> None:
        # Sizes that the data decides cannot be inferred again.
        to = None if is_decided_by_data(node) else _type_for(node, dtype, node in counters)
        logsumexp = named_arguments(node).get("logsumexp") if op_name(node) else None

        def convert(leaf: object) -> object:
            if to is not None and leaf is logsumexp:  # attention keeps it in the type that it sums in
                return cast(leaf, torch.promote_types(to, torch.float32))
            return cast(leaf, to) if to is None or isinstance(leaf, Node) else _retyped_constant(node, leaf, to)

        node.args = map_leaves(convert, node.args)
        node.kwargs = map_leaves(convert, node.kwargs)
        if to is not None or node.target is operator.getitem:
            reinfer(builder, node)

    def restore(output: Node) -> Node:
        return builder.fit(cast(output, None), original[output]) if is_tensor(output) else output

    for node in list(graph.nodes):
        with builder.before(node):
            if node.op == "output":
                node.args = map_arg(node.args, restore)
            elif node.op == "call_function" and node.target is not aten.copy_.default:
                retype(node)
    eliminate_dead_code(builder)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in DTYPES


def _type_for(node: Node, dtype: torch.dtype, is_counter: bool) -> torch.dtype | None:
    """Return the float type that a node is to compute in, or None to leave it as it was."""
    name = op_name(node)
    tensors = list(leaves([value_of(each) for each in (node, *node.all_input_nodes)], Tensor))
    floats = list(filter(_is_float, tensors))
    if not name or not floats or has_effect(node) or node.target is aten.view.dtype:
        return None
    if any(each.is_complex() or (each.is_floating_point() and not _is_float(each)) for each in tensors):
        return None
    if is_view(node) or name in aten_properties.DATA_MOVEMENT:  # a table or a cache is not cast whole for their sake
        source = value_of(operand(node))
        return source.dtype if _is_float(source) and name != "as_strided" else None
    if all(each.itemsize < dtype.itemsize or each.dtype is dtype for each in floats) and name != "empty_strided":
        return dtype
    return dtype if not is_counter and (is_pointwise(node) or name in _RETYPABLE) else None


def _retyped_constant(node: Node, value: object, dtype: torch.dtype) -> object:
    """Replace a `dtype` argument, and keep finite a number that stood for "very large" in the old type."""
    if isinstance(value, torch.dtype) and value in DTYPES:
        return dtype
    if type(value) is not float or not math.isfinite(value):
        return value
    if op_name(node) == "div" or (op_name(node) == "mul" and abs(value) < -MASKING_SCORE):
        return value  # a factor is applied in float32
    return max(torch.finfo(dtype).min, min(value, torch.finfo(dtype).max))


def _cast(builder: GraphBuilder, node: Node, dtype: torch.dtype, *, saturating: bool) -> Node:
    if node.target is aten.expand.default:  # cast the few elements, and not their many repeats
        few = _cast(builder, operand(node), dtype, saturating=saturating)
        return builder.call(aten.expand.default, few, *node.args[1:])
    if saturating and (largest := torch.finfo(dtype).max) < torch.finfo(tensor_of(node).dtype).max:
        clamped = builder.call(aten.clamp.default, node, -largest, largest)
        node = builder.call(aten.where.self, builder.call(aten.isinf.default, node), node, clamped)
    return builder.call(aten._to_copy.default, node, dtype=dtype)


def _is_elementwise(node: Node) -> bool:
    return is_view(node) or is_pointwise(node) or op_name(node) == "cat"


def _score_terms(graph: fx.Graph) -> set[Node]:
    """Find the terms of what a softmax reads. If a mask's finite numbers overflowed, a masked row would be NaN."""
    terms: set[Node] = set()
    for node in reversed(graph.nodes):
        if op_name(node) in ("_softmax", "_safe_softmax", "_log_softmax"):
            terms.add(operand(node))
        elif op_name(node) and (mask := named_arguments(node).get("attn_mask")) is not None:
            terms.add(mask)
        elif node in terms and _is_elementwise(node):
            terms.update(node.all_input_nodes)
    return terms


def _counters(graph: fx.Graph) -> set[Node]:
    """Find the floats that count, on their way to an angle or an index. bfloat16 cannot tell 256 from 257."""

    def propagates(node: Node) -> bool:
        is_outer_product = op_name(node) in ("mm", "bmm") and equal(tensor_of(operand(node)).shape[-1], 1)
        return _is_float(value_of(node)) and (_is_elementwise(node) or is_outer_product)

    def is_counting(node: Node) -> bool:
        return node in counting or (is_tensor(node) and tensor_of(node).dtype in (torch.int32, torch.int64))

    counting: set[Node] = set()
    for node in graph.nodes:
        is_range = op_name(node) in ("arange", "linspace") and _is_float(value_of(node))
        if is_range or (propagates(node) and any(map(is_counting, node.all_input_nodes))):
            counting.add(node)
    kept: set[Node] = set()
    for node in reversed(graph.nodes):
        to_integers = op_name(node) == "_to_copy" and not _is_float(value_of(node))
        needs_every_digit = op_name(node) in aten_properties.PRECISION_SENSITIVE or to_integers
        if needs_every_digit and (node in counting or node.args[0] in counting):
            kept.add(node)
        elif (node in counting or propagates(node)) and not kept.isdisjoint(node.users):
            kept.add(node)
    return kept
