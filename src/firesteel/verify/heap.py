"""Shadow copies of the Python objects that a call may change, and their comparison with the real ones afterwards.

The rehearsal writes to the shadows, and real Python to the objects. Nothing here runs any of the user's code.
"""

from __future__ import annotations

import decimal
import enum
import functools
import reprlib
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel.compare.tolerance import Difference, Pair, Tolerance, difference, other_strides
from firesteel.guards import helpers
from firesteel.guards.helpers import read_field, same_value
from firesteel.runtime.polyfills.operations import NULL
from firesteel.torch_api import jagged
from firesteel.torch_api.autograd import is_ordinary
from firesteel.torch_api.overrides import outline_of, retyped

LONGEST_INT_SHOWN = 1000  # bits; Python refuses to print much longer ones
MOST_WATCHED_ITEMS = 20_000  # in a container that the segment does not write
_IN_EVERY_CLASS = ("__dict__", "__weakref__", "__module__", "__doc__")
Entries = list[tuple[Any, Any]]  # a sequence's keys are positions


class ShadowField:
    """The shadow of one slot or cell, which `write_field` accepts in place of its owner."""

    value: object = None


def write_field(obj: object, name: str, value: object) -> None:
    if type(obj) is ShadowField:
        obj.value = value
    else:
        helpers.write_field(obj, name, value)


class ContainerKind(NamedTuple):
    """How to read and to set the whole state of one kind of container, whatever a subclass overrides."""

    base: Any
    entries: Callable[[Any], Entries]
    blank: Callable[[Any], Any]
    fill: Callable[[Any, Entries], None]


def _mapping(base: Any) -> ContainerKind:
    def fill(obj: Any, entries: Entries) -> None:
        base.clear(obj)
        for key, value in entries:
            base.__setitem__(obj, key, value)

    return ContainerKind(base, lambda obj: list(base.items(obj)), lambda obj: base(), fill)


def _collection(base: Any, add_all: Callable[[Any, Iterable[Any]], None], blank: Callable[[Any], Any]) -> ContainerKind:
    def fill(obj: Any, entries: Entries) -> None:
        base.clear(obj)
        add_all(obj, [value for _, value in entries])

    return ContainerKind(base, lambda obj: list(enumerate(base.__iter__(obj))), blank, fill)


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
    _collection(deque, deque.extend, lambda obj: deque(maxlen=read_field(obj, "maxlen"))),
    _collection(set, set.update, lambda obj: set()),
    ContainerKind(type, _class_entries, lambda obj: type("Shadow", (), {}), _fill_class),
)


def _field(name: str) -> ContainerKind:
    entries = lambda obj: [(name, obj.value if type(obj) is ShadowField else read_field(obj, name))]
    return ContainerKind(object, entries, lambda obj: ShadowField(), lambda obj, one: write_field(obj, *one[0]))


def kind_of(obj: object) -> ContainerKind | None:
    return next((kind for kind in KINDS if issubclass(type(obj), kind.base)), None)


class Shadow:
    """A copy of a container's contents, or of one field of an object, from before the call."""

    def __init__(self, original: object, kind: ContainerKind) -> None:
        self.original = original
        self.kind = kind
        self._before = kind.entries(original)
        self._shadow: Any = None

    def get(self) -> Any:
        if self._shadow is None:
            self._shadow = self.kind.blank(self.original)
            self.kind.fill(self._shadow, self._before)
        return self._shadow

    def rehearsed(self) -> Entries:
        return self._before if self._shadow is None else self.kind.entries(self._shadow)

    def commit(self) -> None:
        """Give the original the state that the rehearsal left."""
        if self._shadow is not None:
            self.kind.fill(self.original, self.rehearsed())


class ShadowHeap:
    """Shadows of what the segment writes, and of what it only reads, since capture may have missed a write."""

    def __init__(self, places: Iterable[tuple[Any, ...]], reached: Iterable[object]) -> None:
        self.shadows: dict[tuple[int, str | None], Shadow] = {}
        for obj in reached:
            if type(obj) is types.CellType:
                self._add(obj, "cell_contents")
            elif _is_worth_watching(obj):
                self._add(obj)
        for place in places:
            self._add(*place)

    def _add(self, obj: object, field: str | None = None) -> None:
        if (id(obj), field) not in self.shadows:
            kind = kind_of(obj) if field is None else _field(field)
            assert kind is not None
            self.shadows[id(obj), field] = Shadow(obj, kind)

    def shadow_of(self, obj: object, field: str | None = None) -> Any:
        return self.shadows[id(obj), field].get()


