"""Convolution in which each channel keeps to itself. Both operands are vectors over the channels."""

from __future__ import annotations

import torch

from firesteel.targets.cpu.builder import Builder
from firesteel.targets.cpu.products.contraction import Contraction
from firesteel.targets.cpu.products.plan import WIDEST, Plan, merged
from firesteel.targets.cpu.products.routine import Matrix, capped, may_be_ragged, round_up, routine
from firesteel.targets.cpu.products.tile import TALLEST
from firesteel.targets.cpu.products.work import each_vector, runs
from firesteel.targets.cpu.values import Index, Pointer, Value


class Depthwise(Contraction):
    @classmethod
    def prepacked(cls, plan: Plan, right: torch.Tensor) -> torch.Tensor | None:
        return None

    def schedule(self) -> None:
        k, taps = self.k, merged(self.axes.sums)
        block = round_up(capped(self.columns, WIDEST), self.lanes)
        sums = Matrix(k.private(self.dtype, TALLEST * block), block)
        pixels, tables = k.stack(torch.int64, TALLEST), (self.table(taps, "left"), self.table(taps, "right"))
        ragged = may_be_ragged(self.columns, self.lanes)
        with runs(k, 1, self.rows, TALLEST, TALLEST) as (_, top, rows, _):
            with k.loop(0, TALLEST) as row:
                k.store(pixels + row, k.value(self.offset(top + k.min(rows - 1, row), self.plan.row_axes, "left")))
            with k.loop(0, self.columns, block) as column:
                columns = k.min(self.columns - column, block)
                operands = self.left + column, self.right + column
                _weigh_windows(
                    k, *operands, sums, pixels, *tables, self.plan.segments * self.depth, columns, ragged=ragged
                )
                self.finish(0, sums, top, rows, column, columns)


@routine
def _weigh_windows(
    b: Builder,
    image: Pointer,
    weights: Pointer,
    out: Matrix,
    pixels: Pointer,
    image_taps: Pointer,
    weight_taps: Pointer,
    taps: Index,
    columns: Index,
    *,
    ragged: bool,
) -> None:
    dtype = image.dtype
    lanes = b.machine.lanes(dtype)
    windows = [image + b.load(pixels + row) for row in range(TALLEST)]

    def weigh(column: Index, mask: Value | None) -> None:
        totals = [b.variable(b.value(0.0, dtype, lanes)) for _ in windows]
        with b.loop(0, taps, runs=True) as tap:
            weight = b.load(weights + (b.load(weight_taps + tap) + column), lanes, mask).to(dtype)
            offset = b.load(image_taps + tap) + column
            for window, total in zip(windows, totals):
                total.value = b.fma(b.load(window + offset, lanes, mask), weight, total.value)
        for row, total in enumerate(totals):
            b.store(out.row(row) + column, total.value)

    each_vector(b, columns, columns if ragged else lanes, lanes, weigh)
