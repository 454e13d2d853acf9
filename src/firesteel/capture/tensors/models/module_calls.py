"""The common paths through `nn.Module`'s own Python, which would otherwise be a third of all tracing.

Each leaves the guards that tracing would. Off the common path, the real function is traced.
"""

from __future__ import annotations

from typing import Any

from torch.nn import Module
from torch.nn.modules import module as torch_module

from firesteel.capture.interpreter import attributes
from firesteel.capture.interpreter.frames import Outcome
from firesteel.capture.interpreter.registry import models
from firesteel.capture.interpreter.values import Const, Known, Value, Virtual
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer

HOOKS = ("_backward_hooks", "_backward_pre_hooks", "_forward_hooks", "_forward_pre_hooks")
MEMBERS = ("_parameters", "_buffers", "_modules")
_CALL, _CALL_IMPL, _GET = (vars(Module)[name] for name in ("_wrapped_call_impl", "_call_impl", "__getattr__"))


def _unless_patched(function: Any) -> list[Any]:
    """A library may have put its own function there before we were imported."""
    return [function] if function.__globals__ is _CALL_IMPL.__globals__ is vars(torch_module) else []


def _traced(tracer: TorchTracer, function: Any, /, *args: Value, **kwargs: Value) -> Outcome:
    return tracer.inline(tracer.env.known(function, tracer.env.refer_to(function), typed=True), *args, **kwargs)


@models(*_unless_patched(_GET))
def get_member(tracer: TorchTracer, module: Value, name: Value, /) -> Outcome:
    own = attributes.instance_table(tracer, module)
    for kind in MEMBERS:
        members = own.get(Const(kind))
        if members is None or tracer.env.type_of(members) is not dict:
            break
        if (found := tracer.table(members).get(name)) is not None:
            return found
    return _traced(tracer, _GET, module, name)


@models(*_unless_patched(_CALL))
def call_module(tracer: TorchTracer, module: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    if type(module) is not Known or not _only_calls_forward(tracer, module):
        return _traced(tracer, _CALL, module, *args, **kwargs)
    return tracer.call(tracer.attribute(module, "forward"), args, kwargs)


def _only_calls_forward(tracer: TorchTracer, module: Known) -> bool:
    env = tracer.env

    def stored(name: str) -> Value | None:
        found = attributes.on_object(tracer, module, name)
        return found if isinstance(found, Value) else None

    lookup = tracer.class_attribute(env.type_of(module), "__getattribute__")
    if type(lookup) is not Const:
        return False
    compiled, method = stored("_compiled_call_impl"), stored("_call_impl")
    if compiled is None or not env.is_object(compiled, None) or type(method) is not Virtual:
        return False
    function = method.fields.get("__func__")
    if type(function) is not Known or function.obj is not _CALL_IMPL:
        return False
    env.constant(function)
    tracer.graph.state.require_plain_dispatch()  # which rules out torch.jit.trace
    everywhere = tracer.table(env.field(function, "__globals__"))
    hooks = [*map(stored, HOOKS), *[everywhere.get(Const(f"_global{name}")) for name in HOOKS]]
    return all(each is not None and _is_empty(tracer, each) for each in hooks)


def _is_empty(tracer: TorchTracer, hooks: Value) -> bool:
    if type(hooks) is Known and isinstance(hooks.obj, dict) and not hooks.obj:
        if tracer.env.canonical(hooks).content is None:  # so the program has not added one itself
            return not tracer.env.truth(hooks)
    return not tracer.truth(hooks)
