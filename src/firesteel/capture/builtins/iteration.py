"""`iter` and `next`, for each kind of iterator.

A lazy iterator, such as a `zip`, is a virtual object of the real type whose field `state` is a polyfill. An iterator
over a container is a Cursor. For one from outside, as in a loop that resumes after a break, each call of the segment
looks up where it stands, so that its position is never specialised.
"""

import itertools
import operator
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from firesteel.capture.builtins.mappings import READABLE, VIEWS, viewed
from firesteel.capture.builtins.plain_values import RangeBounds, bounds_of
from firesteel.capture.builtins.sequences import methods
from firesteel.capture.bytecode import generator_protocol
from firesteel.capture.bytecode.generator_protocol import next_or, send, suspension_of
from firesteel.capture.interpreter import limits, values
from firesteel.capture.interpreter.calls import call_method, listing_of
from firesteel.capture.interpreter.containers import SEQUENCE_BASES, base_of, is_alone, is_local, tuple_items
from firesteel.capture.interpreter.exits import (
    GraphBreak,
    Raised,
    RunInCPython,
    Split,
    WillRaise,
    left_to_cpython,
    throw,
)
from firesteel.capture.interpreter.folding import call_in_guards
from firesteel.capture.interpreter.frames import Frame
from firesteel.capture.interpreter.hash_tables import KnownTable, Table
from firesteel.capture.interpreter.set_order import SETS, in_order
from firesteel.capture.interpreter.storage import Items, KnownItems
from firesteel.capture.interpreter.stretches import OpenItems
from firesteel.capture.interpreter.tracer import Outcome, Tracer, gets, models, models_each
from firesteel.capture.interpreter.values import DONE, NONE, Concrete, Const, Contents, Known, Value, Virtual, new_tuple
from firesteel.runtime.polyfills import iterators, operations, stdlib
from firesteel.runtime.polyfills.iterators import POLYFILLS, IteratorPolyfill
from firesteel.runtime.polyfills.operations import type_name

# Lazy iterators

CHOICES = (itertools.combinations, itertools.combinations_with_replacement, itertools.permutations)
# What calls each polyfill's constructor: mostly its real type. `iter`, `reversed` and `tee` have models below.
_INDIRECT = (iterators.Reversed, iterators.ByPosition, iterators.Until, iterators.Group, iterators.Tee)
_METHODS = {iterators.ReversedList: list.__reversed__, iterators.ChainFrom: vars(itertools.chain)["from_iterable"]}
LAZY_TYPES = {*(each.real_type for each in POLYFILLS), *CHOICES, itertools.product}


def state_of(iterator: Value) -> Value | None:
    """Return the polyfill inside a lazy iterator that was made in this segment."""
    return iterator.fields["state"] if type(iterator) is Virtual and iterator.cls in LAZY_TYPES else None


models(operations.unwrapped)(lambda tracer, iterator: state_of(iterator) or iterator)


def _show(tracer: Tracer, cls: type, state: Value, made_at: int) -> Value:
    iterator = Virtual(cls, state=state)
    tracer.made_at[iterator] = tracer.made_at[state] = made_at
    return iterator


@models(iterators.shown)
def shown(tracer: Tracer, state: Virtual, maker: Value) -> Value:
    return _show(tracer, values.shown_type(state.cls), state, tracer.made_at[maker])


