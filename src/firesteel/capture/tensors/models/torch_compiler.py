"""The helpers of `torch.compiler`, with which code tells a compiler what to do with it."""

from __future__ import annotations

import os
import types
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython
from firesteel.capture.interpreter.frames import Outcome, is_own
from firesteel.capture.interpreter.registry import Model, models, rule
from firesteel.capture.interpreter.values import NONE, Const, Value
from firesteel.capture.tensors.models.torch_autograd import checkpoint
from firesteel.marks import mark_dynamic

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_DISABLING = {
    "DisableContext.__call__.<locals>._fn",
    "get_nonrecursive_disable_wrapper.<locals>.nonrecursive_disable_wrapper",
}
_COMPILING = "_TorchDynamoContext.__call__.<locals>.compile_wrapper"
_DISABLING_LAZILY = "_disable_dynamo.<locals>.inner"
_MARKS = "mark_dynamic maybe_mark_dynamic mark_static mark_unbacked mark_static_address".split()


def caller_is_in(tracer: TorchTracer, folder: str) -> bool:
    """Whether the running code lies in a folder of torch."""
    codes = (frame.listing.code for frame in reversed(tracer.frames))
    return next(code for code in codes if not is_own(code)).co_filename.startswith(_TORCH_FOLDER + folder)


@models(
    torch.compiler.is_compiling,
    torch.compiler.is_dynamo_compiling,
    "torch._utils.is_compiling",
    "torch._dynamo.external_utils.is_compiling",
)
def is_compiling(tracer: TorchTracer) -> Value:
    """False to torch itself, which changes its results, or expects its own compiler, when told otherwise."""
    if caller_is_in(tracer, "") and not caller_is_in(tracer, "_utils.py") and not caller_is_in(tracer, "_dynamo"):
        return Const(False)
    tracer.retrace.asked_compiling = True
    return Const(tracer.retrace.compiling)


@models("torch._dynamo.decorators.graph_break")
def graph_break(tracer: TorchTracer, msg: Value = NONE) -> Value:
    if caller_is_in(tracer, "optim"):  # it works around a fault of torch's own compiler
        return NONE
    raise GraphBreak("the program asks for a graph break", "Remove the call of `graph_break`.")


@models(mark_dynamic, *(f"torch._dynamo.decorators.{name}" for name in _MARKS))
def mark(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    """Marks are for a compiled function's inputs, and say nothing inside it."""
    return NONE


@models("torch._dynamo.mutation_guard.GenerationTracker.tag")
def tag_module(tracer: TorchTracer, cls: Value, module: Value) -> Value:
    """Once torch's own compiler has run, it notes each new module for itself."""
    return NONE


@models(torch.compiler.cudagraph_mark_step_begin)
def mark_step(tracer: TorchTracer) -> Value:
    return NONE


@rule
def marked_function(target: Any) -> Model | None:
    if type(target) is torch.jit.ScriptFunction:
        inlines = "_torchdynamo_inline" in vars(target)
        return partial(_call_inner, target, "_torchdynamo_inline") if inlines else _torchscript
    if type(target) is not types.FunctionType:
        return None
    name, marks = target.__code__.co_qualname, vars(target)
    if str(target.__globals__.get("__name__")).startswith("torch._"):
        if name in _DISABLING and str(target.__module__).startswith("torch.optim."):  # torch's compiler did this
            return partial(_call_inner, target, "_torchdynamo_orig_callable")
        if name in _DISABLING:
            return _disabled
        if name == _COMPILING and "_torchdynamo_orig_callable" in marks:
            return partial(_call_inner, target, "_torchdynamo_orig_callable")
        if name == _DISABLING_LAZILY:
            return _lazily_disabled(target)
    return None


def _lazily_disabled(wrapper: types.FunctionType) -> Model:
    """torch hides these from its own compiler. Two of them are well worth tracing."""
    name = f"{wrapper.__module__}.{wrapper.__qualname__}"
    if name == "torch.utils.checkpoint.checkpoint":
        return checkpoint
    return partial(_call_inner, wrapper, "__wrapped__") if name.endswith("Optimizer.zero_grad") else _for_real


def _for_real(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    raise RunInCPython


def _disabled(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    raise GraphBreak("a call of a function under `torch.compiler.disable`", "Remove the decorator.")


def _torchscript(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    raise GraphBreak("a call of TorchScript code", "Call the Python that it was made from.")


models(torch.ScriptMethod.__call__)(_torchscript)


def _call_inner(wrapper: Any, name: str, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    inner = tracer.env.found(getattr(wrapper, name), tracer.env.refer_to(wrapper).attribute(name))
    return tracer.call(inner, args, kwargs)
