"""What bytecode does beyond `operator` and the builtins, as plain Python.

Each is written once and used twice: the tracer inlines it, and at a graph break CPython runs it.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Any


class Marker(enum.Enum):
    NULL = enum.auto()  # an unbound local, an absent entry, or the empty callee slot of a call
    EXHAUSTED = enum.auto()


NULL, EXHAUSTED = Marker.NULL, Marker.EXHAUSTED


def step(iterator: Iterator[Any]) -> Any:
    return next(iterator, EXHAUSTED)
