"""The host IR: the code around the kernels, which allocates memory, calls ATen, launches kernels and undoes writes.

`build_host_program` makes it from a loop program, with a target's help for launches. `to_python.py` prints it.

An ATen call stays an `ir.Call`. Operands are those of such a call (literals, buffers, views, scalars, and index
expressions, which are all the size arithmetic) and the values defined here. The CPU's programs use no `RuntimeCall`,
so apart from ATen calls none of their statements needs Python.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from typing import Protocol, TypeAlias

from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir import index as ix
from firesteel.support.lines import MODULE_CALL_FILE, Stack
from firesteel.support.records import record

# Values


@record(slots=True)
class HostVariable:
    """A named object that is neither a buffer nor a scalar, or an attribute of one."""

    name: str
    attribute: str | None = None


@record(slots=True)
class Workspace:
    """Raw memory that a `WithWorkspace` provides. As an operand, it is its address."""

    name: str


@record(slots=True)
class ProgressAddress:
    """The address of the int64 in which a `Transaction` counts the steps that have run."""


@record(slots=True)
class RuntimeCall:
    """A call into a target's run-time library, as an operand or as a statement, which may bind its `result`."""

    function: Callable[..., object] | HostVariable
    args: Sequence[object] = ()
    kwargs: Mapping[str, object] = field(default_factory=dict)
    result: HostVariable | ir.Buffer | None = None


THREADS = ix.Symbol("threads")
UNDO_LOG = HostVariable("undo_log")  # defined by a `Transaction` that contains a `LogUndo`

# Statements


@record(slots=True)
class Allocate:
    buffer: ir.Buffer
    is_output: bool


@record(slots=True)
class Free:
    names: Sequence[str]  # of buffers


@record(slots=True)
class ReadThreadCount:
    """Defines `THREADS`."""


@record(slots=True)
class RunKernels:
    """Calls one of the target's entry points. If it `reports_failure`, a true result raises `KernelError`."""

    entry: str
    arguments: Sequence[object]
    reports_failure: bool = False
    stacks: Sequence[Stack] = ()


@record(slots=True)
class LogUndo:
    """Records kernels to run if a later statement of the transaction raises."""

    undo: RunKernels


@record(slots=True)
class CountStep:
    """Adds one to the transaction's progress. Kernels are counted by their executor."""


@record(slots=True)
class WithContext:
    context: RuntimeCall
    body: Sequence[HostStatement]


@record(slots=True)
class WithWorkspace:
    workspace: Workspace
    size: ix.Index  # in bytes
    body: Sequence[HostStatement]


@record(slots=True)
class For:
    index: ix.Symbol
    count: ix.Index
    body: Sequence[HostStatement]


@record(slots=True)
class While:
    """Runs `test`, and then `body` and itself again if `predicate` holds."""

    test: Sequence[HostStatement]
    predicate: ir.Buffer
    body: Sequence[HostStatement]


@record(slots=True)
class If:
    predicate: ir.Buffer | ir.Scalar
    body: Sequence[HostStatement]
    otherwise: Sequence[HostStatement]


@record(slots=True)
class Transaction:
    """Runs `body` and bumps the versions of `written`. If that raises, it runs the logged undos, the latest first.

    Once its progress exceeds `undoable_until`, an input is written for good, and an error forbids running again.
    """

    body: Sequence[HostStatement]
    written: Sequence[ir.Buffer]
    counts_progress: bool = False
    undoable_until: int | None = None


HostStatement: TypeAlias = (
    Allocate | Free | ir.Call | RuntimeCall | ReadThreadCount | RunKernels | LogUndo | CountStep
    | WithContext | WithWorkspace | For | While | If | Transaction
)  # fmt: skip


@record
class HostProgram:
    inputs: Sequence[ir.Buffer | ir.Scalar | None]  # None: not used
    body: Sequence[HostStatement]
    outputs: tuple[object, ...]
    title: str | None  # the name of a call in torch's profiler, if it computes anything


# Building

NativeStep: TypeAlias = ir.Launch | ir.Contract | ir.Commit | ir.Region
BuildBlock: TypeAlias = Callable[[Sequence[ir.ProgramStep]], list[HostStatement]]
OWNED = (ir.Storage.FRESH, ir.Storage.RESULT)  # tensors that the host program allocates, or gets from ATen


class Launches(Protocol):
    """A target's part of a host program. It is asked in program order, and to `enclose` last."""

    def is_native(self, region: ir.Region) -> bool:
        """Whether a region can be one step of a run. Otherwise the host runs its control flow."""

    def launch(self, steps: Sequence[NativeStep]) -> list[HostStatement]:
        """Give the statements for a run: all the steps between two ATen calls."""

    def call(self, call: ir.Call) -> list[HostStatement]:
        """Give an ATen call, with whatever keeps it in order with the kernels."""

    def region(self, region: ir.Region, build: BuildBlock) -> list[HostStatement]:
        """Give `control_flow(region, build)`, with whatever keeps it in order with the kernels."""

    def enclose(self, body: list[HostStatement]) -> list[HostStatement]:
        """Put `body` in a `Transaction`, inside what the launches need for the whole call, such as the arena."""


