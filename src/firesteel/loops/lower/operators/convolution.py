"""Lowers convolutions, transposed ones, and their gradients to contractions.

Bias and padding are ordinary operations here. Fusion moves them into the epilogue or the producer.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from firesteel.loops.ir import HALVES
from firesteel.loops.ir.axes import Indices, axes_of, dense, replaced, with_innermost
from firesteel.loops.ir.contraction import SMALL_GROUPS, Convolution, FilterGradient
from firesteel.loops.ir.index import Index, at_most, divide_exactly, product
from firesteel.loops.lower import layout
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.matmul import matmul, split_k_parts, widen
from firesteel.loops.lower.operators.promotion import require_float
from firesteel.loops.lower.rules import Reason, aten, lowers, require, static
from firesteel.loops.lower.stages import BufferStage, Computed, Lazy, StageWrite
from firesteel.loops.lower.terms import Term, checked, constant, holds, mask_of, where, widened

MIN_PLANE = 128  # pixels, which fill the columns of a few register tiles


class Sliding(NamedTuple):
    """How a window moves along one axis."""

    taps: int
    stride: int
    margin: int
    dilation: int

    def reach(self, steps: Index) -> Index:
        """The number of pixels that so many steps of the window cover."""
        return (steps - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def stays_within(self, steps: Index, size: Index) -> bool:
        """Whether so many steps are sure to cover no padding."""
        return self.margin <= 0 and at_most(self.reach(steps) - self.margin, size)


Slides = Sequence[Sliding]  # for each axis of the image


class Phases(NamedTuple):
    """Along one axis of a transposed convolution: a run of phases (positions modulo the stride) with equal taps."""

    first: int
    length: int
    taps: int


@lowers(aten.convolution.default)
def convolution(cx: Context, image: Lazy, weight: Lazy, bias: Lazy | None, *settings: Any) -> Lazy:
    require_float(image, weight, bias)
    slides, groups, transposed = geometry(cx, image, weight, settings)
    if not transposed and groups == 1 and _stays_planar(cx, image, slides):
        result = _by_planes(cx, image, weight)
    else:
        result = (_transposed if transposed else direct)(cx, image, weight, slides, groups, cx.sizes)
    if bias is None:
        return result
    return cx.emit(aten.add.Tensor, result, bias.reshape([*bias.sizes] + [1] * len(slides)))


@lowers(aten.convolution_backward.default)
def convolution_gradients(cx: Context, gradient: Lazy, image: Lazy, weight: Lazy, *rest: Any) -> list[Lazy | None]:
    """A convolution and its transpose are each other's gradient."""
    _bias_sizes, *settings, wanted = rest
    require_float(gradient, image, weight)
    slides, groups, transposed = geometry(cx, image, weight, settings)
    few, many = (image, gradient) if transposed else (gradient, image)
    results: list[Lazy | None] = [None] * 3
    if wanted[0]:
        results[0] = (direct if transposed else _transposed)(cx, gradient, weight, slides, groups, image.sizes)
    if wanted[1]:
        results[1] = _filter_gradient(cx, few, many, slides, groups)
    if wanted[2]:
        wide = widen(cx, gradient)
        pixels = (gradient.sizes[0], *gradient.sizes[2:])
        results[2] = cx.fold("add", gradient.sizes[1:2], pixels, lambda at, by: wide.at((by[0], *at, *by[1:])))
    return results


