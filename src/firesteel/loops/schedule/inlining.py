"""When a stage is computed inside the kernels that read it, instead of being stored."""

from __future__ import annotations

import math
from collections.abc import Sequence

from firesteel.loops.ir.index import Symbol, extent_of, stride_along
from firesteel.loops.lower.axes import Indices, address, varying
from firesteel.loops.lower.context import CHEAP, Context
from firesteel.loops.lower.lazy import Computed, Read
from firesteel.loops.schedule.group import Group

DEEPEST = 120  # bounds the recursion over a kernel's terms
LARGEST = 400  # terms in a kernel; past this, compiling it costs more than the fusion saves
MOST_COPIES = 8  # of one stage's code
MOST_REPEATS = 2  # of a cheap element under a mask
SMALL = 1 << 16  # elements that stay in cache, and need no second thread
ENOUGH_ROWS = 4  # to share among threads

Use = tuple[Group, Read]


def worth_inlining(cx: Context, stage: Computed, uses: Sequence[Use]) -> bool:
    if stage.cost is not None:
        return True
    distinct = {(group, group.resolve(read.coordinates), read.mask): (group, read) for group, read in uses}
    if len(distinct) > MOST_COPIES:
        return False
    if stage.per_row:
        return len(distinct) == 1 and can_inline(cx, stage, uses)
    evaluations = sum(points(cx, group.loops_around(_indices(read))) for group, read in distinct.values())
    # Each piece of a concatenation is computed over all of it, under a mask.
    repeats = MOST_REPEATS if stage.own_cost <= CHEAP and all(read.mask for _, read in uses) else 1
    return evaluations <= repeats * cx.count(stage.sizes) and can_inline(cx, stage, uses)


def can_inline(cx: Context, stage: Computed, uses: Sequence[Use]) -> bool:
    """May divide a kernel's loops, so that a value that it needs once for each row is computed once."""
    if any(read.depth > DEEPEST or group.size > LARGEST for group, read in uses):
        return False
    if not stage.per_row:
        return True
    group, read = uses[0]
    if not group.divided:
        rows = [loop for loop in group.loops if loop in varying(group.resolve(read.coordinates))]
        if not group.visits_once(read, rows) or not worth_dividing(cx, group, rows):
            return False
        group.divide(frozenset(rows))
    if group.visits_once(read, group.loops):
        return group.contraction is None or stage.body is None or stage.body.op != "reduce"
    once = group.visits_once(read, group.loops_around(read.coordinates))
    return once and stage.body is not None and stage.body.op != "reduce"


def worth_dividing(cx: Context, group: Group, rows: Sequence[Symbol]) -> bool:
    """Not if it would leave threads idle, or turn a stream through memory into a walk down its columns."""
    if len(rows) == len(group.loops) or points(cx, group.loops) <= SMALL:
        return True
    return points(cx, rows) >= ENOUGH_ROWS and innermost(group, group.effects[0].place) not in rows


def innermost(group: Group, place: Read | None) -> Symbol | None:
    if place is None:
        return None
    index = address(group.resolve(place.coordinates), place.stage.strides)
    return next((loop for loop in varying((index,)) if stride_along(index, loop) == 1), None)


def points(cx: Context, loops: Sequence[Symbol]) -> int:
    return math.prod(cx.hint(extent_of(loop)) for loop in loops)


def _indices(read: Read) -> Indices:
    return (*read.coordinates, *(condition.value for condition in read.mask))
