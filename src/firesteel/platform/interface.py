"""What firesteel needs from an operating system."""

from __future__ import annotations

import ctypes
import enum
import mmap
import os
import platform
import stat
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch

from firesteel.errors import CompilerError

HUGE_PAGE = 2 << 20
_TEAM_QUERIES = "omp_get_thread_num", "omp_get_num_threads"

Memory: TypeAlias = "mmap.mmap | ctypes.Array[ctypes.c_char]"  # which is unmapped with the object


class Processor(NamedTuple):
    """Identifies the CPU in the keys of the compile cache."""

    model: str
    features: list[str]


class OpenMP(enum.Enum):
    """The interface of torch's OpenMP runtime: the functions that start a team. A build of torch may lack them."""

    NONE = frozenset[str]()
    GNU = frozenset({"GOMP_parallel", *_TEAM_QUERIES})
    LLVM = frozenset({"__kmpc_global_thread_num", "__kmpc_push_num_threads", "__kmpc_fork_call", *_TEAM_QUERIES})


class Platform:
    """A system without a port: it offers what portable Python does, and refuses native code. A port overrides it."""

    system = ""  # the name of the `llvm.systems.System` that this process's code is generated for

    # Why native code cannot run here, or None if it can.
    refusal: str | None = f"firesteel makes no native code for this system, which is {sysconfig.get_platform()}"
    has_run_on_hardware = False  # if not, a self-test precedes native code
    no_follow_flag = 0  # for `os.open`, to refuse a symbolic link
    openmp = OpenMP.NONE
    mutex_functions: tuple[str, str]  # those that lock and unlock a `std::mutex`
    unlocked_mutexes: tuple[bytes, ...] = ()  # what one may look like before its first use
    mutex_padding = range(0)  # the bytes of one that may hold anything
    way_to_privacy = "chmod 700"

    # Machine code

    def map_code(self, code: bytes) -> Memory:
        """Copy `code` to executable pages."""
        raise CompilerError(self.refusal)

    def find_function(self, name: str) -> int:
        """Give the address that torch's own libraries would bind `name` to, or 0."""
        return 0

    # Memory

    def map_memory(self, size: int, huge_pages: bool = False) -> mmap.mmap:
        """Map zeroed pages that a forked child does not share. They cost nothing until they are written."""
        return mmap.mmap(-1, size)

    def physical_memory(self) -> int:
        return sys.maxsize

    def trim_heap(self) -> None:
        """Return the C library's free memory to the system."""

    # The processor

    def processor(self) -> Processor:
        """Without the CPU's model, only its name tells this machine from another of the same architecture."""
        return Processor(f"{platform.machine()} {platform.node()} {torch.backends.cpu.get_cpu_capability()}", [])

    def cache_sizes(self) -> dict[int, int]:
        """Give the bytes of data cache at each level that is known."""
        return {}

    def processors(self) -> int:
        """Count the processors that this process may run on."""
        return os.cpu_count() or 1

    def cores(self) -> int:
        """Count the threads of this process that can run at once, which under a quota are fewer."""
        return self.processors()

    def cpu_time_of_others(self) -> float:
        """Give a clock of the seconds that other processes have spent on our processors. It stands still if unknown."""
        return 0.0

    # Threads

    def thread_pool(self) -> int | None:
        """Give the handle that the executor's pool takes, or None if kernels must run on one thread."""
        return 0 if self.openmp.value and all(map(self.find_function, self.openmp.value)) else None

    def scheduling_record(self, thread: int | None) -> object:
        """Give a value that differs from the last one if the thread with this native id may have run since."""
        return object()

    # The process

    def register_at_fork(self, **hooks: Callable[[], object]) -> None:
        """Like `os.register_at_fork`. A system that cannot fork ignores the hooks."""
        if sys.platform != "win32":
            os.register_at_fork(**hooks)

    def save_signal_action(self, number: int) -> Callable[[], object]:
        """Give a function that restores a signal's present C handler and flags, which `signal.signal` overwrites."""
        return lambda: None

    # Files

    def cache_home(self) -> Path:
        return Path(os.path.expanduser("~/.cache"))

    def is_private(self, file: Path | int) -> bool:
        """Whether only this user, or an administrator, can write to a folder or to an open file."""
        status = os.stat(file)
        is_ours = sys.platform != "win32" and status.st_uid in (os.geteuid(), 0)
        return is_ours and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)

    def change_file(self, change: Callable[[], object]) -> None:
        """Replace or remove a file that another process may have open."""
        change()
