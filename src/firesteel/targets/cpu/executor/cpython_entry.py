"""Generates the CPython binding of the executor: two builtins, which `runtime/cpu/binding.py` loads.

`run(threads, *integers, *floats, *tensors)` unboxes its arguments into slots, holds the tensors' storages, calls the
executor, and gives whether a check has failed. `allocate(sizes, strides)` gives a new CPU tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import int32, int64

from firesteel.llvm.function import Module
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.machine import Machine
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.platform.interface import HUGE_PAGE
from firesteel.runtime.cpu import abi
from firesteel.runtime.cpu.binding import ANY, BindingHead, BoundState, Expected, SignatureHead
from firesteel.targets.cpu.executor import launch_table
from firesteel.targets.cpu.executor.c_entry import CStruct, evaluate_row, executor
from firesteel.targets.cpu.executor.thread_pools import ThreadPool
from firesteel.torch_api import native as torch_native

TYPE_OFFSET = object.__basicsize__ - 8  # of `ob_type` in an object
CPU, NO_INDEX = 0, -1  # torch's device type, and device index
LARGE_STORAGE = 64 << 10  # bytes. It is unmapped when freed, and a `set_` that has begun needs no GIL to do that


@functools.cache
def cpython_binding(machine: Machine, pool: ThreadPool) -> Module:
    """Give a module with both builtins and the executor."""
    module = Module(machine)
    module.include(executor(machine, pool))
    _RunEntry(IRBuilder(module)).emit()
    _emit_allocate(IRBuilder(module))
    return module


def _c_call(b: IRBuilder, name: str, *arguments: IntValue | PointerValue, returns: torch.dtype = int64) -> SSAValue:
    """Call a C function. Addresses travel as int64."""
    words = [each.address if isinstance(each, PointerValue) else each for each in arguments]
    return b.call_for(returns, name, *words, declare=True)


def _torch_call(b: IRBuilder, name: str, *arguments: IntValue | PointerValue) -> SSAValue:
    """Call libtorch's C interface, and give whether that succeeded."""
    return _c_call(b, name, *arguments, returns=int32).eq(0)


def _has_no_error(b: IRBuilder) -> SSAValue:
    return _c_call(b, "PyErr_Occurred").eq(0)


def _int_item(b: IRBuilder, items: SSAValue, position: IntValue) -> SSAValue:
    return _c_call(b, "PyLong_AsLongLong", _c_call(b, "PyTuple_GetItem", items, position))


