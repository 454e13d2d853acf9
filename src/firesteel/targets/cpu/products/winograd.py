"""Winograd's F(4x4, 3x3): 36 products give the 16 results that take 144 otherwise.

Patches of the image and the weights are evaluated, as polynomials, at 0, ±A, ±B and infinity. Each of the 36 pairs of
points is then an ordinary matrix product over the channels, and interpolation gives the results. Weights are
transformed in every call, a block at a time, so memory holds no second copy that could go stale.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from firesteel.loops.contraction import Axes
from firesteel.targets.cpu.builder import Builder
from firesteel.targets.cpu.products.blocking import NARROWEST
from firesteel.targets.cpu.products.contraction import Contraction
from firesteel.targets.cpu.products.pack import pack
from firesteel.targets.cpu.products.routine import Matrix, capped, ceil_div, round_up, routine
from firesteel.targets.cpu.products.tile import TALLEST, Ahead, Panels, multiply, tiling_for
from firesteel.targets.cpu.products.work import each_vector, runs, unravel
from firesteel.targets.cpu.values import Index, Pointer, Value

A, B = 0.625, 1.5  # exact in binary, and they round less than the textbook's 1 and 2
SIDE, WINDOW, PATCH = 4, 3, 6
POINTS = PATCH * PATCH
DEEPEST, MOST_PATCHES, FEWEST_CHANNELS = 64, 56, 16


def applies(axes: Axes, dtype: torch.dtype) -> bool:
    """A dense 3x3 window that moves by one pixel, over contiguous channels and with the usual weights."""
    if len(axes.sums) != 3 or dtype != torch.float32:
        return False
    (channel, *taps), (_, *plane) = axes.sums, axes.rows
    return (
        all(tap.extent == WINDOW and tap.left == axis.left for tap, axis in zip(taps, plane))
        and [axis.right for axis in axes.sums] == [WINDOW * WINDOW, WINDOW, 1]
        and channel.left == 1
        and all(isinstance(axis.extent, int) and axis.extent >= FEWEST_CHANNELS for axis in (channel, axes.column))
    )


class Winograd(Contraction):
    def schedule(self) -> None:
        k = self.k
        images, height, width = (k.index(axis.extent) for axis in self.axes.rows)
        grid = [images, ceil_div(height, SIDE), ceil_div(width, SIDE)]
        patches = grid[0] * grid[1] * grid[2]
        # In cycles for each vector of weights: the products and the three transforms, against the direct sum.
        each_patch = 38 + 160 // capped(self.columns, NARROWEST) + 200 // capped(self.depth, 200)
        wins = patches * each_patch + 250 < self.rows * WINDOW * WINDOW
        k.either(wins, lambda: self._transformed(grid, patches, height, width), super().schedule)

    def _transformed(self, grid: Sequence[Index], patches: Index, height: Index, width: Index) -> None:
        k, dtype, lanes = self.k, self.dtype, self.lanes
        tiling = tiling_for(k.machine, dtype, k.value(patches), self.columns)
        block_width = round_up(capped(self.columns, NARROWEST), tiling.width)
        block_depth = round_up(capped(self.depth, DEEPEST), lanes)
        most, blocks = capped(patches, MOST_PATCHES) + TALLEST, ceil_div(self.columns, block_width)

        def planes(size: int) -> Matrix:
            """A row for each point. The padding keeps them out of one another's cache sets."""
            return Matrix(k.private(dtype, POINTS * (size + lanes)), size + lanes)

        inputs, weights, sums = (
            planes(most * block_depth),
            planes(block_depth * block_width),
            planes(most * block_width),
        )
        terms = block_depth * WINDOW * WINDOW
        raw = Panels(k.private(dtype, terms * block_width), tiling.width, terms * tiling.width)
        results = Matrix(k.private(dtype, SIDE * SIDE * block_width), block_width)
        by_image, by_row, by_column = (k.index(axis.left) for axis in self.axes.rows)

        longest = ceil_div(patches, k.max(ceil_div(patches, MOST_PATCHES), 1))  # equal runs pay least for the weights
        with runs(k, self.jobs * blocks, patches, 1, longest) as (task, top, count, goes_on):
            job, block = unravel(task, [self.jobs, blocks])
            image, right = self.operands(job)
            column = block * block_width
            columns = k.min(self.columns - column, block_width)
            with k.loop(0, self.depth, block_depth) as first:
                depth = k.min(self.depth - first, block_depth)
                pack(k, right.at(first, column)._replace(down=1), raw, depth * WINDOW * WINDOW, columns, tiling.width)
                _transform_weights(
                    k, raw, weights, depth, columns, width=tiling.width, apart=block_depth * tiling.width
                )
                with k.loop(0, count, runs=True) as patch:
                    n, y, x = unravel(top + patch, grid)
                    corner = Matrix(image.start + (n * by_image + first), by_row, by_column).at(y * SIDE, x * SIDE)
                    last = height + 1 - y * SIDE, width + 1 - x * SIDE
                    _transform_patch(k, corner, *last, inputs.at(0, patch * block_depth), depth)

                is_last, size = k.value(first + block_depth >= self.depth), right.start.dtype.itemsize
                following = right.at(
                    k.select(is_last, 0, first + block_depth), k.select(is_last, column + columns, column)
                )
                with k.loop(0, POINTS) as point:
                    # Each tile asks for one column of the next block, and each point has at least two tiles.
                    start = following.at(0, k.min(2 * point, block_width - 2)).start.view(torch.uint8)
                    ahead = Ahead(start, k.select(goes_on | ~is_last, right.down * size, 0), right.across * size)
                    panels = Panels(weights.row(point), tiling.width, block_depth * tiling.width)
                    left, out = Matrix(inputs.row(point), block_depth), Matrix(sums.row(point), block_width)
                    multiply(k, left, panels, out, count, columns, depth, first > 0, ahead, None, tiling=tiling)

            with k.loop(0, count, runs=True) as patch:
                n, y, x = unravel(top + patch, grid)
                _interpolate_patch(k, sums.at(0, patch * block_width), results, columns)
                with k.loop(0, k.min(height - y * SIDE, SIDE), runs=True) as line:
                    pixel = (n * height + y * SIDE + line) * width + x * SIDE
                    self.finish(job, results.at(line * SIDE), pixel, k.min(width - x * SIDE, SIDE), column, columns)


