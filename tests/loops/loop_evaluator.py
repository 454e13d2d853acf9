"""The reference semantics of the loop IR, for telling a target's fault from a fault of lowering.

It holds the program to the IR's rules. An access out of bounds, two points that write one address, a trapping
division or a wrong dtype is an `AssertionError`. Memory starts out poisoned, in an arena laid out as planned.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.loops import ir
from firesteel.loops.ir import HALVES
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.analysis import buffers_in, reads, writes
from firesteel.loops.ir.bags import Bags
from firesteel.loops.ir.contraction import (
    Attention,
    AttentionGradients,
    Codes,
    Convolution,
    ExpertGradient,
    ExpertMatmul,
    FilterGradient,
    Matmul,
    QuantizedMatmul,
    SiblingMatmuls,
)
from firesteel.loops.ir.sorting import Sort, Ties
from firesteel.runtime.ops import attention
from firesteel.runtime.ops.pairs import from_pairs
from firesteel.support.interrupts import synchronous
from firesteel.support.strides import flat_view, span
from firesteel.support.trees import map_leaves

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "rem": torch.fmod,
    "div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "fma": lambda a, b, c: (a.double() * b.double() + c.double()).to(a.dtype),
}
_INDEX_FUNCTIONS = {
    ix.Quotient: torch.floor_divide,
    ix.Remainder: torch.remainder,
    ix.Minimum: torch.minimum,
    ix.Maximum: torch.maximum,
}
_SCATTERS = {"add": "sum", "mul": "prod", "min": "amin", "max": "amax", "and": "amin", "or": "amax"}
_POISON = 0xFF  # a NaN in every float type


class CheckFailedError(RuntimeError):
    """A kernel set the error flag."""


def evaluate(program: ir.Program, inputs: Sequence[Any]) -> tuple[Any, ...]:
    with torch.no_grad():
        return _Machine(program, inputs).run()


class _Machine:
    def __init__(self, program: ir.Program, inputs: Sequence[Any]) -> None:
        self.program, self.failed = program, False
        self.values = {each.name: value for each, value in zip(program.inputs, inputs, strict=True) if each}
        self.values.update(program.constants)
        self.undo: list[ir.Launch] = []
        self.mentions = _mentions(program.steps) + Counter(each.name for each in buffers_in(program.outputs))
        self.arena = torch.full([self.number(program.arena_bytes)], _POISON, dtype=torch.uint8)

    def run(self) -> tuple[Any, ...]:
        try:
            self.run_steps(self.program.steps)
            self.check()
        except synchronous(Exception):
            for launch in reversed(self.undo):
                self.launch(launch)
            raise
        for buffer in self.program.written:
            torch.autograd.graph.increment_version(self.values[buffer.name])
        return self.argument(self.program.outputs)

    def run_steps(self, steps: Sequence[ir.ProgramStep]) -> None:
        for step in steps:
            match step:
                case ir.Launch():
                    self.launch(step)
                    self.undo += [step.undo] if step.undo else []
                case ir.Contract():
                    self.contract(step)
                case ir.Loop(index, count, body):
                    for self.values[index.name] in range(self.number(count)):
                        self.run_block(body)
                case ir.WhileLoop(test, predicate, body):
                    self.run_block(test)
                    while self.holds(predicate):
                        self.run_block(body)
                        self.run_block(test)
                case ir.Branch(predicate, if_true, if_false):
                    self.run_block(if_true if self.holds(predicate) else if_false)
                case _:
                    self.check()
                    if isinstance(step, ir.Call):
                        self.call(step)

    def run_block(self, steps: Sequence[ir.ProgramStep]) -> None:
        """Then forget the tensors that no other step uses, so that the next run cannot lean on them."""
        self.run_steps(steps)
        for name, count in _mentions(steps).items():
            if count == self.mentions[name]:
                self.values.pop(name, None)

    def holds(self, predicate: ir.Buffer | ir.Scalar) -> bool:
        self.check()
        return bool(self.argument(predicate))

    def check(self) -> None:
        if self.failed:
            raise CheckFailedError("a kernel's check failed")

    def number(self, index: ix.Index) -> int:
        return ix.specialize(index, {each.name: int(self.values[each.name]) for each in ix.symbols_of(index)})

    def numbers(self, indices: Sequence[ix.Index] | None) -> list[int]:
        return [self.number(index) for index in indices or ()]

    def tensor(self, buffer: ir.Buffer) -> Tensor:
        if buffer.name not in self.values:
            assert buffer.storage in (ir.Storage.ARENA, ir.Storage.FRESH), f"{buffer.name} is not defined"
            sizes, strides = self.numbers(buffer.sizes), self.numbers(buffer.strides)
            count = span(sizes, strides) * buffer.dtype.itemsize
            if buffer.storage is ir.Storage.ARENA:
                memory = self.arena.narrow(0, self.number(self.program.offsets[buffer.name]), count)
            else:
                memory = torch.full([count], _POISON, dtype=torch.uint8)
            self.values[buffer.name] = memory.view(buffer.dtype).as_strided(sizes, strides).detach()
        return self.values[buffer.name]

    def flat(self, buffer: ir.Buffer) -> Tensor:
        """Its memory, under a version counter of its own."""
        return flat_view(self.tensor(buffer))

    def argument(self, value: Any) -> Any:
        def one(leaf: Any) -> Any:
            if isinstance(leaf, ir.ComplexView):
                return from_pairs(one(leaf.pairs), leaf.is_conjugated)
            if isinstance(leaf, ir.View):
                base = self.tensor(leaf.buffer)
                offset = base.storage_offset() + self.number(leaf.offset)
                return base.as_strided(self.numbers(leaf.sizes), self.numbers(leaf.strides), offset)
            if isinstance(leaf, ir.Buffer):
                return self.tensor(leaf)
            return self.values[leaf.name] if isinstance(leaf, ir.Scalar) else self.number(leaf)

        return map_leaves(one, value, (ir.ComplexView, ir.View, ir.Buffer, ir.Scalar, ix.Expr))

    def call(self, call: ir.Call) -> None:
        assert all(buffer.storage is not ir.Storage.ARENA for buffer in reads(call))
        returned = list(_paired(call.results, call.target(*self.argument(call.args), **self.argument(call.kwargs))))
        self.values.update({name.name: value for name, value in returned})
        self.values.update({name: self.values[buffer.name].size(axis) for name, buffer, axis in call.measures})
        for buffer, tensor in returned:
            if isinstance(buffer, ir.Buffer) and buffer.strides is not None:
                sizes, strides = self.numbers(buffer.sizes), self.numbers(buffer.strides)
                if list(tensor.shape) != sizes or tensor.dtype != buffer.dtype:
                    raise RuntimeError(f"{call.target} gave {tensor.dtype}{list(tensor.shape)}, not what was traced")
                if list(tensor.stride()) != strides or tensor.is_neg():
                    self.values[buffer.name] = copy = torch.empty_strided(sizes, strides, dtype=buffer.dtype)
                    once = tuple(slice(1 if stride == 0 else None) for stride in strides)
                    copy[once] = tensor[once]

    def contract(self, step: ir.Contract) -> None:
        extras = [self.numbers(view.sizes) for view in step.extras]
        callbacks = [functools.partial(self.launch, each) for each in step.callbacks]
        results = list(_contract(step.contraction, self.argument(step.operands), extras, callbacks))
        if consumer := step.consumer:
            between = consumer.intermediate
            sizes, strides = self.numbers(between.sizes), self.numbers(between.strides)
            self.values[between.name] = torch.empty_strided(sizes, strides, dtype=between.dtype)
            if isinstance(consumer, ir.BandedConsumer):
                self.values[between.name].fill_(consumer.band.fill)
        if step.epilogue is not None:
            self.launch(step.epilogue, results.pop(0))
        if isinstance(consumer, ir.BandedConsumer):
            self.contract(consumer.step)
        elif consumer:
            self.launch(consumer.launch)
        for view, result in zip(step.extras, results, strict=True):
            self.argument(view).copy_(result)

    def launch(self, launch: ir.Launch, *produced: Tensor) -> Tensor | None:
        """Return what a callback yields."""
        memory = [(self.flat(pointer.buffer), self.number(pointer.offset)) for pointer in launch.pointers]
        scalars = {own.name: self.values[name] for own, name in zip(launch.kernel.scalars, launch.scalars, strict=True)}
        grid = _Grid(memory, scalars, produced)
        grid.run(launch.kernel.loops, launch.kernel.body)
        self.failed |= grid.failed
        return grid.yielded


def _mentions(steps: Sequence[ir.ProgramStep]) -> Counter[str]:
    buffers = (each for step in steps for each in reads(step) + writes(step))
    return Counter(each.name for each in buffers if each.storage in (ir.Storage.FRESH, ir.Storage.RESULT))


def _quantized_matmul(codes, left, right, scales, zeros, left_scales, left_sums, experts):
    by_row = lambda weight: weight.double()[experts] if experts is not None else weight.double()[None]
    groups = left.shape[1] // (codes.group or left.shape[1])
    weights = by_row(right).unflatten(1, (groups, -1)) + codes.offset
    sums = (left.double().unflatten(1, (groups, 1, -1)) @ weights).squeeze(2)
    if not codes.group:
        return sums[:, 0].float() if left.is_floating_point() else sums[:, 0].long().int()
    if left_sums is not None:
        sums -= left_sums[..., None] * (codes.offset + (0 if zeros is None else by_row(zeros)))
    sums *= (1 if scales is None else by_row(scales)) * (1 if left_scales is None else left_scales[..., None])
    return sums.sum(1).float()


def _bags(kind, table, indices, bounds, scales):
    rows = table[indices.clamp(0, len(table) - 1)] * (1 if scales is None else scales[:, None])
    sums, winners = rows.new_zeros(len(bounds) - 1, rows.shape[1]), torch.full((len(bounds) - 1, rows.shape[1]), -1)
    for bag, (start, end) in enumerate(bounds.clamp(0, len(indices)).unfold(0, 2, 1).tolist()):
        for at in (at for at in range(start, end) if indices[at] != kind.padding):
            wins = (rows[at] > sums[bag]) | (winners[bag] < 0)
            winners[bag] = indices[at].where(wins, winners[bag])
            sums[bag] = rows[at].where(wins, sums[bag]) if kind.finds_maxima else sums[bag] + rows[at]
    return winners if kind.finds_maxima else sums


def _sorted_places(kind, keys, count):
    if kind.ties in (Ties.TOPK, Ties.UNSORTED_TOPK):
        return keys.topk(count, largest=False, sorted=kind.ties is Ties.TOPK).indices
    return keys.sort(stable=kind.ties is Ties.STABLE or keys.shape[1] >= (kind.stable_from or math.inf)).indices


def _contract(
    kind: ir.Contraction, operands: Sequence[Any], extras: Sequence[Any] = (), callbacks: Sequence[Any] = ()
) -> Sequence[Tensor]:
    """The value that an epilogue is given, if there is one, and then each extra."""
    wide = [each if each is None or each.dtype not in HALVES else each.float() for each in operands]
    match kind, wide:
        case Matmul(), (left, right):
            return [left @ right]
        case ExpertMatmul(), (left, stack, experts):
            return [(left[:, None] @ stack[experts.clamp(0, len(stack) - 1)])[:, 0]]
        case ExpertGradient(), (left, right, ends):
            return [torch.stack([left[:, start:end] @ right[start:end] for start, end in zip([0, *ends], ends)])]
        case Bags(), _:
            return [_bags(kind, *wide)]
        case Sort(), (keys,):
            return [_sorted_places(kind, ~keys if kind.descending else keys, extras[0][1])]
        case QuantizedMatmul(codes), _:
            return [_quantized_matmul(codes, *wide)]
        case Convolution(codes=Codes(offset=offset)), (image, weight):
            return [
                _contract(dataclasses.replace(kind, codes=None), [image.double(), weight.double() + offset])[0].int()
            ]
        case SiblingMatmuls(width), (left, *rights):
            return [(left @ torch.cat(rights, 1)).unflatten(1, (-1, width))]
        case Convolution(stride, dilation, groups), (image, weight):
            none = [0] * len(stride)
            return [torch.convolution(image, weight, None, stride, none, dilation, False, none, groups)]
        case FilterGradient(Convolution(stride, dilation, groups), window, parts), (gradient, image):
            for axis, (taps, step, gap) in enumerate(zip(window, stride, dilation), 2):
                image = image.unfold(axis, gap * (taps - 1) + 1, step)[..., ::gap]
            windows = image.movedim(1, -1).unflatten(-1, (groups, -1)).movedim(-2, 0).reshape(groups, len(gradient), -1)
            shares = gradient.T.unflatten(0, (groups, -1)).chunk(parts, 2), windows.chunk(parts, 1)
            return [torch.stack(list(map(torch.matmul, *shares)))]
        case Attention(), (query, key, value, *_):
            return attention.attend(query, key, value, **_settings(kind, wide, callbacks))
        case AttentionGradients(forward, parts, shares), (query, key, value, _, _, _, _, gradient, *sums):
            settings = _settings(forward, wide, callbacks)
            if callbacks:
                gradients = attention.gradients_of_scores(gradient, query, key, value, *sums, **settings)
                settings["grad_dots"] = callbacks[1](settings["dots"], gradients[1])
            of_query, *shared = attention.gradients_by_head(gradient, query, key, value, *sums, **settings)
            summed = [each.unflatten(1, (key.shape[1] * shares, -1)).sum(2) for each in shared]
            return [(of_query / parts).repeat_interleave(parts, 1), *summed]
    raise AssertionError(f"{kind} has no reference semantics")


def _settings(kind: Attention, operands: Sequence[Any], callbacks: Sequence[Any]) -> dict[str, Any]:
    query, key, _, mask, visible, keep, *_ = operands
    settings = {name: getattr(kind, name) for name in ("fill", "adds_fill", "is_safe", "gain", "in_parts")}
    settings |= {"attn_mask": mask, "visible": visible, "keep": keep, "is_causal": kind.causal}
    if callbacks:
        settings["dots"] = query @ key.repeat_interleave(query.shape[1] // key.shape[1], 1).mT
        settings["modified"] = callbacks[0](settings["dots"])
    return settings | {"scale": 1.0 if kind.is_prescaled else kind.scale}


def _paired(names: Any, values: Any) -> list[tuple[ir.Buffer | ir.Scalar, Any]]:
    if isinstance(names, ir.Buffer | ir.Scalar):
        return [(names, values)]
    return [] if names is None else [pair for each in zip(names, values, strict=True) for pair in _paired(*each)]


class _Grid:
    """Runs all the points of a kernel at once. A value has a row for each, and a column for each serial iteration."""

    def __init__(self, memory: list[tuple[Tensor, int]], scalars: dict[str, Any], produced: Sequence[Tensor]) -> None:
        self.memory, self.scalars, self.produced = memory, scalars, produced
        self.symbols = {name: torch.tensor([[int(value)]]) for name, value in scalars.items() if name[0] == "n"}
        self.values: dict[ir.Value, Tensor] = {}
        self.kept: dict[ir.Value, tuple[Sequence[ix.Symbol], Tensor]] = {}
        self.shape = [1, 1]
        self.nest: Sequence[ix.Symbol] = ()
        self.yielded: Tensor | None = None
        self.failed = False

    def run(self, loops: Sequence[ix.Symbol], body: Sequence[ir.Statement], axis: int = 0) -> None:
        extents = [int(self.index(ix.extent_of(loop))) for loop in loops]
        self.shape[axis] = count = math.prod(extents)
        flat = torch.arange(count).view((-1, 1) if axis == 0 else (1, -1))
        for n, loop in enumerate(loops):
            self.symbols[loop.name] = flat // max(1, math.prod(extents[n + 1 :])) % max(1, extents[n])
        if self.shape[0]:
            for statement in body:
                self.execute(statement)

    def index(self, index: ix.Index) -> Tensor:
        if isinstance(index, int):
            return torch.tensor([[index]])
        if isinstance(index, ix.Symbol):
            return self.symbols[index.name]
        if isinstance(index, ix.Operation):
            return _INDEX_FUNCTIONS[type(index)](self.index(index.left), self.index(index.right))
        return sum(functools.reduce(torch.mul, map(self.index, atoms), self.index(c)) for atoms, c in index.terms)

    def execute(self, statement: ir.Statement) -> None:
        match statement:
            case ir.SerialLoop(loops, body):
                outside, symbols, self.nest = dict(self.values), dict(self.symbols), loops
                self.run(loops, body, axis=1)
                self.kept.update({value: (loops, self.values[value]) for value in self.values.keys() - outside.keys()})
                outside.update({each.result: self.values[each.result] for each in body if isinstance(each, ir.Reduce)})
                self.values, self.symbols, self.shape[1] = outside, symbols, 1
            case ir.Store():
                self.store(statement)
            case ir.IndirectIndex(symbol, value):
                extent, found = int(self.index(ix.extent_of(symbol))), self.values[value]
                assert extent > 0 and found.dtype == torch.int64
                self.symbols[symbol.name] = found * ((found >= 0) & (found < extent))
            case ir.Yield(value):
                self.yielded = self.values[value].expand(self.shape).reshape(self.produced[0].shape)
            case ir.Check(condition):
                self.failed |= not self.values[condition].expand(self.shape).all()
            case _:
                self.values[statement.result] = result = self.define(statement)
                assert result.dtype == statement.result.dtype, f"{statement} gave {result.dtype}"

    def define(self, statement: ir.Definition) -> Tensor:
        dtype = statement.result.dtype
        match statement:
            case ir.Constant(_, value):
                return torch.tensor([[value]], dtype=dtype)
            case ir.Argument(_, name):
                return torch.tensor([[self.scalars[name]]], dtype=dtype)
            case ir.IndexValue(_, index):
                return self.index(index)
            case ir.InRange(_, index, low, high):
                found = self.index(index)
                return (found >= self.index(index if low is None else low)) & (
                    found < self.index(index + 1 if high is None else high)
                )
            case ir.Apply(_, op, operands):
                return _apply(op, dtype, [self.values[operand] for operand in operands])
            case ir.Load(_, pointer, index, mask):
                addresses, active = self.addresses(pointer, index, mask)
                loaded = torch.zeros(self.shape, dtype=dtype)
                loaded[active] = self.memory[pointer][0][addresses[active]]
                return loaded
            case ir.Reduce(_, combine, value) | ir.Scan(_, combine, value):
                return _combined(combine, self.values[value].expand(self.shape), isinstance(statement, ir.Scan))
            case ir.Reload(_, source):
                assert self.kept[source][0] == self.nest, "reloaded over other loops"
                return self.kept[source][1]
        return self.produced[statement.position].reshape(-1, 1)

    def addresses(self, pointer: int, index: ix.Index, mask: ir.Value | None) -> tuple[Tensor, Tensor]:
        memory, offset = self.memory[pointer]
        addresses = (self.index(index) + offset).expand(self.shape)
        active = (torch.tensor(True) if mask is None else self.values[mask]).expand(self.shape)
        assert ((addresses >= 0) & (addresses < len(memory)))[active].all(), f"p{pointer}[{index}] is out of bounds"
        return addresses, active

    def store(self, store: ir.Store) -> None:
        addresses, active = self.addresses(store.pointer, store.index, store.mask)
        memory, values = self.memory[store.pointer][0], self.values[store.value].expand(self.shape)[active]
        rows = torch.arange(self.shape[0]).view(-1, 1).expand(self.shape)[active]
        addresses = addresses[active]
        last = torch.full([len(memory)], -1).scatter_reduce_(0, addresses, torch.arange(len(addresses)), "amax")
        assert values.dtype == memory.dtype and (rows[last[addresses]] == rows).all(), f"{store} is a race"
        if store.combine is None:
            memory[addresses] = values[last[addresses]]
        else:
            memory.scatter_reduce_(0, addresses, values, _SCATTERS[store.combine])


def _apply(op: str, dtype: torch.dtype, operands: list[Tensor]) -> Tensor:
    if op in ("cast", "bitcast"):
        return operands[0].to(dtype) if op == "cast" else operands[0].contiguous().view(dtype)
    last = operands[-1]
    assert last.dtype not in HALVES and all(each.dtype == last.dtype for each in operands[op == "where" :])
    if op in ir.DIVISION and not last.is_floating_point():
        assert ((last.long() != 0) & (last.long() != -1)).all(), "an integer division may trap"
    if op in ir.SHIFTS:
        assert ((last >= 0) & (last < 8 * dtype.itemsize)).all(), "a shift is too wide"
    return (_FUNCTIONS.get(op) or getattr(torch, op))(*operands)


def _combined(combine: str, values: Tensor, running: bool) -> Tensor:
    dtype = values.dtype

    values = torch.cat([torch.full([len(values), 1], ir.identity(combine, dtype), dtype=dtype), values], 1)
    if combine in ("add", "mul"):
        results = (values.cumsum if combine == "add" else values.cumprod)(1, dtype=dtype)
    else:
        results = (values.cummin if combine in ("min", "and") else values.cummax)(1).values
    return results[:, 1:] if running else results[:, -1:]
