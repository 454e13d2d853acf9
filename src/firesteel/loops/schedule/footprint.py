"""Which lines of a product's result each turn of a later kernel reads. All sizes must be static."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir.contraction import GemmLike
from firesteel.loops.ir.index import Index, dot, extent_of, static_range, stride_along, symbols_of


class Lines(NamedTuple):
    """An array as `images` times `height` lines along an axis of the result, each of `size` elements in `rows` rows."""

    axis: int
    images: int
    height: int
    size: int
    rows: int


class Reach(NamedTuple):
    """Unit `u` is `turns` turns of a kernel's loop, and reads from line `u * step + first` to `u * step + last`."""

    counts_images: bool  # the first loop does, and the turns are the second's
    units: int  # in an image
    turns: int
    step: int
    first: int
    last: int

    def lines(self, units: int) -> int:
        return (units - 1) * self.step + self.last - self.first + 1


def lines_of(step: ir.Contract, array: ir.Buffer, longest: int) -> Lines | None:
    """If the epilogue does nothing but fill `array`, row after row. An image of up to `longest` bytes is one line."""
    (left, right), epilogue = step.operands, step.epilogue
    assert left and right and epilogue and isinstance(step.contraction, GemmLike)
    store, *others = (each for each in epilogue.kernel.body if isinstance(each, ir.Store | ir.Check))
    if others or not isinstance(store, ir.Store) or store.mask or store.combine:
        return None
    if epilogue.scalars or any(map(symbols_of, (*left.sizes, *left.strides, *right.sizes, *array.sizes))):
        return None
    axes = step.contraction.axes(left, right)
    rows = [axis.result for axis in axes.rows if axis.extent != 1]
    loops = [epilogue.kernel.loops[axis] for axis in (*rows, axes.column.result)]
    extents = [_static(extent_of(loop)) for loop in loops]
    strides = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
    if not rows or store.index != dot(loops, strides) or math.prod(extents) != math.prod(map(_static, array.sizes)):
        return None
    at = int(len(rows) > 1 and rows[0] == 0 and strides[0] * array.dtype.itemsize > longest)
    return Lines(rows[at], extents[0] if at else 1, extents[at], strides[at], strides[at] // extents[-1])


def reach_of(launch: ir.Launch, array: ir.Buffer, lines: Lines) -> Reach | None:
    """For a kernel that combines elements of `array`, goes through it in order, and keeps to one image at a time."""
    kernel, pointer = launch.kernel, [each.buffer for each in launch.pointers].index(array)
    statements, image = list(analysis.statements(kernel.body)), lines.height * lines.size
    loads = [each for each in statements if isinstance(each, ir.Load) and each.pointer == pointer]
    combines = len(loads) > 1 or ir.Reduce in map(type, statements)
    if not (kernel.loops and combines and all(static_range(load.index) for load in loads)):
        return None
    counts_images = lines.images > 1 and len(kernel.loops) > 1 and extent_of(kernel.loops[0]) == lines.images
    *outer, loop = loops = kernel.loops[: 1 + counts_images]
    merged = 1 if counts_images else lines.images  # the images that `loop` runs through
    stride, (extent, odd) = _static(stride_along(loads[0].index, loop)), divmod(_static(extent_of(loop)), merged)
    if stride <= 0 or odd or (merged > 1 and extent * stride != image):
        return None
    turns = max(lines.size // stride, 1)
    if turns * stride % lines.size or extent % turns:
        return None
    ends: list[int] = []
    for load in loads:
        place = load.index + launch.pointers[pointer].offset - dot(outer, [image] * len(outer))
        span = static_range(rest := place - loop * stride)
        if not (span and symbols_of(rest).isdisjoint(loops)) or (merged > 1 and not 0 <= span[0] <= span[1] < stride):
            return None
        if counts_images and not _stays_within(place, _conditions(load.mask, statements), image):
            return None
        ends += span[0] // lines.size, (span[1] + (turns - 1) * stride) // lines.size
    return Reach(counts_images, extent // turns, turns, turns * stride // lines.size, min(ends), max(ends))


def _conditions(mask: ir.Value | None, statements: Sequence[ir.Statement]) -> Iterator[ir.InRange]:
    """Some that hold wherever `mask` does."""
    match next((each for each in statements if mask and getattr(each, "result", None) == mask), None):
        case ir.InRange() as condition:
            yield condition
        case ir.Apply(op="and", operands=operands):
            for operand in operands:
                yield from _conditions(operand, statements)


def _stays_within(index: Index, conditions: Iterator[ir.InRange], size: int) -> bool:
    """Takes out of `index` a multiple of each coordinate that a condition bounds, and bounds the rest."""
    least = most = 0
    for condition in conditions:
        if (span := static_range(condition.index)) and (loops := symbols_of(condition.index)):
            ours, theirs = (_static(stride_along(each, min(loops, key=str))) for each in (index, condition.index))
            index -= (times := max(ours // theirs, 0)) * condition.index
            least += times * (max(span[0], condition.low) if isinstance(condition.low, int) else span[0])
            most += times * (min(span[1], condition.high - 1) if isinstance(condition.high, int) else span[1])
    rest = static_range(index)
    return rest is not None and 0 <= least + rest[0] and most + rest[1] < size


def _static(index: Index | None) -> int:
    assert isinstance(index, int), f"{index} should be static"
    return index
