"""`getattr`, `setattr` and their relatives, and the built-in descriptors."""

import collections
import functools
import threading
import types
from typing import Any

from firesteel.capture.interpreter import attributes, containers, folding, values
from firesteel.capture.interpreter.calls import BUILTIN_METHODS, call_method
from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, WillRaise, throw
from firesteel.capture.interpreter.frames import Frame
from firesteel.capture.interpreter.hash_tables import new_dict
from firesteel.capture.interpreter.tracer import (
    GETTERS,
    SETTERS,
    Model,
    Outcome,
    Tracer,
    gets,
    load_models_for,
    models,
    rule,
)
from firesteel.capture.interpreter.values import ABSENT, NONE, Concrete, Const, Value, Virtual, is_plain
from firesteel.runtime.cache.references import is_immutable
from firesteel.runtime.polyfills import operations
from firesteel.runtime.polyfills.operations import MISSING

TupleGetter: Any = type(vars(collections.namedtuple("Sample", "field"))["field"])
# Their C-level attributes only hand out what is stored.
HOLDERS = (
    types.FunctionType, types.CellType, types.MethodType, types.BuiltinFunctionType, types.MethodDescriptorType,
    types.WrapperDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType, BaseException, property,
    types.MethodWrapperType, staticmethod, classmethod, functools.partial, collections.deque,
)  # fmt: skip


def _name(tracer: Tracer, name: Value) -> str:
    if tracer.env.type_of(name) is not str:
        raise WillRaise("an attribute name that is not a string")
    return str(tracer.constant(name))


@models(getattr)
def get_attribute(tracer: Tracer, obj: Value, name: Value, default: Value | None = None, /) -> Outcome:
    return attributes.get(tracer, obj, _name(tracer, name), default)


def _has(obj: object, name: str) -> bool:
    return getattr(obj, name, MISSING) is not MISSING


@models(hasattr)
def has_attribute(tracer: Tracer, obj: Value, name: Value, /) -> Outcome:
    found = attributes.get(tracer, obj, _name(tracer, name), Const(MISSING))
    return tracer.inline(_has, obj, name) if isinstance(found, Frame) else Const(not values.is_const(found, MISSING))


models(setattr)(lambda tracer, obj, name, value, /: call_special(tracer, obj, "__setattr__", name, value))
models(delattr)(lambda tracer, obj, name, /: call_special(tracer, obj, "__delattr__", name))


def call_special(tracer: Tracer, obj: Value, name: str, *args: Value) -> Outcome:
    cls = tracer.env.type_of(obj)
    method = tracer.class_attribute(cls, name)
    if method is None or tracer.env.is_object(method, None):
        raise WillRaise(f"a {cls.__name__} has no `{name}`")
    return call_method(tracer, method, obj, args)


@models(operations.special_method)
def special_method(tracer: Tracer, obj: Value, name: Value) -> Outcome:
    cls = tracer.env.type_of(obj)
    found = tracer.class_attribute(cls, tracer.constant(name))
    return Const(MISSING) if found is None else attributes.bind(tracer, found, obj, cls)


@rule
def built_in_attribute_access(target: Any) -> Model | None:
    if type(target) is not types.WrapperDescriptorType:
        return None
    owner = target.__objclass__

    def get(tracer: Tracer, obj: Value, name: Value) -> Outcome:
        text = _name(tracer, name)
        return attributes.lookup_of(owner)(tracer, obj, text) or attributes.missing(tracer, obj, text)

    def put(tracer: Tracer, obj: Value, name: Value, value: Value = ABSENT) -> Outcome:
        if attributes.is_extension_metaclass(owner):
            raise GraphBreak("an attribute of an extension's class is written")
        if owner not in (type, threading.local):
            attributes.lookup_of(owner)  # refuses the types that have their own ways
        return attributes.put(tracer, obj, _name(tracer, name), value)

    return {"__getattribute__": get, "__setattr__": put, "__delattr__": put}.get(target.__name__)


# Functions and their wrappers


