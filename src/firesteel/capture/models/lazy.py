"""Lazy iterators: stand-ins for those of the builtins, and itertools written in Python."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from firesteel.capture.limits import MAX_ITEMS
from firesteel.capture.registry import models, replaces
from firesteel.capture.stops import GraphBreak
from firesteel.capture.values import Const, Value, Virtual, new_tuple
from firesteel.runtime import stand_ins
from firesteel.runtime.operations import EXHAUSTED, MISSING, step
from firesteel.runtime.stand_ins import StandIn


def _made_by(cls: Any) -> Callable[..., Any]:
    def model(tracer: Any, /, *args: Value, **kwargs: Value) -> Any:
        return tracer.inline(_initialised, Const(cls.__init__), Virtual(cls), *args, **kwargs)

    return model


def _initialised(initialise: Any, iterator: StandIn, /, *args: Any, **kwargs: Any) -> StandIn:
    initialise(iterator, *args, **kwargs)
    return iterator


for _callable, _cls in [
    (enumerate, stand_ins.Enumerate),
    (zip, stand_ins.Zip),
    (map, stand_ins.Map),
    (filter, stand_ins.Filter),
    (stand_ins.Reversed, stand_ins.Reversed),
    (list.__reversed__, stand_ins.ReversedList),
    (range.__reversed__, stand_ins.ReversedRange),
    (deque.__reversed__, stand_ins.ReversedDeque),
]:
    models(_callable)(_made_by(_cls))


@replaces(reversed)
def _reversed(sequence: Any, /) -> Any:
    cls = type(sequence)
    if getattr(cls, "__reversed__", None) is not None:
        return cls.__reversed__(sequence)
    if hasattr(cls, "__reversed__") or not hasattr(cls, "__getitem__"):
        raise TypeError(f"'{cls.__name__}' object is not reversible")
    return stand_ins.Reversed(sequence)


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
        for item in seen:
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
        row = [next(source, MISSING) for source in sources]
        if not [item for item in row if item is not MISSING]:
            return
        yield tuple([fillvalue if item is MISSING else item for item in row])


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
        while item is MISSING or (
            item is not EXHAUSTED and current is not MISSING and (label is current or label == current)
        ):
            fetch()
        if item is EXHAUSTED:
            return
        current = label
        yield current, group(current, serial)


@replaces(itertools.tee)
def _tee(iterable: Any, n: int = 2, /) -> tuple[Iterator[Any], ...]:
    source = iter(iterable)
    seen: list[Any] = []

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

    def model(tracer: Any, iterable: Any, r: Any = Const(None)) -> Any:
        pool = tracer.unpack(iterable)
        picks = list(itertools.islice(choose(range(len(pool)), tracer.constant(r)), MAX_ITEMS + 1))
        if len(picks) > MAX_ITEMS:
            raise GraphBreak(f"`{choose.__name__}` gives more than {MAX_ITEMS} items")
        return tracer.apply(iter, new_tuple(new_tuple(pool[position] for position in pick) for pick in picks))

    return model


for _choose in (itertools.combinations, itertools.combinations_with_replacement, itertools.permutations):
    models(_choose)(_choices(_choose))
