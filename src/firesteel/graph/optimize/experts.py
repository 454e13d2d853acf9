"""Brings the ways to write a mixture of experts to one operator, `expert_mm`, which quantizing also starts from.

It runs on the joint graph, so that training saves no gathered weights.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import equal, is_contiguous, same_sizes
from firesteel.graph.nodes import is_view, named_arguments, op_name, storage_owner
from firesteel.graph.optimize.grouped_kernels import is_grouped_mm
from firesteel.graph.optimize.layers import REARRANGING, is_swapped
from firesteel.graph.optimize.rewrite import NewCall, build, replace
from firesteel.runtime.ops.experts import expert_mm
from firesteel.support.fx_nodes import args_of, is_backward, is_tensor, operand, tensor_of
from firesteel.torch_api import operators
from firesteel.torch_api.symbolic import statically_known_true, unbacked_scalars

aten = torch.ops.aten
_INDICES = torch.int32, torch.int64
LEAST_WEIGHTS = 512  # of an expert. Smaller gathered matrices make a reduction, which fuses with its neighbours
MAX_UNSORTED_ROWS = 16  # more are sorted by expert, so that each matrix is read once


def find_experts(builder: GraphBuilder) -> None:
    for node in list(builder.graph.nodes):
        if node.op != "call_function" or not node.users or not is_tensor(node):
            continue
        result = tensor_of(node)
        rule = _RULES.get(op_name(node))
        if rule and result.device.type == "cpu" and result.is_floating_point() and not unbacked_scalars(result):
            if (call := rule(builder, node)) is not None:
                operands = node.all_input_nodes
                replace(builder, node, build(builder, node, call))
                _drop(builder, operands)


def _drop(builder: GraphBuilder, nodes: list[Node]) -> None:
    """A gather could fail, and so would outlive its readers. But the product now checks its index."""
    for node in nodes:
        if not node.users and (is_view(node) or op_name(node) in ("index", "index_select")):
            operands = node.all_input_nodes
            builder.graph.erase_node(node)
            _drop(builder, operands[: is_view(node)])


# Groups of rows that end at offsets


def _by_offsets(x: Tensor, offsets: Tensor) -> Tensor:
    """Each row's expert. Rows past the last offset go to the last one. Offsets that do not ascend name none."""
    rows, ends = x.shape[0], offsets.long()
    are_valid = (ends >= torch.nn.functional.pad(ends[:-1], (1, 0))).all() & (ends[-1] <= rows)
    return (torch.arange(rows, device="cpu")[:, None] >= ends[:-1]).sum(1).where(are_valid, -1)


def _zeros_past(rows: Tensor, offsets: Tensor) -> Tensor:
    return rows.where(torch.arange(rows.shape[0], device="cpu")[:, None] < offsets[-1], 0)


def _has_elements(*nodes: Node) -> bool:
    return all(statically_known_true(size > 0) for node in nodes for size in tensor_of(node).shape)


def _from_grouped_mm(builder: GraphBuilder, node: Node) -> NewCall | None:
    """Groups along the sum, as in the weights' gradient, have a lowering of their own."""
    left, right, offsets = operand(node), operand(node, 1), named_arguments(node)["offs"]
    if tensor_of(left).dtype != tensor_of(right).dtype or not _has_elements(left, right):
        return None
    transposed = lambda each: NewCall(aten.transpose.int, each, -1, -2)
    match tensor_of(left).ndim, tensor_of(right).ndim:
        case 3, 3:
            return NewCall(aten.bmm.default, left, right)
        case 2, 3:
            return NewCall(expert_mm, left, right, NewCall(_by_offsets, left, offsets))
        case 3, 2:
            experts = NewCall(_by_offsets, transposed(right), offsets)
            return transposed(NewCall(expert_mm, transposed(right), transposed(left), experts))
    return None


def _from_custom_operator(builder: GraphBuilder, node: Node) -> NewCall | None:
    """Capture has guarded on the kernel's code, and keeps no operator in the graph that autograd would record."""
    if not isinstance(op := node.target, operators.Operator) or (kernel := operators.python_kernel(op)) is None:
        return None
    if len(node.args) != 3 or node.kwargs or not all(map(is_tensor, node.args)):
        return None
    x, weight, offsets = args_of(node)
    rows, stack, ends, result = map(tensor_of, (x, weight, offsets, node))
    if (rows.ndim, stack.ndim) != (2, 3) or not rows.dtype == stack.dtype == result.dtype or ends.dtype not in _INDICES:
        return None
    if not _has_elements(x, weight) or not all(type(size) is int for size in stack.shape):
        return None
    count, depth, outputs = stack.shape
    fits = same_sizes([*rows.shape, *ends.shape, *result.shape], [rows.shape[0], depth, count, rows.shape[0], outputs])
    if not fits or not is_grouped_mm(kernel, tuple(stack.shape), stack.dtype):
        return None
    return NewCall(_zeros_past, NewCall(expert_mm, x, weight, NewCall(_by_offsets, x, offsets)), offsets)


# A batch of matrices that an index has gathered


def _by_index(x: Tensor, index: Tensor, wrap_at: int) -> tuple[Tensor, Tensor]:
    """The rows of a batch of matrices, and the expert of each."""
    experts = index.reshape(-1, 1).long().expand(x.shape[:2]).flatten()
    return x.flatten(0, 1), experts.where(experts >= 0, experts + wrap_at) if wrap_at else experts


