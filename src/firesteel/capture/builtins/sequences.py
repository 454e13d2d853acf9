"""Tuples, lists, deques and `torch.Size`."""

import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from firesteel.capture.builtins.operator_dispatch import COMPARISONS, search
from firesteel.capture.builtins.plain_values import as_index, folds
from firesteel.capture.interpreter import containers, folding
from firesteel.capture.interpreter.exits import (
    GraphBreak,
    Raised,
    RunInCPython,
    WillRaise,
    left_to_cpython,
    new_error,
    throw,
)
from firesteel.capture.interpreter.limits import MAX_ITEMS, MOST_COMPARED
from firesteel.capture.interpreter.storage import KnownItems, new_list
from firesteel.capture.interpreter.stretches import OpenItems, Part, new_sequence, parts_of
from firesteel.capture.interpreter.tracer import SEQUENCES, Outcome, Tracer, models, models_each, polyfills
from firesteel.capture.interpreter.values import ABSENT, NONE, NOT_IMPLEMENTED, Concrete, Const, Known, Value, new_tuple
from firesteel.runtime.polyfills import operations
from firesteel.support.interrupts import synchronous


def methods(name: str, *classes: type) -> list[Any]:
    return [vars(cls)[name] for cls in classes if name in vars(cls)]


def _like(tracer: Tracer, sequence: Value, parts: Sequence[Part]) -> Value:
    """Make a sequence of the built-in type that `sequence` extends."""
    base = containers.base_of(tracer.env.type_of(sequence), (torch.Size, tuple, list))
    return new_sequence(tracer, base, parts)


def _is_bare_tuple(tracer: Tracer, sequence: Value) -> bool:
    """Whether it is exactly a tuple, which CPython returns itself in place of an equal copy."""
    return tracer.env.type_of(sequence) is tuple


def _position(tracer: Tracer, key: Value) -> int:
    position: int = tracer.constant(as_index(tracer, key))
    if abs(position) > sys.maxsize:
        raise RunInCPython  # each operation has its own way with a number that C cannot hold
    return position


def _subscript(tracer: Tracer, sequence: Value, key: Value) -> Any:
    """Specialise a subscript to an int, or to a slice of ints."""
    if tracer.env.type_of(key) is not slice or tracer.env.is_instance(sequence, deque):
        return _position(tracer, key)
    bounds = [tracer.env.field(key, name) for name in ("start", "stop", "step")]
    return slice(*[None if tracer.env.is_object(bound, None) else _position(tracer, bound) for bound in bounds])


def _on_values(function: Callable[..., Any], *args: Any) -> Any:
    """Let a real list of Values do the work, and fail as the user's list would."""
    try:
        return function(*args)
    except synchronous(IndexError, ValueError) as error:
        raise Raised(new_error(type(error), *error.args)) from None


def is_sequence(tracer: Tracer, value: Value) -> bool:
    return tracer.env.type_of(value) in SEQUENCES


# Making and reading


def _collect(iterable: Any, as_tuple: bool = False) -> Sequence[Any]:
    items = []
    for item in iterable:
        items.append(item)
    return tuple(items) if as_tuple else items


@models(list)
def make_list(tracer: Tracer, iterable: Value = Const(()), /) -> Outcome:
    if is_sequence(tracer, iterable):
        return new_sequence(tracer, list, parts_of(tracer.items(iterable)))
    return tracer.inline(_collect, containers.as_read_by(tracer, list, iterable))


@models(tuple)
def make_tuple(tracer: Tracer, iterable: Value = Const(()), /) -> Outcome:
    if tracer.env.type_of(iterable) is tuple:
        return iterable
    if is_sequence(tracer, iterable):
        return new_sequence(tracer, tuple, parts_of(tracer.items(iterable)))
    return tracer.inline(_collect, containers.as_read_by(tracer, tuple, iterable), Const(True))


@models(torch.Size)
def make_size(tracer: Tracer, iterable: Value = Const(()), /) -> Value:
    return new_tuple([as_index(tracer, item) for item in containers.tuple_items(tracer, iterable)], torch.Size)