def geometry(cx: Context, image: Lazy, weight: Lazy, settings: Sequence[Any]) -> tuple[Slides, int, bool]:
    """Return how the window moves, the number of groups, and whether the convolution is transposed."""
    stride, padding, dilation, transposed, _output_padding, groups = settings
    _, _, *window = static(*weight.sizes)
    static(image.sizes[1], groups)
    require(image.rank == weight.rank, Reason.SHAPES_DIFFER)
    by_axis = [static(*each) * (len(window) // len(each)) for each in (stride, padding, dilation)]
    slides = list(map(Sliding, window, *by_axis))
    if cx.target.has_aten:  # otherwise `direct` makes a matrix of the patches
        cx.require_kernel(convolution_of(slides, groups), [image, weight])
    return slides, groups, transposed


def has_kernel(cx: Context, image: Lazy, weight: Lazy, slides: Slides, groups: int) -> bool:
    return cx.target.refusal(convolution_of(slides, groups), [image.sizes, weight.sizes]) is None


def convolution_of(slides: Slides, groups: int) -> Convolution:
    return Convolution(tuple(each.stride for each in slides), tuple(each.dilation for each in slides), groups)


def _licensed(cx: Context, slides: Slides, groups: int) -> Convolution:
    """Let the target use an inexact algorithm, if it has one and the options allow it."""
    kind = convolution_of(slides, groups)
    return replace(kind, may_mix=cx.trades_exactness and cx.target.may_mix(kind, [each.taps for each in slides]))


def unpadded_in(cx: Context, image: Lazy, margins: Sequence[int], steps: Sequence[Index]) -> tuple[range, ...]:
    """Say where a small image lies within its padding, so that the target can skip the taps on zeros."""
    longest = cx.target.gemm.padded_side
    sides = [size for size in (*image.sizes[2:], *steps) if isinstance(size, int) and size <= longest]
    if len(sides) < 2 * len(margins) or not any(margins):
        return ()
    return tuple(range(margin, margin + side) for margin, side in zip(margins, sides))


def padded_for(cx: Context, image: Lazy, slides: Slides, steps: Sequence[Index]) -> Lazy:
    """Pad with zeros wherever the windows leave the image, over so many steps."""
    even = [size + 2 * each.margin for size, each in zip(image.sizes[2:], slides)]
    if list(steps) == [(size - each.reach(1)) // each.stride + 1 for size, each in zip(even, slides)]:
        margins = [side for each in reversed(slides) for side in (each.margin, each.margin)]
        return cx.emit(aten.constant_pad_nd.default, image, margins) if any(margins) else image

    def pixel(point: Indices) -> Term:
        at = [place - each.margin for place, each in zip(point[2:], slides)]
        inside = mask_of(*[(place, 0, size) for place, size in zip(at, image.sizes[2:])])
        return where(holds(inside), image.at((*point[:2], *at), inside), constant(0, image.dtype))

    return cx.map((*image.sizes[:2], *[each.reach(count) for each, count in zip(slides, steps)]), pixel)


def direct(
    cx: Context, image: Lazy, weight: Lazy, slides: Slides, groups: int, sizes: Indices, within: tuple[range, ...] = ()
) -> Lazy:
    """If the image has its padding already, `within` says where the rest of it lies."""
    (inputs,) = static(weight.sizes[1])
    has_few_channels = inputs < cx.target.gemm.few_channels
    if groups == 1 and all(each == Sliding(each.taps, each.taps, 0, 1) for each in slides):
        is_whole = all(steps == size // each.taps for steps, each, size in zip(sizes[2:], slides, image.sizes[2:]))
        if is_whole and (has_few_channels or (image.dtype == torch.bfloat16 and product(weight.sizes[2:]) == 1)):
            return _patchwise(cx, image, weight, slides, sizes)
    if groups == 1 and not has_kernel(cx, image, weight, slides, groups):
        return _patchwise(cx, padded_for(cx, image, slides, sizes[2:]), weight, slides, sizes)
    (outputs,) = static(weight.sizes[0] // groups)
    if groups > 1 and inputs in SMALL_GROUPS and inputs < outputs <= SMALL_GROUPS[-1] and outputs % inputs == 0:
        # With a copy of each group for every so many filters, it is depthwise.
        repeated = (image.sizes[0], weight.sizes[0], *image.sizes[2:])
        image = image.view(repeated, lambda at: replaced(at, 1, at[1] // outputs * inputs + at[1] % inputs))
        groups *= outputs // inputs
    unpadded = within or unpadded_in(cx, image, [each.margin for each in slides], sizes[2:])
    kind = replace(_licensed(cx, slides, groups), unpadded=unpadded)
    image = padded_for(cx, _as_multiplied(cx, image, weight, slides, groups), slides, sizes[2:])
    if image.dtype in HALVES:  # so a dot product reads adjacent channels of the weights too
        by_channel = with_innermost(weight.sizes, 1)
        is_by_channel = lambda view: layout.same_strides(view.sizes, view.strides, by_channel)
        if not layout.pin(weight, is_by_channel, by_channel, cx.hint):
            weight = cx.laid_out(weight, by_channel)
    innermost = [1, 0] if kind.is_depthwise(weight.sizes) else [None if has_few_channels else 1, None]
    return cx.contract(kind, [image, weight], sizes, widened(image.dtype), innermost=innermost, result_innermost=1)[0]


def _as_multiplied(cx: Context, image: Lazy, weight: Lazy, slides: Slides, groups: int) -> Lazy:
    """Windows are not packed, so widen the image, unless the target has a dot product for its channels."""
    (channels,) = static(image.sizes[1] // groups)
    is_depthwise = groups > 1 and channels in SMALL_GROUPS
    dot = cx.target.dot_product(image.dtype)
    if dot is None or channels < cx.target.gemm.few_channels or channels % dot.depth or is_depthwise:
        return widen(cx, image)
    pixels = cx.count([image.sizes[0], *image.sizes[2:]]) // math.prod(each.stride for each in slides)
    is_laid_out = cx.is_constant(weight) or all(each.taps == 1 for each in slides)
    is_faster = cx.target.prefers_dot_product(_licensed(cx, slides, groups), pixels, channels, is_laid_out)
    return image if is_faster else widen(cx, image)


def _patchwise(cx: Context, image: Lazy, weight: Lazy, slides: Slides, sizes: Indices) -> Lazy:
    """Convolve by im2col: the windows are the rows of a matrix, no larger than the image unless they overlap."""
    pixels = (sizes[0], *sizes[2:])

    def locate(point: Indices) -> Indices:
        places = zip(point[1:], point[len(pixels) + 1 :], slides)
        return point[0], point[len(pixels)], *[step * each.stride + tap * each.dilation for step, tap, each in places]

    rows = image.view([*pixels, *weight.sizes[1:]], locate).reshape([product(pixels), product(weight.sizes[1:])])
    result = matmul(cx, rows, cx.cast(weight, rows.dtype).reshape([sizes[1], rows.sizes[1]]).permute([1, 0]))
    return result.reshape([*pixels, sizes[1]]).permute([0, len(pixels), *range(1, len(pixels))])


def _stays_planar(cx: Context, image: Lazy, slides: Slides) -> bool:
    """Whether a pointwise convolution would put the channels last for itself alone, and then put them back."""
    is_pointwise = all(each == Sliding(1, 1, 0, 1) for each in slides) and image.dtype not in HALVES
    if not (cx.on_the_cpu and is_pointwise and cx.count(image.sizes[2:]) >= MIN_PLANE):
        return False
    is_planar = isinstance(image.stage, BufferStage) and cx.layout_of(image)[-1] == 1
    return is_planar and sum(each.target is aten.convolution.default for each in cx.node.graph.nodes) == 1


def _by_planes(cx: Context, image: Lazy, weight: Lazy) -> Lazy:
    """Multiply the weights by each image, as a matrix with a row for each channel."""
    planes = image.reshape([*image.sizes[:2], product(image.sizes[2:])])
    weights = weight.reshape([1, *weight.sizes[:2]]).expand((image.sizes[0], *weight.sizes[:2]))
    return matmul(cx, weights, planes).reshape(cx.sizes)


def _transposed(cx: Context, image: Lazy, weight: Lazy, slides: Slides, groups: int, sizes: Indices) -> Lazy:
    """Each phase of the stride is a direct convolution with some of the taps, so nothing is multiplied by a gap."""
    require(all(1 in (each.stride, each.dilation) for each in slides), "it is transposed, strided and dilated")
    channels = sizes[1] // groups
    skipped = [each.margin % each.stride for each in slides]
    steps = [(size + skip + each.stride - 1) // each.stride for size, skip, each in zip(sizes[2:], skipped, slides)]

    longest = [-(-each.taps // each.stride) for each in slides]
    reaches = [
        Sliding(taps, 1, (taps - 1) * each.dilation - each.margin // each.stride, each.dilation)
        for taps, each in zip(longest, slides)
    ]
    padded = padded_for(cx, _as_multiplied(cx, image, weight, reaches, groups), reaches, steps)  # once, for all phases
    if not all(map(Sliding.stays_within, reaches, steps, image.sizes[2:])):
        weight = _finite(cx, weight)

    def convolved(part: Sequence[Phases]) -> Lazy:
        """Convolve for some phases, giving `[images, groups, *phases, channels, *steps]`."""
        unit_slides = [Sliding(phases.taps, 1, 0, each.dilation) for phases, each in zip(part, slides)]
        starts = [0, 0, *[taps - phases.taps for taps, phases in zip(longest, part)]]
        covered = (*padded.sizes[:2], *[each.reach(count) for each, count in zip(unit_slides, steps)])
        source = padded.view(covered, lambda point: [place + start for place, start in zip(point, starts)])
        filters = _filters_of(cx, weight, slides, part, groups)
        unpadded = unpadded_in(cx, image, [each.margin - start for each, start in zip(reaches, starts[2:])], steps)
        result = direct(cx, source, filters, unit_slides, groups, (sizes[0], filters.sizes[0], *steps), unpadded)
        return result.reshape([sizes[0], groups, *[each.length for each in part], channels, *steps])

    parts = list(itertools.product(*map(_phases, slides)))
    if all(each.stride == 1 for each in slides):
        return convolved(parts[0]).reshape(sizes)
    values = [convolved(part) if all(each.taps for each in part) else None for part in parts]
    dtype = widened(image.dtype)
    rank = len(slides)

    def write(whole: Lazy, part: Sequence[Phases], value: Lazy | None) -> StageWrite:
        extents = (sizes[0], groups, *[each.length for each in part], channels, *steps)
        point = axes_of(extents)
        rows = zip(point[-rank:], slides, part, point[2:])
        places = [step * each.stride + phases.first + phase for step, each, phases, phase in rows]
        place = whole.place([point[0], point[1] * channels + point[2 + rank], *places])
        return StageWrite(extents, place, constant(0, dtype) if value is None else value.at(point))

    room = (*sizes[:2], *[count * each.stride for count, each in zip(steps, slides)])
    stage = Computed(room, dtype, with_innermost(room, 1), pinned=True)
    whole = cx.assemble(stage, None, lambda whole: [write(whole, *each) for each in zip(parts, values)])
    return whole.view(sizes, lambda point: (*point[:2], *[place + skip for place, skip in zip(point[2:], skipped)]))


def _finite(cx: Context, weight: Lazy) -> Lazy:
    """Leave a weight that is not finite to eager, which has no border of zeros to multiply it by.

    The check is fused into the copy that reorders the taps.
    """
    if isinstance(source := weight.stage, BufferStage) and cx.is_constant(weight):
        require(bool(cx.constants[source.buffer.name].isfinite().all()), "a weight is not finite")
        return weight
    return cx.pointwise(lambda each: checked(each.stored_as(weight.dtype), abs(each) < math.inf), weight)


def _phases(slide: Sliding) -> list[Phases]:
    taps, longer = divmod(slide.taps, slide.stride)
    return [each for each in (Phases(0, longer, taps + 1), Phases(longer, slide.stride - longer, taps)) if each.length]


def _filters_of(cx: Context, weight: Lazy, slides: Slides, part: Sequence[Phases], groups: int) -> Lazy:
    """Gather the taps of some phases, back to front, with an output channel for each phase."""
    inputs, channels = weight.sizes[0] // groups, weight.sizes[1]
    rank = len(slides)
    window = [each.taps for each in part]

    def locate(point: Indices) -> Indices:
        group, *phases, channel, input_ = point[: rank + 3]
        rows = zip(phases, point[-rank:], part, slides)
        taps = [these.first + phase + (these.taps - 1 - tap) * each.stride for phase, tap, these, each in rows]
        return group * inputs + input_, channel, *taps

    view = weight.view([groups, *[each.length for each in part], channels, inputs, *window], locate)
    sizes = (groups * math.prod(each.length for each in part) * channels, inputs, *window)
    if math.prod(window) == 1 or convolution_of(slides, groups).is_depthwise(sizes):
        return view.reshape(sizes)
    # With the filters innermost, the copy goes through the weights in order, and packing them transposes nothing.
    order = *range(rank + 2, view.rank), *range(rank + 2)
    return cx.laid_out(view, dense(view.sizes, order)).reshape(sizes)


def _filter_gradient(cx: Context, gradient: Lazy, image: Lazy, slides: Slides, groups: int) -> Lazy:
    gradient = widen(cx, gradient)
    image = padded_for(cx, widen(cx, image), slides, gradient.sizes[2:])
    window = tuple(each.taps for each in slides)
    pixels = (gradient.sizes[0], *gradient.sizes[2:])
    outputs, inputs = gradient.sizes[1] // groups, image.sizes[1] // groups
    is_depthwise = outputs == inputs == 1
    if is_depthwise and groups < cx.target.gemm.few_channels:

        def term(point: Indices, by: Indices) -> Term:
            places = [step * each.stride + tap * each.dilation for step, tap, each in zip(by[1:], point[2:], slides)]
            return gradient.at((by[0], point[0], *by[1:])) * image.at((by[0], point[0], *places))

        return cx.fold("add", (groups, 1, *window), pixels, term)
    rows = gradient.permute([0, *range(2, gradient.rank), 1]).reshape([math.prod(pixels), gradient.sizes[1]])
    sizes = (groups, outputs, math.prod(window) * inputs)
    wanted = split_k_parts(cx, outputs, inputs, rows.sizes[0])
    parts = max(each for each in range(1, wanted + 1) if divide_exactly(pixels[0], each) is not None)
    kind = FilterGradient(convolution_of(slides, groups), window, parts)
    innermost: list[int | tuple[int, int]] = [1 if is_depthwise else (1, 0), 1]
    lanes = 1 if is_depthwise else -1
    shares = cx.contract(
        kind, [rows, image], (parts, *sizes), image.dtype, innermost=innermost, result_innermost=lanes
    )[0]
    result = shares if parts == 1 else cx.fold("add", sizes, (parts,), lambda at, by: shares.at((*by, *at)))
    return result.reshape([groups * outputs, *window, inputs]).permute([0, image.rank - 1, *range(1, image.rank - 1)])
