"""The gradient of a convolution's filters: a matrix product whose right operand is the windows of an image."""

from __future__ import annotations

import math

import torch

from firesteel.llvm.ssa import IntValue
from firesteel.targets.cpu.gemm.blocking import Plan, merged, number
from firesteel.targets.cpu.gemm.loop_nest import Contraction
from firesteel.targets.cpu.gemm.microkernel import Panels
from firesteel.targets.cpu.gemm.outlining import Matrix, round_up
from firesteel.targets.cpu.gemm.pack import gather_windows


class Gathered(Contraction):
    """The windows are gathered a block at a time, as they are packed, so they never exist as a whole."""

    @classmethod
    def prepacked(cls, plan: Plan, right: torch.Tensor) -> torch.Tensor | None:
        return None

    def panels(
        self, right: Matrix, first: IntValue, column: IntValue, count: IntValue, columns: IntValue
    ) -> tuple[Panels, IntValue]:
        assert self.axes.im2col is not None
        k, (depth, widest), width = self.k, self.plan.blocks.largest, self.plan.tiling.width
        pixels, window = (merged(axes) for axes in self.axes.im2col)
        piece = math.gcd(number(window[-1].extent), self.lanes) if window[-1].right == 1 else 1
        by_row, by_piece = k.private(torch.int64, depth), k.private(torch.int64, widest // piece)
        with k.loop(0, count) as row:
            k.store(by_row + row, k.value(self.offset(first + row, pixels, "right")))
        with k.loop(0, round_up(columns, width), piece) as each:
            place = k.min(column + each, self.columns - piece)
            k.store(by_piece + each // piece, k.value(self.offset(place, window, "right")))
        panels = self.empty_panels(count)
        gather_windows(k, right.start, by_row, by_piece, panels, count, columns, width=width, piece=piece)
        return panels, 0

    def ask_for_next(self, *_: object) -> None:
        """Windows overlap, so most of the next block has just been read."""
