"""Builtins that look at the frame that calls them, and imports."""

from __future__ import annotations

import abc
import builtins
import functools
import importlib
import importlib.util
import inspect
import sys
from typing import TYPE_CHECKING

import torch

from firesteel.capture.bytecode import only_defines_methods
from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, SkipFrame
from firesteel.capture.interpreter.registry import builds, models
from firesteel.capture.interpreter.values import NONE, Const, Deferred, Value, Virtual, is_const
from firesteel.runtime.cache.references import is_immutable
from firesteel.runtime.polyfills import operations

if TYPE_CHECKING:
    from firesteel.capture.emit.epilogue import Writer
    from firesteel.capture.interpreter.tracer import Tracer


_NEW_CLASS = functools.partial(
    SkipFrame, "a class is defined, a new one on every call", "Define the class outside the compiled function."
)


def _needs_the_frame(name: str) -> object:
    def model(tracer: Tracer, /, *args: Value, **kwargs: Value) -> Value:
        raise SkipFrame(f"`{name}()` needs a real frame", "Move it into a small function of its own.")

    return model


_READ_FRAMES = [function for name, function in vars(sys).items() if name in ("_getframe", "_getframemodulename")]
for _function in (locals, eval, exec, breakpoint, *_READ_FRAMES, inspect.currentframe, inspect.stack):
    models(_function)(_needs_the_frame(_function.__name__))  # type: ignore[type-var]

models(globals)(lambda tracer: tracer.env.field(tracer.frames[-1].function, "__globals__"))


@models(builtins.__build_class__)
def define_class(tracer: Tracer, body: Value, name: Value, /, *bases: Value, **keywords: Value) -> Value:
    """Where defining a class has no effect, it is put off. Libraries define some that most calls never touch."""
    code = tracer.constant(tracer.env.field(body, "__code__"))
    if keywords or code in tracer.retrace.used_classes or not only_defines_methods(code):
        raise _NEW_CLASS()
    if not all(_is_extended_quietly(tracer, base) for base in bases):
        raise _NEW_CLASS()
    return Virtual(Deferred, code)


def _is_extended_quietly(tracer: Tracer, base: Value) -> bool:
    if tracer.env.type_of(base) not in (type, abc.ABCMeta, type(torch.autograd.Function)):
        return False
    hook = tracer.class_attribute(tracer.constant(base), "__init_subclass__")
    return is_const(hook, vars(object)["__init_subclass__"]) and not is_immutable(tracer.constant(base))


@builds(Deferred)
def build_class(writer: Writer, cls: Virtual) -> str:
    retrace = writer.tracer.retrace
    retrace.used_classes.add(cls.content)
    retrace.restart()


@models(print)
def print_(tracer: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    raise GraphBreak("`print` must see real values", "Print outside the compiled function, or accept the split.")


def _imported(tracer: Tracer, name: str) -> Value:
    """A module that is loaded already. CPython runs a first import, which happens only once."""
    modules = tracer.compute(sys.modules, "{}.modules", Const(sys))
    module = tracer.table(modules).get(Const(name))
    if module is None or tracer.env.is_object(module, None):
        raise RunInCPython
    return module


@models(operations.import_name)
def import_name(tracer: Tracer, scope: Value, name: Value, wanted: Value, level: Value) -> Value:
    path, names, dots = tracer.constant(name), tracer.constant(wanted), tracer.constant(level)
    if dots:
        package = tracer.constant(tracer.table(scope).get(Const("__package__")) or NONE)
        if not package:
            raise RunInCPython
        path = importlib.util.resolve_name("." * dots + path, package)
    module = _imported(tracer, path)
    if not names:
        return _imported(tracer, path.partition(".")[0])
    if not all(tracer.truth(tracer.apply(hasattr, module, Const(part))) for part in names):
        raise RunInCPython  # perhaps a submodule that is yet to be imported
    return module


@models(importlib.import_module)
def import_module(tracer: Tracer, name: Value, package: Value = NONE) -> Value:
    return _imported(tracer, importlib.util.resolve_name(tracer.constant(name), tracer.constant(package)))
