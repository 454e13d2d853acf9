"""The memory that compiled code keeps between calls, arenas and recycled results, and when it goes back.

Time is counted in calls: a thread of ours to watch the clock would be in the way of forks.
"""

from __future__ import annotations

import itertools

from firesteel.runtime.cpu import arenas, recycling

ROUND = 64  # calls of compiled functions. What a whole round has not needed is freed

round_ends = itertools.cycle([False] * (ROUND - 1) + [True])  # each call takes one, which runs no Python


def trim() -> None:
    arenas.trim()
    recycling.trim()


def release() -> None:
    arenas.release()
    recycling.release()


def held() -> int:
    """In bytes. A result counts although the user may hold it too."""
    return arenas.held() + recycling.held()
