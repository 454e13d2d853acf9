"""Models of the functions that read and change torch's modes and settings, or direct a compiler."""

import operator
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, SideExit, WillRaise
from firesteel.capture.interpreter.tracer import Model, Outcome, exits_with, gets, models, models_each, rule
from firesteel.capture.interpreter.values import NONE, Const, Known, Symbolic, Value, Virtual, is_plain
from firesteel.capture.tensors.models.torch_autograd import checkpoint
from firesteel.capture.tensors.recording.op_arguments import has_torch_dispatch
from firesteel.capture.tensors.recording.op_recorder import assume
from firesteel.capture.tensors.recording.operator_calls import call_now, run_in_cpython
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.capture.tensors.recording.traced_modes import NESTING, WRITERS
from firesteel.marks import mark_dynamic
from firesteel.torch_api import tracing
from firesteel.torch_api.tracing import is_allowed_in_graph, private

FALSE = Const(False)
# Functions that give a setting, or a fact about the machine, and have no effects.
_SETTINGS = """get_default_dtype is_inference_mode_enabled get_num_threads is_anomaly_enabled
    is_anomaly_check_nan_enabled _C._is_autocast_available _C._is_any_autocast_enabled _C._is_fwd_grad_enabled
    cuda.is_available cuda.device_count
    xpu.is_available mps.is_available backends.mps.is_available accelerator.is_available cuda.is_initialized
    cuda.is_bf16_supported distributed.is_available distributed.is_initialized cpu._is_avx2_supported
    cpu._is_avx512_supported cpu._is_avx512_bf16_supported cpu._is_vnni_supported cpu._is_amx_tile_supported
    cpu._is_amx_fp16_supported"""
_NOT_SETTINGS = ("_get_function_stack_at", "_get_dispatch_stack_at", "_get_tracing_state")


