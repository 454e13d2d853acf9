"""Linear filters along an axis, as in resizing: applying several of them, and transposing one for a gradient.

A filter is a banded matrix, kept in small tables. Its transpose is another, so a gradient is gathered like the image
itself, with no zeros to fill and no scatter.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from firesteel.loops.ir.axes import Indices, replaced
from firesteel.loops.ir.index import Index, product
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.promotion import element
from firesteel.loops.lower.operators.reductions import scan
from firesteel.loops.lower.stages import Indirect, Lazy
from firesteel.loops.lower.term_math import clamp, fma
from firesteel.loops.lower.terms import Term, constant, from_index, where, widened

MAX_UNROLLED = 33  # taps
# What a plan pays for each element of a pass, where a plain load is 1.
GATHER_COST, STORE_COST = 5, 8

Source = Index | Indirect


class Filter(NamedTuple):
    """Output `i` is the sum, over its taps `n`, of the input at `source(i, n)` times each of `weights(i, n)`.

    If it `is_ragged`, a weight of NaN marks a tap that is absent, which not even a NaN in the input gets through.
    """

    outputs: Index
    taps: Index
    source: Callable[[Index, Index], Source]  # which never decreases along either argument
    weights: Callable[[Index, Index], Sequence[Term]] = lambda i, n: ()
    is_ragged: bool = False

    def add_tap(self, total: Term | None, value: Term, i: Index, n: Index) -> Term:
        if not (weights := self.weights(i, n)):
            return value if total is None else total + value
        if total is None and self.is_ragged:
            total = constant(0, value.dtype)
        for weight in weights:
            added = value * weight if total is None else fma(value, weight, total)
            total = where(weight.is_nan(), total, added) if total is not None and self.is_ragged else added
        assert total is not None
        return total


def band(firsts: Lazy, size: Index) -> Callable[[Index, Index], Indirect]:
    """The sources of taps that lie side by side from `firsts` on, and repeat the input's ends beyond them."""
    last = element(size - 1, firsts.dtype)
    return lambda i, n: Indirect(clamp(firsts.at([i]) + element(n, firsts.dtype), 0, last), size)


def transposed(cx: Context, filter_: Filter, size: Index, taps: Index, lasts: Lazy | None = None) -> Filter:
    """Transpose a filter of `size` inputs, each of which up to `taps` outputs read.

    `lasts` has the last input of each output, unless that is its last tap's.
    """
    count, dtype = filter_.outputs, widened(cx.dtype)
    assert isinstance(filter_.taps, int)
    own_taps = range(filter_.taps)

    def source(i: Index, n: Index) -> Term:
        found = filter_.source(i, n)
        return (found.value if isinstance(found, Indirect) else from_index(found)).to(torch.int64)

    # The first output that reads an input comes after all those that end before it.
    ends = lasts or cx.map([count], lambda at: source(at[0], own_taps[-1]))
    ones = cx.map([count], lambda _: constant(1, torch.int64))
    ending = cx.scatter_add(ones, (size,), [0], lambda at, one: [([Indirect(ends.at(at), size)], one)])
    firsts = cx.pointwise(operator.sub, scan(cx, "add", ending, 0, torch.int64), ending)
    slots = cx.map([count], lambda at: from_index(at[0]) - firsts.at([Indirect(source(at[0], 0), size)]))
    cx.check(lambda slot: slot < element(taps, torch.int64), slots)

    def by_tap(n: int) -> tuple[Lazy, Lazy]:
        weight = lambda at: next(iter(filter_.weights(at[0], n)), constant(1, dtype))
        return cx.map([count], lambda at: source(at[0], n)), cx.map([count], weight)

    columns = [by_tap(n) for n in own_taps]

    def merged(at: Indices, is_zero: bool) -> Term:
        """Taps that repeat an end have their weights added up. An infinity would make NaN of some such sums."""
        output = firsts.at(at[1:]) + from_index(at[0])
        point, is_inside = [Indirect(output, count)], output < element(count, torch.int64)
        weights = [weights.at(point) for _, weights in columns]
        hits = [s.at(point).eq(from_index(at[1])) & is_inside & ~w.is_nan() for (s, _), w in zip(columns, weights)]
        any_of = functools.partial(functools.reduce, operator.or_)
        if is_zero:
            is_mixed = any_of(h & (w <= 0) for h, w in zip(hits, weights))
            is_mixed &= any_of(h & (w >= 0) for h, w in zip(hits, weights))
            return where(is_mixed, constant(0, dtype), math.nan)
        total = functools.reduce(operator.add, [where(h, w, 0) for h, w in zip(hits, weights)])
        return where(any_of(hits), total, math.nan)

    may_repeat = len(own_taps) > 1 and not filter_.is_ragged
    tables = [cx.map([taps, size], functools.partial(merged, is_zero=each)) for each in (False, True)[: 1 + may_repeat]]
    return Filter(size, taps, band(firsts, count), lambda j, n: [each.at([n, j]) for each in tables], is_ragged=True)


