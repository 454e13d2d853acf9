"""Runs a call in NumPy on stand-ins, to learn its errors, and the types, layouts and aliasing of its results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy

from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, WillRaise
from firesteel.capture.interpreter.tracer import Keywords
from firesteel.capture.interpreter.values import Concrete, Symbolic, Value, is_plain
from firesteel.capture.tensors.arrays.values import (
    NUMPY_DTYPES,
    REVERSED,
    TENSOR,
    as_virtual,
    dtype_of,
    has_elements,
    is_scalar,
)
from firesteel.capture.tensors.recording.op_arguments import fake_of, with_stand_ins
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.process.quiet import capturing_warnings
from firesteel.support.interrupts import synchronous
from firesteel.support.strides import last_offset
from firesteel.torch_api.symbolic import hint_of

GUESS = 2  # for a size or a number that depends on data; a mask has so many true elements


class DryRun:
    """In `miniature`, each size is cut to 2."""

    def __init__(self, tracer: TorchTracer, *, miniature: bool) -> None:
        self.tracer = tracer
        self.miniature = miniature
        self.arrays: dict[Value, Any] = {}  # the stand-ins
        self.guesses = False  # so an error may be that of the stand-ins alone

    def run(self, function: Any, args: Sequence[Value], kwargs: Keywords) -> Any:
        positional = list(map(self.stand_in, args))
        named = {name: self.stand_in(value) for name, value in kwargs.items()}
        try:
            with numpy.errstate(all="ignore"), capturing_warnings() as warned:
                result = function(*positional, **named)
        except synchronous(Exception) as error:
            if self.guesses:
                raise GraphBreak("a NumPy call has sizes that depend on data") from None
            raise WillRaise(f"{type(error).__name__}: {error}") from None
        if warned:
            raise RunInCPython
        return result

    def has_shape(self, result: Any, sizes: Sequence[Any]) -> bool:
        """Tell whether the graph's sizes are those of a result, as far as this run can."""
        ours = [size if size is None or not self.miniature else min(size, 2) for size in map(hint_of, sizes)]
        theirs = [min(size, 2) if self.miniature else size for size in result.shape]
        return len(ours) == len(theirs) and (self.guesses or all(a in (None, b) for a, b in zip(ours, theirs)))

    def stand_in(self, value: Value) -> Any:
        return with_stand_ins(self.tracer, self._leaf, value)

    def _leaf(self, value: Value) -> Any:
        tracer, env = self.tracer, self.tracer.env
        cls = env.type_of(value)
        if has_elements(tracer, value):
            if (value := env.canonical(value)) not in self.arrays:
                fields = as_virtual(tracer, value).fields
                array = self._array_like(fake_of(tracer, fields[TENSOR]))
                if REVERSED in fields:  # so it is not contiguous, and NumPy copies it where it asks for that
                    array = numpy.flip(array, tracer.constant(fields[REVERSED]))
                self.arrays[value] = array[()] if is_scalar(tracer, value) else array
            return self.arrays[value]
        if type(value) is Symbolic and is_plain(cls):
            return cls(self._or_guess(value.example, 0 if cls is bool else 1))  # type: ignore[call-arg]
        if issubclass(cls, numpy.dtype):
            return dtype_of(tracer, value)
        if isinstance(value, Concrete) and (cls in (int, float) or issubclass(cls, numpy.number)):
            return value.obj  # the graph guards it, or takes it as an input
        if isinstance(value, Concrete) and (is_plain(cls) or cls is type):
            return env.constant(value)
        raise GraphBreak(f"NumPy is given a {cls.__name__}", "Convert it with `np.asarray`, or accept the split.")

    def _or_guess(self, number: Any, guess: int = GUESS) -> Any:
        self.guesses |= (known := hint_of(number)) is None
        return guess if known is None else known

    def _array_like(self, fake: Any) -> Any:
        dtype = NUMPY_DTYPES[fake.dtype]
        sizes = [min(size, 2) if self.miniature else size for size in map(self._or_guess, fake.shape)]
        strides = list(map(hint_of, fake.stride()))
        if self.miniature or None in strides or None in map(hint_of, fake.shape):
            strides = _dense(sizes, range(len(sizes), 0, -1) if None in strides else strides)
        else:
            fake.is_contiguous()  # which guards it, since NumPy may copy only where this is false
        length = 1 + last_offset(sizes, strides) if math.prod(sizes) else 1
        memory = (numpy.ones if self.miniature and dtype.kind == "f" else numpy.zeros)(length, dtype)
        array = numpy.ndarray(sizes, dtype, memory, strides=[stride * dtype.itemsize for stride in strides])
        if dtype.kind == "b":
            array.flat[:GUESS] = True
        return array


def _dense(sizes: Sequence[int], like: Sequence[int]) -> list[int]:
    """Return strides without gaps, in the order of `like`. Its zeros stay."""
    strides, step = [0] * len(sizes), 1
    for axis in sorted(range(len(sizes)), key=lambda axis: (like[axis], -axis)):
        if like[axis]:
            strides[axis], step = step, step * max(sizes[axis], 1)
    return strides


def order_of(array: Any) -> tuple[int, ...]:
    """Return an array's axes, outermost first."""
    axes = range(array.ndim)
    return tuple(axes if array.flags.c_contiguous else sorted(axes, key=lambda axis: -abs(array.strides[axis])))
