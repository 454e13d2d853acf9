"""Strided matrices, and arithmetic and loops over sizes that are either static or known at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue

Size = TypeVar("Size", int, IntValue)
VectorBody = Callable[[IntValue, SSAValue | None], None]  # given the position and the mask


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


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def capped(size: object, most: int) -> int:
    """A static bound on `min(size, most)`."""
    return min(size, most) if isinstance(size, int) else most


def static(size: object) -> int:
    assert isinstance(size, int), f"{size} should be static"
    return size


def is_one(number: IntValue) -> bool:
    return isinstance(number, int) and number == 1


def may_be_ragged(count: object, size: int) -> bool:
    return not isinstance(count, int) or count % size != 0


def unravel(position: IntValue, extents: Sequence[IntValue]) -> list[IntValue]:
    """The coordinates of a position in row-major order."""
    coordinates: list[IntValue] = []
    for axis in reversed(range(len(extents))):
        if all(map(is_one, extents[:axis])):
            return [*[0] * axis, position, *coordinates]
        coordinates.insert(0, 0 if is_one(extents[axis]) else position % extents[axis])
        position //= extents[axis]
    return coordinates


def each_vector(
    b: IRBuilder, count: IntValue, total: IntValue, lanes: int, body: VectorBody, start: IntValue = 0
) -> None:
    """Emit `body` up to `count`. The range is a piece of `total` that starts at a whole vector."""
    with b.loop(start, count, lanes, runs=isinstance(start, int) and start == 0) as position:
        masked = lambda: body(position, b.first(count - position, lanes))
        if not may_be_ragged(total, lanes):
            body(position, None)
        elif b.machine.name == "avx512":  # where a mask costs nothing
            masked()
        else:
            b.either(count - position >= lanes, lambda: body(position, None), masked)


def fold_each(vectors: list[SSAValue], combine: Callable[[SSAValue, SSAValue], SSAValue]) -> list[SSAValue]:
    """Reduce each of a power of two of vectors horizontally. The results come one to a lane, in order."""
    b, lanes = vectors[0].builder, vectors[0].lanes
    even, odd = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], vectors[1::2] or vectors)
        vectors = [combine(b.shuffle(x, y, even), b.shuffle(x, y, odd)) for x, y in pairs]
    return vectors
