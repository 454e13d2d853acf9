"""Lowers products of quantized tensors to contractions over their codes.

A sum of full depth stays an exact integer, and what scales it is left to the epilogue. Only scales that change along
the sum are operands of the contraction. What the target has no instruction for is multiplied in float32.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import float32, int32

from firesteel.loops.ir.axes import Indices, with_innermost
from firesteel.loops.ir.contraction import Codes, QuantizedMatmul, QuantizedOperands
from firesteel.loops.ir.index import Index, at_most, divide_exactly, product
from firesteel.loops.ir.target import IntegerDot
from firesteel.loops.lower import layout
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.convolution import (
    Slides,
    convolution_of,
    direct,
    geometry,
    has_kernel,
    padded_for,
    unpadded_in,
)
from firesteel.loops.lower.operators.matmul import matmul
from firesteel.loops.lower.operators.views import narrow
from firesteel.loops.lower.rules import Declined, Reason, aten, lowers, require, static
from firesteel.loops.lower.stages import Indirect, Lazy, StridedView
from firesteel.loops.lower.terms import Term
from firesteel.runtime.ops.quantized import quantized_convolution, quantized_mm

MAX_DEPTH = 1 << 16  # so many products of 255 and -128 still fit in an int32
NIBBLE_GRAIN = 32  # terms: 4-bit codes are packed if their groups are multiples of this
MAX_UNPACKED_ROWS = 2  # up to which weights are dequantized as they are multiplied, and never stored


class Quantized(NamedTuple):
    """`(codes - zeros) * scales`. The scales cut the last axis into equal groups. Without them, it is just `codes`."""

    codes: Lazy
    scales: Lazy | None = None
    zeros: Lazy | None = None

    @property
    def groups(self) -> int:
        return static(self.scales.sizes[-1])[0] if self.scales else 1

    def at(self, outer: Sequence[Index | Indirect], group: Index, term: Index) -> Term:
        value = self.codes.at([*outer, term]).to(float32)
        value = value - self.zeros.at([*outer, group]).to(float32) if self.zeros else value
        return value * self.scales.at([*outer, group]).to(float32) if self.scales else value

    def dequantized(self, cx: Context) -> Lazy:
        *outer, depth = self.codes.sizes
        length = depth // self.groups
        if self.scales is None:
            return cx.cast(self.codes, float32)
        values = cx.map((*outer, self.groups, length), lambda at: self.at(at[:-2], at[-2], at[-2] * length + at[-1]))
        return values.reshape(self.codes.sizes)


@lowers(quantized_mm, any_sizes=True)  # the rows that an expert gets depend on data, and ATen has no such kernel
def quantized_matmul(
    cx: Context,
    x: Lazy,
    x_scales: Lazy | None,
    codes: Lazy,
    scales: Lazy,
    *,
    bits: int,
    x_zeros: Lazy | None = None,
    zeros: Lazy | None = None,
    experts: Lazy | None = None,
) -> Lazy:
    left, right = Quantized(x, x_scales, x_zeros), Quantized(codes, scales, zeros)
    (depth,) = static(codes.sizes[-1])
    _require_codes(cx, x, codes)
    require(0 not in (*x.sizes, *codes.sizes), Reason.MAY_BE_EMPTY)
    cx.require_traced(*codes.sizes)
    if experts:
        cx.check(lambda expert: (expert >= 0) & (expert < static(codes.sizes[0])[0]), experts)
    is_packed = all(_can_be_prepacked(cx, each) for each in right if each)
    if right.groups > 1 and not is_packed:
        return _by_dequantizing(cx, left.dequantized(cx), right, experts)

    if zeros and not x_scales:  # an infinity less its product with a zero point would be NaN
        cx.check(lambda total: abs(total) < math.inf, _group_sums(cx, x, 1))
    group = depth // max(left.groups, right.groups)
    bits = bits if is_packed and group % NIBBLE_GRAIN == 0 else 8
    dot = cx.target.integer_dot(x.dtype, bits) if x_scales else None
    if dot is None or (group < depth and not (is_packed and _suits_groups(left, right, group, dot))):
        left, dot = Quantized(left.dequantized(cx)), None
    how = _grouped if max(left.groups, right.groups) > 1 else _of_full_depth
    return how(cx, left, right, experts, bits, dot)


@lowers(aten._weight_int8pack_mm.default)
def weight_only_matmul(cx: Context, x: Lazy, codes: Lazy, scales: Lazy) -> Lazy:
    require(x.dtype == scales.dtype, Reason.MIXED_DTYPES)
    return quantized_matmul(cx, x, None, codes, scales.reshape([*scales.sizes, 1]), bits=8)


@lowers(aten._int_mm.default)
def integer_matmul(cx: Context, x: Lazy, right: Lazy) -> Lazy:
    _require_codes(cx, x, right)
    static(x.sizes[1])
    if (dot := cx.target.integer_dot(x.dtype, 8)) is None:
        raise Declined("this processor has no instruction for integer products")
    return _sums(cx, x, right.permute([1, 0]), None, 8, dot)


def _require_codes(cx: Context, x: Lazy, codes: Lazy) -> None:
    require(codes.dtype == torch.int8, "its weights are not int8")
    require(x.dtype.is_floating_point or x.dtype in (torch.int8, torch.uint8), "its input is neither float nor 8-bit")
    cx.require_kernel(QuantizedMatmul(Codes()), [x, codes])


def _can_be_prepacked(cx: Context, tensor: Lazy) -> bool:
    view = layout.strided(tensor) if cx.is_constant(tensor) else None
    if view is None or not all(isinstance(each, int) for each in (*view.sizes, *view.strides, view.offset)):
        return False
    return all(stride or size == 1 for size, stride in zip(view.sizes, view.strides))


def _suits_groups(left: Quantized, right: Quantized, group: int, dot: IntegerDot) -> bool:
    """Whether the microkernel can apply these scales to integer sums."""
    are_alike = left.groups in (1, right.groups) or (right.groups == 1 and not right.zeros)
    return are_alike and not left.zeros and group % dot.depth == 0 and group <= MAX_DEPTH


def _weight_row(right: Quantized, experts: Lazy | None, row: Index, column: Index) -> list[Index | Indirect]:
    """The leading coordinates, in the weight, of what gives one result."""
    return [Indirect(experts.at([row]), right.codes.sizes[0]), column] if experts else [column]


def _by_dequantizing(cx: Context, x: Lazy, right: Quantized, experts: Lazy | None) -> Lazy:
    """Ordinary loops fuse with whatever makes the codes, such as the unpacking of another library's format."""
    if not experts and not at_most(x.sizes[0], MAX_UNPACKED_ROWS):
        return matmul(cx, x, right.dequantized(cx).permute([1, 0]))
    length = right.codes.sizes[-1] // right.groups

    def term(point: Indices, by: Indices) -> Term:
        k = by[0] * length + by[1]
        return x.at([point[0], k]) * right.at(_weight_row(right, experts, *point), by[0], k)

    return cx.fold("add", (x.sizes[0], right.codes.sizes[-2]), (right.groups, length), term)


