"""The places where `torch.nn` and `torch.distributions` step outside what can be traced."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from firesteel.capture.interpreter import calls
from firesteel.capture.interpreter.exits import RunInCPython, WillRaise
from firesteel.capture.interpreter.frames import Outcome
from firesteel.capture.interpreter.registry import models, polyfills
from firesteel.capture.interpreter.values import NONE, Const, Symbolic, Value, new_tuple
from firesteel.capture.tensors.models.torch_compiler import caller_is_in
from firesteel.capture.tensors.models.torch_modes import change_for_real
from firesteel.capture.tensors.recording.op_arguments import is_tensor
from firesteel.capture.tensors.recording.operator_calls import record
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.tracing import private

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer


@models("torch.nn.modules.lazy.LazyModuleMixin._infer_parameters")
def initialise_lazily(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    raise RunInCPython


def as_written(tracer: TorchTracer, function: Any, *args: Value, **kwargs: Value) -> Outcome:
    return calls.inline(tracer, tracer.env.known(function, tracer.env.refer_to(function), typed=True), args, kwargs)


@models(*private("_C._nn._parse_to"))
def parse_to(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    def example(value: Value) -> Any:
        if not is_tensor(tracer, value):
            return tracer.constant(value)
        return torch.empty(0, **{name: tracer.constant(tracer.attribute(value, name)) for name in ("dtype", "device")})

    try:
        parsed = private("_C._nn._parse_to")[0](*map(example, args), **{k: example(v) for k, v in kwargs.items()})
    except synchronous(TypeError, RuntimeError) as error:
        raise WillRaise(str(error)) from None
    return new_tuple(map(Const, parsed))


@models("torch.nn.modules.module.Module._apply")
def convert_module(tracer: TorchTracer, module: Value, fn: Value, recurse: Value = Const(True)) -> Value:
    """A `forward` often moves a layer to where it already is. Any real conversion happens between two graphs."""
    steps = tracer.graph.size
    if not tracer.truth(tracer.run(tracer.inline(_changes_nothing, module, fn, recurse))) or tracer.graph.size > steps:
        raise RunInCPython
    return module


def _changes_nothing(module: nn.Module, convert: Any, recurse: bool) -> bool:
    return all(convert(each) is each for each in (*module.parameters(recurse), *module.buffers(recurse)))


@models("torch.distributions.utils.lazy_property.__get__")
def get_lazily(tracer: TorchTracer, descriptor: Value, instance: Value, owner: Value = NONE) -> Outcome:
    """A distribution looks its parameters up on its class only to ask which are lazy."""
    if tracer.env.is_object(instance, None) and caller_is_in(tracer, "distributions"):
        return descriptor
    return as_written(tracer, torch.distributions.utils.lazy_property.__get__, descriptor, instance, owner)


@models(torch.batch_norm)
def batch_norm(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
    """With `momentum=None`, a layer works its momentum out from a counter that is a tensor."""
    if len(args) == 9 and type(momentum := args[6]) is Symbolic and not tracer.graph.is_backed(momentum):
        if not any(tracer.env.is_object(each, None) for each in args[3:5]) and tracer.truth(args[5]):
            return tracer.inline(_normalise_and_average, *args)
    return record(tracer, torch.batch_norm, args, kwargs)


def _normalise_and_average(
    input: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, training: bool, momentum: float, *rest: Any
) -> Tensor:
    latest = torch.zeros_like(mean), torch.zeros_like(variance)
    output = torch.batch_norm(input, weight, bias, *latest, training, 1.0, *rest)
    for running, new in zip((mean, variance), latest):
        running.copy_(running * (1 - momentum) + new * momentum)
    return output


@polyfills("torch.nn.attention.sdpa_kernel")
def choose_attention_kernels(*args: Any, **kwargs: Any) -> Iterator[Any]:
    """The choice belongs to the whole process, so it is made between two graphs."""
    block = _enter_kernel_choice(args, kwargs)
    try:
        yield {}
    finally:
        _leave(block)


def _enter_kernel_choice(args: Any, kwargs: Any) -> Any:
    block = torch.nn.attention.sdpa_kernel(*args, **kwargs)
    block.__enter__()
    return block


def _leave(block: Any) -> None:
    block.__exit__(None, None, None)


models(_enter_kernel_choice, _leave)(change_for_real)
