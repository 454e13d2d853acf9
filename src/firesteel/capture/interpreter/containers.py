"""Finds the storage behind a container or a class, and the hash key of a value. Keeps their methods atomic."""

import enum
import gc
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, WillRaise, throw
from firesteel.capture.interpreter.folding import SCALAR_BASES, as_base_value
from firesteel.capture.interpreter.hash_tables import AddressKey, KnownTable, Table, TracedKey
from firesteel.capture.interpreter.storage import ConstantItems, Items, KnownItems
from firesteel.capture.interpreter.tracer import SEQUENCES, Tracer
from firesteel.capture.interpreter.values import Concrete, Const, Known, Value, Virtual, held_by, is_ours, is_plain
from firesteel.guards.kinds import Truth
from firesteel.guards.sources import RootSource, named
from firesteel.process.shield import is_only_thread
from firesteel.runtime.cache.references import is_immutable
from firesteel.runtime.polyfills.operations import Hinted, type_name
from firesteel.torch_api.tracing import OPERATOR_TYPES

SEQUENCE_BASES = (tuple, list, deque, range, str, bytes)
TABLE_BASES = (OrderedDict, dict, set, frozenset)
IDENTITY_HASHES = tuple(
    cls.__hash__ for cls in (object, torch.Tensor, enum.Enum, types.BuiltinFunctionType, *OPERATOR_TYPES)
)
LOWEST_ADDRESS = 1 << 22


def base_of(cls: type, bases: tuple[type, ...]) -> type:
    """Return the built-in container that `cls` is or extends. A method applied to anything else fails."""
    for base in bases:
        if base in cls.__mro__:
            return base
    raise WillRaise(f"a {cls.__name__} is used as a {bases[0].__name__}")


def items(tracer: Tracer, value: Value) -> Items:
    base = base_of(tracer.env.type_of(value), SEQUENCE_BASES)
    if base in (list, deque):
        value = tracer.env.canonical(value)
    elif type(value) is Known:  # a tuple has no state, but may lead to objects that do
        tracer.env.touch(value)
    if type(value.content) is tuple:
        return Items(value.content)
    if value.content is None:
        assert isinstance(value, Concrete), value
        value.content = KnownItems(tracer.env, value, base) if isinstance(value, Known) else ConstantItems(value.obj)
    return cast(Items, value.content)


def _asks_for_length(consumer: type) -> bool:
    """Whether it does depends on the release of Python."""
    lengths = [0, 0]
    consumer(type("Sample", (), {"__iter__": lambda _: iter(()), "__len__": lambda _: lengths.pop()})())
    return len(lengths) < 2


_ASKING = frozenset(filter(_asks_for_length, (list, tuple)))
_C_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)


def as_read_by(tracer: Tracer, consumer: type, iterable: Value) -> Value:
    """Return what to iterate over in place of `list` or `tuple`, which also call the program's `__len__`."""
    cls = tracer.env.type_of(iterable)
    if consumer not in _ASKING or is_immutable(cls):
        return iterable
    method = class_attribute(tracer, cls, "__len__") or class_attribute(tracer, cls, "__length_hint__")
    return iterable if method is None or tracer.env.type_of(method) in _C_METHODS else tracer.apply(Hinted, iterable)


def tuple_items(tracer: Tracer, iterable: Value) -> list[Value]:
    """Model `PySequence_Tuple`."""
    return tracer.unpack(as_read_by(tracer, tuple, iterable))


def fast_items(tracer: Tracer, iterable: Value) -> list[Value]:
    """Model `PySequence_Fast`, which makes a list of the iterator."""
    is_sequence = tracer.env.type_of(iterable) in SEQUENCES
    return tracer.unpack(iterable if is_sequence else as_read_by(tracer, list, tracer.apply(iter, iterable)))


def table(tracer: Tracer, value: Value) -> Table:
    cls = tracer.env.type_of(value)
    if cls is types.MappingProxyType and type(value) is not Virtual:
        if type(value) is Known:
            return table(tracer, _behind(tracer, value))
        base: type = dict
    else:
        base = base_of(cls, (*TABLE_BASES, types.MappingProxyType))
    value = tracer.env.canonical(value)
    if value.content is None:
        assert isinstance(value, Concrete), value
        value.content = KnownTable(tracer, value, base, value.obj, value.source if type(value) is Known else None)
    return cast(Table, value.content)


