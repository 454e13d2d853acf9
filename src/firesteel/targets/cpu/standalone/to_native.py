"""Prints a host program as LLVM IR. It has no ATen to call, and takes all its memory from one workspace."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import int64

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import Condition, PointerValue, SSAValue, Variable
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.analysis import buffer_of
from firesteel.runtime.cpu import abi
from firesteel.targets import host
from firesteel.targets.cpu.indices import emit_index
from firesteel.targets.cpu.standalone import scalars

aten = torch.ops.aten
ITEM, ASSERT = aten._local_scalar_dense.default, aten._assert_scalar.default


def is_native(call: ir.Call) -> bool:
    """Whether a call is one of numbers, which native code can make."""
    if call.target is ITEM:
        return isinstance(call.args[0], ir.Buffer | ir.View) and buffer_of(call.args[0]).dtype in ir.DTYPES
    types = list(map(scalars.type_of, call.args))
    fits = all(abs(each) < 2**63 for each in call.args if type(each) is int)
    return call.target is ASSERT or (fits and scalars.result_type(call.target, types) is not None)


def walk(statements: Sequence[host.HostStatement]) -> Iterator[host.HostStatement]:
    for statement in statements:
        yield statement
        for block in ("test", "body", "otherwise"):
            yield from walk(getattr(statement, block, ()))


def memory_of(program: host.HostProgram) -> dict[str, ix.Index]:
    """Give the bytes of each thing that a program needs in its workspace, by name. Outputs are the caller's."""
    needs: dict[str, ix.Index] = {}
    for statement in walk(program.body):
        match statement:
            case host.WithWorkspace(host.Workspace(name), size):
                needs[name] = ix.maximum(needs.get(name, 0), size)
            case host.Allocate(buffer, is_output=False):
                needs[buffer.name] = buffer.dense_bytes
    return {
        name: (size + ir.ARENA_ALIGNMENT - 1) // ir.ARENA_ALIGNMENT * ir.ARENA_ALIGNMENT for name, size in needs.items()
    }


class NativePrinter:
    """`run(entry, slots)` emits a run of the executor, and gives its status. `addresses` has all memory, by name."""

    def __init__(
        self,
        b: IRBuilder,
        run: Callable[[str, PointerValue], SSAValue],
        addresses: Mapping[str, Callable[[], SSAValue]],
        numbers: Mapping[str, SSAValue],
    ) -> None:
        self.b, self._run, self._addresses = b, run, addresses
        self._numbers: dict[str, Variable] = {name: b.variable(value) for name, value in numbers.items()}
        self._progress = b.stack(int64, 1)
        self._undos: list[host.RunKernels] = []
        self.is_sound = b.variable(True)  # no check has failed

    def body(self, statements: Sequence[host.HostStatement]) -> None:
        for statement in statements:
            with self.b.when(self.is_sound.value):
                self._statement(statement)

    def _statement(self, statement: host.HostStatement) -> None:
        b = self.b
        match statement:
            case host.Allocate() | host.Free() | host.ReadThreadCount():
                pass
            case ir.Call():
                self._call(statement)
            case host.RunKernels():
                self._require(self._launch(statement).eq(abi.RunStatus.DONE.value))
            case host.LogUndo(undo):
                self._undos.append(undo)
            case host.WithWorkspace(body=body):
                self.body(body)
            case host.For(index, count, body):
                stop, turn = self._value(count), b.variable(0)
                with b.repeat_while(lambda: self.is_sound.value & (turn.value < stop)):
                    self.define(index.name, turn.value)
                    self.body(body)
                    turn.value += 1
            case host.While(test, predicate, body):

                def goes_on() -> SSAValue:
                    self.body(test)
                    return self.is_sound.value & self._element(predicate)

                with b.repeat_while(goes_on):
                    self.body(body)
            case host.If(chooser, body, otherwise):
                holds = self._value(chooser) if isinstance(chooser, ir.Scalar) else self._element(chooser)
                b.either(holds.to(torch.bool), lambda: self.body(body), lambda: self.body(otherwise))
            case host.Transaction(body):
                b.store(self._progress, b.value(0))
                self.body(body)
                with b.when(~self.is_sound.value, rarely=True):
                    for undo in reversed(self._undos):  # each skips the steps that have not run
                        self._launch(undo)
            case _:
                raise AssertionError(f"a native host cannot run {statement}")

    def _launch(self, run: host.RunKernels) -> SSAValue:
        slots = self.b.stack(int64, abi.THREADS_SLOT + len(run.arguments))
        for at, argument in enumerate([1, *run.arguments], abi.ONE_SLOT):
            value = self._value(argument)
            self.b.store(slots + at, value.view(int64) if value.dtype.is_floating_point else value.to(int64))
        return self._run(run.entry, slots)

    def _call(self, call: ir.Call) -> None:
        if call.target is ASSERT:
            return self._require(self._value(call.args[0]).to(torch.bool))
        if call.target is ITEM:
            value = self._element(call.args[0])
        else:
            value, is_valid = scalars.emit_call(self.b, call.target, list(map(self._value, call.args)))
            self._require(is_valid)
        if isinstance(call.results, ir.Scalar):
            self.define(call.results.name, value.to(scalars.DTYPES[call.results.type]))

    def _require(self, condition: Condition) -> None:
        self.is_sound.value = self.b.value(condition)

    def define(self, name: str, value: SSAValue) -> None:
        if name not in self._numbers:
            self._numbers[name] = self.b.variable(value)
        self._numbers[name].value = value

    def _element(self, tensor: ir.Buffer | ir.View) -> SSAValue:
        buffer, offset = buffer_of(tensor), tensor.offset if isinstance(tensor, ir.View) else 0
        return self.b.load(self.b.at(self._value(buffer), buffer.dtype) + self._value(offset))

    def _value(self, operand: Any) -> SSAValue:
        match operand:
            case ir.Buffer(name) | host.Workspace(name):
                return self._addresses[name]()
            case host.ProgressAddress():
                return self._progress.address
            case ir.Scalar(name):
                return self._numbers[name].value
            case ix.Expr():
                return self.b.value(emit_index(self.b, operand, lambda each: self._numbers[each.name].value.to(int64)))
        return self.b.value(operand, scalars.DTYPES[type(operand)])