def cheapest_passes(
    cx: Context, x: Lazy, windows: Mapping[int, tuple[Index, Index]], may_join: bool = True
) -> list[list[int]]:
    """Plan a separable operation, given the outputs and the taps along each of its axes.

    It goes along all of them in one pass, or along one after another in the best order.
    """
    strides = cx.layout_of(x)
    contiguous = [axis for axis, size in enumerate(x.sizes) if strides[axis] == 1 and size != 1]

    def cost(plan: Sequence[Sequence[int]]) -> int:
        total, sizes = 0, list(x.sizes)
        for axes in plan:
            sizes = [windows[axis][0] if axis in axes else size for axis, size in enumerate(sizes)]
            loads = cx.count([windows[axis][1] for axis in axes])
            total += cx.count(sizes) * (loads * (1 if set(axes).isdisjoint(contiguous) else GATHER_COST) + STORE_COST)
        return total

    plans = [[[axis] for axis in order] for order in itertools.permutations(windows)]
    return min([*plans, [list(windows)]] if may_join and windows else plans, key=cost)


def filtered(cx: Context, x: Lazy, filters: Mapping[int, Filter]) -> Lazy:
    """Apply a filter along each of some axes."""
    may_join = _is_unrolled(product(each.taps for each in filters.values()))
    for axes in cheapest_passes(cx, x, {axis: (each.outputs, each.taps) for axis, each in filters.items()}, may_join):
        x = _one_pass(cx, x, [(axis, filters[axis]) for axis in axes])
    return x


def _is_unrolled(taps: Index) -> bool:
    return isinstance(taps, int) and taps <= MAX_UNROLLED


def _one_pass(cx: Context, x: Lazy, filters: Sequence[tuple[int, Filter]]) -> Lazy:
    sizes = x.sizes
    for axis, filter_ in filters:
        sizes = replaced(sizes, axis, filter_.outputs)
    if not _is_unrolled(filters[0][1].taps):
        ((axis, filter_),) = filters

        def tap(at: Indices, step: Indices) -> Term:
            return filter_.add_tap(None, x.at(replaced(at, axis, filter_.source(at[axis], *step))), at[axis], *step)

        return cx.fold("add", sizes, [filter_.taps], tap)

    def blend(at: Indices, point: Sequence[Source], rest: Sequence[tuple[int, Filter]]) -> Term:
        if not rest:
            return x.at(point)
        (axis, filter_), total = rest[0], None
        for n in range(cx.hint(filter_.taps)):
            value = blend(at, (*point[:axis], filter_.source(at[axis], n), *point[axis + 1 :]), rest[1:])
            total = filter_.add_tap(total, value, at[axis], n)
        assert total is not None
        return total

    return cx.map(sizes, lambda at: blend(at, at, filters))
