"""Convolution in which a channel keeps to itself, or to a small group. Both operands are vectors over the channels."""

from __future__ import annotations

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.targets.cpu.gemm.blocking import WIDEST, Plan, number, points
from firesteel.targets.cpu.gemm.loop_nest import Contraction
from firesteel.targets.cpu.gemm.microkernel import TALLEST
from firesteel.targets.cpu.gemm.outlining import Matrix, capped, ceil_div, fixed, may_be_ragged, round_up, routine
from firesteel.targets.cpu.gemm.work import each_vector, runs

MOST_UNROLLED = 7  # taps along a line
COST = 4  # of a multiply-add, against one in a tile


class Depthwise(Contraction):
    """Takes a few neighbours on a line at once, since their windows share most of what they load."""

    @classmethod
    def prepacked(cls, plan: Plan, right: torch.Tensor) -> torch.Tensor | None:
        return None

    def schedule(self) -> None:
        k, (*lines, line), (group, *taps, along) = self.k, self.axes.rows, self.axes.sums
        mixed = number(group.extent)
        k.work *= COST if mixed == 1 else 1
        if number(along.extent) > MOST_UNROLLED:
            taps, along = [*taps, along], along._replace(extent=1)
        length, block = k.index(line.extent), round_up(capped(self.columns, WIDEST), max(self.lanes, mixed))
        pixels = ceil_div(length, ceil_div(length, TALLEST)) if isinstance(length, int) else TALLEST - 1
        sums, tables = Matrix(k.private(self.dtype, pixels * block), block), self.table(taps, "left")
        weight_taps, ragged = self.table(taps, "right"), may_be_ragged(self.columns, max(self.lanes, mixed))
        steps = fixed(k.index(line.left)), fixed(k.index(along.left))

        with runs(k, k.index(points(lines)), length, pixels, None, length) as (which, start, count, _):
            image, place = self.left + self.offset(which, lines, "left"), self.coordinates(which, lines)
            with k.loop(start, start + count, pixels) as x, k.loop(0, self.columns, block) as column:
                columns, first = k.min(self.columns - column, block), k.max(k.min(x, length - pixels), 0)
                weights = Matrix(self.right + column, fixed(k.index(along.right)), fixed(k.index(group.right)))

                def weigh(at: IntValue, many: int) -> None:
                    windows, out = Matrix(image + (at * steps[0] + column), *steps), sums.at(at - first)
                    arguments = windows, weights, out, tables, weight_taps, number(points(taps)), columns
                    _weigh_windows(k, *arguments, pixels=many, along=number(along.extent), mixed=mixed, ragged=ragged)

                def one_by_one() -> None:
                    with k.loop(0, length) as at:
                        weigh(at, 1)

                k.either(length >= pixels, lambda: weigh(first, pixels), one_by_one)  # the last few overlap
                with k.loop(x, k.min(x + pixels, length)) as at:
                    self.finish_row(0, sums.row(at - first), [*place, at], column, columns)


@routine
def _weigh_windows(
    b: IRBuilder,
    image: Matrix,
    weights: Matrix,
    out: Matrix,
    image_taps: PointerValue,
    weight_taps: PointerValue,
    taps: IntValue,
    columns: IntValue,
    *,
    pixels: int,
    along: int,
    mixed: int,
    ragged: bool,
) -> None:
    """`image` has a row for each pixel, and a column for each tap along the line. The tables hold the other taps.

    `weights` has a row for each tap along the line, and a column for each of the `mixed` channels of a group.
    """
    dtype = image.start.dtype
    lanes = max(b.machine.lanes(dtype), mixed)

    def weigh(column: IntValue, mask: SSAValue | None) -> None:
        totals = [b.variable(b.value(0.0, dtype, lanes)) for _ in range(pixels)]
        with b.loop(0, taps, runs=True) as tap:
            line, row = image.start + (b.load(image_taps + tap) + column), b.load(weight_taps + tap) + column
            for member in range(mixed):
                factors = [b.load(weights.at(x, member).start + row, lanes, mask).to(dtype) for x in range(along)]
                picks = [lane - lane % mixed + member for lane in range(lanes)]
                for pixel, total in enumerate(totals):
                    for x, factor in enumerate(factors):  # LLVM merges the loads of one address
                        element = b.load(line + (pixel * image.down + x * image.across), lanes, mask)
                        element = b.shuffle(element, element, picks) if mixed > 1 else element
                        total.value = b.fma(element, factor, total.value)
        for pixel, total in enumerate(totals):
            b.store(out.row(pixel) + column, total.value)

    each_vector(b, columns, columns if ragged else lanes, lanes, weigh)
