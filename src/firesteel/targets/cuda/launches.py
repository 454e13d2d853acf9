"""The host code of CUDA: a launch for each kernel, on the current stream.

Reading the error flag waits for the GPU. So it is read as late as can be: at the end of the call, or before an
operator whose effects could not be taken back. A kernel that writes an input for good reads it on the GPU instead.

If Triton fails, the call starts again in ATen. So the kernels that follow a lasting effect are compiled ahead of it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from firesteel.loops import ir
from firesteel.loops.ir import analysis as walk
from firesteel.loops.ir import index as ix
from firesteel.support.source import indented
from firesteel.support.trees import leaves
from firesteel.targets.cuda import analysis
from firesteel.targets.cuda.analysis import Binding
from firesteel.targets.cuda.kernel import TritonKernel
from firesteel.targets.host.writer import TENSORS, Host, NativeStep, comment, may_fail
from firesteel.torch_api.operators import parameters

KERNELS_HEADER = """import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from firesteel.runtime.cuda import library
from firesteel.runtime.cuda.blocks import Form, Order
from firesteel.runtime.cuda.launch import Launcher
"""


class CudaHost(Host):
    def __init__(self, program: ir.Program, device: torch.device) -> None:
        super().__init__(program)
        self.kernels: dict[tuple[ir.Kernel, Binding], TritonKernel] = {}
        self._device = self.writer.format(device)
        self._arena_views: dict[torch.dtype, str] = {}
        self._has_flag = self._is_unchecked = False
        self._reaches: dict[str, list[ix.Index]] = {}
        self._first_effect: int | None = None  # the position of its line
        self._known = {each.name for each in program.inputs if isinstance(each, ir.Scalar)}  # ahead of that line
        self._preparations: list[str] = []

    def write(self) -> str:
        body = super().write()
        imports = "from firesteel.runtime.cuda.launch import Flag, float_bits, load_kernels, on_device, placed_seed\n"
        imports += "from firesteel.runtime.cuda.fallback import past_return\n"
        kernels = f'\nglobals().update(load_kernels("""\n{self.kernel_source()}"""))\n\n' if self.kernels else ""
        return imports + kernels + body

    def _function(self) -> str:
        if (start := self._first_effect) is not None and self.kernels:
            self.lines[start:] = [*self._preparations, "with past_return():", *indented(self.lines[start:])]
        return super()._function()

    def _note_effect(self) -> None:
        if self._first_effect is None:
            self._first_effect = len(self.lines)

    def kernel_source(self) -> str:
        return "\n\n".join([KERNELS_HEADER, *(kernel.source() for kernel in self.kernels.values())])

    def empty(self, buffer: ir.Buffer) -> str:
        keywords = {"dtype": buffer.dtype, "device": buffer.device}
        return f"torch.empty_strided({self.writer.arguments((buffer.sizes, buffer.strides), keywords)})"

    def enclose(self, lines: list[str]) -> list[str]:
        first = [f"flag = Flag({self._device})"] * self._has_flag
        if self._arena_views:
            first.append(f"arena = torch.empty({self.program.arena_bytes}, dtype=torch.uint8, device={self._device})")
            first += [f"{name} = arena.view({dtype})" for dtype, name in self._arena_views.items()]
        return [f"with on_device({self._device}):", *indented(first + lines)] if self.kernels else lines

    def call(self, call: ir.Call) -> None:
        if call.measures or not call.is_pure or reads_values(call):
            self.finish()
        self.lines += [f"{seed.name} = placed_seed({seed.name})" for seed in _seeds_read_by(call)]
        if not call.is_pure or _draws(call):
            self._note_effect()
        super().call(call)
        if self._first_effect is None:
            self._known.update(scalar.name for scalar in leaves(call.results, ir.Scalar))
            self._known.update(name for name, _, _ in call.measures)

    def finish(self) -> None:
        if self._is_unchecked:
            self.lines.append(f"flag.check({'undo_log' * self.has_undo})")
        self._is_unchecked = False

    def run(self, steps: Sequence[NativeStep]) -> None:
        launches = [step for step in steps if isinstance(step, ir.Launch)]
        last_check = next(filter(may_fail, reversed(launches)), None)
        for launch in launches:
            writes_input = any(buffer.storage is ir.Storage.INPUT for buffer in walk.writes(launch))
            function, arguments = self._launch(launch, is_gated=writes_input and self._is_unchecked and not launch.undo)
            undo = self._launch(launch.undo, is_gated=False) if launch.undo else None
            if undo:
                self.lines.append(f"{undo[0]}.prepare({', '.join(undo[1])})")
            elif writes_input:
                self._note_effect()
            if self._first_effect is not None:
                self._prepare(launch, function, arguments)
            self.lines.append(f"{function}({', '.join(arguments)}){comment(launch.stacks)}")
            if undo:
                self.log_undo(*undo)
            if may_fail(launch):
                self._has_flag = self._is_unchecked = True
            if launch is last_check:
                self.lines.append("flag.send()")

    def _prepare(self, launch: ir.Launch, function: str, arguments: list[str]) -> None:
        """A dtype stands for a tensor that may not exist yet. A size that data decides later has no stand-in."""
        offsets = [self._address(pointer)[1] for pointer in launch.pointers]
        if {*launch.scalars, *(symbol.name for each in offsets for symbol in ix.symbols_of(each))} <= self._known:
            later = {each.name: str(each.dtype) for each, _ in launch.pointers if each.storage in TENSORS}
            self._preparations.append(f"{function}.prepare({', '.join(later.get(each, each) for each in arguments)})")

    def _launch(self, launch: ir.Launch, is_gated: bool) -> tuple[str, list[str]]:
        names = [pointer.buffer.name for pointer in launch.pointers]
        tensors, offsets = zip(*map(self._address, launch.pointers)) if names else ((), ())
        binding = Binding(tuple(map(names.index, names)), tuple(offset != 0 for offset in offsets), is_gated)
        kernel = self.kernels.get((launch.kernel, binding))
        if kernel is None:
            kernel = TritonKernel(f"kernel{len(self.kernels)}", launch.kernel, binding)
            self.kernels[launch.kernel, binding] = kernel
            self._reaches[kernel.name] = list(dict.fromkeys(map(ix.magnitude, analysis.indices(launch.kernel))))
        own_names = {scalar.name: name for scalar, name in zip(launch.kernel.scalars, launch.scalars)}

        def outside(index: ix.Index, is_absolute: bool = False) -> ix.Index:
            form = "abs({})" if is_absolute else "{}"
            spelled = {s: ("{}" if s.low is not None and s.low >= 0 else form) for s in ix.symbols_of(index)}
            return ix.substitute(
                index, {s: ix.Symbol(spelled[s].format(own_names[s.name]), low=s.low) for s in spelled}
            )

        lengths = [outside(ix.trip_count(each.loops)) for each in kernel.passes]
        reaches = [outside(each, is_absolute=True) for each in self._reaches[kernel.name]]
        sizes = [str(outside(ix.trip_count(launch.kernel.loops))), _greatest(lengths), _greatest(reaches)]
        forms = {float: "float_bits({})", bool: "int({})", int: "{}"}
        scalars = [forms[scalar.type].format(own_names[scalar.name]) for scalar in launch.kernel.scalars]
        moved = [str(offset) for offset in offsets if offset != 0]
        return f"launch_{kernel.name}", [*sizes, *tensors, *moved, *scalars, *["flag.tensor"] * kernel.takes_flag]

    def _address(self, pointer: ir.Pointer) -> tuple[str, ix.Index]:
        buffer, offset = pointer
        if buffer.storage is not ir.Storage.ARENA:
            return buffer.name, offset
        name = self._arena_views.setdefault(buffer.dtype, str(buffer.dtype).replace("torch.", "arena_"))
        return name, self.program.offsets[buffer.name] // buffer.dtype.itemsize + offset


def reads_values(call: ir.Call) -> bool:
    """Whether it waits for a tensor's values. The numbers that attention gives beside its tensors are only sizes."""
    return bool(walk.reads(call)) and any(leaves(call.results, ir.Scalar)) and "attention" not in str(call.target)


def _seeds_read_by(call: ir.Call) -> list[ir.Buffer]:
    if "efficient_attention_backward" not in str(call.target):
        return []
    given = _arguments_of(call)
    return [] if given["dropout_p"] == 0 else [given["philox_seed"], given["philox_offset"]]


def _draws(call: ir.Call) -> bool:
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(call.target, "tags", ())
    return is_seeded and not ("attention" in str(call.target) and _arguments_of(call).get("dropout_p", 0) == 0)


def _arguments_of(call: ir.Call) -> dict[str, Any]:
    names = (each.name for each in parameters(call.target))
    return {**dict(zip(names, call.args)), **call.kwargs}


def _greatest(indices: Sequence[ix.Index]) -> str:
    static = max((each for each in indices if isinstance(each, int)), default=0)
    others = dict.fromkeys(str(each) for each in indices if not isinstance(each, int))
    return f"max({', '.join([str(static), *others])})" if others else str(static)
