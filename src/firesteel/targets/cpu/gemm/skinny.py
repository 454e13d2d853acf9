"""Algorithms for GEMMs with few rows, which would not repay packing the right operand, or with few columns."""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import NamedTuple

import torch

from firesteel.llvm.ir_builder import IRBuilder, VectorBody, fixed, outlined
from firesteel.llvm.ssa import Condition, IntValue, PointerValue, SSAValue, may_be_ragged
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import Axis
from firesteel.targets.cpu.gemm.blocking import MAX_KC, MAX_NC, GemmPlan, divides, points
from firesteel.targets.cpu.gemm.emitter import GemmEmitter, chunks
from firesteel.targets.cpu.gemm.microkernel import MAX_MR, STRIP, BlockGemm, Indirection, Microkernel
from firesteel.targets.cpu.gemm.packing import PackedLayout, Panels, Recoding, as_words, pack, word_of
from firesteel.targets.cpu.gemm.prefetch import Prefetcher
from firesteel.targets.cpu.gemm.primitives import Matrix, balanced, capped, ceil_div, is_one, round_up, static

# GEMV, for up to a few rows. It is bound by memory, so it reads the right operand once and in place.

GEMV_MR = 4  # rows whose dot products run at once
STREAMS = 4  # and columns
AXPY_TERMS = 8  # rows of the right operand that are added up between two visits to the result
MAX_DOT_ROWS, MAX_AXPY_ROWS = 16, 4  # up to which each kernel beats packing
GEMV_NC = 2048


