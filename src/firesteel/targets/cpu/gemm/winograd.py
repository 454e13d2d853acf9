"""Winograd's convolutions F(4x4, 3x3) and F(2x2, 3x3), in float32.

Patches of the image and the filters are evaluated, as polynomials, at a few points. Each point takes an ordinary GEMM
over the channels, and the results are interpolated: 36 multiplications give 4x4 results, and 16 give 2x2.

Pixels beyond a window cancel only up to rounding, and a NaN never does. So it serves only where the user allows it.
Filters that are not constants are transformed in every call, so there is no second copy that could go stale.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch.nn import functional as F

from firesteel.llvm.ir_builder import IRBuilder, fixed, outlined
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.targets.cpu.gemm.blocking import GemmPlan
from firesteel.targets.cpu.gemm.emitter import GemmEmitter, chunks
from firesteel.targets.cpu.gemm.microkernel import MAX_MR, BlockGemm
from firesteel.targets.cpu.gemm.packing import PackedLayout, Panels, pack
from firesteel.targets.cpu.gemm.prefetch import Prefetcher
from firesteel.targets.cpu.gemm.primitives import Matrix, balanced, capped, ceil_div, round_up, static, unravel

# The transforms

WORD = torch.float32  # the transforms are written for it, and the microkernel must read what they give
WINDOW = 3
TAPS = WINDOW * WINDOW
A, B = 0.625, 1.5  # exact in binary, and they round less than the textbook's 1 and 2
STORE_PREFETCH = 32  # elements. Stores that miss would wait for one another

Transform = Callable[..., list[SSAValue]]


class Scheme:
    """The one-dimensional transforms of F(side, 3). `roots` are the points beside 0 and infinity."""

    def __init__(self, roots: tuple[float, ...], input_transform: Transform, output_transform: Transform) -> None:
        self.roots, self.input_transform, self.output_transform = roots, input_transform, output_transform
        self.side = len(roots)
        self.patch = self.side + WINDOW - 1
        self.points = self.patch * self.patch

    def filter_transform(self, g0: SSAValue, g1: SSAValue, g2: SSAValue) -> list[SSAValue]:
        fma = g0.builder.fma
        return [g0, *[fma(g1, root, fma(g2, root * root, g0)) for root in self.roots], g2]


def _f4_input(*d: SSAValue) -> list[SSAValue]:
    """For each point, dot `d` with the coefficients of the polynomial whose roots are the other finite points."""
    fma = d[0].builder.fma
    ends = [fma(d[i], A * A * B * B, fma(d[i + 2], -(A * A + B * B), d[i + 4])) for i in (0, 1)]
    middle = [
        fma(fma(d[1], -other * other, d[3]), sign * p, fma(d[2], -other * other, d[4]))
        for p, other in ((A, B), (B, A))
        for sign in (1, -1)
    ]
    return [ends[0], *middle, ends[1]]


def _f4_output(*m: SSAValue) -> list[SSAValue]:
    """Interpolate. Lagrange's denominators are divided out here, where there are the fewest values."""
    fma = m[0].builder.fma
    over_a, over_b = 1 / (2 * A * A * (A * A - B * B)), 1 / (2 * B * B * (B * B - A * A))
    even, odd = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    results = []
    for power, end in enumerate((m[0] * (1 / (A * A * B * B)), None, None, m[5])):
        at_a, at_b = odd if power % 2 else even
        rest = at_b * (B**power * over_b) if end is None else fma(at_b, B**power * over_b, end)
        results.append(fma(at_a, A**power * over_a, rest))
    return results


F4 = Scheme((A, -A, B, -B), _f4_input, _f4_output)
F2 = Scheme(
    (1.0, -1.0),
    lambda *d: [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]],
    lambda *m: [m[0] + (m[1] + m[2]) * 0.5, m[3] + (m[1] - m[2]) * 0.5],
)


def _transform_2d(
    b: IRBuilder,
    transform: Transform,
    size: int,
    load: Callable[[int, IntValue], SSAValue],
    store: Callable[[IntValue, int, SSAValue], None],
) -> None:
    """Apply `transform` down the columns of a square of vectors, and then along its rows."""
    lanes = b.machine.lanes()
    between = Matrix(b.stack(WORD, size * size * lanes), size * lanes, lanes)
    with b.loop(0, size) as x:
        transformed = transform(*[load(y, x) for y in range(size)])
        for y, vector in enumerate(transformed):
            b.store(between.at(y, x).start, vector)
    with b.loop(0, len(transformed)) as row:
        for x, vector in enumerate(transform(*[b.load(between.at(row, x).start, lanes) for x in range(size)])):
            store(row, x, vector)


