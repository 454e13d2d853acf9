"""What `runtime.timing` tells about each step besides its time: the user's lines, its code, flops and bytes."""

from __future__ import annotations

import json
import zlib
from collections import defaultdict
from typing import Any

from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.printer import format_kernel
from firesteel.support.lines import Stack, UserLine
from firesteel.targets.cpu.kernels import Emitted
from firesteel.targets.host.writer import NativeStep


class Notes:
    """Kept as compressed JSON, which a start from the disk cache need not read."""

    def __init__(self) -> None:
        self._plans: defaultdict[str, list[Any]] = defaultdict(list)
        self._stacks: dict[Stack, int] = {}
        self._kernels: dict[int, tuple[int, list[str]]] = {}

    def add(self, plan: str, step: NativeStep, kernel: Emitted | None) -> None:
        if kernel is None or isinstance(step, ir.Commit):
            self._plans[plan].append(None)
            return
        if id(kernel) not in self._kernels:
            self._kernels[id(kernel)] = len(self._kernels), _describe(step, kernel)
        stacks = [self._stacks.setdefault(stack, len(self._stacks)) for stack in step.stacks]
        self._plans[plan].append((self._kernels[id(kernel)][0], stacks))

    def encode(self) -> bytes:
        lines: dict[UserLine, int] = {}
        stacks = [[lines.setdefault(line, len(lines)) for line in stack] for stack in self._stacks]
        kernels = [description for _, description in self._kernels.values()]
        whole = {"plans": self._plans, "kernels": kernels, "stacks": stacks, "lines": list(lines)}
        return zlib.compress(json.dumps(whole).encode(), 1)


def _describe(step: ir.Launch | ir.Contract, kernel: Emitted) -> list[str]:
    """Its name, kind and code, and its flops and bytes as Python expressions in the program's scalars."""
    if isinstance(step, ir.Launch):
        flops = _in_program_names(_flops(step.kernel), step)
        return [kernel.name, "loops", format_kernel(step.kernel), str(flops), " + ".join(["0", *_bytes(step)])]
    views = [view for view in (*step.operands, *step.extras) if view is not None]
    sizes = [str(_elements(view) * view.buffer.dtype.itemsize) for view in views]
    code = f"{step.contraction}({', '.join(str(list(view.sizes)) for view in views)})"
    for launch in step.launches:
        sizes += _bytes(launch, step.consumer.intermediate if step.consumer else None)
        code += f" -> {format_kernel(launch.kernel)}"
    kind = str(step.contraction).partition("(")[0].removesuffix(" prepacked")
    return [kernel.name, kind, code, str(kernel.flops), " + ".join(sizes)]


def _flops(kernel: ir.Kernel) -> ix.Index:
    """A function such as `exp` counts as one operation."""

    def count(body: tuple[ir.Statement, ...]) -> ix.Index:
        total: ix.Index = 0
        for each in body:
            if isinstance(each, ir.SerialLoop):
                total += ix.trip_count(each.loops) * count(each.body)
            elif isinstance(each, ir.Apply | ir.Reduce | ir.Scan) and each.result.dtype.is_floating_point:
                op = getattr(each, "op", None)
                total += 0 if op in ir.OTHER else 2 if op == "fma" else 1
        return total

    return ix.trip_count(kernel.loops) * count(kernel.body)


def _bytes(launch: ir.Launch, in_scratch: ir.Buffer | None = None) -> list[str]:
    """For each pointer, the elements that its accesses reach, but no more than its buffer has."""
    kernel, reached = launch.kernel, defaultdict[int, dict[ix.Index, ix.Index]](dict)
    for loops, body in [((), kernel.body), *((each.loops, each.body) for each in kernel.serial_loops)]:
        around = {*kernel.loops, *loops}
        for access in body:
            if isinstance(access, ir.Load | ir.Store) and launch.pointers[access.pointer].buffer is not in_scratch:
                moving = {symbol for symbol in ix.symbols_of(access.index) if symbol.extent is not None}
                reached[access.pointer][access.index] = ix.trip_count(list(moving if moving <= around else around))
    texts = []
    for pointer, counts in reached.items():
        buffer = launch.pointers[pointer].buffer
        count = _in_program_names(sum(counts.values(), 0), launch)
        texts.append(f"min({count}, {ix.product(buffer.sizes)}) * {buffer.dtype.itemsize}")
    return texts


def _elements(view: ir.View) -> ix.Index:
    return ix.product(size for size, stride in zip(view.sizes, view.strides) if stride != 0)


def _in_program_names(index: ix.Index, launch: ir.Launch) -> ix.Index:
    names = {scalar.name: name for scalar, name in zip(launch.kernel.scalars, launch.scalars)}
    return ix.substitute(index, {s: ix.Symbol(names[s.name], low=s.low) for s in ix.symbols_of(index)})
