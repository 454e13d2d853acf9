"""Shortens a guard table that keeps passing.

Nearly all its rows are about a model that does not change, and chase pointers through a cold cache to find that out.
A snapshot lists the words of memory that decide those rows. Comparing them takes the rows' place, and if any word
differs, the whole table runs again.
"""

import itertools
import types
import weakref
from array import array
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from firesteel.guards.helpers import PLAIN_TENSORS, Samples, are_as_frozen, read_field, same_value, transient_dicts
from firesteel.guards.table import GIVES_RESULT, MEANINGS, GuardFails, Opcode, TableRow, decode, encode
from firesteel.torch_api import unsafe

ROOT_TYPES = (torch.nn.Module, types.FunctionType, types.ModuleType, type)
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
    """Finds the words of memory that decide each row. While they stay the same, so does its outcome.

    A rule is given objects that are *known*: in a later call they are surely the very same, and alive. It returns
    whether it could make the row's outcome known too. A dict's version decides most rows.
    """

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
        if self._lookup(cls, "__getattribute__") not in DEFAULT_GETTERS:
            return False
        if issubclass(cls, torch.nn.Module) and vars(torch.nn.Module).get(name, cls) is self._lookup(cls, name) is None:
            return self._field(obj, "__dict__")  # which has the attribute, or leaves it to the class's None
        return self._field(obj, name)

    def _field(self, obj: Any, name: str) -> bool:
        cls = type(obj)
        descriptor = self._lookup(cls, name)
        if type(descriptor) not in (types.GetSetDescriptorType, types.MemberDescriptorType):
            return False
        if not (self.type_of(obj) and self.watch(obj, unsafe.class_version_words(cls))):
            return False
        if cls in PLAIN_TENSORS and name in TENSOR_ATTRIBUTES:
            return self.watch(obj, TENSOR_ATTRIBUTES[name](obj))
        if issubclass(cls, type):
            is_versioned = descriptor.__objclass__ is type and name in ("__dict__", "__mro__")
            return is_versioned and self.watch(obj, unsafe.class_version_words(obj))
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

    def _frozen(self, weights: Sequence[torch.Tensor], known: Samples) -> bool:
        aliases = [weight.data for weight in weights]  # these hold the memory while it is read
        are_watched = all(self.tensor(weight) and self.watch(weight, unsafe.data_words(weight)) for weight in weights)
        may_be_read = are_watched and are_as_frozen(aliases, known)
        return may_be_read and all(map(self.watch, weights, map(unsafe.words_over, known.addresses, known.lengths)))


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


class _RunRow(NamedTuple):
    row: TableRow
    result: int | None  # its register
    is_settled: bool  # watched words decide it


class Snapshot:
    """Runs the rows in Python, and learns which of them are *settled* by words of memory.

    `volatile` are the registers of dicts and roots that have differed from one snapshot to the next.
    """

    def __init__(
        self,
        rows: bytes,
        constants: tuple[Any, ...],
        inputs: tuple[Any, ...],
        volatile: set[int],
        versions: unsafe.DictVersions,
    ) -> None:
        self.stamps: dict[int, object] = {}  # by register: each root's address, and each watched dict's version
        self._values = list(constants)  # the registers
        self._constant_count = len(constants)
        self._input_count = len(inputs)
        self._known = set(range(len(constants)))
        self._roots = {0: WatchList()}  # by register; the first constant stands for them all
        self._volatile = volatile
        self._avoided = {id(constants[at]) for at in volatile if at < len(constants)} | transient_dicts
        self._watcher = Watcher(self._avoided, versions)
        self._watcher.lists.update(dict.fromkeys(map(id, constants), self._roots[0]))
        for each in inputs:
            self._add_unknown(each)
        self._rows = [self._run(row) for row in decode(rows)]
        for at in self._known:
            if (version := self._watcher.versions.get(id(self._values[at]))) is not None:
                self.stamps[at] = version

    def _run(self, row: TableRow) -> _RunRow:
        operands = [self._values[at] for at in row.operands]
        result = len(self._values) if row.opcode in GIVES_RESULT else None
        if result in self._volatile:
            self._avoided.add(id(MEANINGS[row.opcode](row.number, *operands)))
        # Words are read before the row runs, so that a write in between shows.
        is_settled = self._known.issuperset(row.operands) and RULES[row.opcode](self._watcher, *operands)
        outcome = MEANINGS[row.opcode](row.number, *operands)
        if result is None:
            if not outcome:
                raise GuardFails
        elif is_settled:
            if row.opcode is not Opcode.PACK and not is_inert(outcome):
                self._watcher.adopt(outcome, operands)
            self._known.add(result)
            self._values.append(outcome)
        else:
            self._add_unknown(outcome)
        return _RunRow(row, result, is_settled)

    def _add_unknown(self, value: object) -> None:
        """An object that usually lasts becomes a root: each call finds it anew, and compares its address."""
        register = len(self._values)
        self._values.append(value)
        if issubclass(type(value), ROOT_TYPES) and register not in self._volatile:
            self._roots[register] = WatchList()
            self.stamps[register] = id(value)
            self._watcher.lists.setdefault(id(value), self._roots[register])
            if self._watcher.identify(value, value):
                self._known.add(register)

    def shortened(self) -> tuple[bytes, tuple[Any, ...]]:
        """Return the rows that are left, with one to check each root's words, and their constants. They own no root."""
        live, folded = self._live_rows()
        constants = [*[self._values[at] for at in folded], *map(self._packed, self._roots), self._watcher.held]
        snapshots = {root: len(folded) + at for at, root in enumerate(self._roots)}
        renumbered = {register: at for at, register in enumerate(folded)}
        free = itertools.count(len(constants))
        rows = []

        def check_if_root(register: int) -> None:
            if watched := self._roots.get(register):
                operands = (snapshots[register], renumbered[register])
                rows.append(TableRow(Opcode.SNAPSHOT, operands, len(watched.registers)))
                renumbered.update(zip(watched.registers, free))

        inputs = range(self._constant_count, self._constant_count + self._input_count)
        renumbered.update(zip(inputs, free))
        for register in (0, *inputs):
            check_if_root(register)
        for row, result, _ in live:
            rows.append(row._replace(operands=tuple([renumbered[at] for at in row.operands])))
            if result is not None:
                renumbered[result] = next(free)
                check_if_root(result)
        return encode(rows), tuple(constants)

    def _live_rows(self) -> tuple[list[_RunRow], list[int]]:
        """Drop the settled rows. Return the others, and the registers that are constants from now on.

        A settled result that is still needed is folded if it is inert, and otherwise comes from its root's snapshot.
        """
        *others, last = self._rows
        needed = {*self._roots, *last.row.operands}
        live = [last]
        folded = list(range(self._constant_count))
        for run in reversed(others):
            if run.is_settled and run.result not in needed:
                continue
            if run.is_settled and run.result is not None:
                value = self._values[run.result]
                if is_inert(value):
                    folded.append(run.result)
                    continue
                is_made_by_row = run.row.opcode in (Opcode.PACK, Opcode.TUPLE) or type(value) is types.MappingProxyType
                if not is_made_by_row:
                    self._watcher.lists[id(value)].registers.append(run.result)
                    continue
            live.append(run)
            needed.update(run.row.operands)
        return live[::-1], folded

    def _packed(self, root: int) -> bytes:
        """Pack the root's address, those of the objects that it gives, each word's address and value, and a 0."""
        watched = self._roots[root]
        addresses = [id(self._values[at]) for at in (root, *watched.registers)]
        return array("Q", [*addresses, *itertools.chain.from_iterable(watched.words.items()), 0]).tobytes()
