"""Copies of the objects that a call may change. The rehearsal writes to the copies, and real Python to the objects."""

from __future__ import annotations

import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from firesteel.guards import checks

MOST_WATCHED_ITEMS = 20_000  # in a container that the segment does not write
_IN_EVERY_CLASS = ("__dict__", "__weakref__", "__module__", "__doc__")
Entries = list[tuple[Any, Any]]  # a sequence's keys are positions


class Field:
    """Takes the place of an object in `write_field`."""

    def __init__(self, value: object) -> None:
        self.value = value


def write_field(obj: object, name: str, value: object) -> None:
    if type(obj) is Field:
        obj.value = value
    else:
        checks.write_field(obj, name, value)


class Kind(NamedTuple):
    """How to read and to set the whole state of one kind of container, whatever a subclass overrides."""

    base: Any
    entries: Callable[[Any], Entries]
    blank: Callable[[Any], Any]
    fill: Callable[[Any, Entries], None]


def _mapping(base: Any) -> Kind:
    def fill(obj: Any, entries: Entries) -> None:
        base.clear(obj)
        for key, value in entries:
            base.__setitem__(obj, key, value)

    return Kind(base, lambda obj: list(base.items(obj)), lambda obj: base(), fill)


def _collection(base: Any, add_all: Callable[[Any, Iterable[Any]], None], blank: Callable[[Any], Any]) -> Kind:
    def fill(obj: Any, entries: Entries) -> None:
        base.clear(obj)
        add_all(obj, [value for _, value in entries])

    return Kind(base, lambda obj: list(enumerate(base.__iter__(obj))), blank, fill)


def _class_entries(cls: type) -> Entries:
    return [(name, value) for name, value in vars(cls).items() if name not in _IN_EVERY_CLASS]


def _fill_class(cls: type, entries: Entries) -> None:
    for name in dict(_class_entries(cls)).keys() - dict(entries).keys():
        type.__delattr__(cls, name)
    for name, value in entries:
        type.__setattr__(cls, name, value)


KINDS = (
    _mapping(OrderedDict),
    _mapping(dict),
    _collection(list, list.extend, lambda obj: []),
    _collection(deque, deque.extend, lambda obj: deque(maxlen=checks.read_field(obj, "maxlen"))),
    _collection(set, set.update, lambda obj: set()),
    Kind(type, _class_entries, lambda obj: type("Copy", (), {}), _fill_class),
)


def _field(name: str) -> Kind:
    def entries(obj: object) -> Entries:
        return [(name, obj.value if type(obj) is Field else checks.read_field(obj, name))]

    return Kind(object, entries, lambda obj: Field(None), lambda obj, given: write_field(obj, name, given[0][1]))


def kind_of(obj: object) -> Kind | None:
    return next((kind for kind in KINDS if issubclass(type(obj), kind.base)), None)


class Copy:
    """The contents of a container, or one field of an object, as they were before the call."""

    def __init__(self, original: object, kind: Kind) -> None:
        self.original, self.kind = original, kind
        self._before = kind.entries(original)
        self._twin: Any = None

    def twin(self) -> Any:
        if self._twin is None:
            self._twin = self.kind.blank(self.original)
            self.kind.fill(self._twin, self._before)
        return self._twin

    def rehearsed(self) -> Entries:
        return self._before if self._twin is None else self.kind.entries(self._twin)

    def real(self) -> Entries:
        return self.kind.entries(self.original)

    def install(self) -> None:
        """Give the original the state that the rehearsal left."""
        if self._twin is not None:
            self.kind.fill(self.original, self.rehearsed())


class Copies:
    """Of what the segment writes, and of what else it reads, since capture may have missed a write altogether."""

    def __init__(self, places: Iterable[tuple[Any, ...]], reached: Iterable[object]) -> None:
        self._all: dict[tuple[int, str | None], Copy] = {}
        for obj in reached:
            if type(obj) is types.CellType:
                self._add(obj, "cell_contents")
            elif _is_worth_watching(obj):
                self._add(obj)
        for place in places:
            self._add(*place)

    def _add(self, obj: object, field: str | None = None) -> None:
        if (id(obj), field) not in self._all:
            kind = kind_of(obj) if field is None else _field(field)
            assert kind is not None
            self._all[id(obj), field] = Copy(obj, kind)

    def twin_of(self, obj: object, field: str | None = None) -> Any:
        return self._all[id(obj), field].twin()

    def __iter__(self) -> Iterator[Copy]:
        return iter(self._all.values())


def _is_worth_watching(obj: Any) -> bool:
    """Real Python imports modules and caches what it looks up, so the namespaces of modules and classes are not."""
    kind = kind_of(obj)
    if kind is None or kind.base is type or kind.base.__len__(obj) > MOST_WATCHED_ITEMS:
        return False
    return kind.base is not dict or not (dict.__contains__(obj, "__name__") or dict.__contains__(obj, "__main__"))
