"""The lazy iterators of the builtins, written in Python so that they can be traced."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterator
from typing import Any, ClassVar

from firesteel.runtime.operations import EXHAUSTED, step


class StandIn:
    """Between segments it stays what it is, so that what it draws from stays compiled. A result is made `real`."""

    __slots__ = ()
    stands_for: ClassVar[type]

    def step(self) -> Any:
        raise NotImplementedError

    def real(self) -> Iterator[Any]:
        raise NotImplementedError

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return self.stands_for

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        item = self.step()
        if item is EXHAUSTED:
            raise StopIteration
        return item


class Enumerate(StandIn):
    __slots__ = ("count", "source")
    stands_for = enumerate

    def __init__(self, iterable: Any, start: int = 0) -> None:
        self.source, self.count = iter(iterable), operator.index(start)

    def step(self) -> Any:
        item = step(self.source)
        if item is EXHAUSTED:
            return item
        count = self.count
        self.count = count + 1
        return count, item

    def real(self) -> Iterator[Any]:
        return enumerate(self.source, self.count)


class Zip(StandIn):
    __slots__ = ("sources", "strict")
    stands_for = zip

    def __init__(self, *iterables: Any, strict: bool = False) -> None:
        self.sources, self.strict = [iter(iterable) for iterable in iterables], strict

    def step(self) -> Any:
        items: list[Any] = []
        for source in self.sources:
            item = step(source)
            if item is EXHAUSTED:
                if self.strict:
                    self._check_all_ended(len(items))
                return item
            items.append(item)
        return tuple(items) if items else EXHAUSTED

    def _check_all_ended(self, first_ended: int) -> None:
        for position in range(max(first_ended, 1), len(self.sources)):
            if first_ended or step(self.sources[position]) is not EXHAUSTED:
                others = "argument 1" if position == 1 else f"arguments 1-{position}"
                how = "shorter" if first_ended else "longer"
                raise ValueError(f"zip() argument {position + 1} is {how} than {others}")

    def real(self) -> Iterator[Any]:
        return zip(*self.sources, strict=self.strict)


class Map(StandIn):
    __slots__ = ("function", "rows")
    stands_for = map

    def __init__(self, function: Any, first: Any, /, *others: Any) -> None:
        self.function, self.rows = function, zip(first, *others)

    def step(self) -> Any:
        row = step(self.rows)
        return row if row is EXHAUSTED else self.function(*row)

    def real(self) -> Iterator[Any]:
        return map(self.function, *self.rows.__reduce__()[1])


class Filter(StandIn):
    __slots__ = ("function", "source")
    stands_for = filter

    def __init__(self, function: Any, iterable: Any, /) -> None:
        self.function, self.source = function, iter(iterable)

    def step(self) -> Any:
        while (item := step(self.source)) is not EXHAUSTED:
            if item if self.function is None else self.function(item):
                break
        return item

    def real(self) -> Iterator[Any]:
        return filter(self.function, self.source)


class Reversed(StandIn):
    __slots__ = ("left", "sequence")
    stands_for: ClassVar[type] = reversed

    def __init__(self, sequence: Any) -> None:
        self.sequence, self.left = sequence, len(sequence)

    def step(self) -> Any:
        if not 0 < self.left <= len(self.sequence):
            self.left = 0
            return EXHAUSTED
        self.left -= 1
        return self.sequence[self.left]

    def real(self) -> Iterator[Any]:
        iterator: Any = reversed(self.sequence)
        for _ in range(len(self.sequence) - self.left):
            next(iterator)
        return iterator  # type: ignore[no-any-return]


class ReversedList(Reversed):
    __slots__ = ()
    stands_for = type(reversed([0]))


class ReversedRange(Reversed):
    __slots__ = ()
    stands_for = type(reversed(range(0)))


class ReversedDeque(Reversed):
    __slots__ = ()
    stands_for = type(reversed(deque([0])))
