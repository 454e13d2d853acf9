"""Where an embedding has far fewer rows than are looked up, the GEMMs next to it are done on its table instead.

A row that nobody looks up may hold anything, so each rule keeps such rows out of its sums.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.geometry import equal, size_hint
from firesteel.graph.optimize.rewrite import NewCall, RuleSet
from firesteel.support.fx_nodes import args_of, checkpoint_of, is_backward, operand, target_of, tensor_of
from firesteel.torch_api.symbolic import unbacked_scalars

aten = torch.ops.aten
_LEAST_USES = 4  # of a row, on average
_LEAST_WIDTH = 16  # of a row. With fewer columns the GEMM is no dearer than to gather its result

lookups = RuleSet()


@lookups(aten.mm.default, aten.addmm.default)
def multiply_table(node: Node) -> NewCall | None:
    """`table[indices] @ weight` is `(table @ weight)[indices]`."""
    *bias, rows, weight = args_of(node)
    if (lookup := _lookup_behind(rows)) is None or is_backward(node) or any(tensor_of(each).ndim > 1 for each in bias):
        return None
    table, indices = args_of(lookup)[:2]
    product = NewCall(target_of(node), *bias, table, weight, **node.kwargs)
    return NewCall(aten.embedding.default, product, NewCall(torch.flatten, indices))


@lookups(aten.mm.default)
def sum_gradients_for_the_weight(node: Node) -> NewCall | None:
    """That weight's gradient is a GEMM of the table with the sum of the gradients for each of its rows."""
    left, right = args_of(node)
    if left.target is not aten.t.default or (lookup := _lookup_behind(right)) is None or not is_backward(node):
        return None
    if not any(each.target is aten.embedding_dense_backward.default for each in operand(lookup, 1).users):
        return None  # to save a frozen table would take a copy, for less gain

    def gradient(gradients: Tensor, table: Tensor, indices: Tensor) -> Tensor:
        return _by_row(gradients, indices, table.shape[0]).t() @ table.where(
            _is_used(table, indices, table.shape[0]), 0
        )

    return NewCall(gradient, operand(left), *args_of(lookup)[:2])


@lookups(aten.embedding_dense_backward.default)
def sum_gradients_for_the_table(node: Node) -> NewCall | None:
    """And the table's gradient is a GEMM of those sums with the weight."""
    _, indices, count, padding, is_scaled = args_of(node)
    product = _unreshaped(operand(node))
    if product.target is not aten.mm.default or is_scaled or len(product.users) > 1 or len(operand(node).users) > 1:
        return None
    if not _is_worthwhile(tensor_of(product), count, tensor_of(indices)):
        return None

    def gradient(gradients: Tensor, weight: Tensor, indices: Tensor) -> Tensor:
        sums = _by_row(gradients, indices, count, padding)
        return (sums @ weight).where(_is_used(weight, indices, count, padding), 0)

    return NewCall(gradient, *product.args, indices)


def _unreshaped(node: Node) -> Node:
    while node.target is aten.view.default:
        node = operand(node)
    return node


def _lookup_behind(rows: Node) -> Node | None:
    lookup = _unreshaped(rows)
    if lookup.target is not aten.embedding.default or checkpoint_of(lookup):
        return None
    count = tensor_of(operand(lookup)).shape[0]
    return lookup if _is_worthwhile(tensor_of(rows), count, tensor_of(operand(lookup, 1))) else None


def _is_worthwhile(rows: Tensor, count: Any, indices: Tensor) -> bool:
    """In 16 bits the sums would round otherwise, and on a GPU their order would be a matter of chance."""
    if not rows.is_cpu or rows.dtype not in (torch.float32, torch.float64) or unbacked_scalars(rows):
        return False
    if type(count) is not int or not count or not equal(rows.shape[0], indices.numel()):
        return False
    return size_hint(rows.shape[0]) >= _LEAST_USES * count and size_hint(rows.shape[1]) >= _LEAST_WIDTH


def _by_row(values: Tensor, indices: Tensor, count: int, padding: int = -1) -> Tensor:
    return aten.embedding_dense_backward.default(values, indices.flatten(), count, padding, False)


def _is_used(like: Tensor, indices: Tensor, count: int, padding: int = -1) -> Tensor:
    return _by_row(like.new_ones(indices.numel(), 1), indices, count, padding) > 0
