"""Dicts, their subclasses and their views."""

import collections
import operator
import types
from collections import OrderedDict, defaultdict
from functools import partial
from typing import Any

from firesteel.capture.builtins.sequences import methods
from firesteel.capture.interpreter.calls import call_method
from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, WillRaise, throw
from firesteel.capture.interpreter.hash_tables import new_dict
from firesteel.capture.interpreter.tracer import Model, Outcome, Tracer, models, models_each, polyfills
from firesteel.capture.interpreter.values import NONE, Const, Value, Virtual, new_tuple
from firesteel.runtime.polyfills import operations

WRITABLE = (dict, OrderedDict)
READABLE = (*WRITABLE, types.MappingProxyType)
VIEWS: dict[type, tuple[Any, str]] = {
    type(getattr(base(), part)()): (base, part) for base in WRITABLE for part in ("keys", "values", "items")
}


models(*methods("__len__", *READABLE))(lambda tracer, mapping, /: tracer.table(mapping).length())


@models(*methods("__contains__", *READABLE))
def contains(tracer: Tracer, mapping: Value, key: Value, /) -> Value:
    return Const(tracer.table(mapping).get(key) is not None)


@models(*methods("get", *READABLE))
def get(tracer: Tracer, mapping: Value, key: Value, default: Value = NONE, /) -> Value:
    return tracer.table(mapping).get(key) or default


@models(*methods("__getitem__", *READABLE))
def get_item(tracer: Tracer, mapping: Value, key: Value, /) -> Outcome:
    if (found := tracer.table(mapping).get(key)) is not None:
        return found
    if (missing := tracer.class_attribute(tracer.env.type_of(mapping), "__missing__")) is None:
        throw(KeyError, key)
    return call_method(tracer, missing, mapping, [key])


@polyfills(defaultdict.__missing__)
def _make_default(mapping: Any, key: Any) -> Any:
    if mapping.default_factory is None:
        raise KeyError(key)
    value = mapping[key] = mapping.default_factory()
    return value


@polyfills(dict.__eq__)
def _equal(left: dict[Any, Any], right: Any) -> Any:
    if not isinstance(right, dict):
        return NotImplemented
    if dict.__len__(left) != dict.__len__(right):
        return False
    for key, value in dict.items(left):
        other = dict.get(right, key, operations.MISSING)
        if other is operations.MISSING or not (value is other or value == other):
            return False
    return True


@polyfills(OrderedDict.__eq__)
def _equal_in_order(left: Any, right: Any) -> Any:
    equal = dict.__eq__(left, right)
    return list(left) == list(right) if equal is True and isinstance(right, OrderedDict) else equal


# Views


def _view(cls: type, tracer: Tracer, mapping: Value, /) -> Value:
    tracer.table(mapping)
    return Virtual(cls, mapping=mapping)


def viewed(view: Value) -> Value:
    if type(view) is not Virtual:
        raise RunInCPython  # a real view does not give its dict away
    return view.fields["mapping"]


for _cls, (_base, _part) in VIEWS.items():
    models(vars(_base)[_part])(partial(_view, _cls))
    models(*methods("__len__", _cls))(lambda tracer, view, /: tracer.table(viewed(view)).length())
    if _base is dict:
        models(vars(types.MappingProxyType)[_part])(partial(_view, _cls))
KEYS, ITEMS = type({0: 0}.keys()), type({0: 0}.items())
models(vars(KEYS)["__contains__"])(lambda tracer, view, key, /: contains(tracer, viewed(view), key))


@polyfills(vars(ITEMS)["__contains__"])
def _contains_item(view: Any, item: Any, /) -> bool:
    if not isinstance(item, tuple) or len(item) != 2:
        return False
    found = dict.get(dict(view), item[0], operations.MISSING)
    return found is not operations.MISSING and bool(found is item[1] or found == item[1])


# Making


@polyfills(vars(collections)["_count_elements"])
def _count_elements(counter: Any, iterable: Any, /) -> None:
    for item in iterable:
        counter[item] = counter.get(item, 0) + 1


