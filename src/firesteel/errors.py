"""The errors and warnings that firesteel itself raises. A user's own errors pass through unchanged."""

from __future__ import annotations

import os
import warnings


class FiresteelError(Exception):
    """The base of every error that firesteel raises."""


class GraphBreakError(FiresteelError):
    """Under `fullgraph=True`, the program did something that one graph cannot hold."""


class RecompileLimitError(FiresteelError):
    """Under `fullgraph=True`, a function needed more variants than `recompile_limit` allows."""


class MismatchError(FiresteelError):
    """Compiled code gave another result than the captured graph."""


class CompilerError(FiresteelError):
    """A fault in the compiler itself."""


class OptionError(FiresteelError, ValueError):
    """An argument of `compile`, or a setting, has a value that is not valid."""


class SizeRangeError(FiresteelError, ValueError):
    """A size lies outside the range that `mark_dynamic` gave its dimension."""


class FiresteelWarning(UserWarning):
    """Some code runs eagerly that was meant to be compiled."""


def environment_flag(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false", "no", "off")


def report_fault(error: FiresteelError) -> None:
    """Raise `error` under FIRESTEEL_STRICT=1. Otherwise warn, and the caller goes on eagerly."""
    if environment_flag("FIRESTEEL_STRICT"):
        raise error
    warnings.warn(f"{error}\nThis code runs eagerly instead.", FiresteelWarning, stacklevel=2)
