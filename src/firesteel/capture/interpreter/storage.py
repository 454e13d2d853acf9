"""The items of lists, dicts and sets.

A virtual container holds all of its items. A known one is read lazily, so that it is guarded only
on what the program looked at: appending to a growing list assumes nothing about its length.
"""

from __future__ import annotations

import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence, Sized
from itertools import repeat
from typing import TYPE_CHECKING, Any

from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython
from firesteel.capture.interpreter.keys import TracedKey, is_traced
from firesteel.capture.interpreter.limits import MAX_ITEMS
from firesteel.capture.interpreter.values import NONE, Const, Known, Value, Virtual, is_plain
from firesteel.guards.sources import Source, literal
from firesteel.runtime.polyfills.operations import NULL

if TYPE_CHECKING:
    from firesteel.capture.interpreter.environment import Moment
    from firesteel.capture.interpreter.tracer import Tracer

Entry = tuple[Value, Value]


class Items:
    """The items of a list or a deque, or of a known tuple or range."""

    version = 0  # counts the changes that move items, which end an iteration over a deque

    def __init__(self, items: Iterable[Value] = ()) -> None:
        self._items = list(items)

    def all(self) -> list[Value]:
        """Every item. Do not change the list; use `edit` for that."""
        return self._items

    def edit(self) -> list[Value]:
        self.version += 1
        return self._items

    def replace(self, position: int, item: Value) -> None:
        """Raises IndexError as a list does."""
        version = self.version
        self.edit()[position] = item
        self.version = version

    def extend(self, items: Sequence[Value]) -> None:
        self.version += len(items)
        self._items.extend(items)

    def push(self, item: Value, limit: int) -> None:
        """Append to a deque that keeps its last `limit` items."""
        (items := self.edit()).append(item)
        del items[: max(len(items) - limit, 0)]

    def pop(self, position: int) -> Value:
        """Raises IndexError as a list does."""
        return self.edit().pop(position)

    def at(self, position: int) -> Value | None:
        """The item at a position that is not negative, or None past the end."""
        return self._items[position] if position < len(self._items) else None

    def from_end(self, count: int) -> Value | None:
        """The item at `-count`, or None."""
        items = self.all()
        return items[-count] if count <= len(items) else None

    def length(self) -> Value:
        return Const(len(self.all()))


class ConstantItems(Items):
    """Read on demand, since a range may be very long."""

    def __init__(self, real: Sequence[object]) -> None:
        self.real = real

    def all(self) -> list[Value]:
        _check_size(self.real)
        return [Const(item) for item in self.real]

    def at(self, position: int) -> Value | None:
        return Const(self.real[position]) if position < len(self.real) else None

    def length(self) -> Value:
        return Const(len(self.real))


