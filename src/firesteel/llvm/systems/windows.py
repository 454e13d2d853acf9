"""Windows: the Win64 calling convention and its stack probes, the performance counter, and `WaitOnAddress`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import int32, int64

from firesteel.llvm.systems.interface import System

if TYPE_CHECKING:
    from firesteel.llvm.ir_builder import IRBuilder
    from firesteel.llvm.ssa import PointerValue, SSAValue

INFINITE = -1

# A stack grows by one guard page at a time. So a function with a large frame first calls this, with the frame's size in
# rax, to touch each page in order. It must keep every register: LLVM counts on r10 and r11 too.
STACK_PROBE = bytes.fromhex(
    "5152"  # push rcx; push rdx
    "488d4c2418"  # lea rcx, [rsp + 24]
    "4889ca"  # mov rdx, rcx
    "4829c2"  # sub rdx, rax
    "4881e900100000"  # next: sub rcx, 4096
    "4839d1"  # cmp rcx, rdx
    "480f42ca"  # cmovb rcx, rdx
    "8401"  # test [rcx], al
    "4839d1"  # cmp rcx, rdx
    "77eb"  # ja next
    "5a59c3"  # pop rdx; pop rcx; ret
)


class Windows(System):
    name = "windows"
    triples = {"x86_64": "x86_64-pc-windows-msvc-elf"}
    support_routines = {"__chkstk": STACK_PROBE}
    function_attributes = ('"frame-pointer"="non-leaf"',)  # which the loader's unwind table describes

    def emit_clock(self, b: IRBuilder) -> SSAValue:
        answers = b.stack(int64, 2)
        b.call_for(int32, "QueryPerformanceCounter", answers, declare=True)
        b.call_for(int32, "QueryPerformanceFrequency", answers + 1, declare=True)
        ticks, frequency = b.load(answers), b.load(answers + 1)
        seconds = b.divide(ticks, frequency)  # apart, or the product would overflow
        return seconds * 10**9 + b.divide((ticks - seconds * frequency) * 10**9, frequency)

    def emit_yield(self, b: IRBuilder) -> None:
        b.call_for(int32, "SwitchToThread", declare=True)

    def emit_wait(self, b: IRBuilder, word: PointerValue, value: SSAValue) -> None:
        b.call_for(int32, "WaitOnAddress", word, b.spill(value), int32.itemsize, b.value(INFINITE, int32), declare=True)

    def emit_wake(self, b: IRBuilder, word: PointerValue, count: SSAValue) -> None:
        b.call("WakeByAddressAll", word, declare=True)
