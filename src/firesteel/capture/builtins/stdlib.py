"""Corners of the standard library that models meet: context variables, warnings, logging, weak references, copies."""

from __future__ import annotations

import contextvars
import copyreg
import functools
import logging
import random
import sys
import threading
import types
import warnings
import weakref
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture.builtins.classes import layout_of
from firesteel.capture.builtins.functions import call_ahead
from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, throw
from firesteel.capture.interpreter.frames import Frame, Outcome
from firesteel.capture.interpreter.registry import Model, builds, gets, models, rule
from firesteel.capture.interpreter.values import NONE, Const, Known, Value, Virtual
from firesteel.runtime import finalizers
from firesteel.runtime.polyfills import stdlib
from firesteel.runtime.polyfills.operations import MISSING

if TYPE_CHECKING:
    from firesteel.capture.emit.epilogue import Writer
    from firesteel.capture.interpreter.tracer import Tracer

_DISPATCH = functools.singledispatch(print).dispatch.__code__

# Each only reads state that compiled code never writes, so it may as well be called among the guards.
for _reader in (threading.get_ident, sys.getrecursionlimit):
    models(_reader)(lambda tracer, /, *args, reader=_reader: call_ahead(tracer, Const(reader), args, {}))


@models(weakref.ref.__call__)
def dereference(tracer: Tracer, reference: Value, /) -> Value:
    """It is asked among the guards, unless something that the program has done since may have freed its object."""
    referent = call_ahead(tracer, Const(weakref.ref.__call__), (reference,), {})
    if tracer.env.writes and tracer.env.is_instance(referent, torch.Tensor):  # as by `p.grad = None`
        raise RunInCPython
    if released := tracer.lifetimes.released(tracer.frames):
        if tracer.truth(call_ahead(tracer, Const(finalizers.may_hold), (referent, *released), {})):
            raise RunInCPython
    return referent


@models(weakref.ref)
def weak_reference(tracer: Tracer, obj: Value, callback: Value = NONE, /) -> Value:
    if not isinstance(obj, (Const, Known)) or not tracer.env.is_object(callback, None):
        raise RunInCPython
    return call_ahead(tracer, Const(weakref.ref), (obj,), {})


@rule
def single_dispatch(target: Any) -> Model | None:
    """Which implementation `functools.singledispatch` picks is looked up in its own cache."""
    if type(target) is not types.FunctionType or target.__code__ is not _DISPATCH:
        return None
    return lambda tracer, cls: call_ahead(tracer, Const(target), (cls,), {})


def _for_real(tracer: Tracer, /, *args: Value, **kwargs: Value) -> Value:
    raise RunInCPython


# What a lock protects must be read after it is taken and written before it is released.
for _lock in (threading.Lock(), threading.RLock()):
    models(*[vars(type(_lock))[name] for name in ("acquire", "release", "__enter__", "__exit__")])(_for_real)

# A draw moves its generator on, so it cannot be made among guards that may yet fail.
models(random.Random.random, random.Random.getrandbits)(_for_real)


# Context variables. A `set` that is reset within the segment is never replayed.


def _tokens(tracer: Tracer, variable: Value) -> list[Virtual]:
    tokens: list[Virtual] = tracer.state.setdefault(("tokens", tracer.env.identify(variable)), [])
    return tokens


@models(contextvars.ContextVar.get)
def get_variable(tracer: Tracer, variable: Value, default: Value | None = None, /) -> Value:
    if tokens := _tokens(tracer, variable):
        return tokens[-1].fields["new"]
    assert isinstance(variable, (Const, Known))
    current = tracer.compute(variable.obj.get(MISSING), "{}.get(MISSING)", variable)
    if not tracer.env.is_object(current, MISSING):
        return current
    if default is None:
        default = call_ahead(tracer, Const(stdlib.default_of), (variable,), {})
    return throw(LookupError, variable) if tracer.env.is_object(default, MISSING) else default


@models(contextvars.ContextVar.set)
def set_variable(tracer: Tracer, variable: Value, value: Value, /) -> Value:
    token = Virtual(contextvars.Token, var=variable, new=value)
    _tokens(tracer, variable).append(token)
    tracer.env.write("{}", token)
    token.content = tracer.env.writes[-1]
    return token


@models(contextvars.ContextVar.reset)
def reset_variable(tracer: Tracer, variable: Value, token: Value, /) -> Value:
    tokens = _tokens(tracer, variable)
    if not tokens or tokens[-1] is not token:
        raise RunInCPython
    tracer.env.writes.remove(tokens.pop().content)
    token.content = None
    return NONE


