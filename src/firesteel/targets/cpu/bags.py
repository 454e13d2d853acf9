"""The kernel of `Bags`. A bag's totals stay in registers, while the rows of later indices are prefetched."""

from __future__ import annotations

from torch import float32, float64, int32

from firesteel.llvm.ssa import IntValue, SSAValue
from firesteel.loops import ir
from firesteel.loops.ir.bags import Bags
from firesteel.targets.cpu.kernel import CACHE_LINE, KernelBuilder

PREFETCH_DISTANCE = 16  # indices
WORK_OF_AN_ELEMENT = 8  # multiply-adds that take as long as fetching one


def emit_bags(k: KernelBuilder, step: ir.Contract) -> None:
    kind = step.contraction
    table, indices, bounds, scales = (view and k.next_view(view) for view in step.operands)
    assert isinstance(kind, Bags) and table and indices and bounds and isinstance(width := table.sizes[1], int)
    result, (count,) = k.next_view(step.extras[0]), indices.sizes
    dtype = float64 if table.pointer.dtype is float64 else float32
    lanes = k.machine.lanes(dtype)
    block = lanes * k.machine.registers // (8 if kind.finds_maxima else 4)
    index_at = lambda position: k.load(indices.pointer + position)

    def reduce(bag: IntValue, column: IntValue, columns: int) -> None:
        start, end = (k.min(k.max(k.load(bounds.pointer + bag + each), 0), count) for each in (0, 1))
        masks = {offset: k.first(columns - offset, lanes) for offset in range(0, columns, lanes)}
        totals = [k.variable(k.value(0, dtype, lanes)) for _ in masks]
        winners = [k.variable(k.value(-1, int32, lanes)) for _ in masks]

        def take(position: IntValue, index: SSAValue) -> None:
            row = table.pointer + k.min(k.max(index, 0), table.sizes[0] - 1) * table.strides[0] + column
            for (offset, mask), total, winner in zip(masks.items(), totals, winners):
                values = k.load(row + offset, lanes, mask).to(dtype)
                if kind.finds_maxima:
                    wins = (values > total.value) | (winner.value < 0)
                    total.value = k.select(wins, values, total.value)
                    winner.value = k.select(wins, index.to(int32), winner.value)
                elif scales:
                    total.value = k.fma(values, k.load(scales.pointer + position).to(dtype), total.value)
                else:
                    total.value += values

        with k.loop(start, end) as position:
            ahead = table.pointer + index_at(k.min(position + PREFETCH_DISTANCE, count - 1)) * table.strides[0] + column
            for offset in range(0, columns, CACHE_LINE // ahead.dtype.itemsize):
                k.prefetch(ahead + offset)
            with k.when((index := index_at(position)).ne(kind.padding)):
                take(position, index)
        for (offset, mask), each in zip(masks.items(), winners if kind.finds_maxima else totals):
            k.store(result.pointer + bag * result.strides[0] + column + offset, each.value, mask)

    whole = width // block * block
    with k.loop(*k.share(result.sizes[0])) as bag:
        if whole:
            with k.loop(0, whole, block) as column:
                reduce(bag, column, block)
        if width > whole:
            reduce(bag, whole, width - whole)
    k.flops = indices.symbolic_sizes[0] * width
    k.work = k.flops * WORK_OF_AN_ELEMENT
