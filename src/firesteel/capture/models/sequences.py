"""Tuples, lists, deques and `torch.Size`."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture import containers, folding
from firesteel.capture.frames import Outcome
from firesteel.capture.limits import MAX_ITEMS
from firesteel.capture.models.numbers import as_index, pure
from firesteel.capture.models.operators import COMPARISONS, search
from firesteel.capture.registry import models, replaces
from firesteel.capture.stops import GraphBreak, Raised, new_error, throw
from firesteel.capture.storage import KnownItems, new_list
from firesteel.capture.values import NONE, NOT_IMPLEMENTED, Const, Known, Value, new_tuple
from firesteel.runtime import operations

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer


def methods(name: str, *classes: type) -> list[Any]:
    return [vars(cls)[name] for cls in classes if name in vars(cls)]


def _like(tracer: Tracer, sequence: Value, items: list[Value]) -> Value:
    """A new sequence of the built-in type that `sequence` extends."""
    base = containers.base_of(tracer.world.type_of(sequence), (torch.Size, tuple, list))
    return new_list(items) if base is list else new_tuple(items, base)


def _position(tracer: Tracer, key: Value) -> Any:
    """An int, or a slice of ints."""
    if tracer.world.type_of(key) is not slice:
        return tracer.constant(as_index(tracer, key))
    bounds = [tracer.world.field(key, name) for name in ("start", "stop", "step")]
    return slice(*[None if tracer.world.is_object(bound, None) else _position(tracer, bound) for bound in bounds])


def _on_values(function: Callable[..., Any], *args: Any) -> Any:
    """Let a real list of Values do the work, and fail as the user's list would."""
    try:
        return function(*args)
    except (IndexError, ValueError) as error:
        raise Raised(new_error(type(error), *error.args)) from None


def is_sequence(tracer: Tracer, value: Value) -> bool:
    return tracer.world.type_of(value) in containers.SEQUENCES


# Making and reading


def _collect(iterable: Any) -> list[Any]:
    items = []
    for item in iterable:
        items.append(item)
    return items


def _collect_tuple(iterable: Any) -> tuple[Any, ...]:
    return tuple(_collect(iterable))


@models(list)
def make_list(tracer: Tracer, iterable: Value = Const(()), /) -> Outcome:
    return new_list(tracer.unpack(iterable)) if is_sequence(tracer, iterable) else tracer.inline(_collect, iterable)


@models(tuple)
def make_tuple(tracer: Tracer, iterable: Value = Const(()), /) -> Outcome:
    if tracer.world.type_of(iterable) is tuple:
        return iterable
    if is_sequence(tracer, iterable):
        return new_tuple(tracer.unpack(iterable))
    return tracer.inline(_collect_tuple, iterable)


@models(torch.Size)
def make_size(tracer: Tracer, iterable: Value = Const(()), /) -> Value:
    return new_tuple([as_index(tracer, item) for item in tracer.unpack(iterable)], torch.Size)


@replaces(torch.Size.numel)
def _numel(size: torch.Size) -> int:
    count = 1
    for extent in size:
        count *= extent
    return count


models(*methods("__len__", tuple, list, deque, torch.Size))(lambda tracer, sequence, /: tracer.items(sequence).length())
models(list.copy)(lambda tracer, sequence, /: new_list(tracer.items(sequence).all()))


@models(*methods("__getitem__", tuple, list, deque, torch.Size))
def get_item(tracer: Tracer, sequence: Value, key: Value, /) -> Value:
    items = tracer.items(sequence)
    is_open = type(key) is Known and tracer.world.type_of(key) is int and not tracer.world.is_settled(key)
    if is_open and isinstance(items, KnownItems) and items.untouched:
        assert isinstance(key, Known)
        if -len(items.real) <= key.obj < len(items.real):  # each call looks its own item up
            return tracer.world.found(items.real[key.obj], items.source.item(key.source))
    position = _position(tracer, key)
    if isinstance(position, slice):
        return _like(tracer, sequence, _on_values(items.all().__getitem__, position))
    if (item := items.at(position) if position >= 0 else items.from_end(-position)) is None:
        base = containers.base_of(tracer.world.type_of(sequence), (tuple, list, deque))
        throw(IndexError, f"{base.__name__} index out of range")
    return item


@models(operations.unpack)
def unpack(tracer: Tracer, iterable: Value, count: Value) -> Outcome:
    if is_sequence(tracer, iterable) and len(items := tracer.unpack(iterable)) == tracer.constant(count):
        return new_tuple(reversed(items))
    return tracer.inline(operations.unpack, iterable, count)


