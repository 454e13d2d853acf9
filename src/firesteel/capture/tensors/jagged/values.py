"""A jagged tensor as the interpreter has it: its values, its offsets and its ragged axis."""

from __future__ import annotations

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from firesteel.capture.interpreter.attributes import ON_DEMAND
from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython
from firesteel.capture.interpreter.tracer import Tracer
from firesteel.capture.interpreter.values import Const, Known, Value, Virtual, new_tuple
from firesteel.capture.tensors.recording.op_arguments import fake_of
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.torch_api import jagged

FIELDS = VALUES, OFFSETS, AXIS, EXTREMES = "<values>", "<offsets>", "<axis>", "<extremes>"  # as `new_jagged` has them


class Jagged(NamedTuple):
    values: Value
    offsets: Value
    axis: int  # in the nested tensor, which has the batch ahead of the axes of its values
    extremes: Value


class RaggedSize:
    """The size of a ragged axis. It equals only that of the same offsets."""

    __slots__ = ()
    real_type = torch.SymInt


class _Made:
    def __init__(self) -> None:
        self.sizes: dict[Value, Virtual] = {}  # by their offsets
        self.parts: dict[Value, Jagged] = {}  # of the tensors from outside


def refuse(reason: str) -> NoReturn:
    raise GraphBreak(reason, "Do it on `values()`, or accept the split.")


def is_jagged(tracer: Tracer, value: Value) -> bool:
    return jagged.is_jagged_class(tracer.env.type_of(value))


def parts_of(tracer: TorchTracer, nested: Value) -> Jagged:
    if type(nested) is Virtual:
        values, offsets, axis, extremes = map(nested.fields.__getitem__, FIELDS)
        return Jagged(values, offsets, tracer.constant(axis), extremes)
    known, made = tracer.graph.known(nested), tracer.scratch(_Made).parts
    if known not in made:
        made[known] = _from_outside(tracer, known)
    return made[known]


def _from_outside(tracer: TorchTracer, nested: Known) -> Jagged:
    readers = jagged.ragged_axis, jagged.offsets_of, jagged.extremes_of
    axis, offsets, extremes = (tracer.compute(read(nested.obj), read, nested) for read in readers)
    if tracer.env.is_object(axis, None):
        refuse("an operation on a jagged tensor that has holes")
    values = tracer.compute(jagged.values_of(nested.obj), jagged.values_of, nested)
    tracer.graph.read_only.append(fake_of(tracer, values))  # a write would not count in the nested tensor's version
    return Jagged(values, offsets, tracer.constant(axis), extremes)


def new_jagged(tracer: TorchTracer, parts: Jagged) -> Virtual:
    cls = jagged.jagged_class()
    ON_DEMAND[cls] = _private_attribute
    made = Virtual(cls, **dict(zip(FIELDS, (parts.values, parts.offsets, Const(parts.axis), parts.extremes))))
    tracer.made_at[made] = tracer.step
    return made


def _private_attribute(tracer: Tracer, nested: Value, name: str) -> None:
    """Only a real instance has what torch keeps in its `__dict__`."""
    if type(nested) is Virtual and name.startswith("_") and (name == "__dict__" or not hasattr(Tensor, name)):
        raise RunInCPython


def size_of_ragged_axis(tracer: TorchTracer, parts: Jagged) -> Virtual:
    offsets = tracer.env.identify(parts.offsets)
    return tracer.scratch(_Made).sizes.setdefault(offsets, Virtual(RaggedSize, offsets=offsets))


def shape_of(tracer: TorchTracer, parts: Jagged) -> Virtual:
    sizes = tracer.unpack(tracer.attribute(parts.values, "shape"))
    sizes[parts.axis - 1] = size_of_ragged_axis(tracer, parts)
    batch = tracer.apply(_batch_size, parts.offsets)
    return new_tuple([batch, *sizes], torch.Size)


def _batch_size(offsets: Tensor) -> int:
    return offsets.shape[0] - 1


def rank_of(tracer: TorchTracer, parts: Jagged) -> int:
    return int(fake_of(tracer, parts.values).dim()) + 1
