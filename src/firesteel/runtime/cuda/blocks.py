"""Chooses how a kernel's points are divided among the programs of a launch. These are rules of thumb, not tuned."""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

ENOUGH_PROGRAMS = 512  # a few for each multiprocessor of a large GPU
BLOCK = 2048  # elements that a program works on at once
TURNS_WORTH_SHARING = 8


class Order(enum.IntEnum):
    """Whether two points of a pass may write one address."""

    FREE = 0  # never
    RELAXED = 1  # yes, and as in eager the order is open, unless deterministic algorithms are asked for
    STRICT = 2  # yes, and no atomic instruction merges the values, so the points go one at a time


class Form(NamedTuple):
    is_held: bool  # each pass takes one turn
    along_rows: bool  # memory is consecutive along the passes
    order: Order


class Blocks(NamedTuple):
    across: int  # `X`
    along: int  # `R`
    shares: int  # `S`
    warps: int


def power_of_two(count: int) -> int:
    """The least that is no less than `count`."""
    return 1 << max(count - 1, 0).bit_length()


@functools.lru_cache(maxsize=4096)
def choose(form: Form, points: int, length: int, in_order: bool, can_share: bool) -> Blocks:
    """`length` is that of the longest pass. Few distinct answers come back, since each is compiled apart."""
    if in_order:
        return Blocks(32, 1, 1, 1)
    if form.is_held and length <= 1:
        return Blocks(1024 if points >= 256 * ENOUGH_PROGRAMS else 256, 1, 1, 4)
    if form.is_held:
        along = power_of_two(length)
        across = max(BLOCK // 2 // along, 1)
    elif form.along_rows:
        along = next((size for size in (32, 256) if length <= size), BLOCK)
        across = max(BLOCK // 2 // along, 1)
    else:
        across, along = 32, BLOCK // 32
    programs, turns, shares = -(-points // across), length // along, 1
    if can_share:
        fitting = (
            size for size in (256, 64, 16, 4) if size * programs <= 2 * ENOUGH_PROGRAMS and size * across <= 4096
        )
        shares = next((size for size in fitting if turns >= max(size * 2, TURNS_WORTH_SHARING)), 1)
    return Blocks(across, along, shares, 4 if across * along < BLOCK else 8 if across * along < 4 * BLOCK else 16)
