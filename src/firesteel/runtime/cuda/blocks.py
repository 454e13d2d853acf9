"""Chooses a kernel's block sizes from the sizes of a launch."""

from __future__ import annotations

import enum
from typing import NamedTuple

from firesteel.runtime.cuda.driver import WARP

# Block sizes. They are rules of thumb, not tuned.
BLOCK = 2048  # elements that a program works on at once
SMALL_POINTWISE_BLOCK, LARGE_POINTWISE_BLOCK = 256, 1024
SHORT_ROWS = (32, 256)  # inner reductions up to these lengths take several rows in one block
ENOUGH_PROGRAMS = 512  # a few for each multiprocessor of a large GPU
SPLITS = (256, 64, 16, 4)
MIN_ITERATIONS_TO_SPLIT = 8
MAX_PARTIALS = 4096  # that one program combines


class StoreOrder(enum.IntEnum):
    """Whether two points of a serial loop may write one address."""

    FREE = 0  # never
    RELAXED = 1  # yes, and as in eager the order is open, unless deterministic algorithms are asked for
    STRICT = 2  # yes, and no atomic instruction merges the values, so the points go one at a time


class KernelForm(NamedTuple):
    is_persistent: bool  # each serial loop takes one iteration
    is_inner: bool  # memory is contiguous along the serial loops
    order: StoreOrder


class LaunchConfig(NamedTuple):
    x_block: int  # `X`
    r_block: int  # `R`
    splits: int  # `S`
    warps: int


def power_of_two(count: int) -> int:
    """Round up to a power of two."""
    return 1 << max(count - 1, 0).bit_length()


def choose_config(form: KernelForm, points: int, length: int, in_order: bool, can_split: bool) -> LaunchConfig:
    """`length` is that of the longest serial loop. There are few distinct answers, since each is compiled apart."""
    if in_order:
        return LaunchConfig(WARP, 1, 1, warps=1)
    if form.is_persistent and length <= 1:
        is_large = points >= SMALL_POINTWISE_BLOCK * ENOUGH_PROGRAMS
        return LaunchConfig(LARGE_POINTWISE_BLOCK if is_large else SMALL_POINTWISE_BLOCK, 1, 1, warps=4)
    if form.is_persistent or form.is_inner:
        r_block = power_of_two(length) if form.is_persistent else next((n for n in SHORT_ROWS if length <= n), BLOCK)
        x_block = max(BLOCK // 2 // r_block, 1)
    else:
        x_block, r_block = WARP, BLOCK // WARP

    def pays(splits: int) -> bool:
        fits = splits * -(-points // x_block) <= 2 * ENOUGH_PROGRAMS and splits * x_block <= MAX_PARTIALS
        return fits and length // r_block >= max(2 * splits, MIN_ITERATIONS_TO_SPLIT)

    splits = next(filter(pays, SPLITS), 1) if can_split else 1
    elements = x_block * r_block
    return LaunchConfig(x_block, r_block, splits, warps=4 if elements < BLOCK else 8 if elements < 4 * BLOCK else 16)
