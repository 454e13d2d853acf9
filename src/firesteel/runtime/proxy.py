"""What `firesteel.compile` returns: the user's function or module in all but speed."""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
import types
import weakref
from collections.abc import AsyncGenerator, Callable, Generator
from contextvars import ContextVar
from typing import Any

from torch.autograd import profiler

from firesteel.errors import FiresteelError, drop_own_frames
from firesteel.guards.helpers import transient_dicts
from firesteel.runtime import dispatch
from firesteel.runtime.dispatch import Dispatcher
from firesteel.runtime.submodules import Plan, Submodules, call_whole, current_plan

Wrap = Callable[..., Any]  # of a model and its options, and perhaps its name and the module that it is a part of

_NEVER_CALL_FORWARD = ("torch.nn.modules.module", "torch.nn.modules.container")  # but for `__call__`
# CPython looks these up on the type, so the proxy's type must have those that the user's class has.
SPECIAL_METHODS = (
    "len", "iter", "next", "reversed", "contains", "getitem", "setitem", "delitem", "bool", "repr", "str", "dir",
    "add", "iadd", "mul", "rmul", "imul", "enter", "exit", "aenter", "aexit", "aiter", "anext",
)  # fmt: skip


class Compiled:
    """The base of compiled functions and modules. It holds the target, its dispatcher, and how to wrap a copy."""

    __slots__ = ("__weakref__", "_firesteel")
    _firesteel: tuple[Any, Dispatcher, Wrap]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        target, dispatcher, _ = parts_of(self)
        if dispatch.forces_eager:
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
        copied = copy.deepcopy(target, memo)
        return memo[id(self)] if id(self) in memo else wrap(copied, dispatcher.options)  # the target may hold us

    def __copy__(self) -> Any:
        target, dispatcher, wrap = parts_of(self)
        return wrap(copy.copy(target), dispatcher.options)


_PARTS: Any = vars(Compiled)["_firesteel"]
parts_of: Callable[[Compiled], tuple[Any, Dispatcher, Wrap]] = _PARTS.__get__


def _of_the_function(name: str) -> property:
    def read(wrapper: Compiled) -> Any:
        function = wrapper._firesteel[0]
        while type(function) is functools.partial:
            function = function.func
        return getattr(function, name)

    return property(read)


class CompiledFunction(Compiled):
    # With these, `inspect` takes it for a function, and tells a coroutine or generator function by its code.
    __code__, __defaults__, __kwdefaults__ = map(_of_the_function, ("__code__", "__defaults__", "__kwdefaults__"))

    def __init__(self, target: Any, dispatcher: Dispatcher, wrap: Wrap) -> None:
        self._firesteel = (target, dispatcher, wrap)
        functools.update_wrapper(self, target, updated=("__dict__",) if type(target) is types.FunctionType else ())
        if hasattr(self, "__code__"):
            vars(self).setdefault("__name__", self.__code__.co_name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and type(self._firesteel[0]) is types.FunctionType
        return types.MethodType(self, instance) if binds else self

    def __reduce_ex__(self, protocol: Any) -> Any:
        name = getattr(self, "__qualname__", "")
        home: Any = sys.modules.get(self.__module__)
        found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), home)
        return name if found is self else super().__reduce_ex__(protocol)  # as a decorator, it has taken the name

    def __repr__(self) -> str:
        return f"<compiled {self._firesteel[0]!r}>"


