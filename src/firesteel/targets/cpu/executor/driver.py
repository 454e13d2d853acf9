"""The native code that runs a plan: a table of kernels and their arguments (see plan.py).

It is the same for every program, so compile time follows the distinct kernels and not the number of steps.
"""

from __future__ import annotations

import functools

import torch

from firesteel.llvm.function import Module
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.machine import Machine
from firesteel.llvm.ssa import PointerValue, SSAValue
from firesteel.platform.interface import HUGE_PAGE
from firesteel.runtime.cpu.binding import BRIEF_SPINS
from firesteel.targets.cpu.executor import launch_table, team
from firesteel.targets.cpu.executor.operands import Operands
from firesteel.targets.cpu.executor.state import c_call, evaluate, field, own, steps_of
from firesteel.targets.cpu.kernel import WORK
from firesteel.torch_api import native as torch_native

int32, int64 = torch.int32, torch.int64
CLOCK_MONOTONIC, MADV_HUGEPAGE = 1, 14


@functools.cache
def driver(machine: Machine) -> Module:
    module = Module(machine)
    for emit in (_run, _allocate):
        b = IRBuilder(module)
        b.finish(emit.__name__.lstrip("_"), emit(b), export=True)
    module.exports["steps"] = module.subroutines["steps"]  # for a caller that brings its own threads
    return module


def _run(b: IRBuilder) -> SSAValue:
    """`run(threads, *ints, *floats, *tensors)` gives whether the error flag was set. Its state is a `State`.

    A long run is done in stretches. Between two it holds nothing but the GIL, and lets interrupts in.
    """
    state, arguments, count = b.parameter(), b.pointer_parameter(int64), b.parameter()
    table = b.at(c_call(b, "PyBytes_AsString", own(b, state, "table")), int64)
    slots, result = b.stack(int64, count + 1), b.variable(0)
    operands = Operands(b, state, table, arguments, count, slots)
    shared, words = b.stack(int32, team.WORDS), b.stack(int64, field(b, table, "most_words"))
    start, end = (shared + team.START).view(int64), (shared + team.END).view(int64)
    work, goes_on = b.stack(int64, 2), b.variable(True)

    def is_long() -> SSAValue:
        return b.load(work + 1) >= launch_table.WORK_TO_RELEASE_THE_GIL

    def hand_over() -> None:
        result.value = c_call(b, "PyObject_Vectorcall", own(b, state, "timed"), arguments, count, 0)

    def run() -> None:
        operands.read_numbers()
        b.store(shared, b.value(0, int32, team.WORDS))
        b.store(shared + team.MAY_PAUSE, b.value(1))
        evaluate(b, steps_of(b, table), slots, work)
        with b.repeat_while(lambda: goes_on.value):
            goes_on.value = b.value(False)
            with operands.held(words, is_long()):
                run_stretch()
                goes_on.value = b.load(end).ne(0)
            with b.when(goes_on.value, rarely=True):
                pause()
        with b.when(c_call(b, "PyErr_Occurred").eq(0)):
            _read_clock(b, table, field(b, table, "steps"))
            result.value = c_call(b, "PyBool_FromLong", b.load(shared + team.FAILED).to(int64))

    def run_stretch() -> None:
        has_progress, is_undo = field(b, table, "progress").ne(0), field(b, table, "is_undo").ne(0)
        progress = b.at(b.load(slots + field(b, table, "progress")), int64)
        with b.when(is_undo, rarely=True):
            b.store(shared + team.PROGRESS, b.load(progress))
        saved = b.variable(0)
        with b.when(is_long()):
            saved.value = c_call(b, "PyEval_SaveThread")
        _start_team(b, table, slots, shared, b.load(work))
        with b.when(is_long()):
            b.call("PyEval_RestoreThread", saved.value, declare=True)
        with b.when(has_progress & ~is_undo):
            b.store(progress, b.load(progress) + b.load(end + 1) - b.load(start + 1))

    def pause() -> None:
        for word in range(2):
            b.store(start + word, b.load(end + word))
        b.store((shared + team.NEXT_TASK).view(int64), b.value(0))
        answer = c_call(b, "PyObject_CallNoArgs", own(b, state, "pause"))
        b.call("Py_DecRef", answer, declare=True)
        goes_on.value = answer.ne(0)

    timers = b.load(b.at(field(b, table, "timers"), int64))
    b.either(timers.eq(0) | field(b, table, "clock").ne(0), run, hand_over)
    return result.value


def _read_clock(b: IRBuilder, table: PointerValue, step: SSAValue, is_my_task: SSAValue | bool = True) -> None:
    clock = field(b, table, "clock")
    with b.when(clock.ne(0) & is_my_task, rarely=True):
        c_call(b, "clock_gettime", CLOCK_MONOTONIC, b.at(clock, int64) + 2 * step, returns=int32)


def _start_team(b: IRBuilder, table: PointerValue, slots: PointerValue, shared: PointerValue, work: SSAValue) -> None:
    threads = b.min(b.load(slots + launch_table.THREADS), field(b, table, "most_threads"))
    steps = b.subroutine("steps", run_steps, "steps")

    def together() -> None:
        is_crowded = threads > field(b, table, "cores")
        b.store(shared + team.SPINS, b.select(is_crowded, BRIEF_SPINS, field(b, table, "spins")))
        job = b.stack(int64, 3)
        for position, pointer in enumerate((table, slots, shared)):
            b.store(job + position, pointer.address)
        b.call("GOMP_parallel", b.symbol(b.subroutine("member", member, "member")), job, threads, 0, declare=True)
        c_call(b, "pthread_setspecific", field(b, table, "pool_key"), 1, returns=int32)

    def member(m: IRBuilder) -> None:
        job = m.pointer_parameter(int64)
        place = (c_call(m, name, returns=int32).to(int64) for name in ("omp_get_thread_num", "omp_get_num_threads"))
        m.call(steps, *(m.at(m.load(job + position), int64) for position in range(3)), *place)

    is_worth_a_team = (threads > 1) & (work >= launch_table.WORK_FOR_A_TEAM)
    b.either(is_worth_a_team, together, lambda: b.call(steps, table, slots, shared, 0, 1))


