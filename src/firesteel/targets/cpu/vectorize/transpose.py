"""Kernels whose tensors disagree on the fastest axis. They go by square tiles, transposed in registers."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.outlining import outlined
from firesteel.llvm.ssa import IntValue, PointerValue
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.targets.cpu.kernel import CACHE_LINE
from firesteel.targets.cpu.vectorize.cost_model import LOAD_STRIDES, estimate, exceeds_l2, indirect_symbols
from firesteel.targets.cpu.vectorize.statements import Point

SMALLEST_SIDE = 4
MOVED_AS = {1: torch.uint8, 2: torch.int16, 4: torch.float32, 8: torch.float64}  # by size


class Transposition(NamedTuple):
    rows: ix.Symbol  # the loop along which the accesses are consecutive
    accesses: list[ir.Load | ir.Store]


def find_transposition(kernel: ir.Kernel) -> Transposition | None:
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


def emit_tile(start: Point, plan: Transposition, row: IntValue, column: IntValue, side: int) -> None:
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
