"""Polyfills of the lazy iterators of the builtins and of itertools.

The program never sees one. It sees a virtual object of the real type, which CPython makes if it outlives its segment.
Only a loop holds the polyfill itself, so that what the loop draws from stays compiled after a break.

An `__init__` raises for whatever it does not cover, and CPython then makes the real iterator or raises its own error.
"""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Iterator
from typing import Any, ClassVar

from firesteel.runtime.polyfills.operations import EXHAUSTED, MISSING, loop_over, step, unwrapped

POLYFILLS: list[type[IteratorPolyfill]] = []


class IteratorPolyfill:
    __slots__ = ()
    real_type: ClassVar[type]

    def __init_subclass__(cls, real_type: type | None = None) -> None:
        if real_type is not None:
            cls.real_type = real_type
            POLYFILLS.append(cls)

    def step(self) -> Any:
        """Return the next item, or EXHAUSTED."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if (item := self.step()) is EXHAUSTED:
            raise StopIteration
        return item


class CallingPolyfill(IteratorPolyfill):
    """One that calls a function of the user's, whose StopIteration ends a loop as the iterator's own would."""

    __slots__ = ("function", "source")

    def __init__(self, function: Any, iterable: Any, /) -> None:
        self.function, self.source = function, loop_over(iterable)


def shown(state: IteratorPolyfill, maker: IteratorPolyfill) -> Any:
    """Return the iterator that the program sees for `state`, which is real only if `maker`'s is. It has a model."""
    raise NotImplementedError


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("arguments that are left to CPython")


def _is_count(number: Any, least: int = 0) -> bool:
    return type(number) is int and least <= number <= sys.maxsize


# Builtins


class Enumerate(IteratorPolyfill, real_type=enumerate):
    __slots__ = ("count", "source")

    def __init__(self, iterable: Any, start: int = 0) -> None:
        self.count, self.source = operator.index(start), loop_over(iterable)

    def step(self) -> Any:
        if (item := step(self.source)) is EXHAUSTED:
            return item
        count = self.count
        self.count = count + 1
        return count, item


class Zip(IteratorPolyfill, real_type=zip):
    __slots__ = ("sources", "strict")

    def __init__(self, *iterables: Any, strict: bool = False) -> None:
        self.strict, self.sources = bool(strict), [loop_over(iterable) for iterable in iterables]

    def step(self) -> Any:
        items: list[Any] = []
        for source in self.sources:
            if (item := step(source)) is EXHAUSTED:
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


class StarMap(CallingPolyfill, real_type=itertools.starmap):
    __slots__ = ()

    def step(self) -> Any:
        row = step(self.source)
        return row if row is EXHAUSTED else self.function(*tuple(row))


class Map(StarMap, real_type=map):
    __slots__ = ()

    def __init__(self, function: Any, first: Any, /, *others: Any) -> None:
        self.function, self.source = function, loop_over(zip(first, *others))


class Filter(CallingPolyfill, real_type=filter):
    __slots__ = ()
    wanted = True

    def step(self) -> Any:
        while (item := step(self.source)) is not EXHAUSTED:
            if bool(item if self.function is None else self.function(item)) is self.wanted:
                break
        return item


class Reversed(IteratorPolyfill, real_type=reversed):
    """Steps back through any sequence, by its `__getitem__`."""

    __slots__ = ("left", "sequence")

    def __init__(self, sequence: Any, /) -> None:
        self.sequence, self.left = sequence, len(sequence)

    def step(self) -> Any:
        left, self.left = self.left, 0
        if left:
            try:
                item = self.sequence[left - 1]
            except (IndexError, StopIteration):
                pass
            else:
                self.left = left - 1
                return item
        self.sequence = None
        return EXHAUSTED


class ReversedList(IteratorPolyfill, real_type=type(reversed([0]))):
    __slots__ = ("left", "sequence")

    def __init__(self, sequence: Any, /) -> None:
        self.sequence, self.left = sequence, list.__len__(sequence)

    def step(self) -> Any:
        if not self.left or self.left > list.__len__(self.sequence):
            self.sequence, self.left = None, 0
            return EXHAUSTED
        self.left -= 1
        return list.__getitem__(self.sequence, self.left)


class ByPosition(IteratorPolyfill, real_type=type(iter(type("Sample", (), {"__getitem__": abs})()))):
    """Iterates over what has `__getitem__` and no `__iter__`."""

    __slots__ = ("position", "sequence")

    def __init__(self, sequence: Any, /) -> None:
        self.sequence, self.position = sequence, 0

    def step(self) -> Any:
        if self.sequence is None:
            return EXHAUSTED
        try:
            item = self.sequence[self.position]
        except (IndexError, StopIteration):
            self.sequence = None
            return EXHAUSTED
        self.position += 1
        return item


