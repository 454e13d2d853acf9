"""Remembers the objects that a call was given, so that it can be traced after the program has changed them.

Objects that are still as they were are traced themselves, and so keep their identity. Modules, functions and classes
are not looked into: they are traced as they are by then, and guards decide whether that suits a call.
"""

from __future__ import annotations

import copy
import enum
import gc
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel.compare.reruns import detached_copies
from firesteel.guards.helpers import read_field, write_field
from firesteel.runtime.cpu.binding import has_memory
from firesteel.runtime.polyfills.stdlib import advanced
from firesteel.support.interrupts import suppress, synchronous
from firesteel.torch_api.autograd import is_ordinary
from firesteel.verify.heap import Entries, fields_of, kind_of

MOST_OBJECTS = 4096  # and items in one. The others are traced as they are by then
_IMMUTABLE_TYPE = 1 << 8  # as the classes of C code are
_BASES = (object, tuple, list, dict, set, OrderedDict, deque, types.SimpleNamespace, types.CellType)
_OPAQUE = (torch.nn.Module, enum.Enum)
_ATOMS = (type(None), bool, int, float, str, torch.dtype)
_SEQUENCE_ITERATORS = {type(each) for sample in ((0,), [0], range(0), "") for each in (iter(sample), reversed(sample))}
_VIEWS = [getattr(base, name) for base in (dict, OrderedDict) for name in ("keys", "values", "items")]
_MAPPING_ITERATORS = {type(iter(view(OrderedDict()))) for view in _VIEWS}


class _Layout(NamedTuple):
    sizes: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class _State(NamedTuple):
    entries: Entries  # of a container
    fields: Entries  # slots, and `__dict__`

    def children(self) -> list[Any]:
        return [value for _, value in (*self.entries, *self.fields)]

    def parts(self) -> list[Any]:
        """Return what tells two states apart."""
        keys = [key if type(key) is int else id(key) for key, _ in self.entries]
        return [*keys, *map(id, self.children())]


class SavedHeap:
    """Make and read it with tensor subclasses and function modes switched off. No code of the user's runs."""

    def __init__(self, root: object) -> None:
        self._root = root
        self._states: dict[int, tuple[Any, _State]] = {}
        self._tensors: dict[int, tuple[Tensor, _Layout]] = {}
        self._iterators: dict[int, Iterator[Any]] = {}  # a twin of each, which nobody advances
        self._holders: defaultdict[int, list[int]] = defaultdict(list)
        self.copies: dict[int, Tensor] = {}  # of the tensors, once `copy_tensors` has made them
        self.has_lent_memory = False  # which the caller may free once the call is over
        outline: list[Hashable] = []
        pending, seen = deque([root]), {id(root)}
        while pending and len(outline) < MOST_OBJECTS:
            outline.append(self._save(obj := pending.popleft()))
            for child in self._states[id(obj)][1].children() if id(obj) in self._states else ():
                self._holders[id(child)].append(id(obj))
                if id(child) not in seen or type(child) in _ATOMS:
                    seen.add(id(child))
                    pending.append(child)
        self.signature = hash(tuple(outline))  # calls that share it are likely to share a variant

    def _save(self, obj: Any) -> Hashable:
        cls = type(obj)
        if cls in _ATOMS:
            return id(cls), obj
        if issubclass(cls, Tensor):
            if is_ordinary(obj) and obj.layout == torch.strided and not obj.is_nested and has_memory(obj):
                self._tensors[id(obj)] = obj, (layout := _layout_of(obj))
                return layout
        elif _is_lent_array(obj):
            self.has_lent_memory = True
        elif (twin := _twin_of(obj)) is not None:
            self._iterators[id(obj)] = twin
        elif _base_of(cls) is not None and (state := _state_of(obj)) is not None:
            self._states[id(obj)] = obj, state
            return id(cls), *(key for key, _ in state.entries if type(key) is str)
        return id(cls)

    def _copied(self) -> dict[int, Tensor]:
        tensors = {key: tensor for key, (tensor, _) in self._tensors.items() if tensor.is_cpu}
        return {key: tensor for key, tensor in tensors.items() if not isinstance(tensor, torch.nn.Parameter)}

    def tensor_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._copied().values())

    def copy_tensors(self) -> None:
        """The program may refill or resize its tensors once the call is over, so a check reads copies."""
        tensors = self._copied()
        self.copies = dict(zip(tensors, detached_copies(list(tensors.values()))))

    def restored(self) -> Any:
        """Return the root as it was. What has changed since is made anew, and so is all that holds such an object."""
        made: dict[int, Any] = dict(self._iterators)
        for key, (tensor, layout) in self._tensors.items():
            if key in self.copies and _layout_of(tensor) != layout:
                made[key] = self.copies[key].requires_grad_(layout.requires_grad)
                vars(made[key]).update(vars(tensor))
        changed = [key for key, (obj, state) in self._states.items() if _has_changed(obj, state)]
        stale = self._with_holders([*made, *changed]) - made.keys()

        def remade(obj: Any) -> Any:
            if id(obj) in stale and id(obj) not in made:
                cls, state = type(obj), self._states[id(obj)][1]
                items = [remade(item) for _, item in state.entries] if issubclass(cls, tuple) else []
                made.setdefault(id(obj), _blank(obj, items))
            return made.get(id(obj), obj)

        for obj, state in map(self._states.__getitem__, stale):
            if (kind := kind_of(obj)) is not None:
                kind.fill(remade(obj), [(key, remade(value)) for key, value in state.entries])
        for obj, state in map(self._states.__getitem__, stale):
            for name, value in state.fields:
                if name == "__dict__":
                    read_field(remade(obj), name).update(remade(value))
                else:
                    write_field(remade(obj), name, remade(value))
        return remade(self._root)

    def _with_holders(self, keys: list[int]) -> set[int]:
        found: set[int] = set()
        while keys:
            if (key := keys.pop()) not in found:
                found.add(key)
                keys += self._holders[key]
        return found


