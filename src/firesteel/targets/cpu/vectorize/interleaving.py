"""Accesses to the two halves of interleaved pairs, such as complex numbers, which go to memory as whole vectors.

By themselves they have a stride of 2, so that loads would each read all the memory, and stores would scatter.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from firesteel.llvm.ssa import PointerValue, PrefixMask, SSAValue
from firesteel.loops import ir

Access: TypeAlias = ir.Load | ir.Store


class Partners(NamedTuple):
    even: Access
    odd: Access  # of the next element, under the same mask
    acting: Access  # the one that is emitted for both: the first of two loads, or the last of two stores


def find_partners(kernel: ir.Kernel) -> dict[int, Partners]:
    """By the `id` of each access that has one. Moving either to the other's place crosses no access that could tell."""
    found: dict[int, Partners] = {}
    for body in (kernel.body, *(each.body for each in kernel.serial_loops)):
        for accesses in _stretches(body):
            places = {(each.pointer, each.index, each.mask): at for at, each in enumerate(accesses)}
            for at, even in enumerate(accesses):
                other = places.get((even.pointer, even.index + 1, even.mask))
                if other is None or id(even) in found or id(accesses[other]) in found:
                    continue
                is_load = isinstance(even, ir.Load)
                if is_load or (abs(at - other) == 1 and not any(_combines(accesses[each]) for each in (at, other))):
                    acting = accesses[min(at, other) if is_load else max(at, other)]
                    found[id(even)] = found[id(accesses[other])] = Partners(even, accesses[other], acting)
    return found


def _combines(access: Access) -> bool:
    return isinstance(access, ir.Store) and access.combine is not None


def _stretches(body: Sequence[ir.Statement]) -> Iterator[list[Access]]:
    """Yield the loads that no store or serial loop parts, and likewise the stores."""
    touching = (each for each in body if isinstance(each, ir.Load | ir.Store | ir.SerialLoop))
    for _, run in itertools.groupby(touching, type):
        yield [each for each in run if not isinstance(each, ir.SerialLoop)]


def load_pairs(first: PointerValue, lanes: int, mask: SSAValue | None) -> tuple[SSAValue, SSAValue]:
    b = first.builder
    both = b.load(first, 2 * lanes, _doubled(mask, lanes))
    return b.shuffle(both, both, range(0, 2 * lanes, 2)), b.shuffle(both, both, range(1, 2 * lanes, 2))


def store_pairs(first: PointerValue, even: SSAValue, odd: SSAValue, mask: SSAValue | None) -> None:
    b, lanes = first.builder, even.lanes
    b.store(first, b.shuffle(even, odd, [at // 2 + at % 2 * lanes for at in range(2 * lanes)]), _doubled(mask, lanes))


def _doubled(mask: SSAValue | None, lanes: int) -> SSAValue | None:
    if mask is None:
        return None
    b = mask.builder
    if isinstance(mask, PrefixMask):
        return b.first(mask.count * 2, 2 * lanes)
    return b.shuffle(mask := b.splat(mask, lanes), mask, [at // 2 for at in range(2 * lanes)])
