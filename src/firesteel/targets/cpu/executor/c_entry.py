"""Generates the executor, `firesteel_run` of `runtime/cpu/abi.py`. It imports nothing from CPython or torch.

It interprets a table and is the same for every program, so compile time follows the distinct kernels and not the
number of steps.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import int32, int64

from firesteel.llvm.function import Module
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.machine import Machine
from firesteel.llvm.ssa import PointerValue, SSAValue
from firesteel.platform import current_platform
from firesteel.platform.interface import Platform
from firesteel.runtime.cpu import abi
from firesteel.targets.cpu.executor import launch_table

# A team of threads shares an array of int32 on the caller's stack: an error flag, a task counter and barriers.
# Fields that different threads write lie on separate cache lines.
FAILED, SPINS = 0, 1
NEXT_TASK = 16  # an int64
STEP_BARRIER, KERNEL_BARRIER = 32, 64  # two, since a kernel may use only a part of the team
ARRIVED, GENERATION, SLEEPERS = 0, 16, 17  # within a barrier
TEAM_WORDS = 96
ISB_FULL_SYSTEM = 15


class CStruct:
    """Emits accesses to a C struct of int64 fields."""

    def __init__(self, fields: Sequence[str], start: PointerValue) -> None:
        self._fields, self.start = fields, start

    def __getitem__(self, name: str) -> SSAValue:
        return self.start.builder.load(self.start + self._fields.index(name))

    def __setitem__(self, name: str, value: SSAValue) -> None:
        self.start.builder.store(self.start + self._fields.index(name), value)

    def pointer(self, name: str, dtype: torch.dtype = int64) -> PointerValue:
        return self.start.builder.at(self[name], dtype)

    @property
    def end(self) -> PointerValue:
        return self.start + len(self._fields)


class _TeamJob(NamedTuple):
    """What each thread of the team is given. The first thread moves the cursor, so the others need a copy of it."""

    context: int
    table: int
    slots: int
    team: int
    cursor: int
    first_step: int
    registers: int
    progress: int  # for an undo: how far the failed call had come
    is_paused: int
    timed_step: int  # whose clock is running


def evaluate_row(
    b: IRBuilder, row: PointerValue, slots: PointerValue, words: PointerValue, registers: PointerValue | None = None
) -> PointerValue:
    """Fill `words` from a row of terms, and give the row's end. A row outside the steps needs no registers."""
    length = b.load(row) * abi.TERM_WORDS
    word, total = b.variable(0), b.variable(0)
    with b.loop(0, length, abi.TERM_WORDS) as term:
        slot, register, coefficient, ends_word = (b.load(row + (term + part)) for part in (1, 2, 3, 4))
        factor = coefficient if registers is None else coefficient * b.load(registers + register)
        total.value += b.load(slots + slot) * factor
        b.store(words + word.value, total.value)
        word.value += ends_word
        total.value &= ends_word - 1
    return row + (length + 1)


def _step_head(table: CStruct, number: SSAValue) -> CStruct:
    return CStruct(abi.StepHead._fields, table.end + number * len(abi.StepHead._fields))


def _copy(b: IRBuilder, source: PointerValue, target: PointerValue, count: SSAValue) -> None:
    with b.loop(0, count) as at:
        b.store(target + at, b.load(source + at))


