"""The register tile, which does the arithmetic of every product that is bound by arithmetic.

A tile keeps a few rows of a few vectors in registers. Each step loads one row of a panel of the right operand, and
multiplies it by one broadcast element of each row of the left operand, which is read where it lies.
"""

from __future__ import annotations

import operator
from functools import partial, reduce
from typing import NamedTuple

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.machine import Machine
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.targets.cpu.gemm.outlining import Matrix, ceil_div, fixed, routine
from firesteel.targets.cpu.gemm.prefetch import Ahead, steps_in_a_turn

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

    start: PointerValue
    step: IntValue  # from one term of the sum to the next
    apart: IntValue  # from one panel to the next


class Windows(NamedTuple):
    """How a convolution reads: its rows are not evenly spaced, and its sum has a segment for each tap."""

    rows: PointerValue  # the offset of each row in the left operand
    segments: PointerValue  # the offset of each segment in a row
    taps: IntValue
    apart: IntValue  # from one segment to the next in a panel
    needed: PointerValue | None = None  # for each row, a bit for each segment that is not all padding

    def from_row(self, row: IntValue) -> Windows:
        return self._replace(rows=self.rows + row, needed=None if self.needed is None else self.needed + row)


def tiling_for(machine: Machine, dtype: torch.dtype, rows: object, columns: object, vectors: int = 0) -> Tiling:
    """The fewest tiles that waste little on these sizes, which are unknown unless ints. Each costs compile time."""
    lanes = machine.lanes(dtype)
    widest = vectors or machine.registers // 8
    if not vectors and widest == 2 and rows in (3, 4, 7, 8):  # 4 x 2 sums are too few to hide their latency
        widest = 3
    edges = list(range(widest - 1, 0, -1))
    if isinstance(columns, int):
        needed = ceil_div(columns, lanes)
        widest = min(widest, needed)
        edges = [needed % widest] if needed % widest else []
    height = next(each for each in (TALLEST, 6, 4) if (each + 1) * widest < machine.registers)
    heights = _heights(rows, height)
    return Tiling(lanes, (Shape(widest, heights), *[Shape(edge, heights[:1]) for edge in edges]))


def _heights(rows: object, full: int) -> tuple[int, ...]:
    """Tiles of `full` and `full - 1` rows cover all but the smallest counts exactly, and both run at full speed."""
    if not isinstance(rows, int):
        return (full, full - 1, 2) if full > 4 else (full, 2)
    if rows < STRIP:
        full = ceil_div(rows, ceil_div(rows, full))
    if rows % full == 0:
        return (full,)
    return full, full - 1 if rows >= (full - 1) * (-rows % full) else rows % full


def multiply(
    b: IRBuilder,
    left: Matrix,
    right: Panels,
    out: Matrix,
    rows: IntValue,
    columns: IntValue,
    depth: IntValue,
    accumulate: SSAValue | bool,
    ahead: Ahead,
    tiling: Tiling,
    windows: Windows | None = None,
) -> None:
    """`out = left @ right`, or `out +=`. It writes whole tiles, so `out` needs room to the next tile's edge."""
    _cover(b, *_with_fixed_steps(left, right, out), rows, columns, depth, accumulate, ahead, windows, tiling=tiling)


def _with_fixed_steps(left: Matrix, right: Panels, out: Matrix) -> tuple[Matrix, Panels, Matrix]:
    """They become parts of addresses in the unrolled loop."""
    left, out = (each._replace(across=fixed(each.across)) for each in (left, out))
    return left, right._replace(step=fixed(right.step)), out


@routine
def _cover(
    b: IRBuilder,
    left: Matrix,
    right: Panels,
    out: Matrix,
    rows: IntValue,
    columns: IntValue,
    depth: IntValue,
    accumulate: SSAValue | bool,
    ahead: Ahead,
    windows: Windows | None,
    *,
    tiling: Tiling,
) -> None:
    def down_the_rows(first: IntValue, count: IntValue, shape: Shape) -> None:
        panels, done = right._replace(start=right.start + first * right.apart), b.variable(0)
        with b.repeat_while(lambda: done.value < rows):
            row = done.value
            source, target = left if windows else left.at(row), out.at(row, first * tiling.width)
            these = windows and windows.from_row(row)

            def run(height: int) -> None:
                operands, sizes = _with_fixed_steps(source, panels, target), (rows - row, count, depth)
                _tiles(b, *operands, *sizes, accumulate, ahead, these, height=height, vectors=shape.vectors)
                done.value = row + height

            _choose(b, [(_suits(h, shape.heights[0], rows - row), partial(run, h)) for h in reversed(shape.heights)])

    widest, *edges = tiling.shapes
    whole = b.divide(columns + (tiling.width - 1 - (edges[0].vectors * tiling.lanes if edges else 0)), tiling.width)
    with b.when(whole > 0):
        down_the_rows(0, whole, widest)
    if edges:
        rest = columns - whole * tiling.width
        with b.when(rest > 0):
            _choose(b, [(rest <= e.vectors * tiling.lanes, partial(down_the_rows, whole, 1, e)) for e in edges[::-1]])


