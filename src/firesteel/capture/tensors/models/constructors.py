"""Tensors that are made from Python data and NumPy arrays, and torch's own plain values."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture.interpreter.exits import RunInCPython, WillRaise
from firesteel.capture.interpreter.registry import models
from firesteel.capture.interpreter.values import NONE, Const, Value
from firesteel.capture.tensors.recording.op_arguments import from_array, is_array, is_tensor
from firesteel.capture.tensors.recording.operator_calls import constant_arguments, record
from firesteel.capture.tensors.recording.symbolic_numbers import is_changing
from firesteel.support.interrupts import synchronous

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer


def _describe(cls: type, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    if cls is torch.finfo and not (args or kwargs):
        args = (Const(tracer.graph.state.initial(torch.get_default_dtype)),)
    positional, named = constant_arguments(tracer, args, kwargs)
    try:
        return Const(cls(*positional, **named))
    except synchronous(TypeError, RuntimeError) as error:
        raise WillRaise(str(error)) from None


for _cls in (torch.finfo, torch.iinfo, torch.device):
    models(_cls)(partial(_describe, _cls))


@models(torch.from_numpy)
def from_numpy(tracer: TorchTracer, array: Value) -> Value:
    if not is_array(tracer.env.type_of(array)):
        raise RunInCPython
    return record(tracer, torch.Tensor.detach, (from_array(tracer, array),))


def _is_computed(tracer: TorchTracer, data: Value) -> bool:
    """Whether there are tensors, or numbers that the graph computes, among the elements."""
    if tracer.env.type_of(data) in (list, tuple, torch.Size):
        return any(is_tensor(tracer, item) or _is_computed(tracer, item) for item in tracer.items(data).all())
    return is_changing(tracer.graph, data)


def _elements(data: Any) -> list[Any]:
    return [each for item in data for each in _elements(item)] if isinstance(data, (list, tuple)) else [data]


def _stacked(data: Any, dtype: torch.dtype, device: Any) -> torch.Tensor:
    if isinstance(data, (list, tuple)):
        return torch.stack([_stacked(item, dtype, device) for item in data])
    if isinstance(data, torch.Tensor):
        return data.detach().reshape(()).to(dtype=dtype, device=device)
    return torch.full((), data, dtype=dtype, device=device)


def _assembled(data: Any, dtype: torch.dtype | None = None, device: Any = None) -> torch.Tensor:
    """A tensor of elements that the graph computes."""
    if dtype is None:
        dtype = torch.bool
        for each in _elements(data):
            dtype = torch.promote_types(
                dtype, (each if isinstance(each, torch.Tensor) else torch.tensor(type(each)())).dtype
            )
    return _stacked(data, dtype, device or torch.get_default_device())


@models(torch.as_tensor)
def as_tensor(tracer: TorchTracer, data: Value, *args: Value, **options: Value) -> Value:
    if _is_computed(tracer, data):
        return tracer.run(tracer.inline(_assembled, data, *args, **options))
    return record(tracer, torch.as_tensor, (data, *args), options)


@models(torch.tensor)
def tensor(tracer: TorchTracer, data: Value, **options: Value) -> Value:
    if options.keys() <= {"dtype", "device"} and _is_computed(tracer, data):
        return tracer.run(tracer.inline(_assembled, data, **options))
    if is_array(tracer.env.type_of(data)):
        return record(tracer, torch.asarray, (data,), {**options, "copy": Const(True)})
    return record(tracer, torch.tensor, (data,), options)


@models(torch.autograd.Variable)
def variable(tracer: TorchTracer, data: Value = NONE, requires_grad: Value = NONE, **older: Value) -> Value:
    if older or not is_tensor(tracer, data) or tracer.truth(requires_grad):
        raise RunInCPython
    return record(tracer, torch.Tensor.detach, (data,))


def _legacy(constructor: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    """`torch.FloatTensor(2, 3)`, `torch.LongTensor([1, 2])` and their kin."""
    if kwargs or any(tracer.env.is_instance(arg, torch.Tensor) for arg in args):
        raise RunInCPython
    dtype = tracer.graph.state.initial(torch.get_default_dtype) if constructor is torch.Tensor else constructor.dtype
    options = {"dtype": Const(dtype), "device": Const(torch.device("cpu"))}
    if len(args) == 1 and tracer.env.type_of(args[0]) not in (int, torch.Size):
        if tracer.env.type_of(args[0]) in (float, bool):
            raise WillRaise("a tensor is made from a bare number")
        return tensor(tracer, args[0], **options)
    return record(tracer, torch.empty, args or (Const(0),), options)


LEGACY_TYPES = [
    getattr(torch, f"{kind}Tensor") for kind in "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()
]
for _constructor in (torch.Tensor, *LEGACY_TYPES):
    models(_constructor)(partial(_legacy, _constructor))


@models(type(torch.FloatTensor).__instancecheck__)
def is_of_legacy_type(tracer: TorchTracer, cls: Value, instance: Value) -> Value:
    if not tracer.env.is_instance(instance, torch.Tensor):
        return Const(False)
    legacy = tracer.constant(cls)
    wanted = {"dtype": legacy.dtype, "layout": legacy.layout, "is_cuda" if legacy.is_cuda else "is_cpu": True}
    return Const(all(tracer.constant(tracer.attribute(instance, name)) is each for name, each in wanted.items()))
