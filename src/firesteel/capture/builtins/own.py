"""firesteel's own wrappers and marks, as the tracer meets them inside a program."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from firesteel import marks
from firesteel.capture.interpreter import attributes
from firesteel.capture.interpreter.exits import GraphBreak
from firesteel.capture.interpreter.frames import Outcome
from firesteel.capture.interpreter.registry import Model, models, rule
from firesteel.capture.interpreter.values import Const, Value
from firesteel.runtime.proxy import Compiled, CompiledModule, Method
from firesteel.runtime.redirect import ForwardRedirect

if TYPE_CHECKING:
    from firesteel.capture.interpreter.tracer import Tracer


def _target(tracer: Tracer, wrapper: Value) -> Value:
    return tracer.items(tracer.env.field(wrapper, "_firesteel")).all()[0]


@models(Compiled.__call__)
def call_compiled(tracer: Tracer, wrapper: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    """What is compiled on its own joins the graph of a compiled caller."""
    return tracer.call(_target(tracer, wrapper), args, kwargs)


@models(Method.__call__)
def call_method(tracer: Tracer, method: Value, proxy: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    return tracer.call(tracer.env.field(method, "__wrapped__"), [_target(tracer, proxy), *args], kwargs)


@models(ForwardRedirect.__call__)
def call_redirect(tracer: Tracer, redirect: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    return tracer.call(tracer.env.field(redirect, "__wrapped__"), args, kwargs)


@models(CompiledModule.__getattribute__)
def get_through(tracer: Tracer, proxy: Value, name: Value) -> Outcome:
    return attributes.get(tracer, _target(tracer, proxy), tracer.constant(name))


@models(CompiledModule.__setattr__)
def set_through(tracer: Tracer, proxy: Value, name: Value, value: Value) -> Outcome:
    return tracer.call(Const(setattr), [_target(tracer, proxy), name, value])


@models(marks.graph_break)
def graph_break(tracer: Tracer) -> Value:
    raise GraphBreak("`graph_break()` asks for one", "Remove the call.")


def _disabled(tracer: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    raise GraphBreak("a function under `disable` is called", "Remove the decorator to have it compiled.")


@rule
def disabled(target: Any) -> Model | None:
    return _disabled if marks.is_disabled(target) else None


@models("firesteel.api.compile")
def compile_inside(tracer: Tracer, model: Value | None = None, **options: Value) -> Value:
    if model is None or tracer.env.is_object(model, None):
        raise GraphBreak("`firesteel.compile` makes a decorator inside compiled code", "Apply it outside.")
    return model