@outlined
def _winograd_filters(b: IRBuilder, taps: Matrix, planes: Matrix, depth: IntValue, *, scheme: Scheme, nr: int) -> None:
    """`taps` has a row for each channel and a column for each tap, of `nr` filters. Each plane gets one panel."""
    lanes = b.machine.lanes()
    with b.loop(0, depth) as k, b.loop(0, nr, lanes) as lane:
        window = [b.load(taps.at(k, tap).start + lane, lanes) for tap in range(TAPS)]
        target = planes.start + (k * nr + lane)
        for row in zip(*[scheme.filter_transform(*window[x::WINDOW]) for x in range(WINDOW)]):
            for vector in scheme.filter_transform(*row):
                b.store(target, vector)
                target += planes.row_stride


@outlined
def _winograd_input(
    b: IRBuilder, image: Matrix, last_y: IntValue, last_x: IntValue, planes: Matrix, depth: IntValue, *, scheme: Scheme
) -> None:
    """A patch that overhangs the image repeats its edge, which only changes results that lie outside too."""
    lanes = b.machine.lanes()

    def transform(k: IntValue, mask: SSAValue | None) -> None:
        def store(y: IntValue, x: int, vector: SSAValue) -> None:
            target = planes.row(y * scheme.patch + x) + k
            b.prefetch(target + STORE_PREFETCH)
            b.store(target, vector)

        load = lambda y, x: b.load(image.at(b.min(last_y, y), b.min(last_x, x)).start + k, lanes, mask)
        _transform_2d(b, scheme.input_transform, scheme.patch, load, store)

    b.each_vector(depth, depth, lanes, transform)


@outlined
def _winograd_output(b: IRBuilder, planes: Matrix, results: Matrix, columns: IntValue, *, scheme: Scheme) -> None:
    lanes = b.machine.lanes()
    with b.loop(0, columns, lanes) as column:
        load = lambda y, x: b.load(planes.row(y * scheme.patch + x) + column, lanes)
        store = lambda y, x, vector: b.store(results.row(y * scheme.side + x) + column, vector)
        _transform_2d(b, scheme.output_transform, scheme.patch, load, store)


# The cost model. Its unit is the time of one vector multiply-add.

MIN_CHANNELS = 16
TYPICAL_SIZES = 2, 32, 32  # images, height and width, for those that are symbolic
GEMM_COST = 1.1  # of a multiply-add in these small GEMMs
PATCH_TRANSFORM_COST = 10  # for each point of a vector of channels or of results
# For each vector of weights:
PACKING_COST = 6
FILTER_TRANSFORM_COST = 5
MIN_DIRECT_COST, MIN_PREPACKED_COST, MIN_TRANSFORMED_COST = 12, 14, 8  # however few the rows, which then wait for it


def suits(plan: GemmPlan) -> bool:
    """Whether the window is a dense 3x3 that moves by one pixel over contiguous channels, and Winograd is faster."""
    axes = plan.axes
    if not axes.may_mix or plan.registers.layout.word != WORD or plan.config.blocked_only:
        return False
    channel, down, across = axes.sums
    direct_cost = TAPS * max(_typical_patches(plan, 1) + (0 if plan.is_prepacked else PACKING_COST), MIN_DIRECT_COST)
    return (
        all(tap.extent == WINDOW and tap.left == axis.left for tap, axis in zip((down, across), axes.rows[1:]))
        and down.right == WINDOW * across.right
        and channel.left == 1
        and all(isinstance(axis.extent, int) and axis.extent >= MIN_CHANNELS for axis in (channel, axes.column))
        and min(_cost(plan, F2), _cost(plan, F4)) < direct_cost
    )


def _typical_patches(plan: GemmPlan, side: int) -> int:
    extents = (axis.extent for axis in plan.axes.rows)
    images, *sides = (each if isinstance(each, int) else typical for each, typical in zip(extents, TYPICAL_SIZES))
    return images * math.prod(ceil_div(each, side) for each in sides)


def _cost(plan: GemmPlan, scheme: Scheme) -> float:
    channels, filters = static(plan.axes.sums[0].extent), static(plan.columns)
    each_patch = GEMM_COST + PATCH_TRANSFORM_COST / filters + PATCH_TRANSFORM_COST / channels
    arithmetic = _typical_patches(plan, scheme.side) * each_patch
    if plan.is_prepacked:
        return scheme.points * max(arithmetic, MIN_PREPACKED_COST)
    return scheme.points * (max(arithmetic, MIN_TRANSFORMED_COST) + FILTER_TRANSFORM_COST) + TAPS * PACKING_COST


# The blocking and the loop nest

MAX_TRANSFORMED_BYTES = 10 << 20  # of filters, or of patches, that are transformed all at once
KC, KC_WHOLE, NC_WHOLE = 64, 256, 32
MIN_FITTING_PATCHES, MIN_MC, MAX_MC = 12, 24, 96
NEARBY_L2S = 4  # transformed filters of up to this many times L2 are cheap to fetch again
PLANE_PADDING = 16  # elements, which keep the planes out of one another's cache sets


