"""Constant folding: pure functions of plain values.

If all operands are constants, so is the result. Otherwise it is a Known whose source is the call itself. So a counter,
a learning rate or a label is recomputed in each call, with Python's own arithmetic, and is specialised only if a branch
or a shape comes to depend on it.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from firesteel.capture.interpreter import set_order
from firesteel.capture.interpreter.exits import GraphBreak, NotPlain, Raised, WillRaise, new_error
from firesteel.capture.interpreter.hash_tables import new_dict
from firesteel.capture.interpreter.limits import MAX_ITEMS
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.tracer import NO_KEYWORDS, Keywords, Tracer
from firesteel.capture.interpreter.values import Concrete, Const, Known, Symbolic, Value, Virtual, is_plain, new_tuple
from firesteel.guards.kinds import Equals, HasLength
from firesteel.guards.sources import Source, literal, named, operator_source, tuple_source
from firesteel.support.interrupts import synchronous

SCALAR_BASES = (int, float, str)
MOST_NESTED = 32  # containers in an operand, which may also hold itself
ALWAYS_CONSTANT = (type, types.CodeType, types.BuiltinFunctionType, types.ModuleType)


class Reified(NamedTuple):
    obj: Any
    source: Callable[[], Source]
    varies: bool


def reify(tracer: Tracer, value: Value, depth: int = 0) -> Reified:
    """Return a real object equal to `value`, and an expression that rebuilds it in each call."""
    env = tracer.env
    if type(value) is Symbolic and value.cls in (int, float, bool):
        value = tracer.graph.as_known(value)
    cls = env.type_of(value)
    if isinstance(value, Concrete):
        obj, real = value.obj, value
        if is_plain(cls):
            varies = not env.is_settled(value)
            return Reified(obj, lambda: env.source_of(real) if varies else env.refer_to(obj), varies)
        if cls in ALWAYS_CONSTANT or (isinstance(obj, type) and _prints_as_a_class(tracer, cls)):
            env.constant(value)
            return Reified(obj, lambda: env.refer_to(obj), False)
    if depth < MOST_NESTED:
        if cls in (tuple, list, torch.Size):
            return _gather(tracer, cls, tracer.items(value).all(), depth)
        if cls in (set, frozenset):
            members = _gather(tracer, cls, tracer.table(value).keys(), depth)
            if len(members.obj) < 2:
                return members
            ordered = set_order.replayed(tracer, value)
            return Reified(ordered.obj, lambda: ordered.source, True)
        if cls is dict:
            return _gather(tracer, cls, [new_tuple(entry) for entry in tracer.table(value).entries()], depth)
        if cls is slice:
            parts = _gather(tracer, tuple, [env.field(value, name) for name in ("start", "stop", "step")], depth)
            return Reified(slice(*parts.obj), lambda: named("slice").call(*parts.source().operands), parts.varies)
    if issubclass(cls, torch.Tensor):
        raise NotPlain("Python code needs the data of a tensor", "Keep the value in a tensor, or accept the split.")
    raise NotPlain(f"a built-in operation is applied to a {cls.__name__}")


def _prints_as_a_class(tracer: Tracer, metaclass: type) -> bool:
    names = ("__repr__", "__str__", "__format__", "__iter__", "__len__", "__eq__")
    found = [tracer.class_attribute(metaclass, name) for name in names]
    return not any(method is not None and tracer.env.type_of(method) is types.FunctionType for method in found)


def _gather(tracer: Tracer, cls: type, items: Sequence[Value], depth: int) -> Reified:
    parts = [reify(tracer, item, depth + 1) for item in items]

    def source() -> Source:
        listed = tuple_source(part.source() for part in parts)
        return listed if cls is tuple else tracer.env.refer_to(cls).call(listed)

    return Reified(cls([part.obj for part in parts]), source, any(part.varies for part in parts))


def constant(tracer: Tracer, value: Value) -> Any:
    if type(value) is Const:
        return value.obj
    if type(value) is Symbolic:
        return tracer.graph.specialise(value)
    if type(value) is Known and not isinstance(value.obj, (tuple, list, slice)):
        return tracer.env.constant(value)
    cls = tracer.env.type_of(value)
    if cls in (tuple, list, torch.Size):
        return cls([constant(tracer, item) for item in tracer.items(value).all()])
    if cls is slice:
        return slice(*[constant(tracer, tracer.env.field(value, name)) for name in ("start", "stop", "step")])
    return tracer.env.constant(value)


def fold(tracer: Tracer, function: Callable[..., Any], args: Sequence[Value], kwargs: Keywords = NO_KEYWORDS) -> Value:
    """Call a pure function now, and in each call's guards if an operand varies."""
    positional = [reify(tracer, arg) for arg in args]
    keywords = {name: reify(tracer, arg) for name, arg in kwargs.items()}
    varying = [part for part in (*positional, *keywords.values()) if part.varies]
    try:
        result = function(*[part.obj for part in positional], **{name: part.obj for name, part in keywords.items()})
    except synchronous(Exception) as error:
        for part in varying:  # the error's text may quote it
            tracer.env.guard(Equals(named("repr").call(part.source()), literal(repr(part.obj))))
        if type(error).__module__ != "builtins" or not all(is_plain(type(arg)) for arg in error.args):
            raise WillRaise(f"{type(error).__name__}: {error}") from None
        raise Raised(new_error(type(error), *map(Const, error.args))) from None
    if not varying:
        return adopt(tracer, result, None)
    operands = [part.source() for part in positional]
    if not keywords and (short := operator_source(function, operands)):
        return adopt(tracer, result, short)
    sources = {name: part.source() for name, part in keywords.items()}
    return adopt(tracer, result, tracer.env.refer_to(function).call(*operands, **sources))


