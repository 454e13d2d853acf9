"""Guards as rows of a table, which a small native loop checks.

A deep model has thousands of guards, nearly all of a few shapes. As Python they are straight-line code that runs once
a call, out of a cold cache. A row makes the same calls of CPython's API, and is a fraction of the size.
"""

from __future__ import annotations

import enum
from array import array
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any, NamedTuple

from firesteel.platform.loader import Image, Library, builtin
from firesteel.support.interrupts import synchronous

Check = Callable[..., tuple[Any, ...] | None]


class Step(enum.IntEnum):
    """What a row does with its operands `a`, `b`, ... and its number `n`. The commonest steps come first."""

    CONTAINS = enum.auto()  # (b in a) == n
    ITEM = enum.auto()  # a[b]
    TYPE_IS = enum.auto()  # type(a) is b
    TRUTH = enum.auto()  # bool(a) == n
    EQUALS = enum.auto()  # a == b
    ATTRIBUTE = enum.auto()  # getattr(a, b)
    IS = enum.auto()  # (a is b) == n
    LENGTH = enum.auto()  # len(a) == n
    LONGER = enum.auto()  # len(a) > n
    CALL = enum.auto()  # a(b, ...)
    TUPLE = enum.auto()  # tuple(a)
    PACK = enum.auto()  # (a, b, ...)
    RECALL = enum.auto()  # if snapshot `a` of object `b` still holds, the `n` objects that it knows; see guard_snapshot


GIVES_RESULT = frozenset({Step.ITEM, Step.ATTRIBUTE, Step.CALL, Step.TUPLE, Step.PACK})
MOST_ARGUMENTS = 4  # of a call
MOST_WATCHERS = 8  # of dicts, in CPython


class Row(NamedTuple):
    """Operands are registers, which hold the constants, the segment's inputs, and then the rows' results."""

    step: Step
    operands: tuple[int, ...]
    number: int = 0


def encode(rows: Sequence[Row]) -> bytes:
    """As int32: the numbers of cells and of results, then each row's step, number, count of operands and operands."""
    cells = [cell for step, operands, number in rows for cell in (step, number, len(operands), *operands)]
    results = sum(row.number if row.step is Step.RECALL else row.step in GIVES_RESULT for row in rows)
    return array("i", [len(cells), results, *cells, 0, 0]).tobytes()  # the loop reads two operands of every row


def decode(encoded: bytes) -> Iterator[Row]:
    cells, at, steps = array("i", encoded), 2, [None, *Step]
    while at < cells[0] + 2:
        step, number, count = cells[at : at + 3]
        yield Row(steps[step], tuple(cells[at + 3 : at + 3 + count]), number)  # type: ignore[arg-type]
        at += 3 + count


class GuardTable(NamedTuple):
    loop: Image
    rows: bytes  # the result of the last is the answer: what the Python that follows needs

    def load(self, constants: tuple[Any, ...], when_stale: Check | None = None) -> Check:
        """A function of the segment's inputs that gives the answer, or None if a guard fails or raises."""
        return builtin(
            "check_guards", self.library(), "check", self.rows, constants, when_stale, _none_unless_interrupted
        )

    def library(self) -> Library:
        if self.loop.code not in _loaded:
            _loaded[self.loop.code] = Library(self.loop)
        return _loaded[self.loop.code]


def _none_unless_interrupted(error: BaseException, traceback: TracebackType | None = None) -> None:
    try:
        raise error.with_traceback(traceback)
    except synchronous(Exception):
        error.__traceback__ = None
    finally:
        del error, traceback  # or they and this frame would keep each other, and the inputs, alive


_loaded: dict[bytes, Library] = {}
