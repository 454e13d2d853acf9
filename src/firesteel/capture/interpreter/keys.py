"""What stands for an address, or for an object with its own `__hash__`, as a key of a real dict."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from firesteel.capture.interpreter.exits import GraphBreak, NoAddressYet, NotPlain, Raised, RunInCPython
from firesteel.capture.interpreter.values import Value
from firesteel.guards.sources import Source

if TYPE_CHECKING:
    from firesteel.capture.interpreter.tracer import Tracer


class AddressKey(int):
    """The `id()` of a real object. It differs from call to call, and guards say which of them are equal."""

    source: Source


class TracedKey:
    """Traces the key's `__hash__` once, and its `__eq__` whenever the dict compares two."""

    def __init__(self, tracer: Tracer, value: Value) -> None:
        self.tracer, self.value = tracer, value
        self.hashed = self._hash()

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TracedKey):
            return False
        if self.value is other.value:
            return True
        if self.hashed and other.hashed and not self._equal(self.hashed, other.hashed):
            return False
        return self.tracer.env.same(self.value, other.value) or self._equal(self.value, other.value)

    def _equal(self, left: Value, right: Value) -> bool:
        return self.tracer.truth(self._without_effects(operator.eq, left, right))

    def _hash(self) -> Value | None:
        """None where it takes an address that the object has yet to get. Equality alone then decides."""
        floor = len(self.tracer.frames)
        try:
            return self._without_effects(hash, self.value)
        except (NoAddressYet, NotPlain):
            del self.tracer.frames[floor:]
            return None
        except Raised:
            raise RunInCPython from None

    def _without_effects(self, function: Callable[..., Any], *operands: Value) -> Value:
        """The tracer calls these methods more often than CPython, and the segment's writes call them again."""
        before = self.tracer.footprint(operands)
        result = self.tracer.apply(function, *operands)
        if self.tracer.footprint(operands) != before:
            raise GraphBreak("the `__hash__` or `__eq__` of a key has side effects", "Move them out of it.")
        return result


def is_traced(key: Hashable) -> bool:
    return any(map(is_traced, key)) if isinstance(key, (tuple, frozenset)) else type(key) is TracedKey