def _layout_of(tensor: Tensor) -> _Layout:
    return _Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad)


def _is_lent_array(obj: Any) -> bool:
    """Tell whether this is a NumPy array over memory that NumPy does not own, such as a device driver's buffer."""
    if (numpy := sys.modules.get("numpy")) is None or type(obj) is not numpy.ndarray:
        return False
    while type(obj.base) is numpy.ndarray:
        obj = obj.base
    return not obj.flags.owndata


def _base_of(cls: type) -> Any:
    """Return the built-in class that an instance is made by, or None if no second instance may be made."""
    if issubclass(cls, _OPAQUE) or any("__del__" in vars(each) for each in cls.__mro__):
        return None
    base = next(each for each in cls.__mro__ if each.__flags__ & _IMMUTABLE_TYPE or _has_own_allocator(each))
    return base if base in _BASES and cls is not object else None


def _has_own_allocator(cls: type) -> bool:
    return type(vars(cls).get("__new__")) is types.BuiltinFunctionType


def _state_of(obj: Any) -> _State | None:
    cls, kind = type(obj), kind_of(obj)
    base: Any = tuple if issubclass(cls, tuple) else kind and kind.base
    if base and base.__len__(obj) > MOST_OBJECTS:
        return None
    try:
        entries = kind.entries(obj) if kind else list(enumerate(tuple.__iter__(obj))) if base else []
    except synchronous(RuntimeError, KeyError):  # another thread is changing it
        return None
    names = [*fields_of(cls), *["__dict__"] * bool(cls.__dictoffset__)]
    return _State(entries, [(name, read_field(obj, name)) for name in names])


def _has_changed(obj: object, state: _State) -> bool:
    return (now := _state_of(obj)) is None or now.parts() != state.parts()


def _blank(obj: Any, items: list[Any]) -> Any:
    cls = type(obj)
    made = (base := _base_of(cls)).__new__(cls, *[items] * (base is tuple))
    if base is deque:
        deque.__init__(made, (), read_field(obj, "maxlen"))
    return made


def _twin_of(iterator: Any) -> Iterator[Any] | None:
    """Return a second iterator that stands where a built-in one does, as in a loop that resumes after a break."""
    cls = type(iterator)
    if cls in _SEQUENCE_ITERATORS and cls is not reversed:  # which would call the user's `__len__`
        twin: Iterator[Any] = copy.copy(iterator)
        return twin if type(twin) is cls else None
    if cls not in _MAPPING_ITERATORS:
        return None
    mapping = next((each for each in gc.get_referents(iterator) if issubclass(type(each), dict)), None)
    if mapping is None or dict.__len__(mapping) > MOST_OBJECTS:
        return None
    with suppress(RuntimeError):  # the dict has changed under it
        left = _flat(iterator)
        for view in (each for each in _VIEWS if issubclass(type(mapping), each.__objclass__)):
            twin = advanced(iter(view(mapping)), dict.__len__(mapping) - len(iterator.__reduce__()[1][0]))
            if type(twin) is cls and _flat(twin) == left:
                return twin
    return None


def _flat(iterator: Any) -> list[Any]:
    """Identify what an iterator over a dict has left."""
    return [tuple(map(id, item)) if type(item) is tuple else id(item) for item in iterator.__reduce__()[1][0]]
