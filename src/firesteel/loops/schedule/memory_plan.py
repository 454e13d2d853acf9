"""Plans the arena: temporaries whose live ranges do not overlap share a slot."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Sequence

from firesteel.loops import ir
from firesteel.loops.ir.analysis import LiveRange, live_ranges
from firesteel.loops.ir.index import Index, at_most, dot, memoized
from firesteel.loops.lower.layout import Hint


@dataclasses.dataclass(eq=False)
class _Slot:
    start: Index
    size: Index
    ranges: list[LiveRange] = dataclasses.field(default_factory=list)  # in order

    def is_free(self, first: int, last: int) -> bool:
        before = bisect.bisect(self.ranges, (last + 1,))
        return not before or self.ranges[before - 1][1] < first


def plan_arena(steps: Sequence[ir.ProgramStep], hint: Hint) -> tuple[dict[str, Index], Index]:
    """Return the offset of each arena buffer, and the size of the arena. Disjoint live ranges share a slot.

    The largest buffers are placed first, each in the tightest slot that is free, so a slot never has to grow.
    """
    live = live_ranges(steps)
    ranges = {name: found for name, (_, found) in live.items()}
    sizes = {name: _aligned(buffer.dense_bytes) for name, (buffer, _) in live.items()}
    slots: list[_Slot] = []
    offsets: dict[str, Index] = {}
    end: Index = 0
    for name in sorted(ranges, key=lambda name: -hint(sizes[name])):
        free = (each for each in reversed(slots) if each.is_free(*ranges[name]) and at_most(sizes[name], each.size))
        if (slot := next(free, None)) is None:
            slots.append(slot := _Slot(end, sizes[name]))
            end = end + slot.size
        bisect.insort(slot.ranges, ranges[name])
        offsets[name] = slot.start
    return offsets, end


@memoized
def _aligned(size: Index) -> Index:
    return dot([(size + ir.ARENA_ALIGNMENT - 1) // ir.ARENA_ALIGNMENT], [ir.ARENA_ALIGNMENT])
