"""`compile`, `reset`, `explain` and `export`, and the checking of their arguments."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import functools
import os
import sys
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar, overload

import torch

from firesteel.cache import folder
from firesteel.compiler import Compiler
from firesteel.errors import ExportError, OptionError, environment_flag, warn
from firesteel.options import Options, is_named_by
from firesteel.process.shield import import_uninterrupted
from firesteel.report import counters, events, listings, logs
from firesteel.report.journal import Journal
from firesteel.runtime import dispatch, worker
from firesteel.runtime.cpu import pools
from firesteel.runtime.proxy import Compiled, CompiledFunction, compiled_module, parts_of
from firesteel.support import private_files
from firesteel.support.interrupts import synchronous, when_freed
from firesteel.torch_api import names
from firesteel.torch_api.tracing import is_inductor_option

if TYPE_CHECKING:
    from firesteel.exporting.summary import Export
    from firesteel.runtime.cpu.timing import KernelTime

Function = TypeVar("Function", bound=Callable[..., Any])
PYTHONS = ((3, 11), (3, 12), (3, 13), (3, 14))
OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Options))
# torch's own back ends, each with the one of ours that does the same job.
BACKEND_FOR = {
    **dict.fromkeys(("inductor", "cudagraphs", "firesteel")),
    **dict.fromkeys(("aot_eager", "aot_eager_decomp_partition"), "eager"),
}
SHAPE_HINTS = ("shapes_spec", "dynamic_shapes")  # one argument of torch.compile, by release

_noticed: set[str] = set()  # the ignored options that the user has been told of
# By the id of the function or module, which keeps its compiled code alive for as long as it lives itself.
_dispatchers: dict[int, dict[Hashable, dispatch.Dispatcher]] = {}


@overload
def compile(model: Function, **settings: Any) -> Function: ...
@overload
def compile(model: None = None, **settings: Any) -> Callable[[Function], Function]: ...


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
    quantize: str | None = None,
    exclude: str | Collection[str] = (),
    passes: Sequence[Callable[[torch.fx.GraphModule], torch.fx.GraphModule]] = (),
    verify: str = "first",
    background: bool = False,
    name: str | None = None,
    isolate_recompiles: bool = False,
    **more: Any,
) -> Any:
    """Return a function or module that behaves as `model` does, and runs as native code. Also a decorator.

    Args:
        fullgraph: Raise GraphBreakError at a graph break, rather than run that one operation eagerly.
        dynamic: None compiles for the first sizes, and for all sizes once one changes. True and False insist.
        backend: None for ours, "eager" to run the captured graph, or `backend(graph_module, example_inputs)`.
        mode: As torch.compile takes it. "max-autotune" times several schedules for each GEMM.
        options: Any of the other arguments by name. Inductor's own options are ignored, with one notice.
        disable: Return `model` as it is.
        recompile_limit: How many graphs of one segment of code any one cause may lead to. New ones then run eagerly.
        freeze: Treat the weights as constants, which are folded and prepacked. For inference only.
        dtype: Compute in this floating-point type. Inputs and outputs keep theirs.
        quantize: Multiply in "int8", with weights of that type or of "int4". It implies `freeze`.
        exclude: The layers that `quantize` leaves alone, as `named_modules()` names them. `*` stands for any text.
        passes: Your own rewrites of the ATen graph, each from GraphModule to GraphModule.
        verify: Compare with eager PyTorch on the "first" call, "always", after all "passes", or "never".
        background: Run a call that has no code eagerly, and compile for it on another thread. See `wait`.
        name: What logs, reports and profiles call it.
        isolate_recompiles: Accepted from torch.compile. Each function or module has its own limit in any case.
        more: `rtol`, `atol`, `debug_dir` and `save_tensors`, which concern verification.
    """
    capturing = {"fullgraph": fullgraph, "dynamic": dynamic, "recompile_limit": recompile_limit, "backend": backend}
    compiling = {"mode": mode, "freeze": freeze, "dtype": dtype, "passes": passes, "verify": verify}
    serving = {"quantize": quantize, "exclude": exclude, "background": background}
    checked = _options_from({**capturing, **compiling, **serving, **more}, options)
    logs.check_environment()
    folder.size_cap()  # a wrong setting is refused now, not in the middle of a call
    turned_off = disable or environment_flag("FIRESTEEL_DISABLE") or not _is_supported()

    def apply(model: Any) -> Any:
        _check_callable(model, "compile")
        _check_excluded(model, checked)
        return model if turned_off else _wrap(model, checked, name)

    return apply if model is None else apply(model)


def reset() -> None:
    """Forget all that was compiled in this process, and the counters. Compiled functions stay usable."""
    worker.cancel()
    dispatch.reset_all()
    pools.release()
    counters.clear()
    events.clear()


def _check_callable(model: object, entry: str) -> None:
    if not callable(model):
        raise OptionError(f"firesteel.{entry} takes a function or a module, not {type(model).__name__!r}")


def _check_excluded(model: Any, options: Options) -> None:
    if not options.exclude:
        return
    if (module := _module_of(model)) is None:
        raise OptionError("exclude names the layers of a module, so compile that module or a method of it")
    parameters = [name for name, _ in module.named_parameters(remove_duplicate=False)]
    for pattern in options.exclude:
        if not any(is_named_by(pattern, each) for each in parameters):
            layers = dict.fromkeys(each.rpartition(".")[0] or each for each in parameters)
            near = [f"*.{pattern}"] if any(is_named_by(f"*.{pattern}", each) for each in parameters) else None
            hint = "".join(f" Did you mean {each!r}?" for each in near or difflib.get_close_matches(pattern, layers, 1))
            raise OptionError(f"exclude has {pattern!r}, which names no layer of {name_of(module)}.{hint}")


def _module_of(model: Any) -> torch.nn.Module | None:
    """Return the module that a model is, or is a method of."""
    model = parts_of(model)[0] if issubclass(type(model), Compiled) else model
    owner = model.__self__ if type(model) is types.MethodType else model
    return owner if isinstance(owner, torch.nn.Module) else None


def _compiler_for(model: Any, options: Options, name: str) -> Callable[[], Compiler]:
    module = _module_of(model) if options.quantize else None
    return functools.partial(Compiler, name, options, None if module is None else weakref.ref(module))


@functools.cache
def _is_supported() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info[:2] not in PYTHONS:
        warn(f"firesteel does not know the bytecode of Python {sys.version.split()[0]}, so everything runs eagerly.")
        return False
    if missing := names.missing():
        warn(f"torch {torch.__version__} lacks {', '.join(missing)}, so everything runs eagerly.")
    return not missing


def _wrap(model: Any, options: Options, name: str | None = None, whole: torch.nn.Module | None = None) -> Any:
    """Return the compiled wrapper of a model, or of a part of `whole`. Pickles name this function."""
    if issubclass(type(model), Compiled):
        model = parts_of(model)[0]
    if isinstance(model, type) and issubclass(model, torch.nn.Module):  # as a class decorator
        model.forward = _wrap(model.forward, options, name)  # type: ignore[attr-defined]
        return model
    make = compiled_module if isinstance(model, torch.nn.Module) else CompiledFunction
    return make(model, _dispatcher_for(model, options, name, whole), _wrap)


def _dispatcher_for(model: Any, options: Options, name: str | None, whole: Any) -> dispatch.Dispatcher:
    """Return the model's dispatcher, so that compiling it twice with the same options shares the compiled code."""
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
        compiler = _compiler_for(model if whole is None else whole, options, name)
        known[key] = dispatch.Dispatcher(name, id(family), options, compiler)
    return known[key]