@builds(contextvars.Token)
def build_token(writer: Writer, token: Virtual) -> str:
    variable = writer.name(token.fields["var"])
    name = writer.define(token, f"{variable}.set({writer.name(token.fields['new'])})")
    if token.content is None:
        writer.lines.append(f"{variable}.reset({name})")
    return name


@gets(contextvars.Token, contextvars.ContextVar)
def context_field(tracer: Tracer, obj: Value, name: str) -> Value:
    if name == "old_value":
        raise RunInCPython
    return tracer.env.field(obj, name)


# Warnings and logging


@models(warnings.warn)
def warn(
    tracer: Tracer, message: Value, category: Value = NONE, stacklevel: Value = Const(1), source: Value = NONE
) -> Value:
    """Issued after the graph, with the other writes, unless a filter would turn it into an error."""
    frames = [frame for frame in tracer.frames if not frame.is_own]
    if (
        not frames
        or _holds_the_log(frames)
        or tracer.truth(call_ahead(tracer, Const(stdlib.may_raise), (message, category), {}))
    ):
        raise RunInCPython
    frame = frames[max(len(frames) - max(tracer.constant(stacklevel), 1), 0)]
    line, scope = frame.lines()[-1], tracer.env.field(frame.function, "__globals__")
    file = tracer.attribute(Const(frame.listing.code), "co_filename")
    operands = (message, category, file, Const(line.number), scope)
    tracer.env.write("{}({}, {}, {}, {}, {})", Const(stdlib.warn_at), *operands)
    return NONE


def _holds_the_log(frames: list[Frame]) -> bool:
    """Whether the program is inside its own `catch_warnings(record=True)`, and so may look for the warning next."""
    log = getattr(vars(warnings).get("_showwarnmsg_impl"), "__self__", None)
    return type(log) is list and any(type(slot) is Known and slot.obj is log for each in frames for slot in each.slots)


def _logs_at(level: int) -> Any:
    def model(tracer: Tracer, logger: Value, /, *args: Value, **kwargs: Value) -> Value:
        if tracer.truth(is_enabled(tracer, logger, Const(level))):
            raise GraphBreak("a logger must see real values", "Log outside the compiled function, or accept the split.")
        return NONE

    return model


@models(logging.Logger.isEnabledFor)
def is_enabled(tracer: Tracer, logger: Value, level: Value) -> Value:
    return call_ahead(tracer, Const(logging.Logger.isEnabledFor), (logger, level), {})


for _name in ("debug", "info", "warning", "error", "critical"):
    models(vars(logging.Logger)[_name])(_logs_at(getattr(logging, _name.upper())))


# `copy.copy` and `copy.deepcopy`


def _reduce(obj: Any) -> tuple[Any, ...]:
    args = obj.__getnewargs__() if hasattr(obj, "__getnewargs__") else ()
    items = iter(obj) if isinstance(obj, list) else None
    entries = iter(obj.items()) if isinstance(obj, dict) else None
    return copyreg.__newobj__, (type(obj), *args), obj.__getstate__(), items, entries  # type: ignore[attr-defined]


@models(object.__reduce_ex__)
def reduce_for_copy(tracer: Tracer, obj: Value, protocol: Value, /) -> Outcome:
    cls = tracer.env.type_of(obj)
    method = tracer.class_attribute(cls, "__reduce__")
    assert isinstance(method, (Const, Known))
    if method.obj is not object.__reduce__:
        return tracer.call(method, [obj])
    if tracer.env.type_of(protocol) is not int or tracer.constant(protocol) < 2:
        raise RunInCPython
    if layout_of(cls) not in (object, list, dict, tuple) or tracer.class_attribute(cls, "__getnewargs_ex__"):
        raise GraphBreak(f"a `{cls.__qualname__}` is copied or pickled")
    return tracer.inline(_reduce, obj)


def _state(obj: Any, slots: tuple[str, ...]) -> Any:
    attributes = dict(getattr(obj, "__dict__", ())) or None
    filled = {name: getattr(obj, name) for name in slots if hasattr(obj, name)}
    return (attributes, filled) if filled else attributes


@models(object.__getstate__)
def get_state(tracer: Tracer, obj: Value, /) -> Outcome:
    members = [name for base in tracer.env.type_of(obj).__mro__[:-1] for name, found in vars(base).items()
               if type(found) is types.MemberDescriptorType]  # fmt: skip
    return tracer.inline(_state, obj, Const(tuple(members)))
