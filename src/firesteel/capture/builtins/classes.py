"""Instantiation, `super`, and type tests."""

import abc
import collections
import functools
import types
from collections.abc import Callable
from operator import or_
from typing import Any

from firesteel.capture.builtins import sets
from firesteel.capture.builtins.sequences import methods
from firesteel.capture.interpreter import attributes, calls, containers, values
from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, WillRaise
from firesteel.capture.interpreter.folding import call_in_guards
from firesteel.capture.interpreter.hash_tables import new_dict
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.tracer import Model, Outcome, Tracer, models, polyfills, rule
from firesteel.capture.interpreter.values import ABSENT, NONE, Concrete, Const, Value, Virtual, new_tuple
from firesteel.runtime.cache.references import is_immutable

# The built-in layouts that a virtual instance of a user's class can have.
LAYOUTS = (
    object, list, dict, set, tuple, frozenset, collections.OrderedDict, collections.defaultdict, collections.deque,
    types.SimpleNamespace, functools.partial,
)  # fmt: skip
CLASS_HINT = "Define the class outside the compiled function."
_ERRORS_WITH_FIELDS = (OSError, UnicodeError, SyntaxError, BaseExceptionGroup)
_NO_INSTANCES = 1 << 7  # a bit of `type.__flags__`


def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    instance = cls.__new__(cls, *args, **kwargs)
    if cls in type(instance).__mro__:
        result = type(instance).__init__(instance, *args, **kwargs)
        if result is not None:
            raise TypeError(f"__init__() should return None, not '{type(result).__name__}'")
    return instance