def _sorted(x: Tensor, experts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows and their experts in order, and where each row has gone."""
    experts, order = experts.sort(stable=True)
    return x.index_select(0, order), experts, order.argsort(stable=True)


def _from_gathered(builder: GraphBuilder, node: Node) -> NewCall | None:
    *biases, left, right = args_of(node)
    is_on_the_left = _gathered(right) is None
    matrices, x = (left, right) if is_on_the_left else (right, left)
    if node.kwargs or (found := _gathered(matrices)) is None or not _has_elements(x, node):
        return None
    gather, index, swapped = found
    stack = operand(gather)
    if is_backward(node) and not is_backward(gather):  # eager's gathered copy does not see later writes through `.data`
        stack, index = (build(builder, gather, NewCall(aten.clone.default, each)) for each in (stack, index))
    emit = lambda *call: build(builder, node, NewCall(*call))
    transposed = lambda each, is_needed: emit(aten.transpose.int, each, -1, -2) if is_needed else each
    x, stack = transposed(x, is_on_the_left), transposed(stack, swapped != is_on_the_left)
    rows, experts = emit(_by_index, x, index, tensor_of(stack).shape[0] if op_name(gather) == "index" else 0)
    if statically_known_true(tensor_of(rows).shape[0] <= MAX_UNSORTED_ROWS):
        product = emit(expert_mm, rows, stack, experts)
    else:
        rows, experts, places = emit(_sorted, rows, experts)
        product = emit(aten.index_select.default, emit(expert_mm, rows, stack, experts), 0, places)
    result = NewCall(aten.view.default, product, [*tensor_of(x).shape[:2], tensor_of(stack).shape[2]])
    result = NewCall(aten.transpose.int, result, -1, -2) if is_on_the_left else result
    return NewCall(aten.add.Tensor, result, *biases) if biases else result


def _gathered(matrices: Node) -> tuple[Node, Node, bool] | None:
    """The gather that these are all of, its index, and whether they are its matrices transposed.

    The stack must be in memory already, since otherwise fusion computes only the matrices that are taken.
    """
    gather = matrices
    while op_name(gather) in REARRANGING:
        if op_name(gather) == "view" and tensor_of(gather).ndim < 3:
            return None
        gather = operand(gather)
    if (name := op_name(gather)) not in ("index", "index_select"):
        return None
    stack, *rest = args_of(gather)
    axis, (index, *others) = (0, rest[0]) if name == "index" else (rest[0], rest[1:])
    seen, taken, sizes = tensor_of(matrices), tensor_of(gather), tensor_of(stack).shape
    if axis != 0 or others or not is_tensor(index) or tensor_of(index).dtype not in _INDICES:
        return None
    if not _is_stack(tensor_of(stack)):
        return None
    is_in_order = tensor_of(index).ndim < 2 or is_contiguous(taken)
    steps_by_one = equal(seen.shape[0], 1) or equal(seen.stride(0), sizes[1] * sizes[2])
    is_whole = steps_by_one and equal(tensor_of(index).numel(), seen.shape[0])
    if storage_owner(stack).op == "call_function" or not (is_in_order and is_whole):
        return None
    return None if (swapped := is_swapped(seen, taken)) is None else (gather, index, swapped)


# The gradient of such a gather


def _sorted_by_offsets(left: Tensor, right: Tensor, index: Tensor, count: int, wrap_at: int) -> tuple[Tensor, ...]:
    """The operands of the `grouped_mm` that sums, for each expert, the products `left @ right` that name it."""
    (left, experts), right = _by_index(left.mT, index, wrap_at), right.flatten(0, 1)
    experts, order = experts.sort(stable=True)
    sizes = experts.new_zeros(count).index_add(0, experts, torch.ones_like(experts))
    return left.index_select(0, order).T, right.index_select(0, order), sizes.cumsum(0, dtype=torch.int32)


def _from_scattered(builder: GraphBuilder, node: Node) -> NewCall | None:
    """Adding a batch of products into a stack is a GEMM for each expert, which needs no room for the batch."""
    given, total = named_arguments(node), tensor_of(node)
    if is_put := op_name(node) == "index_put":
        (index, *others), values, is_plain = given["indices"], given["values"], given["accumulate"]
    else:
        index, others, values, is_plain = given["index"], [], given["source"], (given["dim"], given["alpha"]) == (0, 1)
    product = values
    while op_name(product) in REARRANGING and tensor_of(product).ndim == 3:
        product = operand(product)
    if others or not is_plain or op_name(product) != "bmm" or not is_tensor(index) or not _is_stack(total):
        return None
    seen, made, places = map(tensor_of, (values, product, index))
    is_whole = same_sizes(seen.shape, [*places.shape, *total.shape[1:]]) and equal(seen.stride(0), made.stride(0))
    if places.dtype not in _INDICES or not is_whole or not equal(seen.shape[0], made.shape[0]):
        return None
    grain = 16 // total.element_size()  # ATen's operator wants rows of whole 16 bytes, and has no float64
    if (swapped := is_swapped(seen, made)) is None or grain < 4 or any(size % grain for size in total.shape[1:]):
        return None
    left, right = args_of(product)
    if not _has_elements(left, right):
        return None
    if swapped:
        left, right = (NewCall(aten.transpose.int, each, 1, 2) for each in (right, left))
    count = total.shape[0]
    sums = NewCall(_sorted_by_offsets, left, right, index, count, count if is_put else 0)
    return NewCall(aten.add.Tensor, operand(node), NewCall(aten._grouped_mm.default, *build(builder, node, sums)))


def _is_stack(tensor: Tensor) -> bool:
    is_static = tensor.ndim == 3 and all(type(size) is int for size in tensor.shape)
    return is_static and tensor.shape[0] > 0 and tensor.shape[1] * tensor.shape[2] >= LEAST_WEIGHTS


_RULES = {"_grouped_mm": _from_grouped_mm, "": _from_custom_operator}
_RULES |= dict.fromkeys(["bmm", "baddbmm"], _from_gathered) | dict.fromkeys(["index_put", "index_add"], _from_scattered)
