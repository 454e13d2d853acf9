"""Fuses a depthwise convolution with the convolution or linear layer before it, as in an inverted residual block.

The image between them is several times as wide as those round it, and both spend their time on moving it. So a thread
makes a band of its lines in scratch, convolves that, and keeps the last lines for the next band. Sizes must be static.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence

from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.axes import axes_of, reshaped, with_innermost
from firesteel.loops.ir.contraction import Convolution, Matmul
from firesteel.targets.cpu.consumer_fusion import TileBudget
from firesteel.targets.cpu.gemm.primitives import static
from firesteel.targets.cpu.gemm.winograd import MIN_CHANNELS

MIN_WIDTH = 8  # channels. Fewer have an algorithm of their own
MAX_REPEATED = 0.25  # the share of a thread's lines that its neighbour makes too


def fuse_bands(steps: Sequence[ir.ProgramStep], budget: TileBudget, threads: int) -> list[ir.ProgramStep]:
    """Move each such producer down to its consumer's place, and drop the kernel that pads the image."""
    mentions: defaultdict[str, list[int]] = defaultdict(list)
    for position, step in enumerate(steps):
        for buffer in (*analysis.reads(step), *analysis.writes(step)):
            if buffer.storage is ir.Storage.ARENA:
                mentions[buffer.name].append(position)
    fused: list[ir.ProgramStep | None] = list(steps)
    for name, positions in mentions.items():
        if len(positions) not in (2, 3):
            continue
        *borders, producer, consumer = (fused[position] for position in positions)
        if not (
            isinstance(producer, ir.Contract)
            and isinstance(consumer, ir.Contract)
            and _are_a_pair(producer, consumer, name)
        ):
            continue
        passed = steps[positions[-2] + 1 : positions[-1] + 1]
        overwritten = {buffer for step in passed for buffer in analysis.writes(step)}
        is_safe = overwritten.isdisjoint(analysis.reads(producer)) and all(
            isinstance(each, ir.Launch | ir.Contract) for each in passed
        )
        fill = _fill_of(*borders) if borders else 0.0
        if is_safe and fill is not None and (banded := _banded(producer, consumer, fill, budget, threads)):
            for position in positions:
                fused[position] = None
            stacks = tuple(dict.fromkeys(producer.stacks + consumer.stacks))
            fused[positions[-1]] = dataclasses.replace(producer, consumer=banded, stacks=stacks)
    return [step for step in fused if step is not None]


def _are_a_pair(producer: ir.Contract, consumer: ir.Contract, name: str) -> bool:
    """Whether one is a float GEMM that only fills this buffer, and the other a 2-d depthwise convolution of it."""
    if producer.consumer or consumer.consumer or [each.name for each in analysis.writes(producer)] != [name]:
        return False
    match producer.contraction, consumer.contraction, producer.operands, consumer.operands:
        case (
            (Matmul() | Convolution(groups=1, codes=None)) as first,
            Convolution(stride=(_, _)) as second,
            (ir.View(), ir.View() as weights),
            (ir.View() as image, ir.View() as filters),
        ):
            may_be_winograd = (
                isinstance(first, Convolution) and first.may_mix and ix.at_most(MIN_CHANNELS, weights.sizes[1])
            )
            views = filter(None, (*producer.operands, image, filters))
            is_static = not any(ix.symbols_of(index) for view in views for index in (*view.sizes, *view.strides))
            return (
                is_static and image.buffer.name == name and second.is_depthwise(filters.sizes) and not may_be_winograd
            )
    return False


def _fill_of(border: ir.ProgramStep | None) -> float | None:
    """The one number that a kernel stores, if that is all that it does."""
    if not isinstance(border, ir.Launch):
        return None
    *before, store = border.kernel.body
    is_plain = all(isinstance(each, ir.InRange | ir.Apply | ir.Constant) for each in before)
    if not (is_plain and isinstance(store, ir.Store) and store.combine is None):
        return None
    return next((each.value for each in before if isinstance(each, ir.Constant) and each.result == store.value), None)