@models(vars(type)["__call__"])
def instantiate(tracer: Tracer, cls: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    real = tracer.env.constant(cls)
    new = tracer.class_attribute(real, "__new__")
    assert isinstance(new, Concrete)
    if type(new.obj) is types.BuiltinFunctionType and calls.model_of(tracer, new.obj) is None:
        raise GraphBreak(f"a `{calls.describe(tracer, cls)}` is made by code that is not Python")
    _refuse_finalizer(tracer, real)
    if real.__flags__ & _NO_INSTANCES:
        raise WillRaise(f"a `{real.__qualname__}` cannot be made")
    return tracer.inline(_construct, Const(real), *args, **kwargs)


def _refuse_finalizer(tracer: Tracer, cls: type) -> None:
    if tracer.class_attribute(cls, "__del__") is not None:
        raise GraphBreak(f"a `{cls.__qualname__}` has `__del__`, and only CPython knows when that is due")


def layout_of(cls: type) -> type:
    return next(base for base in cls.__mro__ if is_immutable(base) and base.__name__ != "Generic")


def _new_instance(owner: type, tracer: Tracer, cls: Value, /, *args: Value, **kwargs: Value) -> Value:
    if not tracer.env.is_instance(cls, type):
        raise WillRaise("`__new__` is given what is not a class")
    real = tracer.env.constant(cls)
    layout = layout_of(real)
    if owner not in real.__mro__ or (owner is object and layout is not object):
        raise WillRaise(f"`{owner.__name__}.__new__` is given a class of another layout")
    _refuse_finalizer(tracer, real)
    if getattr(real, "__abstractmethods__", None):
        raise WillRaise(f"the abstract class {real.__name__} is instantiated")
    if issubclass(real, BaseException):
        if layout.__module__ != "builtins" or issubclass(real, _ERRORS_WITH_FIELDS):
            raise GraphBreak(f"a {real.__name__} is made, which has fields of its own")
        return Virtual(real, args=new_tuple(args))
    if layout not in LAYOUTS:
        raise GraphBreak(f"a `{real.__qualname__}` is made, which extends `{layout.__qualname__}`")
    if layout in (tuple, frozenset) and (len(args) > 1 or kwargs):
        raise RunInCPython  # keywords pass only if a subclass has its own `__init__`
    if layout is tuple:
        return new_tuple(containers.tuple_items(tracer, *args) if args else (), real)
    if layout is frozenset:
        return sets.new_frozen_set(tracer, real, args[0] if args else Const(()))
    if layout is set:
        return sets.new_set(tracer, real)
    if layout in (list, collections.deque):
        return new_list((), real)
    if issubclass(layout, dict):
        return new_dict(tracer, (), real)
    if layout is object and (args or kwargs):
        if _inherits(tracer, real, "__init__") or not _inherits(tracer, real, "__new__"):
            raise WillRaise(f"{real.__name__}() takes no arguments")
    return Virtual(real)


def _inherits(tracer: Tracer, cls: type, name: str) -> bool:
    """Whether the class has what `object` has under that name."""
    found = tracer.class_attribute(cls, name)
    return isinstance(found, Const) and found.obj is vars(object)[name]


@rule
def built_in_new(target: Any) -> Model | None:
    if type(target) is types.BuiltinFunctionType and target.__name__ == "__new__":
        owner: Any = target.__self__
        if (owner in LAYOUTS and owner is not functools.partial) or issubclass(owner, BaseException):
            return functools.partial(_new_instance, owner)
    return None


@models(object.__init__)
def initialise_object(tracer: Tracer, obj: Value, /, *args: Value, **kwargs: Value) -> Value:
    cls = tracer.env.type_of(obj)
    if (args or kwargs) and (not _inherits(tracer, cls, "__init__") or _inherits(tracer, cls, "__new__")):
        raise WillRaise("object.__init__() takes no arguments")
    return NONE


@polyfills(types.SimpleNamespace.__init__)
def _initialise_namespace(namespace: Any, /, **attributes: Any) -> None:
    namespace.__dict__.update(attributes)


@models(type)
def type_of(tracer: Tracer, obj: Value, /, *rest: Value, **kwargs: Value) -> Value:
    if rest or kwargs:
        raise GraphBreak("a class is made", CLASS_HINT)
    return Const(values.shown_type(tracer.env.type_of(obj)))


@models(super)
def make_super(tracer: Tracer, cls: Value | None = None, obj: Value | None = None, /) -> Value:
    env = tracer.env
    if cls is None:
        frame = tracer.frames[-1]
        names, code = frame.listing.slot_names, frame.listing.code
        if "__class__" not in code.co_freevars or not code.co_argcount:
            raise GraphBreak("`super()` is called outside a method")
        cls = env.field(frame.slots[names.index("__class__")], "cell_contents")
        obj = env.field(frame.slots[0], "cell_contents") if names[0] in code.co_cellvars else frame.slots[0]
    if obj is None:
        raise GraphBreak("`super` is called with one argument")
    start, real = env.type_of(obj), env.constant(cls)
    if issubclass(start, type) and real in env.constant(obj).__mro__:
        start = env.constant(obj)
    elif real not in start.__mro__:
        start = env.constant(tracer.attribute(obj, "__class__"))
    if real not in containers.bases(tracer, start):
        raise WillRaise("`super` is given an object of another class")
    return Virtual(super, __thisclass__=Const(real), __self__=obj, __self_class__=Const(start))


# Type tests


def _check_each(tracer: Tracer, check: str, subject: Value, classes: Value) -> Outcome:
    cls = tracer.env.type_of(classes)
    if cls is types.UnionType:
        classes = tracer.env.field(classes, "__args__")
    elif not issubclass(cls, tuple):
        if check == "__instancecheck__" and issubclass(cls, type):
            if tracer.env.type_of(subject) is tracer.env.constant(classes):
                return Const(True)
        if (method := tracer.class_attribute(cls, check)) is None:
            raise WillRaise("a type test against what is not a class")
        return Const(tracer.truth(tracer.run(calls.call_method(tracer, method, classes, [subject]))))
    options = tracer.items(classes).all()
    return Const(any(tracer.truth(tracer.run(_check_each(tracer, check, subject, option))) for option in options))


models(isinstance)(lambda tracer, obj, classes, /: _check_each(tracer, "__instancecheck__", obj, classes))
models(issubclass)(lambda tracer, cls, classes, /: _check_each(tracer, "__subclasscheck__", cls, classes))


def _claimed_classes(tracer: Tracer, obj: Value) -> list[type]:
    """Return the real type, and `__class__` if the type overrides that."""
    cls = tracer.env.type_of(obj)
    if _inherits(tracer, cls, "__class__") and not str(cls.__module__).startswith("firesteel.runtime"):
        return list(dict.fromkeys([cls, values.shown_type(cls)]))
    return [cls, tracer.constant(tracer.attribute(obj, "__class__"))]


@models(vars(type)["__instancecheck__"])
def is_instance(tracer: Tracer, cls: Value, obj: Value) -> Value:
    real = tracer.env.constant(cls)
    if any(real is base for base in containers.bases(tracer, tracer.env.type_of(obj))):
        return Const(True)
    return Const(any(real is base for claim in _claimed_classes(tracer, obj)[1:] for base in claim.__mro__))


@models(vars(type)["__subclasscheck__"])
def is_subclass(tracer: Tracer, cls: Value, other: Value) -> Value:
    if not tracer.env.is_instance(other, type):
        raise WillRaise("issubclass() of what is not a class")
    real = tracer.env.constant(cls)
    return Const(any(real is base for base in containers.bases(tracer, tracer.env.constant(other))))


@models(abc.ABCMeta.__subclasscheck__)
def is_abstract_subclass(tracer: Tracer, cls: Value, other: Value) -> Value:
    """Model `issubclass` for an ABC. A class may be registered later, so a no is asked again in each call."""
    if not tracer.env.is_instance(other, type):
        raise WillRaise("issubclass() of what is not a class")
    real, candidate = tracer.env.constant(cls), tracer.env.constant(other)
    if any(tracer.namespaces.get(base) in tracer.edited for base in candidate.__mro__):
        raise RunInCPython  # a `__subclasshook__` looks for methods
    answer = abc.ABCMeta.__subclasscheck__(real, candidate)
    if answer and (is_immutable(candidate) or real in containers.bases(tracer, candidate)):
        return Const(True)
    return tracer.compute(answer, abc._abc_subclasscheck, Const(real), Const(candidate))  # type: ignore[attr-defined]


@models(abc.ABCMeta.__instancecheck__)
def is_abstract_instance(tracer: Tracer, cls: Value, obj: Value) -> Value:
    claims = _claimed_classes(tracer, obj)
    return Const(any(tracer.truth(is_abstract_subclass(tracer, cls, Const(claim))) for claim in claims))


@models(callable)
def is_callable(tracer: Tracer, obj: Value, /) -> Value:
    return Const(tracer.class_attribute(tracer.env.type_of(obj), "__call__") is not None)


@models(vars(type)["__subclasses__"])
def subclasses(tracer: Tracer, cls: Value) -> Value:
    return new_list(tracer.unpack(call_in_guards(tracer, type.__subclasses__, Const(tracer.env.constant(cls)))))


models(vars(type)["__repr__"])(lambda tracer, cls: call_in_guards(tracer, type.__repr__, Const(tracer.constant(cls))))
models(types.FunctionType.__repr__)(lambda tracer, it: call_in_guards(tracer, types.FunctionType.__repr__, it))
models(vars(type)["mro"])(lambda tracer, cls: new_list(map(Const, containers.bases(tracer, tracer.constant(cls)))))


def _type_expression(combine: Any, is_reflected: bool, tracer: Tracer, left: Value, right: Value, /) -> Value:
    first, second = tracer.constant(left), tracer.constant(right)
    operands = (second, first) if is_reflected else (first, second)
    made = combine(*operands)
    env = tracer.env
    env.set_source(made, lambda: env.refer_to(combine).call(*map(env.refer_to, operands)))
    return Const(made)


for _name in ("__or__", "__ror__"):
    _unite = functools.partial(_type_expression, or_, _name == "__ror__")
    models(*methods(_name, type, types.UnionType, types.GenericAlias))(_unite)


_CALLABLE_ALIAS = type(Callable[..., None])


@rule
def generic_alias(target: Any) -> Model | None:
    """Model `list[int]` and the like, which annotations and `typing.cast` evaluate."""
    is_built_in = type(target) is types.ClassMethodDescriptorType and target.__name__ == "__class_getitem__"
    if is_built_in and target.__objclass__.__name__ == "Generic":  # `typing` keeps these in a cache
        return lambda tracer, cls, parameters, /: call_in_guards(tracer, target, cls, parameters)
    if target is types.GenericAlias or is_built_in:
        return functools.partial(_type_expression, types.GenericAlias, False)
    if target is _CALLABLE_ALIAS:
        return functools.partial(_type_expression, target, False)
    return None


@models(vars(types.GenericAlias)["__call__"])
def call_alias(tracer: Tracer, alias: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    origin = tracer.env.constant(alias).__origin__
    if attributes.has_dict(origin):
        raise GraphBreak(f"a `{origin.__qualname__}` is made through an alias, which it remembers")
    return tracer.call(Const(origin), args, kwargs)


@models(types.MethodType)
def make_method(tracer: Tracer, function: Value, obj: Value, /) -> Value:
    if tracer.env.is_object(obj, None) or not tracer.truth(is_callable(tracer, function)):
        raise WillRaise("a method of None, or of what cannot be called")
    return Virtual(types.MethodType, __func__=function, __self__=obj)


@models(dir)
def directory(tracer: Tracer, obj: Value = ABSENT, /) -> Outcome:
    if obj is ABSENT:
        return tracer.call(Const(locals), [])
    cls = tracer.env.type_of(obj)
    if not _inherits(tracer, cls, "__dir__") or issubclass(cls, (type, types.ModuleType)):
        raise GraphBreak(f"`dir()` of a {cls.__name__}")
    tables = [containers.namespace(tracer, base) for base in containers.bases(tracer, cls)]
    tables += [attributes.instance_table(tracer, obj)] if attributes.has_dict(cls) else []
    return new_list(map(Const, sorted({tracer.constant(key) for table in tables for key in table.keys()})))
