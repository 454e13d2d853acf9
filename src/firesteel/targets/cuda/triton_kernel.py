"""Prints a kernel of the loop IR as Triton functions.

A Triton program takes `X` points of the parallel loops, and `R` points of a serial loop at a time, so a value is a
block of `[X or 1, R or 1]`. A kernel with short serial loops is *persistent*: each takes one iteration, and later ones
find its values in registers.

Few points with long serial loops would leave most of a GPU idle. So other kernels also come as a *split reduction*: a
stage for each serial loop, in which `S` programs share the loop and leave partial results for later stages to combine.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from firesteel.errors import CompilerError
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.analysis import dependencies, flattened
from firesteel.runtime.cuda.blocks import KernelForm, StoreOrder, power_of_two
from firesteel.support.source import literal
from firesteel.targets.cuda import expressions

IMPORTS = """import torch
from firesteel.runtime.cuda.blocks import KernelForm, StoreOrder
from firesteel.runtime.cuda.launch import Launcher
"""

X_AXIS, R_AXIS = 1, 2  # as bits, the axes on which a block is wider than 1
LONGEST_PERSISTENT_INNER, LONGEST_PERSISTENT_OUTER = 8192, 64  # points of a serial loop along memory, and across it
FIRST_TEMPORARY = 1_000_000  # no value of the IR has such a number
INDENT = "    "


class KernelVariant(NamedTuple):
    """All that a kernel's source needs to know of its launch."""

    buffers: tuple[int, ...]  # for each pointer, the first one into the same buffer
    offsets: tuple[int, ...]  # the pointers that have one
    is_gated: bool  # it does nothing once the error flag is set


class TritonKernel:
    def __init__(self, name: str, kernel: ir.Kernel, variant: KernelVariant) -> None:
        self.name, self.kernel, self.variant = name, kernel, variant
        self.entry = f"launch_{name}"
        self.form = _form_of(kernel)
        self.revisits = _revisits_memory(kernel, variant)
        statements = list(flattened(kernel.body))
        # Everything that is computed in the type `INDEX`.
        indices = [ix.trip_count(kernel.loops), *(ix.trip_count(each.loops) for each in kernel.serial_loops)]
        for each in statements:
            indices += [each.symbol] if isinstance(each, ir.IndirectIndex) else each.indices
        self.index_bounds = list(dict.fromkeys(map(ix.magnitude, indices)))
        self.takes_flag = variant.is_gated or any(isinstance(each, ir.Check) for each in statements)
        # Any part of it may then be computed again, at any time.
        self.can_recompute = not (self.revisits or any(isinstance(each, ir.Scan) for each in statements))
        self.reductions = [each.result for each in statements if isinstance(each, ir.Reduce)]
        reloaded = dict.fromkeys(each.source for each in statements if isinstance(each, ir.Reload))
        self.spilled = [] if self.form.is_persistent or self.can_recompute else list(reloaded)  # to rows in memory

    def source(self, device: torch.device) -> str:
        """Give the definition of the `Launcher`, which holds the text of each function."""
        form, loops = self.form, len(self.kernel.serial_loops)
        quoted = lambda stage: f'"""\\\n{_FunctionPrinter(self, stage).text()}"""'
        arguments = [
            literal(device),
            f"KernelForm({form.is_persistent}, {form.is_inner}, StoreOrder.{form.order.name})",
            str([pointer.dtype for pointer in self.kernel.pointers] + [torch.int32] * self.takes_flag),
            quoted(None),
        ]
        if self.spilled:
            arguments.append(f"rows={[value.dtype for value in self.spilled]}")
        if self.can_recompute and not form.is_persistent and form.order is not StoreOrder.STRICT:
            arguments.append(f"stages=[{', '.join(map(quoted, range(loops)))}]")
            if any(isinstance(each, ir.Store | ir.Check) for each in self.kernel.body):
                arguments.append(f"last={quoted(loops)}")
            arguments.append(f"partials={[value.dtype for value in self.reductions]}")
        first = len(self.kernel.pointers) + self.takes_flag + len(self.variant.offsets)
        if floats := [at for at, scalar in enumerate(self.kernel.scalars, first) if scalar.type is float]:
            arguments.append(f"floats={floats}")
        return f"{self.entry} = Launcher({', '.join(arguments)})\n"


