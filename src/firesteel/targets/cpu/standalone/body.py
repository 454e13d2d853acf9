"""Compiles loop programs to one image, whose entry picks the one that suits a call's sizes and runs it.

`exporting/program.py` declares that entry.
"""

from __future__ import annotations

import functools
import itertools
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import int64, uint8

from firesteel.llvm.codegen import machine_code
from firesteel.llvm.function import Module
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.machine import Machine
from firesteel.llvm.ssa import PointerValue, SSAValue
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.options import Options
from firesteel.platform import Image
from firesteel.report.counters import count, timed
from firesteel.report.logs import log
from firesteel.runtime.cpu import abi
from firesteel.targets import host
from firesteel.targets.cpu.compile import CpuLaunches, largest, listing
from firesteel.targets.cpu.executor.c_entry import CStruct, executor
from firesteel.targets.cpu.executor.thread_pools import ThreadPool
from firesteel.targets.cpu.indices import emit_index
from firesteel.targets.cpu.kernel_set import KernelSet
from firesteel.targets.cpu.standalone.to_native import NativePrinter, memory_of

ARRAYS = INPUTS, OUTPUTS, STATES, WEIGHTS = range(4)  # of addresses, among the entry's parameters


class Place(NamedTuple):
    array: int
    position: int


class BoundProgram(NamedTuple):
    """A program, and where a call has its operands. Expressions are in the call's sizes."""

    program: ir.Program  # which has been specialized for the machine
    margin: ix.Index  # it serves the calls for which this is not negative
    places: Mapping[str, Place]  # of its inputs, constants and outputs
    sizes: Mapping[str, ix.Index]  # its integer inputs
    prologue: Sequence[ir.Call]  # computes its other scalar inputs
    copies: Sequence[tuple[ir.Buffer, Place]]  # the outputs that repeat another


class UnboundedMemoryError(Exception):
    """A program's memory depends on a number that only the call itself finds out."""


class _Hosted(NamedTuple):
    bound: BoundProgram
    program: host.HostProgram
    launches: CpuLaunches
    offsets: dict[str, ix.Index]  # in the workspace
    workspace_bytes: ix.Index


def compile_body(
    name: str, programs: Sequence[BoundProgram], sizes: Sequence[str], machine: Machine, pool: ThreadPool
) -> tuple[Image, ix.Index]:
    """Give an image that exports the entry by this name, and the bytes of its workspace."""
    kernels = KernelSet(machine, Options(freeze=True))
    module = kernels.module
    with timed("codegen"):
        hosted = [_hosted(each, kernels) for each in programs]
    log("output_code", lambda: "".join(listing(*item) for each in hosted for item in each.launches.tables.items()))
    count("kernels", len(kernels.names))
    module.include(executor(machine, pool))
    # The tables hold the kernels' offsets. Those stay as they are when the entry is linked, since it comes last.
    module.exports = dict(sorted(module.exports.items()))
    offsets = machine_code(module).exports
    _emit_entry(module, name, hosted, sizes, offsets)
    log("kernel_code", lambda: str(module))
    image = machine_code(module)
    assert offsets.items() <= image.exports.items()
    return replace(image, exports={name: image.exports[name]}), largest(each.workspace_bytes for each in hosted)


def _hosted(bound: BoundProgram, kernels: KernelSet) -> _Hosted:
    launches = CpuLaunches(bound.program, kernels)
    program = host.build_host_program(bound.program, launches)
    known = {**bound.sizes, host.THREADS.name: host.THREADS}
    memory: dict[str, ix.Index] = {}
    for name, size in memory_of(program).items():
        if any(symbol.name not in known for symbol in ix.symbols_of(size)):
            raise UnboundedMemoryError
        memory[name] = ix.substitute(size, {symbol: known[symbol.name] for symbol in ix.symbols_of(size)})
    *starts, total = itertools.accumulate(memory.values(), initial=0)
    return _Hosted(bound, program, launches, dict(zip(memory, starts)), total)


def _emit_entry(
    module: Module, name: str, hosted: Sequence[_Hosted], sizes: Sequence[str], offsets: Mapping[str, int]
) -> None:
    b = IRBuilder(module)
    context, given, *arrays = (b.pointer_parameter(int64) for _ in range(2 + len(ARRAYS)))
    workspace = b.pointer_parameter(uint8)
    values = {size: b.load(given + at) for at, size in enumerate(sizes)}
    values[host.THREADS.name] = CStruct(abi.RunContext._fields, context)["max_threads"]
    index = lambda expression: b.value(emit_index(b, expression, lambda symbol: values[symbol.name]))
    address_at = lambda place: b.load(arrays[place.array] + place.position)
    status = b.variable(abi.RunStatus.CHECK_FAILED.value)

    def emit_program(each: _Hosted) -> None:
        bound = each.bound
        addresses: dict[str, Callable[[], SSAValue]] = {
            **{name: functools.partial(address_at, place) for name, place in bound.places.items()},
            **{
                name: functools.partial(lambda at: workspace.address + index(at), at)
                for name, at in each.offsets.items()
            },
        }
        run = lambda entry, slots: _emit_run(b, context, each.launches.tables[entry].encode(offsets).table, slots)
        printer = NativePrinter(b, run, addresses, values)
        printer.body(bound.prologue)
        numbers = {name: index(size) for name, size in bound.sizes.items()}
        for name, value in numbers.items():
            printer.define(name, value)
        printer.body(each.program.body)
        with b.when(printer.is_sound.value):
            for buffer, place in bound.copies:
                size = b.value(emit_index(b, buffer.dense_bytes, lambda symbol: numbers[symbol.name]))
                source, target = (b.at(address, uint8) for address in (addresses[buffer.name](), address_at(place)))
                b.call("llvm.memcpy.p0.p0.i64", target, source, size, b.value(False), declare=True)
            status.value = abi.RunStatus.DONE.value

    b.first_that_holds([(index(each.bound.margin) >= 0, functools.partial(emit_program, each)) for each in hosted])
    b.finish(name, status.value, export=True)


def _emit_run(b: IRBuilder, context: PointerValue, encoded: bytes, slots: PointerValue) -> SSAValue:
    """Run a table to its end. The executor pauses so that Python can take signals, which is of no use here."""
    words = array("q", encoded)
    table, head = b.table(words, int64), abi.TableHead(*words[: len(abi.TableHead._fields)])
    cursor = b.stack(int64, length := len(abi.RunCursor._fields) + head.registers)
    with b.loop(0, length) as at:
        b.store(cursor + at, b.value(0))
    status = b.variable(abi.RunStatus.PAUSED.value)
    with b.repeat_while(lambda: status.value.eq(abi.RunStatus.PAUSED.value)):
        status.value = b.call_for(int64, b.module.exports[abi.ENTRY], context, table, slots, cursor)
    return status.value