def _banded(
    producer: ir.Contract, consumer: ir.Contract, fill: float, budget: TileBudget, threads: int
) -> ir.BandedConsumer | None:
    """Choose the height of a band. None if the image is no plain one, or the fusion would not pay."""
    (_, weights), (image, filters), window = producer.operands, consumer.operands, consumer.contraction
    assert weights and image and filters and consumer.epilogue and isinstance(window, Convolution)
    images, channels, height, width = map(static, image.sizes)
    pitch, itemsize = channels * width, image.buffer.dtype.itemsize
    is_large = images * height * pitch * itemsize > budget.max_bytes
    is_dense = image.offset == 0 and image.strides == with_innermost(image.sizes, 1)
    if not (is_large and is_dense and ix.at_most(ix.product(weights.sizes) * itemsize, budget.max_bytes)):
        return None
    if (found := _interior(producer, image)) is None:
        return None
    interior, line_sizes, axis = found
    stride = window.stride[0]
    halo = (static(filters.sizes[2]) - 1) * window.dilation[0] + 1 - stride
    fitting = min(budget.max_bytes // (pitch * itemsize) - halo, len(interior[0]))
    lines = max(fitting // (2 * stride), 1) * 2 * stride  # whole patches
    pays = (
        halo >= 0
        and (lines + halo) * pitch * itemsize <= 2 * budget.max_bytes
        and lines * len(interior[1]) >= budget.min_rows
        and (threads <= images or halo * threads <= MAX_REPEATED * images * height)
    )
    if not pays:
        return None
    band = ir.Band(lines, halo, stride, pitch, interior, fill)
    sizes = tuple(size * (lines + halo) if each == axis else size for each, size in enumerate(line_sizes))
    return ir.BandedConsumer(consumer.epilogue, image.buffer, window, image, filters, band, sizes)


def _interior(producer: ir.Contract, image: ir.View) -> tuple[tuple[range, range], list[ix.Index], int] | None:
    """Find the box of each image that the epilogue fills, a row of the GEMM to each pixel in order.

    With it come the sizes of the result that make one line, and the axis along which lines follow one another.
    """
    left, right = producer.operands
    epilogue = producer.epilogue
    assert left and right and epilogue and isinstance(producer.contraction, Matmul | Convolution)
    axes, loops = producer.contraction.axes(left, right), epilogue.kernel.loops
    store, *others = (each for each in epilogue.kernel.body if isinstance(each, ir.Store))
    images, channels, height, width = map(static, image.sizes)
    is_plain = not (others or store.mask or store.combine or epilogue.scalars)
    if (
        not is_plain
        or axes.column.extent != channels
        or channels < MIN_WIDTH
        or any(axis.extent != 1 for axis in axes.batch)
    ):
        return None
    address = store.index + epilogue.pointers[store.pointer].offset - loops[axes.column.result]
    origin = ix.substitute(address, dict.fromkeys(loops, 0))
    if not isinstance(origin, int):
        return None
    top, first = divmod(origin // channels, width)
    extents = tuple(axis.extent for axis in axes.rows)
    pixels = math.prod(map(static, extents))
    for across in (each for each in range(width - first, 1, -1) if pixels % (images * each) == 0):
        down = pixels // (images * across)
        if not 2 <= down <= height - top:
            continue
        number, line, pixel = point = axes_of((images, down, across))
        rows = reshaped(point, (images, down, across), extents)
        stored = ix.substitute(address, {loops[axis.result]: row for axis, row in zip(axes.rows, rows)})
        moving = [(axis.result, row) for axis, row in zip(axes.rows, rows) if line in ix.symbols_of(row)]
        if stored == ((number * height + line + top) * width + pixel + first) * channels and len(moving) == 1:
            assert isinstance(line, ix.Symbol)
            ((along, row),) = moving
            outer = {axis.result for axis in axes.rows if axis.result < along}
            sizes = [1 if at in outer else ix.extent_of(loop) for at, loop in enumerate(loops)]
            if (step := ix.stride_along(row, line)) is not None:
                sizes[along] = step
                return (range(top, top + down), range(first, first + across)), sizes, along
    return None
