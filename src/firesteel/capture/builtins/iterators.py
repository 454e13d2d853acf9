"""`iter` and `next`: cursors over built-in containers, generators, and iterators from outside."""

from __future__ import annotations

import itertools
import sys
import types
from collections import OrderedDict, deque
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from firesteel.capture.builtins import lazy_iterators, real_iterators
from firesteel.capture.builtins.mappings import READABLE, VIEWS, viewed
from firesteel.capture.builtins.sequences import methods
from firesteel.capture.interpreter import generators
from firesteel.capture.interpreter.calls import call_method, listing_of
from firesteel.capture.interpreter.exits import GraphBreak, Raised, RunInCPython, WillRaise, throw
from firesteel.capture.interpreter.frames import Frame, Outcome
from firesteel.capture.interpreter.registry import builds, gets, models
from firesteel.capture.interpreter.set_order import SETS, in_order
from firesteel.capture.interpreter.storage import Items, Table
from firesteel.capture.interpreter.values import DONE, NONE, Const, Known, Value, Virtual, new_tuple
from firesteel.runtime.polyfills import iterators, operations, stdlib
from firesteel.runtime.polyfills.operations import type_name

if TYPE_CHECKING:
    from firesteel.capture.emit.epilogue import Writer
    from firesteel.capture.interpreter.tracer import Tracer

SAMPLES: list[Any] = [(), [], deque(), range(0), "", b"", {}, OrderedDict(), {}.values(), {}.items()]
CURSOR_TYPES: set[type] = {type(iter(sample)) for sample in (*SAMPLES, {0}, range(1 << 70), "é")}
CURSOR_TYPES |= {type(reversed(sample)) for sample in SAMPLES} - lazy_iterators.LAZY_TYPES
# A step of one of these calls the user's function, which is lost to the compiler if CPython takes that step.
CALLING_TYPES = {each.stands_for for each in lazy_iterators.STAND_INS.values() if issubclass(each, iterators.Calling)}
CALLING_TYPES = CALLING_TYPES - {itertools.groupby} | {iterators.ByPosition.stands_for, iterators.Until.stands_for}
BUILT_IN_TYPES = CURSOR_TYPES | lazy_iterators.LAZY_TYPES


@dataclass
class Cursor:
    """A built-in iterator over `container`. The call `start(owner)` makes the real one."""

    start: Any
    owner: Value  # the container, or a view of it
    container: Value
    storage: Items | Table
    snapshot: list[Value] | None = None  # the keys of a dict or the items of a set or deque, which must not change
    version: int = 0  # of the storage at that time
    part: str = ""  # of a dict or a set: "keys", "values" or "items"
    position: int = 0
    has_ended: bool = False

    @property
    def is_stale(self) -> bool:
        return self.snapshot is not None and self.storage.version != self.version

    def step(self, tracer: Tracer) -> Value | None:
        if self.has_ended:
            return None
        if self.snapshot is not None and self.position == len(self.snapshot):
            item = None
        elif isinstance(self.storage, Table):
            item = self._next_entry(self.storage)
        else:
            item = self._next_item(tracer, self.storage)
        self.position, self.has_ended = self.position + (item is not None), item is None
        return item

    def _next_item(self, tracer: Tracer, items: Items) -> Value | None:
        item = items.from_end(self.position + 1) if self.start is deque.__reversed__ else items.at(self.position)
        if isinstance(item, Known) and isinstance(self.container, Known) and type(self.container.obj) is range:
            for name in ("start", "step"):  # the stop may still vary
                tracer.constant(tracer.attribute(self.container, name))
            return Const(item.obj)
        return item

    def _next_entry(self, table: Table) -> Value | None:
        assert self.snapshot is not None
        key = self.snapshot[self.position]
        if self.part == "keys":
            return key
        if (value := table.get(key)) is None:  # its hash has changed
            raise RunInCPython
        return value if self.part == "values" else new_tuple([key, value])


def _new_cursor(tracer: Tracer, cls: type, cursor: Cursor) -> Value:
    cursor.version = cursor.storage.version
    iterator = Virtual(cls, cursor, container=cursor.container)
    tracer.made_at[iterator] = tracer.step
    return iterator