def _is_worth_watching(obj: Any) -> bool:
    """Leave out huge containers, and the namespaces of modules and classes, which real Python's imports change."""
    kind = kind_of(obj)
    if kind is None or kind.base is type or kind.base.__len__(obj) > MOST_WATCHED_ITEMS:
        return False
    return kind.base is not dict or not (dict.__contains__(obj, "__name__") or dict.__contains__(obj, "__main__"))


_ATOMS = (type(None), bool, int, float, complex, str, bytes, bytearray, range, decimal.Decimal)
_ATOMS_OF_TORCH = (torch.device, torch.finfo, torch.iinfo)
_SINGLETONS = (type, enum.Enum, types.ModuleType, torch.dtype, torch.layout, torch.memory_format)
_WITHOUT_IDENTITY = (*_ATOMS, *_ATOMS_OF_TORCH, tuple, frozenset, slice, types.MethodType, types.BuiltinMethodType)
# State that is in no `__dict__` and in no slot.
_C_FIELDS: dict[type, tuple[str, ...]] = {
    BaseException: ("args", "__cause__"),
    types.CellType: ("cell_contents",),
    types.FunctionType: ("__qualname__", "__closure__", "__defaults__", "__kwdefaults__"),
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
}


class HeapMatcher:
    """Walks the rehearsal's objects (ours) beside real Python's (theirs), and finds the first difference.

    The values of the graph's outputs are left to the comparator: this only finds the real counterpart of each.
    `lasting` holds the ids of objects that were there before the call, and so must be the very same on both sides.
    """

    def __init__(self, outputs: Sequence[Any], lasting: Collection[int], *, with_history: bool) -> None:
        self.difference: Difference | None = None
        self._real_outputs: dict[int, Any] = {}  # by the position of the output
        self.visited: list[object] = []  # the rehearsal's new objects, as often as they were met
        self._positions = {id(output): at for at, output in enumerate(outputs)}
        self._outputs = outputs
        self._aliased: set[int] = set()  # the outputs that an instance of a subclass has been found over
        self._rows: dict[int, list[Tensor]] = {}  # by the position of an output, the list items that it stands for
        self._real_rows: dict[int, Tensor | None] = {}  # by the id of such an item
        self._lasting = lasting
        self._with_history = with_history
        self._theirs: dict[int, object] = {}
        self._ours: dict[int, object] = {}

    def copy_rows(self, stack: Tensor, last: Tensor | None) -> list[Tensor]:
        """Do as the segment's helper of this name. The items are then compared as the rows of that output."""
        rows = self._rows[self._positions[id(stack)]] = helpers.copy_rows(stack, last)
        self._real_rows.update(dict.fromkeys(map(id, rows)))
        return rows

    def pairs(self, outputs: Sequence[Any]) -> list[tuple[Any, Any]]:
        """Pair the outputs, or the rows of those that stand for lists, with the real objects that were found."""
        rows = (pair for at, items in self._rows.items() for pair in zip(outputs[at], items))
        found = [(row, real) for row, item in rows if (real := self._real_rows[id(item)]) is not None]
        return [*found, *((outputs[at], real) for at, real in self._real_outputs.items())]

    def counterparts(self, outputs: Sequence[Any]) -> list[Any]:
        """Return real Python's values for the outputs. Where it has shown none, `outputs` fill in."""
        found = [self._real_outputs.get(at, each) for at, each in enumerate(outputs)]
        for at, items in self._rows.items():
            reals = [self._real_rows[id(item)] for item in items]
            found[at] = torch.stack([row if real is None else real.detach() for row, real in zip(found[at], reals)])
        return found

    def match_shadow(self, path: Callable[[], str], shadow: Shadow) -> None:
        ours, theirs = shadow.rehearsed(), shadow.kind.entries(shadow.original)
        are_identical = (a[1] is b[1] and _is_same_key(a[0], b[0]) for a, b in zip(ours, theirs))
        if len(ours) != len(theirs) or not all(are_identical):
            self.match(self._entries(path(), shadow.kind.base, ours, theirs))

    def match(self, roots: Iterable[tuple[str, Any, Any]]) -> None:
        pending = list(roots)[::-1]
        while pending:
            path, ours, theirs = pending.pop()
            if ours is not theirs:
                pending += reversed(list(self._compare(path, ours, theirs)))

    def _differs(self, path: str, text: str) -> None:
        self.difference = self.difference or Difference(path, text)

    def _compare(self, path: str, ours: Any, theirs: Any) -> Iterator[tuple[str, Any, Any]]:
        """Compare two objects themselves, and yield the pairs of their children."""
        cls = type(ours)
        if cls is not type(theirs) or issubclass(cls, _SINGLETONS):
            self._differs(path, f"it is {_shown(ours)}, not {_shown(theirs)}")
        elif id(ours) in self._positions and not isinstance(ours, Tensor):
            self._real_outputs[self._positions[id(ours)]] = theirs
        elif cls in _ATOMS or cls in _ATOMS_OF_TORCH:
            if not (ours == theirs if cls is int else same_value(ours, theirs)):
                self._differs(path, f"it is {_shown(ours)}, not {_shown(theirs)}")
        elif cls in _WITHOUT_IDENTITY or self._is_new_pair(path, ours, theirs):
            if jagged.is_jagged_class(cls):
                self._tensors(f"{path}.values()", jagged.held_values(ours), jagged.values_of(theirs))
                yield f"{path}.offsets()", jagged.offsets_of(ours), jagged.offsets_of(theirs)
                yield f"the ragged axis of {path}", jagged.ragged_axis(ours), jagged.ragged_axis(theirs)
                return
            if cls is torch.SymInt:  # the size of a ragged axis, which is another for each new tensor of offsets
                return
            if isinstance(ours, Tensor):
                self._tensors(path, ours, theirs)
            elif cls.__module__ == "numpy" and hasattr(cls, "dtype"):
                self._arrays(path, ours, theirs)
            yield from self._children(path, ours, theirs)

    def _is_new_pair(self, path: str, ours: object, theirs: object) -> bool:
        self.visited.append(ours)
        if id(ours) in self._lasting or id(theirs) in self._lasting:
            self._differs(path, f"it is another {type(ours).__name__}")
            return False
        is_new = id(ours) not in self._theirs
        met_with = self._theirs.setdefault(id(ours), theirs), self._ours.setdefault(id(theirs), ours)
        if met_with[0] is not theirs or met_with[1] is not ours:
            self._differs(path, "on one side only, it is the very object that stands elsewhere too")
        return is_new

    def _arrays(self, path: str, ours: Any, theirs: Any) -> None:
        """Compare NumPy's arrays or scalars. NumPy lays a result out in more ways than one, so strides are free."""
        is_alike = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        unmatched = (at for at in range(len(self._outputs)) if at not in self._real_outputs and is_alike)
        if (at := next((at for at in unmatched if _is_made_of(ours, self._outputs[at])), None)) is None:
            self.difference = self.difference or difference(Pair(path, ours, theirs), Tolerance(0.0))
        else:
            is_shared = theirs.flags.behaved and theirs.ndim and min(theirs.strides) >= 0
            self._real_outputs[at] = torch.from_numpy(theirs if is_shared else theirs.__array__().copy())

    def _tensors(self, path: str, ours: Tensor, theirs: Tensor) -> None:
        if not is_ordinary(ours):  # a wrapper subclass, whose values are in its attributes
            if (outline := outline_of(ours)) != outline_of(theirs):
                self._differs(path, f"it is {outline}, not {outline_of(theirs)}")
            return
        if type(ours) is not Tensor and id(ours) not in self._positions:  # an alias of an output, in another class
            ours, theirs = retyped(ours, Tensor), retyped(theirs, Tensor)
            twins = (each for each in self._outputs if isinstance(each, Tensor) and each.dtype is ours.dtype)
            ours = next((each for each in twins if id(each) not in self._aliased and each.is_set_to(ours)), ours)
            self._aliased.add(id(ours))
        if self._with_history and ours.requires_grad != theirs.requires_grad:
            self._differs(path, f"its requires_grad is {ours.requires_grad}, not {theirs.requires_grad}")
        is_row = id(ours) in self._real_rows and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if is_row:
            self._real_rows[id(ours)] = theirs
        if id(ours) in self._positions:
            self._real_outputs[self._positions[id(ours)]] = theirs
        elif not is_row:
            self.difference = self.difference or difference(Pair(path, ours, theirs), Tolerance(0.0))
        if self.difference is None and ours.shape == theirs.shape and (text := other_strides(ours, theirs)):
            self._differs(path, text)

    def _children(self, path: str, ours: Any, theirs: Any) -> Iterator[tuple[str, Any, Any]]:
        cls = type(ours)
        for base in (tuple, frozenset):
            if issubclass(cls, base):
                yield from self._entries(path, base, *(list(enumerate(base.__iter__(each))) for each in (ours, theirs)))
        if (kind := kind_of(ours)) is not None:
            yield from self._entries(path, kind.base, kind.entries(ours), kind.entries(theirs))
        for name in fields_of(cls):
            yield f"{path}.{name}", read_field(ours, name), read_field(theirs, name)
        if cls.__dictoffset__ and type(attributes := read_field(ours, "__dict__")) is dict:
            real = read_field(theirs, "__dict__")
            if isinstance(ours, Tensor):  # real Python also sets the marks that only a compiler reads
                real = {name: value for name, value in real.items() if name in attributes}
            yield from self._entries(path, object, list(attributes.items()), list(real.items()))

    def _entries(self, path: str, base: type, ours: Entries, theirs: Entries) -> Iterator[tuple[str, Any, Any]]:
        if base in (set, frozenset):
            ours, theirs = _sorted_members(ours), _sorted_members(theirs)
        elif len(theirs) > len(ours):  # CPython keeps `__warningregistry__` in namespaces, and torch caches sizes
            names = {key for key, _ in ours if _is_bookkeeping(key)}
            theirs = [(key, value) for key, value in theirs if not _is_bookkeeping(key) or key in names]
        if len(ours) != len(theirs):
            self._differs(path, f"it has {len(ours)} entries, not {len(theirs)}")
            return
        for (key, value), (real_key, real_value) in zip(ours, theirs):
            if not _is_same_key(key, real_key):
                yield f"a key of {path}", key, real_key
            if value is not real_value:
                yield f"{path}.{key}" if base in (object, type) else f"{path}[{_shown(key)}]", value, real_value


