"""Keys whose `__hash__` and `__eq__` are the user's own."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

from firesteel.capture.stops import GraphBreak
from firesteel.capture.values import Value

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer


class TracedKey:
    """Stands for such a key in a real dict, and traces those methods whenever the dict compares two."""

    def __init__(self, tracer: Tracer, value: Value) -> None:
        self.tracer, self.value = tracer, value

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TracedKey) and self.matches(other.value)

    def matches(self, other: Value) -> bool:
        if self.value is other:
            return True
        left, right = self._hash(self.value), self._hash(other)
        return (left is None or right is None or self._equal(left, right)) and self._equal(self.value, other)

    def _equal(self, left: Value, right: Value) -> bool:
        return self.tracer.truth(self.tracer.apply(operator.eq, left, right))

    def _hash(self, value: Value) -> Value | None:
        """None where it cannot be traced. Equality alone then decides."""
        floor = len(self.tracer.frames)
        try:
            return self.tracer.apply(hash, value)
        except GraphBreak:
            del self.tracer.frames[floor:]
            return None
