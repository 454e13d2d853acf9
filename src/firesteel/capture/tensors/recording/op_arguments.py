"""Converts the interpreter's values to the arguments of a recorded operation."""

from __future__ import annotations

import enum
import sys
from typing import Any

import torch

from firesteel.capture.interpreter.exits import GraphBreak, WillRaise
from firesteel.capture.interpreter.values import Const, Known, Symbolic, Value, is_plain
from firesteel.capture.tensors.recording import symbolic_numbers
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.symbolic import SYMBOLIC_TYPES
from firesteel.torch_api.tracing import disabled_torch_function, has_symbolic_geometry

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
SUBCLASS_HINT = "Operations on tensor subclasses run outside the graph. Unwrap the tensor to have them compiled."


class ForeignArgument(GraphBreak):
    """An argument is an object that no graph can hold."""


def is_tensor(tracer: TorchTracer, value: Value) -> bool:
    return tracer.env.is_instance(value, torch.Tensor)


def overrides_operators(tracer: TorchTracer, cls: type) -> bool:
    """Tell whether `cls` overrides `__torch_function__` or `__torch_dispatch__`."""
    if cls in PLAIN_TENSORS or is_plain(cls) or cls in (tuple, list, torch.Size, slice):
        return False
    handler = tracer.class_attribute(cls, "__torch_function__")
    if handler is not None and not tracer.env.same(handler, Const(disabled_torch_function)):
        return True
    return any("__torch_dispatch__" in vars(base) for base in cls.__mro__ if base is not torch.Tensor)


def require_plain(tracer: TorchTracer, value: Value) -> None:
    """Break the graph at a tensor subclass, or any other object, that overrides torch's operators."""
    if overrides_operators(tracer, cls := tracer.env.type_of(value)):
        raise GraphBreak(f"an operation on a {cls.__name__}, which overrides torch's operators", SUBCLASS_HINT)


def op_of(tracer: TorchTracer, value: Value) -> RecordedOp:
    if type(value) is not Symbolic:
        require_plain(tracer, value)
    if not is_tensor(tracer, value):
        raise WillRaise(f"a {tracer.env.type_of(value).__name__} is used as a tensor")
    return tracer.graph.op_of(value)


def fake_of(tracer: TorchTracer, value: Value) -> Any:
    return op_of(tracer, value).example


def is_array(cls: type) -> bool:
    return cls.__module__ == "numpy" and cls is sys.modules["numpy"].ndarray


class _SharedTensors(dict[Value, Known]):
    """The tensor over each NumPy array."""


def from_array(tracer: TorchTracer, array: Value) -> Known:
    """Return a tensor that shares a NumPy array's memory. Each call makes it anew, ahead of the graph."""
    array = tracer.env.canonical(array)
    assert isinstance(array, (Const, Known))
    shared = tracer.scratch(_SharedTensors)
    if array not in shared:
        try:
            tensor = torch.from_numpy(array.obj)
        except synchronous(TypeError, ValueError) as error:
            raise GraphBreak(f"a NumPy array that no tensor can share: {error}") from None
        shared[array] = tracer.compute(tensor, torch.from_numpy, array)
        shared[array].typed = True
    return shared[array]


class OpArguments:
    """Converts one call's values, and collects the tensors and symbolic numbers among them."""

    def __init__(self, tracer: TorchTracer, *, specialise: bool = False, arrays: bool = False) -> None:
        self.tracer = tracer
        self.tensors: dict[int, Value] = {}  # by the identity of their fakes
        self.ops: list[RecordedOp] = []  # those of the tensors
        self.numbers: list[RecordedOp] = []
        self._specialise = specialise
        self._arrays = arrays

    @property
    def symbolic(self) -> bool:
        return bool(self.numbers) or any(has_symbolic_geometry(op.example) for op in self.ops)

    def convert(self, value: Value) -> Any:
        tracer, env = self.tracer, self.tracer.env
        cls = env.type_of(value)
        if cls in (int, float, bool):
            return self._number(value)
        if issubclass(cls, torch.Tensor):
            op = op_of(tracer, value)
            self.tensors.setdefault(id(op.example), value)
            self.ops.append(op)
            return op
        if is_plain(cls):
            return self._numpy_scalar(value) if cls.__module__ == "numpy" else env.constant(value)
        if cls is slice:
            return slice(*[self.convert(env.field(value, name)) for name in ("start", "stop", "step")])
        require_plain(tracer, value)
        if issubclass(cls, (tuple, list)):
            return (list if issubclass(cls, list) else tuple)(map(self.convert, tracer.items(value).all()))
        if is_array(cls) and self._arrays:
            return self.convert(from_array(tracer, value))
        if isinstance(value, (Const, Known)):
            if cls is torch.Generator or isinstance(value.obj, type):
                return env.constant(value)
            if isinstance(value.obj, enum.Enum):
                member = env.constant(value)
                base = next((base for base in (int, float, str) if isinstance(member, base)), None)
                return member if base is None else base(member.value)
        raise ForeignArgument(f"a {cls.__name__} is passed to a tensor operation")

    def _number(self, value: Value) -> Any:
        if type(value) is Const:
            return value.obj
        if self._specialise and (type(value) is not Symbolic or self.tracer.graph.is_backed(value)):
            return self.tracer.constant(value)
        argument = symbolic_numbers.argument(self.tracer.graph, value)
        if type(argument) is RecordedOp and type(argument.example) in SYMBOLIC_TYPES:
            self.numbers.append(argument)
        return argument

    def _numpy_scalar(self, value: Value) -> Any:
        assert isinstance(value, (Const, Known))
        number = value.obj.item()
        if self._arrays or type(number) not in (int, float):  # in a literal, its own type decides the dtype
            return self.tracer.env.constant(value)
        if type(value) is Const:
            return number
        return self._number(self.tracer.compute_method(number, value, "item"))
