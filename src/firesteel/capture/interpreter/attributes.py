"""Attribute lookup and assignment, written once over the real MRO."""

import builtins
import threading
import types
from collections.abc import Callable
from functools import partial
from typing import Any

from firesteel.capture.interpreter import containers, values
from firesteel.capture.interpreter.calls import call_method
from firesteel.capture.interpreter.exits import GraphBreak, Raised, RunEagerly, WillRaise, throw
from firesteel.capture.interpreter.hash_tables import Table, new_dict
from firesteel.capture.interpreter.tracer import Outcome, Tracer, load_models_for
from firesteel.capture.interpreter.values import ABSENT, NONE, Concrete, Const, Known, Value, Virtual
from firesteel.runtime.cache.references import is_immutable
from firesteel.runtime.polyfills.operations import type_name

Lookup = Callable[[Tracer, Value, str], Outcome | None]
# For classes whose instances fill their own `__dict__` on demand, which another process may not have asked for yet.
ON_DEMAND: dict[type, Lookup] = {}
# The types of these modules look attributes up as `object` does, but for those in LOOKUPS and PROXIES.
ORDINARY_MODULES = {"builtins", "collections", "functools", "itertools", "operator", "types", "_contextvars", "torch"}
PROXIES = {"GenericAlias", "ProxyType", "CallableProxyType", "weakproxy", "weakcallableproxy"}
# The compiler and its segments call these too, so they must not run while the program has replaced one.
_BUILTINS_IN_USE = vars(builtins).keys() - {"print", "input", "breakpoint", "help", "exit", "quit", "_"}


def _or_fallback(obj: Any, name: str) -> Any:
    try:
        return type(obj).__getattribute__(obj, name)  # type: ignore[call-arg]
    except AttributeError:  # this is traced, where no interrupt arrives
        pass
    return type(obj).__getattr__(obj, name)


def _or_default(obj: Any, name: str, default: Any) -> Any:
    try:
        return getattr(obj, name)
    except AttributeError:  # this is traced, where no interrupt arrives
        return default


def get(tracer: Tracer, obj: Value, name: str, default: Value | None = None) -> Outcome:
    """Model `getattr`. If the user's Python does the lookup, it runs under a polyfill that catches AttributeError."""
    if tracer.observer and (observed := tracer.observer.look_up(obj, name)):
        return observed
    cls = tracer.env.type_of(obj)
    if cls in ON_DEMAND and (made := ON_DEMAND[cls](tracer, obj, name)):
        return made
    method = tracer.class_attribute(cls, "__getattribute__")
    assert method is not None
    try:
        if tracer.env.type_of(method) is types.WrapperDescriptorType:
            found = lookup_of(tracer.constant(method).__objclass__)(tracer, obj, name)
        else:
            found = call_method(tracer, method, obj, [Const(name)])
    except Raised as raised:
        if not tracer.env.is_instance(raised.error, AttributeError):
            raise
        found = None
    if isinstance(found, Value):
        return found
    fallback = tracer.class_attribute(cls, "__getattr__")
    if default is not None:
        return tracer.inline(_or_default, obj, Const(name), default) if found or fallback else default
    if fallback is None:
        return found or missing(tracer, obj, name)
    return tracer.inline(_or_fallback, obj, Const(name)) if found else call_method(tracer, fallback, obj, [Const(name)])


def missing(tracer: Tracer, obj: Value, name: str) -> Value:
    cls = tracer.env.type_of(obj)
    if issubclass(cls, type):
        throw(AttributeError, f"type object '{tracer.constant(obj).__name__}' has no attribute '{name}'")
    if issubclass(cls, types.ModuleType) and (module := instance_table(tracer, obj).get(Const("__name__"))):
        throw(AttributeError, f"module '{tracer.constant(module)}' has no attribute '{name}'")
    throw(AttributeError, f"'{type_name(values.shown_type(cls))}' object has no attribute '{name}'")


def has_dict(cls: type) -> bool:
    return bool(cls.__dictoffset__) or issubclass(cls, threading.local)


def instance_dict(tracer: Tracer, obj: Value) -> Value:
    if not isinstance(obj, Concrete) and "__dict__" not in obj.fields:
        attributes = obj.fields["__dict__"] = new_dict(tracer)
        attributes.fields["owner"] = obj
    return tracer.env.field(obj, "__dict__")


def instance_table(tracer: Tracer, obj: Value) -> Table:
    return tracer.table(instance_dict(tracer, obj))


def is_data_descriptor(tracer: Tracer, value: Value) -> bool:
    has = partial(tracer.class_attribute, tracer.env.type_of(value))
    return bool(has("__get__") and (has("__set__") or has("__delete__")))


