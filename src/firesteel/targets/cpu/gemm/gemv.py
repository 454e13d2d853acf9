"""Products of a few rows. They are bound by memory, so they read the right operand once, where it lies."""

from __future__ import annotations

import math
import operator
from functools import partial

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, SSAValue
from firesteel.targets.cpu.gemm.microkernel import multiply_add
from firesteel.targets.cpu.gemm.outlining import Matrix, capped, ceil_div, fold_each, is_one, may_be_ragged, routine

TALLEST = 4
STREAMS = 4  # columns whose dot products run at once
TERMS = 8  # rows of the right operand that are added up between two visits to the result


def stream(
    b: IRBuilder,
    left: Matrix,
    right: Matrix,
    out: Matrix,
    rows: IntValue,
    columns: IntValue,
    depth: IntValue,
    ragged: bool = True,
) -> None:
    """`out = left @ right`. `out` needs room for whole vectors, 3 more columns and a multiple of 4 rows.

    Unless `ragged`, `columns` fills whole vectors.
    """
    arguments = b, left, right, out, rows, columns, depth
    if not (is_one(left.across) and is_one(right.down)):
        clear(b, out, rows, columns)
        return add_rows(*arguments, ragged=ragged)
    height = capped(rows, TALLEST)
    dots = partial(_dots, *arguments, height=height, ragged=may_be_ragged(depth, b.machine.lanes(out.start.dtype)))
    b.either(rows <= height, partial(dots, spread=True), partial(dots, spread=False))


@routine
def _dots(
    b: IRBuilder,
    left: Matrix,
    right: Matrix,
    out: Matrix,
    rows: IntValue,
    columns: IntValue,
    depth: IntValue,
    *,
    height: int,
    ragged: bool,
    spread: bool,
) -> None:
    """Both operands are contiguous along the sum.

    With `spread`, the columns in hand lie far apart, and each is followed by its neighbour. That makes a few long
    runs through memory, which the hardware reads ahead at full speed. Otherwise they are neighbours.
    """
    dtype = out.start.dtype
    lanes = b.machine.lanes(dtype)
    factors = torch.int32 if left.start.dtype == torch.int32 else dtype
    streams = min(STREAMS, (b.machine.registers - 1) // (height + 1))
    groups = ceil_div(columns, streams)
    with b.loop(0, groups) as group, b.loop(0, 1 if spread else rows, height) as row:
        places = [group + each * groups if spread else group * streams + each for each in range(streams)]
        weights = [right.start + b.min(place, columns - 1) * right.across for place in places]
        inputs = [left.row(b.min(rows - 1, row + each) if each else row) for each in range(height)]
        totals = [b.variable(b.value(0.0, dtype, lanes)) for _ in range(height * streams)]

        def step(k: IntValue, mask: SSAValue | None) -> None:
            ws = [b.load(weight + k, lanes, mask).to(factors) for weight in weights]
            for each, start in enumerate(inputs):
                x = b.load(start + k, lanes, mask).to(factors)
                for total, w in zip(totals[each * streams :], ws):
                    total.value = multiply_add(x, w, total.value)

        whole = depth // lanes * lanes
        with b.loop(0, whole, lanes) as k:
            if not spread:
                for weight in weights:
                    b.prefetch(weight + streams * right.across + k, level=2)
            step(k, None)
        if ragged:
            with b.when(whole < depth):
                step(whole, b.first(depth - whole, lanes))

        vectors = [total.value for total in totals]
        sums = fold_each(vectors + vectors[: (1 << (len(vectors) - 1).bit_length()) - len(vectors)], operator.add)
        piece = 1 if spread else math.gcd(streams, lanes)
        for first in range(0, len(totals), piece):
            vector, lane = sums[first // lanes], first % lanes
            target = out.row(row + first // streams) + places[first % streams]
            b.store(target, b.shuffle(vector, vector, range(lane, lane + piece)))


@routine
def clear(b: IRBuilder, out: Matrix, rows: IntValue, columns: IntValue) -> None:
    lanes = b.machine.lanes(out.start.dtype)
    with b.loop(0, rows) as row, b.loop(0, columns, lanes) as column:
        b.store(out.row(row) + column, b.value(0.0, out.start.dtype, lanes))


@routine
def add_rows(
    b: IRBuilder,
    left: Matrix,
    right: Matrix,
    out: Matrix,
    rows: IntValue,
    columns: IntValue,
    depth: IntValue,
    *,
    ragged: bool,
) -> None:
    """`out += left @ right`, whose rows are contiguous. They are taken from far apart, as columns are in `_dots`."""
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

    groups = depth // TERMS
    with b.loop(0, groups) as group:
        add([group + each * groups for each in range(TERMS)])
    with b.loop(groups * TERMS, depth) as k:
        add([k])
