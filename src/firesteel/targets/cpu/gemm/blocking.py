"""What is decided about a GEMM before any code is emitted: its K axis, microkernel, and register and cache blocking."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from firesteel.llvm.machine import Machine
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import Axes, Axis
from firesteel.targets.cpu.gemm.microkernel import STRIP, Microkernel, RegisterBlocking
from firesteel.targets.cpu.gemm.packing import PackedLayout
from firesteel.targets.cpu.gemm.primitives import balanced, capped, round_up, static
from firesteel.targets.cpu.kernel import LARGE_TEAM

MAX_KC, MAX_NC = 1024, 512
MIN_NR_VECTORS = 3  # for which there is a full tile with 32 registers
MANY_ROWS = 192  # enough to outweigh packing a wide block before anything is computed
L2_PARTS = 4  # a packed block takes one. The next block, the left rows and the sums need the rest
MIN_MC = 4 * STRIP
SMALL_SHARE = 32 << 10  # results for each thread
SHALLOW_KC = 64  # for such a share, since nothing prefetches its first block
# The NC to aim for.
NC_LEFT_PACKED = 256  # a wide block repays packing the left operand for it
NC_ROW_MAJOR = 128  # gives long runs of each row of the right operand
NC_MANY_ROWS, NC_FEW_ROWS = 64, 32


class TuningConfig(NamedTuple):
    """What `mode="max-autotune"` varies. 0 leaves a choice to the heuristics."""

    nr_vectors: int = 0
    kc: int = 0
    nc: int = 0
    blocked_only: bool = False  # rules out the transposed, no-pack and Winograd algorithms


class BlockSize(NamedTuple):
    """The size of a block of the right operand, which stays in L2 while the rows run past it."""

    kc: int
    nc: int


class CacheBlocking(NamedTuple):
    many_rows: BlockSize
    few_rows: BlockSize
    mc: int | None  # if the sum may take several blocks: the rows whose partial sums wait for the next one

    @property
    def largest(self) -> BlockSize:
        return BlockSize(*map(max, self.many_rows, self.few_rows))


@dataclass(unsafe_hash=True)
class GemmPlan:
    """The fields describe the operands as the graph has them, before any prepacking. All else follows from them."""

    machine: Machine
    axes: Axes
    left: torch.dtype
    right: torch.dtype
    config: TuningConfig = TuningConfig()
    is_prepacked: bool = False

    def __post_init__(self) -> None:
        self.batch = points(self.axes.batch)
        self.rows = points(self.axes.rows)
        self.columns = self.axes.column.extent
        self.row_axes = merged(self.axes.rows)
        candidates = Microkernel.all_for(self.machine, self.left, self.right, self.axes.codes)

        # Channels that are innermost in both operands go last, where they can merge with the taps along a line.
        channel, *taps = self.axes.sums
        sums = merged([*taps, channel] if channel.left == channel.right == 1 else self.axes.sums)
        # The microkernel loops over the longest summed axis. The others are a convolution's taps.
        eligible = [axis for axis in sums if candidates[0].kr == 1 or axis.left == 1] or sums  # words are contiguous
        self.k_axis = max(eligible[::-1], key=lambda axis: axis.extent if isinstance(axis.extent, int) else math.inf)
        self.tap_axes = [axis for axis in sums if axis is not self.k_axis]
        self.taps = static(points(self.tap_axes))
        self.is_matrix = len(self.row_axes) == 1 and not self.tap_axes  # the left operand needs no indirection

        self.microkernel = next(each for each in candidates if each.kr == 1 or self._has_words_of(each.kr))
        self.converts_right = self.right != self.microkernel.right
        self.packs_left = self.is_matrix and (self.k_axis.left != 1 or self.left != self.microkernel.left)
        self.known_rows = self.rows if isinstance(self.rows, int) and not self.axes.experts else None
        vectors = self.config.nr_vectors or (self._vectors_for_codes() if self.axes.codes else 0)
        self.registers = self.register_blocking(self.known_rows, vectors)
        self.blocks = self._cache_blocking()

    @property
    def is_shared(self) -> bool:
        """Whether the packed operand also serves other machines and other rows, on which its layout must not depend."""
        return self.is_prepacked and self.machine.packs_as is not None

    @property
    def packer(self) -> Machine:
        """The machine that the packed layout suits."""
        return self.is_prepacked and self.machine.packs_as or self.machine

    def register_blocking(self, rows: int | None, vectors: int = 0) -> RegisterBlocking:
        """A machine with narrower tiles than the packer's takes several passes over each panel."""
        microkernel, machine = self.microkernel, self.machine
        if not self.is_shared:
            return microkernel.blocking(machine, rows, self.columns, vectors)
        panel = microkernel.blocking(self.packer, None, self.columns, vectors)
        fitting = min(microkernel.nr_vectors(machine), panel.nr // machine.lanes(microkernel.accumulator))
        own = microkernel.blocking(machine, rows, self.columns, fitting)
        return own._replace(passes=panel.nr // own.nr)

    @property
    def packed_layout(self) -> PackedLayout:
        """The layout of a prepacked right operand. Codes stay narrow, and theirs does not depend on the rows."""
        layout, codes = self.registers.layout._replace(kc=self.blocks.largest.kc), self.axes.codes
        if codes is None:
            return layout._replace(dtype=self.right) if self.is_shared else layout  # which keeps 16-bit weights small
        is_unsigned = codes.offset or codes.bits == 4
        return layout._replace(dtype=torch.uint8 if is_unsigned else torch.int8, codes_per_element=8 // codes.bits)

    def _vectors_for_codes(self) -> int:
        """Threads share a GEMV by whole panels, so a narrower one is better if it makes their number even."""
        widest = self.microkernel.nr_vectors(self.packer)
        lanes = self.packer.lanes(self.microkernel.accumulator)
        choices = range(widest, MIN_NR_VECTORS - 1, -1) if self.is_matrix else ()
        return next((each for each in choices if divides(2 * each * lanes, self.columns)), widest)

    def _has_words_of(self, kr: int) -> bool:
        """Whether both operands can be read in place, or interleaved, as words of `kr` terms."""
        row_stride = self.row_axes[0].left if self.is_matrix else 0  # an indirection's offsets need not be whole words
        strides = (self.k_axis.left, row_stride), (self.k_axis.right, self.axes.column.right)
        is_suited = all(divides(kr, across) if along == 1 else across == 1 for along, across in strides)
        codes = self.axes.codes
        return is_suited and divides(kr, codes and codes.group or self.k_axis.extent)

    def _cache_blocking(self) -> CacheBlocking:
        budget = self.machine.l2 // L2_PARTS
        room = budget // self.microkernel.right.itemsize
        if self.config.kc:
            many = few = self._block_size(self.config.kc * self.config.nc, self.config.nc, widens=False)
        elif self.packs_left and not self.is_shared:
            shallow = SHALLOW_KC * capped(self.columns, NC_LEFT_PACKED)
            many = few = self._block_size(min(room, shallow) if self._has_small_shares() else room, NC_LEFT_PACKED)
        elif self.axes.column.right == 1 and not self.is_prepacked:
            many = self._block_size(room, NC_ROW_MAJOR)
            few = self._block_size(room, MAX_NC)
        else:
            many = self._block_size(room, NC_MANY_ROWS)
            few = self._block_size(room, max(NC_FEW_ROWS, self.registers.nr), widens=False)
        if self.is_prepacked and (
            self.known_rows is None or self.axes.codes or self.is_shared
        ):  # the layout has one KC
            few = few._replace(kc=many.kc)
        if self.known_rows is not None:
            many = few = many if self.known_rows >= MANY_ROWS else few
        if ix.at_most(self.k_axis.extent, min(many.kc, few.kc)):
            return CacheBlocking(many, few, None)
        return CacheBlocking(many, few, max(budget // max(many.nc, few.nc) // STRIP * STRIP, MIN_MC))

    def _has_small_shares(self) -> bool:
        """Whether it is like a weight's gradient, of which each thread of a large team gets little."""
        threads, is_transposed = self.machine.planned_threads, self.k_axis.left != 1 and self.microkernel.kr == 1
        results = self.batch * self.rows * self.columns
        return is_transposed and threads >= LARGE_TEAM and ix.at_most(results, threads * SMALL_SHARE)

    def _block_size(self, room: int, nc: int, widens: bool = True) -> BlockSize:
        """The deepest block of `room` elements at this NC. With `widens`, a shallow sum gives more columns."""
        depth, nr = self.k_axis.extent, self.registers.nr
        grain, deepest = self.packer.lanes(self.microkernel.accumulator) * self.microkernel.kr, MAX_KC
        if codes := self.axes.codes:
            grain, deepest = math.lcm(grain, codes.group or 1), MAX_KC * self.microkernel.kr
        kc = max(min(room // capped(self.columns, nc), deepest) // self.taps // grain, 1) * grain
        if isinstance(depth, int):
            kc = min(round_up(balanced(depth, kc), grain), depth)
        if widens:
            nc = min(max(room // (kc * self.taps), nc), MAX_NC)
        nc = max(nc // nr, 1) * nr
        if isinstance(self.columns, int):
            nc = round_up(balanced(self.columns, nc), nr)
        return BlockSize(kc, nc)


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


def divides(divisor: int, index: ix.Index) -> bool:
    return ix.divide_exactly(index, divisor) is not None
