"""`compile` and `reset`."""

from __future__ import annotations

import dataclasses
import functools
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, overload

import torch

from firesteel.compiler import Compiler
from firesteel.errors import FiresteelWarning, OptionError, environment_flag
from firesteel.options import Options
from firesteel.report import counters, logs
from firesteel.runtime import dispatch, host
from firesteel.runtime.wrappers import Compiled, CompiledFunction, compiled_module, parts_of

Model = TypeVar("Model", bound=Callable[..., Any])
PYTHONS = ((3, 11), (3, 12), (3, 13), (3, 14))

# By the id of the function or module, which keeps its compiled code alive for as long as it lives itself.
_dispatchers: dict[int, dict[Hashable, dispatch.Dispatcher]] = {}


@overload
def compile(model: Model, **settings: Any) -> Model: ...
@overload
def compile(model: None = None, **settings: Any) -> Callable[[Model], Model]: ...


def compile(  # type: ignore[misc]
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str | Callable[..., Any] | None = None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    disable: bool = False,
    recompile_limit: int | None = 8,
    **unknown: Any,
) -> Any:
    """Give a function or module that behaves as `model` does, and runs as native code. Also a decorator.

    Args:
        fullgraph: Raise GraphBreakError at a graph break, rather than run that one operation eagerly.
        dynamic: None compiles for the first sizes, and for all sizes once one changes. True and False insist.
        backend: None for ours, "eager" to run the captured graph, or `backend(graph_module, example_inputs)`.
        mode: As torch.compile takes it.
        options: Any of the other arguments by name, as a mapping.
        disable: Give `model` back as it is.
        recompile_limit: How many variants of one stretch of code to compile before new ones run eagerly.
    """
    settings = {
        "fullgraph": fullgraph,
        "dynamic": dynamic,
        "backend": backend,
        "mode": "default" if mode is None else mode,
        "recompile_limit": 8 if recompile_limit is None else recompile_limit,
    }
    checked = _options_from(settings, {**unknown, **(options or {})})
    logs.check_environment()
    turned_off = disable or environment_flag("FIRESTEEL_DISABLE") or not _python_is_known()

    def apply(model: Any) -> Any:
        if not callable(model):
            raise OptionError(f"firesteel.compile takes a function or a module, not {type(model).__name__!r}")
        return model if turned_off else _wrap(model, checked)

    return apply if model is None else apply(model)


def reset() -> None:
    """Forget all that was compiled in this process, and the counters. Compiled functions stay usable."""
    dispatch.reset_all()
    host.release_memory()
    counters.clear()


def _options_from(settings: dict[str, Any], more: Mapping[str, Any]) -> Options:
    valid = [field.name for field in dataclasses.fields(Options)]
    for name in more:
        if name not in valid:
            raise OptionError(f"Unknown option {name!r}. The valid ones are {', '.join(valid)}.")
    return Options(**{**settings, **more})


@functools.cache
def _python_is_known() -> bool:
    known = sys.implementation.name == "cpython" and sys.version_info[:2] in PYTHONS
    if not known:
        text = f"firesteel does not know the bytecode of Python {sys.version.split()[0]}, so everything runs eagerly."
        warnings.warn(text, FiresteelWarning, stacklevel=3)
    return known


def _wrap(model: Any, options: Options) -> Any:
    if issubclass(type(model), Compiled):
        model = parts_of(model)[0]
    if isinstance(model, type) and issubclass(model, torch.nn.Module):  # as a class decorator
        model.forward = _wrap(model.forward, options)  # type: ignore[method-assign]
        return model
    make = compiled_module if isinstance(model, torch.nn.Module) else CompiledFunction
    return make(model, _dispatcher_for(model, options), _wrap)


def _dispatcher_for(model: Any, options: Options) -> dispatch.Dispatcher:
    """Compiling one thing twice, with the same options, gives the same compiled code."""
    owner, function = (model.__self__, model.__func__) if type(model) is types.MethodType else (model, model)
    family = function.__code__ if type(function) is types.FunctionType else type(function)
    name = str(getattr(function, "__qualname__", type(function).__qualname__))
    try:
        if id(owner) not in _dispatchers:
            weakref.finalize(owner, _dispatchers.pop, id(owner), None).atexit = False
        known = _dispatchers.setdefault(id(owner), {})
        key: Hashable = (id(family), options)
        hash(key)
    except TypeError:  # it takes no weak reference, or a back end cannot be hashed
        known, key = {}, None
    if key not in known:
        known[key] = dispatch.Dispatcher(name, id(family), options, functools.partial(Compiler, name, options))
    return known[key]
