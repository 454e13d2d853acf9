"""Compiled gradients take and give tensors in fixed layouts. Eager's take any, and give what follows from those."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel.support.strides import copy_with_strides


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def as_it_was(saved: Tensor, layout: tuple[Any, ...]) -> Tensor:
    """Kernels rely on a saved tensor's layout, which an unpack hook or an assignment to `.data` may have changed."""
    if layout_of(saved) == layout:
        return saved
    sizes, strides, dtype, device = layout
    if saved.shape != sizes:
        raise RuntimeError(f"a tensor of shape {tuple(sizes)} was saved for backward, and is now {tuple(saved.shape)}")
    return copy_with_strides(saved.to(device, dtype), strides)


def laid_out(gradient: Tensor, order: Sequence[int] | None) -> Tensor:
    """Dense, with its axes in this order from the outermost."""
    if gradient.layout != torch.strided:
        gradient = gradient.to_dense()
    gradient = gradient.resolve_conj().resolve_neg()
    if order is None:
        return gradient.contiguous()
    return gradient.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def pattern_of(gradient: Tensor | None) -> Hashable:
    """What of a gradient's layout decides that of the gradients which are made from it, whatever its sizes."""
    if gradient is None or gradient.layout != torch.strided:
        return None
    return tuple(_order(gradient.stride())), tuple(map(bool, gradient.stride())), gradient.is_contiguous()


class Arrangement(NamedTuple):
    """How eager once laid out a gradient."""

    sizes: torch.Size
    strides: tuple[int, ...]

    @staticmethod
    def of(gradient: Tensor | None) -> Arrangement | None:
        is_dense = gradient is not None and gradient.layout == torch.strided
        return Arrangement(gradient.shape, gradient.stride()) if gradient is not None and is_dense else None

    def apply(self, gradient: Tensor) -> Tensor:
        if gradient.shape == self.sizes:
            pairs = zip(self.sizes, self.strides, gradient.stride())
            is_right = all(size <= 1 or wanted == present for size, wanted, present in pairs)
            return gradient if is_right else copy_with_strides(gradient, self.strides)
        repeats = [size > 1 and not stride for size, stride in zip(self.sizes, self.strides)]
        distinct = gradient[tuple(slice(1 if each else None) for each in repeats)]
        return laid_out(distinct, _order(self.strides)).expand(gradient.shape)


def _order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])
