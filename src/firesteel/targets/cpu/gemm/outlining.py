"""Routines: functions that take their sizes at run time, so that all the layers of a program share one copy."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, Concatenate, NamedTuple, ParamSpec

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue

P = ParamSpec("P")


class Fixed(int):
    """An argument that a routine is specialised on."""


class Matrix(NamedTuple):
    """Strides count elements."""

    start: PointerValue
    down: IntValue  # from one row to the next
    across: IntValue = 1

    def at(self, row: IntValue, column: IntValue = 0) -> Matrix:
        return self._replace(start=self.start + (row * self.down + column * self.across))

    def row(self, row: IntValue) -> PointerValue:
        return self.start + row * self.down

    @property
    def transposed(self) -> Matrix:
        return Matrix(self.start, self.across, self.down)


def routine(emit: Callable[Concatenate[IRBuilder, P], None]) -> Callable[Concatenate[IRBuilder, P], None]:
    """Make calling `emit` call a native function, which `emit` writes once for each set of keyword arguments.

    Positional arguments are passed at run time: numbers, values, pointers, and named tuples of them. None stays
    None, and a `Fixed` number arrives as an int.
    """

    def call(b: IRBuilder, /, *arguments: P.args, **static: P.kwargs) -> None:
        def write(inner: IRBuilder) -> None:
            parameters = _map(arguments, partial(_parameter_like, inner))
            emit(inner, *parameters, **static)

        key = emit, _map(arguments, _kind), tuple(static.items())
        b.call(b.subroutine(key, write, emit.__name__), *_leaves(arguments))

    return call


def fixed(number: IntValue) -> IntValue:
    return Fixed(number) if isinstance(number, int) else number


def ceil_div(count: Any, size: IntValue) -> Any:
    return (count + size - 1) // size


def round_up(count: Any, size: IntValue) -> Any:
    return ceil_div(count, size) * size


def capped(size: object, most: int) -> int:
    """The most that `min(size, most)` can be."""
    return min(size, most) if isinstance(size, int) else most


def pick(b: IRBuilder, condition: SSAValue | bool, then: IntValue, otherwise: IntValue) -> IntValue:
    if isinstance(condition, bool):
        return then if condition else otherwise
    return then if then is otherwise else b.select(condition, then, otherwise)


def is_one(number: IntValue) -> bool:
    return isinstance(number, int) and number == 1


def may_be_ragged(count: object, size: int) -> bool:
    return not isinstance(count, int) or count % size != 0


def fold_each(vectors: list[SSAValue], combine: Callable[[SSAValue, SSAValue], SSAValue]) -> list[SSAValue]:
    """Reduce the lanes of each of a power of two of vectors. The results come one to a lane, in order."""
    b, lanes = vectors[0].builder, vectors[0].lanes
    even, odd = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], vectors[1::2] or vectors)
        vectors = [combine(b.shuffle(x, y, even), b.shuffle(x, y, odd)) for x, y in pairs]
    return vectors


def _map(tree: Any, function: Callable[[Any], Any]) -> Any:
    if not isinstance(tree, tuple):
        return None if tree is None else function(tree)
    return getattr(tree, "_make", tuple)([_map(branch, function) for branch in tree])


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple):
        for branch in tree:
            yield from _leaves(branch)
    elif tree is not None and not isinstance(tree, Fixed):
        yield tree


def _kind(argument: IntValue | PointerValue) -> Hashable:
    if isinstance(argument, Fixed):
        return argument
    if isinstance(argument, int):
        return "i1" if isinstance(argument, bool) else "i64"
    return argument.dtype if isinstance(argument, PointerValue) else argument.type


def _parameter_like(b: IRBuilder, argument: IntValue | PointerValue) -> IntValue | PointerValue:
    if isinstance(argument, Fixed):
        return int(argument)
    return (
        b.pointer_parameter(argument.dtype)
        if isinstance(argument, PointerValue)
        else b.parameter(b.value(argument).dtype)
    )
