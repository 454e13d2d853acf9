"""Words of memory that never come back to their values once a dict has been written, or has died.

Up to CPython 3.12 a dict has such a version. Later ones only call a dict's watchers. Ours stops watching it, which
clears a bit where the version was, and a word of our own counts how often a dict at that address was watched anew.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from firesteel.guards.table import MOST_WATCHERS
from firesteel.platform.loader import Library, find_function
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.unsafe import word_at

Versions = Callable[[Any], list[int]]
TAG = 24  # an offset in a dict
COUNTERS_AT_ONCE = 4096


def versions(loop: Library) -> Versions | None:
    """A function from a dict to the addresses of its words. None if they miss a write that is tried here."""
    found = _tags if sys.version_info < (3, 13) else _Watcher.start(loop)
    return found if found and _sees_writes(found) else None


def _tags(table: Any) -> list[int]:
    return [id(table) + TAG]


def _function(name: str, *arguments: Any) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(ctypes.c_int, *arguments)(find_function(name))


class _Watcher:
    def __init__(self, number: int) -> None:
        self._number, self._watch = number, _function("PyDict_Watch", ctypes.c_int, ctypes.py_object)
        self._counters: dict[int, int] = {}  # the address of each, by that of the dict
        self._block = 0

    @classmethod
    def start(cls, loop: Library) -> _Watcher | None:
        """A callback must know its watcher's number before that is given out, so there is one for each."""
        add, clear = _function("PyDict_AddWatcher", ctypes.c_void_p), _function("PyDict_ClearWatcher", ctypes.c_int)
        for guess in range(MOST_WATCHERS):
            try:
                number = add(loop.address(f"unwatch_{guess}"))
            except synchronous(RuntimeError):  # all are taken
                return None
            if number == guess:
                _never_freed(loop)  # dicts die until the very end of the process
                return cls(number)
            clear(number)
        return None

    def __call__(self, table: Any) -> list[int]:
        if id(table) not in self._counters:
            if (place := len(self._counters) % COUNTERS_AT_ONCE) == 0:
                self._block = ctypes.addressof(_never_freed((ctypes.c_uint64 * COUNTERS_AT_ONCE)()))
            self._counters[id(table)] = self._block + 8 * place
        if not word_at(id(table) + TAG) >> self._number & 1:
            ctypes.c_uint64.from_address(self._counters[id(table)]).value += 1
            self._watch(self._number, table)
        return [id(table) + TAG, self._counters[id(table)]]


def _never_freed(obj: Any) -> Any:
    _function("Py_IncRef", ctypes.py_object)(obj)
    return obj


def _sees_writes(words_of: Versions) -> bool:
    """Also those that go past an object's dict to its values, once the interpreter has specialised them."""

    def write(obj: Any) -> None:
        obj.old = []

    for change in (write, lambda obj: setattr(obj, "new", 0), lambda obj: delattr(obj, "old")):
        cls = type("Probe", (), {})
        for _ in range(100):
            write(probe := cls())
        addresses = words_of(vars(probe))
        before = list(map(word_at, addresses))
        change(probe)
        if before == list(map(word_at, addresses)):
            return False
    return True
