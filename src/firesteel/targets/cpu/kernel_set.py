"""Emits the kernels of one program into one LLVM module, and describes each for profiles. Equal steps share one."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeGuard

import torch

from firesteel.llvm.function import Module
from firesteel.llvm.machine import Machine
from firesteel.llvm.ssa import SSAValue
from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.bags import Bags
from firesteel.loops.ir.printer import format_kernel
from firesteel.loops.ir.sorting import Sort
from firesteel.options import Options
from firesteel.runtime.cpu.timing import Formula, KernelInfo
from firesteel.targets.cpu.bags import emit_bags
from firesteel.targets.cpu.executor.launch_table import WORK_OF_A_STRIP
from firesteel.targets.cpu.gemm.algorithms import emit_contraction
from firesteel.targets.cpu.gemm.primitives import static
from firesteel.targets.cpu.kernel import KernelBuilder
from firesteel.targets.cpu.sorting import emit_sort
from firesteel.targets.cpu.vectorize import cost_model
from firesteel.targets.cpu.vectorize.parallel_loops import emit_launch
from firesteel.targets.host import in_program_names

EMITTERS: dict[type, Callable[[KernelBuilder, ir.Contract], None]] = {Sort: emit_sort, Bags: emit_bags}
OPERATION_NAMES = {ix.Quotient: "//", ix.Remainder: "%", ix.Minimum: "min", ix.Maximum: "max"}


class EmittedKernel(NamedTuple):
    info: KernelInfo
    info_symbols: frozenset[ix.Symbol]  # that its formulas depend on
    arguments: Sequence[int | ir.Scalar]  # an int is a position in `pointers_of(step)`
    work: ix.Index
    private_bytes: ix.Index
    shared_bytes: ix.Index
    turns: int = 1  # if it is a loop's: how many iterations it runs at a time
    serial_work: ix.Index = 0  # what a kernel for one thread does, which declares no `work`
    needs_whole_team: bool = True


class KernelSet:
    def __init__(self, machine: Machine, options: Options) -> None:
        self.module = Module(machine)
        self.names: set[str] = set()
        self._options = options
        self._emitted: dict[tuple[object, ...], EmittedKernel] = {}

    def emit(self, step: ir.Launch | ir.Contract | ir.Loop) -> EmittedKernel:
        if isinstance(step, ir.Loop):
            return self._emit_loop(step)
        key = _key(step)
        return self._emitted.get(key) or self._emitted.setdefault(key, self._emit_new(step))

    def _emit_new(self, step: ir.Launch | ir.Contract) -> EmittedKernel:
        k = KernelBuilder(self.module, self._options)
        if isinstance(step, ir.Launch):
            emit_launch(k, step)
        else:
            EMITTERS.get(type(step.contraction), emit_contraction)(k, step)
        name = k.finish("loops" if isinstance(step, ir.Launch) else "gemm", visible=True)
        self.names.add(name)
        kind, code, flops, moved = _describe(step, k)
        info = KernelInfo(name, kind, code, _formula(flops), _formula(moved))
        symbols = ix.symbols_of(flops) | ix.symbols_of(moved)
        serial = in_program_names(step, cost_model.work(step.kernel)) if type(step) is ir.Launch and k.work == 0 else 0
        sizes = k.work, k.private_bytes, k.shared_bytes
        return EmittedKernel(info, symbols, k.arguments, *sizes, 1, serial, k.needs_whole_team)

    def _emit_loop(self, loop: ir.Loop) -> EmittedKernel:
        """A thread takes each of its parts through one strip of iterations. It calls the steps as a team of one."""
        assert loop.part is not None
        body = [(step, self.emit(step)) for step in loop.body if isinstance(step, ir.Launch | ir.Contract)]
        parts = static(loop.part.extent)
        work = static(sum((kernel.work + kernel.serial_work for _, kernel in body), 1))
        turns = max(WORK_OF_A_STRIP // work, 1)
        first = strips_of(loop, turns)[0] * turns
        count = ix.minimum(turns, loop.count - first)

        k = KernelBuilder(self.module, self._options)
        bases = {pointer.buffer: k.next_pointer(pointer.buffer.dtype) for pointer in pointers_of(loop)}
        private = k.private(torch.uint8, functools.reduce(ix.maximum, (kernel.private_bytes for _, kernel in body)))
        shared = k.private(torch.uint8, functools.reduce(ix.maximum, (kernel.shared_bytes for _, kernel in body)))
        with k.loop(*k.share(parts)) as part, k.loop(k.index(first), k.index(first + count)) as turn:
            own = {loop.part.name: part, loop.index.name: turn}
            scalar = lambda each: k.value(own[each.name]) if each.name in own else k.scalar(each.name)
            for step, kernel in body:
                addresses = [bases[buffer] + k.index(offset, scalar) for buffer, offset in pointers_of(step)]
                arguments = [
                    addresses[each].address if isinstance(each, int) else _as_word(k, each, scalar)
                    for each in kernel.arguments
                ]
                k.call_alone(kernel.info.name, shared, private, arguments)
        name = k.finish("loop", visible=True)
        self.names.add(name)

        infos = [kernel.info for _, kernel in body]
        runs = _formula(parts * count)
        flops: Formula = "*", (runs, ("+", tuple(each.flops for each in infos)))
        moved: Formula = "*", (runs, ("+", tuple(each.bytes for each in infos)))
        code = f"for {loop.index} < {loop.count}, in {parts} parts:\n" + "\n".join(each.code for each in infos)
        symbols = ix.symbols_of(count).union(*(kernel.info_symbols for _, kernel in body))
        total, info = parts * work * count, KernelInfo(name, "loop", code, flops, moved)
        team_work, serial_work = (total, 0) if parts > 1 else (0, total)
        return EmittedKernel(info, symbols, k.arguments, team_work, k.private_bytes, 0, turns, serial_work)


def is_kernel(step: ir.ProgramStep) -> TypeGuard[ir.Launch | ir.Contract | ir.Loop]:
    return isinstance(step, ir.Launch | ir.Contract) or (isinstance(step, ir.Loop) and step.part is not None)


def strips_of(loop: ir.Loop, turns: int) -> tuple[ix.Symbol, ix.Index]:
    """The index and the count of the executor's loop around a loop's kernel. It can pause between the strips."""
    return ix.Symbol(f"{loop.index}_strip"), (loop.count + turns - 1) // turns


def _as_word(k: KernelBuilder, argument: ir.Scalar, lookup: Callable[[ir.Scalar], SSAValue]) -> SSAValue:
    return k.scalar(argument.name, float).view(torch.int64) if argument.type is float else lookup(argument)


def pointers_of(step: ir.Launch | ir.Contract | ir.Loop) -> Sequence[ir.Pointer]:
    if isinstance(step, ir.Loop):
        return [ir.Pointer(each) for each in dict.fromkeys(analysis.reads(step) + analysis.writes(step))]
    if isinstance(step, ir.Launch):
        return step.pointers
    views = [
        ir.Pointer(view.buffer, view.offset)
        for view in (*step.operands, *step.extras, *step.filters)
        if view is not None
    ]
    return [*views, *(pointer for launch in step.launches for pointer in launch.pointers)]


def _key(step: ir.Launch | ir.Contract) -> tuple[object, ...]:
    if isinstance(step, ir.Launch):
        return step.kernel, step.scalars
    layouts: tuple[object, ...] = tuple(
        view and (view.buffer.dtype, view.sizes, view.strides) for view in (*step.operands, *step.extras)
    )
    if isinstance(consumer := step.consumer, ir.BandedConsumer):
        views = [(view.buffer.dtype, view.sizes, view.strides) for view in (consumer.image, consumer.filters)]
        layouts += (consumer.contraction, consumer.band, *views)
    elif consumer:
        places = [each.offset if each.buffer is consumer.intermediate else None for each in consumer.launch.pointers]
        layouts += (consumer.corner, consumer.sizes, consumer.ranges, *places)
    return step.contraction, layouts, *map(_key, step.launches)


def _describe(step: ir.Launch | ir.Contract, k: KernelBuilder) -> tuple[str, str, ix.Index, ix.Index]:
    """Give a step's kind, its code, its flops, and the bytes that it moves."""
    if isinstance(step, ir.Launch):
        flops = in_program_names(step, ix.trip_count(step.kernel.loops) * _flops(step.kernel.body))
        return "loops", format_kernel(step.kernel), flops, _bytes(step)
    views = [view for view in (*step.operands, *step.extras) if view is not None]
    code = f"{step.contraction}({', '.join(str(list(view.sizes)) for view in views)})"
    code += "".join(f" -> {format_kernel(launch.kernel)}" for launch in step.launches)
    moved = sum((_bytes(launch, step.consumer.intermediate if step.consumer else None) for launch in step.launches), 0)
    for view in views:
        distinct = ix.product(size for size, stride in zip(view.sizes, view.strides) if stride != 0)
        moved += distinct * view.buffer.dtype.itemsize
    return step.contraction.kind, code, 2 * k.work if k.flops is None else k.flops, moved


