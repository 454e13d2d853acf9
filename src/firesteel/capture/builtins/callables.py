"""Callables that wrap callables: `partial`, `cmp_to_key`, the getters of `operator`, and firesteel's own."""

import functools
import operator
from typing import Any

from firesteel import marks
from firesteel.capture.builtins.operator_dispatch import COMPARISONS
from firesteel.capture.interpreter import attributes
from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, WillRaise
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
from firesteel.runtime.proxy import Compiled, CompiledModule, ForwardRedirect, Method

_GETTER_TYPES: tuple[type, ...] = (operator.itemgetter, operator.attrgetter)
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


@models_each(*_GETTER_TYPES)
def _new_getter(cls: type, tracer: Tracer, first: Value, /, *rest: Value) -> Value:
    if cls is operator.attrgetter and any(tracer.env.type_of(name) is not str for name in (first, *rest)):
        raise RunInCPython
    return Virtual(cls, arguments=new_tuple([first, *rest]))


def _arguments(tracer: Tracer, getter: Value) -> Value:
    if isinstance(getter, Concrete):
        return tracer.env.found(getter.obj.__reduce__()[1], tracer.env.source_of(getter).method("__reduce__").item(1))
    return getter.fields["arguments"]


def _get_items(keys: tuple[Any, ...], obj: Any) -> Any:
    return obj[keys[0]] if len(keys) == 1 else tuple([obj[key] for key in keys])


def _get_attributes(paths: tuple[str, ...], obj: Any) -> Any:
    found = [functools.reduce(getattr, path.split("."), obj) for path in paths]
    return found[0] if len(found) == 1 else tuple(found)


for _cls, _get in zip(_GETTER_TYPES, (_get_items, _get_attributes), strict=True):
    models(_cls.__call__)(lambda tracer, getter, obj, /, get=_get: tracer.inline(get, _arguments(tracer, getter), obj))


@models(operator.methodcaller)
def new_method_caller(tracer: Tracer, name: Value, /, *args: Value, **kwargs: Value) -> Value:
    if tracer.env.type_of(name) is not str:
        raise RunInCPython
    return Virtual(operator.methodcaller, arguments=new_tuple([name, *args]), keywords=new_keywords(tracer, kwargs))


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


_disabled = exits_with(GraphBreak, "a function under `disable` is called", "Remove the decorator to have it compiled.")


@rule
def disabled(target: Any) -> Model | None:
    return _disabled if marks.is_disabled(target) else None


@models("firesteel.api.compile")
def compile_inside(tracer: Tracer, model: Value | None = None, **options: Value) -> Value:
    if model is None or tracer.env.is_object(model, None):
        raise GraphBreak("`firesteel.compile` makes a decorator inside compiled code", "Apply it outside.")
    return model
