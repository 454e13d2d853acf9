"""The softmax between attention's two GEMMs, its gradient, and the range check that guards its shortcuts."""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

import torch

from firesteel.llvm import vector_math
from firesteel.llvm.ir_builder import Combine, IRBuilder, outlined
from firesteel.llvm.ssa import Condition, IntValue, Numeric, PointerValue, SSAValue
from firesteel.runtime.ops.attention import NO_KEY
from firesteel.targets.cpu.gemm.microkernel import STRIP_CAPACITY
from firesteel.targets.cpu.gemm.packing import INTEGERS
from firesteel.targets.cpu.gemm.primitives import Matrix, round_up

# 2**r for r within 1/2 of 0, to a relative error of 1e-7
EXP2 = 1.0, 0.6931470036506653, 0.24022242426872253, 0.05550733581185341, 0.009671512991189957, 0.001326472731307149
UNDERFLOW_32, UNDERFLOW_64 = -88.0, -708.0  # below these, exp is subnormal
SAFE_MAGNITUDE = 1e15  # a sum of products of two such numbers is still finite


class Scores(NamedTuple):
    """A block of dot products of queries and keys, and the scale and masks that turn them into scores."""

    dots: Matrix
    rows: IntValue
    columns: IntValue
    scale: SSAValue
    mask: Matrix | None
    visible: Matrix | None  # where it is false, the score is `fill`
    fill: SSAValue
    lead: IntValue | None  # how many columns the first row sees, unless every row sees whole vectors of them
    growth: IntValue  # how many more each further row sees
    keep: Matrix | None = None  # the weights that dropout keeps

    def load(self, b: IRBuilder, row: IntValue, column: IntValue) -> SSAValue:
        """Compute one vector of scores. It is -inf past the columns that the row sees."""
        lanes = b.machine.lanes(self.scale.dtype)
        seen = None
        if self.lead is not None:
            limit = b.value(b.min(self.columns, self.lead + row * self.growth)).to(torch.int32)
            seen = b.iota(lanes, torch.int32) < limit - b.value(column).to(torch.int32)
        scores = b.load(self.dots.row(row) + column, lanes) * self.scale
        if self.mask is not None:
            scores += b.load(self.mask.row(row) + column, lanes, seen)
        scores = self.where(b, self.visible, row, column, scores, self.fill)
        return scores if seen is None else b.select(seen, scores, -math.inf)

    def highest(self, b: IRBuilder, row: IntValue, least: SSAValue) -> SSAValue:
        """The highest score in each lane of a row. It skips a NaN, which the sum of the weights then carries."""
        maximum = b.variable(b.splat(least, b.machine.lanes(least.dtype)))
        with b.loop(0, self.columns, maximum.value.lanes) as column:
            maximum.value = b.max(self.load(b, row, column), maximum.value)
        return maximum.value

    def exponentiate(
        self, b: IRBuilder, row: IntValue, shift: SSAValue, sums: SSAValue, in_parts: bool = False
    ) -> SSAValue:
        """Replace a row's dot products by `exp(score - shift)`, and add those to the lanes of `sums` before dropout."""
        total = b.variable(sums)
        with b.loop(0, self.columns, sums.lanes) as column:
            vector = _exp(_below(self.load(b, row, column), shift, in_parts))
            b.store(self.dots.row(row) + column, self.where(b, self.keep, row, column, vector, 0.0))
            total.value += vector
        return total.value

    def where(
        self, b: IRBuilder, mask: Matrix | None, row: IntValue, column: IntValue, vector: SSAValue, otherwise: Numeric
    ) -> SSAValue:
        if mask is None:
            return vector
        inside = None if self.lead is None else b.first(self.columns - column, vector.lanes)
        return b.select(b.load(mask.row(row) + column, vector.lanes, inside), vector, otherwise)


class SoftmaxState(NamedTuple):
    """The state of the online softmax: what each row has accumulated from the keys so far."""

    maxima: PointerValue  # of the scores
    weights: Matrix  # a vector whose lanes add up to the sum of `exp(score - maximum)`
    totals: Matrix  # the values, weighted likewise

    def at(self, row: IntValue) -> SoftmaxState:
        return SoftmaxState(self.maxima + row, self.weights.at(row), self.totals.at(row))


