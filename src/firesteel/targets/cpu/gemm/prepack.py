"""Work on a program's contractions before its kernels are written: tuning, and packing constant weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from firesteel.llvm.machine import Machine
from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir.index import symbols_of
from firesteel.loops.lower.axes import dense
from firesteel.platform import current_platform
from firesteel.platform.interface import HUGE_PAGE
from firesteel.platform.loader import address_of
from firesteel.runtime.artifact import Artifact
from firesteel.targets.cpu.gemm import tuning
from firesteel.targets.cpu.gemm.blocking import number
from firesteel.targets.cpu.gemm.outlining import round_up
from firesteel.targets.cpu.gemm.scheduled import Scheduled, schedule_for
from firesteel.targets.cpu.kernel import CACHE_LINE

SMALL_PANELS, REGION = 256 << 10, 64 << 20  # bytes; what is not written of a region costs nothing


def tune(program: ir.Program, machine: Machine, compile_plainly: Callable[[ir.Program], Artifact]) -> ir.Program:
    """Give each contraction of static sizes the tiles and blocks that measure fastest."""
    return _rewritten(program, tuning.Tuner(machine, compile_plainly).tuned)


def pack_constants(program: ir.Program, machine: Machine) -> ir.Program:
    """Replace each constant right operand by its panels, and drop the constants that nothing reads any more."""
    if not program.constants:
        return program
    constants, pages = dict(program.constants), _HugePages()
    buffers: dict[tuple[object, ...], ir.Buffer | None] = {}

    def with_panels(step: ir.Contract, node: Scheduled) -> ir.Contract:
        left, *rights = views = [view for view in step.operands if view is not None]
        if not all(map(_is_constant, rights)):
            return step
        right = rights[0]
        node = replace(node, packed_from=right.buffer.dtype)
        plan = node.plan(machine, views, (left.buffer.dtype, right.buffer.dtype))
        key = *rights, node, left.sizes, left.strides
        if key not in buffers:
            weights, *siblings = (_seen_through(view, constants[view.buffer.name]) for view in rights)
            if siblings:
                weights = torch.cat([each.T for each in (weights, *siblings)]).T
            buffers[key] = None
            if (panels := schedule_for(plan).prepacked(plan, weights)) is not None:
                name, sizes = f"{right.buffer.name}_panels{len(buffers)}", tuple(panels.shape)
                constants[name] = pages.copy_of(panels)
                buffers[key] = replace(right.buffer, name=name, dtype=panels.dtype, sizes=sizes, strides=dense(sizes))
        if (buffer := buffers[key]) is None:
            return step
        mementos = [replace(each, buffer=buffer, offset=0) for each in rights]
        return replace(step, contraction=node, operands=(left, *mementos))

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        program = _rewritten(program, with_panels)
    read = {buffer.name for buffer in analysis.buffers_in(program.outputs)}
    read.update(buffer.name for step in program.steps for buffer in analysis.reads(step))
    return replace(program, constants={name: tensor for name, tensor in constants.items() if name in read})


def _is_constant(view: ir.View) -> bool:
    is_static = not any(map(symbols_of, (view.offset, *view.sizes, *view.strides)))
    return view.buffer.storage is ir.Storage.CONSTANT and is_static and 0 not in view.strides


def _seen_through(view: ir.View, tensor: torch.Tensor) -> torch.Tensor:
    sizes, strides = ([number(index) for index in each] for each in (view.sizes, view.strides))
    return tensor.as_strided(sizes, strides, tensor.storage_offset() + number(view.offset))


class _HugePages:
    """Memory for panels. They are read from end to end in every call, and small pages would each cost a table walk."""

    def __init__(self) -> None:
        self._free = memoryview(b"")

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        size = round_up(tensor.numel() * tensor.element_size(), CACHE_LINE)
        if size > len(self._free):
            if size < SMALL_PANELS:
                return tensor.contiguous()
            memory = current_platform().map_memory(max(size, REGION) + HUGE_PAGE, huge_pages=True)
            self._free = memoryview(memory)[-address_of(memory) % HUGE_PAGE :]
        piece, self._free = self._free[:size], self._free[size:]
        return torch.frombuffer(piece, dtype=tensor.dtype, count=tensor.numel()).view(tensor.shape).copy_(tensor)


def _rewritten(program: ir.Program, rewrite: Callable[[ir.Contract, Scheduled], ir.Contract]) -> ir.Program:
    def step_for(step: ir.ProgramStep) -> ir.ProgramStep:
        return rewrite(step, node) if isinstance(step, ir.Contract) and (node := Scheduled.of(step)) else step

    return replace(program, steps=tuple(map(step_for, program.steps)))
