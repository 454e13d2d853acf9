"""Algorithms for GEMMs with few rows, which would not repay packing the right operand, or with few columns."""

from __future__ import annotations

import math
import operator

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.outlining import fixed, outlined
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import Axis
from firesteel.targets.cpu.gemm.blocking import MAX_KC, MAX_NC, GemmPlan, divides, points
from firesteel.targets.cpu.gemm.emitter import GemmEmitter
from firesteel.targets.cpu.gemm.gemv import GEMV_MR, Gemv, gemv_axpy
from firesteel.targets.cpu.gemm.microkernel import MAX_MR, STRIP, BlockGemm, Indirection, Microkernel
from firesteel.targets.cpu.gemm.packing import PackedLayout, Panels, as_words, pack
from firesteel.targets.cpu.gemm.prefetch import Prefetcher
from firesteel.targets.cpu.gemm.primitives import (
    Matrix,
    balanced,
    capped,
    ceil_div,
    fold_each,
    may_be_ragged,
    next_power_of_two,
    round_up,
    static,
)
from firesteel.targets.cpu.gemm.work_sharing import chunks

# GEMV

MAX_DOT_ROWS, MAX_AXPY_ROWS = 16, 4  # up to which each kernel beats packing
GEMV_NC = 2048


def gemv_rows(plan: GemmPlan) -> int:
    """The most rows that go to GEMV."""
    if not plan.is_matrix or plan.axes.im2col:
        return 0
    if plan.k_axis.left == plan.k_axis.right == 1:
        return plan.registers.lanes // 2 if transposed_rows(plan) >= MAX_DOT_ROWS else MAX_DOT_ROWS
    return MAX_AXPY_ROWS if plan.axes.column.right == 1 else 0


def is_always_gemv(plan: GemmPlan) -> bool:
    """Whether GEMV beats even prepacked weights."""
    return gemv_rows(plan) > 0 and ix.at_most(plan.rows, MAX_AXPY_ROWS)


def emit_gemv(g: GemmEmitter) -> None:
    held_rows = round_up(capped(g.rows, gemv_rows(g.plan)), GEMV_MR)
    out = g.scratch(held_rows, round_up(capped(g.columns, GEMV_NC), g.lanes) + g.lanes)
    with chunks(g.k, g.batch, g.columns, g.lanes, GEMV_NC) as (item, column, columns, _):
        left, right = g.matrices(item)
        gemv = Gemv(left, right.at(0, column), out, g.rows, columns, g.depth)
        gemv.emit(g.k, g.plan.microkernel, may_be_ragged(g.columns, g.lanes))
        g.finish(item, out, 0, g.rows, column, columns)


# The transposed GEMM, for weights that are contiguous along the sum, as in `nn.Linear`. The microkernel broadcasts
# from the weights in place, only the few rows are packed, and the small result is transposed back.

MAX_TRANSPOSED_ROWS = 128
PACKING_COST = 8  # rows whose arithmetic takes as long as packing the weights
TRANSPOSED_CHUNK = 48  # columns of the result
ONE_VECTOR_COST = 1.7  # in vectors: a tile that narrow cannot keep a core busy
PAIRING_COST = 1.05  # a factor, for twice the sums to transpose


