"""Lazy iterators. Each is a virtual object of the real type, whose field `state` is an iterator that can be traced."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from firesteel.capture.interpreter.calls import call_method
from firesteel.capture.interpreter.exits import GraphBreak, Raised, RunInCPython, WillRaise
from firesteel.capture.interpreter.frames import Outcome
from firesteel.capture.interpreter.limits import MAX_ITEMS
from firesteel.capture.interpreter.registry import builds, models
from firesteel.capture.interpreter.values import NONE, Const, Value, Virtual, new_tuple
from firesteel.runtime.polyfills import iterators, operations
from firesteel.runtime.polyfills.iterators import StandIn

if TYPE_CHECKING:
    from firesteel.capture.emit.epilogue import Writer
    from firesteel.capture.interpreter.tracer import Tracer

STAND_INS: dict[object, type[StandIn]] = {
    enumerate: iterators.Enumerate,
    zip: iterators.Zip,
    map: iterators.Map,
    filter: iterators.Filter,
    list.__reversed__: iterators.ReversedList,
    itertools.accumulate: iterators.Accumulate,
    itertools.chain: iterators.Chain,
    vars(itertools.chain)["from_iterable"]: iterators.ChainFrom,
    itertools.compress: iterators.Compress,
    itertools.count: iterators.Count,
    itertools.cycle: iterators.Cycle,
    itertools.dropwhile: iterators.DropWhile,
    itertools.filterfalse: iterators.FilterFalse,
    itertools.groupby: iterators.GroupBy,
    itertools.islice: iterators.Slice,
    itertools.pairwise: iterators.Pairwise,
    itertools.repeat: iterators.Repeat,
    itertools.starmap: iterators.StarMap,
    itertools.takewhile: iterators.TakeWhile,
    itertools.zip_longest: iterators.ZipLongest,
    **({itertools.batched: iterators.Batched} if hasattr(itertools, "batched") else {}),
}
CHOICES = (itertools.combinations, itertools.combinations_with_replacement, itertools.permutations)
_OTHERS = (iterators.Reversed, iterators.ByPosition, iterators.Until, iterators.Group, iterators.Tee)
_ALL: list[Any] = [*STAND_INS.values(), *_OTHERS]
LAZY_TYPES = {*(each.stands_for for each in _ALL), *CHOICES, itertools.product}


def state_of(iterator: Value) -> Value | None:
    """The state of a lazy iterator that was made in this segment."""
    return iterator.fields["state"] if type(iterator) is Virtual and iterator.cls in LAZY_TYPES else None


models(operations.unwrapped)(lambda tracer, iterator: state_of(iterator) or iterator)


def _show(tracer: Tracer, cls: type, state: Value, made_at: int) -> Value:
    iterator = Virtual(cls, state=state)
    tracer.made_at[iterator] = tracer.made_at[state] = made_at
    return iterator


@models(iterators.shown)
def shown(tracer: Tracer, state: Virtual, maker: Value) -> Value:
    return _show(tracer, state.cls.stands_for, state, tracer.made_at[maker])  # type: ignore[attr-defined]


def _or_for_real(tracer: Tracer, function: Callable[..., Any], /, *args: Value, **kwargs: Value) -> Value:
    try:
        return tracer.run(tracer.inline(function, *args, **kwargs))
    except Raised:
        raise RunInCPython from None


def new_state(cls: type[StandIn], tracer: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    _or_for_real(tracer, cls.__init__, state := Virtual(cls), *args, **kwargs)
    return state


def new_lazy(cls: type[StandIn], tracer: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    return _show(tracer, cls.stands_for, new_state(cls, tracer, *args, **kwargs), tracer.step)


for _callable, _cls in STAND_INS.items():
    models(_callable)(partial(new_lazy, _cls))


@builds(*LAZY_TYPES, iterators.GroupBy)
def build_lazy(writer: Writer, iterator: Virtual) -> str:
    """No call puts a real one into a given state, so CPython makes it where the program does."""
    writer.tracer.make_for_real(iterator)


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
    states = tracer.unpack(_or_for_real(tracer, iterators.branches, *args))
    return new_tuple(_show(tracer, iterators.Tee.stands_for, state, tracer.step) for state in states)


# The combinatoric iterators take all of their operands at once, so the real ones can pick among the values.


def _picked(tracer: Tracer, cls: Any, /, *args: Any, **kwargs: Any) -> Value:
    try:
        picks: Iterator[tuple[Value, ...]] = cls(*args, **kwargs)
    except (TypeError, ValueError) as error:
        raise WillRaise(str(error)) from None
    rows = [new_tuple(pick) for pick in itertools.islice(picks, MAX_ITEMS + 1)]
    if len(rows) > MAX_ITEMS:
        raise GraphBreak(f"`{cls.__name__}` gives more than {MAX_ITEMS} items")
    return _show(tracer, cls, tracer.apply(iter, new_tuple(rows)), tracer.step)


def _how_many(tracer: Tracer, count: Value) -> int | None:
    if tracer.env.type_of(count) not in (int, type(None)) or abs(tracer.constant(count) or 0) > MAX_ITEMS:
        raise RunInCPython
    number: int | None = tracer.constant(count)
    return number


def _choose(cls: type, tracer: Tracer, /, iterable: Value, r: Value = NONE) -> Value:
    return _picked(tracer, cls, tracer.unpack(iterable), _how_many(tracer, r))


for _choice in CHOICES:
    models(_choice)(partial(_choose, _choice))


@models(itertools.product)
def product(tracer: Tracer, /, *iterables: Value, repeat: Value = Const(1)) -> Value:
    if not (times := _how_many(tracer, repeat)):
        raise RunInCPython
    return _picked(tracer, itertools.product, *map(tracer.unpack, iterables), repeat=times)
