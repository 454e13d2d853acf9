"""The run-time library of host programs: what their Python calls, apart from kernels and ATen."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import addressof, c_int64
from typing import Any, NoReturn

import torch

from firesteel.runtime.cpu.occupancy import thread_limit
from firesteel.runtime.cpu.pools import Recycler, give_back, take
from firesteel.runtime.transactions.rollback import Escaping
from firesteel.support.interrupts import synchronous
from firesteel.support.strides import copy_with_strides, same_addresses
from firesteel.torch_api.native import begin_span, bump_versions, end_span, profiler

__all__ = [
    "KernelError", "Progress", "Recycler", "addressof", "begin_span", "bump_versions", "conform", "end_span",
    "give_back", "profiler", "roll_back", "stop_past_undoing", "take", "thread_limit", "view",
]  # fmt: skip

Progress = c_int64  # the steps that have run. The executor counts them, so no interrupt can come in between


class KernelError(RuntimeError):
    """A kernel set the error flag. The runtime answers by running the user's code eagerly, which raises its own."""

    def __init__(self) -> None:
        super().__init__("an index is out of range, a divisor is zero, or another check of an operator failed")


def view(base: torch.Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    return base.as_strided(sizes, strides, base.storage_offset() + offset)


def conform(tensor: torch.Tensor, dtype: torch.dtype, sizes: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    """Give an operator's result in the layout that kernels were compiled to read."""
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


def stop_past_undoing(*written: torch.Tensor) -> NoReturn:
    """Re-raise the current exception such that nobody runs the call again, since it has written inputs for good."""
    bump_versions(*written)
    try:
        raise
    except synchronous(Exception) as error:
        raise Escaping(error) from None
