"""Looks into a `functools.lru_cache` without calling it, which would count, reorder, and perhaps run the user's code.

Python has no such query, so this reads the cache's C structures. Ask `unsafe.can_read_lru_caches` first.
"""

from __future__ import annotations

import gc
from collections.abc import Hashable
from typing import Any

from firesteel.runtime.polyfills.operations import MISSING
from firesteel.torch_api.unsafe import lru_cache_fields, lru_link_fields


def _key(cache: Any, args: tuple[Any, ...], named: tuple[Any, ...]) -> Hashable:
    key = (*args, cache.keyword_mark, *named) if named else args
    if cache.typed:
        return (*key, *map(type, args), *map(type, named[1::2]))
    return key[0] if len(key) == 1 and type(key[0]) in (str, int) else key


def entry_of(cached: Any, args: tuple[Any, ...], named: tuple[Any, ...]) -> Any:
    """What a call would find in the cache, or MISSING. `named` has each keyword, followed by its value."""
    cache = lru_cache_fields(cached)
    table, key = cache.table, _key(cache, args, named)
    found = table.get(key, MISSING)
    if cache.maxsize < 0 or found is MISSING:
        return found
    result = lru_link_fields(found).result
    return result if table.get(key) is found else MISSING  # another thread may have used the link for another key


def function_of(cached: Any) -> Any:
    """What a miss calls, whatever `__wrapped__` has been set to."""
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