def run_steps(b: IRBuilder) -> None:
    """What each thread does. All of them reach every barrier, and end their stretch at the same step."""
    table, slots, shared = (b.pointer_parameter(dtype) for dtype in (int64, int64, int32))
    thread, threads = b.parameter(), b.parameter()
    words = b.stack(int64, field(b, table, "most_words"))
    start, end = (shared + team.START).view(int64), (shared + team.END).view(int64)
    first = evaluate(b, steps_of(b, table), slots, words).address
    cursor, done = b.variable(b.select(b.load(start).eq(0), first, b.load(start))), b.variable(b.load(start + 1))
    work_left, goes_on = b.variable(threads * launch_table.WORK_BETWEEN_PAUSES), b.variable(True)
    is_first, was_alone = b.variable(True), b.variable(True)

    def head(name: str) -> SSAValue:
        return b.load(b.at(cursor.value, int64) + launch_table.StepHead._fields.index(name))

    def run_step() -> None:
        kernel, is_due = head("kernel"), head("undoes") <= b.load(shared + team.PROGRESS).to(int64)
        cursor.value = evaluate(b, b.at(cursor.value, int64) + len(launch_table.StepHead._fields), slots, words).address
        work_left.value -= b.load(words + WORK)
        wanted = b.max(b.min(b.load(words + WORK) // launch_table.WORK_FOR_A_THREAD, threads), 1)
        is_check, is_alone = kernel.eq(launch_table.CHECK), wanted.eq(1)
        # Steps that the first thread runs alone, one after the other, need no barrier between them.
        with b.when(~is_first.value & (is_check | ~(is_alone & was_alone.value))):
            team.barrier(b, shared, team.STEP_BARRIER, threads)
        _read_clock(b, table, done.value, thread.eq(0))
        is_first.value, was_alone.value = b.value(False), is_alone
        has_failed = is_check & b.atomic_load(shared + team.FAILED).ne(0)
        with b.when(is_check):  # a later step may set the flag, so all must have read it first
            team.barrier(b, shared, team.STEP_BARRIER, threads)
            is_first.value = b.value(True)
        with b.when(~is_check & is_due & (thread < wanted)):
            b.call(b.at(field(b, table, "kernels") + kernel, torch.uint8), words, thread, wanted, shared)
        done.value += 1
        goes_on.value = ~has_failed & (done.value < field(b, table, "steps"))
        cursor.value = b.select(goes_on.value, cursor.value, 0)

    with b.repeat_while(lambda: goes_on.value):
        run_step()
        with b.when(goes_on.value & (work_left.value < 0), rarely=True):
            goes_on.value = head("may_pause").eq(0) | b.load(shared + team.MAY_PAUSE).eq(0)
    with b.when(thread.eq(0)):
        b.store(end, cursor.value)
        b.store(end + 1, done.value)


def _allocate(b: IRBuilder) -> SSAValue:
    """`allocate(sizes, strides)`, both tuples, gives a new, dense CPU tensor. Its state is the dtype and its size."""
    state, arguments, _ = b.parameter(), b.pointer_parameter(int64), b.parameter()
    dtype = c_call(b, "PyLong_AsLongLong", c_call(b, "PyTuple_GetItem", state, 0))
    rank = c_call(b, "PyTuple_Size", b.load(arguments))
    numbers, handle, result = b.stack(int64, 2 * rank + 1), b.stack(int64, 1), b.variable(0)
    with b.loop(0, 2 * rank) as i:
        item = c_call(b, "PyTuple_GetItem", b.load(arguments + (i & 1)), i >> 1)
        b.store(numbers + ((i & 1) * rank + (i >> 1)), c_call(b, "PyLong_AsLongLong", item))

    def wrap() -> None:
        size = b.variable(c_call(b, "PyLong_AsLongLong", c_call(b, "PyTuple_GetItem", state, 1)))
        with b.loop(0, rank) as axis:
            size.value *= b.load(numbers + axis)
        with b.when(size.value >= HUGE_PAGE, rarely=True):
            _ask_for_huge_pages(b, b.load(handle), size.value)
        result.value = c_call(b, torch_native.WRAP, b.load(handle))
        c_call(b, torch_native.DELETE_HANDLE, b.load(handle))

    with b.when(c_call(b, "PyErr_Occurred").eq(0)):
        status = c_call(
            b, torch_native.EMPTY_STRIDED, rank, numbers, numbers + rank, dtype, 0, -1, handle, returns=int32
        )
        b.either(status.eq(0), wrap, lambda: c_call(b, "PyErr_NoMemory"))
    return result.value


def _ask_for_huge_pages(b: IRBuilder, handle: SSAValue, size: SSAValue) -> None:
    """A large block is often new to the process, and then a fault for each 4 KB costs more than the kernel does."""
    address = b.stack(int64, 1)
    with b.when(c_call(b, torch_native.DATA_POINTER, handle, address, returns=int32).eq(0)):
        start, end = (b.load(address) + HUGE_PAGE - 1) & -HUGE_PAGE, (b.load(address) + size) & -HUGE_PAGE
        with b.when(start < end):
            c_call(b, "madvise", start, end - start, MADV_HUGEPAGE, returns=int32)