@polyfills(torch.Size.numel)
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
    is_open = type(key) is Known and tracer.env.type_of(key) is int and not tracer.env.is_settled(key)
    if is_open and isinstance(key, Known) and isinstance(items, KnownItems) and items.untouched:
        if -len(items.real) <= key.obj < len(items.real):  # each call looks its own item up
            return tracer.env.found(items.real[key.obj], items.source.item(key.source))
    if isinstance(items, OpenItems) and tracer.env.type_of(key) is int:
        return items.lookup(key) or _out_of_range(tracer, sequence)
    position = _subscript(tracer, sequence, key)
    if isinstance(position, slice):
        if isinstance(items, OpenItems) and position != slice(None):
            return _like(tracer, sequence, items.sliced(position))
        chosen = _on_values(items.all().__getitem__, position)
        is_whole = len(chosen) == len(items.all()) and position.step in (None, 1)
        return sequence if is_whole and _is_bare_tuple(tracer, sequence) else _like(tracer, sequence, chosen)
    return (items.at(position) if position >= 0 else items.from_end(-position)) or _out_of_range(tracer, sequence)


def _out_of_range(tracer: Tracer, sequence: Value) -> NoReturn:
    base = containers.base_of(tracer.env.type_of(sequence), (tuple, list, deque))
    throw(IndexError, f"{base.__name__} index out of range")


@models(operations.unpack)
def unpack(tracer: Tracer, iterable: Value, count: Value) -> Outcome:
    if is_sequence(tracer, iterable) and len(items := tracer.unpack(iterable)) == tracer.constant(count):
        return new_tuple(reversed(items))
    return tracer.inline(operations.unpack, iterable, count)


@models(*methods("__add__", tuple, list, torch.Size))
def concatenate(tracer: Tracer, left: Value, right: Value, /) -> Value:
    if not tracer.env.is_instance(right, containers.base_of(tracer.env.type_of(left), (tuple, list))):
        return _unsupported(tracer, left, right, "__radd__")
    ahead, behind = tracer.items(left), tracer.items(right)
    for items, other, at_front in ((ahead, behind, False), (behind, ahead, True)):
        if isinstance(items, OpenItems) and tracer.env.type_of(left) in (tuple, list) and parts_of(other):
            return items.joined(tracer.env.type_of(left), other, at_front=at_front)
    first, second = parts_of(ahead), parts_of(behind)
    if _is_bare_tuple(tracer, left) and (not second or (not first and _is_bare_tuple(tracer, right))):
        return right if second else left
    return _like(tracer, left, first + second)


def _unsupported(tracer: Tracer, sequence: Value, other: Value, reflected: str) -> Value:
    """Return NotImplemented if an operator would go on to the other operand's method, and fail otherwise."""
    if tracer.class_attribute(tracer.env.type_of(other), reflected) is None:
        raise WillRaise(f"a sequence is combined with a {tracer.env.type_of(other).__name__}")
    return NOT_IMPLEMENTED


@models(*methods("__radd__", torch.Size))
def prepend_to_size(tracer: Tracer, size: Value, left: Value, /) -> Value:
    if not tracer.env.is_instance(left, tuple):
        return NOT_IMPLEMENTED
    return _like(tracer, size, tracer.items(left).all() + tracer.items(size).all())


@models(*methods("__mul__", tuple, list, torch.Size), *methods("__rmul__", tuple, list, torch.Size))
def repeat(tracer: Tracer, sequence: Value, times: Value, /) -> Value:
    if tracer.class_attribute(tracer.env.type_of(times), "__index__") is None:
        return _unsupported(tracer, sequence, times, "__rmul__")
    items, count = tracer.items(sequence).all(), _position(tracer, times)
    if count == 1 and _is_bare_tuple(tracer, sequence):
        return sequence
    if len(items) * count > MAX_ITEMS:
        raise GraphBreak(f"a sequence of more than {MAX_ITEMS} items is made")
    return _like(tracer, sequence, items * count)


# Searching and comparing: folded if all is plain, and otherwise item by item in Python.
# `base` is the built-in type, since a subclass's own `__iter__` has no say.


def _contains(base: Any, sequence: Any, wanted: Any, /) -> bool:
    return search(base.__iter__(sequence), wanted)


