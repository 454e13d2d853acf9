"""What is left of complex numbers once `graph/pairs/` has taken them apart."""

from __future__ import annotations

from firesteel.loops.ir.axes import axes_of, with_innermost
from firesteel.loops.lower import layout
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.rules import aten, lowers
from firesteel.loops.lower.stages import Computed, Lazy, StageWrite
from firesteel.loops.lower.terms import Term
from firesteel.runtime.ops.pairs import interleave


@lowers(interleave)
def interleaved(cx: Context, real: Lazy, imaginary: Lazy) -> Lazy:
    """One kernel stores both parts, so they share what they are computed from, and leave as whole vectors."""
    sizes, point = (*real.sizes, 2), axes_of(real.sizes)
    if real.stage is imaginary.stage:
        steps = [b - a for a, b in zip(real.coordinates, imaginary.coordinates, strict=True)]
        if all(isinstance(step, int) for step in steps):  # they are views of pairs already
            part = axes_of(sizes)[-1]
            return Lazy(real.stage, sizes, tuple(at + part * step for at, step in zip(real.coordinates, steps)))
    order = layout.order_of(cx.layout_of(real), cx.hint)
    stage = Computed(sizes, real.dtype, with_innermost(sizes, real.rank, (*order, real.rank)), innermost=real.rank)

    def writes(pairs: Lazy) -> list[StageWrite]:
        second = pairs.place((*point, 1)), imaginary.at(point)
        return [StageWrite(real.sizes, pairs.place((*point, 0)), real.at(point), also=(second,))]

    return cx.assemble(stage, None, writes)


@lowers(aten._neg_view.default)
def negated(cx: Context, x: Lazy) -> Lazy:
    """The imaginary part of a lazy conjugate."""
    return cx.pointwise(Term.__neg__, x)
