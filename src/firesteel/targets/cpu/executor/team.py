"""The state that a team of threads shares while it runs a table: an error flag, a task counter and barriers.

It is an array of int32 on the caller's stack. Fields that different threads write lie on separate cache lines.
"""

from __future__ import annotations

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import PointerValue, SSAValue
from firesteel.platform import current_platform

FAILED, SPINS = 0, 1
NEXT_TASK = 16  # an int64
STEP_BARRIER, KERNEL_BARRIER = 32, 64  # two, since a kernel may use only a part of the team
ARRIVED, GENERATION, SLEEPERS = 0, 16, 17  # within a barrier
WORDS = 96

ISB_FULL_SYSTEM = 15


def barrier(b: IRBuilder, team: PointerValue, which: int, threads: SSAValue) -> None:
    """Wait for `threads` threads. Passing the barrier also rewinds the task counter."""
    with b.when(threads > 1):
        b.call(b.subroutine("barrier", _emit_barrier, "barrier"), team, team + which, threads)


def _emit_barrier(b: IRBuilder) -> None:
    """A centralized barrier with a generation count, whose waiters spin and then sleep."""
    team, state = b.pointer_parameter(torch.int32), b.pointer_parameter(torch.int32)
    threads = b.parameter()
    generation = b.atomic_load(state + GENERATION)

    def release() -> None:
        b.store(state + ARRIVED, b.value(0))
        b.store((team + NEXT_TASK).view(torch.int64), b.value(0))
        b.atomic_add(state + GENERATION, 1)
        with b.when(b.atomic_load(state + SLEEPERS).ne(0), rarely=True):
            current_platform().emit_wake(b, state + GENERATION, threads)

    def wait() -> None:
        spins = b.variable(b.load(team + SPINS))
        with b.repeat_while(lambda: b.atomic_load(state + GENERATION).eq(generation)):
            spins.value -= 1
            b.either(spins.value > 0, spin, sleep)

    def spin() -> None:
        if b.machine.is_x86:
            b.call("llvm.x86.sse2.pause", declare=True)
        else:
            b.call("llvm.aarch64.isb", b.value(ISB_FULL_SYSTEM, torch.int32), declare=True)

    def sleep() -> None:
        # A thread that spins for long may hold the core that the awaited one needs.
        b.atomic_add(state + SLEEPERS, 1)
        current_platform().emit_wait(b, state + GENERATION, generation)
        b.atomic_add(state + SLEEPERS, -1)

    b.either((b.atomic_add(state + ARRIVED, 1) + 1).eq(threads.to(torch.int32)), release, wait)
