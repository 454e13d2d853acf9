"""The register tile, which does the arithmetic of every product that is bound by arithmetic.

A tile keeps a few rows of a few vectors in registers. Each step loads one row of a panel of the right operand, and
multiplies it by one broadcast element of each row of the left operand, which is read where it lies.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch

from firesteel.targets.cpu.builder import Builder
from firesteel.targets.cpu.machine import Machine
from firesteel.targets.cpu.products.routine import Matrix, ceil_div, routine
from firesteel.targets.cpu.values import Index, Pointer, Value

TALLEST = 8  # each row of a tile takes a general register
STRIP = 24  # a multiple of every full tile's height


class Shape(NamedTuple):
    vectors: int
    heights: tuple[int, ...]  # tallest first


class Tiling(NamedTuple):
    """The tiles that cover one product, widest first."""

    lanes: int
    shapes: tuple[Shape, ...]

    @property
    def width(self) -> int:
        return self.shapes[0].vectors * self.lanes

    @property
    def height(self) -> int:
        return self.shapes[0].heights[0]


class Panels(NamedTuple):
    """The right operand, cut into columns as wide as a tile and padded to whole vectors."""

    start: Pointer
    step: Index  # from one term of the sum to the next
    apart: Index  # from one panel to the next


class Windows(NamedTuple):
    """How a convolution reads: its rows are not evenly spaced, and its sum has a segment for each tap."""

    rows: Pointer  # the offset of each row in the left operand
    segments: Pointer  # the offset of each segment in a row
    taps: Index
    apart: Index  # from one segment to the next in a panel


class Ahead(NamedTuple):
    """Memory to ask for while the tiles compute: one address in each step. Strides count bytes."""

    start: Pointer
    step: Index = 0
    advance: Index = 0  # from one tile to the next


def tiling_for(machine: Machine, dtype: torch.dtype, rows: object, columns: object, vectors: int = 0) -> Tiling:
    """The fewest tiles that waste little on these sizes, which are unknown unless ints. Each costs compile time."""
    lanes = machine.lanes(dtype)
    widest = vectors or machine.registers // 8
    edges = list(range(widest - 1, 0, -1))
    if isinstance(columns, int):
        needed = ceil_div(columns, lanes)
        widest = min(widest, needed)
        edges = [needed % widest] if needed % widest else []
    height = TALLEST if (TALLEST + 1) * widest < machine.registers else 6
    heights = _heights(rows, height)
    return Tiling(lanes, (Shape(widest, heights), *[Shape(edge, heights[:1]) for edge in edges]))


def _heights(rows: object, full: int) -> tuple[int, ...]:
    """Tiles of `full` and `full - 1` rows cover all but the smallest counts exactly, and both run at full speed."""
    if not isinstance(rows, int):
        return full, full - 1, 2
    if rows < STRIP:
        full = ceil_div(rows, ceil_div(rows, full))
    if rows % full == 0:
        return (full,)
    return full, full - 1 if rows >= (full - 1) * (-rows % full) else rows % full


@routine
def multiply(
    b: Builder,
    left: Matrix,
    right: Panels,
    out: Matrix,
    rows: Index,
    columns: Index,
    depth: Index,
    accumulate: Value | bool,
    ahead: Ahead,
    windows: Windows | None,
    *,
    tiling: Tiling,
) -> None:
    """`out = left @ right`, or `out +=`. It writes whole tiles, so `out` needs room to the next tile's edge."""
    asked = b.variable(0)

    def down_a_panel(panel: Panels, column: Index, shape: Shape) -> None:
        done = b.variable(0)
        with b.repeat_while(lambda: done.value < rows):
            row, wish = done.value, ahead._replace(start=ahead.start + asked.value)
            source = left if windows else left.at(row)
            these = windows and windows._replace(rows=windows.rows + row)

            def run(height: int) -> None:
                arguments = source, panel, out.at(row, column), rows - row, depth, accumulate, wish, these
                _tile(b, *arguments, height=height, vectors=shape.vectors)
                done.value = row + height

            _choose(b, [(_suits(h, shape.heights[0], rows - row), partial(run, h)) for h in reversed(shape.heights)])
            asked.value += ahead.advance

    with b.loop(0, columns, tiling.width) as column:
        panel = right._replace(start=right.start + column // tiling.width * right.apart)
        fits = [(columns - column <= shape.vectors * tiling.lanes, shape) for shape in reversed(tiling.shapes)]
        _choose(b, [(test, partial(down_a_panel, panel, column, shape)) for test, shape in fits])


def _suits(height: int, full: int, left_over: Value) -> Value:
    short = (full - left_over % full) % full  # how many tiles must be one row short
    if height == full - 1:
        return (left_over <= height) | (short.ne(0) & (left_over >= short * height))
    return left_over <= height


def _choose(b: Builder, cases: list[tuple[Value | bool, partial[None]]]) -> None:
    """Run the first case whose test holds, or else the last one."""
    (test, body), *others = cases
    b.either(test if others else True, body, partial(_choose, b, others))


@routine
def _tile(
    b: Builder,
    left: Matrix,
    panel: Panels,
    out: Matrix,
    rows: Index,
    depth: Index,
    accumulate: Value | bool,
    ahead: Ahead,
    windows: Windows | None,
    *,
    height: int,
    vectors: int,
) -> None:
    dtype = out.start.dtype
    lanes = b.machine.lanes(dtype)
    # Rows past the edge repeat the last one. Their results are never read.
    picks = [b.min(rows - 1, row) if row else 0 for row in range(height)]
    sources = [left.start + b.load(windows.rows + row) if windows else left.row(row) for row in picks]
    totals = [[b.variable(b.value(0.0, dtype, lanes)) for _ in range(vectors)] for _ in range(height)]
    asked = b.variable(0)

    with b.loop(0, windows.taps if windows else 1, runs=True) as segment:
        offset = b.variable(b.load(windows.segments + segment) if windows else 0)
        start = panel.start + (segment * windows.apart if windows else 0)
        with b.loop(0, depth) as k:
            b.prefetch(ahead.start + asked.value, level=2)
            factors = [b.load(start + k * panel.step + vector * lanes, lanes) for vector in range(vectors)]
            here = offset.value
            for source, row_totals in zip(sources, totals):
                element = b.splat(b.load(source + here), lanes)
                for total, factor in zip(row_totals, factors):
                    total.value = multiply_add(element, factor, total.value)
            offset.value = here + left.across
            asked.value += ahead.step

    places = [(out.row(row) + v * lanes, total) for row in range(height) for v, total in enumerate(totals[row])]
    with b.when(accumulate):  # each block of the sum starts from zero, which keeps a long sum accurate
        for place, total in places:
            total.value += b.load(place, lanes)
    for place, total in places:
        b.store(place, total.value)


def multiply_add(x: Value, y: Value, total: Value) -> Value:
    if x.dtype == torch.int32:  # pairs of bfloat16
        return x.builder.dot_bfloat16(total, x.view(torch.bfloat16), y.view(torch.bfloat16))
    return x.builder.fma(x, y, total)
