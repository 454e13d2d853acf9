"""Operations on a sparse COO tensor with one sparse dimension, in terms of its `indices`, [1, n], and its `values`."""

import torch
from torch import Tensor

from firesteel.torch_api.symbolic import assume


def coalesce(indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    rows, order = indices[0].sort(stable=True)
    slots = torch.nn.functional.pad(rows[1:] != rows[:-1], (1, 0)).cumsum(0)
    count = slots[-1].item() + 1
    assume(count >= 1)
    nothing = values.new_full((count, *values.shape[1:]), -0.0)  # which keeps the sign of any zero that is added
    sums = nothing.index_add(0, slots, values.index_select(0, order))
    return rows.new_zeros(count).index_copy(0, slots, rows)[None], sums


def add_into(dense: Tensor, indices: Tensor, values: Tensor, alpha: float | None) -> Tensor:
    return dense.index_add_(0, indices[0], values if alpha is None else values * alpha)


def mask(dense: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return indices.clone(), dense.index_select(0, indices[0])


def negate(indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    return indices.clone(), -values


def outline_of(tensor: Tensor) -> tuple[tuple[int, ...], bool] | None:
    """The shape of a real tensor and whether it is coalesced, or None if it is not of the kind that is traced."""
    if tensor.layout is not torch.sparse_coo or tensor.sparse_dim() != 1 or tensor.requires_grad:
        return None
    is_traced = tensor.is_cpu and tensor.is_floating_point() and tensor._nnz() > 1
    return (tuple(tensor.shape), tensor.is_coalesced()) if is_traced else None


def checks_invariants() -> bool:
    return bool(torch.sparse.check_sparse_tensor_invariants.is_enabled())