def _of_full_depth(
    cx: Context, left: Quantized, right: Quantized, experts: Lazy | None, bits: int, dot: IntegerDot | None
) -> Lazy:
    (depth,) = static(right.codes.sizes[-1])
    left_sums = right.zeros and _group_sums(cx, left.codes, 1)
    right_sums = left.zeros and _group_sums(cx, right.codes, 1)
    length = MAX_DEPTH if dot else depth
    cut = lambda each, start: narrow(each, each.rank - 1, start, min(length, depth - start))
    parts = [_sums(cx, cut(left.codes, at), cut(right.codes, at), experts, bits, dot) for at in range(0, depth, length)]

    def result(point: Indices) -> Term:
        of_row = lambda tensor: tensor.at([point[0], 0]).to(float32)
        of_column = lambda tensor: tensor.at([*_weight_row(right, experts, *point), 0]).to(float32)
        terms = [part.at(point).to(torch.int64) if parts[1:] else part.at(point) for part in parts]
        total = functools.reduce(operator.add, terms).to(float32)
        if right.zeros:
            total -= of_column(right.zeros) * of_row(left_sums)
        if left.zeros:
            weights = of_column(right_sums) - of_column(right.zeros) * depth if right.zeros else of_column(right_sums)
            total -= of_row(left.zeros) * weights
        total *= of_column(right.scales)
        return total * of_row(left.scales) if left.scales else total

    return cx.map(parts[0].sizes, result)


