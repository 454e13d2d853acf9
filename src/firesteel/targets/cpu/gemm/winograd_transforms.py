"""The arithmetic of Winograd's convolutions with a 3x3 window, on vectors of channels.

Patches of the image and the weights are evaluated, as polynomials, at a few points. The products at those points
are then interpolated to a square of results: 36 products give 4x4 results, and 16 give 2x2.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.targets.cpu.gemm.outlining import Matrix, routine
from firesteel.targets.cpu.gemm.work import each_vector

A, B = 0.625, 1.5  # exact in binary, and they round less than the textbook's 1 and 2
WINDOW = 3

Transform = Callable[..., list[SSAValue]]


class Scheme(NamedTuple):
    roots: tuple[float, ...]  # the points beside 0 and infinity
    against_points: Transform
    interpolated: Transform

    @property
    def side(self) -> int:
        """Of a square of results."""
        return len(self.roots)

    @property
    def patch(self) -> int:
        return self.side + WINDOW - 1

    @property
    def points(self) -> int:
        return self.patch * self.patch

    def at_points(self, g0: SSAValue, g1: SSAValue, g2: SSAValue) -> list[SSAValue]:
        fma = g0.builder.fma
        return [g0, *[fma(g1, root, fma(g2, root * root, g0)) for root in self.roots], g2]


def _against_points(*d: SSAValue) -> list[SSAValue]:
    """For each point, `d` dotted with the coefficients of the polynomial whose roots are the other finite points."""
    fma = d[0].builder.fma
    ends = [fma(d[i], A * A * B * B, fma(d[i + 2], -(A * A + B * B), d[i + 4])) for i in (0, 1)]
    middle = [
        fma(fma(d[1], -other * other, d[3]), sign * p, fma(d[2], -other * other, d[4]))
        for p, other in ((A, B), (B, A))
        for sign in (1, -1)
    ]
    return [ends[0], *middle, ends[1]]


def _interpolated(*m: SSAValue) -> list[SSAValue]:
    """Lagrange's denominators are divided out here, where there are the fewest values."""
    fma = m[0].builder.fma
    over_a, over_b = 1 / (2 * A * A * (A * A - B * B)), 1 / (2 * B * B * (B * B - A * A))
    even, odd = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    results = []
    for power, end in enumerate((m[0] * (1 / (A * A * B * B)), None, None, m[5])):
        at_a, at_b = odd if power % 2 else even
        rest = at_b * (B**power * over_b) if end is None else fma(at_b, B**power * over_b, end)
        results.append(fma(at_a, A**power * over_a, rest))
    return results


FOUR_BY_FOUR = Scheme((A, -A, B, -B), _against_points, _interpolated)
TWO_BY_TWO = Scheme(
    (1.0, -1.0),
    lambda *d: [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]],
    lambda *m: [m[0] + (m[1] + m[2]) * 0.5, m[3] + (m[1] - m[2]) * 0.5],
)


def _both_ways(
    b: IRBuilder,
    transform: Transform,
    size: int,
    load: Callable[[int, IntValue], SSAValue],
    store: Callable[[IntValue, int, SSAValue], None],
) -> None:
    """Apply `transform` down the columns of a square of vectors, and then along its rows."""
    lanes = b.machine.lanes()
    between = Matrix(b.stack(torch.float32, size * size * lanes), size * lanes, lanes)
    with b.loop(0, size) as x:
        transformed = transform(*[load(y, x) for y in range(size)])
        for y, vector in enumerate(transformed):
            b.store(between.at(y, x).start, vector)
    with b.loop(0, len(transformed)) as row:
        for x, vector in enumerate(transform(*[b.load(between.at(row, x).start, lanes) for x in range(size)])):
            store(row, x, vector)


@routine
def transform_weights(
    b: IRBuilder, taps: Matrix, planes: Matrix, depth: IntValue, *, scheme: Scheme, width: int
) -> None:
    """`taps` has a row for each channel and a column for each tap, of `width` filters. `planes` has one panel."""
    lanes = b.machine.lanes()
    with b.loop(0, depth) as k, b.loop(0, width, lanes) as lane:
        window = [b.load(taps.at(k, tap).start + lane, lanes) for tap in range(WINDOW * WINDOW)]
        place = planes.start + (k * width + lane)
        for row in zip(*[scheme.at_points(*window[x::WINDOW]) for x in range(WINDOW)]):
            for vector in scheme.at_points(*row):
                b.store(place, vector)
                place += planes.down


@routine
def transform_patch(
    b: IRBuilder,
    image: Matrix,
    last_row: IntValue,
    last_column: IntValue,
    planes: Matrix,
    depth: IntValue,
    *,
    scheme: Scheme,
) -> None:
    """A patch that overhangs the image repeats its edge, which only changes results that lie outside too."""
    lanes = b.machine.lanes()

    def transform(k: IntValue, mask: SSAValue | None) -> None:
        def load(y: int, x: IntValue) -> SSAValue:
            return b.load(image.at(b.min(last_row, y), b.min(last_column, x)).start + k, lanes, mask)

        def store(y: IntValue, x: int, vector: SSAValue) -> None:
            place: PointerValue = planes.row(y * scheme.patch + x) + k
            b.prefetch(place + 32)  # stores that miss would wait for one another
            b.store(place, vector)

        _both_ways(b, scheme.against_points, scheme.patch, load, store)

    each_vector(b, depth, depth, lanes, transform)


@routine
def interpolate_patch(b: IRBuilder, planes: Matrix, results: Matrix, columns: IntValue, *, scheme: Scheme) -> None:
    lanes = b.machine.lanes()
    with b.loop(0, columns, lanes) as column:
        load = lambda y, x: b.load(planes.row(y * scheme.patch + x) + column, lanes)
        store = lambda y, x, vector: b.store(results.row(y * scheme.side + x) + column, vector)
        _both_ways(b, scheme.interpolated, scheme.patch, load, store)
