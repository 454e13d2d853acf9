"""Finds the products of a model that was quantized before it was compiled, and gives them to the integer kernels.

Such a model spells them with plain operators, as `x @ ((codes - zeros) * scales).T`. Its own codes, scales and zero
points are kept, so only the rounding of sums changes. `_int_mm` and `_weight_int8pack_mm` are lowered as they are.

An infinity that is taken out of a sum gives another result than it does inside. So it fails a check, and eager runs.
"""

from __future__ import annotations

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.geometry import equal, is_contiguous, same_sizes
from firesteel.graph.optimize.freezing import are_constant, evaluate, fold_constants
from firesteel.graph.optimize.rewrite import NewCall, RuleSet, build, replace
from firesteel.graph.optimize.simplify import eliminate_dead_code
from firesteel.runtime.ops.quantized import dequantize, fewest_bits, is_all_zero, quantized_mm
from firesteel.support.fx_nodes import args_of, is_backward, is_tensor, operand, tensor_of
from firesteel.torch_api.dispatch_modes import real_tensors
from firesteel.torch_api.packed_weights import nibble_layout, unpack_nibbles

aten = torch.ops.aten
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
BYTES = (torch.int8, torch.uint8)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)

products = RuleSet()


def find_quantized_products(builder: GraphBuilder) -> None:
    count = len(builder.graph.nodes)
    products.apply(builder)
    if len(builder.graph.nodes) != count:
        eliminate_dead_code(builder)


