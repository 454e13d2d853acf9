"""Has a module's own methods, such as `generate`, reach its compiled `forward`.

They run with the real module as `self`, so nothing that they ask of it can differ from eager. For as long as one runs,
the module's `forward` is a detour, which leads to compiled code in that thread or task, and in no other.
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

_taken: ContextVar[tuple[ForwardRedirect, Redirector] | None] = ContextVar("firesteel_detour", default=None)


class ForwardRedirect:
    """Stands in a module's `__dict__` for its `forward`."""

    __slots__ = ("__weakref__", "__wrapped__", "copiers", "displaced", "users")

    def __init__(self, module: Any) -> None:
        self.__wrapped__ = module.forward
        self.displaced = {name: vars(module)[name] for name in _NAMES if name in vars(module)}
        self.copiers = {name: _Copier(_copy_as_it_was, module, name, self.displaced) for name in COPIERS}
        self.users: list[None] = []  # a count that threads can share

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        taken = _taken.get()
        forward = taken[1].compiled(self.__wrapped__) if taken and taken[0] is self else self.__wrapped__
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
    """Stands in a module's `__dict__` for a method that copies that, and leaves the detour out of the copy."""


def _copy_as_it_was(module: Any, name: str, displaced: dict[str, Any]) -> Any:
    made = displaced[name]() if name in displaced else getattr(type(module), name)(module)
    if type(attributes := getattr(made, "__dict__", made)) is dict:
        _restore(attributes, displaced)
    return made


def _restore(attributes: dict[str, Any], displaced: dict[str, Any]) -> None:
    """Take a detour out of a module's attributes. A `forward` that the program has assigned meanwhile stays."""
    for name in _NAMES:
        if type(attributes.get(name)) in (ForwardRedirect, _Copier):
            if name in displaced:
                attributes[name] = displaced[name]
            else:
                attributes.pop(name, None)


class Redirector:
    """Leads from a module's methods to its compiled `forward`. What one call has made is kept for the next."""

    __slots__ = ("_compile", "_compiled", "_detour", "_module")

    def __init__(self, module: Any, compile: Callable[[Any], Any]) -> None:
        self._module, self._compile = module, compile
        self._compiled: Any = None
        self._detour: ForwardRedirect | None = None

    def compiled(self, forward: Any) -> Any:
        if (last := self._compiled) is None or last.__wrapped__ != forward:
            last = self._compiled = self._compile(forward)
        return last

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call with the detour in place."""
        attributes = self._module.__dict__
        if type(detour := attributes.get("forward")) is not ForwardRedirect:
            detour = self._detour
            is_plain = detour is not None and not detour.displaced and attributes.keys().isdisjoint(_NAMES)
            if detour is None or not is_plain or detour.__wrapped__ != self._module.forward:
                detour = self._detour = ForwardRedirect(self._module)
        token = _taken.set((detour, self))
        try:
            detour.users.append(None)
            if attributes.get("forward") is not detour:
                attributes.update(detour.copiers, forward=detour)
            return function(*args, **kwargs)
        finally:
            _taken.reset(token)
            del detour.users[-1:]
            if not detour.users:
                _restore(attributes, detour.displaced)

    def resumed(self, result: Any) -> Any:
        """Give the result of a method. If its body has yet to run, each stretch of that has the detour too."""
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
