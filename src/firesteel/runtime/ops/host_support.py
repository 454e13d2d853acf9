"""What generated host code calls, apart from kernels and ATen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from firesteel.runtime.cpu.arenas import give_back, take
from firesteel.runtime.cpu.recycling import Recycler
from firesteel.support.strides import copy_with_strides, same_addresses
from firesteel.torch_api.native import begin_span, bump_versions, end_span, profiler

__all__ = ["KernelError", "Recycler", "bump_versions", "conform", "give_back", "roll_back", "take", "view"]
__all__ += ["begin_span", "end_span", "profiler"]


class KernelError(RuntimeError):
    """A kernel set the error flag. The runtime answers by running the user's code eagerly, which raises its own."""

    def __init__(self) -> None:
        super().__init__("an index is out of range, a divisor is zero, or another check of an operator failed")


def view(base: torch.Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    return base.as_strided(sizes, strides, base.storage_offset() + offset)


def conform(tensor: torch.Tensor, dtype: torch.dtype, sizes: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    """An operator's result, in the layout that kernels were compiled to read."""
    if tensor.dtype is not dtype or tensor.shape != sizes:
        raise RuntimeError(f"an operator gave {tensor.dtype} {tuple(tensor.shape)}, but promised {dtype} {sizes}")
    actual = tensor.stride()
    if not (tensor.is_neg() or tensor.is_conj()):
        if actual == strides:
            return tensor
        if same_addresses(sizes, actual, strides):
            return tensor.as_strided(sizes, strides)
    return copy_with_strides(tensor, strides)


def roll_back(undo_log: Sequence[tuple[Any, ...]]) -> None:
    for undo, *arguments in reversed(undo_log):
        undo(*arguments)
