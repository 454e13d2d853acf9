"""Strided layouts: the memory that a tensor covers, and copies with given strides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def last_offset(sizes: Sequence[Any], strides: Sequence[Any]) -> Any:
    """Return the offset of a non-empty layout's last element. It never branches, so sizes may be symbolic."""
    return sum((size - 1) * stride for size, stride in zip(sizes, strides))


def span(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """Count the elements from a layout's first to its last, gaps included."""
    return 0 if 0 in sizes else 1 + last_offset(sizes, strides)


def flat_view(tensor: Tensor) -> Tensor:
    """Return a 1-D alias of all the memory that a tensor spans, with no history and its own version counter."""
    return tensor.data.as_strided((span(tensor.shape, tensor.stride()),), (1,))


def same_addresses(sizes: Sequence[int], strides: Sequence[int], other: Sequence[int]) -> bool:
    """Tell whether two sets of strides agree on every axis that has more than one element."""
    return all(size == 1 or one == another for size, one, another in zip(sizes, strides, other))


def copy_with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """Copy a tensor into new memory with these strides. An axis of stride 0 keeps its first element."""
    copy = tensor.new_empty_strided(tensor.shape, strides)
    if all(strides):
        return copy.copy_(tensor)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct].copy_(tensor[distinct])
    return copy


def with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Return the tensor's values under exactly these strides, copying only if they lie otherwise."""
    if tensor.stride() == strides:
        return tensor
    if same_addresses(tensor.shape, tensor.stride(), strides):
        return tensor.as_strided(tensor.shape, strides).detach()
    return copy_with_strides(tensor, strides)
