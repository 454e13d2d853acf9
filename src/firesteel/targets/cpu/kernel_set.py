"""Emits the kernels of one program into one LLVM module. Equal steps share a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from firesteel.llvm.function import Module
from firesteel.llvm.machine import Machine
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.options import Options
from firesteel.targets.cpu.gemm.algorithms import emit_contraction
from firesteel.targets.cpu.kernel import KernelBuilder
from firesteel.targets.cpu.vectorize.parallel_loops import emit_launch


class EmittedKernel(NamedTuple):
    name: str
    arguments: Sequence[int | ir.Scalar]  # an int is a position in `pointers_of(step)`
    work: ix.Index
    flops: ix.Index
    private_bytes: ix.Index
    shared_bytes: ix.Index


class KernelSet:
    def __init__(self, machine: Machine, options: Options) -> None:
        self.module = Module(machine)
        self.names: set[str] = set()
        self._options = options
        self._emitted: dict[tuple[object, ...], EmittedKernel] = {}

    def emit(self, step: ir.Launch | ir.Contract) -> EmittedKernel:
        key = _key(step)
        if (kernel := self._emitted.get(key)) is None:
            kernel = self._emitted[key] = self._emit_new(step)
        return kernel

    def _emit_new(self, step: ir.Launch | ir.Contract) -> EmittedKernel:
        k = KernelBuilder(self.module, self._options)
        if isinstance(step, ir.Launch):
            emit_launch(k, step)
        else:
            emit_contraction(k, step)
        name = k.finish("loops" if isinstance(step, ir.Launch) else "gemm", visible=True)
        self.names.add(name)
        flops = 2 * k.work if k.flops is None else k.flops
        return EmittedKernel(name, k.arguments, k.work, flops, k.private_bytes, k.shared_bytes)


def pointers_of(step: ir.Launch | ir.Contract) -> Sequence[ir.Pointer]:
    if isinstance(step, ir.Launch):
        return step.pointers
    views = [ir.Pointer(view.buffer, view.offset) for view in (*step.operands, *step.extras) if view is not None]
    return [*views, *(pointer for launch in step.launches for pointer in launch.pointers)]


def _key(step: ir.Launch | ir.Contract) -> tuple[object, ...]:
    if isinstance(step, ir.Launch):
        return step.kernel, step.scalars
    layouts: tuple[object, ...] = tuple(
        view and (view.buffer.dtype, view.sizes, view.strides) for view in (*step.operands, *step.extras)
    )
    if consumer := step.consumer:
        places = [each.offset if each.buffer is consumer.intermediate else None for each in consumer.launch.pointers]
        layouts += (consumer.corner, consumer.sizes, consumer.ranges, *places)
    return step.contraction, layouts, *map(_key, step.launches)
