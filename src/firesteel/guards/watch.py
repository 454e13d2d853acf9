"""Finds the words of memory that decide each row of a guard table. While they stay the same, so does its outcome.

A rule is given objects that are *known*: in a later call they are surely the very same, and alive. It returns whether
it could make the row's outcome known too. A dict's version decides most rows.
"""

from __future__ import annotations

import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from firesteel.guards.helpers import PLAIN_TENSORS, are_as_frozen, read_field, same_value
from firesteel.guards.table import Opcode
from firesteel.torch_api import unsafe

IMMUTABLE_TYPE = 1 << 8  # a bit of `type.__flags__`
ATOMS = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.layout})
DICTS = (dict, OrderedDict)
TUPLES = (tuple, torch.Size, frozenset)
READ_ONLY = {
    *[(types.FunctionType, name) for name in ("__closure__", "__globals__", "__builtins__")],
    *[(types.MethodType, name) for name in ("__func__", "__self__")],
}
POINTERS = {
    *[(types.FunctionType, name) for name in ("__code__", "__defaults__", "__kwdefaults__")],
    (types.CellType, "cell_contents"),
}
PURE = (same_value, abs, min, max, round, divmod, pow, sum, int, float, bool, str)
TENSOR_ATTRIBUTES = {"_version": unsafe.version_words, "requires_grad": unsafe.requires_grad_words}
DEFAULT_GETTERS = [vars(cls)["__getattribute__"] for cls in (object, type, types.ModuleType)]


def is_inert(obj: Any) -> bool:
    """Whether an object never changes, and keeps nothing of the user's alive."""
    return type(obj) in ATOMS or (type(obj) in TUPLES and all(map(is_inert, obj)))


@dataclass
class WatchList:
    """What is known for as long as one object, its root, is where the rows found it."""

    words: dict[int, int] = field(default_factory=dict)  # values by address, in an order in which they can be read
    registers: list[int] = field(default_factory=list)  # those that it fills