def _sums(cx: Context, x: Lazy, codes: Lazy, experts: Lazy | None, bits: int, dot: IntegerDot | None) -> Lazy:
    """`x @ codes.T`. With integers it is int32 and wraps, so the offset's excess may overflow on the way."""
    offset = _offset(dot, bits)
    if dot and (missing := -static(codes.sizes[-1])[0] % dot.depth):
        x, codes = (cx.emit(aten.constant_pad_nd.default, each, [0, missing]) for each in (x, codes))
    x = cx.cast(x, dot.left) if dot else x
    # What is defined ahead of the contraction is placed after it, and so cannot keep it from its epilogue.
    excess = cx.pointwise(operator.mul, _group_sums(cx, x, 1), offset) if offset else None
    sums = _contract(cx, Codes(bits, offset), QuantizedOperands(x, codes, experts=experts), dot)
    return cx.pointwise(operator.sub, sums, excess) if excess else sums


def _grouped(
    cx: Context, left: Quantized, right: Quantized, experts: Lazy | None, bits: int, dot: IntegerDot | None
) -> Lazy:
    (depth,) = static(right.codes.sizes[-1])
    groups = max(left.groups, right.groups)
    codes = Codes(bits, _offset(dot, bits), depth // groups)
    x = cx.cast(left.codes, dot.left) if dot else left.codes
    operands = QuantizedOperands(x, right.codes, experts=experts)
    if right.groups > 1:
        operands = operands._replace(scales=right.scales, zeros=right.zeros)
    if left.scales and left.groups > 1:
        operands = operands._replace(left_scales=cx.cast(left.scales, float32))
    if codes.offset or right.zeros:
        operands = operands._replace(left_sums=cx.cast(_group_sums(cx, x, groups), float32))
    sums = _contract(cx, codes, operands, dot)

    def result(point: Indices) -> Term:
        total = sums.at(point)
        if right.scales and not operands.scales:
            total *= right.scales.at([*_weight_row(right, experts, *point), 0]).to(float32)
        return total * left.scales.at([point[0], 0]).to(float32) if left.scales and not operands.left_scales else total

    return cx.map(sums.sizes, result)


def _offset(dot: IntegerDot | None, bits: int) -> int:
    """An instruction may need unsigned codes. Undoing their offset takes sums of the input, and none of the weights."""
    return 1 << bits - 1 if dot and dot.is_unsigned else 0


def _group_sums(cx: Context, tensor: Lazy, groups: int) -> Lazy:
    length = tensor.sizes[-1] // groups
    dtype = float32 if tensor.dtype.is_floating_point else int32
    term = lambda at, by: tensor.at([*at[:-1], at[-1] * length + by[0]]).to(dtype)
    return cx.fold("add", (*tensor.sizes[:-1], groups), (length,), term)


def _contract(cx: Context, codes: Codes, operands: QuantizedOperands[Lazy], dot: IntegerDot | None) -> Lazy:
    """The weight's operands come with the summed axis last."""
    x, right, scales, zeros, *others = operands
    if dot:
        x = _in_words(cx, x, 1, dot.depth)
        view = layout.strided(right)
        right = right if view and view.strides[-2] == 1 else _in_words(cx, right, right.rank - 1, dot.depth)
    order = [*range(right.rank - 2), right.rank - 1, right.rank - 2]
    turned = [each and each.permute(order) for each in (right, scales, zeros)]
    dtype = int32 if dot and not codes.group else float32
    sizes = x.sizes[0], right.sizes[-2]
    innermost = QuantizedOperands[int | Sequence[int]](left=1, right=(-2, -1), experts=0)
    return cx.contract(QuantizedMatmul(codes), [x, *turned, *others], sizes, dtype, innermost=innermost)[0]


def _in_words(cx: Context, tensor: Lazy, axis: int, terms: int) -> Lazy:
    """Make an axis contiguous, and all other strides whole words of so many terms."""
    wanted = with_innermost(tensor.sizes, axis)

    def accept(view: StridedView) -> bool:
        others = (stride for each, stride in enumerate(view.strides) if each != axis and view.sizes[each] != 1)
        return view.strides[axis] == 1 and all(divide_exactly(stride, terms) is not None for stride in others)

    return tensor if layout.pin(tensor, accept, wanted, cx.hint) else cx.laid_out(tensor, wanted)


@lowers(quantized_convolution)
def convolution(
    cx: Context,
    x: Lazy,
    x_scales: Lazy,
    codes: Lazy,
    scales: Lazy,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Lazy:
    _require_codes(cx, x, codes)
    slides, *_ = geometry(cx, x, codes, (stride, padding, dilation, False, None, groups))
    channels, depth = static(codes.sizes[1], product(codes.sizes[1:]))
    dot = cx.target.integer_dot(x.dtype, 8)
    is_depthwise = convolution_of(slides, groups).is_depthwise(codes.sizes)
    is_suited = depth <= MAX_DEPTH and not is_depthwise and has_kernel(cx, x, codes, slides, groups)
    if dot and channels % dot.depth == 0 and is_suited:
        sums = _convolved(cx, cx.cast(x, dot.left), codes, slides, groups, dot)
    else:
        sums = direct(cx, cx.cast(x, float32), cx.cast(codes, float32), slides, groups, cx.sizes)

    def result(point: Indices) -> Term:
        scaled = sums.at(point).to(float32) * scales.at([point[1], 0]).to(float32)
        return scaled * x_scales.at([point[0], 0]).to(float32)

    return cx.map(cx.sizes, result)


def _convolved(cx: Context, image: Lazy, filters: Lazy, slides: Slides, groups: int, dot: IntegerDot) -> Lazy:
    sizes, offset = cx.sizes, _offset(dot, 8)
    unpadded = unpadded_in(cx, image, [each.margin for each in slides], sizes[2:])
    kind = replace(convolution_of(slides, groups), unpadded=unpadded, codes=Codes(offset=offset))
    excess = cx.pointwise(operator.mul, _window_sums(cx, image, slides, groups), offset) if offset else None
    operands = [_in_words(cx, each, 1, dot.depth) for each in (padded_for(cx, image, slides, sizes[2:]), filters)]
    (sums,) = cx.contract(kind, operands, sizes, int32, innermost=[1, 1], result_innermost=1)
    if excess is None:
        return sums
    group_of = lambda channel: channel // (sizes[1] // groups)
    return cx.map(sizes, lambda at: sums.at(at) - excess.at((at[0], group_of(at[1]), *at[2:])))


def _window_sums(cx: Context, image: Lazy, slides: Slides, groups: int) -> Lazy:
    """Sum each pixel's channels first, since the windows overlap."""
    images, channels, *sides = image.sizes
    length, steps = channels // groups, cx.sizes[2:]
    channel = lambda at, by: image.at((at[0], at[1] * length + by[0], *at[2:])).to(int32)
    pixels = padded_for(cx, cx.fold("add", (images, groups, *sides), (length,), channel), slides, steps)

    def pixel(at: Indices, by: Indices) -> Term:
        places = [step * each.stride + tap * each.dilation for step, tap, each in zip(at[2:], by, slides)]
        return pixels.at((*at[:2], *places))

    return cx.fold("add", (images, groups, *steps), [each.taps for each in slides], pixel)
