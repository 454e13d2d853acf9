"""Models of `torch.compiler` and `torch._check`, by which a program directs a compiler."""

from __future__ import annotations

import operator
import types
from functools import partial
from typing import Any

import torch

from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, SideExit, WillRaise
from firesteel.capture.interpreter.tracer import Model, Outcome, models, rule
from firesteel.capture.interpreter.values import NONE, Const, Symbolic, Value
from firesteel.capture.tensors.models.shared import as_written, caller_is_in, run_in_cpython
from firesteel.capture.tensors.models.torch_autograd import checkpoint
from firesteel.capture.tensors.recording.symbolic_numbers import assume
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.marks import mark_dynamic
from firesteel.torch_api.compiler_marks import is_allowed_in_graph
from firesteel.torch_api.tracing import private

_DISABLING = {
    "DisableContext.__call__.<locals>._fn",
    "get_nonrecursive_disable_wrapper.<locals>.nonrecursive_disable_wrapper",
}
_COMPILING = "_TorchDynamoContext.__call__.<locals>.compile_wrapper"
_DISABLING_LAZILY = "_disable_dynamo.<locals>.inner"
_MARKS = "mark_dynamic maybe_mark_dynamic mark_static mark_unbacked mark_static_address".split()


@models(
    torch.compiler.is_compiling,
    torch.compiler.is_dynamo_compiling,
    "torch._utils.is_compiling",
    "torch._dynamo.external_utils.is_compiling",
)
def is_compiling(tracer: TorchTracer) -> Value:
    """Answer False to torch's own code, which would otherwise change its results or expect its own compiler."""
    if caller_is_in(tracer, "") and not caller_is_in(tracer, "_utils.py") and not caller_is_in(tracer, "_dynamo"):
        return Const(False)
    tracer.retrace.asked_compiling = True
    return Const(tracer.retrace.compiling)


@models("torch._dynamo.decorators.graph_break")
def graph_break(tracer: TorchTracer, msg: Value = NONE) -> Value:
    if caller_is_in(tracer, "optim"):  # it works around a fault of torch's own compiler
        return NONE
    raise GraphBreak("the program asks for a graph break", "Remove the call of `graph_break`.")


@models(
    mark_dynamic,  # marks are for a compiled function's inputs, and mean nothing inside it
    *(f"torch._dynamo.decorators.{name}" for name in _MARKS),
    "torch._dynamo.mutation_guard.GenerationTracker.tag",  # once Dynamo has run, it notes each new module for itself
    torch.compiler.cudagraph_mark_step_begin,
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
        return tracer.run(as_written(tracer, function, *args, **kwargs))
    except SideExit:
        del tracer.frames[floor:]
        refused.add(call)
        raise RunInCPython from None


@rule
def marked_function(target: Any) -> Model | None:
    if type(target) is torch.jit.ScriptFunction:
        inlines = "_torchdynamo_inline" in vars(target)
        return partial(_call_inner, target, "_torchdynamo_inline") if inlines else _torchscript
    if type(target) is not types.FunctionType:
        return None
    name = target.__code__.co_qualname
    if str(target.__globals__.get("__name__")).startswith("torch._"):
        if name in _DISABLING and str(target.__module__).startswith("torch.optim."):  # torch's compiler did this
            return partial(_call_inner, target, "_torchdynamo_orig_callable")
        if name in _DISABLING:
            return _disabled
        if name == _COMPILING and "_torchdynamo_orig_callable" in vars(target):
            return partial(_call_inner, target, "_torchdynamo_orig_callable")
        if name == _DISABLING_LAZILY:
            return _lazily_disabled(target)
    return None


def _lazily_disabled(wrapper: types.FunctionType) -> Model:
    """Model a function that torch hides from its own compiler. Two of them are worth tracing."""
    name = f"{wrapper.__module__}.{wrapper.__qualname__}"
    if name == "torch.utils.checkpoint.checkpoint":
        return checkpoint
    return partial(_call_inner, wrapper, "__wrapped__") if name.endswith("Optimizer.zero_grad") else run_in_cpython


def _disabled(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    raise GraphBreak("a call of a function under `torch.compiler.disable`", "Remove the decorator.")


def _torchscript(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    raise GraphBreak("a call of TorchScript code", "Call the Python that it was made from.")


models(torch.ScriptMethod.__call__)(_torchscript)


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
