"""Observes one call of a module while it is traced as usual: what it reads, records and returns.

A block must leave all outside itself as it found it, with one exception. A method of an object that it was passed,
such as a key-value cache's `update`, is a *callout*: it is left out of the summary, and traced anew in each call.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from firesteel.capture.blocks.interface import Interface, NotRepeatable, Template
from firesteel.capture.blocks.surroundings import Surroundings
from firesteel.capture.cached_calls import CachedCalls
from firesteel.capture.interpreter import attributes
from firesteel.capture.interpreter.frames import Frame
from firesteel.capture.interpreter.hash_tables import new_keywords
from firesteel.capture.interpreter.tracer import Keywords, Outcome
from firesteel.capture.interpreter.values import (
    Concrete,
    Const,
    Known,
    Value,
    Virtual,
    held_by,
    is_const,
    is_copied,
    is_plain,
    new_tuple,
    parts,
)  # fmt: skip
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.guards.kinds import Equals
from firesteel.guards.sources import is_setting, literal

_OF_ONE_BLOCK = "of one block"  # marks the keys of the guards that other blocks need not pass


@dataclass
class Stretch:
    """The ops up to a callout or to the return, and the values that then leave."""

    start: int  # where they were among the graph's
    ops: Sequence[RecordedOp]
    leaving: Template  # a callout's arguments and keywords, or the result
    method: Value | None = None
    answer: object = None  # the form of what the method returns


class Lookup(NamedTuple):
    obj: Value
    name: str
    function: Value


class Visit:
    """One observed call. `close` is told at its end whether it can be repeated."""

    def __init__(self, tracer: TorchTracer, module: Known, interface: Interface, close: Callable[[bool], None]) -> None:
        self.tracer, self.module, self.interface, self._close = tracer, module, interface, close
        self.stack = tracer.stack()
        self._graph = tracer.graph.ops  # whose address is in the context
        self.stretches: list[Stretch] = []
        self.metas: dict[RecordedOp, dict[str, Any]] = {}  # as they were at the return
        self.touched: set[Value] = set()
        self.touched_by_callouts: set[Value] = set()
        self.surroundings = Surroundings(tracer)
        self.lookups: dict[Value, Lookup] = {}  # by the bound method that each gave
        self.unsettled: set[int] = set()  # the addresses of what it reads with pending writes, once it has returned
        self.indices: set[Known] = set()  # the module's own ints that callouts were given
        self._frame: Frame | None = None
        self._in_callout = False
        tracer.observer = self
        self._resume()

    def follow(self, outcome: Outcome) -> Outcome:
        """Go on observing until the call has returned."""
        self._frame = outcome if isinstance(outcome, Frame) else None
        return when_done(outcome, self._observing(self._end))

    @property
    def is_live(self) -> bool:
        """False once it is over, or an exception has left it."""
        return self.tracer.observer is self and (self._frame is None or self._frame in self.tracer.frames)

    def is_own(self, value: Value) -> bool:
        """Whether a value was reached through the module."""
        return type(value) is Known and value.source.depends_on(self.module.source)

    def is_disturbed_by(self, touched: Collection[Value]) -> bool:
        return not (self.unsettled.isdisjoint(addresses_of(touched)) and self.unsettled.isdisjoint(map(id, touched)))

    def stop(self, *, is_repeatable: bool = False) -> None:
        self.tracer.observer = self.tracer.env.touched = None
        self._close(is_repeatable)

    # Callouts

    def look_up(self, obj: Value, name: str) -> Value | None:
        if self._in_callout or obj not in self.interface.objects or not self.is_live:
            return None
        env = self.tracer.env
        env.touched = None
        function = method_of(self.tracer, obj, name)
        env.touched = self.touched
        if function is None:
            return None
        method = Virtual(types.MethodType, __func__=function, __self__=obj)
        self.lookups[method] = Lookup(obj, name, function)
        return method

    def call(self, method: Value, args: Sequence[Value], kwargs: Keywords) -> Outcome | None:
        if self._in_callout or method not in self.lookups or not self.is_live:
            return None
        self._observing(self._leave)(bundle(self.tracer, args, kwargs))
        if not self.is_live:
            return None
        self.stretches[-1].method, self._in_callout = method, True
        self.tracer.env.touched = self.touched_by_callouts
        constants: dict[Value, Value] = {each: as_index(self.tracer, each) for each in self.indices}
        args = [constants.get(each, each) for each in args]
        kwargs = {name: constants.get(each, each) for name, each in kwargs.items()}
        return when_done(self.tracer.call(method, args, kwargs), self._observing(self._come_back))

    def _leave(self, arguments: Virtual) -> None:
        self._pause(arguments)
        tracer = self.tracer
        direct = [each for group in parts(arguments) if type(group) is Virtual for each in parts(group)]
        nested = held_by(each for each in direct if type(each) is Virtual and each not in self.interface.objects)
        if any(map(self.is_own, nested)):
            raise NotRepeatable
        for value in direct:
            if type(value) is Known and self.is_own(value):
                # The callout gets a constant, so that what it asks of this number is not taken for the block's own.
                is_index = tracer.env.type_of(value) is int and is_setting(value.source) and not is_copied(value.obj)
                if not is_index or tracer.graph.inputs.follows_a_change(value.source):
                    raise NotRepeatable
                self.indices.add(value)

    def _come_back(self, answer: Value) -> None:
        count = len(self.interface.objects)
        self.stretches[-1].answer = form_of_answer(self.interface, answer)
        if len(self.interface.objects) > count:  # another call's would be other objects
            raise NotRepeatable
        self._in_callout = False
        self._resume()

    # Stretches

    def _observing(self, step: Callable[[Any], None]) -> Callable[[Any], None]:
        def observe(value: Value) -> None:
            if self.tracer.observer is self:
                try:
                    step(value)
                except NotRepeatable:
                    self.stop()

        return observe

    def _resume(self) -> None:
        self._start, self._effects = len(self.tracer.graph.ops), self._count_effects()
        self.tracer.env.touched = self.touched

    def _pause(self, leaving: Value) -> None:
        self.tracer.env.touched = None
        if self._in_callout or self._count_effects() != self._effects or not self.interface.is_intact():
            raise NotRepeatable
        ops = self.tracer.graph.ops[self._start :]
        self.stretches.append(Stretch(self._start, ops, self.interface.template(leaving)))

    def _count_effects(self) -> object:
        tracer = self.tracer
        return len(tracer.env.writes), len(tracer.scratch(CachedCalls).made), tracer.graph.context()

    def _end(self, result: Value) -> None:
        self._pause(result)
        tracer, addresses = self.tracer, addresses_of(self.touched)
        now = Surroundings(tracer, addresses)
        held = [each for address in now.written for each in now.held.get(address, ())]
        # A replay skips the writes that the block undoes, so no callout may look at those objects.
        self.unsettled = now.written | {id(each) for each in held if type(each) is Virtual}
        self.metas = {op: dict(op.meta) for each in self.stretches for op in each.ops if op.meta}
        own = [each for each in self.touched if self.is_own(each)]
        has_effects = not (now.agrees_with(self.surroundings, addresses) and now.written.isdisjoint(addresses_of(own)))
        reads_a_change = any(map(self.is_own, held)) or self.is_disturbed_by(self.touched_by_callouts)
        reads_an_object = any(type(each) is Virtual and each in self.touched for each in self.interface.objects)
        reads_data = any(each.node in tracer.graph.evaluated for each in self.interface.tensors)
        marks_a_callout = len(self.stretches) > 1 and self.metas  # as a checkpoint around one does
        is_open = reads_a_change or reads_an_object or reads_data or marks_a_callout
        self.stop(is_repeatable=not (has_effects or is_open))


def addresses_of(values: Iterable[Value | None]) -> set[int]:
    return {id(each.obj) for each in values if isinstance(each, Concrete)}


def when_done(outcome: Outcome, tell: Callable[[Value], None]) -> Outcome:
    if isinstance(outcome, Frame):
        outcome.on_return += (tell,)
    else:
        tell(outcome)
    return outcome


def bundle(tracer: TorchTracer, args: Sequence[Value], kwargs: Keywords) -> Virtual:
    return new_tuple([new_tuple(args), new_keywords(tracer, dict(kwargs))])


def form_of_answer(interface: Interface, answer: Value) -> object:
    if not interface.is_intact():
        raise NotRepeatable
    return interface.form(answer), interface.tracer.graph.context()


def method_of(tracer: TorchTracer, obj: Value, name: str) -> Value | None:
    """Return the function behind `obj.name`, if that is an ordinary method of an ordinary object."""
    cls = tracer.env.type_of(obj)
    if issubclass(cls, (torch.Tensor, torch.nn.Module)) or is_plain(cls) or not attributes.has_dict(cls):
        return None
    function = tracer.class_attribute(cls, name)
    is_ordinary = is_const(tracer.class_attribute(cls, "__getattribute__"), object.__getattribute__)
    if function is None or not is_ordinary or tracer.env.type_of(function) is not types.FunctionType:
        return None
    return function if attributes.instance_table(tracer, obj).get(Const(name)) is None else None


def as_index(tracer: TorchTracer, value: Known) -> Const:
    """Specialise on an int that tells the blocks apart, without a guard that the other blocks would have to pass."""
    tracer.env.guard(Equals(value.source, literal(value.obj)), about=(_OF_ONE_BLOCK, value.source.text))
    return Const(value.obj)


def is_of_one_block(key: Hashable) -> bool:
    return type(key) is tuple and key[0] is _OF_ONE_BLOCK
