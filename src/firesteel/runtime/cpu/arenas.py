"""The memory of calls' intermediate values. Fresh pages cost more than most kernels do, so all programs reuse it."""

from __future__ import annotations

import mmap

from firesteel.platform import current_platform
from firesteel.platform.interface import HUGE_PAGE
from firesteel.platform.loader import address_of
from firesteel.runtime.cpu import recycling
from firesteel.support import interrupts

LARGEST_KEPT = 1 << 30
SLACK = 4  # a call that uses less than this part of a large block is no reason to keep it


class Block:
    """Memory that belongs to one call, from `take` to `give_back`."""

    __slots__ = ("_memory", "address", "least", "needed_in", "size")

    def __init__(self, size: int) -> None:
        alignment = HUGE_PAGE if size >= HUGE_PAGE else mmap.PAGESIZE
        self.size = -(-(size + size // 8) // alignment) * alignment  # room for sizes that creep up
        self.least, self.needed_in = size // SLACK if size >= HUGE_PAGE else 0, _round
        self._memory = _map(self.size + alignment, huge_pages=size >= HUGE_PAGE)
        self.address = -(-address_of(self._memory) // alignment) * alignment


# A call that starts inside another, or on another thread, finds the blocks of the running ones gone from this list.
_idle: list[Block] = []
_round = 0  # how often `trim` has run


def take(size: int) -> Block:
    try:
        block = _idle.pop()
    except interrupts.synchronous(IndexError):
        return Block(size)
    if block.size < size:
        del block  # first, so that the two never count together
        return Block(size)
    if size >= block.least:
        block.needed_in = _round
    return block


def give_back(block: Block) -> None:
    if block.size <= LARGEST_KEPT and block.needed_in >= _round - 1:
        _idle.append(block)


def trim() -> None:
    """Unmap the blocks that no call has needed since the last time."""
    global _round
    for block in _idle.copy():
        if block.needed_in < _round:
            with interrupts.suppress(ValueError):  # another thread has taken it
                _idle.remove(block)
    _round += 1


release = _idle.clear


def held() -> int:
    return sum(block.size for block in _idle.copy())


def _map(size: int, huge_pages: bool) -> mmap.mmap:
    try:
        return current_platform().map_memory(size, huge_pages)
    except interrupts.synchronous(OSError) as error:
        release()  # for the eager call that follows
        recycling.release()
        raise MemoryError(f"cannot map {size:,} bytes for a call's intermediate values") from error