@functools.cache
def executor(machine: Machine, platform: Platform) -> Module:
    b = IRBuilder(Module(machine))
    context = CStruct(abi.RunContext._fields, b.pointer_parameter(int64))
    table = CStruct(abi.TableHead._fields, b.pointer_parameter(int64))
    slots = b.pointer_parameter(int64)
    cursor = CStruct(abi.RunCursor._fields, b.pointer_parameter(int64))

    shared = b.stack(int32, TEAM_WORDS)
    b.store(shared, b.value(0, int32, TEAM_WORDS))
    b.store(shared + FAILED, cursor["has_failed"])
    work = b.stack(int64, 1)
    evaluate_row(b, _step_head(table, table["steps"]).start, slots, work)
    registers = b.stack(int64, table["registers"])
    _copy(b, cursor.end, registers, table["registers"])
    b.store(registers + abi.ONE_REGISTER, b.value(1))
    progress = b.at(b.load(slots + table["progress_slot"]), int64)

    job = CStruct(_TeamJob._fields, b.stack(int64, len(_TeamJob._fields)))
    pointers = {"context": context.start, "table": table.start, "slots": slots, "team": shared, "cursor": cursor.start}
    for name, pointer in {**pointers, "registers": registers}.items():
        job[name] = pointer.address
    job["first_step"] = cursor["next_step"]
    job["timed_step"] = table["steps"]
    job["progress"] = b.value(0)
    with b.when(table["is_undo"].ne(0), rarely=True):
        job["progress"] = b.load(progress)

    steps = b.subroutine("steps", lambda each: _emit_steps(each, platform), "steps")
    threads = b.min(b.load(slots + abi.THREADS_SLOT), context["max_threads"])

    def in_parallel() -> None:
        b.store(shared + SPINS, b.select(threads > context["cores"], abi.BRIEF_SPINS, context["spins"]))
        platform.emit_parallel(b, context["thread_pool"], threads, steps, job.start)

    is_worth_a_team = (threads > 1) & (b.load(work) >= launch_table.WORK_FOR_A_TEAM)
    b.either(is_worth_a_team, in_parallel, lambda: b.call(steps, job.start, 0, 1))

    with b.when(table["progress_slot"].ne(0) & table["is_undo"].eq(0)):
        b.store(progress, b.load(progress) + cursor["next_step"] - job["first_step"])
    cursor["has_failed"] = b.load(shared + FAILED)
    _switch_clocks(b, platform, job, table["steps"], b.value(True))
    outcome = b.select(cursor["has_failed"].ne(0), abi.RunStatus.CHECK_FAILED.value, abi.RunStatus.DONE.value)
    b.finish(abi.ENTRY, b.select(job["is_paused"].ne(0), abi.RunStatus.PAUSED.value, outcome), export=True)
    return b.module