def new_state(cls: type[IteratorPolyfill], tracer: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    with left_to_cpython(Raised):
        tracer.run(tracer.inline(cls.__init__, state := Virtual(cls), *args, **kwargs))
    return state


def new_lazy(cls: type[IteratorPolyfill], tracer: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    return _show(tracer, cls.real_type, new_state(cls, tracer, *args, **kwargs), tracer.step)


for _polyfill in POLYFILLS:
    if _polyfill not in _INDIRECT:
        models(_METHODS.get(_polyfill, _polyfill.real_type))(partial(new_lazy, _polyfill))


@models(reversed)
def make_reversed(tracer: Tracer, sequence: Value, /) -> Outcome:
    cls = tracer.env.type_of(sequence)
    method = tracer.class_attribute(cls, "__reversed__")
    if method is not None and not tracer.env.is_object(method, None):
        return call_method(tracer, method, sequence, [])
    if method is not None or tracer.class_attribute(cls, "__getitem__") is None:
        raise WillRaise(f"a {cls.__name__} is reversed")
    return new_lazy(iterators.Reversed, tracer, sequence)


@models(itertools.tee)
def tee(tracer: Tracer, /, *args: Value) -> Value:
    with left_to_cpython(Raised):
        states = tracer.unpack(tracer.apply(iterators.branches, *args))
    return new_tuple(_show(tracer, iterators.Tee.real_type, state, tracer.step) for state in states)


# The combinatoric iterators take all of their operands at once, so the real ones can pick among the values.


def _picked(tracer: Tracer, cls: Any, /, *args: Any, **kwargs: Any) -> Value:
    try:
        picks: Iterator[tuple[Value, ...]] = cls(*args, **kwargs)
    except (TypeError, ValueError) as error:
        raise WillRaise(str(error)) from None
    rows = [new_tuple(pick) for pick in itertools.islice(picks, limits.MAX_ITEMS + 1)]
    if len(rows) > limits.MAX_ITEMS:
        raise GraphBreak(f"`{cls.__name__}` gives more than {limits.MAX_ITEMS} items")
    return _show(tracer, cls, tracer.apply(iter, new_tuple(rows)), tracer.step)


def _how_many(tracer: Tracer, count: Value) -> int | None:
    if tracer.env.type_of(count) not in (int, type(None)) or abs(tracer.constant(count) or 0) > limits.MAX_ITEMS:
        raise RunInCPython
    number: int | None = tracer.constant(count)
    return number


@models_each(*CHOICES)
def _choose(cls: type, tracer: Tracer, /, iterable: Value, r: Value = NONE) -> Value:
    return _picked(tracer, cls, tuple_items(tracer, iterable), _how_many(tracer, r))


@models(itertools.product)
def product(tracer: Tracer, /, *iterables: Value, repeat: Value = Const(1)) -> Value:
    if not (times := _how_many(tracer, repeat)):
        raise RunInCPython
    return _picked(tracer, itertools.product, *[tuple_items(tracer, each) for each in iterables], repeat=times)


# Iterators from outside

SAMPLES: list[Any] = [(), [], deque(), range(0), "", b"", {}, OrderedDict(), {}.values(), {}.items()]
FOLLOWED = {type(iter(sample)) for sample in (*SAMPLES, "é", {0})} - {type(iter(deque()))}
# These have no state but that of their sources.
STATELESS: dict[type, type[IteratorPolyfill]] = {zip: iterators.Zip, map: iterators.Map, filter: iterators.Filter}


@dataclass
class IteratorProgress:
    items: Value
    start: Value
    container: Value
    steps: int = 0
    has_ended: bool = False


class SteppedIterators(dict[Value, IteratorProgress]):
    """The real iterators that the trace has advanced. The segment advances them after its graph."""


def _step_real(tracer: Tracer, iterator: Value) -> Value | None:
    """Return the next item of a real iterator, or None. CPython steps those that cannot be followed."""
    iterator = tracer.env.identify(iterator)
    stepped = tracer.scratch(SteppedIterators)
    if iterator not in stepped:
        if tracer.env.type_of(iterator) not in FOLLOWED or not (is_local(iterator) or is_alone(tracer)):
            raise RunInCPython
        with left_to_cpython(WillRaise):
            found = call_in_guards(tracer, stdlib.state_of, iterator, Const(limits.SHORT_LOOP))
        if tracer.env.is_object(found, None):
            raise RunInCPython
        items, start, container = tracer.items(found).all()
        stepped[iterator] = IteratorProgress(items, start, container)
    progress = stepped[iterator]
    if progress.has_ended:
        return None
    if _was_changed(tracer, progress.container):
        raise RunInCPython
    base = base_of(tracer.env.type_of(progress.items), SEQUENCE_BASES)  # whatever a subclass overrides
    length = tracer.apply(vars(base)["__len__"], progress.items)
    if progress.steps and not tracer.truth(tracer.apply(operator.le, length, Const(limits.SHORT_LOOP))):
        raise Split
    position = tracer.apply(operator.add, progress.start, Const(progress.steps))
    progress.steps += 1
    progress.has_ended = not tracer.truth(tracer.apply(operator.lt, position, length))
    return None if progress.has_ended else tracer.apply(vars(base)["__getitem__"], progress.items, position)


def _polyfill_for(tracer: Tracer, iterator: Value) -> Value | None:
    """Return a polyfill that draws from the same sources as a real `zip`, `map` or `filter`."""
    cls = tracer.env.type_of(iterator)
    if cls not in STATELESS:
        return None
    _, operands, *strict = tracer.unpack(call_in_guards(tracer, cls.__reduce__, iterator))
    arguments = tracer.unpack(operands)
    if strict or not all(tracer.env.type_of(source) in FOLLOWED for source in arguments[cls is not zip :]):
        return None
    return new_state(STATELESS[cls], tracer, *arguments)


def _was_changed(tracer: Tracer, container: Value) -> bool:
    assert isinstance(container, Known)
    if isinstance(container.obj, (dict, set, frozenset)):
        table = tracer.table(container)
        assert isinstance(table, KnownTable)
        table.read_whole = True
        return bool(table.edits)
    items = tracer.items(container)
    return isinstance(items, KnownItems) and items.is_modified


# Cursors

CURSOR_TYPES: set[type] = {type(iter(sample)) for sample in (*SAMPLES, {0}, range(1 << 70), "é")}
CURSOR_TYPES |= {type(reversed(sample)) for sample in SAMPLES} - LAZY_TYPES
# A step of one of these calls the user's function, which is lost to the compiler if CPython takes that step.
CALLING_TYPES = {each.real_type for each in POLYFILLS if issubclass(each, iterators.CallingPolyfill)}
CALLING_TYPES -= {itertools.groupby, iterators.Group.real_type}
CALLING_TYPES |= {iterators.ByPosition.real_type, iterators.Until.real_type}
BUILT_IN_TYPES = CURSOR_TYPES | LAZY_TYPES


@dataclass
class Cursor(Contents):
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
    rolled: Value | None = None  # the symbolic number of steps that a rolled loop has taken, besides `position`

    @property
    def takes_symbols(self) -> bool:
        """Whether its item can be had at a symbolic position."""
        is_range = isinstance(self.container, Concrete) and type(self.container.obj) is range
        return is_range or isinstance(self.storage, OpenItems)

    def where(self, tracer: Tracer) -> Value:
        steps = Const(self.position)
        return steps if self.rolled is None else tracer.apply(operator.add, self.rolled, steps)

    def move_to(self, position: Value) -> None:
        self.position, self.rolled = (position.obj, None) if type(position) is Const else (0, position)

    def items_left(self, tracer: Tracer) -> Value:
        """Count what is left of a range, as a number that may be negative."""
        return tracer.apply(operator.sub, _length_of_range(tracer, self.container), self.where(tracer))

    @property
    def is_stale(self) -> bool:
        return self.snapshot is not None and self.storage.version != self.version

    def step(self, tracer: Tracer) -> Value | None:
        if self.has_ended:
            return None
        if type(self.container) is Virtual and isinstance(self.container.content, Items):
            self.storage = self.container.content  # a rolled loop gives a list new storage
        if self.rolled is not None:
            item = self._item_at(tracer, self.where(tracer))
        elif self.snapshot is not None and self.position == len(self.snapshot):
            item = None
        elif isinstance(self.storage, Table):
            assert self.snapshot is not None
            item = self._entry(self.storage, self.snapshot[self.position])
        else:
            item = self._next_item(tracer, self.storage)
        self.has_ended = item is None
        self.position += not self.has_ended
        return item

    def _next_item(self, tracer: Tracer, items: Items) -> Value | None:
        item = items.from_end(self.position + 1) if self.start is deque.__reversed__ else items.at(self.position)
        if isinstance(item, Known) and isinstance(self.container, Known) and type(self.container.obj) is range:
            if tracer.headers:  # the turns that are peeled must not fix the bounds
                return self._item_at(tracer, Const(self.position))
            for name in ("start", "step"):  # the stop may still vary
                tracer.constant(tracer.attribute(self.container, name))
            return Const(item.obj)
        return item

    def _item_at(self, tracer: Tracer, position: Value) -> Value | None:
        if not self.takes_symbols:
            raise GraphBreak("it takes another item of a container each time")
        if isinstance(self.storage, OpenItems):
            return self.storage.lookup(position)
        start, stop, step = bounds_of(tracer, self.container)
        item = tracer.apply(operator.add, start, tracer.apply(operator.mul, position, Const(step)))
        return item if tracer.truth(tracer.apply(operator.lt if step > 0 else operator.gt, item, stop)) else None

    def _entry(self, table: Table, key: Value) -> Value:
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


@models_each(deque.__reversed__, *methods("__iter__", *SEQUENCE_BASES))
def _over_sequence(start: Any, tracer: Tracer, sequence: Value, /) -> Value:
    cls = type(start(range(0) if start is range.__iter__ else start.__objclass__()))  # as for an empty one
    if start is str.__iter__ and not tracer.truth(tracer.apply(str.isascii, sequence)):
        cls = type(iter("é"))
    if start is range.__iter__ and isinstance(sequence, Concrete):
        steps = sequence.obj
        if max(abs(steps.start), abs(steps.stop), abs(steps.step)) > sys.maxsize // 4:
            raise RunInCPython  # it may have no `len`, and another type of iterator
    items = tracer.items(sequence)
    snapshot = list(items.all()) if start.__objclass__ is deque else None
    return _new_cursor(tracer, cls, Cursor(start, sequence, sequence, items, snapshot))


@models(range.__reversed__)
def _over_range_backwards(tracer: Tracer, steps: Value, /) -> Outcome:
    def bounds() -> list[Value]:
        start, _, step = bounds_of(tracer, steps)
        end = tracer.apply(
            operator.add, start, tracer.apply(operator.mul, _length_of_range(tracer, steps), Const(step))
        )
        return [*(tracer.apply(operator.sub, each, Const(step)) for each in (end, start)), Const(-step)]

    backwards = tracer.apply(range.__getitem__, steps, tracer.apply(slice, NONE, NONE, Const(-1)))
    tracer.scratch(RangeBounds)[backwards] = bounds
    return iterate(tracer, backwards)


def _length_of_range(tracer: Tracer, steps: Value) -> Value:
    """Return the length of a range that is not empty, and a number below 1 for one that is."""
    start, stop, step = bounds_of(tracer, steps)
    span = tracer.apply(operator.sub, *((stop, start) if step > 0 else (start, stop)))
    return tracer.apply(operator.floordiv, tracer.apply(operator.add, span, Const(abs(step) - 1)), Const(abs(step)))


def _over_table(start: Any, cls: type, part: str, tracer: Tracer, owner: Value, /) -> Value:
    container = viewed(owner) if tracer.env.type_of(owner) in VIEWS else owner
    table = tracer.table(container)
    is_set = tracer.env.is_instance(container, SETS)
    keys = in_order(tracer, container) if is_set else table.keys()
    keys = keys[::-1] if start.__name__ == "__reversed__" else keys
    return _new_cursor(tracer, cls, Cursor(start, owner, container, table, keys, part=part))


_cls: type
for _cls in (*READABLE, *SETS, *VIEWS):
    _base, _part = VIEWS.get(_cls, (_cls if _cls is not types.MappingProxyType else dict, "keys"))
    _sample = getattr(_base(), _part)() if _cls in VIEWS else _base()
    for _start in methods("__iter__", _cls) + methods("__reversed__", _cls):
        _made = iter(_sample) if _start.__name__ == "__iter__" else reversed(_sample)
        models(_start)(partial(_over_table, _start, type(_made), _part))


def _iterator_from(method: Any, iterable: Any) -> Any:
    iterator = method(iterable)
    if not hasattr(type(iterator), "__next__"):
        raise TypeError(f"iter() returned non-iterator of type '{type_name(type(iterator))}'")
    return iterator


@models(iter)
def iterate(tracer: Tracer, iterable: Value, sentinel: Value | None = None, /) -> Outcome:
    if sentinel is not None:
        return new_lazy(iterators.Until, tracer, iterable, sentinel)
    cls = tracer.env.type_of(iterable)
    if issubclass(cls, IteratorPolyfill):
        return iterable
    method = tracer.class_attribute(cls, "__iter__")
    if method is None and (get := tracer.class_attribute(cls, "__getitem__")) is not None:
        if tracer.env.type_of(get) is types.WrapperDescriptorType:
            raise RunInCPython  # which may be a mapping's, and then does not count
        return new_lazy(iterators.ByPosition, tracer, iterable)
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
    return state_of(iterator) or iterator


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
        state = _suspension_in(tracer, iterator)
        return tracer.inline(next_or, state, default) if default else tracer.inline(send, state)
    if (method := tracer.class_attribute(cls, "__next__")) is None:
        throw(TypeError, f"'{type_name(cls)}' object is not an iterator")
    if tracer.env.type_of(method) is types.WrapperDescriptorType:
        raise _made_outside(cls)
    if default is DONE and issubclass(cls, IteratorPolyfill) and not issubclass(cls, iterators.CallingPolyfill):
        return tracer.inline(cls.step, iterator)
    return tracer.inline(_next_or, iterator, default) if default else call_method(tracer, method, iterator, [])


def _advance_built_in(tracer: Tracer, iterator: Value, default: Value | None = None, /) -> Outcome:
    cls = tracer.env.type_of(iterator)
    if isinstance(cursor := iterator.content, Cursor):
        if cursor.is_stale and not cursor.has_ended:
            tracer.make_for_real(iterator)  # whether it fails depends on how CPython has laid the container out
        return cursor.step(tracer) or default or throw(StopIteration)
    if state := state_of(iterator) or _polyfill_for(tracer, iterator):
        return advance(tracer, state, default)
    if cls in CALLING_TYPES or cls not in BUILT_IN_TYPES:
        raise _made_outside(cls)
    return _step_real(tracer, iterator) or default or throw(StopIteration)


def _made_outside(cls: type) -> GraphBreak:
    return GraphBreak(f"a `{cls.__qualname__}` that was made outside compiled code, or outlives a break, is advanced")


for _cls in BUILT_IN_TYPES:
    models(*methods("__iter__", _cls))(lambda tracer, iterator, /: iterator)
    models(*methods("__next__", _cls))(lambda tracer, iterator, /: _advance_built_in(tracer, iterator))
models(types.GeneratorType.__iter__)(lambda tracer, generator, /: generator)
models(types.GeneratorType.__next__)(lambda tracer, generator, /: advance(tracer, generator))
models(operations.step)(lambda tracer, iterator: advance(tracer, iterator, DONE))


# Generators


def _suspension_in(tracer: Tracer, generator: Value) -> Value:
    if isinstance(generator, Known):
        state = tracer.compute(suspension_of(generator.obj), suspension_of, generator)
        if tracer.env.is_object(state, None):
            hint = "Make the generator inside the compiled function."
            raise GraphBreak("a generator that was made outside compiled code is advanced", hint)
        return state
    return generator.fields["state"]


@models_each(types.GeneratorType.send, types.GeneratorType.throw, types.GeneratorType.close)
def _generator_method(method: Any, tracer: Tracer, generator: Value, /, *args: Value) -> Outcome:
    return tracer.inline(getattr(generator_protocol, method.__name__), _suspension_in(tracer, generator), *args)


@gets(types.GeneratorType)
def generator_field(tracer: Tracer, generator: Value, name: str) -> Value:
    if name not in ("__name__", "__qualname__"):
        raise GraphBreak(f"`{name}` of a generator is read")
    return tracer.env.field(generator, name)


@models(generator_protocol.proceed)
def proceed(tracer: Tracer, state: Value, value: Value, error: Value) -> Outcome:
    suspended = tracer.env.field(state, "frame")
    if tracer.env.type_of(suspended) is not tuple:
        raise GraphBreak("a generator that CPython has taken over is advanced", "Consume it in Python code.")
    tracer.env.set_field(state, "frame", Const(True))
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
