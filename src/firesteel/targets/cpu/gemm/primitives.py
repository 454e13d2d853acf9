"""Strided matrices, and arithmetic on sizes that are either static or known at run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from firesteel.llvm.ssa import IntValue, PointerValue

Size = TypeVar("Size", int, IntValue)


class Matrix(NamedTuple):
    start: PointerValue
    row_stride: IntValue  # in elements
    column_stride: IntValue = 1

    def at(self, row: IntValue, column: IntValue = 0) -> Matrix:
        """The submatrix that starts at an element."""
        return self._replace(start=self.start + (row * self.row_stride + column * self.column_stride))

    def row(self, row: IntValue) -> PointerValue:
        return self.start + row * self.row_stride

    @property
    def transposed(self) -> Matrix:
        return Matrix(self.start, self.column_stride, self.row_stride)


def ceil_div(count: Size, size: Size) -> Size:
    return (count + size - 1) // size


def round_up(count: Size, size: Size) -> Size:
    return ceil_div(count, size) * size


def balanced(count: int, most: int) -> int:
    """The size of the fewest equal pieces, of up to `most` each, that cover `count`."""
    return ceil_div(count, ceil_div(count, most))


def capped(size: object, most: int) -> int:
    """A static bound on `min(size, most)`."""
    return min(size, most) if isinstance(size, int) else most


def static(size: object) -> int:
    assert isinstance(size, int), f"{size} should be static"
    return size


def is_one(number: IntValue) -> bool:
    return isinstance(number, int) and number == 1


def unravel(position: IntValue, extents: Sequence[IntValue]) -> list[IntValue]:
    """The coordinates of a position in row-major order."""
    coordinates: list[IntValue] = []
    for axis in reversed(range(len(extents))):
        if all(map(is_one, extents[:axis])):
            return [*[0] * axis, position, *coordinates]
        coordinates.insert(0, 0 if is_one(extents[axis]) else position % extents[axis])
        position //= extents[axis]
    return coordinates
