"""The lazy iterators of the builtins and of itertools, written in Python so that they can be traced."""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from firesteel.capture.limits import MAX_ITEMS
from firesteel.capture.registry import models, replaces
from firesteel.capture.stops import GraphBreak
from firesteel.capture.values import Const, Value, Virtual, new_tuple
from firesteel.runtime.operations import EXHAUSTED, MISSING, step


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
        items = []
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
                raise ValueError(f"zip() argument {position + 1} is {'shorter' if first_ended else 'longer'} than {others}")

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
    stands_for = reversed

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


def _made_by(cls: type) -> Callable[..., Any]:
    def model(tracer: Any, /, *args: Value, **kwargs: Value) -> Any:
        return tracer.inline(_initialised, Const(vars(cls)["__init__"]), Virtual(cls), *args, **kwargs)

    return model


def _initialised(initialise: Any, iterator: StandIn, /, *args: Any, **kwargs: Any) -> StandIn:
    initialise(iterator, *args, **kwargs)
    return iterator


for _cls in (Enumerate, Zip, Map, Filter):
    models(_cls.stands_for)(_made_by(_cls))
models(Reversed, list.__reversed__, range.__reversed__, deque.__reversed__)(_made_by(Reversed))


@replaces(reversed)
def _reversed(sequence: Any, /) -> Any:
    cls = type(sequence)
    if getattr(cls, "__reversed__", None) is not None:
        return cls.__reversed__(sequence)
    if hasattr(cls, "__reversed__") or not hasattr(cls, "__getitem__"):
        raise TypeError(f"'{cls.__name__}' object is not reversible")
    return Reversed(sequence)


# itertools


@replaces(vars(itertools.chain)["from_iterable"])
def _chain_from(cls: type, iterables: Any, /) -> Iterator[Any]:
    for iterable in iterables:
        for item in iterable:  # noqa: UP028
            yield item


@replaces(itertools.chain)
def _chain(*iterables: Any) -> Iterator[Any]:
    return _chain_from(itertools.chain, iterables)


