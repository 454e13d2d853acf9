"""Keeps memory between calls, since fresh pages cost more than most kernels do, and decides when it goes back.

There are two pools: arenas, which all programs share for their intermediate values, and the storages of large results.
Time is counted in calls: a thread of ours to watch the clock would be in the way of forks.
"""

from __future__ import annotations

import itertools
import math
import mmap
import weakref
from collections.abc import Callable

import torch

from firesteel.platform import address_of, current_platform
from firesteel.platform.interface import HUGE_PAGE
from firesteel.support.interrupts import suppress, synchronous
from firesteel.support.tested import Shortcut, is_tested
from firesteel.torch_api.unsafe import storage_state

ROUND = 64  # calls of compiled functions. What a whole round has not needed is freed
LARGEST_ARENA = 1 << 30  # that is kept
HEADROOM = 8  # an arena is larger by this part, for sizes that creep up
SLACK = 4  # a call that uses less than this part of a large arena is no reason to keep it
SMALLEST_RECYCLED = 256 << 10  # bytes of one result
MOST_RECYCLED = 1 << 30  # bytes of all
SPARES = 2  # for each result, since in `y = f(x)` the last one still lives during the call
MOST_MISSES = 2  # a result whose size changes in each call, as a decoder's cache does, would never fit a spare

Numbers = tuple[int, ...]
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
    if arena.size <= LARGEST_ARENA and arena.needed_in >= _round - 1:
        _idle.append(arena)


class _Spare:
    """A tensor that the user never sees, over the storage of a result. Make it while that result lives."""

    __slots__ = ("__weakref__", "is_needed", "layout", "lent_once", "state", "tensor")

    def __init__(self, tensor: torch.Tensor, layout: object, state: memoryview) -> None:
        self.tensor, self.layout = tensor, layout
        self.is_needed = True
        self.state = state
        self.lent_once = bytes(state)  # what it shows while only `tensor` and one alias refer to the storage
        _sizes[weakref.ref(self, _sizes.pop)] = tensor.nbytes  # a callback in Python could swallow a Ctrl-C


class Recycler:
    """Allocates one result of one program, in the memory of an earlier call's once nothing else holds that.

    The C library returns large blocks to the system, and faulting them in again can take a quarter of a training step.
    """

    def __init__(self, allocate: Callable[[Numbers, Numbers], torch.Tensor], itemsize: int) -> None:
        self._allocate = allocate
        self._fewest = SMALLEST_RECYCLED // itemsize if is_tested(Shortcut.RECYCLING) else math.inf
        self._spares: list[_Spare] = []
        self._misses = 0  # calls in a row whose layout was not the last one's
        self._layout: object = None
        self._reference = weakref.ref(self, _holders.discard)

    def empty(self, sizes: Numbers, strides: Numbers) -> torch.Tensor:
        if math.prod(sizes) < self._fewest:
            return self._allocate(sizes, strides)
        layout = sizes, strides, torch.is_inference_mode_enabled()
        self._misses, self._layout = 0 if layout == self._layout else self._misses + 1, layout
        for spare in self._spares:
            if spare.layout == layout:
                result = spare.tensor.data  # no view, and with a version of its own
                if spare.state == spare.lent_once:  # the alias is the claim, so no two threads get the same memory
                    spare.is_needed = True
                    return result
                del result
        self.keep([each for each in self._spares if each.layout == layout][1 - SPARES :])
        tensor = self._allocate(sizes, strides)
        is_kept = self._misses <= MOST_MISSES and recycled_bytes() + tensor.nbytes <= MOST_RECYCLED
        if not is_kept or (state := storage_state(tensor)) is None:
            return tensor
        result = tensor.data
        self.keep([*self._spares, _Spare(tensor, layout, state)][-SPARES:])
        return result

    def trim(self) -> None:
        self.keep([spare for spare in self._spares if spare.is_needed])
        for spare in self._spares:
            spare.is_needed = False

    def keep(self, spares: list[_Spare]) -> None:
        """The list is replaced and never changed, so threads that race can at worst drop a spare."""
        self._spares = spares
        if not spares:
            _holders.discard(self._reference)
        if self._spares:
            _holders.add(self._reference)


_sizes: dict[weakref.ref[_Spare], int] = {}
_holders: set[weakref.ref[Recycler]] = set()  # those that may have spares
release_arenas = _idle.clear


def trim() -> None:
    """Free what no call has needed since the last time."""
    global _round
    for arena in _idle.copy():
        if arena.needed_in < _round:
            with suppress(ValueError):  # another thread has taken it
                _idle.remove(arena)
    _round += 1
    for recycler in _live_holders() if _holders else ():
        recycler.trim()


def release() -> None:
    release_arenas()
    for recycler in _live_holders():
        recycler.keep([])


def recycled_bytes() -> int:
    """Count the bytes of all spares, also of those that the user holds too."""
    return sum(_sizes.copy().values())


def _live_holders() -> list[Recycler]:
    return [recycler for reference in _holders.copy() if (recycler := reference()) is not None]
