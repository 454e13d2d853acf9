"""Models of the functions that read and change torch's modes and settings."""

from __future__ import annotations

import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from firesteel.capture.interpreter.exits import RunInCPython, SkipFrame, WillRaise
from firesteel.capture.interpreter.tracer import Model, models, rule
from firesteel.capture.interpreter.values import NONE, Const, Symbolic, Value, is_plain
from firesteel.capture.tensors.models.shared import errors_left_to_eager, run_in_cpython
from firesteel.capture.tensors.recording.op_arguments import SUBCLASS_HINT, overrides_operators
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.capture.tensors.recording.traced_modes import NESTING, WRITERS
from firesteel.torch_api import tracing
from firesteel.torch_api.tracing import private

FALSE = Const(False)
# Functions that give a setting, or a fact about the machine, and have no effects.
_SETTINGS = """get_default_dtype is_inference_mode_enabled get_num_threads is_anomaly_enabled
    is_anomaly_check_nan_enabled _C._is_autocast_available _C._is_any_autocast_enabled _C._is_fwd_grad_enabled
    _C._is_torch_function_enabled _C._is_torch_function_all_disabled cuda.is_available cuda.device_count
    xpu.is_available mps.is_available backends.mps.is_available accelerator.is_available cuda.is_initialized
    cuda.is_bf16_supported distributed.is_available distributed.is_initialized"""
_NOT_SETTINGS = ("_get_function_stack_at", "_get_dispatch_stack_at", "_get_tracing_state")


def _read(reader: Callable[..., Any], tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    positional = [tracer.constant(arg) for arg in (*args, *kwargs.values())]
    if reader is torch.is_autocast_enabled and not positional:
        positional = ["cuda"]
    with errors_left_to_eager():
        if not all(is_plain(type(each)) for each in (*positional, reader(*positional))):
            raise RunInCPython
    return Const(tracer.graph.modes.read(reader, *positional))


def _write(reader: Callable[..., Any], tracer: TorchTracer, /, *args: Value) -> Value:
    *which, setting = [tracer.constant(arg) for arg in args] or [None]
    if reader is torch.is_autocast_enabled and not which:
        which = ["cuda"]
    if type(setting) is not type(tracer.constant(_read(reader, tracer, *map(Const, which)))):
        raise WillRaise("a mode is set to a value of the wrong type")
    tracer.graph.modes.write(reader, *which, setting)
    return NONE


def _nest(function: Callable[[], Any], tracer: TorchTracer) -> Value:
    depth = tracer.graph.modes.nest(function)
    return Const(depth) if NESTING[function] else NONE


for _reader, _writer in WRITERS.items():
    models(_reader)(partial(_read, _reader))
    models(_writer)(partial(_write, _reader))
for _function in NESTING:
    models(_function)(partial(_nest, _function))
for _path in _SETTINGS.split():
    for _reader in private(_path):
        models(_reader)(partial(_read, _reader))
for _device, _word in (("cpu", "cpu"), ("cuda", "gpu")):
    for _reader in private(f"get_autocast_{_word}_dtype"):
        models(_reader)(lambda tracer, device=_device: _read(torch.get_autocast_dtype, tracer, Const(device)))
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


@models(torch.get_default_device)
def default_device(tracer: TorchTracer) -> Value:
    device = tracer.graph.modes.default_device
    return Const(torch.device("cpu") if device is None else torch.empty(0, device=device).device)


def _when_nothing_intercepts(answer: Value, tracer: TorchTracer) -> Value:
    tracer.graph.modes.require_plain_dispatch()
    return answer


for _function, _answer in (
    (tracing.jit_tracing_state, NONE),
    (tracing.jit_is_tracing, FALSE),
    (torch.jit.is_tracing, FALSE),
    (tracing.transforms_active, FALSE),
    (tracing.dispatch_mode_count, Const(0)),
    *((function, FALSE) for function in private("_C._is_torch_function_mode_enabled")),
):
    models(_function)(partial(_when_nothing_intercepts, _answer))

models(torch.jit.is_scripting)(lambda tracer: FALSE)
models(*private("_C._log_api_usage_once"))(lambda tracer, event: NONE)


@models(torch.overrides.has_torch_function_unary, torch.overrides.has_torch_function_variadic)
def any_overrides(tracer: TorchTracer, /, *values: Value) -> Value:
    tracer.graph.modes.require_plain_dispatch()
    for value in values:
        if type(value) is not Symbolic and overrides_operators(tracer, cls := tracer.env.type_of(value)):
            raise SkipFrame(f"an operation on a {cls.__name__}, which overrides torch's operators", SUBCLASS_HINT)
    return FALSE


@models(torch.overrides.has_torch_function)
def any_of_them_overrides(tracer: TorchTracer, values: Value) -> Value:
    return any_overrides(tracer, *tracer.unpack(values))
