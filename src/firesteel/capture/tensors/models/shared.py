"""Building blocks that several models use."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from firesteel.capture.interpreter.exits import RunInCPython, WillRaise
from firesteel.capture.interpreter.frames import is_own
from firesteel.capture.interpreter.tracer import Outcome
from firesteel.capture.interpreter.values import Const, Value
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.support.interrupts import synchronous

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


def run_in_cpython(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    """Model a function that must run on real objects, between two graphs."""
    raise RunInCPython


def as_written(tracer: TorchTracer, function: Any, /, *args: Value, **kwargs: Value) -> Outcome:
    """Trace a function's own code, bypassing its model."""
    return tracer.inline(tracer.env.known(function, tracer.env.refer_to(function), typed=True), *args, **kwargs)


@contextmanager
def errors_left_to_eager() -> Iterator[None]:
    """If torch refuses its arguments in here, have CPython make the call, so that the user's line raises."""
    try:
        yield
    except synchronous(TypeError, RuntimeError) as error:
        raise WillRaise(str(error)) from None


def fold(function: Callable[..., Any], tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    """Model a pure function by calling it now, specialized on its arguments."""
    positional = [tracer.constant(arg) for arg in args]
    named = {name: tracer.constant(arg) for name, arg in kwargs.items()}
    with errors_left_to_eager():
        return Const(function(*positional, **named))


def caller_is_in(tracer: TorchTracer, folder: str) -> bool:
    """Tell whether the code being traced lies in a folder of torch."""
    codes = (frame.listing.code for frame in reversed(tracer.frames))
    return next(code for code in codes if not is_own(code)).co_filename.startswith(_TORCH_FOLDER + folder)