def _suits(height: int, full: int, left_over: SSAValue) -> SSAValue:
    short = (full - left_over % full) % full  # how many tiles must be one row short
    if height == full - 1:
        return (left_over <= height) | (short.ne(0) & (left_over >= short * height))
    return left_over <= height


def _choose(b: IRBuilder, cases: list[tuple[SSAValue | bool, partial[None]]]) -> None:
    """Run the first case whose test holds, or else the last one."""
    (test, body), *others = cases
    b.either(test if others else True, body, partial(_choose, b, others))


@routine
def _tiles(
    b: IRBuilder,
    left: Matrix,
    panels: Panels,
    out: Matrix,
    rows: IntValue,
    count: IntValue,
    depth: IntValue,
    accumulate: SSAValue | bool,
    ahead: Ahead,
    windows: Windows | None,
    *,
    height: int,
    vectors: int,
) -> None:
    """`count` tiles side by side. Their rows stay in the nearest cache, and the panels pass through it."""
    dtype, unrolled = out.start.dtype, steps_in_a_turn(b.machine)
    lanes, in_a_load, whole = b.machine.lanes(dtype), b.machine.lanes(panels.start.dtype), depth & -unrolled
    # Rows past the edge repeat the last one. Their results are never read.
    picks = [b.min(rows - 1, row) if row else 0 for row in range(height)]
    sources = [left.start + b.load(windows.rows + row) if windows else left.row(row) for row in picks]
    bits = windows.needed if windows else None
    needed = None if bits is None else reduce(operator.or_, [b.load(bits + row) for row in picks])
    is_needed = lambda segment: needed is None or (needed >> segment & 1).ne(0)

    with b.loop(0, count, runs=True) as tile:
        panel = panels.start + tile * panels.apart
        totals = [[b.variable(b.value(0.0, dtype, lanes)) for _ in range(vectors)] for _ in range(height)]
        first, stride, twin = ahead.take(panel)
        asked = b.variable(first)

        with b.loop(0, windows.taps if windows else 1, runs=True) as segment, b.when(is_needed(segment)):
            offset = b.load(windows.segments + segment) if windows else 0
            start = panel + (segment * windows.apart if windows else 0)

            def steps(k: IntValue, many: int) -> None:
                here = [(source + offset).view(start.dtype) + k * left.across for source in sources]
                terms = start + k * panels.step
                for step in range(many):
                    factors = [b.load(terms + (step * panels.step + v * in_a_load), in_a_load) for v in range(vectors)]
                    for place, row_totals in zip(here, totals):
                        element = b.splat(b.load(place + step * left.across), in_a_load)
                        for total, factor in zip(row_totals, factors):
                            total.value = multiply_add(element, factor, total.value)

            with b.loop(0, whole, unrolled) as k:
                wanted = b.at(asked.value, torch.uint8)
                b.prefetch(wanted, level=2)
                b.prefetch(wanted + twin, level=2)
                asked.value += stride
                steps(k, unrolled)
            with b.loop(whole, depth) as k:
                steps(k, 1)

        corner = out.at(0, tile * (vectors * lanes))
        places = [(corner.row(row) + v * lanes, total) for row in range(height) for v, total in enumerate(totals[row])]
        with b.when(accumulate):  # each block of the sum starts from zero, which keeps a long sum accurate
            for place, total in places:
                total.value += b.load(place, lanes)
        for place, total in places:
            b.store(place, total.value)


def multiply_add(x: SSAValue, y: SSAValue, total: SSAValue) -> SSAValue:
    if x.dtype == torch.int32:  # pairs of bfloat16
        return x.builder.dot_bfloat16(total, x.view(torch.bfloat16), y.view(torch.bfloat16))
    return x.builder.fma(x.view(total.dtype), y.view(total.dtype), total)  # an int64 is a pair of float32
