"""Finds the tensors in a call's result, so that the graph returns a contiguous copy of each and no object is built."""

import dataclasses
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from firesteel.capture.interpreter.exits import GraphBreak
from firesteel.capture.interpreter.tracer import Tracer, models
from firesteel.capture.interpreter.values import Const, Value, Virtual, held_by, is_plain, new_tuple, parts, shown_type


class Field(NamedTuple):
    """A step of a path that takes an attribute. Any other is a key or a position."""

    name: str


Path = tuple[object, ...]


def follow(root: Any, path: Path) -> Any:
    for step in path:
        root = getattr(root, step.name) if isinstance(step, Field) else root[step]
    return root


def call_for_tensors(target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return tensors_of(target(*args, **kwargs))


def tensors_of(result: Any) -> Any:
    """Traced, it gives a pair of a path and a tensor for each tensor in `result`."""
    return result


def _dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


@models(tensors_of)
def _tensors_of(tracer: Tracer, result: Value) -> Value:
    found = list(_walk(tracer, result, (), (), is_listed=True))
    return new_tuple(new_tuple([Const(path), tracer.run(tracer.inline(_dense_copy, each))]) for path, each in found)


def _walk(
    tracer: Tracer, value: Value, path: Path, within: tuple[Value, ...], is_listed: bool
) -> Iterator[tuple[Path, Value]]:
    """`is_listed`: the program returns this very value, and not merely an object that has it as an attribute."""
    cls = shown_type(tracer.env.type_of(value))
    if issubclass(cls, torch.Tensor):
        if tracer.constant(tracer.attribute(value, "dtype")).is_complex:
            raise GraphBreak("the result has a complex tensor", "Return `torch.view_as_real` of it.")
        yield path, value
    elif is_listed and (cls in (int, float, bool, complex) or cls.__module__ == "numpy"):
        what = "a NumPy value" if cls.__module__ == "numpy" else f"a Python {cls.__name__}"
        raise GraphBreak(f"the result has {what}", "An export returns tensors, so make it one or leave it out.")
    elif value not in within and not is_plain(cls):
        is_container = issubclass(cls, (tuple, list, deque, dict)) or dataclasses.is_dataclass(cls)
        for step, child in _children(tracer, value, cls):
            yield from _walk(tracer, child, (*path, step), (*within, value), is_listed and is_container)


def _hides_tensors(tracer: Tracer, value: Virtual) -> bool:
    """Whether an object holds a tensor other than in an attribute."""
    attributes = {"__dict__", *(name for base in value.cls.__mro__ for name in vars(base).get("__slots__", ()))}
    named = [part for name, part in value.fields.items() if name in attributes]
    held = held_by(part for part in parts(value) if part not in named)
    return any(each is not value and issubclass(tracer.env.type_of(each), torch.Tensor) for each in held)


def _children(tracer: Tracer, value: Value, cls: type) -> list[tuple[object, Value]]:
    """An object from before the call, such as a cache that is handed back, is no result of it."""
    if issubclass(cls, dict):
        return [(tracer.constant(key), item) for key, item in tracer.table(value).entries()]
    if issubclass(cls, (tuple, list, deque)):
        items, names = tracer.items(value).all(), getattr(cls, "__match_args__", ())
        return list(zip(map(Field, names), items) if len(names) == len(items) else enumerate(items))
    if dataclasses.is_dataclass(cls):
        return [(Field(each.name), tracer.attribute(value, each.name)) for each in dataclasses.fields(cls)]
    if type(value) is not Virtual:
        return []
    if issubclass(cls, Iterator) or (cls is not types.FunctionType and _hides_tensors(tracer, value)):
        raise GraphBreak(f"the result has a {cls.__name__}, in which no tensor has a name", "Return a tuple or a dict.")
    names = [name for base in cls.__mro__ for name in vars(base).get("__slots__", ()) if name in value.fields]
    fields = [(name, value.fields[name]) for name in names if name != "__dict__"]
    if attributes := value.fields.get("__dict__"):
        fields += [(tracer.constant(key), item) for key, item in tracer.table(attributes).entries()]
    return [(Field(name), item) for name, item in fields]
