"""Looks into a `functools.lru_cache` without calling it, which would count, reorder, and perhaps run the user's code.

Python has no such query, so this reads the cache's C structures. `is_readable` tries them on a cache of our own first.
"""

from __future__ import annotations

import ctypes
import functools
import gc
from collections.abc import Hashable
from typing import Any

from firesteel.runtime.polyfills.operations import MISSING
from firesteel.support.tested import Shortcut, is_tested

_LINK = ("references", "type", "previous", "next", "hash", "key", "result")
_CACHE = (*_LINK, "call", "typed", "table", "hits", "function", "maxsize", "misses", "keyword_mark")
_OBJECTS = ("key", "result", "table", "function", "keyword_mark")


def _structure(names: tuple[str, ...], pointer: Any) -> Any:
    kinds = dict.fromkeys(_OBJECTS, pointer) | {"typed": ctypes.c_int}
    return type("Layout", (ctypes.Structure,), {"_fields_": [(at, kinds.get(at, ctypes.c_ssize_t)) for at in names]})


_link_at, _cache_at = (_structure(names, ctypes.py_object).from_address for names in (_LINK, _CACHE))


@functools.cache
def is_readable() -> bool:
    result = object()

    def function(*args: Any, **kwargs: Any) -> object:
        return result

    cached = functools.lru_cache(7, typed=True)(function)
    cached(1, name=2.0)
    words = _structure(_CACHE, ctypes.c_size_t)
    if not is_tested(Shortcut.LRU_CACHES) or type(cached).__basicsize__ < ctypes.sizeof(words):
        return False
    cache, held = words.from_address(id(cached)), set(map(id, gc.get_referents(cached)))
    if (cache.function, cache.maxsize, cache.typed) != (id(function), 7, 1) or {cache.table, cache.keyword_mark} - held:
        return False
    fields = _cache_at(id(cached))
    link = fields.table.get(_key(fields, (1,), ("name", 2.0))) if type(fields.table) is dict else None
    return link is not None and _structure(_LINK, ctypes.c_size_t).from_address(id(link)).result == id(result)


def _key(cache: Any, args: tuple[Any, ...], named: tuple[Any, ...]) -> Hashable:
    key = (*args, cache.keyword_mark, *named) if named else args
    if cache.typed:
        return (*key, *map(type, args), *map(type, named[1::2]))
    return key[0] if len(key) == 1 and type(key[0]) in (str, int) else key


def entry_of(cached: Any, args: tuple[Any, ...], named: tuple[Any, ...]) -> Any:
    """What a call would find in the cache, or MISSING. `named` has each keyword, followed by its value."""
    cache = _cache_at(id(cached))
    table, key = cache.table, _key(cache, args, named)
    found = table.get(key, MISSING)
    if cache.maxsize < 0 or found is MISSING:
        return found
    result = _link_at(id(found)).result
    return result if table.get(key) is found else MISSING  # another thread may have used the link for another key


def function_of(cached: Any) -> Any:
    """What a miss calls, whatever `__wrapped__` has been set to."""
    return _cache_at(id(cached)).function


def capacity_of(cached: Any) -> int | None:
    maxsize: int = _cache_at(id(cached)).maxsize
    return None if maxsize < 0 else maxsize


def outlasts(cached: Any, args: tuple[Any, ...], named: tuple[Any, ...], others: int) -> bool:
    """Whether calls with this many other keys are sure not to evict the entry for this one."""
    cache = _cache_at(id(cached))
    if len(cache.table) + others <= cache.maxsize:
        return True
    link = cache.table.get(_key(cache, args, named))
    oldest = gc.get_referents(cached)[: 3 * others + 1]  # its type, then each link's key, result and type
    return others < cache.maxsize and (link is None or all(each is not _link_at(id(link)).key for each in oldest))


def instance_with(cls: type, attributes: dict[str, Any]) -> Any:
    made: Any = object.__new__(cls)
    object.__getattribute__(made, "__dict__").update(attributes)
    return made
