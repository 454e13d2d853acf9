"""The table of microkernels, their register blocking, and the loops that cover a block with them.

A microkernel keeps a tile of MR x NR results in registers. Each step loads one row of a packed panel of the right
operand, and multiplies it by one broadcast word of each row of the left operand, which is read in place.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import bfloat16, float32, float64, int8, int16, int32, uint8

from firesteel.llvm.dot_products import (
    bytes_by_smull,
    bytes_by_vpmaddwd,
    neon_dot,
    neon_mmla,
    scheduling_barrier,
    vdpbf16ps,
    vpdpbusd,
    vpmaddubsw,
    vpmaddwd,
)
from firesteel.llvm.ir_builder import IRBuilder, fixed, outlined
from firesteel.llvm.machine import Machine
from firesteel.llvm.ssa import Condition, IntValue, PointerValue, SSAValue, Variable, may_be_ragged
from firesteel.loops.ir.contraction import Codes
from firesteel.support.records import record
from firesteel.targets.cpu.gemm.packing import PackedLayout, Panels, decode, word_of
from firesteel.targets.cpu.gemm.prefetch import Prefetcher, prefetch_stream, unroll_factor
from firesteel.targets.cpu.gemm.primitives import Matrix, balanced, ceil_div, static

MAX_MR = 8  # each row takes a general register
FULL_MRS = MAX_MR, 6, 4
STRIP = 24  # rows that are multiplied and then finished while they are in L1: a multiple of each full MR
STRIP_CAPACITY = 2 * STRIP + MAX_MR  # rows that hold the last, longer strip and the tile that overhangs it
ROWS_FOR_THREE_VECTORS = 3, 4, 7, 8  # these take an MR of 4 or less, and 4 x 2 sums cannot hide their latency

Tile = list[list[Variable]]  # sums in registers, by row and vector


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
    bits: int = 8  # the most that an integer on the right may have
    short_steps: int = 0  # if it sums in int16: for so many steps, after which the sums are widened
    temporaries: int = 0  # registers for products, if adding them is an instruction of its own
    # If it multiplies a square of rows and columns at once: the dot product of half as many terms, which GEMV takes.
    lanewise: Microkernel | None = None

    @staticmethod
    def all_on(machine: Machine) -> list[Microkernel]:
        rows = [each for each in MICROKERNELS if machine.features.issuperset(each.features)]
        lacking = machine.packs_as.features - machine.features if machine.packs_as else frozenset()
        return rows + [each for feature, stand_ins in _STAND_INS.items() if feature in lacking for each in stand_ins]

    @staticmethod
    def all_for(
        machine: Machine, left: torch.dtype, right: torch.dtype, codes: Codes | None = None
    ) -> list[Microkernel]:
        return [each for each in Microkernel.all_on(machine) if each.accepts(left, right, codes)]

    @property
    def side(self) -> int:
        """The rows of the square of results in one register, or 1 if that holds a piece of one row."""
        return 2 if self.lanewise else 1

    @property
    def lanes_per_result(self) -> int:
        return self.right.itemsize * self.kr // self.accumulator.itemsize // self.side

    def accepts(self, left: torch.dtype, right: torch.dtype, codes: Codes | None) -> bool:
        """Codes and single elements can be converted as they are loaded or packed. Other words cannot."""
        if codes:
            return left == self.left and codes.bits <= self.bits and self.right.is_signed == (codes.offset == 0)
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
        room = machine.registers - self.temporaries
        mr = next((each for each in FULL_MRS if (each + 1) * widest < room), FULL_MRS[-1])
        return RegisterBlocking(self, lanes, _tile_heights(rows, mr), widest, tuple(edges))


def _with_mmla(dot: Microkernel, feature: str) -> list[Microkernel]:
    """Put Arm's matrix instruction, which does twice the work, ahead of a dot product."""
    name = dot.name.replace("dot", "mmla")
    return [
        replace(dot, name=name, features=(*dot.features, feature), kr=2 * dot.kr, emit=neon_mmla, lanewise=dot),
        dot,
    ]


