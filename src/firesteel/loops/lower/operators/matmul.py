"""Lowers matmuls to contractions.

Biases and scales are ordinary operations here. Fusion moves them into the epilogue.
"""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from firesteel.loops.ir.axes import Indices
from firesteel.loops.ir.contraction import Matmul, SiblingMatmuls
from firesteel.loops.ir.index import Index, at_most, product
from firesteel.loops.lower import layout
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.promotion import ScalarArg, require_float
from firesteel.loops.lower.operators.thin_products import thin_product
from firesteel.loops.lower.operators.views import narrow
from firesteel.loops.lower.rules import aten, lowers, require, static
from firesteel.loops.lower.stages import BufferStage, Lazy
from firesteel.loops.lower.terms import Term, constant, holds, mask_of, where, widened
from firesteel.support.fx_nodes import args_of, operand, value_of


def widen(cx: Context, tensor: Lazy) -> Lazy:
    """Convert a 16-bit operand to float32 once, since the kernel reads it many times without packing it."""
    return cx.cast(tensor, widened(tensor.dtype))


@lowers(aten.mm.default, aten.bmm.default, any_sizes=True)
def matmul(cx: Context, left: Lazy, right: Lazy) -> Lazy:
    require_float(left, right)
    _require_sizes(cx, left, right)
    _require_no_faster_in_aten(cx, left, right)
    if cx.node.target is aten.mm.default and (merged := _merged_with_siblings(cx, left)) is not None:
        return merged
    if left.rank == 3 and (batch := left.merged(0) or right.merged(0)):  # heads are then read where they lie
        unmerged = (each.reshape((*batch, *each.sizes[1:])) for each in (left, right))
        return matmul(cx, *unmerged).reshape((*left.sizes[:2], right.sizes[2]))
    if (thin := thin_product(cx, left, right)) is not None:
        return thin
    depth, columns = left.sizes[-1], right.sizes[-1]
    if left.rank == 2 and columns == 1 != left.sizes[0]:  # kernels have their vectors along a row of the result
        return matmul(cx, right.permute([1, 0]), left.permute([1, 0])).permute([1, 0])
    if left.rank == 2 and (parts := split_k_parts(cx, left.sizes[0], columns, depth)) > 1:
        return _split_k(cx, left, right, parts)
    return _gemm(cx, left, right)


def _require_sizes(cx: Context, left: Lazy, right: Lazy) -> None:
    has_any_rows = left.rank == right.rank == 2 and left.sizes[0] != 0  # such as the tokens that chose an expert
    cx.require_elements(*[right] if has_any_rows else [left, right])
    for size, other in zip((*left.sizes[:-2], left.sizes[-1]), right.sizes):  # the batch, and K
        if size != other:
            cx.require_traced(size, other)


def _require_no_faster_in_aten(cx: Context, left: Lazy, right: Lazy) -> None:
    sizes = [cx.hint(size) for size in (*left.sizes[-2:], right.sizes[-1] if right.rank > 1 else 1)]
    is_faster = cx.target.prefers_aten(left.dtype, sizes, cx.is_constant(right))
    require(not is_faster, "ATen measures faster at this size, on this processor's matrix unit")


def split_k_parts(cx: Context, rows: Index, columns: Index, depth: Index) -> int:
    """Threads that divided a small result would each read a whole operand, so they divide a long K instead."""
    split = cx.target.gemm.split_k
    if split is None or not (at_most(rows, split.side) and at_most(columns, split.side)):
        return 1
    fitting = cx.hint(depth) // split.depth
    return 1 if fitting < split.min_parts else min(1 << fitting.bit_length() - 1, split.max_parts)


