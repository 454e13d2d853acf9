"""What all GEMM algorithms share: the sizes at run time, the addresses of the operands, and the epilogue."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal

import torch

from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import Axis
from firesteel.targets.cpu.gemm.blocking import MAX_NC, GemmPlan, points
from firesteel.targets.cpu.gemm.packing import PackedLayout
from firesteel.targets.cpu.gemm.primitives import Matrix, capped, each_vector, static, unravel
from firesteel.targets.cpu.kernel import KernelBuilder
from firesteel.targets.cpu.vectorize.statements import Epilogue

WEIGHT_READ_COST = 4  # multiply-adds that take as long as reading one weight from memory
LONG_EPILOGUE = 20  # instructions, from which two vectors at once hide the latency of its chains

Side = Literal["left", "right"]


class GemmEmitter:
    """If the right operand is prepacked, `packed` is its layout."""

    def __init__(
        self,
        k: KernelBuilder,
        plan: GemmPlan,
        operands: Sequence[PointerValue],
        packed: PackedLayout | None,
        epilogue: Epilogue,
    ) -> None:
        self.k, self.plan, self.packed, self.epilogue = k, plan, packed, epilogue
        self.left, self.right, *self._siblings = operands
        self.axes = plan.axes
        self.dtype = plan.microkernel.accumulator
        self.lanes = plan.registers.lanes
        sizes = plan.batch, plan.rows, plan.columns, plan.k_axis.extent
        self.batch, self.rows, self.columns, self.depth = map(k.index, sizes)
        self.row_order: PointerValue | None = None  # a permutation of the rows, if they are not computed in order
        weights = plan.batch * plan.columns * points(plan.axes.sums)
        k.work = (plan.rows + WEIGHT_READ_COST) * weights
        k.flops = 2 * plan.rows * weights

    def scratch(self, rows: int, row_stride: int) -> Matrix:
        """Allocate a matrix of sums that is private to the thread."""
        return Matrix(self.k.private(self.dtype, rows * row_stride), row_stride)

    def left_matrix(self, item: IntValue) -> Matrix:
        start = self.left + self.offset(item, self.axes.batch, "left")
        return Matrix(start, self.k.index(self.plan.row_axes[0].left), self.k.index(self.plan.k_axis.left))

    def right_matrix(self, item: IntValue) -> Matrix:
        k, start = self.k, self.right
        for first, sibling in zip(map(static, self.axes.siblings), self._siblings, strict=True):
            moved = sibling + -self.offset(first, self.axes.batch, "right")  # as if they lay end to end
            start = k.at(k.select(item >= first, moved.address, start.address), start.dtype)
        start += self.offset(item, self.axes.batch, "right")
        return Matrix(start, k.index(self.plan.k_axis.right), k.index(self.axes.column.right))

    def matrices(self, item: IntValue) -> tuple[Matrix, Matrix]:
        return self.left_matrix(item), self.right_matrix(item)

    def coordinates(self, position: IntValue, axes: Sequence[Axis]) -> list[IntValue]:
        return unravel(position, [self.k.index(axis.extent) for axis in axes])

    def offset(self, position: IntValue, axes: Sequence[Axis], side: Side) -> IntValue:
        """The offset, in one operand, of the point of `axes` at a flat position."""
        coordinates = self.coordinates(position, axes)
        return sum(coordinate * self.k.index(getattr(axis, side)) for coordinate, axis in zip(coordinates, axes))

    def offset_table(self, taps: Sequence[Axis], side: Side) -> PointerValue:
        """The offsets of all points of `taps` in one operand."""
        strides = [getattr(axis, side) for axis in taps]
        offsets = [ix.dot(point, strides) for point in itertools.product(*[range(static(tap.extent)) for tap in taps])]
        if all(isinstance(offset, int) for offset in offsets):
            return self.k.table([static(offset) for offset in offsets], torch.int64)
        table = self.k.stack(torch.int64, len(offsets))
        with self.k.loop(0, len(offsets)) as point:
            self.k.store(table + point, self.k.value(self.offset(point, taps, side)))
        return table

    def result_row(self, position: IntValue) -> IntValue:
        return position if self.row_order is None else self.k.load(self.row_order + position)

    def finish(
        self, item: IntValue, sums: Matrix, top: IntValue, rows: IntValue, column: IntValue, columns: IntValue
    ) -> None:
        """Run the epilogue over a block of the result."""
        with self.k.loop(0, rows) as row:
            point = self.coordinates(self.result_row(top + row), self.axes.rows)
            self.finish_row(item, sums.row(row), point, column, columns)

    def finish_row(
        self,
        item: IntValue,
        sums: PointerValue,
        row: Sequence[IntValue],
        column: IntValue,
        columns: IntValue,
        partial_sums: Sequence[int] = (),
    ) -> None:
        """Run the epilogue over a piece of one row. Each sum has further parts at the offsets `partial_sums`."""
        k, axes = self.k, self.axes
        indices: list[IntValue] = [0] * len(self.epilogue.kernel.loops)
        point = *self.coordinates(item, axes.batch), *row, column
        for axis, coordinate in zip((*axes.batch, *axes.rows, axes.column), point, strict=True):
            indices[axis.result] += coordinate * k.index(axis.scale)

        def finish_vector(position: IntValue, mask: SSAValue | None, lanes: int = self.lanes) -> None:
            here = [index + position if axis == axes.column.result else index for axis, index in enumerate(indices)]
            total = k.load(sums + position, lanes)
            for offset in partial_sums:
                total += k.load(sums + position + offset, lanes)
            self.epilogue.emit(here, total, mask, axes.column.result)

        done: IntValue = 0
        wide = 2 * self.lanes
        if self.epilogue.cost >= LONG_EPILOGUE and capped(self.columns, MAX_NC) >= wide:
            done = columns & -wide
            with k.loop(0, done, wide) as position:
                finish_vector(position, None, wide)
        each_vector(k, columns, self.columns, self.lanes, finish_vector, done)
