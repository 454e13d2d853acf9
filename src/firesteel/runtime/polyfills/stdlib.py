"""Helpers that guards and segments call, to read state of the standard library and to replay effects on it."""

import contextvars
import gc
import itertools
import warnings
from collections.abc import Collection, Hashable, Iterator
from typing import Any

from firesteel.process.quiet import may_be_error
from firesteel.runtime.polyfills.operations import MISSING
from firesteel.torch_api.unsafe import lru_cache_fields, lru_link_fields


def default_of(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return contextvars.Context().run(variable.get)
    except LookupError:
        return MISSING


def may_raise(message: object, category: type | None) -> bool:
    """Whether some filter could turn this warning into an error."""
    kind = type(message) if isinstance(message, Warning) else category or UserWarning
    if not (isinstance(kind, type) and issubclass(kind, Warning)):
        return True
    return may_be_error(kind)


def warn_at(message: Any, category: Any, file: str, line: int, scope: dict[str, Any]) -> None:
    registry = scope.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category or UserWarning, file, line, scope.get("__name__"), registry)


def advanced(iterator: Iterator[Any], steps: int) -> Iterator[Any]:
    next(itertools.islice(iterator, steps, steps), None)
    return iterator


def state_of(iterator: Any, most_listed: int) -> tuple[Any, int, Any] | None:
    """Return a sequence and a position that yield what a built-in iterator has left, and its container.

    An iterator over a dict or a set can only list all that it has left, so the answer is None past `most_listed`.
    """
    mapping = next((each for each in gc.get_referents(iterator) if isinstance(each, (dict, set, frozenset))), None)
    if mapping is not None and len(mapping) > most_listed:
        return None
    _, (items,), *position = iterator.__reduce__()
    return items, (position and position[0]) or 0, items if mapping is None else mapping


# The order of sets

SetProgram = tuple[tuple[int, ...], ...]  # each step is the register of a function, then those of its arguments


def replay(program: SetProgram, result: int, *inputs: Any) -> Any:
    """Run the operations that made a set. The registers are the inputs, followed by the result of each step."""
    registers = list(inputs)
    for function, *operands in program:
        registers.append(registers[function](*[registers[operand] for operand in operands]))
    return registers[result]


def dict_of(cls: type[dict[Any, Any]], keys: tuple[Any, ...]) -> dict[Any, Any]:
    return cls.fromkeys(keys)


def is_in_order(members: Collection[Any], expected: tuple[Any, ...]) -> bool:
    base: Any = set if isinstance(members, set) else frozenset
    pairs = zip(base.__iter__(members), expected, strict=True)
    return all(member is other or {member} == {other} for member, other in pairs)


# Looking into a `functools.lru_cache` without calling it, which would count, reorder, and perhaps run the user's code.
# Python has no such query, so these read the cache's C structures. Ask `unsafe.can_read_lru_caches` first.


def _key(cache: Any, args: tuple[Any, ...], named: tuple[Any, ...]) -> Hashable:
    key = (*args, cache.keyword_mark, *named) if named else args
    if cache.typed:
        return (*key, *map(type, args), *map(type, named[1::2]))
    return key[0] if len(key) == 1 and type(key[0]) in (str, int) else key


def entry_of(cached: Any, args: tuple[Any, ...], named: tuple[Any, ...]) -> Any:
    """Return what a call would find in the cache, or MISSING. `named` has each keyword, followed by its value."""
    cache = lru_cache_fields(cached)
    table, key = cache.table, _key(cache, args, named)
    found = table.get(key, MISSING)
    if cache.maxsize < 0 or found is MISSING:
        return found
    result = lru_link_fields(found).result
    return result if table.get(key) is found else MISSING  # another thread may have used the link for another key


def function_of(cached: Any) -> Any:
    """Return the function that a miss calls, whatever `__wrapped__` has been set to."""
    return lru_cache_fields(cached).function


def capacity_of(cached: Any) -> int | None:
    maxsize: int = lru_cache_fields(cached).maxsize
    return None if maxsize < 0 else maxsize


def outlasts(cached: Any, args: tuple[Any, ...], named: tuple[Any, ...], others: int) -> bool:
    """Whether calls with this many other keys are sure not to evict the entry for this one."""
    cache = lru_cache_fields(cached)
    if len(cache.table) + others <= cache.maxsize:
        return True
    link = cache.table.get(_key(cache, args, named))
    oldest = gc.get_referents(cached)[: 3 * others + 1]  # its type, then each link's key, result and type
    return others < cache.maxsize and (link is None or all(each is not lru_link_fields(link).key for each in oldest))


def instance_with(cls: type, attributes: dict[str, Any]) -> Any:
    made: Any = object.__new__(cls)
    object.__getattribute__(made, "__dict__").update(attributes)
    return made
