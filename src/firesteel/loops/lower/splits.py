"""Cuts a long scan or scatter into parts that run in parallel, where its other axes would leave threads idle."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.axes import Indices, axes_of, dense, replaced
from firesteel.loops.ir.target import ReductionSplit
from firesteel.loops.lower import layout
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.stages import Computed, Lazy, Point, StageWrite
from firesteel.loops.lower.terms import ScanTerm, Term, apply, constant, holds, mask_of, where

BLOCKS_IN_A_SPLIT = 8  # of the shortest scan that is split
VALUES_PER_COPY = 2  # for each element of a part's own copy of a scatter's result, which is cleared and then read
MIN_GAIN = 4  # in the number of threads that find work


def wants_parts(cx: Context, split: ReductionSplit | None, x: Lazy, axes: Sequence[int]) -> bool:
    """Whether a walk along `axes` of `x`, at each point of its other axes, is too few jobs and too long ones."""
    if split is None:
        return False
    results = cx.count([size for axis, size in enumerate(x.sizes) if axis not in axes])
    length = cx.count([x.sizes[axis] for axis in axes])
    together = 1
    if split.columns > 1 and length > 1:
        order = [axis for axis in layout.order_of(cx.layout_of(x), cx.hint) if x.sizes[axis] != 1]
        together = 1 if order[-1] in axes else min(cx.hint(x.sizes[order[-1]]), split.columns)
    return results < split.results * together and length * together > split.length


def serial_scan(cx: Context, combine: ir.Combine, value: Term, axis: int, result: Computed) -> Lazy:
    """`value` is a term in the axes of `result`."""
    sizes, running = result.sizes, ScanTerm(combine, value)
    return cx.assemble(result, None, lambda out: [StageWrite(sizes, out.place(axes_of(sizes)), running, (axis,))])


def scan_in_blocks(cx: Context, combine: ir.Combine, x: Lazy, axis: int, result: Computed) -> Lazy:
    """Scan each block, then the blocks' totals, and combine the two. `x` has the dtype that is accumulated in.

    A total is its block's last element, so a running sum of positive numbers never falls at a block's edge.
    """
    assert cx.target.ordered_split is not None
    length, extent = cx.target.ordered_split.length // BLOCKS_IN_A_SPLIT, x.sizes[axis]
    sizes = (*x.sizes[:axis], (extent + length - 1) // length, length, *x.sizes[axis + 1 :])

    def scanned(source: Lazy, along: int) -> Lazy:
        stage = Computed(source.sizes, source.dtype, cx.layout_of(source))
        return serial_scan(cx, combine, source.at(axes_of(source.sizes)), along, stage)

    def joined(point: Indices) -> Indices:
        return (*point[:axis], point[axis] * length + point[axis + 1], *point[axis + 2 :])

    inside = lambda point: mask_of((joined(point)[axis], None, extent))
    blocks = scanned(cx.map(sizes, lambda at: x.at(joined(at), inside(at))), axis + 1)
    totals = scanned(blocks.view(replaced(sizes, axis + 1, 1), lambda at: replaced(at, axis + 1, length - 1)), axis)

    at = axes_of(sizes)
    is_later = mask_of((at[axis], 1, None))
    before = totals.at(replaced(replaced(at, axis, at[axis] - 1), axis + 1, 0), is_later)
    own = blocks.at(at)  # comes first, since of zeros of both signs the later is the extreme
    value = where(holds(is_later), apply(combine, own, before), own)
    write = lambda out: StageWrite(sizes, out.place(joined(at)), value, only_where=holds(inside(at)))
    return cx.assemble(result, None, lambda out: [write(out)])


def scatter_parts(cx: Context, base: Lazy, values: Lazy, ordered: Sequence[int], combine: ir.Combine) -> int:
    """Count the parts that pay. A product could overflow in another order."""
    split = cx.target.ordered_split
    if split is None or combine == "mul" or not wants_parts(cx, split, values, ordered):
        return 1
    affordable = cx.count(values.sizes) // max(VALUES_PER_COPY * cx.count(base.sizes), 1)
    parts = min(split.parts, affordable, max(cx.hint(values.sizes[axis]) for axis in ordered))
    return parts if parts >= MIN_GAIN else 1


def scatter_in_parts(
    cx: Context,
    base: Lazy,
    values: Lazy,
    locate: Callable[[Indices], Point],
    ordered: Sequence[int],
    combine: ir.Combine,
    parts: int,
) -> Lazy:
    """Each part scatters into a copy of its own, and the copies are folded in order."""
    axis = max(ordered, key=lambda each: cx.hint(values.sizes[each]))
    extent = values.sizes[axis]
    length = (extent + parts - 1) // parts
    sizes = (parts, *replaced(values.sizes, axis, length))
    part, *own = axes_of(sizes)
    position = part * length + own[axis]
    point = replaced(own, axis, ix.minimum(position, extent - 1))

    def writes(copies: Lazy) -> list[StageWrite]:
        place, inside = copies.place([part, *locate(point)]), holds(mask_of((position, None, extent)))
        return [StageWrite(sizes, place, values.at(point), tuple(each + 1 for each in ordered), combine, inside)]

    is_float_sum = combine == "add" and base.dtype.is_floating_point
    neutral = -0.0 if is_float_sum else ir.identity(combine, base.dtype)  # adding 0 would turn an untouched -0 into 0
    blank = cx.map((parts, *base.sizes), lambda _: constant(neutral, base.dtype))
    copies, at = cx.update(blank, writes, dense(blank.sizes)), axes_of(blank.sizes)
    return cx.update(base, lambda out: [StageWrite(blank.sizes, out.place(at[1:]), copies.at(at), (0,), combine)])
