"""`freeze=True`: weights become constants, and what depends on them alone is computed now."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.derivations import derive
from firesteel.graph.builder import GraphBuilder, ancestors
from firesteel.graph.nodes import is_view, named_arguments, op_name, storage_owner
from firesteel.graph.optimize.rewrite import NewCall, RuleSet
from firesteel.graph.optimize.simplify import eliminate_dead_code
from firesteel.report.counters import count
from firesteel.report.logs import log
from firesteel.support.fx_nodes import (
    args_of,
    has_effect,
    interpret,
    invoke,
    is_tensor,
    meta,
    operand,
    tensor_of,
    value_of,
)
from firesteel.support.interrupts import suppress
from firesteel.support.strides import with_strides
from firesteel.support.trees import leaves
from firesteel.torch_api.dispatch_modes import real_tensors
from firesteel.torch_api.symbolic import SYMBOLIC

aten = torch.ops.aten
_ALWAYS_KEPT = 1 << 18  # elements; a result up to this size is kept even if it is larger than what it was made from
_norm_rules, _table_rules = RuleSet(), RuleSet()


def weights_of(
    captured: fx.GraphModule, examples: Sequence[Any], written: Collection[int], *, trains: bool
) -> dict[int, Tensor]:
    """Return the inputs that capture can guard as weights, and that the graph only reads, by position."""
    if trains:
        log("perf_hints", lambda: "Nothing is frozen in a graph that needs gradients. Call it under torch.no_grad().")
        return {}
    marked = [at for at, node in enumerate(captured.graph.find_nodes(op="placeholder")) if meta(node).get("weight")]
    return {at: examples[at] for at in marked if at not in written and not examples[at].is_meta}


def freeze(builder: GraphBuilder, weights: Mapping[str, Tensor]) -> None:
    """Make constants of `weights`, which are by the names of their placeholders. Those stay, unread."""
    graph = builder.graph
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in graph.find_nodes(op="placeholder"):
        if node.name in weights and node.users:
            with graph.inserting_before(first):
                _replace_by_constant(builder, node, weights[node.name])
    fold_constants(builder)  # a filter may itself be computed, as under weight_norm
    if graph.find_nodes(op="call_function", target=aten._native_batch_norm_legit_no_training.default):
        _norm_rules.apply(builder)
        eliminate_dead_code(builder)
        fold_constants(builder)


def narrow_tables(builder: GraphBuilder) -> None:
    """Store a frozen table in the narrower type that its rows are cast to. In memory that would be a second copy."""
    _table_rules.apply(builder)
    eliminate_dead_code(builder)
    fold_constants(builder)


def fold_constants(builder: GraphBuilder) -> None:
    graph = builder.graph
    wanted = _worth_folding(graph)
    order = ancestors(wanted)
    failed: set[Node] = set()  # such a call stays, and raises in each run, as in eager

    def compute(node: Node, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if node.op == "get_attr":
            return builder.constants[str(node.target)]
        if failed.isdisjoint(node.all_input_nodes):
            with suppress(RuntimeError, IndexError, ValueError):
                value = derive(cast(Any, node.target), args, kwargs, value_of(node))
                has_layout = is_tensor(node) and not is_view(node)
                return (
                    derive(with_strides, (value, tensor_of(node).stride()), {}, tensor_of(node))
                    if has_layout
                    else value
                )
        failed.add(node)
        return None

    with real_tensors(), torch.inference_mode(False), torch.no_grad():
        values = {node: value for node, value in interpret(order, value_of, compute) if node in wanted}
    for node in wanted:
        if node not in failed:
            with graph.inserting_before(node):
                _replace_by_constant(builder, node, values[node])
            count("constants_folded")
    for node in reversed(order):
        if node not in failed and not node.users:
            graph.erase_node(node)


def _replace_by_constant(builder: GraphBuilder, node: Node, value: Tensor) -> None:
    constant = builder.constant(value, tensor_of(node))
    if names := [name for each in ancestors([node]) for name in meta(each).get("names", ())]:
        meta(constant)["names"] = tuple(dict.fromkeys(names))
    node.replace_all_uses_with(constant)


def evaluate(builder: GraphBuilder, function: Callable[..., Any], node: Node, **settings: Any) -> Any:
    """Call a function now, on the real value of a constant or of a view of one."""
    compute = lambda each, *call: builder.constants[each.target] if each.op == "get_attr" else invoke(each, *call)
    with real_tensors(), torch.inference_mode(False), torch.no_grad():
        return function(dict(interpret(ancestors([node]), value_of, compute))[node], **settings)


def _worth_folding(graph: fx.Graph) -> dict[Node, None]:
    """Return the last values that are known now, short of views, broadcasts, and what a kernel makes from nothing."""
    known: set[Node] = set()
    from_weights: set[Node] = set()
    for node in graph.nodes:
        if node.op == "get_attr" and is_tensor(node):
            known.add(node)
            from_weights.add(node)
        elif node.op == "call_function" and known.issuperset(node.all_input_nodes) and _is_repeatable(node):
            known.add(node)
            if not from_weights.isdisjoint(node.all_input_nodes):
                from_weights.add(node)
    wanted: dict[Node, None] = {}
    skipped: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in from_weights and node.op != "get_attr":
            if any(user not in known or user in skipped for user in node.users):
                if is_tensor(node) and not is_view(node) and not _grows(node):
                    wanted[node] = None
                else:
                    skipped.add(node)
    return dict.fromkeys(reversed(wanted))


def _is_repeatable(node: Node) -> bool:
    if has_effect(node) or not (op_name(node) or node.target is operator.getitem):
        return False
    values = list(leaves(value_of(node)))
    if not all(isinstance(value, Tensor) for value in values):
        return False
    return not any(isinstance(size, SYMBOLIC) for value in values for size in (*value.shape, *value.stride()))


def _grows(node: Node) -> bool:
    sources = leaves([value_of(storage_owner(operand)) for operand in node.all_input_nodes])
    return tensor_of(node).numel() > max(_ALWAYS_KEPT, sum(source.numel() for source in sources))


def are_constant(*nodes: Node | None) -> bool:
    return all(node is None or storage_owner(node).op == "get_attr" for node in nodes)


@_table_rules(aten.embedding.default)
def cast_the_table(node: Node) -> NewCall | None:
    """Exact, since every reader rounds the rows to that type."""

    def readers(each: Node) -> list[Node]:
        return [reader for user in each.users for reader in (readers(user) if is_view(user) else [user])]

    table, casts = operand(node), readers(node)
    if not are_constant(table) or any(each.target is not aten._to_copy.default for each in casts):
        return None
    own, dtypes = tensor_of(table).dtype, {tensor_of(each).dtype for each in casts}
    if len(dtypes) != 1 or (dtype := dtypes.pop()).itemsize >= own.itemsize or not dtype.is_floating_point:
        return None
    rows = NewCall(aten.embedding.default, NewCall(aten._to_copy.default, table, dtype=dtype), *node.args[1:])
    return NewCall(aten._to_copy.default, rows, dtype=own)


@_norm_rules(operator.getitem)
def fold_batch_norm(node: Node) -> NewCall | None:
    """With fixed statistics a batch norm is a scale and a shift, which a convolution takes into its filter and bias."""
    norm, position = args_of(node)
    if norm.target is not aten._native_batch_norm_legit_no_training.default or position != 0:
        return None
    source, *statistics, _, epsilon = norm.args
    if not are_constant(*statistics) or not isinstance(epsilon, float):
        return None
    if source.target is aten.convolution.default and len(source.users) == 1:
        if are_constant(*source.args[1:3]) and not named_arguments(source)["transposed"]:
            return NewCall(_convolve_and_norm, source.args, statistics, epsilon)
    return NewCall(_scale_and_shift, source, statistics, epsilon)


def _coefficients(statistics: Sequence[Any], epsilon: float, offset: Tensor | None = None) -> tuple[Tensor, Tensor]:
    weight, bias, mean, variance = statistics
    mean = mean.double()
    scale = (variance.double() + epsilon).rsqrt() * (1.0 if weight is None else weight)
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
