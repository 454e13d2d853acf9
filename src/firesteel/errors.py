"""The errors and warnings that firesteel itself raises. A user's own errors pass through unchanged."""

from __future__ import annotations

import os
import sys
import traceback
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from firesteel.support.lines import is_own

listeners: list[list[str]] = []  # each gains the text of every warning


class FiresteelError(Exception):
    """The base of every error that firesteel raises."""


class GraphBreakError(FiresteelError):
    """Under `fullgraph=True`, the program did something that one graph cannot hold."""


class RecompileLimitError(FiresteelError):
    """Under `fullgraph=True`, a function needed more variants than `recompile_limit` allows."""


class RecompileRefusedError(RecompileLimitError, RuntimeError):
    """Under the stance "fail_on_recompile", a call needed compiling. torch raises a RuntimeError there."""


class MismatchError(FiresteelError):
    """Compiled code gave another result than eager PyTorch."""


class CompilerError(FiresteelError):
    """A fault in the compiler itself."""

    def caused_by(self, error: BaseException) -> CompilerError:
        self.__cause__ = error
        return self


class ExportError(FiresteelError):
    """A model cannot be exported, or not to that folder. The message lists every cause."""


class UnsupportedPlatformError(CompilerError):
    """Native code cannot run on this system or processor."""


class OptionError(FiresteelError, ValueError):
    """An argument of `compile`, or a setting, has a value that is not valid."""


class SizeRangeError(FiresteelError, ValueError):
    """A size lies outside the range that `mark_dynamic` gave its dimension."""


class FiresteelWarning(UserWarning):
    """Some code runs eagerly that was meant to be compiled."""


class AbsentCaller(NamedTuple):
    """The call that the background is working for, which has long returned."""

    file: str
    line: int
    scope: dict[str, Any]
    keep: Callable[[BaseException], None]  # takes an error that the call would have raised


absent_caller: ContextVar[AbsentCaller | None] = ContextVar("firesteel_absent_caller", default=None)


def is_fault(error: Exception) -> bool:
    """Tell whether an error from compiling is the compiler's fault, and not one that it raises for the user."""
    return isinstance(error, CompilerError) or not isinstance(error, (FiresteelError, FiresteelWarning))


def environment_flag(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false", "no", "off")


def report_fault(error: FiresteelError, remedy: str = "This code runs eagerly instead.") -> None:
    """Raise `error` under FIRESTEEL_STRICT=1. Otherwise warn, and the caller goes on as `remedy` says."""
    if caller := absent_caller.get():
        caller.keep(error)
    elif environment_flag("FIRESTEEL_STRICT"):
        raise error
    text = f"{error}\n{remedy}"
    if error.__cause__ is not None and environment_flag("FIRESTEEL_VERBOSE"):
        text += "\n" + "".join(traceback.format_exception(error.__cause__))
    elif error.__cause__ is not None:
        text += " FIRESTEEL_VERBOSE=1 shows where the compiler failed."
    warn(text)


def warn(text: str) -> None:
    """Warn from the user's line."""
    for texts in listeners:
        texts.append(text)
    file, line, scope = caller[:3] if (caller := absent_caller.get()) else users_line()
    registry = scope.setdefault("__warningregistry__", {})
    try:
        warnings.warn_explicit(text, FiresteelWarning, file, line, scope.get("__name__", "<string>"), registry)
    except FiresteelWarning as error:  # a filter has made it one
        if caller is None:
            raise
        caller.keep(error)


def users_line() -> tuple[str, int, dict[str, Any]]:
    """Return the file, line and globals of the innermost frame that is neither ours nor torch's."""
    frame = sys._getframe()
    while frame.f_back and (
        is_own(frame.f_code)
        or frame.f_code.co_filename.startswith("<firesteel")
        or frame.f_globals.get("__name__", "").startswith("torch.")
    ):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, frame.f_globals


def drop_own_frames(error: FiresteelError) -> None:
    """Drop our frames from an error, just before a bare `raise` to the user. Its message holds the user's stack.

    A CompilerError keeps its cause: it is raised only to those who ask to see the compiler's faults.
    """
    if not environment_flag("FIRESTEEL_VERBOSE"):
        error.__traceback__ = None
        error.__suppress_context__ = True
