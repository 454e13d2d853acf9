"""Questions that every pass asks of a node."""

from __future__ import annotations

import functools
import inspect
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.graph.geometry import is_contiguous
from firesteel.runtime.ops.attention import attend, attend_backward
from firesteel.runtime.ops.functional import on_copies
from firesteel.runtime.ops.partial_writes import updated
from firesteel.support.fx_nodes import is_tensor, value_of
from firesteel.torch_api import operators
from firesteel.torch_api.operators import Operator, name_of, parameters
from firesteel.torch_api.symbolic import depends_on_data

aten = torch.ops.aten
_OWN_OPERATORS = (attend, attend_backward)


class UnsupportedError(Exception):
    """The graph has no faithful functional form, so it runs as it was captured."""


def bind(op: Operator, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by name, defaults included."""
    if op in _OWN_OPERATORS:  # which have no defaults
        return dict(zip(inspect.signature(op).parameters, args)) | dict(kwargs)
    bound = {each.name: each.default_value for each in parameters(op)}
    bound.update(zip(list(bound), args))
    return bound | dict(kwargs)


def arguments(node: Node) -> dict[str, Any]:
    return bind(node.target, node.args, node.kwargs)


def is_view(node: Node) -> bool:
    return isinstance(node.target, Operator) and bool(node.target.is_view)


def viewed(node: Node) -> Node:
    """The node whose memory this one shares."""
    while is_view(node):
        node = node.args[0]
    return node


def draws(op: Any, args: Any, kwargs: Any) -> bool:
    """Whether a call takes numbers from a random stream."""
    if op is on_copies:
        return draws(args[0], args[1:], kwargs)
    return isinstance(op, Operator) and operators.draws(op, args, kwargs)


@functools.cache
def has_tag(op: Any, tag: torch.Tag) -> bool:
    return isinstance(op, Operator) and tag in op.tags


def op_name(node: Node) -> str:
    """`add` for any overload of `aten.add`, and "" for what is neither ATen's operator nor one of ours."""
    return _name(node.target) if node.op == "call_function" else ""


@functools.cache
def _name(target: Any) -> str:
    if target in _OWN_OPERATORS:
        return str(target.__name__)
    return name_of(target) if isinstance(target, Operator) and target.namespace == "aten" else ""


def is_pointwise(node: Node) -> bool:
    return has_tag(node.target, torch.Tag.pointwise) or op_name(node) in ("_to_copy", "copy", "clone", "floor_divide")


FACTORIES = frozenset("arange empty empty_strided full ones scalar_tensor zeros".split())
_DIVISIONS = frozenset("div floor_divide fmod remainder".split())
_SURE_OPERATORS = FACTORIES | frozenset(
    """
    _adaptive_avg_pool2d _log_softmax _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _safe_softmax _scaled_dot_product_flash_attention_for_cpu _softmax addmm all amax amin any argmax argmin
    as_strided_scatter attend avg_pool2d baddbmm bmm cat constant_pad_nd convolution cumsum diagonal_scatter empty_like
    fill flip full_like linalg_vector_norm max max_pool2d_with_indices mean min mm mv native_batch_norm
    native_group_norm native_layer_norm new_empty new_empty_strided new_full new_ones new_zeros ones_like prod repeat
    roll select_scatter slice_scatter sort stack sum sym_size topk tril triu var var_mean zero zeros_like
    """.split()
)
_SURE_UPDATES = frozenset("copy_ masked_fill_ tril_ triu_".split())
_SURE_SCALAR_FUNCTIONS = frozenset(
    [getattr(operator, each) for each in "getitem add sub mul neg abs eq ne lt le gt ge and_ or_".split()]
    + [torch.sym_max, torch.sym_min, torch.sym_not, torch.sym_ite, torch.sym_float]
)


def can_fail(node: Node) -> bool:
    """Whether some values of the operands make the call raise. What is not known to be safe can."""
    if node.op != "call_function" or node.target in _SURE_SCALAR_FUNCTIONS:
        return False
    if op_name(node) in _DIVISIONS or node.target in (operator.floordiv, operator.mod):
        divisor = node.args[1]
        exact = not is_tensor(node) or not value_of(node).is_floating_point()
        return exact and (isinstance(divisor, Node) or divisor == 0)
    if node.target is aten._local_scalar_dense.default:
        return False
    if node.target is updated:
        return _name(node.args[3]) not in _SURE_UPDATES
    if node.target is aten.select.int:  # guards cover any index but one that is read from a tensor
        return isinstance(node.args[2], Node) and depends_on_data(value_of(node.args[2]))
    return not (is_view(node) or is_pointwise(node) or op_name(node) in _SURE_OPERATORS)


def format_graph(graph: fx.Graph, name: str = "graph") -> str:
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    lines = [f"def {name}(", *(f"    {node}: {format_type(value_of(node))}," for node in inputs), "):"]
    for node in graph.nodes:
        if node.op == "output":
            lines.append(f"    return {node.args[0]!r}")
        elif node.op != "placeholder":
            stack = node.meta.get("stack")
            lines.append(f"    {format_node(node)}" + (f"  # {stack[-1]}" if stack else ""))
    return "\n".join(lines)


def format_node(node: fx.Node) -> str:
    text = str(node.target)
    if node.op == "call_function":
        target = node.target if isinstance(node.target, Operator) else getattr(node.target, "__name__", node.target)
        operands = [*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())]
        text = f"{str(target).removesuffix('.default')}({', '.join(operands)})"
    return f"{node}: {format_type(value_of(node))} = {text}"


def format_type(value: Any) -> str:
    """`float32[2, 3]`, with the strides after it if they are not the usual ones."""
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(format_type, value))})"
    if not isinstance(value, Tensor):
        return str(value)
    text = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    text += "" if is_contiguous(value) else str(list(value.stride()))
    return text if value.device.type == "cpu" else f"{text} on {value.device}"
