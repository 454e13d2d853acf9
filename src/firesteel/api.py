"""`compile` and `reset`."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch

from firesteel.arguments import options_from
from firesteel.cache import folder
from firesteel.compiler import Compiler
from firesteel.errors import OptionError, environment_flag, warn
from firesteel.options import Options
from firesteel.report import counters, events, logs
from firesteel.runtime import dispatch
from firesteel.runtime.cpu import pools
from firesteel.runtime.proxy import Compiled, CompiledFunction, compiled_module, parts_of
from firesteel.support.interrupts import synchronous, when_freed
from firesteel.torch_api import names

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
    freeze: bool = False,
    dtype: torch.dtype | None = None,
    passes: Sequence[Callable[[torch.fx.GraphModule], torch.fx.GraphModule]] = (),
    verify: str = "first",
    name: str | None = None,
    isolate_recompiles: bool = False,
    **more: Any,
) -> Any:
    """Give a function or module that behaves as `model` does, and runs as native code. Also a decorator.

    Args:
        fullgraph: Raise GraphBreakError at a graph break, rather than run that one operation eagerly.
        dynamic: None compiles for the first sizes, and for all sizes once one changes. True and False insist.
        backend: None for ours, "eager" to run the captured graph, or `backend(graph_module, example_inputs)`.
        mode: As torch.compile takes it. "max-autotune" times several schedules for each matrix product.
        options: Any of the other arguments by name. Inductor's own options are ignored, with one notice.
        disable: Give `model` back as it is.
        recompile_limit: How many variants of one stretch of code to compile before new ones run eagerly.
        freeze: Treat the weights as constants, which are folded and prepacked. For inference only.
        dtype: Compute in this floating-point type. Inputs and outputs keep theirs.
        passes: Your own rewrites of the ATen graph, each from GraphModule to GraphModule.
        verify: Compare with eager PyTorch on the "first" call, "always", after all "passes", or "never".
        name: What logs, reports and profiles call it.
        isolate_recompiles: Accepted from torch.compile. Each function or module has its own limit in any case.
        more: `rtol`, `atol`, `debug_dir` and `save_tensors`, which concern verification.
    """
    capturing = {"fullgraph": fullgraph, "dynamic": dynamic, "recompile_limit": recompile_limit, "backend": backend}
    compiling = {"mode": mode, "freeze": freeze, "dtype": dtype, "passes": passes, "verify": verify}
    checked = options_from({**capturing, **compiling, **more}, options)
    logs.check_environment()
    folder.size_cap()  # a wrong setting is refused now, not in the middle of a call
    turned_off = disable or environment_flag("FIRESTEEL_DISABLE") or not (_python_is_known() and _torch_is_known())

    def apply(model: Any) -> Any:
        check_callable(model, "compile")
        return model if turned_off else _wrap(model, checked, name)

    return apply if model is None else apply(model)


def reset() -> None:
    """Forget all that was compiled in this process, and the counters. Compiled functions stay usable."""
    dispatch.reset_all()
    pools.release()
    counters.clear()
    events.clear()


def check_callable(model: object, entry: str) -> None:
    if not callable(model):
        raise OptionError(f"firesteel.{entry} takes a function or a module, not {type(model).__name__!r}")


@functools.cache
def _python_is_known() -> bool:
    known = sys.implementation.name == "cpython" and sys.version_info[:2] in PYTHONS
    if not known:
        warn(f"firesteel does not know the bytecode of Python {sys.version.split()[0]}, so everything runs eagerly.")
    return known


@functools.cache
def _torch_is_known() -> bool:
    if missing := names.missing():
        warn(f"torch {torch.__version__} lacks {', '.join(missing)}, so everything runs eagerly.")
    return not missing


def _wrap(model: Any, options: Options, name: str | None = None) -> Any:
    if issubclass(type(model), Compiled):
        model = parts_of(model)[0]
    if isinstance(model, type) and issubclass(model, torch.nn.Module):  # as a class decorator
        model.forward = _wrap(model.forward, options, name)  # type: ignore[attr-defined]
        return model
    make = compiled_module if isinstance(model, torch.nn.Module) else CompiledFunction
    return make(model, _dispatcher_for(model, options, name), _wrap)


def _dispatcher_for(model: Any, options: Options, name: str | None) -> dispatch.Dispatcher:
    """Compiling one thing twice, with the same options, gives the same compiled code."""
    owner, function = (model.__self__, model.__func__) if type(model) is types.MethodType else (model, model)
    family = function.__code__ if type(function) is types.FunctionType else type(function)
    name = str(name or name_of(model))
    try:
        if id(owner) not in _dispatchers:
            when_freed(owner, _dispatchers.pop, id(owner), None)
        known = _dispatchers.setdefault(id(owner), {})
        key: Hashable = (id(family), options, name)
        hash(key)
    except synchronous(TypeError):  # it takes no weak reference, or a back end cannot be hashed
        known, key = {}, None
    if key not in known:
        known[key] = dispatch.Dispatcher(name, id(family), options, functools.partial(Compiler, name, options))
    return known[key]


def isolated(model: Any, options: Options, name: str) -> Any:
    """Compiled anew, sharing code with nothing else."""
    compiler = functools.partial(Compiler, name, options)
    return CompiledFunction(model, dispatch.Dispatcher(name, id(compiler), options, compiler), _wrap)


def name_of(model: Any) -> str:
    """`forward` and `_call_impl` are named after the class that they are bound to, not the one that defines them."""
    if type(model) is types.MethodType and isinstance(model.__self__, torch.nn.Module):
        return f"{type(model.__self__).__qualname__}.{getattr(model, '__name__', '')}".removesuffix("._call_impl")
    return str(getattr(model, "__qualname__", type(model).__qualname__))