@models(*methods("__add__", tuple, list, torch.Size))
def concatenate(tracer: Tracer, left: Value, right: Value, /) -> Value:
    if not tracer.world.is_instance(right, containers.base_of(tracer.world.type_of(left), (tuple, list))):
        return NOT_IMPLEMENTED
    return _like(tracer, left, tracer.items(left).all() + tracer.items(right).all())


@models(*methods("__radd__", torch.Size))
def prepend_to_size(tracer: Tracer, size: Value, left: Value, /) -> Value:
    if not tracer.world.is_instance(left, tuple):
        return NOT_IMPLEMENTED
    return _like(tracer, size, tracer.items(left).all() + tracer.items(size).all())


@models(*methods("__mul__", tuple, list, torch.Size), *methods("__rmul__", tuple, list, torch.Size))
def repeat(tracer: Tracer, sequence: Value, times: Value, /) -> Value:
    if tracer.class_attribute(tracer.world.type_of(times), "__index__") is None:
        return NOT_IMPLEMENTED
    items, count = tracer.items(sequence).all(), _position(tracer, times)
    if len(items) * count > MAX_ITEMS:
        raise GraphBreak(f"a sequence of more than {MAX_ITEMS} items is made")
    return _like(tracer, sequence, items * count)


# Searching and comparing: folded if all is plain, and otherwise item by item in Python


def _folded_or(replacement: Callable[..., Any], method: Any, tracer: Tracer, /, *args: Value) -> Outcome:
    try:
        return folding.fold(tracer, method, args)
    except folding.NotPlain:
        sequence, *rest = args
        if method.__objclass__ is not tracer.world.type_of(sequence):  # a subclass's own `__iter__` has no say
            sequence = (new_tuple if method.__objclass__ is tuple else new_list)(tracer.items(sequence).all())
        return tracer.inline(replacement, sequence, *rest)


def _index(sequence: Any, wanted: Any, start: int = 0, stop: int | None = None) -> int:
    for position in range(len(sequence))[start:stop]:
        if sequence[position] is wanted or sequence[position] == wanted:
            return position
    raise ValueError(f"{wanted!r} is not in list" if isinstance(sequence, list) else "tuple.index(x): x not in tuple")


def _count(sequence: Any, wanted: Any) -> int:
    return len([item for item in sequence if item is wanted or item == wanted])


SEARCHES: dict[str, Callable[..., Any]] = {"__contains__": search, "index": _index, "count": _count}
for _name, _replacement in SEARCHES.items():
    for _method in methods(_name, tuple, list, deque):
        models(_method)(partial(_folded_or, _replacement, _method))
for _method in methods("__repr__", tuple, list, torch.Size):
    models(_method)(pure(_method))


def _compare_items(left: tuple[Any, ...], right: tuple[Any, ...], compare: Callable[[Any, Any], Any]) -> Any:
    asks_equality = compare is operator.eq or compare is operator.ne
    if asks_equality and len(left) != len(right):
        return compare is operator.ne
    for position in range(min(len(left), len(right))):
        if not (left[position] is right[position] or left[position] == right[position]):
            return compare is operator.ne if asks_equality else compare(left[position], right[position])
    return compare(len(left), len(right))


def _compare(compare: Callable[[Any, Any], Any], base: type, tracer: Tracer, left: Value, right: Value, /) -> Outcome:
    if not tracer.world.is_instance(right, base):
        return NOT_IMPLEMENTED
    operands = [new_tuple(tracer.items(side).all()) for side in (left, right)]
    if all(isinstance(item, (Const, Known)) for side in operands for item in side.content):
        try:
            return folding.fold(tracer, compare, operands)
        except folding.NotPlain:
            pass
    return tracer.inline(_compare_items, *operands, Const(compare))


for _name in COMPARISONS:
    for _base in (tuple, list, deque):
        models(vars(_base)[f"__{_name}__"])(partial(_compare, getattr(operator, _name), _base))


# Changing


def _limit(tracer: Tracer, sequence: Value) -> int | None:
    """A full deque drops items at the far end."""
    is_deque = tracer.world.is_instance(sequence, deque)
    return tracer.constant(tracer.world.field(sequence, "maxlen")) if is_deque else None


@models(list.append, deque.append)
def append(tracer: Tracer, sequence: Value, item: Value, /) -> Value:
    if (limit := _limit(tracer, sequence)) is None:
        tracer.items(sequence).extend([item])
    else:
        tracer.items(sequence).push(item, limit)
    return NONE


