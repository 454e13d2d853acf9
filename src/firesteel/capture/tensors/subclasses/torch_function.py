"""Offers a call to the active torch function mode and to its arguments' `__torch_function__`, as torch's C code does.

torch's Python functions make that offer themselves, so they are simply traced. A side exit inside an override leaves
the whole call to CPython.
"""

import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from firesteel.capture.interpreter.calls import run_model
from firesteel.capture.interpreter.exits import GraphBreak, Raised, RunInCPython, WillRaise
from firesteel.capture.interpreter.hash_tables import new_keywords
from firesteel.capture.interpreter.tracer import Keywords, Model, Outcome, wraps_models
from firesteel.capture.interpreter.values import ABSENT, NONE, NOT_IMPLEMENTED, Const, Known, Value, Virtual, new_tuple
from firesteel.capture.tensors.jagged import rules as jagged_rules
from firesteel.capture.tensors.jagged.values import is_jagged
from firesteel.capture.tensors.recording.op_arguments import has_torch_function, is_wrapper
from firesteel.capture.tensors.recording.operator_calls import RESHAPING, SPECIAL_METHODS, run_in_cpython
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.capture.tensors.subclasses import torch_dispatch
from firesteel.capture.tensors.subclasses.instances import (
    Twins,
    in_dispatch_order,
    operands_in,
    outline_of,
    stand_in_for,
)
from firesteel.support.interrupts import synchronous
from firesteel.torch_api import overrides
from firesteel.torch_api.autograd import set_grad_enabled
from firesteel.torch_api.tracing import OPERATOR_NAMESPACES, OPERATOR_TYPES, TensorBase

_PYTHON_MODULES = frozenset(
    "torch._tensor torch.functional torch.nn.functional torch.masked._ops torch._jit_internal".split()
)
# The models of these leave out calls that the function makes, and an override would miss them.
_SHORTCUTS = frozenset(
    """torch.get_default_device torch.autograd.grad torch.nn.modules.module.Module._apply
    torch.autograd.profiler.record_function.__enter__ torch.nn.modules.rnn.RNNBase.check_hidden_size
    torch.nn.modules.transformer.TransformerEncoder.forward torch.nn.modules.transformer._detect_is_causal_mask
    torch.optim.optimizer._get_value""".split()
)
# Eager runs the functions that these are given, or runs them again, outside the modes that are active at the call.
_CALLING_BACK = ("torch._higher_order_ops.", "torch.utils.checkpoint.checkpoint")
_NEVER_OFFERED = frozenset({"as_subclass", "__getattribute__", "__setattr__", "__delattr__"})

# What a wrapper answers from its outline, with no operator.
_OF_THE_OUTLINE = frozenset(
    """shape dtype device layout ndim itemsize nbytes size stride dim ndimension numel nelement element_size get_device
    is_contiguous is_floating_point is_complex is_signed is_conj is_neg is_same_size result_type _parse_to is_cpu
    is_cuda is_meta is_mps is_xpu is_xla is_sparse is_sparse_csr is_mkldnn is_nested is_quantized""".split()
)
_OUTLINE_FIELDS = {"storage_offset": "offset", "requires_grad": "requires_grad"}
# These concern the very object, where its twin is only an alias.
_OF_THE_OBJECT = RESHAPING | frozenset(
    """grad _grad grad_fn is_leaf retains_grad _base _version output_nr retain_grad register_hook requires_grad_
    is_inference __set__""".split()
)


@wraps_models
def overridable(target: Any, model: Model) -> Model:
    if model is run_in_cpython:
        return model
    if type(target) is types.FunctionType:
        if target.__globals__.get("__name__") in _PYTHON_MODULES:
            return partial(_python_function, target, model)
        if (name := f"{target.__module__}.{target.__qualname__}") in _SHORTCUTS:
            return partial(_shortcut, target, model)
        return partial(_outside_modes, target, model) if name.startswith(_CALLING_BACK) else model
    return partial(_built_in, target, model) if _may_be_offered(target) else model


