"""The model of `functools.lru_cache`. No guard or trace calls a cached function, apart from those of `typing`.

A guard looks the entry up, and the segment makes the real call after its graph, so that the cache counts and evicts as
in eager. A miss can wait that long only if tracing shows that the function just computes data. That data then
substitutes for the entry in any call that finds none. CPython runs any other miss, in program order.
"""

import functools
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from firesteel.capture.interpreter import folding
from firesteel.capture.interpreter.exits import Raised, Restart, RunInCPython, SideExit, left_to_cpython
from firesteel.capture.interpreter.folding import call_in_guards
from firesteel.capture.interpreter.tracer import exits_with, models
from firesteel.capture.interpreter.values import Concrete, Const, Known, Value, Virtual, is_plain, new_tuple
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer, without_effects
from firesteel.guards.sources import DefaultSource, Source
from firesteel.runtime.polyfills import stdlib
from firesteel.runtime.polyfills.operations import MISSING
from firesteel.torch_api.unsafe import can_read_lru_caches

_METHODS = vars(functools._lru_cache_wrapper)


class FirstQuery(RunInCPython):
    """A cached function without arguments, such as a test for a package, has yet to be called."""

    def __init__(self, function: Callable[[], object]) -> None:
        self.function = function


@dataclass
class CachedCall:
    cached: Value
    args: tuple[Value, ...]
    kwargs: dict[str, Value]
    result: Value
    times: Value = Const(1)  # more in a rolled loop


@dataclass
class CachedCalls:
    """The cached calls of one trace."""

    made: list[CachedCall] = field(default_factory=list)
    # For each cache, the result for each key, by the source of its entry.
    keys: defaultdict[Value, dict[Source, Value]] = field(default_factory=lambda: defaultdict(dict))
    substitutes: dict[Source, int] = field(default_factory=dict)  # with the step that traced the function
    depth: int = 0  # of cached functions that are being traced


models(_METHODS["cache_info"], _METHODS["cache_clear"])(exits_with(RunInCPython))


@models(_METHODS["__call__"])
def call_cached(tracer: TorchTracer, cached: Value, /, *args: Value, **kwargs: Value) -> Value:
    env, calls = tracer.env, tracer.scratch(CachedCalls)
    if not (isinstance(cached, Concrete) and can_read_lru_caches()):
        raise RunInCPython
    cached = _checked_key(tracer, env.canonical(cached))
    named = [part for name, value in kwargs.items() for part in (Const(name), value)]
    key = [cached, *[_checked_key(tracer, new_tuple(part)) for part in (args, named)]]
    with left_to_cpython(SideExit):  # an argument does not exist until the graph has run
        if _is_of_typing(cached) and not kwargs:
            return call_in_guards(tracer, _METHODS["__call__"], cached, *args)
        entry = call_in_guards(tracer, stdlib.entry_of, *key)
    others = {source: result for source, result in calls.keys[cached].items() if source != entry.source}
    if any(type(result) is Known and result.source in calls.substitutes for result in others.values()):
        is_bounded = not env.is_object(call_in_guards(tracer, stdlib.capacity_of, key[0]), None)
        if is_bounded and not env.truth(call_in_guards(tracer, stdlib.outlasts, *key, Const(len(others)))):
            raise RunInCPython  # those misses may evict this entry
    if entry.source not in (results := calls.keys[cached]):
        is_hit = entry.obj is not MISSING and not env.is_object(entry, MISSING)
        results[entry.source] = entry if is_hit else _miss(tracer, cached, entry, args, kwargs)
    if not calls.depth:
        calls.made.append(CachedCall(cached, args, kwargs, results[entry.source]))
    return results[entry.source]


def _is_of_typing(cached: Value) -> bool:
    """`Optional[int]` and the like only make types, in caches that no program counts. So a miss is like a hit."""
    return isinstance(cached, Concrete) and getattr(cached.obj, "__module__", None) == "typing"


