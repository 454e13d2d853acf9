"""Built-in iterators that exist already, as one does in a loop that is resumed after a break.

Each call of the segment looks up where the iterator stands, so its position is never specialised.
"""

from __future__ import annotations

import operator
from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from firesteel.capture.builtins import lazy_iterators
from firesteel.capture.builtins.functions import call_ahead
from firesteel.capture.interpreter import limits, threads
from firesteel.capture.interpreter.containers import SEQUENCE_BASES, base_of
from firesteel.capture.interpreter.exits import RunInCPython, Split, WillRaise
from firesteel.capture.interpreter.storage import KnownItems, KnownTable
from firesteel.capture.interpreter.values import Const, Known, Value
from firesteel.runtime.polyfills import iterators, stdlib
from firesteel.runtime.polyfills.iterators import StandIn

if TYPE_CHECKING:
    from firesteel.capture.interpreter.tracer import Tracer

_SAMPLES: list[Any] = [(), [], range(0), "", "é", b"", {}, {}.values(), {}.items(), OrderedDict(), set()]
FOLLOWED = {type(iter(sample)) for sample in _SAMPLES}
# These have no state but that of their sources.
STATELESS: dict[type, type[StandIn]] = {zip: iterators.Zip, map: iterators.Map, filter: iterators.Filter}


@dataclass
class Progress:
    items: Value
    start: Value
    container: Value
    steps: int = 0
    has_ended: bool = False


def step(tracer: Tracer, iterator: Value) -> Value | None:
    """The next item, or None. What cannot be followed is stepped by CPython, between two segments."""
    iterator = tracer.env.identify(iterator)
    if iterator not in tracer.stepped:
        tracer.stepped[iterator] = _look_into(tracer, iterator)
    progress = tracer.stepped[iterator]
    if progress.has_ended:
        return None
    if _was_changed(tracer, progress.container):
        raise RunInCPython
    base = base_of(tracer.env.type_of(progress.items), SEQUENCE_BASES)  # whatever a subclass overrides
    length = tracer.apply(vars(base)["__len__"], progress.items)
    if progress.steps and not _is_short(tracer, length):
        raise Split
    position = tracer.apply(operator.add, progress.start, Const(progress.steps))
    progress.steps += 1
    progress.has_ended = not tracer.truth(tracer.apply(operator.lt, position, length))
    return None if progress.has_ended else tracer.apply(vars(base)["__getitem__"], progress.items, position)


def stand_in_for(tracer: Tracer, iterator: Value) -> Value | None:
    """A stand-in that draws from the same sources as a real `zip`, `map` or `filter`."""
    cls = tracer.env.type_of(iterator)
    if cls not in STATELESS:
        return None
    _, operands, *strict = tracer.unpack(call_ahead(tracer, Const(cls.__reduce__), (iterator,), {}))
    values = tracer.unpack(operands)
    if strict or not all(tracer.env.type_of(source) in FOLLOWED for source in values[cls is not zip :]):
        return None
    return lazy_iterators.new_state(STATELESS[cls], tracer, *values)


def _is_short(tracer: Tracer, length: Value) -> bool:
    return tracer.truth(tracer.apply(operator.le, length, Const(limits.SHORT_LOOP)))


def _look_into(tracer: Tracer, iterator: Value) -> Progress:
    if tracer.env.type_of(iterator) not in FOLLOWED or not (threads.is_local(iterator) or threads.is_alone(tracer)):
        raise RunInCPython
    try:
        found = call_ahead(tracer, Const(stdlib.state_of), (iterator, Const(limits.SHORT_LOOP)), {})
    except WillRaise:
        raise RunInCPython from None
    if tracer.env.is_object(found, None):
        raise RunInCPython
    items, start, container = tracer.items(found).all()
    return Progress(items, start, container)


def _was_changed(tracer: Tracer, container: Value) -> bool:
    assert isinstance(container, Known)
    if isinstance(container.obj, (dict, set, frozenset)):
        table = tracer.table(container)
        assert isinstance(table, KnownTable)
        table.read_whole = True
        return bool(table.edits)
    items = tracer.items(container)
    return isinstance(items, KnownItems) and items.is_modified