def _over_sequence(start: Any, cls: type, tracer: Tracer, sequence: Value, /) -> Value:
    if start is str.__iter__ and not tracer.truth(tracer.apply(str.isascii, sequence)):
        cls = type(iter("é"))
    if start is range.__iter__ and isinstance(sequence, (Const, Known)):
        steps = sequence.obj
        if max(abs(steps.start), abs(steps.stop), abs(steps.step)) > sys.maxsize // 4:
            raise RunInCPython  # it may have no `len`, and another type of iterator
    items = tracer.items(sequence)
    snapshot = list(items.all()) if start.__objclass__ is deque else None
    return _new_cursor(tracer, cls, Cursor(start, sequence, sequence, items, snapshot))


@models(range.__reversed__)
def _over_range_backwards(tracer: Tracer, steps: Value, /) -> Outcome:
    return iterate(tracer, tracer.apply(range.__getitem__, steps, tracer.apply(slice, NONE, NONE, Const(-1))))


def _over_table(start: Any, cls: type, part: str, tracer: Tracer, owner: Value, /) -> Value:
    container = viewed(owner) if tracer.env.type_of(owner) in VIEWS else owner
    table = tracer.table(container)
    is_set = tracer.env.is_instance(container, SETS)
    keys = in_order(tracer, container) if is_set else [key for key, _ in table.entries()]
    keys = keys[::-1] if start.__name__ == "__reversed__" else keys
    return _new_cursor(tracer, cls, Cursor(start, owner, container, table, keys, part=part))


for _sample in SAMPLES[:6]:
    _start = type(_sample).__iter__
    models(_start)(partial(_over_sequence, _start, type(iter(_sample))))
models(deque.__reversed__)(partial(_over_sequence, deque.__reversed__, type(reversed(deque()))))
for _cls in (*READABLE, *SETS, *VIEWS):
    _base, _part = VIEWS.get(_cls, (_cls if _cls is not types.MappingProxyType else dict, "keys"))
    _sample = getattr(_base(), _part)() if _cls in VIEWS else _base()
    for _start in methods("__iter__", _cls) + methods("__reversed__", _cls):
        _made = iter(_sample) if _start.__name__ == "__iter__" else reversed(_sample)
        models(_start)(partial(_over_table, _start, type(_made), _part))


@builds(*CURSOR_TYPES)
def build_cursor(writer: Writer, iterator: Virtual) -> str:
    """A fresh iterator is stepped to the same place, if its container is by now as the program left it."""
    cursor: Cursor = iterator.content
    storage = cursor.storage
    may_have_shrunk = isinstance(storage, Items) and cursor.position and storage.version != cursor.version
    has_shrunk = may_have_shrunk and len(storage.all()) < cursor.position  # type: ignore[union-attr]
    may_have_grown = cursor.has_ended and storage.version != cursor.version
    if cursor.is_stale or has_shrunk or may_have_grown or not writer.is_up_to_date(cursor.container, storage):
        writer.tracer.make_for_real(iterator)
    fresh = f"{writer.spell(cursor.start)}({writer.name(cursor.owner)})"
    return writer.define(iterator, f"{writer.spell(stdlib.advanced)}({fresh}, {cursor.position + cursor.has_ended})")


def _iterator_from(method: Any, iterable: Any) -> Any:
    iterator = method(iterable)
    if not hasattr(type(iterator), "__next__"):
        raise TypeError(f"iter() returned non-iterator of type '{type_name(type(iterator))}'")
    return iterator


@models(iter)
def iterate(tracer: Tracer, iterable: Value, sentinel: Value | None = None, /) -> Outcome:
    if sentinel is not None:
        return lazy_iterators.new_lazy(iterators.Until, tracer, iterable, sentinel)
    cls = tracer.env.type_of(iterable)
    if issubclass(cls, iterators.StandIn):
        return iterable
    method = tracer.class_attribute(cls, "__iter__")
    if method is None and (get := tracer.class_attribute(cls, "__getitem__")) is not None:
        if tracer.env.type_of(get) is types.WrapperDescriptorType:
            raise RunInCPython  # which may be a mapping's, and then does not count
        return lazy_iterators.new_lazy(iterators.ByPosition, tracer, iterable)
    if method is None or tracer.env.is_object(method, None):
        throw(TypeError, f"'{type_name(cls)}' object is not iterable")
    iterator = call_method(tracer, method, iterable, [])
    if isinstance(iterator, Frame) and tracer.env.type_of(method) is types.FunctionType:
        return tracer.inline(_iterator_from, method, iterable)
    if isinstance(iterator, Value) and tracer.class_attribute(tracer.env.type_of(iterator), "__next__") is None:
        raise WillRaise("an `__iter__` that gives no iterator")
    return iterator


