"""Instances of tensor subclasses, as the graph sees them. Their attributes are those of any other object.

An instance that has elements of its own has a *plain twin*: a `Tensor` over the same memory, with the same history.
A *wrapper* leaves each operator to its `__torch_dispatch__`, so all that torch itself knows of it is its outline.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.capture.interpreter import folding
from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.stretches import OpenItems
from firesteel.capture.interpreter.values import Concrete, Const, Known, Symbolic, Value, Virtual, is_plain, new_tuple
from firesteel.capture.tensors.recording.op_arguments import fake_of, is_tensor, is_wrapper, needs_dispatch, op_of
from firesteel.capture.tensors.recording.operator_calls import record
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.support.interrupts import synchronous
from firesteel.torch_api import overrides
from firesteel.torch_api.autograd import version

# The fields of a virtual instance. No slot can have these names.
TWIN, OUTLINE, VIEWED = "<twin>", "<outline>", "<viewed>"
MOST_NESTED = 2  # sequences in an argument, as in `x[[i], j]`

SUBCLASS_HINT = "Do it on plain tensors, or accept the split."


class _Twins(dict[Value, Known]):
    """The plain twin of each instance from outside."""


def twin_of(tracer: TorchTracer, instance: Value) -> Value:
    """Return the plain twin. That of a wrapper has the outline's sizes, dtype and device, and no values."""
    if is_wrapper(tracer, instance):
        outline = outline_of(tracer, instance)
        options = {name: outline[name] for name in ("dtype", "device")}
        return blank(tracer, torch.empty_strided, (outline["sizes"], outline["strides"]), options)
    if type(instance) is Virtual:
        return instance.fields[TWIN]
    known, twins = tracer.graph.known(instance), tracer.scratch(_Twins)
    if known not in twins:
        try:
            alias = overrides.retyped(known.obj, Tensor)
        except synchronous(RuntimeError):
            raise GraphBreak(f"an operation on a {type(known.obj).__name__} that is not dense", SUBCLASS_HINT) from None
        twins[known] = tracer.compute(alias, overrides.retyped, known, Const(Tensor))
        twins[known].typed = True
        if alias.requires_grad:  # a write makes torch derive a view's history from its base, past the instance
            tracer.graph.read_only.append(fake := fake_of(tracer, twins[known]))
            if version(fake):
                raise RunInCPython
    return twins[known]


def blank(tracer: TorchTracer, factory: Any, args: tuple[Value, ...], options: dict[str, Value]) -> Value:
    """Make a tensor for the sake of its metadata. It stays out of the graph."""
    ops, count = tracer.graph.ops, len(tracer.graph.ops)
    with tracer.graph.overrides.disabled():
        made = record(tracer, factory, args, options)
    for op in ops[count:]:
        op.optional = True
    return made


def outline_of(tracer: TorchTracer, wrapper: Value) -> dict[str, Value]:
    if type(wrapper) is Virtual:
        outline = wrapper.fields[OUTLINE]
    else:
        known = tracer.graph.known(wrapper)
        found = tracer.compute(overrides.outline_of(known.obj), overrides.outline_of, known)
        if tracer.env.is_object(found, None):
            name = type(known.obj).__name__
            raise GraphBreak(f"an operation on a {name}, which computes its own sizes or layout", SUBCLASS_HINT)
        outline = folding.adopt(tracer, found.obj, found.source)
    return dict(zip(overrides.OUTLINE, tracer.unpack(outline), strict=True))


def requires_grad(tracer: TorchTracer, value: Value) -> bool:
    """Tell whether a value is a tensor, of any class, that requires gradients. No override is asked."""
    if not is_tensor(tracer, value):
        return False
    if is_wrapper(tracer, value):
        return tracer.truth(outline_of(tracer, value)["requires_grad"])
    return bool(fake_of(tracer, twin_of(tracer, value) if needs_dispatch(tracer, value) else value).requires_grad)