def _index(base: Any, sequence: Any, wanted: Any, start: int = 0, stop: int = sys.maxsize, /) -> int:
    start, stop = operator.index(start), operator.index(stop)
    first, end = [bound + base.__len__(sequence) if bound < 0 else bound for bound in (start, stop)]
    for position, item in enumerate(base.__iter__(sequence)):
        if first <= position < end and (item is wanted or item == wanted):
            return position
    raise ValueError(f"{base.__name__}.index(x): x not in {base.__name__}")


def _count(base: Any, sequence: Any, wanted: Any, /) -> int:
    return len([item for item in base.__iter__(sequence) if item is wanted or item == wanted])


SEARCHES: dict[str, Callable[..., Any]] = {"__contains__": _contains, "index": _index, "count": _count}
folds(*methods("__repr__", tuple, list, torch.Size))


@models_each(*[vars(base)[name] for name in SEARCHES for base in (tuple, list, deque)])
def _search(method: Any, tracer: Tracer, /, *args: Value) -> Outcome:
    try:
        return folding.fold(tracer, method, args)
    except folding.NotPlain:
        return tracer.inline(SEARCHES[method.__name__], Const(method.__objclass__), *args)


def _compare_items(left: tuple[Any, ...], right: tuple[Any, ...], compare: Any, base: type) -> Any:
    asks_equality = compare is operator.eq or compare is operator.ne
    if asks_equality and base is not tuple and len(left) != len(right):
        return compare is operator.ne
    for position in range(min(len(left), len(right))):
        if not (left[position] is right[position] or left[position] == right[position]):
            return compare is operator.ne if asks_equality else compare(left[position], right[position])
    return compare(len(left), len(right))


@models_each(*[each for name in COMPARISONS for each in methods(f"__{name}__", tuple, list, deque, torch.Size)])
def _compare(method: Any, tracer: Tracer, left: Value, right: Value, /) -> Outcome:
    compare, base = getattr(operator, method.__name__), containers.base_of(method.__objclass__, (tuple, list, deque))
    if not tracer.env.is_instance(right, base):
        return NOT_IMPLEMENTED
    first, second = tracer.items(left).all(), tracer.items(right).all()
    operands = [new_tuple(first), new_tuple(second)]
    if min(len(first), len(second)) > MOST_COMPARED:
        raise RunInCPython  # a guard on each item would cost far more than CPython's comparison
    if all(isinstance(item, Concrete) for item in first + second):
        try:
            return folding.fold(tracer, compare, operands)
        except folding.NotPlain:
            pass
    return tracer.inline(_compare_items, *operands, Const(compare), Const(base))


# Changing


def _limit(tracer: Tracer, sequence: Value) -> int | None:
    """Return the `maxlen` of a deque, or None for an unbounded sequence."""
    limit = tracer.env.field(sequence, "maxlen") if tracer.env.is_instance(sequence, deque) else ABSENT
    return None if limit is ABSENT else tracer.constant(limit)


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
        source = containers.as_read_by(tracer, list, iterable)
        is_itself = source is not iterable and tracer.env.same(sequence, iterable)
        return tracer.inline(_extend, Const(list.append), sequence, iterable if is_itself else source)
    tracer.items(sequence).extend(tracer.unpack(iterable))
    return NONE


@models(operations.extend_list)
def spread_into(tracer: Tracer, sequence: Value, iterable: Value) -> Outcome:
    if is_sequence(tracer, iterable):
        return extend(tracer, sequence, iterable)
    return tracer.inline(operations.extend_list, sequence, iterable)


models(deque.extend)(lambda tracer, /, *args: tracer.inline(_extend, Const(deque.append), *args))
models(deque.extendleft)(lambda tracer, /, *args: tracer.inline(_extend, Const(deque.appendleft), *args))


@polyfills(list.__iadd__)
def _extend_in_place(sequence: list[Any], iterable: Any) -> list[Any]:
    list.extend(sequence, iterable)
    return sequence


@polyfills(list.__imul__)
def _repeat_in_place(sequence: list[Any], times: int) -> list[Any]:
    list.__setitem__(sequence, slice(None), list.__mul__(sequence, times))
    return sequence


@polyfills(list.__init__)
def _initialise_list(sequence: list[Any], iterable: Any = (), /) -> None:
    list.clear(sequence)
    list.extend(sequence, iterable)


