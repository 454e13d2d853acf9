"""Chooses strides. A stage prefers the layout of what it reads, until a reader of its memory asks for another.

So channels-last spreads from each convolution through the operations that follow it, and nothing is transposed
in between. Where a reader's wish cannot be met by a view, the caller copies, and fusion usually hides the copy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from firesteel.derivations import derive_traced
from firesteel.loops.ir.axes import Indices, address, affine, axes_of, dense, rewrite, varying, with_innermost
from firesteel.loops.ir.index import Index, Symbol, at_most, memoized, stride_along
from firesteel.loops.lower.stages import ContractionStage, Lazy, Read, StridedView, indices_in

Hint = Callable[[Index], int]


def order_of(strides: Sequence[Index], hint: Hint) -> tuple[int, ...]:
    """Sort the axes from the outermost in. Those with stride 0 keep their places."""
    moving = [axis for axis, stride in enumerate(strides) if stride != 0]
    ranked = iter(sorted(moving, key=lambda axis: -abs(hint(strides[axis]))))
    return tuple(next(ranked) if stride != 0 else axis for axis, stride in enumerate(strides))


def preferred(sizes: Indices, reads: Sequence[Read], hint: Hint) -> Indices:
    """Follow the layout of the first operand that spans the most axes, and of a contraction before any other."""
    loops = varying(axes_of(sizes))
    if len(loops) < 2 or not reads:
        return dense(sizes)
    lead = max(reads, key=lambda read: (len(varying(_spanned(read)) & loops), isinstance(read.stage, ContractionStage)))
    steps = _steps(sizes, _spanned(lead), lead.stage.strides)
    return dense(sizes, order_of([min([abs(hint(step)) for step in each], default=0) for each in steps], hint))


def _spanned(read: Read) -> Indices:
    """The coordinates of a read, where an indirect one counts as moving with the axes that its value varies with."""
    moving = [sum(varying(indices_in(value))) for value in read.args]
    return rewrite(read.coordinates, tuple(zip(read.symbols, moving, strict=True))) if moving else read.coordinates


@memoized
def _steps(sizes: Indices, coordinates: Indices, strides: Indices) -> tuple[Indices, ...]:
    """For each axis, how far it moves through memory by each of the coordinates that it is in."""

    def along(axis: Symbol) -> Indices:
        moved = [(each, stride) for each, stride in zip(coordinates, strides, strict=True) if axis in varying((each,))]
        steps = [(stride_along(coordinate, axis) or 1) * stride for coordinate, stride in moved]
        return tuple(step for step in steps if not varying((step,)))

    return tuple(along(axis) if isinstance(axis, Symbol) else () for axis in axes_of(sizes))


def strided(tensor: Lazy) -> StridedView | None:
    """Express `tensor` as a view of its stage's memory, under the strides that the stage has now."""
    stage, sizes = tensor.stage, tensor.sizes
    if tensor.whole:
        return stage.memory
    if 0 in sizes:
        return StridedView(stage, sizes, dense(sizes)) if 0 in stage.sizes else None
    found = affine(address(tensor.coordinates, stage.strides), axes_of(sizes))
    if found is None or not all(at_most(0, stride) for stride in found[0]):
        return None
    return StridedView(stage, sizes, *found)


def same_strides(sizes: Indices, a: Indices, b: Indices) -> bool:
    return 0 in sizes or all(size == 1 or x == y for size, x, y in zip(sizes, a, b, strict=True))


def is_dense(sizes: Indices, strides: Indices, hint: Hint) -> bool:
    return same_strides(sizes, strides, dense(sizes, order_of(strides, hint)))


def pin(tensor: Lazy, accept: Callable[[StridedView], bool], wanted: Indices, hint: Hint) -> StridedView | None:
    """Find an acceptable view with no copy, if need be by laying the stage out to give the `wanted` strides."""
    stage = tensor.stage
    before = stage.strides
    view = strided(tensor)
    if (view is None or not accept(view)) and not stage.pinned:
        stage.strides = dense(stage.sizes, order_of(_pulled_back(tensor, wanted, hint), hint))
        if stage.innermost is not None:
            stage.strides = with_innermost(stage.sizes, stage.innermost, order_of(stage.strides, hint))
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


def rearranged(constant: torch.Tensor, view: Lazy, strides: Indices) -> torch.Tensor | None:
    """Copy a view of a constant into these strides. None unless it is static, strided and no larger than `constant`."""
    if (found := affine(address(view.coordinates, view.stage.strides), axes_of(view.sizes))) is None:
        return None
    sizes, wanted, steps = ([n for n in each if isinstance(n, int)] for each in (view.sizes, strides, found[0]))
    offset = found[1]
    is_static = len(sizes) == len(wanted) == len(steps) == view.rank
    if not (is_static and isinstance(offset, int) and 0 < math.prod(sizes) <= constant.numel()):
        return None
    backwards = [axis for axis, step in enumerate(steps) if step < 0]
    lowest = constant.storage_offset() + offset + sum(steps[axis] * (sizes[axis] - 1) for axis in backwards)

    def copy() -> torch.Tensor:
        values = constant.as_strided(sizes, [abs(step) for step in steps], lowest).flip(backwards)
        return constant.new_empty_strided(sizes, wanted).copy_(values)

    with torch.no_grad():
        return derive_traced(copy)
