"""The host IR: the code around the kernels, which allocates memory, calls ATen, launches kernels and undoes writes.

`build.py` makes a `HostProgram` from a loop program, with a target's help for launches. `to_python.py` prints it.

Operands are those of `ir.Call` (literals, buffers, views, scalars, and index expressions, which are all the size
arithmetic) and the values defined here. The CPU's programs use no `RuntimeCall`, so apart from `CallOperator` none of
their statements needs Python.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.support.lines import Stack

# Values


@dataclass(frozen=True, slots=True)
class HostVariable:
    """A named object that is neither a buffer nor a scalar, or an attribute of one."""

    name: str
    attribute: str | None = None


@dataclass(frozen=True, slots=True)
class Workspace:
    """Raw memory that a `WithWorkspace` provides. As an operand, it is its address."""

    name: str


@dataclass(frozen=True, slots=True)
class ProgressAddress:
    """The address of the int64 in which a `Transaction` counts the steps that have run."""


@dataclass(frozen=True, slots=True)
class RuntimeCall:
    """A call into a target's run-time library."""

    function: Callable[..., object] | HostVariable
    args: Sequence[object] = ()
    kwargs: Mapping[str, object] = field(default_factory=dict)


THREADS = ix.Symbol("threads")  # defined by `ReadThreadCount`
UNDO_LOG = HostVariable("undo_log")  # defined by a `Transaction` that contains a `LogUndo`

# Statements


@dataclass(frozen=True, slots=True)
class Allocate:
    buffer: ir.Buffer
    is_output: bool


@dataclass(frozen=True, slots=True)
class Free:
    names: Sequence[str]  # of buffers


@dataclass(frozen=True, slots=True)
class CallOperator:
    """Calls the target and binds the results. `ReadSize` and `Conform` do the rest of what `ir.Call` means."""

    call: ir.Call


@dataclass(frozen=True, slots=True)
class ReadSize:
    """Binds a scalar to a size that data has decided."""

    name: str
    buffer: ir.Buffer
    axis: int


@dataclass(frozen=True, slots=True)
class Conform:
    """Checks the dtype and sizes of an operator's result, and copies it if it lacks the buffer's strides."""

    buffer: ir.Buffer


@dataclass(frozen=True, slots=True)
class ReadThreadCount:
    pass


@dataclass(frozen=True, slots=True)
class RunKernels:
    """Calls one of the target's entry points. If it `reports_failure`, a true result raises `KernelError`."""

    entry: str
    arguments: Sequence[object]
    reports_failure: bool = False
    stacks: Sequence[Stack] = ()


@dataclass(frozen=True, slots=True)
class LogUndo:
    """Records kernels to run if a later statement of the transaction raises."""

    undo: RunKernels


@dataclass(frozen=True, slots=True)
class CountStep:
    """Adds one to the transaction's progress. Kernels are counted by their executor."""


@dataclass(frozen=True, slots=True)
class Evaluate:
    call: RuntimeCall
    result: HostVariable | ir.Buffer | None = None


@dataclass(frozen=True, slots=True)
class WithContext:
    context: RuntimeCall
    body: Sequence[HostStatement]


@dataclass(frozen=True, slots=True)
class WithWorkspace:
    workspace: Workspace
    size: ix.Index  # in bytes
    body: Sequence[HostStatement]


@dataclass(frozen=True, slots=True)
class Transaction:
    """Runs `body` and bumps the versions of `written`. If that raises, it runs the logged undos, the latest first.

    Once its progress exceeds `undoable_until`, an input is written for good, and an error forbids running again.
    """

    body: Sequence[HostStatement]
    written: Sequence[ir.Buffer]
    counts_progress: bool = False
    undoable_until: int | None = None


HostStatement: TypeAlias = (
    Allocate | Free | CallOperator | ReadSize | Conform | ReadThreadCount | RunKernels | LogUndo | CountStep | Evaluate
    | WithContext | WithWorkspace | Transaction
)  # fmt: skip


@dataclass(frozen=True)
class HostProgram:
    inputs: Sequence[ir.Buffer | ir.Scalar | None]  # None: not used
    body: Sequence[HostStatement]
    outputs: tuple[object, ...]
    title: str | None  # the name of a call in torch's profiler, if it computes anything


def walk(body: Sequence[HostStatement]) -> Iterator[HostStatement]:
    """Yield each statement in order, and after a compound one its own."""
    for statement in body:
        yield statement
        if isinstance(statement, WithContext | WithWorkspace | Transaction):
            yield from walk(statement.body)
