"""The guard table: its opcodes, its encoding, and how it is loaded into the native loop.

A deep model has thousands of guards, nearly all of a few shapes. As Python they are straight-line code that runs once
a call, out of a cold cache. A row makes the same calls of CPython's API, and is a fraction of the size.
"""

import enum
from array import array
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any, NamedTuple

from firesteel.platform import Image, Library, builtin
from firesteel.support.interrupts import synchronous

TableCheck = Callable[..., tuple[Any, ...] | None]


class Opcode(enum.IntEnum):
    """What a row does; see MEANINGS. The native loop tries them in this order, so the commonest come first."""

    CONTAINS = enum.auto()
    ITEM = enum.auto()
    TYPE_IS = enum.auto()
    TRUTH = enum.auto()
    EQUALS = enum.auto()
    ATTRIBUTE = enum.auto()
    IS = enum.auto()
    TENSOR = enum.auto()
    LENGTH = enum.auto()
    LONGER = enum.auto()
    CALL = enum.auto()
    TUPLE = enum.auto()
    PACK = enum.auto()
    SNAPSHOT = enum.auto()  # test that snapshot `a` of object `b` still holds, and give the `n` objects that it knows


# A row in Python, as a function of its number and its operands.
MEANINGS: dict[Opcode, Callable[..., Any]] = {
    Opcode.CONTAINS: lambda n, a, b: (b in a) == n,
    Opcode.ITEM: lambda n, a, b: a[b],
    Opcode.TYPE_IS: lambda n, a, b: type(a) is b,
    Opcode.TRUTH: lambda n, a: bool(a) == n,
    Opcode.EQUALS: lambda n, a, b: a == b,
    Opcode.ATTRIBUTE: lambda n, a, b: getattr(a, b),
    Opcode.IS: lambda n, a, b: (a is b) == n,
    Opcode.TENSOR: lambda n, pattern, tensor: tensor in pattern,
    Opcode.LENGTH: lambda n, a: len(a) == n,
    Opcode.LONGER: lambda n, a: len(a) > n,
    Opcode.CALL: lambda n, a, *arguments: a(*arguments),
    Opcode.TUPLE: lambda n, a: tuple(a),
    Opcode.PACK: lambda n, *items: items,
}
GIVES_RESULT = frozenset({Opcode.ITEM, Opcode.ATTRIBUTE, Opcode.CALL, Opcode.TUPLE, Opcode.PACK})  # the rest are tests
MOST_ARGUMENTS = 4  # of a call
LARGEST_NUMBER = 2**31 - 1
HEADER_CELLS = 2  # the counts of cells and of results
ROW_CELLS = 3  # ahead of a row's operands: its opcode, its number and their count


class GuardFails(Exception):
    """Another thread has changed something since the table passed."""


class TableRow(NamedTuple):
    opcode: Opcode
    operands: tuple[int, ...]  # registers
    number: int = 0


def encode(rows: Sequence[tuple[Opcode, Sequence[int], int]]) -> bytes:
    """Lay rows out as cells of int32."""
    cells = [cell for opcode, operands, number in rows for cell in (opcode, number, len(operands), *operands)]
    snapshot = Opcode.SNAPSHOT
    results = sum([number if opcode is snapshot else opcode in GIVES_RESULT for opcode, _, number in rows])
    return array("i", [len(cells), results, *cells, 0, 0]).tobytes()  # the loop reads two operands of every row


def decode(encoded: bytes) -> Iterator[TableRow]:
    cells = array("i", encoded)
    opcodes = {int(opcode): opcode for opcode in Opcode}
    at = HEADER_CELLS
    while at < HEADER_CELLS + cells[0]:
        opcode, number, count = cells[at : at + ROW_CELLS]
        at += ROW_CELLS + count
        yield TableRow(opcodes[opcode], tuple(cells[at - count : at]), number)


class GuardTable(NamedTuple):
    loop: Image
    rows: bytes

    def load(self, constants: tuple[Any, ...], when_stale: TableCheck | None = None) -> TableCheck:
        """Return a function of the segment's inputs. It gives the last row's result, or None if a guard fails."""
        state = self.rows, constants, when_stale, _none_unless_interrupted
        return builtin("check_guards", self.library(), "check", *state)

    def library(self) -> Library:
        if self.loop.code not in _libraries:
            _libraries[self.loop.code] = Library(self.loop)
        return _libraries[self.loop.code]


def _none_unless_interrupted(error: BaseException, traceback: TracebackType | None = None) -> None:
    """Handle an error that a row has raised: the guard fails, unless the error is an interrupt."""
    try:
        raise error.with_traceback(traceback)
    except synchronous(Exception):
        error.__traceback__ = None
    finally:
        del error, traceback  # or they and this frame would keep each other, and the inputs, alive


_libraries: dict[bytes, Library] = {}
