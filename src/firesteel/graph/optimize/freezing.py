"""`freeze=True`: weights become constants, and what depends on them alone is computed now."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.extract import ancestors
from firesteel.graph.nodes import arguments, is_view, op_name, viewed
from firesteel.graph.optimize.cleanup import remove_dead_code
from firesteel.graph.optimize.editing import add_constant
from firesteel.graph.optimize.rewrite import Call, Rules
from firesteel.report.counters import count
from firesteel.report.logs import log
from firesteel.support.fx_nodes import has_effect, is_tensor, placeholders, value_of
from firesteel.support.interrupts import synchronous
from firesteel.support.strides import with_strides
from firesteel.support.trees import leaves
from firesteel.torch_api.dispatch_modes import real_tensors
from firesteel.torch_api.symbolic import SYMBOLIC

aten = torch.ops.aten
SMALL = 1 << 18  # elements; a result up to this size is kept even if it is larger than what it was made from
norms = Rules()


def weights_of(
    captured: fx.GraphModule, examples: Sequence[Any], written: Collection[int], *, trains: bool
) -> dict[int, Tensor]:
    """The inputs that capture can guard as weights, and that the graph only reads, by position."""
    if trains:
        log("perf_hints", lambda: "Nothing is frozen in a graph that needs gradients. Call it under torch.no_grad().")
        return {}
    marked = [at for at, node in enumerate(placeholders(captured.graph)) if node.meta.get("weight")]
    return {at: examples[at].detach() for at in marked if at not in written and not examples[at].is_meta}


def freeze(builder: GraphBuilder, weights: Mapping[str, Tensor]) -> None:
    """`weights` are by the names of their placeholders, which stay, unread."""
    graph = builder.graph
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in graph.find_nodes(op="placeholder"):
        if node.name in weights and node.users:
            with graph.inserting_before(first):
                node.replace_all_uses_with(add_constant(builder, weights[node.name], value_of(node)))
    fold_constants(builder)  # a filter may itself be computed, as under weight_norm
    if graph.find_nodes(op="call_function", target=aten._native_batch_norm_legit_no_training.default):
        norms.apply(builder)
        remove_dead_code(graph)
        fold_constants(builder)


def fold_constants(builder: GraphBuilder) -> None:
    graph = builder.graph
    wanted = _worth_keeping(graph)
    order = ancestors(wanted, ())
    last_reader = {operand: node for node in order for operand in node.all_input_nodes}
    values: dict[Node, Any] = {}
    for node in order:
        operands = node.all_input_nodes
        if all(operand in values for operand in operands) and (value := _compute(builder, node, values)) is not None:
            values[node] = value
        for operand in operands:
            if last_reader[operand] is node and operand not in wanted:
                values[operand] = None  # frees it, and remembers that it did not fail
    for node in wanted:
        if node in values:
            with graph.inserting_before(node):
                node.replace_all_uses_with(add_constant(builder, values[node], value_of(node)))
            count("constants_folded")
    for node in reversed(order):
        if node in values and not node.users:
            graph.erase_node(node)


def _compute(builder: GraphBuilder, node: Node, values: Mapping[Node, Any]) -> Any:
    """None if the operator raises, which it then does in each call, as in eager mode."""
    if node.op == "get_attr":
        return builder.constants[node.target]
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    with real_tensors(), torch.inference_mode(False), torch.no_grad():
        try:
            value = node.target(*args, **kwargs)
        except synchronous(RuntimeError, IndexError, ValueError):
            return None
        return with_strides(value, value_of(node).stride()) if is_tensor(node) and not is_view(node) else value


def _worth_keeping(graph: fx.Graph) -> dict[Node, None]:
    """The last values that are known now, short of views, broadcasts, and what a kernel makes from nothing."""
    known, from_weights = set(), set()
    for node in graph.nodes:
        if node.op == "get_attr" and is_tensor(node):
            known.add(node)
            from_weights.add(node)
        elif node.op == "call_function" and known.issuperset(node.all_input_nodes) and _is_repeatable(node):
            known.add(node)
            if not from_weights.isdisjoint(node.all_input_nodes):
                from_weights.add(node)
    wanted: dict[Node, None] = {}
    passed_over: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in from_weights and node.op != "get_attr":
            if any(user not in known or user in passed_over for user in node.users):
                if is_tensor(node) and not is_view(node) and not _grows(node):
                    wanted[node] = None
                else:
                    passed_over.add(node)
    return dict.fromkeys(reversed(wanted))


def _is_repeatable(node: Node) -> bool:
    if has_effect(node) or not (op_name(node) or node.target is operator.getitem):
        return False
    values = list(leaves(value_of(node)))
    if not all(isinstance(value, Tensor) for value in values):
        return False
    return not any(isinstance(size, SYMBOLIC) for value in values for size in (*value.shape, *value.stride()))


def _grows(node: Node) -> bool:
    sources = leaves([value_of(viewed(operand)) for operand in node.all_input_nodes])
    return bool(value_of(node).numel() > max(SMALL, sum(source.numel() for source in sources)))


def _is_constant(*nodes: Node | None) -> bool:
    return all(node is None or viewed(node).op == "get_attr" for node in nodes)


@norms(operator.getitem)
def fold_batch_norm(node: Node) -> Call | None:
    """With fixed statistics it is a scale and a shift, which a convolution takes into its filter and bias."""
    norm, position = node.args
    if norm.target is not aten._native_batch_norm_legit_no_training.default or position != 0:
        return None
    source, *statistics, _, epsilon = norm.args
    if not _is_constant(*statistics) or not isinstance(epsilon, float):
        return None
    if source.target is aten.convolution.default and len(source.users) == 1:
        if _is_constant(*source.args[1:3]) and not arguments(source)["transposed"]:
            return Call(_convolve_and_norm, source.args, statistics, epsilon)
    return Call(_scale_and_shift, source, statistics, epsilon)


def _coefficients(statistics: Sequence[Any], epsilon: float, offset: Tensor | None = None) -> tuple[Tensor, Tensor]:
    weight, bias, mean, variance = statistics[0], statistics[1], statistics[2].double(), statistics[3].double()
    scale = (variance + epsilon).rsqrt() * (1.0 if weight is None else weight)
    shift = (-mean if offset is None else offset - mean) * scale
    return scale, shift if bias is None else shift + bias


def _convolve_and_norm(convolution: Sequence[Any], statistics: Sequence[Any], epsilon: float) -> Tensor:
    image, weight, bias, *settings = convolution
    scale, shift = _coefficients(statistics, epsilon, bias)
    scale = scale.to(torch.promote_types(weight.dtype, torch.float32)).view(-1, *[1] * (weight.ndim - 1))
    return aten.convolution.default(image, (weight * scale).to(weight.dtype), shift.to(weight.dtype), *settings)


def _scale_and_shift(x: Tensor, statistics: Sequence[Any], epsilon: float) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    scale, shift = (each.to(wide).view(-1, *[1] * (x.ndim - 2)) for each in _coefficients(statistics, epsilon))
    return (x * scale + shift).to(x.dtype)
