"""The native loop that checks a table of guards (see runtime/guard_table.py). It holds the GIL throughout."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from firesteel.runtime.guard_table import Step
from firesteel.runtime.loader import Image
from firesteel.targets.cpu.assemble import machine_code
from firesteel.targets.cpu.builder import Builder
from firesteel.targets.cpu.function import Module
from firesteel.targets.cpu.machine import Machine
from firesteel.targets.cpu.values import Value

int32, int64 = torch.int32, torch.int64
TYPE_OFFSET, FIRST_ITEM = object.__basicsize__ - 8, tuple.__basicsize__
PY_EQ = 2


@functools.cache
def guard_loop(machine: Machine) -> Image:
    b = Builder(module := Module(machine))
    b.finish("check", _check(b), export=True)
    return machine_code(module)


def _check(b: Builder) -> Value:
    """`check(*inputs)`, whose state is the rows and the tuple of constants."""

    def api(name: str, *arguments: int | Value, returns: torch.dtype = int64) -> Value:
        return b.call_for(returns, name, *arguments, declare=True).to(int64)

    state, inputs, input_count = b.parameter(), b.parameter(), b.parameter()
    table = b.at(api("PyBytes_AsString", api("PyTuple_GetItem", state, 0)), int32)
    constants = api("PyTuple_GetItem", state, 1)
    row_count, constant_count = b.load(table).to(int64), api("PyTuple_Size", constants)
    borrowed = constant_count + input_count
    memory = api("PyMem_Malloc", (borrowed + row_count) * 8)
    answer = b.variable(api("PyTuple_New", b.load(table + 1).to(int64)))
    registers, pair = b.at(memory, int64), b.stack(int64, 2)
    used, done, holds = b.variable(borrowed), b.variable(0), b.variable(memory.ne(0) & answer.value.ne(0))

    def run_row() -> None:
        done.value += 1
        step, first, second, c = (b.load(table + (done.value * 4 + part)).to(int64) for part in range(4))
        x, y = b.load(registers + first), b.load(registers + second)

        def test(condition: Value) -> None:
            holds.value = condition

        def result(obj: Value) -> None:
            b.store(registers + used.value, obj)
            holds.value = obj.ne(0)
            used.value += 1

        def keep() -> None:
            b.call("Py_IncRef", x, declare=True)
            api("PyTuple_SetItem", answer.value, c, x, returns=int32)

        def call() -> None:
            b.store(pair, x)
            b.store(pair + 1, y)
            result(api("PyObject_Vectorcall", b.load(registers + c), pair.address, 2, 0))

        actions: dict[Step, Callable[[], None]] = {
            Step.CONTAINS: lambda: test(api("PySequence_Contains", x, y, returns=int32).eq(c)),
            Step.ITEM: lambda: result(api("PyObject_GetItem", x, y)),
            Step.TYPE_IS: lambda: test(b.load(b.at(x + TYPE_OFFSET, int64)).eq(y)),
            Step.LENGTH: lambda: test(api("PyObject_Size", x).eq(c)),
            Step.IS: lambda: test(x.eq(y).to(int64).eq(c)),
            Step.ATTRIBUTE: lambda: result(api("PyObject_GetAttr", x, y)),
            Step.KEEP: keep,
            Step.EQUALS: lambda: test(api("PyObject_RichCompareBool", x, y, PY_EQ, returns=int32).eq(1)),
            Step.LONGER: lambda: test(api("PyObject_Size", x) > c),
            Step.TRUTH: lambda: test(api("PyObject_IsTrue", x, returns=int32).eq(c)),
            Step.TUPLE: lambda: result(api("PySequence_Tuple", x)),
            Step.DEREFERENCE: lambda: result(api("PyObject_CallNoArgs", x)),
            Step.CALL: call,
        }

        def choose(steps: list[Step]) -> None:
            b.either(len(steps) == 1 or step.eq(int(steps[0])), actions[steps[0]], lambda: choose(steps[1:]))

        choose(list(Step))

    with b.when(holds.value):
        api("memcpy", memory, constants + FIRST_ITEM, constant_count * 8)
        api("memcpy", memory + constant_count * 8, inputs, input_count * 8)
    with b.repeat_while(lambda: holds.value & (done.value < row_count)):
        run_row()
    with b.when(~holds.value, rarely=True):
        b.call("PyErr_Clear", declare=True)
        b.call("Py_DecRef", answer.value, declare=True)
        answer.value = api("Py_BuildValue", b.table(b"\0", torch.uint8).address)  # None
    with b.loop(borrowed, used.value) as owned:
        b.call("Py_DecRef", b.load(registers + owned), declare=True)
    b.call("PyMem_Free", memory, declare=True)
    return answer.value
