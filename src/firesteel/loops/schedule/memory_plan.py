"""Plans the arena: temporaries whose lives do not overlap share a slot."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

from firesteel.loops import ir
from firesteel.loops.ir.analysis import reads, writes
from firesteel.loops.ir.index import Index, at_most, dot, memoised
from firesteel.loops.lower.layout import Hint

ALIGNMENT = 64

Life = tuple[int, int]  # the first and the last step that use a buffer


@dataclass(eq=False)
class _Slot:
    start: Index
    size: Index
    lives: list[Life] = field(default_factory=list)  # in order

    def is_free(self, life: Life) -> bool:
        before = bisect.bisect(self.lives, (life[1] + 1,))
        return not before or self.lives[before - 1][1] < life[0]


def plan(steps: Sequence[ir.ProgramStep], hint: Hint) -> tuple[dict[str, Index], Index]:
    """The offset of each arena buffer, and the size of the arena.

    The largest buffers are placed first, each in the tightest slot that is free, so a slot never has to grow.
    """
    lives: dict[str, Life] = {}
    sizes: dict[str, Index] = {}
    for number, step in enumerate(steps):
        logs = reads(step.undo) if isinstance(step, ir.Launch) and step.undo else []
        for buffer in reads(step) + writes(step) + logs:
            if buffer.storage is ir.Storage.ARENA:
                if buffer.name not in lives:
                    lives[buffer.name], sizes[buffer.name] = (number, number), _aligned(buffer.dense_bytes)
                first, last = lives[buffer.name]
                lives[buffer.name] = first, len(steps) if buffer in logs else max(last, number)
    slots: list[_Slot] = []
    offsets: dict[str, Index] = {}
    end: Index = 0
    for name in sorted(lives, key=lambda name: -hint(sizes[name])):
        life, size = lives[name], sizes[name]
        slot = next((each for each in reversed(slots) if each.is_free(life) and at_most(size, each.size)), None)
        if slot is None:
            slots.append(slot := _Slot(end, size))
            end = end + size
        bisect.insort(slot.lives, life)
        offsets[name] = slot.start
    return offsets, end


@memoised
def _aligned(size: Index) -> Index:
    return dot([(size + ALIGNMENT - 1) // ALIGNMENT], [ALIGNMENT])
