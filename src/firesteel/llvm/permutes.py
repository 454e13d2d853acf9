"""Stands in for gathers and scatters, which take several cycles for each lane, where plainer accesses will do.

Nothing is touched below the lowest element that an active lane names, or above the highest.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from firesteel.llvm.machine import Machine
from firesteel.llvm.ssa import IntValue, PointerValue, PrefixMask, SSAValue, type_suffix

# Instructions that pick the lanes of one register by those of another, by the size of an element and the lanes.
PERMUTES = {
    (4, 4): ("avx2", "llvm.x86.avx.vpermilvar.ps"),
    (4, 8): ("avx2", "llvm.x86.avx2.permps"),
    (4, 16): ("avx512f", "llvm.x86.avx512.permvar.sf.512"),
    (8, 8): ("avx512f", "llvm.x86.avx512.permvar.df.512"),
}
PERMUTED_AS = {4: (torch.float32, torch.int32), 8: (torch.float64, torch.int64)}


def is_short(stride: object, lanes: int) -> bool:
    """Whether a vector of memory holds at least two of the elements, or they are every other one."""
    return isinstance(stride, int) and 2 <= stride <= max(lanes // 2, 2)


def strided_load(first: PointerValue, stride: int, lanes: int, mask: SSAValue | None) -> SSAValue:
    """Load whole vectors and shuffle them. The last overlaps the one before it, so that it ends with the last lane."""
    b, span = first.builder, stride * (lanes - 1) + 1
    result = None
    for start in (*range(0, span - lanes, lanes), span - lanes):
        chunk = b.load(first + start, lanes, _spread(mask, stride, start, lanes))
        places = [lane * stride - start for lane in range(lanes)]
        picks = [lanes + place if 0 <= place < lanes else lane for lane, place in enumerate(places)]
        result = b.shuffle(chunk if result is None else result, chunk, picks)
    assert result is not None
    return result


def stores_strided(machine: Machine, mask: SSAValue | None) -> bool:
    """Masked stores must be cheap. LLVM miscompiles some whose mask is constant and has one lane."""
    is_plain = mask is None or (isinstance(mask, PrefixMask) and not isinstance(mask.count, int))
    return machine.name == "avx512" and is_plain


def strided_store(first: PointerValue, stride: int, value: SSAValue, mask: SSAValue | None) -> None:
    b, lanes = first.builder, value.lanes
    for start in range(0, stride * lanes, lanes):
        places = range(start, start + lanes)
        written = b.vector([place % stride == 0 for place in places], torch.bool)
        active = _spread(mask, stride, start, lanes)
        spread = b.shuffle(value, value, [place // stride for place in places])
        b.store(first + start, spread, written if active is None else written & active)


def _spread(mask: SSAValue | None, stride: int, start: int, lanes: int) -> SSAValue | None:
    """Turn the mask of a strided access into that of the consecutive elements from `start` on."""
    if mask is None:
        return None
    b = mask.builder
    if isinstance(mask, PrefixMask):
        return b.first((mask.count - 1) * stride + (1 - start), lanes)
    picks = [lanes if place % stride else place // stride for place in range(start, start + lanes)]
    return b.shuffle(b.splat(mask, lanes), b.value(False, torch.bool, lanes), picks)


def can_permute(machine: Machine, dtype: torch.dtype, lanes: int) -> bool:
    row = PERMUTES.get((dtype.itemsize, lanes))
    return row is not None and row[0] in machine.features


def lookup(table: PointerValue, length: IntValue, vectors: int, places: SSAValue) -> SSAValue:
    """Gather from the first `length` elements of a table, which fill at most so many vectors, in registers."""
    b, lanes = table.builder, places.lanes
    floats, integers = PERMUTED_AS[table.dtype.itemsize]
    _, instruction = PERMUTES[floats.itemsize, lanes]
    places = places.to(integers)

    def picked(start: int) -> SSAValue:
        chunk = b.load(table.view(floats) + start, lanes, b.first(length - start, lanes))
        return b.intrinsic(instruction, floats, lanes, chunk, places)

    result = picked(0)
    for start in range(lanes, vectors * lanes, lanes):
        result = b.select(places < start, result, picked(start))
    return result.view(table.dtype)


def nearby_gather(pointer: PointerValue, offsets: SSAValue, mask: SSAValue | None, vectors: int) -> SSAValue:
    """Look the elements up if they turn out to lie within so many vectors, and gather them otherwise."""
    b, lanes = pointer.builder, offsets.lanes
    mask = None if mask is None else b.splat(mask, lanes)
    active = lambda value, otherwise: value if mask is None else b.select(mask, value, otherwise)
    limits = torch.iinfo(offsets.dtype)
    lowest, highest = _reduce("smin", active(offsets, limits.max)), _reduce("smax", active(offsets, limits.min))
    lowest, highest = lowest.to(torch.int64), highest.to(torch.int64)
    result = b.variable(b.value(0, pointer.dtype, lanes))

    def look_up() -> None:
        found = lookup(pointer + lowest, highest - lowest + 1, vectors, offsets - lowest.to(offsets.dtype))
        result.value = active(found, 0)

    def gather() -> None:
        result.value = b.gather(pointer, offsets, mask)

    b.either((lowest <= highest) & (highest - lowest < vectors * lanes), look_up, gather)
    return result.value


def _reduce(name: str, vector: SSAValue) -> SSAValue:
    suffix = type_suffix(vector.dtype, vector.lanes)
    return vector.builder.intrinsic(f"llvm.vector.reduce.{name}.{suffix}", vector.dtype, 1, vector)


def update_each(
    pointer: PointerValue,
    offsets: SSAValue,
    values: SSAValue,
    mask: SSAValue | None,
    combine: Callable[[SSAValue, SSAValue], SSAValue],
) -> None:
    """Combine each lane into its element, in order. A gather that follows a scatter to the same place would stall."""
    b, lanes = pointer.builder, offsets.lanes
    numbers = b.spill(values)

    def update(place: SSAValue, lane: IntValue) -> None:
        element = pointer + place.to(torch.int64)
        b.store(element, combine(b.load(element), b.load(numbers + lane)))

    def whole() -> None:
        """The places come from a register, so that no load has to wait to learn where the store before it goes."""
        for lane in range(lanes):
            update(offsets[lane], lane)

    def partly(mask: SSAValue) -> None:
        places, flags = b.spill(offsets), b.spill(mask)
        with b.loop(0, lanes) as lane, b.when(b.load(flags + lane)):
            update(b.load(places + lane), lane)

    if mask is None:
        return whole()
    active = b.splat(mask, lanes)
    return b.either(b.any(~active), lambda: partly(active), whole)