def _flops(body: Sequence[ir.Statement]) -> ix.Index:
    """Count the floating-point operations at one point of a kernel. A function such as `exp` counts as one."""
    total: ix.Index = 0
    for each in body:
        match each:
            case ir.SerialLoop(loops, inner):
                total += ix.trip_count(loops) * _flops(inner)
            case ir.Apply(result, op) if result.dtype.is_floating_point and op not in ir.OTHER:
                total += 2 if op == "fma" else 1
            case ir.Reduce(result) | ir.Scan(result) if result.dtype.is_floating_point:
                total += 1
    return total


def _bytes(launch: ir.Launch, in_scratch: ir.Buffer | None = None) -> ix.Index:
    """Count, for each pointer, the bytes that its accesses reach, but no more than its buffer has."""
    kernel = launch.kernel
    reached: defaultdict[int, dict[ix.Index, ix.Index]] = defaultdict(dict)
    for loops, body in [((), kernel.body), *((each.loops, each.body) for each in kernel.serial_loops)]:
        around = {*kernel.loops, *loops}
        for access in body:
            if isinstance(access, ir.Load | ir.Store) and launch.pointers[access.pointer].buffer is not in_scratch:
                moving = {symbol for symbol in ix.symbols_of(access.index) if symbol.extent is not None}
                reached[access.pointer][access.index] = ix.trip_count(moving if moving <= around else around)
    total: ix.Index = 0
    for pointer, counts in reached.items():
        buffer = launch.pointers[pointer].buffer
        accessed = in_program_names(launch, sum(counts.values(), 0)) * buffer.dtype.itemsize
        total += ix.minimum(accessed, buffer.dense_bytes)
    return total


def _formula(index: ix.Index) -> Formula:
    match index:
        case int():
            return index
        case ix.Symbol(name):
            return name
        case ix.Operation(left, right):
            return OPERATION_NAMES[type(index)], (_formula(left), _formula(right))
    return "+", tuple(("*", (coefficient, *map(_formula, monomial))) for monomial, coefficient in index.terms)
