"""The layout in which a microkernel reads the right operand, and the code that copies a block into it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional as F

from firesteel.llvm.ir_builder import IRBuilder, outlined
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.targets.cpu.gemm.primitives import Matrix, is_one, round_up
from firesteel.targets.cpu.kernel import CACHE_LINE

PREFETCH_ROWS = 4  # each row is a short run, on which the hardware prefetcher would start too late
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size


def word_of(dtype: torch.dtype, kr: int) -> torch.dtype:
    """The type that moves `kr` consecutive elements as one. Only its size has a meaning."""
    return dtype if kr == 1 else INTEGERS[dtype.itemsize * kr]


def as_words(matrix: Matrix, kr: int) -> Matrix:
    """View each `kr` rows as one row of words. The columns must be contiguous, and a whole number of words apart."""
    if kr == 1:
        return matrix
    return Matrix(matrix.start.view(word_of(matrix.start.dtype, kr)), 1, matrix.column_stride // kr)


class PackedLayout(NamedTuple):
    """A matrix as `[block of kc rows, panel of nr columns, tap, step, column, kr rows]`. Filters alone have taps."""

    dtype: torch.dtype
    kr: int
    nr: int
    kc: int | None = None  # None for a single block

    @property
    def word(self) -> torch.dtype:
        return word_of(self.dtype, self.kr)

    def pack_tensor(self, matrices: torch.Tensor) -> torch.Tensor:
        """Pack `[batch, tap, depth, column]` at compile time. The result has the batch as its first axis."""
        if missing := -matrices.shape[3] % self.nr:
            matrices = F.pad(matrices, [0, missing])
        blocks = [
            block.unflatten(3, (-1, self.nr)).unflatten(2, (-1, self.kr)).permute(0, 4, 1, 2, 5, 3)
            for block in matrices.split(self.kc or matrices.shape[2], 2)
        ]
        return (blocks[0] if len(blocks) == 1 else torch.cat([block.flatten(1) for block in blocks], 1)).to(self.dtype)


class Panels(NamedTuple):
    """Where a packed block lies. Strides count words, and the last panel is padded to whole vectors."""

    start: PointerValue
    step_stride: IntValue
    panel_stride: IntValue

    def skip(self, words: IntValue) -> Panels:
        return self._replace(start=self.start + words)

    def column(self, column: IntValue, nr: int) -> PointerValue:
        return self.start + (column // nr * self.panel_stride + column % nr)


def pack(
    b: IRBuilder, layout: PackedLayout, source: Matrix, panels: Panels, depth: IntValue, columns: IntValue
) -> None:
    """Pack `depth` rows, converting their dtype. Lanes past the last column get zeros or that column."""
    if layout.kr > 1 and not is_one(source.row_stride):
        return _pack_interleaved(b, source, panels, depth // layout.kr, columns, nr=layout.nr, kr=layout.kr)
    source = as_words(source, layout.kr)
    steps = depth // layout.kr
    copy, transpose, gather = (
        partial(how, b, source, panels, steps, columns, nr=layout.nr)
        for how in (_pack_copied, pack_transposed, _pack_gathered)
    )
    if is_one(source.column_stride):
        copy()
    else:
        b.either(is_one(source.row_stride) and steps >= b.machine.lanes(layout.word), transpose, gather)


@outlined
def _pack_copied(b: IRBuilder, source: Matrix, panels: Panels, depth: IntValue, columns: IntValue, *, nr: int) -> None:
    lanes = b.machine.lanes(panels.start.dtype)
    whole = columns // nr * nr
    with b.loop(0, depth) as k, b.loop(0, whole // nr) as panel:
        for column in range(0, nr, CACHE_LINE // source.start.dtype.itemsize):
            b.prefetch(source.row(k + PREFETCH_ROWS) + panel * nr + column)
        for column in range(0, nr, lanes):
            vector = b.load(source.row(k) + panel * nr + column, lanes)
            b.store(panels.start + k * panels.step_stride + panel * panels.panel_stride + column, vector)
    with b.loop(whole, columns, lanes) as edge, b.loop(0, depth) as k:
        vector = b.load(source.row(k) + edge, lanes, b.first(columns - edge, lanes))
        b.store(panels.column(edge, nr) + k * panels.step_stride, vector)


@outlined
def pack_transposed(
    b: IRBuilder, source: Matrix, panels: Panels, depth: IntValue, columns: IntValue, *, nr: int, taps: int = 1
) -> None:
    """Pack contiguous columns of a vector or more.

    A filter's taps are innermost in its column. A panel gets them tap by tap, as the microkernel reads them, since
    the hardware prefetches no rows that lie far apart.
    """
    dtype = panels.start.dtype
    lanes = b.machine.lanes(dtype)
    with b.loop(0, columns, lanes) as column, b.loop(0, depth, lanes, runs=True) as block:
        k = b.min(block, depth - lanes)  # the last square overlaps the one before it
        starts = [source.start + b.min(column + lane, columns - 1) * source.column_stride for lane in range(lanes)]
        corner = panels.column(column, nr)
        vectors = _load_transposed(b, [start + k for start in starts], dtype)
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


def _load_transposed(b: IRBuilder, rows: list[PointerValue], dtype: torch.dtype) -> Iterator[SSAValue]:
    """Yield the columns of the square whose rows start at these addresses."""
    lanes = len(rows)
    if lanes != 8 or rows[0].dtype != dtype or dtype.itemsize != 4:
        yield from b.transpose([b.load(row, lanes).to(dtype) for row in rows])
        return
    # With AVX2, loads can cross the halves of a vector for free, and shuffles cannot.
    mix = lambda x, y, picks: b.shuffle(x, y, [pick + half for half in (0, 4) for pick in picks])
    for k in (0, 4):
        w, x, y, z = (b.shuffle(b.load(rows[i] + k, 4), b.load(rows[i + 4] + k, 4), range(8)) for i in range(4))
        for picks in ((0, 8, 1, 9), (2, 10, 3, 11)):
            upper, lower = mix(w, x, picks), mix(y, z, picks)
            yield from (mix(upper, lower, (0, 1, 8, 9)), mix(upper, lower, (2, 3, 10, 11)))


@outlined
def _pack_gathered(
    b: IRBuilder, source: Matrix, panels: Panels, depth: IntValue, columns: IntValue, *, nr: int
) -> None:
    with b.loop(0, round_up(columns, b.machine.lanes(panels.start.dtype))) as column, b.loop(0, depth) as k:
        element = b.load(source.at(k, b.min(column, columns - 1)).start)
        b.store(panels.column(column, nr) + k * panels.step_stride, element)


@outlined
def _pack_interleaved(
    b: IRBuilder, source: Matrix, panels: Panels, steps: IntValue, columns: IntValue, *, nr: int, kr: int
) -> None:
    """Zip each `kr` contiguous rows into one row of words."""
    lanes = b.machine.lanes(panels.start.dtype)
    zipped = [lane + half for lane in range(lanes) for half in (0, lanes)]
    with b.loop(0, steps) as k, b.loop(0, columns, lanes) as column:
        rows = [b.load(source.row(kr * k + i) + column, lanes, b.first(columns - column, lanes)) for i in range(kr)]
        target = panels.column(column, nr) + k * panels.step_stride
        while len(rows) > 1:
            rows = [b.shuffle(x, y, zipped).view(word_of(x.dtype, 2)) for x, y in zip(rows[::2], rows[1::2])]
        b.store(target, rows[0])