class CompiledModule(Compiled):
    """A proxy that shares the module's `__dict__` and reports its `__class__`."""

    __slots__ = ("_firesteel_redirector",)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__call__", "__reduce_ex__", "__deepcopy__", "__copy__"):
            return object.__getattribute__(self, name)
        module = parts_of(self)[0]
        if name == "_orig_mod":  # as scripts written for torch.compile call it
            return module
        value = getattr(module, name)
        if name == "forward":
            return _redirector_of(self).compiled(value.__wrapped__ if type(value) is ForwardRedirect else value)
        if type(value) is types.MethodType and value.__self__ is module:
            return types.MethodType(Method(value.__func__), self)
        return value

    def __setattr__(self, name: str, value: object) -> None:
        module = parts_of(self)[0]
        if name == "forward" and type(value) is types.MethodType and value.__self__ is self:
            function = value.__func__
            value = types.MethodType(function.__wrapped__ if type(function) is Method else function, module)
        setattr(module, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(parts_of(self)[0], name)


_REDIRECTOR: Any = vars(CompiledModule)["_firesteel_redirector"]
_redirector_of: Callable[[CompiledModule], Redirector] = _REDIRECTOR.__get__


class Method:
    """A function of a module's class, as the proxy binds it. It runs on the module itself; see `Redirector`."""

    __slots__ = ("__wrapped__",)

    def __init__(self, function: Any) -> None:
        self.__wrapped__ = function

    def __call__(self, proxy: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
        function, module = _function_of(self), parts_of(proxy)[0]
        if getattr(function, "__globals__", {}).get("__name__") in _NEVER_CALL_FORWARD:
            result = function(module, *args, **kwargs)
        else:
            redirector = _redirector_of(proxy)
            call = functools.partial(redirector.call, redirector.submodules.plan(function))
            result = _resumed(call, call(function, module, *args, **kwargs))
        return proxy if result is module else result

    def __getattribute__(self, name: str) -> Any:
        function = _function_of(self)
        return function if name == "__wrapped__" else getattr(function, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if type(other) is Method else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


_function_of: Callable[[Method], Any] = vars(Method)["__wrapped__"].__get__


class _ProxyType(type):
    """The metaclass that passes attributes and calls of `type(proxy)` on to the module's class."""

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return vars(cls)["_module_class"]()(*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        return getattr(vars(cls)["_module_class"](), name)

    def __setattr__(cls, name: str, value: object) -> None:
        setattr(vars(cls)["_module_class"](), name, value)

    def __delattr__(cls, name: str) -> None:
        delattr(vars(cls)["_module_class"](), name)


_proxy_types: weakref.WeakKeyDictionary[type, type] = weakref.WeakKeyDictionary()


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self, name)(*args)


def compiled_module(module: Any, dispatcher: Dispatcher, wrap: Wrap) -> Any:
    cls = type(module)
    if cls not in _proxy_types:
        names = [name for short in SPECIAL_METHODS if hasattr(cls, name := f"__{short}__")]
        namespace = {"__slots__": (), "_module_class": weakref.ref(cls), **{name: _forwarding(name) for name in names}}
        _proxy_types[cls] = _ProxyType(cls.__name__, (CompiledModule,), namespace)
    proxy: Any = object.__new__(_proxy_types[cls])
    _PARTS.__set__(proxy, (module, dispatcher, wrap))

    def compile_part(part: Any, path: str) -> Any:
        options = dataclasses.replace(dispatcher.options, fullgraph=False)  # which is a claim about `forward`
        return wrap(part, options, f"{dispatcher.name}.{path}", module)

    submodules = Submodules(module, compile_part, lambda each: issubclass(type(each), Compiled))
    _REDIRECTOR.__set__(proxy, Redirector(module, lambda forward: wrap(forward, dispatcher.options), submodules))
    return proxy


# A module's own methods, such as `generate`, run with the real module as `self`, so nothing that they ask of it can
# differ from eager. For as long as one runs, the module's `forward` is a redirect that leads to compiled code in that
# thread or task, and in no other. `submodules.py` does the same for its parts.

COPIERS = ("__getstate__", "_replicate_for_data_parallel")  # each copies the module's `__dict__`
_NAMES = ("forward", *COPIERS)

_active: ContextVar[tuple[ForwardRedirect, Redirector, Plan] | None] = ContextVar("firesteel_redirect", default=None)


class ForwardRedirect:
    """Takes the place of `forward` in a module's `__dict__`."""

    __slots__ = ("__weakref__", "__wrapped__", "copiers", "displaced", "users")

    def __init__(self, module: Any) -> None:
        self.__wrapped__ = module.forward
        self.displaced = {name: vars(module)[name] for name in _NAMES if name in vars(module)}
        self.copiers = {name: _Copier(_copy_as_it_was, module, name, self.displaced) for name in COPIERS}
        self.users: list[None] = []  # a count that threads can share

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (active := _active.get()) and active[0] is self and active[2].applies():
            return call_whole(active[1].compiled(self.__wrapped__), args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.__wrapped__.__class__

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([self.__wrapped__]),)


class _Copier(functools.partial[Any]):
    """Takes the place of a method that copies a module's `__dict__`, and leaves the redirect out of the copy."""


def _copy_as_it_was(module: Any, name: str, displaced: dict[str, Any]) -> Any:
    made = displaced[name]() if name in displaced else getattr(type(module), name)(module)
    if type(attributes := getattr(made, "__dict__", made)) is dict:
        _restore(attributes, displaced)
    return made


def _restore(attributes: dict[str, Any], displaced: dict[str, Any]) -> None:
    """Take a redirect out of a module's attributes. A `forward` that the program has assigned meanwhile stays."""
    for name in _NAMES:
        if type(attributes.get(name)) in (ForwardRedirect, _Copier):
            if name in displaced:
                attributes[name] = displaced[name]
            else:
                attributes.pop(name, None)


class Redirector:
    """Installs the redirect around calls of one module's methods, and keeps the compiled `forward` between them."""

    __slots__ = ("_compile", "_compiled", "_module", "_redirect", "submodules")

    def __init__(self, module: Any, compile: Callable[[Any], Any], submodules: Submodules) -> None:
        self.submodules = submodules
        self._module = module
        self._compile = compile
        self._compiled: Any = None
        self._redirect: ForwardRedirect | None = None

    def compiled(self, forward: Any) -> Any:
        if (last := self._compiled) is None or last.__wrapped__ != forward:
            last = self._compiled = self._compile(forward)
        return last

    def call(self, plan: Plan, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call with the redirects in place."""
        attributes = self._module.__dict__
        if type(redirect := attributes.get("forward")) is not ForwardRedirect:
            redirect = self._redirect
            is_plain = redirect is not None and not redirect.displaced and attributes.keys().isdisjoint(_NAMES)
            if redirect is None or not is_plain or redirect.__wrapped__ != self._module.forward:
                redirect = self._redirect = ForwardRedirect(self._module)
        token, plan_token = _active.set((redirect, self, plan)), current_plan.set(plan)
        try:
            redirect.users.append(None)
            if attributes.get("forward") is not redirect:
                transient_dicts.add(id(attributes))
                attributes.update(redirect.copiers, forward=redirect)
            self.submodules.install(plan)
            return function(*args, **kwargs)
        finally:
            _active.reset(token)
            current_plan.reset(plan_token)
            del redirect.users[-1:]
            if not redirect.users:
                _restore(attributes, redirect.displaced)
                transient_dicts.discard(id(attributes))
                self.submodules.remove()


def _resumed(call: Callable[..., Any], result: Any) -> Any:
    """Return a method's result. A generator or coroutine is wrapped, so that its body has the redirects too."""
    if (wrapper := _RESUMABLE.get(type(result))) is None:
        return result
    wrapped = wrapper(call, result)
    wrapped.__name__, wrapped.__qualname__ = result.__name__, result.__qualname__
    return wrapped


@types.coroutine
def _awaitable(call: Callable[..., Any], body: Any) -> Generator[Any, Any, Any]:
    return (yield from _generator(call, body))


def _generator(call: Callable[..., Any], body: Any) -> Generator[Any, Any, Any]:
    resume, given = body.send, None
    while True:
        try:
            item = call(resume, given)
        except StopIteration as end:
            return end.value
        try:
            resume, given = body.send, (yield item)
        except BaseException as error:
            resume, given = body.throw, error


async def _coroutine(call: Callable[..., Any], body: Any) -> Any:
    return await _awaitable(call, body)


async def _async_generator(call: Callable[..., Any], body: Any) -> AsyncGenerator[Any, Any]:
    resume, given = body.asend, None
    while True:
        try:
            item = await _awaitable(call, resume(given))
        except StopAsyncIteration:
            return
        try:
            resume, given = body.asend, (yield item)
        except BaseException as error:
            resume, given = body.athrow, error


_RESUMABLE: dict[type, Callable[..., Any]] = {
    types.GeneratorType: _generator,
    types.CoroutineType: _coroutine,
    types.AsyncGeneratorType: _async_generator,
}
