"""Bilinear `grid_sample` and its gradients, with positions computed as eager does."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from firesteel.loops.ir.axes import Indices, axes_of, dense, replaced, with_innermost
from firesteel.loops.ir.index import at_most, product
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.construction import contiguous_along, jointly, stack, stored
from firesteel.loops.lower.operators.promotion import element
from firesteel.loops.lower.rules import Reason, aten, lowers, require
from firesteel.loops.lower.stages import Indirect, Lazy, StageWrite
from firesteel.loops.lower.term_math import clamp, floor, fma
from firesteel.loops.lower.terms import Term, mask_of, where

BILINEAR, ZEROS, BORDER = 0, 0, 1
MIN_CHANNELS = 8  # that are worth a vector
MAX_PIXELS_PER_SAMPLE = 4  # with more, it does not pay to transpose the image


class Neighbor(NamedTuple):
    """One of the two pixels on either side of a position, along one axis."""

    place: Term  # 0 unless it is inside
    weight: Term
    is_inside: Term
    sign: int  # of the weight's slope


class Sampler:
    """Its points are those of the result, without the channel."""

    def __init__(self, cx: Context, x: Lazy, grid: Lazy, mode: int, padding: int, corners: bool) -> None:
        is_float = x.dtype == grid.dtype in (torch.float32, torch.float64)
        require(is_float, "its operands are not both float32 or float64")
        cx.require_nonempty(*x.sizes)
        require(mode == BILINEAR and padding in (ZEROS, BORDER), "it is not bilinear, with zero or border padding")
        self.x, self.grid, self.padding, self.corners = x, grid, padding, corners
        self.axes = range(2, x.rank)
        # The CPU's kernel for images weighs what lies outside as 0, so a coordinate that is not finite gives NaN.
        # The others leave it out.
        self.weighs_all = x.rank == 4 and cx.on_the_cpu
        self.nan_is_last = x.rank == 5 and cx.on_the_cpu

    def size(self, axis: int) -> Term:
        return element(self.x.sizes[axis], self.x.dtype)

    def position(self, at: Indices, axis: int) -> Term:
        """In pixels, and not yet clamped. It is rounded as in eager, since that decides which neighbors are read."""
        size, unit = self.size(axis), self.grid.at([*at, self.x.rank - 1 - axis]) + 1
        if self.corners:
            return unit * ((size - 1) * 0.5)
        return fma(unit, size * 0.5, -0.5) if self.weighs_all else (unit * size - 1) * 0.5

    def slope(self, at: Indices, axis: int) -> Term:
        """How the clamped position moves with the grid."""
        size, real = self.size(axis), self.position(at, axis)
        scale = (size - 1 if self.corners else size) * 0.5
        return where((real > 0) & (real < size - 1), scale, 0) if self.padding == BORDER else scale

    def neighbors(self, at: Indices, axis: int) -> list[Neighbor]:
        size, real = self.size(axis), self.position(at, axis)
        if self.padding == BORDER:
            real = where(real.is_nan(), size - 1 if self.nan_is_last else 0, clamp(real, 0, size - 1))
        below = floor(real)

        def neighbor(place: Term, weight: Term, sign: int) -> Neighbor:
            is_inside = (place >= 0) & (place < size)
            return Neighbor(where(is_inside, place, 0).to(torch.int64), weight, is_inside, sign)

        return [neighbor(below, 1 - (real - below), -1), neighbor(below + 1, real - below, 1)]

    def corners_at(self, at: Indices) -> list[tuple[Neighbor, ...]]:
        return list(itertools.product(*[self.neighbors(at, axis) for axis in self.axes]))

    def tables(self, cx: Context) -> tuple[Lazy, Lazy]:
        """For each corner of each sample: its place in a flattened plane, or -1 if it is outside, and its weight."""
        points = self.grid.sizes[:-1]
        index_dtype = torch.int32 if at_most(product(self.x.sizes[2:]), 1 << 31) else torch.int64
        strides = [element(stride, torch.int64) for stride in dense(self.x.sizes[2:])]

        def place(corner: Sequence[Neighbor]) -> Term:
            offsets = [each.place * stride for each, stride in zip(corner, strides, strict=True)]
            return where(_is_inside(corner), functools.reduce(operator.add, offsets), -1).to(index_dtype)

        def table(entry: Callable[[Sequence[Neighbor]], Term]) -> Lazy:
            order = 0, len(points), *range(1, len(points))
            return jointly(cx, points, order, lambda at: list(map(entry, self.corners_at(at)))).permute(order)

        return table(place), table(_weight)

    def is_dense(self, cx: Context) -> bool:
        return cx.count(self.x.sizes[2:]) <= MAX_PIXELS_PER_SAMPLE * cx.count(self.grid.sizes[1:-1])

    def weighed(self, value: Term, weight: Term, is_inside: Term) -> Term:
        return where(is_inside, value, 0) * weight if self.weighs_all else where(is_inside, value * weight, 0)


def _is_inside(corner: Sequence[Neighbor]) -> Term:
    return functools.reduce(operator.and_, [each.is_inside for each in corner])


def _weight(corner: Sequence[Neighbor]) -> Term:
    return functools.reduce(operator.mul, [each.weight for each in corner])


@lowers(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def sample_grid(cx: Context, x: Lazy, grid: Lazy, mode: int, padding: int, corners: bool) -> Lazy:
    sampler = Sampler(cx, x, grid, mode, padding, corners)
    if cx.on_the_cpu and cx.hint(x.sizes[1]) >= MIN_CHANNELS and sampler.is_dense(cx):
        return _sampled_by_runs(cx, sampler)

    def blend(at: Indices) -> Term:
        terms = []
        for corner in sampler.corners_at((at[0], *at[2:])):
            value = x.at([*at[:2], *(Indirect(each.place, size) for each, size in zip(corner, x.sizes[2:]))])
            terms.append(sampler.weighed(value, _weight(corner), _is_inside(corner)))
        return functools.reduce(operator.add, terms)

    return cx.map(cx.sizes, blend)


def _planes(cx: Context, x: Lazy) -> Lazy:
    """With the channels last, each corner of a sample is one run of memory, and nothing is gathered."""
    return contiguous_along(cx, x, 1).reshape([*x.sizes[:2], product(x.sizes[2:])])


def _sampled_by_runs(cx: Context, sampler: Sampler) -> Lazy:
    (places, weights), pixels = sampler.tables(cx), _planes(cx, sampler.x)

    def blend(at: Indices) -> Term:
        terms = []
        for corner in range(2 ** len(sampler.axes)):
            place, weight = (each.at(replaced(at, 1, corner)) for each in (places, weights))
            terms.append(sampler.weighed(pixels.at([*at[:2], Indirect(place, pixels.sizes[2])]), weight, place >= 0))
        return functools.reduce(operator.add, terms)

    return stored(cx, cx.map(cx.sizes, blend), with_innermost(cx.sizes, 1))


@lowers(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def sample_grid_backward(
    cx: Context, gradient: Lazy, x: Lazy, grid: Lazy, mode: int, padding: int, corners: bool, _: object
) -> tuple[Lazy, Lazy]:
    require(cx.on_the_cpu, Reason.OTHER_DEVICE)
    sampler = Sampler(cx, x, grid, mode, padding, corners)
    require(gradient.dtype == x.dtype, Reason.MIXED_DTYPES)
    require(sampler.is_dense(cx), "it samples too few of the pixels to repay transposing the image")
    (places, weights), pixels = sampler.tables(cx), x.reshape([*x.sizes[:2], product(x.sizes[2:])])
    if cx.hint(x.sizes[1]) >= MIN_CHANNELS:
        gradient, pixels = contiguous_along(cx, gradient, 1), _planes(cx, x)
    return _for_image(cx, x, gradient, places, weights), _for_grid(cx, sampler, gradient, pixels, places)


def _for_image(cx: Context, x: Lazy, gradient: Lazy, places: Lazy, weights: Lazy) -> Lazy:
    """Few channels are padded to a whole vector, since a load that follows a masked store has to wait for it."""
    channels = width = x.sizes[1]
    if isinstance(channels, int) and channels < MIN_CHANNELS:
        width = 1 << (channels - 1).bit_length()
        gradient = contiguous_along(cx, gradient, 1)
    planes = x.sizes[0], width, product(x.sizes[2:])
    sizes = x.sizes[0], *places.sizes[2:], places.sizes[1], width
    image, *sample, corner, channel = axes_of(sizes)
    place, weight = (each.at([image, corner, *sample]) for each in (places, weights))
    slope = gradient.at([image, channel, *sample], mask_of((channel, None, channels)))
    target, share = [image, channel, Indirect(place, planes[2])], where(place >= 0, slope * weight, 0)
    add = lambda sums: [StageWrite(sizes, sums.place(target), share, tuple(range(1, len(sizes))), "add")]
    sums = cx.update(cx.zeros(planes, x.dtype), add, with_innermost(planes, 1))
    sums.stage.pinned = True
    return sums.view(replaced(planes, 1, channels), lambda at: at).reshape(x.sizes)


def _for_grid(cx: Context, sampler: Sampler, gradient: Lazy, pixels: Lazy, places: Lazy) -> Lazy:
    """For an image, neighbors are subtracted first as in eager, so that what they have in common costs no accuracy."""

    def difference(axis: int, at: Indices, channel: Indices) -> Term:
        slope, corners = gradient.at([at[0], *channel, *at[1:]]), sampler.corners_at(at)
        found = [places.at([at[0], number, *at[1:]]) for number in range(len(corners))]
        values = [pixels.at([at[0], *channel, Indirect(place, pixels.sizes[2])]) for place in found]
        others = [_weight([each for other, each in enumerate(corner, 2) if other != axis]) for corner in corners]
        signs = [corner[axis - 2].sign for corner in corners]
        if not sampler.weighs_all:
            terms = [where(p >= 0, v * (w * sign) * slope, 0) for p, v, w, sign in zip(found, values, others, signs)]
            return functools.reduce(operator.add, terms)
        values = [where(place >= 0, value, 0) for place, value in zip(found, values)]
        below, above = ([n for n, sign in enumerate(signs) if sign == side] for side in (-1, 1))
        return (
            functools.reduce(operator.add, [(values[b] - values[a]) * others[a] for a, b in zip(below, above)]) * slope
        )

    def along(axis: int) -> Lazy:
        total = cx.fold("add", points, pixels.sizes[1:2], functools.partial(difference, axis))
        return cx.map(points, lambda at: total.at(at) * sampler.slope(at, axis))

    points = sampler.grid.sizes[:-1]
    return stack(cx, [along(axis) for axis in reversed(sampler.axes)], -1)