def _is_made_of(array: Any, output: object) -> bool:
    """Tell whether an array is `output.numpy()`, or a scalar has the bits of that."""
    if not isinstance(output, Tensor) or output.requires_grad or str(output.dtype) != f"torch.{array.dtype}":
        return False
    if type(array).__name__ == "ndarray":
        return bool(array.__array_interface__ == output.numpy().__array_interface__)
    return output.is_cpu and not output.dim() and bool(array.tobytes() == output.numpy().tobytes())


def _is_bookkeeping(key: object) -> bool:
    return type(key) is str and ((key.startswith("__") and key.endswith("__")) or key.startswith("_sym_"))


def _is_same_key(ours: object, theirs: object) -> bool:
    return ours is theirs or (type(ours) is type(theirs) is int and ours == theirs)


def _sorted_members(members: Entries) -> Entries:
    """Sort a set's members, since a copy iterates in another order. Those that cannot be sorted are only counted."""
    atoms = [member if type(member) in _ATOMS else NULL for _, member in members]
    atoms.sort(key=lambda atom: (type(atom).__name__, atom if type(atom) is int else repr(atom)))
    return list(enumerate(atoms))


def fields_of(cls: type) -> Iterator[str]:
    for base in cls.__mro__:
        yield from _C_FIELDS.get(base, ())
        if "__slots__" in vars(base):
            yield from (name for name, each in vars(base).items() if type(each) is types.MemberDescriptorType)


def _shown(value: object) -> str:
    if value is NULL:
        return "missing"
    is_huge = type(value) is int and value.bit_length() > LONGEST_INT_SHOWN
    return reprlib.repr(value) if type(value) in _ATOMS and not is_huge else f"a {type(value).__name__}"
