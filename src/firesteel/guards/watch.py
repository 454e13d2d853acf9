"""Which words of memory decide each kind of guard. While they stay the same, so does its outcome.

The rules are given objects that are *known*: in a later call they are surely the very same, and alive. A rule says
whether it could make the outcome known too. A dict's version carries most of the weight.
"""

from __future__ import annotations

import ctypes
import functools
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch

from firesteel.guards import dict_versions
from firesteel.guards.checks import read_field, same_value
from firesteel.guards.table import Step
from firesteel.guards.tensor_checks import are_as_frozen, passed_before
from firesteel.platform.loader import Library
from firesteel.torch_api.unsafe import word_at, words_behind

TYPE, SIZE, ITEMS, REFERENT, TYPE_VERSION = 8, 16, 24, 16, 384  # offsets in CPython's objects
IMMUTABLE_TYPE = 1 << 8

ATOMS = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.layout})
DICTS, TUPLES, TENSORS = (dict, OrderedDict), (tuple, torch.Size, frozenset), (torch.Tensor, torch.nn.Parameter)
READ_ONLY = {
    *[(types.FunctionType, name) for name in ("__closure__", "__globals__", "__builtins__")],
    *[(types.MethodType, name) for name in ("__func__", "__self__")],
}
POINTERS = {
    *[(types.FunctionType, name) for name in ("__code__", "__defaults__", "__kwdefaults__")],
    (types.CellType, "cell_contents"),
}
PURE = same_value, abs, min, max, round, divmod, pow, sum, int, float, bool, str
OF_TENSORS = {"_version": "version", "requires_grad": "requires_grad"}
PLAIN_GETTERS = [vars(cls)["__getattribute__"] for cls in (object, type, types.ModuleType)]


def is_plain(obj: object) -> bool:
    """Whether it never changes, and keeps nothing of the user's alive."""
    return type(obj) in ATOMS or (type(obj) in TUPLES and all(map(is_plain, obj)))  # type: ignore[call-overload]


@functools.cache
def dict_versions_if_usable(loop: Library) -> dict_versions.Versions | None:
    """None unless this interpreter lays its objects out as the rules expect."""
    probe, items = type("Probe", (), {"x": 0})(), [None, ...]
    cls, reference = type(probe), weakref.ref(probe)
    versions = lambda: (probe.x, word_at(id(cls) + TYPE_VERSION))
    before = versions()
    cls.x = 1
    found = [word_at(at) for at in (id(probe) + TYPE, id(reference) + REFERENT, id(items) + SIZE)]
    is_as_expected = found == [id(cls), id(probe), 2] and word_at(word_at(id(items) + ITEMS) + 8) == id(...)
    return dict_versions.versions(loop) if is_as_expected and before[1] != versions()[1] else None


_dict_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("_PyObject_GetDictPtr", ctypes.pythonapi))


class Watch:
    """What is known for as long as one object, its root, is where the rows found it."""

    def __init__(self) -> None:
        self.words: dict[int, int] = {}  # in an order in which they can be read
        self.recalled: list[int] = []  # the registers that it fills


