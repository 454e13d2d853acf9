"""What `firesteel.compile` returns: the user's function or module in all but speed."""

from __future__ import annotations

import copy
import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch.autograd import profiler

from firesteel.errors import FiresteelError, drop_own_frames
from firesteel.options import Options
from firesteel.runtime import stance
from firesteel.runtime.dispatch import Dispatcher

Wrap = Callable[[Any, Options], Any]

# CPython looks these up on the type, so the proxy's type must have those that the user's class has.
SPECIAL_METHODS = (
    "len", "iter", "next", "reversed", "contains", "getitem", "setitem", "delitem", "bool", "repr", "str", "dir",
    "add", "iadd", "mul", "rmul", "imul", "enter", "exit",
)  # fmt: skip


class Compiled:
    """`wrap` makes another such wrapper, for a copy of the target."""

    __slots__ = ("__weakref__", "_firesteel")
    _firesteel: tuple[Any, Dispatcher, Wrap]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        target, dispatcher, _ = parts_of(self)
        if stance.forces_eager:
            return target(*args, **kwargs)
        try:
            if profiler._is_profiler_enabled:
                with profiler.record_function(f"firesteel: {dispatcher.name}"):
                    return dispatcher.call(target, args, kwargs)
            return dispatcher.call(target, args, kwargs)
        except FiresteelError as error:
            drop_own_frames(error)
            raise

    def __reduce_ex__(self, protocol: Any) -> Any:
        target, dispatcher, wrap = parts_of(self)
        return wrap, (target, dispatcher.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        target, dispatcher, wrap = parts_of(self)
        twin = copy.deepcopy(target, memo)
        return memo[id(self)] if id(self) in memo else wrap(twin, dispatcher.options)  # the target may hold us

    def __copy__(self) -> Any:
        target, dispatcher, wrap = parts_of(self)
        return wrap(copy.copy(target), dispatcher.options)


_PARTS: Any = vars(Compiled)["_firesteel"]
parts_of: Callable[[Compiled], tuple[Any, Dispatcher, Wrap]] = _PARTS.__get__


class CompiledFunction(Compiled):
    def __init__(self, target: Any, dispatcher: Dispatcher, wrap: Wrap) -> None:
        self._firesteel = (target, dispatcher, wrap)
        functools.update_wrapper(self, target, updated=("__dict__",) if type(target) is types.FunctionType else ())

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and type(self._firesteel[0]) is types.FunctionType
        return types.MethodType(self, instance) if binds else self

    def __reduce_ex__(self, protocol: Any) -> Any:
        name = getattr(self, "__qualname__", "")
        found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), _home(self))
        return name if found is self else super().__reduce_ex__(protocol)  # as a decorator, it has taken the name

    def __repr__(self) -> str:
        return f"<compiled {self._firesteel[0]!r}>"


def _home(function: object) -> Any:
    return sys.modules.get(function.__module__)


class CompiledModule(Compiled):
    """A proxy that shares the module's `__dict__` and reports its `__class__`.

    The module's methods run with the proxy as `self`, which is how `generate` reaches the compiled `forward`.
    """

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name in ("__call__", "__reduce_ex__", "__deepcopy__", "__copy__"):
            return object.__getattribute__(self, name)
        module, dispatcher, wrap = parts_of(self)
        if name == "_orig_mod":  # as scripts written for torch.compile call it
            return module
        value = getattr(module, name)
        if name == "forward":
            return wrap(value, dispatcher.options)
        if type(value) is types.MethodType and value.__self__ is module:
            return types.MethodType(value.__func__, self)
        return value

    def __setattr__(self, name: str, value: object) -> None:
        module = parts_of(self)[0]
        if name == "forward" and type(value) is types.MethodType and value.__self__ is self:
            value = types.MethodType(value.__func__, module)
        setattr(module, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(parts_of(self)[0], name)


class _ProxyType(type):
    """Serves `type(self).attribute` and `type(self)(...)` in the user's methods."""

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return vars(cls)["_stands_for"]()(*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        return getattr(vars(cls)["_stands_for"](), name)


_proxy_types: weakref.WeakKeyDictionary[type, type] = weakref.WeakKeyDictionary()


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self, name)(*args)


def compiled_module(module: Any, dispatcher: Dispatcher, wrap: Wrap) -> Any:
    cls = type(module)
    if cls not in _proxy_types:
        names = [name for short in SPECIAL_METHODS if hasattr(cls, name := f"__{short}__")]
        namespace = {"__slots__": (), "_stands_for": weakref.ref(cls), **{name: _forwarding(name) for name in names}}
        _proxy_types[cls] = _ProxyType(cls.__name__, (CompiledModule,), namespace)
    proxy: Any = object.__new__(_proxy_types[cls])
    _PARTS.__set__(proxy, (module, dispatcher, wrap))
    return proxy
