"""The blocked GEMM: pack each KC x NC block of the right operand, and run strips of rows past it.

The loop nest is the same for matrices and convolutions. They differ in how it reads a strip of the left operand and
in where the panels come from.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from firesteel.llvm.ssa import Condition, IntValue, PointerValue, SSAValue
from firesteel.loops.ir import index as ix
from firesteel.targets.cpu.gemm.blocking import MANY_ROWS, GemmPlan, points
from firesteel.targets.cpu.gemm.emitter import GemmEmitter, chunks, strips
from firesteel.targets.cpu.gemm.microkernel import MAX_MR, STRIP, STRIP_CAPACITY, BlockGemm, Indirection
from firesteel.targets.cpu.gemm.packing import PackedLayout, Panels, as_words, pack, unpack
from firesteel.targets.cpu.gemm.prefetch import Prefetcher
from firesteel.targets.cpu.gemm.primitives import Matrix, capped, ceil_div, is_one, round_up, static, unravel
from firesteel.targets.cpu.gemm.team_grid import Grid, choose_grid, partition_grain

WORTH_PACKING = 4 * STRIP  # rows for which a thread packs a block again
MIN_GAPPED_PANELS = 3  # then a strip has a tile to prefetch each two of its rows
MAX_PARTITION = 768  # rows
MAX_WEIGHTS_PER_ROW = 3  # beyond this, reading the weights for each partition costs more than the rows' locality saves


class CacheBlock(NamedTuple):  # of the right operand
    first: IntValue  # term of the sum
    depth: IntValue
    column: IntValue
    columns: IntValue
    is_last: Condition  # of the sum


class StridedOperand:
    """A right operand that is packed block by block."""

    def __init__(self, g: GemmEmitter, item: IntValue) -> None:
        self.g, self.k, self.plan = g, g.k, g.plan
        self.matrix = g.right_matrix(item)

    def panels(self, block: CacheBlock, tap_stride: IntValue) -> Panels:
        source = self.matrix.at(block.first, block.column)
        panels = self.allocate(block.depth)
        self.pack(source, panels, block, tap_stride)
        return panels

    def allocate(self, depth: IntValue) -> Panels:
        """A spare row in each panel keeps them out of one another's cache sets while they are filled."""
        blocks, layout = self.plan.blocks, self.plan.registers.layout
        steps = lambda depth: depth * self.plan.taps // layout.kr + 1
        words = max(each.nc * steps(each.kc) for each in (blocks.many_rows, blocks.few_rows))
        return Panels(self.k.private(layout.word, words), layout.nr, steps(depth) * layout.nr)

    def pack(self, source: Matrix, panels: Panels, block: CacheBlock, tap_stride: IntValue) -> None:
        pack(self.k, self.plan.registers.layout, source, panels, block.depth, block.columns)

    def prefetch_after(self, block: CacheBlock, prefetcher: Prefetcher, tiles: IntValue, goes_on: SSAValue) -> None:
        """Spread the reading of the next block over this one's tiles. If `goes_on`, the next columns follow these."""
        k, matrix = self.k, self.matrix
        terms, steps, has_next, first, column = _following(self.g, block, goes_on)
        if is_one(matrix.column_stride):
            prefetcher.rows(matrix.at(first, column), k.select(has_next, block.depth, 0), block.columns, steps)
        else:  # the next columns lie in one piece, of which each block of the sum takes its share
            start = matrix.at(0, block.column + block.columns).start + block.first * self.plan.taps * block.columns
            prefetcher.span(start, k.select(goes_on, terms * block.columns, 0), tiles, steps)