@replaces(itertools.count)
def _count(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    while True:
        yield start
        start = start + step


@replaces(itertools.repeat)
def _repeat(object: Any, times: int | None = None) -> Iterator[Any]:
    for _ in _count() if times is None else range(times):
        yield object


@replaces(itertools.cycle)
def _cycle(iterable: Any, /) -> Iterator[Any]:
    seen = []
    for item in iterable:
        seen.append(item)
        yield item
    while seen:
        for item in seen:  # noqa: UP028
            yield item


@replaces(itertools.islice)
def _islice(iterable: Any, /, *bounds: int | None) -> Iterator[Any]:
    cut = slice(*bounds)
    start, stop, stride = cut.start or 0, cut.stop, 1 if cut.step is None else cut.step
    if start < 0 or stride <= 0 or (stop is not None and stop < 0):
        raise ValueError("Indices for islice() must be None or an integer: 0 <= x <= sys.maxsize.")
    return _take_every(iter(iterable), start, stop, stride)


def _take_every(source: Iterator[Any], start: int, stop: int | None, stride: int) -> Iterator[Any]:
    position = 0
    while (stop is None or position < stop or position < start) and (item := step(source)) is not EXHAUSTED:
        if position >= start and (position - start) % stride == 0:
            yield item
        position += 1


@replaces(itertools.accumulate)
def _accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    source = iter(iterable)
    total = step(source) if initial is None else initial
    if total is not EXHAUSTED:
        yield total
        for item in source:
            total = total + item if func is None else func(total, item)
            yield total


@replaces(itertools.pairwise)
def _pairwise(iterable: Any, /) -> Iterator[Any]:
    previous = MISSING
    for item in iterable:
        if previous is not MISSING:
            yield previous, item
        previous = item


@replaces(itertools.zip_longest)
def _zip_longest(*iterables: Any, fillvalue: Any = None) -> Iterator[Any]:
    sources = [iter(iterable) for iterable in iterables]
    while True:
        row = [step(source) for source in sources]
        if not [item for item in row if item is not EXHAUSTED]:
            return
        yield tuple([fillvalue if item is EXHAUSTED else item for item in row])


@replaces(itertools.starmap)
def _starmap(function: Any, rows: Any, /) -> Iterator[Any]:
    return (function(*row) for row in rows)


@replaces(itertools.compress)
def _compress(data: Any, selectors: Any) -> Iterator[Any]:
    return (item for item, selected in zip(data, selectors, strict=False) if selected)


@replaces(itertools.filterfalse)
def _filterfalse(function: Any, iterable: Any, /) -> Iterator[Any]:
    return (item for item in iterable if not (item if function is None else function(item)))


@replaces(itertools.takewhile)
def _takewhile(function: Any, iterable: Any, /) -> Iterator[Any]:
    for item in iterable:
        if not function(item):
            return
        yield item


@replaces(itertools.dropwhile)
def _dropwhile(function: Any, iterable: Any, /) -> Iterator[Any]:
    dropping = True
    for item in iterable:
        dropping = dropping and bool(function(item))
        if not dropping:
            yield item


@replaces(itertools.groupby)
def _groupby(iterable: Any, key: Any = None) -> Iterator[Any]:
    source, serial = iter(iterable), 0
    item = label = MISSING

    def fetch() -> None:
        nonlocal item, label
        item = step(source)
        label = item if key is None or item is EXHAUSTED else key(item)

    def group(wanted: Any, own_serial: int) -> Iterator[Any]:
        nonlocal item
        while own_serial == serial:
            if item is MISSING:
                fetch()
            if item is EXHAUSTED or not (label is wanted or label == wanted):
                return
            taken, item = item, MISSING
            yield taken

    current = MISSING
    while True:
        serial += 1
        while item is MISSING or (item is not EXHAUSTED and current is not MISSING and (label is current or label == current)):
            fetch()
        if item is EXHAUSTED:
            return
        current = label
        yield current, group(current, serial)


@replaces(itertools.tee)
def _tee(iterable: Any, n: int = 2, /) -> tuple[Iterator[Any], ...]:
    source, seen = iter(iterable), []

    def branch() -> Iterator[Any]:
        for position in _count():
            if position == len(seen):
                seen.append(step(source))
            if seen[position] is EXHAUSTED:
                return
            yield seen[position]

    return tuple([branch() for _ in range(n)])


def _batched(iterable: Any, n: int) -> Iterator[Any]:
    source = iter(iterable)
    while batch := tuple(_take_every(source, 0, n, 1)):
        yield batch


if hasattr(itertools, "batched"):
    replaces(itertools.batched)(_batched)


@replaces(itertools.product)
def _product(*iterables: Any, repeat: int = 1) -> Iterator[Any]:
    rows: list[tuple[Any, ...]] = [()]
    for pool in [tuple(iterable) for iterable in iterables] * repeat:
        rows = [(*row, item) for row in rows for item in pool]
    return iter(rows)


def _choices(choose: Callable[..., Any]) -> Callable[..., Any]:
    """The real function picks the positions."""

    def model(tracer: Any, iterable: Any, r: Any = Const(None)) -> Any:  # noqa: B008
        pool = tracer.unpack(iterable)
        picks = list(itertools.islice(choose(range(len(pool)), tracer.constant(r)), MAX_ITEMS + 1))
        if len(picks) > MAX_ITEMS:
            raise GraphBreak(f"`{choose.__name__}` gives more than {MAX_ITEMS} items")
        return tracer.apply(iter, new_tuple(new_tuple(pool[position] for position in pick) for pick in picks))

    return model


for _choose in (itertools.combinations, itertools.combinations_with_replacement, itertools.permutations):
    models(_choose)(_choices(_choose))
