"""Lowers `embedding_bag` to a `Bags` step, and its gradients to scatters and sums."""

from __future__ import annotations

import torch
from torch import int64

from firesteel.loops.ir.axes import Indices
from firesteel.loops.ir.bags import Bags
from firesteel.loops.ir.index import Index, at_most
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.gather_scatter import checked, embedding_backward, index_add, scatter
from firesteel.loops.lower.operators.promotion import element, full, require_float
from firesteel.loops.lower.operators.reductions import scan
from firesteel.loops.lower.operators.views import narrow
from firesteel.loops.lower.rules import Reason, aten, lowers, require, static
from firesteel.loops.lower.stages import Indirect, Lazy
from firesteel.loops.lower.term_math import larger
from firesteel.loops.lower.terms import Term, holds, mask_of, where, widened

SUM, MEAN, MAX = range(3)


def _padded(cx: Context, vector: Lazy, length: Index, fill: Index) -> Lazy:
    def value(at: Indices) -> Term:
        inside = mask_of((at[0], None, vector.sizes[0]))
        return where(holds(inside), vector.at(at, inside).to(int64), element(fill, int64))

    return cx.map([length], value)


def _bounds(cx: Context, indices: Lazy, offsets: Lazy, bags: Index) -> Lazy:
    """Where each bag starts, and the last one ends. Eager runs if they do not ascend through all the indices."""
    require(cx.on_the_cpu, Reason.OTHER_DEVICE)
    require(indices.rank == offsets.rank == 1, Reason.SHAPES_DIFFER)
    require({indices.dtype, offsets.dtype} <= {torch.int32, int64}, "its indices are not int32 or int64")
    cx.require_nonempty(bags)
    bounds = _padded(cx, offsets, bags + 1, indices.sizes[0])
    cx.check(Term.__le__, narrow(bounds, 0, 0, bags), narrow(bounds, 0, 1, bags))
    cx.check(lambda: bounds.at([0]).eq(0) & bounds.at([bags]).eq(element(indices.sizes[0], int64)))
    return bounds


def _bag_of_each(cx: Context, indices: Lazy, bounds: Lazy) -> Lazy:
    count, later = indices.sizes[0], narrow(bounds, 0, 1, bounds.sizes[0] - 1)
    begun = index_add(cx, cx.zeros([count + 1], int64), 0, later, full(cx, later.sizes, 1, int64))
    return scan(cx, "add", narrow(begun, 0, 0, count), 0, int64)


@lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default, any_sizes=True)  # of `offset2bag`
def embedding_bag(
    cx: Context,
    table: Lazy,
    indices: Lazy,
    offsets: Lazy,
    scale_grad_by_freq: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    per_sample_weights: Lazy | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Lazy]:
    require_float(table, per_sample_weights)
    require(table.rank == 2 and at_most(table.sizes[0], 2**31 - 1), "its table is not a matrix of under 2**31 rows")
    require(not per_sample_weights or (mode, per_sample_weights.sizes) == (SUM, indices.sizes), Reason.SHAPES_DIFFER)
    static(table.sizes[1], padding_idx)
    cx.require_elements(table, indices, offsets)
    is_worth_a_copy = cx.hint(indices.sizes[0]) >= cx.hint(table.sizes[0])
    require(is_worth_a_copy or not cx.has_gaps(table, 1), "it takes few rows of a table whose rows have gaps")
    sizes, _, of_counts, _ = (cx.symbols.indices(each.shape) for each in cx.example)
    bounds = _bounds(cx, indices, offsets, bags := sizes[0])
    checked(cx, indices, table.sizes[0])
    bag_of_each = _bag_of_each(cx, indices, bounds)
    counts = cx.map([bags], lambda at: bounds.at([at[0] + 1]) - bounds.at(at))
    if padding_idx >= 0 and mode != SUM:
        is_padding = cx.pointwise(lambda index: -index.to(int64).eq(padding_idx).to(int64), indices)
        counts = index_add(cx, counts, 0, bag_of_each, is_padding)

    kind, dtype = Bags(padding_idx, mode == MAX), int64 if mode == MAX else widened(table.dtype)
    operands = [table, cx.cast(indices, int64), bounds, per_sample_weights]
    (found,) = cx.contract(kind, operands, None, dtype, innermost=[1, 0, 0, 0], extras=[sizes])
    result = found
    shown = last = cx.zeros(of_counts, int64) if mode == SUM else _padded(cx, counts, of_counts[0], 0)
    if mode == MEAN:
        result = cx.map(sizes, lambda at: found.at(at) / larger(counts.at(at[:1]), 1).to(dtype))
    elif mode == MAX:
        winner = lambda at: table.at([Indirect(found.at(at), table.sizes[0]), at[1]])
        result, last = cx.map(sizes, lambda at: where(found.at(at) < 0, 0, winner(at))), cx.pointwise(larger, found, 0)
    if mode != MAX:
        last = _padded(cx, shown, cx.symbols.index(cx.example[3].shape[0]), 0)
    return [result, _padded(cx, bag_of_each, cx.symbols.index(cx.example[1].shape[0]), 0), shown, last]


@lowers(aten._embedding_bag_backward.default, any_sizes=True)  # `offset2bag` may be empty
def table_gradient(
    cx: Context,
    gradient: Lazy,
    indices: Lazy,
    offsets: Lazy,
    offset2bag: Lazy,
    counts: Lazy,
    winners: Lazy,
    rows: Index,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    scales: Lazy | None,
    padding_idx: int = -1,
) -> Lazy:
    require_float(gradient, scales)
    require(not scale_grad_by_freq, "it scales gradients by frequency")
    cx.require_elements(gradient, indices, offsets)
    bags, width = gradient.sizes
    bounds = _bounds(cx, indices, offsets, bags)
    if mode == MAX:
        kept = cx.map(gradient.sizes, lambda at: where(counts.at(at[:1]) > 0, gradient.at(at), 0))
        return scatter(cx, cx.zeros(cx.sizes, gradient.dtype), 0, winners, kept, reduce="add")
    if mode == MEAN:
        each = gradient
        gradient = cx.map(each.sizes, lambda at: each.at(at) / larger(counts.at(at[:1]), 1).to(widened(each.dtype)))
    bag_of_each = _bag_of_each(cx, indices, bounds)

    def of_entry(at: Indices) -> Term:
        value = gradient.at([Indirect(bag_of_each.at(at[:1]), bags), at[1]])
        return value * scales.at(at[:1]) if scales else value

    return embedding_backward(cx, cx.map([indices.sizes[0], width], of_entry), indices, rows, padding_idx, False)


@lowers(aten._embedding_bag_per_sample_weights_backward.default, any_sizes=True)
def scales_gradient(
    cx: Context, gradient: Lazy, table: Lazy, indices: Lazy, offsets: Lazy, _: Lazy, mode: int, padding_idx: int = -1
) -> Lazy:
    require_float(gradient, table)
    cx.require_elements(gradient, indices, offsets)
    bags, width = gradient.sizes
    bag_of_each = _bag_of_each(cx, indices, _bounds(cx, indices, offsets, bags))
    row = checked(cx, indices, table.sizes[0])
    term = lambda at, by: gradient.at([Indirect(bag_of_each.at(at), bags), *by]) * table.at([row(at), *by])
    dots = cx.fold("add", indices.sizes, [width], term)
    return cx.pointwise(lambda index, dot: where(index.to(int64).eq(padding_idx), 0, dot), indices, dots)
