"""Writes a layer in its quantized form: codes for its input and its weight, their product, and the bias."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, float32
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder, ancestors
from firesteel.graph.geometry import same_sizes
from firesteel.graph.nodes import is_view, op_name, storage_owner
from firesteel.graph.optimize.layers import Convolution, Layer, Linear, Lookup, label_of
from firesteel.graph.optimize.rewrite import NewCall, build, replace
from firesteel.runtime.ops import rounding
from firesteel.runtime.ops.quantized import (
    LARGEST_CODE,
    hadamard,
    quantize_rows,
    quantized_convolution,
    quantized_mm,
    scale_for,
)
from firesteel.support.fx_nodes import args_of, is_tensor, meta, operand, tensor_of

aten = torch.ops.aten
WORD = 4  # codes, which an integer instruction multiplies at once
_KEEP_THE_SIGN = frozenset(
    "_adaptive_avg_pool2d _to_copy avg_pool2d avg_pool3d clone max_pool2d_with_indices max_pool3d_with_indices "
    "upsample_nearest2d".split()
)


def takes_patches(layer: Convolution) -> bool:
    """Tell whether a convolution becomes a linear layer on patches, which gives each position a scale of its own.

    That is free for a window of one pixel. In a sequence, it keeps a step apart from distant ones and from padding.
    """
    window = tensor_of(layer.weight).shape[2:]
    return layer.settings["groups"] == 1 and (len(window) == 1 or math.prod(window) == 1)


def matrix_sizes(layer: Layer) -> tuple[int, int]:
    """Return a layer's outputs, and the depth of each."""
    sizes = tensor_of(layer.weight).shape
    if isinstance(layer, Linear):
        return (sizes[-1], sizes[-2]) if layer.is_transposed else (sizes[-2], sizes[-1])
    return sizes[0], math.prod(sizes[1:])


def weight_key(layer: Layer) -> tuple[Node, Hashable]:
    """Return what is equal for layers with one weight, such as an embedding and the head that is tied to it."""
    weight = tensor_of(layer.weight)
    axes = list(zip(weight.shape, weight.stride()))
    if isinstance(layer, Linear) and layer.is_transposed:
        axes[-2:] = axes[-1], axes[-2]
    groups = layer.settings["groups"] if isinstance(layer, Convolution) else None
    return storage_owner(layer.weight), (weight.storage_offset(), tuple(axes), groups)