def adopt(tracer: Tracer, obj: Any, source: Source | None) -> Value:
    """Wrap the fresh result of a pure function. Containers become virtual, so that they can be mutated."""
    env, cls = tracer.env, type(obj)
    if obj is NotImplemented:  # a matter of types alone
        return Const(obj)
    if cls not in (tuple, list, torch.Size, dict):
        if not (cls is slice or is_plain(cls) or isinstance(obj, ALWAYS_CONSTANT)):
            raise NotPlain(f"a built-in operation gives a {cls.__name__}")
        return Const(obj) if source is None else env.found(obj, source)
    if len(obj) > MAX_ITEMS:
        raise GraphBreak(f"a built-in operation gives more than {MAX_ITEMS} items")
    parts = list(obj.items() if cls is dict else obj)
    if source is not None:
        if cls not in (tuple, list):
            source = named("list").call(source.method("items") if cls is dict else source)
        env.guard(HasLength(source, len(parts)))
    items = [adopt(tracer, part, source and source.item(position)) for position, part in enumerate(parts)]
    if cls is dict:
        return new_dict(tracer, [(key, value) for key, value in map(tracer.unpack, items)])
    return new_list(items) if cls is list else new_tuple(items, cls)


def as_base_value(tracer: Tracer, value: Value) -> Value:
    """Return the int, float or str inside an instance of a subclass, such as a member of an IntEnum."""
    cls = tracer.env.type_of(value)
    if is_plain(cls) or not issubclass(cls, SCALAR_BASES) or not isinstance(value, Concrete):
        return value
    base = next(base for base in SCALAR_BASES if issubclass(cls, base))
    convert = getattr(base, f"__{base.__name__}__")
    return tracer.compute(convert(value.obj), convert, value)


def call_in_guards(tracer: Tracer, query: Any, /, *args: Value) -> Known:
    """Have the guards call `query`, which runs no code of the user's. The arguments must exist by then."""

    def real(value: Value) -> tuple[Any, Source]:
        if isinstance(value, Concrete):
            return value.obj, tracer.env.source_of(value)
        if type(value) is Virtual and value.cls is tuple:
            parts = [real(item) for item in tracer.unpack(value)]
            return tuple(obj for obj, _ in parts), tuple_source(source for _, source in parts)
        plain = reify(tracer, value)
        return plain.obj, plain.source()

    operands = [real(arg) for arg in args]
    try:
        result = query(*[obj for obj, _ in operands])
    except synchronous(Exception) as error:
        raise WillRaise(f"{type(error).__name__}: {error}") from None
    return tracer.env.found(result, tracer.env.refer_to(query).call(*[source for _, source in operands]))