def name_of(model: Any) -> str:
    """Name a model for logs. A module's method is named after the module's class, not the one that defines it."""
    if type(model) is types.MethodType and isinstance(model.__self__, torch.nn.Module):
        return f"{type(model.__self__).__qualname__}.{getattr(model, '__name__', '')}".removesuffix("._call_impl")
    return str(getattr(model, "__qualname__", type(model).__qualname__))


# From the arguments of `compile`, which include all of torch.compile's, to `Options`


def _options_from(arguments: Mapping[str, Any], options: Mapping[str, Any] | None) -> Options:
    """Check the keyword `arguments`, where None means the default, and torch.compile's `options` dict."""
    if not isinstance(options, Mapping | None):
        raise OptionError(f"options must be a dict from names to values, not {options!r}")
    arguments = dict(arguments)
    ignored = [name for name in SHAPE_HINTS if arguments.pop(name, None) is not None]
    for name in arguments:
        _check_name(name)
    ours = {name: value for name, value in arguments.items() if value is not None}
    foreign = {}
    for key, value in (options or {}).items():
        if (name := str(key).replace("-", "_")) in OPTION_NAMES:
            ours[name] = value
        else:
            foreign[key] = value
    if isinstance(backend := ours.get("backend"), str):
        ours["backend"] = BACKEND_FOR.get(backend, backend)
    if callable(backend) and foreign:
        ours["backend"] = functools.partial(backend, options=foreign)
    else:
        for key in foreign:
            if not is_inductor_option(name := str(key).replace("-", "_")):
                _check_name(name)
            ignored.append(name)
    checked = Options(**ours)
    if new := [name for name in ignored if name not in _noticed]:
        _noticed.update(new)
        instead = " To treat weights as constants, pass freeze=True." if "freezing" in new else ""
        warn(f"firesteel ignores these options of torch's own compiler: {', '.join(new)}.{instead}")
    return checked


