"""What a quantized matmul adds to the algorithms: its experts, its groups' scales, and a GEMV over prepacked codes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from firesteel.llvm.ssa import Condition, IntValue
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import QuantizedOperands
from firesteel.targets.cpu.gemm.blocked import PrepackedOperand
from firesteel.targets.cpu.gemm.blocking import GemmPlan
from firesteel.targets.cpu.gemm.emitter import GemmEmitter, chunks
from firesteel.targets.cpu.gemm.experts import runs_of_rows
from firesteel.targets.cpu.gemm.microkernel import BlockGemm, Groups
from firesteel.targets.cpu.gemm.packing import PackedLayout, Panels, as_words
from firesteel.targets.cpu.gemm.primitives import Matrix, balanced, capped, round_up, static
from firesteel.targets.cpu.kernel import KernelBuilder, KernelView
from firesteel.targets.cpu.vectorize.statements import Epilogue

GEMV_HEIGHTS = 4, 2, 1  # of its tiles, which leave registers free for decoding
MAX_GEMV_ROWS = 8
GEMV_NC = 128  # so few that a second row of tiles finds the codes in L2


@contextmanager
def each_expert(
    k: KernelBuilder,
    plan: GemmPlan,
    views: Sequence[KernelView | None],
    packed: PackedLayout | None,
    epilogue: Epilogue,
) -> Iterator[GemmEmitter]:
    """Loop over the GEMMs of a step: one for each run of rows that name the same expert, or else just one."""
    left, right, scales, zeros, left_scales, left_sums, experts = QuantizedOperands[Any](*views)

    def emitter(top: IntValue, rows: IntValue, expert: IntValue) -> GemmEmitter:
        chosen = lambda view: view.pointer + expert * view.strides[0]
        groups = None
        if (codes := plan.axes.codes) and codes.group:
            count, nr = static(plan.k_axis.extent) // codes.group, plan.registers.nr
            by_column = [each and Panels(chosen(each), nr, count * nr) for each in (scales, zeros)]
            by_row = [each and Matrix(each.pointer, *each.strides).at(top) for each in (left_scales, left_sums)]
            groups = Groups._make([codes.group // plan.microkernel.kr, codes.offset, *by_column, *by_row])
        pointers = left.pointer + top * left.strides[0], chosen(right)
        g = GemmEmitter(k, plan, pointers, packed, Epilogue(epilogue.start, (top, 0)), groups)
        g.rows = rows
        return g

    if experts is None:
        yield emitter(0, left.sizes[0], 0)
        return
    with runs_of_rows(k, plan, experts) as group:
        yield emitter(*group)


def suits_gemv(plan: GemmPlan) -> bool:
    """Float weights are read in place by few rows, unless the packed copy is the only one."""
    is_only_packed = plan.is_shared or (plan.is_prepacked and plan.axes.codes is not None)
    return is_only_packed and not plan.packs_left


def has_few_rows(plan: GemmPlan, rows: IntValue) -> Condition:
    return ix.at_most(plan.rows, MAX_GEMV_ROWS) or rows <= MAX_GEMV_ROWS


def emit_gemv(g: GemmEmitter) -> None:
    """Stream the blocked GEMM's panels through low tiles, so that one packed copy serves any number of rows."""
    k, kr, layout = g.k, g.plan.microkernel.kr, g.packed
    assert layout is not None
    heights = (balanced(g.rows, GEMV_HEIGHTS[0]),) if isinstance(g.rows, int) else GEMV_HEIGHTS
    registers = g.plan.registers._replace(heights=heights, streamed=layout._replace(kc=None))
    kc, nc = static(layout.kc), round_up(capped(g.columns, GEMV_NC), registers.nr)
    sums = g.scratch(MAX_GEMV_ROWS + registers.mr, nc + g.lanes)
    with chunks(k, g.batch, g.columns, registers.nr, nc) as (item, column, columns, _):
        left, right = as_words(g.left_matrix(item).transposed, kr).transposed, PrepackedOperand(g, item, layout)
        with k.loop(0, g.depth, kc) as first:
            depth = k.min(g.depth - first, kc)
            panels = right.stored(first, depth, column)
            gemm = BlockGemm(left.at(0, first // kr), panels, sums, g.rows, columns, depth // kr, first > 0, None)
            gemm._replace(groups=g.groups_at(0, column, first)).emit(k, registers)
        g.finish(item, sums, 0, g.rows, column, columns)
