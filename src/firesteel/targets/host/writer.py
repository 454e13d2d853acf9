"""Writes the Python that runs a program: allocations and ATen calls. A target adds its runs of kernels."""

from __future__ import annotations

import abc
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.support.lines import Stack, UserLine
from firesteel.support.source import SourceWriter, indented

NativeStep: TypeAlias = ir.Launch | ir.Contract | ir.Commit
Stage: TypeAlias = "ir.Call | list[NativeStep]"

HEADER = "from firesteel.runtime.ops.host_support import *\n"
TENSORS = (ir.Storage.FRESH, ir.Storage.RESULT)


class Host(abc.ABC):
    def __init__(self, program: ir.Program) -> None:
        self.program = program
        self.writer = SourceWriter(self._spell_ir)
        self.lines: list[str] = []
        self._allocated: set[str] = set()
        self.has_undo = False

    @abc.abstractmethod
    def empty(self, buffer: ir.Buffer) -> str:
        """The expression that allocates a tensor."""

    @abc.abstractmethod
    def run(self, steps: Sequence[NativeStep]) -> None:
        """Add the lines that run these steps, and that raise `KernelError` if one sets the error flag."""

    @abc.abstractmethod
    def enclose(self, lines: list[str]) -> list[str]:
        """Put round the steps what they need for the whole call, such as the arena."""

    def finish(self) -> None:  # noqa: B027 - a target may have nothing left to do
        """Add the last lines that may raise."""

    def recovery(self) -> list[str]:
        """What a call does on its way out with an exception."""
        return ["roll_back(undo_log)"] * self.has_undo

    def log_undo(self, function: str, arguments: Iterable[str]) -> None:
        """Add a line that notes the call to make if a later one raises."""
        self.has_undo = True
        self.lines.append(f"undo_log.append(({function}, {', '.join(arguments)}))")

    def write(self) -> str:
        program, stages = self.program, list(_stages(self.program.steps))
        used = [list(dict.fromkeys(_buffers_in(stage))) for stage in stages]
        for stage, buffers, dying in zip(stages, used, _last_uses(used, program.outputs)):
            self._allocate(buffers)
            if isinstance(stage, ir.Call):
                self.call(stage)
            else:
                self.run(stage)
            if dying and stage is not stages[-1]:
                self.lines.append(f"del {', '.join(dying)}")
        self._allocate(_buffers_in(program.outputs))
        self.finish()
        return self._function()

    def _function(self) -> str:
        program, lines = self.program, self.lines
        if program.written:
            lines = [*lines, f"bump_versions({self.writer.arguments(program.written)})"]
        if recovery := self.recovery():
            lines = [
                "undo_log = []",
                "try:",
                *indented(lines),
                "except BaseException:",
                *indented([*recovery, "raise"]),
            ]
        lines = self.enclose(lines)
        if program.steps:
            begin = f"span = profiler._is_profiler_enabled and begin_span({self.writer.format(_title(program))})"
            lines = [begin, *lines, "if span:", "    end_span(span)"]
        lines.append(f"return {self.writer.format(tuple(program.outputs))}")
        names = (f"unused_{position}" if each is None else each.name for position, each in enumerate(program.inputs))
        return f"{HEADER}{self.writer.header()}\n\ndef run({', '.join(names)}):\n" + "\n".join(indented(lines)) + "\n"

    def _spell_ir(self, value: Any) -> str | None:
        if isinstance(value, ir.Buffer | ir.Scalar):
            return value.name
        if isinstance(value, ir.View):
            layout = self.writer.arguments((value.sizes, value.strides, value.offset))
            if value.buffer.storage is ir.Storage.FRESH:
                return f"{value.buffer.name}.as_strided({layout})"
            return f"view({value.buffer.name}, {layout})"
        return str(value) if isinstance(value, ix.Expr) else None

    def _allocate(self, buffers: Iterable[ir.Buffer]) -> None:
        for buffer in buffers:
            if buffer.storage is ir.Storage.FRESH and buffer.name not in self._allocated:
                self._allocated.add(buffer.name)
                self.lines.append(f"{buffer.name} = {self.empty(buffer)}")

    def call(self, call: ir.Call) -> None:
        target = "" if call.results is None else f"{_pattern(call.results)} = "
        self.lines.append(target + self.writer.call(call.target, call.args, call.kwargs) + comment(call.stacks))
        self.lines += [f"{name} = {buffer.name}.size({axis})" for name, buffer, axis in call.measures]
        for buffer in _buffers_in(call.results):
            if buffer.strides is not None:
                layout = self.writer.arguments((buffer, buffer.dtype, buffer.sizes, buffer.strides))
                self.lines.append(f"{buffer.name} = conform({layout})")


def comment(stacks: Sequence[Stack]) -> str:
    return f"  # {stacks[0][-1]}" if stacks and stacks[0] else ""


def may_fail(step: NativeStep) -> bool:
    launch = step.epilogue if isinstance(step, ir.Contract) else step
    body = launch.kernel.body if isinstance(launch, ir.Launch) else ()
    return any(isinstance(statement, ir.Check) for statement in analysis.statements(body))


def _title(program: ir.Program) -> str:
    """The call's name in a profile: the outermost function of the user's, where the program starts in it."""
    stacks = (stack for step in program.steps if not isinstance(step, ir.Commit) for stack in step.stacks)
    lines = next(filter(None, stacks), ())
    line = next((line for line in lines if not _is_call_of_a_module(line)), None)
    return "firesteel graph" if line is None else f"firesteel graph: {line}"


def _is_call_of_a_module(line: UserLine) -> bool:
    return line.file.endswith(os.path.join("torch", "nn", "modules", "module.py"))


def _stages(steps: Sequence[ir.ProgramStep]) -> Iterator[Stage]:
    run: list[NativeStep] = []
    for step in steps:
        if isinstance(step, ir.Call):
            if run:
                yield run
            yield step
            run = []
        elif not isinstance(step, ir.Commit) or any(map(may_fail, run)):
            run.append(step)
    if run:
        yield run


def _buffers_in(value: Any) -> Iterator[ir.Buffer]:
    """Those that are tensors of the host's own, which it allocates or gets from ATen."""
    match value:
        case ir.Buffer():
            if value.storage in TENSORS:
                yield value
        case ir.View() | ir.Pointer():
            yield from _buffers_in(value.buffer)
        case ir.Launch():
            yield from _buffers_in((value.pointers, value.undo))
        case ir.Contract():
            yield from _buffers_in((value.operands, value.extras, value.launches))
        case ir.Call():
            yield from _buffers_in((value.args, list(value.kwargs.values()), value.results))
        case list() | tuple():
            yield from itertools.chain.from_iterable(map(_buffers_in, value))


def _last_uses(used: Sequence[Sequence[ir.Buffer]], outputs: Any) -> list[list[str]]:
    """For each stage, the tensors that nothing needs after it."""
    needed = {buffer.name for buffer in _buffers_in(outputs)}
    dying = []
    for buffers in reversed(used):
        names = dict.fromkeys(buffer.name for buffer in buffers)
        dying.append([name for name in names if name not in needed])
        needed.update(names)
    return dying[::-1]


def _pattern(results: Any) -> str:
    if isinstance(results, ir.Buffer | ir.Scalar):
        return results.name
    return "_" if results is None else f"[{', '.join(map(_pattern, results))}]"