def _check_name(name: str) -> None:
    if name not in OPTION_NAMES:
        nearest = "".join(f" Did you mean {each!r}?" for each in difflib.get_close_matches(name, OPTION_NAMES, n=1))
        raise OptionError(f"Unknown option {name!r}.{nearest} The valid ones are {', '.join(OPTION_NAMES)}.")


# `explain`: what the compiler makes of a program, as data, as text and as a page

GENEROUS_LIMIT = 64  # of recompiles, so that an explanation can tell which limit would suffice
_SUMMED = ("calls", "seconds", "flops", "bytes")


@dataclass(eq=False, repr=False)
class Explanation(Journal):
    name: str = ""
    kernels: list[KernelTime] = field(default_factory=list)
    result: Any = None  # of the last call

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        from firesteel.runtime.cpu.timing import time_kernels

        times: list[KernelTime] = []
        try:
            with events.recording(self), time_kernels() as times:
                yield
        finally:
            self.kernels = _merged([*self.kernels, *times])

    def __repr__(self) -> str:
        return listings.summary(self.name, self, self.kernels)

    def _repr_html_(self) -> str:
        from firesteel.report import page

        return page.framed(page.render(self.name, self, self.kernels, None))

    def html(self) -> str:
        """Render one self-contained page. Measuring the machine's limits for it takes a second or two."""
        from firesteel.report import page

        return page.render(self.name, self, self.kernels, machine_limits() if self.kernels else None)

    def save(self, path: str | os.PathLike[str]) -> None:
        private_files.write(path, self.html().encode(errors="backslashreplace"))


def _merged(times: list[KernelTime]) -> list[KernelTime]:
    """Count steps with the same code and lines, as in a model's layers, as one kernel."""
    merged: dict[object, KernelTime] = {}
    for kernel in times:
        if (earlier := merged.get(key := (kernel.name, kernel.stacks))) is not None:
            sums = {name: getattr(earlier, name) + getattr(kernel, name) for name in _SUMMED}
            kernel = dataclasses.replace(kernel, **sums)
        merged[key] = kernel
    return list(merged.values())


def machine_limits() -> tuple[float, float]:
    """Measure float32 operations a second, and bytes read from memory a second, on torch's threads."""
    from firesteel.targets.cpu.roofline import Roofline

    limits = Roofline()
    return max(limits.gflops(15)) * 1e9, max(limits.gigabytes_per_second(8)) * 1e9


