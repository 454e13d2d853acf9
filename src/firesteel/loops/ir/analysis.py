"""What the steps of a program read and write."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from firesteel.loops import ir

Leaf = TypeVar("Leaf")


def leaves(value: object, kind: type[Leaf]) -> Iterator[Leaf]:
    """The instances of `kind` in nested lists, tuples and dicts."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from leaves(item, kind)
    elif isinstance(value, dict):
        yield from leaves(list(value.values()), kind)


def map_leaves(value: Any, kind: type[Leaf], function: Callable[[Leaf], Any]) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list):
        return [map_leaves(item, kind, function) for item in value]
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return tuple(map_leaves(item, kind, function) for item in value)
    if isinstance(value, Mapping):
        return {key: map_leaves(item, kind, function) for key, item in value.items()}
    return value


def buffers_in(value: object) -> list[ir.Buffer]:
    return [*leaves(value, ir.Buffer), *(view.buffer for view in leaves(value, ir.View))]


def statements(body: Sequence[ir.Statement]) -> Iterator[ir.Statement]:
    """Those inside passes too."""
    for statement in body:
        yield statement
        if isinstance(statement, ir.Pass):
            yield from statement.body


def reads(step: ir.Step) -> list[ir.Buffer]:
    """The buffers that a step only reads. It may read those that it writes, too."""
    match step:
        case ir.Launch():
            return _buffers(step, written=False)
        case ir.Contract():
            return buffers_in(step.operands) + _of_launches(step, written=False)
        case ir.Call():
            return buffers_in((step.args, step.kwargs))
    return []


def writes(step: ir.Step) -> list[ir.Buffer]:
    match step:
        case ir.Launch():
            return _buffers(step, written=True)
        case ir.Contract():
            return buffers_in(step.extras) + _of_launches(step, written=True)
        case ir.Call():
            return buffers_in(step.results)
    return []


def _of_launches(step: ir.Contract, written: bool) -> list[ir.Buffer]:
    between = step.follower and step.follower.between
    return [buffer for launch in step.launches for buffer in _buffers(launch, written) if buffer is not between]


def _buffers(launch: ir.Launch, written: bool) -> list[ir.Buffer]:
    pairs = zip(launch.pointers, launch.kernel.pointers, strict=True)
    return [pointer.buffer for pointer, parameter in pairs if parameter.written == written]
