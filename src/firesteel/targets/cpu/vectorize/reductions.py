"""The sequential loops of a kernel: reductions, scans, and rows kept from one pass for the next."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import NamedTuple

import torch

from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.targets.cpu.kernel import CACHE_LINE
from firesteel.targets.cpu.vectorize import instructions, vector_plan
from firesteel.targets.cpu.vectorize.statements import Point

BLOCK = 128  # terms that a lane adds up before the sum moves on to a float64 total


def vector_loop(
    point: Point, loop: ix.Symbol, first: IntValue, stop: IntValue, lanes: int, cost: int, body: Callable[[Point], None]
) -> None:
    """Emit `body` over a range of `loop` that is not empty, and ends at a multiple of `lanes` or at the extent."""
    k, extent = point.k, ix.extent_of(loop)
    if extent % lanes == 0:
        with k.loop(first, stop, lanes, runs=True) as index:
            body(point.vector_at(loop, index, lanes, None))
    elif cost > (vector_plan.LIGHT if k.machine.name == "avx512" else vector_plan.HEAVY) or ix.at_most(extent, lanes):
        # Masks cost little beside this much work, and one copy of the body compiles in half the time of two.
        with k.loop(first, stop, lanes, runs=True) as index:
            body(point.vector_at(loop, index, lanes, k.first(stop - index, lanes)))
    else:
        whole = stop & -lanes
        with k.when(first < whole), k.loop(first, whole, lanes, runs=True) as index:
            body(point.vector_at(loop, index, lanes, None))
        with k.when(whole < stop):
            body(point.vector_at(loop, whole, lanes, k.first(stop - whole, lanes)))


class Slab(NamedTuple):
    """A range of a pass's one loop, and where the accumulators of the vector in hand wait between slabs."""

    first: IntValue
    stop: IntValue
    is_last: SSAValue | bool
    saved: Mapping[ir.Value, PointerValue]


class Accumulator:
    def __init__(self, point: Point, statement: ir.Reduce | ir.Scan, lanes: int, is_long: bool) -> None:
        k, dtype = point.k, statement.result.dtype
        self._combine = statement.combine
        self._identity = k.value(ir.identity(statement.combine, dtype), dtype, lanes)
        self._partial = k.variable(self._identity)
        is_blocked = is_long and isinstance(statement, ir.Reduce) and self._combine == "add" and dtype.is_floating_point
        self.total = k.variable(k.value(0.0, torch.float64, lanes)) if is_blocked else None

    def add(self, value: SSAValue, mask: SSAValue | None) -> SSAValue:
        old = self._partial.value
        new = instructions.combine(self._combine, old, value)
        self._partial.value = new if mask is None else new.builder.select(mask, new, old)
        return new

    def end_block(self) -> None:
        if self.total is not None:
            self.total.value += self._partial.value.to(torch.float64)
            self._partial.value = self._identity

    def resume(self, saved: PointerValue) -> None:
        state = self._partial if self.total is None else self.total
        state.value = saved.builder.load(saved.view(state.value.dtype), self._identity.lanes)

    def save(self, saved: PointerValue) -> None:
        value = (self._partial if self.total is None else self.total).value
        saved.builder.store(saved.view(value.dtype), value)

    def result(self, *, fold: bool) -> SSAValue:
        value = (self._partial if self.total is None else self.total).value
        if fold:
            value = value.builder.fold(value, lambda a, b: instructions.combine(self._combine, a, b))
        return value.to(self._identity.dtype)


