"""Embeddings and bags with `sparse=True`. A graph gives the parts of such a gradient, and the runtime joins them."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from firesteel.graph.functionalize.autograd_calls import Edge, GradFn
from firesteel.torch_api.autograd import expected_gradients

aten = torch.ops.aten
_EMBEDDING, _BAG = "EmbeddingBackward0", "EmbeddingBagBackward0"
_MAX = 2  # a mode of bags


class SparseLookup(NamedTuple):
    table: Edge
    indices: Tensor
    rows: Tensor  # of the gradient, one for each index
    table_rows: int
    padding: int


def is_sparse_lookup(function: GradFn) -> bool:
    if function.name() not in (_EMBEDDING, _BAG) or not function._saved_sparse or function._saved_scale_grad_by_freq:
        return False
    if function.name() == _BAG and function._saved_mode == _MAX:  # whose winners are rows of the real table
        return False
    table, slot = function.next_functions[0]
    return table is not None and type(expected_gradients(table)[slot][0][0]) is int


def differentiate_lookup(function: GradFn, gradient: Tensor) -> tuple[SparseLookup, list[Tensor | None]]:
    """Also return a gradient for each of the function's `next_functions`, with None for the table."""
    table, indices = Edge(*function.next_functions[0]), function._saved_indices
    count = int(expected_gradients(table.function)[table.slot][0][0])
    padding = ctypes.c_int64(function._saved_padding_idx).value  # it comes unsigned
    if function.name() == _EMBEDDING:
        return SparseLookup(table, indices.clone(), gradient.contiguous(), count, padding), [None]
    # The rows are the dense gradient of a table that has one for each index.
    offsets, mode, scales = function._saved_offsets, function._saved_mode, function._saved_per_sample_weights
    bags, entries = function._saved_result1, torch.arange(indices.shape[0], dtype=indices.dtype, device=indices.device)
    layout = offsets, bags, function._saved_result2, function._saved_result3
    rows = aten._embedding_bag_backward(gradient, entries, *layout, indices.shape[0], False, mode, False, scales)
    of_scales = None
    if function.next_functions[1][0] is not None:
        operands = function._saved_weight, indices, offsets, bags
        of_scales = aten._embedding_bag_per_sample_weights_backward(gradient, *operands, mode, padding)
    return SparseLookup(table, indices.clone(), rows, count, padding), [None, of_scales]
