"""Models of NumPy's functions, of the methods and attributes of arrays and scalars, and of the way to torch."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import numpy
import torch
from torch import Tensor

import firesteel.capture.tensors.arrays.definitions  # noqa: F401
from firesteel.capture.builtins.iteration import new_lazy
from firesteel.capture.builtins.plain_values import PURE_NUMPY, pure
from firesteel.capture.interpreter import attributes, folding
from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, WillRaise, throw
from firesteel.capture.interpreter.tracer import Model, Outcome, exits_with, gets, models, models_each, rule
from firesteel.capture.interpreter.values import NOT_IMPLEMENTED, Concrete, Const, Symbolic, Value, new_tuple
from firesteel.capture.tensors.arrays import ahead
from firesteel.capture.tensors.arrays.calls import HINT, as_array, call, number_in
from firesteel.capture.tensors.arrays.definitions.table import DEFINITIONS
from firesteel.capture.tensors.arrays.dry_runs import DryRun
from firesteel.capture.tensors.arrays.values import (
    NUMPY_DTYPES,
    SCALARS,
    TORCH_DTYPES,
    Scalar,
    dtype_of,
    has_elements,
    is_array,
    is_scalar,
    new_array,
    require_shared,
    tensor_of,
)
from firesteel.capture.tensors.recording.op_arguments import fake_of, is_tensor
from firesteel.capture.tensors.recording.operator_calls import record
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.guards.sources import literal
from firesteel.runtime.polyfills.iterators import ByPosition

# Functions

_CONVERSIONS = frozenset("array asarray asanyarray ascontiguousarray asfortranarray".split())
# These have no definition, and can run ahead of the graph.
_PURE = """allclose array_equal argpartition convolve corrcoef cov delete digitize geomspace gradient hamming hanning
    histogram indices insert interp isin logspace percentile polyval quantile select sinc unique unravel_index
    linalg.cholesky linalg.det linalg.inv linalg.matrix_power linalg.pinv linalg.solve"""
_each: Any


def _leaves(tracer: TorchTracer, values: Iterable[Value]) -> Iterable[Value]:
    for value in values:
        if tracer.env.is_instance(value, (tuple, list)):
            yield from _leaves(tracer, tracer.items(value).all())
        else:
            yield value


def _are_numbers(tracer: TorchTracer, values: Iterable[Value]) -> bool:
    """Tell whether these hold no array, and no number that only the graph knows."""
    return not any(
        has_elements(tracer, each) or (type(each) is Symbolic and not tracer.graph.is_backed(each))
        for each in _leaves(tracer, values)
    )


def _function(name: str, function: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    if name in _CONVERSIONS and args and is_tensor(tracer, args[0]):
        args = tracer.run(tracer.call(tracer.attribute(args[0], "__array__"), [])), *args[1:]
    if (name in PURE_NUMPY or isinstance(function, (numpy.ufunc, type))) and _are_numbers(tracer, args):
        with suppress(GraphBreak):  # it gives an array
            return pure(function)(tracer, *args, **kwargs)
    return call(tracer, name, function, args, kwargs)


for _name in (*DEFINITIONS, *_PURE.split()):
    _path = _name.split(".")
    if _path[0] in vars(numpy) and (len(_path) == 1 or _path[0] == "linalg"):
        _each = reduce(getattr, _path, numpy)
        models(_each)(partial(_function, _name, _each))
for _each in vars(numpy).values():
    if isinstance(_each, numpy.ufunc):
        models(_each)(partial(_function, _each.__name__, _each))
for _dtype in TORCH_DTYPES:
    models(_dtype.type)(partial(_function, "array", _dtype.type))


@rule
def other_function(target: Any) -> Model | None:
    if type(target) is not type(numpy.sum):
        return None
    return exits_with(GraphBreak, f"`{target.__module__}.{target.__name__}` is not compiled", HINT)


attributes.LOOKUPS[numpy.ufunc] = attributes.on_object
_SAME_AS = {
    "add.reduce": "sum", "multiply.reduce": "prod", "maximum.reduce": "max", "minimum.reduce": "min",
    "logical_and.reduce": "all", "logical_or.reduce": "any", "add.accumulate": "cumsum",
    "multiply.accumulate": "cumprod",
}  # fmt: skip


@models_each(numpy.ufunc.reduce, numpy.ufunc.accumulate, numpy.ufunc.at)
def ufunc_method(method: Any, tracer: TorchTracer, ufunc: Value, /, *args: Value, **kwargs: Value) -> Value:
    real, kind = tracer.constant(ufunc), method.__name__
    name = _SAME_AS.get(name := f"{real.__name__}.{kind}", name)
    if name not in DEFINITIONS or real is not vars(numpy).get(real.__name__):
        raise GraphBreak(f"`{real.__name__}.{kind}` is not compiled", HINT)
    if kind != "at" and len(args) == 1:
        kwargs.setdefault("axis", Const(0))
    bound = getattr(real, kind)
    tracer.env.set_source(bound, lambda: tracer.env.refer_to(real).attribute(kind))
    return call(tracer, name, bound, args, kwargs)


@models(numpy.ufunc.outer)
def outer(tracer: TorchTracer, ufunc: Value, left: Value, right: Value, /, **kwargs: Value) -> Outcome:
    left, right = as_array(tracer, left), as_array(tracer, right)
    key = Const((..., *[None] * tracer.constant(tracer.attribute(right, "ndim"))))
    return tracer.call(ufunc, [tracer.apply(operator.getitem, left, key), right], kwargs)


for _name in ("shape", "ndim", "size"):
    models(getattr(numpy, _name))(lambda tracer, a, *, _name=_name: tracer.attribute(as_array(tracer, a), _name))


@models(numpy.isscalar)
def isscalar(tracer: TorchTracer, element: Value) -> Outcome:
    if has_elements(tracer, element) or is_tensor(tracer, element):
        return Const(is_scalar(tracer, element))
    return pure(numpy.isscalar)(tracer, element)


# Methods and operators

_METHODS = """all any argmax argmin argsort astype clip copy cumprod cumsum diagonal dot fill flatten max mean min
    nonzero prod ravel repeat reshape round searchsorted squeeze std sum swapaxes take trace transpose var __getitem__
    __setitem__"""
_UNARY = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}
_COMPARISONS = {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
}  # fmt: skip
_ARITHMETIC = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "power", "matmul": "matmul", "and": "bitwise_and", "or": "bitwise_or",
    "xor": "bitwise_xor", "lshift": "left_shift", "rshift": "right_shift", "divmod": "divmod",
}  # fmt: skip


def _real_method(tracer: TorchTracer, receiver: Value, name: str) -> Any:
    cls = tracer.env.type_of(receiver)
    if not has_elements(tracer, receiver):  # a subclass has its own ways
        raise GraphBreak(f"a method of a {cls.__name__} is called", "Convert it with `np.asarray`.")
    return getattr(getattr(cls, "real_type", cls), name)


def _method(name: str, tracer: TorchTracer, receiver: Value, /, *args: Value, **kwargs: Value) -> Value:
    defined = f"ndarray.{name}" if f"ndarray.{name}" in DEFINITIONS else name
    return call(tracer, defined, _real_method(tracer, receiver, name), [receiver, *args], kwargs)


def _get_item(tracer: TorchTracer, array: Value, key: Value, /) -> Value:
    if tracer.frames[-1].is_own and tracer.env.type_of(key) is int:  # an iterator, which ends at an IndexError
        if not tracer.truth(tracer.apply(operator.lt, key, tracer.apply(len, array))):
            throw(IndexError, "index is out of bounds")
    return _method("__getitem__", tracer, array, key)


def _operator(name: str, function: Any, tracer: TorchTracer, /, *operands: Value, is_reflected: bool = False) -> Value:
    _real_method(tracer, operands[0], "dtype")
    if is_scalar(tracer, operands[0]) and is_tensor(tracer, operands[-1]):
        return NOT_IMPLEMENTED
    if is_scalar(tracer, operands[0]) and tracer.env.is_instance(operands[-1], (tuple, list)):
        raise GraphBreak("a NumPy scalar meets a sequence, which it may repeat")
    return call(tracer, name, function, operands[::-1] if is_reflected else operands)


def _in_place(name: str, tracer: TorchTracer, array: Value, other: Value, /) -> Value:
    _real_method(tracer, array, "dtype")
    return call(tracer, name, getattr(numpy, name), [array, other], {"out": array})


def _from_data(function: Callable[..., Any], tracer: TorchTracer, array: Value, /, *args: Value) -> Outcome:
    """Convert to a Python value. Python may need it while tracing, so NumPy works it out if that costs little."""
    method = _real_method(tracer, array, name := function.__name__)
    is_needed = name == "__bool__" and tracer.retrace.options.fullgraph
    with suppress(ahead.NotAhead):
        only_if_small = not (is_needed or isinstance(array, Concrete))
        return ahead.call(tracer, method, [array, *args], {}, only_if_small=only_if_small)
    dry_run = DryRun(tracer, miniature=True)
    dry_run.run(method, [array], {})
    if args or fake_of(tracer, tensor := tensor_of(tracer, array)).dtype is torch.uint64:
        raise GraphBreak(f"`{name}` reads from a NumPy array", HINT)
    return tracer.call(Const(function), [tensor])


def _length(tracer: TorchTracer, array: Value, /) -> Value:
    if not (shape := tracer.unpack(_attribute(tracer, array, "shape"))):
        raise WillRaise("an array with no axes has no length")
    return shape[0]


def _iterate(tracer: TorchTracer, array: Value, /) -> Value:
    _length(tracer, array)
    return new_lazy(ByPosition, tracer, array)


def _of_number(function: Callable[..., Any], tracer: TorchTracer, scalar: Value, /) -> Value:
    return tracer.apply(function, tracer.apply(number_in, scalar))


def _round(tracer: TorchTracer, scalar: Value, /, *digits: Value) -> Value:
    return _method("round", tracer, scalar, *digits) if digits else _of_number(round, tracer, scalar)


_MODELS: dict[str, Model] = {
    **{name: partial(_method, name) for name in _METHODS.split()},
    **{f"__{op}__": partial(_operator, name, getattr(operator, op)) for op, name in (_UNARY | _COMPARISONS).items()},
    **{
        name: partial(_from_data, getattr(Tensor, name))
        for name in ("item", "tolist", "__bool__", "__int__", "__float__", "__index__")
    },
    **{f"__{name}__": partial(_of_number, getattr(math, name)) for name in ("floor", "ceil", "trunc")},
    "__getitem__": _get_item,
    "__len__": _length,
    "__iter__": _iterate,
    "__round__": _round,
    "__array__": lambda tracer, array, /: call(tracer, "asarray", numpy.asarray, [array]),
    "__copy__": lambda tracer, array, /: _method("copy", tracer, array, Const("K")),
    "__deepcopy__": lambda tracer, array, memo, /: _method("copy", tracer, array, Const("K")),
}
for _op, _name in _ARITHMETIC.items():
    _each = getattr(operator, f"__{_op}__", divmod)
    _MODELS[f"__{_op}__"] = partial(_operator, _name, _each)
    _MODELS[f"__r{_op}__"] = partial(_operator, _name, _each, is_reflected=True)
    _MODELS[f"__i{_op}__"] = partial(_in_place, _name)
for _name in _MODELS.keys() & vars(numpy.ndarray).keys():
    models(vars(numpy.ndarray)[_name])(_MODELS[_name])


# Attributes


@gets(numpy.ndarray)
def _attribute(tracer: TorchTracer, array: Value, name: str) -> Value:
    _real_method(tracer, array, "dtype")
    if name == "dtype":
        return _dtype_value(tracer, dtype_of(tracer, array))
    if name == "T":
        return _method("transpose", tracer, array)
    if name == "mT":
        return _method("swapaxes", tracer, array, Const(-1), Const(-2))
    if name == "real" and dtype_of(tracer, array) in TORCH_DTYPES:
        return array
    if name not in ("shape", "ndim", "size", "itemsize", "nbytes", "strides"):
        raise GraphBreak(f"a NumPy array's `{name}` is read")
    if isinstance(array, Concrete) and (name == "strides" or array.obj.dtype not in TORCH_DTYPES):
        return folding.adopt(tracer, getattr(array.obj, name), tracer.env.source_of(array).attribute(name))
    if name == "strides":
        raise GraphBreak("the `strides` of a NumPy array that the graph computes are read")
    tensor = tensor_of(tracer, array)
    if name == "size":
        return tracer.apply(Tensor.numel, tensor)
    found = tracer.attribute(tensor, name)
    return new_tuple(tracer.unpack(found)) if name == "shape" else found


# Scalars that the graph computes


def _scalar_method(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:  # CPython calls this on a real scalar, at a break
        return getattr(self, name)(*args, **kwargs)

    def needs_data(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
        raise GraphBreak(f"`{name}` needs the value of a NumPy scalar that the graph computes")

    method.__name__ = method.__qualname__ = name
    models(method)(_MODELS.get(name, needs_data))
    return method


def _scalar_attribute(scalar: Any, name: str) -> Any:
    return getattr(scalar, name)


@models(_scalar_attribute)
def scalar_attribute(tracer: TorchTracer, scalar: Value, name: Value) -> Value:
    text = tracer.constant(name)
    if not hasattr(tracer.env.type_of(scalar).real_type, text):  # type: ignore[attr-defined]
        return attributes.missing(tracer, scalar, text)
    return _attribute(tracer, scalar, text)


_OF_OBJECTS = ("__repr__", "__str__", "__format__", "__hash__", "__reduce__", "__reduce_ex__", "__dir__", "__sizeof__")
Scalar.__getattr__ = _scalar_attribute  # type: ignore[attr-defined]
for _name in (*_MODELS, *_OF_OBJECTS, "__complex__"):
    _each = _scalar_method(_name)
    for _cls in SCALARS.values():
        if hasattr(_cls.real_type, _name):
            setattr(_cls, _name, _each)


# dtypes


def _dtype_value(tracer: TorchTracer, dtype: Any) -> Value:
    tracer.env.set_source(
        dtype, lambda: tracer.env.refer_to(numpy.dtype).call(literal(dtype.char if dtype.isnative else dtype.str))
    )
    return Const(dtype)


@models_each(numpy.dtype, numpy.result_type, numpy.promote_types, numpy.issubdtype, numpy.can_cast)
@models_each(numpy.dtype.__eq__, numpy.dtype.__ne__, numpy.dtype.__str__, numpy.dtype.__repr__)
def of_dtypes(function: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    result = DryRun(tracer, miniature=True).run(function, args, kwargs)
    if isinstance(result, numpy.dtype):
        return _dtype_value(tracer, dtype_of(tracer, Const(result)))
    return Const(result)


@gets(numpy.dtype)
def dtype_attribute(tracer: TorchTracer, dtype: Value, name: str) -> Value:
    if name not in ("kind", "itemsize", "type", "name", "str"):
        raise GraphBreak(f"a NumPy dtype's `{name}` is read")
    return Const(getattr(dtype_of(tracer, dtype), name))


@models_each(numpy.finfo, numpy.iinfo)
def limits(function: Any, tracer: TorchTracer, dtype: Value, /) -> Value:
    dry_run = DryRun(tracer, miniature=True)
    found = dry_run.run(function, [dtype], {})
    source = tracer.env.refer_to(function).call(literal(found.dtype.str))
    return tracer.env.found(found, source)


# To and from torch. Neither side counts the other's writes in a version, so both take `data`.


@models(Tensor.numpy)
def to_numpy(tracer: TorchTracer, tensor: Value, /, *, force: Value = Const(False)) -> Value:
    if tracer.graph.transform_levels:
        raise GraphBreak("a tensor becomes a NumPy array under a torch.func transform")
    if tracer.truth(force):
        tensor = record(tracer, Tensor.cpu, (record(tracer, Tensor.detach, (tensor,)),))
    fake = fake_of(tracer, tensor)
    if fake.device.type != "cpu" or (fake.requires_grad and tracer.graph.modes.grad_enabled):
        raise WillRaise("a tensor that NumPy cannot share")
    if fake.dtype not in NUMPY_DTYPES:
        raise GraphBreak(f"a tensor of {fake.dtype} becomes a NumPy array", HINT)
    return new_array(record(tracer, getattr, (tensor, Const("data"))))


@models(torch.from_numpy)
def from_numpy(tracer: TorchTracer, array: Value, /) -> Value:
    if not is_array(tracer, array):
        raise RunInCPython
    if isinstance(array, Concrete) and array.obj.dtype.kind == "c" and dtype_of(tracer, array).isnative:
        shared: Value = tracer.compute(torch.from_numpy(array.obj), torch.from_numpy, array)
    else:
        require_shared(tracer, array)
        shared = tensor_of(tracer, array)
    return record(tracer, getattr, (shared, Const("data")))