def explain(model: Callable[..., Any], **settings: Any) -> Callable[..., Explanation]:
    """Return a function that compiles and calls `model` once, as `compile(model, **settings)` would, and explains it.

    Call that again with other arguments to see recompiles: each explanation covers all calls so far.
    A compiled `model` keeps its settings. `fullgraph`, `recompile_limit` and `disable` are lifted, to show all.
    """
    _check_callable(model, "explain")
    name = settings.pop("name", None)
    settings = {key: value for key, value in settings.items() if key not in ("disable", "isolate_recompiles")}
    if issubclass(type(model), Compiled):
        model, dispatcher, _ = parts_of(model)  # type: ignore[arg-type]
        earlier, name = dispatcher.options, name or dispatcher.name
        settings = {each: getattr(earlier, each) for each in OPTION_NAMES} | settings
    options = _options_from(settings, settings.pop("options", None))
    limit = max(options.recompile_limit, GENEROUS_LIMIT)
    options = dataclasses.replace(options, fullgraph=False, recompile_limit=limit, background=False)
    name = str(name or name_of(model))
    _check_excluded(model, options)
    compiler = _compiler_for(model, options, name)
    dispatcher = dispatch.Dispatcher(name, id(compiler), options, compiler)  # in a family of its own: it shares no code
    compiled = CompiledFunction(model, dispatcher, _wrap)
    explanation = Explanation(name=name)

    def call(*args: Any, **kwargs: Any) -> Explanation:
        with explanation.recording():
            explanation.result = compiled(*args, **kwargs)
        return explanation

    return call


# `export`: the model as a shared library

EXPORT_OPTIONS = ("dtype", "quantize", "exclude", "passes", "verify", "rtol", "atol")
MOST_PLANNED_THREADS = 1024


def export(
    model: Callable[..., Any],
    folder: str | os.PathLike[str],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: str | None = None,
    threads: int = 2,
    **options: Any,
) -> Export:
    """Compile `model(*args, **kwargs)` into a folder that runs from C, or from Python with only NumPy.

    Sizes that `mark_dynamic` has marked stay symbolic. The export is compared with eager before it is put in place.

    Args:
        target: "linux-x86_64", "linux-aarch64" or "windows-x86_64". None is this machine's.
        threads: The size of the team that the code is planned for. It runs on any number.
        options: `dtype`, `quantize`, `exclude`, `passes`, `verify`, `rtol` and `atol`, as `compile` takes them.
    """
    _check_callable(model, "export")
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise OptionError(f"folder must be a path, not {folder!r}")
    args = (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        raise OptionError(
            f"args must be a tuple and kwargs a dict, not {type(args).__name__} and {type(kwargs).__name__}"
        )
    if type(threads) is not int or not 1 <= threads <= MOST_PLANNED_THREADS:
        raise OptionError(f"threads must be an int from 1 to {MOST_PLANNED_THREADS}, not {threads!r}")
    for key in options.keys() - {*EXPORT_OPTIONS, *(each for each in ("freeze", "fullgraph") if options.get(each))}:
        valid = (*EXPORT_OPTIONS, "target", "threads")
        nearest = "".join(f" Did you mean {each!r}?" for each in difflib.get_close_matches(key, valid, n=1))
        hint = " Mark the sizes that change with mark_dynamic." if key.startswith("dynamic") else nearest
        raise OptionError(f"export has no option {key!r}.{hint} The valid ones are {', '.join(valid)}.")
    if issubclass(type(model), Compiled):
        model, dispatcher, _ = parts_of(model)  # type: ignore[arg-type]
        options = {each: getattr(dispatcher.options, each) for each in EXPORT_OPTIONS if each != "verify"} | options
    checked = _options_from({**options, "freeze": True, "fullgraph": True, "dynamic": False}, None)
    _check_excluded(model, checked)
    logs.check_environment()
    if not _is_supported():
        raise ExportError("firesteel does not support this Python or this torch, so it cannot export.")
    import_uninterrupted("firesteel.exporting.export")
    from firesteel.exporting.export import export as run

    return run(model, name_of(model), folder, (args, dict(kwargs or {})), checked, target, threads)
