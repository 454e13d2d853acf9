"""Passes that make any graph simpler: dead code elimination, CSE, cheaper scalars and masks, and peephole rules.

They are exact, but for the order of sums in a GEMM.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import Size, is_contiguous, same_sizes, same_strides, same_type
from firesteel.graph.nodes import can_fail, is_pointwise, is_view, named_arguments, op_name, storage_owner
from firesteel.graph.optimize.rewrite import NewCall, RuleSet, build, replace, supersede
from firesteel.options import DTYPES
from firesteel.runtime.ops.functional import draw_mask, mask_from, updated
from firesteel.support.fx_nodes import (
    Arguments,
    args_of,
    checkpoint_of,
    defines_symbol,
    has_effect,
    is_backward,
    is_tensor,
    meta,
    operand,
    target_of,
    tensor_of,
    value_of,
)
from firesteel.torch_api import aten_properties
from firesteel.torch_api.dispatch_modes import real_tensors
from firesteel.torch_api.symbolic import unbacked_scalars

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
    name = args_of(user)[3].__name__.partition(".")[0].removesuffix("_") if user.target is updated else op_name(user)
    if name in aten_properties.FILLS:  # ATen checks on the host that a number of another type fits
        return result.dtype == dtype
    return name in aten_properties.COPIES or (is_pointwise(user) and (result.itemsize != 2 or result.dtype == dtype))


def shrink_dropout_masks(builder: GraphBuilder) -> None:
    """Draw each mask as bools, which are cheaper to save. The numbers drawn are the same."""
    for node in builder.graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        _expand_native_dropout(builder, node)
    for node in builder.graph.find_nodes(op="call_function", target=aten.bernoulli.p):
        value = tensor_of(node)
        if value.device.type == "cpu" and value.is_floating_point() and is_contiguous(value):
            with builder.before(node):
                mask = _bool_mask(builder, node, value, node.args[1], node.kwargs)
                supersede(node, cast := builder.call(aten._to_copy.default, mask, dtype=value.dtype))
                meta(cast)["arguments"] = Arguments.of(cast)  # fused attention reads the bools themselves
            builder.graph.erase_node(node)


def _expand_native_dropout(builder: GraphBuilder, node: Node) -> None:
    """With symbolic sizes, torch traces this inside attention, in the place of the steps that the CPU takes."""
    source, rate, is_training = args_of(node)
    value = tensor_of(source)
    is_plain = value.device.type == "cpu" and value.is_floating_point() and is_contiguous(value)
    if not (is_plain and is_training and type(rate) is float and 0 < rate < 1):
        return
    with builder.before(node):
        mask = _bool_mask(builder, node, value, 1 - rate, {})
        cast = builder.call(aten._to_copy.default, mask, dtype=value.dtype)
        noise = builder.call(aten.div.Scalar, cast, 1 - rate)
        result = builder.call(aten.mul.Tensor, source, noise)
    for step in (cast, noise, result):
        meta(step)["arguments"] = Arguments.of(step)
    replace(builder, node, (result, mask))
    for user in list(mask.users):
        if user.target is aten.native_dropout_backward.default and user.args[2] == 1 / (1 - rate):
            replace(builder, user, build(builder, user, NewCall(aten.mul.Tensor, user.args[0], noise)))


def _bool_mask(builder: GraphBuilder, draw: Node, like: Tensor, probability: Any, settings: Mapping[str, Any]) -> Node:
    empty = builder.call(aten.empty.memory_format, like.shape, dtype=torch.bool, device=like.device)
    if checkpoint_of(draw):  # which draws from no explicit generator
        return _repeatable_mask(builder, tensor_of(empty), probability)
    return builder.call(aten.bernoulli.p, empty, probability, **settings)


def _repeatable_mask(builder: GraphBuilder, mask: Tensor, probability: float) -> Node:
    """Draw a mask from a copy of the generator's state, which is then all that a checkpoint need save."""
    with real_tensors():
        length = len(torch.get_rng_state())
    state = builder.add(draw_mask, (mask.shape, probability), {}, torch.empty(length, dtype=torch.uint8, device="cpu"))
    meta(state)["effect"] = True
    return builder.add(mask_from, (state, mask.shape, probability), {}, mask)


# Rewrites of one node


simplifications = RuleSet()

_IMPLIED_FILLS = dict.fromkeys([aten.zeros_like.default, aten.new_zeros.default, aten.zero.default], 0)
_IMPLIED_FILLS |= dict.fromkeys([aten.ones_like.default, aten.new_ones.default], 1)


@simplifications(*_IMPLIED_FILLS, aten.full_like.default, aten.fill.Scalar, aten.new_full.default)
def fill_without_operand(node: Node) -> NewCall:
    """These read only the shape of their operand, so it need be neither computed nor saved."""
    value = tensor_of(node)
    fill = _IMPLIED_FILLS.get(node.target, node.args[-1])
    return NewCall(aten.full.default, list(value.shape), fill, dtype=value.dtype, device=value.device)


