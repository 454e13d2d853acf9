"""Collects what `runtime/cpu/timing.py` reports of each step besides its time: user lines, code, flops and bytes."""

from __future__ import annotations

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.printer import format_kernel
from firesteel.runtime.cpu.timing import Formula, KernelInfo
from firesteel.support.lines import Stack, UserLine
from firesteel.targets.cpu.kernel_set import EmittedKernel
from firesteel.targets.host import NativeStep, in_program_names

OPERATION_NAMES = {ix.Quotient: "//", ix.Remainder: "%", ix.Minimum: "min", ix.Maximum: "max"}


class ProfileInfo:
    """It is encoded as compressed JSON, which a start from the disk cache need not read."""

    def __init__(self) -> None:
        self._steps: defaultdict[str, list[tuple[int, list[int]] | None]] = defaultdict(list)  # kernel and stacks
        self._scalars: dict[str, dict[str, int]] = {}  # the position of each among an entry's arguments
        self._stacks: dict[Stack, int] = {}
        self._kernels: list[KernelInfo] = []
        self._known: dict[int, tuple[int, set[str]]] = {}  # by the id of an emitted kernel: its number and its scalars

    def add_step(self, entry: str, step: NativeStep, kernel: EmittedKernel | None) -> set[str]:
        """Give the scalars that the entry must be passed for this step. One without a kernel is not reported."""
        if kernel is None or isinstance(step, ir.Commit):
            self._steps[entry].append(None)
            return set()
        if id(kernel) not in self._known:
            info = _describe(step, kernel)
            self._known[id(kernel)] = len(self._kernels), {*_names_in(info.flops), *_names_in(info.bytes)}
            self._kernels.append(info)
        number, scalars = self._known[id(kernel)]
        self._steps[entry].append((number, [self._stacks.setdefault(each, len(self._stacks)) for each in step.stacks]))
        return scalars

    def add_arguments(self, entry: str, arguments: Sequence[object]) -> None:
        self._scalars[entry] = {each.name: at for at, each in enumerate(arguments) if isinstance(each, ir.Scalar)}

    def encode(self) -> bytes:
        lines: dict[UserLine, int] = {}
        stacks = [[lines.setdefault(line, len(lines)) for line in stack] for stack in self._stacks]
        info = {"steps": self._steps, "scalars": self._scalars, "kernels": self._kernels}
        info |= {"stacks": stacks, "lines": list(lines)}
        return zlib.compress(json.dumps(info).encode(), 1)


def _describe(step: ir.Launch | ir.Contract, kernel: EmittedKernel) -> KernelInfo:
    if isinstance(step, ir.Launch):
        flops = in_program_names(step, ix.trip_count(step.kernel.loops) * _flops(step.kernel.body))
        return KernelInfo(kernel.name, "loops", format_kernel(step.kernel), _formula(flops), ("+", _bytes(step)))
    views = [view for view in (*step.operands, *step.extras) if view is not None]
    sizes = [_formula(_distinct_elements(view) * view.buffer.dtype.itemsize) for view in views]
    code = f"{step.contraction}({', '.join(str(list(view.sizes)) for view in views)})"
    for launch in step.launches:
        sizes += _bytes(launch, step.consumer.intermediate if step.consumer else None)
        code += f" -> {format_kernel(launch.kernel)}"
    return KernelInfo(kernel.name, step.contraction.kind, code, _formula(kernel.flops), ("+", sizes))


def _flops(body: Sequence[ir.Statement]) -> ix.Index:
    """Count the floating-point operations at one point of a kernel. A function such as `exp` counts as one."""
    total: ix.Index = 0
    for each in body:
        match each:
            case ir.SerialLoop(loops, inner):
                total += ix.trip_count(loops) * _flops(inner)
            case ir.Apply(result, op) if result.dtype.is_floating_point and op not in ir.OTHER:
                total += 2 if op == "fma" else 1
            case ir.Reduce(result) | ir.Scan(result) if result.dtype.is_floating_point:
                total += 1
    return total


def _bytes(launch: ir.Launch, in_scratch: ir.Buffer | None = None) -> list[Formula]:
    """Count, for each pointer, the bytes that its accesses reach, but no more than its buffer has."""
    kernel = launch.kernel
    reached: defaultdict[int, dict[ix.Index, ix.Index]] = defaultdict(dict)
    for loops, body in [((), kernel.body), *((each.loops, each.body) for each in kernel.serial_loops)]:
        around = {*kernel.loops, *loops}
        for access in body:
            if isinstance(access, ir.Load | ir.Store) and launch.pointers[access.pointer].buffer is not in_scratch:
                moving = {symbol for symbol in ix.symbols_of(access.index) if symbol.extent is not None}
                reached[access.pointer][access.index] = ix.trip_count(moving if moving <= around else around)
    sizes: list[Formula] = []
    for pointer, counts in reached.items():
        buffer = launch.pointers[pointer].buffer
        accessed = in_program_names(launch, sum(counts.values(), 0)) * buffer.dtype.itemsize
        sizes.append(("min", [_formula(accessed), _formula(buffer.dense_bytes)]))
    return sizes


def _distinct_elements(view: ir.View) -> ix.Index:
    return ix.product(size for size, stride in zip(view.sizes, view.strides) if stride != 0)


def _formula(index: ix.Index) -> Formula:
    match index:
        case int():
            return index
        case ix.Symbol(name):
            return name
        case ix.Operation(left, right):
            return OPERATION_NAMES[type(index)], [_formula(left), _formula(right)]
    return "+", [("*", [coefficient, *map(_formula, monomial)]) for monomial, coefficient in index.terms]


def _names_in(formula: Formula) -> Iterator[str]:
    if isinstance(formula, str):
        yield formula
    elif not isinstance(formula, int):
        for operand in formula[1]:
            yield from _names_in(operand)
