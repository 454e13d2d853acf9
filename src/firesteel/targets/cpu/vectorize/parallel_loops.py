"""The parallel loops of a kernel: their division among threads, and their vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch

from firesteel.llvm.ssa import IntValue, SSAValue
from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.targets.cpu.kernel import KernelBuilder
from firesteel.targets.cpu.vectorize import instructions, transpose, vector_plan
from firesteel.targets.cpu.vectorize.reductions import Passes, Slab, vector_loop
from firesteel.targets.cpu.vectorize.statements import Point

ENOUGH_PARTS = 512  # for a large team to get even shares
SMALL_PART = 1024  # points, not worth dividing further
SLAB_WIDTH, SLAB_HEIGHT = 2048, 16


def emit_launch(k: KernelBuilder, launch: ir.Launch) -> None:
    start = Point.start(k, launch)
    k.work = start.in_program_names(vector_plan.work(launch.kernel)) if launch.kernel.loops else 0  # one thread
    emit_loops(start)


def emit_loops(start: Point) -> None:
    k, kernel = start.k, start.kernel
    start.lifts_loads = True
    if vector_plan.vectorizes_passes(k.machine, kernel):
        passes = Passes(start, lanes=None)
        divide(start, kernel.loops, 1, lambda point, first, stop: _each(point, first, stop, passes))
        return
    loop = kernel.loops[-1]
    if tiling := transpose.tiling(kernel):
        _by_tiles(start, tiling, vector_plan.lanes_for(k.machine, loop, kernel.body))
        return
    lanes = vector_plan.lanes_for(k.machine, loop, kernel.body, vector_plan.estimate_points(*kernel.loops))
    passes, cost = Passes(start, lanes), instructions.cost(list(analysis.flattened(kernel.body)))

    def innermost(point: Point, first: IntValue, stop: IntValue) -> None:
        if vector_plan.goes_by_slabs(k.machine, kernel):
            return _by_slabs(point, first, stop, lanes, cost, passes)
        with k.when(_stores_anything(point)):
            vector_loop(point, loop, first, stop, lanes, cost, passes.run_body)

    divide(start, kernel.loops, lanes, innermost)


def _stores_anything(point: Point) -> SSAValue | bool:
    """For a kernel that fills a border: whether the last loop is worth entering here."""
    *before, store = point.kernel.body
    if not isinstance(store, ir.Store) or store.mask is None:
        return True
    for each in before:
        indices = (each.index, each.low or 0, each.high or 0) if isinstance(each, ir.InRange) else ()
        moves = any(point.kernel.loops[-1] in ix.symbols_of(index) for index in indices)
        if moves or not isinstance(each, ir.InRange | ir.Constant | ir.Apply):
            return True
    outside = point.at({})
    for each in before:
        outside.run(each)
    return outside[store.mask]


def _by_slabs(point: Point, first: IntValue, stop: IntValue, lanes: int, cost: int, passes: Passes) -> None:
    """Walking down each narrow column would miss the caches and the TLB at every step. So go across a few rows."""
    k, loop, (each,) = point.k, point.kernel.loops[-1], point.kernel.serial_loops
    carried = [statement.result for statement in each.body if isinstance(statement, ir.Reduce | ir.Scan)]
    saved = {result: k.private(torch.float64, SLAB_WIDTH) for result in carried}
    height = point.scalar_index(ix.trip_count(each.loops))
    with k.loop(first, stop, SLAB_WIDTH, runs=True) as left, k.loop(0, k.max(height, 1), SLAB_HEIGHT, runs=True) as top:

        def body(vector: Point) -> None:
            places = {result: row + (vector.symbols[loop] - left) for result, row in saved.items()}
            passes.run_slab(vector, Slab(top, k.min(top + SLAB_HEIGHT, height), top + SLAB_HEIGHT >= height, places))

        vector_loop(point, loop, left, k.min(left + SLAB_WIDTH, stop), lanes, cost, body)


def _by_tiles(start: Point, tiling: transpose.Tiling, side: int) -> None:
    *others, last = (loop for loop in start.kernel.loops if loop != tiling.rows)
    band = ix.Symbol(f"{tiling.rows}_band", (ix.extent_of(tiling.rows) + side - 1) // side)

    def innermost(point: Point, first: IntValue, stop: IntValue) -> None:
        with point.k.loop(first, stop, side, runs=True) as column:
            transpose.emit_tile(point, tiling, point.symbols[band] * side, column, side)

    divide(start, (*others, band, last), side, innermost)


def _each(point: Point, first: IntValue, stop: IntValue, passes: Passes) -> None:
    if not point.kernel.loops:
        passes.run_body(point)
        return
    with point.k.loop(first, stop, runs=True) as index:
        passes.run_body(point.at({point.kernel.loops[-1]: index}))


def divide(
    start: Point, loops: Sequence[ix.Symbol], step: int, innermost: Callable[[Point, IntValue, IntValue], None]
) -> None:
    """Call `innermost` for each range of the last loop that this thread owns. It starts at a multiple of `step`."""
    k = start.k
    if not loops:
        innermost(start, 0, 1)
        return
    extents = [start.scalar_index(ix.extent_of(loop)) for loop in loops]
    level = _level_to_divide(loops, weight=1 + len(start.kernel.serial_loops) * SMALL_PART)
    is_last = level == len(loops) - 1
    unit = step if is_last else 1
    across = (extents[level] + (unit - 1)) // unit
    begin, end = k.share(math.prod(extents[:level], start=across))  # type: ignore[type-var]
    has_points = math.prod(extents[level + 1 :], start=end - begin) > 0  # type: ignore[type-var,operator]
    with k.when(has_points), ExitStack() as nest:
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


def _level_to_divide(loops: Sequence[ix.Symbol], weight: int) -> int:
    """The loops down to this one are counted as one range for the threads. Those below stay plain loops."""
    parts = 1
    for level, loop in enumerate(loops):
        parts *= loop.extent if isinstance(loop.extent, int) else 1
        below = ix.trip_count(loops[level + 1 :])
        if parts >= ENOUGH_PARTS or (isinstance(below, int) and below * weight <= SMALL_PART):
            return level
    return len(loops) - 1
