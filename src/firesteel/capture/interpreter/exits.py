"""Side exits, and the other ways in which tracing an instruction can end early."""

from typing import NoReturn

from firesteel.capture.interpreter.values import Const, Value, Virtual, new_tuple
from firesteel.support.lines import Stack


class SideExit(Exception):
    """The segment ends before this instruction, and CPython runs it. Effects traced so far in it are undone."""

    reason = hint = ""
    stack: Stack = ()
    finishes = False  # CPython runs the rest of the innermost frame, not just one operation


class Split(SideExit):
    """The next segment starts here, and CPython runs nothing: at a rolled loop's header, or as a finalizer is due."""


class RunInCPython(SideExit):
    """The operation must run exactly once, on real objects. Nothing is lost by that, so it is not a graph break."""


class NoAddressYet(RunInCPython):
    """The operation needs the address of a virtual object."""


class WillRaise(RunInCPython):
    """The operation fails on these operands. CPython runs it, so that the error is eager's own."""

    def __init__(self, reason: str = "an operation that fails") -> None:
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


def new_error(cls: type[BaseException], *args: Value | str) -> Virtual:
    return Virtual(cls, args=new_tuple(Const(arg) if isinstance(arg, str) else arg for arg in args))


def throw(cls: type[BaseException], *args: Value | str) -> NoReturn:
    """Raise an error inside the traced program, whose own handlers may catch it."""
    raise Raised(new_error(cls, *args))