@outlined
def online_softmax(
    b: IRBuilder, scores: Scores, state: SoftmaxState, width: IntValue, resumes: Condition, *, in_parts: bool
) -> None:
    """Replace the dot products by `exp(score - maximum)`. If it `resumes`, rescale the state to the new maximum."""
    dtype = state.maxima.dtype
    lanes = b.machine.lanes(dtype)
    room = round_up(STRIP_CAPACITY, lanes)
    highest = Matrix(b.stack(dtype, room * lanes), lanes)
    maxima = b.stack(dtype, room)
    with b.loop(0, scores.rows, runs=True) as row:
        so_far = b.select(resumes, b.load(state.maxima + row), -math.inf)
        b.store(highest.row(row), scores.highest(b, row, so_far))
    with b.loop(0, scores.rows, lanes, runs=True) as row:
        b.store(maxima + row, _fold_rows(b, highest, row, b.max))
    with b.loop(0, scores.rows, runs=True) as row:
        new_maximum = b.load(maxima + row)
        shift = _shift(new_maximum)
        weight = b.variable(b.value(0.0, dtype, lanes))
        with b.when(resumes):
            decay = _exp(b.splat(_below(b.load(state.maxima + row), shift, in_parts), lanes))
            weight.value = b.load(state.weights.row(row), lanes) * decay
            with b.loop(0, width, lanes) as column:
                b.store(state.totals.row(row) + column, b.load(state.totals.row(row) + column, lanes) * decay)
        b.store(state.weights.row(row), scores.exponentiate(b, row, shift, weight.value, in_parts))
        b.store(state.maxima + row, new_maximum)


@outlined
def lane_maxima(b: IRBuilder, scores: Scores, maxima: Matrix) -> None:
    """Store a vector for each row, whose highest lane is its highest score."""
    with b.loop(0, scores.rows, runs=True) as row:
        b.store(maxima.row(row), scores.highest(b, row, b.value(-math.inf, scores.scale.dtype)))


@outlined
def exponentiate(b: IRBuilder, scores: Scores, maxima: PointerValue, weights: Matrix) -> None:
    """Replace the dot products by `exp(score - maximum)`, and store a vector for each row that adds up to their sum."""
    zeros = b.value(0.0, maxima.dtype, b.machine.lanes(maxima.dtype))
    with b.loop(0, scores.rows, runs=True) as row:
        b.store(weights.row(row), scores.exponentiate(b, row, _shift(b.load(maxima + row)), zeros))


@outlined
def reset(b: IRBuilder, state: SoftmaxState, rows: IntValue, width: IntValue) -> None:
    """Give rows the state of having seen no key, from which they can resume."""
    dtype = state.maxima.dtype
    zeros = b.value(0.0, dtype, b.machine.lanes(dtype))
    with b.loop(0, rows) as row:
        b.store(state.maxima + row, b.value(-math.inf, dtype))
        b.store(state.weights.row(row), zeros)
        with b.loop(0, width, zeros.lanes) as column:
            b.store(state.totals.row(row) + column, zeros)


def _below(score: SSAValue, shift: SSAValue, in_parts: bool) -> SSAValue:
    """A log-sum-exp that the user reads is +inf if a score is, unless another is NaN."""
    return score.builder.select(score.eq(shift), 0.0, score - shift) if in_parts else score - shift


def _shift(maximum: SSAValue) -> SSAValue:
    return maximum.builder.max(maximum, torch.finfo(maximum.dtype).min)  # a hidden row must not compute -inf - -inf


@outlined
def normalize(
    b: IRBuilder,
    state: SoftmaxState,
    logsumexp: Matrix,
    rows: IntValue,
    factors: PointerValue,
    *,
    is_safe: bool,
    in_parts: bool = False,
) -> None:
    """Store each row's log-sum-exp, and the factor that divides its totals by the sum of its weights."""
    lanes = b.machine.lanes(factors.dtype)
    with b.loop(0, rows, lanes, runs=True) as row:
        weight = _fold_rows(b, state.weights, row, operator.add)
        hidden = weight.eq(0.0) & is_safe
        maxima = state.maxima + row
        highest, rest, factor = b.load(maxima, lanes), vector_math.log(weight), 1.0 / weight
        if in_parts:
            b.store(state.weights.row(row), b.select(hidden, NO_KEY, rest))
            factor = b.select(highest.eq(math.inf), math.nan, factor)
        b.store(maxima, b.select(hidden, 0.0, highest if in_parts else highest + rest))
        b.store(factors + row, b.select(hidden, 1.0, factor))
    with b.loop(0, rows, runs=True) as row:
        b.store(logsumexp.row(row), b.load(state.maxima + row))
        if in_parts:
            b.store(logsumexp.row(row) + 1, b.load(state.weights.at(row & -lanes, row & (lanes - 1)).start))


