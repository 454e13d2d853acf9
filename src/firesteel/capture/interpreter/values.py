"""The tracer's abstract values. They are classified by what is known of them, not by Python type."""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch

from firesteel.guards.sources import LITERAL_TYPES, Source
from firesteel.runtime.polyfills.operations import EXHAUSTED, NULL


class Contents:
    """The mutable contents of a container, or the position of an iterator over one."""

    def held(self) -> list[Value]:
        """Return the values that a virtual object with this storage keeps alive."""
        return []


class Value:
    """`content` holds a container's items or an iterator's position; `fields` holds slots and C-level attributes."""

    __slots__ = ("content", "fields")
    content: tuple[Value, ...] | Contents | None
    fields: dict[str, Value]


class Concrete(Value):
    """A real object, which exists before the segment runs."""

    __slots__ = ("obj",)
    obj: Any


class Const(Concrete):
    """A real object that is the same in every call: a literal, or something that guards have pinned."""

    __slots__ = ()
    __match_args__ = ("obj",)

    def __init__(self, obj: Any) -> None:
        self.obj, self.content = obj, None

    def __repr__(self) -> str:
        return f"Const({self.obj!r})"


class Known(Concrete):
    """A real object, and the source that reached it.

    Nothing is assumed of it until the Environment is asked, so a value that is only handed on needs no guard.
    """

    __slots__ = ("source", "typed")
    __match_args__ = ("obj", "source")

    def __init__(self, obj: Any, source: Source, *, typed: bool = False) -> None:
        self.obj, self.source, self.content, self.fields = obj, source, None, {}
        self.typed = typed  # its type is guarded, or follows from its source

    def __repr__(self) -> str:
        return f"Known({self.source})"


class Virtual(Value):
    """An object made while tracing. It becomes a real one only if it outlives the segment."""

    __slots__ = ("cls",)
    __match_args__ = ("cls",)

    def __init__(self, cls: type, content: tuple[Value, ...] | Contents | None = None, /, **fields: Value) -> None:
        self.cls, self.content, self.fields = cls, content, fields

    def __repr__(self) -> str:
        return f"Virtual({self.cls.__qualname__})"


class Symbolic(Value):
    """A tensor or a number that the graph computes. `example` is its fake tensor or symbolic scalar."""

    __slots__ = ("cls", "example", "node")
    __match_args__ = ("cls",)

    def __init__(self, cls: type, example: Any, node: Any) -> None:
        self.cls, self.example, self.node, self.content, self.fields = cls, example, node, None, {}

    def __repr__(self) -> str:
        return f"Symbolic({self.cls.__qualname__}, {self.node})"


class DeferredClass:
    """The class of a class whose definition is skipped. It can only be dropped: any use has CPython define it."""


NONE, ABSENT, DONE, NOT_IMPLEMENTED = Const(None), Const(NULL), Const(EXHAUSTED), Const(NotImplemented)

_PLAIN = frozenset({*LITERAL_TYPES, re.Pattern, re.Match, types.UnionType})


def is_plain(cls: type) -> bool:
    """Whether instances are immutable, hold no other object of interest and have only pure methods."""
    if cls in _PLAIN or cls.__module__ != "numpy":
        return cls in _PLAIN
    numpy = sys.modules["numpy"]
    return issubclass(cls, (numpy.number, numpy.bool_))


def is_copied(obj: object) -> bool:
    """Whether generated code makes its own copy of a constant, which `is` can tell from the program's."""
    if type(obj) is int:
        return not -5 <= obj <= 256  # CPython's small integers
    if type(obj) is str:  # CPython interns those that look like names
        return not re.fullmatch(r"\w*", obj, re.ASCII) or sys.intern("".join(list(obj))) is not obj
    if type(obj) is tuple:
        return bool(obj)
    return type(obj) in (float, complex, bytes, range, slice, frozenset, torch.device, torch.Size)


def is_ours(cls: type) -> bool:
    return str(cls.__module__).startswith("firesteel.")


def shown_type(cls: type) -> type:
    """Return the type that the program is to see, where a class of ours represents a built-in one."""
    shown: type = vars(cls).get("real_type", cls) if is_ours(cls) else cls
    return shown


def new_tuple(items: Iterable[Value], cls: type = tuple) -> Virtual:
    return Virtual(cls, tuple(items))


def is_const(value: object, obj: object) -> bool:
    return type(value) is Const and value.obj is obj


def parts(value: Virtual) -> list[Value]:
    """Return the values that a virtual object refers to directly."""
    content = value.content or ()
    return [*value.fields.values(), *(content if isinstance(content, tuple) else content.held())]


def held_by(roots: Iterable[Value]) -> list[Value]:
    """Return the roots, and all that the virtual objects among them lead to."""
    pending, found = list(roots), dict[Value, None]()
    while pending:
        if (value := pending.pop()) not in found:
            found[value] = None
            pending += parts(value) if type(value) is Virtual else ()
    return list(found)


def reachable(roots: Iterable[Value]) -> list[Virtual]:
    return [value for value in held_by(roots) if type(value) is Virtual]