class Dequantized(NamedTuple):
    """A matrix that is `(codes - zeros) * scales`, where each scale serves `group` neighbours in a row."""

    codes: Node
    scales: Node | None
    zeros: Node | None
    group: int

    def operands(self, rows: int, depth: int) -> tuple[NewCall, NewCall | None, NewCall | None]:
        """Return the codes, scales and zeros as `quantized_mm` takes them."""
        blocks = [*tensor_of(self.codes).shape[:-1], 1]

        def per_group(factor: Tensor) -> Tensor:
            return factor.expand(blocks).reshape(rows, depth // self.group).float()

        scales, zeros = (NewCall(per_group, node) if node else None for node in (self.scales, self.zeros))
        return NewCall(Tensor.reshape, self.codes, [rows, depth]), scales, zeros


def _dequantized(matrix: Node) -> Dequantized | None:
    depth = tensor_of(matrix).shape[-1]
    node, scales, zeros = matrix, None, None
    while node.target in _RESHAPES:
        node = operand(node)
    blocks = tensor_of(node).shape
    if not blocks or type(depth) is not int or type(blocks[-1]) is not int or not depth or depth % blocks[-1]:
        return None
    if node.target is aten.mul.Tensor and _is_per_block(node):
        node, scales = operand(node), operand(node, 1)
        if node.target is aten.sub.Tensor and _is_per_block(node):
            node, zeros = operand(node), operand(node, 1)
    if node.target is not aten._to_copy.default or tensor_of(node).dtype is not tensor_of(matrix).dtype:
        return None
    codes = tensor_of(operand(node))
    is_usable = codes.dtype in BYTES and codes.device.type == "cpu" and same_sizes(codes.shape, blocks)
    return Dequantized(operand(node), scales, zeros, blocks[-1]) if is_usable else None


def _is_per_block(node: Node) -> bool:
    """Tell whether the second operand is the same all along the last axis of the first."""
    if node.kwargs or not all(map(is_tensor, node.args)):
        return False
    factor = tensor_of(operand(node, 1))
    return factor.dtype is not torch.float64 and (not factor.dim() or equal(factor.shape[-1], 1))


def _weight(right: Node) -> Dequantized | None:
    """Match the right operand of a product. The transposition may come after the cast, or before it."""
    if right.target is aten.t.default:
        found = _dequantized(operand(right))
    elif right.target is aten._to_copy.default and operand(right).target is aten.t.default:
        codes = operand(operand(right))
        found = Dequantized(codes, None, None, tensor_of(right).shape[0])
    else:
        return None
    codes_fake = found and tensor_of(found.codes)
    is_usable = codes_fake is not None and codes_fake.dtype is torch.int8 and codes_fake.device.type == "cpu"
    return found if is_usable and all(type(size) is int and size for size in tensor_of(right).shape) else None


def _finite(values: Tensor) -> Tensor:
    aten._assert_async(values.isfinite().all())
    return values


@products(aten.mm.default, aten.addmm.default)
def multiply_by_codes(node: Node) -> NewCall | None:
    """The weight is never dequantized in memory, and neither is an input that is made of codes too."""
    *bias, left, right = args_of(node)
    result = tensor_of(node)
    if node.kwargs or result.dtype not in FLOATS or result.device.type != "cpu" or not (weight := _weight(right)):
        return None
    if is_backward(node):  # which could not be run again
        return None
    rows, (depth, columns) = result.shape[0], tensor_of(right).shape
    codes, scales, zeros = weight.operands(columns, depth)
    ones = NewCall(aten.full.default, [columns, 1], 1.0, dtype=torch.float32, device=result.device)
    if (activations := _dequantized(left)) and activations.scales and activations.group == depth:
        x, x_scales, x_zeros = activations.operands(rows, depth)
        x_scales = NewCall(_finite, x_scales)
    else:
        x, x_scales, x_zeros = NewCall(Tensor.float, left), None, None
    product = NewCall(quantized_mm, x, x_scales, codes, scales or ones, bits=8, x_zeros=x_zeros, zeros=zeros)
    return NewCall(lambda product, *bias: sum(bias, product).to(result.dtype), product, *bias)


@products(aten._weight_int4pack_mm_for_cpu.default)
def multiply_by_nibbles(node: Node) -> NewCall | None:
    """A weight here is `codes * scales + offsets`. The offsets need only the sum of each group of the input."""
    x, packed, group, pairs = args_of(node)
    with real_tensors():
        layout = nibble_layout()
    (columns, half_depth), result = tensor_of(packed).shape, tensor_of(node)
    if layout is None or not all(type(size) is int and size for size in (columns, half_depth, group)):
        return None
    if not is_contiguous(tensor_of(packed)) or not same_sizes(
        tensor_of(pairs).shape, [2 * half_depth // group, columns, 2]
    ):
        return None
    rows = NewCall(Tensor.float, x)
    scales = NewCall(lambda pairs: pairs[..., 0].t().float().contiguous(), pairs)
    product = NewCall(quantized_mm, rows, None, NewCall(unpack_nibbles, packed, layout), scales, bits=4)

    def with_offsets(product: Tensor, x: Tensor, pairs: Tensor) -> Tensor:
        sums = _finite(x.float().unflatten(1, (2 * half_depth // group, group)).sum(2))
        return (product + sums @ pairs[..., 1].float().contiguous()).to(result.dtype)

    return NewCall(with_offsets, product, x, pairs)


@products(aten.sub.Tensor)
def drop_unsigned_shift(node: Node) -> NewCall | None:
    """`(x + 128) @ w - 128 * w.sum(0)` is `x @ w`. It is how programs meet instructions that want unsigned bytes."""
    match node.args:
        case (
            Node(target=aten._int_mm.default, args=(Node(target=aten._to_copy.default) as unsigned, weight)),
            Node(target=aten.mul.Tensor, args=(Node(target=aten.sum.dim_IntList, args=(summed, [0], *_)) as sums, 128)),
        ) if summed is weight and not node.kwargs:
            match operand(unsigned):
                case Node(target=aten.add.Tensor, args=(Node(target=aten._to_copy.default) as wide, 128)) as shifted:
                    dtypes = [tensor_of(each).dtype for each in (operand(wide), wide, unsigned, sums, node)]
                    if (
                        dtypes == [torch.int8, torch.int32, torch.uint8, torch.int32, torch.int32]
                        and not shifted.kwargs
                    ):
                        return NewCall(aten._int_mm.default, operand(wide), weight)
    return None


def specialize_frozen_products(builder: GraphBuilder) -> None:
    """Use what only a weight's values tell: that its codes fit in 4 bits, that it has no zero points, and its sums."""
    candidates = builder.graph.find_nodes(op="call_function", target=quantized_mm)
    frozen = [node for node in candidates if are_constant(*args_of(node)[2:], cast(Any, node.kwargs.get("zeros")))]
    for node in frozen:
        x, x_scales, codes, scales = args_of(node)
        zeros: Any = node.kwargs.get("zeros")
        if zeros and evaluate(builder, is_all_zero, zeros):
            zeros = None
        bits = evaluate(builder, fewest_bits, codes)
        product = NewCall(quantized_mm, x, x_scales, codes, scales, bits=bits, zeros=zeros)
        if x_zeros := node.kwargs.get("x_zeros"):
            product = NewCall(_less_zero_points, product, x_scales, x_zeros, codes, scales, zeros)
        replace(builder, node, build(builder, node, product))
    if frozen:
        eliminate_dead_code(builder)
        fold_constants(builder)


def _less_zero_points(product: Tensor, x_scales: Tensor, x_zeros: Tensor, *weight: Any) -> Tensor:
    return product - (x_scales * x_zeros) * dequantize(*weight).sum(1)
