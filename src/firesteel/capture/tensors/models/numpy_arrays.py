"""Models of NumPy's pure functions, which NumPy itself runs on each call, ahead of the graph."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from firesteel.capture.builtins.plain_values import pure
from firesteel.capture.interpreter import folding
from firesteel.capture.interpreter.exits import GraphBreak, WillRaise
from firesteel.capture.interpreter.tracer import gets, models
from firesteel.capture.interpreter.values import Const, Known, Value
from firesteel.capture.tensors.recording.op_arguments import is_array, is_tensor
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.guards.kinds import Truth
from firesteel.guards.sources import CallSource, Source, named, tuple_source
from firesteel.support.interrupts import synchronous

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
