"""Tells interrupts from errors.

An interrupt is an exception that arrives from outside the code that it stops: from a signal handler, or from another
thread by `PyThreadState_SetAsyncExc`. It can be of any class, and says nothing about that code. So a handler that
means "this went wrong" is written `except synchronous(RuntimeError):`, and lets interrupts pass.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps each result in an enum, at 50 times the cost
import functools
import inspect
import itertools
import opcode
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, MethodType, TracebackType
from typing import TypeVar

Error = TypeVar("Error", bound=BaseException)

_RAISING = (opcode.opmap["RAISE_VARARGS"], opcode.opmap["RERAISE"])
_RAISED_BARE = (MemoryError, StopIteration, StopAsyncIteration, GeneratorExit)  # by C code, with no message
_SIGNALS = tuple(_signal.valid_signals())

_watches: dict[object, weakref.ref[object]] = {}


def synchronous(*kinds: type[Error]) -> tuple[type[Error], ...]:
    """For an `except` clause: matches these kinds, unless the exception is an interrupt or was caused by one."""
    error = sys.exception()
    return kinds if isinstance(error, kinds) and interrupt_behind(error) is None else ()


class suppress:
    """As `contextlib.suppress`, but lets interrupts pass."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, self._kinds) and interrupt_behind(error) is None


def when_freed(obj: object, function: Callable[..., object], *args: object) -> None:
    """As `weakref.finalize` for a builtin `function`. It runs no Python, in which CPython would drop an interrupt."""
    key = object()
    both = zip(itertools.starmap(function, [args]), map(_watches.pop, [key]))
    _watches[key] = weakref.ref(obj, functools.partial(next, both))


def interrupt_behind(error: BaseException) -> BaseException | None:
    """Return the error if it is an interrupt, or the interrupt that a library caught and raised this error for."""
    seen = set()
    while id(error) not in seen:
        seen.add(id(error))
        entries = _entries(error.__traceback__)
        if isinstance(error, KeyboardInterrupt) or _left_a_handler(entries) or _was_thrown_in(error, entries):
            return error
        earlier = error.__cause__ or error.__context__
        if earlier is None or earlier.__traceback__ is None:
            break
        if not any(entry.tb_frame is earlier.__traceback__.tb_frame for entry in entries):
            break  # a caller caught that one, and has called us from its `except` block
        error = earlier
    return None


def unless_interrupted(error: Error) -> Error:
    """Return the error, or raise the interrupt behind it."""
    if (interrupt := interrupt_behind(error)) is None:
        return error
    try:
        raise interrupt
    finally:
        del error, interrupt  # or they and this frame would keep each other, and a request's tensors, alive


def signal_handlers() -> dict[int, object]:
    """Return the handlers that Python calls, by signal number."""
    return {number: handler for number in _SIGNALS if callable(handler := _signal.getsignal(number))}


def _entries(entry: TracebackType | None) -> list[TracebackType]:
    entries = []
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _left_a_handler(entries: list[TracebackType]) -> bool:
    """Tell whether a traceback passes through a signal handler, known by being installed or by its arguments."""
    frames = [entry.tb_frame for entry in entries[1:]]  # the first has caught it, and may itself run in a handler
    installed = set(map(_code_of, signal_handlers().values())) if frames else set()
    return any(frame.f_code in installed or _is_given_its_caller(frame) for frame in frames)


def _code_of(handler: object) -> CodeType | None:
    if isinstance(handler, functools.partial):
        return _code_of(handler.func)
    if isinstance(handler, MethodType):
        return _code_of(handler.__func__)
    function = handler if isinstance(handler, FunctionType) else inspect.getattr_static(handler, "__call__", None)
    return function.__code__ if isinstance(function, FunctionType) else None


def _is_given_its_caller(frame: FrameType) -> bool:
    """Tell whether a frame's arguments hold its caller, as CPython gives a handler the frame that it stopped."""
    code, caller, values = frame.f_code, frame.f_back, frame.f_locals
    if caller is None or not code.co_flags & inspect.CO_OPTIMIZED:
        return False
    given = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        rest = values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        given += rest if type(rest) is tuple else ()
    return any(value is caller for value in given)


def _was_thrown_in(error: BaseException, entries: list[TracebackType]) -> bool:
    """Tell whether another thread sent the error. It can send only a class, so no `raise` or C code made it."""
    if not entries or isinstance(error, _RAISED_BARE):
        return False
    last = entries[-1]
    if last.tb_frame.f_code.co_code[last.tb_lasti] in _RAISING:
        return False
    make = type(error).__init__
    words_itself = isinstance(make, FunctionType) and make.__code__.co_argcount - len(make.__defaults__ or ()) <= 1
    return not error.args or words_itself
