"""The table of microkernels, their register blocking and prefetching, and the loops that cover a block with them.

A microkernel keeps a tile of MR x NR results in registers. Each step loads one row of a packed panel of the right
operand, and multiplies it by one broadcast word of each row of the left operand, which is read in place.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import bfloat16, float32, float64

from firesteel.llvm.ir_builder import IRBuilder, fixed, outlined
from firesteel.llvm.machine import Machine
from firesteel.llvm.ssa import Condition, IntValue, PointerValue, SSAValue
from firesteel.support.records import record
from firesteel.targets.cpu.gemm.packing import PackedLayout, Panels, word_of
from firesteel.targets.cpu.gemm.primitives import Matrix, balanced, ceil_div
from firesteel.targets.cpu.kernel import CACHE_LINE

MAX_MR = 8  # each row takes a general register
FULL_MRS = MAX_MR, 6, 4
STRIP = 24  # rows that are multiplied and then finished while they are in L1: a multiple of each full MR
STRIP_CAPACITY = 2 * STRIP + MAX_MR  # rows that hold the last, longer strip and the tile that overhangs it
ROWS_FOR_THREE_VECTORS = 3, 4, 7, 8  # these take an MR of 4 or less, and 4 x 2 sums cannot hide their latency
START, STOP, STEP, SECOND, ADVANCE = FIELDS = range(5)  # of a Prefetcher's record
RECORD_WORDS = 8


@record
class Microkernel:
    """A multiply-accumulate instruction, and all that the schedules need to know about it."""

    name: str
    features: tuple[str, ...]  # that it needs, by LLVM's names
    left: torch.dtype
    right: torch.dtype
    accumulator: torch.dtype
    kr: int  # terms of the sum in one step. They are neighbours in memory, and are loaded as one word
    nr_vectors: Callable[[Machine], int]  # NR in vectors. MR is then the most that fits in the registers
    emit: Callable[[IRBuilder, SSAValue, SSAValue, SSAValue], SSAValue]  # left, right, sums -> sums
    paired: Microkernel | None = None  # a variant that sums the even and the odd terms in two neighbouring lanes

    @staticmethod
    def all_for(machine: Machine, left: torch.dtype, right: torch.dtype) -> list[Microkernel]:
        return [each for each in MICROKERNELS if each.runs_on(machine) and each.accepts(left, right)]

    @property
    def lanes_per_result(self) -> int:
        return self.right.itemsize * self.kr // self.accumulator.itemsize

    def runs_on(self, machine: Machine) -> bool:
        return machine.features.issuperset(self.features)

    def accepts(self, left: torch.dtype, right: torch.dtype) -> bool:
        """Single elements can be widened as they are loaded or packed. Words of several cannot."""
        if self.kr > 1:
            return (left, right) == (self.left, self.right)
        return (torch.promote_types(left, self.left), torch.promote_types(right, self.right)) == (self.left, self.right)

    def step(self, left: SSAValue, right: SSAValue, sums: SSAValue) -> SSAValue:
        """Multiply two vectors of words and add the products to `sums`."""
        return self.emit(sums.builder, left.view(self.left), right.view(self.right), sums)

    def blocking(self, machine: Machine, rows: object, columns: object, vectors: int = 0) -> RegisterBlocking:
        """Choose few tile shapes that waste little, since each costs compile time. Only int sizes count as known."""
        lanes = machine.lanes(self.accumulator)
        widest = vectors or self.nr_vectors(machine)
        if not vectors and widest == 2 and rows in ROWS_FOR_THREE_VECTORS:
            widest = 3
        edges = list(range(widest - 1, 0, -1))
        if isinstance(columns, int):
            needed = ceil_div(columns, lanes)
            widest = min(widest, needed)
            edges = [needed % widest] if needed % widest else []
        mr = next(each for each in FULL_MRS if (each + 1) * widest < machine.registers)
        return RegisterBlocking(self, lanes, _tile_heights(rows, mr), widest, tuple(edges))


_widest = lambda machine: machine.registers // 8  # with an MR of 6, the sums then take three quarters of the registers
_FMA32_PAIRED = Microkernel("fma32x2", (), float32, float32, float32, 2, _widest, IRBuilder.fma)
# In order of preference. A row with a KR above 1 is passed over where the strides do not give whole words.
MICROKERNELS = [
    Microkernel("vdpbf16ps", ("avx512bf16",), bfloat16, bfloat16, float32, 2, _widest, IRBuilder.dot_bfloat16),
    Microkernel("fma32", (), float32, float32, float32, 1, _widest, IRBuilder.fma, paired=_FMA32_PAIRED),
    Microkernel("fma64", (), float64, float64, float64, 1, _widest, IRBuilder.fma),
]


def dot_products(machine: Machine) -> dict[torch.dtype, int]:
    """The KR of each dtype for which the machine has a dot product instruction."""
    return {each.left: each.kr for each in MICROKERNELS if each.runs_on(machine) and each.kr > 1}


class RegisterBlocking(NamedTuple):
    """The tile shapes that cover one GEMM."""

    microkernel: Microkernel
    lanes: int
    heights: tuple[int, ...]  # tallest first
    vectors: int
    edges: tuple[int, ...]  # the vectors of the narrower tiles for the last columns, widest first

    @property
    def mr(self) -> int:
        return self.heights[0]

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes

    @property
    def layout(self) -> PackedLayout:
        return PackedLayout(self.microkernel.right, self.microkernel.kr, self.nr // self.microkernel.lanes_per_result)


def _tile_heights(rows: object, mr: int) -> tuple[int, ...]:
    """Tiles of MR and MR - 1 rows cover all but the smallest counts exactly, and both run at full speed."""
    if not isinstance(rows, int):
        return (mr, mr - 1, 2) if mr > 4 else (mr, 2)
    if rows < STRIP:
        mr = balanced(rows, mr)
    if rows % mr == 0:
        return (mr,)
    return mr, mr - 1 if rows >= (mr - 1) * (-rows % mr) else rows % mr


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

    def edge(self, block: Matrix, rows: IntValue, columns: int, steps: IntValue) -> None:
        """Walk down the last two cache lines of a narrow block, a row in each iteration."""
        pitch = block.row_stride * block.start.dtype.itemsize
        iterations = steps // unroll_factor(block.start.builder.machine)
        self._set(block.start + (columns - 1), rows * pitch, pitch, -CACHE_LINE, iterations * pitch)

    def _set(self, start: PointerValue, size: IntValue, step: IntValue, second: IntValue, advance: IntValue) -> None:
        b = start.builder
        for field, value in zip(FIELDS, (start.address, start.address + size, step, second, advance)):
            b.store(self.words + field, b.value(value))

    def take(self, harmless: PointerValue) -> tuple[SSAValue, SSAValue, SSAValue]:
        """Take one tile's START, STEP and SECOND. When nothing is left, they stay on `harmless`."""
        b = harmless.builder
        is_urgent = b.load(self.urgent.words + START) < b.load(self.urgent.words + STOP)
        words = self.words + b.select(is_urgent, RECORD_WORDS, 0)
        start, stop, step, second, advance = (b.load(words + field) for field in FIELDS)
        b.store(words + START, start + advance)
        remains = start < stop
        return b.select(remains, start, harmless.address), b.select(remains, step, 0), b.select(remains, second, 0)