class WinogradBlocking:
    """Transformed filters lie as `[item, block of filters, block of channels, point]`, each a packed block."""

    def __init__(self, plan: GemmPlan) -> None:
        self.scheme = min((F2, F4), key=lambda each: _cost(plan, each))
        self.channels, filters = static(plan.axes.sums[0].extent), static(plan.columns)
        self.registers = plan.register_blocking(None)
        channel_bytes = self.scheme.points * WORD.itemsize
        fitting = max(plan.machine.l2 // 2 // (channel_bytes * KC), MIN_FITTING_PATCHES)
        size = static(plan.batch) * self.channels * filters * channel_bytes
        is_reused = size <= MAX_TRANSFORMED_BYTES and _typical_patches(plan, self.scheme.side) > 2 * fitting
        # All filters are transformed before any is used, and not each block when it is needed.
        self.is_whole = plan.is_prepacked or is_reused
        self.kc = round_up(balanced(self.channels, KC_WHOLE if self.is_whole else KC), plan.packer.lanes(WORD))
        self.nc = round_up(min(filters, NC_WHOLE) if self.is_whole else 1, self.registers.nr)
        is_nearby = self.is_whole and size <= NEARBY_L2S * plan.machine.l2  # or else more patches must repay the fetch
        affordable = max(MAX_TRANSFORMED_BYTES // (channel_bytes * self.channels), MIN_MC)
        self.mc = min(fitting if is_nearby else 2 * fitting, affordable, MAX_MC)  # patches
        self.plane = self.kc * self.nc + PLANE_PADDING
        self.block = self.scheme.points * self.plane


def prepack(plan: GemmPlan, right: torch.Tensor) -> tuple[torch.Tensor, PackedLayout]:
    blocking = WinogradBlocking(plan)
    layout, kc, nc = blocking.registers.layout, blocking.kc, blocking.nc
    powers = right.new_tensor([[1, 0, 0], *[[1, p, p * p] for p in blocking.scheme.roots], [0, 0, 1]], dtype=WORD)
    taps = right.to(WORD).flatten(2).unflatten(0, (static(plan.batch), -1))
    taps = F.pad(taps, [0, 0, 0, -taps.shape[2] % kc, 0, -taps.shape[1] % nc])
    taps = taps.unflatten(2, (-1, kc)).unflatten(1, (-1, nc // layout.nr, layout.nr))
    taps = taps.permute(0, 1, 4, 6, 2, 5, 3).reshape(-1, TAPS, kc * nc)
    return (torch.kron(powers, powers) @ F.pad(taps, [0, PLANE_PADDING])).flatten(0, 1), layout


class WinogradEmitter(WinogradBlocking):
    def __init__(self, g: GemmEmitter) -> None:
        super().__init__(g.plan)
        self.g, self.k = g, g.k
        images, self.height, self.width = (g.k.index(axis.extent) for axis in g.axes.rows)
        self.grid = [images, ceil_div(self.height, self.scheme.side), ceil_div(self.width, self.scheme.side)]

    def emit(self) -> None:
        g, k = self.g, self.k
        if g.packed or not self.is_whole:
            return self._convolve(g.right if g.packed else None)
        counts = [static(g.batch), ceil_div(static(g.columns), self.nc), ceil_div(self.channels, self.kc)]
        whole = k.shared(g.dtype, math.prod(counts) * self.block)
        k.in_phases(lambda: self._transform_all_filters(counts, whole), lambda: self._convolve(whole))

    def _convolve(self, whole: PointerValue | None) -> None:
        """`whole` has the filters, if they have all been transformed."""
        g, k, kc, nc, points, registers = self.g, self.k, self.kc, self.nc, self.scheme.points, self.registers
        channel_blocks, filter_blocks = ceil_div(self.channels, kc), ceil_div(g.columns, nc)
        patches = self.grid[0] * self.grid[1] * self.grid[2]
        partitions = k.max(ceil_div(patches, self.mc), 1)
        held_rows = capped(patches, self.mc) + MAX_MR
        inputs = g.scratch(channel_blocks * points, held_rows * kc + PLANE_PADDING)
        sums = g.scratch(points, held_rows * nc + PLANE_PADDING)

        prefetcher = Prefetcher.idle(k)
        job_in_inputs = k.variable(-1)
        with chunks(k, g.batch * partitions, g.columns, nc, nc, steal=nc) as (job, column, columns, _):
            item, partition = unravel(job, [g.batch, partitions])
            top = partition * patches // partitions
            rows = (partition + 1) * patches // partitions - top
            with k.when(job_in_inputs.value.ne(job)):
                self._transform_inputs(item, top, rows, inputs)
                job_in_inputs.value = job
            tiles = points * ceil_div(rows, registers.mr) * ceil_div(columns, registers.tile_columns)
            with k.loop(0, channel_blocks) as level:
                first = level * kc
                depth = k.min(self.channels - first, kc)
                if whole is not None:
                    filters = whole + ((item * filter_blocks + column // nc) * channel_blocks + level) * self.block
                    prefetcher.span(filters + 2 * self.plane, self.block, tiles, depth)
                else:
                    filters = k.private(g.dtype, self.block)
                    following = self._filters(item).at(0, column + columns)
                    self._transform_filters(item, column, first, filters)
                    wanted = k.min(g.columns - column - columns, columns) * TAPS
                    prefetcher.span(following.start + first * wanted, depth * wanted, tiles, depth)
                with k.loop(0, points) as point:
                    panels = Panels(filters + point * self.plane, registers.nr, kc * registers.nr)
                    left = Matrix(inputs.row(level * points + point), kc)
                    out = Matrix(sums.row(point), nc)
                    BlockGemm(left, panels, out, rows, columns, depth, level > 0, prefetcher).emit(k, registers)
            self._transform_outputs(item, top, rows, sums, column, columns)

    def _filters(self, item: IntValue) -> Matrix:
        """The filters as they are given, with a row for each channel."""
        g = self.g
        strides = [self.k.index(axis.right) for axis in (g.axes.sums[0], g.axes.column)]
        return Matrix(g.right + g.offset(item, g.axes.batch, "right"), *strides)

    def _transform_all_filters(self, counts: list[int], whole: PointerValue) -> None:
        k = self.k
        with k.loop(*k.share(math.prod(counts))) as each:
            item, filter_block, level = unravel(each, counts)
            self._transform_filters(item, filter_block * self.nc, level * self.kc, whole + each * self.block)

    def _transform_filters(self, item: IntValue, column: IntValue, first: IntValue, target: PointerValue) -> None:
        g, k, layout, nr = self.g, self.k, self.registers.layout, self.registers.nr
        channel, _, tap = g.axes.sums
        depth = k.min(self.channels - first, self.kc)
        raw = Panels(k.private(g.dtype, self.kc * TAPS * nr), nr, 0)
        with k.loop(column, k.min(column + self.nc, g.columns), nr) as start:
            source = self._filters(item).at(first, start)
            columns = k.min(g.columns - start, nr)
            if channel.right == TAPS * tap.right:
                pack(k, layout, source._replace(row_stride=k.index(tap.right)), raw, depth * TAPS, columns)
            else:
                with k.loop(0, TAPS) as each:
                    part = Panels(raw.start + each * nr, TAPS * nr, 0)
                    one_tap = source._replace(start=source.start + each * k.index(tap.right))
                    pack(k, layout, one_tap, part, depth, columns)
            planes = Matrix(target + (start - column) * self.kc, fixed(self.plane))
            taps = Matrix(raw.start, fixed(TAPS * nr), fixed(nr))
            _winograd_filters(k, taps, planes, depth, scheme=self.scheme, nr=nr)

    def _corner(self, patch: IntValue) -> tuple[IntValue, IntValue, IntValue]:
        image, y, x = unravel(patch, self.grid)
        return image, y * self.scheme.side, x * self.scheme.side

    def _transform_inputs(self, item: IntValue, top: IntValue, rows: IntValue, inputs: Matrix) -> None:
        g, k = self.g, self.k
        images = g.left + g.offset(item, g.axes.batch, "left")
        image_stride, *strides = (k.index(axis.left) for axis in g.axes.rows)
        with k.loop(0, rows) as row, k.loop(0, self.channels, self.kc) as first:
            image, y, x = self._corner(top + row)
            patch = Matrix(images + (image * image_stride + first), *strides).at(y, x)
            planes = inputs.at(first // self.kc * self.scheme.points, row * self.kc)
            depth = k.min(self.channels - first, self.kc)
            _winograd_input(k, patch, self.height + 1 - y, self.width + 1 - x, planes, depth, scheme=self.scheme)

    def _transform_outputs(
        self, item: IntValue, top: IntValue, rows: IntValue, sums: Matrix, column: IntValue, columns: IntValue
    ) -> None:
        k, side = self.k, self.scheme.side
        results = self.g.scratch(side * side, self.nc)
        with k.loop(0, rows) as row:
            image, y, x = self._corner(top + row)
            _winograd_output(k, sums.at(0, row * self.nc), results, columns, scheme=self.scheme)
            with k.loop(0, k.min(self.height - y, side), runs=True) as dy:
                with k.loop(0, k.min(self.width - x, side), runs=True) as dx:
                    self.g.finish_row(item, results.row(dy * side + dx), [image, y + dy, x + dx], column, columns)
