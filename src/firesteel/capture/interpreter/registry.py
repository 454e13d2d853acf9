"""The registry of models, which say what a callable does without running it. An unregistered call is a break."""

import types
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

from firesteel.capture.interpreter.exits import SideExit
from firesteel.capture.interpreter.frames import Outcome

# A model takes the tracer and the call's arguments as Values. It may return a Frame (from `tracer.call`)
# as its last act, and a break inside that frame then costs no more than any other.
Model = Callable[..., Outcome]
ModelRule = Callable[[Any], Model | None]
F = TypeVar("F")

_by_identity: dict[int, tuple[object, Model]] = {}
_by_name: dict[str, Model] = {}
_rules: list[ModelRule] = []
GETTERS: dict[type, Model] = {}
SETTERS: dict[type, Model] = {}


def models(*callables: object) -> Callable[[F], F]:
    """Register `model(tracer, *args, **kwargs)`. A string names a Python function that may not be imported yet."""

    def register(model: Any) -> Any:
        for target in callables:
            if isinstance(target, str):
                _by_name[target] = model
            else:
                _by_identity[id(target)] = (target, model)
        return model

    return register


def models_each(*callables: object) -> Callable[[F], F]:
    """Register `model(callable, tracer, *args, **kwargs)`, for a model that needs to know which one was called."""

    def register(model: Any) -> Any:
        for target in callables:
            models(target)(partial(model, target))
        return model

    return register


def exits_with(side_exit: type[SideExit], *args: str) -> Model:
    """Make a model that takes a side exit, whatever it is called with."""

    def model(tracer: object, /, *operands: object, **keywords: object) -> NoReturn:
        raise side_exit(*args)

    return model


def polyfills(*callables: object) -> Callable[[F], F]:
    """Register a polyfill: a plain Python function to be traced in place of these callables."""

    def register(replacement: Any) -> Any:
        models(*callables)(lambda tracer, /, *args, **kwargs: tracer.inline(replacement, *args, **kwargs))
        return replacement

    return register


def rule(find: ModelRule) -> ModelRule:
    """Register a function that returns the model for a whole family of callables, and None for others."""
    _rules.append(find)
    return find


def _by_class(table: dict[type, Any]) -> Callable[..., Callable[[F], F]]:
    def decorator(*classes: type) -> Callable[[F], F]:
        def register(function: F) -> F:
            table.update(dict.fromkeys(classes, function))
            return function

        return register

    return decorator


gets = _by_class(GETTERS)  # getter(tracer, obj, name), for the C-level attributes that a class defines
sets = _by_class(SETTERS)  # setter(tracer, obj, name, value), likewise; ABSENT deletes


def find_model(target: object) -> Model | None:
    if entry := _by_identity.get(id(target)):
        return entry[1]
    if type(target) is types.FunctionType:
        name = f"{target.__globals__.get('__name__')}.{target.__code__.co_qualname}"
        if name in _by_name:
            return _by_name[name]
    return next(filter(None, (find(target) for find in _rules)), None)
