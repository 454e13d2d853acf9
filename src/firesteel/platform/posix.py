"""What Linux and macOS share: `mmap` and `mprotect`, `dlsym`, pthreads and signals."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from collections.abc import Callable

import torch

from firesteel.errors import CompilerError
from firesteel.platform.interface import Platform

TORCH_EXTENSION = torch._C.__file__
SIGACTION_BYTES = 256  # more than any `struct sigaction` has

libc = ctypes.CDLL(None)
libc_with_gil = ctypes.PyDLL(None)


class Posix(Platform):
    refusal = None
    no_follow_flag = os.O_NOFOLLOW
    mutex_functions = "pthread_mutex_lock", "pthread_mutex_unlock"
    search_order: tuple[str | None, ...]  # libraries, each with those that it needs. None is the whole process

    def map_code(self, code: bytes) -> mmap.mmap:
        memory = self.map_memory(max(len(code), 1))
        memory.write(code)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        if libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(len(memory)), mmap.PROT_READ | mmap.PROT_EXEC):
            raise CompilerError("the system does not allow this process to make memory executable")
        self.flush_instruction_cache(start, len(memory))
        return memory

    def flush_instruction_cache(self, start: int, size: int) -> None:
        """On Arm, instruction fetch does not see stores by itself."""
        raise NotImplementedError

    @classmethod
    @functools.cache
    def find_function(cls, name: str) -> int:
        for path in cls.search_order:
            if (function := getattr(ctypes.CDLL(path), name, None)) is not None:
                return ctypes.cast(function, ctypes.c_void_p).value or 0
        return 0

    def map_memory(self, size: int, huge_pages: bool = False) -> mmap.mmap:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def physical_memory(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def save_signal_action(self, number: int) -> Callable[[], object]:
        action = ctypes.create_string_buffer(SIGACTION_BYTES)
        libc.sigaction(number, None, action)
        return functools.partial(libc.sigaction, number, action, None)
