"""GEMV kernels, for up to a few rows. They are bound by memory, so they read the right operand once and in place."""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import NamedTuple

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.outlining import outlined
from firesteel.llvm.ssa import IntValue, SSAValue
from firesteel.targets.cpu.gemm.microkernel import Microkernel
from firesteel.targets.cpu.gemm.packing import as_words, word_of
from firesteel.targets.cpu.gemm.primitives import (
    Matrix,
    capped,
    ceil_div,
    fold_each,
    is_one,
    may_be_ragged,
    next_power_of_two,
)

GEMV_MR = 4  # rows whose dot products run at once
STREAMS = 4  # and columns
AXPY_TERMS = 8  # rows of the right operand that are added up between two visits to the result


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
        kr = microkernel.kr
        left = as_words(self.left.transposed, kr).transposed
        words = self._replace(left=left, right=as_words(self.right, kr), depth=self.depth // kr)
        mr = capped(self.rows, GEMV_MR)
        ragged = may_be_ragged(words.depth, b.machine.lanes(microkernel.accumulator))
        dots = partial(_gemv_dots, b, words, microkernel=microkernel, mr=mr, ragged=ragged)
        b.either(self.rows <= mr, partial(dots, spread=True), partial(dots, spread=False))


@outlined
def _gemv_dots(b: IRBuilder, gemv: Gemv, *, microkernel: Microkernel, mr: int, ragged: bool, spread: bool) -> None:
    """Take dot products of operands that are both contiguous along the sum.

    With `spread`, the columns in hand lie far apart, and each is followed by its neighbour. That makes a few long
    streams through memory, which the hardware prefetches at full speed. Otherwise they are neighbours.
    """
    left, right, out, rows, columns, steps = gemv
    lanes = b.machine.lanes(microkernel.accumulator)
    left_word, right_word = (word_of(each, microkernel.kr) for each in (microkernel.left, microkernel.right))
    streams = min(STREAMS, (b.machine.registers - 1) // (mr + 1))
    groups = ceil_div(columns, streams)
    with b.loop(0, groups) as group, b.loop(0, 1 if spread else rows, mr) as row:
        picks = [group + each * groups if spread else group * streams + each for each in range(streams)]
        weights = [right.start + b.min(column, columns - 1) * right.column_stride for column in picks]
        inputs = [left.row(b.min(rows - 1, row + each) if each else row) for each in range(mr)]
        totals = [b.variable(b.value(0, microkernel.accumulator, lanes)) for _ in range(mr * streams)]

        def step(k: IntValue, mask: SSAValue | None) -> None:
            ws = [b.load(weight + k, lanes, mask).to(right_word) for weight in weights]
            for each, start in enumerate(inputs):
                x = b.load(start + k, lanes, mask).to(left_word)
                for total, w in zip(totals[each * streams :], ws):
                    total.value = microkernel.step(x, w, total.value)

        whole = steps // lanes * lanes
        with b.loop(0, whole, lanes) as k:
            if not spread:
                for weight in weights:
                    b.prefetch(weight + streams * right.column_stride + k, level=2)
            step(k, None)
        if ragged:
            with b.when(whole < steps):
                step(whole, b.first(steps - whole, lanes))

        vectors = [total.value for total in totals]
        sums = fold_each((vectors * 2)[: next_power_of_two(len(vectors))], operator.add)
        piece = 1 if spread else math.gcd(streams, lanes)
        for first in range(0, len(totals), piece):
            vector, lane = sums[first // lanes], first % lanes
            target = out.row(row + first // streams) + picks[first % streams]
            b.store(target, b.shuffle(vector, vector, range(lane, lane + piece)))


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

            whole = columns // lanes * lanes
            with b.loop(0, whole, lanes) as column:
                step(column, None)
            if ragged:
                with b.when(whole < columns):
                    step(whole, b.first(columns - whole, lanes))

    groups = depth // AXPY_TERMS
    with b.loop(0, groups) as group:
        add([group + each * groups for each in range(AXPY_TERMS)])
    with b.loop(groups * AXPY_TERMS, depth) as k:
        add([k])
