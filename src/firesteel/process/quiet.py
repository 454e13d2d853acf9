"""Hides the warnings of operators while they run for the compiler's sake, on fakes or for a second time."""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from firesteel.errors import FiresteelWarning
from firesteel.support.interrupts import suppress

Value = TypeVar("Value")

_is_quiet = ContextVar("firesteel_is_quiet", default=False)


def _filters() -> Any:
    return getattr(warnings, "_get_filters", lambda: warnings.filters)()  # from 3.14 on, a context may have its own


def may_be_error(category: type) -> bool:
    """Tell whether some filter could turn a warning of this kind into an error."""
    return any(action == "error" and issubclass(category, matched) for action, _, matched, _, _ in _filters())


class _WhileQuiet(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _is_quiet.get() and not issubclass(category, FiresteelWarning) and not may_be_error(category)


class _Silenced(Warning, metaclass=_WhileQuiet):
    """A category that matches every warning, but only in a thread that is being quiet."""


@contextlib.contextmanager
def _filtering(entry: tuple[Any, ...], switch: ContextVar[Value], value: Value) -> Iterator[Value]:
    """Add a filter, and set its switch. `catch_warnings` would affect other threads, and forget what was shown."""
    filters = _filters()
    token = switch.set(value)
    try:
        filters.insert(0, entry)
        yield value
    finally:
        switch.reset(token)
        with suppress(ValueError):  # the filters were reset meanwhile
            filters.remove(entry)


def quiet(is_quiet: bool = True) -> contextlib.AbstractContextManager[object]:
    return _filtering(("ignore", None, _Silenced, None, 0), _is_quiet, is_quiet)


class CapturedWarning(NamedTuple):
    text: str
    category: type[Warning]
    module: str
    file: str
    line: int


_captured: ContextVar[list[CapturedWarning] | None] = ContextVar("firesteel_captured", default=None)
_asked = threading.local()  # what Python has shown the filter of one warning so far


class _Text:
    def match(self, text: str) -> bool:
        _asked.text = text
        return _captured.get() is not None


class _Module:
    def match(self, module: str) -> bool:
        _asked.module = module
        return True


class _WhileCapturing(type):
    def __subclasscheck__(cls, category: type[Warning]) -> bool:
        if (captured := _captured.get()) is None or issubclass(category, FiresteelWarning):
            return False
        frame, module = sys._getframe(), getattr(_asked, "module", "")
        while frame.f_back and frame.f_globals.get("__name__") != module:
            frame = frame.f_back
        captured.append(CapturedWarning(_asked.text, category, module, frame.f_code.co_filename, frame.f_lineno))
        return True


class _Captured(Warning, metaclass=_WhileCapturing):
    """A category that collects each warning. CPython asks a filter about the text and the module before this."""


_CAPTURING = ("ignore", _Text(), _Captured, _Module(), 0)


def capturing_warnings() -> contextlib.AbstractContextManager[list[CapturedWarning]]:
    """Collect this thread's warnings in place of giving them. A filter is the one hook that needs no patching."""
    return _filtering(_CAPTURING, _captured, [])  # type: ignore[arg-type]
