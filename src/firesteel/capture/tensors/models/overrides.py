"""Models of what makes instances of tensor subclasses, and of what steers `__torch_function__` and its modes."""

from typing import Any

import torch
from torch import Tensor

from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, WillRaise
from firesteel.capture.interpreter.tracer import models, models_each, polyfills
from firesteel.capture.interpreter.values import NONE, Const, Value, Virtual, new_tuple
from firesteel.capture.tensors.recording.op_arguments import has_torch_dispatch, is_tensor, is_wrapper, needs_dispatch
from firesteel.capture.tensors.recording.operator_calls import record
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.capture.tensors.subclasses import instances, torch_dispatch
from firesteel.capture.tensors.subclasses.torch_function import is_overridden
from firesteel.torch_api import operators, overrides
from firesteel.torch_api.autograd import no_torch_function
from firesteel.torch_api.overrides import subclasses_disabled
from firesteel.torch_api.tracing import TensorBase, function_mode_count, private

FALSE = Const(False)


# Instances


def _instance_over(tracer: TorchTracer, cls: Value, view: Any, tensor: Value) -> Value:
    """Make an instance of `cls` over `view(tensor)`."""
    real = tracer.constant(cls)
    if not (is_tensor(tracer, tensor) and isinstance(real, type) and issubclass(real, Tensor)):
        raise RunInCPython
    if real is torch.nn.Parameter or is_wrapper(tracer, tensor):
        raise RunInCPython
    if has_torch_dispatch(tracer, real):
        reason = f"a {real.__name__} is made, which has `__torch_dispatch__` and also elements of its own"
        raise GraphBreak(reason, "Make it with `_make_wrapper_subclass`.")
    with tracer.graph.overrides.disabled():
        alias = record(tracer, view, (instances.twin_of(tracer, tensor) if needs_dispatch(tracer, tensor) else tensor,))
    return alias if real is Tensor else instances.new_instance(tracer, real, alias)


@models(Tensor.as_subclass)
def as_subclass(tracer: TorchTracer, tensor: Value, cls: Value) -> Value:
    return _instance_over(tracer, cls, torch.ops.aten.alias.default, tensor)


@models(*private("Tensor._make_subclass"))
def make_subclass(
    tracer: TorchTracer, cls: Value, data: Value, require_grad: Value = FALSE, **policies: Value
) -> Value:
    if policies or tracer.truth(require_grad):  # gradients accumulate in a leaf, so it must be a real tensor
        raise RunInCPython
    return _instance_over(tracer, cls, Tensor.detach, data)


@models(TensorBase.__new__)
def new_tensor(tracer: TorchTracer, cls: Value, /, *args: Value, **kwargs: Value) -> Value:
    with tracer.graph.overrides.disabled():
        takes_a_tensor = len(args) == 1 and not kwargs and is_tensor(tracer, args[0])
        return as_subclass(
            tracer, args[0] if takes_a_tensor else tracer.run(tracer.call(Const(Tensor), args, kwargs)), cls
        )


@models(*private("Tensor._make_wrapper_subclass"))
def make_wrapper(
    tracer: TorchTracer,
    cls: Value,
    size: Value,
    strides: Value = NONE,
    storage_offset: Value = NONE,
    memory_format: Value = NONE,
    dtype: Value = NONE,
    layout: Value = NONE,
    device: Value = NONE,
    pin_memory: Value = FALSE,
    requires_grad: Value = FALSE,
    **policies: Value,
) -> Value:
    env, real = tracer.env, tracer.constant(cls)
    if not (isinstance(real, type) and issubclass(real, Tensor) and has_torch_dispatch(tracer, real)):
        raise WillRaise("a wrapper subclass has no `__torch_dispatch__`")
    if any(map(tracer.truth, (pin_memory, *policies.values()))) or tracer.constant(layout) not in (None, torch.strided):
        raise GraphBreak(f"a {real.__name__} is made, which computes its own sizes or layout", instances.SUBCLASS_HINT)
    options = {"dtype": dtype, "device": Const(torch.device("cpu")) if env.is_object(device, None) else device}
    if env.is_object(strides, None):
        twin = instances.blank(tracer, torch.empty, (size,), {**options, "memory_format": memory_format})
    else:
        twin = instances.blank(tracer, torch.empty_strided, (size, strides), options)
    with tracer.graph.overrides.disabled():
        geometry = [new_tuple(tracer.unpack(tracer.apply(query, twin))) for query in (Tensor.size, Tensor.stride)]
        kinds = [tracer.attribute(twin, name) for name in options]
    offset = Const(0) if env.is_object(storage_offset, None) else storage_offset
    return instances.new_wrapper(tracer, real, [*geometry, offset, *kinds, Const(tracer.truth(requires_grad))])


