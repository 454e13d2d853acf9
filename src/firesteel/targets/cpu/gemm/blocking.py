"""The decisions about one contraction that come before any code: its loops, tiles and blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from firesteel.llvm.machine import Machine
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import Axes, Axis, compute_dtype
from firesteel.targets.cpu.gemm.microkernel import STRIP, tiling_for
from firesteel.targets.cpu.gemm.outlining import capped, ceil_div, round_up

NARROWEST, WIDEST, DEEPEST = 64, 512, 1024  # columns, and terms of the sum, in one block
MOST_DOTS, MOST_COMBINED = 16, 4  # rows up to which streaming beats packing
MANY_ROWS = 192  # enough to outweigh packing a wide block before anything is computed
MOST_FLIPPED, MOST_UNPACKED = 128, 32


class Choices(NamedTuple):
    """What `mode="max-autotune"` varies. 0 leaves a choice to the rules."""

    vectors: int = 0  # across a tile
    deepest: int = 0
    widest: int = 0
    is_plain: bool = False  # neither flipped, unpacked nor Winograd's


class Block(NamedTuple):
    """Of the right operand. It stays in the second-level cache while the rows run past it."""

    depth: int  # turns of the inner summed axis
    width: int


class Blocks(NamedTuple):
    for_many: Block  # rows
    for_few: Block
    height: int | None  # if the sum may take several blocks: how many rows' partial sums wait for the next one

    @property
    def largest(self) -> Block:
        return Block(*map(max, self.for_many, self.for_few))


class Plan:
    """If `is_packed`, the right operand's memory holds what the schedule's `prepacked` made of it."""

    def __init__(
        self, machine: Machine, axes: Axes, left: torch.dtype, right: torch.dtype, choices: Choices, is_packed: bool
    ) -> None:
        self.machine, self.axes, self.choices, self.is_packed = machine, axes, choices, is_packed
        self.jobs, self.rows, self.columns = points(axes.batch), points(axes.rows), axes.column.extent
        self.row_axes, sums = merged(axes.rows), merged(_contiguous_last(axes.sums))
        # Tiles loop over the longest summed axis. The others, a convolution's taps, cut the sum into segments.
        choosable = [axis for axis in sums if left != torch.bfloat16 or axis.left == 1] or sums  # pairs are neighbours
        self.inner = max(
            reversed(choosable), key=lambda axis: axis.extent if isinstance(axis.extent, int) else math.inf
        )
        self.taps = [axis for axis in sums if axis is not self.inner]
        self.segments = number(points(self.taps))
        self.is_plain = len(self.row_axes) == 1 and not self.taps

        self.dtype = compute_dtype(left)
        self.per_step = 2 if left == right == torch.bfloat16 and self._reads_pairs() else 1  # terms
        self.factors = torch.int32 if self.per_step == 2 else self.dtype  # what tiles load
        self.is_bare = right == self.dtype or self.per_step == 2  # tiles could read the right operand as it is
        self.copies_strips = self.is_plain and (self.inner.left != 1 or (left != self.dtype and self.per_step == 1))
        self.tiling = tiling_for(machine, self.dtype, self.rows, self.columns, choices.vectors)
        self.blocks = self._blocks(choices)

    @property
    def flipped_rows(self) -> int:
        """Up to how many rows the operands may change roles, which spares packing the right one."""
        depth, columns = self.inner.extent, self.columns
        shares_rows = all(axis.extent == 1 or axis.left == 0 for axis in self.axes.batch)
        if not (self.is_plain and self.is_bare and self.inner.right == 1 and shares_rows) or self.choices.is_plain:
            return 0
        if not (isinstance(depth, int) and isinstance(columns, int)):
            return 0
        worthwhile = depth * columns // (depth + columns) // 2  # rows and results are transposed instead
        return min(worthwhile, self.machine.l2 // self.dtype.itemsize // depth, MOST_FLIPPED)

    @property
    def unpacked_rows(self) -> int:
        """Up to how many rows tiles read a right operand with contiguous rows where it lies."""
        is_bare = self.is_bare and self.per_step == 1 and not (self.is_packed or self.copies_strips)
        if not (self.is_plain and is_bare and self.axes.column.right == 1) or self.choices.is_plain:
            return 0
        is_wide = not ix.at_most(self.columns, 2 * NARROWEST) and ix.at_most(self.tiling.lanes, self.inner.right)
        return MOST_UNPACKED if is_wide else 0

    @property
    def streamed_rows(self) -> int:
        """Up to how many rows the right operand is better read where it lies. 0 if its strides forbid that."""
        if not self.is_plain or self.axes.im2col:
            return 0
        if self.inner.left == self.inner.right == 1:
            return self.tiling.lanes // 2 if self.flipped_rows >= MOST_DOTS else MOST_DOTS
        return MOST_COMBINED if self.axes.column.right == 1 else 0

    def _reads_pairs(self) -> bool:
        """Whether the processor multiplies pairs of bfloat16, and both operands can be read as pairs."""
        by_row = self.row_axes[0].left if self.is_plain else 0  # windows are found by their offsets, odd or even
        strides = zip((self.inner.left, self.inner.right), (by_row, self.axes.column.right))
        return (
            self.machine.multiplies_pairs
            and is_even(self.inner.extent)
            and all(is_even(other) if along == 1 else other == 1 for along, other in strides)
        )

    def _blocks(self, choices: Choices) -> Blocks:
        l2, tile = self.machine.l2, self.tiling.width
        room = l2 // 4 * self.per_step // self.factors.itemsize  # the next block, the rows and the sums need the rest
        if self.copies_strips:
            many = few = self._block(room, 256)  # a wide block repays the copies
        elif self.axes.column.right == 1 and not self.is_packed:
            many, few = self._block(room, 128), self._block(room, WIDEST)  # long runs of each row
        else:
            many = self._block(room, NARROWEST)
            few = self._block(room, max(32, tile), widens=False)
        if choices.deepest:
            many = few = self._block(choices.deepest * choices.widest, choices.widest, widens=False)
        if isinstance(self.rows, int):
            many = few = many if self.rows >= MANY_ROWS else few
        elif self.is_packed:  # the panels are cut at one depth
            few = few._replace(depth=many.depth)
        is_deep = not ix.at_most(self.inner.extent, min(many.depth, few.depth))
        return Blocks(many, few, max(l2 // 4 // max(many.width, few.width) // STRIP, 4) * STRIP if is_deep else None)

    def _block(self, room: int, width: int, widens: bool = True) -> Block:
        """As deep as `room` elements allow at this width. A shallow sum leaves room for more columns."""
        terms, tile, grain = self.inner.extent, self.tiling.width, self.tiling.lanes * self.per_step
        depth = max(min(room // capped(self.columns, width), DEEPEST) // self.segments // grain, 1) * grain
        if isinstance(terms, int):
            depth = min(round_up(ceil_div(terms, ceil_div(terms, depth)), grain), terms)
        if widens:
            width = min(max(room // (depth * self.segments), width), WIDEST)
        width = max(width // tile, 1) * tile
        if isinstance(self.columns, int):
            width = round_up(ceil_div(self.columns, ceil_div(self.columns, width)), tile)
        return Block(depth, width)


def _contiguous_last(sums: Sequence[Axis]) -> Sequence[Axis]:
    """Channels that are innermost in both operands can merge with the taps along a line."""
    return (*sums[1:], sums[0]) if sums[0].left == sums[0].right == 1 else sums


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


def is_even(index: ix.Index) -> bool:
    return ix.divide_exactly(index, 2) is not None


def number(index: ix.Index) -> int:
    assert isinstance(index, int), f"{index} should be static"
    return index