@models(operations.loop_over)
def loop_over(tracer: Tracer, iterable: Value) -> Outcome:
    iterator = iterate(tracer, iterable)
    if isinstance(iterator, Frame):
        return tracer.inline(operations.loop_over, iterable)
    return lazy_iterators.state_of(iterator) or iterator


def _next_or(iterator: Any, default: Any) -> Any:
    try:
        return next(iterator)
    except StopIteration:
        return default


@models(next)
def advance(tracer: Tracer, iterator: Value, default: Value | None = None, /) -> Outcome:
    cls = tracer.env.type_of(iterator)
    if cls in BUILT_IN_TYPES:
        return _advance_built_in(tracer, iterator, default)
    if cls is types.GeneratorType:
        state = generators.state_of(tracer, iterator)
        return tracer.inline(generators.next_or, state, default) if default else tracer.inline(generators.send, state)
    if (method := tracer.class_attribute(cls, "__next__")) is None:
        throw(TypeError, f"'{type_name(cls)}' object is not an iterator")
    if tracer.env.type_of(method) is types.WrapperDescriptorType:
        raise _made_outside(cls)
    if default is DONE and issubclass(cls, iterators.StandIn) and not issubclass(cls, iterators.Calling):
        return tracer.inline(cls.step, iterator)
    return tracer.inline(_next_or, iterator, default) if default else call_method(tracer, method, iterator, [])


def _advance_built_in(tracer: Tracer, iterator: Value, default: Value | None = None, /) -> Outcome:
    cls = tracer.env.type_of(iterator)
    if isinstance(cursor := iterator.content, Cursor):
        if cursor.is_stale and not cursor.has_ended:
            tracer.make_for_real(iterator)  # whether it fails depends on how CPython has laid the container out
        return cursor.step(tracer) or default or throw(StopIteration)
    if state := lazy_iterators.state_of(iterator) or real_iterators.stand_in_for(tracer, iterator):
        return advance(tracer, state, default)
    if cls in CALLING_TYPES or cls not in BUILT_IN_TYPES:
        raise _made_outside(cls)
    return real_iterators.step(tracer, iterator) or default or throw(StopIteration)


def _made_outside(cls: type) -> GraphBreak:
    return GraphBreak(f"a `{cls.__qualname__}` that was made outside compiled code, or outlives a break, is advanced")


for _cls in BUILT_IN_TYPES:
    models(*methods("__iter__", _cls))(lambda tracer, iterator, /: iterator)
    models(*methods("__next__", _cls))(lambda tracer, iterator, /: _advance_built_in(tracer, iterator))
models(types.GeneratorType.__iter__)(lambda tracer, generator, /: generator)
models(types.GeneratorType.__next__)(lambda tracer, generator, /: advance(tracer, generator))
models(operations.step)(lambda tracer, iterator: advance(tracer, iterator, DONE))


# Generators


def _generator_method(protocol: Any, tracer: Tracer, generator: Value, /, *args: Value) -> Outcome:
    return tracer.inline(protocol, generators.state_of(tracer, generator), *args)


for _protocol in (generators.send, generators.throw, generators.close):
    models(vars(types.GeneratorType)[_protocol.__name__])(partial(_generator_method, _protocol))


@gets(types.GeneratorType)
def generator_field(tracer: Tracer, generator: Value, name: str) -> Value:
    if name not in ("__name__", "__qualname__"):
        raise GraphBreak(f"`{name}` of a generator is read")
    return tracer.env.field(generator, name)


@models(generators.proceed)
def proceed(tracer: Tracer, suspended: Value, value: Value, error: Value) -> Outcome:
    if tracer.env.type_of(suspended) is not tuple:
        raise GraphBreak("a generator that CPython has taken over is advanced", "Consume it in Python code.")
    index, *record = tracer.items(suspended).all()
    if type(suspended) is Known:
        tracer.env.slots.update(record[2:])
    frame = Frame.from_record(listing_of(tracer, record[0]), tracer.constant(index), record)
    if tracer.env.is_object(frame.handled, None):
        frame.handled = NONE
    if not tracer.env.is_object(error, None):
        if type(error) is Virtual:
            tracer.note_raise(error, frame.handled)
        elif tracer.env.is_object(tracer.env.field(error, "__traceback__"), None):
            raise RunInCPython  # only CPython can give a real error its first traceback
        if not frame.catch(error):
            raise Raised(error)
    elif frame.index:
        frame.stack.append(value)
    return frame
