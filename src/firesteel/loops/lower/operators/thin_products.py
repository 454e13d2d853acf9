"""Matmuls that would fill no register tile, or would leave one after a few steps. They become ordinary loops."""

from __future__ import annotations

import functools

from firesteel.loops.ir.axes import Indices
from firesteel.loops.ir.index import at_most
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.construction import contiguous_along, jointly
from firesteel.loops.lower.stages import Lazy
from firesteel.loops.lower.term_math import fma
from firesteel.loops.lower.terms import Term, constant, widened


def thin_product(cx: Context, left: Lazy, right: Lazy) -> Lazy | None:
    """None if it takes a GEMM. These loops fuse with their neighbors, and store whole rows in order."""
    limits = cx.target.gemm
    rows, depth, columns = *left.sizes[-2:], right.sizes[-1]
    sizes = (*left.sizes[:-1], columns)
    if left.rank > 2 and at_most(columns, limits.tiny_columns) and at_most(columns * depth, limits.tiny_elements):
        return cx.fold("add", sizes, [depth], lambda at, k: left.at((*at[:-1], *k)) * right.at((*at[:-2], *k, at[-1])))
    if isinstance(depth, int) and depth <= limits.thin_depth:

        def unrolled(matrix: Lazy, at: Indices) -> Term:
            total = constant(0, widened(left.dtype))
            for k in range(depth):
                total = fma(left.at((*at[:-1], k)), matrix.at((*at[:-2], k, at[-1])), total)
            return total

        is_flat = left.rank == 2 and isinstance(rows, int) and rows <= limits.tiny_columns
        if is_flat and not cx.target.fits_cache(cx.count(right.sizes)):  # which each row would fetch again
            column = lambda at: [unrolled(right, (row, *at)) for row in range(cx.hint(rows))]
            return jointly(cx, (columns,), (1, 0), column).permute([1, 0])
        return cx.map(sizes, functools.partial(unrolled, contiguous_along(cx, right, right.rank - 1)))
    is_tiny = left.rank == 2 and all(
        at_most(2, side) and at_most(side, limits.tiny_columns) for side in (rows, columns)
    )
    is_slow = is_tiny and not cx.target.fits_cache(cx.count(left.sizes))
    cx.prefer_aten_if(is_slow, "ATen is faster for so long a sum into so few")
    return None
