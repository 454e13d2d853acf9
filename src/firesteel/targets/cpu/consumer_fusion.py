"""Fuses a norm or a pooling with the contraction before it, so that the intermediate never leaves the cache.

Such a consumer needs several results at once, so it cannot be an epilogue. But each iteration of its outer loop reads
only a few *lines* of them: slices along one axis, such as the rows of an image. So a thread can compute a tile of lines
and consume it at once, as with Halide's `compute_at`. All sizes must be static.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import Convolution, GemmLike, Matmul, QuantizedMatmul
from firesteel.targets.cpu.gemm.primitives import static
from firesteel.targets.cpu.gemm.winograd import F4

PACKING_ROWS = 3  # a tile that also packs the weights needs this many times the rows
LOOKAHEAD = 3  # steps after a contraction, among which its consumer is looked for


class TileBudget(NamedTuple):
    max_bytes: int = 384 << 10  # and as many again for the weights, which each tile reads
    min_rows: int = 96  # of the GEMM
    min_per_thread: int = 4
    max_overlap: float = 0.08  # the share of lines that two tiles both compute, where windows overlap


class Lines(NamedTuple):
    """The intermediate, as `images` times `height` lines along an axis of the contraction's result."""

    axis: int
    images: int
    height: int
    size: int  # elements in a line
    rows: int  # rows of the GEMM in a line


class Footprint(NamedTuple):
    """Unit `u` of a consumer's outer loop reads the lines from `u * step + first` to `u * step + last`."""

    has_image_loop: bool  # then the first loop counts images, and the units are the second's
    units: int  # in an image
    iterations: int  # in a unit
    step: int
    first: int
    last: int

    def lines(self, units: int) -> int:
        """The number of lines that so many consecutive units read."""
        return (units - 1) * self.step + self.last - self.first + 1


def fuse_consumers(steps: Sequence[ir.ProgramStep], budget: TileBudget, threads: int) -> list[ir.ProgramStep]:
    """Move each contraction that can take a consumer down to that consumer's place."""
    mentions = Counter(buffer.name for step in steps for buffer in (*analysis.reads(step), *analysis.writes(step)))
    fused: list[ir.ProgramStep | None] = list(steps)
    for position, step in enumerate(steps):
        if not (isinstance(step, ir.Contract) and isinstance(step.contraction, Matmul | QuantizedMatmul | Convolution)):
            continue
        if step.consumer or any(step.operands[2:]):  # a tile moves only along the left operand
            continue
        intermediate = analysis.writes(step)[0]
        if intermediate.storage is not ir.Storage.ARENA or mentions[intermediate.name] != 2:
            continue
        operands = analysis.reads(step)
        for later in range(position + 1, min(position + 1 + LOOKAHEAD, len(steps))):
            launch = fused[later]
            if not isinstance(launch, ir.Launch) or any(each in operands for each in analysis.writes(launch)):
                break
            if intermediate not in analysis.reads(launch):
                continue
            if consumer := _tiled(step, intermediate, launch, budget, threads):
                stacks = tuple(dict.fromkeys(step.stacks + launch.stacks))
                fused[position] = None
                fused[later] = dataclasses.replace(step, consumer=consumer, stacks=stacks)
                break
    return [step for step in fused if step is not None]


def _tiled(
    step: ir.Contract, intermediate: ir.Buffer, launch: ir.Launch, budget: TileBudget, threads: int
) -> ir.FusedConsumer | None:
    """Tile `launch` as the consumer of `step`, if that is legal and pays."""
    weights = step.operands[1]
    assert weights is not None and step.epilogue is not None
    writes_input = any(each.storage is ir.Storage.INPUT for each in analysis.writes(launch))
    may_fail = ir.Check in map(type, analysis.statements(launch.kernel.body))
    if launch.scalars or writes_input or may_fail or not ix.at_most(weights.buffer.dense_bytes, budget.max_bytes):
        return None
    lines = _lines_of(step, intermediate, budget.max_bytes)
    footprint = lines and _footprint_of(launch, intermediate, lines)
    if not lines or not footprint:
        return None

    capacity = budget.max_bytes // intermediate.dtype.itemsize
    units = _units_per_tile(lines, footprint, capacity, budget.min_per_thread, threads)
    if isinstance(step.contraction, Convolution) and step.contraction.may_mix and lines.axis == 2:
        # Shrink a tile until Winograd's patches waste no line of it, or only one where windows overlap.
        waste = int(footprint.lines(0) > 0)
        units = next((each for each in range(units, 0, -1) if -footprint.lines(each) % F4.side <= waste), units)
    tiles = math.ceil(footprint.units / units)  # in an image
    height = min(footprint.lines(units), lines.height)
    min_rows = budget.min_rows * (1 if weights.buffer.storage is ir.Storage.CONSTANT else PACKING_ROWS)
    pays = (
        height * lines.size <= capacity
        and height * lines.rows >= min_rows
        and tiles * height <= (1 + budget.max_overlap) * lines.height
        and tiles * lines.images >= budget.min_per_thread * threads
    )
    if not pays:
        return None

    tile = ix.Symbol("tile", tiles * lines.images)
    image = tile // tiles
    unit = tile % tiles * units
    sizes = [ix.extent_of(loop) for loop in step.epilogue.kernel.loops]
    corner: list[ix.Index] = [0] * len(sizes)
    corner[lines.axis] = ix.minimum(ix.maximum(unit * footprint.step + footprint.first, 0), lines.height - height)
    sizes[lines.axis] = height
    if lines.images > 1:
        corner[0] = image
        sizes[0] = 1
    before = 0 if footprint.has_image_loop else image * footprint.units
    start = (before + unit) * footprint.iterations
    stop = (before + ix.minimum(unit + units, footprint.units)) * footprint.iterations
    ranges = ((image, image + 1), (start, stop)) if footprint.has_image_loop else ((start, stop),)
    return ir.FusedConsumer(launch, intermediate, tile, tuple(corner), tuple(sizes), ranges)


