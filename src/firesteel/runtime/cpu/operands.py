"""Validates what kernels assume of a tensor that other code can reach.

Guards cannot vouch for it: its storage may have been released, and another thread may change it after they have run.
So the binding looks once more, and holds the storage while kernels run. This module is its slow path.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from firesteel.support.strides import span
from firesteel.torch_api.native import DTYPE_CODES

ANY = -1  # in place of a stride or a dtype
LOWEST_ON_A_GPU = 1 << 36


class Expected(NamedTuple):
    """The start of a tensor's row in a signature. Its strides follow. The compiler fills it with index expressions."""

    elements: Any
    span: Any  # elements, from the first to the last
    itemsize: int
    dtype: int
    rank: int


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether a tensor's elements exist: not if its storage was released or shrunk, or it is autograd's lazy zeros."""
    return tensor.is_meta or not tensor.numel() or _covers(tensor, span(tensor.shape, tensor.stride()))


def have_memory(tensors: Sequence[torch.Tensor]) -> bool:
    """Guard a GPU's tensors, which no binding of ours validates. Without memory, an address is only an offset."""
    return min(map(torch.Tensor.data_ptr, tensors)) >= LOWEST_ON_A_GPU or all(map(has_memory, tensors))


def _covers(tensor: torch.Tensor, elements: int) -> bool:
    start = tensor.storage_offset() * tensor.itemsize
    return start + elements * tensor.itemsize <= tensor.untyped_storage().nbytes() and tensor.data_ptr() > start


def hold(tensor: torch.Tensor, row: bytes) -> tuple[int, torch.Tensor]:
    """Give the address of the first element, and an alias that keeps it alive. Raise if the tensor has changed."""
    words = array("q", row)
    alias = tensor.data
    if not words:  # it is the host's own
        return alias.data_ptr(), alias
    expected, strides = Expected(*words[: len(Expected._fields)]), words[len(Expected._fields) :]
    is_alike = alias.is_cpu and alias.numel() == expected.elements
    if is_alike and not expected.elements:
        return 0, alias
    is_alike &= expected.dtype in (ANY, DTYPE_CODES.get(alias.dtype)) and expected.rank == alias.dim()
    if not is_alike or any(wanted not in (ANY, actual) for wanted, actual in zip(strides, alias.stride())):
        raise RuntimeError(f"a tensor has become {alias.dtype} {tuple(alias.shape)} while compiled code was using it")
    if not _covers(alias, expected.span):
        raise RuntimeError(f"a tensor of shape {tuple(alias.shape)} has no memory: its storage may have been released")
    return alias.data_ptr(), alias
