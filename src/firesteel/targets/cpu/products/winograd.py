"""Winograd's F(4x4, 3x3): 36 products give the 16 results that take 144 otherwise.

Patches of the image and the weights are evaluated, as polynomials, at 0, ±A, ±B and infinity. Each of the 36 pairs of
points is then an ordinary matrix product over the channels, and interpolation gives the results. Weights that are
not constants are transformed in every call, a block at a time, so there is no second copy that could go stale.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.nn import functional as F

from firesteel.loops import index as ix
from firesteel.targets.cpu.builder import Builder
from firesteel.targets.cpu.products.ahead import Ahead
from firesteel.targets.cpu.products.contraction import Contraction
from firesteel.targets.cpu.products.pack import pack
from firesteel.targets.cpu.products.plan import NARROWEST, Plan
from firesteel.targets.cpu.products.routine import Matrix, capped, ceil_div, round_up, routine
from firesteel.targets.cpu.products.tile import TALLEST, Panels, Tiling, multiply, tiling_for
from firesteel.targets.cpu.products.work import each_vector, runs, unravel
from firesteel.targets.cpu.values import Index, Pointer, Value

A, B = 0.625, 1.5  # exact in binary, and they round less than the textbook's 1 and 2
SIDE, WINDOW, PATCH = 4, 3, 6
POINTS = PATCH * PATCH
DEEPEST, MOST_PATCHES, FEWEST_CHANNELS = 64, 56, 16


def applies(plan: Plan) -> bool:
    """A dense 3x3 window that moves by one pixel, over contiguous channels, with the usual weights, and a gain."""
    axes = plan.axes
    if len(axes.sums) != 3 or plan.dtype != torch.float32:
        return False
    (channel, *taps), (_, *plane) = axes.sums, axes.rows
    return (
        all(tap.extent == WINDOW and tap.left == axis.left for tap, axis in zip(taps, plane))
        and [axis.right for axis in axes.sums] == [WINDOW * WINDOW, WINDOW, 1]
        and channel.left == 1
        and all(isinstance(axis.extent, int) and axis.extent >= FEWEST_CHANNELS for axis in (channel, axes.column))
        and not ix.at_most(_saving(plan), 0)
    )


def _grid(plan: Plan) -> list[ix.Index]:
    images, height, width = (axis.extent for axis in plan.axes.rows)
    return [images, ceil_div(height, SIDE), ceil_div(width, SIDE)]


def _saving(plan: Plan) -> ix.Index:
    """In cycles for each vector of weights: the direct sum, less the products and the three transforms."""
    each_patch = 38 + 160 // capped(plan.columns, NARROWEST) + 200 // capped(plan.inner.extent, 200)
    return plan.rows * WINDOW * WINDOW - ix.product(_grid(plan)) * each_patch - 250


def _shape(plan: Plan) -> tuple[Tiling, int, int]:
    """The tiles, and the depth and width of a block."""
    tiling = tiling_for(plan.machine, plan.dtype, None, plan.columns)
    depth = round_up(capped(plan.inner.extent, DEEPEST), tiling.lanes)
    return tiling, depth, round_up(capped(plan.columns, NARROWEST), tiling.width)


class Winograd(Contraction):
    @classmethod
    def prepacked(cls, plan: Plan, right: torch.Tensor) -> torch.Tensor | None:
        """The transformed blocks, in order of use. If sizes vary, the direct sum may need `right` itself."""
        if not isinstance(_saving(plan), int):
            return None
        tiling, depth, width = _shape(plan)
        powers = [[1, 0, 0], *[[1, p, p * p] for p in (A, -A, B, -B)], [0, 0, 1]]
        evaluate = torch.kron(*[torch.tensor(powers, dtype=plan.dtype, device=right.device)] * 2)
        planes = right.to(plan.dtype).flatten(2).unflatten(0, (plan.jobs, -1)) @ evaluate.T
        planes = F.pad(planes, [0, 0, 0, -planes.shape[2] % depth, 0, -planes.shape[1] % width])
        blocks = planes.unflatten(2, (-1, depth)).unflatten(1, (-1, width // tiling.width, tiling.width))
        return blocks.permute(0, 1, 4, 6, 2, 5, 3).contiguous()

    def schedule(self) -> None:
        self.k.either(self.k.index(_saving(self.plan)) > 0, self._transformed, super().schedule)

    def _transformed(self) -> None:
        k, (tiling, block_depth, block_width) = self.k, _shape(self.plan)
        grid = [k.index(extent) for extent in _grid(self.plan)]
        patches, blocks = grid[0] * grid[1] * grid[2], ceil_div(self.columns, block_width)
        height, width = (k.index(axis.extent) for axis in self.axes.rows[1:])
        by_image, by_row, by_column = (k.index(axis.left) for axis in self.axes.rows)
        most = capped(patches, MOST_PATCHES) + TALLEST
        inputs, sums = self._planes(most * block_depth), self._planes(most * block_width)
        results = Matrix(k.private(self.dtype, SIDE * SIDE * block_width), block_width)

        ahead = Ahead.idle(k)
        longest = ceil_div(patches, k.max(ceil_div(patches, MOST_PATCHES), 1))  # equal runs pay least for the weights
        with runs(k, self.jobs * blocks, patches, 1, longest) as (task, top, count, goes_on):
            job, block = unravel(task, [self.jobs, blocks])
            image, right = self.operands(job)
            column = block * block_width
            columns = k.min(self.columns - column, block_width)
            with k.loop(0, self.depth, block_depth) as first:
                depth = k.min(self.depth - first, block_depth)
                tiles = POINTS * ceil_div(count, tiling.height) * ceil_div(columns, tiling.width)
                if self.is_packed:
                    block = task * ceil_div(self.depth, block_depth) + first // block_depth
                    weights = Matrix(self.right, block_depth * block_width).at(block * POINTS)
                    ahead.span(weights.row(2), POINTS * weights.down, tiles, depth)
                else:
                    weights = self._weights(right.at(0, column), first, depth, columns)
                    start = right.at(0, column + columns).start + first * WINDOW * WINDOW * columns
                    ahead.span(start, k.select(goes_on, depth * WINDOW * WINDOW * columns, 0), tiles, depth)
                with k.loop(0, count, runs=True) as patch:
                    n, y, x = unravel(top + patch, grid)
                    corner = Matrix(image.start + (n * by_image + first), by_row, by_column).at(y * SIDE, x * SIDE)
                    last = height + 1 - y * SIDE, width + 1 - x * SIDE
                    _transform_patch(k, corner, *last, inputs.at(0, patch * block_depth), depth)
                with k.loop(0, POINTS) as point:
                    panels = Panels(weights.row(point), tiling.width, block_depth * tiling.width)
                    left, out = Matrix(inputs.row(point), block_depth), Matrix(sums.row(point), block_width)
                    multiply(k, left, panels, out, count, columns, depth, first > 0, ahead, tiling)

            with k.loop(0, count, runs=True) as patch:
                n, y, x = unravel(top + patch, grid)
                _interpolate_patch(k, sums.at(0, patch * block_width), results, columns)
                with k.loop(0, k.min(height - y * SIDE, SIDE), runs=True) as line:
                    pixel = (n * height + y * SIDE + line) * width + x * SIDE
                    self.finish(job, results.at(line * SIDE), pixel, k.min(width - x * SIDE, SIDE), column, columns)

    def _weights(self, right: Matrix, first: Index, depth: Index, columns: Index) -> Matrix:
        """Transform a block. Also gives what the first point asks for ahead, and how that moves with the point."""
        k, (tiling, block_depth, block_width) = self.k, _shape(self.plan)
        terms, weights = block_depth * WINDOW * WINDOW, self._planes(block_depth * block_width)
        raw = Panels(k.private(self.dtype, terms * block_width), tiling.width, terms * tiling.width)
        pack(k, right.at(first)._replace(down=1), raw, depth * WINDOW * WINDOW, columns, tiling.width)
        _transform_weights(k, raw, weights, depth, columns, width=tiling.width, apart=block_depth * tiling.width)
        return weights

    def _planes(self, size: int) -> Matrix:
        """Scratch with a row for each point. The padding keeps the rows out of one another's cache sets."""
        return Matrix(self.k.private(self.dtype, POINTS * (size + self.lanes)), size + self.lanes)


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