@models("torch.utils._python_dispatch.return_and_correct_aliasing")
def correct_aliasing(tracer: TorchTracer, func: Value, args: Value, kwargs: Value, out: Value) -> Value:
    """A wrapper's storage holds nothing, so it is enough that a view is tied to its base after the handler."""
    op = tracer.constant(func)
    if not isinstance(op, operators.Operator) or torch.Tag.inplace_view in op.tags:
        raise RunInCPython
    positional = tracer.unpack(args)
    if torch_dispatch.is_view(op):
        views = [out] if is_tensor(tracer, out) else tracer.unpack(out)
        if any(tracer.env.type_of(view) is not tracer.env.type_of(positional[0]) for view in views):
            raise RunInCPython
    if not any(map(operators.is_written, operators.results(op))):
        return out
    named = {tracer.constant(name): value for name, value in tracer.table(kwargs).entries()}
    written = torch_dispatch.written_operands(op, positional, named)
    return written[0] if len(written) == 1 else new_tuple(written)


# The protocol


@models(torch.overrides.has_torch_function_unary, torch.overrides.has_torch_function_variadic)
def any_overrides(tracer: TorchTracer, /, *values: Value) -> Value:
    tracer.graph.modes.require_plain_dispatch()
    return Const(is_overridden(tracer, values))


models(torch.overrides.has_torch_function)(lambda tracer, values: any_overrides(tracer, *tracer.unpack(values)))


@models(torch.overrides.handle_torch_function)
def handle(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    return tracer.run(tracer.as_written(torch.overrides.handle_torch_function, *args, **kwargs))


_NOT_WRAPPED = frozenset(torch.overrides.get_default_nowrap_functions())
models(torch.overrides.get_default_nowrap_functions)(lambda tracer: Const(_NOT_WRAPPED))


@polyfills(no_torch_function)
def call_without_subclasses(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    with subclasses_disabled():
        return func(*args, **(kwargs or {}))


models(overrides.subclasses_are_enabled)(lambda tracer: Const(tracer.graph.overrides.subclasses_are_enabled))
models(overrides.overrides_are_disabled)(lambda tracer: Const(tracer.graph.overrides.are_disabled))
models(*private("_C._is_torch_function_mode_enabled"))(lambda tracer: Const(tracer.graph.overrides.has_mode))


# Blocks that disable it. If a side exit falls inside one, CPython makes the object and enters it.

BLOCKS = (overrides.subclasses_disabled, overrides.overrides_disabled)


@models_each(*BLOCKS)
def new_block(cls: type, tracer: TorchTracer) -> Value:
    block = Virtual(cls)
    tracer.made_at[block] = tracer.step
    return block


@models(*(vars(cls).get("__enter__") for cls in BLOCKS))
def enter_block(tracer: TorchTracer, block: Value) -> Value:
    if type(block) is not Virtual:
        raise RunInCPython
    tracer.graph.overrides.blocks.append(block)
    return NONE


@models(*(vars(cls).get("__exit__") for cls in BLOCKS))
def exit_block(tracer: TorchTracer, block: Value, /, *error: Value) -> Value:
    blocks = tracer.graph.overrides.blocks
    if not blocks or blocks[-1] is not block:
        raise RunInCPython
    blocks.pop()
    return NONE


# The stack of modes


@models(overrides.push_mode)
def push_mode(tracer: TorchTracer, mode: Value) -> Value:
    if not tracer.env.is_object(mode, None):
        tracer.graph.overrides.push(mode)
    return NONE


models(overrides.pop_mode)(lambda tracer: tracer.graph.overrides.pop())


def _whole_stack(tracer: TorchTracer) -> list[Value]:
    if tracer.graph.modes.default_device:  # its mode lies below the user's
        raise RunInCPython
    return tracer.graph.overrides.stack


models(function_mode_count)(lambda tracer: Const(len(_whole_stack(tracer))))


@models(overrides.mode_at)
def mode_at(tracer: TorchTracer, position: Value) -> Value:
    stack = _whole_stack(tracer)
    if (at := tracer.constant(position)) not in range(len(stack)):
        raise RunInCPython
    mode: Value = stack[at]
    return mode