class Indirection(NamedTuple):
    """The offsets through which a convolution reads its left operand: one for each row, plus one for each tap."""

    row_offsets: PointerValue
    tap_offsets: PointerValue
    taps: IntValue
    tap_stride: IntValue  # in a panel
    tap_masks: PointerValue | None = None  # for each row, a bit for each tap that is not on the padding

    def from_row(self, row: IntValue) -> Indirection:
        return self._replace(row_offsets=self.row_offsets + row, tap_masks=self.tap_masks and self.tap_masks + row)


class BlockGemm(NamedTuple):
    """`out = left @ right`, or `out +=`, on one block. It writes whole tiles, so `out` needs room for them."""

    left: Matrix
    right: Panels
    out: Matrix
    rows: IntValue
    columns: IntValue
    steps: IntValue
    accumulate: Condition
    prefetcher: Prefetcher
    indirection: Indirection | None = None

    def emit(self, b: IRBuilder, blocking: RegisterBlocking) -> None:
        _macrokernel(b, self._specialized(), blocking=blocking)

    def _specialized(self) -> BlockGemm:
        """Fix the strides that become parts of addresses in the unrolled loop."""
        left, out = (each._replace(column_stride=fixed(each.column_stride)) for each in (self.left, self.out))
        return self._replace(left=left, out=out, right=self.right._replace(step_stride=fixed(self.right.step_stride)))


