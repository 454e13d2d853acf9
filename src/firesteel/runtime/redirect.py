"""Has a module's own methods, such as `generate`, reach its compiled `forward`.

They run with the real module as `self`, so nothing that they ask of it can differ from eager. For as long as one runs,
the module's `forward` is a redirect that leads to compiled code in that thread or task, and in no other.
"""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import AsyncGenerator, Callable, Generator
from contextvars import ContextVar
from typing import Any

COPIERS = ("__getstate__", "_replicate_for_data_parallel")  # each copies the module's `__dict__`
_NAMES = ("forward", *COPIERS)

_active: ContextVar[tuple[ForwardRedirect, Redirector] | None] = ContextVar("firesteel_redirect", default=None)


class ForwardRedirect:
    """Takes the place of `forward` in a module's `__dict__`."""

    __slots__ = ("__weakref__", "__wrapped__", "copiers", "displaced", "users")

    def __init__(self, module: Any) -> None:
        self.__wrapped__ = module.forward
        self.displaced = {name: vars(module)[name] for name in _NAMES if name in vars(module)}
        self.copiers = {name: _Copier(_copy_as_it_was, module, name, self.displaced) for name in COPIERS}
        self.users: list[None] = []  # a count that threads can share

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        active = _active.get()
        forward = active[1].compiled(self.__wrapped__) if active and active[0] is self else self.__wrapped__
        return forward(*args, **kwargs)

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

    __slots__ = ("_compile", "_compiled", "_redirect", "_module")

    def __init__(self, module: Any, compile: Callable[[Any], Any]) -> None:
        self._module = module
        self._compile = compile
        self._compiled: Any = None
        self._redirect: ForwardRedirect | None = None

    def compiled(self, forward: Any) -> Any:
        if (last := self._compiled) is None or last.__wrapped__ != forward:
            last = self._compiled = self._compile(forward)
        return last

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call with the redirect in place."""
        attributes = self._module.__dict__
        if type(redirect := attributes.get("forward")) is not ForwardRedirect:
            redirect = self._redirect
            is_plain = redirect is not None and not redirect.displaced and attributes.keys().isdisjoint(_NAMES)
            if redirect is None or not is_plain or redirect.__wrapped__ != self._module.forward:
                redirect = self._redirect = ForwardRedirect(self._module)
        token = _active.set((redirect, self))
        try:
            redirect.users.append(None)
            if attributes.get("forward") is not redirect:
                attributes.update(redirect.copiers, forward=redirect)
            return function(*args, **kwargs)
        finally:
            _active.reset(token)
            del redirect.users[-1:]
            if not redirect.users:
                _restore(attributes, redirect.displaced)

    def resumed(self, result: Any) -> Any:
        """Return a method's result. A generator or coroutine is wrapped, so that its body has the redirect too."""
        if (wrapper := _RESUMABLE.get(type(result))) is None:
            return result
        wrapped = wrapper(self.call, result)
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
