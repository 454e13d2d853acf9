"""Winograd's convolution: at each point of a transformed patch, an ordinary matrix product over the channels.

Pixels beyond a window cancel only up to rounding, and a NaN never does. So it serves only where the user allows it.
Weights that are not constants are transformed in every call, so there is no second copy that could go stale.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch.nn import functional as F

from firesteel.llvm.ssa import IntValue, PointerValue
from firesteel.targets.cpu.gemm import winograd_transforms as transforms
from firesteel.targets.cpu.gemm.blocking import Plan, number
from firesteel.targets.cpu.gemm.loop_nest import Contraction
from firesteel.targets.cpu.gemm.microkernel import TALLEST, Panels, Tiling, multiply, tiling_for
from firesteel.targets.cpu.gemm.outlining import Matrix, capped, ceil_div, fixed, round_up
from firesteel.targets.cpu.gemm.pack import pack
from firesteel.targets.cpu.gemm.prefetch import Ahead
from firesteel.targets.cpu.gemm.winograd_transforms import FOUR_BY_FOUR, TWO_BY_TWO, WINDOW, Scheme
from firesteel.targets.cpu.gemm.work import runs, unravel

TAPS = WINDOW * WINDOW
FEWEST_CHANNELS = 16
TYPICAL = 2, 32, 32  # images, height and width, for sizes that are not known
LARGEST_TRANSFORMED = 10 << 20  # bytes of weights, or of a band of patches, that are transformed all at once


def scheme_for(plan: Plan) -> Scheme | None:
    """For a dense 3x3 window that moves by one pixel over contiguous channels: the fastest, if any is."""
    axes = plan.axes
    if not axes.may_mix or plan.factors != torch.float32 or plan.choices.is_plain:
        return None
    (channel, down, across), (_, *plane) = axes.sums, axes.rows
    is_suited = (
        all(tap.extent == WINDOW and tap.left == axis.left for tap, axis in zip((down, across), plane))
        and down.right == WINDOW * across.right
        and channel.left == 1
        and all(isinstance(axis.extent, int) and axis.extent >= FEWEST_CHANNELS for axis in (channel, axes.column))
    )
    return min((None, TWO_BY_TWO, FOUR_BY_FOUR), key=lambda each: _cost(plan, each)) if is_suited else None


def _typical_patches(plan: Plan, side: int) -> int:
    sizes = [axis.extent if isinstance(axis.extent, int) else size for axis, size in zip(plan.axes.rows, TYPICAL)]
    return sizes[0] * math.prod(ceil_div(size, side) for size in sizes[1:])


def _cost(plan: Plan, scheme: Scheme | None) -> float:
    """For each vector of weights, in the time of a vector multiply-add."""
    if scheme is None:
        return TAPS * max(_typical_patches(plan, 1) + 6 * (not plan.is_packed), 12)
    patches = _typical_patches(plan, scheme.side)
    each_patch = 1.1 + 10 / number(plan.columns) + 10 / number(plan.axes.sums[0].extent)
    if plan.is_packed:
        return scheme.points * max(patches * each_patch, 14)  # few patches wait for memory
    return scheme.points * (max(patches * each_patch, 8) + 5) + TAPS * 6


class Blocking(NamedTuple):
    """Transformed weights lie as `[job, block of filters, block of channels, point, panel, channel, filter]`."""

    scheme: Scheme
    tiling: Tiling
    depth: int  # channels in a block
    width: int  # filters in a block
    patches: int  # at most, in a band
    is_kept: bool  # all weights are transformed before any is used, and not each block when its turn comes

    @classmethod
    def of(cls, plan: Plan) -> Blocking:
        scheme, channels, filters = scheme_for(plan), number(plan.axes.sums[0].extent), number(plan.columns)
        assert scheme is not None
        tiling = tiling_for(plan.machine, plan.dtype, None, filters)
        fitting = max(plan.machine.l2 // 2 // (scheme.points * 4 * 64), 12)  # patches of 64 channels
        size = number(plan.jobs) * channels * filters * scheme.points * 4
        is_kept = plan.is_packed or (size <= LARGEST_TRANSFORMED and _typical_patches(plan, scheme.side) > 2 * fitting)
        depth = round_up(ceil_div(channels, ceil_div(channels, 256 if is_kept else 64)), tiling.lanes)
        width = round_up(min(filters, 32) if is_kept else 1, tiling.width)
        is_near = is_kept and size <= 4 * plan.machine.l2  # otherwise a band must repay fetching the weights
        most = min(max(LARGEST_TRANSFORMED // (scheme.points * 4 * channels), 24), 96)
        return cls(scheme, tiling, depth, width, min(fitting if is_near else 2 * fitting, most), is_kept)

    @property
    def plane(self) -> int:
        return self.depth * self.width + 16  # the padding keeps the planes out of one another's cache sets


class Winograd(Contraction):
    @classmethod
    def prepacked(cls, plan: Plan, right: torch.Tensor) -> torch.Tensor | None:
        scheme, tiling, depth, width, *_ = blocking = Blocking.of(plan)
        powers = right.new_tensor([[1, 0, 0], *[[1, p, p * p] for p in scheme.roots], [0, 0, 1]], dtype=plan.dtype)
        taps = right.to(plan.dtype).flatten(2).unflatten(0, (plan.jobs, -1))
        taps = F.pad(taps, [0, 0, 0, -taps.shape[2] % depth, 0, -taps.shape[1] % width])
        taps = taps.unflatten(2, (-1, depth)).unflatten(1, (-1, width // tiling.width, tiling.width))
        taps = taps.permute(0, 1, 4, 6, 2, 5, 3).reshape(-1, TAPS, depth * width)
        return torch.kron(powers, powers) @ F.pad(taps, [0, blocking.plane - depth * width])

    def schedule(self) -> None:
        k, self.blocking = self.k, Blocking.of(self.plan)
        scheme, tiling, depth, width, most, is_kept = self.blocking
        channels, points = number(self.axes.sums[0].extent), scheme.points
        deep, across, block = ceil_div(channels, depth), ceil_div(self.columns, width), points * self.blocking.plane
        sizes = [k.index(axis.extent) for axis in self.axes.rows]
        self.grid = [sizes[0], *[ceil_div(size, scheme.side) for size in sizes[1:]]]
        patches = self.grid[0] * self.grid[1] * self.grid[2]
        bands = k.max(ceil_div(patches, most), 1)
        room = capped(patches, most) + TALLEST
        inputs, sums = self._planes(deep * points, room * depth), self._planes(points, room * width)

        kept = self.right if self.is_packed else self._transform_all() if is_kept else None
        ahead, transformed = Ahead.idle(k), k.variable(-1)
        with runs(k, self.jobs * bands, self.columns, width, width, width) as (task, column, columns, _):
            job, band = unravel(task, [self.jobs, bands])
            top = band * patches // bands
            count = (band + 1) * patches // bands - top
            with k.when(transformed.value.ne(task)):
                self._transform_band(job, top, count, inputs)
                transformed.value = task
            tiles = points * ceil_div(count, tiling.height) * ceil_div(columns, tiling.width)
            with k.loop(0, deep) as level:
                first, terms = level * depth, k.min(channels - level * depth, depth)
                if kept is not None:
                    weights = kept + ((job * across + column // width) * deep + level) * block
                    ahead.span(weights + 2 * self.blocking.plane, block, tiles, terms)
                else:
                    weights, following = k.private(self.dtype, block), self._filters(job).at(0, column + columns)
                    self._transform_block(job, column, first, weights)
                    wanted = k.min(self.columns - column - columns, columns) * TAPS
                    ahead.span(following.start + first * wanted, terms * wanted, tiles, terms)
                with k.loop(0, points) as point:
                    panels = Panels(weights + point * self.blocking.plane, tiling.width, depth * tiling.width)
                    left, out = Matrix(inputs.row(level * points + point), depth), Matrix(sums.row(point), width)
                    multiply(k, left, panels, out, count, columns, terms, level > 0, ahead, tiling)
            self._interpolate_band(job, top, count, sums, column, columns)

    def _filters(self, job: IntValue) -> Matrix:
        """With a row for each channel."""
        down, across = (self.k.index(axis.right) for axis in (self.axes.sums[0], self.axes.column))
        return Matrix(self.right + self.offset(job, self.axes.batch, "right"), down, across)

    def _transform_all(self) -> PointerValue:
        k, (scheme, _, depth, width, *_), block = self.k, self.blocking, self.blocking.plane
        counts = [number(self.plan.jobs), ceil_div(self.columns, width), ceil_div(self.axes.sums[0].extent, depth)]
        kept = k.shared(self.dtype, math.prod(counts) * scheme.points * block)
        with k.loop(*k.share(math.prod(counts))) as each:
            job, column, level = unravel(each, counts)
            self._transform_block(job, column * width, level * depth, kept + each * (scheme.points * block))
        k.barrier()
        return kept

    def _transform_block(self, job: IntValue, column: IntValue, first: IntValue, target: PointerValue) -> None:
        k, (scheme, tiling, depth, width, *_) = self.k, self.blocking
        channel, _, tap = self.axes.sums
        terms, panel = k.min(number(channel.extent) - first, depth), tiling.width
        raw = Panels(k.private(self.dtype, depth * TAPS * panel), panel, 0)
        with k.loop(column, k.min(column + width, self.columns), panel) as start:
            source, columns = self._filters(job).at(first, start), k.min(self.columns - start, panel)
            if channel.right == TAPS * tap.right:
                pack(k, source._replace(down=k.index(tap.right)), raw, terms * TAPS, columns, panel)
            else:
                with k.loop(0, TAPS) as each:
                    part = raw._replace(start=raw.start + each * panel, step=TAPS * panel)
                    one_tap = source._replace(start=source.start + each * k.index(tap.right))
                    pack(k, one_tap, part, terms, columns, panel)
            planes = Matrix(target + (start - column) * depth, fixed(self.blocking.plane))
            taps = Matrix(raw.start, fixed(TAPS * panel), fixed(panel))
            transforms.transform_weights(k, taps, planes, terms, scheme=scheme, width=panel)

    def _transform_band(self, job: IntValue, top: IntValue, count: IntValue, inputs: Matrix) -> None:
        k, scheme, depth = self.k, self.blocking.scheme, self.blocking.depth
        channels, image = number(self.axes.sums[0].extent), self.left + self.offset(job, self.axes.batch, "left")
        height, width = (k.index(axis.extent) for axis in self.axes.rows[1:])
        by_image, by_row, by_column = (k.index(axis.left) for axis in self.axes.rows)
        with k.loop(0, count) as patch, k.loop(0, channels, depth) as first:
            n, y, x = unravel(top + patch, self.grid)
            y, x = y * scheme.side, x * scheme.side
            corner = Matrix(image + (n * by_image + first), by_row, by_column).at(y, x)
            planes, terms = inputs.at(first // depth * scheme.points, patch * depth), k.min(channels - first, depth)
            transforms.transform_patch(k, corner, height + 1 - y, width + 1 - x, planes, terms, scheme=scheme)

    def _interpolate_band(
        self, job: IntValue, top: IntValue, count: IntValue, sums: Matrix, column: IntValue, columns: IntValue
    ) -> None:
        k, scheme, block = self.k, self.blocking.scheme, self.blocking.width
        height, width = (k.index(axis.extent) for axis in self.axes.rows[1:])
        results = Matrix(k.private(self.dtype, scheme.side**2 * block), block)
        with k.loop(0, count) as patch:
            n, y, x = unravel(top + patch, self.grid)
            y, x = y * scheme.side, x * scheme.side
            transforms.interpolate_patch(k, sums.at(0, patch * block), results, columns, scheme=scheme)
            with k.loop(0, k.min(height - y, scheme.side), runs=True) as line:
                with k.loop(0, k.min(width - x, scheme.side), runs=True) as pixel:
                    place = results.row(line * scheme.side + pixel)
                    self.finish_row(job, place, [n, y + line, x + pixel], column, columns)

    def _planes(self, count: int, size: int) -> Matrix:
        return Matrix(self.k.private(self.dtype, count * (size + 16)), size + 16)
