"""Rewrites subscripts and sizes that hold a changing int or a 0-d int tensor, on which torch would specialize."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from firesteel.capture.interpreter.values import Const, Value, Virtual, new_tuple
from firesteel.capture.tensors.recording import symbolic_numbers
from firesteel.capture.tensors.recording.op_arguments import fake_of, is_tensor
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer

# Eager accepts a 0-d int tensor as a size in these.
_SIZED_FACTORIES = frozenset("zeros ones empty full rand randn arange randperm".split())
_SIZED_METHODS = frozenset(
    "view reshape expand repeat narrow topk split pad new_zeros new_ones new_empty new_full".split()
)


def rewrite(tracer: TorchTracer, function: Any, name: str, args: Sequence[Value]) -> tuple[Any, Sequence[Value]]:
    """Return an equivalent call that keeps such ints symbolic."""
    if name in ("__getitem__", "__setitem__") and len(args) > 1:
        if name == "__getitem__" and tracer.graph.batch_levels and (indices := _batched_indices(tracer, args[1])):
            return torch.ops.aten.index.Tensor, (args[0], indices)
        return function, (*_select_changing(tracer, *args[:2]), *args[2:])
    if name in _SIZED_METHODS or name in _SIZED_FACTORIES:
        first = name in _SIZED_METHODS
        return function, (*args[:first], *(_with_ints(tracer, arg) for arg in args[first:]))
    return function, args


def _select_changing(tracer: TorchTracer, tensor: Value, index: Value) -> tuple[Value, Value]:
    """Apply the changing ints with `select`, ahead of the rest as eager does. Return the view and the rest."""
    given = list(tracer.items(index).all()) if tracer.env.type_of(index) is tuple else [index]
    items = [_with_int_bounds(tracer, item) for item in given]
    index = index if items == given else new_tuple(items)
    if not any(_changes(tracer, item) for item in items):
        return tensor, index
    widths: list[Any] = [_width(tracer, item) for item in items]
    rank = fake_of(tracer, tensor).dim()
    if None in widths or widths.count(...) > 1 or (used := sum(each for each in widths if each is not ...)) > rank:
        return tensor, index
    widths = [rank - used if each is ... else each for each in widths]
    for position in reversed(range(len(items))):
        if _changes(tracer, items[position]):
            place = tracer.apply(operator.index, items.pop(position))
            tensor = tracer.apply(torch.Tensor.select, tensor, Const(sum(widths[:position])), place)
    return tensor, new_tuple(items)


def _batched_indices(tracer: TorchTracer, index: Value) -> Value | None:
    """Under vmap a 0-d int tensor may be batched, and must gather. Return the subscript as a tuple of tensors."""
    items = list(tracer.items(index).all()) if tracer.env.type_of(index) is tuple else [index]
    in_tensors = [_holds_an_int(tracer, item) for item in items]
    if not any(in_tensors) or not all(held or tracer.env.type_of(item) is int for held, item in zip(in_tensors, items)):
        return None
    like = items[in_tensors.index(True)]
    return new_tuple([
        item if held else tracer.apply(torch.Tensor.new_full, like, new_tuple([]), item)
        for held, item in zip(in_tensors, items)
    ])  # fmt: skip


def _with_ints(tracer: TorchTracer, sizes: Value) -> Value:
    """Replace each 0-d int tensor in a size, or in a sequence of sizes, by its value."""
    if tracer.env.type_of(sizes) in (tuple, list):
        given = tracer.items(sizes).all()
        if any(_holds_an_int(tracer, size) for size in given):
            return new_tuple([_with_ints(tracer, size) for size in given])
    return tracer.apply(operator.index, sizes) if _holds_an_int(tracer, sizes) else sizes


def _holds_an_int(tracer: TorchTracer, value: Value) -> bool:
    if not is_tensor(tracer, value):
        return False
    fake = fake_of(tracer, value)
    return not fake.dim() and fake.dtype in (torch.int64, torch.int32, torch.int16, torch.int8)


def _changes(tracer: TorchTracer, item: Value) -> bool:
    if tracer.env.type_of(item) is int:
        return symbolic_numbers.is_changing(tracer.graph, item)
    return _holds_an_int(tracer, item)


def _with_int_bounds(tracer: TorchTracer, item: Value) -> Value:
    if tracer.env.type_of(item) is not slice:
        return item
    bounds = {name: tracer.env.field(item, name) for name in ("start", "stop", "step")}
    read = {name: tracer.apply(operator.index, bound) for name, bound in bounds.items() if is_tensor(tracer, bound)}
    return Virtual(slice, **bounds | read) if read else item


def _width(tracer: TorchTracer, item: Value) -> Any:
    """Return how many dimensions an item of a subscript consumes: a number, `...`, or None if it is unusual."""
    cls = tracer.env.type_of(item)
    if is_tensor(tracer, item):
        fake = fake_of(tracer, item)
        return fake.dim() if fake.dtype in (torch.bool, torch.uint8) else 1
    if cls is list:
        return 1 if all(tracer.env.type_of(each) is int for each in tracer.items(item).all()) else None
    return {int: 1, slice: 1, type(None): 0, type(...): ...}.get(cls)
