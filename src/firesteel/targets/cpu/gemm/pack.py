"""Copies a block of the right operand into panels, converting it to the panels' dtype on the way."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.targets.cpu.gemm.microkernel import Panels
from firesteel.targets.cpu.gemm.outlining import Matrix, is_one, routine
from firesteel.targets.cpu.kernel import CACHE_LINE

ROWS_AHEAD = 4  # each row is a short run, on which the hardware would start too late


def pack(b: IRBuilder, source: Matrix, panels: Panels, depth: IntValue, columns: IntValue, width: int) -> None:
    """`source` has `depth` rows. Lanes past its last column are filled with zeros or with that column.

    An integer in a panel holds two elements, of consecutive rows.
    """
    if not panels.start.dtype.is_floating_point:
        if not is_one(source.down):
            return _interleave(b, source, panels, depth // 2, columns, width=width)
        source, depth = as_pairs(source), depth // 2
    arguments = b, source, panels, depth, columns
    gather = partial(_gather, *arguments, width=width)
    if is_one(source.across):
        _copy(*arguments, width=width)
    elif is_one(source.down):
        b.either(depth >= b.machine.lanes(panels.start.dtype), partial(_transpose, *arguments, width=width), gather)
    else:
        gather()


def pack_filters(
    b: IRBuilder, source: Matrix, panels: Panels, depth: IntValue, columns: IntValue, width: int, taps: int
) -> None:
    """Each column is one run of `depth` channels with their taps innermost, and fills a vector at least.

    A panel gets them tap by tap, as tiles go through them: the processor prefetches no rows that lie far apart.
    """
    _transpose(b, source._replace(down=1), panels, depth * taps, columns, width=width, taps=taps)


def as_pairs(matrix: Matrix) -> Matrix:
    """Of a matrix that is contiguous down its columns, which start an even number of elements apart."""
    pair = torch.int32 if matrix.start.dtype == torch.bfloat16 else torch.int64
    return Matrix(matrix.start.view(pair), 1, matrix.across // 2)


def _place(panels: Panels, column: IntValue, width: int) -> PointerValue:
    return panels.start + (column // width * panels.apart + column % width)


@routine
def _copy(b: IRBuilder, source: Matrix, panels: Panels, depth: IntValue, columns: IntValue, *, width: int) -> None:
    lanes = b.machine.lanes(panels.start.dtype)
    whole = columns // width * width
    with b.loop(0, depth) as k, b.loop(0, whole // width) as panel:
        for column in range(0, width, CACHE_LINE // source.start.dtype.itemsize):
            b.prefetch(source.row(k + ROWS_AHEAD) + panel * width + column)
        for column in range(0, width, lanes):
            vector = b.load(source.row(k) + panel * width + column, lanes)
            b.store(panels.start + k * panels.step + panel * panels.apart + column, vector)
    with b.loop(whole, columns, lanes) as edge, b.loop(0, depth) as k:
        vector = b.load(source.row(k) + edge, lanes, b.first(columns - edge, lanes))
        b.store(_place(panels, edge, width) + k * panels.step, vector)


@routine
def _transpose(
    b: IRBuilder, source: Matrix, panels: Panels, depth: IntValue, columns: IntValue, *, width: int, taps: int = 1
) -> None:
    dtype = panels.start.dtype
    lanes = b.machine.lanes(dtype)
    with b.loop(0, columns, lanes) as column, b.loop(0, depth, lanes, runs=True) as block:
        k = b.min(block, depth - lanes)  # the last square overlaps the one before it
        starts = [source.start + b.min(column + lane, columns - 1) * source.across for lane in range(lanes)]
        corner = _place(panels, column, width)
        for vector, row in zip(_square(b, [start + k for start in starts], dtype), _rows(b, k, depth, taps)):
            b.store(corner + row * panels.step, vector)


def _rows(b: IRBuilder, first: IntValue, depth: IntValue, taps: int) -> Iterator[IntValue]:
    """Where the source's rows from `first` on go in a panel."""
    if taps == 1:
        yield from (first + each for each in itertools.count())
    channels = b.divide(depth, taps)
    row = first % taps * channels + b.divide(first, taps)
    while True:
        yield row
        row = b.select(row + channels >= depth, row + (channels + 1 - depth), row + channels)


def _square(b: IRBuilder, rows: list[PointerValue], dtype: torch.dtype) -> Iterator[SSAValue]:
    """The columns of the square whose rows start at these places."""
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


@routine
def _gather(b: IRBuilder, source: Matrix, panels: Panels, depth: IntValue, columns: IntValue, *, width: int) -> None:
    lanes = b.machine.lanes(panels.start.dtype)
    with b.loop(0, (columns + lanes - 1) // lanes * lanes) as column, b.loop(0, depth) as k:
        element = b.load(source.at(k, b.min(column, columns - 1)).start)
        b.store(_place(panels, column, width) + k * panels.step, element)


@routine
def gather_windows(
    b: IRBuilder,
    image: PointerValue,
    by_row: PointerValue,
    by_piece: PointerValue,
    panels: Panels,
    depth: IntValue,
    columns: IntValue,
    *,
    width: int,
    piece: int,
) -> None:
    """Pack a matrix whose rows, and pieces of `piece` contiguous columns, lie at the offsets in two tables."""
    with b.loop(0, columns, width) as column, b.loop(0, depth) as k:
        source, place = image + b.load(by_row + k), _place(panels, column, width) + k * panels.step
        for each in range(width // piece):
            offset = b.load(by_piece + (column // piece + each))
            b.store(place + each * piece, b.load(source + offset, piece))


@routine
def _interleave(
    b: IRBuilder, source: Matrix, panels: Panels, pairs: IntValue, columns: IntValue, *, width: int
) -> None:
    lanes = b.machine.lanes(torch.int32)
    picks = [lane + half for lane in range(lanes) for half in (0, lanes)]
    with b.loop(0, pairs) as k, b.loop(0, columns, lanes) as column:
        upper, lower = (
            b.load(source.row(2 * k + each) + column, lanes, b.first(columns - column, lanes)) for each in (0, 1)
        )
        b.store(_place(panels, column, width) + k * panels.step, b.shuffle(upper, lower, picks).view(torch.int32))