def _checked_key(tracer: TorchTracer, value: Value) -> Value:
    """Refuse an argument that the user's own code would hash. A tuple is rebuilt, so that equal keys print alike."""
    cls = tracer.env.type_of(value)
    items = [_checked_key(tracer, item) for item in tracer.items(value).all()] if issubclass(cls, tuple) else []
    if not (is_plain(cls) or tracer.hashes_by_identity(cls)):
        method = tracer.class_attribute(cls, "__hash__")
        if method is None or tracer.env.type_of(method) is not types.WrapperDescriptorType:
            raise RunInCPython
    return new_tuple(items) if cls is tuple else value


def _miss(tracer: TorchTracer, cached: Value, entry: Known, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    calls = tracer.scratch(CachedCalls)
    floor = len(tracer.frames)
    refused = tracer.retrace.refused_misses
    if tracer.step not in refused:
        calls.depth += 1
        try:
            function, size = call_in_guards(tracer, stdlib.function_of, cached), tracer.graph.size
            with without_effects(tracer, "a cached function", ()), _writes_hidden(tracer):
                result = tracer.run(tracer.call(function, args, kwargs))
            if tracer.graph.size != size:
                raise RunInCPython
            obj, source = _as_data(tracer, result)
        except (SideExit, Raised):
            del tracer.frames[floor:]
            refused.add(tracer.step)
        else:
            either = DefaultSource(entry.source, source)
            calls.substitutes[either] = tracer.step
            return tracer.env.found(obj, either)
        finally:
            calls.depth -= 1
    tracer.env.is_object(entry, MISSING)
    raise RunInCPython if args or kwargs or not isinstance(cached, Concrete) else FirstQuery(cached.obj)


class _Poisoned:
    def _refuse(self, *_: object) -> Any:
        raise RunInCPython

    __getattr__ = __contains__ = __setitem__ = _refuse


@contextmanager
def _writes_hidden(tracer: TorchTracer) -> Iterator[None]:
    """Refuse reads of anything with a pending write, since the real call will come ahead of those writes."""
    env = tracer.env
    if any(table.base is type for table in tracer.edited) or any(type(w.target) is not tuple for w in env.writes):
        raise RunInCPython
    owners = [items.owner for items in tracer.modified_sequences()]
    places: list[tuple[Any, str]] = [(owner, "content") for owner in (*owners, *(t.owner for t in tracer.edited))]
    places += [(write.operands[0], "fields") for write in env.writes]
    places += [(tracer.graph.modes, "changed")] if tracer.graph.modes.changed else []
    held = [(owner, name, getattr(owner, name)) for owner, name in places]
    try:
        for owner, name, _ in held:
            setattr(owner, name, _Poisoned())
        yield
    finally:
        for owner, name, content in held:
            setattr(owner, name, content)


def _as_data(tracer: TorchTracer, result: Value) -> tuple[Any, Source]:
    """Reify a plain value, a container of such, or one object whose attributes are such."""
    env = tracer.env
    if isinstance(result, Concrete):
        return result.obj, env.source_of(result)
    cls: Any = env.type_of(result)
    is_record = type(result) is Virtual and result.content is None and result.fields.keys() == {"__dict__"}
    if not (is_record and cls.__new__ is object.__new__ and tracer.class_attribute(cls, "__del__") is None):
        plain = folding.reify(tracer, result)
        return plain.obj, plain.source()
    attributes = folding.reify(tracer, result.fields["__dict__"])
    source = env.refer_to(stdlib.instance_with).call(env.refer_to(cls), attributes.source())
    return stdlib.instance_with(cls, attributes.obj), source


def check_escape(tracer: TorchTracer, value: Known) -> None:
    """Retrace if a mutable part of a substitute escapes, since it is not the very object in the cache."""
    substitutes = tracer.scratch(CachedCalls).substitutes
    if not substitutes or _is_frozen(value.obj):
        return
    for source, step in substitutes.items():
        if value.source.depends_on(source):
            tracer.retrace.refused_misses.add(step)
            raise Restart


def _is_frozen(obj: object) -> bool:
    return all(map(_is_frozen, obj)) if isinstance(obj, (tuple, frozenset)) else is_plain(type(obj))
