"""Emits the parallel loops of a kernel: shares them among the threads, and vectorizes the last one."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from typing import NamedTuple

import torch

from firesteel.llvm.ir_builder import IRBuilder, outlined
from firesteel.llvm.ssa import Condition, IntValue, PointerValue
from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.targets.cpu.kernel import CACHE_LINE, KernelBuilder
from firesteel.targets.cpu.vectorize import cost_model
from firesteel.targets.cpu.vectorize.cost_model import LOAD_STRIDES, estimate, exceeds_l2, indirect_symbols
from firesteel.targets.cpu.vectorize.serial_loops import BodyEmitter, RowBlock, vector_loop
from firesteel.targets.cpu.vectorize.statements import Point

ENOUGH_PARTS, PARTS_PER_THREAD = 512, 32  # for a team of any size to get even shares
SMALL_PART = 1024  # points, not worth dividing further
BLOCK_WIDTH, BLOCK_ROWS = 2048, 16


def emit_launch(k: KernelBuilder, launch: ir.Launch) -> None:
    start = Point.start(k, launch)
    k.work = start.in_program_names(cost_model.work(launch.kernel)) if launch.kernel.loops else 0  # one thread
    emit_loops(start)


def emit_loops(start: Point) -> None:
    k, kernel = start.k, start.kernel
    start.hoists_loads = True
    if cost_model.vectorizes_serial_loops(k.machine, kernel):
        return _by_scalars(start, BodyEmitter(start, lanes=None))
    loop = kernel.loops[-1]
    if plan := _find_transposition(kernel):
        return _by_tiles(start, plan, cost_model.lanes_for(k.machine, loop, kernel.body))
    if cost_model.vectorizes_across_rows(k.machine, kernel):
        return _across_rows(start)
    lanes = cost_model.lanes_for(k.machine, loop, kernel.body, estimate(*kernel.loops))
    body = BodyEmitter(start, lanes)
    cost, gapped = cost_model.cost(analysis.flattened(kernel.body)), cost_model.gapped_rows(k.machine, kernel)

    def innermost(point: Point, first: IntValue, stop: IntValue) -> None:
        if cost_model.blocks_rows(k.machine, kernel):
            return _by_row_blocks(point, first, stop, lanes, cost, body)
        if isinstance(first, int) and isinstance(stop, int) and cost_model.unrolls_rows(kernel, lanes):
            for index in range(first, stop, lanes):
                body.run(point.vector_at(loop, index, lanes, k.first(stop - index, lanes)))
            return None
        with k.when(_stores_anything(point)):
            vector_loop(point, loop, first, stop, lanes, cost, emit_vector)

    def emit_vector(point: Point) -> None:
        point.prefetch(gapped)
        body.run(point)

    _share_loops(start, kernel.loops, lanes, innermost)


def _by_scalars(start: Point, body: BodyEmitter) -> None:
    def innermost(point: Point, first: IntValue, stop: IntValue) -> None:
        with point.k.loop(first, stop, runs=True) as index:
            body.run(point.at(dict.fromkeys(point.kernel.loops[-1:], index)))

    _share_loops(start, start.kernel.loops, 1, innermost)


def _across_rows(start: Point) -> None:
    k, body = start.k, start.kernel.body
    *loops, row = start.kernel.loops
    lanes = cost_model.lanes_for(k.machine, loops[-1], body)

    def emit_rows(point: Point) -> None:
        with k.loop(0, point.scalar_index(ix.extent_of(row)), runs=True) as index:
            point.at({row: index}).run(*body)

    def innermost(point: Point, first: IntValue, stop: IntValue) -> None:
        vector_loop(point, loops[-1], first, stop, lanes, cost_model.cost(body), emit_rows)

    _share_loops(start, loops, lanes, innermost)


def _stores_anything(point: Point) -> Condition:
    """Unswitch the last loop on a store mask that does not depend on it, as in a kernel that fills a border."""
    *before, store = point.kernel.body
    if not isinstance(store, ir.Store) or store.mask is None:
        return True
    for each in before:
        is_pure = isinstance(each, ir.InRange | ir.Constant | ir.Apply)
        if not is_pure or point.kernel.loops[-1] in analysis.dependencies(each):
            return True
    outside = point.at({})
    outside.run(*before)
    return outside[store.mask]


def _by_row_blocks(point: Point, first: IntValue, stop: IntValue, lanes: int, cost: int, body: BodyEmitter) -> None:
    """Walking down each narrow column would miss the caches and the TLB at every step. So go across a few rows."""
    k, loop = point.k, point.kernel.loops[-1]
    (serial,) = point.kernel.serial_loops
    carried = [each.result for each in serial.body if isinstance(each, ir.Reduce | ir.Scan)]
    saved = {result: k.private(torch.float64, BLOCK_WIDTH) for result in carried}
    height = point.scalar_index(ix.trip_count(serial.loops))
    with k.loop(first, stop, BLOCK_WIDTH, runs=True) as left, k.loop(0, k.max(height, 1), BLOCK_ROWS, runs=True) as top:

        def emit_vector(vector: Point) -> None:
            places = {result: row + (vector.symbols[loop] - left) for result, row in saved.items()}
            bottom = top + BLOCK_ROWS
            body.run_row_block(vector, RowBlock(top, k.min(bottom, height), bottom >= height, places))

        vector_loop(point, loop, left, k.min(left + BLOCK_WIDTH, stop), lanes, cost, emit_vector)


def _share_loops(
    start: Point, loops: Sequence[ix.Symbol], step: int, innermost: Callable[[Point, IntValue, IntValue], None]
) -> None:
    """Call `innermost` for each range of the last loop that this thread owns. It starts at a multiple of `step`."""
    k = start.k
    if not loops:
        return innermost(start, 0, 1)
    extents = [start.scalar_index(ix.extent_of(loop)) for loop in loops]
    level = _collapsed_level(loops, 1 + len(start.kernel.serial_loops) * SMALL_PART, start.k.machine.planned_threads)
    is_last = level == len(loops) - 1
    unit = step if is_last else 1
    across = (extents[level] + (unit - 1)) // unit
    begin, end = k.share(reduce(operator.mul, extents[:level], across))
    with k.when(reduce(operator.mul, extents[level + 1 :], end - begin) > 0), ExitStack() as nest:
        symbols: dict[ix.Symbol, IntValue] = {}
        first: IntValue = begin
        stop: IntValue = end
        if level:
            row = nest.enter_context(k.loop(k.divide(begin, across), k.divide(end - 1, across) + 1, runs=True))
            first, stop = k.max(begin - row * across, 0), k.min(end - row * across, across)
            for loop, extent in zip(loops[level - 1 : 0 : -1], extents[level - 1 : 0 : -1]):
                rest = k.divide(row, extent)
                symbols[loop], row = row - rest * extent, rest
            symbols[loops[0]] = row
        if unit > 1:
            first, stop = first * unit, k.min(stop * unit, extents[level])
        for loop, extent in zip(loops[level:-1], extents[level + 1 :]):
            symbols[loop] = nest.enter_context(k.loop(first, stop, runs=True))
            first, stop = 0, extent
        innermost(start.at(symbols), first, stop)


def _collapsed_level(loops: Sequence[ix.Symbol], weight: int, threads: int) -> int:
    """The loops down to this level are collapsed into one range for the threads. Those below stay plain loops."""
    parts, enough = 1, max(ENOUGH_PARTS, PARTS_PER_THREAD * threads)
    for level, loop in enumerate(loops):
        parts *= loop.extent if isinstance(loop.extent, int) else 1
        below = ix.trip_count(loops[level + 1 :])
        if parts >= enough or (isinstance(below, int) and below * weight <= SMALL_PART):
            return level
    return len(loops) - 1


# Kernels whose tensors disagree on the fastest axis go by square tiles, which are transposed in registers.

SMALLEST_SIDE = 4
MOVED_AS = {1: torch.uint8, 2: torch.int16, 4: torch.float32, 8: torch.float64}  # by size


class Transposition(NamedTuple):
    rows: ix.Symbol  # the loop along which the accesses are consecutive
    accesses: list[ir.Load | ir.Store]


def _find_transposition(kernel: ir.Kernel) -> Transposition | None:
    """Find the loop that turns the most gathers and scatters into plain accesses."""
    if len(kernel.loops) < 2 or kernel.serial_loops or estimate(kernel.loops[-1]) < SMALLEST_SIDE:
        return None
    *others, last = kernel.loops
    indirect = indirect_symbols(kernel)
    found = defaultdict(list)
    for access in kernel.body:
        if not isinstance(access, ir.Load | ir.Store) or access.mask is not None or getattr(access, "combine", None):
            continue
        if ix.stride_along(access.index, last) in (None, 0, *LOAD_STRIDES) or indirect & ix.symbols_of(access.index):
            continue
        for loop in others:
            if ix.stride_along(access.index, loop) == 1 and estimate(loop) >= SMALLEST_SIDE:
                found[loop].append(access)
    return Transposition(*max(found.items(), key=lambda item: len(item[1]))) if found else None


def _by_tiles(start: Point, plan: Transposition, side: int) -> None:
    *others, last = (loop for loop in start.kernel.loops if loop != plan.rows)
    tile_row = ix.Symbol(f"{plan.rows}_tile", (ix.extent_of(plan.rows) + side - 1) // side)

    def innermost(point: Point, first: IntValue, stop: IntValue) -> None:
        with point.k.loop(first, stop, side, runs=True) as column:
            _emit_tile(point, plan, point.symbols[tile_row] * side, column, side)

    _share_loops(start, (*others, tile_row, last), side, innermost)


def _emit_tile(start: Point, plan: Transposition, row: IntValue, column: IntValue, side: int) -> None:
    k, last = start.k, start.kernel.loops[-1]
    rows, columns = (
        side if ix.extent_of(loop) % side == 0 else k.min(start.scalar_index(ix.extent_of(loop)) - first, side)
        for loop, first in ((plan.rows, row), (last, column))
    )
    corner = start.at({plan.rows: row, last: column})
    tiles = {access: k.stack(start.pointers[access.pointer].dtype, side * side) for access in plan.accesses}

    def move(kind: type[ir.Load | ir.Store]) -> None:
        for access in (access for access in tiles if isinstance(access, kind)):
            memory = corner.address(access.pointer, access.index)
            stride = corner.scalar_index(ix.stride_along(access.index, last) or 0)
            tile, memory = (each.view(MOVED_AS[memory.dtype.itemsize]) for each in (tiles[access], memory))
            _move_tile(k, tile, memory, stride, columns, rows, side=side, is_load=kind is ir.Load)

    move(ir.Load)
    with k.loop(0, rows, runs=True) as line:
        if exceeds_l2(k.machine, *start.kernel.loops):
            for access in tiles:  # no hardware prefetcher follows this stride, so fetch for a later row of tiles
                memory = corner.at({last: column + line}).address(access.pointer, access.index)
                k.prefetch(memory + CACHE_LINE // memory.dtype.itemsize, level=2)
        point = start.at({plan.rows: row + line}).vector_at(last, column, side, k.first(columns, side))
        point.staged = {access: tile + line * side for access, tile in tiles.items()}
        point.run(*start.kernel.body)
    move(ir.Store)


@outlined
def _move_tile(
    b: IRBuilder,
    tile: PointerValue,
    memory: PointerValue,
    stride: IntValue,
    lines: IntValue,
    length: IntValue,
    *,
    side: int,
    is_load: bool,
) -> None:
    """Transpose between a tile and `lines` lines of `length` elements in memory."""
    source, target = (memory, tile) if is_load else (tile, memory)
    source_stride, target_stride = (stride, side) if is_load else (side, stride)

    def partly() -> None:
        if not is_load:
            _transpose(b, tile, side, tile, side, side=side)
        with b.loop(0, lines, runs=True) as line:
            mask = b.first(length, side)
            b.store(target + line * target_stride, b.load(source + line * source_stride, side, mask), mask)
        if is_load:
            _transpose(b, tile, side, tile, side, side=side)

    whole = partial(_transpose, b, source, source_stride, target, target_stride, side=side)
    b.either(b.value(lines).eq(side) & b.value(length).eq(side), whole, partly)


@outlined
def _transpose(
    b: IRBuilder, source: PointerValue, source_stride: IntValue, target: PointerValue, stride: IntValue, *, side: int
) -> None:
    for line, vector in enumerate(b.transpose([b.load(source + source_stride * i, side) for i in range(side)])):
        b.store(target + stride * line, vector)
