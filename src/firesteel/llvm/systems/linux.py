"""Linux: the C library's clock, and futexes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from firesteel.llvm.systems.interface import System

if TYPE_CHECKING:
    from firesteel.llvm.ir_builder import IRBuilder
    from firesteel.llvm.ssa import PointerValue, SSAValue

CLOCK_MONOTONIC = 1
MADV_HUGEPAGE = 14
SYS_FUTEX = {"x86_64": 202, "aarch64": 98}
SYS_YIELD = {"x86_64": 24, "aarch64": 124}
FUTEX_WAIT_PRIVATE, FUTEX_WAKE_PRIVATE = 128, 129


class Linux(System):
    name = "linux"
    triples = {"x86_64": "x86_64-unknown-linux-gnu", "aarch64": "aarch64-unknown-linux-gnu"}

    def emit_clock(self, b: IRBuilder) -> SSAValue:
        timespec = b.stack(torch.int64, 2)
        b.call_for(torch.int32, "clock_gettime", CLOCK_MONOTONIC, timespec, declare=True)
        return b.load(timespec) * 10**9 + b.load(timespec + 1)

    def emit_yield(self, b: IRBuilder) -> None:
        b.call("syscall", SYS_YIELD[b.machine.architecture], b.at(b.value(0), torch.int32), 0, 0, 0, declare=True)

    def emit_wait(self, b: IRBuilder, word: PointerValue, value: SSAValue) -> None:
        _emit_futex(b, word, FUTEX_WAIT_PRIVATE, value.to(torch.int64))

    def emit_wake(self, b: IRBuilder, word: PointerValue, count: SSAValue) -> None:
        _emit_futex(b, word, FUTEX_WAKE_PRIVATE, count)

    def emit_advise_huge_pages(self, b: IRBuilder, start: SSAValue, size: SSAValue) -> None:
        b.call_for(torch.int32, "madvise", start, size, MADV_HUGEPAGE, declare=True)


def _emit_futex(b: IRBuilder, word: PointerValue, operation: int, argument: SSAValue) -> None:
    b.call("syscall", SYS_FUTEX[b.machine.architecture], word, operation, argument, 0, declare=True)
