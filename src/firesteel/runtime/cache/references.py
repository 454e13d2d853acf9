"""The objects that generated code refers to by name, and how another process finds the same ones."""

from __future__ import annotations

import importlib
import sys
import types
import weakref
from typing import Any, NamedTuple

_IMMUTABLE_TYPE = 1 << 8  # bits of `type.__flags__`
_HEAP_TYPE = 1 << 9
DESCRIPTORS = (
    types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType,
    types.GetSetDescriptorType, types.MemberDescriptorType,
)  # fmt: skip

Path = tuple[str, ...]  # a module, then the names that lead from it


def is_immutable(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE


def import_path(obj: Any) -> Path | None:
    """Return the path under which `obj` itself is found, if there is one."""
    return next((path for path in _likely_paths(obj) if follow(path) is obj), None)


def _likely_paths(obj: Any) -> list[Path]:
    cls = type(obj)
    if issubclass(cls, types.ModuleType):
        return [(str(vars(obj).get("__name__")),)]
    if cls in DESCRIPTORS:
        return [(*path, obj.__name__) for path in _likely_paths(obj.__objclass__)]
    if issubclass(cls, (type, types.FunctionType, types.BuiltinFunctionType)) and type(obj.__module__) is str:
        return [(obj.__module__, *obj.__qualname__.split(".")), (obj.__module__, obj.__name__)]
    return []


def follow(path: Path) -> Any:
    """Return the object at `path`, or None. This runs none of the user's code, and imports only our own modules."""
    module, *names = path
    found: Any = sys.modules.get(module)
    if found is None and module.startswith("firesteel."):
        found = importlib.import_module(module)
    if module == "builtins" and names and names[0] not in vars(found):
        found, names = _hidden_builtins.get(names[0]), names[1:]
    for name in names:
        found = vars(found).get(name) if issubclass(type(found), (type, types.ModuleType)) else None
        found = found.__func__ if type(found) in (staticmethod, classmethod) else found
    return found


# Such as `function` and `dict_keys`, which say that they are in `builtins` and are not.
_hidden_builtins = {
    cls.__name__: cls for cls in type.__subclasses__(object) if is_immutable(cls) and cls.__module__ == "builtins"
}


class Reference(NamedTuple):
    """An object that a segment holds in the global `name`."""

    label: str  # the user's name for it
    name: str
    obj: Any
    path: Path | None
    weak: bool

    @classmethod
    def to(cls, obj: Any, label: str, name: str, *, pinned: bool) -> Reference:
        """A pinned object is one that a guard compares with. It is held weakly, unless it lasts or holds nothing."""
        path = import_path(obj)
        lasting = path is not None or type(obj) in (types.CodeType, types.BuiltinFunctionType)
        lasting = lasting or (issubclass(type(obj), type) and is_immutable(obj))
        return cls(label, name, obj, path, weak=pinned and not lasting and bool(type(obj).__weakrefoffset__))

    @property
    def binding(self) -> object:
        return weakref.ref(self.obj) if self.weak else self.obj
