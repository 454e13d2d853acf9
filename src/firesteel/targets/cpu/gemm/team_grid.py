"""Arranges a large team as a grid over a GEMM's result.

A thread packs or fetches all the rows and columns of its share, so a share should be nearly square. Whole rows or
whole columns would have each of many threads pack the same panels again. The choice is made in each call, for the team
that has come. It changes no result, since the blocks of the sum stay as they are.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from firesteel.llvm.ir_builder import IRBuilder, outlined
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.targets.cpu.gemm.emitter import GemmEmitter
from firesteel.targets.cpu.gemm.primitives import ceil_div, round_up

# In multiply-adds, for each element: of an operand that is packed, of one that is read in place from afar, and from L2.
PACKING_COST, FETCHING_COST, REREADING_COST = 24, 6, 4
STRIP_PACKING_COST = 48  # of the left operand, which is a little of many pages


class Grid(NamedTuple):
    partitions: IntValue  # of the rows
    nc: IntValue


class _Gemm(NamedTuple):
    rows: IntValue
    columns: IntValue
    grain: IntValue
    mr: IntValue
    nr: IntValue
    nc: IntValue  # the widest block
    row_cost: IntValue  # when a row first meets a block
    row_cost_again: IntValue
    column_cost: IntValue


def partition_grain(g: GemmEmitter) -> int:
    """Tiles that are one row short fit a low partition exactly, unless a convolution has sorted its rows into tiles."""
    return 1 if g.k.has_large_team and g.row_order is None else g.plan.registers.mr


def choose_grid(g: GemmEmitter, threads: SSAValue, nc: IntValue) -> Grid:
    b, plan, registers = g.k, g.plan, g.plan.registers
    row_costs = (STRIP_PACKING_COST,) * 2 if plan.packs_left else (ceil_div(FETCHING_COST, plan.taps), REREADING_COST)
    column_cost = FETCHING_COST if plan.is_prepacked else PACKING_COST
    best = b.stack(torch.int64, len(Grid._fields))
    gemm = _Gemm(g.rows, g.columns, partition_grain(g), registers.mr, registers.nr, nc, *row_costs, column_cost)
    _search(b, best, threads, gemm)
    return Grid(b.load(best), b.load(best + 1))


@outlined
def _search(b: IRBuilder, best: PointerValue, threads: SSAValue, gemm: _Gemm) -> None:
    """Try each factoring of the team, with blocks as wide as a share, and with blocks of one panel."""
    least = b.variable(2**62)
    panels, widest = b.max(ceil_div(gemm.columns, gemm.nr), 1), gemm.nc // gemm.nr
    with b.loop(1, threads + 1) as partitions, b.when((threads % partitions).eq(0)):
        across = threads // partitions
        share = ceil_div(panels, across)
        with b.loop(0, 2) as is_narrow:
            width = b.select(b.value(is_narrow).ne(0), 1, ceil_div(share, ceil_div(share, widest)))
            grid = Grid(partitions, width * gemm.nr)
            cost = _cost(b, gemm, grid, across, ceil_div(panels, width))
            with b.when(cost < least.value):
                least.value = cost
                for position, value in enumerate(grid):
                    b.store(best + position, b.value(value))


def _cost(b: IRBuilder, gemm: _Gemm, grid: Grid, across: SSAValue, blocks: IntValue) -> SSAValue:
    """Estimate the longest share, for each term of the sum. `across` threads cut up `blocks` as `chunks` does."""
    height = round_up(ceil_div(gemm.rows, grid.partitions), gemm.grain)
    grains = ceil_div(height, gemm.mr)
    rows = b.divide(ceil_div(grains * blocks, across) * height, grains)  # in all of its blocks together
    is_aligned = (blocks % across).eq(0) | (across % blocks).eq(0)
    packed = ceil_div(blocks, across) + (~is_aligned).to(torch.int64)
    distinct = b.min(rows, height)
    reading = distinct * gemm.row_cost + (rows - distinct) * gemm.row_cost_again
    return (rows + packed * gemm.column_cost) * b.min(grid.nc, round_up(gemm.columns, gemm.nr)) + reading
