"""Emits the native interpreter of guard tables. It holds the GIL throughout. Only a compile imports this module."""

import functools
import sys
from collections.abc import Callable

import torch

from firesteel.guards.table import HEADER_CELLS, MOST_ARGUMENTS, ROW_CELLS, Opcode
from firesteel.llvm.codegen import machine_code
from firesteel.llvm.function import Module
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.machine import Machine
from firesteel.llvm.ssa import PointerValue, SSAValue
from firesteel.platform import Image
from firesteel.torch_api.unsafe import DICT_WATCHERS, TUPLE_ITEMS, TYPE, WORD

int32, int64 = torch.int32, torch.int64
PY_EQ = 2
ROWS, CONSTANTS, WHEN_STALE, WHEN_RAISED = range(4)  # the items of the state that `GuardTable.load` passes


@functools.cache
def guard_loop(machine: Machine) -> Image:
    module = Module(machine)
    b = IRBuilder(module)
    b.finish("check", _TableInterpreter(b).emit(), export=True)
    for number in range(DICT_WATCHERS if sys.version_info >= (3, 13) else 0):
        b = IRBuilder(module)  # the callback of a dict watcher; see `unsafe.dict_versions`
        _event, table = b.parameter(int32), b.parameter()
        status = b.call_for(int32, "PyDict_Unwatch", b.value(number, int32), table, declare=True)
        b.finish(f"unwatch_{number}", status, export=True)
    return machine_code(module)