def _at_points(g0: Value, g1: Value, g2: Value) -> list[Value]:
    fma = g0.builder.fma
    return [g0, *[fma(g1, sign * p, fma(g2, p * p, g0)) for p in (A, B) for sign in (1, -1)], g2]


def _against_points(*d: Value) -> list[Value]:
    """For each point, `d` dotted with the coefficients of the polynomial whose roots are the other finite points."""
    fma = d[0].builder.fma
    ends = [fma(d[i], A * A * B * B, fma(d[i + 2], -(A * A + B * B), d[i + 4])) for i in (0, 1)]
    middle = [
        fma(fma(d[1], -other * other, d[3]), sign * p, fma(d[2], -other * other, d[4]))
        for p, other in ((A, B), (B, A))
        for sign in (1, -1)
    ]
    return [ends[0], *middle, ends[1]]


def _interpolated(*m: Value) -> list[Value]:
    """Lagrange's denominators are divided out here, where there are the fewest values."""
    fma = m[0].builder.fma
    over_a, over_b = 1 / (2 * A * A * (A * A - B * B)), 1 / (2 * B * B * (B * B - A * A))
    even, odd = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    results = []
    for power, end in enumerate((m[0] * (1 / (A * A * B * B)), None, None, m[5])):
        at_a, at_b = odd if power % 2 else even
        rest = at_b * (B**power * over_b) if end is None else fma(at_b, B**power * over_b, end)
        results.append(fma(at_a, A**power * over_a, rest))
    return results


def _both_ways(
    b: Builder,
    transform: Callable[..., list[Value]],
    size: int,
    load: Callable[[int, Index], Value],
    place: Callable[[Index, int], Pointer],
) -> None:
    """Apply `transform` down the columns of a square of vectors, and then along its rows."""
    lanes = b.machine.lanes()
    between = Matrix(b.stack(torch.float32, POINTS * lanes), PATCH * lanes, lanes)
    with b.loop(0, size) as x:
        transformed = transform(*[load(y, x) for y in range(size)])
        for y, vector in enumerate(transformed):
            b.store(between.at(y, x).start, vector)
    with b.loop(0, len(transformed)) as row:
        for x, vector in enumerate(transform(*[b.load(between.at(row, x).start, lanes) for x in range(size)])):
            b.store(place(row, x), vector)


@routine
def _transform_weights(
    b: Builder, raw: Panels, planes: Matrix, depth: Index, columns: Index, *, width: int, apart: int
) -> None:
    lanes = b.machine.lanes()
    with b.loop(0, depth) as k, b.loop(0, columns, lanes) as column:
        panel, lane = column // width, column % width
        source = raw.start + (panel * raw.apart + k * (WINDOW * WINDOW * width) + lane)
        taps = [[b.load(source + (y * WINDOW + x) * width, lanes) for y in range(WINDOW)] for x in range(WINDOW)]
        place = planes.start + (panel * apart + k * width + lane)
        for row in zip(*[_at_points(*down) for down in taps]):
            for vector in _at_points(*row):
                b.store(place, vector)
                place += planes.down


@routine
def _transform_patch(
    b: Builder, image: Matrix, last_row: Index, last_column: Index, planes: Matrix, depth: Index
) -> None:
    """A patch that overhangs the image repeats its edge, which only changes results that lie outside too."""
    lanes = b.machine.lanes()

    def transform(k: Index, mask: Value | None) -> None:
        load = lambda y, x: b.load(image.at(b.min(last_row, y), b.min(last_column, x)).start + k, lanes, mask)
        _both_ways(b, _against_points, PATCH, load, lambda y, x: planes.row(y * PATCH + x) + k)

    each_vector(b, depth, depth, lanes, transform)


@routine
def _interpolate_patch(b: Builder, planes: Matrix, results: Matrix, columns: Index) -> None:
    lanes = b.machine.lanes()
    with b.loop(0, columns, lanes) as column:
        load = lambda y, x: b.load(planes.row(y * PATCH + x) + column, lanes)
        _both_ways(b, _interpolated, PATCH, load, lambda y, x: results.row(y * SIDE + x) + column)
