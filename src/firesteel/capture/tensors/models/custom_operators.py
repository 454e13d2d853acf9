"""Custom operators. Whatever its schema says, the code of one may read or change Python's state, so it commits.

A commit takes back the answer of `is_compiling()`, though, and code that has asked is often written for one graph only
under that answer. There an operator stays in the graph if its bytecode shows that it does nothing but compute.
"""

from __future__ import annotations

import dis
import types
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture.interpreter.exits import RunInCPython, SideExit
from firesteel.capture.interpreter.values import Const, Known, Value
from firesteel.capture.tensors.recording.op_arguments import Arguments
from firesteel.capture.tensors.recording.operator_calls import is_operator_name, record
from firesteel.torch_api import operators
from firesteel.torch_api.autograd import any_autocast_enabled
from firesteel.torch_api.tracing import OPERATOR_NAMESPACES, TensorBase

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer

_HARMLESS_GLOBALS = (
    torch,
    torch.nn.functional,
    abs,
    enumerate,
    float,
    int,
    len,
    list,
    max,
    min,
    range,
    sum,
    tuple,
    zip,
)
_HARMLESS_ATTRIBUTES = frozenset("T append device dtype functional mT ndim nn shape".split())
_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")


def call(target: Any, tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Value:
    if tracer.retrace.compiling and tracer.retrace.asked_compiling:
        try:
            if _only_computes(tracer, target) and _reaches_its_kernel_at_once(tracer, [*args, *kwargs.values()]):
                return record(tracer, target, args, kwargs)
        except SideExit:
            pass
    raise RunInCPython


def _reaches_its_kernel_at_once(tracer: TorchTracer, values: Iterable[Value]) -> bool:
    """Autograd would run more of the user's code, and autocast or a default device would act inside the kernel."""
    operands = Arguments(tracer, specialise=False, arrays=False)
    for value in values:
        operands.convert(value)
    with tracer.graph.faking(symbolic=False):
        needs_history = torch.is_grad_enabled() and any(step.example.requires_grad for step in operands.steps)
        return not (needs_history or any_autocast_enabled() or tracer.graph.state.default_device)


def _only_computes(tracer: TorchTracer, target: Any) -> bool:
    """Whether the operator's code can reach nothing but its arguments, torch's operators and a few builtins."""
    env, overloads = tracer.env, operators.overloads_of(target)
    if len(overloads) != 1 or operators.written_parameters(op := overloads[0]) or not operators.results(op):
        return False
    real = operators.python_kernel(op)
    if type(real) is not types.FunctionType or real.__closure__ or real.__defaults__ or real.__kwdefaults__:
        return False
    kernel = env.found(real, env.refer_to(operators.python_kernel).call(env.refer_to(op)))
    code = env.constant(env.field(kernel, "__code__"))
    if any(type(constant) is types.CodeType for constant in code.co_consts):
        return False
    uses = (each for each in dis.get_instructions(code) if each.opcode in dis.hasname)
    return all(_is_harmless(tracer, kernel, use.opname, use.argval) for use in uses)


def _is_harmless(tracer: TorchTracer, kernel: Value, opname: str, name: str) -> bool:
    if opname in _ATTRIBUTE_READS:
        return name in _HARMLESS_ATTRIBUTES or isinstance(vars(torch).get(name), torch.dtype) or _computes(name)
    if opname != "LOAD_GLOBAL":
        return False
    scopes = (tracer.table(tracer.env.field(kernel, scope)) for scope in ("__globals__", "__builtins__"))
    value = next((found for scope in scopes if (found := scope.get(Const(name))) is not None), None)
    is_listed = isinstance(value, (Const, Known)) and any(value.obj is each for each in _HARMLESS_GLOBALS)
    return value is not None and is_listed and tracer.env.constant(value) is not None


def _computes(name: str) -> bool:
    """Whether the name is that of an operator, and of none that draws random numbers."""
    is_bound = any(hasattr(owner, name) for owner in (TensorBase, *OPERATOR_NAMESPACES))
    draws = any(torch.Tag.nondeterministic_seeded in op.tags for op in operators.overloads(name))
    return is_bound and is_operator_name(name) and not draws
