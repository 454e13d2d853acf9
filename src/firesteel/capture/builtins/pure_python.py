"""The standard library writes some of its C functions in Python too. Those twins are traced in their place."""

from __future__ import annotations

import builtins
import functools
import importlib.util
import types
from typing import TYPE_CHECKING, Any

from firesteel.capture.interpreter.exits import RunInCPython, WillRaise
from firesteel.capture.interpreter.frames import Outcome
from firesteel.capture.interpreter.registry import Model, rule
from firesteel.capture.interpreter.values import Value

if TYPE_CHECKING:
    from firesteel.capture.interpreter.tracer import Tracer

ACCELERATORS = ("_bisect", "_heapq")
_TAKE_AN_ITEM = ("heappop", "heapreplace", "_heappop", "_heapreplace")


@functools.cache
def _without(accelerator: str) -> dict[str, Any]:
    """The globals of a fresh copy of a module, which has found its C part missing."""

    def import_others(name: str, *rest: Any) -> Any:
        if name == accelerator:
            raise ImportError(name)
        return __import__(name, *rest)

    spec: Any = importlib.util.find_spec(accelerator.removeprefix("_"))
    scope = {"__name__": spec.name, "__builtins__": {**vars(builtins), "__import__": import_others}}
    exec(spec.loader.get_code(spec.name), scope)
    return scope


@rule
def python_twin(target: Any) -> Model | None:
    if type(target) is not types.BuiltinFunctionType or target.__module__ not in ACCELERATORS:
        return None
    twin = _without(target.__module__).get(target.__name__)
    return twin and functools.partial(_call_twin, twin, target.__module__ == "_heapq")


def _call_twin(
    twin: Any, takes_a_heap: bool, tracer: Tracer, first: Value, /, *args: Value, **kwargs: Value
) -> Outcome:
    """The two differ in how they refuse arguments, so all but the usual ones are left to the real function."""
    cls = tracer.env.type_of(first)
    if takes_a_heap and (cls is not list or kwargs):
        raise RunInCPython
    if takes_a_heap and twin.__name__.startswith(_TAKE_AN_ITEM) and tracer.items(first).at(0) is None:
        raise WillRaise("an empty heap")
    return tracer.inline(twin, first, *args, **kwargs)
