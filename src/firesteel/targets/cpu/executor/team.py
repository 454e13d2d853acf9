"""What the threads of one native call share: an error flag, their stretch of steps, barriers and a task counter.

It is an array of int32 on the caller's stack. Fields that different threads write lie on cache lines of their own.
"""

from __future__ import annotations

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import PointerValue, SSAValue

FAILED, SPINS = 0, 1
MAY_PAUSE, PROGRESS = 2, 3  # the latter is the call's, for an undo
START, END = (
    4,
    8,
)  # of a stretch of steps, two int64 each: the address of a step (0: the first, or none), and its number
NEXT_TASK = 16  # an int64
STEP_BARRIER, KERNEL_BARRIER = 32, 64  # two, since a kernel may use only a part of the team
ARRIVED, GENERATION, SLEEPERS = 0, 16, 17  # within a barrier
WORDS = 96

FUTEX_WAIT, FUTEX_WAKE = 128, 129  # private to the process


def barrier(b: IRBuilder, team: PointerValue, which: int, threads: SSAValue) -> None:
    """Wait for `threads` threads. Passing it also rewinds the task counter."""
    with b.when(threads > 1):
        b.call(b.subroutine("barrier", _barrier, "barrier"), team, team + which, threads)


def _barrier(b: IRBuilder) -> None:
    team, state, threads = b.pointer_parameter(torch.int32), b.pointer_parameter(torch.int32), b.parameter()
    generation = b.atomic_load(state + GENERATION)

    def release() -> None:
        b.store(state + ARRIVED, b.value(0))
        b.store((team + NEXT_TASK).view(torch.int64), b.value(0))
        b.atomic_add(state + GENERATION, 1)
        with b.when(b.atomic_load(state + SLEEPERS).ne(0), rarely=True):
            _futex(b, state + GENERATION, FUTEX_WAKE, threads)

    def wait() -> None:
        spins = b.variable(b.load(team + SPINS))
        with b.repeat_while(lambda: b.atomic_load(state + GENERATION).eq(generation)):
            spins.value -= 1
            b.either(spins.value > 0, pause, sleep)

    def pause() -> None:
        if b.machine.is_x86:
            b.call("llvm.x86.sse2.pause", declare=True)
        else:
            b.call("llvm.aarch64.isb", b.value(15, torch.int32), declare=True)

    def sleep() -> None:
        # A thread that spins for long may hold the core that the awaited one needs.
        b.atomic_add(state + SLEEPERS, 1)
        _futex(b, state + GENERATION, FUTEX_WAIT, generation.to(torch.int64))
        b.atomic_add(state + SLEEPERS, -1)

    b.either((b.atomic_add(state + ARRIVED, 1) + 1).eq(threads.to(torch.int32)), release, wait)


def _futex(b: IRBuilder, word: PointerValue, operation: int, argument: SSAValue) -> None:
    b.call("syscall", 202 if b.machine.is_x86 else 98, word, operation, argument, 0, declare=True)
