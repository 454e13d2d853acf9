"""Subscripts that hold a changing int. torch's own would fix it to its present value."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture.tensors import scalars
from firesteel.capture.tensors.arguments import is_tensor, tensor_step
from firesteel.capture.tensors.steps import Step
from firesteel.capture.values import Const, Value, new_tuple
from firesteel.torch_api.tracing import constant_of

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer


def select_changing(tracer: Tracer, tensor: Value, index: Value) -> tuple[Value, Value]:
    """Apply the changing ints with `select`, ahead of the rest as eager does. Gives that view and what is left."""
    items = list(tracer.items(index).all()) if tracer.world.type_of(index) is tuple else [index]
    if not any(_changes(tracer, item) for item in items):
        return tensor, index
    widths: list[Any] = [_width(tracer, item) for item in items]
    rank = tensor_step(tracer, tensor).example.dim()
    if None in widths or widths.count(...) > 1 or (used := sum(each for each in widths if each is not ...)) > rank:
        return tensor, index
    widths = [rank - used if each is ... else each for each in widths]
    for position in reversed(range(len(items))):
        if _changes(tracer, items[position]):
            tensor = tracer.apply(torch.Tensor.select, tensor, Const(sum(widths[:position])), items.pop(position))
    return tensor, new_tuple(items)


def _changes(tracer: Tracer, item: Value) -> bool:
    if type(item) is Const or tracer.world.type_of(item) is not int:
        return False
    step = scalars.argument(tracer.graph, item)
    return type(step) is Step and type(constant_of(step.example)) is not int


def _width(tracer: Tracer, item: Value) -> Any:
    """How many dimensions a part of a subscript stands for: a number, the ellipsis, or None if it is unusual."""
    cls = tracer.world.type_of(item)
    if is_tensor(tracer, item):
        fake = tensor_step(tracer, item).example
        return fake.dim() if fake.dtype in (torch.bool, torch.uint8) else 1
    if cls is list:
        return 1 if all(tracer.world.type_of(each) is int for each in tracer.items(item).all()) else None
    return {int: 1, slice: 1, type(None): 0, type(...): ...}.get(cls)
