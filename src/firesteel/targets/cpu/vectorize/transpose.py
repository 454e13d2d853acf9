"""Kernels whose tensors disagree on the fastest axis. They go by square tiles, transposed in registers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, PointerValue
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.targets.cpu.kernel import CACHE_LINE
from firesteel.targets.cpu.vectorize import vector_plan
from firesteel.targets.cpu.vectorize.statements import Point

SMALLEST_SIDE = 4
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.float32, 8: torch.float64}


class Tiling(NamedTuple):
    rows: ix.Symbol  # the loop along which `crosswise` are consecutive
    crosswise: list[ir.Load | ir.Store]


def tiling(kernel: ir.Kernel) -> Tiling | None:
    if len(kernel.loops) < 2 or kernel.serial_loops or vector_plan.estimate(kernel.loops[-1].extent) < SMALLEST_SIDE:
        return None
    *others, last = kernel.loops
    bound = {statement.symbol for statement in kernel.body if isinstance(statement, ir.IndirectIndex)}
    found = defaultdict(list)
    for access in kernel.body:
        if not isinstance(access, ir.Load | ir.Store) or access.mask is not None or getattr(access, "combine", None):
            continue
        stride = ix.stride_along(access.index, last)
        if stride in (None, 0, 1, -1, 2) or not bound.isdisjoint(ix.symbols_of(access.index)):
            continue
        for loop in others:
            if ix.stride_along(access.index, loop) == 1 and vector_plan.estimate(loop.extent) >= SMALLEST_SIDE:
                found[loop].append(access)
    return Tiling(*max(found.items(), key=lambda item: len(item[1]))) if found else None


def emit_tile(start: Point, plan: Tiling, row: IntValue, column: IntValue, side: int) -> None:
    k, last = start.k, start.kernel.loops[-1]
    rows, columns = (
        side if ix.extent_of(loop) % side == 0 else k.min(start.scalar_index(ix.extent_of(loop)) - first, side)
        for loop, first in ((plan.rows, row), (last, column))
    )
    corner = start.at({plan.rows: row, last: column})
    tiles = {access: k.stack(start.pointers[access.pointer].dtype, side * side) for access in plan.crosswise}

    def move(kind: type[ir.Load | ir.Store]) -> None:
        for access in (access for access in tiles if isinstance(access, kind)):
            memory = start.pointers[access.pointer] + corner.scalar_index(access.index)
            stride = corner.scalar_index(ix.stride_along(access.index, last) or 0)
            dtype, is_load = BITS[memory.dtype.itemsize], kind is ir.Load
            routine = k.subroutine(("move", dtype, side, is_load), _mover(dtype, side, is_load), "move_tile")
            k.call(routine, tiles[access], memory, stride, columns, rows)

    move(ir.Load)
    with k.loop(0, rows, runs=True) as line:
        if 4 * vector_plan.estimate_points(*start.kernel.loops) >= k.machine.l2:
            for access in tiles:  # no hardware follows this stride, so ask for what a later band will need
                memory = start.pointers[access.pointer] + corner.at({last: column + line}).scalar_index(access.index)
                k.prefetch(memory + CACHE_LINE // memory.dtype.itemsize, level=2)
        point = start.at({plan.rows: row + line}).vector_at(last, column, side, k.first(columns, side))
        point.staged = {access: tile + line * side for access, tile in tiles.items()}
        for statement in start.kernel.body:
            point.run(statement)
    move(ir.Store)


def _mover(dtype: torch.dtype, side: int, is_load: bool) -> Callable[[IRBuilder], None]:
    """Transposes between a tile and `lines` lines of `length` elements in memory."""

    def transpose(b: IRBuilder) -> None:
        (source, source_stride), (target, target_stride) = ((b.pointer_parameter(dtype), b.parameter()) for _ in "st")
        for line, vector in enumerate(b.transpose([b.load(source + source_stride * i, side) for i in range(side)])):
            b.store(target + target_stride * line, vector)

    def move(b: IRBuilder) -> None:
        tile, memory = b.pointer_parameter(dtype), b.pointer_parameter(dtype)
        stride, lines, length = b.parameter(), b.parameter(), b.parameter()
        whole = b.subroutine(("transpose", dtype, side), transpose, "transpose")
        ends: list[tuple[PointerValue, IntValue]] = [(memory, stride), (tile, side)]
        source, target = ends if is_load else ends[::-1]

        def partly() -> None:
            if not is_load:
                b.call(whole, tile, side, tile, side)
            with b.loop(0, lines, runs=True) as line:
                mask = b.first(length, side)
                b.store(target[0] + line * target[1], b.load(source[0] + line * source[1], side, mask), mask)
            if is_load:
                b.call(whole, tile, side, tile, side)

        b.either(lines.eq(side) & length.eq(side), lambda: b.call(whole, *source, *target), partly)

    return move