class Watcher:
    def __init__(self, avoided: Container[int], words_of: dict_versions.Versions) -> None:
        self.homes: dict[int, Watch] = {}  # by the address of each known object that can change
        self.held: list[object] = []  # what must live as long as the words are read
        self.versions: dict[int, list[int]] = {}  # of the dicts that are watched, by address
        self.avoided = avoided  # the addresses of dicts that keep changing
        self._words_of = words_of
        self._class_dicts: set[int] = set()
        self._lookups: dict[tuple[type, str], Any] = {}

    def watch(self, obj: object, addresses: Iterable[int] | None) -> bool:
        words = self.homes[id(obj)].words
        for address in addresses or ():
            if address not in words:
                words[address] = word_at(address)
        return addresses is not None

    def identify(self, obj: object, holder: object) -> bool:
        """Of an object whose address is known. Another could come to lie there, unless this proves that none has."""
        if is_plain(obj):
            self.held.append(obj)
            return True
        if type(obj) is dict:
            return id(obj) not in self.avoided and self._dict(obj, holder)
        if issubclass(type(obj), torch.Tensor) or not type(obj).__weakrefoffset__:  # a tensor with one cannot swap
            return False
        self.held.append(reference := weakref.ref(obj))
        return self.watch(holder, [id(reference) + REFERENT])

    def _dict(self, table: object, holder: object = None) -> bool:
        if id(table) in self.avoided:
            return False
        if id(table) in self.versions and holder is None:
            return True
        addresses = self._words_of(table)
        self.versions[id(table)] = list(map(word_at, addresses))
        return self.watch(table if holder is None else holder, addresses)

    def contents(self, obj: Any, *_: object) -> bool:
        """Whether the length of a container, and what it holds unless it is a list, are known."""
        cls = type(obj)
        if cls in DICTS:
            return self._dict(obj)
        if cls is list:
            return self.watch(obj, [id(obj) + SIZE])
        return cls in ATOMS or cls in TUPLES or id(obj) in self._class_dicts

    def contains(self, container: Any, key: object) -> bool:
        is_hashed = type(container) in DICTS or id(container) in self._class_dicts
        return is_plain(key) and (self.contents(container) if is_hashed else is_plain(container))

    def item(self, container: Any, key: Any) -> bool:
        if not (is_plain(key) and self.contents(container)):
            return False
        if type(container) is not list:
            return type(key) is int or type(container) not in TUPLES
        if type(key) is not int:
            return False
        self.watch(container, [id(container) + ITEMS])
        self.watch(container, [word_at(id(container) + ITEMS) + key % len(container) * 8])
        return self.identify(container[key], container)

    def type_of(self, obj: object, *_: object) -> bool:
        is_fixed = type(obj).__flags__ & IMMUTABLE_TYPE and type(obj) is not types.ModuleType
        return bool(is_fixed) or self.watch(obj, [id(obj) + TYPE])

    def _class(self, cls: type, holder: object) -> bool:
        """Any write to a class or to one of its bases clears its version, and the next lookup draws a new one."""
        type.__getattribute__(cls, "__init__")
        return word_at(id(cls) + TYPE_VERSION) % 2**32 != 0 and self.watch(holder, [id(cls) + TYPE_VERSION])

    def _lookup(self, cls: type, name: str) -> Any:
        if (cls, name) not in self._lookups:
            self._lookups[cls, name] = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
        return self._lookups[cls, name]

    def attribute(self, obj: Any, name: object) -> bool:
        cls = type(obj)
        if type(name) is not str or cls in ATOMS or cls in TUPLES:
            return False
        if (cls, name) in READ_ONLY:
            return True
        if (cls, name) in POINTERS:
            value = getattr(obj, name)
            places = [at for at in range(id(obj) + SIZE, id(obj) + cls.__basicsize__, 8) if word_at(at) == id(value)]
            return value is not None and self.watch(obj, places or None) and self.identify(value, obj)
        return self._lookup(cls, "__getattribute__") in PLAIN_GETTERS and self.field(obj, name)

    def field(self, obj: Any, name: str) -> bool:
        cls = type(obj)
        descriptor = self._lookup(cls, name)
        if type(descriptor) not in (types.GetSetDescriptorType, types.MemberDescriptorType):
            return False
        if not (self.type_of(obj) and self._class(cls, obj)):
            return False
        if cls in TENSORS and name in OF_TENSORS:
            return self.watch(obj, words_behind(obj, OF_TENSORS[name]))
        if issubclass(cls, type):
            return descriptor.__objclass__ is type and name in ("__dict__", "__mro__") and self._class(obj, obj)
        if name != "__dict__":
            return False
        table, place = read_field(obj, name), _dict_pointer(obj)  # they differ where each thread has its own
        return bool(place) and word_at(place) == id(table) and self.watch(obj, [place]) and self.identify(table, obj)

    def call(self, function: Any, *arguments: Any) -> bool:
        if type(function) is weakref.ref:
            return function() is not None and self.watch(function, [id(function) + REFERENT])
        if function is read_field:
            return not is_plain(arguments[0]) and self.field(*arguments)
        if function is passed_before:
            return self._tensors(arguments[1], "metadata", "requires_grad") and passed_before(*arguments)
        if function is are_as_frozen:
            weights, addresses, lengths, _ = arguments
            samples = (range(at & -8, at + length, 8) if length else () for at, length in zip(addresses, lengths))
            aliases = [weight.data for weight in weights]  # these hold the memory while it is read
            may_be_read = self._tensors(weights, "metadata", "data") and are_as_frozen(aliases, *arguments[1:])
            return may_be_read and all(map(self.watch, weights, samples))
        if function is len:
            return self.contents(*arguments)
        return _is_pure(function) and is_plain(arguments) and is_plain(function(*arguments))

    def _tensors(self, tensors: Sequence[torch.Tensor], *properties: str) -> bool:
        return all(type(each) in TENSORS for each in tensors) and all(
            self.watch(each, words_behind(each, what)) for each in tensors for what in properties
        )

    def settle(self, result: object, operands: Sequence[Any]) -> None:
        """Take in a result that a rule has made known."""
        holder = operands[1] if operands[0] is read_field else operands[0]
        if type(result) is types.MappingProxyType and issubclass(type(holder), type):
            self._class_dicts.add(id(result))
        if id(result) not in self.homes:
            self.homes[id(result)] = self.homes[id(holder)]


def _is_pure(function: Any) -> bool:
    """Whether equal plain arguments always give it an equal result."""
    if type(function) in (types.WrapperDescriptorType, types.MethodDescriptorType):
        return function.__objclass__ in ATOMS
    is_arithmetic = type(function) is types.BuiltinFunctionType and function.__module__ in ("_operator", "math")
    return is_arithmetic or any(function is each for each in PURE)


RULES: dict[Step, Callable[..., bool]] = {
    Step.CONTAINS: Watcher.contains,
    Step.ITEM: Watcher.item,
    Step.TYPE_IS: Watcher.type_of,
    Step.TRUTH: Watcher.contents,
    Step.EQUALS: lambda _, *operands: is_plain(operands),
    Step.ATTRIBUTE: Watcher.attribute,
    Step.IS: lambda *_: True,
    Step.LENGTH: Watcher.contents,
    Step.LONGER: Watcher.contents,
    Step.CALL: Watcher.call,
    Step.TUPLE: lambda watcher, table: type(table) is dict and watcher.contents(table),
    Step.PACK: lambda *_: True,
}