def _split_k(cx: Context, left: Lazy, right: Lazy, parts: int) -> Lazy:
    """The number of parts does not depend on the threads, so neither does the result."""
    rows, depth = left.sizes
    columns = right.sizes[1]

    def partial_sums(count: int, start: Index, length: Index) -> Lazy:
        lefts = left.view([count, rows, length], lambda at: (at[1], start + at[0] * length + at[2]))
        rights = right.view([count, length, columns], lambda at: (start + at[0] * length + at[1], at[2]))
        return _gemm(cx, lefts, rights)

    pieces = partial_sums(parts, 0, depth // parts)
    covered = depth // parts * parts
    total = cx.fold("add", (rows, columns), (parts,), lambda at, by: pieces.at((*by, *at)))
    if covered == depth:
        return total
    return cx.pointwise(operator.add, total, partial_sums(1, covered, depth - covered).reshape([rows, columns]))


def _gemm(cx: Context, left: Lazy, right: Lazy) -> Lazy:
    sizes = (*left.sizes[:-1], right.sizes[-1])
    dtype = widened(left.dtype)
    if (dot := cx.target.dot_product(left.dtype)) and not cx.trades_exactness:
        left = left if at_most(dot.min_work, product(sizes) * left.sizes[-1]) else widen(cx, left)
    last_two = len(sizes) - 1, len(sizes) - 2
    return cx.contract(Matmul(), [left, right], sizes, dtype, innermost=[None, last_two])[0]


@lowers(aten.mv.default)
def matrix_vector(cx: Context, matrix: Lazy, vector: Lazy) -> Lazy:
    return matmul(cx, vector.reshape([1, *vector.sizes]), matrix.permute([1, 0])).reshape(matrix.sizes[:1])


@lowers(aten.addmm.default, any_sizes=True)
@lowers(aten.baddbmm.default, aten.addmv.default)
def add_matmul(cx: Context, bias: Lazy, left: Lazy, right: Lazy, *, beta: ScalarArg = 1, alpha: ScalarArg = 1) -> Lazy:
    require_float(bias, left, right)
    _require_sizes(cx, left, right)
    require(static(alpha, beta)[0] != 0, "alpha is 0, where BLAS libraries differ on whether a NaN shows")
    _require_no_faster_in_aten(cx, left, right)
    if (merged := _merged_with_siblings(cx, left)) is not None:
        return merged
    result = (matrix_vector if right.rank == 1 else matmul)(cx, left, right)
    if alpha != 1:
        result = cx.emit(aten.mul.Tensor, result, alpha)
    return result if beta == 0 else cx.emit(aten.add.Tensor, result, bias, alpha=beta)


class _Sibling(NamedTuple):
    node: fx.Node
    weights: Lazy
    bias: Lazy | None


def _merged_with_siblings(cx: Context, left: Lazy) -> Lazy | None:
    """Merge linear layers of one input whose results are split into heads, such as attention's three projections.

    With few rows, each is too small to parallelize well. Merged, they have one barrier and the input is packed once.
    The weights are read in place. A layer that something pointwise follows is left alone, to keep that as its epilogue.
    The first sibling lowers all of them.
    """
    node = cx.node
    limits = cx.target.gemm
    if node.target not in (aten.mm.default, aten.addmm.default) or cx.values[shared := operand(node, -2)] is not left:
        return None
    if node in cx.values:
        return cx.values[node]
    alike = [each for each in shared.users if each.target is node.target and each.args[-2] is shared]
    if len(alike) < 2 or not at_most(left.sizes[0], limits.sibling_rows):
        return None
    family = [member for each in sorted(alike) if each not in cx.values and (member := _as_sibling(cx, each, left))]
    widths = static(*[member.weights.sizes[1] for member in family])
    width = math.gcd(*widths)
    if len(family) < 2 or family[0].node is not node or width < limits.sibling_width:
        return None

    ends = list(itertools.accumulate(each // width for each in widths))
    sizes = (left.sizes[0], ends[-1], width)
    operands = [left, *[member.weights for member in family]]
    innermost = [None, *[0] * len(family)]
    (products,) = cx.contract(SiblingMatmuls(width), operands, sizes, widened(left.dtype), innermost=innermost)

    def with_bias(point: Indices) -> Term:
        total = constant(0, products.dtype)
        for (_, _, bias), start, end in zip(family, [0, *ends], ends):
            assert bias is not None
            inside = mask_of((point[1], start, end))
            total = where(holds(inside), bias.at([(point[1] - start) * width + point[2]], inside), total)
        return products.at(point) + total

    whole = cx.map(sizes, with_bias) if node.target is aten.addmm.default else products
    whole = cx.cast(whole, left.dtype).reshape([left.sizes[0], ends[-1] * width])
    for member, columns, end in zip(family, widths, ends):
        cx.values[member.node] = narrow(whole, 1, end * width - columns, columns)
    return cx.values[node]


def _as_sibling(cx: Context, node: fx.Node, left: Lazy) -> _Sibling | None:
    """None unless its weights and bias are static buffers, with the weights laid out as `nn.Linear` has them."""
    *biases, _, right = args_of(node)
    is_transposed = right.target is aten.t.default or (right.target is aten.permute.default and right.args[1] == [1, 0])
    operands: list[Any] = [cx.values.get(each) for each in (right.args[0] if is_transposed else right, *biases)]
    if node.kwargs or not all(_is_static_buffer(each) and each.dtype == left.dtype for each in operands):
        return None
    weights = operands[0].permute([1, 0]) if is_transposed else operands[0]
    bias = operands[1] if biases else None
    depth, columns = weights.sizes
    view = layout.strided(weights)
    if view is None or view.strides != (1, depth) or (bias and bias.sizes != (columns,)):
        return None
    return _Sibling(node, weights, bias) if _ends_in_heads(node, columns) else None


def _is_static_buffer(tensor: object) -> bool:
    if not isinstance(tensor, Lazy) or not isinstance(tensor.stage, BufferStage) or tensor.is_opaque:
        return False
    return all(isinstance(size, int) and size > 0 for size in tensor.sizes)


def _ends_in_heads(node: fx.Node, columns: object) -> bool:
    """Whether all that reads the result sees its columns split up, and the result need not be a tensor of its own."""
    is_view = lambda user: getattr(user.target, "is_view", False) or user.target is aten._unsafe_view.default

    def reads_heads(view: fx.Node, is_split: bool) -> bool:
        if not isinstance(example := value_of(view), torch.Tensor) or example.dim() == 0:
            return False
        is_split |= isinstance(example.shape[-1], int) and example.shape[-1] != columns
        return all(reads_heads(u, is_split) if is_view(u) else is_split and u.op != "output" for u in view.users)

    return reads_heads(node, False)
