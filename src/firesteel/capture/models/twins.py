"""The standard library writes some of its C functions in Python too. Those twins are traced in their place."""

from __future__ import annotations

import builtins
import functools
import importlib.util
import types
from typing import Any

from firesteel.capture.registry import Model, rule

ACCELERATORS = ("_bisect", "_heapq")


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
    return twin and (lambda tracer, /, *args, **kwargs: tracer.inline(twin, *args, **kwargs))