def _form_of(kernel: ir.Kernel) -> KernelForm:
    order = max(map(_store_order, kernel.serial_loops), default=StoreOrder.FREE)
    is_inner = _is_inner_reduction(kernel)
    longest = LONGEST_PERSISTENT_INNER if is_inner else LONGEST_PERSISTENT_OUTER
    lengths = [ix.trip_count(each.loops) for each in kernel.serial_loops]
    is_short = all(isinstance(length, int) and length <= longest for length in lengths)
    return KernelForm(order is StoreOrder.FREE and is_short, is_inner, order)


def _store_order(loop: ir.SerialLoop) -> StoreOrder:
    indirect = {statement.symbol for statement in loop.body if isinstance(statement, ir.IndirectIndex)}
    order = StoreOrder.FREE
    for store in (statement for statement in loop.body if isinstance(statement, ir.Store)):
        if store.combine is not None and expressions.atomic(store.combine, store.value.dtype) is None:
            return StoreOrder.STRICT
        if store.combine is not None or not indirect.isdisjoint(ix.symbols_of(store.index)):
            order = StoreOrder.RELAXED
    return order


def _is_inner_reduction(kernel: ir.Kernel) -> bool:
    """Whether at least as many accesses are contiguous along the serial loops as along the parallel ones."""
    votes = 0
    for each in kernel.serial_loops:
        for access in (statement for statement in each.body if isinstance(statement, ir.Load | ir.Store)):
            for loops, vote in ((each.loops, 1), (kernel.loops, -1)):
                votes += vote * any(ix.stride_along(access.index, loop) == 1 for loop in loops[-1:])
    return votes >= 0


def _revisits_memory(kernel: ir.Kernel, variant: KernelVariant) -> bool:
    """Whether one point comes back to a buffer that it writes. On a GPU, that may be another thread."""
    accesses = [each for each in flattened(kernel.body) if isinstance(each, ir.Load | ir.Store)]
    accesses += [each for each in kernel.body if isinstance(each, ir.Store) and each.combine]  # these load first
    visits = Counter(variant.buffers[each.pointer] for each in accesses)
    return any(isinstance(each, ir.Store) and visits[variant.buffers[each.pointer]] > 1 for each in accesses)


