"""Models of TorchScript's functions, methods and modules. Their graphs are traced as Python."""

import operator
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from firesteel.capture.interpreter.attributes import ON_DEMAND
from firesteel.capture.interpreter.exits import GraphBreak, Raised, RunInCPython, SideExit
from firesteel.capture.interpreter.tracer import Keywords, Outcome, Tracer, models, register_in
from firesteel.capture.interpreter.values import NONE, Concrete, Const, Symbolic, Value, Virtual
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.guards.sources import literal
from firesteel.torch_api import torchscript
from firesteel.torch_api.autograd import any_autocast_enabled

HINT = "Call the Python that it was made from, or accept the split."
_CALLS = [vars(cls)["__call__"] for cls in (torch.ScriptMethod, torch.jit.ScriptFunction)]


class _Refusal(NamedTuple):
    script: int  # its id
    reason: str | None  # of a graph break


def call_script(script: Any, /, *args: Any, **kwargs: Any) -> Any:
    return script(*args, **kwargs)


@models(type(_CALLS[0]).__get__)
def bind_extension_method(tracer: TorchTracer, method: Value, obj: Value, owner: Value = NONE) -> Value:
    if not (isinstance(method, Concrete) and any(method.obj is each for each in _CALLS)):
        raise GraphBreak(f"a method of a {tracer.env.type_of(obj).__name__}, which is not Python code and has no model")
    return Virtual(types.MethodType, __func__=Const(call_script), __self__=obj)


@models(call_script)
def trace_script(tracer: TorchTracer, script: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    """The graph is traced in one step, since only TorchScript can run a part of it, or word its errors."""
    assert isinstance(script, Concrete)
    refused, stack, floor = tracer.retrace.refused_calls, tracer.stack(), len(tracer.frames)
    earlier = (each for each, at in refused if type(each) is _Refusal and each.script == id(script.obj) and at == stack)
    if (refusal := next(earlier, None)) is None:
        try:
            return _trace_graph(tracer, script, args, kwargs)
        except (SideExit, Raised) as stop:
            del tracer.frames[floor:]
            refused.add((_Refusal(id(script.obj), stop.reason if isinstance(stop, GraphBreak) else None), stack))
            tracer.retrace.restart()  # without what the part that was traced has done
    _translation(tracer, script)  # for its guard, since another graph may fare better
    if refusal.reason is None:
        raise RunInCPython
    raise GraphBreak(f"a call of TorchScript code, in which {refusal.reason}", HINT)


def _translation(tracer: TorchTracer, script: Concrete) -> Value:
    function = tracer.compute(torchscript.translation(script.obj), torchscript.translation, script)
    graph = tracer.table(tracer.env.field(function, "__globals__")).get(Const("_graph"))
    assert graph is not None
    tracer.env.constant(tracer.env.field(graph, "__code__"))
    return function


def _trace_graph(tracer: TorchTracer, script: Concrete, args: Sequence[Value], kwargs: Keywords) -> Value:
    graph, env = tracer.graph, tracer.env
    with graph.on_fakes(symbolic=False):
        if any_autocast_enabled() or graph.overrides.has_mode or graph.modes.default_device:
            raise GraphBreak("autocast or a torch function mode would not act as it does on Python")
    if env.type_of(script) is torch.ScriptMethod:
        args = env.found(script.obj.owner, env.source_of(script).attribute("owner")), *args
    return tracer.run(tracer.call(_translation(tracer, script), args, kwargs))


@models(torchscript.untranslated)
def untranslated(tracer: TorchTracer, what: Value) -> Value:
    raise GraphBreak(f"{tracer.constant(what)} is not compiled")


@models(torchscript.int64)
def int64(tracer: TorchTracer, number: Value) -> Value:
    """The graph's own numbers have 64 bits already."""
    if type(number) is Symbolic or tracer.truth(tracer.apply(operator.lt, tracer.apply(abs, number), Const(1 << 63))):
        return number
    raise GraphBreak("an int overflows")


@models(torchscript.attribute)
def attribute(tracer: TorchTracer, module: Value, name: Value) -> Value:
    if not isinstance(module, Concrete) or type(module.obj) is not torch.ScriptModule:
        raise GraphBreak("an attribute of a TorchScript object is read")
    key = tracer.constant(name)
    script: Any = module.obj
    return tracer.env.found(script.getattr(key), tracer.env.source_of(module).method("getattr", literal(key)))


@register_in(ON_DEMAND, torch.jit.RecursiveScriptModule)
def member(tracer: Tracer, module: Value, name: str) -> Value | None:
    """A script module fetches its members from C++, and keeps its methods once they are asked for."""
    if not (isinstance(module, Concrete) and torchscript.has_member(module.obj, name)):
        return None
    return tracer.env.found(getattr(module.obj, name), tracer.env.source_of(module).attribute(name))
