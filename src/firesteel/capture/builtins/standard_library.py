"""Weak references, context variables, warnings, logging, copying, imports, and callables that wrap callables."""

import abc
import builtins
import contextvars
import copyreg
import functools
import importlib
import importlib.util
import inspect
import logging
import operator
import random
import sys
import threading
import types
import warnings
import weakref
from typing import Any

import torch

from firesteel import marks
from firesteel.capture.builtins.classes import CLASS_HINT, layout_of
from firesteel.capture.builtins.operator_dispatch import COMPARISONS
from firesteel.capture.bytecode.decode import only_defines_methods
from firesteel.capture.interpreter import attributes, values
from firesteel.capture.interpreter.environment import PendingWrite
from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, SkipFrame, WillRaise, throw
from firesteel.capture.interpreter.folding import call_in_guards
from firesteel.capture.interpreter.hash_tables import new_keywords
from firesteel.capture.interpreter.tracer import (
    Model,
    Outcome,
    Tracer,
    exits_with,
    gets,
    models,
    models_each,
    polyfills,
    rule,
)
from firesteel.capture.interpreter.values import ABSENT, NONE, Concrete, Const, Known, Value, Virtual, new_tuple
from firesteel.runtime import finalizers
from firesteel.runtime.cache.references import is_immutable
from firesteel.runtime.polyfills import operations, stdlib
from firesteel.runtime.polyfills.operations import MISSING
from firesteel.runtime.proxy import Compiled, CompiledModule, ForwardRedirect, Method

_SPLIT_HINT = "{} outside the compiled function, or accept the split."
_DISPATCH = functools.singledispatch(print).dispatch.__code__

# Each only reads state that compiled code never writes, so it may as well be called among the guards.
models_each(threading.get_ident, sys.getrecursionlimit)(lambda read, tracer, /: call_in_guards(tracer, read))


@models(weakref.ref.__call__)
def dereference(tracer: Tracer, reference: Value, /) -> Value:
    """Read the reference among the guards, unless something that the program has done since may have freed it."""
    referent = call_in_guards(tracer, weakref.ref.__call__, reference)
    if tracer.env.writes and tracer.env.is_instance(referent, torch.Tensor):  # as by `p.grad = None`
        raise RunInCPython
    if released := tracer.released():
        if tracer.truth(call_in_guards(tracer, finalizers.may_hold, referent, *released)):
            raise RunInCPython
    return referent


@models(weakref.ref)
def weak_reference(tracer: Tracer, obj: Value, callback: Value = NONE, /) -> Value:
    if not isinstance(obj, Concrete) or not tracer.env.is_object(callback, None):
        raise RunInCPython
    return call_in_guards(tracer, weakref.ref, obj)


@rule
def single_dispatch(target: Any) -> Model | None:
    """Ask `functools.singledispatch` itself which implementation it picks."""
    if type(target) is not types.FunctionType or target.__code__ is not _DISPATCH:
        return None
    return lambda tracer, cls: call_in_guards(tracer, target, cls)


# What a lock protects must be read after it is taken and written before it is released.
for _lock in (threading.Lock(), threading.RLock()):
    for _name in ("acquire", "release", "__enter__", "__exit__"):
        models(vars(type(_lock))[_name])(exits_with(RunInCPython))

# A draw moves its generator on, so it cannot be made among guards that may yet fail.
models(random.Random.random, random.Random.getrandbits)(exits_with(RunInCPython))


# Context variables. A `set` that is reset within the segment is never replayed.


class _Tokens(dict[Value, list[tuple[Virtual, PendingWrite]]]):
    """For each variable, the tokens that have not been reset, each with the write that makes it real."""


def _tokens(tracer: Tracer, variable: Value) -> list[tuple[Virtual, PendingWrite]]:
    return tracer.scratch(_Tokens).setdefault(tracer.env.identify(variable), [])


@models(contextvars.ContextVar.get)
def get_variable(tracer: Tracer, variable: Value, default: Value | None = None, /) -> Value:
    if tokens := _tokens(tracer, variable):
        return tokens[-1][0].fields["new"]
    assert isinstance(variable, Concrete)
    current = tracer.compute(variable.obj.get(MISSING), contextvars.ContextVar.get, variable, Const(MISSING))
    if not tracer.env.is_object(current, MISSING):
        return current
    if default is None:
        default = call_in_guards(tracer, stdlib.default_of, variable)
    return throw(LookupError, variable) if tracer.env.is_object(default, MISSING) else default


@models(contextvars.ContextVar.set)
def set_variable(tracer: Tracer, variable: Value, value: Value, /) -> Value:
    token = Virtual(contextvars.Token, var=variable, new=value)
    tracer.env.write("{}", token)
    _tokens(tracer, variable).append((token, tracer.env.writes[-1]))
    return token