_widest = lambda machine: machine.registers // 8  # with an MR of 6, the sums then take three quarters of the registers
_FMA32_PAIRED = Microkernel("fma32x2", (), float32, float32, float32, 2, _widest, IRBuilder.fma)
_MIXED_SIGNS = (int8, uint8), (uint8, int8)
# In order of preference. A row with a KR above 1 is passed over where the strides do not give whole words.
MICROKERNELS = [
    Microkernel("vdpbf16ps", ("avx512bf16",), bfloat16, bfloat16, float32, 2, _widest, vdpbf16ps),
    *_with_mmla(Microkernel("bfdot", ("bf16",), bfloat16, bfloat16, float32, 2, _widest, neon_dot), "bf16"),
    Microkernel("fma32", (), float32, float32, float32, 1, _widest, IRBuilder.fma, paired=_FMA32_PAIRED),
    Microkernel("fma64", (), float64, float64, float64, 1, _widest, IRBuilder.fma),
    *[Microkernel("vpdpbusd", ("avx512vnni",), *each, int32, 4, _widest, vpdpbusd) for each in _MIXED_SIGNS],
    *[Microkernel("vpdpbusd", ("avxvnni",), *each, int32, 4, _widest, vpdpbusd) for each in _MIXED_SIGNS],
    # A lane gets 16 products, each at most 128 * 15 or 255 * 8 in magnitude.
    *[
        Microkernel("vpmaddubsw", ("avx2",), *each, int32, 4, _widest, vpmaddubsw, bits=4, short_steps=8, temporaries=2)
        for each in _MIXED_SIGNS
    ],
    Microkernel("vpmaddwd", ("avx2",), int16, int16, int32, 2, _widest, vpmaddwd, temporaries=2),
    *_with_mmla(Microkernel("sdot", ("dotprod",), int8, int8, int32, 4, _widest, neon_dot), "i8mm"),
    *_with_mmla(Microkernel("usdot", ("i8mm",), uint8, int8, int32, 4, _widest, neon_dot), "i8mm"),
    Microkernel("udot", ("dotprod",), uint8, uint8, int32, 4, _widest, neon_dot),
]
# For codes that were packed for a feature, on a machine that lacks it.
_STAND_INS = {
    "avx512vnni": [
        Microkernel("vpmaddwd x2", ("avx2",), *each, int32, 4, _widest, bytes_by_vpmaddwd, temporaries=5)
        for each in _MIXED_SIGNS
    ],
    "dotprod": [Microkernel("smull", ("neon",), int8, int8, int32, 4, _widest, bytes_by_smull, temporaries=2)],
}


class RegisterBlocking(NamedTuple):
    """The tile shapes that cover one GEMM."""

    microkernel: Microkernel
    lanes: int
    heights: tuple[int, ...]  # tallest first
    vectors: int
    edges: tuple[int, ...]  # the vectors of the narrower tiles for the last columns, widest first
    streamed: PackedLayout | None = None  # if the panels come straight from memory, and are decoded in registers
    passes: int = 1  # the tiles that lie side by side in one panel

    @property
    def mr(self) -> int:
        return self.heights[0]

    @property
    def tile_columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def nr(self) -> int:
        return self.tile_columns * self.passes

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


class Indirection(NamedTuple):
    """The offsets through which a convolution reads its left operand: one for each row, plus one for each tap."""

    row_offsets: PointerValue
    tap_offsets: PointerValue
    taps: IntValue
    tap_stride: IntValue  # in a panel
    tap_masks: PointerValue | None = None  # for each row, a bit for each tap that is not on the padding

    def from_row(self, row: IntValue) -> Indirection:
        return self._replace(row_offsets=self.row_offsets + row, tap_masks=self.tap_masks and self.tap_masks + row)


class Groups(NamedTuple):
    """What scales the sums of each group of terms, as `QuantizedMatmul` says. A step of these panels is a group."""

    steps: int  # of the microkernel, in a group
    offset: int
    scales: Panels | None
    zeros: Panels | None
    left_scales: Matrix | None
    left_sums: Matrix | None

    def at(self, row: IntValue, tile: IntValue, group: IntValue = 0, passes: int = 1) -> Groups:
        right = [each and each.tile(tile, passes).at(0, group) for each in (self.scales, self.zeros)]
        left = [each and each.at(row, group) for each in (self.left_scales, self.left_sums)]
        return Groups._make([fixed(self.steps), fixed(self.offset), *right, *left])

    def add(self, b: IRBuilder, sums: Tile, rows: list[IntValue], out: Matrix) -> None:
        """Scale the first group's sums and add them to `out`, since the registers have no room for a second tile."""
        lanes = b.machine.lanes(float32)
        for column, vectors in zip(itertools.count(0, lanes), zip(*sums)):
            load = lambda panels, column=column: b.load(panels.start + column, lanes).to(float32)
            scale = [load(self.scales)] if self.scales else []
            minus_zero = -self.offset - load(self.zeros) if self.zeros else -self.offset
            for place, (row, vector) in enumerate(zip(rows, vectors)):
                total = vector.value.to(float32)
                if self.left_sums:
                    total = b.fma(b.load(self.left_sums.row(row)), minus_zero, total)
                left_scale = [b.load(self.left_scales.row(row))] if self.left_scales else []
                address = out.row(place) + column
                b.store(address, b.fma(total, reduce(operator.mul, scale + left_scale), b.load(address, lanes)))