def _units_per_tile(lines: Lines, footprint: Footprint, capacity: int, min_per_thread: int, threads: int) -> int:
    """As many as fit in `capacity` elements, and then fewer, so that each thread gets the same number of tiles."""
    fitting = max((capacity // lines.size - footprint.lines(0)) // footprint.step, 1)
    tiles = max(math.ceil(footprint.units / fitting) * lines.images, min_per_thread * threads)
    balanced = math.ceil(tiles / threads) * threads
    return math.ceil(footprint.units / math.ceil(balanced / lines.images))


def _lines_of(step: ir.Contract, intermediate: ir.Buffer, max_bytes: int) -> Lines | None:
    """None unless the epilogue only fills `intermediate`, row after row. An image of up to `max_bytes` is one line."""
    left, right, *_ = step.operands
    epilogue = step.epilogue
    assert left and right and epilogue and isinstance(step.contraction, GemmLike)
    store, *others = (each for each in epilogue.kernel.body if isinstance(each, ir.Store | ir.Check))
    if others or not isinstance(store, ir.Store) or store.mask or store.combine:
        return None
    if epilogue.scalars or any(map(ix.symbols_of, (*left.sizes, *left.strides, *right.sizes, *intermediate.sizes))):
        return None
    axes = step.contraction.axes(left, right)
    rows = [axis.result for axis in axes.rows if axis.extent != 1]
    loops = [epilogue.kernel.loops[axis] for axis in (*rows, axes.column.result)]
    extents = [static(loop.extent) for loop in loops]
    strides = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
    if not rows or store.index != ix.dot(loops, strides) or math.prod(extents) != ix.product(intermediate.sizes):
        return None
    at = int(len(rows) > 1 and rows[0] == 0 and strides[0] * intermediate.dtype.itemsize > max_bytes)
    return Lines(rows[at], extents[0] if at else 1, extents[at], strides[at], strides[at] // extents[-1])


def _footprint_of(launch: ir.Launch, intermediate: ir.Buffer, lines: Lines) -> Footprint | None:
    """None unless the kernel combines elements of `intermediate`, reads it in order, and stays within each image."""
    kernel = launch.kernel
    pointer = [each.buffer for each in launch.pointers].index(intermediate)
    statements = list(analysis.statements(kernel.body))
    loads = [each for each in statements if isinstance(each, ir.Load) and each.pointer == pointer]
    combines = len(loads) > 1 or ir.Reduce in map(type, statements)
    if not (kernel.loops and combines and all(ix.static_range(load.index) for load in loads)):
        return None

    image_size = lines.height * lines.size
    has_image_loop = lines.images > 1 and len(kernel.loops) > 1 and kernel.loops[0].extent == lines.images
    loops = kernel.loops[: 1 + has_image_loop]
    *image_loop, loop = loops
    merged_images = 1 if has_image_loop else lines.images  # those that `loop` itself runs through
    stride = static(ix.stride_along(loads[0].index, loop))
    extent, leftover = divmod(static(loop.extent), merged_images)
    if stride <= 0 or leftover or (merged_images > 1 and extent * stride != image_size):
        return None
    iterations = max(lines.size // stride, 1)
    if iterations * stride % lines.size or extent % iterations:
        return None

    ends: list[int] = []
    for load in loads:
        in_image = load.index + launch.pointers[pointer].offset - sum(each * image_size for each in image_loop)
        in_iteration = in_image - loop * stride
        span = ix.static_range(in_iteration)
        if not (span and ix.symbols_of(in_iteration).isdisjoint(loops)):
            return None
        least, most = span
        if merged_images > 1 and not 0 <= least <= most < stride:
            return None
        if has_image_loop and not _stays_within(in_image, _conditions(load.mask, statements), image_size):
            return None
        ends += least // lines.size, (most + (iterations - 1) * stride) // lines.size
    step = iterations * stride // lines.size
    return Footprint(has_image_loop, extent // iterations, iterations, step, min(ends), max(ends))


def _conditions(mask: ir.Value | None, statements: Sequence[ir.Statement]) -> Iterator[ir.InRange]:
    """Bounds tests that hold wherever `mask` does."""
    match next((each for each in statements if mask and getattr(each, "result", None) == mask), None):
        case ir.InRange() as condition:
            yield condition
        case ir.Apply(op="and", operands=operands):
            for operand in operands:
                yield from _conditions(operand, statements)


def _stays_within(index: ix.Index, conditions: Iterator[ir.InRange], size: int) -> bool:
    """Prove `0 <= index < size`: take out a multiple of each coordinate that a condition bounds, and bound the rest."""
    least = most = 0
    for condition in conditions:
        span = ix.static_range(condition.index)
        if span and (loops := ix.symbols_of(condition.index)):
            ours, theirs = (static(ix.stride_along(each, min(loops, key=str))) for each in (index, condition.index))
            times = max(ours // theirs, 0)
            index -= times * condition.index
            least += times * (max(span[0], condition.low) if isinstance(condition.low, int) else span[0])
            most += times * (min(span[1], condition.high - 1) if isinstance(condition.high, int) else span[1])
    rest = ix.static_range(index)
    return rest is not None and 0 <= least + rest[0] and most + rest[1] < size