def _behind(tracer: Tracer, proxy: Known) -> Value:
    """Return the dict behind a mapping proxy, so that the program's writes to it show through."""
    if any(edited.base is type for edited in tracer.edited):
        raise RunInCPython  # it may be that class's namespace
    referents = tracer.env.refer_to(gc.get_referents).call(tracer.env.source_of(proxy))
    mapping = tracer.env.found(gc.get_referents(proxy.obj)[0], referents.item(0))
    if tracer.env.type_of(mapping) not in (dict, OrderedDict):
        raise GraphBreak("a read-only view of a mapping that is not a plain dict")
    return mapping


def namespace(tracer: Tracer, cls: type) -> Table:
    """Return the `__dict__` of a class."""
    if cls not in tracer.namespaces:
        env = tracer.env
        fixed = is_immutable(cls) or is_ours(cls)
        real = type.__dict__["__dict__"].__get__(cls)
        if fixed:
            env.set_source(real, lambda: named("vars").call(env.refer_to(cls)))
        source = None if fixed else env.refer_to(cls).attribute("__dict__")
        tracer.namespaces[cls] = KnownTable(tracer, Const(real if fixed else cls), type, real, source)
    return tracer.namespaces[cls]


def bases(tracer: Tracer, cls: type) -> tuple[type, ...]:
    """Return the MRO of a class, and guard each of its members."""
    if cls not in tracer.pinned_mros:
        tracer.pinned_mros.add(cls)
        if not (is_immutable(cls) or is_ours(cls)):
            env = tracer.env
            mro = env.refer_to(cls).attribute("__mro__")
            for position, base in enumerate(cls.__mro__[1:], 1):
                env.constant(env.known(base, mro.item(position)))
    return cls.__mro__


def class_attribute(tracer: Tracer, cls: type, name: str) -> Value | None:
    if (cls, name) not in tracer.class_attributes:
        tracer.class_attributes[cls, name] = look_along(tracer, cls, 0, name)
    return tracer.class_attributes[cls, name]


def look_along(tracer: Tracer, cls: type, start: int, name: str) -> Value | None:
    key = Const(name)
    for base in bases(tracer, cls)[start:]:
        if (found := namespace(tracer, base).get(key)) is not None:
            return found
    return None


def hashes_by_identity(tracer: Tracer, cls: type) -> bool:
    method = tracer.class_attribute(cls, "__hash__")
    if not isinstance(method, Concrete) or not any(method.obj is known for known in IDENTITY_HASHES):
        return False
    tracer.env.constant(method)
    return True


def key(tracer: Tracer, value: Value) -> Hashable:
    if type(value) is Const and type(value.obj) is str:
        return value.obj
    cls = tracer.env.type_of(value)
    if value in tracer.addresses:
        return _address_key(tracer, value)
    if is_plain(cls):
        constant: Hashable = tracer.constant(value)
        if constant != constant:
            raise RunInCPython  # a NaN is found by its identity
        if isinstance(constant, (int, float)) and constant >= LOWEST_ADDRESS and constant % 8 == 0:
            _meet_addresses(tracer, number_is_key=True)
        return constant
    if is_bound_slot(tracer, value):
        name = tracer.constant(tracer.attribute(value, "__name__"))
        return types.MethodWrapperType, name, tracer.env.identify(tracer.env.field(value, "__self__"))
    if hashes_by_identity(tracer, cls):
        return tracer.env.identify(value)
    method = tracer.class_attribute(cls, "__hash__")
    assert method is not None
    if tracer.env.is_object(method, None):
        if sys.version_info >= (3, 14):  # the message then says what the key was used for
            raise WillRaise(f"a {cls.__name__} is used as a key")
        throw(TypeError, f"unhashable type: '{type_name(cls)}'")
    if tracer.env.type_of(method) is not types.WrapperDescriptorType:
        if not tracer.env.is_settled(value) and any(_awaits_writes(tracer, each) for each in held_by([value])):
            raise RunInCPython  # the segment might hash it before it has those
        return TracedKey(tracer, value)
    if issubclass(cls, tuple):
        return tuple(key(tracer, item) for item in items(tracer, value).all())
    if issubclass(cls, frozenset):
        return frozenset(key(tracer, member) for member in table(tracer, value).keys())
    if issubclass(cls, SCALAR_BASES) and isinstance(value, Concrete):  # such as a member of an IntEnum
        return key(tracer, as_base_value(tracer, value))
    raise GraphBreak(f"a {cls.__name__} is used as a key")