def transposed_rows(plan: GemmPlan) -> int:
    """The most rows that go to the transposed GEMM."""
    depth, columns, microkernel = plan.k_axis.extent, plan.columns, plan.microkernel
    shares_rows = all(axis.extent == 1 or axis.left == 0 for axis in plan.axes.batch)
    can_swap = microkernel.left == microkernel.right and not plan.converts_right and plan.k_axis.right == 1
    is_suited = plan.is_matrix and shares_rows and can_swap and not plan.config.blocked_only
    if not (is_suited and isinstance(depth, int) and isinstance(columns, int)):
        return 0
    worthwhile = depth * columns // (depth + columns) // 2  # the rows and results must be far fewer than the weights
    return min(worthwhile, plan.machine.l2 // microkernel.accumulator.itemsize // depth, MAX_TRANSPOSED_ROWS)


def transposing_pays(plan: GemmPlan, rows: IntValue) -> SSAValue | bool:
    idle_rows = -rows & (plan.registers.lanes // _transposed_microkernel(plan).lanes_per_result - 1)
    return (rows <= transposed_rows(plan)) & (idle_rows < PACKING_COST)


def _transposed_microkernel(plan: GemmPlan) -> Microkernel:
    """The paired variant fills a vector with half as many rows, which may leave fewer lanes idle."""
    paired = plan.microkernel.paired
    sizes = plan.k_axis.extent, plan.row_axes[0].left, plan.axes.column.right
    if paired is None or plan.packs_left or not all(divides(paired.kr, each) for each in sizes):
        return plan.microkernel
    if not isinstance(plan.rows, int):
        return paired

    def cycles(microkernel: Microkernel, rows: int) -> float:
        vectors = ceil_div(rows * microkernel.lanes_per_result, plan.registers.lanes)
        edge = vectors % microkernel.nr_vectors(plan.machine)
        return (vectors - edge + (edge and max(edge, ONE_VECTOR_COST))) / microkernel.kr

    is_faster = cycles(paired, plan.rows) * PAIRING_COST < cycles(plan.microkernel, plan.rows)
    return paired if is_faster else plan.microkernel


def emit_transposed(g: GemmEmitter) -> None:
    k, plan = g.k, g.plan
    microkernel = _transposed_microkernel(plan)
    spread = microkernel.lanes_per_result
    registers = microkernel.blocking(k.machine, STRIP, plan.rows * spread)
    layout = registers.layout
    steps = static(plan.k_axis.extent) // layout.kr
    max_rows = round_up(capped(g.rows, transposed_rows(plan)), layout.nr)

    # Each thread packs all the rows. A shared copy would take longer to pass from core to core.
    left, _ = g.matrices(0)
    panels = Panels(k.private(layout.word, steps * max_rows), layout.nr, steps * layout.nr)
    pack(k, layout, left.transposed, panels, steps * layout.kr, g.rows)

    grain = math.lcm(registers.mr, g.lanes)
    longest = round_up(TRANSPOSED_CHUNK, grain)
    width = g.rows * spread
    fitting = k.machine.l2 // 2 // layout.word.itemsize // max_rows  # steps of packed rows in half of L2
    kc = round_up(balanced(steps, min(fitting, 2 * MAX_KC)), g.lanes)
    sums = g.scratch(longest, max_rows * spread + g.lanes)
    out = g.scratch(max_rows * spread, longest)
    prefetcher = Prefetcher.idle(k)
    with chunks(k, g.batch, g.columns, grain, longest, steal=grain) as (item, column, columns, _):
        weights = as_words(g.matrices(item)[1], layout.kr).transposed
        tiles = ceil_div(columns, registers.mr) * k.max(width // registers.nr, 1)  # an edge finds them in cache
        next_column = k.min(column + (registers.mr if kc >= steps else columns), g.columns)
        next_columns = k.min(g.columns - next_column, columns)
        with k.loop(0, steps, kc) as first:
            count = k.min(steps - first, kc)
            block = panels.skip(first * layout.nr)
            prefetcher.span(weights.row(next_column) + first * next_columns, count * next_columns, tiles, count)
            gemm = BlockGemm(weights.at(column, first), block, sums, columns, width, count, first > 0, prefetcher)
            gemm.emit(k, registers)
        row_major = Panels(out.start, longest, registers.nr)
        pack(k, PackedLayout(g.dtype, 1, registers.nr), sums.transposed, row_major, round_up(width, g.lanes), columns)
        other_lanes = range(longest, spread * longest, longest)
        with k.loop(0, g.rows) as row:
            point = g.coordinates(row, g.axes.rows)
            g.finish_row(item, out.start + row * (spread * longest), point, column, columns, other_lanes)


# The no-pack GEMM, for weights with contiguous rows, as in the backward pass of `nn.Linear`. So few tiles would
# neither repay a copy nor hide the wait for it. They read the weights in place as panels, in shallow blocks.

MAX_NO_PACK_ROWS = 32
MIN_NO_PACK_COLUMNS = 129
NO_PACK_KC = 48  # about as many rows as a block's tiles can prefetch


def no_pack_rows(plan: GemmPlan) -> int:
    """The most rows that go to the no-pack GEMM."""
    is_like_panels = plan.axes.column.right == plan.microkernel.kr == 1 and not plan.converts_right
    if not (plan.is_matrix and is_like_panels) or plan.packs_left or plan.config.blocked_only:
        return 0
    is_wide = not ix.at_most(plan.columns, MIN_NO_PACK_COLUMNS - 1)
    return MAX_NO_PACK_ROWS if is_wide and ix.at_most(plan.registers.lanes, plan.k_axis.right) else 0


def emit_no_pack(g: GemmEmitter) -> None:
    k, registers = g.k, g.plan.registers
    nc = round_up(capped(g.columns, MAX_NC), registers.nr)
    sums = g.scratch(capped(g.rows, MAX_NO_PACK_ROWS) + MAX_MR, nc + g.lanes)
    prefetcher = Prefetcher.idle(k)
    ragged = may_be_ragged(g.columns, g.lanes)
    depth = k.max(g.depth - 1, 0) if ragged else g.depth  # tiles read whole vectors, which would overrun the last row
    with chunks(k, g.batch, g.columns, registers.nr, nc) as (item, column, columns, _):
        left, right = g.matrices(item)
        with k.loop(0, k.max(depth, 1), NO_PACK_KC, runs=True) as first:
            count = k.min(depth - first, NO_PACK_KC)
            block = right.at(first, column)
            prefetcher.rows(block.at(NO_PACK_KC), k.min(depth - first - NO_PACK_KC, NO_PACK_KC), columns, NO_PACK_KC)
            panels = Panels(block.start, block.row_stride, registers.nr)
            BlockGemm(left.at(0, first), panels, sums, g.rows, columns, count, first > 0, prefetcher).emit(k, registers)
        if ragged:
            last_row = Gemv(left.at(0, depth), right.at(depth, column), sums, g.rows, columns, g.depth - depth)
            gemv_axpy(k, last_row, ragged=True)
        g.finish(item, sums, 0, g.rows, column, columns)


# The small-N GEMM, as at the end of a decoder. The columns would fill little of a vector, so vectors lie along the sum.

SMALL_N = 3 / 8  # of a vector
MIN_SMALL_N_ROWS = 64  # that repay copying the weights an element at a time
MAX_SMALL_N_WEIGHTS = 1 << 16
SMALL_N_STEAL = 16 * STRIP  # rows


def suits_small_n(plan: GemmPlan) -> bool:
    lanes, terms = plan.registers.lanes, points(plan.axes.sums)
    if not (isinstance(plan.columns, int) and isinstance(terms, int)) or ix.at_most(plan.rows, MIN_SMALL_N_ROWS - 1):
        return False
    is_small = plan.columns <= SMALL_N * lanes and plan.columns * terms <= MAX_SMALL_N_WEIGHTS
    return is_small and static(points(_taps_and_run(plan)[1])) >= 2 * lanes


def _taps_and_run(plan: GemmPlan) -> tuple[list[Axis], list[Axis]]:
    """Split the summed axes. The second part makes one contiguous run through the left operand."""
    channel, *taps = plan.axes.sums
    taps.append(channel)
    run: list[Axis] = []
    while taps and (taps[-1].extent == 1 or taps[-1].left == points(run)):
        run.insert(0, taps.pop())
    return taps, run


def emit_small_n(g: GemmEmitter) -> None:
    k, columns = g.k, static(g.columns)
    tap_axes, run = _taps_and_run(g.plan)
    taps, length = static(points(tap_axes)), static(points(run))
    padded = round_up(length, g.lanes)
    mr = MAX_MR if (MAX_MR + 1) * columns < k.machine.registers else MAX_MR // 2
    weights = Matrix(k.private(g.dtype, taps * columns * padded), fixed(padded))
    stride = next_power_of_two(columns)
    sums = Matrix(k.private(g.dtype, STRIP * stride + g.lanes), stride)
    row_offsets = k.stack(torch.int64, STRIP)
    indirection = Indirection(row_offsets, g.offset_table(tap_axes, "left"), taps, fixed(columns * padded))

    with chunks(k, g.batch, g.rows, STRIP, None, SMALL_N_STEAL) as (item, top, rows, _):
        left, right = g.matrices(item)
        with k.loop(0, taps) as tap, k.loop(0, columns) as column, k.loop(0, padded) as term:
            offset = g.offset(tap, tap_axes, "right") + g.offset(k.min(term, length - 1), run, "right")
            weight = k.load(right.start + (offset + column * right.column_stride)).to(g.dtype)
            k.store(weights.row(tap * columns + column) + term, k.select(k.value(term) < length, weight, 0))
        with k.loop(top, top + rows, STRIP) as first:
            count = k.min(top + rows - first, STRIP)
            with k.loop(0, STRIP) as row:  # rows past the edge repeat the last one
                offset = g.offset(first + k.min(row, count - 1), g.plan.row_axes, "left")
                k.store(row_offsets + row, k.value(offset))
            with k.loop(0, count, mr) as row:
                tile = indirection.from_row(row)
                _small_n_dots(k, left.start, tile, weights, sums.row(row), mr=mr, columns=columns, length=length)
            g.finish(item, sums, first, count, 0, columns)


@outlined
def _small_n_dots(
    b: IRBuilder,
    left: PointerValue,
    indirection: Indirection,
    weights: Matrix,
    out: PointerValue,
    *,
    mr: int,
    columns: int,
    length: int,
) -> None:
    """A row's results lie side by side in `out`, padded to a power of two."""
    lanes = b.machine.lanes(out.dtype)
    sources = [left + b.load(indirection.row_offsets + row) for row in range(mr)]
    totals = [[b.variable(b.value(0, out.dtype, lanes)) for _ in range(columns)] for _ in sources]
    with b.loop(0, indirection.taps, runs=True) as tap:
        offset = b.load(indirection.tap_offsets + tap)
        tap_weights = weights.at(0, tap * indirection.tap_stride)

        def step(term: IntValue, mask: SSAValue | None) -> None:
            factors = [b.load(tap_weights.row(column) + term, lanes) for column in range(columns)]
            for source, row in zip(sources, totals):
                element = b.load(source + (offset + term), lanes, mask).to(out.dtype)
                for total, factor in zip(row, factors):
                    total.value = b.fma(element, factor, total.value)

        with b.loop(0, length - length % lanes, lanes) as term:
            step(term, None)
        if length % lanes:
            step(length - length % lanes, b.first(length % lanes, lanes))
    picks = [min(column, columns - 1) for column in range(next_power_of_two(columns))]
    for position, vector in enumerate(fold_each([row[each].value for row in totals for each in picks], operator.add)):
        b.store(out + position * lanes, vector)