class KnownItems(Items):
    def __init__(self, tracer: Tracer, owner: Known, base: Any) -> None:
        super().__init__()  # until loaded, only what the program appended
        self.env, self.owner, self.base = tracer.env, owner, base
        self.loaded = self.changed = False
        self.moments: list[Moment] = []  # of the changes
        self.dropped: list[int] = []  # the ends, 0 or -1, from which items were popped; `real` is what is left
        self._limit: int | None = None  # of a deque that was appended to, and may have overflowed
        self._is_bounded = False  # its `maxlen` is guarded
        self._least = 0  # the length that is guarded so far
        self.real, self.source = owner.obj, owner.source
        if type(owner.obj) is not base:  # a subclass may override any method, so read a plain copy
            self.real = list(base.__iter__(owner.obj))
            self.source = Source("list({}.__iter__({}))", self.env.spell(base), owner.source)

    @property
    def untouched(self) -> bool:
        return not (self.loaded or self._items)

    @property
    def is_modified(self) -> bool:
        return bool(self.changed or self.dropped or self.appended())

    def all(self) -> list[Value]:
        if not self.loaded:
            _check_size(self.real)
            self.loaded, self.real = True, list(self.real)  # a copy, which no other thread changes
            self.env.guard(f"len({{}}) == {len(self.real)}", self.source, about=("len", self.source))
            self._items[:0] = [self._read(position) for position in range(len(self.real))]
            if self._limit is not None and len(self._items) > self._limit:
                del self.edit()[: len(self._items) - self._limit]
        return self._items

    def edit(self) -> list[Value]:
        if not self.changed:
            for item in self.all():
                self.env.loosen(item)
        self.changed = True
        self.moments.append(self.env.now())
        self.version += 1
        return self.all()

    def extend(self, items: Sequence[Value]) -> None:
        self.changed |= self.loaded
        self.moments.append(self.env.now())
        super().extend(items)

    def push(self, item: Value, limit: int) -> None:
        self._is_bounded = True
        if self.loaded:
            return super().push(item, limit)
        self._limit = limit
        self.moments.append(self.env.now())
        super().extend([item])
        oldest = Source(f"[*zip(range({len(self._items)}), {{}})]", self.source)  # which may now have gone
        self.env.loosen(self.env.known([*zip(range(len(self._items)), self.real)], oldest))

    def pop(self, position: int) -> Value:
        if self.loaded or self._limit is not None or position not in (0, -1):
            return super().pop(position)
        self.version += 1
        if position and self._items:
            return self._items.pop()
        if not self.real:
            return super().pop(position)
        item = self.from_end(1) if position else self.at(0)
        assert item is not None
        self.dropped.append(position)
        self.moments.append(self.env.now())
        self.env.loosen(item)
        self.real = list(self.real)[:-1] if position else list(self.real)[1:]
        self.source, self._least = Source("list({})[:-1]" if position else "list({})[1:]", self.source), 0
        return item

    def at(self, position: int) -> Value | None:
        if self.loaded or self._limit is not None or position >= len(self.real):
            return self.all()[position] if position < len(self.all()) else None
        if position >= self._least:
            self._least = position + 1
            self.env.guard(f"len({{}}) > {position}", self.source, about=("len", self.source))
        return self._read(position)

    def from_end(self, count: int) -> Value | None:
        older = count - len(self._items)
        if self.loaded or older > len(self.real) or (self._limit is not None and count > self._limit):
            return super().from_end(count)
        return self._items[-count] if older <= 0 else self.env.found(self.real[-older], self.source.item(-older))

    def length(self) -> Value:
        if self.loaded:
            return super().length()
        more = len(self._items)
        source = Source(f"(len({{}}) + {more})" if more else "len({})", self.source)
        if self._limit is not None:
            source = Source("min({}, {})", source, literal(self._limit))
            return self.env.known(min(len(self.real) + more, self._limit), source, typed=True)
        return self.env.known(len(self.real) + more, source, typed=True)

    def difference(self) -> tuple[list[tuple[int, Value]], list[Value]] | None:
        """The items to replace and those to append, after `dropped`. None if it takes more than that."""
        if not self.changed:
            return [], self.appended()
        old, new = [self._read(position) for position in range(len(self.real))], self.all()
        if len(new) < len(old):
            return None
        replaced = [(position, item) for position, item in enumerate(new[: len(old)]) if item is not old[position]]
        if self.base is list or not self.version or (not replaced and len(new) > len(old)):
            return replaced, new[len(old) :]
        # Items of a deque have moved, which must end an iteration over it. Appending to a full one does that too.
        gone = old.index(new[0]) if new and new[0] in old else len(old)
        is_full = gone and self._is_bounded and len(new) == self.owner.obj.maxlen
        return ([], new[len(old) - gone :]) if is_full and new[: len(old) - gone] == old[gone:] else None

    def appended(self) -> list[Value]:
        return self._items[len(self.real) :] if self.loaded else self._items

    def _read(self, position: int) -> Value:
        return self.env.known(self.real[position], self.source.item(position))


class Table:
    """The entries of a dict in order, or the members of a set."""

    version = 0  # counts the keys that came or went
    complete = True  # it holds all of its entries

    def __init__(self, tracer: Tracer, entries: Iterable[Entry] = ()) -> None:
        self.tracer = tracer
        self._entries: dict[Hashable, Entry] = {}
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

    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    def length(self) -> Value:
        return Const(len(self._entries))

    def _place(self, key: Value) -> Hashable:
        """Where its entry is, or would go. A key of the user's class may equal one of a built-in type."""
        hashed = self.tracer.key(key)
        traced = is_traced(hashed)
        if (traced or self.traced_since is not None) and hashed not in self._entries:
            for place, (other, _) in self._entries.items():
                if is_traced(place) != traced and TracedKey(self.tracer, other) == TracedKey(self.tracer, key):
                    return place
        return hashed


