"""What generated host code calls, apart from kernels and ATen."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Sequence
from typing import Any

import torch

from firesteel.runtime.loader import address_of
from firesteel.runtime.recycling import Recycler, release_spares
from firesteel.torch_api.native import begin_span, bump_versions, end_span, profiler

__all__ = ["KernelError", "Recycler", "bump_versions", "conform", "give_back", "roll_back", "take", "view"]
__all__ += ["begin_span", "end_span", "profiler"]

HUGE_PAGE = 2 << 20
LARGEST_KEPT = 1 << 30


class KernelError(RuntimeError):
    """A kernel set the error flag. The runtime answers by running the user's code eagerly, which raises its own."""

    def __init__(self) -> None:
        super().__init__("an index is out of range, a divisor is zero, or another check of an operator failed")


class Block:
    """Memory that belongs to one call, from `take` to `give_back`."""

    __slots__ = ("_memory", "address", "size")

    def __init__(self, size: int) -> None:
        alignment = HUGE_PAGE if size >= HUGE_PAGE else mmap.PAGESIZE
        self.size = -(-(size + size // 8) // alignment) * alignment  # room for sizes that creep up
        self._memory = mmap.mmap(-1, self.size + alignment, flags=mmap.MAP_PRIVATE)
        self.address = -(-address_of(self._memory) // alignment) * alignment
        if size >= HUGE_PAGE:
            with contextlib.suppress(AttributeError, OSError):
                self._memory.madvise(mmap.MADV_HUGEPAGE)


# Fresh pages cost more than most kernels do, so all programs reuse the blocks of calls that have ended. A call
# that starts inside another, or on another thread, finds those of the running ones gone from this list.
_idle: list[Block] = []


def take(size: int) -> Block:
    try:
        block = _idle.pop()
    except IndexError:
        return Block(size)
    return block if block.size >= size else Block(size)


def give_back(block: Block) -> None:
    if block.size <= LARGEST_KEPT:
        _idle.append(block)


def release_memory() -> None:
    _idle.clear()
    release_spares()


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
        if all(size == 1 or given == wanted for size, given, wanted in zip(sizes, actual, strides)):
            return tensor.as_strided(sizes, strides)
    copy = torch.empty_strided(sizes, strides, dtype=dtype, device=tensor.device)
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)
    copy[once].copy_(tensor[once])
    return copy


def roll_back(undo_log: Sequence[tuple[Any, ...]]) -> None:
    for undo, *arguments in reversed(undo_log):
        undo(*arguments)