@models(types.FunctionType.__get__, vars(functools._lru_cache_wrapper)["__get__"])
@models(types.MethodDescriptorType.__get__, types.WrapperDescriptorType.__get__)
def bind_function(tracer: Tracer, function: Value, obj: Value, owner: Value = NONE) -> Value:
    if tracer.env.is_object(obj, None):
        if tracer.env.is_object(owner, None):
            raise WillRaise("`__get__(None, None)`")
        return function
    is_built_in = tracer.env.type_of(function) in BUILTIN_METHODS
    if is_built_in and not tracer.env.is_instance(obj, tracer.constant(function).__objclass__):
        raise WillRaise("a built-in method is bound to an object of another type")
    return Virtual(types.BuiltinMethodType if is_built_in else types.MethodType, __func__=function, __self__=obj)


@models(types.ClassMethodDescriptorType.__get__)
def bind_built_in_to_class(tracer: Tracer, method: Value, obj: Value, owner: Value, /) -> Value:
    is_class = tracer.env.is_instance(owner, type)
    if not is_class or tracer.constant(method).__objclass__ not in tracer.constant(owner).__mro__:
        raise RunInCPython
    return Virtual(types.BuiltinMethodType, __func__=method, __self__=owner)


@models(classmethod.__get__)
def bind_to_class(tracer: Tracer, wrapper: Value, obj: Value, owner: Value = NONE) -> Value:
    cls = Const(tracer.env.type_of(obj)) if tracer.env.is_object(owner, None) else owner
    function = tracer.env.field(wrapper, "__func__")
    if tracer.env.is_instance(function, property):
        raise GraphBreak("a classmethod that wraps a property, which Python versions treat differently")
    return Virtual(types.MethodType, __func__=function, __self__=cls)


models(staticmethod.__get__)(lambda tracer, wrapper, obj, owner=NONE: tracer.env.field(wrapper, "__func__"))
if "__get__" in vars(types.MethodType):
    models(vars(types.MethodType)["__get__"])(lambda tracer, method, obj, owner=NONE: method)


def _accessor(tracer: Tracer, prop: Value, kind: str, *args: Value) -> Outcome:
    function = tracer.env.field(prop, kind)
    if tracer.env.is_object(function, None):
        raise WillRaise(f"a property has no `{kind}`")
    return tracer.call(function, args)


@models(property.__get__)
def get_property(tracer: Tracer, prop: Value, obj: Value, owner: Value = NONE) -> Outcome:
    return prop if tracer.env.is_object(obj, None) else _accessor(tracer, prop, "fget", obj)


models(property.__set__)(lambda tracer, prop, obj, value: _accessor(tracer, prop, "fset", obj, value))
models(property.__delete__)(lambda tracer, prop, obj: _accessor(tracer, prop, "fdel", obj))


# Slots and C-level attributes


@models(TupleGetter.__get__)
def get_named_item(tracer: Tracer, getter: Value, obj: Value, owner: Value = NONE) -> Value:
    if tracer.env.is_object(obj, None):
        return getter
    assert isinstance(getter, Concrete)
    reduced = tracer.env.source_of(getter).method("__reduce__")
    position = tracer.env.found(getter.obj.__reduce__()[1][0], reduced.item(1).item(0))
    return tracer.items(obj).all()[tracer.constant(position)]


@models(types.MemberDescriptorType.__get__, types.GetSetDescriptorType.__get__)
def get_field(tracer: Tracer, descriptor: Value, obj: Value, owner: Value = NONE) -> Outcome:
    if tracer.env.is_object(obj, None):
        return descriptor
    real = tracer.constant(descriptor)
    name, holder = real.__name__, real.__objclass__
    if holder is type and not tracer.env.is_instance(obj, type):  # which is how `inspect` tells a class
        kind = tracer.env.type_of(obj).__name__
        throw(TypeError, f"descriptor '{name}' for 'type' objects doesn't apply to a '{kind}' object")
    load_models_for(holder)
    if holder in GETTERS and (name != "__dict__" or holder is type):
        return GETTERS[holder](tracer, obj, name)
    if name == "__dict__":
        return attributes.instance_dict(tracer, obj)
    if name == "__class__":
        return Const(tracer.env.type_of(obj))
    if is_plain(holder) or is_plain(tracer.env.type_of(obj)):
        return folding.fold(tracer, getattr, [obj, Const(name)])
    if issubclass(holder, tuple) and name in getattr(holder, "__match_args__", ()):  # a struct sequence
        return tracer.items(obj).all()[holder.__match_args__.index(name)]  # type: ignore[attr-defined]
    if type(real) is not types.MemberDescriptorType and holder not in HOLDERS:
        raise GraphBreak(f"`{holder.__qualname__}.{name}` is computed by code that is not Python")
    value = tracer.env.field(obj, name)
    if value is ABSENT and holder is types.CellType:
        throw(ValueError, "Cell is empty")
    return attributes.missing(tracer, obj, name) if value is ABSENT else value


