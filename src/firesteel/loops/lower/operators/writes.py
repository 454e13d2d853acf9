"""Stages that are stored piece by piece."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from firesteel.loops.ir.index import Index
from firesteel.loops.lower.axes import Indices, axes_of, bindings, dense, rewrite
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.layout import order_of
from firesteel.loops.lower.lazy import Lazy, Lookup, Read, Write
from firesteel.loops.lower.terms import Term, constant, widened

Share = tuple[Sequence[Index | Lookup], Term]


def writing(region: Lazy, value: Lazy) -> Write:
    point = axes_of(value.sizes)
    return Write(value.sizes, region.place(point), value.at(point))


def moved(write: Write, region: Lazy) -> Write:
    """An update of a region that is then written back is an update of the whole, and a smaller one."""
    place = write.place
    coordinates = rewrite(region.coordinates, bindings(axes_of(region.sizes), place.coordinates))
    return write._replace(place=Read(region.stage, coordinates, (), dict(zip(place.detail, place.args, strict=True))))


def accumulate(
    cx: Context, x: Lazy, sizes: Indices, ordered: Sequence[int], shares: Callable[[Indices, Term], Sequence[Share]]
) -> Lazy:
    """The gradient of a gather: zeros, to which each element of `x` adds its `shares`, each at a point.

    Only elements that differ in the `ordered` axes may add to the same point.
    """
    point, zeros = axes_of(x.sizes), cx.map(sizes, lambda _: constant(0, widened(x.dtype)))
    pieces = shares(point, x.at(point))
    strides = dense(sizes, order_of(cx.layout_of(x), cx.hint)) if len(sizes) == x.rank else ()

    def writes(sums: Lazy) -> list[Write]:
        return [Write(x.sizes, sums.place(at), share, tuple(ordered), "add") for at, share in pieces]

    return cx.update(zeros, writes, strides)
