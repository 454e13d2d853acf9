"""Callables that wrap callables: `partial`, `lru_cache` and the getters of `operator`."""

from __future__ import annotations

import functools
import inspect
import operator
import re
import types
from typing import TYPE_CHECKING, Any

from firesteel.capture import attributes, folding
from firesteel.capture.frames import Outcome
from firesteel.capture.registry import models, replaces
from firesteel.capture.sources import Source, call_of, display
from firesteel.capture.stops import Commit, GraphBreak, WillRaise
from firesteel.capture.storage import new_keywords
from firesteel.capture.tensors.state import WRITERS
from firesteel.capture.values import Const, Known, Value, Virtual, new_tuple
from firesteel.runtime import effects

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

GETTERS: tuple[type, ...] = (operator.itemgetter, operator.attrgetter)
_RANDOM = re.compile(r"rand(n|int|perm)?(_like)?|(normal|uniform|bernoulli)_?|multinomial")


def _partial_parts(tracer: Tracer, partial: Value) -> tuple[Value, list[Value], dict[str, Value]]:
    function, args, keywords = (tracer.world.field(partial, name) for name in ("func", "args", "keywords"))
    return function, tracer.unpack(args), {tracer.constant(key): item for key, item in tracer.table(keywords).entries()}


@models(functools.partial.__new__)
def new_partial(tracer: Tracer, cls: Value, function: Value, /, *args: Value, **kwargs: Value) -> Value:
    if not tracer.truth(tracer.apply(callable, function)):
        raise WillRaise("a partial of what cannot be called")
    if (
        tracer.world.type_of(function) is functools.partial
        and not attributes.instance_table(tracer, function).entries()
    ):
        function, earlier, named = _partial_parts(tracer, function)
        args, kwargs = (*earlier, *args), named | kwargs
    return Virtual(tracer.constant(cls), func=function, args=new_tuple(args), keywords=new_keywords(tracer, kwargs))


@models(functools.partial.__call__)
def call_partial(tracer: Tracer, partial: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    function, earlier, named = _partial_parts(tracer, partial)
    if any(isinstance(arg, Known) and arg.obj is getattr(functools, "Placeholder", functools) for arg in earlier):
        raise GraphBreak("a partial with placeholders is called")
    return tracer.call(function, [*earlier, *args], named | kwargs)


def call_ahead(tracer: Tracer, function: Value, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    """Have each call of the segment really call `function`, among its guards. The arguments must exist by then."""

    def real(value: Value) -> tuple[Any, Source]:
        if isinstance(value, (Const, Known)):
            return value.obj, tracer.world.source_of(value)
        if type(value) is Virtual and value.cls is tuple:
            parts = [real(item) for item in value.content]
            return tuple(obj for obj, _ in parts), display("(", [source for _, source in parts], ")")
        plain = folding.reify(tracer, value)
        return plain.obj, plain.source()

    (callee, source), positional = real(function), [real(arg) for arg in args]
    named = {name: real(arg) for name, arg in kwargs.items()}
    try:
        result = callee(*[obj for obj, _ in positional], **{name: obj for name, (obj, _) in named.items()})
    except Exception as error:
        raise WillRaise(f"{type(error).__name__}: {error}") from None
    keywords = {name: operand for name, (_, operand) in named.items()}
    return tracer.world.found(result, call_of(source, [operand for _, operand in positional], keywords))


@models(vars(functools._lru_cache_wrapper)["__call__"])
def call_cached(tracer: Tracer, cached: Value, /, *args: Value, **kwargs: Value) -> Value:
    """The real cache is asked, so the function runs once and its result keeps its identity, as in eager."""
    assert isinstance(cached, (Const, Known))
    if cached.obj.cache_parameters()["maxsize"] == 0:
        raise GraphBreak("a function under `lru_cache(0)` is called")
    if _depends_on_its_turn(tracer, inspect.unwrap(cached.obj)):
        raise Commit
    state = tracer.graph.state
    modes = tuple((*key, WRITERS[key[0]], now) for key, now in state.changed.items() if now != state.initial(*key))
    if modes:
        return call_ahead(tracer, Const(effects.call_in_modes), (Const(modes), cached, *args), kwargs)
    return call_ahead(tracer, cached, args, kwargs)


def _depends_on_its_turn(tracer: Tracer, function: Any) -> bool:
    """Whether its code names what the segment has written, or a random operator. It cannot then run ahead."""
    if type(function) is not types.FunctionType:
        return False
    names = function.__code__.co_names
    if tracer.graph.size and any(map(_RANDOM.fullmatch, names)):
        return True
    keys = [key for table in tracer.edited for key, _ in table.edits]
    if any(type(key) is Const and type(key.obj) is str and key.obj in names for key in keys):
        return True
    cells = [write.target[0] for write in tracer.world.writes if type(write.target) is tuple]
    return any(type(cell) is Known and cell.obj is own for cell in cells for own in function.__closure__ or ())


for _cls in GETTERS:
    models(_cls)(lambda tracer, first, /, *rest, cls=_cls: Virtual(cls, arguments=new_tuple([first, *rest])))


def _arguments(tracer: Tracer, getter: Value) -> Value:
    if isinstance(getter, (Const, Known)):
        return tracer.compute(getter.obj.__reduce__()[1], "{}.__reduce__()[1]", getter)
    return getter.fields["arguments"]


def _get_items(keys: tuple[Any, ...], obj: Any) -> Any:
    return obj[keys[0]] if len(keys) == 1 else tuple([obj[key] for key in keys])


def _get_attributes(paths: tuple[str, ...], obj: Any) -> Any:
    found = [functools.reduce(getattr, path.split("."), obj) for path in paths]
    return found[0] if len(found) == 1 else tuple(found)


for _cls, _get in zip(GETTERS, (_get_items, _get_attributes), strict=True):
    models(_cls.__call__)(lambda tracer, getter, obj, /, get=_get: tracer.inline(get, _arguments(tracer, getter), obj))


@replaces(operator.methodcaller)
def _method_caller(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return lambda obj: getattr(obj, name)(*args, **kwargs)


@replaces(operator.call)
def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class _Ranked:
    __slots__ = ("compare", "obj")

    def __init__(self, compare: Any, obj: Any) -> None:
        self.compare, self.obj = compare, obj

    def __lt__(self, other: _Ranked) -> Any:
        return self.compare(self.obj, other.obj) < 0

    def __gt__(self, other: _Ranked) -> Any:
        return self.compare(self.obj, other.obj) > 0

    def __eq__(self, other: Any) -> Any:
        return self.compare(self.obj, other.obj) == 0


@replaces(functools.cmp_to_key)
def _comparison_to_key(mycmp: Any) -> Any:
    return functools.partial(_Ranked, mycmp)
