"""Checks for address space ahead of native code that cannot recover from running out of it."""

from __future__ import annotations

import torch

from firesteel.platform import current_platform
from firesteel.support.interrupts import suppress

THREAD_BYTES = 9 << 20  # the usual stack, and thread-local data


def has_room(size: int) -> bool:
    """Whether `size` more bytes could be mapped. No page is touched."""
    with suppress(OSError):
        current_platform().map_memory(size).close()
        return True
    return False


def require_room(size: int, purpose: str) -> None:
    """Raise `MemoryError` unless `size` bytes can be mapped. LLVM and OpenMP would end the process instead."""
    if not has_room(size):
        raise MemoryError(f"{purpose} may need {size >> 20} MB, which this process cannot map")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` reports a failed allocation. torch's CPU allocator raises a plain `RuntimeError`."""
    is_from_the_cpu = type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
    return is_from_the_cpu or isinstance(error, (MemoryError, torch.OutOfMemoryError))
