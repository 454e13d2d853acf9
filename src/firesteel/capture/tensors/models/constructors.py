"""Models of what makes tensors from Python data, and of torch's plain values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from firesteel.capture.interpreter.exits import RunInCPython, WillRaise
from firesteel.capture.interpreter.tracer import Model, Outcome, models, models_each, rule
from firesteel.capture.interpreter.values import NONE, Const, Value, new_tuple
from firesteel.capture.tensors.recording.op_arguments import is_numpy, is_numpy_scalar, is_tensor
from firesteel.capture.tensors.recording.op_recorder import is_changing
from firesteel.capture.tensors.recording.operator_calls import call_now, record
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.torch_api.tracing import check


@models_each(torch.iinfo, torch.device, torch.promote_types, torch.can_cast)
def fold(function: Callable[..., Any], tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    """Model a pure function by calling it now, specialized on its arguments."""
    return Const(call_now(function, tracer.constant, args, kwargs))


@models(torch.finfo)
def finfo(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    if not (args or kwargs):
        args = (Const(tracer.graph.modes.initial(torch.get_default_dtype)),)
    return fold(torch.finfo, tracer, *args, **kwargs)


@rule
def return_type(target: Any) -> Model | None:
    """Model the classes of `torch.return_types`."""
    is_one = type(target) is type and target.__module__ == "torch.return_types" and issubclass(target, tuple)
    return partial(_new_result, target) if is_one else None


def _new_result(cls: Any, tracer: TorchTracer, sequence: Value) -> Value:
    if len(items := tracer.unpack(sequence)) != cls.n_fields:
        raise WillRaise(f"a {cls.__name__} is made of {len(items)} items")
    return new_tuple(items, cls)


def _is_computed(tracer: TorchTracer, data: Value, is_item: bool = False) -> bool:
    """Tell whether there are tensors, or numbers that the graph computes, among the elements."""
    if tracer.env.type_of(data) in (list, tuple, torch.Size):
        return any(is_tensor(tracer, item) or _is_computed(tracer, item, True) for item in tracer.items(data).all())
    return (is_item and is_numpy_scalar(tracer, data)) or is_changing(tracer.graph, data)


def _elements(data: Any) -> list[Any]:
    return [each for item in data for each in _elements(item)] if isinstance(data, (list, tuple)) else [data]


def _stacked(data: Any, dtype: torch.dtype, device: Any) -> torch.Tensor:
    if isinstance(data, (list, tuple)):
        return torch.stack([_stacked(item, dtype, device) for item in data])
    if isinstance(data, torch.Tensor):
        return data.detach().reshape(()).to(dtype=dtype, device=device)
    return torch.full((), data, dtype=dtype, device=device)


def _assembled(data: Any, dtype: torch.dtype | None = None, device: Any = None) -> torch.Tensor:
    """Polyfill `torch.tensor` for elements that the graph computes."""
    if dtype is None:
        dtype = torch.bool
        for each in _elements(data):
            element = each if isinstance(each, torch.Tensor) else torch.tensor(type(each)())
            dtype = torch.promote_types(dtype, element.dtype)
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
    if is_numpy(tracer, data):
        return record(tracer, torch.asarray, (data,), {**options, "copy": Const(True)})
    return record(tracer, torch.tensor, (data,), options)


@models(torch.autograd.Variable)
def variable(tracer: TorchTracer, data: Value = NONE, requires_grad: Value = NONE, **older: Value) -> Value:
    if older or not is_tensor(tracer, data) or tracer.truth(requires_grad):
        raise RunInCPython
    return record(tracer, torch.Tensor.detach, (data,))


_LEGACY_KINDS = "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()


@models_each(torch.Tensor, *(getattr(torch, f"{kind}Tensor") for kind in _LEGACY_KINDS))
def legacy_constructor(constructor: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    """Model a legacy constructor, as in `torch.FloatTensor(2, 3)` or `torch.LongTensor([1, 2])`."""
    if kwargs or any(tracer.env.is_instance(arg, torch.Tensor) for arg in args):
        raise RunInCPython
    dtype = tracer.graph.modes.initial(torch.get_default_dtype) if constructor is torch.Tensor else constructor.dtype
    options = {"dtype": Const(dtype), "device": Const(torch.device("cpu"))}
    if len(args) == 1 and tracer.env.type_of(args[0]) not in (int, torch.Size):
        if tracer.env.type_of(args[0]) in (float, bool):
            raise WillRaise("a tensor is made from a bare number")
        return tensor(tracer, args[0], **options)
    return record(tracer, torch.empty, args or (Const(0),), options)


@models(type(torch.FloatTensor).__instancecheck__)
def is_of_legacy_type(tracer: TorchTracer, cls: Value, instance: Value) -> Value:
    if not tracer.env.is_instance(instance, torch.Tensor):
        return Const(False)
    legacy = tracer.constant(cls)
    wanted = {"dtype": legacy.dtype, "layout": legacy.layout, "is_cuda" if legacy.is_cuda else "is_cpu": True}
    with tracer.graph.overrides.disabled():
        return Const(all(tracer.constant(tracer.attribute(instance, name)) is each for name, each in wanted.items()))


# Polyfills of the operators that would specialize on a changing number, or need one from a tensor's data


def _eye(n: int, m: int | None = None, *, dtype: Any = None, device: Any = None) -> Tensor:
    rows = torch.arange(n, device=device)
    columns = torch.arange(n if m is None else m, device=device)
    return (rows[:, None] == columns).to(dtype or torch.get_default_dtype())


def _linspace(start: float, end: float, steps: int, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Each half counts from its own end, so that both ends are exact."""
    dtype = dtype or torch.get_default_dtype()
    places = torch.arange(steps, dtype=torch.float64, device=device)
    if steps == 1:
        return (places + start).to(dtype)
    step = (end - start) / (steps - 1)
    return torch.where(places < steps // 2, start + step * places, end - step * (steps - 1 - places)).to(dtype)


@models_each(torch.eye, torch.linspace)
def when_changing(function: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    numbers = [*args, *(value for name, value in kwargs.items() if name not in ("dtype", "device"))]
    dtype = tracer.constant(kwargs.get("dtype", Const(None)))
    is_exact = function is torch.eye or dtype in (None, torch.float32, torch.float64)
    are_numbers = all(tracer.env.type_of(each) in (int, float) for each in numbers)
    if is_exact and are_numbers and any(is_changing(tracer.graph, each) for each in numbers):
        return tracer.inline(_eye if function is torch.eye else _linspace, *args, **kwargs)
    return record(tracer, function, args, kwargs)


def _one_hot_of_all_classes(input: Tensor) -> Tensor:
    check((input.min() >= 0).item())
    return (input.unsqueeze(-1) == torch.arange(input.max().item() + 1, device=input.device)).long()


@models(torch.nn.functional.one_hot)
def one_hot(tracer: TorchTracer, input: Value, num_classes: Value = Const(-1)) -> Outcome:
    is_labels = is_tensor(tracer, input) and tracer.constant(tracer.attribute(input, "dtype")) is torch.int64
    if is_labels and not is_changing(tracer.graph, num_classes) and tracer.constant(num_classes) == -1:
        return tracer.inline(_one_hot_of_all_classes, input)
    return record(tracer, torch.nn.functional.one_hot, (input, num_classes))
