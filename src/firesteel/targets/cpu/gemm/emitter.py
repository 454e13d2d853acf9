"""What all GEMM algorithms share: the sizes and addresses at run time, the epilogue, and the split among threads."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from firesteel.llvm.ir_builder import IRBuilder, outlined
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import Axis
from firesteel.targets.cpu.gemm.blocking import MAX_NC, GemmPlan, points
from firesteel.targets.cpu.gemm.microkernel import STRIP, Groups
from firesteel.targets.cpu.gemm.packing import PackedLayout
from firesteel.targets.cpu.gemm.primitives import Matrix, capped, ceil_div, is_one, static, unravel
from firesteel.targets.cpu.kernel import CACHE_LINE, KernelBuilder
from firesteel.targets.cpu.vectorize.statements import Epilogue

WEIGHT_READ_COST = 4  # multiply-adds that take as long as reading one weight from memory
SHALLOW = 64  # terms of a sum
LONG_EPILOGUE = 20  # instructions, from which two vectors at once hide the latency of its chains
SHORT_LINE = 8  # pixels, which are not worth a loop of their own

Side = Literal["left", "right"]


@dataclass
class GemmEmitter:
    k: KernelBuilder
    plan: GemmPlan
    operands: Sequence[PointerValue]
    packed: PackedLayout | None  # if the right operand is prepacked
    epilogue: Epilogue
    groups: Groups | None = None
    tiles: int = 1  # if the plan is for one tile of a GEMM: about how many there are

    def __post_init__(self) -> None:
        k, plan = self.k, self.plan
        self.left, self.right, *self._siblings = self.operands
        self.axes = plan.axes
        self.dtype = torch.float32 if self.groups else plan.microkernel.accumulator
        self.lanes = plan.registers.lanes
        sizes = plan.batch, plan.rows, plan.columns, plan.k_axis.extent
        self.batch, self.rows, self.columns, self.depth = map(k.index, sizes)
        self.row_order: PointerValue | None = None  # a permutation of the rows, if they are not computed in order
        weights = plan.batch * plan.columns * points(plan.axes.sums)
        k.work = (plan.rows + WEIGHT_READ_COST) * (weights // plan.microkernel.kr if plan.axes.codes else weights)
        k.flops = 2 * plan.rows * weights

    def is_streamed(self, width: ix.Index) -> bool:
        """Whether a matrix with the result's rows and this width may be too large to be found in L2."""
        return not ix.at_most(
            self.tiles * self.plan.batch * self.plan.rows * width * self.dtype.itemsize, self.k.machine.l2 // 2
        )

    @property
    def is_store_bound(self) -> bool:
        """A shallow sum spends its time storing, in pieces of rows that are too short for hardware to prefetch."""
        is_shallow = ix.at_most(points(self.plan.axes.sums), SHALLOW) and ix.at_most(MAX_NC + 1, self.plan.columns)
        return is_shallow and self.row_order is None and self.is_streamed(self.plan.columns)

    def scratch(self, rows: int, row_stride: int) -> Matrix:
        """Allocate a matrix of sums that is private to the thread."""
        return Matrix(self.k.private(self.dtype, rows * row_stride), row_stride)

    def left_matrix(self, item: IntValue) -> Matrix:
        start = self.left + self.offset(item, self.axes.batch, "left")
        return Matrix(start, self.k.index(self.plan.row_axes[0].left), self.k.index(self.plan.k_axis.left))

    def right_matrix(self, item: IntValue) -> Matrix:
        k, start = self.k, self.right
        for first, sibling in zip(map(static, self.axes.siblings), self._siblings, strict=True):
            moved = sibling + -self.offset(first, self.axes.batch, "right")  # as if they lay end to end
            start = k.at(k.select(item >= first, moved.address, start.address), start.dtype)
        start += self.offset(item, self.axes.batch, "right")
        return Matrix(start, k.index(self.plan.k_axis.right), k.index(self.axes.column.right))

    def matrices(self, item: IntValue) -> tuple[Matrix, Matrix]:
        return self.left_matrix(item), self.right_matrix(item)

    def groups_at(self, row: IntValue, column: IntValue, term: IntValue) -> Groups | None:
        if self.groups is None:
            return None
        group = term // (self.groups.steps * self.plan.microkernel.kr)
        return self.groups.at(row, column // self.plan.registers.nr, group)

    def coordinates(self, position: IntValue, axes: Sequence[Axis]) -> list[IntValue]:
        return unravel(position, [self.k.index(axis.extent) for axis in axes])

    def offset(self, position: IntValue, axes: Sequence[Axis], side: Side) -> IntValue:
        """The offset, in one operand, of the point of `axes` at a flat position."""
        coordinates = self.coordinates(position, axes)
        return sum(coordinate * self.k.index(getattr(axis, side)) for coordinate, axis in zip(coordinates, axes))

    def offset_table(self, taps: Sequence[Axis], side: Side) -> PointerValue:
        """The offsets of all points of `taps` in one operand."""
        strides = [getattr(axis, side) for axis in taps]
        offsets = [ix.dot(point, strides) for point in itertools.product(*[range(static(tap.extent)) for tap in taps])]
        if all(isinstance(offset, int) for offset in offsets):
            return self.k.table([static(offset) for offset in offsets], torch.int64)
        table = self.k.stack(torch.int64, len(offsets))
        with self.k.loop(0, len(offsets)) as point:
            self.k.store(table + point, self.k.value(self.offset(point, taps, side)))
        return table

    @contextmanager
    def each_row(
        self, top: IntValue, rows: IntValue, axes: Sequence[Axis]
    ) -> Iterator[tuple[IntValue, Sequence[IntValue]]]:
        """Loop over some rows, and give the coordinates of each. A line of an image takes one division in all."""
        k = self.k
        *outer, last = axes
        if self.row_order is not None or points(outer) == 1 or ix.at_most(last.extent, SHORT_LINE):
            with k.loop(0, rows) as row:
                yield row, self.coordinates(k.load(self.row_order + (top + row)) if self.row_order else top + row, axes)
            return
        done = k.variable(0)
        with k.repeat_while(lambda: done.value < rows):
            first = done.value
            *line, x = self.coordinates(top + first, axes)
            done.value = stop = k.min(first + (k.index(last.extent) - x), rows)
            with k.loop(first, stop, runs=True) as row:
                yield row, [*line, row + (x - first)]

    def finish(
        self, item: IntValue, sums: Matrix, top: IntValue, rows: IntValue, column: IntValue, columns: IntValue
    ) -> None:
        """Run the epilogue over a block of the result."""
        with self.each_row(top, rows, self.axes.rows) as (row, point):
            self.finish_row(item, sums.row(row), point, column, columns)

    def finish_row(
        self,
        item: IntValue,
        sums: PointerValue,
        row: Sequence[IntValue],
        column: IntValue,
        columns: IntValue,
        partial_sums: Sequence[int] = (),
    ) -> None:
        """Run the epilogue over a piece of one row. Each sum has further parts at the offsets `partial_sums`."""
        k = self.k

        def finish_vector(position: IntValue, mask: SSAValue | None, lanes: int = self.lanes) -> None:
            total = k.load(sums + position, lanes)
            for offset in partial_sums:
                total += k.load(sums + position + offset, lanes)
            self.finish_vector(item, row, column + position, total, mask)
            if self.is_store_bound and (out := self.epilogue.destination(self.indices(item, row, column + position))):
                k.prefetch(out + self.columns)  # in the next row

        done: IntValue = 0
        wide = 2 * self.lanes
        if self.epilogue.cost >= LONG_EPILOGUE and capped(self.columns, MAX_NC) >= wide:
            done = columns & -wide
            with k.loop(0, done, wide) as position:
                finish_vector(position, None, wide)
        k.each_vector(columns, self.columns, self.lanes, finish_vector, done)

    def finish_vector(
        self, item: IntValue, row: Sequence[IntValue], column: IntValue, sums: SSAValue, mask: SSAValue | None
    ) -> None:
        self.epilogue.emit(self.indices(item, row, column), sums, mask, self.axes.column.result)

    def indices(self, item: IntValue, row: Sequence[IntValue], column: IntValue) -> list[IntValue]:
        """A point of the result, as the epilogue's loops count it."""
        axes = self.axes
        indices: list[IntValue] = [0] * len(self.epilogue.kernel.loops)
        point = *self.coordinates(item, axes.batch), *row, column
        for axis, coordinate in zip((*axes.batch, *axes.rows, axes.column), point, strict=True):
            indices[axis.result] += coordinate * self.k.index(axis.scale)
        return indices


# Sharing the work among the threads: an even static split, with work stealing on top of it

WORTH_STEALING = 1 << 20  # multiply-adds for each thread
VICTIMS = 3  # the neighbours that a thread steals from
COUNTER_STRIDE = CACHE_LINE // 8  # int64 words


class Chunk(NamedTuple):
    job: IntValue
    start: IntValue
    length: IntValue
    has_next_job: SSAValue  # as far as the static split tells


@contextmanager
def chunks(
    k: KernelBuilder,
    jobs: IntValue,
    length: IntValue,
    grain: int,
    longest: IntValue | None,
    steal: IntValue | None = None,
) -> Iterator[Chunk]:
    """Loop over this thread's chunks of `jobs` ranges of `length`, cut at multiples of `grain`.

    All ranges are laid end to end and split evenly, so any number of threads is in balance. Cores differ in speed
    though, as when one shares its hardware with a neighbour. So given `steal`, the shortest chunk that is worth
    stealing, a thread that is done takes from the far end of another's share. A phase can have one such loop.
    """
    grains = ceil_div(length, grain)
    total = jobs * grains
    most = grains if longest is None else longest // grain
    first, last = k.share(total)
    position, stop = k.variable(first), k.variable(last)
    if k.is_alone or ix.at_most(k.work, 2 * WORTH_STEALING - 1):
        steal = None
    if steal is not None:
        steals = (k.threads > 1) & (k.threads * WORTH_STEALING <= k.index(k.work))
        counters, claimed = k.counters(), k.stack(torch.int64, 2)
        with k.when(steals):
            stop.value = first

    def has_work() -> SSAValue:
        if steal is not None:
            with k.when(steals & (position.value >= stop.value)):
                _claim_chunk(k, claimed, counters, k.thread, k.threads, total, grains, most, ceil_div(steal, grain))
                position.value, stop.value = k.load(claimed), k.load(claimed + 1)
        return position.value < stop.value

    with k.repeat_while(has_work):
        here = position.value
        job: IntValue = 0 if is_one(jobs) else k.divide(here, grains)
        start = here - job * grains
        count = k.min(k.min(stop.value - here, grains - start), most)
        has_next_job = (here >= first) & (last > (job + 1) * grains)
        yield Chunk(job, start * grain, k.min(count * grain, length - start * grain), has_next_job)
        position.value = here + count


@outlined
def _claim_chunk(
    b: IRBuilder,
    claimed: PointerValue,
    counters: PointerValue,
    thread: SSAValue,
    threads: SSAValue,
    total: IntValue,
    period: IntValue,
    most: IntValue,
    least: IntValue,
) -> None:
    """Store the start and the stop of the next chunk in `claimed`. It is empty once there is nothing more to take.

    The two halves of a thread's counter hold what was taken from each end of its share. Chunks shrink with what is
    left, so that the threads end together, and none crosses a multiple of `period`.
    """
    b.store(claimed, b.value(0, torch.int64, 2))
    distance = b.variable(0)
    with b.repeat_while(lambda: distance.value < b.min(threads, VICTIMS + 1)):
        is_own = distance.value.eq(0)
        owner = (thread + distance.value) % threads
        first, stop = b.divide(owner * total, threads), b.divide((owner + 1) * total, threads)
        untaken = lambda counter: (first + (counter & 0xFFFFFFFF), stop - (counter >> 32))
        low, high = untaken(b.atomic_load(counters + owner * COUNTER_STRIDE))
        distance.value += 1
        with b.when(low < high):
            to_boundary = b.select(is_own, period - low % period, (high - 1) % period + 1)
            size = b.min(b.min(to_boundary, most), high - low)
            half = b.max((high - low) >> 1, least)
            size = b.select(size < half + least, size, half)
            low, high = untaken(b.atomic_add(counters + owner * COUNTER_STRIDE, b.select(is_own, size, size << 32)))
            with b.when(low < high):
                b.store(claimed, b.select(is_own, low, b.max(low, high - size)))
                b.store(claimed + 1, b.select(is_own, b.min(low + size, high), high))
                distance.value = threads


@contextmanager
def strips(b: IRBuilder, rows: IntValue) -> Iterator[tuple[IntValue, SSAValue]]:
    """Loop over the start and height of each strip. The last takes the remainder too, for its tiles to even out."""
    last = b.max(b.value(rows) // STRIP - 1, 0) * STRIP
    with b.loop(0, last + 1, STRIP, runs=True) as row:
        yield row, b.select(last.eq(row), rows - row, STRIP)
