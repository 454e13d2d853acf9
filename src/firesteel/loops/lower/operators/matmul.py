"""Lowers ATen's matrix products and attention to contractions.

Biases and scales are ordinary operations here. Fusion moves them into the epilogue.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from firesteel.loops.ir.contraction import Attention, AttentionGradients, Matmul, compute_dtype
from firesteel.loops.ir.index import Index, at_most, product
from firesteel.loops.lower.axes import Indices, replaced
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.lazy import Lazy
from firesteel.loops.lower.rules import lowers, require, static
from firesteel.loops.lower.sibling_gemms import merged_with_siblings
from firesteel.loops.lower.terms import Term
from firesteel.runtime.ops.attention import FLASH, FLASH_BACKWARD, attend, attend_backward

aten = torch.ops.aten

FLOATS = {torch.float32, torch.float64, torch.bfloat16, torch.float16}


def require_floats(*tensors: Lazy | None) -> None:
    dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
    require(len(dtypes) == 1 and dtypes <= FLOATS, "its operands are not of one float type")


def widened(cx: Context, tensor: Lazy) -> Lazy:
    """For an operand that is read many times where it lies."""
    return cx.cast(tensor, compute_dtype(tensor.dtype))


@lowers(aten.mm.default, aten.bmm.default)
def matmul(cx: Context, left: Lazy, right: Lazy) -> Lazy:
    require_floats(left, right)
    if cx.node.target is aten.mm.default and (merged := merged_with_siblings(cx, left)) is not None:
        return merged
    if left.rank == 3 and (batch := left.merged(0) or right.merged(0)):  # heads are then read where they lie
        unmerged = (each.reshape((*batch, *each.sizes[1:])) for each in (left, right))
        return matmul(cx, *unmerged).reshape((*left.sizes[:2], right.sizes[2]))
    limits, columns = cx.target.gemm, right.sizes[-1]
    if (
        left.rank > 2
        and at_most(columns, limits.tiny_columns)
        and at_most(columns * left.sizes[-1], limits.tiny_elements)
    ):
        return _tiny_products(cx, left, right)
    if left.rank == 2 and (parts := parts_of_the_sum(cx, left.sizes[0], right.sizes[1], left.sizes[1])) > 1:
        return _in_parts(cx, left, right, parts)
    return _product(cx, left, right)


def _tiny_products(cx: Context, left: Lazy, right: Lazy) -> Lazy:
    """A batch of matrices that would fill no tile is an ordinary reduction, which fuses with its neighbours."""

    def term(at: Indices, by: Indices) -> Term:
        return left.at((*at[:-1], *by)) * right.at((*at[:-2], *by, at[-1]))

    return cx.fold("add", (*left.sizes[:-1], right.sizes[-1]), left.sizes[-1:], term)


def parts_of_the_sum(cx: Context, rows: Index, columns: Index, depth: Index) -> int:
    split = cx.target.gemm.split_k
    if split is None or not (at_most(rows, split.side) and at_most(columns, split.side)):
        return 1
    fitting = cx.hint(depth) // split.depth
    return 1 if fitting < split.min_parts else min(1 << fitting.bit_length() - 1, split.max_parts)


def _in_parts(cx: Context, left: Lazy, right: Lazy, parts: int) -> Lazy:
    """Their number does not depend on the threads, so neither does the result."""
    (rows, depth), columns = left.sizes, right.sizes[1]

    def stretches(count: int, start: Index, length: Index) -> Lazy:
        lefts = left.view([count, rows, length], lambda at: (at[1], start + at[0] * length + at[2]))
        rights = right.view([count, length, columns], lambda at: (start + at[0] * length + at[1], at[2]))
        return _product(cx, lefts, rights)

    pieces, covered = stretches(parts, 0, depth // parts), depth // parts * parts
    total = cx.fold("add", (rows, columns), (parts,), lambda at, by: pieces.at((*by, *at)))
    if covered == depth:
        return total
    return cx.pointwise(operator.add, total, stretches(1, covered, depth - covered).reshape([rows, columns]))


def _product(cx: Context, left: Lazy, right: Lazy) -> Lazy:
    sizes, dtype = (*left.sizes[:-1], right.sizes[-1]), compute_dtype(left.dtype)
    if (dot := cx.target.dot_product(left.dtype)) and not cx.trades_exactness:
        left = left if at_most(dot.min_work, product(sizes) * left.sizes[-1]) else widened(cx, left)
    last_two = len(sizes) - 1, len(sizes) - 2
    return cx.contract(Matmul(), [left, right], sizes, dtype, innermost=[None, last_two], result_innermost=-1)[0]


@lowers(aten.mv.default)
def matrix_vector(cx: Context, matrix: Lazy, vector: Lazy) -> Lazy:
    return matmul(cx, vector.reshape([1, *vector.sizes]), matrix.permute([1, 0])).reshape(matrix.sizes[:1])


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def add_matmul(cx: Context, bias: Lazy, left: Lazy, right: Lazy, *, beta: Any = 1, alpha: Any = 1) -> Lazy:
    require_floats(bias, left, right)
    require(static(alpha, beta)[0] != 0, "alpha is 0, where BLAS libraries differ on whether a NaN shows")
    if (merged := merged_with_siblings(cx, left)) is not None:
        return merged
    result = (matrix_vector if right.rank == 1 else matmul)(cx, left, right)
    if alpha != 1:
        result = cx.emit(aten.mul.Tensor, result, alpha)
    return result if beta == 0 else cx.emit(aten.add.Tensor, result, bias, alpha=beta)


def _attention_node(
    query: Lazy,
    key: Lazy,
    value: Lazy,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Lazy | None = None,
    visible: Lazy | None = None,
    scale: float | None = None,
    **steps: Any,
) -> Attention:
    """Only `attend` has `visible` and the settings of its `steps`."""
    require_floats(query, key, value)
    width, _ = static(query.sizes[3], value.sizes[3])
    require(dropout_p == 0 and isinstance(scale, int | float | None))
    require(key.sizes[:3] == value.sizes[:3] and key.sizes[0] == query.sizes[0] and query.sizes[1] % key.sizes[1] == 0)
    require(steps or not is_causal or scale is None or scale > 0)  # ATen scales the -inf of hidden scores too
    require(attn_mask is None or (attn_mask.dtype in FLOATS and attn_mask.rank <= 4))
    scale = 1 / math.sqrt(width) if scale is None else float(scale)
    return Attention(scale, bool(is_causal), **steps, as_written=bool(steps))


def _masks(cx: Context, key: Lazy, settings: dict[str, Any]) -> list[Lazy | None]:
    """With four axes and a value for each key. The other axes stay as small as they are."""

    def by_key(mask: Lazy) -> Lazy:
        return mask.expand([*((1,) * (4 - mask.rank) + mask.sizes)[:3], key.sizes[2]])

    added, visible = settings.get("attn_mask"), settings.get("visible")
    return [added and by_key(widened(cx, added)), visible and by_key(visible)]


@lowers(FLASH, attend)
def attention(cx: Context, query: Lazy, key: Lazy, value: Lazy, *options: Any, **settings: Any) -> Sequence[Lazy]:
    node = _attention_node(query, key, value, *options, **settings)
    operands = [widened(cx, query), key, value, *_masks(cx, key, settings)]
    rows, dtype = tuple(query.sizes[:3]), compute_dtype(query.dtype)
    sizes = (*rows, value.sizes[3])
    return cx.contract(node, operands, sizes, dtype, innermost=[3] * 5, result_innermost=-1, extras=[(rows, dtype)])


@lowers(FLASH_BACKWARD, attend_backward)
def attention_gradients(
    cx: Context,
    gradient: Lazy,
    query: Lazy,
    key: Lazy,
    value: Lazy,
    result: Lazy,
    logsumexp: Lazy,
    *options: Any,
    **settings: Any,
) -> Sequence[Lazy]:
    node = _shared_out(cx, _attention_node(query, key, value, *options, **settings), query, key)
    gradient = widened(cx, gradient)
    # A plain softmax sums the weights' gradients. An infinite gradient gives those both signs, and their sum is NaN.
    term = (lambda g, y: g * y + g * 0) if node.forward.as_written and not node.forward.is_safe else Term.__mul__
    overlap = cx.emit(aten.sum.dim_IntList, cx.pointwise(term, gradient, result), [3])
    operands = [widened(cx, query), key, value, *_masks(cx, key, settings), gradient, logsumexp, overlap]
    pieces = (query, node.parts), (key, node.shares), (value, node.shares)
    extras = [(replaced(each.sizes, 1, each.sizes[1] * count), gradient.dtype) for each, count in pieces]
    results = cx.contract(node, operands, None, gradient.dtype, innermost=[3] * 6 + [None] * 2, extras=extras)[-3:]
    return [_added_up(cx, result, each.sizes, count) for result, (each, count) in zip(results, pieces)]


def _shared_out(cx: Context, forward: Attention, query: Lazy, key: Lazy) -> AttentionGradients:
    group = query.sizes[1] // key.sizes[1]
    if not isinstance(group, int):
        return AttentionGradients(forward)
    return AttentionGradients(
        forward, *cx.target.split_attention_gradients(cx.count(key.sizes[:2]), group, cx.hint(key.sizes[2]))
    )


def _added_up(cx: Context, pieces: Lazy, sizes: Sequence[Index], count: int) -> Lazy:
    if count == 1:
        return pieces
    return cx.fold("add", sizes, (count,), lambda at, by: pieces.at(replaced(at, 1, at[1] * count + by[0])))
