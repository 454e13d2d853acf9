"""Side exits, the other ways in which tracing an instruction can end early, and the state that survives a retrace."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn

import torch

from firesteel.capture.interpreter.values import Const, Value, Virtual, new_tuple
from firesteel.guards.sources import Source
from firesteel.options import Options
from firesteel.runtime.history import History
from firesteel.runtime.segment import Segment
from firesteel.support.lines import Stack


class SideExit(Exception):
    """The segment ends before this instruction, and CPython runs it. Effects traced so far in it are undone."""

    reason = hint = ""
    stack: Stack = ()
    finishes = False  # CPython runs the rest of the innermost frame, not just one operation


class Split(SideExit):
    """The next segment starts here, and CPython runs nothing: at a long loop's header, or as a finalizer is due."""


class RunInCPython(SideExit):
    """The operation must run exactly once, on real objects. Nothing is lost by that, so it is not a graph break."""


class NoAddressYet(RunInCPython):
    """The operation needs the address of a virtual object."""


class WillRaise(RunInCPython):
    """The operation fails on these operands. CPython runs it, so that the error is eager's own."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class GraphBreak(SideExit):
    """The operation cannot be part of a graph."""

    def __init__(self, reason: str, hint: str = "Move it out of the compiled function, or accept the split.") -> None:
        super().__init__(reason)
        self.reason, self.hint = reason, hint


class NotPlain(GraphBreak):
    """An operand is neither a plain value nor a built-in container of plain values."""


class SkipFrame(GraphBreak):
    """CPython runs the rest of the innermost frame."""

    finishes = True


class RunEagerly(SkipFrame):
    """Nothing of this segment is compiled: under the guards gathered so far, CPython runs all its frames."""


class Restart(Exception):
    """Trace again from the start. Whoever raises this has noted in the RetraceState what to do differently."""


class Rewind(Restart):
    """An earlier step turns out not to be exact. The segment ends before that step, and CPython runs it."""

    def __init__(self, step: int) -> None:
        self.step = step


class Raised(Exception):
    """The traced program raised `error`."""

    def __init__(self, error: Value) -> None:
        self.error = error


@contextmanager
def left_to_cpython(failure: type[Exception]) -> Iterator[None]:
    """Have CPython run the whole operation if tracing this part of it fails so."""
    try:
        yield
    except failure:
        raise RunInCPython from None


def new_error(cls: type[BaseException], *args: Value | str) -> Virtual:
    return Virtual(cls, args=new_tuple(Const(arg) if isinstance(arg, str) else arg for arg in args))


def throw(cls: type[BaseException], *args: Value | str) -> NoReturn:
    """Raise an error inside the traced program, whose own handlers may catch it."""
    raise Raised(new_error(cls, *args))


# Tracing has no effects, so an attempt that goes wrong is simply redone.

LoopKey = tuple[str, int, int]  # a function's name and first line, and the index of the loop header


@dataclass
class RetraceState:
    """The settings of one segment's capture, and what each attempt has learned for the next."""

    options: Options
    history: History  # it belongs to the site
    split_loops: dict[LoopKey, SideExit]  # the exit at the header of each loop that is too long to unroll
    compiling: bool  # what `torch.compiler.is_compiling()` returns
    module: torch.nn.Module | None = None  # the one that the user compiled, if its parameters need their names
    variants: tuple[Segment, ...] = ()  # those that the site has already
    asked_compiling: bool = False
    stop: SideExit | None = None
    stop_step: int = -1  # the segment ends before this step

    finalizers: dict[Source, list[object]] = field(default_factory=dict)  # caches the search behind each object
    dropped_generators: set[CodeType] = field(default_factory=set)  # dropped inside a `try` or `with`
    used_classes: set[CodeType] = field(default_factory=set)  # class bodies that cannot be deferred
    refused_misses: set[int] = field(default_factory=set)  # steps whose `lru_cache` miss CPython runs
    refused_calls: set[tuple[object, Stack]] = field(default_factory=set)  # of `allow_in_graph` functions
    unstable_operators: set[tuple[object, Stack]] = field(default_factory=set)  # they would fix a changing size
    static_sources: set[str] = field(default_factory=set)  # inputs whose sizes some operator needs static
    python_sites: set[str] = field(default_factory=set)  # higher-order operators that cannot be one node
    unsummarized: set[type] = field(default_factory=set)  # modules whose replay went astray, so each call is traced
    escaping: set[Stack] = field(default_factory=set)  # calls whose results are confined to a graph, and outlive it
    differentiates: bool = False  # the graph calls autograd, so its fakes need their true histories
    loop_plans: dict[Any, Any] = field(default_factory=dict)  # see `rolling/planner.py`
    whole_unbinds: set[Stack] = field(default_factory=set)  # calls of `unbind` that must make all of their rows at once
    needs_real_modes: bool = False  # torch function modes outlive the segment, so they cannot be skipped
    needs_static_row: bool = False  # the call has one row, and code for several would not serve it
    needs_exact_fakes: bool = False  # memoized fake tensors have lost some aliasing

    def stop_before(self, step: int, stop: SideExit) -> None:
        stop.__traceback__ = stop.__context__ = None  # their frames hold the user's objects, in a cycle with this
        self.stop, self.stop_step = stop, step
        if self.compiling and not self.options.fullgraph:
            # Libraries trade thread-local state for shared state under the flag, which is sound only
            # if the whole call is one segment. Without it the program may take another path.
            self.compiling = False
            if self.asked_compiling:
                self.forget_stop()

    def forget_stop(self) -> None:
        self.stop, self.stop_step = None, -1

    def restart(self) -> NoReturn:
        """Start an attempt that takes other steps, and so must find its exit anew."""
        self.forget_stop()
        raise Restart from None
