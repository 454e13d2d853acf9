"""Guards as rows of a table, which a small native loop checks.

A deep model has thousands of guards, nearly all of a few shapes. As Python they are straight-line code that runs once
a call, out of a cold cache. A row makes the same calls of CPython's API, and is a fraction of the size.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from firesteel.runtime.loader import Image, Library
from firesteel.runtime.native import builtin


class Step(enum.IntEnum):
    """A row is four int32: its step, registers `a` and `b`, and a number `c`. The commonest steps come first.

    The registers hold the constants, the segment's inputs, and then the result of each row that has one.
    """

    CONTAINS = enum.auto()  # (b in a) == c
    ITEM = enum.auto()  # a[b]
    TYPE_IS = enum.auto()  # type(a) is b
    LENGTH = enum.auto()  # len(a) == c
    IS = enum.auto()  # (a is b) == c
    ATTRIBUTE = enum.auto()  # getattr(a, b)
    KEEP = enum.auto()  # a is item c of the answer, if all rows pass
    EQUALS = enum.auto()  # a == b
    LONGER = enum.auto()  # len(a) > c
    TRUTH = enum.auto()  # bool(a) == c
    TUPLE = enum.auto()  # tuple(a)
    DEREFERENCE = enum.auto()  # a()
    CALL = enum.auto()  # what register c holds, called with a and b


class GuardTable(NamedTuple):
    loop: Image
    rows: bytes  # after one row that holds the numbers of rows and of kept values

    def load(self, constants: tuple[Any, ...]) -> Callable[..., tuple[Any, ...] | None]:
        """A function of the segment's inputs that gives the kept values, or None if a guard fails or raises."""
        if self.loop.code not in _loaded:
            _loaded[self.loop.code] = Library(self.loop)
        return builtin("check_guards", _loaded[self.loop.code], "check", self.rows, constants)


_loaded: dict[bytes, Library] = {}
