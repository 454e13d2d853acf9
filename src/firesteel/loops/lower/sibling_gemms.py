"""Merges linear layers of one input whose results are split into heads, such as attention's three projections.

With few rows each is too small to share out well. Merged, they have one barrier and their rows are packed once. The
weights stay where they lie. Products that something elementwise follows are not merged, since they would lose it as
their epilogue.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch
from torch import fx

from firesteel.loops.ir.contraction import SiblingMatmuls, compute_dtype
from firesteel.loops.ir.index import at_most
from firesteel.loops.lower import layout
from firesteel.loops.lower.axes import Indices
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.lazy import Lazy, Source
from firesteel.loops.lower.rules import static
from firesteel.loops.lower.terms import Term, constant, holds, mask_of, where

aten = torch.ops.aten

MOST_ROWS, NARROWEST = 128, 64
LINEAR = aten.mm.default, aten.addmm.default


class Member(NamedTuple):
    node: fx.Node
    weights: Lazy
    bias: Lazy | None


def merged_with_siblings(cx: Context, left: Lazy) -> Lazy | None:
    """The result of the node that is being lowered, if it has siblings. The first of them lowers all."""
    node = cx.node
    if node.target not in LINEAR or not isinstance(shared := node.args[-2], fx.Node) or cx.values[shared] is not left:
        return None
    if node in cx.values:
        return cx.values[node]
    alike = [each for each in shared.users if each.target is node.target and each.args[-2] is shared]
    if len(alike) < 2 or not at_most(left.sizes[0], MOST_ROWS):
        return None
    family = [member for each in sorted(alike) if each not in cx.values and (member := _member(cx, each, left))]
    widths = static(*[member.weights.sizes[1] for member in family])
    width = math.gcd(*widths)
    if len(family) < 2 or family[0].node is not node or width < NARROWEST:
        return None

    rows, ends = left.sizes[0], list(itertools.accumulate(each // width for each in widths))
    operands, sizes = [left, *[member.weights for member in family]], (rows, ends[-1], width)
    whole = products = cx.contract(
        SiblingMatmuls(width), operands, sizes, compute_dtype(left.dtype), innermost=[None] + [0] * len(family)
    )[0]

    def with_bias(point: Indices) -> Term:
        total = constant(0, products.dtype)
        for (_, _, bias), start, end in zip(family, [0, *ends], ends):
            assert bias is not None
            inside = mask_of((point[1], start, end))
            total = where(holds(inside), bias.at([(point[1] - start) * width + point[2]], inside), total)
        return products.at(point) + total

    if node.target is aten.addmm.default:
        whole = cx.map(sizes, with_bias)
    whole = cx.cast(whole, left.dtype).reshape([rows, ends[-1] * width])
    for member, columns, end in zip(family, widths, ends):
        cx.values[member.node] = _columns(whole, end * width - columns, columns)
    return cx.values[node]


def _columns(matrix: Lazy, first: int, count: int) -> Lazy:
    return matrix.view([matrix.sizes[0], count], lambda at: (at[0], at[1] + first))


def _member(cx: Context, node: fx.Node, left: Lazy) -> Member | None:
    *biases, _, right = node.args
    assert isinstance(right, fx.Node)
    is_turned = right.target is aten.t.default or (right.target is aten.permute.default and right.args[1] == [1, 0])
    weights, *rest = operands = [cx.values.get(each) for each in (right.args[0] if is_turned else right, *biases)]  # type: ignore[arg-type]
    if node.kwargs or not all(isinstance(each, Lazy) and _is_given(each, left.dtype) for each in operands):
        return None
    assert weights is not None
    weights = weights.permute([1, 0]) if is_turned else weights
    view, (depth, columns) = layout.strided(weights), weights.sizes
    if view is None or view.strides != (1, depth) or any(bias.sizes != (columns,) for bias in rest if bias):
        return None
    return Member(node, weights, rest[0] if rest else None) if _ends_in_heads(node, columns) else None


def _is_given(tensor: Lazy, dtype: torch.dtype) -> bool:
    is_static = all(isinstance(size, int) and size > 0 for size in tensor.sizes)
    is_plain = isinstance(tensor.stage, Source) and tensor.stage.buffer.strides is not None
    return is_plain and is_static and tensor.dtype == dtype


def _ends_in_heads(node: fx.Node, columns: object) -> bool:
    """Whether all that reads the result sees its columns split up, and the result need not be a tensor of its own."""
    is_view = lambda user: getattr(user.target, "is_view", False) or user.target is aten._unsafe_view.default

    def reads_heads(view: fx.Node, is_split: bool) -> bool:
        if not isinstance(example := view.meta.get("val"), torch.Tensor) or example.dim() == 0:
            return False
        is_split |= isinstance(example.shape[-1], int) and example.shape[-1] != columns
        return all(reads_heads(u, is_split) if is_view(u) else is_split and u.op != "output" for u in view.users)

    return reads_heads(node, False)
