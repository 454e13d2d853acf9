"""Makes a call on small, real jagged tensors, since eager takes far fewer calls on those than on their values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.capture.interpreter.exits import WillRaise
from firesteel.capture.interpreter.tracer import Keywords
from firesteel.capture.interpreter.values import Concrete, Symbolic, Value
from firesteel.capture.tensors.jagged.values import RaggedSize, is_jagged, parts_of, refuse
from firesteel.capture.tensors.recording.op_arguments import fake_of, with_stand_ins
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.process.quiet import quiet
from firesteel.support.interrupts import synchronous
from firesteel.support.strides import span
from firesteel.support.trees import leaves
from firesteel.torch_api import jagged
from firesteel.torch_api.symbolic import hint_of
from firesteel.torch_api.tracing import function_modes_hidden

LENGTH = 2  # of each sequence, and of a size that depends on data


def _or_guess(number: Any) -> Any:
    return LENGTH if (known := hint_of(number)) is None else known


def confirm(tracer: TorchTracer, function: Any, args: Sequence[Value], kwargs: Keywords, result: Value) -> None:
    """Exit unless eager takes the call, and gives tensors of the kinds that `result` has."""
    stand_ins = _StandIns(tracer)
    with function_modes_hidden(), torch.no_grad(), quiet():
        positional, named = list(map(stand_ins.of, args)), {name: stand_ins.of(each) for name, each in kwargs.items()}
        expected = stand_ins.of(result)
        try:
            found = function(*positional, **named)
        except synchronous(Exception) as error:
            raise WillRaise(f"`{function.__name__}` of a jagged tensor fails: {error}") from None
        if _kinds(found) != _kinds(expected):
            refuse(f"`{function.__name__}` of a jagged tensor gives an unusual result")


def _kinds(result: Any) -> list[Any]:
    return [(each.dim(), each.dtype, each.is_nested and jagged.ragged_axis(each)) for each in leaves(result, Tensor)]


class _StandIns:
    def __init__(self, tracer: TorchTracer) -> None:
        self.tracer = tracer
        self.offsets: dict[Value, Tensor] = {}

    def of(self, value: Value) -> Any:
        return with_stand_ins(self.tracer, self._leaf, value)

    def _leaf(self, value: Value) -> Any:
        tracer, cls = self.tracer, self.tracer.env.type_of(value)
        if is_jagged(tracer, value):
            parts = parts_of(tracer, value)
            fake, offsets = fake_of(tracer, parts.values), self._offsets(parts.offsets)
            sizes = [*map(_or_guess, fake.shape)]
            has_gaps = span(sizes, [*map(_or_guess, fake.stride())]) > math.prod(sizes)
            sizes[parts.axis - 1] = LENGTH * (len(offsets) - 1)
            order = sorted(range(len(sizes)), key=lambda axis: -_or_guess(fake.stride(axis)))
            width = sizes[order[-1]]
            sizes[order[-1]] += has_gaps  # which decide whether eager has a kernel
            whole = torch.empty_permuted(sizes, order, dtype=fake.dtype, device=fake.device).zero_()
            values = whole.narrow(order[-1], 0, width)
            return jagged.new_jagged(values, offsets, parts.axis, (LENGTH, LENGTH))
        if issubclass(cls, Tensor):
            fake = fake_of(tracer, value)
            return torch.zeros(list(map(_or_guess, fake.shape)), dtype=fake.dtype, device=fake.device)
        if cls is RaggedSize:
            return jagged.ragged_size(self._offsets(value.fields["offsets"]))
        if type(value) is Symbolic:
            return cls(_or_guess(value.example))  # type: ignore[call-arg]
        return value.obj if isinstance(value, Concrete) else refuse(f"a {cls.__name__} meets a jagged tensor")

    def _offsets(self, value: Value) -> Tensor:
        if (value := self.tracer.env.canonical(value)) not in self.offsets:
            fake = fake_of(self.tracer, value)
            self.offsets[value] = torch.arange(_or_guess(fake.shape[0]), dtype=fake.dtype, device=fake.device) * LENGTH
        return self.offsets[value]
