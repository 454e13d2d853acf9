"""The objects that generated code refers to by name, and how another process finds the same ones.

A name alone never identifies one. Its fingerprint covers all that the tracer takes for granted once it has pinned the
object. What it reads beyond that, such as a class's attributes or a function's defaults, has guards of its own.
"""

import enum
import functools
import hashlib
import importlib
import os
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from firesteel.torch_api.operators import OWN_NAMESPACES, composite_kernel, overloads_of, python_kernel, schema_of

_IMMUTABLE_TYPE = 1 << 8  # bits of `type.__flags__`
_HEAP_TYPE = 1 << 9
_VALID_VERSION_TAG = 1 << 19  # it comes and goes with CPython's caches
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
    def to(cls, obj: Any, label: str, name: str, *, pinned: bool) -> Self:
        """A pinned object is one that a guard compares with. It is held weakly, unless it lasts or holds nothing."""
        path = import_path(obj)
        is_builtin_class = issubclass(type(obj), type) and is_immutable(obj)
        lasting = path is not None or type(obj) in (types.CodeType, types.BuiltinFunctionType) or is_builtin_class
        return cls(label, name, obj, path, weak=pinned and not lasting and bool(type(obj).__weakrefoffset__))

    @property
    def binding(self) -> object:
        return weakref.ref(self.obj) if self.weak else self.obj


def digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


def fingerprint(obj: Any) -> str | None:
    """Return None for an object that nothing short of its address identifies."""
    describe = next((describe for kinds, describe in _KINDS if issubclass(type(obj), kinds)), _other)
    parts = describe(obj)
    return digest(type(obj).__name__, *parts) if parts else None


def _code(code: types.CodeType) -> tuple[Any, ...]:
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_qualname, code.co_names, code.co_varnames, code.co_cellvars, code.co_freevars
    place = os.path.basename(code.co_filename), code.co_firstlineno, code.co_linetable.hex()
    return code.co_code.hex(), code.co_exceptiontable.hex(), _constant(code.co_consts), signature, names, place


def _constant(value: Any) -> Any:
    if type(value) is tuple:
        return [_constant(item) for item in value]
    if type(value) is frozenset:  # whose order differs from process to process
        return sorted(map(ascii, value)), "set"
    return fingerprint(value) if type(value) is types.CodeType else (value,)


def _release(module: object) -> object:
    """Identify code that is not Python by the version of its package."""
    package = sys.modules.get(str(module).partition(".")[0])
    return module, package and str(vars(package).get("__version__"))


def _class(cls: type) -> tuple[Any, ...]:
    layout = cls.__flags__ & ~_VALID_VERSION_TAG, cls.__basicsize__, cls.__dictoffset__
    members = [name for name, found in vars(cls).items() if type(found) is types.MemberDescriptorType]
    home = _release(cls.__module__) if is_immutable(cls) else cls.__module__
    return home, cls.__name__, [base.__qualname__ for base in cls.__mro__], layout, members


def _function(function: types.FunctionType) -> tuple[Any, ...]:
    """A function's attributes include the marks that `disable` and its kin leave."""
    return function.__module__, function.__name__, _code(function.__code__), sorted(map(str, vars(function)))


def _built_in(function: types.BuiltinFunctionType) -> tuple[Any, ...] | None:
    owner = function.__self__
    if isinstance(owner, type):
        return function.__name__, _class(owner)
    is_pybind = type(owner).__module__.startswith("pybind11") or type(owner).__name__ == "PyCapsule"  # older releases
    is_free = owner is None or isinstance(owner, types.ModuleType) or is_pybind
    return (function.__qualname__, _release(function.__module__)) if is_free else None


def _other(obj: Any) -> tuple[Any, ...] | None:
    cls = type(obj)
    if cls is object:  # a sentinel
        return ("",)
    if cls.__module__ == "numpy" and cls.__name__ in ("ufunc", "_ArrayFunctionDispatcher"):
        return obj.__name__, _release("numpy")
    if cls is functools._lru_cache_wrapper and type(function := vars(obj).get("__wrapped__")) is types.FunctionType:
        return _function(function)
    if cls.__module__ == "torch._ops" and cls.__name__ in ("OpOverload", "OpOverloadPacket"):
        if str(obj).partition(".")[0] in (*OWN_NAMESPACES, "quantized"):
            return (str(obj),)
        overloads = overloads_of(obj)  # what the Python of these reads has guards of its own, if it is in a graph
        kernels = [composite_kernel(each) or python_kernel(each) for each in overloads]
        if all(type(kernel) is types.FunctionType for kernel in kernels):
            return *map(schema_of, overloads), *(_code(kernel.__code__) for kernel in kernels)
    return None


_KINDS: list[tuple[Any, Callable[[Any], tuple[Any, ...] | None]]] = [
    (types.CodeType, _code),
    (type, _class),
    (types.FunctionType, _function),
    (types.BuiltinFunctionType, _built_in),
    (DESCRIPTORS, lambda descriptor: (descriptor.__name__, _class(descriptor.__objclass__))),
    (types.ModuleType, lambda module: (vars(module).get("__name__"),)),
    (enum.Enum, lambda member: (_class(type(member)), member._name_, repr(member._value_))),
]