@models(contextvars.ContextVar.reset)
def reset_variable(tracer: Tracer, variable: Value, token: Value, /) -> Value:
    tokens = _tokens(tracer, variable)
    if not tokens or tokens[-1][0] is not token:
        raise RunInCPython
    tracer.env.writes.remove(tokens.pop()[1])
    token.fields["was_reset"] = NONE
    return NONE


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
    """Issue the warning after the graph, with the other writes, unless a filter would turn it into an error."""
    frames = [frame for frame in tracer.frames if not frame.is_own]
    # Inside its own `catch_warnings(record=True)`, the program may look for the warning next.
    log = getattr(vars(warnings).get("_showwarnmsg_impl"), "__self__", None)
    slots = (slot for frame in frames for slot in frame.slots)
    if not frames or (type(log) is list and any(type(slot) is Known and slot.obj is log for slot in slots)):
        raise RunInCPython
    if tracer.truth(call_in_guards(tracer, stdlib.may_raise, message, category)):
        raise RunInCPython
    frame = frames[max(len(frames) - max(tracer.constant(stacklevel), 1), 0)]
    line, scope = frame.lines()[-1], tracer.env.field(frame.function, "__globals__")
    file = tracer.attribute(Const(frame.listing.code), "co_filename")
    operands = (message, category, file, Const(line.number), scope)
    tracer.env.write("{}({}, {}, {}, {}, {})", Const(stdlib.warn_at), *operands)
    return NONE


@models_each(*[vars(logging.Logger)[name] for name in ("debug", "info", "warning", "error", "critical")])
def log(method: Any, tracer: Tracer, logger: Value, /, *args: Value, **kwargs: Value) -> Value:
    if tracer.truth(is_enabled(tracer, logger, Const(getattr(logging, method.__name__.upper())))):
        raise GraphBreak("a logger must see real values", _SPLIT_HINT.format("Log"))
    return NONE


@models(logging.Logger.isEnabledFor)
def is_enabled(tracer: Tracer, logger: Value, level: Value) -> Value:
    return call_in_guards(tracer, logging.Logger.isEnabledFor, logger, level)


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
    assert isinstance(method, Concrete)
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


# Builtins that look at their caller's frame, and imports


_READ_FRAMES = [function for name, function in vars(sys).items() if name in ("_getframe", "_getframemodulename")]
for _function in (locals, eval, exec, breakpoint, *_READ_FRAMES, inspect.currentframe, inspect.stack):
    _reason = f"`{_function.__name__}()` needs a real frame"
    models(_function)(exits_with(SkipFrame, _reason, "Move it into a small function of its own."))

models(globals)(lambda tracer: tracer.env.field(tracer.frames[-1].function, "__globals__"))


@models(builtins.__build_class__)
def define_class(tracer: Tracer, body: Value, name: Value, /, *bases: Value, **keywords: Value) -> Value:
    """Skip a class definition that has no effect. Libraries define some that most calls never touch."""
    code = tracer.constant(tracer.env.field(body, "__code__"))
    is_inert = not keywords and code not in tracer.retrace.used_classes and only_defines_methods(code)
    if not (is_inert and all(_is_extended_quietly(tracer, base) for base in bases)):
        raise SkipFrame("a class is defined, a new one on every call", CLASS_HINT)
    return Virtual(values.DeferredClass, code=Const(code))


def _is_extended_quietly(tracer: Tracer, base: Value) -> bool:
    if tracer.env.type_of(base) not in (type, abc.ABCMeta, type(torch.autograd.Function)):
        return False
    hook = tracer.class_attribute(tracer.constant(base), "__init_subclass__")
    return values.is_const(hook, vars(object)["__init_subclass__"]) and not is_immutable(tracer.constant(base))


models(print)(exits_with(GraphBreak, "`print` must see real values", _SPLIT_HINT.format("Print")))


def _imported(tracer: Tracer, name: str) -> Value:
    """Return a module that is loaded already. CPython runs a first import, which happens only once."""
    modules = tracer.env.found(sys.modules, tracer.env.refer_to(sys).attribute("modules"))
    module = tracer.table(modules).get(Const(name))
    if module is None or tracer.env.is_object(module, None):
        raise RunInCPython
    return module


@models(operations.import_name)
def import_name(tracer: Tracer, level: Value, wanted: Value, name: Value, scope: Value) -> Value:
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


# Callables that wrap callables: `partial`, the getters of `operator`, and `cmp_to_key`

KeyWrapper: Any = type(functools.cmp_to_key(operator.sub))


def _partial_parts(tracer: Tracer, partial: Value) -> tuple[Value, list[Value], dict[str, Value]]:
    function, args, keywords = (tracer.env.field(partial, name) for name in ("func", "args", "keywords"))
    return function, tracer.unpack(args), {tracer.constant(key): item for key, item in tracer.table(keywords).entries()}


