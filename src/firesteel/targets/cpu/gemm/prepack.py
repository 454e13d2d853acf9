"""Packs a GEMM's constant right operand once, at compile time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from firesteel.derivations import derive_traced, keep_packed
from firesteel.llvm.machine import Machine
from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir.contraction import ExpertGradient, ExpertMatmul, QuantizedMatmul, QuantizedOperands
from firesteel.loops.ir.index import symbols_of
from firesteel.loops.ir.rewrite import map_steps
from firesteel.runtime.prologue import HugePages
from firesteel.targets.cpu.gemm import skinny
from firesteel.targets.cpu.gemm.algorithms import PlannedGemm, algorithms_for
from firesteel.targets.cpu.gemm.packed_lookups import PackedTable, look_up_in_panels
from firesteel.targets.cpu.gemm.packing import PackedLayout
from firesteel.targets.cpu.gemm.primitives import static


def rewrite_gemms(
    program: ir.Program, machine: Machine, rewrite: Callable[[ir.Contract, PlannedGemm], ir.Contract]
) -> ir.Program:
    def rewritten(step: ir.ProgramStep) -> ir.ProgramStep:
        if isinstance(step, ir.Contract) and (planned := PlannedGemm.of(step, machine)):
            return rewrite(step, planned)
        return step

    return replace(program, steps=map_steps(program.steps, rewritten))


def pack_constants(program: ir.Program, machine: Machine) -> ir.Program:
    """Replace each constant right operand by its packed form, and drop the constants that nothing reads any more."""
    if not program.constants:
        return program
    constants = dict(program.constants)
    pages = HugePages()
    packed: dict[tuple[object, ...], tuple[ir.View, PackedLayout]] = {}
    tables: list[PackedTable] = []

    def tensor_of(view: ir.View) -> torch.Tensor:
        base = constants[view.buffer.name]
        sizes, strides = ([static(index) for index in each] for each in (view.sizes, view.strides))
        return base.as_strided(sizes, strides, base.storage_offset() + static(view.offset))

    def joined(views: Sequence[ir.View]) -> torch.Tensor:
        """The column-major weights of sibling GEMMs go end to end, as their axes describe them."""
        return torch.cat([tensor_of(each).T for each in views]).T if views[1:] else tensor_of(views[0])

    def stored(source: ir.View, pack: Callable[[], tuple[torch.Tensor, PackedLayout]]) -> tuple[ir.View, PackedLayout]:
        """Add a constant with a row for each packed matrix."""
        matrices, layout = derive_traced(pack, pages)
        name = f"{source.buffer.name}_panels{len(constants)}"
        constants[name] = matrices
        count, size = len(matrices), matrices.numel() // len(matrices)
        buffer = replace(source.buffer, name=name, dtype=matrices.dtype, sizes=(count, size), strides=(size, 1))
        return ir.View(buffer, (count, size), (size, 1)), layout

    def keep(source: ir.View, panels: ir.View, layout: PackedLayout) -> None:
        """Rounding weights takes ten times as long as unpacking their codes, which the model's next graph will want."""
        whole, view = constants[source.buffer.name], tensor_of(source).mT
        is_all_of_it = view.nbytes == whole.nbytes == whole.untyped_storage().nbytes()
        if is_all_of_it and view.shape == whole.shape and view.is_contiguous() and whole.is_contiguous():
            unpack = partial(layout.unpack_tensor, sizes=whole.shape, dtype=whole.dtype)
            keep_packed(whole, constants[panels.buffer.name], unpack)

    def offer(source: ir.View, panels: ir.View, layout: PackedLayout) -> None:
        if machine.packs_as and (rows := tensor_of(source).mT).is_contiguous() and panels.sizes[0] == 1:
            tables.append(PackedTable(rows.flatten(0, -2), panels.buffer, layout))

    def scale_panels(view: ir.View, nr: int) -> ir.View:
        if (key := (view, nr)) not in packed:
            layout = PackedLayout(view.buffer.dtype, 1, nr)
            sizes = -1, 1, *map(static, view.sizes[-2:])
            packed[key] = stored(view, lambda: (layout.pack_tensor(tensor_of(view).reshape(sizes)), layout))
            keep(view, *packed[key])
            offer(view, *packed[key])
        return packed[key][0]

    def prepacked(step: ir.Contract, gemm: PlannedGemm) -> ir.Contract:
        is_quantized = isinstance(gemm.contraction, QuantizedMatmul)
        left, *rights = filter(None, step.operands[: 2 if is_quantized else None])
        is_grouped = isinstance(gemm.contraction, ExpertMatmul | ExpertGradient)  # few rows read the weights in place
        reads_in_place = skinny.is_always_gemv(gemm.plan) and machine.packs_as is None
        if is_grouped or reads_in_place or not all(map(_is_constant, rights)):
            return step
        plan = replace(gemm.plan, is_prepacked=True)
        if (prepack := algorithms_for(plan)[-1].prepack) is None:
            return step
        if (key := (*rights, plan)) not in packed:
            packed[key] = stored(rights[0], lambda: prepack(plan, joined(rights)))
            if is_quantized:
                keep(rights[0], *packed[key])
            if plan.is_matrix and len(rights) == 1:
                offer(rights[0], *packed[key])
        whole, layout = packed[key]
        count, size = whole.sizes
        bounds = 0, *plan.axes.siblings, count
        views = [replace(whole, sizes=(stop - at, size), offset=at * size) for at, stop in zip(bounds, bounds[1:])]
        operands = left, *views, *step.operands[1 + len(views) :]
        if is_quantized:
            given = QuantizedOperands(*operands)
            scales, zeros = (each and scale_panels(each, layout.nr) for each in (given.scales, given.zeros))
            operands = given._replace(scales=scales, zeros=zeros)
        return replace(step, contraction=PlannedGemm(gemm.contraction, plan, layout), operands=tuple(operands))

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        program = rewrite_gemms(program, machine, prepacked)
    program = look_up_in_panels(program, tables)
    read = {buffer.name for buffer in analysis.buffers_in(program.outputs)}
    read.update(buffer.name for step in program.steps for buffer in analysis.reads(step))
    return replace(program, constants={name: tensor for name, tensor in constants.items() if name in read})


def _is_constant(view: ir.View) -> bool:
    is_static = not any(map(symbols_of, (view.offset, *view.sizes, *view.strides)))
    return view.buffer.storage is ir.Storage.CONSTANT and is_static and 0 not in view.strides