@models(deque.__init__)
def initialise_deque(tracer: Tracer, queue: Value, /, iterable: Value = Const(()), maxlen: Value = NONE) -> Outcome:
    if isinstance(queue, Concrete) or tracer.items(queue).version:
        raise GraphBreak("a deque is initialised again")
    if not tracer.env.is_object(maxlen, None):
        if tracer.env.type_of(maxlen) is not int or _position(tracer, maxlen) < 0:
            raise RunInCPython
    queue.fields["maxlen"] = maxlen
    return tracer.call(Const(deque.extend), [queue, iterable])


def _written_subscript(tracer: Tracer, sequence: Value, key: Value) -> Any:
    position, length = _subscript(tracer, sequence, key), len(tracer.items(sequence).all())
    if not isinstance(position, slice) and not -length <= position < length:
        raise WillRaise("an index that is out of range")
    return position


@models(list.__setitem__, deque.__setitem__)
def set_item(tracer: Tracer, sequence: Value, key: Value, value: Value, /) -> Value:
    position, items = _written_subscript(tracer, sequence, key), tracer.items(sequence)
    if not isinstance(position, slice):
        items.replace(position, value)
    elif tracer.is_iterable(value):
        new = containers.fast_items(tracer, value)
        _on_values(items.edit().__setitem__, position, new)
    else:
        raise WillRaise("a slice is assigned what is not iterable")
    return NONE


@models(list.__delitem__, deque.__delitem__)
def delete_item(tracer: Tracer, sequence: Value, key: Value, /) -> Value:
    position = _written_subscript(tracer, sequence, key)
    _on_values(tracer.items(sequence).edit().__delitem__, position)
    return NONE


@models(list.insert)
def insert(tracer: Tracer, sequence: Value, key: Value, value: Value, /) -> Value:
    tracer.items(sequence).insert(_position(tracer, key), value)
    return NONE


models(list.clear, deque.clear)(lambda tracer, sequence, /: tracer.items(sequence).edit().clear() or NONE)
models(list.reverse, deque.reverse)(lambda tracer, sequence, /: tracer.items(sequence).reverse() or NONE)


@models(list.pop)
def pop(tracer: Tracer, sequence: Value, position: Value = Const(-1), /) -> Value:
    item: Value = _on_values(tracer.items(sequence).pop, _position(tracer, position))
    return item


@models_each(deque.pop, deque.popleft)
def _pop_end(method: Any, tracer: Tracer, queue: Value, /) -> Value:
    try:
        return tracer.items(queue).pop(-1 if method is deque.pop else 0)
    except synchronous(IndexError):
        throw(IndexError, "pop from an empty deque")


@models(deque.rotate)
def rotate(tracer: Tracer, queue: Value, steps: Value = Const(1), /) -> Value:
    items = tracer.items(queue).edit()
    cut = -_position(tracer, steps) % max(len(items), 1)
    items[:] = items[cut:] + items[:cut]
    return NONE


def _remove(base: Any, sequence: Any, wanted: Any, /) -> None:
    for position, item in enumerate(base.__iter__(sequence)):
        if item is wanted or item == wanted:
            base.__delitem__(sequence, position)
            return
    raise ValueError(f"{base.__name__}.remove(x): x not in {base.__name__}")


@models_each(list.remove, deque.remove)
def remove(method: Any, tracer: Tracer, sequence: Value, wanted: Value, /) -> Outcome:
    """Leave an `__eq__` of the user's to CPython: it may change the sequence, and each type reacts in its own way."""
    kinds = {tracer.env.type_of(value) for value in (wanted, *tracer.items(sequence).all())}
    if any(type(kind.__eq__) is types.FunctionType for kind in kinds):
        raise RunInCPython
    return tracer.inline(_remove, Const(method.__objclass__), sequence, wanted)


@models(list.sort)
def sort(tracer: Tracer, sequence: Value, /, *, key: Value = NONE, reverse: Value = Const(False)) -> Value:
    """Empty the list while it is sorted, as CPython does. If it is written then, or the sort fails, CPython sorts."""
    items = tracer.items(sequence)
    unsorted = new_list(items.all())
    items.edit().clear()
    version = items.version
    with left_to_cpython(Raised):
        result = tracer.run(tracer.call(Const(sorted), [unsorted], {"key": key, "reverse": reverse}))
    if items.version != version:
        raise RunInCPython
    items.edit()[:] = tracer.unpack(result)
    return NONE