def _update(store: Any, mapping: Any, source: Any, named: dict[str, Any]) -> None:
    if isinstance(source, dict) and type(source).__iter__ is dict.__iter__:
        source = dict.items(source)
    elif hasattr(source, "keys"):
        source = [(key, source[key]) for key in source.keys()]
    for key, value in source:
        store(mapping, key, value)
    for key, value in named.items():
        store(mapping, key, value)


def update(tracer: Tracer, mapping: Value, source: Value | None = None, /, **named: Value) -> Outcome:
    keywords = [(Const(name), value) for name, value in named.items()]
    if source is not None and tracer.env.type_of(source) is not dict:
        return tracer.inline(_update, Const(dict.__setitem__), mapping, source, new_dict(tracer, keywords))
    for key, value in (tracer.table(source).entries() if source else []) + keywords:
        tracer.table(mapping).set(key, value)
    return NONE


@polyfills(OrderedDict.update, OrderedDict.__init__)
def _update_ordered(mapping: Any, source: Any = (), /, **named: Any) -> None:
    _update(operator.setitem, mapping, source, named)  # unlike a dict, it goes through a subclass's `__setitem__`


@polyfills(defaultdict.__init__)
def _initialise_default(mapping: Any, factory: Any = None, /, *args: Any, **named: Any) -> None:
    if factory is not None and not callable(factory):
        raise TypeError("first argument must be callable or None")
    mapping.default_factory = factory
    dict.update(mapping, *args, **named)


