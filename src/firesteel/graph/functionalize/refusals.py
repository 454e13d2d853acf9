"""Tells the errors by which torch refuses to record a graph from faults of the recorder."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeVar

from firesteel.graph.functionalize.functionalizer import Recorder
from firesteel.graph.nodes import UnsupportedError
from firesteel.support.interrupts import synchronous
from firesteel.support.lines import is_own
from firesteel.torch_api.autograd import refuses_history_of_view
from firesteel.torch_api.fakes import mode
from firesteel.torch_api.fakes.mode import is_limit_of_fakes

Function = TypeVar("Function", bound=Callable[..., Any])
_doors: set[CodeType] = set()


def calls_as_eager(function: Function) -> Function:
    """Mark a function that makes the very call that eager makes, so that an error straight out of it is eager's too."""
    _doors.add(function.__code__)
    return function


@contextlib.contextmanager
def refusals_as_unsupported(kind: type[Exception] = RuntimeError) -> Iterator[None]:
    """Fakes lack an operator, or eager's autograd would raise. Any other error is a fault, and passes through."""
    try:
        yield
    except synchronous(kind) as error:
        codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        if _is_eagers(codes) or is_limit_of_fakes(error) or refuses_history_of_view(error):
            raise UnsupportedError(str(error).partition("\n")[0]) from error
        raise


def _is_eagers(codes: list[CodeType]) -> bool:
    """Whether an error came straight out of such a function, or from the fake kernel of a call recorded as it came."""
    innermost = next(filter(is_own, reversed(codes)))
    return innermost in _doors or (innermost.co_filename == mode.__file__ and Recorder.compute.__code__ in codes)