@models(types.MemberDescriptorType.__set__, types.GetSetDescriptorType.__set__)
@models(types.MemberDescriptorType.__delete__, types.GetSetDescriptorType.__delete__)
def set_field(tracer: Tracer, descriptor: Value, obj: Value, value: Value = ABSENT) -> Outcome:
    real = tracer.constant(descriptor)
    name, holder = real.__name__, real.__objclass__
    if holder in SETTERS:
        return SETTERS[holder](tracer, obj, name, value) or NONE
    is_slot = type(real) is types.MemberDescriptorType and not is_immutable(holder) and not issubclass(holder, tuple)
    is_ours = type(obj) is Virtual and (holder is types.FunctionType or name == "__dict__") and value is not ABSENT
    if not (is_slot or is_ours or holder is types.CellType or name == "default_factory"):
        raise GraphBreak(f"a write to `{name}` of a {holder.__qualname__}")
    if value is ABSENT and tracer.env.field(obj, name) is ABSENT:
        raise WillRaise(f"`{name}` is deleted twice")
    tracer.env.set_field(obj, name, value)
    return NONE


@gets(type)
def class_field(tracer: Tracer, obj: Value, name: str) -> Value:
    cls = tracer.env.constant(obj)
    if name == "__dict__":
        return Virtual(types.MappingProxyType, containers.namespace(tracer, cls), owner=Const(cls))
    if name == "__mro__":
        return Const(containers.bases(tracer, cls))
    try:
        real = vars(type)[name].__get__(cls)
    except AttributeError:
        return attributes.missing(tracer, obj, name)
    if is_immutable(cls) or name == "__flags__":
        return Const(real)
    return tracer.env.found(real, tracer.env.refer_to(cls).attribute(name))


@gets(types.CodeType)
def code_field(tracer: Tracer, obj: Value, name: str) -> Value:
    code = Const(tracer.env.constant(obj))
    if name == "co_filename":  # the one thing that equal code may differ in, from machine to machine
        return tracer.env.found(code.obj.co_filename, tracer.env.source_of(code).attribute("co_filename"))
    return tracer.env.field(code, name)


@gets(types.FunctionType)
def function_field(tracer: Tracer, function: Value, name: str) -> Value:
    if type(function) is not Virtual or name in function.fields:
        return tracer.env.field(function, name)
    if name == "__module__":
        return tracer.table(function.fields["__globals__"]).get(Const("__name__")) or NONE
    if name == "__annotations__":
        if "__annotate__" in function.fields:
            raise GraphBreak("lazy annotations of a function made here are evaluated")
        return function.fields.setdefault(name, new_dict(tracer))
    code = tracer.constant(function.fields["__code__"])
    blank = types.FunctionType(code, {}, closure=tuple(types.CellType() for _ in code.co_freevars))
    return Const(getattr(blank, name))


@gets(types.BuiltinFunctionType)
def built_in_field(tracer: Tracer, function: Value, name: str) -> Outcome:
    if type(function) is Virtual and name != "__self__":
        return attributes.get(tracer, function.fields["__func__"], name)
    return tracer.env.field(function, name)


@models(vars)
def variables(tracer: Tracer, obj: Value | None = None, /) -> Outcome:
    return tracer.call(Const(locals), []) if obj is None else attributes.get(tracer, obj, "__dict__")
