"""The objects that generated code refers to by name: classes, code and built-in functions."""

from __future__ import annotations

import sys
import types
import weakref
from typing import Any, NamedTuple

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_immutable(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE


def import_path(obj: Any) -> tuple[str, str] | None:
    """The module and qualified name under which `obj` itself is found, if there are any."""
    if isinstance(obj, types.ModuleType):
        return (obj.__name__, "") if sys.modules.get(obj.__name__) is obj else None
    if not isinstance(obj, (type, types.FunctionType, types.BuiltinFunctionType)):
        return None
    module, name = obj.__module__, obj.__qualname__
    found: Any = sys.modules.get(module) if type(module) is str else None
    for part in name.split("."):
        found = vars(found).get(part) if isinstance(found, (type, types.ModuleType)) else None
    return (module, name) if found is obj else None


class Reference(NamedTuple):
    name: str
    obj: Any
    pinned: bool  # a guard compares something outside with it
    weak: bool

    @classmethod
    def to(cls, obj: object, name: str, *, pinned: bool) -> Reference:
        """Weak, unless the object lives as long as its module anyway, or holds nothing of the user's."""
        lasting = isinstance(obj, (types.CodeType, types.BuiltinFunctionType)) or import_path(obj) is not None
        lasting = lasting or (isinstance(obj, type) and is_immutable(obj))
        return cls(name, obj, pinned, weak=pinned and not lasting and bool(type(obj).__weakrefoffset__))

    @property
    def expression(self) -> str:
        return f"{self.name}()" if self.weak else self.name

    @property
    def binding(self) -> object:
        return weakref.ref(self.obj) if self.weak else self.obj
