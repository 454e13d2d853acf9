"""Chooses strides. A stage prefers the layout of what it reads, until a reader of its memory asks for another.

So channels-last spreads from each convolution through the operations that follow it, and nothing is transposed
in between. Where a reader's wish cannot be met by a view, the caller copies, and fusion usually hides the copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from firesteel.loops.ir.index import Index, Symbol, at_most, memoised, stride_along
from firesteel.loops.lower.axes import Indices, address, affine, axes_of, dense, rewrite, varying
from firesteel.loops.lower.lazy import ContractionStage, Lazy, Read, Strided, indices_in

Hint = Callable[[Index], int]


def order_of(strides: Sequence[Index], hint: Hint) -> tuple[int, ...]:
    """The axes from the outermost in. Those with stride 0 keep their places."""
    moving = [axis for axis, stride in enumerate(strides) if stride != 0]
    ranked = iter(sorted(moving, key=lambda axis: -abs(hint(strides[axis]))))
    return tuple(next(ranked) if stride != 0 else axis for axis, stride in enumerate(strides))


def preferred(sizes: Indices, reads: Sequence[Read], hint: Hint) -> Indices:
    """The layout of the first operand that spans the most axes, and of a product before any other."""
    loops = varying(axes_of(sizes))
    if len(loops) < 2 or not reads:
        return dense(sizes)
    places = [(_spanned(read), read.stage) for read in reads]
    coordinates, lead = max(
        places, key=lambda each: (len(varying(each[0]) & loops), isinstance(each[1], ContractionStage))
    )
    steps = _steps(sizes, coordinates, lead.strides)
    return dense(sizes, order_of([min([abs(hint(step)) for step in each], default=0) for each in steps], hint))


def _spanned(read: Read) -> Indices:
    """Its coordinates, where one that is data counts as moving with the axes that the data does."""
    moving = [sum(varying(tuple(indices_in(value)))) for value in read.args]
    return rewrite(read.coordinates, tuple(zip(read.detail, moving, strict=True))) if moving else read.coordinates


@memoised
def _steps(sizes: Indices, coordinates: Indices, strides: Indices) -> tuple[Indices, ...]:
    """For each axis, how far it moves through memory by each of the coordinates that it is in."""

    def along(axis: Symbol) -> Indices:
        moved = [(each, stride) for each, stride in zip(coordinates, strides, strict=True) if axis in varying((each,))]
        steps = [(stride_along(coordinate, axis) or 1) * stride for coordinate, stride in moved]
        return tuple(step for step in steps if not varying((step,)))

    return tuple(along(axis) if isinstance(axis, Symbol) else () for axis in axes_of(sizes))


def strided(tensor: Lazy) -> Strided | None:
    """`tensor` as a view of its stage's memory, under the strides that the stage has now."""
    stage, sizes = tensor.stage, tensor.sizes
    if tensor.whole:
        return Strided(stage, sizes, stage.strides, 0)
    if 0 in sizes:
        return Strided(stage, sizes, dense(sizes), 0) if 0 in stage.sizes else None
    found = affine(address(tensor.coordinates, stage.strides), axes_of(sizes))
    if found is None or not all(at_most(0, stride) for stride in found[0]):
        return None
    return Strided(stage, sizes, *found)


def same_strides(sizes: Indices, a: Indices, b: Indices) -> bool:
    return 0 in sizes or all(size == 1 or x == y for size, x, y in zip(sizes, a, b, strict=True))


def is_dense(sizes: Indices, strides: Indices, hint: Hint) -> bool:
    return same_strides(sizes, strides, dense(sizes, order_of(strides, hint)))


def pin(tensor: Lazy, accept: Callable[[Strided], bool], wanted: Indices, hint: Hint) -> Strided | None:
    """An acceptable view with no copy, if need be by laying the stage out to give the `wanted` strides."""
    stage = tensor.stage
    view, before = strided(tensor), stage.strides
    if (view is None or not accept(view)) and not stage.pinned:
        stage.strides = dense(stage.sizes, order_of(_pulled_back(tensor, wanted, hint), hint))
        if stage.innermost is not None:
            stage.strides = with_innermost(stage.sizes, order_of(stage.strides, hint), stage.innermost)
        view = strided(tensor)
    if view is None or not accept(view):
        stage.strides = before
        return None
    stage.pinned = True
    return view


def _pulled_back(tensor: Lazy, strides: Indices, hint: Hint) -> list[int]:
    """For each axis of the stage, the least of the view's strides that move along it."""
    by_loop = {axis: hint(stride) for axis, stride in zip(axes_of(tensor.sizes), strides, strict=True)}
    return [min((by_loop[loop] for loop in varying((each,))), default=0) for each in tensor.coordinates]


def with_innermost(sizes: Indices, order: Sequence[int], axis: int) -> Indices:
    return dense(sizes, (*(other for other in order if other != axis), axis))