class Gemv(NamedTuple):
    """`out = left @ right`. `out` needs room for whole vectors, 3 more columns and a multiple of `GEMV_MR` rows."""

    left: Matrix
    right: Matrix
    out: Matrix
    rows: IntValue
    columns: IntValue
    depth: IntValue

    def emit(self, b: IRBuilder, microkernel: Microkernel, ragged: bool = True) -> None:
        """Unless `ragged`, the columns fill whole vectors."""
        if not (is_one(self.left.column_stride) and is_one(self.right.row_stride)):
            clear(b, self.out, self.rows, self.columns)
            return gemv_axpy(b, self, ragged=ragged)
        microkernel = microkernel.lanewise or microkernel
        kr = microkernel.kr
        left = as_words(self.left.transposed, kr).transposed
        words = self._replace(left=left, right=as_words(self.right, kr), depth=self.depth // kr)
        mr = capped(self.rows, GEMV_MR)
        ragged = may_be_ragged(words.depth, b.machine.lanes(microkernel.accumulator))
        recode = Recoding(self.right.start.dtype, microkernel.right)
        dots = partial(_gemv_dots, b, words, microkernel=microkernel, recode=recode, mr=mr, ragged=ragged)
        b.either(self.rows <= mr, partial(dots, spread=True), partial(dots, spread=False))


@outlined
def _gemv_dots(
    b: IRBuilder, gemv: Gemv, *, microkernel: Microkernel, recode: Recoding, mr: int, ragged: bool, spread: bool
) -> None:
    """Take dot products of operands that are both contiguous along the sum.

    With `spread`, the columns in hand lie far apart, and each is followed by its neighbour. That makes a few long
    streams through memory, which the hardware prefetches at full speed. Otherwise they are neighbours.
    """
    left, right, out, rows, columns, steps = gemv
    lanes = b.machine.lanes(microkernel.accumulator)
    left_word = word_of(microkernel.left, microkernel.kr)
    streams = min(STREAMS, (b.machine.registers - 1) // (mr + 1))
    groups = ceil_div(columns, streams)
    with b.loop(0, groups) as group, b.loop(0, 1 if spread else rows, mr) as row:
        picks = [group + each * groups if spread else group * streams + each for each in range(streams)]
        weights = [right.start + b.min(column, columns - 1) * right.column_stride for column in picks]
        inputs = [left.row(b.min(rows - 1, row + each) if each else row) for each in range(mr)]
        totals = [b.variable(b.value(0, microkernel.accumulator, lanes)) for _ in range(mr * streams)]

        def step(k: IntValue, mask: SSAValue | None) -> None:
            if mask is None and not spread:
                for weight in weights:
                    b.prefetch(weight + streams * right.column_stride + k, level=2)
            ws = [recode(b.load(weight + k, lanes, mask)) for weight in weights]
            for each, start in enumerate(inputs):
                x = b.load(start + k, lanes, mask).to(left_word)
                for total, w in zip(totals[each * streams :], ws):
                    total.value = microkernel.step(x, w, total.value)

        _with_masked_tail(b, steps, lanes, ragged, step)
        vectors = [total.value for total in totals]
        sums = b.fold_each((vectors * 2)[: _next_power_of_two(len(vectors))], operator.add)
        piece = 1 if spread else math.gcd(streams, lanes)
        for first in range(0, len(totals), piece):
            vector, lane = sums[first // lanes], first % lanes
            target = out.row(row + first // streams) + picks[first % streams]
            b.store(target, b.shuffle(vector, vector, range(lane, lane + piece)))


def _with_masked_tail(b: IRBuilder, count: IntValue, lanes: int, ragged: bool, body: VectorBody) -> None:
    whole = count // lanes * lanes
    with b.loop(0, whole, lanes) as position:
        body(position, None)
    if ragged:
        with b.when(whole < count):
            body(whole, b.first(count - whole, lanes))


@outlined
def clear(b: IRBuilder, out: Matrix, rows: IntValue, columns: IntValue) -> None:
    lanes = b.machine.lanes(out.start.dtype)
    with b.loop(0, rows) as row, b.loop(0, columns, lanes) as column:
        b.store(out.row(row) + column, b.value(0, out.start.dtype, lanes))


@outlined
def gemv_axpy(b: IRBuilder, gemv: Gemv, *, ragged: bool) -> None:
    """Add multiples of the right operand's contiguous rows to `out`. They are taken from far apart, as streams."""
    left, right, out, rows, columns, depth = gemv
    dtype = out.start.dtype
    lanes = b.machine.lanes(dtype)

    def add(ks: list[IntValue]) -> None:
        with b.loop(0, rows) as row:
            factors = [b.splat(b.load(left.at(row, k).start).to(dtype), lanes) for k in ks]

            def step(column: IntValue, mask: SSAValue | None) -> None:
                first, *others = [b.load(right.row(k) + column, lanes, mask).to(dtype) for k in ks]
                total = first * factors[0]
                for term, factor in zip(others, factors[1:]):
                    total = b.fma(term, factor, total)
                b.store(out.row(row) + column, b.load(out.row(row) + column, lanes) + total)

            _with_masked_tail(b, columns, lanes, ragged, step)

    groups = depth // AXPY_TERMS
    with b.loop(0, groups) as group:
        add([group + each * groups for each in range(AXPY_TERMS)])
    with b.loop(groups * AXPY_TERMS, depth) as k:
        add([k])


def gemv_rows(plan: GemmPlan) -> int:
    """The most rows that go to GEMV."""
    if not plan.is_matrix or plan.axes.im2col or plan.is_prepacked:
        return 0
    if plan.k_axis.left == plan.k_axis.right == 1:
        return plan.registers.lanes // 2 if transposed_rows(plan) >= MAX_DOT_ROWS else MAX_DOT_ROWS
    return MAX_AXPY_ROWS if plan.axes.column.right == 1 and plan.microkernel.right.is_signed else 0


def is_always_gemv(plan: GemmPlan) -> bool:
    """Whether GEMV beats even prepacking the weights. Codes have a GEMV that reads them packed."""
    return not plan.axes.codes and gemv_rows(plan) > 0 and ix.at_most(plan.rows, MAX_AXPY_ROWS)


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
    is_readable = plan.k_axis.right == 1 and (plan.axes.codes or not plan.converts_right)
    can_swap = microkernel.left == microkernel.right and is_readable and not (plan.axes.experts and plan.axes.codes)
    is_suited = plan.is_matrix and shares_rows and can_swap and not plan.config.blocked_only
    if plan.is_prepacked or not (is_suited and isinstance(depth, int) and isinstance(columns, int)):
        return 0
    worthwhile = depth * columns // (depth + columns) // 2  # the rows and results must be far fewer than the weights
    return min(worthwhile, plan.machine.l2 // microkernel.accumulator.itemsize // depth, MAX_TRANSPOSED_ROWS)


def suits_transposed(plan: GemmPlan) -> bool:
    return transposed_rows(plan) > gemv_rows(plan)


def transposing_pays(plan: GemmPlan, rows: IntValue) -> Condition:
    idle_rows = -rows & (plan.registers.lanes // _transposed_microkernel(plan).lanes_per_result - 1)
    return (rows <= transposed_rows(plan)) & (idle_rows < PACKING_COST)


def _transposed_microkernel(plan: GemmPlan) -> Microkernel:
    """The paired variant fills a vector with half as many rows, which may leave fewer lanes idle."""
    paired = plan.microkernel.paired
    sizes = plan.k_axis.extent, plan.row_axes[0].left, plan.axes.column.right
    if paired is None or plan.packs_left or not all(divides(paired.kr, each) for each in sizes):
        return plan.microkernel
    if plan.known_rows is None:
        return paired

    def cycles(microkernel: Microkernel, rows: int) -> float:
        vectors = ceil_div(rows * microkernel.lanes_per_result, plan.registers.lanes)
        edge = vectors % microkernel.nr_vectors(plan.machine)
        return (vectors - edge + (edge and max(edge, ONE_VECTOR_COST))) / microkernel.kr

    is_faster = cycles(paired, plan.known_rows) * PAIRING_COST < cycles(plan.microkernel, plan.known_rows)
    return paired if is_faster else plan.microkernel


def emit_transposed(g: GemmEmitter) -> None:
    k, plan = g.k, g.plan
    microkernel = _transposed_microkernel(plan)
    spread = microkernel.lanes_per_result
    known_columns = None if k.has_large_team else STRIP  # its threads get no whole number of tiles
    registers = microkernel.blocking(k.machine, known_columns, plan.known_rows and plan.known_rows * spread)
    layout = registers.layout
    steps = static(plan.k_axis.extent) // layout.kr
    max_rows = round_up(capped(g.rows, transposed_rows(plan)), layout.nr)

    # Each thread packs all the rows. A shared copy would take longer to pass from core to core.
    left, _ = g.matrices(0)
    panels = Panels(k.private(layout.word, steps * max_rows), layout.nr, steps * layout.nr)
    pack(k, layout, left.transposed, panels, steps * layout.kr, g.rows)

    whole_tiles = math.lcm(registers.mr, g.lanes)
    grain, longest = g.lanes if k.has_large_team else whole_tiles, round_up(TRANSPOSED_CHUNK, whole_tiles)
    width = g.rows * spread
    fitting = k.machine.l2 // 2 // layout.word.itemsize // max_rows  # steps of packed rows in half of L2
    kc = round_up(balanced(steps, min(fitting, 2 * MAX_KC)), g.lanes)
    sums = g.scratch(longest, max_rows * spread + g.lanes)
    out = g.scratch(max_rows * spread, longest)
    prefetcher = Prefetcher.idle(k)
    with chunks(k, g.batch, g.columns, grain, longest, steal=whole_tiles) as (item, column, columns, _):
        right = g.matrices(item)[1]
        weights = as_words(right, layout.kr).transposed
        tiles = ceil_div(columns, registers.mr) * k.max(width // registers.nr, 1)  # an edge finds them in cache
        next_column = k.min(column + (registers.mr if kc >= steps else columns), g.columns)
        next_columns = k.min(g.columns - next_column, columns)
        with k.loop(0, steps, kc) as first:
            count = k.min(steps - first, kc)
            block = panels.skip(first * layout.nr)
            prefetcher.span(weights.row(next_column) + first * next_columns, count * next_columns, tiles, count)
            source = weights.at(column, first)
            if plan.converts_right:
                copy = Matrix(k.private(layout.word, longest * (kc + g.lanes)), kc + g.lanes)
                _convert(k, source, copy, columns, count, recode=Recoding(right.start.dtype, layout.dtype))
                source = copy
            BlockGemm(source, block, sums, columns, width, count, first > 0, prefetcher).emit(k, registers)
        row_major = Panels(out.start, longest, registers.nr)
        pack(k, PackedLayout(g.dtype, 1, registers.nr), sums.transposed, row_major, round_up(width, g.lanes), columns)
        other_lanes = range(longest, spread * longest, longest)
        with k.loop(0, g.rows) as row:
            point = g.coordinates(row, g.axes.rows)
            g.finish_row(item, out.start + row * (spread * longest), point, column, columns, other_lanes)


@outlined
def _convert(b: IRBuilder, source: Matrix, copy: Matrix, rows: IntValue, words: IntValue, *, recode: Recoding) -> None:
    """Widen codes as they lie, which is far less work than transposing them."""
    lanes = b.machine.lanes(copy.start.dtype)
    with b.loop(0, rows) as row:
        step = lambda at, mask: b.store(copy.row(row) + at, recode(b.load(source.row(row) + at, lanes, mask)))
        _with_masked_tail(b, words, lanes, True, step)


# The no-pack GEMM, for weights with contiguous rows, as in the backward pass of `nn.Linear`. So few tiles would
# neither repay a copy nor hide the wait for it. They read the weights in place as panels, in shallow blocks.

MAX_NO_PACK_ROWS = 32
MIN_NO_PACK_COLUMNS = 129
NO_PACK_KC = 48  # about as many rows as a block's tiles can prefetch


def suits_no_pack(plan: GemmPlan) -> bool:
    is_like_panels = plan.axes.column.right == plan.microkernel.kr == 1 and not plan.converts_right
    if not (plan.is_matrix and is_like_panels) or plan.is_prepacked or plan.packs_left or plan.config.blocked_only:
        return False
    return ix.at_most(plan.registers.lanes, plan.k_axis.right) and not ix.at_most(plan.columns, MIN_NO_PACK_COLUMNS - 1)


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
    if plan.axes.codes:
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
    stride = _next_power_of_two(columns)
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
    picks = [min(column, columns - 1) for column in range(_next_power_of_two(columns))]
    for position, vector in enumerate(b.fold_each([row[each].value for row in totals for each in picks], operator.add)):
        b.store(out + position * lanes, vector)


def _next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