def new_instance(tracer: TorchTracer, cls: type, twin: Value) -> Virtual:
    """Make an instance over a plain tensor that the program has no other way to reach."""
    op_of(tracer, twin)
    return _new(tracer, cls, {TWIN: twin})


def new_wrapper(tracer: TorchTracer, cls: type, outline: Iterable[Value]) -> Virtual:
    return _new(tracer, cls, {OUTLINE: new_tuple(outline)})


def _new(tracer: TorchTracer, cls: type, fields: dict[str, Value]) -> Virtual:
    if tracer.class_attribute(cls, "__del__") is not None:
        raise GraphBreak(f"a `{cls.__qualname__}` has `__del__`, and only CPython knows when that is due")
    return Virtual(cls, **fields)


# The arguments of a call


def operands_in(tracer: TorchTracer, values: Iterable[Value], depth: int = 0) -> Iterator[Value]:
    """Yield the arguments, and the items of those that are sequences, that no graph can take as they are."""
    for value in values:
        if type(value) is Symbolic:
            continue
        if needs_dispatch(tracer, value):
            yield value
        elif depth < MOST_NESTED and tracer.env.is_instance(value, (tuple, list)):
            items = tracer.items(value)  # the rows of an open sequence are plain tensors
            yield from operands_in(tracer, items.held() if isinstance(items, OpenItems) else items.all(), depth + 1)


def in_dispatch_order(tracer: TorchTracer, operands: Iterable[Value]) -> list[Value]:
    """Keep the first operand of each class: from left to right, but a subclass ahead of its bases."""
    order: dict[type, Value] = {}
    for operand in operands:
        order.setdefault(tracer.env.type_of(operand), operand)
    classes: list[type] = []
    for cls in order:
        classes.insert(next((at for at, other in enumerate(classes) if other in cls.__mro__), len(classes)), cls)
    return [order[cls] for cls in classes]


class Twins:
    """Replaces the instances in one call by their twins, and finds them again among the results."""

    def __init__(self, tracer: TorchTracer) -> None:
        self.tracer = tracer
        self.instances: dict[Value, Value] = {}  # by their twins
        self._twins: dict[Value, Value] = {}

    def unwrap(self, value: Value) -> Value:
        tracer = self.tracer
        if not any(operands_in(tracer, [value])):
            return value
        if tracer.env.is_instance(value, (tuple, list)):
            items = list(map(self.unwrap, tracer.items(value).all()))
            return new_list(items) if tracer.env.is_instance(value, list) else new_tuple(items)
        if not is_tensor(tracer, value):
            return value
        if (instance := tracer.env.canonical(value)) not in self._twins:
            twin = self._twins[instance] = twin_of(tracer, instance)
            self.instances[twin] = value
        return self._twins[instance]

    def rewrap(self, result: Value) -> Value:
        """An operator that returns an operand returns the very instance."""
        if type(result) is Virtual and issubclass(result.cls, tuple):
            return new_tuple(map(self.rewrap, self.tracer.items(result).all()), result.cls)
        return self.instances.get(result, result)


def stand_in_for(tracer: TorchTracer, overriding: Sequence[type], value: Value, depth: int = 0) -> Any:
    """Return an object that torch's parsers take as they take this value, and that has none of the user's code."""
    cls = tracer.env.type_of(value)
    base = Tensor if issubclass(cls, Tensor) else object
    stand_in = overrides.stand_in_class(overriding.index(cls), base) if cls in overriding else base
    if stand_in is not object:
        return overrides.stand_in_tensor(stand_in) if base is Tensor else stand_in()
    if issubclass(cls, (tuple, list)) and depth <= MOST_NESTED:
        items = [stand_in_for(tracer, overriding, item, depth + 1) for item in tracer.items(value).all()]
        return items if issubclass(cls, list) else tuple(items)
    if isinstance(value, Concrete) and (is_plain(cls) or cls is torch.Generator or cls.__module__ == "numpy"):
        return value.obj
    examples: dict[type, object] = {bool: True, int: 1, float: 1.0, str: "", slice: slice(None), type: float}
    return next((example for kind, example in examples.items() if issubclass(cls, kind)), object())
