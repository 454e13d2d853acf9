"""Everything that depends on the operating system, behind one value: `current_platform()`.

Start at `interface.py`, which lists what a system must provide. `linux.py` is the one implementation, and a port adds
another beside it. `loader.py` and the checks for memory here are portable code on top. Nothing here imports LLVM.
"""

from __future__ import annotations

import sys

import torch

from firesteel.platform.interface import Platform
from firesteel.support.interrupts import suppress

THREAD_BYTES = 9 << 20  # the usual stack, and thread-local data


_current = Platform()
if sys.platform == "linux":
    from firesteel.platform.linux import Linux

    _current = Linux()


def current_platform() -> Platform:
    return _current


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
