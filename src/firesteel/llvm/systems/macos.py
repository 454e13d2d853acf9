"""macOS on Apple silicon: its clock, and the kernel's `ulock`, with which libc++ too waits on an address.

The triple gives Apple's variant of the calling convention, so x18 is left alone and variadic arguments go on the stack.
That convention also has a caller extend integers of under 32 bits, which the IR never passes to C or takes from it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import int32, int64

from firesteel.llvm.systems.interface import System

if TYPE_CHECKING:
    from firesteel.llvm.ir_builder import IRBuilder
    from firesteel.llvm.ssa import PointerValue, SSAValue

CLOCK_UPTIME_RAW = 8
UL_COMPARE_AND_WAIT, ULF_WAKE_ALL, ULF_NO_ERRNO = 1, 0x100, 0x1000000
NO_TIMEOUT = 0


class MacOS(System):
    name = "macos"
    triples = {"aarch64": "aarch64-apple-macosx11.0-elf"}

    def emit_clock(self, b: IRBuilder) -> SSAValue:
        return b.call_for(int64, "clock_gettime_nsec_np", b.value(CLOCK_UPTIME_RAW, int32), declare=True)

    def emit_yield(self, b: IRBuilder) -> None:
        b.call_for(int32, "sched_yield", declare=True)

    def emit_wait(self, b: IRBuilder, word: PointerValue, value: SSAValue) -> None:
        operation = b.value(UL_COMPARE_AND_WAIT | ULF_NO_ERRNO, int32)
        unsigned = value.to(int64) & 0xFFFFFFFF  # the kernel compares all 64 bits
        b.call_for(int32, "__ulock_wait", operation, word, unsigned, b.value(NO_TIMEOUT, int32), declare=True)

    def emit_wake(self, b: IRBuilder, word: PointerValue, count: SSAValue) -> None:
        operation = b.value(UL_COMPARE_AND_WAIT | ULF_WAKE_ALL | ULF_NO_ERRNO, int32)
        b.call_for(int32, "__ulock_wake", operation, word, 0, declare=True)