def bind(tracer: Tracer, found: Value, obj: Value | None, owner: type) -> Outcome:
    """Apply the descriptor protocol to what a class holds. `obj` is None for a lookup on the class itself."""
    cls = tracer.env.type_of(found)
    if cls is types.FunctionType:
        return found if obj is None else Virtual(types.MethodType, __func__=found, __self__=obj)
    if cls in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return found if obj is None else Virtual(types.BuiltinMethodType, __func__=found, __self__=obj)
    getter = tracer.class_attribute(cls, "__get__")
    return found if getter is None else tracer.call(getter, [found, obj or NONE, Const(owner)])


def on_object(tracer: Tracer, obj: Value, name: str) -> Outcome | None:
    cls = tracer.env.type_of(obj)
    found = tracer.class_attribute(cls, name)
    if name == "__class__" and isinstance(found, Const) and type(found.obj) is not property:
        return Const(values.shown_type(cls))
    if name == "__dict__" and issubclass(cls, threading.local):
        return instance_dict(tracer, obj)
    if has_dict(cls) and not (found is not None and is_data_descriptor(tracer, found)):
        is_bare = not isinstance(obj, Concrete) and "__dict__" not in obj.fields
        if not is_bare and (own := instance_table(tracer, obj).get(Const(name))) is not None:
            return own
    return found and bind(tracer, found, obj, cls)


def on_type(tracer: Tracer, obj: Value, name: str) -> Outcome | None:
    cls = tracer.env.constant(obj)
    on_metaclass = tracer.class_attribute(type(cls), name)
    if on_metaclass is None or not is_data_descriptor(tracer, on_metaclass):
        if (found := tracer.class_attribute(cls, name)) is not None:
            return bind(tracer, found, None, cls)
    return on_metaclass and bind(tracer, on_metaclass, Const(cls), type(cls))


def on_super(tracer: Tracer, proxy: Value, name: str) -> Outcome | None:
    env = tracer.env
    obj, start = env.field(proxy, "__self__"), env.constant(env.field(proxy, "__self_class__"))
    if name != "__class__" and start is not None:
        position = start.__mro__.index(env.constant(env.field(proxy, "__thisclass__")))
        if (found := containers.look_along(tracer, start, position + 1, name)) is not None:
            on_class = env.is_instance(obj, type) and env.constant(obj) is start
            return bind(tracer, found, None if on_class else obj, start)
    return on_object(tracer, proxy, name)


def on_module(tracer: Tracer, module: Value, name: str) -> Outcome | None:
    found = on_object(tracer, module, name)
    if found is None and (fallback := instance_table(tracer, module).get(Const("__getattr__"))):
        return tracer.call(fallback, [Const(name)])
    return found


def on_method(tracer: Tracer, method: Value, name: str) -> Outcome | None:
    return on_object(tracer, method, name) or get(tracer, tracer.env.field(method, "__func__"), name)


LOOKUPS: dict[type, Lookup] = {
    type: on_type,
    super: on_super,
    types.ModuleType: on_module,
    types.MethodType: on_method,
    threading.local: on_object,
}


def is_extension_metaclass(cls: type) -> bool:
    """Whether it is pybind11's metaclass, which reads attributes as `type` does but has its own way to write them."""
    return (cls.__module__, cls.__name__) == ("pybind11_builtins", "pybind11_type")


def lookup_of(owner: type) -> Lookup:
    """Return the model of the `__getattribute__` that a built-in type defines."""
    load_models_for(owner)
    if owner in LOOKUPS:
        return LOOKUPS[owner]
    if is_extension_metaclass(owner):
        return on_type
    if values.is_plain(owner) or (owner.__module__ in ORDINARY_MODULES and owner.__name__ not in PROXIES):
        return on_object
    raise GraphBreak(f"an attribute of a `{owner.__qualname__}`, whose lookup is not Python code")


def put(tracer: Tracer, obj: Value, name: str, value: Value) -> Outcome:
    """Model `object.__setattr__` and `type.__setattr__`, or their `__delattr__` if `value` is ABSENT."""
    env, deleting = tracer.env, value is ABSENT
    cls = env.type_of(obj)
    if (found := tracer.class_attribute(cls, name)) is not None:
        method = tracer.class_attribute(env.type_of(found), "__delete__" if deleting else "__set__")
        if method is not None:
            return tracer.call(method, [found, obj] if deleting else [found, obj, value])
    if issubclass(cls, type):
        if is_immutable(target := env.constant(obj)):
            raise WillRaise(f"a write to the built-in type {target.__name__}")
        table = containers.namespace(tracer, target)
    elif has_dict(cls):
        if isinstance(obj, Known) and obj.obj is builtins and name in _BUILTINS_IN_USE:
            raise RunEagerly(f"the builtin `{name}` is replaced", "Replace it outside the compiled function.")
        table = instance_table(tracer, obj)
    else:
        raise WillRaise(f"a {cls.__name__} takes no attribute `{name}`")
    if not deleting:
        table.set(Const(name), value)
    elif table.get(Const(name)) is None:
        missing(tracer, obj, name)
    else:
        table.delete(Const(name))
    return NONE
