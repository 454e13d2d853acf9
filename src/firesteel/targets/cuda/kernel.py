"""A kernel of the loop IR, as the source of Triton functions.

A program takes `X` points of the parallel loops, and `R` points of a pass at a time, so a value is a block of
`[X or 1, R or 1]`. Short passes are *held*: they take one turn, and later passes find their values in registers.

Few points with long passes would leave most of a GPU idle. So a kernel that loops also comes in *phases*, one for each
pass, in which `S` programs share the pass and leave partial results for the later phases to combine.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.analysis import dependencies, statements
from firesteel.runtime.cuda.blocks import Order, power_of_two
from firesteel.targets.cuda import analysis, operations
from firesteel.targets.cuda.analysis import Binding

ACROSS, ALONG = 1, 2  # as bits, the axes on which a block is wider than 1: of the parallel loops, and of a pass


class TritonKernel:
    def __init__(self, name: str, kernel: ir.Kernel, binding: Binding) -> None:
        self.name, self.kernel, self.binding = name, kernel, binding
        self.passes, self.form = kernel.serial_loops, analysis.form_of(kernel)
        self.revisits = analysis.revisits_memory(kernel, binding)
        self.takes_flag = binding.is_gated or analysis.has(kernel, ir.Check)
        self.can_repeat = not (self.revisits or analysis.has(kernel, ir.Scan))  # any part of it, at any time
        everything = list(statements(kernel.body))
        self.reductions = [each.result for each in everything if isinstance(each, ir.Reduce)]
        recalled = dict.fromkeys(each.source for each in everything if isinstance(each, ir.Reload))
        self.kept = [] if self.form.is_held or self.can_repeat else list(recalled)  # in memory, for later passes

    def source(self) -> str:
        """The functions, and then the `Launcher` that chooses among them."""
        phases: list[int] = []
        if self.can_repeat and not self.form.is_held and self.form.order is not Order.STRICT:
            has_last = any(isinstance(each, ir.Store | ir.Check) for each in self.kernel.body)
            phases = list(range(len(self.passes) + has_last))
        writers = [_Writer(self, phase) for phase in (None, *phases)]
        whole, *others = (writer.name for writer in writers)
        arguments = [whole, f"Form({self.form.is_held}, {self.form.along_rows}, Order.{self.form.order.name})"]
        if self.kept:
            arguments.append(f"rows={[value.dtype for value in self.kept]}")
        if others:
            arguments.append(f"phases=[{', '.join(others[: len(self.passes)])}]")
            arguments += [f"last={name}" for name in others[len(self.passes) :]]
            arguments.append(f"partials={[value.dtype for value in self.reductions]}")
        texts = [writer.write() for writer in writers]
        return "\n\n".join([*texts, f"launch_{self.name} = Launcher({', '.join(arguments)})\n"])


class _Writer:
    """Writes the whole kernel, or one phase. The phase after the last pass has the effects outside the passes."""

    def __init__(self, owner: TritonKernel, phase: int | None) -> None:
        self.owner, self.kernel, self.phase = owner, owner.kernel, phase
        self.name = owner.name + ("" if phase is None else "_last" if phase == len(owner.passes) else f"_pass{phase}")
        self.lines: list[str] = []
        self.axes: dict[ir.Value | ix.Symbol | None, int] = {}
        self.scope, self.width, self.indent = ACROSS, "R", "    "
        self.has_stored = False

    def write(self) -> str:
        self._begin()
        passes_done, is_last = 0, self.phase in (None, len(self.owner.passes))
        for statement in self.kernel.body:
            if not isinstance(statement, ir.SerialLoop):
                if is_last or not isinstance(statement, ir.Store | ir.Check):
                    self.statement(statement)
            elif self.phase is not None and passes_done < self.phase:
                self._combine_partials(statement)
                passes_done += 1
            else:
                self._pass(statement)
                if self.phase is not None:
                    break
        return f"{self._head()}\n" + "\n".join(self.lines) + "\n"

    def _head(self) -> str:
        owner, kernel = self.owner, self.kernel
        names = [f"p{number}" for number in range(len(kernel.pointers))]
        names += [f"offset{number}" for number, has_one in enumerate(owner.binding.has_offset) if has_one]
        names += [f"given_{scalar.name}" for scalar in kernel.scalars] + ["flag"] * owner.takes_flag
        if self.phase is None:
            names += [f"row{value.number}" for value in owner.kept]
        else:
            names += [f"partial{value.number}" for value in owner.reductions]
        names += [f"{name}: tl.constexpr" for name in ("X", "R", "S", "INDEX")]
        floats = [f"given_{scalar.name}" for scalar in kernel.scalars if scalar.type is float]
        return f"@triton.jit{f'(do_not_specialize={floats})' if floats else ''}\ndef {self.name}({', '.join(names)}):"

    def _begin(self) -> None:
        binding = self.owner.binding
        if binding.is_gated:
            self.line("if tl.load(flag) != 0:")
            self.line("    return")
        for number in (number for number, has_one in enumerate(binding.has_offset) if has_one):
            self.line(f"p{number} += offset{number}")
        for scalar in (scalar for scalar in self.kernel.scalars if scalar.type is not float):
            self.line(f"{scalar.name} = tl.cast(given_{scalar.name}, INDEX)")
        self.line(f"x = tl.program_id(0).to(INDEX) * X + tl.arange(0, X){'[:, None]' * bool(self.owner.passes)}")
        self._unravel("x", self.kernel.loops, ACROSS)

    def _unravel(self, flat: str, loops: Sequence[ix.Symbol], axis: int) -> None:
        self.line(f"{flat}_mask = {flat} < {operations.index(ix.trip_count(loops))}")
        for position, loop in enumerate(loops):
            below = ix.trip_count(loops[position + 1 :])
            quotient = flat if below == 1 else f"{flat} // {operations.grouped(below)}"
            self.line(f"{loop} = {quotient}{f' % {operations.grouped(ix.extent_of(loop))}' if position else ''}")
            self.axes[loop] = axis

    # Passes

    def _pass(self, each: ir.SerialLoop) -> None:
        length, is_held = ix.trip_count(each.loops), self.owner.form.is_held
        self.width = str(power_of_two(length)) if is_held and isinstance(length, int) else "R"
        carried = [statement for statement in each.body if isinstance(statement, ir.Reduce | ir.Scan)]
        for total in carried:
            shape = self.shape(ACROSS | ALONG * isinstance(total, ir.Reduce))
            self.line(f"total{total.result.number} = {_identity(total, shape)}")
        with self._turns(length):
            self._unravel("r", each.loops, ALONG)
            for statement in each.body:
                self.statement(statement)
                if (result := getattr(statement, "result", None)) in self.owner.kept:
                    self.store(f"row{result.number}", self._place_in_row(each), ACROSS | ALONG, _name(result))
                if isinstance(statement, ir.Reload):
                    self._recall(statement, each)
        for reduce in (statement for statement in carried if isinstance(statement, ir.Reduce)):
            result = reduce.result
            self.define(result, operations.fold(reduce.combine, result.dtype, f"total{result.number}"), ACROSS)
            if self.phase is not None:
                self.store(f"partial{result.number}", "x * S + tl.program_id(1)", ACROSS, _name(result))

    @contextmanager
    def _turns(self, length: ix.Index) -> Iterator[None]:
        lanes, count = f"tl.arange(0, {self.width})[None, :].to(INDEX)", operations.index(length)
        if self.owner.form.is_held:
            self.line(f"r = {lanes}")
        else:
            first, step = ("0", "R") if self.phase is None else ("tl.program_id(1) * R", "S * R")
            # Triton would take a bare count from 2**31 to 2**32 as unsigned, and then compare it as signed.
            self.line(f"for start in range({first}, tl.cast({count}, INDEX), {step}):")
            self.indent += "    "
            self.has_stored |= self.owner.revisits  # by the turn before
            self.line(f"r = start + {lanes}")
        self.scope = ACROSS | ALONG
        yield
        self.scope, self.indent = ACROSS, "    "

    def _combine_partials(self, each: ir.SerialLoop) -> None:
        for reduce in (statement for statement in each.body if isinstance(statement, ir.Reduce)):
            result = reduce.result
            partials = f"tl.load(partial{result.number} + x * S + tl.arange(0, S)[None, :], x_mask)"
            self.define(result, operations.fold(reduce.combine, result.dtype, partials), ACROSS)

    def _recall(self, recall: ir.Reload, each: ir.SerialLoop) -> None:
        source = recall.source
        if source in self.owner.kept:
            self.load(recall.result, f"row{source.number}", self._place_in_row(each), ACROSS | ALONG, None)
            return
        if not self.owner.form.is_held:
            self._repeat(source)
        self.define(recall.result, _name(source), self.axes[source])

    def _repeat(self, value: ir.Value) -> None:
        """Compute a value of an earlier pass again, which costs a GPU less than a row in memory does."""
        needed: set[Any] = {value}
        steps = []
        for statement in reversed([each for earlier in self.owner.passes for each in earlier.body]):
            made = statement.symbol if isinstance(statement, ir.IndirectIndex) else getattr(statement, "result", None)
            if made is not None and made in needed and not isinstance(statement, ir.Reduce):
                needed.update(dependencies(statement))
                steps.append(statement)
        for statement in reversed(steps):
            if isinstance(statement, ir.Reload):
                self.define(statement.result, _name(statement.source), self.axes[statement.source])
            else:
                self.statement(statement)

    def _place_in_row(self, each: ir.SerialLoop) -> str:
        return f"x.to(tl.int64) * {operations.grouped(ix.trip_count(each.loops))} + r"

    # What statements are made of

    def statement(self, statement: ir.Statement) -> None:
        RULES[type(statement)](self, statement)

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def define(self, value: ir.Value, text: str, axes: int) -> None:
        self.line(f"{_name(value)} = {text}")
        self.axes[value] = axes

    def shape(self, axes: int) -> str:
        sizes = ["X" if axes & ACROSS else "1", self.width if axes & ALONG else "1"]
        return f"[{', '.join(sizes[: 2 if self.owner.passes else 1])}]"

    def axes_of(self, *indices: ix.Index | None) -> int:
        axes = 0
        for symbol in (symbol for index in indices for symbol in ix.symbols_of(index or 0)):
            axes |= self.axes.get(symbol, 0)
        return axes

    def spread(self, index: str, present: int, wanted: int) -> str:
        """An index as a block. One that varies on no axis is still a scalar."""
        return index if present and present == wanted else f"{index} + tl.zeros({self.shape(wanted)}, INDEX)"

    def mask(self, axes: int, own: str | None) -> str | None:
        return " & ".join(filter(None, ["x_mask" * bool(axes & ACROSS), "r_mask" * bool(axes & ALONG), own])) or None

    def load(self, result: ir.Value, pointer: str, index: str, axes: int, own_mask: ir.Value | None) -> None:
        if self.has_stored:
            self.barrier()
        wanted = axes | self.axes.get(own_mask, 0)
        mask = self.mask(wanted, own_mask and _name(own_mask))
        text = (
            f"tl.load({pointer} + ({self.spread(index, axes, wanted)}){'' if mask is None else f', {mask}, other=0'})"
        )
        self.define(result, f"{text} != 0" if result.dtype == torch.bool else text, wanted)

    def store(
        self, pointer: str, index: str, axes: int, value: str, own_mask: str | None = None, function: str = "tl.store"
    ) -> None:
        self.barrier()
        order = "" if function == "tl.store" else ', sem="relaxed"'
        address = f"{pointer} + ({self.spread(index, axes, self.scope)})"
        self.line(f"{function}({address}, {value}, {self.mask(self.scope, own_mask)}{order})")
        self.has_stored = True

    def barrier(self) -> None:
        if self.owner.revisits or self.owner.kept or self.owner.form.order is Order.STRICT:
            self.line("tl.debug_barrier()")
        self.has_stored = False


def _name(value: ir.Value) -> str:
    return f"v{value.number}"


def _identity(statement: ir.Reduce | ir.Scan, shape: str) -> str:
    dtype = statement.result.dtype
    return operations.constant(ir.identity(statement.combine, dtype), dtype, shape)


def _constant(w: _Writer, constant: ir.Constant) -> None:
    w.define(constant.result, operations.constant(constant.value, constant.result.dtype, w.shape(0)), 0)


def _argument(w: _Writer, argument: ir.Argument) -> None:
    """It arrives as its bits, since Triton would round a Python float to float32."""
    bits = f"tl.zeros({w.shape(0)}, tl.int64) + given_{argument.name}"
    w.define(argument.result, f"({bits}).to(tl.float64, bitcast=True)", 0)


def _position(w: _Writer, position: ir.IndexValue) -> None:
    axes = w.axes_of(position.index)
    w.define(position.result, f"({w.spread(operations.index(position.index), axes, axes)}).to(tl.int64)", axes)


def _within(w: _Writer, within: ir.InRange) -> None:
    axes = w.axes_of(within.index, within.low, within.high)
    index = w.spread(operations.index(within.index), w.axes_of(within.index), axes)
    limits = ((">=", within.low), ("<", within.high))
    tests = [f"({index} {sign} {operations.index(limit)})" for sign, limit in limits if limit is not None]
    w.define(within.result, " & ".join(tests) or operations.constant(True, torch.bool, w.shape(axes)), axes)


def _apply(w: _Writer, apply: ir.Apply) -> None:
    axes, names = 0, list(map(_name, apply.operands))
    for operand in apply.operands:
        axes |= w.axes[operand]
    w.define(apply.result, operations.apply(apply.op, names, apply.operands[-1].dtype, apply.result.dtype), axes)


def _load(w: _Writer, load: ir.Load) -> None:
    w.load(load.result, f"p{load.pointer}", operations.index(load.index), w.axes_of(load.index), load.mask)


def _store(w: _Writer, store: ir.Store) -> None:
    place = f"p{store.pointer}", operations.index(store.index), w.axes_of(store.index)
    value, dtype, mask = _name(store.value), store.value.dtype, store.mask and _name(store.mask)
    if store.combine is None:
        w.store(*place, value, mask)
    elif w.scope & ALONG and (atomic := operations.atomic(store.combine, dtype)):
        w.store(*place, value, mask, atomic)
    else:  # no other point comes to this address, or the pass takes its points one at a time
        old = ir.Value(OLD_VALUES + len(w.lines), dtype)
        w.has_stored = True
        w.load(old, *place, store.mask)
        w.store(*place, operations.combine(store.combine, dtype, _name(old), value), mask)


def _bind(w: _Writer, bind: ir.IndirectIndex) -> None:
    value, extent = _name(bind.value), operations.index(ix.extent_of(bind.symbol))
    w.line(f"{bind.symbol} = tl.where(({value} >= 0) & ({value} < {extent}), {value}, 0).to(INDEX)")
    w.axes[bind.symbol] = w.axes[bind.value]


def _check(w: _Writer, check: ir.Check) -> None:
    failed = w.mask(w.scope, f"({_name(check.condition)} == 0)")
    w.line(f"tl.store(flag + tl.zeros({w.shape(w.scope)}, tl.int32), 1, {failed})")


def _reduce(w: _Writer, reduce: ir.Reduce) -> None:
    total = f"total{reduce.result.number}"
    combined = operations.combine(reduce.combine, reduce.result.dtype, total, _name(reduce.value))
    w.line(f"{total} = tl.where(r_mask, {combined}, {total})")


def _scan(w: _Writer, scan: ir.Scan) -> None:
    how, dtype, total, block = scan.combine, scan.result.dtype, f"total{scan.result.number}", f"b{scan.result.number}"
    w.line(f"{block} = tl.where(r_mask, {_name(scan.value)}, {_identity(scan, w.shape(w.scope))})")
    w.define(scan.result, operations.combine(how, dtype, total, operations.scan(how, dtype, block)), w.scope)
    w.line(f"{total} = {operations.combine(how, dtype, total, f'({operations.fold(how, dtype, block)})')}")


OLD_VALUES = 1_000_000  # numbers that no value of the IR has

RULES: Mapping[type, Callable[[_Writer, Any], None]] = {
    ir.Constant: _constant,
    ir.Argument: _argument,
    ir.IndexValue: _position,
    ir.InRange: _within,
    ir.Apply: _apply,
    ir.Load: _load,
    ir.Store: _store,
    ir.IndirectIndex: _bind,
    ir.Check: _check,
    ir.Reduce: _reduce,
    ir.Scan: _scan,
    ir.Reload: lambda writer, recall: None,  # `_pass` knows where the value is
}
