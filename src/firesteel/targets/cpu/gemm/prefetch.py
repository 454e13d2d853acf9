"""The software prefetch that a microkernel's loop does on the side."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.machine import Machine
from firesteel.llvm.ssa import IntValue, PointerValue
from firesteel.targets.cpu.gemm.primitives import Matrix
from firesteel.targets.cpu.kernel import CACHE_LINE

START, STOP, STEP, SECOND, ADVANCE = FIELDS = range(5)  # of a Prefetcher's record
RECORD_WORDS = 8
STREAM_DISTANCE = 2048  # bytes: what a core reads while it waits once for memory


def unroll_factor(machine: Machine) -> int:
    """The steps in one iteration of the microkernel: enough that the loop takes no slots from the multiply-adds."""
    return 64 // machine.registers


class Prefetcher(NamedTuple):
    """Software prefetch of the next block, a little in each iteration, so that arithmetic hides the wait for it.

    A burst between microkernel calls would fill the queue of cache misses, and their own loads would wait behind it.
    The state is a record in memory, which counts bytes. A tile prefetches START and START + SECOND, moves on by STEP
    in each iteration, and leaves START larger by ADVANCE. Tiles that begin at STOP or later prefetch nothing.
    """

    words: PointerValue

    @classmethod
    def idle(cls, b: IRBuilder) -> Prefetcher:
        prefetcher = cls(b.stack(torch.int64, 2 * RECORD_WORDS))
        b.store(prefetcher.words, b.value(0, torch.int64, 2 * RECORD_WORDS))
        return prefetcher

    @property
    def urgent(self) -> Prefetcher:
        """A second record, which tiles serve first."""
        return Prefetcher(self.words + RECORD_WORDS)

    def span(self, start: PointerValue, elements: IntValue, tiles: IntValue, steps: IntValue) -> None:
        """Spread consecutive elements over some tiles of `steps` steps each."""
        b = start.builder
        size = elements * start.dtype.itemsize
        iterations = steps // unroll_factor(b.machine)
        step = b.min(b.divide(size, tiles * iterations) + 1, 4 * CACHE_LINE)  # hardware fills in every other line
        self._set(start, size, step, step >> 1, step * iterations)

    def rows(self, block: Matrix, rows: IntValue, columns: IntValue, steps: IntValue) -> None:
        """Give each tile two rows of a block."""
        b, itemsize = block.start.builder, block.start.dtype.itemsize
        step = b.divide(columns * itemsize + CACHE_LINE, steps // unroll_factor(b.machine)) + 1
        pitch = block.row_stride * itemsize
        self._set(block.start, rows * pitch, b.min(step, 2 * CACHE_LINE), pitch, 2 * pitch)

    def long_rows(self, block: Matrix, rows: IntValue, columns: IntValue, steps: IntValue) -> None:
        """Give each tile one row of a block."""
        b, itemsize = block.start.builder, block.start.dtype.itemsize
        step = b.min(b.divide(columns * itemsize, steps // unroll_factor(b.machine)) + 1, 4 * CACHE_LINE)
        pitch = block.row_stride * itemsize
        self._set(block.start, rows * pitch, step, step >> 1, pitch)

    def edge(self, block: Matrix, rows: IntValue, columns: int, steps: IntValue) -> None:
        """Walk down the last two cache lines of a narrow block, a row in each iteration."""
        pitch = block.row_stride * block.start.dtype.itemsize
        iterations = steps // unroll_factor(block.start.builder.machine)
        self._set(block.start + (columns - 1), rows * pitch, pitch, -CACHE_LINE, iterations * pitch)

    def _set(self, start: PointerValue, size: IntValue, step: IntValue, second: IntValue, advance: IntValue) -> None:
        b = start.builder
        for field, value in zip(FIELDS, (start.address, start.address + size, step, second, advance)):
            b.store(self.words + field, b.value(value))

    def take(self, harmless: PointerValue) -> Callable[[], None]:
        """Take one tile's share, and return what emits an iteration's. When nothing is left, it stays on `harmless`."""
        b = harmless.builder
        is_urgent = b.load(self.urgent.words + START) < b.load(self.urgent.words + STOP)
        words = self.words + b.select(is_urgent, RECORD_WORDS, 0)
        start, stop, step, second, advance = (b.load(words + field) for field in FIELDS)
        b.store(words + START, start + advance)
        remains = start < stop
        cursor = b.variable(b.select(remains, start, harmless.address))
        step, second = b.select(remains, step, 0), b.select(remains, second, 0)

        def prefetch() -> None:
            line = b.at(cursor.value, torch.uint8)
            b.prefetch(line, level=2)
            b.prefetch(line + second, level=2)
            cursor.value += step

        return prefetch


def prefetch_stream(start: PointerValue, elements: int) -> None:
    """Prefetch as much of a stream as is about to be read from it, some way ahead."""
    for offset in range(0, elements * start.dtype.itemsize, CACHE_LINE):
        start.builder.prefetch(start.view(torch.uint8) + (STREAM_DISTANCE + offset), level=2)