class Passes:
    """Emits a kernel's body. `lanes` is the width along the parallel loops, or None if vectors lie along the passes."""

    def __init__(self, start: Point, lanes: int | None) -> None:
        self._lanes = lanes
        self._rows: dict[int, PointerValue] = {}  # by the number of the value that they keep
        passes = start.kernel.serial_loops
        self._row_unit = max(
            (vector_plan.pass_lanes(start.k.machine, start.kernel, each) for each in passes), default=1
        )
        self._ahead = {} if lanes else vector_plan.rows_to_prefetch(start.k.machine, start.kernel)
        for each in passes:
            size = start.in_program_names(ix.product(self._row_sizes(each))) * (lanes or 1)
            for statement in each.body:
                if isinstance(statement, ir.Reload) and statement.source.number not in self._rows:
                    self._rows[statement.source.number] = start.k.private(statement.source.dtype, size)

    def run_body(self, point: Point) -> None:
        for statement in point.kernel.body:
            if isinstance(statement, ir.SerialLoop):
                self._run_pass(point, statement)
            else:
                point.run(statement)

    def run_slab(self, point: Point, slab: Slab) -> None:
        """The body of a kernel with one pass, but only some turns of that. What follows it waits for the last slab."""
        k, body = point.k, point.kernel.body
        (each,) = point.kernel.serial_loops
        for statement in body[: body.index(each)]:
            point.run(statement)
        self._run_pass(point, each, slab)
        with k.when(slab.is_last):
            for statement in body[body.index(each) + 1 :]:
                point.run(statement)

    def _run_pass(self, outside: Point, each: ir.SerialLoop, slab: Slab | None = None) -> None:
        k = outside.k
        step = 1 if self._lanes else vector_plan.pass_lanes(k.machine, outside.kernel, each)
        is_long = not ix.at_most(ix.trip_count(each.loops), BLOCK * step)
        accumulators = {
            statement.result: Accumulator(outside, statement, self._lanes or step, is_long)
            for statement in each.body
            if isinstance(statement, ir.Reduce | ir.Scan)
        }
        extents = [outside.scalar_index(ix.extent_of(loop)) for loop in each.loops]
        if slab is not None:
            with k.when(slab.first > 0):
                for result, accumulator in accumulators.items():
                    accumulator.resume(slab.saved[result])

        def body(point: Point) -> None:
            self._run_point(point, each, accumulators)

        with ExitStack() as nest:
            if not ix.at_most(1, ix.trip_count(each.loops)):
                nest.enter_context(k.when(outside.scalar_index(ix.trip_count(each.loops)) > 0))
            turns = [nest.enter_context(k.loop(0, extent, runs=True)) for extent in extents[:-1]]
            point = outside.at(dict(zip(each.loops, turns)))
            first: IntValue = 0
            stop = extents[-1] if extents else 1
            if slab is not None:
                first, stop = slab.first, slab.stop
            elif any(accumulator.total for accumulator in accumulators.values()):
                first = nest.enter_context(k.loop(0, stop, BLOCK * step, runs=True))
                stop = k.min(first + BLOCK * step, stop)
            if step > 1:
                vector_loop(point, each.loops[-1], first, stop, step, instructions.cost(each.body), body)
            else:
                with k.loop(first, stop, runs=True) as index:
                    body(point.at(dict.fromkeys(each.loops[-1:], index)))
            for accumulator in accumulators.values():
                accumulator.end_block()
        if slab is not None:
            for result, accumulator in accumulators.items():
                accumulator.save(slab.saved[result])
        for statement in each.body:
            if isinstance(statement, ir.Reduce):
                outside.values[statement.result.number] = accumulators[statement.result].result(fold=not self._lanes)

    def _run_point(self, point: Point, each: ir.SerialLoop, accumulators: dict[ir.Value, Accumulator]) -> None:
        k = point.k
        for pointer, index in self._ahead.get(id(each), ()):
            start = point.pointers[pointer] + point.scalar_index(index)
            for lane in range(0, point.lanes, CACHE_LINE // start.dtype.itemsize):
                k.prefetch(start + lane, level=2)
        for statement in each.body:
            if isinstance(statement, ir.Reduce | ir.Scan):
                mask = None if self._lanes else point.mask
                point.values[statement.result.number] = accumulators[statement.result].add(point[statement.value], mask)
            elif isinstance(statement, ir.Reload):
                row = self._rows[statement.source.number] + self._position(point, each)
                point.values[statement.result.number] = k.load(row, point.lanes, point.mask)
            else:
                point.run(statement)
            result = getattr(statement, "result", None)
            if result is not None and result.number in self._rows:
                k.store(self._rows[result.number] + self._position(point, each), k.splat(point[result], point.lanes))

    def _row_sizes(self, each: ir.SerialLoop) -> list[ix.Index]:
        """Rows along the vectors have room for a last, partial vector to be stored whole."""
        sizes = [ix.extent_of(loop) for loop in each.loops]
        if sizes and not self._lanes:
            sizes[-1] = (sizes[-1] + self._row_unit - 1) // self._row_unit * self._row_unit
        return sizes

    def _position(self, point: Point, each: ir.SerialLoop) -> IntValue:
        position: ix.Index = 0
        for loop, size in zip(each.loops, self._row_sizes(each)):
            position = position * size + loop
        return point.scalar_index(position * (self._lanes or 1))
