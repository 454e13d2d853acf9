"""Small exact passes: dead code elimination, CSE, and cheaper forms of scalars and dropout masks."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import is_contiguous
from firesteel.graph.nodes import can_fail, is_pointwise, is_view, op_name, storage_owner
from firesteel.graph.optimize.rewrite import supersede
from firesteel.options import DTYPES
from firesteel.runtime.ops.functional import draw_mask, mask_from
from firesteel.runtime.ops.partial_writes import updated
from firesteel.support.fx_nodes import (
    args_of,
    checkpoint_of,
    defines_symbol,
    has_effect,
    is_backward,
    is_tensor,
    meta,
    tensor_of,
    value_of,
)
from firesteel.torch_api import aten_properties, operators
from firesteel.torch_api.dispatch_modes import real_tensors

aten = torch.ops.aten


def eliminate_dead_code(builder: GraphBuilder) -> None:
    """Drop what nobody reads, unless it draws random numbers or is a check that eager would make."""
    for node in reversed(builder.graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users and not defines_symbol(node):
            if not has_effect(node) and (is_backward(node) or not can_fail(node)):
                builder.graph.erase_node(node)


def eliminate_common_subexpressions(builder: GraphBuilder) -> None:
    seen: dict[object, Node] = {}
    for node in builder.graph.nodes:
        if node.op != "call_function" or has_effect(node) or defines_symbol(node) or _gives_a_new_size(node):
            continue
        # What two checkpoints shared would have to be saved.
        key = node.target, _key(node.args), _key(sorted(node.kwargs.items())), checkpoint_of(node)
        first = seen.setdefault(key, node)
        if first is not node and _can_replace(first, node):
            supersede(node, first)
            builder.graph.erase_node(node)


def _can_replace(first: Node, later: Node) -> bool:
    if is_backward(first):
        return is_backward(later)  # a forward node must not come to depend on the backward pass
    # The backward pass reads what the user holds as it then is.
    return not is_backward(later) or is_view(later) or not any(map(_is_exposed, later.all_input_nodes))


def _is_exposed(node: Node) -> bool:
    owner = storage_owner(node)
    return is_tensor(owner) and (owner.op == "placeholder" or any(user.op == "output" for user in owner.users))


def _gives_a_new_size(node: Node) -> bool:
    return any(defines_symbol(each) for user in node.users for each in (user, *user.users))


def _key(value: object) -> object:
    """Return a key that tells 1, 1.0 and True apart, and 0.0 from -0.0."""
    if isinstance(value, (tuple, list)):
        return tuple(map(_key, value))
    if isinstance(value, (float, complex)):
        return type(value), struct.pack("dd", value.real, value.imag)
    return value if isinstance(value, Node) else (type(value), value)


def inline_scalars(builder: GraphBuilder) -> None:
    """Turn a constant such as `torch.tensor(0.0)` into a number, which patterns can read and kernels need not load."""
    for node in builder.graph.find_nodes(op="get_attr"):
        value = value_of(node)
        if is_tensor(node) and value.ndim == 0 and value.device.type == "cpu" and value.dtype in DTYPES:
            with real_tensors():
                number = builder.constants[str(node.target)].item()
            with builder.before(node):
                inlined = builder.call(aten.full.default, [], number, dtype=value.dtype, device=value.device)
            node.replace_all_uses_with(inlined)
            builder.graph.erase_node(node)


def move_scalars_to_device(builder: GraphBuilder, is_lowered: Callable[[Any], bool]) -> None:
    """Make a scalar on the GPU that reads it. One on the CPU, as `x[0] = 1` makes, would keep its reader in ATen."""
    for node in list(builder.graph.nodes):
        if op_name(node) not in aten_properties.FILLED_FACTORIES:
            continue
        scalar = tensor_of(node)
        for user in list(node.users) if scalar.ndim == 0 and scalar.device.type == "cpu" else ():
            if is_lowered(user.target) and _reads_alike_on_a_gpu(user, scalar.dtype):
                with builder.before(node):
                    moved = builder.call(node.target, *node.args, **{**node.kwargs, "device": tensor_of(user).device})
                user.replace_input_with(node, moved)


def _reads_alike_on_a_gpu(user: Node, dtype: torch.dtype) -> bool:
    """16-bit arithmetic takes a scalar from the CPU in float32, but would round one from the GPU."""
    if not is_tensor(user) or (result := tensor_of(user)).device.type != "cuda":
        return False
    name = operators.name_of(args_of(user)[3]).removesuffix("_") if user.target is updated else op_name(user)
    if name in aten_properties.FILLS:  # ATen checks on the host that a number of another type fits
        return result.dtype == dtype
    return name in aten_properties.COPIES or (is_pointwise(user) and (result.itemsize != 2 or result.dtype == dtype))


def shrink_dropout_masks(builder: GraphBuilder) -> None:
    """Draw each mask as bools, which are cheaper to save. The numbers drawn are the same."""
    for node in builder.graph.find_nodes(op="call_function", target=aten.bernoulli.p):
        value = tensor_of(node)
        if value.device.type == "cpu" and value.is_floating_point() and is_contiguous(value):
            with builder.before(node):
                empty = builder.call(aten.empty.memory_format, value.shape, dtype=torch.bool, device=value.device)
                if checkpoint_of(node):
                    mask = _repeatable_mask(builder, tensor_of(empty), node.args[1])
                else:
                    mask = builder.call(aten.bernoulli.p, empty, node.args[1])
                supersede(node, builder.call(aten._to_copy.default, mask, dtype=value.dtype))
            builder.graph.erase_node(node)


def _repeatable_mask(builder: GraphBuilder, mask: Tensor, probability: float) -> Node:
    """Draw a mask from a copy of the generator's state, which is then all that a checkpoint need save."""
    with real_tensors():
        length = len(torch.get_rng_state())
    state = builder.add(draw_mask, (mask.shape, probability), {}, torch.empty(length, dtype=torch.uint8, device="cpu"))
    meta(state)["effect"] = True
    return builder.add(mask_from, (state, mask.shape, probability), {}, mask)
