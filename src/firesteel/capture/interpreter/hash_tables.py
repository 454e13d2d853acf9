"""The storage of dicts, sets and class namespaces, and their keys.

A virtual table holds all of its entries. A known one is read lazily, so that it is guarded only on the keys that the
program looked up, and its edits are logged for the segment to replay.
"""

from __future__ import annotations

import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from itertools import repeat
from typing import Any, Protocol

from firesteel.capture.interpreter.environment import Environment, Moment
from firesteel.capture.interpreter.exits import GraphBreak, NoAddressYet, NotPlain, Raised, RunInCPython
from firesteel.capture.interpreter.frames import Frame
from firesteel.capture.interpreter.storage import check_size
from firesteel.capture.interpreter.values import NONE, Concrete, Const, Contents, Known, Value, Virtual, is_plain
from firesteel.guards.kinds import Contains, Equals, HasLength, Truth
from firesteel.guards.sources import Source, literal, named
from firesteel.runtime.polyfills.operations import NULL


class KeyTracer(Protocol):
    """The part of the tracer that a table needs, since hashing a key may run traced code."""

    env: Environment
    frames: list[Frame]
    step: int

    def key(self, value: Value) -> Hashable: ...
    def hashes_by_identity(self, cls: type) -> bool: ...
    def apply(self, function: Callable[..., Any], /, *args: Value) -> Value: ...
    def truth(self, value: Value) -> bool: ...
    def footprint(self, roots: Iterable[Value]) -> object: ...
    def note_edit(self, table: KnownTable) -> None: ...


class AddressKey(int):
    """The `id()` of a real object. It differs from call to call, and guards say which of them are equal."""

    source: Source


class TracedKey:
    """A key with a `__hash__` of the user's, which is traced once. Its `__eq__` is traced at each comparison."""

    def __init__(self, tracer: KeyTracer, value: Value) -> None:
        self.tracer, self.value = tracer, value
        self.hashed = self._hash()

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TracedKey):
            return False
        if self.value is other.value:
            return True
        if self.hashed and other.hashed and not self._equal(self.hashed, other.hashed):
            return False
        return self.tracer.env.same(self.value, other.value) or self._equal(self.value, other.value)

    def _equal(self, left: Value, right: Value) -> bool:
        return self.tracer.truth(self._without_effects(operator.eq, left, right))

    def _hash(self) -> Value | None:
        """Return None if the hash needs the address of a virtual object. Equality alone then decides."""
        floor = len(self.tracer.frames)
        try:
            return self._without_effects(hash, self.value)
        except (NoAddressYet, NotPlain):
            del self.tracer.frames[floor:]
            return None
        except Raised:
            raise RunInCPython from None

    def _without_effects(self, function: Callable[..., Any], *operands: Value) -> Value:
        """Refuse side effects: the tracer calls these methods more often than CPython, and the replay does again."""
        before = self.tracer.footprint(operands)
        result = self.tracer.apply(function, *operands)
        if self.tracer.footprint(operands) != before:
            raise GraphBreak("the `__hash__` or `__eq__` of a key has side effects", "Move them out of it.")
        return result


def is_traced(key: Hashable) -> bool:
    return any(map(is_traced, key)) if isinstance(key, (tuple, frozenset)) else type(key) is TracedKey


TableEntry = tuple[Value, Value]


class Table(Contents):
    """The entries of a dict in order, or the members of a set."""

    version = 0  # counts the keys that came or went
    complete = True  # it holds all of its entries

    def __init__(self, tracer: KeyTracer, entries: Iterable[TableEntry] = ()) -> None:
        self.tracer = tracer
        self._entries: dict[Hashable, TableEntry] = {}
        self.traced_since: int | None = None  # the step that put in the first key with a `__hash__` of the user's
        for key, value in entries:
            self.set(key, value)

    def get(self, key: Value) -> Value | None:
        entry = self._entries.get(self._place(key))
        return entry and entry[1]

    def set(self, key: Value, value: Value = NONE) -> None:
        hashed = self._place(key)
        if self.traced_since is None and is_traced(hashed):
            self.traced_since = self.tracer.step
        size = len(self._entries)
        self._entries[hashed] = (self._entries.get(hashed, (key,))[0], value)
        self.version += len(self._entries) - size

    def delete(self, key: Value) -> None:
        """Remove a key that is there."""
        del self._entries[self._place(key)]
        self.version += 1

    def entries(self) -> list[TableEntry]:
        return list(self._entries.values())

    def keys(self) -> list[Value]:
        return [key for key, _ in self.entries()]

    def length(self) -> Value:
        return Const(len(self._entries))

    def held(self) -> list[Value]:
        return [part for entry in self.entries() for part in entry]

    def _place(self, key: Value) -> Hashable:
        """Return the hash key of the entry for `key`, present or not. A traced key may equal a built-in one."""
        hashed = self.tracer.key(key)
        traced = is_traced(hashed)
        if (traced or self.traced_since is not None) and hashed not in self._entries:
            for place, (other, _) in self._entries.items():
                if is_traced(place) != traced and TracedKey(self.tracer, other) == TracedKey(self.tracer, key):
                    return place
        return hashed


