"""Packs a GEMM's right operand once ahead of a loop that does not change it, such as a recurrent layer's weights."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from firesteel.llvm.machine import Machine
from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import Matmul
from firesteel.loops.ir.rewrite import Steps, map_steps, with_blocks
from firesteel.targets.cpu.gemm import blocked
from firesteel.targets.cpu.gemm.algorithms import PlannedGemm, algorithms_for
from firesteel.targets.cpu.gemm.packing import PackedLayout
from firesteel.targets.cpu.gemm.primitives import round_up, static

MAX_PACKED_BYTES = 64 << 20  # for one loop
MIN_TURNS = 3
MAX_GEMV_ROWS = 3  # fewer than outside a loop, since these weights come from the cache


def pack_ahead_of_loops(program: ir.Program, machine: Machine) -> ir.Program:
    """The panels go after the planned part of the arena, where one loop reuses the room of the last."""
    packer = _LoopPacker(program, machine)
    steps = tuple(packer.rewrite(program.steps, 0))
    return replace(program, steps=steps, offsets=packer.offsets, arena_bytes=program.arena_bytes + packer.peak)


class _LoopPacker:
    def __init__(self, program: ir.Program, machine: Machine) -> None:
        self.program, self.machine = program, machine
        self.offsets = dict(program.offsets)
        self.peak = 0  # bytes

    def rewrite(self, steps: Steps, used: int) -> Iterator[ir.ProgramStep]:
        """An operand is packed ahead of the outermost loop that it can be. Those around have `used` so many bytes."""
        for step in steps:
            end = used
            if isinstance(step, ir.WhileLoop) or (type(step) is ir.Loop and not ix.at_most(step.count, MIN_TURNS - 1)):
                launches, step, end = self.hoist(step, used)
                yield from launches
            yield with_blocks(step, functools.partial(self.rewrite, used=end))

    def hoist(self, loop: ir.ProgramStep, end: int) -> tuple[list[ir.Launch], ir.ProgramStep, int]:
        changing = set(analysis.writes(loop))
        scalars = {step.index.name for step in analysis.walk([loop]) if isinstance(step, ir.Loop)}
        scalars.update(*map(analysis.scalars_defined_by, analysis.calls_in([loop])))
        launches: list[ir.Launch] = []
        packed: dict[tuple[ir.View, PackedLayout], ir.Buffer] = {}

        def prepacked(step: ir.ProgramStep) -> ir.ProgramStep:
            nonlocal end
            if not (isinstance(step, ir.Contract) and (gemm := self.packable(step))):
                return step
            left, right = filter(None, step.operands)
            layout = gemm.plan.packed_layout
            if (right, layout) not in packed:
                size = static(right.sizes[-2]) * round_up(static(right.sizes[-1]), layout.nr)
                moves = any(symbol.name in scalars for symbol in ix.symbols_of(right.offset))
                if moves or right.buffer in changing or end + size * layout.dtype.itemsize > MAX_PACKED_BYTES:
                    return step
                name = f"{right.buffer.name}_panels{len(self.offsets)}"
                panels = ir.Buffer(name, ir.Storage.ARENA, layout.dtype, right.buffer.device, (1, size), (size, 1))
                packed[right, layout], self.offsets[name] = panels, self.program.arena_bytes + end
                end += round_up(size * layout.dtype.itemsize, ir.ARENA_ALIGNMENT)
                launches.extend(replace(each, stacks=step.stacks) for each in _packing(right, panels, layout))
            panels = packed[right, layout]
            operands = left, ir.View(panels, panels.sizes, (panels.sizes[1], 1))
            return replace(step, contraction=replace(gemm, layout=layout), operands=operands)

        (loop,) = map_steps([loop], prepacked)
        self.peak = max(self.peak, end)
        return launches, loop, end

    def packable(self, step: ir.Contract) -> PlannedGemm | None:
        """The plan of a GEMM with one static matrix on its right, if it is faster with that prepacked."""
        gemm = PlannedGemm.of(step, self.machine)
        if gemm is None or gemm.layout or type(gemm.contraction) is not Matmul:
            return None
        _, right = filter(None, step.operands)
        plan = replace(gemm.plan, is_prepacked=True)
        is_static = all(isinstance(each, int) for each in (*right.sizes[-2:], *right.strides[-2:]))
        is_plain = plan.batch == plan.microkernel.kr == 1 and not plan.converts_right and 0 not in right.sizes
        is_blocked = algorithms_for(plan)[-1].prepack is blocked.prepack and not ix.at_most(plan.rows, MAX_GEMV_ROWS)
        return replace(gemm, plan=plan) if is_static and is_plain and is_blocked else None


def _packing(matrix: ir.View, panels: ir.Buffer, layout: PackedLayout) -> Iterator[ir.Launch]:
    """Yield the kernels that fill `PackedLayout`: for whole blocks and the last, and for whole panels and the last."""
    depth, width = map(static, matrix.sizes[-2:])
    kc, nr = static(layout.kc), layout.nr
    depths = (0, depth // kc, kc), (depth - depth % kc, 1, depth % kc)
    widths = (0, width // nr), (width - width % nr, int(width % nr > 0))
    for (top, blocks, rows), (first, count) in itertools.product(depths, widths):
        if blocks * rows * count:
            block, panel, row, lane = loops = [ix.Symbol(f"i{at}", n) for at, n in enumerate((blocks, count, rows, nr))]
            term, column = top + block * kc, first + panel * nr
            source = ix.dot([term + row, ix.minimum(column + lane, width - 1)], matrix.strides[-2:])
            target = term * round_up(width, nr) + column * rows + row * nr + lane
            value = ir.Value(0, layout.dtype)
            pointers = ir.Parameter(layout.dtype, False), ir.Parameter(layout.dtype, True)
            kernel = ir.Kernel(pointers, (), tuple(loops), (ir.Load(value, 0, source), ir.Store(1, target, value)))
            yield ir.Launch(kernel, (ir.Pointer(matrix.buffer, matrix.offset), ir.Pointer(panels)), ())
