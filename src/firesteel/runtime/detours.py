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

Compile = Callable[[Any], Callable[..., Any]]
_taken: ContextVar[tuple[Detour, Compile] | None] = ContextVar("firesteel_detour", default=None)


class Detour:
    """Stands in a module's `__dict__` for its `forward`."""

    __slots__ = ("__weakref__", "__wrapped__", "displaced", "users")

    def __init__(self, module: Any) -> None:
        self.__wrapped__ = module.forward
        self.displaced = {name: vars(module)[name] for name in ("forward", *COPIERS) if name in vars(module)}
        self.users: list[None] = []  # a count that threads can share

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        taken = _taken.get()
        forward = taken[1](self.__wrapped__) if taken and taken[0] is self else self.__wrapped__
        return forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([self.__wrapped__]),)

    def add_to(self, module: Any) -> None:
        copiers = {name: functools.partial(_copy_without, self, getattr(module, name)) for name in COPIERS}
        vars(module).update(copiers, forward=self)

    def remove_from(self, attributes: dict[str, Any]) -> None:
        """A `forward` that the program has assigned meanwhile stays."""
        for name in ("forward", *COPIERS):
            found = attributes.get(name)
            if found is self or (type(found) is functools.partial and found.func is _copy_without):
                if name in self.displaced:
                    attributes[name] = self.displaced[name]
                else:
                    attributes.pop(name, None)


def _copy_without(detour: Detour, copier: Callable[[], Any]) -> Any:
    made = copier()
    if type(attributes := getattr(made, "__dict__", made)) is dict and type(detour) is Detour:
        detour.remove_from(attributes)
    return made


def call_with_detour(module: Any, compile: Compile, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    attributes = vars(module)
    if type(detour := attributes.get("forward")) is not Detour:
        detour = Detour(module)
    token = _taken.set((detour, compile))
    try:
        detour.users.append(None)
        if attributes.get("forward") is not detour:
            detour.add_to(module)
        return function(*args, **kwargs)
    finally:
        _taken.reset(token)
        del detour.users[-1:]
        if not detour.users:
            detour.remove_from(attributes)


def resumed_with(call: Callable[..., Any], result: Any) -> Any:
    """The result of a method. If its body has yet to run, each stretch of that goes through `call` too."""
    wrapper = _RESUMABLE.get(type(result))
    return result if wrapper is None else wrapper(call, result)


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
