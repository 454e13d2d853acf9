"""The softmax between attention's two products, and its gradient. Both work on a block of rows in scratch."""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

import torch

from firesteel.llvm import vector_math
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.targets.cpu.gemm.outlining import Matrix, fold_each, round_up, routine
from firesteel.targets.cpu.gemm.work import STRIP_ROOM

# 2**r for r within 1/2 of 0, to a relative error of 1e-7. The highest power comes first.
EXP2 = 0.001326472731307149, 0.009671512991189957, 0.05550733581185341, 0.24022242426872253, 0.6931470036506653, 1.0


class Scores(NamedTuple):
    """A block of raw products, and what turns them into scores."""

    products: Matrix
    rows: IntValue
    columns: IntValue
    scale: SSAValue
    mask: Matrix | None
    visible: Matrix | None  # where it is false, the score is `fill`
    fill: SSAValue
    lead: IntValue | None  # how many columns the first row sees, unless every row sees whole vectors of them
    slope: IntValue  # how many more each further row sees

    def load(self, b: IRBuilder, row: IntValue, column: IntValue) -> SSAValue:
        """One vector of scores. It is -inf past the columns that the row sees."""
        lanes, seen = b.machine.lanes(self.scale.dtype), None
        if self.lead is not None:
            limit = b.value(b.min(self.columns, self.lead + row * self.slope)).to(torch.int32)
            seen = b.iota(lanes, torch.int32) < limit - b.value(column).to(torch.int32)
        scores = b.load(self.products.row(row) + column, lanes) * self.scale
        if self.mask is not None:
            scores += b.load(self.mask.row(row) + column, lanes, seen)
        scores = self.where_visible(b, row, column, scores, self.fill)
        return scores if seen is None else b.select(seen, scores, -math.inf)

    def where_visible(
        self, b: IRBuilder, row: IntValue, column: IntValue, vector: SSAValue, otherwise: SSAValue | float
    ) -> SSAValue:
        if self.visible is None:
            return vector
        inside = None if self.lead is None else b.first(self.columns - column, vector.lanes)
        return b.select(b.load(self.visible.row(row) + column, vector.lanes, inside), vector, otherwise)


class Running(NamedTuple):
    """What each row has gathered from the keys so far."""

    peaks: PointerValue  # the highest score
    weights: Matrix  # a vector whose lanes add up to the sum of `exp(score - peak)`
    totals: Matrix  # the values, weighted likewise

    def at(self, row: IntValue) -> Running:
        return Running(self.peaks + row, self.weights.at(row), self.totals.at(row))


@routine
def online_softmax(b: IRBuilder, scores: Scores, running: Running, width: IntValue, resumes: SSAValue | bool) -> None:
    """Replace products by `exp(score - peak)`, and move what was gathered before to the new peak."""
    dtype = running.peaks.dtype
    lanes = b.machine.lanes(dtype)
    room = round_up(STRIP_ROOM, lanes)
    highest, peaks = Matrix(b.stack(dtype, room * lanes), lanes), b.stack(dtype, room)
    with b.loop(0, scores.rows, runs=True) as row:
        peak = b.variable(b.splat(b.select(resumes, b.load(running.peaks + row), -math.inf), lanes))
        with b.loop(0, scores.columns, lanes) as column:
            peak.value = b.max(scores.load(b, row, column), peak.value)  # skips a NaN, which the sum then carries
        b.store(highest.row(row), peak.value)
    with b.loop(0, scores.rows, lanes, runs=True) as row:
        b.store(peaks + row, fold_each([b.load(highest.row(row + each), lanes) for each in range(lanes)], b.max)[0])
    with b.loop(0, scores.rows, runs=True) as row:
        new_peak = b.load(peaks + row)
        shift = b.max(new_peak, torch.finfo(dtype).min)  # a hidden row must not compute -inf - -inf
        weight = b.variable(b.value(0.0, dtype, lanes))
        with b.when(resumes):
            decay = _weight(b.splat(b.load(running.peaks + row) - shift, lanes))
            weight.value = b.load(running.weights.row(row), lanes) * decay
            with b.loop(0, width, lanes) as column:
                b.store(running.totals.row(row) + column, b.load(running.totals.row(row) + column, lanes) * decay)
        with b.loop(0, scores.columns, lanes) as column:
            vector = _weight(scores.load(b, row, column) - shift)
            b.store(scores.products.row(row) + column, vector)
            weight.value += vector
        b.store(running.peaks + row, new_peak)
        b.store(running.weights.row(row), weight.value)


@routine
def normalise(
    b: IRBuilder, running: Running, logsumexp: Matrix, rows: IntValue, factors: PointerValue, *, is_safe: bool
) -> None:
    """Store each row's log-sum-exp, and the factor that divides its totals by the sum of its weights."""
    lanes = b.machine.lanes(factors.dtype)
    with b.loop(0, rows, lanes, runs=True) as row:
        weight = fold_each([b.load(running.weights.row(row + each), lanes) for each in range(lanes)], operator.add)[0]
        hidden, peaks = weight.eq(0.0) & is_safe, running.peaks + row
        b.store(peaks, b.select(hidden, 0.0, b.load(peaks, lanes) + vector_math.log(weight)))
        b.store(factors + row, b.select(hidden, 1.0, 1.0 / weight))
    with b.loop(0, rows, runs=True) as row:
        b.store(logsumexp.row(row), b.load(running.peaks + row))


@routine
def softmax_gradient(
    b: IRBuilder, scores: Scores, slopes: Matrix, logsumexp: Matrix, overlap: Matrix, scale: SSAValue
) -> None:
    """Replace products by weights, and the weights' gradient in `slopes` by the products' gradient."""
    lanes = b.machine.lanes(scores.scale.dtype)
    with b.loop(0, scores.rows) as row:
        shift, mean = b.load(logsumexp.row(row)), b.load(overlap.row(row))
        with b.loop(0, scores.columns, lanes) as column:
            weight, place = _weight(scores.load(b, row, column) - shift), slopes.row(row) + column
            b.store(scores.products.row(row) + column, weight)
            slope = weight * (b.load(place, lanes) - mean) * scale
            b.store(place, scores.where_visible(b, row, column, slope, 0.0))


def _weight(x: SSAValue) -> SSAValue:
    """`exp(x)` for x <= 0, as accurate as a sum of at least 1 can show. Where that would be subnormal, it is 0."""
    b = x.builder
    if x.dtype != torch.float32:
        return b.select(x < -708.0, 0.0, vector_math.exp(x))
    x = b.max(b.value(-88.0, x.dtype), x)  # keeps a NaN
    rounder = 1.5 * 2**23 + 127  # leaves the biased exponent in the low bits, and 0 there gives the float 0
    rounded = b.fma(x, 1 / math.log(2), rounder)
    fraction, power = b.fma(x, 1 / math.log(2), rounder - rounded), b.value(EXP2[0], x.dtype)
    for coefficient in EXP2[1:]:
        power = b.fma(power, fraction, coefficient)
    return power * (rounded.view(torch.int32) << 23).view(x.dtype)
