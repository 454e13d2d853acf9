"""Lowers `sort` and `topk` to a sort of integer keys and a gather, and `histc` to a scatter.

The keys are ordinary loops, which fuse with what makes the values. The gather keeps the bits of NaNs and zeros.
"""

from __future__ import annotations

import torch

from firesteel.loops.ir.axes import Indices, axes_of, replaced
from firesteel.loops.ir.index import Index, at_most, product
from firesteel.loops.ir.sorting import Sort, Ties
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.promotion import ScalarArg, element
from firesteel.loops.lower.operators.views import axis_of
from firesteel.loops.lower.rules import Reason, aten, lowers, require, static
from firesteel.loops.lower.stages import Indirect, Lazy, StageWrite
from firesteel.loops.lower.term_math import smaller
from firesteel.loops.lower.terms import Term, constant, where
from firesteel.torch_api import sort_order

MAX_KEYS = 1 << 31
MAX_SERIAL_RADIX_THREADS = 4  # with more, ATen's parallel radix sort of one long row is faster
OTHER_TIES = "this build of ATen orders equal values in a way that kernels do not"


def _key(value: Term) -> Term:
    """An integer that orders as eager's comparison does: NaNs are equal and greatest, and both zeros are equal."""
    dtype = torch.int64 if value.dtype.itemsize == 8 else torch.int32
    if value.dtype.is_floating_point:
        bits, greatest = Term("bitcast", dtype, (value,)), torch.iinfo(dtype).max
        magnitude = bits & greatest
        return where(value.is_nan(), greatest, where(value.eq(0), 0, where(bits < 0, -magnitude, magnitude)))
    return value.to(dtype)


def _places_in_order(cx: Context, x: Lazy, axis: int, count: Index, kind: Sort) -> Lazy:
    """The places along `axis` of the first `count` elements in order."""
    length = x.sizes[axis]
    order = [*(each for each in range(x.rank) if each != axis), axis]
    lines = x.permute(order)
    rows = product(lines.sizes[:-1])
    cx.require_kernel(kind, [x])
    if not at_most(length, MAX_KEYS - 1):
        require(cx.hint(length) < MAX_KEYS, "it has too many elements")
        cx.check(lambda: element(length, torch.int64) < MAX_KEYS)
    keys = (lines if x.dtype in (torch.int32, torch.int64) else cx.pointwise(_key, lines)).reshape([rows, length])
    (places,) = cx.contract(kind, [keys], None, torch.int64, innermost=[1], extras=[(rows, count)])
    return places.reshape([*lines.sizes[:-1], count]).permute(sorted(range(x.rank), key=order.__getitem__))


def _in_order(cx: Context, x: Lazy, dim: int, count: Index, kind: Sort) -> tuple[Lazy, Lazy]:
    require(kind.ties is Ties.STABLE or sort_order.has_gnu_ties(), OTHER_TIES)
    axis = axis_of(x, dim)
    places = _places_in_order(cx, x, axis, count, kind)
    value = lambda at: x.at(replaced(at, axis, Indirect(places.at(at), x.sizes[axis])))
    return cx.map(places.sizes, value, x.dtype), places


@lowers(aten.sort.default, aten.sort.stable)
def sort(
    cx: Context, x: Lazy, dim: int = -1, descending: bool = False, *, stable: bool | None = False
) -> tuple[Lazy, Lazy]:
    require(x.rank, Reason.NO_AXES)
    length, radix_from = x.sizes[axis_of(x, dim)], None
    if x.rank == 1 and not descending and not x.dtype.is_floating_point and x.dtype != torch.bool:
        radix_from = sort_order.radix_sort_length()
    is_parallel = radix_from is not None and cx.hint(length) >= radix_from
    require(not is_parallel or cx.target.threads <= MAX_SERIAL_RADIX_THREADS, "ATen shares this row among its threads")
    kind = Sort(Ties.STABLE, descending) if stable else Sort(Ties.SORT, descending, radix_from)
    return _in_order(cx, x, dim, length, kind)


@lowers(aten.topk.default)
def topk(
    cx: Context, x: Lazy, count: Index, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Lazy, Lazy]:
    require(x.rank, Reason.NO_AXES)
    require(x.dtype != torch.bool, Reason.IS_BOOL)
    length = x.sizes[axis_of(x, dim)]
    if not at_most(count, length):
        cx.check(lambda: element(count, torch.int64) <= element(length, torch.int64))
    return _in_order(cx, x, dim, count, Sort(Ties.TOPK if sorted else Ties.UNSORTED_TOPK, largest))


@lowers(aten.histc.default)
def histogram(cx: Context, x: Lazy, bins: Index = 100, min: ScalarArg = 0, max: ScalarArg = 0) -> Lazy:
    require(cx.on_the_cpu, Reason.OTHER_DEVICE)
    require(x.dtype in (torch.float32, torch.float64), "its input is not float32 or float64")
    static(bins, min, max)
    low, high = (torch.tensor(each, dtype=x.dtype, device="cpu").item() for each in (min, max))
    require(-1e30 < low < high < 1e30, "its range comes from the data, or is huge")
    values = x.flatten()
    point: Indices = axes_of(values.sizes)
    value = values.at(point)
    is_inside = (value >= low) & (value <= high)
    scaled = where(is_inside, (value - low) * element(bins, x.dtype) / (constant(high, x.dtype) - low), 0)
    bin_ = Indirect(smaller(scaled.to(torch.int64), element(bins - 1, torch.int64)), bins)
    add = lambda counts: [StageWrite(values.sizes, counts.place([bin_]), is_inside.to(torch.int64), (0,), "add")]
    return cx.update(cx.zeros([bins], torch.int64), add)
