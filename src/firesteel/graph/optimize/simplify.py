"""Rewrites of one node that make any graph simpler. They are exact, but for the order of sums in a GEMM."""

from __future__ import annotations

import torch
from torch.fx import Node

from firesteel.graph.geometry import Size, same_sizes, same_strides, same_type
from firesteel.graph.nodes import named_arguments
from firesteel.graph.optimize.rewrite import NewCall, RuleSet
from firesteel.support.fx_nodes import args_of, is_tensor, operand, target_of, tensor_of
from firesteel.torch_api.symbolic import depends_on_data

aten = torch.ops.aten
simplifications = RuleSet()

_IMPLIED_FILLS = {
    aten.zeros_like.default: 0,
    aten.ones_like.default: 1,
    aten.new_zeros.default: 0,
    aten.new_ones.default: 1,
    aten.zero.default: 0,
}


@simplifications(*_IMPLIED_FILLS, aten.full_like.default, aten.fill.Scalar, aten.new_full.default)
def fill_without_operand(node: Node) -> NewCall:
    """These read only the shape of their operand, so it need be neither computed nor saved."""
    value = tensor_of(node)
    fill = _IMPLIED_FILLS.get(node.target, node.args[-1])
    return NewCall(aten.full.default, list(value.shape), fill, dtype=value.dtype, device=value.device)


@simplifications(aten.empty_like.default, aten.new_empty.default, aten.new_empty_strided.default)
def allocate_without_operand(node: Node) -> NewCall:
    value = tensor_of(node)
    return NewCall(
        aten.empty_strided.default, value.shape, list(value.stride()), dtype=value.dtype, device=value.device
    )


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
    if tensor_of(node).is_complex() or any(type(size) is not int and depends_on_data(size) for size in sizes):
        return None
    batch, m, k, n = sizes

    def matrix(tensor: NewCall | Node, shape: list[Size]) -> NewCall:
        return NewCall(
            aten.view.default, NewCall(aten.clone.default, tensor, memory_format=torch.contiguous_format), shape
        )

    rows = matrix(NewCall(aten.transpose.int, left, 0, 1), [m, batch * k])
    return NewCall(aten.addmm.default, bias, rows, matrix(right, [batch * k, n]), **node.kwargs)


@simplifications(aten._addmm_activation.default)
def split_activation_from_gemm(node: Node) -> NewCall | None:
    """Fusion makes it an epilogue again. A GPU's own kernel approximates the GELU, so that one stays."""
    scales = dict(node.kwargs)
    use_gelu = scales.pop("use_gelu", False)
    if tensor_of(node).is_complex() or (use_gelu and tensor_of(node).device.type != "cpu"):
        return None
    return NewCall(
        aten.gelu.default if use_gelu else aten.relu.default, NewCall(aten.addmm.default, *node.args, **scales)
    )
