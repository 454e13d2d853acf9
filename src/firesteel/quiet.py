"""Hides the warnings of operators while they run for the compiler's sake, on fakes or for a second time."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from firesteel.errors import FiresteelWarning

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
def quiet() -> Iterator[None]:
    """`catch_warnings` would silence other threads too, and make Python forget which warnings it has shown."""
    filters, token = _filters(), _is_quiet.set(True)
    filters.insert(0, _FILTER)
    try:
        yield
    finally:
        _is_quiet.reset(token)
        with contextlib.suppress(ValueError):  # the filters were reset meanwhile
            filters.remove(_FILTER)
