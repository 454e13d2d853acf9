"""Emits the parallel loops of a kernel: shares them among the threads, and vectorizes the last one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import reduce

import torch

from firesteel.llvm.ssa import IntValue, SSAValue
from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.targets.cpu.kernel import KernelBuilder
from firesteel.targets.cpu.vectorize import cost_model, transpose
from firesteel.targets.cpu.vectorize.serial_loops import BodyEmitter, RowBlock, vector_loop
from firesteel.targets.cpu.vectorize.statements import Point

ENOUGH_PARTS = 512  # for a large team to get even shares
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
        body = BodyEmitter(start, lanes=None)
        return _share_loops(start, kernel.loops, 1, lambda point, first, stop: _scalar_loop(point, first, stop, body))
    loop = kernel.loops[-1]
    if plan := transpose.find_transposition(kernel):
        return _by_tiles(start, plan, cost_model.lanes_for(k.machine, loop, kernel.body))
    lanes = cost_model.lanes_for(k.machine, loop, kernel.body, cost_model.estimate(*kernel.loops))
    body = BodyEmitter(start, lanes)
    cost = cost_model.cost(analysis.flattened(kernel.body))

    def innermost(point: Point, first: IntValue, stop: IntValue) -> None:
        if cost_model.blocks_rows(k.machine, kernel):
            return _by_row_blocks(point, first, stop, lanes, cost, body)
        with k.when(_stores_anything(point)):
            vector_loop(point, loop, first, stop, lanes, cost, body.run)

    _share_loops(start, kernel.loops, lanes, innermost)


def _stores_anything(point: Point) -> SSAValue | bool:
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


def _by_tiles(start: Point, plan: transpose.Transposition, side: int) -> None:
    *others, last = (loop for loop in start.kernel.loops if loop != plan.rows)
    tile_row = ix.Symbol(f"{plan.rows}_tile", (ix.extent_of(plan.rows) + side - 1) // side)

    def innermost(point: Point, first: IntValue, stop: IntValue) -> None:
        with point.k.loop(first, stop, side, runs=True) as column:
            transpose.emit_tile(point, plan, point.symbols[tile_row] * side, column, side)

    _share_loops(start, (*others, tile_row, last), side, innermost)


def _scalar_loop(point: Point, first: IntValue, stop: IntValue, body: BodyEmitter) -> None:
    if not point.kernel.loops:
        return body.run(point)
    with point.k.loop(first, stop, runs=True) as index:
        body.run(point.at({point.kernel.loops[-1]: index}))


def _share_loops(
    start: Point, loops: Sequence[ix.Symbol], step: int, innermost: Callable[[Point, IntValue, IntValue], None]
) -> None:
    """Call `innermost` for each range of the last loop that this thread owns. It starts at a multiple of `step`."""
    k = start.k
    if not loops:
        return innermost(start, 0, 1)
    extents = [start.scalar_index(ix.extent_of(loop)) for loop in loops]
    level = _collapsed_level(loops, weight=1 + len(start.kernel.serial_loops) * SMALL_PART)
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


def _collapsed_level(loops: Sequence[ix.Symbol], weight: int) -> int:
    """The loops down to this level are collapsed into one range for the threads. Those below stay plain loops."""
    parts = 1
    for level, loop in enumerate(loops):
        parts *= loop.extent if isinstance(loop.extent, int) else 1
        below = ix.trip_count(loops[level + 1 :])
        if parts >= ENOUGH_PARTS or (isinstance(below, int) and below * weight <= SMALL_PART):
            return level
    return len(loops) - 1