class Rewriter:
    """Takes the layers in the graph's order. A weight that several of them share is quantized once."""

    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder
        self._shared: dict[Hashable, Any] = {}
        self._place: Node  # the first layer of the family at hand

    def rewrite(self, family: Sequence[Layer], bits: Sequence[int], *, in_groups: bool) -> None:
        """Replace layers with one input. It gets a scale for each row, or `in_groups`, for each block."""
        first = family[0]
        x = self._current(first.x)
        self._place = first.node
        with self.builder.before(first.node):
            if isinstance(first, Lookup):
                results = [self._look_up(first, x)]
            elif isinstance(first, Convolution) and not takes_patches(first):
                results = [self._convolve(first, x)]
            elif isinstance(first, Convolution):
                results = [self._convolve_patches(first, x, bits)]
            else:
                results = self._linear([each for each in family if isinstance(each, Linear)], x, bits, in_groups)
        for layer, result in zip(family, results, strict=True):
            operands = layer.node.all_input_nodes
            replace(self.builder, layer.node, result)
            self._drop(operands)

    def _current(self, node: Any) -> Any:
        """An operand may have been a layer itself."""
        return meta(node).get("replaced_by", node) if isinstance(node, Node) else node

    def _drop(self, nodes: Sequence[Node]) -> None:
        """Erase the float weight's readers. A choice of one expert could fail, but the product now checks the index."""
        for node in nodes:
            if not node.users and is_view(node):
                operands = node.all_input_nodes
                self.builder.graph.erase_node(node)
                self._drop(operands)

    def _record(self, function: Any, *args: Any) -> Any:
        """Add the ATen calls that a function of tensors makes."""
        return build(self.builder, self._place, NewCall(function, *args))

    def _pair(self, function: Any, *args: Any, **kwargs: Any) -> tuple[Node, Node]:
        both = self.builder.call(function, *args, **kwargs)
        return self.builder.item(both, 0), self.builder.item(both, 1)

    def _as(self, node: Node, dtype: torch.dtype) -> Node:
        return node if tensor_of(node).dtype is dtype else self.builder.call(aten._to_copy.default, node, dtype=dtype)

    # Weights

    def weight_of(self, layer: Layer) -> Node:
        """Return the weight as `rounding` takes it: a matrix's depth comes last, with a patch's channels innermost."""
        b, weight = self.builder, layer.weight
        if isinstance(layer, Linear) and layer.is_transposed:
            return b.call(aten.transpose.int, weight, -1, -2)
        if isinstance(layer, Convolution) and takes_patches(layer):
            order = [0, *range(2, tensor_of(weight).ndim), 1]
            return b.reshape(b.call(aten.permute.default, weight, order), matrix_sizes(layer))
        return weight

    def _hoist(self, constant: Node) -> Node:
        """Move a later sibling's constant up to where the family is computed."""
        for node in ancestors([constant]):
            if node > self._place:
                self._place.prepend(node)
        return constant

    def _matrices(
        self, family: Sequence[Layer], bits: Sequence[int], gain: Node | None = None
    ) -> tuple[Node, dict[int, tuple[Node, Node]]]:
        """Return the input's factors, and for each number of bits, the codes and the scales of all such layers."""
        b = self.builder
        if (key := (*map(weight_key, family), *bits)) not in self._shared:  # the first gain serves any later use
            for layer in family:
                self._hoist(layer.weight)
            weights = list(map(self.weight_of, family))
            factors = b.call(rounding.input_factors, *weights, gain=gain)
            alike = {n: [weight for weight, own in zip(weights, bits) if own == n] for n in dict.fromkeys(bits)}
            pairs = {n: self._pair(rounding.quantize_matrices, each, factors, bits=n) for n, each in alike.items()}
            self._shared[key] = factors, pairs
        return self._shared[key]

    # Linear layers

    def _products(
        self, family: Sequence[Layer], x: Node, bits: Sequence[int], in_groups: bool, experts: Node | None = None
    ) -> dict[int, Node]:
        """Multiply the rows of `x` by all the layers that have the same number of bits at once."""
        b = self.builder
        gain, shift = _norm_of(x)
        factors, matrices = self._matrices(family, bits, gain)
        rows, depth = tensor_of(x).shape
        padded, block = rounding.padded_depth(depth), rounding.block_for(depth)
        x = self._as(x, float32) if tensor_of(x).dtype is torch.float64 else x  # the factors widen a narrower type
        shift = self._as(shift, float32) if shift and not experts else None
        x = b.call(aten.sub.Tensor, x, shift) if shift else x
        x = b.call(aten.constant_pad_nd.default, x, [0, padded - depth]) if padded > depth else x
        x = b.call(aten.mul.Tensor, x, factors)
        groups = padded // block if in_groups else 1
        codes, scales = self._pair(quantize_rows, b.reshape(x, [rows, groups, block]) if groups > 1 else x, block=block)
        operands = b.reshape(codes, [rows, padded]), b.reshape(scales, [rows, groups])
        products = {n: b.call(quantized_mm, *operands, *pair, bits=n, experts=experts) for n, pair in matrices.items()}
        for n, product in products.items():
            members = [layer for layer, own in zip(family, bits) if own == n]
            meta(product)["layers"] = tuple((label_of(layer.weight), matrix_sizes(layer)[0]) for layer in members)
            if shift:  # what all rows have in common is multiplied once, in float
                parts = [b.call(aten.mv.default, self._float_weight(layer), shift) for layer in members]
                products[n] = b.call(aten.add.Tensor, product, b.call(aten.cat.default, parts))
        return products

    def _float_weight(self, layer: Layer) -> Node:
        self._hoist(layer.weight)
        return self._as(self.weight_of(layer), float32)

    def _linear(self, family: Sequence[Linear], x: Node, bits: Sequence[int], in_groups: bool) -> list[Node]:
        b, first = self.builder, family[0]
        is_flipped = first.is_on_the_left and tensor_of(x).ndim > 1
        x = b.call(aten.transpose.int, x, -1, -2) if is_flipped else x
        *rows, depth = tensor_of(x).shape
        experts = None
        if first.experts:
            count, choice = len(tensor_of(first.weight)), self._current(first.choice)
            experts = self._record(first.experts, rows or [1], count, choice)
        products = self._products(family, b.reshape(x, [math.prod(rows), depth]), bits, in_groups, experts)
        results: dict[Node, Node] = {}
        for n, product in products.items():
            members = [layer for layer, own in zip(family, bits) if own == n]
            if has_bias := len(members) > 1 and all(map(_has_plain_bias, members)):  # so that it is one epilogue
                product = b.call(aten.add.Tensor, product, b.call(aten.cat.default, list(map(self._bias_of, members))))
            end = 0
            for layer in members:
                start, end = end, end + matrix_sizes(layer)[0]
                with b.before(layer.node):  # its bias may be computed just ahead of it
                    result = b.call(aten.slice.Tensor, product, 1, start, end) if members[1:] else product
                    result = b.reshape(result, [*rows, end - start])
                    result = b.call(aten.transpose.int, result, -1, -2) if is_flipped else result
                    results[layer.node] = result if has_bias else self._scale_and_shift(layer, result)
        return [results[layer.node] for layer in family]

    def _bias_of(self, layer: Linear) -> Node:
        if layer.bias is None:
            return self.builder.call(
                aten.zeros.default, matrix_sizes(layer)[:1], dtype=float32, device=torch.device("cpu")
            )
        return self._as(self._hoist(layer.bias), float32)

    def _scale_and_shift(self, layer: Linear, result: Node) -> Node:
        b = self.builder
        result = result if layer.alpha == 1 else b.call(aten.mul.Tensor, result, layer.alpha)
        return b.call(aten.add.Tensor, result, self._current(layer.bias), alpha=layer.beta) if layer.bias else result

    # Convolutions

    def _convolve_patches(self, layer: Convolution, x: Node, bits: Sequence[int]) -> Node:
        window = list(tensor_of(layer.weight).shape[2:])
        patches = self._record(_patches, x, window, *map(layer.settings.get, ("stride", "padding", "dilation")))
        images, outputs, *sides = tensor_of(layer.node).shape
        b = self.builder
        patches = b.reshape(patches, [images * math.prod(sides), matrix_sizes(layer)[1]])
        (product,) = self._products([layer], patches, bits, in_groups=False).values()
        product = b.call(aten.add.Tensor, product, self._current(layer.bias)) if layer.bias else product
        order = [0, len(sides) + 1, *range(1, len(sides) + 1)]
        return b.call(aten.permute.default, b.reshape(product, [images, *sides, outputs]), order)

    def _convolve(self, layer: Convolution, x: Node) -> Node:
        b = self.builder
        groups, sizes = layer.settings["groups"], tensor_of(layer.weight).shape
        margins = [*[0, 0] * (len(sizes) - 2), 0, -sizes[1] % WORD if groups == 1 else 0]
        in_words = lambda codes: b.call(aten.constant_pad_nd.default, codes, margins) if any(margins) else codes
        if (key := weight_key(layer)) not in self._shared:
            factors = b.call(rounding.channel_factors, layer.weight, groups=groups)
            codes, scales = self._pair(rounding.quantize_filters, layer.weight, factors)
            self._shared[key] = factors, (in_words(codes), scales)
        factors, filters = self._shared[key]
        codes, scales = self._record(_quantize_images, x, factors, torch.uint8 if _is_unsigned(x) else torch.int8)
        image = in_words(codes), scales
        result = b.call(quantized_convolution, *image, *filters, **layer.settings)
        meta(result)["layers"] = ((label_of(layer.weight), matrix_sizes(layer)[0]),)
        if layer.bias is None:
            return result
        bias = b.reshape(self._current(layer.bias), [matrix_sizes(layer)[0], *[1] * (tensor_of(x).ndim - 2)])
        return b.call(aten.add.Tensor, result, bias)

    # Embeddings

    def _look_up(self, layer: Lookup, ids: Node) -> Node:
        """The table is stored as a head's weight is, so that the two can share it. Its rows are rotated back."""
        b = self.builder
        factors, matrices = self._matrices([layer], [8])
        rows = b.call(aten.mul.Tensor, *(b.call(aten.embedding.default, each, ids) for each in matrices[8]))
        width = matrix_sizes(layer)[1]
        rows = b.call(aten.mul.Tensor, b.call(hadamard, rows, block=rounding.block_for(width)), factors)
        return b.call(aten.slice.Tensor, rows, -1, 0, width) if rounding.padded_depth(width) > width else rows