class BlockGemm(NamedTuple):
    """`out = left @ right`, or `out +=`, on one block. It writes whole tiles, so `out` needs room for them."""

    left: Matrix
    right: Panels
    out: Matrix
    rows: IntValue
    columns: IntValue
    steps: IntValue
    accumulate: Condition
    prefetcher: Prefetcher | None  # None for panels that are streamed
    indirection: Indirection | None = None
    groups: Groups | None = None

    def emit(self, b: IRBuilder, blocking: RegisterBlocking) -> None:
        _macrokernel(b, self._specialized(), blocking=blocking)

    def _specialized(self) -> BlockGemm:
        """Fix the strides that become parts of addresses in the unrolled loop."""
        left, out = (each._replace(column_stride=fixed(each.column_stride)) for each in (self.left, self.out))
        right = self.right._replace(step_stride=fixed(self.right.step_stride))
        return self._replace(left=left, right=right, out=out, groups=self.groups and self.groups.at(0, 0))


@outlined
def _macrokernel(b: IRBuilder, block: BlockGemm, *, blocking: RegisterBlocking) -> None:
    """Cover a block with microkernel calls: the whole panels, and then the narrower one at the edge."""
    microkernel, passes, width = blocking.microkernel, blocking.passes, blocking.tile_columns
    emit_tiles = partial(_microkernel, b, microkernel=microkernel, layout=blocking.streamed, passes=passes)

    def down_the_rows(first: IntValue, panels: IntValue, vectors: int, heights: tuple[int, ...]) -> None:
        right = block.right.tile(first, passes)
        done = b.variable(0)
        with b.repeat_while(lambda: done.value < block.rows):
            row = done.value
            left = block.left if block.indirection else block.left.at(row)
            out = block.out.at(row, first * width)
            indirection = block.indirection and block.indirection.from_row(row)
            groups = block.groups and block.groups.at(row, first, passes=passes)
            rest = block._replace(left=left, right=right, out=out, columns=panels, indirection=indirection)

            def run(mr: int) -> None:
                tiles = rest._replace(rows=block.rows - row, groups=groups)._specialized()
                emit_tiles(tiles, mr=mr, vectors=vectors)
                done.value = row + mr

            b.first_that_holds([(_fits(mr, heights[0], block.rows - row), partial(run, mr)) for mr in heights[::-1]])

    edge_columns = max(blocking.edges, default=0) * blocking.lanes
    whole = b.divide(block.columns + (width - 1 - edge_columns), width)
    with b.when(whole > 0):
        down_the_rows(0, whole, blocking.vectors, blocking.heights)
    if blocking.edges:
        rest = block.columns - whole * width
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
def _microkernel(
    b: IRBuilder,
    tiles: BlockGemm,
    *,
    microkernel: Microkernel,
    mr: int,
    vectors: int,
    layout: PackedLayout | None,
    passes: int,
) -> None:
    """Compute one row of tiles, whose number is `tiles.columns`. Their rows stay in L1 as the panels pass through.

    With a `layout`, the panels are streamed from memory as it has them.
    """
    left, right, out, rows, count, steps, accumulate, prefetcher, indirect, groups = tiles
    lanes = b.machine.lanes(microkernel.accumulator)
    side = microkernel.side
    words = lanes // microkernel.lanes_per_result // side
    unroll = unroll_factor(b.machine)
    steps_per_word = layout.codes_per_element if layout else 1
    picks = [b.min(rows - 1, row) if row else 0 for row in range(mr)]  # rows past the edge repeat the last one
    sources = [left.start + b.load(indirect.row_offsets + row) if indirect else left.row(row) for row in picks]
    masks = indirect.tap_masks if indirect else None
    needed = None if masks is None else reduce(operator.or_, [b.load(masks + row) for row in picks])
    is_needed = lambda tap: needed is None or (needed >> tap & 1).ne(0)

    def zeros(dtype: torch.dtype) -> Tile:
        zero = b.value(0, dtype, b.machine.lanes(dtype))
        return [[b.variable(zero) for _ in range(vectors * side)] for _ in range(0, mr, side)]

    def panel_rows(start: PointerValue, many: int) -> Iterator[Sequence[SSAValue]]:
        for row in range(many // steps_per_word):
            loaded = [b.load(start + (row * right.step_stride + v * words), words) for v in range(vectors * side)]
            yield from zip(*[decode(layout, each, microkernel.right) for each in loaded]) if layout else [loaded]

    def multiply(sums: Tile, first: IntValue, length: IntValue) -> None:
        """Add the products of some steps, in each tap."""
        with b.loop(0, indirect.taps if indirect else 1, runs=True) as tap, b.when(is_needed(tap)):
            offset = b.load(indirect.tap_offsets + tap) if indirect else 0
            word = word_of(microkernel.left, microkernel.kr)
            lefts = [(source + offset).view(word) + first * left.column_stride for source in sources]
            start = panel.at(0, first // steps_per_word).start + (tap * indirect.tap_stride if indirect else 0)

            def emit_steps(k: IntValue, many: int) -> None:
                addresses = [each + k * left.column_stride for each in lefts]
                rights = start + k * (right.step_stride // steps_per_word)
                if prefetch is None:
                    prefetch_stream(rights, many // steps_per_word * static(right.step_stride))
                for step, loaded in enumerate(panel_rows(rights, many)):
                    terms = [address + step * left.column_stride for address in addresses]
                    if side > 1:
                        _multiply_squares(microkernel, terms, loaded, sums)
                        continue
                    for address, row_sums in zip(terms, sums):
                        broadcast = b.splat(b.load(address), words)
                        for total, vector in zip(row_sums, loaded):
                            total.value = microkernel.step(broadcast, vector, total.value)

            with b.loop(0, length & -unroll, unroll) as k:
                if prefetch is not None:
                    prefetch()
                emit_steps(k, unroll)
            if may_be_ragged(length, unroll):
                with b.loop(length & -unroll, length, steps_per_word) as k:
                    emit_steps(k, steps_per_word)

    def summed(first: IntValue, length: IntValue) -> Tile:
        sums = zeros(microkernel.accumulator)
        if not microkernel.short_steps:
            multiply(sums, first, length)
            return _squares_as_rows(b, sums)[:mr] if side > 1 else sums
        with b.loop(0, length, microkernel.short_steps, runs=True) as done:
            multiply(shorts := zeros(int16), first + done, microkernel.short_steps)
            for total, short in zip(itertools.chain(*sums), itertools.chain(*shorts)):
                total.value = vpmaddwd(b, short.value, b.value(1, int16, 2 * lanes), total.value)
        return sums

    with b.loop(0, count, runs=True) as tile:
        panel = right.tile(tile, passes)
        prefetch = prefetcher.take(panel.start) if prefetcher else None
        corner = out.at(0, tile * (vectors * lanes))
        addresses = lambda: [corner.row(row) + v * lanes for row in range(mr) for v in range(vectors)]
        if groups:
            with b.when(~b.value(accumulate)):
                for address in addresses():
                    b.store(address, b.value(0, float32, lanes))
            with b.loop(0, steps // groups.steps, runs=True) as group:
                groups.at(0, tile, group, passes).add(b, summed(group * groups.steps, groups.steps), picks, corner)
        else:
            results = list(zip(itertools.chain(*summed(0, steps)), addresses()))
            with b.when(accumulate):  # each block of the sum starts from zero, which keeps a long sum accurate
                for total, address in results:
                    total.value += b.load(address, lanes)
            for total, address in results:
                b.store(address, total.value)


def _multiply_squares(
    microkernel: Microkernel, lefts: list[PointerValue], rights: Sequence[SSAValue], sums: Tile
) -> None:
    """Emit a step whose registers hold two rows or two columns. Those of a step would not all fit, so rows stay."""
    b = lefts[0].builder
    words = [b.load(each) for each in lefts]
    pairs = [b.shuffle(upper, lower, (0, 1)) for upper, lower in zip(words[::2], [*words[1::2], words[-1]])]
    for columns, column_sums in zip(rights, zip(*sums)):
        for rows, total in zip(pairs, column_sums):
            total.value = microkernel.step(rows, columns, total.value)
    scheduling_barrier(b)  # LLVM would load the next step's rows with these, and spill a sum


def _squares_as_rows(b: IRBuilder, squares: Tile) -> Tile:
    """Two 2 x 2 squares that lie side by side are a vector of each of two rows."""
    return [
        [b.variable(b.shuffle(x.value, y.value, picks)) for x, y in zip(pair[::2], pair[1::2])]
        for pair in squares
        for picks in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]
