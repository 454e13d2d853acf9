"""Sequences whose length may be symbolic: the rows of a tensor, or a list that a rolled loop has appended to.

They answer what needs no single length. Anything else gives up, and the trace starts again with every item in place.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple, NoReturn

from firesteel.capture.interpreter.storage import Items
from firesteel.capture.interpreter.tracer import Tracer
from firesteel.capture.interpreter.values import Const, Value, Virtual

ZERO, ONE = Const(0), Const(1)


class Rows(ABC):
    """Items that are made on demand, from their position."""

    def __init__(self) -> None:
        self.token = Const(None)  # stands for them among a sequence's values, so that it is seen to have changed

    @abstractmethod
    def row(self, position: Value) -> Value: ...

    @abstractmethod
    def give_up(self) -> NoReturn:
        """Trace again, in such a way that each item exists."""


class Stretch(NamedTuple):
    """`length` consecutive rows from the one at `first`, upwards or downwards."""

    rows: Rows
    first: Value
    length: Value
    step: int = 1


Part = Value | Stretch


class OpenItems(Items):
    """The items of a list or tuple that has a Stretch among its parts."""

    def __init__(self, tracer: Tracer, parts: Iterable[Part]) -> None:
        self.tracer, self._items = tracer, list(parts)  # type: ignore[arg-type]

    @property
    def parts(self) -> list[Part]:
        return list(self._items)

    def contents(self) -> list[Part]:
        """Return what is to be compared to see whether the list has changed."""
        return self.parts

    def all(self) -> NoReturn:
        next(part for part in self.parts if type(part) is Stretch).rows.give_up()

    def edit(self) -> NoReturn:
        self.all()

    def held(self) -> list[Value]:
        return [part if isinstance(part, Value) else part.rows.token for part in self.parts]

    def insert(self, position: int, item: Value) -> None:
        if position:
            self.all()
        self.version += 1
        self._items.insert(0, item)

    def reverse(self) -> None:
        self.version += 1
        self._items = self.reversed_parts()  # type: ignore[assignment]

    def length(self) -> Value:
        total: Value = Const(sum(isinstance(part, Value) for part in self.parts))
        for part in self.parts:
            total = self.tracer.apply(operator.add, total, part.length) if type(part) is Stretch else total
        return total

    def at(self, position: int) -> Value | None:
        return self._find(self.parts, Const(position))

    def from_end(self, count: int) -> Value | None:
        return self._find(self.reversed_parts(), Const(count - 1))

    def lookup(self, position: Value) -> Value | None:
        """Return the item at any int, symbolic or negative, or None if there is none."""
        if self._holds(operator.lt, position, ZERO):
            return self._find(self.reversed_parts(), self.tracer.apply(operator.sub, Const(-1), position))
        return self._find(self.parts, position)

    def joined(self, cls: type, other: Items, *, at_front: bool) -> Virtual:
        """Return a new sequence that has the other items after these, or before them."""
        parts = [*parts_of(other), *self.parts] if at_front else [*self.parts, *parts_of(other)]
        return new_sequence(self.tracer, cls, parts)

    def sliced(self, bounds: slice) -> list[Part]:
        """Return the parts of a slice that only drops items at the ends, or only reverses."""
        if bounds == slice(None, None, -1):
            return self.reversed_parts()
        if bounds.step not in (None, 1) or (bounds.start or 0) < 0 or (bounds.stop is not None and bounds.stop >= 0):
            self.all()
        parts = self._without_first(self.parts, bounds.start or 0)
        return self._reversed(self._without_first(self._reversed(parts), -bounds.stop)) if bounds.stop else parts

    def reversed_parts(self) -> list[Part]:
        return self._reversed(self.parts)

    def _reversed(self, parts: list[Part]) -> list[Part]:
        def turned(part: Stretch) -> Stretch:
            last = self._position(part, self.tracer.apply(operator.sub, part.length, ONE))
            return part._replace(first=last, step=-part.step)

        return [turned(part) if type(part) is Stretch else part for part in reversed(parts)]

    def _without_first(self, parts: list[Part], count: int) -> list[Part]:
        while count and isinstance(parts[0], Value):
            parts, count = parts[1:], count - 1
        if not count:
            return parts
        stretch = parts[0]
        assert type(stretch) is Stretch
        if not self._holds(operator.lt, Const(count), stretch.length):
            stretch.rows.give_up()
        length = self.tracer.apply(operator.sub, stretch.length, Const(count))
        return [stretch._replace(first=self._position(stretch, Const(count)), length=length), *parts[1:]]

    def _find(self, parts: list[Part], position: Value) -> Value | None:
        for part in parts:
            length = part.length if type(part) is Stretch else ONE
            if self._holds(operator.lt, position, length):
                return part if isinstance(part, Value) else part.rows.row(self._position(part, position))
            position = self.tracer.apply(operator.sub, position, length)
        return None

    def _position(self, stretch: Stretch, offset: Value) -> Value:
        return self.tracer.apply(operator.add if stretch.step > 0 else operator.sub, stretch.first, offset)

    def _holds(self, compare: object, left: Value, right: Value) -> bool:
        return self.tracer.truth(self.tracer.run(self.tracer.call(Const(compare), [left, right])))


def parts_of(items: Items) -> list[Part]:
    return items.parts if isinstance(items, OpenItems) else list(items.all())


def new_sequence(tracer: Tracer, cls: type, parts: Iterable[Part]) -> Virtual:
    """Make a list, or a tuple of any class."""
    parts = list(parts)
    values = [part for part in parts if isinstance(part, Value)]
    if len(values) < len(parts):
        return Virtual(cls, OpenItems(tracer, parts))
    return Virtual(cls, Items(values) if cls is list else tuple(values))