@outlined
def _macrokernel(b: IRBuilder, block: BlockGemm, *, blocking: RegisterBlocking) -> None:
    """Cover a block with microkernel calls: the whole panels, and then the narrower one at the edge."""

    def down_the_rows(first: IntValue, panels: IntValue, vectors: int, heights: tuple[int, ...]) -> None:
        right = block.right.skip(first * block.right.panel_stride)
        done = b.variable(0)
        with b.repeat_while(lambda: done.value < block.rows):
            row = done.value
            left = block.left if block.indirection else block.left.at(row)
            out = block.out.at(row, first * blocking.nr)
            indirection = block.indirection and block.indirection.from_row(row)
            rest = block._replace(left=left, right=right, out=out, columns=panels, indirection=indirection)

            def run(mr: int) -> None:
                tiles = rest._replace(rows=block.rows - row)._specialized()
                _microkernel(b, tiles, microkernel=blocking.microkernel, mr=mr, vectors=vectors)
                done.value = row + mr

            b.first_that_holds([(_fits(mr, heights[0], block.rows - row), partial(run, mr)) for mr in heights[::-1]])

    edge_columns = max(blocking.edges, default=0) * blocking.lanes
    whole = b.divide(block.columns + (blocking.nr - 1 - edge_columns), blocking.nr)
    with b.when(whole > 0):
        down_the_rows(0, whole, blocking.vectors, blocking.heights)
    if blocking.edges:
        rest = block.columns - whole * blocking.nr
        edge = lambda vectors: partial(down_the_rows, whole, 1, vectors, (blocking.mr,))
        with b.when(rest > 0):
            b.first_that_holds([(rest <= each * blocking.lanes, edge(each)) for each in blocking.edges[::-1]])


def _fits(height: int, mr: int, remaining: SSAValue) -> SSAValue:
    """Whether a tile of this height should take the next of the remaining rows."""
    short = (mr - remaining % mr) % mr  # how many tiles must be one row short
    if height == mr - 1:
        return (remaining <= height) | (short.ne(0) & (remaining >= short * height))
    return remaining <= height


@outlined
def _microkernel(b: IRBuilder, tiles: BlockGemm, *, microkernel: Microkernel, mr: int, vectors: int) -> None:
    """Compute one row of tiles, whose number is `tiles.columns`. Their rows stay in L1 as the panels pass through."""
    left, right, out, rows, count, steps, accumulate, prefetcher, indirect = tiles
    lanes = b.machine.lanes(microkernel.accumulator)
    words = b.machine.lanes(right.start.dtype)
    unroll = unroll_factor(b.machine)
    unrolled_steps = steps & -unroll
    picks = [b.min(rows - 1, row) if row else 0 for row in range(mr)]  # rows past the edge repeat the last one
    sources = [left.start + b.load(indirect.row_offsets + row) if indirect else left.row(row) for row in picks]
    masks = indirect.tap_masks if indirect else None
    needed = None if masks is None else reduce(operator.or_, [b.load(masks + row) for row in picks])
    is_needed = lambda tap: needed is None or (needed >> tap & 1).ne(0)

    with b.loop(0, count, runs=True) as tile:
        panel = right.start + tile * right.panel_stride
        sums = [[b.variable(b.value(0, microkernel.accumulator, lanes)) for _ in range(vectors)] for _ in range(mr)]
        prefetch_start, prefetch_step, prefetch_second = prefetcher.take(panel)
        prefetch_cursor = b.variable(prefetch_start)

        with b.loop(0, indirect.taps if indirect else 1, runs=True) as tap, b.when(is_needed(tap)):
            offset = b.load(indirect.tap_offsets + tap) if indirect else 0
            start = panel + (tap * indirect.tap_stride if indirect else 0)

            def emit_steps(k: IntValue, many: int) -> None:
                word = word_of(microkernel.left, microkernel.kr)
                lefts = [(source + offset).view(word) + k * left.column_stride for source in sources]
                rights = start + k * right.step_stride
                for step in range(many):
                    loaded = [b.load(rights + (step * right.step_stride + v * words), words) for v in range(vectors)]
                    for address, row_sums in zip(lefts, sums):
                        broadcast = b.splat(b.load(address + step * left.column_stride), words)
                        for total, vector in zip(row_sums, loaded):
                            total.value = microkernel.step(broadcast, vector, total.value)

            with b.loop(0, unrolled_steps, unroll) as k:
                line = b.at(prefetch_cursor.value, torch.uint8)
                b.prefetch(line, level=2)
                b.prefetch(line + prefetch_second, level=2)
                prefetch_cursor.value += prefetch_step
                emit_steps(k, unroll)
            with b.loop(unrolled_steps, steps) as k:
                emit_steps(k, 1)

        corner = out.at(0, tile * (vectors * lanes))
        results = [(corner.row(row) + v * lanes, total) for row in range(mr) for v, total in enumerate(sums[row])]
        with b.when(accumulate):  # each block of the sum starts from zero, which keeps a long sum accurate
            for address, total in results:
                total.value += b.load(address, lanes)
        for address, total in results:
            b.store(address, total.value)
