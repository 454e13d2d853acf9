"""Depthwise convolutions, those with groups of a few channels, and their filters' gradients. Vectors are channels.

A vector of channels is one cache line of each pixel, so a line of a wide image does not fit in L1. The loops therefore
take one vector through a whole *patch* of pixels before the next vector, and what the windows share is loaded once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from firesteel.llvm.ir_builder import IRBuilder, fixed, outlined
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue, may_be_ragged
from firesteel.loops.ir import Band
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import Axis
from firesteel.targets.cpu.gemm.blocking import GemmPlan, points
from firesteel.targets.cpu.gemm.emitter import GemmEmitter, chunks
from firesteel.targets.cpu.gemm.primitives import Matrix, balanced, capped, ceil_div, static, unravel
from firesteel.targets.cpu.kernel import CACHE_LINE

DEPTHWISE_COST = 4  # of a multiply-add, against one in the microkernel
UNROLLED_TAPS = 7  # along a line. Their weights stay in registers
MIN_PATCH_LINES = 2
PREFETCHED_STRIDES = 1, 2
SYMBOLIC_PATCH_WIDTH = 7
MIN_PACKED_TAPS = 16  # a smaller window's lines stay in L1 even if the pixels' stride leaves them few of its sets
GRADIENT_VECTORS = 2  # of channels, in one job
GRADIENT_LINES, GRADIENT_PIXELS = 8, 8  # summed in registers, and unrolled


class Windows(NamedTuple):
    """One vector of channels of an image, as the windows of a patch read it."""

    start: PointerValue
    line_stride: IntValue  # from one line of windows to the next
    pixel_stride: IntValue
    tap_stride: IntValue  # along a line
    offsets: PointerValue  # of each line of taps

    def specialized(self) -> Windows:
        return self._replace(pixel_stride=fixed(self.pixel_stride), tap_stride=fixed(self.tap_stride))

    def shared_loads(self, pixels: int, taps: int) -> list[tuple[IntValue, list[tuple[int, int]]]]:
        """Each offset along a line that some windows read, with the pixels and taps that read it."""
        pairs = list(itertools.product(range(pixels), range(taps)))
        offset = lambda pair: pair[0] * self.pixel_stride + pair[1] * self.tap_stride
        if not (isinstance(self.pixel_stride, int) and isinstance(self.tap_stride, int)):
            return [(offset(pair), [pair]) for pair in pairs]
        return [(at, list(readers)) for at, readers in itertools.groupby(sorted(pairs, key=offset), offset)]


def suits(plan: GemmPlan) -> bool:
    return plan.axes.column.left != 0


def emit(g: GemmEmitter) -> None:
    k, patches = g.k, PatchEmitter(g, reads_memory=True)
    *images, lines, _ = g.axes.rows
    counts = [k.index(points(images)), patches.pieces]
    with chunks(k, counts[0] * counts[1], k.index(lines.extent), 1, None, steal=patches.height) as (job, top, count, _):
        image, piece = unravel(job, counts)
        start = g.left + (g.offset(image, images, "left") + top * k.index(lines.left))
        patches.emit(start, g.coordinates(image, images), top, count, piece)


class PatchEmitter:
    """Emits the convolution of a band of lines. For a 1-d convolution, those are the signals of its batch."""

    def __init__(self, g: GemmEmitter, *, reads_memory: bool) -> None:
        """Unless it `reads_memory`, the band is known to be in the cache."""
        self.g, self.k, self._reads_memory = g, g.k, reads_memory
        *_, self.lines, self.line = g.axes.rows
        self.group, *self.taps, self.along = g.axes.sums
        self.group_size = static(self.group.extent)
        if self.group_size == 1:
            g.k.work *= DEPTHWISE_COST
        self.lanes = max(g.lanes, self.group_size)
        self.length = g.k.index(self.line.extent)
        widest = g.k.machine.registers // 2
        self.width = balanced(self.length, widest) if isinstance(self.length, int) else SYMBOLIC_PATCH_WIDTH
        self.height = max(static(self.taps[0].extent) - 1, MIN_PATCH_LINES) if self._packs else MIN_PATCH_LINES
        # Threads share the lines of an image. A 1-d signal has none, so they share pieces of its length.
        self.pieces = 1 if self.taps else ceil_div(self.length, self.width)
        self.sums = g.scratch(self.height, self.width * self.lanes)

    @property
    def _packs(self) -> bool:
        """Whether the window is large, 2-d, and moves by one tap at a time."""
        moves_by_taps = [axis.left for axis in (*self.taps, self.along)] == [self.lines.left, self.line.left]
        return moves_by_taps and static(points([*self.taps, self.along])) >= MIN_PACKED_TAPS

    def emit(
        self, start: PointerValue, image: Sequence[IntValue], top: IntValue, lines: IntValue, piece: IntValue = 0
    ) -> None:
        """`start` is the first window of the band, which begins at line `top` of the result."""
        g, k = self.g, self.k
        down, across, along = (k.index(axis.left) for axis in (self.lines, self.line, self.along))
        band = Windows(start, down, across, along, g.offset_table(self.taps, "left"))
        stop = self.length if self.taps else (piece + 1) * self.width
        with k.loop(0, lines, self.height, runs=True) as y, k.loop(piece * self.width, stop, self.width) as x:
            windows = band._replace(start=start + y * band.line_stride)
            with k.loop(0, g.columns, self.lanes) as column:
                self._emit_patch(windows, image, top + y, k.min(lines - y, self.height), x, column)

    def _emit_patch(
        self, band: Windows, image: Sequence[IntValue], top: IntValue, lines: IntValue, x: IntValue, column: IntValue
    ) -> None:
        g, k = self.g, self.k
        first = k.max(k.min(x, self.length - self.width), 0)  # the last patch overlaps the one before it
        mask = self._mask(column)
        weights = self._packed_weights(column, mask)

        def convolve(at: IntValue, pixels: int) -> None:
            windows = band._replace(start=band.start + (at * band.pixel_stride + column))
            columns = None if mask is None else g.columns - column
            if self._packs:
                windows, columns = self._packed(windows, lines, pixels, mask), None
            out = self.sums.at(0, (at - first) * self.lanes)
            arguments = windows.specialized(), weights, out, lines, static(points(self.taps)), columns
            _convolve(k, *arguments, pixels=pixels, along=static(self.along.extent), group_size=self.group_size)

        def one_by_one() -> None:
            with k.loop(0, self.length) as at:
                convolve(at, 1)

        k.either(self.length >= self.width, partial(convolve, first, self.width), one_by_one)
        with k.loop(0, lines, runs=True) as line:
            streams = self._next_patch(band.start + line * band.line_stride, image, top + line, x + self.width)
            with k.loop(x, k.min(x + self.width, self.length), runs=True) as at:
                for start, stride in streams:  # each vector of this patch prefetches its share, in order
                    share = start + (column * self.width + (at - x) * self.lanes) * stride
                    for offset in range(0, stride * self.lanes, CACHE_LINE // start.dtype.itemsize):
                        k.prefetch(share + offset, level=2)
                total = k.load(self.sums.row(line) + (at - first) * self.lanes, self.lanes)
                g.finish_vector(0, [*image, top + line, at], column, total, mask)

    def _next_patch(
        self, start: PointerValue, image: Sequence[IntValue], line: IntValue, x: IntValue
    ) -> list[tuple[PointerValue, int]]:
        """What a line of the next patch is first to touch: where each piece starts, and its pixels for each window.

        Hardware does not prefetch it, since a patch goes through it in strides.
        """
        g, k = self.g, self.k
        down = k.pick(x >= self.length, self.height, 0)
        x = k.pick(x >= self.length, 0, x)
        out = g.epilogue.destination(g.indices(0, [*image, line + down, x], 0))
        streams = [(out, 1)] if out and g.is_streamed(g.plan.columns) else []
        stride = ix.divide_exactly(self.line.left, g.plan.columns)
        if self._reads_memory and stride in PREFETCHED_STRIDES and g.is_streamed(g.plan.columns * stride):
            last = sum(axis.left * (axis.extent - 1) for axis in self.taps)
            start += down * k.index(self.lines.left) + x * k.index(self.line.left)
            lines = [last - each * axis.left for axis in self.taps[-1:] for each in range(static(stride))] or [0]
            streams += [(start + k.index(each), static(stride)) for each in lines]
        return streams

    def _mask(self, column: IntValue) -> SSAValue | None:
        columns = self.g.columns
        return self.k.first(columns - column, self.lanes) if may_be_ragged(columns, self.lanes) else None

    def _packed_weights(self, column: IntValue, mask: SSAValue | None) -> PointerValue:
        """As `[line of taps, channel of the group, tap, lane]`."""
        g, k = self.g, self.k
        axes = *self.taps, self.group, self.along
        count, offsets = static(points(axes)), g.offset_table(axes, "right")
        packed = k.private(g.dtype, count * self.lanes)
        with k.loop(0, count) as tap:
            k.store(packed + tap * self.lanes, k.load(g.right + (k.load(offsets + tap) + column), self.lanes, mask))
        return packed

    def _packed(self, windows: Windows, lines: IntValue, pixels: int, mask: SSAValue | None) -> Windows:
        """Copy what a patch reads to consecutive cache lines."""
        k, lanes, high = self.k, self.lanes, static(self.taps[0].extent)
        wide = pixels + static(self.along.extent) - 1
        packed = self.g.scratch(self.height + high - 1, wide * lanes)
        with k.loop(0, lines + (high - 1), runs=True) as line, k.loop(0, wide) as x:
            source = windows.start + (line * windows.line_stride + x * windows.pixel_stride)
            k.store(packed.row(line) + x * lanes, k.load(source, lanes, mask))
        offsets = k.table([tap * wide * lanes for tap in range(high)], torch.int64)
        return Windows(packed.start, packed.row_stride, lanes, lanes, offsets)


@outlined
def _convolve(
    b: IRBuilder,
    image: Windows,
    weights: PointerValue,
    out: Matrix,
    lines: IntValue,
    tap_lines: IntValue,
    columns: IntValue | None,
    *,
    pixels: int,
    along: int,
    group_size: int,
) -> None:
    """Convolve a patch for one vector of channels, of which only `columns` may be read if that is given."""
    dtype = out.start.dtype
    lanes = max(b.machine.lanes(dtype), group_size)
    mask = None if columns is None else b.first(columns, lanes)

    def add_taps(source: PointerValue, factors: PointerValue, taps: int) -> None:
        for member in range(group_size):
            loaded = [b.load(factors + (member * along + x) * lanes, lanes) for x in range(taps)]
            picks = [lane - lane % group_size + member for lane in range(lanes)]
            for offset, readers in image.shared_loads(pixels, taps):
                element = b.load(source + offset, lanes, mask)
                element = b.shuffle(element, element, picks) if group_size > 1 else element
                for pixel, x in readers:
                    totals[pixel].value = b.fma(element, loaded[x], totals[pixel].value)

    with b.loop(0, lines, runs=True) as line:
        totals = [b.variable(b.value(0, dtype, lanes)) for _ in range(pixels)]
        with b.loop(0, tap_lines, runs=True) as tap:
            source = image.start + (line * image.line_stride + b.load(image.offsets + tap))
            factors = weights + tap * (group_size * along * lanes)
            for first, stop, taps in _unrolled(along):
                with b.loop(first, stop, taps) as x:
                    add_taps(source + x * image.tap_stride, factors + x * lanes, taps)
        for pixel, total in enumerate(totals):
            b.store(out.row(line) + pixel * lanes, total.value)


def _unrolled(taps: int) -> list[tuple[int, int, int]]:
    """Cut a line of taps into ranges, each with the step in which it is taken."""
    step = balanced(taps, UNROLLED_TAPS)
    whole = taps // step * step
    return [(0, whole, step), *[(whole, taps, taps - whole)] * (whole < taps)]


def emit_banded(
    g: GemmEmitter, band: Band, produce: Callable[[IntValue, IntValue, IntValue, PointerValue], None]
) -> None:
    """Convolve an image that is made band by band, in scratch. The lines that two bands share are moved up.

    `produce(image, line, lines, origin)` makes some lines of the interior, as if the padded images lay at `origin`.
    """
    k, patches = g.k, PatchEmitter(g, reads_memory=False)
    images, lines, _ = g.axes.rows
    pitch, (rows, pixels), channels = band.pitch, band.interior, static(g.columns)
    scratch = g.scratch(band.lines + band.halo, pitch)
    padding = k.value(band.fill, g.dtype)

    def make(image: IntValue, first: IntValue, stop: IntValue, place: IntValue) -> None:
        """Put the lines from `first` to `stop` of the padded image at a place in the scratch."""
        with k.loop(first, stop, runs=True) as line:
            target = scratch.row(place + (line - first))
            is_inside = (k.value(line) >= rows.start) & (k.value(line) < rows.stop)
            _fill(k, target, k.select(is_inside, pixels.start * channels, pixels.stop * channels), padding)
            _fill(k, target + pixels.stop * channels, pitch - pixels.stop * channels, padding)
        low, high = k.max(first, rows.start), k.min(stop, rows.stop)
        with k.when(k.value(high - low) > 0):
            origin = scratch.row(place - first) + -(image * k.index(images.left))
            produce(image, low - rows.start, high - low, origin)

    height = band.lines // band.stride
    with chunks(k, k.index(images.extent), k.index(lines.extent), 1, None, steal=2 * height) as (image, top, count, _):
        with k.alone(), k.loop(top, top + count, height, runs=True) as y:
            here = k.min(top + count - y, height)
            kept = k.select(k.value(y) > top, band.halo, 0)
            with k.loop(0, kept) as line:
                _copy(k, scratch.row(line), scratch.row(band.lines + line), pitch)
            make(image, y * band.stride + kept, (y + here) * band.stride + band.halo, kept)
            patches.emit(scratch.start, [image], y, here)


@outlined
def _fill(b: IRBuilder, target: PointerValue, count: IntValue, value: SSAValue) -> None:
    lanes = b.machine.lanes(target.dtype)
    with b.when(b.value(count) > 0):
        b.each_vector(count, count, lanes, lambda at, mask: b.store(target + at, b.splat(value, lanes), mask))


@outlined
def _copy(b: IRBuilder, target: PointerValue, source: PointerValue, count: IntValue) -> None:
    lanes = b.machine.lanes(target.dtype)
    b.each_vector(count, count, lanes, lambda at, mask: b.store(target + at, b.load(source + at, lanes, mask), mask))


def suits_gradient(plan: GemmPlan) -> bool:
    return plan.axes.im2col is not None and plan.rows == plan.axes.im2col[1][-1].extent == 1


def emit_gradient(g: GemmEmitter) -> None:
    """A job sums one split-K part for a few vectors of channels, with a line of taps in registers at a time."""
    k, lanes = g.k, g.lanes
    assert g.axes.im2col is not None
    (*images, lines, line), (*taps, along, _) = g.axes.im2col
    parts, groups = g.axes.batch
    k.work *= DEPTHWISE_COST
    channels, height, length = (k.index(axis.extent) for axis in (groups, lines, line))
    pitch, width = k.index(g.axes.sums[0].left), capped(channels, GRADIENT_VECTORS * lanes)
    blocks, count = ceil_div(channels, width), static(g.columns)
    sums = g.scratch(GRADIENT_VECTORS, count * lanes)
    down, across, by_tap = (k.index(axis.right) for axis in (lines, line, along))
    image = Windows(g.right, down, across, by_tap, g.offset_table(taps, "right"))

    def sum_lines(part: IntValue, number: IntValue, top: IntValue, column: IntValue, out: PointerValue) -> None:
        at = lambda axes, side: g.offset(part, [parts], side) + g.offset(number, axes, side)
        dense = [Axis(points(images), line.extent * lines.extent * g.axes.sums[0].left, 0)]
        gradient = Matrix(g.left + (at(dense, "left") + column), length * pitch, fixed(pitch)).at(top)
        windows = image._replace(start=g.right + (at(images, "right") + top * image.line_stride + column))
        columns = channels - column if may_be_ragged(channels, lanes) else None
        sizes = k.min(height - top, GRADIENT_LINES), length, static(points(taps)), columns
        _correlate(k, windows.specialized(), gradient, out, *sizes, along=static(along.extent))

    with k.tasks(k.index(parts.extent) * blocks) as job:
        part, block = unravel(job, [k.index(parts.extent), blocks])
        first = block * width
        vectors = ceil_div(k.min(channels - first, width), lanes)
        with k.loop(0, GRADIENT_VECTORS * count) as each:
            k.store(sums.start + each * lanes, k.value(0, g.dtype, lanes))
        with k.loop(0, k.index(points(images))) as number, k.loop(0, height, GRADIENT_LINES) as top:
            with k.loop(0, vectors, runs=True) as vector:
                sum_lines(part, number, top, first + vector * lanes, sums.row(vector))
        with k.loop(0, vectors, runs=True) as vector, k.loop(0, count) as tap:
            column = first + vector * lanes
            total = k.load(sums.row(vector) + tap * lanes, lanes)
            g.epilogue.emit([part, column, 0, tap], total, k.first(channels - column, lanes), groups.result)


@outlined
def _correlate(
    b: IRBuilder,
    image: Windows,
    gradient: Matrix,
    sums: PointerValue,
    lines: IntValue,
    length: IntValue,
    tap_lines: IntValue,
    columns: IntValue | None,
    *,
    along: int,
) -> None:
    """Add to each tap's vector of `sums` the products of some lines of a gradient with the pixels under that tap."""
    lanes = b.machine.lanes(sums.dtype)
    mask = None if columns is None else b.first(columns, lanes)
    unroll = GRADIENT_PIXELS * b.machine.registers // 32

    def add_taps(source: PointerValue, out: PointerValue, taps: int) -> None:
        chains = min(max(b.machine.registers // 3 // taps, 1), unroll)  # enough sums to hide their latency
        totals = [[b.variable(b.value(0, sums.dtype, lanes)) for _ in range(chains)] for _ in range(taps)]

        def add_pixels(line: IntValue, x: IntValue, pixels: int) -> None:
            factors = [b.load(gradient.at(line, x).at(0, pixel).start, lanes, mask) for pixel in range(pixels)]
            start = source + (line * image.line_stride + x * image.pixel_stride)
            for offset, readers in image.shared_loads(pixels, taps):
                element = b.load(start + offset, lanes, mask)
                for pixel, tap in readers:
                    total = totals[tap][pixel % chains]
                    total.value = b.fma(element, factors[pixel], total.value)

        with b.loop(0, lines, runs=True) as line:
            with b.loop(0, length & -unroll, unroll) as x:
                add_pixels(line, x, unroll)
            with b.loop(length & -unroll, length) as x:
                add_pixels(line, x, 1)
        for tap, (total, *others) in enumerate(totals):
            added = sum((each.value for each in others), total.value)
            b.store(out + tap * lanes, b.load(out + tap * lanes, lanes) + added)

    with b.loop(0, tap_lines, runs=True) as tap:
        source = image.start + b.load(image.offsets + tap)
        for first, stop, taps in _unrolled(along):
            with b.loop(first, stop, taps) as x:
                add_taps(source + x * image.tap_stride, sums + (tap * along + x) * lanes, taps)