@simplifications(aten.empty_like.default, aten.new_empty.default, aten.new_empty_strided.default)
def allocate_without_operand(node: Node) -> NewCall:
    value = tensor_of(node)
    return NewCall(aten.empty_strided.default, value.shape, [*value.stride()], dtype=value.dtype, device=value.device)


@simplifications(aten.fill.Tensor)
def fill_by_copy(node: Node) -> NewCall:
    return NewCall(aten.copy.default, allocate_without_operand(node), node.args[1])


@simplifications(aten.clone.default, aten._to_copy.default)
def drop_plain_copy(node: Node) -> Node | None:
    """Nothing is written here, so a copy with the same type and strides is its source."""
    source = operand(node)
    is_same = same_type(tensor_of(node), tensor_of(source)) and same_strides(tensor_of(node), tensor_of(source))
    return source if is_same and not node.kwargs.get("pin_memory") else None


@simplifications(aten.view.default, aten.expand.default, aten.slice.Tensor)
def drop_whole_view(node: Node) -> Node | None:
    """A view of these kinds that keeps the shape keeps each element in its place."""
    source = operand(node)
    return source if same_sizes(tensor_of(node).shape, tensor_of(source).shape) else None


@simplifications(aten.view.default)
def merge_views(node: Node) -> NewCall | None:
    """Two reshapes are one."""
    inner = operand(node)
    return NewCall(target_of(node), inner.args[0], node.args[1]) if inner.target is aten.view.default else None


@simplifications(aten.t.default)
def drop_double_transpose(node: Node) -> Node | None:
    inner = operand(node)
    return operand(inner) if inner.target is aten.t.default else None


@simplifications(aten.slice_scatter.default)
def drop_overwritten_base(node: Node) -> Node | None:
    """A slice that is as large as the whole replaces the whole."""
    part = operand(node, 1)
    return part if same_type(tensor_of(node), tensor_of(part)) else None


@simplifications(aten.slice_scatter.default, aten.select_scatter.default)
def drop_redundant_scatter(node: Node) -> Node | None:
    """`x[i] += y` ends by storing `x[i]` where it already is."""
    base, part, *where = args_of(node)
    view = aten.slice.Tensor if node.target is aten.slice_scatter.default else aten.select.int
    return base if part.target is view and part.args == (base, *where) else None


@simplifications(aten.native_batch_norm_backward.default)
def ignore_running_statistics(node: Node) -> NewCall | None:
    """In training the gradient does not depend on them, so their new values need not be saved."""
    named = named_arguments(node)
    if not named["train"] or not is_tensor(named["running_mean"]):
        return None
    return NewCall(target_of(node), *(named | {"running_mean": None, "running_var": None}).values())


# For each factorization: its flag for the vectors, and the position of the values among its results.
_FACTORIZATIONS = {aten._linalg_svd.default: ("compute_uv", 1), aten._linalg_eigh.default: ("compute_v", 0)}


@simplifications(*_FACTORIZATIONS)
def skip_unread_vectors(node: Node) -> NewCall | None:
    """`svdvals` and `eigvalsh` ask for them only while they are recorded, and LAPACK then takes another method."""
    flag, values = _FACTORIZATIONS[node.target]
    named = named_arguments(node)
    if not named[flag] or any(item.args[1] != values for item in node.users):
        return None
    matrices = named.pop("A")
    return NewCall(lambda each: target_of(node)(each, **named | {flag: False}), matrices)


# Operators that have no lowering, in terms of ones that do


@simplifications(aten.addbmm.default)
def merge_batch_into_gemm(node: Node) -> NewCall | None:
    """A sum of GEMMs over a batch is one GEMM with a longer K."""
    bias, left, right = args_of(node)
    sizes = (*tensor_of(left).shape, tensor_of(right).shape[2])
    if tensor_of(node).is_complex() or unbacked_scalars(sizes):
        return None
    batch, m, k, n = sizes

    def matrix(tensor: NewCall | Node, shape: list[Size]) -> NewCall:
        dense = NewCall(aten.clone.default, tensor, memory_format=torch.contiguous_format)
        return NewCall(aten.view.default, dense, shape)

    rows = matrix(NewCall(aten.transpose.int, left, 0, 1), [m, batch * k])
    return NewCall(aten.addmm.default, bias, rows, matrix(right, [batch * k, n]), **node.kwargs)


@simplifications(aten._addmm_activation.default)
def split_activation_from_gemm(node: Node) -> NewCall | None:
    """Fusion makes it an epilogue again. A GPU's own kernel approximates the GELU, so that one stays."""
    scales = dict(node.kwargs)
    use_gelu = scales.pop("use_gelu", False)
    if tensor_of(node).is_complex() or (use_gelu and tensor_of(node).device.type != "cpu"):
        return None
    activation = aten.gelu.default if use_gelu else aten.relu.default
    return NewCall(activation, NewCall(aten.addmm.default, *node.args, **scales))