class Until(IteratorPolyfill, real_type=type(iter(int, 0))):
    """The result of `iter(function, sentinel)`."""

    __slots__ = ("function", "sentinel")

    def __init__(self, function: Any, sentinel: Any, /) -> None:
        _require(callable(function))
        self.function, self.sentinel = function, sentinel

    def step(self) -> Any:
        if self.function is None:
            return EXHAUSTED
        try:
            item = self.function()
        except StopIteration:
            item = self.sentinel
        if self.function is None or item is self.sentinel or self.sentinel == item:
            self.function = self.sentinel = None
            return EXHAUSTED
        return item


# itertools


class ChainFrom(IteratorPolyfill, real_type=itertools.chain):
    __slots__ = ("active", "source")

    def __init__(self, cls: type, iterables: Any, /) -> None:
        _require(cls is itertools.chain)
        self.source: Any = loop_over(iterables)
        self.active: Any = None

    def step(self) -> Any:
        while self.source is not None:
            if self.active is None:
                source, self.source = self.source, None  # and so it stays if the step raises
                if (iterable := step(source)) is EXHAUSTED:
                    break
                self.active, self.source = loop_over(iterable), source
                del iterable
            if (item := step(self.active)) is not EXHAUSTED:
                return item
            self.active = None
        return EXHAUSTED


class Chain(ChainFrom, real_type=itertools.chain):
    __slots__ = ()

    def __init__(self, *iterables: Any) -> None:
        self.source, self.active = iter(tuple([unwrapped(each) for each in iterables])), None


class Count(IteratorPolyfill, real_type=itertools.count):
    __slots__ = ("count", "stride")

    def __init__(self, start: Any = 0, step: Any = 1) -> None:
        _require(type(start) in (int, float) and type(step) in (int, float))
        self.count, self.stride = start, step

    def step(self) -> Any:
        count = self.count
        self.count = count + self.stride
        return count


class Repeat(IteratorPolyfill, real_type=itertools.repeat):
    __slots__ = ("item", "remaining")

    def __init__(self, object: Any, times: Any = MISSING) -> None:
        _require(times is MISSING or _is_count(times, -sys.maxsize))
        self.item, self.remaining = object, None if times is MISSING else iter(range(times))

    def step(self) -> Any:
        return EXHAUSTED if self.remaining is not None and step(self.remaining) is EXHAUSTED else self.item


class Cycle(IteratorPolyfill, real_type=itertools.cycle):
    __slots__ = ("position", "seen", "source")

    def __init__(self, iterable: Any, /) -> None:
        self.source: Any = loop_over(iterable)
        self.seen: list[Any] = []
        self.position = -1

    def step(self) -> Any:
        if self.source is not None:
            if (item := step(self.source)) is not EXHAUSTED:
                self.seen.append(item)
                return item
            self.source = None
        if not self.seen:
            return EXHAUSTED
        self.position = (self.position + 1) % len(self.seen)
        return self.seen[self.position]


class Slice(IteratorPolyfill, real_type=itertools.islice):
    __slots__ = ("position", "source", "stop", "stride", "wanted")

    def __init__(self, iterable: Any, /, *bounds: Any) -> None:
        cut = slice(*bounds)
        self.wanted, self.stop = 0 if cut.start is None else cut.start, cut.stop
        self.position, self.stride = 0, 1 if cut.step is None else cut.step
        _require(_is_count(self.wanted) and _is_count(self.stride, 1) and (self.stop is None or _is_count(self.stop)))
        self.source: Any = loop_over(iterable)

    def step(self) -> Any:
        if (source := self.source) is None:
            return EXHAUSTED
        try:
            item = self._take(source)
        except BaseException:
            self.source = None
            raise
        if item is EXHAUSTED:
            self.source = None
        return item

    def _take(self, source: Iterator[Any]) -> Any:
        while self.position < self.wanted:
            if step(source) is EXHAUSTED:
                return EXHAUSTED
            self.position += 1
        if self.stop is not None and self.position >= self.stop:
            return EXHAUSTED
        item = step(source)
        self.position += 1
        self.wanted = self.wanted + self.stride if self.stop is None else min(self.wanted + self.stride, self.stop)
        return item


class Accumulate(CallingPolyfill, real_type=itertools.accumulate):
    __slots__ = ("initial", "total")

    def __init__(self, iterable: Any, func: Any = None, *, initial: Any = None) -> None:
        self.source, self.function = loop_over(iterable), operator.add if func is None else func
        self.initial = initial
        self.total: Any = MISSING

    def step(self) -> Any:
        if self.initial is not None:
            self.total, self.initial = self.initial, None
        elif (item := step(self.source)) is EXHAUSTED:
            return item
        else:
            self.total = item if self.total is MISSING else self.function(self.total, item)
        return self.total


class Pairwise(IteratorPolyfill, real_type=itertools.pairwise):
    __slots__ = ("previous", "source")

    def __init__(self, iterable: Any, /) -> None:
        self.source: Any = loop_over(iterable)
        self.previous: Any = MISSING

    def step(self) -> Any:
        source, previous = self.source, self.previous
        self.source = self.previous = None  # and so it stays if the step raises
        if source is None or (previous is MISSING and (previous := step(source)) is EXHAUSTED):
            return EXHAUSTED
        if (item := step(source)) is EXHAUSTED:
            return item
        self.source, self.previous = source, item
        return previous, item


