"""Numbers and text: conversions, and the pure functions and methods of plain values."""

import cmath
import math
import operator
import os
import re
import sys
import types
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from firesteel.capture.builtins.descriptors import call_special
from firesteel.capture.builtins.operator_dispatch import ARITHMETIC, COMPARISONS, all_plain, fold_numbers
from firesteel.capture.interpreter import containers, folding
from firesteel.capture.interpreter.calls import BUILTIN_METHODS
from firesteel.capture.interpreter.exits import GraphBreak, WillRaise
from firesteel.capture.interpreter.folding import as_base_value
from firesteel.capture.interpreter.frames import Frame
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.tracer import Model, Outcome, Tracer, models, models_each, rule
from firesteel.capture.interpreter.values import NONE, NOT_IMPLEMENTED, Const, Symbolic, Value, Virtual, is_plain
from firesteel.runtime.polyfills.operations import special_method

BINARY_METHODS = {f"__{side}{name}__" for name in (*ARITHMETIC, "divmod") for side in ("", "r")}
BINARY_METHODS |= {f"__{name}__" for name in COMPARISONS}
PURE_FUNCTIONS: tuple[Any, ...] = (
    bin, chr, hex, oct, ord, complex, bytes, sys.intern, sys.getfilesystemencoding, os.fspath, re.compile, re.escape,
    re.match, re.search, re.fullmatch, re.findall, re.split, re.sub, str.maketrans,
)  # fmt: skip
PURE_NUMPY = {"prod", "sum", "round", "clip", "mean", "max", "min", "isscalar", "isclose"}


def pure(function: Callable[..., Any]) -> Model:
    def model(tracer: Tracer, /, *args: Value, **kwargs: Value) -> Value:
        operands = [_drained(tracer, arg) if function is bytes else as_base_value(tracer, arg) for arg in args]
        return folding.fold(tracer, function, operands, kwargs) if kwargs else fold_numbers(tracer, function, *operands)

    return model


def _drained(tracer: Tracer, value: Value) -> Value:
    """Turn a virtual iterator into a list, as the function would have exhausted it anyway."""
    if type(value) is Virtual and tracer.class_attribute(value.cls, "__next__") is not None:
        return new_list(tracer.unpack(value))
    return as_base_value(tracer, value)


def folds(*functions: Callable[..., Any]) -> None:
    """Register pure functions, which are folded on plain operands."""
    for function in functions:
        models(function)(pure(function))


folds(*PURE_FUNCTIONS, slice.indices, slice.__repr__, dict.__repr__)


@rule
def pure_function(target: Any) -> Model | None:
    cls, numpy = type(target), sys.modules.get("numpy")
    if cls is types.BuiltinFunctionType and target.__self__ in (math, cmath):
        return partial(_math, target)
    if numpy is not None:
        is_numpy = str(cls.__module__).startswith("numpy")
        is_listed = is_numpy and any(target is vars(numpy).get(name) for name in PURE_NUMPY)
        if cls is numpy.ufunc or is_listed or (cls is type and target.__module__ == "numpy" and is_plain(target)):
            return pure(target)
    return None


def _math(function: Callable[..., Any], tracer: Tracer, /, *args: Value, **kwargs: Value) -> Outcome:
    name = function.__name__
    if name in ("prod", "fsum") and args:
        items = tracer.unpack(args[0])
        if name == "prod" and any(type(item) is Symbolic for item in items):
            return reduce(partial(tracer.apply, operator.mul), items, kwargs.get("start", Const(1)))
        args = (new_list(items), *args[1:])
    elif len(args) == 1 and not all_plain(tracer, *args):
        if name in ("floor", "ceil", "trunc") and tracer.class_attribute(tracer.env.type_of(args[0]), f"__{name}__"):
            return call_special(tracer, args[0], f"__{name}__")
        if tracer.class_attribute(tracer.env.type_of(args[0]), "__float__"):
            args = (tracer.apply(float, args[0]),)
    return pure(function)(tracer, *args, **kwargs)


@rule
def plain_method(target: Any) -> Model | None:
    if type(target) not in BUILTIN_METHODS:
        return None
    owner, name = target.__objclass__, target.__name__
    is_numpy = owner.__module__ == "numpy" and owner.__name__ == "generic"
    if not (is_plain(owner) or is_numpy) or name in ("__iter__", "__reversed__", "__getattribute__", "__setattr__"):
        return None
    return partial(_plain_method, target)


def _plain_method(method: Any, tracer: Tracer, /, *args: Value, **kwargs: Value) -> Outcome:
    name = method.__name__
    formats = method.__objclass__ is str and name in ("format", "__mod__")
    if len(args) == 2 and not formats:
        own, other = args
        if name == "join":
            if not tracer.is_iterable(other):
                raise WillRaise("a join of what is not iterable")
            args = own, new_list([as_base_value(tracer, part) for part in containers.fast_items(tracer, other)])
        elif name in BINARY_METHODS and not all_plain(tracer, as_base_value(tracer, other)):
            return NOT_IMPLEMENTED
        elif name == "__getitem__" and tracer.env.type_of(other) is not slice and not all_plain(tracer, other):
            args = own, as_index(tracer, other)
    operands = [arg if formats and position else as_base_value(tracer, arg) for position, arg in enumerate(args)]
    return folding.fold(tracer, method, operands, kwargs)