class _RunEntry:
    def __init__(self, b: IRBuilder) -> None:
        self.b = b
        self.state, self.arguments, self.count = b.parameter(), b.pointer_parameter(int64), b.parameter()
        self.head = CStruct(BindingHead._fields, b.at(_c_call(b, "PyBytes_AsString", self._own("words")), int64))
        self.context = CStruct(abi.RunContext._fields, self.head.end)
        self.signature = CStruct(SignatureHead._fields, self.context.end)
        self.slots = b.stack(int64, self.count + abi.THREADS_SLOT)
        self.argument_slots = self.slots + abi.THREADS_SLOT
        self.row = b.stack(int64, self.signature["max_words"])
        self.expected = CStruct(Expected._fields, self.row)
        # What holds each tensor's storage, or 0: a handle of an alias, or the result of `binding.hold`.
        self.aliases, self.objects = b.stack(int64, self.count), b.stack(int64, self.count)
        self.scratch = b.stack(int64, 2)
        self.result = b.variable(0)

    def emit(self) -> None:
        b = self.b

        def call_timed() -> None:
            self.result.value = _c_call(b, "PyObject_Vectorcall", self._own("timed"), self.arguments, self.count, 0)

        b.either(b.load(self.head.pointer("timers")).eq(0) | self.context["clock"].ne(0), self._run, call_timed)
        b.finish("run", self.result.value, export=True)

    def _own(self, name: str) -> SSAValue:
        return _c_call(self.b, "PyTuple_GetItem", self.state, BoundState._fields.index(name))

    def _run(self) -> None:
        """While the executor is paused, nothing is held but the GIL, and interrupts are let in."""
        b = self.b
        self._unbox_numbers()
        first_row = evaluate_row(b, self.signature.end, self.slots, self.row)
        releases_gil = b.load(self.row) >= launch_table.WORK_TO_RELEASE_THE_GIL
        table = self.signature.start + self.signature["length"]
        cursor_words = CStruct(abi.TableHead._fields, table)["registers"] + len(abi.RunCursor._fields)
        cursor = b.stack(int64, cursor_words)
        with b.loop(0, cursor_words) as word:
            b.store(cursor + word, b.value(0))
        status, thread_state, goes_on = b.variable(abi.RunStatus.DONE.value), b.variable(0), b.variable(True)

        with b.repeat_while(lambda: goes_on.value):
            goes_on.value = b.value(False)
            with self._storages_held(first_row, releases_gil):
                with b.when(releases_gil):
                    thread_state.value = _c_call(b, "PyEval_SaveThread")
                entry = b.module.exports[abi.ENTRY]
                status.value = b.call_for(int64, entry, self.context.start, table, self.slots, cursor)
                with b.when(releases_gil):
                    b.call("PyEval_RestoreThread", thread_state.value, declare=True)
                goes_on.value = status.value.eq(abi.RunStatus.PAUSED.value)
            with b.when(goes_on.value, rarely=True):
                answer = _c_call(b, "PyObject_CallNoArgs", self._own("pause"))
                b.call("Py_DecRef", answer, declare=True)
                goes_on.value = answer.ne(0)
        with b.when(_has_no_error(b)):
            has_failed = status.value.eq(abi.RunStatus.CHECK_FAILED.value)
            self.result.value = _c_call(b, "PyBool_FromLong", has_failed.to(int64))

    def _unbox_numbers(self) -> None:
        b, first_float = self.b, self.signature["first_float"]
        b.store(self.slots + abi.ONE_SLOT, b.value(1))
        with b.loop(0, first_float) as i:
            b.store(self.argument_slots + i, _c_call(b, "PyLong_AsLongLong", b.load(self.arguments + i)))
        with b.loop(first_float, self.signature["first_tensor"]) as i:
            number = _c_call(b, "PyFloat_AsDouble", b.load(self.arguments + i), returns=torch.float64)
            b.store(self.argument_slots + i, number.view(int64))

    @contextmanager
    def _storages_held(self, first_row: PointerValue, releases_gil: SSAValue) -> Iterator[None]:
        """Run the body with each tensor's address in its slot, unless a Python error has been set.

        While the GIL is kept, no other thread can begin to replace a storage, and an alias would cost too much.
        """
        b, first = self.b, self.signature["first_tensor"]
        row = b.variable(first_row.address)
        with b.loop(first, self.count) as i:
            is_exposed = b.load(b.at(row.value, int64)).ne(0)  # the host's own tensors have an empty row
            row.value = evaluate_row(b, b.at(row.value, int64), self.slots, self.row).address
            self._unbox_tensor(i, is_exposed, releases_gil)
        with b.when(_has_no_error(b)):
            yield
        with b.loop(first, self.count) as i:
            with b.when(b.load(self.aliases + i).ne(0)):
                _torch_call(b, torch_native.DELETE_HANDLE, b.load(self.aliases + i))
            with b.when(b.load(self.objects + i).ne(0), rarely=True):
                b.call("Py_DecRef", b.load(self.objects + i), declare=True)

    def _unbox_tensor(self, i: IntValue, is_exposed: SSAValue, releases_gil: SSAValue) -> None:
        """Find a tensor's address through libtorch's C interface, or else in Python, which explains what is wrong."""
        b, tensor = self.b, self.b.load(self.arguments + i)
        slot, alias = self.argument_slots + i, self.aliases + i
        handle = tensor + self.head["handle_offset"]
        is_done = b.variable(False)
        b.store(alias, b.value(0))
        b.store(self.objects + i, b.value(0))

        def trust() -> None:
            is_done.value = _torch_call(b, torch_native.DATA_POINTER, handle, slot)

        def validate() -> None:
            holder = b.variable(handle)
            with b.when(releases_gil | (self._get(handle, "storage_size") >= LARGE_STORAGE)):
                _torch_call(b, torch_native.ALIAS, handle, 0, self.row, self.row, 0, alias)  # of rank 0
                holder.value = b.load(alias)
            with b.when(holder.value.ne(0)):
                start = self._get(holder.value, "storage_offset") * self.expected["itemsize"]
                with b.when(self._has_memory(holder.value, start) & self._has_layout(handle)):
                    is_found = _torch_call(b, torch_native.DATA_POINTER, holder.value, slot)
                    is_done.value = is_found & (b.load(slot) > start)

        kind = b.load(b.at(tensor + TYPE_OFFSET, int64))
        with b.when(kind.eq(self.head["tensor_type"]) | kind.eq(self.head["parameter_type"])):
            b.either(is_exposed, validate, trust)
        with b.when(~is_done.value, rarely=True), b.when(_has_no_error(b)):
            self._hold_in_python(i, b.select(is_exposed, self.expected["rank"] + len(Expected._fields), 0))

    def _get(self, handle: SSAValue, what: str, dtype: torch.dtype = int64) -> SSAValue:
        self.b.store(self.scratch, self.b.value(-1))  # which no test passes, should the call fail
        _torch_call(self.b, torch_native.GETTERS[what], handle, self.scratch)
        return self.b.load(self.scratch.view(dtype)).to(int64)

    def _has_memory(self, handle: SSAValue, start: SSAValue) -> SSAValue:
        needed = start + self.expected["span"] * self.expected["itemsize"]
        is_there = self._get(handle, "device_type", int32).eq(CPU) & (needed <= self._get(handle, "storage_size"))
        return is_there & self._get(handle, "dtype", int32).eq(self.expected["dtype"])

    def _has_layout(self, handle: SSAValue) -> SSAValue:
        b, rank = self.b, self.expected["rank"]
        has_its_size = self._get(handle, "numel").eq(self.expected["elements"])
        matches = b.variable(has_its_size & self._get(handle, "dim").eq(rank))
        with b.when(matches.value):
            strides = b.at(self._get(handle, "strides"), int64)
            with b.loop(0, rank) as axis:
                wanted = b.load(self.expected.end + axis)
                matches.value &= wanted.eq(ANY) | wanted.eq(b.load(strides + axis))
        return matches.value

    def _hold_in_python(self, i: IntValue, words: SSAValue) -> None:
        b = self.b
        row = _c_call(b, "PyBytes_FromStringAndSize", self.row, words * int64.itemsize)
        with b.when(row.ne(0)):
            b.store(self.scratch, b.load(self.arguments + i))
            b.store(self.scratch + 1, row)
            pair = _c_call(b, "PyObject_Vectorcall", self._own("hold"), self.scratch, 2, 0)
            b.call("Py_DecRef", row, declare=True)
            b.store(self.objects + i, pair)
            with b.when(pair.ne(0)):
                b.store(self.argument_slots + i, _int_item(b, pair, 0))


