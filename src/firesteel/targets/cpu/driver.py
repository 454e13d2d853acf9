"""The native code that runs a plan: a table of kernels and their arguments (see plan.py).

It is the same for every program, so compile time follows the distinct kernels and not the number of steps.
"""

from __future__ import annotations

import functools

import torch

from firesteel.runtime.host import HUGE_PAGE
from firesteel.runtime.native import BRIEF_SPINS, Header
from firesteel.targets.cpu import plan, team
from firesteel.targets.cpu.builder import Builder
from firesteel.targets.cpu.function import Module
from firesteel.targets.cpu.kernel import WORK
from firesteel.targets.cpu.machine import Machine
from firesteel.targets.cpu.values import Pointer, Value
from firesteel.torch_api import native as torch_native

int32, int64 = torch.int32, torch.int64
TYPE_OFFSET = object.__basicsize__ - 8  # of `ob_type` in an object
CLOCK_MONOTONIC, MADV_HUGEPAGE = 1, 14


@functools.cache
def driver(machine: Machine) -> Module:
    module = Module(machine)
    for emit in (_run, _allocate):
        b = Builder(module)
        b.finish(emit.__name__.lstrip("_"), emit(b), export=True)
    module.exports["steps"] = module.subroutines["steps"]  # for a caller that brings its own threads
    return module


def _c(b: Builder, name: str, *arguments: int | Value | Pointer, returns: torch.dtype = int64) -> Value:
    """Call a C function. Addresses travel as int64."""
    words = [each.address if isinstance(each, Pointer) else each for each in arguments]
    return b.call_for(returns, name, *words, declare=True)


def _field(b: Builder, table: Pointer, name: str) -> Value:
    return b.load(table + (Header._fields + plan.Counts._fields).index(name))


def _steps(table: Pointer) -> Pointer:
    return table + len(Header._fields + plan.Counts._fields)


def _run(b: Builder) -> Value:
    """`run(threads, *ints, *floats, *tensors)` gives whether the error flag was set.

    Its state is the table, and the Python function that takes its place while kernels are being timed.
    """
    state, arguments, count = b.parameter(), b.pointer_parameter(int64), b.parameter()
    table = b.at(_c(b, "PyBytes_AsString", _c(b, "PyTuple_GetItem", state, 0)), int64)
    slots, result = b.stack(int64, count + 1), b.variable(0)

    def hand_over() -> None:
        result.value = _c(b, "PyObject_Vectorcall", _c(b, "PyTuple_GetItem", state, 1), arguments, count, 0)

    def run() -> None:
        _unpack(b, table, arguments, count, slots)
        with b.when(_c(b, "PyErr_Occurred").eq(0)):
            shared = b.stack(int32, team.WORDS)
            b.store(shared, b.value(0, int32, team.WORDS))
            saved = _c(b, "PyEval_SaveThread")
            _start_team(b, table, slots, shared)
            _read_clock(b, table, _field(b, table, "steps"))
            b.call("PyEval_RestoreThread", saved, declare=True)
            result.value = _c(b, "PyBool_FromLong", b.load(shared + team.FAILED).to(int64))

    timers = b.load(b.at(_field(b, table, "timers"), int64))
    b.either(timers.eq(0) | _field(b, table, "clock").ne(0), run, hand_over)
    return result.value


def _read_clock(b: Builder, table: Pointer, step: Value, is_my_task: Value | bool = True) -> None:
    clock = _field(b, table, "clock")
    with b.when(clock.ne(0) & is_my_task, rarely=True):
        _c(b, "clock_gettime", CLOCK_MONOTONIC, b.at(clock, int64) + 2 * step, returns=int32)


def _unpack(b: Builder, table: Pointer, arguments: Pointer, count: Value, slots: Pointer) -> None:
    b.store(slots + plan.ONE, b.value(1))
    slots += plan.THREADS
    floats, tensors = _field(b, table, "first_float"), _field(b, table, "first_tensor")
    with b.loop(0, floats) as i:
        b.store(slots + i, _c(b, "PyLong_AsLongLong", b.load(arguments + i)))
    with b.loop(floats, tensors) as i:
        b.store(slots + i, _c(b, "PyFloat_AsDouble", b.load(arguments + i), returns=torch.float64).view(int64))
    with b.loop(tensors, count) as i:
        tensor, is_done = b.load(arguments + i), b.variable(False)
        kind = b.load(b.at(tensor + TYPE_OFFSET, int64))
        with b.when(kind.eq(_field(b, table, "tensor_type")) | kind.eq(_field(b, table, "parameter_type"))):
            handle = tensor + _field(b, table, "handle_offset")
            is_done.value = _c(b, torch_native.DATA_POINTER, handle, slots + i, returns=int32).eq(0)
        with b.when(~is_done.value, rarely=True), b.when(_c(b, "PyErr_Occurred").eq(0)):
            address = _c(b, "PyObject_CallMethod", tensor, b.table(b"data_ptr\0", torch.uint8), 0)
            with b.when(address.ne(0)):
                b.store(slots + i, _c(b, "PyLong_AsLongLong", address))
                b.call("Py_DecRef", address, declare=True)


