"""What firesteel needs from an operating system."""

from __future__ import annotations

import mmap
import os
import platform
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch

from firesteel.errors import CompilerError

if TYPE_CHECKING:
    from firesteel.llvm.ir_builder import IRBuilder
    from firesteel.llvm.ssa import PointerValue, SSAValue

HUGE_PAGE = 2 << 20


class Processor(NamedTuple):
    """Identifies the CPU in the keys of the compile cache."""

    model: str
    features: list[str]


class Platform:
    """A system without a port: it offers what portable Python does, and refuses native code. A port overrides it.

    The `emit_` methods write LLVM IR with the builder that they are given. The others serve a warm start too.
    """

    # Why native code cannot run here, or None if it can.
    refusal: str | None = f"firesteel makes native code for Linux only, and this system is {sys.platform}"
    no_follow_flag = 0  # for `os.open`, to refuse a symbolic link
    thread_pool_imports: frozenset[str] = frozenset()  # the functions that `emit_parallel` calls, which may be missing
    mutex_functions: tuple[str, str]  # those that lock and unlock a `std::mutex`

    # Machine code

    def elf_triple(self, process_triple: str) -> str:
        """Give LLVM's target triple for ELF objects whose code runs in this process."""
        raise CompilerError(self.refusal)

    def map_code(self, code: bytes) -> mmap.mmap:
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

    def emit_advise_huge_pages(self, b: IRBuilder, start: SSAValue, size: SSAValue) -> None:
        """Ask for huge pages in a range that is aligned to `HUGE_PAGE`."""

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

    def emit_clock(self, b: IRBuilder) -> SSAValue:
        """Read a monotonic clock, in nanoseconds."""
        raise CompilerError(self.refusal)

    # Threads

    def thread_pool(self) -> int | None:
        """Give the handle that `emit_parallel` takes, or None if kernels must run on one thread."""
        return None

    def emit_parallel(
        self, b: IRBuilder, pool: SSAValue, threads: SSAValue, function: str, argument: PointerValue
    ) -> None:
        """Call `function(argument, thread, team_size)` on each thread of a team of at most `threads`, and join.

        `pool` is the handle from `thread_pool`, or 0 from a caller that has none.
        """
        b.call(function, argument, 0, 1)

    def emit_yield(self, b: IRBuilder) -> None:
        """Let another thread have this core, if one is waiting for it."""

    def emit_wait(self, b: IRBuilder, word: PointerValue, value: SSAValue) -> None:
        """Sleep while the int32 at `word` equals `value`. Returning early is allowed."""

    def emit_wake(self, b: IRBuilder, word: PointerValue, count: SSAValue) -> None:
        """Wake up to `count` threads that sleep on `word`."""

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

    def is_private(self, status: os.stat_result) -> bool:
        """Whether only this user, or an administrator, can write to a file or folder."""
        return False
