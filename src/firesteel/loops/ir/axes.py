"""Tuples of indices: shapes, strides and coordinates, and the affine maps between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias, TypeVar

from firesteel.loops.ir import index as ix
from firesteel.loops.ir.index import Index, Symbol, memoized

Indices: TypeAlias = tuple[Index, ...]
Item = TypeVar("Item")
Bindings: TypeAlias = tuple[tuple[Symbol, Index], ...]


@memoized
def axes_of(sizes: Indices, name: str = "a") -> Indices:
    """A loop variable for each axis, or 0 for an axis of size 1."""
    return tuple(0 if size == 1 else Symbol(f"{name}{axis}", size) for axis, size in enumerate(sizes))


def loops_in(coordinates: Sequence[Index]) -> list[Symbol]:
    return [coordinate for coordinate in coordinates if isinstance(coordinate, Symbol)]


def bindings(axes: Indices, values: Sequence[Index]) -> Bindings:
    return tuple((axis, value) for axis, value in zip(axes, values, strict=True) if isinstance(axis, Symbol))


@memoized
def rewrite(indices: Indices, values: Bindings) -> Indices:
    mapping = dict(values)
    return tuple(ix.substitute(index, mapping) for index in indices)


@memoized
def varying(indices: Indices) -> frozenset[Symbol]:
    """The loop variables and indirect indices that `indices` use."""
    return frozenset(symbol for index in indices for symbol in ix.symbols_of(index) if symbol.extent is not None)


@memoized
def address(coordinates: Indices, strides: Indices) -> Index:
    return ix.dot(coordinates, strides)


@memoized
def dense(sizes: Indices, order: tuple[int, ...] | None = None) -> Indices:
    """Strides that leave no gaps. `order` lists the axes from the outermost in."""
    strides: list[Index] = [0] * len(sizes)
    step: Index = 1
    for axis in reversed(order or range(len(sizes))):
        strides[axis], step = step, step * (sizes[axis] or 1)
    return tuple(strides)


def with_innermost(sizes: Indices, axis: int, order: Sequence[int] | None = None) -> Indices:
    """Dense strides with stride 1 along `axis`, and the other axes in `order`."""
    return dense(sizes, (*(other for other in order or range(len(sizes)) if other != axis), axis))


@memoized
def affine(index: Index, axes: Indices) -> tuple[Indices, Index] | None:
    """The strides and offset that give `index` from `axes`, if there are any."""
    strides = []
    for axis in axes:
        stride = ix.stride_along(index, axis) if isinstance(axis, Symbol) else 0
        if stride is None or varying((stride,)):
            return None
        strides.append(stride)
    return tuple(strides), index - ix.dot(axes, strides)


@memoized
def in_bounds(coordinates: Indices, sizes: Indices) -> bool:
    pairs = zip(coordinates, sizes, strict=True)
    return all(ix.at_most(0, index) and ix.at_most(index + 1, size) for index, size in pairs)


@memoized
def reshaped(coordinates: Indices, sizes: Indices, other_sizes: Indices) -> Indices:
    """Convert coordinates to another shape. Each run of axes with equal counts is converted by itself."""
    ends = {ix.product(sizes[:end]): end for end in range(len(sizes) + 1)}
    result: list[Index] = []
    start = 0
    for other_end in range(1, len(other_sizes) + 1):
        end = len(sizes) if other_end == len(other_sizes) else ends.get(ix.product(other_sizes[:other_end]))
        if end is not None:
            flat = ix.dot(coordinates[start:end], dense(sizes[start:end]))
            run = other_sizes[len(result) : other_end]
            for axis, (size, stride) in enumerate(zip(run, dense(run), strict=True)):
                is_outermost = ix.product(run[:axis]) == 1
                result.append(0 if size == 1 else flat // stride if is_outermost else flat // stride % size)
            start = end
    return tuple(result)


@memoized
def inverse(coordinates: Indices, sizes: Indices) -> Bindings | None:
    """Express each loop variable in terms of `axes_of(sizes)`, if the coordinates visit every element exactly once."""
    found: dict[Symbol, Index] = {}
    for coordinate, size, axis in zip(coordinates, sizes, axes_of(sizes), strict=True):
        digits = {ix.stride_along(coordinate, loop): loop for loop in varying((coordinate,))}
        rest = coordinate
        unit: Index = 1
        while (loop := digits.pop(unit, None)) is not None and loop not in found:
            found[loop] = axis // unit % ix.extent_of(loop) if digits else axis // unit
            rest -= loop * unit
            unit *= ix.extent_of(loop)
        if rest != 0 or unit != size:
            return None
    return tuple(found.items())


def replaced(values: Sequence[Index], axis: int, value: Item) -> tuple[Index | Item, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def removed(values: Sequence[Index], axis: int) -> Indices:
    return (*values[:axis], *values[axis + 1 :])


def operations_in(index: Index) -> list[ix.Operation]:
    return [atom for monomial, _ in ix.terms_of(index) for atom in monomial if isinstance(atom, ix.Operation)]


@memoized
def digits(indices: Indices) -> tuple[tuple[Symbol, Index, Index], ...]:
    """Find each loop that `//` or `%` cuts evenly in two, with the extents of the outer and the inner part."""
    found = []
    waiting = [operation for index in indices for operation in operations_in(index)]
    while waiting:
        operation = waiting.pop()
        waiting += operations_in(operation.left)
        if isinstance(operation, ix.Quotient | ix.Remainder):
            for monomial, c in ix.terms_of(operation.left):
                for loop in loops_in(monomial):
                    low = ix.divide_exactly(operation.right, ix.product(each for each in monomial if each != loop) * c)
                    high = None if low is None or loop.extent is None else ix.divide_exactly(loop.extent, low)
                    if low is not None and high is not None and c > 0 and 1 not in (low, high) and high != 0:
                        found.append((loop, high, low))
    return tuple(found)