RETURNS = {"__str__": str, "__repr__": str, "__format__": str, "__int__": int, "__index__": int, "__float__": float}


def _checked(kind: type, obj: Any, name: str, /, *args: Any) -> Any:
    result = special_method(obj, name)(*args)
    if type(result) is kind:
        return result
    if not isinstance(result, kind):
        wanted = "string" if kind is str else kind.__name__
        raise TypeError(f"{name} returned non-{wanted} (type {type(result).__name__})")
    return result if kind is str else kind(result)


def converted(tracer: Tracer, obj: Value, name: str, *args: Value) -> Outcome:
    """Call a special method, and check the type of what a Python one returns."""
    outcome = call_special(tracer, obj, name, *args)
    if isinstance(outcome, Frame) and not outcome.is_own and name in RETURNS:
        return tracer.inline(_checked, Const(RETURNS[name]), obj, Const(name), *args)
    return outcome


@models_each(operator.neg, operator.pos, operator.invert, operator.index, operator.abs)
@models_each(abs, round, int, float, str, repr, ascii)
def unary(function: Any, tracer: Tracer, /, *args: Value, **kwargs: Value) -> Outcome:
    """Fold on plain values, and otherwise call the special method that is named after the builtin."""
    if not args or all_plain(tracer, args[0]):
        return folding.fold(tracer, function, args, kwargs) if kwargs else fold_numbers(tracer, function, *args)
    cls, more = tracer.env.type_of(args[0]), [*args[1:], *kwargs.values()]
    if more and (function is not round or len(more) > 1 or kwargs.keys() - {"ndigits"}):
        raise GraphBreak(f"`{function.__name__}` of a {cls.__name__} is given more arguments")
    more = [each for each in more if not tracer.env.is_object(each, None)]
    for name in {int: ["__int__", "__index__"], ascii: []}.get(function, [f"__{function.__name__}__"]):
        if tracer.class_attribute(cls, name) is not None:
            return converted(tracer, args[0], name, *more)
    raise WillRaise(f"`{function.__name__}` of a {cls.__name__}")


@models(format)
def format_value(tracer: Tracer, value: Value, spec: Value = Const(""), /) -> Outcome:
    if tracer.env.type_of(value) is str and type(spec) is Const and spec.obj == "":
        return value
    if all_plain(tracer, value):
        return folding.fold(tracer, format, [value, spec])
    if not tracer.env.is_instance(spec, str):
        raise WillRaise("a format that is no string")
    return converted(tracer, value, "__format__", spec)


@models(object.__format__)
def format_object(tracer: Tracer, value: Value, spec: Value, /) -> Outcome:
    if tracer.truth(spec):
        raise WillRaise("a format for an object that takes none")
    return tracer.call(Const(str), [value])


models(object.__str__)(lambda tracer, value, /: tracer.call(Const(repr), [value]))


def as_index(tracer: Tracer, value: Value) -> Value:
    if (cls := tracer.env.type_of(value)) is int:
        return value
    if tracer.class_attribute(cls, "__index__") is None:
        raise WillRaise(f"a {cls.__name__} is used as an integer")  # in the words of whatever wanted one
    return tracer.apply(operator.index, value)


class RangeBounds(dict[Value, Callable[[], Sequence[Value]]]):
    """The start, stop and step of each range that was made from numbers that vary, in terms of those."""


@models(range)
def make_range(tracer: Tracer, /, *bounds: Value) -> Value:
    numbers = [as_index(tracer, bound) for bound in bounds]
    steps = folding.fold(tracer, range, numbers)
    if type(steps) is not Const:
        start_and_stop = [Const(0), *numbers] if len(numbers) == 1 else numbers
        tracer.scratch(RangeBounds)[steps] = lambda: [*start_and_stop, Const(1)][:3]
    return steps


def bounds_of(tracer: Tracer, steps: Value) -> tuple[Value, Value, int]:
    """Return a range's start and stop as symbols where they change from call to call, and its step."""
    made = tracer.scratch(RangeBounds).get(steps)
    start, stop, step = made() if made else [tracer.attribute(steps, name) for name in ("start", "stop", "step")]
    start, stop = (tracer.graph.operate(operator.add, each, Const(0)) or each for each in (start, stop))
    return start, stop, tracer.constant(step)


@models(slice)
def make_slice(tracer: Tracer, /, *bounds: Value) -> Value:
    if not 1 <= len(bounds) <= 3:
        raise WillRaise("a slice of the wrong number of bounds")
    start, stop, step = (NONE, *bounds, NONE) if len(bounds) == 1 else (*bounds, NONE)[:3]
    return Virtual(slice, start=start, stop=stop, step=step)


@models_each(slice.__eq__, slice.__ne__)
def _compare_slices(method: Any, tracer: Tracer, left: Value, right: Value, /) -> Value:
    return folding.fold(tracer, method, [left, right]) if tracer.env.type_of(right) is slice else NOT_IMPLEMENTED
