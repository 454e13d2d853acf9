"""The storage of sequences.

A virtual sequence holds all of its items. A known one is read lazily, so that it is guarded only on what the program
looked at: appending to a growing list assumes nothing about its length.
"""

from collections.abc import Iterable, Sequence, Sized
from typing import Any

from firesteel.capture.interpreter.environment import Environment, Moment
from firesteel.capture.interpreter.exits import GraphBreak
from firesteel.capture.interpreter.limits import MAX_ITEMS
from firesteel.capture.interpreter.values import Const, Contents, Known, Value, Virtual
from firesteel.guards.kinds import HasLength, LongerThan
from firesteel.guards.sources import BinarySource, SliceSource, literal, named


class Items(Contents):
    """The items of a list or a deque, or of a known tuple or range."""

    version = 0  # counts the changes that move items, which end an iteration over a deque

    def __init__(self, items: Iterable[Value] = ()) -> None:
        self._items = list(items)

    def all(self) -> list[Value]:
        """Return every item, in a list that must not be changed. `edit` returns one that may be."""
        return self._items

    def held(self) -> list[Value]:
        return self.all()

    def edit(self) -> list[Value]:
        self.version += 1
        return self._items

    def replace(self, position: int, item: Value) -> None:
        """Set an item, or raise IndexError as a list does."""
        version = self.version
        self.edit()[position] = item
        self.version = version

    def extend(self, items: Sequence[Value]) -> None:
        self.version += len(items)
        self._items.extend(items)

    def insert(self, position: int, item: Value) -> None:
        self.edit().insert(position, item)

    def reverse(self) -> None:
        self.edit().reverse()

    def push(self, item: Value, limit: int) -> None:
        """Append to a deque that keeps its last `limit` items."""
        (items := self.edit()).append(item)
        del items[: max(len(items) - limit, 0)]

    def pop(self, position: int) -> Value:
        """Remove an item, or raise IndexError as a list does."""
        return self.edit().pop(position)

    def at(self, position: int) -> Value | None:
        """Return the item at a position that is not negative, or None past the end."""
        return self._items[position] if position < len(self._items) else None

    def from_end(self, count: int) -> Value | None:
        """Return the item at `-count`, or None."""
        items = self.all()
        return items[-count] if count <= len(items) else None

    def length(self) -> Value:
        return Const(len(self.all()))


class ConstantItems(Items):
    """The items of a constant. They are wrapped on demand, since a range may be very long."""

    def __init__(self, real: Sequence[object]) -> None:
        self.real = real

    def all(self) -> list[Value]:
        check_size(self.real)
        return [Const(item) for item in self.real]

    def at(self, position: int) -> Value | None:
        return Const(self.real[position]) if position < len(self.real) else None

    def length(self) -> Value:
        return Const(len(self.real))


class KnownItems(Items):
    def __init__(self, env: Environment, owner: Known, base: Any) -> None:
        super().__init__()  # until loaded, only what the program appended
        self.env, self.owner, self.base = env, owner, base
        self.loaded = self.changed = False
        self.moments: list[Moment] = []  # of the changes
        self.dropped: list[int] = []  # the ends, 0 or -1, from which items were popped; `real` is what is left
        self._limit: int | None = None  # of a deque that was appended to, and may have overflowed
        self._is_bounded = False  # its `maxlen` is guarded
        self._least = 0  # the length that is guarded so far
        self.real, self.source = owner.obj, owner.source
        if type(owner.obj) is not base:  # a subclass may override any method, so read a plain copy
            self.real = list(base.__iter__(owner.obj))
            self.source = named("list").call(self.env.refer_to(base).method("__iter__", owner.source))

    @property
    def untouched(self) -> bool:
        return not (self.loaded or self._items)

    @property
    def is_modified(self) -> bool:
        return bool(self.changed or self.dropped or self.appended())

    def all(self) -> list[Value]:
        if not self.loaded:
            check_size(self.real)
            self.loaded = True
            self.real = list(self.real)  # a copy, which no other thread changes
            self.env.guard(HasLength(self.source, len(self.real)), about=("len", self.source))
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
        # The oldest items may now have gone.
        oldest = named("list").call(named("zip").call(literal(range(len(self._items))), self.source))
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
        self.source = SliceSource(self.source, None, -1) if position else SliceSource(self.source, 1, None)
        self._least = 0
        return item

    def at(self, position: int) -> Value | None:
        if self.loaded or self._limit is not None or position >= len(self.real):
            return self.all()[position] if position < len(self.all()) else None
        if position >= self._least:
            self._least = position + 1
            self.env.guard(LongerThan(self.source, position), about=("len", self.source))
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
        source = BinarySource(self.source.length(), "+", literal(more)) if more else self.source.length()
        if self._limit is not None:
            source = named("min").call(source, literal(self._limit))
            return self.env.known(min(len(self.real) + more, self._limit), source, typed=True)
        return self.env.known(len(self.real) + more, source, typed=True)

    def difference(self) -> tuple[list[tuple[int, Value]], list[Value]] | None:
        """Return the items to replace and those to append, after `dropped`, or None if that is not enough."""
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


def check_size(real: Sized) -> None:
    if len(real[: MAX_ITEMS + 1] if type(real) is range else real) > MAX_ITEMS:
        raise GraphBreak(f"all of a container of more than {MAX_ITEMS} items is needed at once")


def new_list(items: Iterable[Value] = (), cls: type = list) -> Virtual:
    return Virtual(cls, Items(items))
