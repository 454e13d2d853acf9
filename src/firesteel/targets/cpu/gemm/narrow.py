"""Products with a few columns, as at the end of a decoder. Those would fill little of a vector, so the sum does."""

from __future__ import annotations

import operator

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import Axis
from firesteel.targets.cpu.gemm.blocking import Plan, number, points
from firesteel.targets.cpu.gemm.loop_nest import Contraction
from firesteel.targets.cpu.gemm.microkernel import STRIP, TALLEST, Windows
from firesteel.targets.cpu.gemm.outlining import Matrix, fixed, fold_each, round_up, routine
from firesteel.targets.cpu.gemm.work import runs

FEWEST_ROWS = 64  # that repay copying the weights an element at a time
MOST_WEIGHTS = 1 << 16


def suits(plan: Plan) -> bool:
    lanes, terms = plan.tiling.lanes, points(plan.axes.sums)
    if not (isinstance(plan.columns, int) and isinstance(terms, int)):
        return False
    is_narrow = 8 * plan.columns <= 3 * lanes and plan.columns * terms <= MOST_WEIGHTS
    return is_narrow and not ix.at_most(plan.rows, FEWEST_ROWS - 1) and number(points(_split(plan)[1])) >= 2 * lanes


def _split(plan: Plan) -> tuple[list[Axis], list[Axis]]:
    """The other summed axes, and those that make one run through the left operand."""
    channel, *taps = plan.axes.sums
    others, run = [*taps, channel], list[Axis]()
    while others and (others[-1].extent == 1 or others[-1].left == points(run)):
        run.insert(0, others.pop())
    return others, run


class Narrow(Contraction):
    @classmethod
    def prepacked(cls, plan: Plan, right: torch.Tensor) -> torch.Tensor | None:
        return None

    def schedule(self) -> None:
        k, (taps, run), columns = self.k, _split(self.plan), number(self.plan.columns)
        segments, length = number(points(taps)), number(points(run))
        room, apart = round_up(length, self.lanes), 1 << (columns - 1).bit_length()
        height = TALLEST if (TALLEST + 1) * columns < k.machine.registers else TALLEST // 2
        weights = Matrix(k.private(self.dtype, segments * columns * room), fixed(room))
        sums = Matrix(k.private(self.dtype, STRIP * apart + self.lanes), apart)
        windows = Windows(k.stack(torch.int64, STRIP), self.table(taps, "left"), segments, fixed(columns * room))

        with runs(k, self.jobs, self.rows, STRIP, None, 16 * STRIP) as (job, top, rows, _):
            left, right = self.operands(job)
            with k.loop(0, segments) as tap, k.loop(0, columns) as column, k.loop(0, room) as term:
                offset = self.offset(tap, taps, "right") + self.offset(k.min(term, length - 1), run, "right")
                weight = k.load(right.start + (offset + column * right.across)).to(self.dtype)
                k.store(weights.row(tap * columns + column) + term, k.select(k.value(term) < length, weight, 0.0))
            with k.loop(top, top + rows, STRIP) as first:
                count = k.min(top + rows - first, STRIP)
                with k.loop(0, STRIP) as row:  # rows past the edge repeat the last one
                    offset = self.offset(first + k.min(row, count - 1), self.plan.row_axes, "left")
                    k.store(windows.rows + row, k.value(offset))
                with k.loop(0, count, height) as row:
                    these = windows.from_row(row)
                    _dots(k, left.start, these, weights, sums.row(row), height=height, columns=columns, length=length)
                self.finish(job, sums, first, count, 0, columns)


@routine
def _dots(
    b: IRBuilder,
    left: PointerValue,
    windows: Windows,
    weights: Matrix,
    out: PointerValue,
    *,
    height: int,
    columns: int,
    length: int,
) -> None:
    """A row's results lie side by side in `out`, padded to a power of two."""
    lanes, sources = b.machine.lanes(out.dtype), [left + b.load(windows.rows + row) for row in range(height)]
    totals = [[b.variable(b.value(0.0, out.dtype, lanes)) for _ in range(columns)] for _ in sources]
    with b.loop(0, windows.taps, runs=True) as segment:
        offset, these = b.load(windows.segments + segment), weights.at(0, segment * windows.apart)

        def step(term: IntValue, mask: SSAValue | None) -> None:
            factors = [b.load(these.row(column) + term, lanes) for column in range(columns)]
            for source, row in zip(sources, totals):
                element = b.load(source + (offset + term), lanes, mask).to(out.dtype)
                for total, factor in zip(row, factors):
                    total.value = b.fma(element, factor, total.value)

        with b.loop(0, length - length % lanes, lanes) as term:
            step(term, None)
        if length % lanes:
            step(length - length % lanes, b.first(length % lanes, lanes))
    padded = [
        row[min(column, columns - 1)].value for row in totals for column in range(1 << (columns - 1).bit_length())
    ]
    for position, vector in enumerate(fold_each(padded, operator.add)):
        b.store(out + position * lanes, vector)
