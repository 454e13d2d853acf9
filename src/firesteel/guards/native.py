"""The native loop that checks a table of guards (see guards/table.py). It holds the GIL throughout."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

import torch

from firesteel.guards.table import MOST_ARGUMENTS, MOST_WATCHERS, Step
from firesteel.llvm.codegen import machine_code
from firesteel.llvm.function import Module
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.machine import Machine
from firesteel.llvm.ssa import PointerValue, SSAValue
from firesteel.platform.loader import Image

int32, int64 = torch.int32, torch.int64
TYPE_OFFSET, FIRST_ITEM = object.__basicsize__ - 8, tuple.__basicsize__
PY_EQ = 2


@functools.cache
def guard_loop(machine: Machine) -> Image:
    b = IRBuilder(module := Module(machine))
    b.finish("check", _check(b), export=True)
    for number in range(MOST_WATCHERS if sys.version_info >= (3, 13) else 0):
        b = IRBuilder(module)
        b.finish(f"unwatch_{number}", _unwatch(b, number), export=True)
    return machine_code(module)


def _unwatch(b: IRBuilder, number: int) -> SSAValue:
    """The callback of a watcher of dicts (see guards/dict_versions.py)."""
    _event, table = b.parameter(int32), b.parameter()
    return b.call_for(int32, "PyDict_Unwatch", b.value(number, int32), table, declare=True)


def _check(b: IRBuilder) -> SSAValue:
    """`check(*inputs)`, whose state is the rows, the constants, and what to call for a stale snapshot or an error."""

    def api(name: str, *arguments: int | SSAValue, returns: torch.dtype = int64) -> SSAValue:
        return b.call_for(returns, name, *arguments, declare=True).to(int64)

    def owned(obj: SSAValue) -> SSAValue:
        b.call("Py_IncRef", obj, declare=True)
        return obj

    state, inputs, input_count = b.parameter(), b.parameter(), b.parameter()
    table = b.at(api("PyBytes_AsString", api("PyTuple_GetItem", state, 0)), int32)
    constants = api("PyTuple_GetItem", state, 1)
    cell_count, result_count = (b.load(table + each).to(int64) for each in range(2))
    constant_count = api("PyTuple_Size", constants)
    borrowed = constant_count + input_count
    memory = api("PyMem_Malloc", (borrowed + result_count) * 8)
    registers, arguments = b.at(memory, int64), b.stack(int64, MOST_ARGUMENTS)
    used, done, holds, is_stale = b.variable(borrowed), b.variable(0), b.variable(memory.ne(0)), b.variable(False)

    def run_row() -> None:
        row = table + (done.value + 2)
        step, n, count = (b.load(row + part).to(int64) for part in range(3))
        operand = lambda position: b.load(registers + b.load(row + (position + 3)).to(int64))
        x, y = operand(0), b.load(registers + b.select(count > 1, b.load(row + 4).to(int64), 0))
        done.value += count + 3

        def test(condition: SSAValue) -> None:
            holds.value = condition

        def result(obj: SSAValue) -> None:
            b.store(registers + used.value, obj)
            holds.value = obj.ne(0)
            used.value += 1

        def call() -> None:
            with b.loop(1, count) as position:
                b.store(arguments + (position - 1), operand(position))
            result(api("PyObject_Vectorcall", x, arguments.address, count - 1, 0))

        def pack() -> None:
            result(items := api("PyTuple_New", count))
            with b.when(holds.value), b.loop(0, count) as position:
                b.store(b.at(items + FIRST_ITEM, int64) + position, owned(operand(position)))

        def recall() -> None:
            snapshot = b.at(api("PyBytes_AsString", x), int64)
            holds.value = _are_unchanged(b, snapshot + (n + 1), b.load(snapshot).eq(y))
            is_stale.value = ~holds.value
            with b.when(holds.value), b.loop(0, n) as position:
                result(owned(b.load(snapshot + (position + 1))))

        actions: dict[Step, Callable[[], None]] = {
            Step.CONTAINS: lambda: test(api("PySequence_Contains", x, y, returns=int32).eq(n)),
            Step.ITEM: lambda: result(api("PyObject_GetItem", x, y)),
            Step.TYPE_IS: lambda: test(b.load(b.at(x + TYPE_OFFSET, int64)).eq(y)),
            Step.TRUTH: lambda: test(api("PyObject_IsTrue", x, returns=int32).eq(n)),
            Step.EQUALS: lambda: test(api("PyObject_RichCompareBool", x, y, PY_EQ, returns=int32).eq(1)),
            Step.ATTRIBUTE: lambda: result(api("PyObject_GetAttr", x, y)),
            Step.IS: lambda: test(x.eq(y).to(int64).eq(n)),
            Step.LENGTH: lambda: test(api("PyObject_Size", x).eq(n)),
            Step.LONGER: lambda: test(api("PyObject_Size", x) > n),
            Step.CALL: call,
            Step.TUPLE: lambda: result(api("PySequence_Tuple", x)),
            Step.PACK: pack,
            Step.RECALL: recall,
        }

        def choose(steps: list[Step]) -> None:
            b.either(len(steps) == 1 or step.eq(int(steps[0])), actions[steps[0]], lambda: choose(steps[1:]))

        choose(list(Step))

    with b.when(holds.value):
        api("memcpy", memory, constants + FIRST_ITEM, constant_count * 8)
        api("memcpy", memory + constant_count * 8, inputs, input_count * 8)
    with b.repeat_while(lambda: holds.value & (done.value < cell_count)):
        run_row()
    answer, error = b.variable(0), b.stack(int64, 3)  # the latter's class, value and traceback
    b.store(error, b.value(0))
    with b.when(holds.value):
        answer.value = owned(b.load(registers + (used.value - 1)))
    with b.when(~holds.value, rarely=True):
        b.call("PyErr_Fetch", error, error + 1, error + 2, declare=True)
        answer.value = api("Py_BuildValue", b.table(b"\0", torch.uint8).address)  # None
    with b.loop(borrowed, used.value) as position:
        b.call("Py_DecRef", b.load(registers + position), declare=True)
    b.call("PyMem_Free", memory, declare=True)
    with b.when(is_stale.value, rarely=True):
        b.call("Py_DecRef", answer.value, declare=True)
        answer.value = api("PyObject_Vectorcall", api("PyTuple_GetItem", state, 2), inputs, input_count, 0)
    with b.when(b.load(error).ne(0), rarely=True):
        b.call("Py_DecRef", answer.value, declare=True)
        b.call("PyErr_NormalizeException", error, error + 1, error + 2, declare=True)
        count = b.select(b.load(error + 2).ne(0), 2, 1)
        answer.value = api("PyObject_Vectorcall", api("PyTuple_GetItem", state, 3), (error + 1).address, count, 0)
        for part in range(3):
            b.call("Py_DecRef", b.load(error + part), declare=True)
    return answer.value


def _are_unchanged(b: IRBuilder, words: PointerValue, may_be: SSAValue) -> SSAValue:
    """`words` are pairs of an address and its value, up to address 0. Each may be read if those before it hold.

    No address comes from another's load, so the processor waits for many cold lines at once.
    """
    pair, holds = b.variable(words.address), b.variable(may_be)
    with b.repeat_while(lambda: holds.value & b.load(b.at(pair.value, int64)).ne(0)):
        here = b.at(pair.value, int64)
        holds.value = b.load(b.at(b.load(here), int64)).eq(b.load(here + 1))
        pair.value += 16
    return holds.value
