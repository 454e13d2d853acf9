"""Work on a program's contractions before its kernels are written: tuning, and packing constant weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from firesteel.loops import ir, walk
from firesteel.loops.axes import dense
from firesteel.loops.contraction import SumOfProducts
from firesteel.loops.index import symbols_of
from firesteel.runtime.artifact import Artifact
from firesteel.targets.cpu.machine import Machine
from firesteel.targets.cpu.products import tuning
from firesteel.targets.cpu.products.scheduled import Scheduled, schedule_for


def tune(program: ir.Program, machine: Machine, compile_plainly: Callable[[ir.Program], Artifact]) -> ir.Program:
    """Give each contraction of static sizes the tiles and blocks that measure fastest."""
    return _rewritten(program, tuning.Tuner(machine, compile_plainly).tuned)


def pack_constants(program: ir.Program, machine: Machine) -> ir.Program:
    """Replace each constant right operand by its panels, and drop the constants that nothing reads any more."""
    if not program.constants:
        return program
    constants = dict(program.constants)
    buffers: dict[tuple[object, ...], ir.Buffer | None] = {}

    def with_panels(step: ir.Contract, node: Scheduled) -> ir.Contract:
        left, right = step.operands
        assert left is not None and right is not None
        if right.buffer.storage is not ir.Storage.CONSTANT or any(map(symbols_of, (right.offset, *right.sizes))):
            return step
        node = replace(node, packed_from=right.buffer.dtype)
        plan = node.plan(machine, (left, right), (left.buffer.dtype, right.buffer.dtype))
        key = right, node, left.sizes, left.strides
        if key not in buffers:
            source = constants[right.buffer.name]
            weights = source.as_strided(right.sizes, right.strides, source.storage_offset() + right.offset)
            buffers[key] = None
            if 0 not in right.strides and (panels := schedule_for(plan).prepacked(plan, weights)) is not None:
                name, sizes = f"{right.buffer.name}_panels{len(buffers)}", tuple(panels.shape)
                constants[name] = panels
                buffers[key] = replace(right.buffer, name=name, dtype=panels.dtype, sizes=sizes, strides=dense(sizes))
        if (buffer := buffers[key]) is None:
            return step
        return replace(step, product=node, operands=(left, replace(right, buffer=buffer, offset=0)))

    with torch.no_grad():
        program = _rewritten(program, with_panels)
    read = {buffer.name for buffer in walk.buffers_in(program.outputs)}
    read.update(buffer.name for step in program.steps for buffer in walk.reads(step))
    return replace(program, constants={name: tensor for name, tensor in constants.items() if name in read})


def _rewritten(program: ir.Program, rewrite: Callable[[ir.Contract, Scheduled], ir.Contract]) -> ir.Program:
    def step_for(step: ir.Step) -> ir.Step:
        match step:
            case ir.Contract(product=SumOfProducts() as product):
                return rewrite(step, Scheduled(product))
            case ir.Contract(product=Scheduled() as node):
                return rewrite(step, node)
        return step

    return replace(program, steps=tuple(map(step_for, program.steps)))
