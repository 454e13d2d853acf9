"""What the system lets this process use: cores, and address space."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from firesteel.platform.loader import find_function
from firesteel.support import interrupts

THREAD_BYTES = 9 << 20  # the usual stack, and thread-local data


def cores() -> int:
    """How many threads can run at once."""
    return max(1, min([_processors(), *_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))]))


def _processors() -> int:
    """Under OMP_PROC_BIND, OpenMP has bound this thread to one place. It remembers what the process was given."""
    if count := find_function("omp_get_num_procs"):
        return int(ctypes.CFUNCTYPE(ctypes.c_int)(count)())
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _quotas(membership: Path, mounts: Path) -> list[int]:
    """In whole cores: that of the process's control group, and those of the groups above it."""
    found = []
    for folder, names in _groups(membership, mounts):
        with interrupts.suppress(OSError, ValueError):  # a group with no quota has "max", or no such file
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            found += [quota // period] if quota > 0 else []
    return found


def _groups(membership: Path, mounts: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Each folder with its files for the quota and the period. A container may see its own group as the root."""
    lines = []
    with interrupts.suppress(OSError):
        lines = membership.read_text().splitlines()
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            own = Path(group.lstrip("/"))
            for each in (own, *own.parents):
                yield mounts / ("cpu" if controllers else "") / each, names


def has_room(size: int) -> bool:
    """Whether so many more bytes could be mapped. No page is touched."""
    with interrupts.suppress(OSError):
        mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE).close()
        return True
    return False


def is_out_of_memory(error: BaseException) -> bool:
    """torch's allocator for the CPU raises a plain RuntimeError."""
    is_from_the_cpu = type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
    return is_from_the_cpu or isinstance(error, (MemoryError, torch.OutOfMemoryError))


def require_room(size: int, purpose: str) -> None:
    """Call this ahead of native code that ends the process when it runs out of memory, as LLVM and OpenMP do."""
    if not has_room(size):
        raise MemoryError(f"{purpose} may need {size >> 20} MB, which this process cannot map")