class Watcher:
    def __init__(self, avoided: Container[int], version_words: unsafe.DictVersions) -> None:
        self.lists: dict[int, WatchList] = {}  # by the address of each known object that can change
        self.held: list[object] = []  # what must live as long as the words are read
        self.versions: dict[int, list[int]] = {}  # of the watched dicts, by address
        self._avoided = avoided  # the addresses of dicts that keep changing
        self._version_words = version_words
        self._class_dicts: set[int] = set()
        self._lookups: dict[tuple[type, str], Any] = {}

    def watch(self, obj: object, addresses: Iterable[int] | None) -> bool:
        """Add words to the list that `obj` belongs to. None says that no words decide the matter."""
        words = self.lists[id(obj)].words
        for address in addresses or ():
            if address not in words:
                words[address] = unsafe.word_at(address)
        return addresses is not None

    def identify(self, obj: object, holder: object) -> bool:
        """Watch words which prove that no other object has come to lie at the address of `obj`."""
        if is_inert(obj):
            self.held.append(obj)
            return True
        if type(obj) is dict:
            return self._dict(obj, holder)
        if issubclass(type(obj), torch.Tensor) or not type(obj).__weakrefoffset__:  # a tensor with one cannot swap
            return False
        self.held.append(reference := weakref.ref(obj))
        return self.watch(holder, unsafe.referent_words(reference))

    def adopt(self, result: object, operands: Sequence[Any]) -> None:
        """Put a result that a rule has made known in the list of the object that it was read from."""
        holder = operands[1] if operands[0] is read_field else operands[0]
        if type(result) is types.MappingProxyType and issubclass(type(holder), type):
            self._class_dicts.add(id(result))
        if id(result) not in self.lists:
            self.lists[id(result)] = self.lists[id(holder)]

    def _dict(self, table: object, holder: object = None) -> bool:
        if id(table) in self._avoided:
            return False
        if id(table) in self.versions and holder is None:
            return True
        addresses = self._version_words(table)
        self.versions[id(table)] = list(map(unsafe.word_at, addresses))
        return self.watch(table if holder is None else holder, addresses)

    def _class(self, cls: type, holder: object) -> bool:
        return self.watch(holder, unsafe.class_version_words(cls))

    def _lookup(self, cls: type, name: str) -> Any:
        if (cls, name) not in self._lookups:
            self._lookups[cls, name] = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
        return self._lookups[cls, name]

    # The rules

    def contents(self, obj: Any) -> bool:
        """Make known the length of a container, and what it holds unless it is a list."""
        cls = type(obj)
        if cls in DICTS:
            return self._dict(obj)
        if cls is list:
            return self.watch(obj, unsafe.length_words(obj))
        return cls in ATOMS or cls in TUPLES or id(obj) in self._class_dicts

    def contains(self, container: Any, key: object) -> bool:
        is_hashed = type(container) in DICTS or id(container) in self._class_dicts
        return is_inert(key) and (self.contents(container) if is_hashed else is_inert(container))

    def item(self, container: Any, key: Any) -> bool:
        if not (is_inert(key) and self.contents(container)):
            return False
        if type(container) is not list:
            return type(key) is int or type(container) not in TUPLES
        if type(key) is not int:
            return False
        return self.watch(container, unsafe.item_words(container, key)) and self.identify(container[key], container)

    def type_of(self, obj: object, *_: object) -> bool:
        is_fixed = type(obj).__flags__ & IMMUTABLE_TYPE and type(obj) is not types.ModuleType
        return bool(is_fixed) or self.watch(obj, unsafe.type_words(obj))

    def attribute(self, obj: Any, name: object) -> bool:
        cls = type(obj)
        if type(name) is not str or cls in ATOMS or cls in TUPLES:
            return False
        if (cls, name) in READ_ONLY:
            return True
        if (cls, name) in POINTERS:
            value = getattr(obj, name)
            return value is not None and self.watch(obj, unsafe.pointer_words(obj, value)) and self.identify(value, obj)
        return self._lookup(cls, "__getattribute__") in DEFAULT_GETTERS and self._field(obj, name)

    def _field(self, obj: Any, name: str) -> bool:
        cls = type(obj)
        descriptor = self._lookup(cls, name)
        if type(descriptor) not in (types.GetSetDescriptorType, types.MemberDescriptorType):
            return False
        if not (self.type_of(obj) and self._class(cls, obj)):
            return False
        if cls in PLAIN_TENSORS and name in TENSOR_ATTRIBUTES:
            return self.watch(obj, TENSOR_ATTRIBUTES[name](obj))
        if issubclass(cls, type):
            return descriptor.__objclass__ is type and name in ("__dict__", "__mro__") and self._class(obj, obj)
        if name != "__dict__":
            return False
        table = read_field(obj, name)
        return self.watch(obj, unsafe.instance_dict_words(obj, table)) and self.identify(table, obj)

    def tensor(self, tensor: Any) -> bool:
        is_plain_tensor = type(tensor) in PLAIN_TENSORS and self.type_of(tensor)
        return is_plain_tensor and self.watch(tensor, unsafe.metadata_words(tensor))

    def call(self, function: Any, *arguments: Any) -> bool:
        if type(function) is weakref.ref:
            return function() is not None and self.watch(function, unsafe.referent_words(function))
        if function is read_field:
            return not is_inert(arguments[0]) and self._field(*arguments)
        if function is are_as_frozen:
            return self._frozen(*arguments)
        if function is len:
            return self.contents(*arguments)
        return _is_pure(function) and is_inert(arguments) and is_inert(function(*arguments))

    def _frozen(
        self, weights: Sequence[torch.Tensor], addresses: tuple[int, ...], lengths: tuple[int, ...], checksum: int
    ) -> bool:
        aliases = [weight.data for weight in weights]  # these hold the memory while it is read
        are_watched = all(self.tensor(weight) and self.watch(weight, unsafe.data_words(weight)) for weight in weights)
        may_be_read = are_watched and are_as_frozen(aliases, addresses, lengths, checksum)
        return may_be_read and all(map(self.watch, weights, map(unsafe.words_over, addresses, lengths)))


def _is_pure(function: Any) -> bool:
    """Whether equal inert arguments always give a function an equal result."""
    if type(function) in (types.WrapperDescriptorType, types.MethodDescriptorType):
        return function.__objclass__ in ATOMS
    is_arithmetic = type(function) is types.BuiltinFunctionType and function.__module__ in ("_operator", "math")
    return is_arithmetic or any(function is each for each in PURE)


RULES: dict[Opcode, Callable[..., bool]] = {
    Opcode.CONTAINS: Watcher.contains,
    Opcode.ITEM: Watcher.item,
    Opcode.TYPE_IS: Watcher.type_of,
    Opcode.TRUTH: Watcher.contents,
    Opcode.EQUALS: lambda watcher, *operands: is_inert(operands),
    Opcode.ATTRIBUTE: Watcher.attribute,
    Opcode.IS: lambda watcher, *operands: True,
    Opcode.TENSOR: lambda watcher, pattern, tensor: watcher.tensor(tensor),
    Opcode.LENGTH: Watcher.contents,
    Opcode.LONGER: Watcher.contents,
    Opcode.CALL: Watcher.call,
    Opcode.TUPLE: lambda watcher, table: type(table) is dict and watcher.contents(table),
    Opcode.PACK: lambda watcher, *operands: True,
}
