"""Queries on the nodes of an ATen graph, and the graph's printed form."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.graph.geometry import is_contiguous
from firesteel.runtime.ops import rounding
from firesteel.runtime.ops.attention import attend, attend_backward
from firesteel.runtime.ops.experts import expert_mm
from firesteel.runtime.ops.functional import draw_mask, on_copies, updated
from firesteel.runtime.ops.higher_order import while_loop
from firesteel.runtime.ops.quantized import hadamard, quantize_rows, quantized_convolution, quantized_mm
from firesteel.support.fx_nodes import (
    args_of,
    bodies_of,
    is_tensor,
    nested_nodes,
    operand,
    placeholders,
    stack_of,
    tensor_of,
    value_of,
)
from firesteel.support.trees import leaves
from firesteel.torch_api import aten_properties, operators
from firesteel.torch_api.operators import Operator, name_of, parameters
from firesteel.torch_api.symbolic import statically_known_true, unbacked_scalars

aten = torch.ops.aten
_OWN_OPERATORS = frozenset(
    [attend, attend_backward, hadamard, quantize_rows, quantized_mm, quantized_convolution, expert_mm]
    + [rounding.input_factors, rounding.quantize_matrices, rounding.channel_factors, rounding.quantize_filters]
)


class UnsupportedError(Exception):
    """The graph has no exact functional form, so it runs as it was captured."""


def op_name(node: Node) -> str:
    """Return `add` for any overload of `aten.add`, and "" for a target that is neither ATen's nor one of ours."""
    return _name(node.target) if node.op == "call_function" else ""


@functools.cache
def _name(target: Any) -> str:
    if target in _OWN_OPERATORS:
        return target.__name__
    return name_of(target) if isinstance(target, Operator) and target.namespace == "aten" else ""


def bind_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by name, defaults included."""
    if op in _OWN_OPERATORS:
        return (op.__kwdefaults__ or {}) | dict(zip(inspect.signature(op).parameters, args), **kwargs)
    bound = {each.name: each.default_value for each in parameters(op)}
    bound.update(zip(list(bound), args), **kwargs)
    return bound


def named_arguments(node: Node) -> dict[str, Any]:
    return bind_arguments(node.target, node.args, node.kwargs)


@functools.cache
def has_tag(op: Any, tag: torch.Tag) -> bool:
    return isinstance(op, Operator) and tag in op.tags


def is_pointwise(node: Node) -> bool:
    return has_tag(node.target, torch.Tag.pointwise) or op_name(node) in ("_to_copy", "copy", "clone", "floor_divide")


def is_view(node: Node) -> bool:
    return isinstance(node.target, Operator) and node.target.is_view


def storage_owner(node: Node) -> Node:
    """Follow views back to the node that owns the memory."""
    while is_view(node):
        node = operand(node)
    return node


def draws(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Tell whether a call takes numbers from a random stream."""
    if op is on_copies:
        return draws(args[0], args[1:], kwargs)
    return isinstance(op, Operator) and operators.draws(op, args, kwargs)


def drawn_devices(graph: fx.Graph) -> list[torch.device]:
    """List the devices whose random streams a graph draws from, in its bodies too."""
    found = [
        node for node in nested_nodes(graph) if node.target is draw_mask or draws(node.target, node.args, node.kwargs)
    ]
    return list(dict.fromkeys(each.device for each in leaves(list(map(value_of, found)), Tensor)))


_INFALLIBLE_FUNCTIONS = frozenset(
    [getattr(operator, each) for each in "getitem add sub mul neg abs eq ne lt le gt ge and_ or_".split()]
    + [torch.sym_max, torch.sym_min, torch.sym_not, torch.sym_ite, torch.sym_float]
    + [aten._local_scalar_dense.default, attend]
)


def can_fail(node: Node) -> bool:
    """Tell whether some values of the operands make the call raise. Any call that is not known to be safe can."""
    if node.op != "call_function" or node.target in _INFALLIBLE_FUNCTIONS:
        return False
    if bodies := bodies_of(node):  # a `while_loop` may never end
        return node.target is while_loop or any(can_fail(each) for body in bodies for each in body.graph.nodes)
    args = args_of(node)
    if op_name(node) in aten_properties.DIVISIONS or node.target in (operator.floordiv, operator.mod):
        is_float_tensor = is_tensor(node) and tensor_of(node).is_floating_point()
        return not is_float_tensor and (isinstance(args[1], Node) or args[1] == 0)
    if node.target is updated:
        return _name(args[3]) not in aten_properties.INFALLIBLE_UPDATES
    if node.target is aten.select.int:  # guards cover any index but one that is read from a tensor
        if not isinstance(args[2], Node) or not unbacked_scalars(position := value_of(args[2])):
            return False
        return not all(map(statically_known_true, (position >= 0, position < tensor_of(args[0]).shape[args[1]])))
    return not (is_view(node) or is_pointwise(node) or op_name(node) in aten_properties.INFALLIBLE)


# Printing


def format_graph(graph: fx.Graph, name: str = "graph") -> str:
    """Print a graph as Python, with each value's type and user line. Its bodies follow."""
    bodies = dict.fromkeys(body for node in nested_nodes(graph) for body in bodies_of(node))
    return "\n\n".join([_format_function(graph, name), *(_format_function(body.graph, body.name) for body in bodies)])


def _format_function(graph: fx.Graph, name: str) -> str:
    lines = [f"def {name}(", *(f"    {node}: {format_type(value_of(node))}," for node in placeholders(graph)), "):"]
    for node in graph.nodes:
        if node.op == "output":
            lines.append(f"    return {node.args[0]!r}")
        elif node.op != "placeholder":
            where = f"  # {stack[-1]}" if (stack := stack_of(node)) else ""
            lines.append(f"    {node}: {format_type(value_of(node))} = {_format_call(node)}{where}")
    return "\n".join(lines)


def _format_call(node: Node) -> str:
    text = str(node.target)
    if node.op != "call_function":
        return text
    callee = text if isinstance(node.target, Operator) else getattr(node.target, "__name__", text)
    operands = [*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())]
    return f"{callee.removesuffix('.default')}({', '.join(operands)})"


def format_type(value: object) -> str:
    """Print a fake value as `float32[2, 3]`, followed by the strides if it is not contiguous."""
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(format_type, value))})"
    if not isinstance(value, Tensor):
        return str(value)
    text = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    text += "" if is_contiguous(value) else str(list(value.stride()))
    return text if value.device.type == "cpu" else f"{text} on {value.device}"
