"""Fakes the user's frames, which exist only as data between segments.

What CPython runs at a break is called from a frame with the user's file, name, line and globals, so that warnings,
logging and tracebacks name the user's line as they would have.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, TracebackType
from typing import Any

from firesteel.support.lines import is_own

_PARAMETERS = (".function", ".args", ".kwargs")  # no user's frame has such names
_EIGHT_UNITS_OF_THE_SAME_LINE = bytes([0x80 | 13 << 3 | 7, 0])  # in a line table; without columns, so no carets


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


@functools.lru_cache(maxsize=4096)
def _code(file: str, name: str, line: int) -> CodeType:
    table = _EIGHT_UNITS_OF_THE_SAME_LINE * (len(_call.__code__.co_code) // 16 + 1)
    place = {"co_filename": file, "co_name": name, "co_qualname": name, "co_firstlineno": line}
    return _call.__code__.replace(co_varnames=_PARAMETERS, co_linetable=table, **place)  # type: ignore[arg-type]


def fake_caller(function: FunctionType, line: int) -> Callable[..., Any]:
    """Make a `call(function, args, kwargs)` whose frame looks like that of `function` at `line`."""
    code = function.__code__
    return FunctionType(_code(code.co_filename, code.co_name, line), function.__globals__)


def add_to_traceback(error: BaseException, function: FunctionType, line: int) -> None:
    if not is_own(function.__code__):
        frame = fake_caller(function, line)(sys._getframe, (), {})
        error.__traceback__ = TracebackType(error.__traceback__, frame, frame.f_lasti, line)
        del error, frame  # that frame leads back to this one, which would close a cycle


def hide_own_frames(error: BaseException) -> None:
    """Drop our own frames and the fake ones from the outer end of a traceback."""
    entry = error.__traceback__
    while entry and (is_own(entry.tb_frame.f_code) or entry.tb_frame.f_code.co_varnames == _PARAMETERS):
        entry = entry.tb_next
    error.__traceback__ = entry


def call_while_handling(handled: BaseException, function: Callable[..., Any], *args: Any) -> Any:
    """Call as from inside the `except` block of `handled`."""
    traceback, context = handled.__traceback__, handled.__context__
    try:
        raise handled
    except BaseException:
        handled.__traceback__, handled.__context__ = traceback, context
        return function(*args)
