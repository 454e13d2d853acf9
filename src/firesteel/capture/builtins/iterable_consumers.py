"""Builtins that consume or search an iterable: `any`, `sum`, `min`, `sorted`, `bisect` and `heapq`.

Most are polyfills, so that a graph break inside one is like any other.
"""

import builtins
import functools
import importlib.util
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from firesteel.capture.builtins.operator_dispatch import all_plain, fold_numbers
from firesteel.capture.builtins.sequences import is_sequence
from firesteel.capture.interpreter import folding
from firesteel.capture.interpreter.exits import RunInCPython, WillRaise
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.tracer import Model, Outcome, Tracer, models, models_each, polyfills, rule
from firesteel.capture.interpreter.values import Const, Symbolic, Value, new_tuple
from firesteel.runtime.polyfills.operations import MISSING


@polyfills(any)
def _any(iterable: Any, /) -> bool:
    for item in iterable:
        if item:
            return True
    return False


@polyfills(all)
def _all(iterable: Any, /) -> bool:
    for item in iterable:
        if not item:
            return False
    return True


def _sum_numbers(numbers: list[Any], start: Any) -> Any:
    return sum(numbers, start)


@models(_sum_numbers)
def sum_numbers(tracer: Tracer, numbers: Value, start: Value) -> Value:
    """Fold with the real `sum`, which uses compensated summation since Python 3.12."""
    items = tracer.unpack(numbers)
    if any(type(item) is Symbolic for item in (start, *items)):
        return functools.reduce(functools.partial(tracer.apply, operator.add), items, start)
    return folding.fold(tracer, sum, [numbers, start])


@polyfills(sum)
def _sum(iterable: Any, /, start: Any = 0) -> Any:
    if isinstance(start, (str, bytes, bytearray)):
        raise TypeError("sum() can't sum strings [use ''.join(seq) instead]")
    numbers: list[Any] | None = [] if type(start) in (int, float) else None
    for item in iterable:
        if numbers is not None:
            if type(item) is float or type(item) is int:
                numbers.append(item)
                continue
            start, numbers = _sum_numbers(numbers, start), None
        start = start + item
    return start if numbers is None else _sum_numbers(numbers, start)


@polyfills(functools.reduce)
def _reduce(function: Any, iterable: Any, initial: Any = MISSING, /) -> Any:
    for item in iterable:
        initial = item if initial is MISSING else function(initial, item)
    if initial is MISSING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return initial


def _extreme(pick: Any, beats: Any, iterable: Any, key: Any = None, default: Any = MISSING) -> Any:
    best: Any = MISSING
    best_rank = best
    for item in iterable:
        rank = item if key is None else key(item)
        if best is MISSING:
            best, best_rank = item, rank
        elif key is None and type(item) in (int, float) and type(best) in (int, float):
            best = best_rank = pick(best, item)  # with no branch, so neither number is specialised
        elif beats(rank, best_rank):
            best, best_rank = item, rank
    if best is MISSING and default is MISSING:
        return pick(())
    return default if best is MISSING else best


@models_each(max, min)
def extreme(pick: Callable[..., Any], tracer: Tracer, first: Value, /, *others: Value, **kwargs: Value) -> Outcome:
    if not kwargs and (others or is_sequence(tracer, first)):
        items = [first, *others] if others else tracer.unpack(first)
        if not items:
            return folding.fold(tracer, pick, [new_tuple(())])
        if all_plain(tracer, *items):
            return functools.reduce(lambda best, item: fold_numbers(tracer, pick, best, item), items)
    if kwargs.keys() - ({"key"} if others else {"key", "default"}):
        raise WillRaise("a call with the wrong arguments")
    iterable = new_tuple([first, *others]) if others else first
    return tracer.inline(_extreme, Const(pick), Const(operator.gt if pick is max else operator.lt), iterable, **kwargs)


def _order(ranks: list[Any], reverse: bool) -> list[int]:
    return sorted(range(len(ranks)), key=ranks.__getitem__, reverse=reverse)


@models(_order)
def order(tracer: Tracer, ranks: Value, reverse: Value) -> Value:
    """Run the real sort, which asks the tracer for each comparison where the ranks are not plain."""
    try:
        return new_list(map(Const, tracer.constant(folding.fold(tracer, _order, [ranks, reverse]))))
    except folding.NotPlain:
        precedes = functools.cmp_to_key(lambda a, b: -tracer.truth(tracer.apply(operator.lt, a, b)))  # type: ignore[arg-type]
        return new_list(map(Const, _order([precedes(rank) for rank in tracer.unpack(ranks)], tracer.truth(reverse))))


@polyfills(sorted)
def _sorted(iterable: Any, /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    items = list(iterable)
    if type(reverse) is not bool:
        reverse = bool(reverse if sys.version_info >= (3, 12) else operator.index(reverse))
    ranks = items if key is None else [key(item) for item in items]
    return [items[position] for position in _order(ranks, reverse)]


# `bisect` and `heapq`, whose modules have Python versions of their C functions

ACCELERATORS = ("_bisect", "_heapq")
_TAKE_AN_ITEM = ("heappop", "heapreplace", "_heappop", "_heapreplace")


@functools.cache
def _without(accelerator: str) -> dict[str, Any]:
    """Return the globals of a fresh copy of a module, run as if its C accelerator were missing."""

    def import_others(name: str, *rest: Any) -> Any:
        if name == accelerator:
            raise ImportError(name)
        return __import__(name, *rest)

    spec: Any = importlib.util.find_spec(accelerator.removeprefix("_"))
    scope = {"__name__": spec.name, "__builtins__": {**vars(builtins), "__import__": import_others}}
    exec(spec.loader.get_code(spec.name), scope)
    return scope


@rule
def python_version(target: Any) -> Model | None:
    if type(target) is not types.BuiltinFunctionType or target.__module__ not in ACCELERATORS:
        return None
    polyfill = _without(target.__module__).get(target.__name__)
    return polyfill and functools.partial(_call_python_version, polyfill)


def _call_python_version(polyfill: Any, tracer: Tracer, first: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    """Trace the Python version. It refuses bad arguments differently, so those are left to the real function."""
    cls, takes_a_heap = tracer.env.type_of(first), polyfill.__module__ == "heapq"
    if takes_a_heap and (cls is not list or kwargs):
        raise RunInCPython
    if takes_a_heap and polyfill.__name__.startswith(_TAKE_AN_ITEM) and tracer.items(first).at(0) is None:
        raise WillRaise("an empty heap")
    return tracer.inline(polyfill, first, *args, **kwargs)
