"""Plans the arena: temporaries whose lives do not overlap share a slot."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from firesteel.loops import ir
from firesteel.loops.index import Index, at_most, dot, maximum, product
from firesteel.loops.layout import Hint
from firesteel.loops.walk import reads, writes

ALIGNMENT = 64


@dataclass(eq=False)
class _Slot:
    size: Index


def bytes_of(buffer: ir.Buffer) -> Index:
    """Temporaries are dense."""
    return product(buffer.sizes) * buffer.dtype.itemsize


def plan(steps: Sequence[ir.Step], hint: Hint) -> tuple[dict[str, Index], Index]:
    """The offset of each arena buffer, and the size of the arena."""
    used = [[each for each in reads(step) + writes(step) if each.storage is ir.Storage.ARENA] for step in steps]
    last = {buffer.name: number for number, buffers in enumerate(used) for buffer in buffers}
    for step in steps:
        if isinstance(step, ir.Launch) and step.undo is not None:
            last.update({buffer.name: len(steps) for buffer in reads(step.undo)})
    slots: dict[str, _Slot] = {}
    free: list[_Slot] = []
    for number, buffers in enumerate(used):
        for buffer in buffers:
            if buffer.name not in slots:
                slots[buffer.name] = _take(free, (bytes_of(buffer) + ALIGNMENT - 1) // ALIGNMENT, hint)
        free += dict.fromkeys(slots[buffer.name] for buffer in buffers if last[buffer.name] == number)
    starts: dict[_Slot, Index] = {}
    end: Index = 0
    for slot in dict.fromkeys(slots.values()):
        starts[slot], end = end, dot([slot.size], [ALIGNMENT], end)
    return {name: starts[slot] for name, slot in slots.items()}, end


def _take(free: list[_Slot], size: Index, hint: Hint) -> _Slot:
    """The tightest free slot that fits, and of those the latest, which is in cache. Or else grow the largest."""
    latest_first = free[::-1]
    fitting = [slot for slot in latest_first if hint(size) <= hint(slot.size) and at_most(size, slot.size)]
    if fitting:
        slot = min(fitting, key=lambda slot: hint(slot.size))
    elif smaller := [slot for slot in latest_first if at_most(slot.size, size) and 4 * hint(slot.size) >= hint(size)]:
        slot = max(smaller, key=lambda slot: hint(slot.size))
        slot.size = maximum(slot.size, size)
    else:
        return _Slot(size)
    free.remove(slot)
    return slot