class KnownTable(Table):
    """`base` is dict, OrderedDict, set or frozenset; or `type`, for the namespace of a class."""

    def __init__(self, tracer: Tracer, owner: Value, base: Any, real: Any, source: Source | None) -> None:
        super().__init__(tracer)
        self.env, self.owner, self.base, self.real, self.source = tracer.env, owner, base, real, source
        self.complete = False
        self.read_whole = False  # in a way that no list of constant keys describes
        self.read: dict[Hashable, Value | None] = {}  # what it held when the segment began
        self.edits: list[tuple[Value, Value | None]] = []  # None deletes
        self.moments: list[Moment] = []  # of the edits
        self._pending: dict[Hashable, Value | None] = {}  # the edits so far, by key, while incomplete
        self._digested = 0

    def get(self, key: Value) -> Value | None:
        if not self.complete:
            if self._is_open(key) and not self.edits:
                assert isinstance(key, Known)
                self.read_whole = True
                return self._look_up(key.obj, key.source)
            if self._digest() and _is_literal(hashed := self.tracer.key(key)):
                if hashed in self._pending:
                    return self._pending[hashed]
                if hashed not in self.read:
                    self.read[hashed] = self._look_up(hashed, self.env.spell(hashed))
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

    def written(self) -> list[Value]:
        """The keys and values that the edits have put in, and that no later one has plainly replaced."""
        if self.complete:
            return [part for entry in super().entries() for part in entry]
        last = {key.obj if type(key) is Const else key: (key, value) for key, value in self.edits}
        return [part for key, value in last.values() if value is not None for part in (key, value)]

    def entries(self) -> list[Entry]:
        self._load()
        return super().entries()

    def length(self) -> Value:
        if self.complete or self.edits or self.source is None:
            return Const(len(self.entries()))
        self.read_whole = True
        return self.env.known(self._method("__len__")(), self._call("__len__", "len({})"), typed=True)

    def source_at(self, key: Value) -> Source | None:
        """That of the value which a lookup of `key` found, if there was one."""
        if self.source is None or not self._is_exact() or not isinstance(key, (Const, Known)):
            return None
        keys = [key.source] if isinstance(key, Known) else []
        keys += [literal(key.obj)] if type(key.obj) in (str, int) and self.env.is_settled(key) else []
        sources = map(self.source.item, keys)
        return next((source for source in sources if self.env.value_at(source)), None)

    def guard_order(self) -> None:
        """Of a set of strings, all of whose entries have been read."""
        if self.source is not None and all(type(key) is str for key in self.real):
            listed = Source("tuple({})", self._call("__iter__", "{}"))
            self.env.guard("{} == {}", listed, literal(tuple(self._method("__iter__")())))

    def _edit(self, key: Value, value: Value | None) -> None:
        if not self.complete and self.source is not None and self.base is not set:
            self.env.loosen(self._replaced(key, self.source))
        self.edits.append((key, value))
        self.moments.append(self.env.now())
        self.tracer.note_edit(self)

    def _replaced(self, key: Value, source: Source) -> Value | None:
        """What the real table holds under `key`, with no guard on whether it has that key."""
        if not isinstance(key, (Const, Known)):
            return self.env.known(self.real, source) if self.env.is_instance(key, (tuple, frozenset)) else None
        if type(key) is Const and key.obj in self.read:
            return self.read[key.obj]
        held = self._call("get", "{}.get({})", self.env.source_of(key))
        return self.env.known(self._method("get")(key.obj), held)

    def _is_open(self, key: Value) -> bool:
        """Whether the real table can be asked for `key` on each call, which spares specialising on it."""
        if type(key) is not Known or self.env.is_settled(key) or self.source is None:
            return False
        cls = self.env.type_of(key)
        return is_plain(cls) or self.tracer.hashes_by_identity(cls)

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
        is_set = self.base in (set, frozenset)
        if self.source is None:
            if not present or is_set:
                return NONE if present else None
            self.env.spelled_as(self.real[key], lambda: self.env.source_of(self.owner).item(key_source))
            return Const(self.real[key])
        if not present or is_set or not self._is_exact():
            test = self._call("__contains__", "({1} in {0})", key_source)
            self.env.guard("{}" if present else "not {}", test)
        if not present or is_set:
            return NONE if present else None
        return self.env.found(self._method("__getitem__")(key), self._call("__getitem__", "{}[{}]", key_source))

    def _load(self) -> None:
        if self.complete:
            return
        # In one step, which no other thread can come between.
        is_set = self.base in (set, frozenset)
        pairs = list(zip(self._method("__iter__")(), repeat(None)) if is_set else self._method("items")())
        _check_size(pairs)
        real_keys = [key for key, _ in pairs]
        keys: list[Value] = [Const(key) for key in real_keys]
        if self.source is not None:
            listed = Source("tuple({})", self._call("__iter__", "{}"))
            if not real_keys:
                self.env.guard("not {}", self._call("__len__", "{}"))
            elif is_set and all(type(key) is str for key in real_keys):
                # Their order differs from process to process, so it is assumed only if the program sees it.
                self.env.guard("sorted({}) == list({})", listed, literal(tuple(sorted(real_keys))))
            elif all(type(key) is str for key in real_keys):
                self.env.guard("{} == {}", listed, literal(tuple(real_keys)))
            else:
                self.env.guard(f"len({{}}) == {len(keys)}", listed)
                keys = [self.env.known(key, listed.item(position)) for position, key in enumerate(real_keys)]
        for position, (key, (_, obj)) in enumerate(zip(keys, pairs, strict=True)):
            super().set(key, NONE if is_set else self._original(key, obj, position))
        self.complete = self.read_whole = True
        for key, value in self.edits:
            if value is None:
                super().delete(key)
            else:
                super().set(key, value)

    def _original(self, key: Value, obj: object, position: int) -> Value:
        if type(key) is Known and is_traced(self.tracer.key(key)):  # a lookup would run the user's `__hash__`
            values = Source("tuple({})", self._call("values", "{}.values()"))
            return self.env.known(obj, values.item(position))
        if self.source is None:
            return Const(obj)
        return self.env.known(obj, self._call("__getitem__", "{}[{}]", self.env.source_of(key)))

    def _is_exact(self) -> bool:
        return type(self.real) in (dict, OrderedDict, set, frozenset, types.MappingProxyType)

    def _method(self, name: str) -> Callable[..., Any]:
        """The built-in behaviour, whatever a subclass overrides."""
        method: Callable[..., Any] = getattr(type(self.real) if self._is_exact() else self.base, name)
        return method.__get__(self.real)

    def _call(self, name: str, short: str, *operands: Source) -> Source:
        assert self.source is not None
        if self._is_exact():
            return self.source if short == "{}" else Source(short, self.source, *operands)
        template = f"{{}}.{name}({', '.join(['{}'] * (1 + len(operands)))})"
        return Source(template, self.env.spell(self.base), self.source, *operands)


def _check_size(real: Sized) -> None:
    if len(real[: MAX_ITEMS + 1] if type(real) is range else real) > MAX_ITEMS:
        raise GraphBreak(f"all of a container of more than {MAX_ITEMS} items is needed at once")


def _is_literal(key: Hashable) -> bool:
    return all(map(_is_literal, key)) if type(key) is tuple else is_plain(type(key)) and key is not NULL


def new_list(items: Iterable[Value] = (), cls: type = list) -> Virtual:
    return Virtual(cls, Items(items))


def new_dict(tracer: Tracer, entries: Iterable[Entry] = (), cls: type = dict) -> Virtual:
    return Virtual(cls, Table(tracer, entries))


def new_keywords(tracer: Tracer, keywords: dict[str, Value]) -> Virtual:
    return new_dict(tracer, [(Const(name), value) for name, value in keywords.items()])
