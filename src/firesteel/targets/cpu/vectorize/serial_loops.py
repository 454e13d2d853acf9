"""Emits the serial loops of a kernel: reductions, scans, recurrences, and values that one spills for a later one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import NamedTuple

import torch

from firesteel.llvm.ssa import Condition, IntValue, PointerValue, SSAValue
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.targets.cpu.vectorize import cost_model
from firesteel.targets.cpu.vectorize.statements import Point, emit_combine

SUM_BLOCK = 128  # terms that a lane adds up before the sum moves on to a float64 total


def vector_loop(
    point: Point, loop: ix.Symbol, first: IntValue, stop: IntValue, lanes: int, cost: int, body: Callable[[Point], None]
) -> None:
    """Emit `body` over a range of `loop` that is not empty, and ends at a multiple of `lanes` or at the extent."""
    k, extent = point.k, ix.extent_of(loop)
    if extent % lanes == 0:
        with k.loop(first, stop, lanes, runs=True) as index:
            body(point.vector_at(loop, index, lanes, None))
    elif cost > (cost_model.LIGHT if k.machine.name == "avx512" else cost_model.HEAVY) or ix.at_most(extent, lanes):
        # Masks cost little beside this much work, and one copy of the body compiles in half the time of two.
        with k.loop(first, stop, lanes, runs=True) as index:
            body(point.vector_at(loop, index, lanes, k.first(stop - index, lanes)))
    else:
        whole = stop & -lanes
        with k.when(first < whole), k.loop(first, whole, lanes, runs=True) as index:
            body(point.vector_at(loop, index, lanes, None))
        with k.when(whole < stop):
            body(point.vector_at(loop, whole, lanes, k.first(stop - whole, lanes)))


def _butterflies(vector: SSAValue) -> SSAValue:
    """The fast Walsh-Hadamard transform. Only its steps within one register need shuffles."""
    b, lanes = vector.builder, vector.lanes
    if lanes > b.machine.lanes(vector.dtype):
        low, high = map(_butterflies, b.halves(vector))
        return b.shuffle(low + high, low - high, range(lanes))
    for distance in (1 << step for step in range(lanes.bit_length() - 1)):
        partners = b.shuffle(vector, vector, [lane ^ distance for lane in range(lanes)])
        signs = b.vector([-1.0 if lane & distance else 1.0 for lane in range(lanes)], vector.dtype)
        vector = b.fma(vector, signs, partners)
    return vector


class RowBlock(NamedTuple):
    """A range of a serial loop, and where the accumulators of the current vector are saved between such ranges."""

    first: IntValue
    stop: IntValue
    is_last: Condition
    saved: Mapping[ir.Value, PointerValue]


class Accumulator:
    """The state of a reduction or a scan. A long float sum moves on to a float64 `total` after each block."""

    def __init__(self, point: Point, statement: ir.Reduce | ir.Scan, lanes: int, is_long: bool) -> None:
        k, dtype = point.k, statement.result.dtype
        self._combine = statement.combine
        self._identity = k.value(ir.identity(statement.combine, dtype), dtype, lanes)
        self._partial = k.variable(self._identity)
        is_blocked = is_long and isinstance(statement, ir.Reduce) and self._combine == "add" and dtype.is_floating_point
        self.total = k.variable(k.value(0.0, torch.float64, lanes)) if is_blocked else None
        self._state = self.total or self._partial

    def add(self, value: SSAValue, mask: SSAValue | None) -> None:
        old = self._partial.value
        while value.lanes > old.lanes:  # a rotated block, which fills too many registers to have an accumulator as wide
            value = emit_combine(self._combine, *value.builder.halves(value))
        new = emit_combine(self._combine, old, value)
        self._partial.value = new if mask is None else new.builder.select(mask, new, old)

    def scan(self, value: SSAValue) -> SSAValue:
        """Advance a scan in each lane. Of zeros of both signs the later is the extreme, as in eager."""
        self._partial.value = new = emit_combine(self._combine, value, self._partial.value)
        return new

    def scan_lanes(self, value: SSAValue, mask: SSAValue | None) -> SSAValue:
        """Advance one scan by all the lanes, with a Hillis-Steele scan in registers."""
        b, lanes = value.builder, self._identity.lanes
        value = b.splat(value, lanes) if mask is None else b.select(mask, value, self._identity)
        for reach in (1 << step for step in range(lanes.bit_length() - 1)):
            earlier = b.shuffle(self._identity, value, range(lanes - reach, 2 * lanes - reach))
            value = emit_combine(self._combine, value, earlier)
        result = self.scan(value)
        self._partial.value = b.shuffle(result, result, [lanes - 1] * lanes)
        return result

    def end_block(self) -> None:
        if self.total is not None:
            self.total.value += self._partial.value.to(torch.float64)
            self._partial.value = self._identity

    def resume(self, saved: PointerValue) -> None:
        self._state.value = saved.builder.load(saved.view(self._state.value.dtype), self._identity.lanes)

    def save(self, saved: PointerValue) -> None:
        value = self._state.value
        saved.builder.store(saved.view(value.dtype), value)

    def result(self, *, fold: bool) -> SSAValue:
        value = self._state.value
        if fold:
            value = value.builder.fold(value, lambda a, b: emit_combine(self._combine, a, b))
        return value.to(self._identity.dtype)


class BodyEmitter:
    """Emits a kernel's body. `lanes` is the width along the parallel loop, or None if serial loops get the vectors."""

    def __init__(self, start: Point, lanes: int | None) -> None:
        self._lanes = lanes
        self._spills: dict[int, PointerValue] = {}  # rows of scratch, by the number of the value
        machine, kernel = start.k.machine, start.kernel
        self._spill_lanes = max([1, *(cost_model.serial_lanes(machine, kernel, each) for each in kernel.serial_loops)])
        self._prefetches = {} if lanes else cost_model.rows_to_prefetch(machine, kernel)
        for serial in kernel.serial_loops:
            size = start.in_program_names(ix.product(self._spill_sizes(serial))) * (lanes or 1)
            for statement in serial.body:
                if isinstance(statement, ir.Reload) and statement.source.number not in self._spills:
                    self._spills[statement.source.number] = start.k.private(statement.source.dtype, size)

    def run(self, point: Point) -> None:
        for statement in point.kernel.body:
            if isinstance(statement, ir.SerialLoop):
                self._run_loop(point, statement)
            else:
                point.run(statement)

    def run_row_block(self, point: Point, block: RowBlock) -> None:
        """Emit some iterations of a kernel's one serial loop. What follows the loop waits for the last block."""
        k, body = point.k, point.kernel.body
        (serial,) = point.kernel.serial_loops
        point.run(*body[: body.index(serial)])
        self._run_loop(point, serial, block)
        with k.when(block.is_last):
            point.run(*body[body.index(serial) + 1 :])

    def _run_loop(self, outside: Point, serial: ir.SerialLoop, block: RowBlock | None = None) -> None:
        k = outside.k
        step = 1 if self._lanes else cost_model.serial_lanes(k.machine, outside.kernel, serial)
        is_long = not ix.at_most(ix.trip_count(serial.loops), SUM_BLOCK * step)
        lanes = min(step, k.machine.lanes()) if cost_model.hadamard_block(serial) else self._lanes or step
        accumulators = {
            statement.result: Accumulator(outside, statement, lanes, is_long)
            for statement in serial.body
            if isinstance(statement, ir.Reduce | ir.Scan)
        }
        extents = [outside.scalar_index(ix.extent_of(loop)) for loop in serial.loops]
        if block is not None:
            with k.when(block.first > 0):
                for result, accumulator in accumulators.items():
                    accumulator.resume(block.saved[result])
        carries = {
            statement: k.variable(k.splat(outside[statement.initial], outside.lanes))
            for statement in serial.body
            if isinstance(statement, ir.Carry)
        }

        def body(point: Point) -> None:
            for carry, variable in carries.items():
                point[carry.result] = variable.value
            self._run_point(point, serial, accumulators)
            for carry, variable in carries.items():
                variable.value = point[carry.following]

        with ExitStack() as nest:
            if not ix.at_most(1, ix.trip_count(serial.loops)):
                nest.enter_context(k.when(outside.scalar_index(ix.trip_count(serial.loops)) > 0))
            counters = [nest.enter_context(k.loop(0, extent, runs=True)) for extent in extents[:-1]]
            point = outside.at(dict(zip(serial.loops, counters)))
            first: IntValue = 0
            stop = extents[-1] if extents else 1
            if block is not None:
                first, stop = block.first, block.stop
            elif any(accumulator.total for accumulator in accumulators.values()):
                first = nest.enter_context(k.loop(0, stop, SUM_BLOCK * step, runs=True))
                stop = k.min(first + SUM_BLOCK * step, stop)
            if step > 1:
                vector_loop(point, serial.loops[-1], first, stop, step, cost_model.cost(serial.body), body)
            else:
                with k.loop(first, stop, runs=True) as index:
                    body(point.at(dict.fromkeys(serial.loops[-1:], index)))
            for accumulator in accumulators.values():
                accumulator.end_block()
        if block is not None:
            for result, accumulator in accumulators.items():
                accumulator.save(block.saved[result])
        for statement in serial.body:
            if isinstance(statement, ir.Reduce):
                outside[statement.result] = accumulators[statement.result].result(fold=not self._lanes)
        for carry, variable in carries.items():
            outside[carry.result] = variable.value

    def _run_point(self, point: Point, serial: ir.SerialLoop, accumulators: dict[ir.Value, Accumulator]) -> None:
        k = point.k
        point.prefetch(self._prefetches.get(id(serial), ()))
        for statement in serial.body:
            if isinstance(statement, ir.Reduce):
                accumulators[statement.result].add(point[statement.value], None if self._lanes else point.mask)
            elif isinstance(statement, ir.Scan):
                running, value = accumulators[statement.result], point[statement.value]
                is_by_lane = self._lanes or point.lanes == 1
                point[statement.result] = running.scan(value) if is_by_lane else running.scan_lanes(value, point.mask)
            elif isinstance(statement, ir.Hadamard):
                point[statement.result] = _butterflies(k.splat(point[statement.value], statement.block))
            elif isinstance(statement, ir.Reload):
                address = self._spilled(statement.source, point, serial)
                point[statement.result] = k.load(address, point.lanes, point.mask)
            elif not isinstance(statement, ir.Carry):
                point.run(statement)
            result = getattr(statement, "result", None)
            if result is not None and result.number in self._spills:
                k.store(self._spilled(result, point, serial), k.splat(point[result], point.lanes))

    def _spill_sizes(self, serial: ir.SerialLoop) -> list[ix.Index]:
        """A row along the vectors has room for a last, partial vector to be stored whole."""
        sizes = [ix.extent_of(loop) for loop in serial.loops]
        if sizes and not self._lanes:
            sizes[-1] = (sizes[-1] + self._spill_lanes - 1) // self._spill_lanes * self._spill_lanes
        return sizes

    def _spilled(self, value: ir.Value, point: Point, serial: ir.SerialLoop) -> PointerValue:
        position: ix.Index = 0
        for loop, size in zip(serial.loops, self._spill_sizes(serial)):
            position = position * size + loop
        return self._spills[value.number] + point.scalar_index(position * (self._lanes or 1))