@models_each(*WRITERS, *(reader for path in _SETTINGS.split() for reader in private(path)))
def _read(reader: Callable[..., Any], tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    given = [*args, *kwargs.values()] or ([Const("cuda")] if reader is torch.is_autocast_enabled else [])
    which = list(map(tracer.constant, given))
    if not all(is_plain(type(each)) for each in (*which, call_now(reader, tracer.constant, given, {}))):
        raise RunInCPython
    modes = tracer.graph.modes
    is_apparent = reader is torch.is_grad_enabled and modes.is_below_autograd
    return Const(modes.apparent_grad_mode if is_apparent else modes.read(reader, *which))


@models_each(*WRITERS.values())
def _write(writer: Callable[..., Any], tracer: TorchTracer, /, *args: Value) -> Value:
    reader = next(each for each in WRITERS if WRITERS[each] is writer)
    *which, setting = [tracer.constant(arg) for arg in args] or [None]
    if reader is torch.is_autocast_enabled and not which:
        which = ["cuda"]
    if type(setting) is not type(tracer.constant(_read(reader, tracer, *map(Const, which)))):
        raise WillRaise("a mode is set to a value of the wrong type")
    if reader is torch.is_grad_enabled and tracer.graph.modes.is_below_autograd:
        tracer.graph.modes.apparent_grad_mode = setting
    else:
        tracer.graph.modes.write(reader, *which, setting)
    return NONE


@models_each(*NESTING)
def _nest(function: Callable[[], Any], tracer: TorchTracer) -> Value:
    depth = tracer.graph.modes.nest(function)
    return Const(depth) if NESTING[function] else NONE


models(*private("get_autocast_cpu_dtype"))(lambda tracer: _read(torch.get_autocast_dtype, tracer, Const("cpu")))
models(*private("get_autocast_gpu_dtype"))(lambda tracer: _read(torch.get_autocast_dtype, tracer, Const("cuda")))
models(*private("is_autocast_cpu_enabled"))(lambda tracer: _read(torch.is_autocast_enabled, tracer, Const("cpu")))


@rule
def setting_reader(target: Any) -> Model | None:
    """Model the getters behind `torch.backends`, such as `torch._C._get_mkldnn_enabled`."""
    if type(target) is types.BuiltinFunctionType and target.__name__.startswith("_get_"):
        if target.__name__ not in _NOT_SETTINGS and private(f"_C.{target.__name__}") == [target]:
            return partial(_read, target)
    return None


# No graph can make these changes.
models(
    *(method for cls in (torch.inference_mode, torch.device) for method in (cls.__enter__, cls.__exit__)),
    torch.manual_seed,
    torch.Generator.manual_seed,
    torch.Generator.get_state,
    torch.Generator.set_state,
    torch.set_default_dtype,
    torch.set_default_device,
)(run_in_cpython)


@gets(torch.Generator)
def generator_attribute(tracer: TorchTracer, generator: Value, name: str) -> Value:
    if name != "device" or not isinstance(generator, (Const, Known)):
        raise GraphBreak(f"`Generator.{name}` is computed by code that is not Python")
    return tracer.env.found(generator.obj.device, tracer.env.source_of(generator).attribute(name))


@models(tracing.transforms_active)
def transforms_active(tracer: TorchTracer) -> Value:
    tracer.graph.modes.require_plain_dispatch()
    return Const(bool(tracer.graph.transform_levels))


@models(torch.get_default_device)
def default_device(tracer: TorchTracer) -> Value:
    device = tracer.graph.modes.default_device
    return Const(torch.device("cpu") if device is None else torch.empty(0, device=device).device)


_WHEN_NOTHING_INTERCEPTS = {
    tracing.jit_tracing_state: None,
    tracing.dispatch_mode_count: 0,
    **dict.fromkeys([tracing.jit_is_tracing, torch.jit.is_tracing], False),
}


@models_each(*_WHEN_NOTHING_INTERCEPTS)
def ask_of_interception(function: Any, tracer: TorchTracer) -> Value:
    tracer.graph.modes.require_plain_dispatch()
    return Const(_WHEN_NOTHING_INTERCEPTS[function])


models(torch.jit.is_scripting)(lambda tracer: FALSE)


# `torch.compiler` and `torch._check`

_DISABLING = {
    "DisableContext.__call__.<locals>._fn",
    "get_nonrecursive_disable_wrapper.<locals>.nonrecursive_disable_wrapper",
}
_COMPILING = "_TorchDynamoContext.__call__.<locals>.compile_wrapper"
_DISABLING_LAZILY = "_disable_dynamo.<locals>.inner"
_OF_WRAPPERS = ("__new__", "__init__", "__torch_dispatch__")
_disabled = exits_with(GraphBreak, "a call of a function under `torch.compiler.disable`", "Remove the decorator.")
_MARKS = "mark_dynamic maybe_mark_dynamic mark_static mark_unbacked mark_static_address".split()


@models(
    torch.compiler.is_compiling,
    torch.compiler.is_dynamo_compiling,
    "torch._utils.is_compiling",
    "torch._dynamo.external_utils.is_compiling",
)
def is_compiling(tracer: TorchTracer) -> Value:
    """Answer False to torch's own code, which would otherwise change its results or expect its own compiler."""
    if tracer.caller_is_in("") and not tracer.caller_is_in("_utils.py") and not tracer.caller_is_in("_dynamo"):
        return Const(False)
    tracer.retrace.asked_compiling = True
    return Const(tracer.retrace.compiling)


class InlinedCompile:
    """What `torch.compile` gives inside traced code. It can only be called: for any other use, CPython makes it."""

    __class__ = property()  # type: ignore[assignment]  # so that `isinstance` has to ask

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def __getattribute__(self, name: str) -> Any: ...


_COMPILE_SETTINGS = frozenset("fullgraph dynamic backend mode options name disable recompile_limit".split())


@models("torch.compile", "firesteel.drop_in.install.<locals>.compile")
def compile_inline(tracer: TorchTracer, model: Value = NONE, **settings: Value) -> Value:
    if not tracer.env.is_object(model, None) and not tracer.truth(tracer.apply(callable, model)):
        raise RunInCPython
    if settings.keys() - _COMPILE_SETTINGS:
        raise RunInCPython
    compiled = Virtual(InlinedCompile, model=model)
    tracer.made_at[compiled] = tracer.step
    return compiled


@models(InlinedCompile.__call__)
def call_inlined(tracer: TorchTracer, compiled: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    if not tracer.env.is_object(model := compiled.fields["model"], None):
        return tracer.call(model, args, kwargs)
    if len(args) != 1 or kwargs:
        raise RunInCPython
    made = compile_inline(tracer, *args)  # it is a decorator
    tracer.made_at[made] = tracer.made_at[compiled]
    return made


models(InlinedCompile.__getattribute__)(lambda tracer, compiled, name: tracer.make_for_real(compiled))


@models("torch._dynamo.decorators.graph_break")
def graph_break(tracer: TorchTracer, msg: Value = NONE) -> Value:
    if tracer.caller_is_in("optim"):  # it works around a fault of torch's own compiler
        return NONE
    raise GraphBreak("the program asks for a graph break", "Remove the call of `graph_break`.")


@models(
    mark_dynamic,  # marks are for a compiled function's inputs, and mean nothing inside it
    *(f"torch._dynamo.decorators.{name}" for name in _MARKS),
    # Once Dynamo has run, it notes each new module for itself.
    *(f"torch._dynamo.mutation_guard.{name}.tag" for name in ("GenerationTracker", "_GenerationTracker")),
    torch.compiler.cudagraph_mark_step_begin,
    *private("_C._log_api_usage_once"),
    # These only warn of a stream capture, which is never under way while tracing.
    *(f"torch.optim.optimizer.Optimizer._{device}_graph_capture_health_check" for device in ("accelerator", "cuda")),
)
def do_nothing(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    return NONE


@rule
def allowed_function(target: Any) -> Model | None:
    """A function under `allow_in_graph` or `assume_constant_result` never breaks: it is traced, or else run whole."""
    if type(target) is not types.FunctionType:
        return None
    is_marked = is_allowed_in_graph(target) or vars(target).get("_dynamo_marked_constant")
    return partial(_call_whole, target) if is_marked else None


def _call_whole(function: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    # The next attempt must not go inside again, or the segment would be guarded on all that the function reads.
    refused = tracer.retrace.refused_calls
    floor = len(tracer.frames)
    if (call := (function, tracer.stack())) in refused:
        raise RunInCPython
    try:
        return tracer.run(tracer.as_written(function, *args, **kwargs))
    except SideExit:
        del tracer.frames[floor:]
        refused.add(call)
        raise RunInCPython from None


@rule
def marked_function(target: Any) -> Model | None:
    if type(target) is not types.FunctionType or not str(target.__globals__.get("__name__")).startswith("torch._"):
        return None
    name = target.__code__.co_qualname
    original = partial(_call_inner, target, "_torchdynamo_orig_callable")
    if name in _DISABLING:  # torch's compiler disables the optimizers' methods for itself
        is_of_an_optimizer = str(target.__module__).startswith("torch.optim.")
        return original if is_of_an_optimizer else partial(_unless_of_a_wrapper, target, original, _disabled)
    if name == _COMPILING and "_torchdynamo_orig_callable" in vars(target):
        return original
    if name == _DISABLING_LAZILY:  # torch hides these from its own compiler, but two are worth tracing
        hidden = f"{target.__module__}.{target.__qualname__}"
        if hidden == "torch.utils.checkpoint.checkpoint":
            return checkpoint
        inner = partial(_call_inner, target, "__wrapped__")
        if hidden.endswith("Optimizer.zero_grad"):
            return inner
        return partial(_unless_of_a_wrapper, target, inner, run_in_cpython)
    return None


def _unless_of_a_wrapper(
    function: Any, traced: Model, hidden: Model, tracer: TorchTracer, /, *args: Value, **kwargs: Value
) -> Outcome:
    """A wrapper subclass hides these methods from torch's tracer, and still expects to be compiled."""
    if args:
        cls = tracer.constant(args[0]) if tracer.env.is_instance(args[0], type) else tracer.env.type_of(args[0])
        methods = [vars(base).get(name) for base in cls.__mro__ for name in _OF_WRAPPERS]
        if any(getattr(each, "__func__", each) is function for each in methods) and has_torch_dispatch(tracer, cls):
            return traced(tracer, *args, **kwargs)
    return hidden(tracer, *args, **kwargs)


def _call_inner(wrapper: Any, name: str, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    inner = tracer.env.found(getattr(wrapper, name), tracer.env.refer_to(wrapper).attribute(name))
    return tracer.call(inner, args, kwargs)


@models(*private("_check_with"))
def check_with(tracer: TorchTracer, error_type: Value, cond: Value, message: Value = NONE) -> Value:
    if tracer.env.type_of(cond) is not bool:
        raise WillRaise("a check on something that is not a bool")
    if type(cond) is Symbolic:
        assume(tracer.graph, cond)
    elif not tracer.truth(cond):
        raise WillRaise("a check that fails")
    return NONE


@models(*private("_check_is_size"))
def check_is_size(tracer: TorchTracer, i: Value, message: Value = NONE, *, max: Value = NONE) -> Value:
    check_with(tracer, NONE, tracer.apply(operator.ge, i, Const(0)))
    if not tracer.env.is_object(max, None):
        check_with(tracer, NONE, tracer.apply(operator.le, i, max))
    return NONE
