"""Sets and frozen sets, and the set algebra of dict views."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from firesteel.capture.builtins.mappings import ITEMS, KEYS, contains, viewed
from firesteel.capture.builtins.operator_dispatch import COMPARISONS
from firesteel.capture.builtins.plain_values import folds
from firesteel.capture.builtins.sequences import methods
from firesteel.capture.interpreter import set_order
from firesteel.capture.interpreter.exits import Raised, RunInCPython, WillRaise, left_to_cpython, throw
from firesteel.capture.interpreter.hash_tables import Table, is_traced, new_dict
from firesteel.capture.interpreter.set_order import SETS, note
from firesteel.capture.interpreter.tracer import Outcome, Tracer, models, models_each
from firesteel.capture.interpreter.values import NONE, NOT_IMPLEMENTED, Const, Value, Virtual, new_tuple
from firesteel.runtime.polyfills import operations
from firesteel.runtime.polyfills.stdlib import dict_of

SET_LIKE = (*SETS, KEYS, ITEMS)
# The name of each method, of its operator and of its in-place method.
ALGEBRA = [
    ("union", "or", "update"),
    ("intersection", "and", "intersection_update"),
    ("difference", "sub", "difference_update"),
    ("symmetric_difference", "xor", "symmetric_difference_update"),
]


# Algebra. The real method decides, on real containers of the members' keys.


class SetOperand(NamedTuple):
    noted: Value  # what represents it in a set's history
    members: list[Value]
    container: Callable[[list[Hashable]], Any]  # makes one that CPython's methods treat in the same way


def _made(tracer: Tracer, function: Callable[..., Any], *operands: Value) -> Value:
    note(tracer, step := Virtual(object), function, *operands)
    return step


def _operand(tracer: Tracer, value: Value) -> SetOperand:
    cls = tracer.env.type_of(value)
    if issubclass(cls, SETS):
        return SetOperand(value, tracer.table(value).keys(), set if issubclass(cls, set) else frozenset)
    if cls is dict:
        keys = tracer.table(value).keys()
        return SetOperand(_made(tracer, dict_of, Const(dict), new_tuple(keys)), keys, dict.fromkeys)
    if issubclass(cls, KEYS):
        base: Any = dict if tracer.env.type_of(viewed(value)) in (dict, MappingProxyType) else OrderedDict
        keys = tracer.table(viewed(value)).keys()
        view = _made(tracer, base.keys, _made(tracer, dict_of, Const(base), new_tuple(keys)))
        return SetOperand(view, keys, lambda hashed: base.fromkeys(hashed).keys())
    items = tracer.unpack(value)
    return SetOperand(new_tuple(items), items, tuple)


def _result(tracer: Tracer, function: Callable[..., Any], operands: list[SetOperand]) -> list[Value]:
    """Return the members of the set that `function` returns, or else leaves in its first operand."""
    keys = [[tracer.key(member) for member in operand.members] for operand in operands]
    pairs = [pair for each, operand in zip(keys, operands, strict=True) for pair in zip(each, operand.members)]
    if any(is_traced(key) for key, _ in pairs):
        raise RunInCPython  # which of the user's methods run, and how often, is up to CPython
    containers = [operand.container(each) for each, operand in zip(keys, operands, strict=True)]
    result = function(*containers)
    kept = set(map(id, containers[0] if result is None else result))  # of 1 and 1.0, just one
    return [member for key, member in pairs if id(key) in kept]


def _has_iterator(tracer: Tracer, *operands: Value) -> bool:
    """Whether an operand is an iterator, which a method that can stop early may leave half consumed."""
    return any(tracer.class_attribute(tracer.env.type_of(operand), "__next__") for operand in operands)


def _operands(tracer: Tracer, method: Any, own: Value, others: tuple[Value, ...]) -> list[SetOperand]:
    if method.__name__.startswith("intersection") and _has_iterator(tracer, *others):
        raise RunInCPython
    if method.__name__.startswith("symmetric_difference") and len(others) != 1:
        raise WillRaise("a call with the wrong arguments")
    return [_operand(tracer, each) for each in (own, *others)]


def _new(tracer: Tracer, cls: type, members: list[Value]) -> Virtual:
    return new_dict(tracer, [(member, NONE) for member in members], cls)


def _combine(method: Any, tracer: Tracer, own: Value, /, *others: Value) -> Value:
    operands = _operands(tracer, method, own, others)
    cls = frozenset if method.__objclass__ is frozenset else set
    result = _new(tracer, cls, _result(tracer, method, operands))
    note(tracer, result, method, *[operand.noted for operand in operands])
    return result


def _change(method: Any, tracer: Tracer, own: Value, /, *others: Value) -> Value:
    if type(own) is not Virtual:
        raise RunInCPython  # a replay of single writes would leave it in another order
    operands = _operands(tracer, method, own, others)
    table, members = tracer.table(own), _result(tracer, method, operands)
    for member in set(operands[0].members) - set(members):
        table.delete(member)
    for member in members:
        table.set(member)
    note(tracer, own, method, *[operand.noted for operand in operands])
    return NONE


@models(set.update)
def update(tracer: Tracer, own: Value, /, *others: Value) -> Value:
    for other in others:
        if tracer.env.is_instance(other, SETS) or tracer.env.type_of(other) is dict:
            if type(own) is Virtual or tracer.truth(tracer.apply(len, other)):
                _change(set.update, tracer, own, other)  # which makes room for all of them first
        else:
            for member in tracer.unpack(other):
                add(tracer, own, member)
    return NONE


def _operator(method: Any, tracer: Tracer, own: Value, other: Value, /) -> Value:
    if method.__objclass__ in SETS and not tracer.env.is_instance(other, SETS):
        return NOT_IMPLEMENTED
    if method.__objclass__ in SETS and method.__name__.startswith("__r"):  # the left operand's type decides
        base = set if tracer.env.is_instance(other, set) else frozenset
        return _combine(vars(base)[method.__name__.replace("__r", "__")], tracer, other, own)
    if any(tracer.env.is_instance(each, ITEMS) for each in (own, other)):
        raise RunInCPython  # pairs need not be hashable
    return _combine(method, tracer, own, other)


def _operator_in_place(method: Any, tracer: Tracer, own: Value, other: Value, /) -> Value:
    if not tracer.env.is_instance(other, SETS):
        return NOT_IMPLEMENTED
    tracer.apply(method, own, other)
    return own


for _name, _symbol, _in_place in ALGEBRA:
    models_each(*methods(_name, *SETS))(_combine)
    models_each(*methods(f"__{_symbol}__", *SET_LIKE), *methods(f"__r{_symbol}__", *SET_LIKE))(_operator)
    if _in_place != "update":
        models_each(vars(set)[_in_place])(_change)
    models(vars(set)[f"__i{_symbol}__"])(partial(_operator_in_place, vars(set)[_in_place]))
models(set.copy)(lambda tracer, own, /: _combine(set.copy, tracer, own))
models(set.clear)(lambda tracer, own, /: _change(set.clear, tracer, own))


# Making


def new_set(tracer: Tracer, cls: type) -> Value:
    note(tracer, members := _new(tracer, cls, []), set.__new__, Const(cls))
    return members


def new_frozen_set(tracer: Tracer, cls: type, iterable: Value) -> Value:
    if cls is frozenset and tracer.env.type_of(iterable) is frozenset:
        return iterable
    operand = _operand(tracer, iterable)
    note(tracer, members := _new(tracer, cls, operand.members), frozenset.__new__, Const(cls), operand.noted)
    return members


@models(operations.build_set)
def build_set(tracer: Tracer, *members: Value) -> Value:
    update(tracer, made := new_set(tracer, set), new_tuple(members))
    return made


@models(set.__init__)
def initialise(tracer: Tracer, own: Value, iterable: Value = Const(()), /) -> Value:
    if tracer.table(own).version or type(own) is not Virtual:
        _change(set.clear, tracer, own)
    return update(tracer, own, iterable)


@models(frozenset.copy)
def copy_frozen(tracer: Tracer, own: Value, /) -> Value:
    return own if tracer.env.type_of(own) is frozenset else _combine(frozenset.copy, tracer, own)


# Asking


def _table_of(tracer: Tracer, value: Value) -> Table:
    if tracer.env.is_instance(value, KEYS):
        return tracer.table(viewed(value))
    is_set = tracer.env.is_instance(value, SETS)
    return tracer.table(value if is_set else _new(tracer, set, tracer.unpack(value)))


def _is_within(small: Table, large: Table) -> bool:
    return all(large.get(member) is not None for member in small.keys())


def _pairs_compare(compare: Any, left: Any, right: Any) -> bool:
    if compare is operator.ne:
        return not _pairs_compare(operator.eq, left, right)
    small, large = (right, left) if compare is operator.gt or compare is operator.ge else (left, right)
    return compare(len(left), len(right)) and all(item in large for item in small)


def _comparison(compare: Any, tracer: Tracer, left: Value, right: Value, /) -> Outcome:
    if not tracer.env.is_instance(right, SETS if tracer.env.is_instance(left, SETS) else SET_LIKE):
        return NOT_IMPLEMENTED
    if any(tracer.env.is_instance(side, ITEMS) for side in (left, right)):
        return tracer.inline(_pairs_compare, Const(compare), left, right)
    tables = [_table_of(tracer, side) for side in (left, right)]
    holds = operator.eq if compare is operator.ne else compare
    fits = holds(*[len(table.entries()) for table in tables])
    is_met = fits and _is_within(*(tables[::-1] if compare in (operator.gt, operator.ge) else tables))
    return Const(is_met is (compare is holds))


def _relation(holds: Callable[[Table, Table], bool], tracer: Tracer, own: Value, other: Value, /) -> Value:
    if _has_iterator(tracer, other) or tracer.env.is_instance(own, ITEMS):
        raise RunInCPython
    with left_to_cpython(Raised):  # which may have its answer before it gets that far
        tables = _table_of(tracer, own), _table_of(tracer, other)
    return Const(holds(*tables))


RELATIONS: dict[str, Callable[[Table, Table], bool]] = {
    "issubset": _is_within,
    "issuperset": lambda own, other: _is_within(other, own),
    "isdisjoint": lambda own, other: all(own.get(member) is None for member in other.keys()),
}
for _name in COMPARISONS:
    models(*methods(f"__{_name}__", *SET_LIKE))(partial(_comparison, getattr(operator, _name)))
for _name, _holds in RELATIONS.items():
    models(*methods(_name, *SET_LIKE))(partial(_relation, _holds))
folds(*methods("__repr__", *SETS))
models(*methods("__len__", *SETS))(lambda tracer, own, /: tracer.table(own).length())


@models(*methods("__contains__", *SETS))
def has_member(tracer: Tracer, own: Value, member: Value, /) -> Value:
    if tracer.env.is_instance(member, set):
        raise RunInCPython  # it is looked up as a frozen set
    return contains(tracer, own, member)


# Changing one member


@models(set.add)
def add(tracer: Tracer, own: Value, member: Value, /) -> Value:
    tracer.table(own).set(member)
    note(tracer, own, set.add, own, member)
    return NONE


@models(set.discard)
def discard(tracer: Tracer, own: Value, member: Value, /) -> Value:
    if tracer.truth(has_member(tracer, own, member)):
        tracer.table(own).delete(member)
        note(tracer, own, set.discard, own, member)
    return NONE


@models(set.remove)
def remove(tracer: Tracer, own: Value, member: Value, /) -> Value:
    if not tracer.truth(has_member(tracer, own, member)):
        throw(KeyError, member)
    return discard(tracer, own, member)


@models(set.pop)
def pop(tracer: Tracer, own: Value, /) -> Value:
    if not (members := (table := tracer.table(own)).keys()):
        throw(KeyError, "pop from an empty set")
    if type(own) is not Virtual:
        raise RunInCPython  # where it starts to look is hidden in the set
    note(tracer, own, set.pop, own)
    left = set(set_order.left_in_order(tracer, own, members)) if len(members) > 1 else set()
    table.delete(taken := next(member for member in members if member not in left))
    return taken
