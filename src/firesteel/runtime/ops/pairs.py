"""Complex tensors as *pairs*: real tensors with a last axis of two, which holds the real and the imaginary part.

The pairs of a lazily conjugated tensor are those in its memory, so the flag travels beside them.
"""

from __future__ import annotations

import torch
from torch import Tensor

from firesteel.support.strides import copy_with_strides


def to_pairs(tensor: Tensor, is_conjugated: bool) -> Tensor:
    """Return a view. A saved tensor or a gradient may come with another flag than was traced, and is then copied."""
    in_memory = tensor.conj() if is_conjugated else tensor
    if in_memory.is_conj() or in_memory.is_neg():
        in_memory = copy_with_strides(in_memory, in_memory.stride())
    return torch.view_as_real(in_memory)


def from_pairs(pairs: Tensor, is_conjugated: bool) -> Tensor:
    """Return a tensor over the same memory, which autograd does not take for a view."""
    if pairs.storage_offset() % 2:  # as for `torch.complex(x[1::2], x[2::2])`
        pairs = copy_with_strides(pairs, pairs.stride())
    tensor = torch.view_as_complex(pairs)
    return (tensor.conj() if is_conjugated else tensor).data


def clone_conjugate(tensor: Tensor) -> Tensor:
    """Copy a lazy conjugate and keep its flag, which later views count on."""
    return tensor.conj().clone().conj()


def interleave(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.stack([real, imaginary], -1)