@models(deque.appendleft)
def append_left(tracer: Tracer, sequence: Value, item: Value, /) -> Value:
    items = tracer.items(sequence).edit()
    items[:] = [item, *items][: _limit(tracer, sequence)]
    return NONE


def _extend(append: Callable[[Any, Any], None], sequence: Any, iterable: Any) -> None:
    for item in list(iterable) if iterable is sequence else iterable:
        append(sequence, item)


@models(list.extend)
def extend(tracer: Tracer, sequence: Value, iterable: Value, /) -> Outcome:
    if not is_sequence(tracer, iterable):
        return tracer.inline(_extend, Const(list.append), sequence, iterable)
    tracer.items(sequence).extend(tracer.unpack(iterable))
    return NONE


@models(operations.extend_list)
def spread_into(tracer: Tracer, sequence: Value, iterable: Value) -> Outcome:
    if is_sequence(tracer, iterable):
        return extend(tracer, sequence, iterable)
    return tracer.inline(operations.extend_list, sequence, iterable)


models(deque.extend)(lambda tracer, *args: tracer.inline(_extend, Const(deque.append), *args))
models(deque.extendleft)(lambda tracer, *args: tracer.inline(_extend, Const(deque.appendleft), *args))


@replaces(list.__iadd__)
def _extend_in_place(sequence: list[Any], iterable: Any) -> list[Any]:
    list.extend(sequence, iterable)
    return sequence


@replaces(list.__imul__)
def _repeat_in_place(sequence: list[Any], times: int) -> list[Any]:
    list.__setitem__(sequence, slice(None), list.__mul__(sequence, times))
    return sequence


@replaces(list.__init__)
def _initialise_list(sequence: list[Any], iterable: Any = (), /) -> None:
    list.clear(sequence)
    list.extend(sequence, iterable)


@models(deque.__init__)
def initialise_deque(tracer: Tracer, queue: Value, /, iterable: Value = Const(()), maxlen: Value = NONE) -> Outcome:
    if isinstance(queue, (Const, Known)):
        raise GraphBreak("a deque is initialised again")
    queue.fields["maxlen"] = maxlen
    return tracer.call(Const(deque.extend), [queue, iterable])


@models(list.__setitem__, deque.__setitem__)
def set_item(tracer: Tracer, sequence: Value, key: Value, value: Value, /) -> Value:
    position = _position(tracer, key)
    new = tracer.unpack(value) if isinstance(position, slice) else value
    _on_values(tracer.items(sequence).edit().__setitem__, position, new)
    return NONE


@models(list.insert)
def insert(tracer: Tracer, sequence: Value, key: Value, value: Value, /) -> Value:
    tracer.items(sequence).edit().insert(_position(tracer, key), value)
    return NONE


def _edit(name: str, tracer: Tracer, sequence: Value, /, *positions: Value) -> Value:
    items = tracer.items(sequence).edit()
    return _on_values(getattr(items, name), *[_position(tracer, position) for position in positions]) or NONE


for _name in ("clear", "reverse", "__delitem__"):
    models(*methods(_name, list, deque))(partial(_edit, _name))


@models(list.pop)
def pop(tracer: Tracer, sequence: Value, position: Value = Const(-1), /) -> Value:
    item: Value = _on_values(tracer.items(sequence).pop, _position(tracer, position))
    return item


def _pop_end(end: int, tracer: Tracer, queue: Value, /) -> Value:
    try:
        return tracer.items(queue).pop(end)
    except IndexError:
        throw(IndexError, "pop from an empty deque")


models(deque.pop)(partial(_pop_end, -1))
models(deque.popleft)(partial(_pop_end, 0))


@models(deque.rotate)
def rotate(tracer: Tracer, queue: Value, steps: Value = Const(1), /) -> Value:
    items = tracer.items(queue).edit()
    cut = -_position(tracer, steps) % max(len(items), 1)
    items[:] = items[cut:] + items[:cut]
    return NONE


@replaces(list.remove, deque.remove)
def _remove(sequence: Any, wanted: Any) -> None:
    for position in range(len(sequence)):
        if sequence[position] is wanted or sequence[position] == wanted:
            del sequence[position]
            return
    raise ValueError("list.remove(x): x not in list")


@replaces(list.sort)
def _sort(sequence: list[Any], /, *, key: Any = None, reverse: bool = False) -> None:
    list.__setitem__(sequence, slice(None), sorted(list.copy(sequence), key=key, reverse=reverse))