class _FunctionPrinter:
    """Prints the whole kernel, or one stage. The stage after the last serial loop has the effects outside those."""

    def __init__(self, owner: TritonKernel, stage: int | None) -> None:
        self.owner, self.kernel, self.stage = owner, owner.kernel, stage
        self.is_last = stage in (None, len(self.kernel.serial_loops))
        self.name = owner.name + ("" if stage is None else "_last" if self.is_last else f"_stage{stage}")
        self.lines: list[str] = []
        self.indent = INDENT
        self.axes: dict[ir.Value | ix.Symbol | None, int] = {}
        self.scope = X_AXIS  # the axes of the loops around the current statement
        self.width = "R"
        self.has_stored = False  # since the last barrier

    def text(self) -> str:
        self._prologue()
        earlier_loops = self.stage or 0
        for statement in self.kernel.body:
            if not isinstance(statement, ir.SerialLoop):
                if self.is_last or not isinstance(statement, ir.Store | ir.Check):
                    self._statement(statement)
            elif earlier_loops:
                self._combine_partials(statement)
                earlier_loops -= 1
            else:
                self._serial_loop(statement)
                if self.stage is not None:
                    break
        return "\n".join([self._signature(), *self.lines, ""])

    def _signature(self) -> str:
        owner, kernel = self.owner, self.kernel
        names = [f"p{number}" for number in range(len(kernel.pointers))] + ["flag"] * owner.takes_flag
        names += [f"offset{number}" for number in owner.variant.offsets]
        names += [f"given_{scalar.name}" for scalar in kernel.scalars]
        if self.stage is None:
            names += [f"row{value.number}" for value in owner.spilled]
        else:
            names += [f"partial{value.number}" for value in owner.reductions]
        names += [f"{name}: tl.constexpr" for name in ("X", "R", "S", "INDEX")]
        return f"def {self.name}({', '.join(names)}):"

    def _prologue(self) -> None:
        if self.owner.variant.is_gated:
            self._line("if tl.load(flag) != 0:")
            self._line("    return")
        for number in self.owner.variant.offsets:
            self._line(f"p{number} += offset{number}")
        for scalar in (scalar for scalar in self.kernel.scalars if scalar.type is not float):
            self._line(f"{scalar.name} = tl.cast(given_{scalar.name}, INDEX)")
        column = "[:, None]" if self.kernel.serial_loops else ""
        self._line(f"x = tl.program_id(0).to(INDEX) * X + tl.arange(0, X){column}")
        self._delinearize("x", self.kernel.loops, X_AXIS)

    def _delinearize(self, flat: str, loops: Sequence[ix.Symbol], axis: int) -> None:
        self._line(f"{flat}_mask = {flat} < {expressions.index(ix.trip_count(loops))}")
        for position, loop in enumerate(loops):
            below = ix.trip_count(loops[position + 1 :])
            quotient = flat if below == 1 else f"{flat} // {expressions.grouped(below)}"
            self._line(f"{loop} = {quotient}{f' % {expressions.grouped(ix.extent_of(loop))}' if position else ''}")
            self.axes[loop] = axis

    # Serial loops

    def _serial_loop(self, loop: ir.SerialLoop) -> None:
        length = ix.trip_count(loop.loops)
        self.width = str(power_of_two(length)) if self.owner.form.is_persistent and isinstance(length, int) else "R"
        carried = [statement for statement in loop.body if isinstance(statement, ir.Reduce | ir.Scan)]
        for total in carried:
            shape = self._shape(X_AXIS | R_AXIS if isinstance(total, ir.Reduce) else X_AXIS)
            self._line(f"total{total.result.number} = {_identity(total, shape)}")
        place_in_row = f"x.to(tl.int64) * {expressions.grouped(length)} + r"
        self._begin_iterations(length)
        self._delinearize("r", loop.loops, R_AXIS)
        for statement in loop.body:
            if isinstance(statement, ir.Reload) and statement.source in self.owner.spilled:
                self._load(statement.result, f"row{statement.source.number}", place_in_row, self.scope, None)
            else:
                if isinstance(statement, ir.Reload) and not self.owner.form.is_persistent:
                    self._rematerialize(statement.source)
                self._statement(statement)
            if isinstance(result := _defined_by(statement), ir.Value) and result in self.owner.spilled:
                self._store(f"row{result.number}", place_in_row, self.scope, _name(result))
        self.scope, self.indent = X_AXIS, INDENT
        for reduce in (statement for statement in carried if isinstance(statement, ir.Reduce)):
            result = reduce.result
            self._define(result, expressions.fold(reduce.combine, result.dtype, f"total{result.number}"), X_AXIS)
            if self.stage is not None:
                self._store(f"partial{result.number}", "x * S + tl.program_id(1)", X_AXIS, _name(result))

    def _begin_iterations(self, length: ix.Index) -> None:
        lanes = f"tl.arange(0, {self.width})[None, :].to(INDEX)"
        if self.owner.form.is_persistent:
            self._line(f"r = {lanes}")
        else:
            first, step = ("0", "R") if self.stage is None else ("tl.program_id(1) * R", "S * R")
            # Triton would take a bare count from 2**31 to 2**32 as unsigned, and then compare it as signed.
            self._line(f"for start in range({first}, tl.cast({expressions.index(length)}, INDEX), {step}):")
            self.indent += INDENT
            self.has_stored |= self.owner.revisits  # by the previous iteration
            self._line(f"r = start + {lanes}")
        self.scope = X_AXIS | R_AXIS

    def _combine_partials(self, loop: ir.SerialLoop) -> None:
        for reduce in (statement for statement in loop.body if isinstance(statement, ir.Reduce)):
            result = reduce.result
            partials = f"tl.load(partial{result.number} + x * S + tl.arange(0, S)[None, :], x_mask)"
            self._define(result, expressions.fold(reduce.combine, result.dtype, partials), X_AXIS)

    def _rematerialize(self, value: ir.Value) -> None:
        """Compute a value of an earlier serial loop again, which costs a GPU less than a row in memory does."""
        needed: set[ir.Value | ix.Symbol] = {value}
        backward_slice = []
        for statement in reversed([each for loop in self.kernel.serial_loops for each in loop.body]):
            if _defined_by(statement) in needed and not isinstance(statement, ir.Reduce):
                needed.update(dependencies(statement))
                backward_slice.append(statement)
        for statement in reversed(backward_slice):
            self._statement(statement)

    # Statements

    def _statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Constant(result, number):
                self._define(result, expressions.constant(number, result.dtype, self._shape(0)), 0)
            case ir.Argument(result, name):  # it arrives as its bits, since Triton would round a float to float32
                bits = f"tl.zeros({self._shape(0)}, tl.int64) + given_{name}"
                self._define(result, f"({bits}).to(tl.float64, bitcast=True)", 0)
            case ir.IndexValue(result, index):
                axes = self._axes_of(index)
                self._define(result, f"({self._broadcast(expressions.index(index), axes, axes)}).to(tl.int64)", axes)
            case ir.InRange():
                self._in_range(statement)
            case ir.Apply(result, op, operands):
                text = expressions.apply(op, list(map(_name, operands)), operands[-1].dtype, result.dtype)
                self._define(result, text, functools.reduce(operator.or_, (self.axes[each] for each in operands)))
            case ir.Load(result, pointer, index, mask):
                self._load(result, f"p{pointer}", expressions.index(index), self._axes_of(index), mask)
            case ir.Store():
                self._store_or_merge(statement)
            case ir.IndirectIndex(symbol, value):
                name, extent = _name(value), expressions.index(ix.extent_of(symbol))
                self._line(f"{symbol} = tl.where(({name} >= 0) & ({name} < {extent}), {name}, 0).to(INDEX)")
                self.axes[symbol] = self.axes[value]
            case ir.Check(condition):
                failed = self._mask(self.scope, f"({_name(condition)} == 0)")
                self._line(f"tl.store(flag + tl.zeros({self._shape(self.scope)}, tl.int32), 1, {failed})")
            case ir.Reduce(result, how, value):
                total = f"total{result.number}"
                combined = expressions.combine(how, result.dtype, total, _name(value))
                self._line(f"{total} = tl.where(r_mask, {combined}, {total})")
            case ir.Scan():
                self._scan(statement)
            case ir.Reload(result, source):  # from registers
                self._define(result, _name(source), self.axes[source])
            case _:
                raise CompilerError(f"a Triton kernel cannot hold {statement}")

    def _in_range(self, test: ir.InRange) -> None:
        axes = self._axes_of(test.index, test.low, test.high)
        index = self._broadcast(expressions.index(test.index), self._axes_of(test.index), axes)
        limits = ((">=", test.low), ("<", test.high))
        parts = [f"({index} {sign} {expressions.index(limit)})" for sign, limit in limits if limit is not None]
        self._define(test.result, " & ".join(parts) or expressions.constant(True, torch.bool, self._shape(axes)), axes)

    def _store_or_merge(self, store: ir.Store) -> None:
        place = f"p{store.pointer}", expressions.index(store.index), self._axes_of(store.index)
        value, dtype = _name(store.value), store.value.dtype
        if store.combine is None:
            self._store(*place, value, store.mask)
        elif self.scope & R_AXIS and (atomic := expressions.atomic(store.combine, dtype)):
            self._store(*place, value, store.mask, atomic)
        else:  # no other point comes to this address, or the serial loop takes its points one at a time
            old = ir.Value(FIRST_TEMPORARY + len(self.lines), dtype)
            self.has_stored = True
            self._load(old, *place, store.mask)
            self._store(*place, expressions.combine(store.combine, dtype, _name(old), value), store.mask)

    def _scan(self, scan: ir.Scan) -> None:
        how, dtype = scan.combine, scan.result.dtype
        total, block = f"total{scan.result.number}", f"b{scan.result.number}"
        self._line(f"{block} = tl.where(r_mask, {_name(scan.value)}, {_identity(scan, self._shape(self.scope))})")
        scanned = expressions.scan(how, dtype, block)
        self._define(scan.result, expressions.combine(how, dtype, total, scanned), self.scope)
        self._line(f"{total} = {expressions.combine(how, dtype, total, f'({expressions.fold(how, dtype, block)})')}")

    # Blocks, masks and memory

    def _line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def _define(self, value: ir.Value, text: str, axes: int) -> None:
        self._line(f"{_name(value)} = {text}")
        self.axes[value] = axes

    def _shape(self, axes: int) -> str:
        sizes = ["X" if axes & X_AXIS else "1", self.width if axes & R_AXIS else "1"]
        return f"[{', '.join(sizes[: 2 if self.kernel.serial_loops else 1])}]"

    def _axes_of(self, *indices: ix.Index | None) -> int:
        symbols = (symbol for index in indices for symbol in ix.symbols_of(index or 0))
        return functools.reduce(operator.or_, (self.axes.get(symbol, 0) for symbol in symbols), 0)

    def _broadcast(self, index: str, present: int, wanted: int) -> str:
        """Give an index as a block. One that varies on no axis is still a scalar."""
        return index if present and present == wanted else f"{index} + tl.zeros({self._shape(wanted)}, INDEX)"

    def _mask(self, axes: int, own: str | None) -> str | None:
        return " & ".join(filter(None, ["x_mask" * bool(axes & X_AXIS), "r_mask" * bool(axes & R_AXIS), own])) or None

    def _load(self, result: ir.Value, pointer: str, index: str, axes: int, own_mask: ir.Value | None) -> None:
        if self.has_stored:
            self._barrier()
        wanted = axes | self.axes.get(own_mask, 0)
        mask = self._mask(wanted, own_mask and _name(own_mask))
        address = f"{pointer} + ({self._broadcast(index, axes, wanted)})"
        text = f"tl.load({address})" if mask is None else f"tl.load({address}, {mask}, other=0)"
        self._define(result, f"{text} != 0" if result.dtype == torch.bool else text, wanted)

    def _store(
        self, pointer: str, index: str, axes: int, value: str, own_mask: ir.Value | None = None, atomic: str = ""
    ) -> None:
        self._barrier()
        address = f"{pointer} + ({self._broadcast(index, axes, self.scope)})"
        arguments = f"{address}, {value}, {self._mask(self.scope, own_mask and _name(own_mask))}"
        self._line(f'{atomic}({arguments}, sem="relaxed")' if atomic else f"tl.store({arguments})")
        self.has_stored = True

    def _barrier(self) -> None:
        if self.owner.revisits or self.owner.spilled or self.owner.form.order is StoreOrder.STRICT:
            self._line("tl.debug_barrier()")
        self.has_stored = False


def _name(value: ir.Value) -> str:
    return f"v{value.number}"


def _defined_by(statement: ir.Statement) -> ir.Value | ix.Symbol | None:
    if isinstance(statement, ir.Store | ir.Check | ir.SerialLoop | ir.Yield):
        return None
    return statement.symbol if isinstance(statement, ir.IndirectIndex) else statement.result


def _identity(statement: ir.Reduce | ir.Scan, shape: str) -> str:
    dtype = statement.result.dtype
    return expressions.constant(ir.identity(statement.combine, dtype), dtype, shape)
