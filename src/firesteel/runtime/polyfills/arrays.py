"""What segments call for NumPy code. Only a program that has imported NumPy gets here."""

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


def array_over(tensor: torch.Tensor) -> Any:
    """Like `numpy()`, but with a buffer as the base, without which NumPy refuses to set the flag `writeable`."""
    array, as_array = tensor.numpy(), sys.modules["numpy"].asarray
    if array.flags.c_contiguous:
        return as_array(array.data) if array.size else array
    order = sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True)
    dense = array.transpose(order)
    return as_array(dense.data).transpose([*map(order.index, range(array.ndim))]) if dense.flags.c_contiguous else array


@functools.cache
def _raising(errors: tuple[str, ...]) -> contextvars.Context:
    context = contextvars.Context()
    context.run(sys.modules["numpy"].seterr, all="ignore", **dict.fromkeys(errors, "raise"))
    return context


def strictly(errors: tuple[str, ...], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call NumPy such that these floating-point errors raise. The guard then fails, and the user's own line reports."""
    return _raising(errors).copy().run(function, *args, **kwargs)
