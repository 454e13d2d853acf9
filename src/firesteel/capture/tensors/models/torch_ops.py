"""Operators reached through `torch.ops`, custom ones among them, and calls that other processes take part in."""

from __future__ import annotations

import sys
import types
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture.interpreter.exits import Restart, RunInCPython, throw
from firesteel.capture.interpreter.registry import Model, models, rule
from firesteel.capture.interpreter.values import Const, Known, Value
from firesteel.capture.tensors.models import custom_operators
from firesteel.capture.tensors.recording.operator_calls import is_operator_name, record
from firesteel.guards.kinds import Truth
from firesteel.guards.sources import literal, named
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.tracing import OPERATOR_TYPES

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer

# Their Python steers communication, streams and sharded storage. The computation between such calls is compiled.
_DISTRIBUTED = ("torch.distributed.", "torch.nn.parallel.")
_DISTRIBUTED_QUESTIONS = frozenset("get_rank get_world_size get_backend is_initialized".split())
_DISTRIBUTED_WRAPPERS = frozenset("forward _run_ddp_forward _inside_ddp_forward no_sync __getattr__".split())


@rule
def registered_operator(target: Any) -> Model | None:
    if not isinstance(target, OPERATOR_TYPES):
        return None
    namespace, name = str(target).split(".")[:2]
    if namespace in ("aten", "prims"):
        return partial(_record, target) if namespace == "prims" or is_operator_name(name) else None
    return partial(custom_operators.call, target)


def _record(operator: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    return record(tracer, operator, args, kwargs)


def _for_real(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    raise RunInCPython


@models(*(f"torch._ops.{owner}.__getattr__" for owner in ("_Ops", "_OpNamespace", "OpOverloadPacket")))
def load_operator(tracer: TorchTracer, owner: Value, name: Value) -> Value:
    """torch makes these objects on demand and keeps them, so a second trace finds them in plain sight."""
    real, key = tracer.constant(owner), tracer.constant(name)
    try:
        getattr(real, key)
    except synchronous(AttributeError) as error:
        tracer.env.guard(Truth(named("hasattr").call(tracer.env.source_of(owner), literal(key)), False))
        throw(AttributeError, str(error))
    if key not in vars(real):
        return tracer.compute(getattr(real, key), getattr, owner, Const(key))
    raise Restart


@rule
def distributed_call(target: Any) -> Model | None:
    if type(target) is types.FunctionType:
        module, name = str(target.__globals__.get("__name__")), target.__name__
        if module == "torch.distributed.distributed_c10d" and name in _DISTRIBUTED_QUESTIONS:
            return partial(_ask, target)
        steers = module.startswith(_DISTRIBUTED) and name not in _DISTRIBUTED_WRAPPERS
        return _for_real if steers else None
    work = getattr(sys.modules.get("torch.distributed"), "Work", None)
    return _for_real if work is not None and getattr(target, "__func__", target) is work.wait else None


def _ask(function: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    values = [*args, *kwargs.values()]  # each has one parameter, the group
    reals = [value.obj for value in values if isinstance(value, (Const, Known))]
    if len(reals) < len(values) or not torch.distributed.is_initialized():
        raise RunInCPython
    env = tracer.env
    return env.found(function(*reals), env.refer_to(function).call(*map(env.source_of, values)))