def is_bound_slot(tracer: Tracer, value: Value) -> bool:
    """Whether a value is such as `Tensor.shape.__get__`, which each lookup makes anew."""
    if type(value) is Virtual and value.cls is types.BuiltinMethodType:
        return tracer.env.type_of(value.fields["__func__"]) is types.WrapperDescriptorType
    return tracer.env.type_of(value) is types.MethodWrapperType


def _awaits_writes(tracer: Tracer, value: Value) -> bool:
    """Whether a real object has pending writes to its attributes."""
    if type(value) is not Known or is_plain(type(value.obj)) or type(value := tracer.env.canonical(value)) is Const:
        return False
    attributes = value.fields.get("__dict__")
    if attributes is not None and tracer.table(attributes) in tracer.edited:
        return True
    return any(type(write.target) is tuple and write.target[0] is value for write in tracer.env.writes)


@dataclass
class _AddressKeys:
    open: set[Value] = field(default_factory=set)  # results of `id()` that are keys, and not yet specialised
    may_collide: bool = False  # some other key is a number that could be an address


def _address_key(tracer: Tracer, address: Value) -> AddressKey:
    assert isinstance(address, Known)
    tracer.env.identify(tracer.addresses[address])
    tracer.scratch(_AddressKeys).open.add(address)
    _meet_addresses(tracer, number_is_key=False)
    hashed = AddressKey(address.obj)
    hashed.source = address.source
    return hashed


def _meet_addresses(tracer: Tracer, *, number_is_key: bool) -> None:
    """Once some key is a number that could be an address, the addresses among the keys are specialised."""
    keys = tracer.scratch(_AddressKeys)
    keys.may_collide |= number_is_key
    if keys.may_collide:
        for address in sorted(keys.open, key=repr):
            tracer.env.constant(address)
        keys.open.clear()


# A segment reads before its graph and writes after it, yet a container's methods must stay atomic among threads.
# While the process has one thread, a guard says so. Otherwise CPython runs such a method.

# Each of these reads and changes a container in one step, which no other thread can come between.
_ATOMIC = {
    list: "pop remove insert clear sort reverse __delitem__ __setitem__ __imul__",
    deque: "pop popleft appendleft extendleft remove insert rotate clear reverse __delitem__",
    dict: "pop popitem setdefault clear __delitem__",
    OrderedDict: "pop popitem setdefault clear move_to_end __delitem__",
    set: """pop remove clear difference_update intersection_update symmetric_difference_update
        __isub__ __iand__ __ixor__""",
}
ATOMIC = frozenset(vars(cls)[name] for cls, names in _ATOMIC.items() for name in names.split())


def is_alone(tracer: Tracer) -> bool:
    """Whether this is the only thread. Only a yes needs a guard: what is right among threads is right alone."""
    if not is_only_thread():
        return False
    tracer.env.guard(Truth(tracer.env.refer_to(is_only_thread).call()))
    return True


def is_local(value: Value) -> bool:
    """Whether a value was reached only through the locals of the frames that an earlier segment left."""
    if type(value) is not Known or not value.source.depends_on(RootSource("frames")):
        return False
    return not value.source.mentions("__dict__", "__globals__", "cell_contents")


def keep_atomic(tracer: Tracer, method: Any, args: Sequence[Value]) -> None:
    if method in ATOMIC and type(args[0]) is Known and _takes_or_moves(tracer, method, args) and not is_alone(tracer):
        raise RunInCPython


def _takes_or_moves(tracer: Tracer, method: Any, args: Sequence[Value]) -> bool:
    """Whether a call does more than read, or take back what this segment has put in."""
    container, *operands = args
    if method is list.__setitem__:
        return bool(operands) and tracer.env.type_of(operands[0]) is slice
    if method in (list.pop, deque.pop) and not operands:
        items = tracer.items(container)
        return not (isinstance(items, KnownItems) and items.appended())
    if method.__objclass__ in (dict, OrderedDict) and method.__name__ in ("pop", "setdefault") and operands:
        table, key = tracer.table(container), operands[0]
        if not (isinstance(table, KnownTable) and is_plain(tracer.env.type_of(key))):
            return True
        if any(place_of(key) == place_of(written) for written, _ in table.edits):
            return False
        return (table.get(key) is None) == (method.__name__ == "setdefault")
    return True


def place_of(key: Value) -> Any:
    return key.obj if type(key) is Const else key
