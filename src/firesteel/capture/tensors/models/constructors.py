"""Models of what makes tensors from Python data, of NumPy's functions on arrays, and of torch's plain values."""

import dataclasses
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from firesteel.capture.builtins.plain_values import pure
from firesteel.capture.interpreter import folding
from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, WillRaise
from firesteel.capture.interpreter.tracer import Model, Outcome, gets, models, models_each, rule
from firesteel.capture.interpreter.values import NONE, Const, Known, Value, new_tuple
from firesteel.capture.tensors.recording.op_arguments import from_array, is_array, is_tensor
from firesteel.capture.tensors.recording.op_recorder import is_changing
from firesteel.capture.tensors.recording.operator_calls import call_now, record
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.guards.kinds import Truth
from firesteel.guards.sources import CallSource, Source, named, tuple_source
from firesteel.support.interrupts import synchronous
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


@models(torch.from_numpy)
def from_numpy(tracer: TorchTracer, array: Value) -> Value:
    if not is_array(tracer.env.type_of(array)):
        raise RunInCPython
    return record(tracer, torch.Tensor.detach, (from_array(tracer, array),))


def _is_computed(tracer: TorchTracer, data: Value) -> bool:
    """Tell whether there are tensors, or numbers that the graph computes, among the elements."""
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
    if is_array(tracer.env.type_of(data)):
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


# NumPy's pure functions, which NumPy itself runs on each call, ahead of the graph

_ON_ARRAYS = """array asarray arange linspace zeros ones full eye identity tri zeros_like ones_like full_like
    concatenate stack vstack hstack tile repeat reshape transpose expand_dims squeeze flip roll triu tril diag where
    cumsum cumprod outer dot argsort sort meshgrid pad ascontiguousarray"""
_ALSO_ON_NUMBERS = "prod sum round clip mean max min"
_METHODS = """astype copy reshape transpose flatten ravel squeeze sum mean max min prod any all argmax argmin cumsum
    clip repeat tolist item __len__ __getitem__ __neg__ __abs__ __invert__ __float__ __int__ __index__ __bool__
    __eq__ __ne__ __lt__ __le__ __gt__ __ge__"""
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor"
_MAX_INPUTS = {"where": 3, "clip": 3, "meshgrid": 32}
_ATTRIBUTES = frozenset("shape ndim size itemsize nbytes strides T".split())


def _operand(tracer: TorchTracer, value: Value) -> tuple[Any, Source]:
    env = tracer.env
    cls = env.type_of(value)
    if is_array(cls) and isinstance(value, (Const, Known)):
        source = env.source_of(value)
        holds_objects = value.obj.dtype.hasobject
        env.guard(Truth(source.attribute("dtype").attribute("hasobject"), holds_objects))
        if holds_objects:
            raise GraphBreak("a NumPy array holds Python objects")
        return value.obj, source
    if cls in (tuple, list):
        parts = [_operand(tracer, item) for item in tracer.items(value).all()]
        listed = tuple_source(source for _, source in parts)
        return cls(obj for obj, _ in parts), listed if cls is tuple else named("list").call(listed)
    if is_tensor(tracer, value):
        raise GraphBreak("NumPy is given a tensor", "Use torch's own operator, or accept the split.")
    plain = folding.reify(tracer, value)
    return plain.obj, plain.source()


def _has_arrays(tracer: TorchTracer, values: Any) -> bool:
    classes = [tracer.env.type_of(value) for value in values]
    lists = [tracer.items(value).all() for value, cls in zip(values, classes) if cls in (tuple, list)]
    return any(map(is_array, classes)) or any(_has_arrays(tracer, items) for items in lists)


def _compute_before_graph(
    tracer: TorchTracer, function: Any, call_source: Callable[..., CallSource], /, *args: Value, **kwargs: Value
) -> Value:
    graph = tracer.graph
    if graph.has_inputs and graph.inputs.writes() and _has_arrays(tracer, [*args, *kwargs.values()]):
        raise GraphBreak("NumPy reads an array after a write to a tensor, which may share its memory")
    positional = [_operand(tracer, arg) for arg in args]
    keywords = {name: _operand(tracer, arg) for name, arg in kwargs.items()}
    # An array among the trailing arguments would be `out`.
    inputs = getattr(function, "nin", _MAX_INPUTS.get(function.__name__, 2))
    if "out" in keywords or _has_arrays(tracer, args[inputs:]):
        raise GraphBreak("NumPy may write to an array")
    try:
        result = function(*[obj for obj, _ in positional], **{name: obj for name, (obj, _) in keywords.items()})
    except synchronous(Exception) as error:
        raise WillRaise(f"{type(error).__name__}: {error}") from None
    call = call_source(*[each for _, each in positional], **{name: each for name, (_, each) in keywords.items()})
    # Equal calls give different arrays, so each has a source of its own.
    return _adopt(tracer, result, dataclasses.replace(call, serial=next(tracer.serials)))


def _adopt(tracer: TorchTracer, result: Any, source: Source) -> Value:
    if is_array(type(result)) or (type(result) in (tuple, list) and any(is_array(type(each)) for each in result)):
        return tracer.env.found(result, source)
    return folding.adopt(tracer, result, source)


def _function(function: Any, takes_numbers: bool, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Any:
    if takes_numbers and not _has_arrays(tracer, args):
        makes_an_array = hasattr(function, "nin") and any(tracer.env.type_of(arg) in (tuple, list) for arg in args)
        if not makes_an_array:
            return pure(function)(tracer, *args, **kwargs)
    return _compute_before_graph(tracer, function, tracer.env.refer_to(function).call, *args, **kwargs)


def _method(method: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    def call_source(array: Source, /, *sources: Source, **keywords: Source) -> CallSource:
        return array.attribute(method.__name__).call(*sources, **keywords)

    return _compute_before_graph(tracer, method, call_source, *args, **kwargs)


def _attribute(tracer: TorchTracer, array: Value, name: str) -> Value:
    if name not in _ATTRIBUTES:
        raise GraphBreak(f"a NumPy array's `{name}` is read")
    obj, source = _operand(tracer, array)
    return _adopt(tracer, getattr(obj, name), source.attribute(name))


if numpy := sys.modules.get("numpy"):  # torch imports it, if it is installed
    gets(numpy.ndarray)(_attribute)
    for _name in _ON_ARRAYS.split():
        models(getattr(numpy, _name))(partial(_function, getattr(numpy, _name), False))
    for _name, _each in vars(numpy).items():
        if type(_each) is numpy.ufunc or _name in _ALSO_ON_NUMBERS.split():
            models(_each)(partial(_function, _each, True))
    for _name in _METHODS.split() + [f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r")]:
        models(vars(numpy.ndarray)[_name])(partial(_method, vars(numpy.ndarray)[_name]))