def _norm_of(x: Node) -> tuple[Node | None, Node | None]:
    """Return the constants that a norm has last scaled and shifted the channels by, if the rows are a norm's."""
    depth = tensor_of(x).shape[-1:]
    is_as_deep = lambda node: same_sizes(tensor_of(node).shape[-1:], depth)
    while op_name(x) in ("view", "clone", "_to_copy", "select", "slice") and is_as_deep(operand(x)):
        x = operand(x)

    def among(operands: Sequence[Any]) -> Node | None:
        constants = (each for each in operands if isinstance(each, Node) and each.op == "get_attr")
        return next((each for each in constants if same_sizes(tensor_of(each).shape, depth)), None)

    if x.target is operator.getitem and op_name(operand(x)) == "native_layer_norm":
        return among(args_of(operand(x))[2:3]), among(args_of(operand(x))[3:4])
    return among(args_of(x) if op_name(x) == "mul" else ()), None


def _has_plain_bias(layer: Linear) -> bool:
    bias = layer.bias
    is_plain = bias is None or (bias.op == "get_attr" and tensor_of(bias).shape == matrix_sizes(layer)[:1])
    return is_plain and layer.alpha == layer.beta == 1


def _patches(x: Tensor, window: list[int], stride: list[int], padding: list[int], dilation: list[int]) -> Tensor:
    """Return `[images, *positions, *window, channels]`."""
    if any(padding):
        x = torch.nn.functional.pad(x, [margin for margin in reversed(padding) for _ in range(2)])
    for axis, (taps, step, gap) in enumerate(zip(window, stride, dilation), 2):
        if taps > 1:
            x = x.unfold(axis, (taps - 1) * gap + 1, step)[..., ::gap]
        elif step > 1:
            x = aten.slice.Tensor(x, axis, None, None, step)
    return x.movedim(1, -1)


def _quantize_images(x: Tensor, factors: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    x = x.float() * factors.view(-1, *[1] * (x.ndim - 2))
    largest = (x if dtype is torch.uint8 else x.abs()).amax(list(range(1, x.ndim)), keepdim=True)
    scales = scale_for(largest, 255 if dtype is torch.uint8 else LARGEST_CODE)
    return (x * scales.reciprocal()).round().to(dtype), scales.view(-1, 1)


def _is_unsigned(x: Node) -> bool:
    """Tell whether no element can be negative, which gives its codes one more bit."""
    name = op_name(x)
    if name in ("hardtanh", "clamp", "clamp_min"):
        bounds = args_of(x)[1:3]
        return (
            bool(bounds)
            and isinstance(bounds[0], int | float)
            and all(each is None or (isinstance(each, int | float) and each >= 0) for each in bounds)
        )
    if name == "cat":
        return all(map(_is_unsigned, args_of(x)[0]))
    if name == "copy":
        return is_tensor(x.args[1]) and _is_unsigned(operand(x, 1))
    if name in _KEEP_THE_SIGN or (is_view(x) and x.target is not aten.view.dtype) or x.target is operator.getitem:
        return _is_unsigned(operand(x))
    return name in ("relu", "sigmoid")
