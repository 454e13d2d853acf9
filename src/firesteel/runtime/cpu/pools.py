"""Keeps memory between calls, since fresh pages cost more than most kernels do, and decides when it goes back.

All programs share the arenas here, for their intermediate values. `recycling.py` has the other pool, of results.
Time is counted in calls: a thread of ours to watch the clock would be in the way of forks.
"""

from __future__ import annotations

import itertools
import mmap

from firesteel.platform import current_platform
from firesteel.platform.interface import HUGE_PAGE
from firesteel.platform.loader import address_of
from firesteel.runtime.cpu import recycling
from firesteel.support.interrupts import suppress, synchronous

ROUND = 64  # calls of compiled functions. What a whole round has not needed is freed
LARGEST_KEPT = 1 << 30
HEADROOM = 8  # an arena is larger by this part, for sizes that creep up
SLACK = 4  # a call that uses less than this part of a large arena is no reason to keep it

round_ends = itertools.cycle([False] * (ROUND - 1) + [True])  # each call takes one, which runs no Python


class Arena:
    """Memory that belongs to one call, from `take` to `give_back`."""

    __slots__ = ("_memory", "address", "least", "needed_in", "size")

    def __init__(self, size: int) -> None:
        is_large = size >= HUGE_PAGE
        alignment = HUGE_PAGE if is_large else mmap.PAGESIZE
        self.size = -(-(size + size // HEADROOM) // alignment) * alignment
        self.least = size // SLACK if is_large else 0
        self.needed_in = _round
        try:
            self._memory = current_platform().map_memory(self.size + alignment, huge_pages=is_large)
        except synchronous(OSError) as error:
            release()  # for the eager call that follows
            raise MemoryError(f"cannot map {self.size:,} bytes for a call's intermediate values") from error
        self.address = -(-address_of(self._memory) // alignment) * alignment


# A call that starts inside another, or on another thread, finds the arenas of the running ones gone from this list.
_idle: list[Arena] = []
_round = 0  # how often `trim` has run


def take(size: int) -> Arena:
    try:
        arena = _idle.pop()
    except synchronous(IndexError):
        return Arena(size)
    if arena.size < size:
        del arena  # first, so that the two never count together
        return Arena(size)
    if size >= arena.least:
        arena.needed_in = _round
    return arena


def give_back(arena: Arena) -> None:
    if arena.size <= LARGEST_KEPT and arena.needed_in >= _round - 1:
        _idle.append(arena)


def trim() -> None:
    """Free what no call has needed since the last time."""
    global _round
    for arena in _idle.copy():
        if arena.needed_in < _round:
            with suppress(ValueError):  # another thread has taken it
                _idle.remove(arena)
    _round += 1
    recycling.trim()


release_arenas = _idle.clear


def release() -> None:
    release_arenas()
    recycling.release()


def arena_bytes() -> int:
    return sum(arena.size for arena in _idle.copy())
