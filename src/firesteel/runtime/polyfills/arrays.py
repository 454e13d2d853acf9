"""What guards call for NumPy code. Only a program that has imported NumPy gets here."""

import contextvars
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch


def error_state() -> tuple[str, ...]:
    """Return the modes for division by zero, overflow, underflow and invalid operations."""
    return tuple(sys.modules["numpy"].geterr().values())


def reversed_axes(array: Any) -> tuple[int, ...]:
    return tuple(axis for axis, stride in enumerate(array.strides) if stride < 0)


def tensor_over(array: Any) -> torch.Tensor:
    """Share the memory of an array that `from_numpy` refuses or warns of. Its reversed axes come out forwards."""
    numpy = sys.modules["numpy"]
    forwards = numpy.flip(array, reversed_axes(array)) if array.ndim else array
    interface = forwards.__array_interface__
    interface["data"] = interface["data"][0], False
    return torch.from_numpy(numpy.asarray(types.SimpleNamespace(__array_interface__=interface, owner=forwards)))


@functools.cache
def _raising(errors: tuple[str, ...]) -> contextvars.Context:
    context = contextvars.Context()
    context.run(sys.modules["numpy"].seterr, all="ignore", **dict.fromkeys(errors, "raise"))
    return context


def strictly(errors: tuple[str, ...], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call NumPy such that these floating-point errors raise. The guard then fails, and the user's own line reports."""
    return _raising(errors).copy().run(function, *args, **kwargs)
