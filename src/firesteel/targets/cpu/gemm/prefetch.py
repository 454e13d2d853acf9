"""Asks for the memory that comes next, a little in each turn of a tile's loop.

Arithmetic then hides the wait for weights. Asking in bursts between tiles would not: a burst fills the queue of
cache misses, and the tile's own loads wait behind it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.machine import Machine
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.targets.cpu.gemm.outlining import Matrix
from firesteel.targets.cpu.kernel import CACHE_LINE

START, STOP, STEP, TWIN, ADVANCE = range(5)
WORDS = 8


def steps_in_a_turn(machine: Machine) -> int:
    """Enough that the loop's own instructions do not take slots from the multiply-adds."""
    return 64 // machine.registers


class Ahead(NamedTuple):
    """A record that the tiles work through, in bytes.

    A tile asks for START and for TWIN past it, moves on by STEP in each turn, and leaves START larger by ADVANCE.
    Tiles that begin at STOP or later ask for nothing.
    """

    words: PointerValue

    @classmethod
    def idle(cls, b: IRBuilder) -> Ahead:
        ahead = cls(b.stack(torch.int64, 2 * WORDS))
        b.store(ahead.words, b.value(0, torch.int64, 2 * WORDS))
        return ahead

    @property
    def urgent(self) -> Ahead:
        """A second record, which tiles serve first."""
        return Ahead(self.words + WORDS)

    def span(self, start: PointerValue, elements: IntValue, tiles: IntValue, steps: IntValue) -> None:
        """Spread consecutive elements over some tiles of `steps` steps each."""
        b, size = start.builder, elements * start.dtype.itemsize
        turns = steps // steps_in_a_turn(b.machine)
        step = b.min(b.divide(size, tiles * turns) + 1, 4 * CACHE_LINE)  # hardware fills in every other line
        self._aim(start, size, step, step >> 1, step * turns)

    def rows(self, block: Matrix, rows: IntValue, columns: IntValue, steps: IntValue) -> None:
        """Give each tile two rows of a block."""
        b, size = block.start.builder, block.start.dtype.itemsize
        step = b.divide(columns * size + CACHE_LINE, steps // steps_in_a_turn(b.machine)) + 1
        down = block.down * size
        self._aim(block.start, rows * down, b.min(step, 2 * CACHE_LINE), down, 2 * down)

    def edge(self, block: Matrix, rows: IntValue, columns: int, steps: IntValue) -> None:
        """Walk down the last two cache lines of a narrow block, a row in each turn."""
        down, turns = block.down * block.start.dtype.itemsize, steps // steps_in_a_turn(block.start.builder.machine)
        self._aim(block.start + (columns - 1), rows * down, down, -CACHE_LINE, turns * down)

    def _aim(self, start: PointerValue, size: IntValue, *moves: IntValue) -> None:
        b = start.builder
        for word, value in enumerate((start.address, start.address + size, *moves)):
            b.store(self.words + word, b.value(value))

    def take(self, harmless: PointerValue) -> tuple[SSAValue, SSAValue, SSAValue]:
        """One tile's share: its first address, its step and its twin. With nothing left, it stays on `harmless`."""
        b = harmless.builder
        words = self.words + b.select(b.load(self.urgent.words + START) < b.load(self.urgent.words + STOP), WORDS, 0)
        start, stop, step, twin, advance = (b.load(words + word) for word in (START, STOP, STEP, TWIN, ADVANCE))
        b.store(words + START, start + advance)
        is_left = start < stop
        return b.select(is_left, start, harmless.address), b.select(is_left, step, 0), b.select(is_left, twin, 0)
