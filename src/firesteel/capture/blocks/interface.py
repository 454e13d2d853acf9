"""The values that cross into and out of a block, described so that they compare and rebuild in another call.

What comes in has a *form*: all that the block can learn of it without leaving a guard. What goes out has a *template*.
Both number the tensors and containers in the order in which they cross, so aliasing is part of them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from firesteel.capture.interpreter.hash_tables import Table, new_dict
from firesteel.capture.interpreter.storage import Items, new_list
from firesteel.capture.interpreter.values import Const, Known, Symbolic, Value, Virtual, is_ours, is_plain, parts
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.guards.sources import CallSource
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.fakes.shape_cache import UncacheableError

MOST_NESTED = 8  # containers, which may also hold themselves
_STORAGES: dict[type, type] = {list: Items, dict: Table}  # any other container has a tuple


class NotRepeatable(Exception):
    """No summary says all that this call does."""


class Again(NamedTuple):
    """A value that has crossed before."""

    position: int


class NewTensor(NamedTuple):
    op: RecordedOp
    cls: type
    fake: Any  # the call cache's template
    writes: int  # to its memory so far, after which it is no longer what its op made


class NewContainer(NamedTuple):
    cls: type
    parts: list[Template]


Template = Again | NewTensor | NewContainer | Value


class Interface:
    def __init__(self, tracer: TorchTracer) -> None:
        self.tracer = tracer
        self.inputs = tracer.graph.inputs
        self.crossed: dict[Value, object] = {}  # each with its state at the time
        self.objects: list[Value] = []  # that came in, and are told apart by identity alone

    @property
    def tensors(self) -> list[Symbolic]:
        return [value for value in self.crossed if type(value) is Symbolic]

    def is_intact(self) -> bool:
        """Whether nothing that has crossed has been written since."""
        return all(self._state(value) == state for value, state in self.crossed.items())

    def form(self, value: Value, depth: int = 0) -> object:
        if value in self.crossed:
            return Again(list(self.crossed).index(value))
        if type(value) is Const:
            return form_of_constant(value)
        if type(value) is Symbolic and isinstance(value.example, torch.Tensor):
            return self._cross(value, self._form_of_tensor(value))
        if type(value) is Virtual and is_container(value) and depth < MOST_NESTED:
            return self._cross(value, (value.cls, *[self.form(part, depth + 1) for part in parts(value)]))
        if type(value) is Virtual and not is_instance(value):
            raise NotRepeatable
        self.objects.append(value)
        return value

    def template(self, value: Value, depth: int = 0) -> Template:
        if value in self.crossed:
            return Again(list(self.crossed).index(value))
        if type(value) is Symbolic and isinstance(value.example, torch.Tensor):
            return self._cross(value, self._template_of_tensor(value))
        if type(value) is Known and value not in self.objects:
            if any(type(each) is CallSource and each.serial for each in value.source.walk()):
                raise NotRepeatable  # each call would make another
        if type(value) is Virtual and value not in self.objects:
            if not is_container(value) or depth >= MOST_NESTED:
                raise NotRepeatable
            return self._cross(
                value, NewContainer(value.cls, [self.template(part, depth + 1) for part in parts(value)])
            )
        return value

    def build(self, template: Template, ops: Mapping[RecordedOp, RecordedOp], move: Callable[[Known], Value]) -> Value:
        """Make a template's value in another call, which has copies of its `ops`."""
        value: Value
        match template:
            case Again(position):
                return list(self.crossed)[position]
            case NewTensor(op, cls, fake, writes):
                ops[op].example = self.inputs.cache.rebuild(fake, self._fakes())
                aliases = self.inputs.cache.aliases(ops[op].example)
                aliases.writes = writes if aliases.root is ops[op].example else aliases.writes
                value = Symbolic(cls, ops[op].example, ops[op])
            case NewContainer(cls, templates):
                items = [self.build(each, ops, move) for each in templates]
                if cls is dict:
                    value = new_dict(self.tracer, zip(items[::2], items[1::2], strict=True))
                else:
                    value = new_list(items) if cls is list else Virtual(cls, tuple(items))
            case _:
                return move(template) if type(template) is Known else template
        self._cross(value, None)
        return value

    def _cross(self, value: Value, result: Any) -> Any:
        self.crossed[value] = self._state(value)
        return result

    def _state(self, value: Value) -> object:
        if type(value) is Symbolic:
            return self.inputs.cache.aliases(value.example).writes, dict(value.fields)
        assert type(value) is Virtual
        return parts(value)

    def _fakes(self) -> list[torch.Tensor]:
        return [each.example for each in self.tensors]

    def _form_of_tensor(self, value: Symbolic) -> Hashable:
        fake, cache = value.example, self.inputs.cache
        if value.fields or (metadata := cache.key((fake,), {}, [fake])) is None:
            raise NotRepeatable
        aliases = cache.aliases(fake)
        given = aliases.root is not fake and self.inputs.aliased_by(fake)
        sharing = [(each.node is value.node, cache.aliases(each.example) is aliases) for each in self.tensors]
        return value.cls, metadata, _is_leaf(fake), value in self.tracer.env.stand_ins, given and given.source, *sharing

    def _template_of_tensor(self, value: Symbolic) -> NewTensor:
        fake, cache = value.example, self.inputs.cache
        aliases = cache.aliases(fake)
        is_of_an_input = aliases.root is not fake and self.inputs.aliased_by(fake)
        is_of_an_argument = any(cache.aliases(each) is aliases for each in self._fakes())
        is_second_name = any(each.node is value.node for each in self.tensors)
        if value.fields or value.node.target is None or is_second_name or (is_of_an_input and not is_of_an_argument):
            raise NotRepeatable
        if aliases in self.tracer.graph.watched or value in self.tracer.env.stand_ins:  # by a rolled loop
            raise NotRepeatable
        _is_leaf(fake)
        try:
            return NewTensor(value.node, value.cls, cache.template(fake, self._fakes()), aliases.writes)
        except UncacheableError:
            raise NotRepeatable from None


class _Same:
    """Compares an object by identity, and runs none of its code."""

    def __init__(self, obj: object) -> None:
        self.obj = obj

    def __eq__(self, other: object) -> bool:
        return type(other) is _Same and other.obj is self.obj

    def __hash__(self) -> int:
        return id(self.obj)


def form_of_constant(value: Const) -> object:
    return (type(value.obj), repr(value.obj)) if is_plain(type(value.obj)) else _Same(value.obj)


def is_container(value: Virtual) -> bool:
    if value.fields or type(value.content) is not _STORAGES.get(value.cls, tuple):
        return False
    return value.cls is not dict or all(type(key) is Const for key in parts(value)[::2])


def is_instance(value: Virtual) -> bool:
    """Whether all of an object's state is in its `__dict__`, where no read escapes notice."""
    return value.content is None and value.fields.keys() == {"__dict__"} and not is_ours(value.cls)


def _is_leaf(fake: torch.Tensor) -> bool:
    try:
        return fake.is_leaf
    except synchronous(RuntimeError):  # a view of a parameter that was made and written under `no_grad`
        raise NotRepeatable from None
