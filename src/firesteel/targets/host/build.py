"""Builds the host program of a loop program: it splits the steps into runs, and places allocations and frees."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, TypeAlias

from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.support.trees import leaves
from firesteel.targets import host
from firesteel.targets.host import HostStatement

NativeStep: TypeAlias = ir.Launch | ir.Contract | ir.Commit

OWNED = (ir.Storage.FRESH, ir.Storage.RESULT)  # tensors that the host program allocates, or gets from ATen
MODULE_CALL_FILE = os.path.join("torch", "nn", "modules", "module.py")


class Launches(Protocol):
    """A target's part of a host program. `launch` and `around_call` are asked in program order, and `enclose` last."""

    def launch(self, steps: Sequence[NativeStep]) -> list[HostStatement]:
        """Give the statements for a run: all the steps between two ATen calls."""

    def around_call(self, call: ir.Call, statements: list[HostStatement]) -> list[HostStatement]:
        """Give the `statements` of an ATen call, with whatever keeps it in order with the kernels."""

    def enclose(self, body: list[HostStatement]) -> list[HostStatement]:
        """Put `body` in a `Transaction`, inside what the launches need for the whole call, such as the arena."""


def build_host_program(program: ir.Program, launches: Launches) -> host.HostProgram:
    runs = list(_runs_and_calls(program.steps))
    used = [_by_name(_owned_buffers(each)) for each in runs]
    outputs = _by_name(_owned_buffers(program.outputs))
    last_use = {name: position for position, buffers in enumerate(used) for name in buffers}
    allocated: set[str] = set()
    body: list[HostStatement] = []

    def allocate(buffers: dict[str, ir.Buffer]) -> None:
        for name, buffer in buffers.items():
            if buffer.storage is ir.Storage.FRESH and name not in allocated:
                allocated.add(name)
                body.append(host.Allocate(buffer, is_output=name in outputs))

    for position, (each, buffers) in enumerate(zip(runs, used)):
        allocate(buffers)
        body += launches.around_call(each, _call(each)) if isinstance(each, ir.Call) else launches.launch(each)
        dead = [name for name in buffers if last_use[name] == position and name not in outputs]
        if dead and position < len(runs) - 1:
            body.append(host.Free(dead))
    allocate(outputs)
    title = _title(program) if program.steps else None
    return host.HostProgram(program.inputs, launches.enclose(body), tuple(program.outputs), title)


def may_fail(step: NativeStep) -> bool:
    """Whether a step can set the error flag."""
    launch = step.epilogue if isinstance(step, ir.Contract) else step
    body = launch.kernel.body if isinstance(launch, ir.Launch) else ()
    return any(isinstance(statement, ir.Check) for statement in analysis.statements(body))


def in_program_names(launch: ir.Launch, index: ix.Index) -> ix.Index:
    """Rewrite an expression in a kernel's own scalars to use the program's."""
    names = {scalar.name: name for scalar, name in zip(launch.kernel.scalars, launch.scalars)}
    return ix.substitute(index, {each: ix.Symbol(names[each.name], low=each.low) for each in ix.symbols_of(index)})


def scalars_defined_by(call: ir.Call) -> list[str]:
    return [*(each.name for each in leaves(call.results, ir.Scalar)), *(name for name, _, _ in call.measures)]


def _call(call: ir.Call) -> list[HostStatement]:
    return [
        host.CallOperator(call),
        *(host.ReadSize(*measure) for measure in call.measures),
        *(host.Conform(buffer) for buffer in _owned_buffers(call.results) if buffer.strides is not None),
    ]


def _runs_and_calls(steps: Sequence[ir.ProgramStep]) -> Iterator[ir.Call | list[NativeStep]]:
    """Group the steps between ATen calls into runs. A `Commit` stays only where the flag may be set."""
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


def _owned_buffers(value: object) -> Iterator[ir.Buffer]:
    match value:
        case ir.Buffer() if value.storage in OWNED:
            yield value
        case ir.View() | ir.Pointer():
            yield from _owned_buffers(value.buffer)
        case ir.Launch():
            yield from _owned_buffers((value.pointers, value.undo))
        case ir.Contract():
            yield from _owned_buffers((value.operands, value.extras, value.launches))
        case ir.Call():
            yield from _owned_buffers((value.args, list(value.kwargs.values()), value.results))
        case list() | tuple():
            for item in value:
                yield from _owned_buffers(item)


def _by_name(buffers: Iterable[ir.Buffer]) -> dict[str, ir.Buffer]:
    return {buffer.name: buffer for buffer in buffers}


def _title(program: ir.Program) -> str:
    """Name the program after the user's outermost line at its first step."""
    stacks = (stack for step in program.steps if not isinstance(step, ir.Commit) for stack in step.stacks)
    lines = next(filter(None, stacks), ())
    line = next((line for line in lines if not line.file.endswith(MODULE_CALL_FILE)), None)
    return "firesteel graph" if line is None else f"firesteel graph: {line}"
