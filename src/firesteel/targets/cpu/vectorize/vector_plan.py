"""Chooses the loops of a kernel that become vectors, and how wide those are."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from firesteel.llvm.machine import Machine
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.analysis import flattened, varying_symbols
from firesteel.targets.cpu.vectorize import instructions

TYPICAL_EXTENT = 256  # what a symbolic factor of an extent counts as
LIGHT = 12  # a body of up to this cost waits on its loop and its accumulators, not on arithmetic
HEAVY = 60
LARGE = 4 << 20  # in the unit of `work`
GATHER_COST, FOLD_COST = 3, 10  # for each lane; for each result of a pass


def estimate(extent: ix.Index | None) -> int:
    if isinstance(extent, int):
        return extent
    return TYPICAL_EXTENT * max([1, *(factor for atoms, factor in ix.terms_of(extent or 1) if atoms)])


def estimate_points(*loops: ix.Symbol) -> int:
    return math.prod(estimate(loop.extent) for loop in loops)


def work(kernel: ir.Kernel) -> ix.Index:
    """In the driver's unit: an instruction on one lane."""
    inside = sum((ix.trip_count(each.loops) * (instructions.cost(each.body) + 2) for each in kernel.serial_loops), 0)
    return ix.trip_count(kernel.loops) * (inside + instructions.cost(kernel.body) + 2)


def lanes_for(machine: Machine, loop: ix.Symbol, body: Sequence[ir.Statement], turns: int = 1) -> int:
    """`turns` is about how many points run `body` in one call."""
    statements = list(flattened(body))
    has_doubles = any(isinstance(each, ir.Apply) and each.result.dtype == torch.float64 for each in statements)
    lanes = machine.lanes(torch.float64 if has_doubles else torch.float32)
    extent = estimate(loop.extent)
    if instructions.cost(statements) <= LIGHT and any(isinstance(each, ir.Reduce) for each in statements):
        # Several registers at once make independent chains, which hide the latency of the accumulation.
        lanes *= next((times for times in (4, 2) if extent >= 4 * lanes * times or extent % (lanes * times) == 0), 1)
    elif _has_vector_math(statements):
        # The same for polynomials, where the kernel is large enough to repay twice the code.
        is_worth_it = turns * instructions.cost(statements) >= LARGE and instructions.cost(statements) <= 2 * HEAVY
        lanes *= next((times for times in (4, 2) if is_worth_it and ix.extent_of(loop) % (lanes * times) == 0), 1)
    while lanes >= 2 * extent and lanes > 1:
        lanes //= 2
    return lanes


def pass_lanes(machine: Machine, kernel: ir.Kernel, each: ir.SerialLoop) -> int:
    """1 where the points of a pass must go in order."""
    if not each.loops or any(isinstance(statement, ir.Scan) for statement in each.body):
        return 1
    varying = varying_symbols(each.body, each.loops[-1])
    for store in (statement for statement in each.body if isinstance(statement, ir.Store)):
        if _stride(store.index, each.loops[-1], varying) in (0, None):
            return 1
    return lanes_for(machine, each.loops[-1], each.body, estimate_points(*kernel.loops, *each.loops))


def vectorizes_passes(machine: Machine, kernel: ir.Kernel) -> bool:
    """Whether vectors lie along the passes (as for sums of rows) or along the parallel loops (of columns)."""
    if not kernel.loops or not kernel.serial_loops:
        return not kernel.loops
    outer = kernel.loops[-1]
    lanes = min(machine.lanes(), lanes_for(machine, outer, kernel.body))
    across = _vectors(outer, lanes) * _cost(kernel.body, outer, lanes, kernel.body)
    along = estimate(outer.extent) * instructions.cost(kernel.body)
    for each in kernel.serial_loops:
        turns = [estimate(loop.extent) for loop in each.loops]
        across += _vectors(outer, lanes) * math.prod(turns) * _cost(each.body, outer, lanes, kernel.body)
        width = min(machine.lanes(), pass_lanes(machine, kernel, each))
        inside = _vectors(each.loops[-1], width) * _cost(each.body, each.loops[-1], width, each.body) if turns else 0
        folds = FOLD_COST * sum(isinstance(statement, ir.Reduce) for statement in each.body)
        along += estimate(outer.extent) * (math.prod(turns[:-1]) * inside + folds)
    return along <= across


def goes_by_slabs(machine: Machine, kernel: ir.Kernel) -> bool:
    """Whether a kernel with vectors along its parallel loops goes down many long rows, and can pause between them."""
    if len(kernel.serial_loops) != 1 or len((each := kernel.serial_loops[0]).loops) != 1:
        return False
    before = kernel.body[: kernel.body.index(each)]
    width, height = estimate(kernel.loops[-1].extent), estimate(each.loops[0].extent)
    is_large = width >= 512 and height >= 128 and 4 * width * height >= machine.l2
    # What comes before the pass is repeated for each slab, so it must not write, nor read what the pass may write.
    unrepeatable = ir.Load | ir.Store if any(isinstance(statement, ir.Store) for statement in each.body) else ir.Store
    return is_large and not any(isinstance(statement, unrepeatable) for statement in before)


def rows_to_prefetch(machine: Machine, kernel: ir.Kernel) -> dict[int, list[tuple[int, ix.Index]]]:
    """The pointers and indices of the next row, by the `id` of the pass that should ask for them.

    A kernel of several passes reads and writes memory in bursts, and leaves it idle while it computes in between.
    """
    all_passes = [each for each in kernel.serial_loops if each.loops]
    computing = [each for each in all_passes if _has_vector_math(each.body)]
    if len(all_passes) < 2 or not kernel.loops or not computing:
        return {}
    busiest, row = computing[-1], kernel.loops[-1]
    row_bytes = 4 * estimate_points(*busiest.loops)
    if not 16 * row_bytes <= machine.l2 <= row_bytes * estimate_points(*kernel.loops):
        return {}
    bound = {statement.symbol for statement in flattened(kernel.body) if isinstance(statement, ir.IndirectIndex)}
    rows = (
        (access.pointer, ix.substitute(access.index, {row: row + 1}))
        for each in all_passes
        for access in each.body
        if isinstance(access, ir.Load | ir.Store) and each.loops == busiest.loops
        if _stride(access.index, each.loops[-1], bound) == 1 and row in ix.symbols_of(access.index)
    )
    return {id(busiest): list(dict.fromkeys(rows))}


def _has_vector_math(statements: Sequence[ir.Statement]) -> bool:
    return any(isinstance(each, ir.Apply) and each.op in ir.VECTOR_MATH for each in statements)


def _vectors(loop: ix.Symbol, lanes: int) -> int:
    return -(-estimate(loop.extent) // lanes)


def _cost(body: Sequence[ir.Statement], loop: ix.Symbol, lanes: int, context: Sequence[ir.Statement]) -> int:
    varying = varying_symbols(context, loop)
    accesses = (statement for statement in body if isinstance(statement, ir.Load | ir.Store))
    gathers = sum(_stride(access.index, loop, varying) not in (0, 1, -1, 2) for access in accesses)
    return instructions.cost(body) + gathers * GATHER_COST * lanes * (lanes > 1)


def _stride(index: ix.Index, loop: ix.Symbol, varying: set[ix.Symbol]) -> ix.Index | None:
    return ix.stride_along(index, loop) if varying.isdisjoint(ix.symbols_of(index)) else None