class PrepackedOperand:
    def __init__(self, g: GemmEmitter, item: IntValue, layout: PackedLayout) -> None:
        self.g, self.layout, self.taps = g, layout, g.plan.taps
        self.row_size = self.taps * round_up(g.columns, layout.nr)
        self.start = g.right.view(layout.dtype) + self._elements(item * (g.depth * self.row_size))

    def stored(self, first: IntValue, depth: IntValue, column: IntValue) -> Panels:
        """The panels from `column` on, in the block of `depth` terms from `first`."""
        start, layout = self._address(first, column * depth), self.layout
        return Panels(start.view(layout.word), layout.nr, self._elements(depth // layout.kr * layout.nr * self.taps))

    def panels(self, block: CacheBlock, tap_stride: IntValue) -> Panels:
        """Codes that are narrower than the microkernel takes them are decoded once for all the rows."""
        plan, k = self.g.plan, self.g.k
        stored, packed = self.stored(block.first, block.depth, block.column), self.layout._replace(kc=None)
        if packed == (layout := plan.registers.layout):
            return stored
        scratch = k.private(layout.word, math.prod(plan.blocks.largest) * self.taps // layout.kr)
        rows = ceil_div(block.columns, layout.nr) * stored.panel_stride // layout.nr
        unpack(k, stored.start, scratch, rows, packed=packed, to=layout)
        return Panels(scratch, layout.nr, tap_stride * self.taps)

    def prefetch_after(self, block: CacheBlock, prefetcher: Prefetcher, tiles: IntValue, goes_on: SSAValue) -> None:
        k = self.g.k
        _, steps, has_next, first, column = _following(self.g, block, goes_on)
        depth = k.min(self.g.depth - first, static(self.layout.kc))
        size = k.select(has_next, self._elements(depth * self.taps * block.columns), 0)
        prefetcher.span(self._address(first, column * depth), size, tiles, steps)

    def _address(self, first: IntValue, skipped: IntValue) -> PointerValue:
        """The address in the block at term `first`, past `skipped` weights of each tap."""
        return self.start + self._elements(first * self.row_size + skipped * self.taps)

    def _elements(self, weights: IntValue) -> IntValue:
        return weights // self.layout.codes_per_element


def _following(
    g: GemmEmitter, block: CacheBlock, goes_on: SSAValue
) -> tuple[IntValue, IntValue, SSAValue, IntValue, IntValue]:
    """A block's terms and steps, whether another follows it, and the term and the column at which that starts."""
    terms = block.depth * g.plan.taps
    steps = terms // g.plan.microkernel.kr
    has_next = goes_on | ~g.k.value(block.is_last)
    first = g.k.pick(block.is_last, 0, block.first + block.depth)
    return terms, steps, has_next, first, g.k.pick(block.is_last, block.column + block.columns, block.column)


def prepack(plan: GemmPlan, right: torch.Tensor) -> tuple[torch.Tensor, PackedLayout]:
    batch = [plan.axes.experts] if plan.axes.experts else plan.axes.batch
    axes = [*batch, *plan.tap_axes, plan.k_axis, plan.axes.column]
    matrices = right.as_strided([static(axis.extent) for axis in axes], [static(axis.right) for axis in axes])
    layout = plan.packed_layout
    return layout.pack_tensor(matrices.reshape(static(points(batch)), plan.taps, -1, static(plan.columns))), layout


def _matrix_strip(g: GemmEmitter, left: Matrix, top: IntValue, rows: IntValue, depth: IntValue) -> Matrix:
    """Some rows of the left operand as the microkernel reads them, which is in place if at all possible."""
    k, microkernel = g.k, g.plan.microkernel
    left = left.at(top)
    if not g.plan.packs_left:
        return as_words(left.transposed, microkernel.kr).transposed
    layout = PackedLayout(microkernel.left, microkernel.kr, g.plan.registers.nr)
    stride = round_up(g.plan.blocks.largest.kc, 2 * g.lanes) + 2 * g.lanes
    copy = k.private(layout.word, STRIP_CAPACITY * stride)
    if layout.kr > 1:  # the terms of a word lie in different contiguous columns, so the copy is column-major too
        pack(k, layout._replace(nr=g.lanes), left.transposed, Panels(copy, 2 * STRIP, g.lanes), depth, rows)
        return Matrix(copy, 1, 2 * STRIP)
    pack(k, layout, left, Panels(copy, stride, layout.nr), rows, depth)
    return Matrix(copy, stride)


def _prefetch_strip(g: GemmEmitter, prefetcher: Prefetcher, strip: Matrix, rows: IntValue, block: CacheBlock) -> None:
    """Rows that are not in L2 meet too few panels to make up for the wait. This takes half of a strip's tiles."""
    k, registers, steps = g.k, g.plan.registers, block.depth // g.plan.microkernel.kr
    tiles = ceil_div(STRIP // registers.mr * ceil_div(block.columns, registers.nr), 2)
    at_once = lambda: prefetcher.span(strip.start, rows * block.depth, tiles, steps)
    k.either(
        k.value(block.depth).eq(strip.row_stride), at_once, lambda: prefetcher.rows(strip, rows, block.depth, steps)
    )


def emit(
    g: GemmEmitter,
    operand: type[StridedOperand] = StridedOperand,
    indirect: Callable[[IntValue, IntValue, IntValue], Indirection] | None = None,
) -> None:
    """A convolution's `indirect(top, rows, tap_stride)` emits the offsets of a strip of rows."""
    k, plan, registers, blocks = g.k, g.plan, g.plan.registers, g.plan.blocks
    kc, nc = (k.pick(g.rows >= MANY_ROWS, *both) for both in zip(blocks.many_rows, blocks.few_rows))
    depth = k.max(g.depth, 1)
    prefetcher = Prefetcher.idle(k)
    held_rows = STRIP_CAPACITY if blocks.mc is None else capped(g.rows, blocks.mc) + MAX_MR
    sums = g.scratch(held_rows, blocks.largest.nc + g.lanes)  # the padding keeps rows out of one another's cache sets

    partitions, nc = _grid(g, nc)
    partition_rows = g.rows if is_one(partitions) else round_up(ceil_div(g.rows, partitions), partition_grain(g))
    column_blocks = ceil_div(g.columns, nc)
    is_one_block = is_one(column_blocks) and blocks.mc is None
    is_far = k.has_large_team or (plan.k_axis.left == 1 and g.is_streamed(plan.k_axis.extent))
    streams_left = is_far and not indirect
    jobs = g.batch * partitions * column_blocks
    steal = STRIP if g.packed else WORTH_PACKING
    with chunks(k, jobs, partition_rows, registers.mr, blocks.mc, steal) as chunk:
        item, partition, column_block = unravel(chunk.job, [g.batch, partitions, column_blocks])
        left = g.left_matrix(item)
        right = PrepackedOperand(g, item, g.packed) if g.packed else operand(g, item)
        top = chunk.start + partition * partition_rows
        column = column_block * nc
        rows = k.min(chunk.length, g.rows - top)
        columns = k.min(g.columns - column, nc)
        tiles = ceil_div(rows, registers.mr) * ceil_div(columns, registers.tile_columns)
        if streams_left:  # the other half prefetch the next strip
            tiles = ceil_div(tiles, 2)
        goes_on = chunk.has_next_job & (column + nc < g.columns)
        with k.when(rows > 0), k.loop(0, depth, kc, runs=True) as first:
            block = CacheBlock(first, k.min(g.depth - first, kc), column, columns, is_last=first + kc >= depth)
            tap_stride = block.depth // plan.microkernel.kr * registers.nr
            panels = right.panels(block, tap_stride)
            right.prefetch_after(block, prefetcher, tiles, goes_on)
            with strips(k, rows) as (row, height):
                out = sums if blocks.mc is None else sums.at(row)
                steps = block.depth // plan.microkernel.kr
                strip = left.at(0, first)
                indirection = indirect(top + row, height, tap_stride) if indirect else None
                if not indirection:
                    strip = _matrix_strip(g, strip, top + row, height, block.depth)
                if plan.packs_left and not is_one(left.column_stride):  # a strip is a little of many pages
                    following = left.at(top + row + height, first).transposed
                    prefetcher.urgent.edge(following, k.select(row + height < rows, block.depth, 0), STRIP, steps)
                elif is_one_block and g.row_order is None:
                    _prefetch_rows(g, prefetcher, item, top + row, height, steps)
                elif g.is_store_bound:
                    _prefetch_result(g, prefetcher.urgent, item, top + row, height, block)
                elif streams_left:
                    ahead = k.min(rows - row - height, STRIP)
                    _prefetch_strip(g, prefetcher.urgent, left.at(top + row + height, first), ahead, block)
                gemm = BlockGemm(strip, panels, out, height, columns, steps, first > 0, prefetcher, indirection)
                gemm._replace(groups=g.groups_at(top + row, column, first)).emit(k, registers)
                with k.when(block.is_last):
                    g.finish(item, out, top + row, height, column, columns)


def _prefetch_rows(
    g: GemmEmitter, prefetcher: Prefetcher, item: IntValue, top: IntValue, rows: IntValue, steps: IntValue
) -> None:
    """With one block of weights, memory traffic is all rows: fetch this strip's of the result, and the next one's own.

    Hardware only prefetches while they are read and written, which is a small part of a strip's time.
    """
    k, plan = g.k, g.plan
    tiles = ceil_div(rows, plan.registers.mr) * ceil_div(g.columns, plan.registers.nr)
    pitch = plan.row_axes[-1].left
    reads = plan.k_axis.left == 1 and ix.at_most(pitch, 2 * points(plan.axes.sums)) and g.is_streamed(pitch)
    out = g.epilogue.destination(g.indices(item, g.coordinates(top, g.axes.rows), 0))
    if out and g.is_streamed(plan.columns):
        if reads:
            tiles = k.max(tiles >> 1, 1)
        out_pitch = g.epilogue.store_stride(g.axes.rows[-1].result)
        has_gaps = isinstance(out_pitch, int) and ix.at_most(plan.columns + 1, out_pitch)  # as a piece of a `cat` has
        if has_gaps and ix.at_most(MIN_GAPPED_PANELS * plan.registers.nr, plan.columns):
            prefetcher.urgent.rows(Matrix(out, static(out_pitch)), k.min(rows, 2 * tiles), g.columns, steps)
        else:
            prefetcher.urgent.span(out, rows * g.columns, tiles, steps)
    if reads:
        last_line = sum(axis.left * (axis.extent - 1) for axis in plan.tap_axes if not ix.at_most(axis.left, pitch))
        start = g.left_matrix(item).start + (g.offset(top + rows, plan.row_axes, "left") + k.index(last_line))
        prefetcher.span(start, STRIP * k.index(pitch), tiles, steps)


def _prefetch_result(
    g: GemmEmitter, prefetcher: Prefetcher, item: IntValue, top: IntValue, rows: IntValue, block: CacheBlock
) -> None:
    if out := g.epilogue.destination(g.indices(item, g.coordinates(top, g.axes.rows), block.column)):
        prefetcher.long_rows(Matrix(out, g.columns), rows, block.columns, block.depth // g.plan.microkernel.kr)


def _grid(g: GemmEmitter, nc: IntValue) -> Grid:
    """Cut a tall GEMM along M, and any GEMM as suits a large team. Each partition packs the blocks again.

    A thread then keeps to rows that it has probably just written, and they stay in cache for all the blocks.
    """
    k, rows = g.k, g.rows
    weights = g.columns * g.plan.taps  # for each term of a row
    is_tall = (rows >= 2 * WORTH_PACKING) & (MAX_WEIGHTS_PER_ROW * rows >= weights) & (g.columns > nc)
    threads_per_item = ceil_div(k.threads, k.max(g.batch, 1))
    if k.has_large_team:
        grid = choose_grid(g, k.value(threads_per_item), nc)
        fitting = round_up(ceil_div(rows, MAX_PARTITION), grid.partitions)
        return grid._replace(partitions=k.pick(is_tall, fitting, grid.partitions))
    if is_tall is False:
        return Grid(1, nc)
    wanted = k.min(round_up(ceil_div(rows, MAX_PARTITION), threads_per_item), rows // WORTH_PACKING)
    return Grid(k.pick(is_tall, wanted, 1), nc)
