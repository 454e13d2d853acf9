"""The schedules for a sum of products over strided memory: matrix products and convolutions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial

import torch
from torch.nn import functional as F

from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import Axis
from firesteel.targets.cpu.gemm import borders, flipped, gemv, unpacked
from firesteel.targets.cpu.gemm.blocking import MANY_ROWS, MOST_COMBINED, WIDEST, Plan, merged, number, points
from firesteel.targets.cpu.gemm.microkernel import STRIP, TALLEST, Panels, Windows, multiply
from firesteel.targets.cpu.gemm.outlining import Matrix, capped, ceil_div, is_one, may_be_ragged, pick, round_up
from firesteel.targets.cpu.gemm.pack import as_pairs, pack, pack_filters
from firesteel.targets.cpu.gemm.prefetch import Ahead
from firesteel.targets.cpu.gemm.work import STRIP_ROOM, each_vector, runs, strips, unravel
from firesteel.targets.cpu.kernel import KernelBuilder
from firesteel.targets.cpu.vectorize.statements import Epilogue

STREAMED_COLUMNS = 2048  # in one run
SHORTEST_RUN = 4 * STRIP  # rows that are worth packing a block again for
TALLEST_BAND = 768
PACKING_COST = 8  # rows that take as long as packing
LONG_EPILOGUE, ABREAST = 20, 2
STREAMING_COST = 4  # multiply-adds that take as long as reading one weight from memory


class Contraction:
    """Writes one kernel."""

    def __init__(self, k: KernelBuilder, plan: Plan, operands: Sequence[PointerValue], epilogue: Epilogue) -> None:
        self.k, self.plan, self.axes, self.epilogue = k, plan, plan.axes, epilogue
        (self.left, self.right, *self.siblings), self.is_packed = operands, plan.is_packed
        self.dtype, self.lanes = plan.dtype, plan.tiling.lanes
        sizes = plan.jobs, plan.rows, plan.columns, plan.inner.extent
        self.jobs, self.rows, self.columns, self.depth = map(k.index, sizes)
        self.order: PointerValue | None = None  # the result's rows as the tiles meet them, if that is not in turn
        self.needed: PointerValue | None = None
        k.work = plan.jobs * (plan.rows + STREAMING_COST) * plan.columns * points(plan.axes.sums)
        k.flops = 2 * plan.jobs * plan.rows * plan.columns * points(plan.axes.sums)

    @classmethod
    def prepacked(cls, plan: Plan, right: torch.Tensor) -> torch.Tensor | None:
        """A constant right operand as whole panels, or None where the schedule would not pack it anyway.

        They lie as `[job, block of the sum, panel, tap, term, column]`, so that each block is in one piece.
        """
        if plan.streamed_rows and ix.at_most(plan.rows, MOST_COMBINED):
            return None
        axes, width = [*plan.axes.batch, *plan.taps, plan.inner, plan.axes.column], plan.tiling.width
        matrices = right.as_strided([axis.extent for axis in axes], [axis.right for axis in axes])
        matrices = matrices.reshape(plan.jobs, plan.segments, -1, plan.columns)
        if missing := -number(plan.columns) % width:
            matrices = F.pad(matrices, [0, missing])
        blocks = [
            block.unflatten(3, (-1, width)).unflatten(2, (-1, plan.per_step)).permute(0, 4, 1, 2, 5, 3)
            for block in matrices.split(plan.blocks.largest.depth, 2)
        ]
        panels = blocks[0] if len(blocks) == 1 else torch.cat([block.flatten(1) for block in blocks], 1)
        return panels if plan.per_step == 2 else panels.to(plan.dtype)

    def schedule(self) -> None:
        k, plan, rows = self.k, self.plan, self.rows
        few, several = (0, 0) if self.is_packed else (plan.streamed_rows, plan.flipped_rows)
        idle = -rows & (self.lanes // flipped.lanes_for_a_row(plan) - 1)  # rows that would only fill a vector
        flips = several > few and (rows <= several) & (idle < PACKING_COST)
        spares_packing = plan.unpacked_rows > few and rows <= plan.unpacked_rows
        not_flipped = partial(k.either, spares_packing, partial(unpacked.schedule, self), self._tile)
        not_streamed = partial(k.either, flips, partial(flipped.schedule, self), not_flipped)
        k.either(few > 0 and rows <= few, self._stream, not_streamed)

    def _stream(self) -> None:
        k, plan = self.k, self.plan
        block = round_up(capped(self.columns, STREAMED_COLUMNS), self.lanes) + self.lanes
        out = Matrix(k.private(self.dtype, round_up(capped(self.rows, plan.streamed_rows), 4) * block), block)
        with runs(k, self.jobs, self.columns, self.lanes, STREAMED_COLUMNS) as (job, column, columns, _):
            left, right = self.operands(job)
            right, depth = right.at(0, column), self.depth
            if plan.per_step == 2 and is_one(left.across) and is_one(right.down):
                left, right, depth = as_pairs(left.transposed).transposed, as_pairs(right), depth // 2
            gemv.stream(k, left, right, out, self.rows, columns, depth, may_be_ragged(self.columns, self.lanes))
            self.finish(job, out, 0, self.rows, column, columns)

    def _tile(self) -> None:
        """For each block of the right operand: pack it, then run the rows past it while asking for the next block."""
        k, tiling, blocks = self.k, self.plan.tiling, self.plan.blocks
        deepest, width = (pick(k, self.rows >= MANY_ROWS, *both) for both in zip(blocks.for_many, blocks.for_few))
        across, depth, ahead = ceil_div(self.columns, width), k.max(self.depth, 1), Ahead.idle(k)
        stride = blocks.largest.width + self.lanes  # keeps rows out of one another's cache sets
        room = STRIP_ROOM if blocks.height is None else capped(self.rows, blocks.height) + TALLEST
        sums = Matrix(k.private(self.dtype, room * stride), stride)

        if order := borders.order_for(self.plan):
            self.order, self.needed = (k.table(each, torch.int64) for each in order)
        bands, band = self._bands(across)
        shortest = STRIP if self.is_packed else SHORTEST_RUN
        with runs(k, self.jobs * bands * across, band, tiling.height, blocks.height, shortest) as run:
            task, top, rows, goes_on = run
            job, which, block = unravel(task, [self.jobs, bands, across])
            left, right = self.operands(job)
            top, column = top + which * band, block * width
            rows, columns = k.min(rows, self.rows - top), k.min(self.columns - column, width)
            tiles = ceil_div(rows, tiling.height) * ceil_div(columns, tiling.width)
            goes_on &= column + width < self.columns
            with k.when(rows > 0), k.loop(0, depth, deepest, runs=True) as first:
                count, is_last = k.min(self.depth - first, deepest), first + deepest >= depth
                panels, apart = self.panels(right, first, column, count, columns)
                self.ask_for_next(ahead, right, first, column, count, columns, tiles, is_last, goes_on)
                with strips(k, rows) as (row, height):
                    out, steps = sums if blocks.height is None else sums.at(row), count // self.plan.per_step
                    strip, windows = self._strip(left.at(0, first), top + row, height, count, apart)
                    if self.plan.copies_strips and not is_one(left.across):  # a little of many pages
                        following = left.at(top + row + height, first).transposed
                        ahead.urgent.edge(following, k.select(row + height < rows, count, 0), STRIP, steps)
                    multiply(k, strip, panels, out, height, columns, steps, first > 0, ahead, tiling, windows)
                    with k.when(is_last):
                        self.finish(job, out, top + row, height, column, columns)

    def _bands(self, blocks: IntValue) -> tuple[IntValue, IntValue]:
        """How many bands the rows of a tall product are cut into, and their height. Each packs the blocks again.

        A thread then keeps to rows that it has probably just written, and they stay in cache for all the blocks.
        """
        k, rows = self.k, self.rows
        weights = self.columns * self.plan.segments  # for each channel of a row
        is_tall = (rows >= 2 * SHORTEST_RUN) & (3 * rows >= weights) & (blocks > 1)
        if is_tall is False:
            return 1, rows
        for_each = ceil_div(k.threads, k.max(self.jobs, 1))
        wanted = k.min(round_up(ceil_div(rows, TALLEST_BAND), for_each), rows // SHORTEST_RUN)
        bands = pick(k, is_tall, wanted, 1)
        return bands, round_up(ceil_div(rows, bands), self.plan.tiling.height)

    def _strip(
        self, left: Matrix, top: IntValue, rows: IntValue, count: IntValue, apart: IntValue
    ) -> tuple[Matrix, Windows | None]:
        """Some rows of the left operand, as tiles can read them. That is where they lie, if at all possible."""
        k, plan = self.k, self.plan
        if not plan.is_plain:
            offsets = k.stack(torch.int64, STRIP_ROOM)
            with k.loop(0, rows, runs=True) as row:
                k.store(offsets + row, k.value(self.offset(self._row(top + row), plan.row_axes, "left")))
            needed = None if self.needed is None else self.needed + top
            return left, Windows(offsets, self.table(plan.taps, "left"), plan.segments, apart, needed)
        left, width = left.at(top), plan.tiling.width
        if not plan.copies_strips:
            return as_pairs(left.transposed).transposed if plan.per_step == 2 else left, None
        stride = round_up(plan.blocks.largest.depth, 2 * self.lanes) + 2 * self.lanes
        copy = Matrix(k.private(plan.factors, STRIP_ROOM * stride), stride)
        if plan.per_step == 2:  # the pairs lie across rows that are contiguous
            pack(k, left.transposed, Panels(copy.start, 2 * STRIP, self.lanes), count, rows, self.lanes)
            return Matrix(copy.start, 1, 2 * STRIP), None
        pack(k, left, Panels(copy.start, copy.down, width), rows, count, width)
        return copy, None

    def panels(
        self, right: Matrix, first: IntValue, column: IntValue, count: IntValue, columns: IntValue
    ) -> tuple[Panels, IntValue]:
        """A block as tiles walk it, and how far apart its segments start."""
        k, plan, width = self.k, self.plan, self.plan.tiling.width
        segment = count // plan.per_step * width
        if self.is_packed:
            start = right.at(first, column * count).start
            return Panels(start.view(plan.factors), width, segment * plan.segments), segment
        block, panels = right.at(first, column), self.empty_panels(count)
        if not plan.taps:
            pack(k, block, panels, count, columns, width)
            return panels, segment

        def tap_by_tap() -> None:
            offsets = self.table(plan.taps, "right")
            with k.loop(0, plan.segments) as tap:
                source = block._replace(start=block.start + k.load(offsets + tap))
                pack(k, source, panels._replace(start=panels.start + tap * segment), count, columns, width)

        run, *others = merged([axis._replace(left=0) for axis in (plan.inner, *plan.taps)])
        is_one_run = not others and run.right == 1 and plan.per_step == 1  # as in the usual filters
        at_once = partial(pack_filters, k, block, panels, count, columns, width, plan.segments)
        k.either(is_one_run and count * plan.segments >= self.lanes, at_once, tap_by_tap)
        return panels, segment

    def empty_panels(self, count: IntValue) -> Panels:
        """A spare row in each keeps them out of one another's cache sets while they are filled."""
        plan, width = self.plan, self.plan.tiling.width
        room = max(each.width * (each.depth * plan.segments // plan.per_step + 1) for each in plan.blocks[:2])
        return Panels(self.k.private(plan.factors, room), width, (count * plan.segments // plan.per_step + 1) * width)

    def ask_for_next(
        self,
        ahead: Ahead,
        right: Matrix,
        first: IntValue,
        column: IntValue,
        count: IntValue,
        columns: IntValue,
        tiles: IntValue,
        is_last: SSAValue | bool,
        goes_on: SSAValue,
    ) -> None:
        """Spread the reading of the next block over this block's tiles."""
        k, terms = self.k, count * self.plan.segments
        steps, is_more = terms // self.plan.per_step, goes_on | ~k.value(is_last)
        next_first, next_column = pick(k, is_last, 0, first + count), pick(k, is_last, column + columns, column)
        if self.is_packed:
            next_count = k.min(self.depth - next_first, self.plan.blocks.largest.depth)
            size = k.select(is_more, next_count * self.plan.segments * columns, 0)
            ahead.span(right.at(next_first, next_column * next_count).start, size, tiles, steps)
        elif is_one(right.across):
            ahead.rows(right.at(next_first, next_column), k.select(is_more, count, 0), columns, steps)
        else:  # the next columns lie in one piece, of which each block of the sum asks for its share
            start = right.at(0, column + columns).start + first * self.plan.segments * columns
            ahead.span(start, k.select(goes_on, terms * columns, 0), tiles, steps)

    def finish(
        self,
        job: IntValue,
        sums: Matrix,
        top: IntValue,
        rows: IntValue,
        column: IntValue,
        columns: IntValue,
        twin: int = 0,
    ) -> None:
        """Run the epilogue over a block of the result. With `twin`, each sum has a second half that far on."""
        with self.k.loop(0, rows) as row:
            point = self.coordinates(self._row(top + row), self.axes.rows)
            self.finish_row(job, sums.row(row), point, column, columns, twin)

    def _row(self, turn: IntValue) -> IntValue:
        return turn if self.order is None else self.k.load(self.order + turn)

    def finish_row(
        self,
        job: IntValue,
        sums: PointerValue,
        row: Sequence[IntValue],
        column: IntValue,
        columns: IntValue,
        twin: int = 0,
    ) -> None:
        k, axes = self.k, self.axes
        indices: list[IntValue] = [0] * len(self.epilogue.kernel.loops)
        point = *self.coordinates(job, axes.batch), *row, column
        for axis, coordinate in zip((*axes.batch, *axes.rows, axes.column), point, strict=True):
            indices[axis.result] += coordinate * k.index(axis.scale)

        def finish_vector(position: IntValue, mask: SSAValue | None, lanes: int = self.lanes) -> None:
            here = [index + position if axis == axes.column.result else index for axis, index in enumerate(indices)]
            total = k.load(sums + position, lanes)
            if twin:
                total += k.load(sums + position + twin, lanes)
            self.epilogue.emit(here, total, mask, axes.column.result)

        done: IntValue = 0
        if self.epilogue.cost >= LONG_EPILOGUE and capped(self.columns, WIDEST) >= ABREAST * self.lanes:
            done = columns & -(ABREAST * self.lanes)  # several vectors at once hide the latency of long chains
            with k.loop(0, done, ABREAST * self.lanes) as position:
                finish_vector(position, None, ABREAST * self.lanes)
        each_vector(k, columns, self.columns, self.lanes, finish_vector, done)

    def coordinates(self, position: IntValue, axes: Sequence[Axis]) -> list[IntValue]:
        return unravel(position, [self.k.index(axis.extent) for axis in axes])

    def operands(self, job: IntValue) -> tuple[Matrix, Matrix]:
        index, plan, batch = self.k.index, self.plan, self.axes.batch
        left = Matrix(self.left + self.offset(job, batch, "left"), index(plan.row_axes[0].left), index(plan.inner.left))
        if self.is_packed:  # a block of `count` terms starts at (first, column * count)
            down = plan.segments * round_up(self.columns, plan.tiling.width)
            return left, Matrix(self.right + job * (self.depth * down), down, plan.segments)
        right = self.right
        for first, sibling in zip(map(number, self.axes.siblings), self.siblings, strict=True):
            moved = sibling + -self.offset(first, batch, "right")  # as if they lay end to end
            right = self.k.at(self.k.select(job >= first, moved.address, right.address), right.dtype)
        right += self.offset(job, batch, "right")
        return left, Matrix(right, index(plan.inner.right), index(self.axes.column.right))

    def offset(self, position: IntValue, axes: Sequence[Axis], side: str) -> IntValue:
        """Where the point of `axes` at a flat position lies in one operand."""
        coordinates = self.coordinates(position, axes)
        return sum(coordinate * self.k.index(getattr(axis, side)) for coordinate, axis in zip(coordinates, axes))

    def table(self, taps: Sequence[Axis], side: str) -> PointerValue:
        """The offset of each point of `taps` in one operand."""
        strides = [getattr(axis, side) for axis in taps]
        offsets = [ix.dot(point, strides) for point in itertools.product(*[range(number(tap.extent)) for tap in taps])]
        if all(isinstance(offset, int) for offset in offsets):
            return self.k.table([number(offset) for offset in offsets], torch.int64)
        table = self.k.stack(torch.int64, len(offsets))
        with self.k.loop(0, len(offsets)) as point:
            self.k.store(table + point, self.k.value(self.offset(point, taps, side)))
        return table