def _may_be_offered(target: Any) -> bool:
    if type(target) in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return target.__objclass__ is TensorBase and target.__name__ not in _NEVER_OFFERED
    if target is torch.device or target is set_grad_enabled or issubclass(type(target), OPERATOR_TYPES):
        return True
    is_built_in = type(target) is types.BuiltinFunctionType and not target.__name__.startswith("__")
    return is_built_in and any(getattr(each, target.__name__, None) is target for each in OPERATOR_NAMESPACES)


def is_overridden(tracer: TorchTracer, operands: Sequence[Value]) -> bool:
    """Model `has_torch_function`."""
    operands = [each for each in operands if not is_jagged(tracer, each)]  # which have rules of their own
    for each in operands:
        if type(each) is Known and is_wrapper(tracer, each) and overrides.outline_of(each.obj) is None:
            outline_of(tracer, each)  # which breaks the graph, ahead of an override that could not be traced far
    state = tracer.graph.overrides
    return state.has_mode or (
        any(has_torch_function(tracer, each) for each in operands) and state.subclasses_are_enabled
    )


def _python_function(function: Any, model: Model, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    operands = list(operands_in(tracer, [*args, *kwargs.values()]))
    if is_overridden(tracer, operands) or any(is_wrapper(tracer, each) for each in operands):
        return tracer.as_written(function, *args, **kwargs)
    if not operands:
        return run_model(tracer, model, args, kwargs)
    return _on_twins(tracer, function.__name__, model, args, kwargs)


def _shortcut(function: Any, model: Model, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    if is_overridden(tracer, list(operands_in(tracer, [*args, *kwargs.values()]))):
        return tracer.as_written(function, *args, **kwargs)
    return run_model(tracer, model, args, kwargs)


def _outside_modes(function: Any, model: Model, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    if tracer.graph.overrides.has_mode:
        raise GraphBreak(f"`{function.__name__}` is called under a TorchFunctionMode", "Enter the mode inside it.")
    return run_model(tracer, model, args, kwargs)


def _built_in(function: Any, model: Model, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    operands = list(operands_in(tracer, [*args, *kwargs.values()]))
    if not (operands or tracer.graph.overrides.has_mode):
        return run_model(tracer, model, args, kwargs)
    return _call(tracer, function, function.__name__, model, operands, args, kwargs)


def overridable_attribute(model: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the model that reads a tensor's C-level attributes, or the one that writes them."""

    def access(tracer: TorchTracer, tensor: Value, name: str, *new: Value) -> Any:
        operands = list(operands_in(tracer, [tensor]))
        if not (operands or tracer.graph.overrides.has_mode):
            return model(tracer, tensor, name, *new)
        if any(each is ABSENT for each in new):
            raise RunInCPython

        def plain(tracer: TorchTracer, tensor: Value, *new: Value) -> Value:
            return model(tracer, tensor, name, *new) or NONE

        function = getattr(vars(TensorBase)[name], "__set__" if new else "__get__")
        return _call(tracer, function, "__set__" if new else name, plain, operands, (tensor, *new), {})

    return access


def _call(
    tracer: TorchTracer,
    function: Any,
    name: str,
    model: Model,
    operands: list[Value],
    args: Sequence[Value],
    kwargs: Keywords,
) -> Value:
    if nested := [each for each in operands if is_jagged(tracer, each)]:
        if len(nested) < len(operands) or tracer.graph.overrides.has_mode:
            raise GraphBreak("a jagged tensor meets another subclass or a TorchFunctionMode")
        return jagged_rules.call(tracer, function, name, model, nested[0], args, kwargs)
    if is_overridden(tracer, operands) and (result := _offer(tracer, function, name, operands, args, kwargs)):
        return result
    if operands and isinstance(function, OPERATOR_TYPES) and not str(function).startswith("aten."):
        raise RunInCPython
    if not any(is_wrapper(tracer, each) for each in operands) or name in _OF_THE_OUTLINE or name in _OF_THE_OBJECT:
        return _on_twins(tracer, name, model, args, kwargs)
    if name in _OUTLINE_FIELDS:
        return outline_of(tracer, operands[0])[_OUTLINE_FIELDS[name]]
    return torch_dispatch.dispatch(tracer, function, args, kwargs)


def _on_twins(tracer: TorchTracer, name: str, model: Model, args: Sequence[Value], kwargs: Keywords) -> Value:
    twins = Twins(tracer)
    positional, named = list(map(twins.unwrap, args)), {key: twins.unwrap(value) for key, value in kwargs.items()}
    if twins.instances and name.partition(".")[0] in _OF_THE_OBJECT:
        raise RunInCPython
    with tracer.graph.overrides.disabled():
        return twins.rewrap(tracer.run(run_model(tracer, model, positional, named)))


def _offer(
    tracer: TorchTracer, function: Any, name: str, operands: list[Value], args: Sequence[Value], kwargs: Keywords
) -> Value | None:
    """Return what an override gives, or None if torch asks none about this call."""
    state = tracer.graph.overrides
    enabled = [each for each in operands if has_torch_function(tracer, each) and state.subclasses_are_enabled]
    overriding = in_dispatch_order(tracer, enabled)
    if (report := _report(tracer, function, overriding, args, kwargs)) is None:
        return None
    # A few methods name only the class of `self`, and do so even if it is `Tensor`.
    order = in_dispatch_order(tracer, [overriding[vars(cls)["number"]] for cls in report.types if cls is not Tensor])
    classes = [Const(tracer.env.type_of(each)) for each in (args[:1] if report.types == (Tensor,) else order)]
    call = [_function_value(report.function), new_tuple(classes), new_tuple(args)]
    call += [new_keywords(tracer, dict(kwargs))] if len(report.arguments) > 1 else []
    is_operator = name in SPECIAL_METHODS and not name.endswith("item__")
    try:
        result = _ask_in_turn(tracer, order, call)
    except Raised as raised:
        if is_operator and tracer.env.is_instance(raised.error, TypeError):
            return NOT_IMPLEMENTED
        raise
    if tracer.env.is_object(result, NotImplemented):
        if is_operator:
            return NOT_IMPLEMENTED
        raise WillRaise(f"no `__torch_function__` implements `{name}`")
    return NONE if name in ("__setitem__", "__set__") else result


def _report(
    tracer: TorchTracer, function: Any, overriding: list[Value], args: Sequence[Value], kwargs: Keywords
) -> overrides.Report | None:
    stand_in = partial(stand_in_for, tracer, list(map(tracer.env.type_of, overriding)))
    positional, named = list(map(stand_in, args)), {key: stand_in(value) for key, value in kwargs.items()}
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):  # the function may be the one that sets it
            report = overrides.report_of(function, positional, named, has_mode=tracer.graph.overrides.has_mode)
    except synchronous(Exception) as error:
        raise WillRaise(f"{type(error).__name__}: {error}") from None
    if report and len(report.arguments[0]) != len(args):
        raise RunInCPython  # torch rearranges these arguments
    return report


def _function_value(function: Any) -> Value:
    if type(function) is not types.MethodWrapperType:
        return Const(function)
    # Each lookup of `Tensor.shape.__get__` makes another.
    accessor = getattr(type(function.__self__), function.__name__)
    return Virtual(types.BuiltinMethodType, __func__=Const(accessor), __self__=Const(function.__self__))


def _ask_in_turn(tracer: TorchTracer, order: list[Value], call: list[Value]) -> Value:
    def ask(overrider: Value) -> Value:
        return tracer.run(tracer.call(tracer.attribute(overrider, "__torch_function__"), call))

    state = tracer.graph.overrides
    result: Value = NOT_IMPLEMENTED
    if state.has_mode:
        mode = state.pop()
        try:
            result = ask(mode)
        finally:
            state.push(mode)
    for operand in order:
        result = ask(operand) if tracer.env.is_object(result, NotImplemented) else result
    return result