class KnownTable(Table):
    """A table from outside. `base` is dict, OrderedDict, set or frozenset, or `type` for a class's namespace."""

    def __init__(self, tracer: KeyTracer, owner: Value, base: Any, real: Any, source: Source | None) -> None:
        super().__init__(tracer)
        self.env, self.owner, self.base, self.real, self.source = tracer.env, owner, base, real, source
        self._is_exact = type(real) in (dict, OrderedDict, set, frozenset, types.MappingProxyType)  # not a subclass
        self._is_set = base in (set, frozenset)
        self.complete = False
        self.read_whole = False  # in a way that no list of constant keys describes
        self.read: dict[Hashable, Value | None] = {}  # what it held when the segment began
        self.edits: list[tuple[Value, Value | None]] = []  # None deletes
        self.moments: list[Moment] = []  # of the edits
        self._pending: dict[Hashable, Value | None] = {}  # the edits so far, by key, while incomplete
        self._digested = 0

    def get(self, key: Value) -> Value | None:
        if not self.complete:
            if (self._is_open(key) or self._is_registry_key(key)) and not self.edits:
                assert isinstance(key, Concrete)
                self.read_whole = True
                return self._look_up(key.obj, self.env.source_of(key))
            if self._digest() and _is_literal(hashed := self.tracer.key(key)):
                if hashed in self._pending:
                    return self._pending[hashed]
                if hashed not in self.read:
                    self.read[hashed] = self._look_up(hashed, self.env.refer_to(hashed))
                return self.read[hashed]
            self._load()
        return super().get(key)

    def set(self, key: Value, value: Value = NONE) -> None:
        if self.complete:
            self.env.loosen(super().get(key))
            super().set(key, value)
        elif not self._is_open(key) and is_traced(self.tracer.key(key)):
            raise RunInCPython  # its `__eq__` meets keys that have not been read, and may fail on them
        self._edit(key, value)

    def delete(self, key: Value) -> None:
        if self.complete:
            for part in self._entries[self._place(key)]:
                self.env.loosen(part)
            super().delete(key)
        else:
            self.env.loosen(key)
        self._edit(key, None)

    def held(self) -> list[Value]:
        return []  # the real table holds its entries

    def written(self) -> list[Value]:
        """Return the keys and values that the edits have put in, and that no later edit has clearly replaced."""
        if self.complete:
            return [part for entry in super().entries() for part in entry]
        last = {key.obj if type(key) is Const else key: (key, value) for key, value in self.edits}
        return [part for key, value in last.values() if value is not None for part in (key, value)]

    def keep_last_edits(self, start: int) -> None:
        """Of the edits from `start` on, which all assign to constant keys, keep the last for each key."""
        last = {self.tracer.key(key): (key, value) for key, value in self.edits[start:]}
        self.edits[start:], self.moments[start:] = last.values(), [self.env.now() for _ in last]
        self._digested = min(self._digested, start)

    def entries(self) -> list[TableEntry]:
        self._load()
        return super().entries()

    def length(self) -> Value:
        if self.complete or self.edits or self.source is None:
            return Const(len(self.entries()))
        self.read_whole = True
        return self.env.known(self._method("__len__")(), self._call("__len__"), typed=True)

    def source_at(self, key: Value) -> Source | None:
        """Return the source of the value that an earlier lookup of `key` found, if there was one."""
        if self.source is None or not self._is_exact or not isinstance(key, Concrete):
            return None
        keys = [key.source] if isinstance(key, Known) else []
        keys += [literal(key.obj)] if type(key.obj) in (str, int) and self.env.is_settled(key) else []
        sources = map(self.source.item, keys)
        return next((source for source in sources if self.env.value_at(source)), None)

    def guard_order(self) -> None:
        """Guard the order of a set of strings, all of whose entries have been read."""
        if self.source is not None and all(type(key) is str for key in self.real):
            listed = named("tuple").call(self._call("__iter__"))
            self.env.guard(Equals(listed, literal(tuple(self._method("__iter__")()))))

    def _edit(self, key: Value, value: Value | None) -> None:
        if not self.complete and self.source is not None and self.base is not set:
            self.env.loosen(self._replaced(key, self.source))
        self.edits.append((key, value))
        self.moments.append(self.env.now())
        self.tracer.note_edit(self)

    def _replaced(self, key: Value, source: Source) -> Value | None:
        """Return what the real table holds under `key`, with no guard on whether it has that key."""
        if not isinstance(key, Concrete):
            return self.env.known(self.real, source) if self.env.is_instance(key, (tuple, frozenset)) else None
        if type(key) is Const and key.obj in self.read:
            return self.read[key.obj]
        return self.env.known(self._method("get")(key.obj), self._call("get", self.env.source_of(key)))

    def _is_open(self, key: Value) -> bool:
        """Whether the real table can be asked for `key` on each call, which spares specialising on it."""
        if type(key) is not Known or self.env.is_settled(key) or self.source is None:
            return False
        cls = self.env.type_of(key)
        return is_plain(cls) or self.tracer.hashes_by_identity(cls)

    def _is_registry_key(self, key: Value) -> bool:
        """Whether `key` is a class or a function. A table of those, as of pytree nodes, grows with each import."""
        if not isinstance(key, Concrete) or not self.env.is_settled(key):
            return False
        is_definition = issubclass(type(key.obj), (type, types.FunctionType))
        return is_definition and self.tracer.hashes_by_identity(self.env.type_of(key))

    def _digest(self) -> bool:
        """Index the edits by key, specialising on those keys now that it matters. False if one is no literal."""
        for key, value in self.edits[self._digested :]:
            if not _is_literal(hashed := self.tracer.key(key)):
                return False
            self._pending[hashed] = value
            self._digested += 1
        return True

    def _look_up(self, key: object, key_source: Source) -> Value | None:
        present = self._method("__contains__")(key)
        has_value = present and not self._is_set
        if self.source is not None and not self._is_exact:
            self.env.guard(Truth(self._call("__contains__", key_source), present))
        elif self.source is not None and not has_value:
            self.env.guard(Contains(self.source, key_source, present))
        if not has_value:
            return NONE if present else None
        if self.source is None:
            self.env.set_source(self.real[key], lambda: self.env.source_of(self.owner).item(key_source))
            return Const(self.real[key])
        return self.env.found(self._method("__getitem__")(key), self._call("__getitem__", key_source))

    def _load(self) -> None:
        if self.complete:
            return
        # In one step, which no other thread can come between.
        pairs = list(zip(self._method("__iter__")(), repeat(None)) if self._is_set else self._method("items")())
        check_size(pairs)
        real_keys = [key for key, _ in pairs]
        keys: list[Value] = [Const(key) for key in real_keys]
        if self.source is not None:
            listed = named("tuple").call(self._call("__iter__"))
            if not real_keys:
                self.env.guard(Truth(self.source if self._is_exact else self._call("__len__"), False))
            elif self._is_set and all(type(key) is str for key in real_keys):
                # Their order differs from process to process, so it is assumed only if the program sees it.
                in_order = named("tuple").call(named("sorted").call(listed))
                self.env.guard(Equals(in_order, literal(tuple(sorted(real_keys)))))
            elif all(type(key) is str for key in real_keys):
                self.env.guard(Equals(listed, literal(tuple(real_keys))))
            else:
                self.env.guard(HasLength(listed, len(keys)))
                keys = [self.env.known(key, listed.item(position)) for position, key in enumerate(real_keys)]
        for position, (key, (_, obj)) in enumerate(zip(keys, pairs, strict=True)):
            super().set(key, NONE if self._is_set else self._original(key, obj, position))
        self.complete = self.read_whole = True
        for key, value in self.edits:
            if value is None:
                super().delete(key)
            else:
                super().set(key, value)

    def _original(self, key: Value, obj: object, position: int) -> Value:
        if type(key) is Known and is_traced(self.tracer.key(key)):  # a lookup would run the user's `__hash__`
            return self.env.known(obj, named("tuple").call(self._call("values")).item(position))
        if self.source is None:
            return Const(obj)
        return self.env.known(obj, self._call("__getitem__", self.env.source_of(key)))

    def _method(self, name: str) -> Callable[..., Any]:
        """Return the built-in method, bound to the real table, whatever a subclass overrides."""
        method: Callable[..., Any] = getattr(type(self.real) if self._is_exact else self.base, name)
        return method.__get__(self.real)

    def _call(self, name: str, *operands: Source) -> Source:
        """Return the source of a call of the built-in method. For `__iter__` it is any iterable over the keys."""
        assert self.source is not None
        if not self._is_exact:
            return self.env.refer_to(self.base).method(name, self.source, *operands)
        if name == "__getitem__":
            return self.source.item(*operands)
        if name == "__len__":
            return self.source.length()
        return self.source if name == "__iter__" else self.source.method(name, *operands)


def _is_literal(key: Hashable) -> bool:
    return all(map(_is_literal, key)) if type(key) is tuple else is_plain(type(key)) and key is not NULL


def new_dict(tracer: KeyTracer, entries: Iterable[TableEntry] = (), cls: type = dict) -> Virtual:
    return Virtual(cls, Table(tracer, entries))


def new_keywords(tracer: KeyTracer, keywords: dict[str, Value]) -> Virtual:
    return new_dict(tracer, [(Const(name), value) for name, value in keywords.items()])