def build_host_program(program: ir.Program, launches: Launches) -> HostProgram:
    outputs = _owned(analysis.buffers_in(program.outputs))
    mentions = functools.cache(lambda: Counter(buffer.name for buffer in _buffers_of(program.steps)))
    allocated: set[str] = set()

    def allocations(buffers: Iterable[ir.Buffer]) -> list[HostStatement]:
        new = [each for each in buffers if each.storage is ir.Storage.FRESH and each.name not in allocated]
        allocated.update(each.name for each in new)
        return [Allocate(each, is_output=each.name in outputs) for each in new]

    def used_by(unit: ir.ProgramStep | list[NativeStep]) -> dict[str, ir.Buffer]:
        """The tensors that must exist around a run, a call or a region. A block sees to those that are local to it."""
        if isinstance(unit, list):
            return _owned(_buffers_of(unit))
        counts = [Counter(each.name for each in _buffers_of(block)) for block in analysis.blocks(unit)]
        local = {name for each in counts for name in each if each[name] == mentions()[name]} - outputs.keys()
        return _owned(each for each in _buffers_of([unit]) if each.name not in local)

    def build(steps: Sequence[ir.ProgramStep], outer: Collection[str]) -> list[HostStatement]:
        units = list(_runs_and_others(steps, launches))
        used = list(map(used_by, units))
        last_use = {name: position for position, buffers in enumerate(used) for name in buffers}
        body: list[HostStatement] = []
        for position, (unit, buffers) in enumerate(zip(units, used)):
            body += allocations(buffers.values())
            if isinstance(unit, list):
                body += launches.launch(unit)
            elif isinstance(unit, ir.Call):
                body += launches.call(unit)
            else:
                body += launches.region(unit, functools.partial(build, outer=buffers))
            dead = [name for name in buffers if last_use[name] == position and name not in outer]
            if dead and position < len(units) - 1:
                body.append(Free(dead))
        return body

    body = build(program.steps, outputs) + allocations(outputs.values())
    title = _title(program) if program.steps else None
    return HostProgram(program.inputs, launches.enclose(body), tuple(program.outputs), title)


def control_flow(region: ir.Region, build: BuildBlock) -> HostStatement:
    match region:
        case ir.Loop(index, count, body):
            return For(index, count, build(body))
        case ir.WhileLoop(test, predicate, body):
            return While(build(test), predicate, build(body))
    return If(region.predicate, build(region.if_true), build(region.if_false))


def in_program_names(launch: ir.Launch, index: ix.Index) -> ix.Index:
    """Rewrite an expression in a kernel's own scalars to use the program's."""
    names = {scalar.name: name for scalar, name in zip(launch.kernel.scalars, launch.scalars)}
    return ix.substitute(index, {each: ix.Symbol(names[each.name], low=each.low) for each in ix.symbols_of(index)})


def _runs_and_others(
    steps: Sequence[ir.ProgramStep], launches: Launches
) -> Iterator[ir.Call | ir.Region | list[NativeStep]]:
    """Group the steps between those of the host into runs. A `Commit` stays only where the flag may be set."""
    run: list[NativeStep] = []
    for step in steps:
        if isinstance(step, ir.Call) or (isinstance(step, ir.Region) and not launches.is_native(step)):
            if run:
                yield run
            yield step
            run = []
        elif not isinstance(step, ir.Commit) or any(map(analysis.may_fail, run)):
            run.append(step)
    if run:
        yield run


def _buffers_of(steps: Sequence[ir.ProgramStep]) -> list[ir.Buffer]:
    undos = [step.undo for step in steps if isinstance(step, ir.Launch) and step.undo]
    return [buffer for step in (*steps, *undos) for buffer in analysis.reads(step) + analysis.writes(step)]


def _owned(buffers: Iterable[ir.Buffer]) -> dict[str, ir.Buffer]:
    return {buffer.name: buffer for buffer in buffers if buffer.storage in OWNED}


def _title(program: ir.Program) -> str:
    """Name the program after the user's outermost line at its first step."""
    stacks = (
        stack for step in analysis.walk(program.steps) if not isinstance(step, ir.Commit) for stack in step.stacks
    )
    lines = next(filter(None, stacks), ())
    line = next((line for line in lines if not line.file.endswith(MODULE_CALL_FILE)), None)
    return "firesteel graph" if line is None else f"firesteel graph: {line}"
