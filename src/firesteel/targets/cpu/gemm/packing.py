"""The layout in which a microkernel reads the right operand, and the code that copies a block into it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional as F

from firesteel.llvm.ir_builder import IRBuilder, outlined
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.targets.cpu.gemm.primitives import Matrix, is_one, round_up
from firesteel.targets.cpu.kernel import CACHE_LINE

PREFETCH_ROWS = 4  # each row is a short run, on which the hardware prefetcher would start too late
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size


def word_of(dtype: torch.dtype, kr: int) -> torch.dtype:
    """The type that moves `kr` consecutive elements as one. Only its size has a meaning."""
    return dtype if kr == 1 else INTEGERS[dtype.itemsize * kr]


def as_words(matrix: Matrix, kr: int) -> Matrix:
    """View each `kr` rows as one row of words. The columns must be contiguous, and a whole number of words apart."""
    if kr == 1:
        return matrix
    return Matrix(matrix.start.view(word_of(matrix.start.dtype, kr)), 1, matrix.column_stride // kr)


class Recoding(NamedTuple):
    """Converts each element of some words. An int8 code becomes a uint8 by an offset of 128."""

    source: torch.dtype
    target: torch.dtype

    def __call__(self, words: SSAValue) -> SSAValue:
        if self.source == self.target:
            return words
        elements = words.view(self.source)
        converted = (elements ^ -128 if self.target == torch.uint8 else elements).to(self.target)
        return converted.view(word_of(self.target, elements.lanes // words.lanes))


class PackedLayout(NamedTuple):
    """A matrix as `[block of kc rows, panel of nr columns, tap, step, column, kr rows]`. Filters alone have taps.

    Unsigned codes have an offset of half their range. A byte of 4-bit codes has those of two steps, the first low.
    """

    dtype: torch.dtype
    kr: int
    nr: int
    kc: int | None = None  # None for a single block
    codes_per_element: int = 1

    @property
    def word(self) -> torch.dtype:
        return word_of(self.dtype, self.kr)

    def pack_tensor(self, matrices: torch.Tensor) -> torch.Tensor:
        """Pack `[batch, tap, depth, column]` at compile time. The result has the batch as its first axis."""
        if matrices.dtype == torch.int8:
            return self._pack_codes(matrices)
        return self._arrange(matrices).to(self.dtype)

    def _pack_codes(self, matrices: torch.Tensor) -> torch.Tensor:
        """Give a tensor of words, which ATen moves several times as fast as their bytes."""
        codes = matrices.mT.contiguous()
        if self.dtype == torch.uint8:
            codes = codes + 8 if self.codes_per_element == 2 else codes ^ -128
        terms = self.kr * self.codes_per_element
        words = codes.flatten().clone() if codes.storage_offset() % self.kr else codes.flatten()
        words = words.view(self.word)
        if self.codes_per_element == 2:
            words = words[::2] | words[1::2] << 4
        of_words = PackedLayout(self.word, 1, self.nr, self.kc and self.kc // terms)
        return of_words._arrange(words.view(*codes.shape[:-1], -1).mT)

    def unpack_tensor(self, packed: torch.Tensor, *, sizes: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Undo `pack_tensor` for a stack of codes or scales, whose `sizes` end in the columns and the depth."""
        *_, columns, depth = sizes
        batch, padded = len(packed), round_up(columns, self.nr)
        blocks = packed.view(batch, -1).split((self.kc or depth) // (self.kr * self.codes_per_element) * padded, 1)
        words = torch.cat([block.view(batch, padded // self.nr, -1, self.nr).mT for block in blocks], -1)
        words = words.flatten(1, 2)[:, :columns]
        if self.codes_per_element == 2:
            return torch.stack([words, words >> 4], -1).view(-1).view(dtype).bitwise_and_(15).sub_(8).view(sizes)
        values = words.clone(memory_format=torch.contiguous_format).view(-1).view(dtype).view(sizes)
        return values if dtype == self.dtype else values.bitwise_xor_(-128)

    def _arrange(self, matrices: torch.Tensor) -> torch.Tensor:
        if missing := -matrices.shape[3] % self.nr:
            matrices = F.pad(matrices, [0, missing])
        blocks = [
            block.unflatten(3, (-1, self.nr)).unflatten(2, (-1, self.kr)).permute(0, 4, 1, 2, 5, 3)
            for block in matrices.split(self.kc or matrices.shape[2], 2)
        ]
        return blocks[0] if len(blocks) == 1 else torch.cat([block.flatten(1) for block in blocks], 1)


def decode(layout: PackedLayout, words: SSAValue, dtype: torch.dtype) -> list[SSAValue]:
    """Give, for each step that some packed words hold, words of `dtype`."""
    if layout.codes_per_element == 1:
        return [Recoding(layout.dtype, dtype)(words)]
    pairs = words.view(torch.uint8)
    pairs = pairs if dtype.itemsize == 1 else pairs.to(INTEGERS[dtype.itemsize])
    halves = (each - 8 if dtype.is_signed else each for each in (pairs & 15, pairs >> 4))
    return [each.to(dtype).view(word_of(dtype, layout.kr)) for each in halves]


class Panels(NamedTuple):
    """Where a packed block lies. Strides count words, and the last panel is padded to whole vectors."""

    start: PointerValue
    step_stride: IntValue
    panel_stride: IntValue

    def skip(self, words: IntValue) -> Panels:
        return self._replace(start=self.start + words)

    def at(self, panel: IntValue, step: IntValue = 0) -> Panels:
        return self.skip(panel * self.panel_stride + step * self.step_stride)

    def tile(self, number: IntValue, passes: int) -> Panels:
        """Go to a tile's columns, where each step of a panel has those of so many tiles."""
        if passes == 1:
            return self.at(number)
        return self.at(number // passes).skip(number % passes * (self.step_stride // passes))

    def column(self, column: IntValue, nr: int) -> PointerValue:
        return self.start + (column // nr * self.panel_stride + column % nr)


def pack(
    b: IRBuilder, layout: PackedLayout, source: Matrix, panels: Panels, depth: IntValue, columns: IntValue
) -> None:
    """Pack `depth` rows, converting their dtype. Lanes past the last column get zeros or that column."""
    recode = Recoding(source.start.dtype, layout.dtype)
    steps = depth // layout.kr
    if layout.kr > 1 and not is_one(source.row_stride):
        return _pack_interleaved(b, source, panels, steps, columns, nr=layout.nr, kr=layout.kr, recode=recode)
    source = as_words(source, layout.kr)
    copy, transpose, gather = (
        partial(how, b, source, panels, steps, columns, nr=layout.nr, recode=recode)
        for how in (_pack_copied, pack_transposed, _pack_gathered)
    )
    if is_one(source.column_stride):
        copy()
    else:
        b.either(is_one(source.row_stride) and steps >= b.machine.lanes(layout.word), transpose, gather)


@outlined
def unpack(
    b: IRBuilder, source: PointerValue, target: PointerValue, rows: IntValue, *, packed: PackedLayout, to: PackedLayout
) -> None:
    """Decode so many rows of prepacked panels, which follow one another."""
    lanes = b.machine.lanes(to.word)
    with b.loop(0, rows) as row:
        start, first = source + row * packed.nr, target + row * (packed.codes_per_element * packed.nr)
        for column in range(0, packed.nr, lanes):
            for step, words in enumerate(decode(packed, b.load(start + column, lanes), to.dtype)):
                b.store(first + (step * packed.nr + column), words)


@outlined
def _pack_copied(
    b: IRBuilder, source: Matrix, panels: Panels, depth: IntValue, columns: IntValue, *, nr: int, recode: Recoding
) -> None:
    lanes = b.machine.lanes(panels.start.dtype)
    whole = columns // nr * nr
    with b.loop(0, depth) as k, b.loop(0, whole // nr) as panel:
        for column in range(0, nr, CACHE_LINE // source.start.dtype.itemsize):
            b.prefetch(source.row(k + PREFETCH_ROWS) + panel * nr + column)
        for column in range(0, nr, lanes):
            vector = recode(b.load(source.row(k) + panel * nr + column, lanes))
            b.store(panels.start + k * panels.step_stride + panel * panels.panel_stride + column, vector)
    with b.loop(whole, columns, lanes) as edge, b.loop(0, depth) as k:
        vector = recode(b.load(source.row(k) + edge, lanes, b.first(columns - edge, lanes)))
        b.store(panels.column(edge, nr) + k * panels.step_stride, vector)


@outlined
def pack_transposed(
    b: IRBuilder,
    source: Matrix,
    panels: Panels,
    depth: IntValue,
    columns: IntValue,
    *,
    nr: int,
    recode: Recoding,
    taps: int = 1,
) -> None:
    """Pack contiguous columns of a vector or more.

    A filter's taps are innermost in its column. A panel gets them tap by tap, as the microkernel reads them, since
    the hardware prefetches no rows that lie far apart.
    """
    lanes = b.machine.lanes(panels.start.dtype)
    with b.loop(0, columns, lanes) as column, b.loop(0, depth, lanes, runs=True) as block:
        k = b.min(block, depth - lanes)  # the last square overlaps the one before it
        starts = [source.start + b.min(column + lane, columns - 1) * source.column_stride for lane in range(lanes)]
        corner = panels.column(column, nr)
        vectors = _load_transposed(b, [start + k for start in starts], recode)
        for vector, row in zip(vectors, _packed_rows(b, k, depth, taps)):
            b.store(corner + row * panels.step_stride, vector)


def _packed_rows(b: IRBuilder, first: IntValue, depth: IntValue, taps: int) -> Iterator[IntValue]:
    """Yield the row of the panel for each row of the source from `first` on."""
    if taps == 1:
        yield from (first + each for each in itertools.count())
    channels = b.divide(depth, taps)
    row = first % taps * channels + b.divide(first, taps)
    while True:
        yield row
        row = b.select(row + channels >= depth, row + (channels + 1 - depth), row + channels)


def _load_transposed(b: IRBuilder, rows: list[PointerValue], recode: Recoding) -> Iterator[SSAValue]:
    """Yield the columns of the square whose rows start at these addresses."""
    lanes = len(rows)
    if lanes != 8 or rows[0].dtype.itemsize != 4 or recode.source.itemsize != recode.target.itemsize:
        yield from b.transpose([recode(b.load(row, lanes)) for row in rows])
        return
    # With AVX2, loads can cross the halves of a vector for free, and shuffles cannot.
    mix = lambda x, y, picks: b.shuffle(x, y, [pick + half for half in (0, 4) for pick in picks])
    for k in (0, 4):
        w, x, y, z = (b.shuffle(b.load(rows[i] + k, 4), b.load(rows[i + 4] + k, 4), range(8)) for i in range(4))
        for picks in ((0, 8, 1, 9), (2, 10, 3, 11)):
            upper, lower = mix(w, x, picks), mix(y, z, picks)
            yield from (recode(mix(upper, lower, each)) for each in ((0, 1, 8, 9), (2, 3, 10, 11)))


@outlined
def _pack_gathered(
    b: IRBuilder, source: Matrix, panels: Panels, depth: IntValue, columns: IntValue, *, nr: int, recode: Recoding
) -> None:
    with b.loop(0, round_up(columns, b.machine.lanes(panels.start.dtype))) as column, b.loop(0, depth) as k:
        element = recode(b.load(source.at(k, b.min(column, columns - 1)).start))
        b.store(panels.column(column, nr) + k * panels.step_stride, element)


@outlined
def _pack_interleaved(
    b: IRBuilder,
    source: Matrix,
    panels: Panels,
    steps: IntValue,
    columns: IntValue,
    *,
    nr: int,
    kr: int,
    recode: Recoding,
) -> None:
    """Zip each `kr` contiguous rows into one row of words."""
    lanes = b.machine.lanes(torch.int32)  # two registers, where a word has 8 bytes
    zipped = [lane + half for lane in range(lanes) for half in (0, lanes)]
    with b.loop(0, steps) as k, b.loop(0, columns, lanes) as column:
        mask = b.first(columns - column, lanes)
        rows = [recode(b.load(source.row(kr * k + i) + column, lanes, mask)) for i in range(kr)]
        target = panels.column(column, nr) + k * panels.step_stride
        while len(rows) > 1:
            rows = [b.shuffle(x, y, zipped).view(word_of(x.dtype, 2)) for x, y in zip(rows[::2], rows[1::2])]
        b.store(target, rows[0])
