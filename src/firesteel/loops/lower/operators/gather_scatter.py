"""Gathers and scatters. Each checks its indices as eager does, in a kernel of its own that is never dropped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.loops import ir
from firesteel.loops.ir import HALVES
from firesteel.loops.ir.axes import Indices, axes_of, replaced
from firesteel.loops.ir.index import Index, product
from firesteel.loops.lower import splits
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators import arithmetic
from firesteel.loops.lower.operators.promotion import Argument, ScalarArg, element, full, require_float
from firesteel.loops.lower.operators.reductions import scan
from firesteel.loops.lower.operators.views import axis_of
from firesteel.loops.lower.rules import Reason, aten, aten_ops, lowers, require, static
from firesteel.loops.lower.stages import Indirect, Lazy, Point, StageWrite
from firesteel.loops.lower.term_math import larger
from firesteel.loops.lower.terms import Term, apply, combine_for, constant, where

Locate = Callable[[Indices], Point]

MAX_COMPARED = 64  # values that `isin` compares each element with
MAX_BOUNDS = 4096  # that a binary search is unrolled for
_REDUCTIONS: dict[str, ir.Combine]
_REDUCTIONS = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}

NOT_INT64 = "its indices are not int64"
UNKNOWN_REDUCTION = "it has no kernel for this reduction"


def checked(cx: Context, indices: Lazy, extent: Index, wraps: bool = False) -> Callable[[Sequence[Index]], Indirect]:
    """Check `indices`, and return a function that reads them. With `wraps`, a negative one counts from the end."""
    require(indices.dtype in (torch.int32, torch.int64), "its index is a mask, or is not int32 or int64")
    cx.require_nonempty(extent)
    size = element(extent, torch.int64)
    lowest = element(-extent if wraps else 0, torch.int64)
    cx.check(lambda i: (i.to(torch.int64) >= lowest) & (i.to(torch.int64) < size), indices)

    def lookup(point: Sequence[Index]) -> Indirect:
        value = indices.at(point[len(point) - indices.rank :]).to(torch.int64)
        return Indirect(where(value < 0, value + size, value) if wraps else value, extent)

    return lookup


def scatter_into(
    cx: Context, base: Lazy, values: Lazy, locate: Locate, ordered: Sequence[int], combine: ir.Combine | None = None
) -> Lazy:
    """`locate` takes a point of `values` to one of `base`. Only points along `ordered` axes may collide."""
    if combine is not None and base.dtype in HALVES:
        base = cx.cast(base, torch.float32)
    if cx.count(values.sizes) <= cx.count(base.sizes):  # or else a copy of the base is the smaller one
        values = cx.apart_from(base, values)
    point = axes_of(values.sizes)
    how = None if combine is None else combine_for(combine, base.dtype)
    if how and (parts := splits.scatter_parts(cx, base, values, ordered, how)) > 1:
        return splits.scatter_in_parts(cx, base, values, locate, ordered, how, parts)
    value = values.at(point)
    return cx.update(base, lambda out: [StageWrite(values.sizes, out.place(locate(point)), value, tuple(ordered), how)])


@lowers(aten.embedding.default, any_sizes=True)
def embedding(cx: Context, table: Lazy, indices: Lazy, *_: object) -> Lazy:
    require(table.rank == 2, "its table is not a matrix")
    row = checked(cx, indices, table.sizes[0])
    return cx.map(cx.sizes, lambda at: table.at([row(at[:-1]), at[-1]]), table.dtype)


@lowers(aten.embedding_dense_backward.default)
def embedding_backward(cx: Context, gradient: Lazy, indices: Lazy, count: Index, padding: Index, scales: bool) -> Lazy:
    require(not scales, "it scales gradients by frequency")
    require_float(gradient)
    row = checked(cx, indices, count)
    skipped = element(padding, torch.int64)
    kept = gradient
    if padding != -1:
        kept = cx.map(gradient.sizes, lambda at: where(row(at[:-1]).value.eq(skipped), 0, gradient.at(at)))
    zeros = cx.zeros(cx.sizes, gradient.dtype)
    return scatter_into(cx, zeros, kept, lambda point: [row(point[:-1]), point[-1]], range(indices.rank), "add")


@lowers(aten.index_select.default, any_sizes=True)
def index_select(cx: Context, x: Lazy, dim: int, indices: Lazy) -> Lazy:
    require(x.rank and indices.rank <= 1, Reason.SHAPES_DIFFER)
    axis = axis_of(x, dim)
    found = checked(cx, indices, x.sizes[axis])
    return cx.map(cx.sizes, lambda at: x.at(replaced(at, axis, found([at[axis]]))), x.dtype)


def _within_other_axes(cx: Context, indices: Lazy, x: Lazy, axis: int | None) -> None:
    require(indices.rank == x.rank, Reason.SHAPES_DIFFER)
    for other, (size, limit) in enumerate(zip(indices.sizes, x.sizes, strict=True)):
        require(other == axis or cx.symbols.ensures(size, limit), Reason.SHAPES_DIFFER)


@lowers(aten.gather.default)
def gather(cx: Context, x: Lazy, dim: int, indices: Lazy, *, sparse_grad: bool = False) -> Lazy:
    x, indices = x.reshape(x.sizes or [1]), indices.reshape(indices.sizes or [1])
    axis = axis_of(x, dim)
    _within_other_axes(cx, indices, x, axis)
    found = checked(cx, indices, x.sizes[axis])
    return cx.map(indices.sizes, lambda at: x.at(replaced(at, axis, found(at))), x.dtype).reshape(cx.sizes)


@lowers(aten.take.default)
def take(cx: Context, x: Lazy, indices: Lazy) -> Lazy:
    require(indices.dtype == torch.int64, NOT_INT64)
    flat = x.flatten()
    found = checked(cx, indices, flat.sizes[0], wraps=True)
    return cx.map(indices.sizes, lambda at: flat.at([found(at)]), x.dtype)


def _subscripted(cx: Context, x: Lazy, indices: Sequence[Lazy | None]) -> tuple[Indices, Locate, range]:
    """Return the sizes of `x[indices]`, where each of its points lies in `x`, and the axes that come from the indices.

    Those axes take the place of the indexed ones if they are adjacent, and go first otherwise.
    """
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    require(given and len(indices) <= x.rank, "it has no index, or more indices than dimensions")
    found = {axis: checked(cx, each, x.sizes[axis], wraps=True) for axis, each in given.items()}
    block = cx.broadcast(list(given.values()))
    others = [axis for axis in range(x.rank) if axis not in given]
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    last = first + len(block)
    rest = [x.sizes[axis] for axis in others]

    def locate(point: Indices) -> list[Index | Indirect]:
        plain = (*point[:first], *point[last:])
        return [found[a](point[first:last]) if a in found else plain[others.index(a)] for a in range(x.rank)]

    return (*rest[:first], *block, *rest[first:]), locate, range(first, last)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor, any_sizes=True)
def subscript(cx: Context, x: Lazy, indices: Sequence[Lazy | None]) -> Lazy:
    sizes, locate, _ = _subscripted(cx, x, indices)
    return cx.map(sizes, lambda at: x.at(locate(at)), x.dtype)


@lowers(*aten_ops("index_put _unsafe_index_put"))
def index_put(cx: Context, x: Lazy, indices: Sequence[Lazy | None], values: Lazy, accumulate: bool = False) -> Lazy:
    require(values.dtype == x.dtype, Reason.MIXED_DTYPES)
    masks = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    if len(masks) == 1 and masks[0][1].dtype == torch.bool and product(values.sizes) == 1 and not accumulate:
        axis, mask = masks[0]
        require(mask.sizes == x.sizes[axis : axis + mask.rank], Reason.SHAPES_DIFFER)
        mask = mask.reshape((*mask.sizes, *[1] * (x.rank - axis - mask.rank)))
        return arithmetic.choose(cx, mask, values.reshape([]), x, x.dtype)
    sizes, locate, ordered = _subscripted(cx, x, indices)
    broadcasts = values.rank <= len(sizes) and all(a in (1, b) for a, b in zip(values.sizes[::-1], sizes[::-1]))
    require(broadcasts, Reason.SHAPES_DIFFER)
    return scatter_into(cx, x, values.expand(sizes), locate, ordered, "add" if accumulate else None)


def _along(
    cx: Context, x: Lazy, dim: int, indices: Lazy, values: Lazy, combine: ir.Combine | None, wraps: bool = False
) -> Lazy:
    require(x.rank and indices.rank <= 1, Reason.SHAPES_DIFFER)
    require(values.dtype == x.dtype, Reason.MIXED_DTYPES)
    axis = axis_of(x, dim)
    require(values.sizes == replaced(x.sizes, axis, product(indices.sizes)), Reason.SHAPES_DIFFER)
    found = checked(cx, indices, x.sizes[axis], wraps)
    return scatter_into(cx, x, values, lambda point: replaced(point, axis, found([point[axis]])), [axis], combine)


@lowers(aten.index_copy.default, any_sizes=True)
def index_copy(cx: Context, x: Lazy, dim: int, indices: Lazy, values: Lazy) -> Lazy:
    require(indices.dtype == torch.int64, NOT_INT64)
    return _along(cx, x, dim, indices, values, None)


@lowers(aten.index_add.default, any_sizes=True)
def index_add(cx: Context, x: Lazy, dim: int, indices: Lazy, values: Lazy, *, alpha: ScalarArg = 1) -> Lazy:
    if alpha != 1:
        values = cx.pointwise(lambda value: value * element(alpha, x.dtype), values, dtype=values.dtype)
    return _along(cx, x, dim, indices, values, "add")


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(cx: Context, x: Lazy, dim: int, indices: Lazy, value: Argument) -> Lazy:
    require(x.rank, Reason.NO_AXES)
    require(indices.dtype == torch.int64, NOT_INT64)
    sizes = replaced(x.sizes, axis_of(x, dim), product(indices.sizes))
    values = value.expand(sizes) if isinstance(value, Lazy) else full(cx, sizes, value, x.dtype)
    return _along(cx, x, dim, indices, values, None, wraps=True)


@lowers(*aten_ops("scatter", "src", "value", "reduce", "value_reduce"))
@lowers(aten.scatter_add.default, reduce="add")
def scatter(cx: Context, x: Lazy, dim: int, indices: Lazy, source: Argument, *, reduce: str | None = None) -> Lazy:
    base, indices = x.reshape(x.sizes or [1]), indices.reshape(indices.sizes or [1])
    source = source if isinstance(source, Lazy) else full(cx, indices.sizes, source, x.dtype)
    values = source.reshape(source.sizes or [1])
    axis = axis_of(base, dim)
    require(values.dtype == x.dtype, Reason.MIXED_DTYPES)
    require(reduce is None or reduce in _REDUCTIONS, UNKNOWN_REDUCTION)
    _within_other_axes(cx, indices, base, axis)
    _within_other_axes(cx, indices, values, None)
    found = checked(cx, indices, base.sizes[axis])
    used = values.view(indices.sizes, lambda point: point)
    combine = _REDUCTIONS[reduce] if reduce else None
    return scatter_into(cx, base, used, lambda at: replaced(at, axis, found(at)), [axis], combine).reshape(x.sizes)


@lowers(aten.scatter_reduce.two)
def scatter_reduce(
    cx: Context, x: Lazy, dim: int, indices: Lazy, source: Lazy, reduce: str, *, include_self: bool = True
) -> Lazy:
    if reduce == "mean":
        require_float(x)
        sums = scatter_reduce(cx, x, dim, indices, source, "sum", include_self=include_self)
        counts = scatter(cx, full(cx, x.sizes, int(include_self), torch.int64), dim, indices, 1, reduce="add")
        return cx.pointwise(lambda total, count: total / larger(count, 1).to(total.dtype), sums, counts)
    require(reduce in _REDUCTIONS, UNKNOWN_REDUCTION)
    start = x if include_self else scatter(cx, x, dim, indices, ir.identity(_REDUCTIONS[reduce], x.dtype))
    return scatter(cx, start, dim, indices, source, reduce=reduce)


@lowers(aten.index_reduce.default)
def index_reduce(cx: Context, x: Lazy, dim: int, indices: Lazy, source: Lazy, reduce: str, **options: bool) -> Lazy:
    axis = axis_of(x, dim)
    require(x.rank and indices.rank == 1, Reason.SHAPES_DIFFER)
    require(source.sizes == replaced(x.sizes, axis, indices.sizes[0]), Reason.SHAPES_DIFFER)
    require(reduce in ("prod", "mean", "amax", "amin"), UNKNOWN_REDUCTION)
    return scatter_reduce(cx, x, dim, indices.view(source.sizes, lambda at: [at[axis]]), source, reduce, **options)


@lowers(aten.put.default)
def put(cx: Context, x: Lazy, indices: Lazy, values: Lazy, accumulate: bool = False) -> Lazy:
    require(indices.dtype == torch.int64, NOT_INT64)
    require(product(indices.sizes) == product(values.sizes), Reason.SHAPES_DIFFER)
    flat, places, values = map(Lazy.flatten, (x, indices, values))
    return _along(cx, flat, 0, places, values, "add" if accumulate else None, wraps=True).reshape(x.sizes)


def _ranks(cx: Context, mask: Lazy, limit: Index) -> Callable[[Indices], Indirect]:
    """Number the true elements of a flat mask with a running count, and check that there are at most `limit`."""
    require(mask.dtype == torch.bool, "its mask is not a bool tensor")
    counts = scan(cx, "add", mask, 0, torch.int64)
    cx.check(lambda: counts.at([counts.sizes[0] - 1]) <= element(limit, torch.int64))
    return lambda at: Indirect(counts.at(at) - 1, limit)


@lowers(aten.masked_scatter.default)
def masked_scatter(cx: Context, x: Lazy, mask: Lazy, source: Lazy) -> Lazy:
    require(source.dtype == x.dtype, Reason.MIXED_DTYPES)
    cx.require_nonempty(*source.sizes, *cx.sizes)
    chosen, old, new = mask.expand(cx.sizes).flatten(), x.expand(cx.sizes).flatten(), source.flatten()
    rank = _ranks(cx, chosen, new.sizes[0])
    return cx.map(old.sizes, lambda at: where(chosen.at(at), new.at([rank(at)]), old.at(at)), x.dtype).reshape(cx.sizes)


@lowers(aten.masked_scatter_backward.default)
def masked_scatter_backward(cx: Context, gradient: Lazy, mask: Lazy, _: object) -> Lazy:
    cx.require_nonempty(*cx.sizes)
    chosen, values = mask.expand(gradient.sizes).flatten(), gradient.flatten()
    count = product(cx.sizes)
    rank = _ranks(cx, chosen, count)
    at = axes_of(values.sizes)

    def writes(result: Lazy) -> list[StageWrite]:
        return [StageWrite(values.sizes, result.place([rank(at)]), values.at(at), (0,), only_where=chosen.at(at))]

    return cx.update(full(cx, [count], 0, gradient.dtype), writes).reshape(cx.sizes)


@lowers(aten.isin.Tensor_Tensor)
def isin(cx: Context, x: Lazy, others: Lazy, *, assume_unique: bool = False, invert: bool = False) -> Lazy:
    dtype = torch.promote_types(x.dtype, others.dtype)
    others = others.flatten()
    require(torch.bool not in (x.dtype, others.dtype), Reason.IS_BOOL)
    require(x.rank, Reason.NO_AXES)
    require(not assume_unique, "with assume_unique, eager's answer for repeated values depends on its algorithm")
    cx.prefer_aten_if(cx.count(others.sizes) > MAX_COMPARED, "sorting is faster for so many values")
    found = cx.fold("or", x.sizes, others.sizes, lambda at, step: x.at(at).to(dtype).eq(others.at(step).to(dtype)))
    return cx.pointwise(Term.__invert__, found) if invert else found


@lowers(aten.searchsorted.Tensor)
def search_sorted(
    cx: Context, bounds: Lazy, x: Lazy, *, right: bool = False, side: str | None = None, **options: object
) -> Lazy:
    """Bisect exactly as eager does, so that bounds which are not sorted give its answer too."""
    require(options.get("sorter") is None, "it has a sorter")
    require(side in (None, "right") or (side == "left" and not right), "`side` is invalid, or contradicts `right`")
    require(bounds.dtype == x.dtype != torch.bool, Reason.BOOL_OR_MIXED)
    require(bounds.rank == 1 or bounds.sizes[:-1] == x.sizes[:-1] != (), Reason.SHAPES_DIFFER)
    (count,) = static(bounds.sizes[-1])
    require(count <= MAX_BOUNDS, "it has too many boundaries to unroll the search")

    def place(point: Indices) -> Term:
        value = x.at(point)
        low, high = constant(0, torch.int64), constant(count, torch.int64)
        for _ in range(count.bit_length()):
            middle = apply("shr", low + high, 1)
            bound = bounds.at([*point[: bounds.rank - 1], Indirect(middle, count)])
            beyond = ~(bound > value if right or side == "right" else bound >= value) & (low < high)
            low, high = where(beyond, middle + 1, low), where(beyond, high, middle)
        return low

    return cx.map(x.sizes, place)


@lowers(aten.bucketize.Tensor)
def bucketize(cx: Context, x: Lazy, bounds: Lazy, **options: Any) -> Lazy:
    require(bounds.rank == 1, "its boundaries are not one-dimensional")
    return search_sorted(cx, bounds, x, **options)
