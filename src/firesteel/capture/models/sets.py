"""Sets and frozen sets, and the set algebra of dict views."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Set
from functools import partial
from typing import TYPE_CHECKING, Any

from firesteel.capture import containers
from firesteel.capture.models.mappings import ITEMS, KEYS, contains
from firesteel.capture.models.numbers import pure
from firesteel.capture.models.operators import COMPARISONS
from firesteel.capture.models.sequences import methods
from firesteel.capture.registry import models
from firesteel.capture.sources import Source, literal
from firesteel.capture.stops import throw
from firesteel.capture.storage import KnownTable, new_dict
from firesteel.capture.values import NONE, NOT_IMPLEMENTED, Const, Value
from firesteel.runtime import operations

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

SETS = (set, frozenset)
SET_LIKE = (*SETS, KEYS, ITEMS)
Members = dict[Hashable, Value]
# The name of each method, of its operator and of its in-place method.
ALGEBRA = [
    (operator.or_, "union", "or", "update"),
    (operator.and_, "intersection", "and", "intersection_update"),
    (operator.sub, "difference", "sub", "difference_update"),
    (operator.xor, "symmetric_difference", "xor", "symmetric_difference_update"),
]


def in_order(tracer: Tracer, members: Value) -> list[Value]:
    """A real set has its own order. One made here gets the order that CPython gives those keys."""
    table = tracer.table(members)
    listed = [member for member, _ in table.entries()]
    if isinstance(table, KnownTable) and not table.edits:
        table.guard_order()
        _guard_hashes(tracer, list(map(tracer.key, listed)) if table.source is None else [])
        return listed
    by_key = {tracer.key(member): member for member in listed}
    _guard_hashes(tracer, list(by_key))
    return [by_key[key] for key in set(iter(by_key))]


def _guard_hashes(tracer: Tracer, keys: list[Hashable]) -> None:
    """Strings hash differently in each process, and the order of a set follows the hashes."""
    if len(keys) > 1 and not all(type(key) is int for key in keys):
        tracer.world.guard("{} == {}", Source("hash({})", literal("seed")), literal(hash("seed")))


def _members(tracer: Tracer, iterable: Value) -> Members:
    if tracer.world.is_instance(iterable, SETS):
        listed = [member for member, _ in tracer.table(iterable).entries()]
    else:
        listed = tracer.unpack(iterable)
    members: Members = {}
    for member in listed:
        members.setdefault(tracer.key(member), member)
    return members


def _new(tracer: Tracer, cls: type, members: Members) -> Value:
    return new_dict(tracer, [(member, NONE) for member in members.values()], cls)


def _combine(combine: Callable[[Set[Any], Set[Any]], Set[Any]], tracer: Tracer, *operands: Value) -> Members:
    result = _members(tracer, operands[0])
    for operand in operands[1:]:
        other = _members(tracer, operand)
        kept = combine(set(result), set(other))
        result = {key: result.get(key) or member for key, member in (result | other).items() if key in kept}
    return result


def _method(combine: Any, tracer: Tracer, first: Value, /, *others: Value) -> Value:
    cls = frozenset if tracer.world.is_instance(first, frozenset) else set
    return _new(tracer, cls, _combine(combine, tracer, first, *others))


def _update(combine: Any, tracer: Tracer, members: Value, /, *others: Value) -> Value:
    table = tracer.table(members)
    if combine is operator.or_:  # without reading what is there
        for member in [member for other in others for member in tracer.unpack(other)]:
            table.set(member)
        return NONE
    old, new = _members(tracer, members), _combine(combine, tracer, members, *others)
    for key, member in (old | new).items():
        if key not in new:
            table.delete(member)
        elif key not in old:
            table.set(member)
    return NONE


def _operator(combine: Any, form: str, tracer: Tracer, own: Value, other: Value, /) -> Value:
    if tracer.world.is_instance(own, SETS) and not tracer.world.is_instance(other, SETS):
        return NOT_IMPLEMENTED
    if form == "i":
        _update(combine, tracer, own, other)
        return own
    return _method(combine, tracer, *((other, own) if form == "r" else (own, other)))


def _relation(holds: Any, tracer: Tracer, left: Value, right: Value, /) -> Value:
    return Const(holds(set(_members(tracer, left)), set(_members(tracer, right))))


def _comparison(holds: Any, tracer: Tracer, left: Value, right: Value, /) -> Value:
    comparable = SETS if tracer.world.is_instance(left, SETS) else SET_LIKE
    return _relation(holds, tracer, left, right) if tracer.world.is_instance(right, comparable) else NOT_IMPLEMENTED


for _combination, _name, _symbol, _in_place in ALGEBRA:
    models(*methods(_name, *SETS))(partial(_method, _combination))
    models(*methods(_in_place, set))(partial(_update, _combination))
    for _form in ("", "r", "i"):
        models(*methods(f"__{_form}{_symbol}__", *SET_LIKE))(partial(_operator, _combination, _form))
for _name in COMPARISONS:
    models(*methods(f"__{_name}__", *SET_LIKE))(partial(_comparison, getattr(operator, _name)))
for _name in ("issubset", "issuperset", "isdisjoint"):
    models(*methods(_name, *SET_LIKE))(partial(_relation, getattr(set, _name)))
for _repr in methods("__repr__", *SETS):
    models(_repr)(pure(_repr))

models(*methods("copy", *SETS))(partial(_method, None))
models(*methods("__contains__", *SETS))(contains)
models(*methods("__len__", *SETS))(lambda tracer, members, /: tracer.table(members).length())
models(set.__init__)(partial(_update, operator.or_))
models(operations.build_set)(lambda tracer, *members: new_dict(tracer, [(member, NONE) for member in members], set))


@models(set.add)
def add(tracer: Tracer, members: Value, member: Value, /) -> Value:
    containers.base_of(tracer.world.type_of(members), (set,))
    tracer.table(members).set(member)
    return NONE


@models(set.discard)
def discard(tracer: Tracer, members: Value, member: Value, /) -> Value:
    if tracer.table(members).get(member) is not None:
        tracer.table(members).delete(member)
    return NONE


@models(set.remove)
def remove(tracer: Tracer, members: Value, member: Value, /) -> Value:
    if tracer.table(members).get(member) is None:
        throw(KeyError, member)
    return discard(tracer, members, member)


@models(set.pop)
def pop(tracer: Tracer, members: Value, /) -> Value:
    if not (listed := in_order(tracer, members)):
        throw(KeyError, "pop from an empty set")
    tracer.table(members).delete(listed[0])
    return listed[0]
