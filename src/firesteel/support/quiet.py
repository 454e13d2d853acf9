"""Hides the warnings of operators while they run for the compiler's sake, on fakes or for a second time."""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from firesteel.errors import FiresteelWarning
from firesteel.support.interrupts import suppress

_is_quiet = ContextVar("firesteel_is_quiet", default=False)


def _filters() -> Any:
    return getattr(warnings, "_get_filters", lambda: warnings.filters)()  # from 3.14 on, a context may have its own


def may_be_error(category: type) -> bool:
    """Whether some filter could turn a warning of this kind into an error."""
    return any(action == "error" and issubclass(category, matched) for action, _, matched, _, _ in _filters())


class _WhileQuiet(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _is_quiet.get() and not issubclass(category, FiresteelWarning) and not may_be_error(category)


class _Hidden(Warning, metaclass=_WhileQuiet):
    """Stands for any category, but only in a thread that is being quiet."""


_FILTER = ("ignore", None, _Hidden, None, 0)


@contextlib.contextmanager
def _filtering(entry: tuple[Any, ...]) -> Iterator[None]:
    """`catch_warnings` would silence other threads too, and make Python forget which warnings it has shown."""
    filters = _filters()
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # the filters were reset meanwhile
            filters.remove(entry)


@contextlib.contextmanager
def quiet(is_quiet: bool = True) -> Iterator[None]:
    token = _is_quiet.set(is_quiet)
    try:
        with _filtering(_FILTER):
            yield
    finally:
        _is_quiet.reset(token)


class CapturedWarning(NamedTuple):
    text: str
    category: type[Warning]
    module: str
    file: str
    line: int


_heard: ContextVar[list[CapturedWarning] | None] = ContextVar("firesteel_heard", default=None)
_asked = threading.local()  # what Python has shown the filter of one warning so far


class _Text:
    def match(self, text: str) -> bool:
        _asked.text = text
        return _heard.get() is not None


class _Module:
    def match(self, module: str) -> bool:
        _asked.module = module
        return True


class _WhileOverhearing(type):
    def __subclasscheck__(cls, category: type[Warning]) -> bool:
        if (heard := _heard.get()) is None or issubclass(category, FiresteelWarning):
            return False
        frame, module = sys._getframe(), getattr(_asked, "module", "")
        while frame.f_back and frame.f_globals.get("__name__") != module:
            frame = frame.f_back
        heard.append(CapturedWarning(_asked.text, category, module, frame.f_code.co_filename, frame.f_lineno))
        return True


class _Noted(Warning, metaclass=_WhileOverhearing):
    """CPython asks a filter about a warning's text, then its module, and its category last."""


_NOTING = ("ignore", _Text(), _Noted, _Module(), 0)


@contextlib.contextmanager
def capturing_warnings() -> Iterator[list[CapturedWarning]]:
    """Collect this thread's warnings in place of giving them. A filter is the one hook that needs no patching."""
    heard: list[CapturedWarning] = []
    token = _heard.set(heard)
    try:
        with _filtering(_NOTING):
            yield heard
    finally:
        _heard.reset(token)