@models(functools.partial.__new__)
def new_partial(tracer: Tracer, cls: Value, function: Value, /, *args: Value, **kwargs: Value) -> Value:
    if not tracer.truth(tracer.apply(callable, function)):
        raise WillRaise("a partial of what cannot be called")
    if tracer.env.type_of(function) is functools.partial and not attributes.instance_table(tracer, function).entries():
        function, earlier, named = _partial_parts(tracer, function)
        args, kwargs = (*earlier, *args), named | kwargs
    return Virtual(tracer.constant(cls), func=function, args=new_tuple(args), keywords=new_keywords(tracer, kwargs))


@models(functools.partial.__call__)
def call_partial(tracer: Tracer, partial: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    function, earlier, named = _partial_parts(tracer, partial)
    if any(isinstance(arg, Known) and arg.obj is getattr(functools, "Placeholder", functools) for arg in earlier):
        raise GraphBreak("a partial with placeholders is called")
    return tracer.call(function, [*earlier, *args], named | kwargs)


@models_each(operator.itemgetter, operator.attrgetter, operator.methodcaller)
def _new_getter(cls: type, tracer: Tracer, first: Value, /, *rest: Value, **kwargs: Value) -> Value:
    names = () if cls is operator.itemgetter else (first, *rest) if cls is operator.attrgetter else (first,)
    if any(tracer.env.type_of(name) is not str for name in names) or (kwargs and cls is not operator.methodcaller):
        raise RunInCPython
    return Virtual(cls, arguments=new_tuple([first, *rest]), keywords=new_keywords(tracer, kwargs))


def _get_each(keys: tuple[Any, ...], obj: Any, are_paths: bool) -> Any:
    found = [functools.reduce(getattr, key.split("."), obj) if are_paths else obj[key] for key in keys]
    return found[0] if len(found) == 1 else tuple(found)


@models_each(operator.itemgetter.__call__, operator.attrgetter.__call__)
def _call_getter(method: Any, tracer: Tracer, getter: Value, obj: Value, /) -> Outcome:
    if isinstance(getter, Concrete):
        reduced = tracer.env.source_of(getter).method("__reduce__")
        keys: Value = tracer.env.found(getter.obj.__reduce__()[1], reduced.item(1))
    else:
        keys = getter.fields["arguments"]
    return tracer.inline(_get_each, keys, obj, Const(method.__objclass__ is operator.attrgetter))


def _call_method(obj: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return getattr(obj, arguments[0])(*arguments[1:], **keywords)


@models(operator.methodcaller.__call__)
def call_method_caller(tracer: Tracer, caller: Value, obj: Value, /) -> Outcome:
    if type(caller) is not Virtual:
        raise GraphBreak("a `methodcaller` that was made outside compiled code is called")
    return tracer.inline(_call_method, obj, caller.fields["arguments"], caller.fields["keywords"])


@polyfills(operator.call)
def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


models(functools.cmp_to_key)(lambda tracer, /, mycmp: Virtual(KeyWrapper, compare=mycmp))
gets(KeyWrapper)(lambda tracer, key, name: NONE if (obj := tracer.env.field(key, name)) is ABSENT else obj)


def _comparison_of(key: Value) -> Value:
    if type(key) is not Virtual:
        raise GraphBreak("a `cmp_to_key` that was made outside compiled code is used")
    return key.fields["compare"]


models(KeyWrapper.__call__)(lambda tracer, key, /, obj: Virtual(KeyWrapper, compare=_comparison_of(key), obj=obj))


def _holds(relation: Any, compare: Any, left: Any, right: Any) -> Any:
    return relation(compare(left, right), 0)


@models_each(*[vars(KeyWrapper)[f"__{name}__"] for name in COMPARISONS])
def _compare_keys(method: Any, tracer: Tracer, left: Value, right: Value, /) -> Outcome:
    compare = _comparison_of(left)
    if type(right) is not Virtual or right.cls is not KeyWrapper or "obj" not in left.fields.keys() & right.fields:
        raise RunInCPython
    relation = Const(getattr(operator, method.__name__))
    return tracer.inline(_holds, relation, compare, left.fields["obj"], right.fields["obj"])


# firesteel's own wrappers and marks


def _target(tracer: Tracer, wrapper: Value) -> Value:
    return tracer.items(tracer.env.field(wrapper, "_firesteel")).all()[0]


@models(Compiled.__call__)
def call_compiled(tracer: Tracer, wrapper: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    """Inline a compiled function into the graph of its compiled caller."""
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


models(marks.graph_break)(exits_with(GraphBreak, "`graph_break()` asks for one", "Remove the call."))


@rule
def disabled(target: Any) -> Model | None:
    reason, hint = "a function under `disable` is called", "Remove the decorator to have it compiled."
    return exits_with(GraphBreak, reason, hint) if marks.is_disabled(target) else None


@models("firesteel.api.compile")
def compile_inside(tracer: Tracer, model: Value | None = None, **options: Value) -> Value:
    if model is None or tracer.env.is_object(model, None):
        raise GraphBreak("`firesteel.compile` makes a decorator inside compiled code", "Apply it outside.")
    return model