def _emit_allocate(b: IRBuilder) -> None:
    """Sizes and strides are tuples, and describe a dense tensor. `self` has the dtype's code and its item size."""
    state, arguments, _ = b.parameter(), b.pointer_parameter(int64), b.parameter()
    dtype = _int_item(b, state, 0)
    rank = _c_call(b, "PyTuple_Size", b.load(arguments))
    sizes = b.stack(int64, 2 * rank + 1)
    strides = sizes + rank
    size = b.variable(_int_item(b, state, 1))
    with b.loop(0, rank) as axis:
        b.store(sizes + axis, _int_item(b, b.load(arguments), axis))
        b.store(strides + axis, _int_item(b, b.load(arguments + 1), axis))
        size.value *= b.load(sizes + axis)
    handle, result = b.stack(int64, 1), b.variable(0)

    def wrap() -> None:
        # A large block is often new to the process, and then a fault for each 4 KB costs more than the kernel does.
        with b.when(size.value >= HUGE_PAGE, rarely=True):
            address = b.stack(int64, 1)
            with b.when(_torch_call(b, torch_native.DATA_POINTER, b.load(handle), address)):
                start = (b.load(address) + HUGE_PAGE - 1) & -HUGE_PAGE
                end = (b.load(address) + size.value) & -HUGE_PAGE
                with b.when(start < end):
                    b.machine.system.emit_advise_huge_pages(b, start, end - start)
        result.value = _c_call(b, torch_native.WRAP, b.load(handle))
        _torch_call(b, torch_native.DELETE_HANDLE, b.load(handle))

    with b.when(_has_no_error(b)):
        is_allocated = _torch_call(b, torch_native.EMPTY_STRIDED, rank, sizes, strides, dtype, CPU, NO_INDEX, handle)
        b.either(is_allocated, wrap, lambda: _c_call(b, "PyErr_NoMemory"))
    b.finish("allocate", result.value, export=True)
