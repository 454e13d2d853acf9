"""The part of the driver that turns its arguments into slots, and holds the storages (see runtime/cpu/operands.py)."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import PointerValue, SSAValue
from firesteel.runtime.cpu.operands import ANY, Expected
from firesteel.targets.cpu.executor import launch_table
from firesteel.targets.cpu.executor.state import c_call, evaluate, field, operands_of, own
from firesteel.torch_api import native as torch_native

int32, int64 = torch.int32, torch.int64
TYPE_OFFSET = object.__basicsize__ - 8  # of `ob_type` in an object
CPU = 0  # among torch's types of device
LARGE_STORAGE = 64 << 10  # bytes. It is unmapped when freed, and a `set_` that has begun needs no GIL to do that


class Operands:
    def __init__(
        self,
        b: IRBuilder,
        state: SSAValue,
        table: PointerValue,
        arguments: PointerValue,
        count: SSAValue,
        slots: PointerValue,
    ):
        self.b, self.state, self.table, self.arguments, self.count, self.slots = (
            b,
            state,
            table,
            arguments,
            count,
            slots,
        )
        self.aliases, self.objects = b.stack(int64, count), b.stack(int64, count)  # what holds each storage, or 0
        self.answer = b.stack(int64, 2)

    def read_numbers(self) -> None:
        b, slots, floats = self.b, self.slots + launch_table.THREADS, field(self.b, self.table, "first_float")
        b.store(self.slots + launch_table.ONE, b.value(1))
        with b.loop(0, floats) as i:
            b.store(slots + i, c_call(b, "PyLong_AsLongLong", b.load(self.arguments + i)))
        with b.loop(floats, field(b, self.table, "first_tensor")) as i:
            number = c_call(b, "PyFloat_AsDouble", b.load(self.arguments + i), returns=torch.float64)
            b.store(slots + i, number.view(int64))

    @contextmanager
    def held(self, words: PointerValue, releases_gil: SSAValue) -> Iterator[None]:
        """The body runs with each tensor's address in its slot, unless a Python error has been set.

        While it keeps the GIL, no other thread can begin to replace a storage, and an alias would cost more than it.
        """
        b, first = self.b, field(self.b, self.table, "first_tensor")
        row = b.variable(operands_of(self.table).address)
        with b.loop(first, self.count) as i:
            is_exposed = b.load(b.at(row.value, int64)).ne(0)
            row.value = evaluate(b, b.at(row.value, int64), self.slots, words).address
            self._locate(i, words, is_exposed, releases_gil)
        with b.when(c_call(b, "PyErr_Occurred").eq(0)):
            yield
        with b.loop(first, self.count) as i:
            with b.when(b.load(self.aliases + i).ne(0)):
                c_call(b, torch_native.DELETE_HANDLE, b.load(self.aliases + i), returns=int32)
            with b.when(b.load(self.objects + i).ne(0), rarely=True):
                b.call("Py_DecRef", b.load(self.objects + i), declare=True)

    def _locate(self, i: SSAValue | int, words: PointerValue, is_exposed: SSAValue, releases_gil: SSAValue) -> None:
        b, table = self.b, self.table
        tensor, slot, is_done = b.load(self.arguments + i), self.slots + launch_table.THREADS + i, b.variable(False)
        handle, alias = tensor + field(b, table, "handle_offset"), self.aliases + i
        b.store(alias, b.value(0))
        b.store(self.objects + i, b.value(0))

        def of_ours() -> None:
            is_done.value = c_call(b, torch_native.DATA_POINTER, handle, slot, returns=int32).eq(0)

        def of_theirs() -> None:
            holder, itemsize = b.variable(handle), _word(b, words, "itemsize")
            with b.when(releases_gil | (self._ask(handle, "storage_size") >= LARGE_STORAGE)):
                c_call(b, torch_native.ALIAS, handle, 0, words, words, 0, alias, returns=int32)
                holder.value = b.load(alias)
            with b.when(holder.value.ne(0)):
                start = self._ask(holder.value, "storage_offset") * itemsize
                with b.when(self._covers(holder.value, start, words) & self._is_alike(handle, words)):
                    status = c_call(b, torch_native.DATA_POINTER, holder.value, slot, returns=int32)
                    is_done.value = status.eq(0) & (b.load(slot) > start)

        kind = b.load(b.at(tensor + TYPE_OFFSET, int64))
        with b.when(kind.eq(field(b, table, "tensor_type")) | kind.eq(field(b, table, "parameter_type"))):
            b.either(is_exposed, of_theirs, of_ours)
        with b.when(~is_done.value, rarely=True), b.when(c_call(b, "PyErr_Occurred").eq(0)):
            self._ask_python(i, words, b.select(is_exposed, _word(b, words, "rank") + len(Expected._fields), 0))

    def _ask(self, handle: SSAValue, what: str, dtype: torch.dtype = int64) -> SSAValue:
        self.b.store(self.answer, self.b.value(-1))  # which no test passes, should the call fail
        c_call(self.b, torch_native.GETTERS[what], handle, self.answer, returns=int32)
        return self.b.load(self.answer.view(dtype)).to(int64)

    def _covers(self, alias: SSAValue, start: SSAValue, words: PointerValue) -> SSAValue:
        b = self.b
        needed = start + _word(b, words, "span") * _word(b, words, "itemsize")
        is_there = self._ask(alias, "device_type", int32).eq(CPU) & (needed <= self._ask(alias, "storage_size"))
        return is_there & self._ask(alias, "dtype", int32).eq(_word(b, words, "dtype"))

    def _is_alike(self, handle: SSAValue, words: PointerValue) -> SSAValue:
        b, rank = self.b, _word(self.b, words, "rank")
        is_alike = b.variable(
            self._ask(handle, "numel").eq(_word(b, words, "elements")) & self._ask(handle, "dim").eq(rank)
        )
        with b.when(is_alike.value):
            strides = b.at(self._ask(handle, "strides"), int64)
            with b.loop(0, rank) as axis:
                wanted = b.load(words + len(Expected._fields) + axis)
                is_alike.value &= wanted.eq(ANY) | wanted.eq(b.load(strides + axis))
        return is_alike.value

    def _ask_python(self, i: SSAValue | int, words: PointerValue, length: SSAValue) -> None:
        b, row = self.b, c_call(self.b, "PyBytes_FromStringAndSize", words, length * 8)
        with b.when(row.ne(0)):
            b.store(self.answer, b.load(self.arguments + i))
            b.store(self.answer + 1, row)
            pair = c_call(b, "PyObject_Vectorcall", own(b, self.state, "hold"), self.answer, 2, 0)
            b.call("Py_DecRef", row, declare=True)
            b.store(self.objects + i, pair)
            with b.when(pair.ne(0)):
                address = c_call(b, "PyLong_AsLongLong", c_call(b, "PyTuple_GetItem", pair, 0))
                b.store(self.slots + launch_table.THREADS + i, address)


def _word(b: IRBuilder, words: PointerValue, name: str) -> SSAValue:
    return b.load(words + Expected._fields.index(name))