class _TableInterpreter:
    """Emits `check(*inputs)`. The registers of results own their objects, and the others borrow them."""

    def __init__(self, b: IRBuilder) -> None:
        self.b = b
        self.state, self.inputs, self.input_count = b.parameter(), b.parameter(), b.parameter()
        self.table = b.at(self._api("PyBytes_AsString", self._state(ROWS)), int32)
        self.cell_count = b.load(self.table).to(int64)
        self.constants = self._state(CONSTANTS)
        self.constant_count = self._api("PyTuple_Size", self.constants)
        self.borrowed = self.constant_count + self.input_count
        result_count = b.load(self.table + 1).to(int64)
        self.memory = self._api("PyMem_Malloc", (self.borrowed + result_count) * WORD)
        self.registers = b.at(self.memory, int64)
        self.arguments = b.stack(int64, MOST_ARGUMENTS)
        self.used = b.variable(self.borrowed)  # registers
        self.done = b.variable(0)  # cells
        self.holds = b.variable(self.memory.ne(0))
        self.is_stale = b.variable(False)

    def emit(self) -> SSAValue:
        b = self.b
        with b.when(self.holds.value):
            self._api("memcpy", self.memory, self.constants + TUPLE_ITEMS, self.constant_count * WORD)
            self._api("memcpy", self.memory + self.constant_count * WORD, self.inputs, self.input_count * WORD)
        with b.repeat_while(lambda: self.holds.value & (self.done.value < self.cell_count)):
            self._run_row()
        return self._finish()

    def _run_row(self) -> None:
        b = self.b
        cells = self.table + (self.done.value + HEADER_CELLS)
        opcode, number, count = (b.load(cells + part).to(int64) for part in range(ROW_CELLS))
        operands = cells + ROW_CELLS
        second = b.load(self.registers + b.select(count > 1, b.load(operands + 1).to(int64), 0))
        actions = self._actions(number, self._operand(operands), second, operands, count)
        self.done.value += count + ROW_CELLS

        def dispatch(first: Opcode, *rest: Opcode) -> None:
            b.either(not rest or opcode.eq(int(first)), actions[first], lambda: dispatch(*rest))

        dispatch(*Opcode)

    def _actions(
        self, n: SSAValue, a: SSAValue, b: SSAValue, operands: PointerValue, count: SSAValue
    ) -> dict[Opcode, Callable[[], None]]:
        """The native form of `table.MEANINGS`. An error of CPython's is -1 or NULL, which fails every test."""
        api, test, give = self._api, self._test, self._give
        return {
            Opcode.CONTAINS: lambda: test(api("PySequence_Contains", a, b, returns=int32).eq(n)),
            Opcode.ITEM: lambda: give(api("PyObject_GetItem", a, b)),
            Opcode.TYPE_IS: lambda: test(self._word(a + TYPE).eq(b)),
            Opcode.TRUTH: lambda: test(api("PyObject_IsTrue", a, returns=int32).eq(n)),
            Opcode.EQUALS: lambda: test(api("PyObject_RichCompareBool", a, b, PY_EQ, returns=int32).eq(1)),
            Opcode.ATTRIBUTE: lambda: give(api("PyObject_GetAttr", a, b)),
            Opcode.IS: lambda: test(a.eq(b).to(int64).eq(n)),
            Opcode.TENSOR: lambda: self._match_tensor(a, b),
            Opcode.LENGTH: lambda: test(api("PyObject_Size", a).eq(n)),
            Opcode.LONGER: lambda: test(api("PyObject_Size", a) > n),
            Opcode.CALL: lambda: self._call(a, operands, count),
            Opcode.TUPLE: lambda: give(api("PySequence_Tuple", a)),
            Opcode.PACK: lambda: self._pack(operands, count),
            Opcode.SNAPSHOT: lambda: self._check_snapshot(a, b, n),
        }

    def _call(self, callee: SSAValue, operands: PointerValue, count: SSAValue) -> None:
        with self.b.loop(1, count) as position:
            self.b.store(self.arguments + (position - 1), self._operand(operands + position))
        self._give(self._api("PyObject_Vectorcall", callee, self.arguments.address, count - 1, 0))

    def _pack(self, operands: PointerValue, count: SSAValue) -> None:
        b = self.b
        items = self._api("PyTuple_New", count)
        self._give(items)
        with b.when(self.holds.value), b.loop(0, count) as position:
            b.store(b.at(items + TUPLE_ITEMS, int64) + position, self._own(self._operand(operands + position)))

    def _match_tensor(self, pattern: SSAValue, tensor: SSAValue) -> None:
        """Compare the tensor with the words that a `helpers.TensorPattern` has cached, and ask it if they differ."""
        b = self.b
        header = b.at(self._api("PyByteArray_AsString", pattern), int64)
        tensor_class, parameter_class, handle_offset, count = (b.load(header + at) for at in range(4))
        cls = self._word(tensor + TYPE)
        self._test(cls.eq(tensor_class) | cls.eq(parameter_class))
        with b.when(self.holds.value):
            impl = self._word(tensor + handle_offset)
            with b.loop(0, count) as position:
                offset, mask, expected = (b.load(header + (position * 3 + (4 + at))) for at in range(3))
                self.holds.value &= (self._word(impl + offset) & mask).eq(expected)
        with b.when(~self.holds.value, rarely=True):
            self._test(self._api("PySequence_Contains", pattern, tensor, returns=int32).eq(1))

    def _check_snapshot(self, packed: SSAValue, root: SSAValue, known_count: SSAValue) -> None:
        """Compare each watched word, which may be read only if those before it hold. See `Snapshot._packed`.

        No address comes from another's load, so the processor waits for many cold lines at once.
        """
        b = self.b
        snapshot = b.at(self._api("PyBytes_AsString", packed), int64)
        self._test(b.load(snapshot).eq(root))
        pair = b.variable((snapshot + (known_count + 1)).address)
        with b.repeat_while(lambda: self.holds.value & self._word(pair.value).ne(0)):
            self._test(self._word(self._word(pair.value)).eq(self._word(pair.value + WORD)))
            pair.value += 2 * WORD
        self.is_stale.value = ~self.holds.value
        with b.when(self.holds.value), b.loop(0, known_count) as position:
            self._give(self._own(b.load(snapshot + (position + 1))))

    def _finish(self) -> SSAValue:
        """Release the registers, and return the last result, None, or what a handler in the state makes of it."""
        b = self.b
        answer = b.variable(0)
        error = b.stack(int64, 3)  # its class, value and traceback
        b.store(error, b.value(0))
        with b.when(self.holds.value):
            answer.value = self._own(b.load(self.registers + (self.used.value - 1)))
        with b.when(~self.holds.value, rarely=True):
            b.call("PyErr_Fetch", error, error + 1, error + 2, declare=True)
            answer.value = self._api("Py_BuildValue", b.table(b"\0", torch.uint8).address)  # None
        with b.loop(self.borrowed, self.used.value) as position:
            self._release(b.load(self.registers + position))
        b.call("PyMem_Free", self.memory, declare=True)
        with b.when(self.is_stale.value, rarely=True):
            self._release(answer.value)
            answer.value = self._api("PyObject_Vectorcall", self._state(WHEN_STALE), self.inputs, self.input_count, 0)
        with b.when(b.load(error).ne(0), rarely=True):
            self._release(answer.value)
            b.call("PyErr_NormalizeException", error, error + 1, error + 2, declare=True)
            count = b.select(b.load(error + 2).ne(0), 2, 1)
            answer.value = self._api("PyObject_Vectorcall", self._state(WHEN_RAISED), (error + 1).address, count, 0)
            for part in range(3):
                self._release(b.load(error + part))
        return answer.value

    def _test(self, condition: SSAValue) -> None:
        self.holds.value = condition

    def _give(self, obj: SSAValue) -> None:
        self.b.store(self.registers + self.used.value, obj)
        self.used.value += 1
        self._test(obj.ne(0))

    def _operand(self, cell: PointerValue) -> SSAValue:
        return self.b.load(self.registers + self.b.load(cell).to(int64))

    def _word(self, address: SSAValue) -> SSAValue:
        return self.b.load(self.b.at(address, int64))

    def _state(self, position: int) -> SSAValue:
        return self._api("PyTuple_GetItem", self.state, position)

    def _api(self, name: str, *arguments: int | SSAValue, returns: torch.dtype = int64) -> SSAValue:
        return self.b.call_for(returns, name, *arguments, declare=True).to(int64)

    def _own(self, obj: SSAValue) -> SSAValue:
        self.b.call("Py_IncRef", obj, declare=True)
        return obj

    def _release(self, obj: SSAValue) -> None:
        self.b.call("Py_DecRef", obj, declare=True)