def _emit_steps(b: IRBuilder, platform: Platform) -> None:
    """The loop of each thread. All of them reach every barrier, and stop at the same step."""
    job = CStruct(_TeamJob._fields, b.pointer_parameter(int64))
    thread, threads = b.parameter(), b.parameter()
    context = CStruct(abi.RunContext._fields, job.pointer("context"))
    table = CStruct(abi.TableHead._fields, job.pointer("table"))
    slots, shared = job.pointer("slots"), job.pointer("team", int32)
    words, registers = b.stack(int64, table["max_words"]), b.stack(int64, table["registers"])
    _copy(b, job.pointer("registers"), registers, table["registers"])

    next_step = b.variable(job["first_step"])
    work_left = b.variable(threads * launch_table.WORK_BETWEEN_PAUSES)
    is_synchronized = b.variable(True)  # the team has done nothing since it started, or since its last barrier
    was_alone = b.variable(True)
    has_stopped, is_paused = b.variable(False), b.variable(False)

    with b.repeat_while(lambda: (next_step.value < table["steps"]) & ~has_stopped.value):
        number = next_step.value
        step = _step_head(table, number)
        evaluate_row(b, table.start + step["row"], slots, words, registers)
        work, operation = b.load(words), step["operation"]
        wanted = b.max(b.min(work // launch_table.WORK_FOR_A_THREAD, threads), 1)
        is_kernel = operation >= 0
        waits = ~is_kernel & (operation >= abi.Instruction.READ.value)

        # Consecutive steps that the first thread runs alone need no barrier between them.
        with b.when(~is_synchronized.value & (waits | (is_kernel & ~(wanted.eq(1) & was_alone.value)))):
            barrier(b, shared, STEP_BARRIER, threads)
        _switch_clocks(b, platform, job, number, thread.eq(0))
        next_step.value = number + 1

        def run_kernel() -> None:
            with b.when((step["undoes"] <= job["progress"]) & (thread < wanted)):
                b.call(b.at(context["image"] + operation, torch.uint8), words, thread, wanted, shared)
            is_synchronized.value = b.value(False)
            was_alone.value = wanted.eq(1)

        def wait() -> None:
            has_stopped.value = b.atomic_load(shared + FAILED).ne(0)
            with b.when(operation.eq(abi.Instruction.READ.value)):
                b.store(registers + step["register"], b.load(b.at(b.load(words + 1), torch.uint8)))
            barrier(b, shared, STEP_BARRIER, threads)  # a later step may write either, so all must have read them
            is_synchronized.value = b.value(True)

        def compute() -> None:
            left, right = b.load(words + 1), b.load(words + 2)
            b.store(registers + step["register"], _compute(b, operation, left, right))
            is_taken = operation.eq(abi.Instruction.JUMP.value) & (left < right)
            next_step.value = b.select(is_taken, step["target"], number + 1)

        b.first_that_holds([(is_kernel, run_kernel), (waits, wait), (True, compute)])
        work_left.value -= work + launch_table.WORK_OF_A_STEP
        with b.when(work_left.value < 0, rarely=True), b.when((next_step.value < table["steps"]) & ~has_stopped.value):
            is_paused.value = has_stopped.value = _step_head(table, next_step.value)["may_pause"].ne(0)

    with b.when(thread.eq(0)):
        cursor = CStruct(abi.RunCursor._fields, job.pointer("cursor"))
        cursor["next_step"] = next_step.value
        _copy(b, registers, cursor.end, table["registers"])
        job["is_paused"] = is_paused.value


def _compute(b: IRBuilder, instruction: SSAValue, left: SSAValue, right: SSAValue) -> SSAValue:
    result = left
    for code, value in {"MULTIPLY": left * right, "MINIMUM": b.min(left, right), "MAXIMUM": b.max(left, right)}.items():
        result = b.select(instruction.eq(abi.Instruction[code].value), value, result)
    chosen = b.variable(result)
    with b.when(instruction <= abi.Instruction.QUOTIENT.value):
        divisor = b.max(right, 1)
        sign = b.select(left < 0, -1, 0)  # the quotient of a negative number is that of its complement, complemented
        quotient = b.divide(left ^ sign, divisor) ^ sign
        chosen.value = b.select(instruction.eq(abi.Instruction.QUOTIENT.value), quotient, left - quotient * divisor)
    return chosen.value


def _switch_clocks(b: IRBuilder, platform: Platform, job: CStruct, step: SSAValue, is_due: SSAValue) -> None:
    """Stop the clock of the last step and start this one's, if the caller has asked for times."""
    context = CStruct(abi.RunContext._fields, job.pointer("context"))
    with b.when(context["clock"].ne(0) & is_due, rarely=True):
        now = platform.emit_clock(b)
        for word, change in ((2 * job["timed_step"], now), (2 * step, 0 - now), (2 * step + 1, b.value(1))):
            b.store(context.pointer("clock") + word, b.load(context.pointer("clock") + word) + change)
        job["timed_step"] = step


def barrier(b: IRBuilder, team: PointerValue, which: int, threads: SSAValue) -> None:
    """Wait for `threads` threads. Passing the barrier also rewinds the task counter."""
    with b.when(threads > 1):
        b.call(b.subroutine("barrier", _emit_barrier, "barrier"), team, team + which, threads)


def _emit_barrier(b: IRBuilder) -> None:
    """A centralized barrier with a generation count, whose waiters spin and then sleep."""
    team, state = b.pointer_parameter(int32), b.pointer_parameter(int32)
    threads = b.parameter()
    generation = b.atomic_load(state + GENERATION)

    def release() -> None:
        b.store(state + ARRIVED, b.value(0))
        b.store((team + NEXT_TASK).view(int64), b.value(0))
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
            b.call("llvm.aarch64.isb", b.value(ISB_FULL_SYSTEM, int32), declare=True)

    def sleep() -> None:
        # A thread that spins for long may hold the core that the awaited one needs.
        b.atomic_add(state + SLEEPERS, 1)
        current_platform().emit_wait(b, state + GENERATION, generation)
        b.atomic_add(state + SLEEPERS, -1)

    b.either((b.atomic_add(state + ARRIVED, 1) + 1).eq(threads.to(int32)), release, wait)
