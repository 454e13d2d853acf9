"""macOS on Apple silicon: `MAP_JIT`, the LLVM OpenMP runtime that torch ships, and `sysctl`."""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import operator
import os
import struct
from pathlib import Path
from typing import Any

from firesteel.platform.interface import OpenMP, Processor
from firesteel.platform.posix import TORCH_EXTENSION, Posix, libc, libc_with_gil
from firesteel.support.interrupts import synchronous

MAP_JIT = 0x800
MUTEX_SIGNATURE = 0x32AAABA7  # of `PTHREAD_MUTEX_INITIALIZER`
# Linux's name for each feature, by the one under hw.optional.arm.
FEATURES = {"LSE": "atomics", "FP16": "asimdhp", "DotProd": "asimddp", "I8MM": "i8mm", "BF16": "bf16"}
FAST_CORES = "hw.perflevel0"  # the others are efficiency cores


class MacOS(Posix):
    system = "macos"
    openmp = OpenMP.LLVM
    unlocked_mutexes = (struct.pack("q56x", MUTEX_SIGNATURE),)
    # Each import of a Mach-O file names its library. So torch has its own libomp, even if the process has another.
    search_order = TORCH_EXTENSION, None

    # Machine code

    def map_code(self, code: bytes) -> mmap.mmap:
        """A hardened program may lack the entitlement for `MAP_JIT`, and have the one for `mprotect`."""
        everything = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
        try:
            memory = mmap.mmap(-1, max(len(code), 1), flags=mmap.MAP_PRIVATE | MAP_JIT, prot=everything)
        except synchronous(OSError):
            return super().map_code(code)
        # While this thread may write such pages, it can execute none. So one call of C takes all three steps, and
        # no signal handler, finalizer or interrupt comes between them.
        protect = libc_with_gil.pthread_jit_write_protect_np
        steps: list[tuple[Any, Any]] = [(protect, False), (memory.write, code), (protect, True)]
        list(itertools.starmap(operator.call, steps))
        self.flush_instruction_cache(ctypes.addressof(ctypes.c_char.from_buffer(memory)), len(memory))
        return memory

    def flush_instruction_cache(self, start: int, size: int) -> None:
        libc.sys_icache_invalidate(ctypes.c_void_p(start), ctypes.c_size_t(size))

    # Memory

    def trim_heap(self) -> None:
        libc.malloc_zone_pressure_relief(None, ctypes.c_size_t(0))  # all that it can, of every zone

    # The processor

    def processor(self) -> Processor:
        model = _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(errors="replace")
        features = [name for key, name in FEATURES.items() if _number(f"hw.optional.arm.FEAT_{key}")]
        return Processor(f"arm64 {model}", features)

    def cache_sizes(self) -> dict[int, int]:
        """A cluster of cores shares its L2, so each counts on a part."""
        l1, l2, sharers = (_number(f"{FAST_CORES}.{name}") for name in ("l1dcachesize", "l2cachesize", "cpusperl2"))
        return {level: size for level, size in ((1, l1), (2, l2 // max(sharers, 1))) if size}

    def cores(self) -> int:
        """Count the performance cores, as torch does. An even share on any other would hold a team up."""
        return _number(f"{FAST_CORES}.logicalcpu") or self.processors()

    # Files

    def cache_home(self) -> Path:
        return Path(os.path.expanduser("~/Library/Caches"))


@functools.cache
def _sysctl(name: str) -> bytes:
    """Give no bytes for a name that this release of macOS lacks."""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    has_failed = libc.sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if has_failed else value.raw[: size.value]


def _number(name: str) -> int:
    return int.from_bytes(_sysctl(name), "little")
