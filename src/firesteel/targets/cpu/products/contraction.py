"""Schedules for a sum of products over strided memory: matrix products and convolutions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from firesteel.loops import index as ix
from firesteel.loops.contraction import Axes, Axis, compute_dtype
from firesteel.targets.cpu.kernel import CACHE_LINE, KernelBuilder
from firesteel.targets.cpu.products import streaming
from firesteel.targets.cpu.products.blocking import MANY_ROWS, NARROWEST, Choices, blocks_for
from firesteel.targets.cpu.products.pack import as_pairs, pack
from firesteel.targets.cpu.products.routine import Matrix, capped, ceil_div, is_one, may_be_ragged, pick, round_up
from firesteel.targets.cpu.products.tile import STRIP, TALLEST, Ahead, Panels, Windows, multiply, tiling_for
from firesteel.targets.cpu.products.work import STRIP_ROOM, each_vector, runs, strips, unravel
from firesteel.targets.cpu.values import Index, Pointer, Value

if TYPE_CHECKING:
    from firesteel.targets.cpu.statements import Epilogue

SCATTERED = 1024  # bytes from one term to the next, of which a multiple crowds a strip into a few cache sets
STREAMED_COLUMNS = 2048
STREAMING_COST = 4  # multiply-adds that take as long as reading one weight from memory


class Contraction:
    """Writes one kernel. Its axes are merged where strides allow, and stay expressions for as long as they can."""

    def __init__(
        self, k: KernelBuilder, axes: Axes, left: Pointer, right: Pointer, epilogue: Epilogue, choices: Choices
    ) -> None:
        self.k, self.axes, self.left, self.right, self.epilogue = k, axes, left, right, epilogue
        self.dtype = compute_dtype(left.dtype)
        self.lanes = k.machine.lanes(self.dtype)
        self.row_axes = merged(axes.rows)
        sums = merged(axes.sums)
        # Tiles loop over the longest summed axis. The others, a convolution's taps, cut the sum into segments.
        self.inner = max(reversed(sums), key=lambda axis: axis.extent if isinstance(axis.extent, int) else math.inf)
        self.taps = [axis for axis in sums if axis is not self.inner]
        self.segments = math.prod(_number(axis.extent) for axis in self.taps)
        self.jobs, self.rows = (k.index(_points(each)) for each in (axes.batch, axes.rows))
        self.columns, self.depth = k.index(axes.column.extent), k.index(self.inner.extent)
        self.is_plain = len(self.row_axes) == 1 and not self.taps
        self.per_step = 2 if self._takes_pairs() else 1  # terms
        self.factors = torch.int32 if self.per_step == 2 else self.dtype
        step = self.inner.left
        self.is_scattered = isinstance(step, int) and step != 0 and step * left.dtype.itemsize % SCATTERED == 0
        if (
            choices == Choices()
            and self.is_plain
            and self.inner.left != 1
            and (self.is_scattered or left.dtype != self.dtype)
        ):
            choices = Choices(deepest=256 * self.per_step, widest=256)  # a wide block repays the copy of each strip
        self.tiling = tiling_for(k.machine, self.dtype, self.rows, self.columns, choices.vectors)
        itemsize = self.factors.itemsize // self.per_step
        self.blocks = blocks_for(
            k.machine, itemsize, self.columns, self.depth, self.segments, self.tiling.width, choices
        )
        k.work = _points([*axes.batch, axes.column, *axes.sums]) * (_points(axes.rows) + STREAMING_COST)

    def _takes_pairs(self) -> bool:
        """Whether the processor multiplies pairs of bfloat16, and both operands can be read as pairs."""
        inner, strides = self.inner, (self.row_axes[0].left, self.axes.column.right)
        is_even = lambda index: ix.divide_exactly(index, 2) is not None
        return (
            {"avx512bf16"} <= self.k.machine.features
            and self.left.dtype == self.right.dtype == torch.bfloat16
            and is_even(inner.extent)
            and all(is_even(other) if along == 1 else other == 1 for along, other in zip(inner[1:], strides))
        )

    def schedule(self) -> None:
        k, axes = self.k, self.axes
        strides = map(k.index, (self.inner.left, self.inner.right, axes.column.right))
        few = streaming.most_rows(*strides) if self.is_plain else 0
        k.either(few > 0 and self.rows <= few, self._stream, self._tile)

    def _stream(self) -> None:
        k = self.k
        block = round_up(capped(self.columns, STREAMED_COLUMNS), self.lanes) + self.lanes
        out = Matrix(k.private(self.dtype, round_up(capped(self.rows, streaming.MOST_ROWS), 4) * block), block)
        with runs(k, self.jobs, self.columns, self.lanes, STREAMED_COLUMNS) as (job, column, columns, _):
            left, right = self.operands(job)
            ragged = may_be_ragged(self.columns, self.lanes)
            right, depth = right.at(0, column), self.depth
            if self.per_step == 2 and is_one(left.across) and is_one(right.down):
                left, right, depth = as_pairs(left.transposed).transposed, as_pairs(right), depth // 2
            streaming.stream(k, left, right, out, self.rows, columns, depth, ragged)
            self.finish(job, out, 0, self.rows, column, columns)

    def _tile(self) -> None:
        """For each block of the right operand: pack it, then run the rows past it while asking for the next block."""
        k, tiling, blocks = self.k, self.tiling, self.blocks
        width = pick(k, self.rows >= MANY_ROWS, blocks.width, blocks.narrow_width)
        across = ceil_div(self.columns, width)
        stride = blocks.width + self.lanes * (blocks.width > NARROWEST)  # keeps rows out of one another's cache sets
        room = STRIP_ROOM if blocks.height is None else capped(self.rows, blocks.height) + TALLEST
        sums = Matrix(k.private(self.dtype, room * stride), stride)
        depth = k.max(self.depth, 1)

        with runs(k, self.jobs * across, self.rows, tiling.height, blocks.height) as (task, top, rows, goes_on):
            job, block = unravel(task, [self.jobs, across])
            left, right = self.operands(job)
            column = block * width
            columns = k.min(self.columns - column, width)
            tiles_across = ceil_div(columns, tiling.width)
            tiles = ceil_div(rows, tiling.height) * tiles_across
            with k.loop(0, depth, blocks.depth, runs=True) as first:
                count, is_last = k.min(self.depth - first, blocks.depth), first + blocks.depth >= depth
                panels, apart = self._pack(right.at(first, column), count, columns)
                ahead = self._ahead(right.at(0, column), first, count, columns, tiles, is_last, goes_on)
                with strips(k, rows) as (row, height):
                    out = sums if blocks.height is None else sums.at(row)
                    strip, windows = self._strip(left.at(0, first), top + row, height, count, apart)
                    wish = ahead._replace(start=ahead.start + row // tiling.height * tiles_across * ahead.advance)
                    steps = count // self.per_step
                    multiply(k, strip, panels, out, height, columns, steps, first > 0, wish, windows, tiling=tiling)
                    with k.when(is_last):
                        self.finish(job, out, top + row, height, column, columns)

    def _strip(
        self, left: Matrix, top: Index, rows: Index, count: Index, apart: Index
    ) -> tuple[Matrix, Windows | None]:
        """Some rows of the left operand, as tiles can read them. That is where they lie, if at all possible."""
        k = self.k
        if not self.is_plain:
            offsets = k.stack(torch.int64, STRIP_ROOM)
            with k.loop(0, rows, runs=True) as row:
                k.store(offsets + row, k.value(self.offset(top + row, self.row_axes, "left")))
            return left, Windows(offsets, self.table(self.taps, "left"), self.segments, apart)
        left, steps = left.at(top), self.blocks.depth // self.per_step
        if self.per_step == 2 and is_one(left.across):
            return as_pairs(left.transposed).transposed, None
        if left.start.dtype == self.factors and not self.is_scattered:
            return left, None
        if is_one(left.across):
            stride = round_up(steps, self.lanes) + self.lanes
            copy = Matrix(k.private(self.factors, STRIP_ROOM * stride), stride)
            pack(k, left, Panels(copy.start, stride, self.lanes), rows, count, self.lanes)
            return copy, None
        copy = Matrix(k.private(self.factors, steps * 2 * STRIP), 2 * STRIP)
        pack(k, left.transposed, Panels(copy.start, copy.down, self.lanes), count, rows, self.lanes)
        return copy.transposed, None

    def _pack(self, block: Matrix, count: Index, columns: Index) -> tuple[Panels, Index]:
        """Gives the panels as a tile walks them, and how far apart their segments start."""
        k, width = self.k, self.tiling.width
        steps = self.blocks.depth * self.segments // self.per_step
        panels = Panels(k.private(self.factors, steps * self.blocks.width), width, steps * width)
        if len(merged([axis._replace(left=0) for axis in (self.inner, *self.taps)])) == 1:
            # The usual weights, with taps innermost. They keep that order, and a segment takes every n-th row.
            down = k.index(self.taps[-1].right) if self.taps else block.down
            pack(k, block._replace(down=down), panels, count * self.segments, columns, width)
            return panels._replace(step=width * self.segments), width
        offsets = self.table(self.taps, "right")
        with k.loop(0, self.segments) as segment:
            source = block._replace(start=block.start + k.load(offsets + segment))
            pack(k, source, panels._replace(start=panels.start + segment * count * width), count, columns, width)
        return panels, count * width

    def _ahead(
        self, block: Matrix, first: Index, count: Index, columns: Index, tiles: Index, is_last: Any, goes_on: Value
    ) -> Ahead:
        """Spread the reading of the next block over this block's tiles."""
        k, size = self.k, self.right.dtype.itemsize
        if self.axes.column.right == 1:  # each tile walks down the next block, a little to the right of the last
            start = block.start + pick(k, is_last, columns, (first + count) * block.down)
            step = k.select(
                goes_on | (False if is_last is True else ~k.value(is_last)), block.down * size * self.per_step, 0
            )
            return Ahead(start.view(torch.uint8), step, k.min(ceil_div(columns * size + CACHE_LINE, tiles), CACHE_LINE))
        # The next columns lie in one piece, of which each block of the sum asks for its share.
        start = block.at(0, columns).start + first * self.segments * columns
        step = k.select(goes_on, k.min(ceil_div(columns * size * self.per_step, tiles), CACHE_LINE), 0)
        return Ahead(start.view(torch.uint8), step, step * (count * self.segments // self.per_step))

    def finish(self, job: Index, sums: Matrix, top: Index, rows: Index, column: Index, columns: Index) -> None:
        k, axes = self.k, self.axes
        with k.loop(0, rows) as row:
            indices: list[Index] = [0] * len(self.epilogue.kernel.loops)
            for position, group in ((job, axes.batch), (top + row, axes.rows), (column, [axes.column])):
                for axis, coordinate in zip(group, unravel(position, [k.index(axis.extent) for axis in group])):
                    indices[axis.result] += coordinate * k.index(axis.scale)

            def finish_vector(position: Index, mask: Value | None) -> None:
                here = [index + position if axis == axes.column.result else index for axis, index in enumerate(indices)]
                self.epilogue.emit(here, k.load(sums.row(row) + position, self.lanes), mask, axes.column.result)

            each_vector(k, columns, self.columns, self.lanes, finish_vector)

    def operands(self, job: Index) -> tuple[Matrix, Matrix]:
        index, batch = self.k.index, self.axes.batch
        left, right = self.left + self.offset(job, batch, "left"), self.right + self.offset(job, batch, "right")
        return (
            Matrix(left, index(self.row_axes[0].left), index(self.inner.left)),
            Matrix(right, index(self.inner.right), index(self.axes.column.right)),
        )

    def offset(self, position: Index, axes: Sequence[Axis], side: str) -> Index:
        coordinates = unravel(position, [self.k.index(axis.extent) for axis in axes])
        return sum(coordinate * self.k.index(getattr(axis, side)) for coordinate, axis in zip(coordinates, axes))

    def table(self, taps: Sequence[Axis], side: str) -> Pointer:
        """The offset of each point of `taps` in one operand."""
        strides = [getattr(axis, side) for axis in taps]
        points = itertools.product(*[range(_number(axis.extent)) for axis in taps])
        offsets = [ix.dot(point, strides) for point in points]
        if all(isinstance(offset, int) for offset in offsets):
            return self.k.table([_number(offset) for offset in offsets], torch.int64)
        table = self.k.stack(torch.int64, len(offsets))
        with self.k.loop(0, len(offsets)) as point:
            self.k.store(table + point, self.k.value(self.offset(point, taps, side)))
        return table


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """The same points in the same order, with as few axes as the operands' strides allow, and at least one."""
    merged: list[Axis] = []
    for axis in (axis for axis in axes if axis.extent != 1):
        if merged and (merged[-1].left, merged[-1].right) == (axis.left * axis.extent, axis.right * axis.extent):
            axis = axis._replace(extent=axis.extent * merged.pop().extent)
        merged.append(axis)
    return merged or [axes[0]]


def _points(axes: Sequence[Axis]) -> ix.Index:
    return ix.product(axis.extent for axis in axes)


def _number(index: ix.Index) -> int:
    assert isinstance(index, int), "lowering admits only static taps"
    return index
