"""Spares a convolution the taps that fall on its padding, which on a 7x7 image are over a sixth of all.

A tile's rows can be any pixels. So those along one border are given tiles of their own, which skip the same taps.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from firesteel.targets.cpu.gemm.blocking import Plan

MOST_ROWS, MOST_TAPS = 4096, 63
LEAST_SAVED = 0.03


class Order(NamedTuple):
    """The result's rows as the tiles meet them, each with a bit for every tap that it needs."""

    rows: list[int]
    taps: list[int]


def order_for(plan: Plan) -> Order | None:
    """None if too little would be saved."""
    axes, height = plan.axes, plan.tiling.height
    if not axes.inside or not isinstance(plan.rows, int) or plan.rows > MOST_ROWS:
        return None
    if plan.taps != [tap for tap in axes.sums[1:] if tap.extent != 1] or plan.segments > MOST_TAPS:
        return None
    windows = list(map(_bits, itertools.product(*axes.inside)))
    needed = windows * (plan.rows // len(windows))
    waiting: dict[int, list[int]] = {}
    for row, taps in enumerate(needed):
        waiting.setdefault(taps, []).append(row)

    def served(taps: int) -> list[list[int]]:
        """Corners need fewer taps still, and fill up the tiles of their borders."""
        return [waiting[taps], *(rows for each, rows in waiting.items() if each != taps and not each & ~taps)]

    borders, first, saved = sorted(waiting.keys() - {(1 << plan.segments) - 1}), list[int](), 0
    while borders:  # the longest first, and of those the one that has the fewest corners left
        borders.remove(taps := min(borders, key=lambda each: (-len(waiting[each]), sum(map(len, served(each))))))
        wanted = sum(map(len, served(taps))) // height * height
        saved += wanted * (plan.segments - taps.bit_count())
        for rows in served(taps):
            taken, rows[:] = rows[:wanted], rows[wanted:]
            first += taken
            wanted -= len(taken)
    order = first + sorted(itertools.chain(*waiting.values()))
    return Order(order, [needed[row] for row in order]) if saved >= LEAST_SAVED * plan.rows * plan.segments else None


@functools.cache
def _bits(inside: tuple[tuple[bool, ...], ...]) -> int:
    """Of one window, from the taps that it needs along each axis."""
    return sum(all(along) << tap for tap, along in enumerate(itertools.product(*inside)))
