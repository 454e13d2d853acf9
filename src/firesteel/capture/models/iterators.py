"""`iter` and `next`: cursors over built-in containers, generators, and iterators from outside."""

from __future__ import annotations

import types
from collections import OrderedDict, deque
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from firesteel.capture import generators
from firesteel.capture.calls import call_method, listing_of
from firesteel.capture.frames import Frame, Outcome
from firesteel.capture.models import real_iterators
from firesteel.capture.models.mappings import READABLE, VIEWS, viewed
from firesteel.capture.models.sequences import methods
from firesteel.capture.models.sets import SETS, in_order
from firesteel.capture.registry import gets, models
from firesteel.capture.stops import Commit, GraphBreak, Raised, throw
from firesteel.capture.values import DONE, NONE, Const, Known, Value, Virtual, is_ours, new_tuple
from firesteel.runtime import operations

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

SAMPLES: list[Any] = [(), [], deque(), range(0), "", b"", {}, OrderedDict(), {}.values(), {}.items()]
# Stepping one of these runs none of the user's code, so CPython may do it between two segments at no loss.
REAL_ITERATORS: set[type] = {type(make(sample)) for sample in SAMPLES for make in (iter, reversed)}
REAL_ITERATORS |= {enumerate, zip, *(type(iter(sample)) for sample in ({0}, range(1 << 70), "é"))}


@dataclass
class Cursor:
    """A built-in iterator. `start` is the method that makes the real one from `container`."""

    start: Any
    container: Value
    part: str = ""  # of a dict or a set: "keys", "values" or "items"
    keys: list[Value] | None = None  # likewise
    position: int = 0

    def step(self, tracer: Tracer) -> Value | None:
        if self.position < 0:
            return None
        item = self._next_item(tracer) if self.keys is None else self._next_entry(tracer, self.keys)
        self.position = -1 if item is None else self.position + 1
        return item

    def _next_item(self, tracer: Tracer) -> Value | None:
        item = tracer.items(self.container).at(self.position)
        if isinstance(item, Known) and isinstance(self.container, Known) and type(self.container.obj) is range:
            for name in ("start", "step"):  # the stop may still vary
                tracer.constant(tracer.attribute(self.container, name))
            return Const(item.obj)
        return item

    def _next_entry(self, tracer: Tracer, keys: list[Value]) -> Value | None:
        table = tracer.table(self.container)
        if tracer.constant(table.length()) != len(keys):
            kind = "Set" if tracer.world.is_instance(self.container, SETS) else "dictionary"
            throw(RuntimeError, f"{kind} changed size during iteration")
        if self.position == len(keys):
            return None
        key = keys[self.position]
        if (value := table.get(key)) is None:
            throw(RuntimeError, "dictionary keys changed during iteration")
        return {"keys": key, "values": value}.get(self.part) or new_tuple([key, value])


def _over_sequence(start: Any, cls: type, tracer: Tracer, sequence: Value, /) -> Value:
    tracer.items(sequence)
    return Virtual(cls, Cursor(start, sequence))


def _over_table(start: Any, cls: type, part: str, tracer: Tracer, owner: Value, /) -> Value:
    container = viewed(owner) if tracer.world.type_of(owner) in VIEWS else owner
    if tracer.world.is_instance(container, SETS):
        keys = in_order(tracer, container)
    else:
        keys = [key for key, _ in tracer.table(container).entries()]
    cursor = Cursor(start, container, part, keys[::-1] if start.__name__ == "__reversed__" else keys)
    return Virtual(cls, cursor, owner=owner)


for _sample in SAMPLES[:6]:
    _start = type(_sample).__iter__
    models(_start)(partial(_over_sequence, _start, type(iter(_sample))))
for _cls in (*READABLE, *SETS, *VIEWS):
    _base, _part = VIEWS.get(_cls, (_cls if _cls is not types.MappingProxyType else dict, "keys"))
    _sample = getattr(_base(), _part)() if _cls in VIEWS else _base()
    for _start in methods("__iter__", _cls) + methods("__reversed__", _cls):
        _made = iter(_sample) if _start.__name__ == "__iter__" else reversed(_sample)
        models(_start)(partial(_over_table, _start, type(_made), _part))


def _by_position(sequence: Any) -> Any:
    position = 0
    while True:
        try:
            item = sequence[position]
        except (IndexError, StopIteration):
            return
        yield item
        position += 1


def _until(function: Any, sentinel: Any) -> Any:
    while not ((item := function()) is sentinel or item == sentinel):
        yield item


@models(iter)
def iterate(tracer: Tracer, iterable: Value, sentinel: Value | None = None, /) -> Outcome:
    if sentinel is not None:
        return tracer.inline(_until, iterable, sentinel)
    cls = tracer.world.type_of(iterable)
    method = tracer.class_attribute(cls, "__iter__")
    if method is None and tracer.class_attribute(cls, "__getitem__") is not None:
        return tracer.inline(_by_position, iterable)
    if method is None or tracer.world.is_object(method, None):
        throw(TypeError, f"'{cls.__name__}' object is not iterable")
    return call_method(tracer, method, iterable, [])


def _next_or(iterator: Any, default: Any) -> Any:
    try:
        return next(iterator)
    except StopIteration:
        return default


@models(next)
def advance(tracer: Tracer, iterator: Value, default: Value | None = None, /) -> Outcome:
    cls = tracer.world.type_of(iterator)
    if isinstance(iterator.content, Cursor):
        return iterator.content.step(tracer) or default or throw(StopIteration)
    if cls is types.GeneratorType:
        state = generators.state_of(tracer, iterator)
        return tracer.inline(generators.next_or, state, default) if default else tracer.inline(generators.send, state)
    if cls in REAL_ITERATORS:
        return real_iterators.step(tracer, iterator) or default or throw(StopIteration)
    if (method := tracer.class_attribute(cls, "__next__")) is None:
        throw(TypeError, f"'{cls.__name__}' object is not an iterator")
    if tracer.world.type_of(method) is types.WrapperDescriptorType:
        raise GraphBreak(f"a `{cls.__qualname__}` that was made outside compiled code is advanced")
    if default is DONE and is_ours(cls):
        return tracer.call(tracer.attribute(iterator, "step"), [])
    return tracer.inline(_next_or, iterator, default) if default else call_method(tracer, method, iterator, [])


for _cls in (*REAL_ITERATORS, types.GeneratorType, map, filter):
    models(*methods("__iter__", _cls))(lambda tracer, iterator, /: iterator)
    models(*methods("__next__", _cls))(advance)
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
    return tracer.world.field(generator, name)


@models(generators.proceed)
def proceed(tracer: Tracer, suspended: Value, value: Value, error: Value) -> Outcome:
    if tracer.world.type_of(suspended) is not tuple:
        raise GraphBreak("a generator that CPython has taken over is advanced", "Consume it in Python code.")
    index, *record = tracer.items(suspended).all()
    if type(suspended) is Known:
        tracer.world.slots.update(record[2:])
    frame = Frame.from_record(listing_of(tracer, record[0]), tracer.constant(index), record)
    if tracer.world.is_object(frame.handled, None):
        frame.handled = NONE
    if not tracer.world.is_object(error, None):
        if type(error) is Virtual:
            tracer.note_raise(error, frame.handled)
        elif tracer.world.is_object(tracer.world.field(error, "__traceback__"), None):
            raise Commit  # only CPython can give a real error its first traceback
        if not frame.catch(error):
            raise Raised(error)
    elif frame.index:
        frame.stack.append(value)
    return frame
