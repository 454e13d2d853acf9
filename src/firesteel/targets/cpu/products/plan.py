"""The decisions about one contraction that come before any code: its loops, tiles and blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from firesteel.loops import index as ix
from firesteel.loops.contraction import Axes, Axis, compute_dtype
from firesteel.targets.cpu.machine import Machine
from firesteel.targets.cpu.products.routine import capped, ceil_div, round_up
from firesteel.targets.cpu.products.tile import STRIP, tiling_for

NARROWEST, WIDEST, DEEPEST = 64, 512, 1024  # columns, and terms of the sum, in one block
PAGE = 4096  # bytes; addresses this far apart compete for the same few cache sets
MOST_DOTS, MOST_COMBINED = 16, 4  # rows up to which streaming beats packing


class Choices(NamedTuple):
    """What `mode="max-autotune"` varies. 0 leaves a choice to the rules."""

    vectors: int = 0  # across a tile
    deepest: int = 0
    widest: int = 0


class Blocks(NamedTuple):
    """A block of the right operand stays in the second-level cache while the rows run past it."""

    depth: int  # turns of the inner summed axis
    width: int
    narrow_width: int  # for few rows
    height: int | None  # if the sum may take several blocks: how many rows' partial sums wait for the next one


class Plan:
    def __init__(self, machine: Machine, axes: Axes, left: torch.dtype, right: torch.dtype, choices: Choices) -> None:
        self.machine, self.axes = machine, axes
        self.jobs, self.rows, self.columns = points(axes.batch), points(axes.rows), axes.column.extent
        self.row_axes, sums = merged(axes.rows), merged(axes.sums)
        # Tiles loop over the longest summed axis. The others, a convolution's taps, cut the sum into segments.
        self.inner = max(reversed(sums), key=lambda axis: axis.extent if isinstance(axis.extent, int) else math.inf)
        self.taps = [axis for axis in sums if axis is not self.inner]
        self.segments = number(points(self.taps))
        self.is_plain = len(self.row_axes) == 1 and not self.taps

        self.dtype = compute_dtype(left)
        self.per_step = 2 if left == right == torch.bfloat16 and self._reads_pairs() else 1  # terms
        self.factors = torch.int32 if self.per_step == 2 else self.dtype  # what tiles load
        step = self.inner.left
        is_scattered = isinstance(step, int) and step != 0 and step * left.itemsize % PAGE == 0
        is_readable = step == 1 if self.per_step == 2 else left == self.dtype and not is_scattered
        self.copies_strips = self.is_plain and not is_readable
        if self.copies_strips and step != 1 and choices == Choices():
            choices = Choices(deepest=256 * self.per_step, widest=256)  # a wide block repays the copies
        self.tiling = tiling_for(machine, self.dtype, self.rows, self.columns, choices.vectors)
        self.blocks = self._blocks(choices)

    @property
    def streamed_rows(self) -> int:
        """Up to how many rows the right operand is better read where it lies. 0 if its strides forbid that."""
        if not self.is_plain:
            return 0
        if self.inner.left == self.inner.right == 1:
            return MOST_DOTS
        return MOST_COMBINED if self.axes.column.right == 1 else 0

    def _reads_pairs(self) -> bool:
        """Whether the processor multiplies pairs of bfloat16, and both operands can be read as pairs."""
        is_even = lambda index: ix.divide_exactly(index, 2) is not None
        strides = zip((self.inner.left, self.inner.right), (self.row_axes[0].left, self.axes.column.right))
        return (
            "avx512bf16" in self.machine.features
            and is_even(self.inner.extent)
            and all(is_even(other) if along == 1 else other == 1 for along, other in strides)
        )

    def _blocks(self, choices: Choices) -> Blocks:
        l2, depth, tile = self.machine.l2, self.inner.extent, self.tiling.width
        room = l2 // 4 * self.per_step // self.factors.itemsize  # the next block, the rows and the sums need the rest
        grain = self.tiling.lanes * self.per_step
        deepest = max(min(room // NARROWEST, choices.deepest or DEEPEST) // self.segments // grain, 1) * grain
        is_deep = not isinstance(depth, int) or depth > deepest
        if isinstance(depth, int):
            deepest = min(round_up(ceil_div(depth, ceil_div(depth, deepest)), grain), depth)
        width = choices.widest or (NARROWEST if is_deep else room // (deepest * self.segments))
        width = round_up(min(max(width // NARROWEST, 1) * NARROWEST, capped(self.columns, WIDEST)), tile)
        height = max(l2 // 16 // width // STRIP, 4) * STRIP if is_deep else None
        return Blocks(deepest, width, min(width, round_up(NARROWEST, tile)), height)


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """The same points in the same order, with as few axes as the operands' strides allow, and at least one."""
    result: list[Axis] = []
    for axis in (axis for axis in axes if axis.extent != 1):
        if result and (result[-1].left, result[-1].right) == (axis.left * axis.extent, axis.right * axis.extent):
            axis = axis._replace(extent=axis.extent * result.pop().extent)
        result.append(axis)
    return result or [axes[0]]


def points(axes: Sequence[Axis]) -> ix.Index:
    return ix.product(axis.extent for axis in axes)


def number(index: ix.Index) -> int:
    assert isinstance(index, int), f"{index} should be static"
    return index