@outlined
def softmax_gradient(
    b: IRBuilder,
    scores: Scores,
    grads: Matrix,
    logsumexp: Matrix,
    delta: Matrix,
    scale: SSAValue,
    gain: SSAValue,
    *,
    in_parts: bool,
) -> None:
    """Replace the dot products by the weights after dropout, and those weights' gradient in `grads` by their own."""
    lanes = b.machine.lanes(scores.scale.dtype)
    with b.loop(0, scores.rows) as row:
        shift = b.load(logsumexp.row(row))
        rest = b.load(logsumexp.row(row) + 1) + shift * 0.0 if in_parts else None  # beside +inf, all weights are NaN
        mean = b.load(delta.row(row))
        with b.loop(0, scores.columns, lanes) as column:
            exponent = scores.load(b, row, column) - shift
            kept = weight = _exp(exponent if rest is None else exponent - rest)
            address = grads.row(row) + column
            grad = b.load(address, lanes)
            if scores.keep:
                noise = scores.where(b, scores.keep, row, column, b.splat(gain, lanes), 0.0)
                kept, grad = weight * noise, grad * noise
            b.store(scores.dots.row(row) + column, kept)
            b.store(address, scores.where(b, scores.visible, row, column, weight * (grad - mean) * scale, 0.0))


@outlined
def scale_and_fill(
    b: IRBuilder,
    block: Matrix,
    rows: IntValue,
    columns: IntValue,
    scale: SSAValue,
    lead: IntValue,
    fill: SSAValue,
    adds: Condition,
) -> None:
    """Scale a block of scratch. Past the first `lead + row` columns, put `fill` in an element's place, or add it."""
    lanes = b.machine.lanes(scale.dtype)
    with b.loop(0, rows) as row, b.loop(0, columns, lanes) as column:
        scaled = b.load(block.row(row) + column, lanes) * scale
        kept = b.iota(lanes, torch.int32) < b.value(b.min(lead + row, columns) - column).to(torch.int32)
        b.store(block.row(row) + column, b.select(kept, scaled, b.select(adds, scaled + fill, b.splat(fill, lanes))))


class RangeCheck:
    """Looks through blocks for an element that is too large for the fast path, or NaN."""

    def __init__(self, b: IRBuilder, dtype: torch.dtype) -> None:
        self._b, self._dtype = b, dtype
        self._flag = b.stack(torch.int32, 1)
        b.store(self._flag, b.value(0, torch.int32))

    def scan(self, block: Matrix, rows: IntValue, columns: int, limit: float = SAFE_MAGNITUDE) -> None:
        _check_range(self._b, self._flag, block, rows, self._b.value(limit, self._dtype), columns=columns)

    @property
    def failed(self) -> SSAValue:
        return self._b.load(self._flag).ne(0)


@outlined
def _check_range(
    b: IRBuilder, flag: PointerValue, block: Matrix, rows: IntValue, limit: SSAValue, *, columns: int
) -> None:
    lanes = b.machine.lanes(limit.dtype) if columns > 1 else 1
    bits = INTEGERS[limit.dtype.itemsize]  # which order magnitudes, and put NaN last
    largest = b.variable(b.value(0, bits, lanes))
    with b.loop(0, rows) as row:
        masks = {at: b.first(columns - at, lanes) for at in range(0, columns, lanes)}
        sizes = [abs(b.load(block.row(row) + at, lanes, mask).to(limit.dtype)).view(bits) for at, mask in masks.items()]
        largest.value = functools.reduce(b.max, [*sizes, largest.value])
    with b.when(b.any(largest.value > limit.view(bits)), rarely=True):
        b.store(flag, b.value(1, torch.int32))


def _fold_rows(b: IRBuilder, vectors: Matrix, row: IntValue, how: Combine) -> SSAValue:
    """Reduce a vector's worth of rows, of one vector each, to a lane each."""
    lanes = b.machine.lanes(vectors.start.dtype)
    return b.fold_each([b.load(vectors.row(row + each), lanes) for each in range(lanes)], how)[0]


def _exp(x: SSAValue) -> SSAValue:
    """`exp(x)` for x <= 0, as accurate as a sum of at least 1 can show. Where that would be subnormal, it is 0."""
    b = x.builder
    if x.dtype != torch.float32:
        return b.select(x < UNDERFLOW_64, 0.0, vector_math.exp(x))
    x = b.max(b.value(UNDERFLOW_32, x.dtype), x)  # keeps a NaN
    rounder = 1.5 * 2**23 + 127  # leaves the biased exponent in the low bits, and 0 there gives the float 0
    rounded = b.fma(x, 1 / math.log(2), rounder)
    fraction = b.fma(x, 1 / math.log(2), rounder - rounded)
    return vector_math.horner(fraction, EXP2) * (rounded.view(torch.int32) << 23).view(x.dtype)