class ZipLongest(IteratorPolyfill, real_type=itertools.zip_longest):
    __slots__ = ("active", "filler", "sources")

    def __init__(self, *iterables: Any, fillvalue: Any = None) -> None:
        self.sources: list[Any] = [loop_over(iterable) for iterable in iterables]
        self.active, self.filler = len(iterables), fillvalue

    def step(self) -> Any:
        active, self.active = self.active, 0  # and so it stays if the step raises
        row = []
        for position, source in enumerate(self.sources if active else ()):
            item = self.filler if source is None else step(source)
            if item is EXHAUSTED:
                if not (active := active - 1):
                    break
                item, self.sources[position] = self.filler, None
            row.append(item)
        self.active = active
        return tuple(row) if active else EXHAUSTED


class Compress(IteratorPolyfill, real_type=itertools.compress):
    __slots__ = ("rows",)

    def __init__(self, data: Any, selectors: Any) -> None:
        self.rows = loop_over(zip(data, selectors))

    def step(self) -> Any:
        while (row := step(self.rows)) is not EXHAUSTED:
            if row[1]:
                return row[0]
        return row


class FilterFalse(Filter, real_type=itertools.filterfalse):
    __slots__ = ()
    wanted = False


class TakeWhile(CallingPolyfill, real_type=itertools.takewhile):
    __slots__ = ("has_ended",)

    def __init__(self, function: Any, iterable: Any, /) -> None:
        self.function, self.source, self.has_ended = function, loop_over(iterable), False

    def step(self) -> Any:
        if self.has_ended or (item := step(self.source)) is EXHAUSTED:
            return EXHAUSTED
        self.has_ended = not self.function(item)
        return EXHAUSTED if self.has_ended else item


class DropWhile(CallingPolyfill, real_type=itertools.dropwhile):
    __slots__ = ("dropping",)

    def __init__(self, function: Any, iterable: Any, /) -> None:
        self.function, self.source, self.dropping = function, loop_over(iterable), True

    def step(self) -> Any:
        while (item := step(self.source)) is not EXHAUSTED and self.dropping:
            if not self.function(item):
                self.dropping = False
                break
        return item


class Batched(IteratorPolyfill, real_type=getattr(itertools, "batched", None)):  # since Python 3.12
    __slots__ = ("size", "source")

    def __init__(self, iterable: Any, n: int) -> None:
        _require(_is_count(n, 1))
        self.source: Any = loop_over(iterable)
        self.size = n

    def step(self) -> Any:
        source, self.source = self.source, None  # and so it stays if the step raises
        batch = () if source is None else tuple(itertools.islice(source, self.size))
        if not batch:
            return EXHAUSTED
        self.source = source
        return batch


class GroupBy(CallingPolyfill, real_type=itertools.groupby):
    """The polyfill of `groupby`. Its steps make iterators for the program to see, so it never outlives a segment."""

    __slots__ = ("group", "item", "label", "wanted")

    def __init__(self, iterable: Any, key: Any = None) -> None:
        self.source, self.function = loop_over(iterable), key
        self.item: Any = MISSING
        self.label = self.wanted = MISSING
        self.group: Group | None = None

    def fetch(self) -> bool:
        if (item := step(self.source)) is not EXHAUSTED:
            self.label, self.item = item if self.function is None else self.function(item), item
        return item is not EXHAUSTED

    def is_in_group(self) -> Any:
        return self.wanted is self.label or self.wanted == self.label

    def step(self) -> Any:
        self.group = None
        while self.item is MISSING or (self.wanted is not MISSING and self.is_in_group()):
            if not self.fetch():
                return EXHAUSTED
        self.wanted, self.group = self.label, Group(None, self)
        return self.label, shown(self.group, self)


class Group(CallingPolyfill, real_type=type(next(itertools.groupby([0]))[1])):
    __slots__ = ()

    def step(self) -> Any:
        groups: Any = self.source
        if groups.group is not self or (groups.item is MISSING and not groups.fetch()) or not groups.is_in_group():
            return EXHAUSTED
        item, groups.item = groups.item, MISSING
        return item


class Tee(IteratorPolyfill, real_type=type(itertools.tee(())[0])):
    """One branch of a `tee`. `seen` is what all the branches have drawn from their source."""

    __slots__ = ("position", "seen", "source")

    def __init__(self, source: Iterator[Any], seen: list[Any]) -> None:
        self.source, self.seen, self.position = source, seen, 0

    def step(self) -> Any:
        if self.position == len(self.seen):
            if (item := step(self.source)) is EXHAUSTED:
                return item
            self.seen.append(item)
        self.position += 1
        return self.seen[self.position - 1]


def branches(iterable: Any, n: int = 2, /) -> tuple[Tee, ...]:
    _require(_is_count(n, 1))
    source = iter(iterable)
    _require(not hasattr(source, "__copy__"))
    seen: list[Any] = []
    return tuple([Tee(unwrapped(source), seen) for _ in range(n)])