def _make_dict(source: Any, named: dict[str, Any]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    _update(dict.__setitem__, mapping, source, named)
    return mapping


@models(dict)
def make_dict(tracer: Tracer, source: Value | None = None, /, **named: Value) -> Outcome:
    if source is not None and tracer.env.type_of(source) is not dict:
        return tracer.inline(_make_dict, source, make_dict(tracer, **named))  # type: ignore[arg-type]
    update(tracer, mapping := new_dict(tracer), source, **named)
    return mapping


@models(operations.build_dict)
def build_dict(tracer: Tracer, *keys_and_values: Value) -> Value:
    return new_dict(tracer, zip(keys_and_values[::2], keys_and_values[1::2], strict=True))


@models(operations.build_dict_with_keys)
def build_dict_with_keys(tracer: Tracer, *values_then_keys: Value) -> Value:
    return new_dict(tracer, zip(tracer.unpack(values_then_keys[-1]), values_then_keys[:-1], strict=True))


@models(operations.merge_keywords)
def merge_keywords(tracer: Tracer, keywords: Value, mapping: Value, function: Value) -> Outcome:
    if tracer.env.type_of(mapping) is dict and not any(map(tracer.table(keywords).get, tracer.table(mapping).keys())):
        return update(tracer, keywords, mapping)
    return tracer.inline(operations.merge_keywords, keywords, mapping, function)


models(dict.copy, types.MappingProxyType.copy)(lambda tracer, old, /: new_dict(tracer, tracer.table(old).entries()))


@polyfills(OrderedDict.copy)
def _copy_ordered(mapping: Any) -> Any:
    return type(mapping)(mapping)


@polyfills(defaultdict.copy, defaultdict.__copy__)
def _copy_default(mapping: Any) -> Any:
    return type(mapping)(mapping.default_factory, mapping)


@polyfills(*methods("fromkeys", OrderedDict))
def _from_keys(cls: Any, /, iterable: Any, value: Any = None) -> Any:
    mapping = cls()
    for key in iterable:
        mapping[key] = value
    return mapping


@models(*methods("fromkeys", dict))
def from_keys(tracer: Tracer, cls: Value, iterable: Value, value: Value = NONE, /) -> Outcome:
    """Model `fromkeys`. CPython does not rehash the keys of a set or dict, so a break there leaves it the call."""
    outcome = tracer.inline(_from_keys, cls, iterable, value)
    return tracer.run(outcome) if tracer.env.type_of(iterable) in (set, frozenset, dict) else outcome


@polyfills(dict.__or__)
def _union(left: Any, right: Any) -> Any:
    return {**left, **right} if isinstance(right, dict) else NotImplemented


@polyfills(OrderedDict.__or__, defaultdict.__or__)
def _union_of_own_kind(left: Any, right: Any) -> Any:
    if not isinstance(right, dict):
        return NotImplemented
    union = type(left)(left) if isinstance(left, OrderedDict) else defaultdict.copy(left)
    return _union_in_place(union, right)


@polyfills(*methods("__ior__", *WRITABLE))
def _union_in_place(mapping: Any, other: Any) -> Any:
    (OrderedDict if isinstance(mapping, OrderedDict) else dict).update(mapping, other)
    return mapping


@models(types.MappingProxyType)
def make_proxy(tracer: Tracer, mapping: Value) -> Value:
    if tracer.env.type_of(mapping) not in WRITABLE:
        raise GraphBreak("a read-only view of a mapping that is not a plain dict")
    return Virtual(types.MappingProxyType, tracer.table(mapping), mapping=mapping)


# Changing


@models(OrderedDict.__setitem__)
def set_item(tracer: Tracer, mapping: Value, key: Value, value: Value, /) -> Value:
    tracer.table(mapping).set(key, value)
    return NONE


@models(OrderedDict.pop)
def pop(tracer: Tracer, mapping: Value, /, key: Value, default: Value | None = None) -> Value:
    table = tracer.table(mapping)
    if (found := table.get(key)) is None:
        return default or throw(KeyError, key)
    table.delete(key)
    return found


@models(OrderedDict.__delitem__)
def delete_item(tracer: Tracer, mapping: Value, key: Value, /) -> Value:
    pop(tracer, mapping, key)
    return NONE


def set_default(tracer: Tracer, mapping: Value, key: Value, default: Value = NONE, /) -> Value:
    if (found := tracer.table(mapping).get(key)) is None:
        tracer.table(mapping).set(key, default)
    return found or default


@polyfills(OrderedDict.setdefault)
def _set_default_ordered(mapping: Any, /, key: Any, default: Any = None) -> Any:
    if key in mapping:
        return mapping[key]
    mapping[key] = default
    return default


@models(OrderedDict.popitem)
def pop_item(tracer: Tracer, mapping: Value, /, last: Value = Const(True)) -> Value:
    if not (entries := tracer.table(mapping).entries()):
        raise WillRaise("popitem() of an empty dict")
    key, value = entries[-1 if tracer.truth(last) else 0]
    tracer.table(mapping).delete(key)
    return new_tuple([key, value])


@models(OrderedDict.clear)
def clear(tracer: Tracer, container: Value, /) -> Value:
    table = tracer.table(container)
    for key in table.keys():
        table.delete(key)
    return NONE


# The model of each method of `dict` itself that writes, and how many arguments it may take.
_WRITERS: dict[object, tuple[Model, tuple[int, ...]]] = {
    dict.__setitem__: (set_item, (2,)),
    dict.__delitem__: (delete_item, (1,)),
    dict.pop: (pop, (1, 2)),
    dict.popitem: (pop_item, (0,)),
    dict.setdefault: (set_default, (1, 2)),
    dict.clear: (clear, (0,)),
    **dict.fromkeys((dict.update, dict.__init__), (update, (0, 1))),
}


@models_each(*_WRITERS)
def _write_dict(method: object, tracer: Tracer, mapping: Value, /, *args: Value, **named: Value) -> Outcome:
    model, counts = _WRITERS[method]
    if tracer.env.is_instance(mapping, OrderedDict):
        raise RunInCPython  # it bypasses the list that keeps the order
    if len(args) not in counts or (named and model is not update):
        raise WillRaise("a call with the wrong arguments")
    return model(tracer, mapping, *args, **named)


@models(OrderedDict.move_to_end)
def move_to_end(tracer: Tracer, mapping: Value, /, key: Value, last: Value = Const(True)) -> Value:
    table = tracer.table(mapping)
    if table.complete and table.get(key) is not None:  # it keeps its own key, and an end may have it already
        keys = table.keys()
        key = next(other for other in keys if tracer.key(other) == tracer.key(key))
        if key is keys[-1 if tracer.truth(last) else 0]:
            return NONE
    value = pop(tracer, mapping, key)
    behind = [] if tracer.truth(last) else table.entries()
    table.set(key, value)
    for other, item in behind:
        table.delete(other)
        table.set(other, item)
    return NONE