def _start_team(b: Builder, table: Pointer, slots: Pointer, shared: Pointer) -> None:
    words = b.stack(int64, 1)
    _evaluate(b, _steps(table), slots, words)
    threads = b.min(b.load(slots + plan.THREADS), _field(b, table, "most_threads"))
    steps = b.subroutine("steps", run_steps, "steps")

    def together() -> None:
        is_crowded = threads > _field(b, table, "cores")
        b.store(shared + team.SPINS, b.select(is_crowded, BRIEF_SPINS, _field(b, table, "spins")))
        job = b.stack(int64, 3)
        for position, pointer in enumerate((table, slots, shared)):
            b.store(job + position, pointer.address)
        b.call("GOMP_parallel", b.symbol(b.subroutine("member", member, "member")), job, threads, 0, declare=True)

    def member(m: Builder) -> None:
        job = m.pointer_parameter(int64)
        place = (_c(m, name, returns=int32).to(int64) for name in ("omp_get_thread_num", "omp_get_num_threads"))
        m.call(steps, *(m.at(m.load(job + position), int64) for position in range(3)), *place)

    is_worth_a_team = (threads > 1) & (b.load(words + WORK) >= plan.WORK_FOR_A_TEAM)
    b.either(is_worth_a_team, together, lambda: b.call(steps, table, slots, shared, 0, 1))


def run_steps(b: Builder) -> None:
    """What each thread does. All of them reach every barrier, whatever the error flag says."""
    table, slots, shared = (b.pointer_parameter(dtype) for dtype in (int64, int64, int32))
    thread, threads = b.parameter(), b.parameter()
    words = b.stack(int64, _field(b, table, "most_words"))
    cursor = b.variable(_evaluate(b, _steps(table), slots, words).address)
    steps, done = _field(b, table, "steps"), b.variable(0)
    is_first, was_alone = b.variable(True), b.variable(True)
    with b.repeat_while(lambda: done.value < steps):
        step = b.at(cursor.value, int64)
        kernel = b.load(step)
        cursor.value = _evaluate(b, step + 1, slots, words).address
        wanted = b.max(b.min(b.load(words + WORK) // plan.WORK_FOR_A_THREAD, threads), 1)
        is_commit, is_alone = kernel.eq(plan.COMMIT), wanted.eq(1)
        # Steps that the first thread runs alone, one after the other, need no barrier between them.
        with b.when(~is_first.value & (is_commit | ~(is_alone & was_alone.value))):
            team.barrier(b, shared, team.STEP_BARRIER, threads)
        _read_clock(b, table, done.value, thread.eq(0))
        is_first.value, was_alone.value = is_commit, is_alone
        done.value += 1
        with b.when(is_commit & b.atomic_load(shared + team.FAILED).ne(0), rarely=True):
            done.value = steps
        with b.when(~is_commit & (thread < wanted)):
            b.call(b.at(_field(b, table, "kernels") + kernel, torch.uint8), words, thread, wanted, shared)


def _evaluate(b: Builder, row: Pointer, slots: Pointer, words: Pointer) -> Pointer:
    """Fill `words` from a row of terms, and give the row's end."""
    length = b.load(row) * 3
    word, total = b.variable(0), b.variable(0)
    with b.loop(0, length, 3) as term:
        slot, coefficient, ends_word = (b.load(row + (term + part)) for part in (1, 2, 3))
        total.value += b.load(slots + slot) * coefficient
        b.store(words + word.value, total.value)
        word.value += ends_word
        total.value &= ends_word - 1
    return row + (length + 1)


def _allocate(b: Builder) -> Value:
    """`allocate(sizes, strides)`, both tuples, gives a new, dense CPU tensor. Its state is the dtype and its size."""
    state, arguments, _ = b.parameter(), b.pointer_parameter(int64), b.parameter()
    dtype = _c(b, "PyLong_AsLongLong", _c(b, "PyTuple_GetItem", state, 0))
    rank = _c(b, "PyTuple_Size", b.load(arguments))
    numbers, handle, result = b.stack(int64, 2 * rank + 1), b.stack(int64, 1), b.variable(0)
    with b.loop(0, 2 * rank) as i:
        item = _c(b, "PyTuple_GetItem", b.load(arguments + (i & 1)), i >> 1)
        b.store(numbers + ((i & 1) * rank + (i >> 1)), _c(b, "PyLong_AsLongLong", item))

    def wrap() -> None:
        size = b.variable(_c(b, "PyLong_AsLongLong", _c(b, "PyTuple_GetItem", state, 1)))
        with b.loop(0, rank) as axis:
            size.value *= b.load(numbers + axis)
        with b.when(size.value >= HUGE_PAGE, rarely=True):
            _ask_for_huge_pages(b, b.load(handle), size.value)
        result.value = _c(b, torch_native.WRAP, b.load(handle))
        _c(b, torch_native.DELETE_HANDLE, b.load(handle))

    with b.when(_c(b, "PyErr_Occurred").eq(0)):
        status = _c(b, torch_native.EMPTY_STRIDED, rank, numbers, numbers + rank, dtype, 0, -1, handle, returns=int32)
        b.either(status.eq(0), wrap, lambda: _c(b, "PyErr_NoMemory"))
    return result.value


def _ask_for_huge_pages(b: Builder, handle: Value, size: Value) -> None:
    """A large block is often new to the process, and then a fault for each 4 KB costs more than the kernel does."""
    address = b.stack(int64, 1)
    with b.when(_c(b, torch_native.DATA_POINTER, handle, address, returns=int32).eq(0)):
        start, end = (b.load(address) + HUGE_PAGE - 1) & -HUGE_PAGE, (b.load(address) + size) & -HUGE_PAGE
        with b.when(start < end):
            _c(b, "madvise", start, end - start, MADV_HUGEPAGE, returns=int32)
