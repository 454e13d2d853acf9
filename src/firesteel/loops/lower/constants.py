"""Copies of constants in another layout, which are made once and not in every call."""

from __future__ import annotations

import math

import torch

from firesteel.loops.lower.axes import Indices, address, affine, axes_of
from firesteel.loops.lower.lazy import Lazy


def rearranged(constant: torch.Tensor, view: Lazy, strides: Indices) -> torch.Tensor | None:
    """The elements of `view` with these strides. None unless it is static, strided and no larger than `constant`."""
    if (found := affine(address(view.coordinates, view.stage.strides), axes_of(view.sizes))) is None:
        return None
    sizes, wanted, steps, offset = (
        [n for n in each if isinstance(n, int)] for each in (view.sizes, strides, found[0], found[1:])
    )
    if not (
        offset and len(sizes) == len(wanted) == len(steps) == view.rank and 0 < math.prod(sizes) <= constant.numel()
    ):
        return None
    backwards = [axis for axis, step in enumerate(steps) if step < 0]
    lowest = constant.storage_offset() + offset[0] + sum(steps[axis] * (sizes[axis] - 1) for axis in backwards)
    with torch.no_grad():
        values = constant.as_strided(sizes, [abs(step) for step in steps], lowest).flip(backwards)
        return constant.new_empty_strided(sizes, wanted).copy_(values)
