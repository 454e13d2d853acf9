"""Converts between the fixed layouts of backward graphs and those of eager, which follow the gradients that arrive."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel.support.strides import copy_with_strides, same_addresses


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def restore_layout(saved: Tensor, layout: tuple[Any, ...]) -> Tensor:
    """Give a saved tensor the layout that kernels rely on, after an unpack hook or an assignment to `.data`."""
    if layout_of(saved) == layout:
        return saved
    sizes, strides, dtype, device = layout
    if saved.shape != sizes:
        raise RuntimeError(f"a tensor of shape {tuple(sizes)} was saved for backward, and is now {tuple(saved.shape)}")
    return copy_with_strides(saved.to(device, dtype), strides)


def dense_in_order(gradient: Tensor, order: list[int] | tuple[int, ...] | None) -> Tensor:
    """Make a gradient dense, with its axes in this order from the outermost. None means contiguous."""
    if gradient.layout != torch.strided:
        gradient = gradient.to_dense()
    gradient = gradient.resolve_conj().resolve_neg()
    if order is None:
        return gradient.contiguous()
    return gradient.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def stride_pattern(gradient: Tensor | None) -> Hashable:
    """Return the part of a gradient's layout that decides the layouts of those made from it, whatever its sizes."""
    if gradient is None or gradient.layout != torch.strided:
        return None
    return tuple(_axis_order(gradient.stride())), tuple(map(bool, gradient.stride())), gradient.is_contiguous()


class GradientLayout(NamedTuple):
    """How eager once laid out a gradient."""

    sizes: torch.Size
    strides: tuple[int, ...]

    @staticmethod
    def of(gradient: Tensor | None) -> GradientLayout | None:
        if gradient is None or gradient.layout != torch.strided:
            return None
        return GradientLayout(gradient.shape, gradient.stride())

    def apply(self, gradient: Tensor) -> Tensor:
        if gradient.shape == self.sizes:
            is_right = same_addresses(self.sizes, self.strides, gradient.stride())
            return gradient if is_right else copy_with_strides(gradient, self.strides)
        repeats = [size > 1 and not stride for size, stride in zip(self.sizes, self.strides)]
        distinct = gradient[tuple(slice(1 if each else None) for each in repeats)]
        return dense_in_order(distinct, _axis_order(self.strides)).expand(gradient.shape)


def _axis_order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])
