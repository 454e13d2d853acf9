"""Block sizes. A block of the right operand stays in the second-level cache while the rows run past it."""

from __future__ import annotations

from typing import NamedTuple

from firesteel.targets.cpu.machine import Machine
from firesteel.targets.cpu.products.routine import capped, ceil_div, round_up
from firesteel.targets.cpu.products.tile import STRIP
from firesteel.targets.cpu.values import Index

NARROWEST, WIDEST = 64, 512  # columns in one block
MANY_ROWS = 192  # enough to outweigh packing a wide block before anything is computed


class Choices(NamedTuple):
    """What `mode="max-autotune"` varies. 0 leaves a choice to the rules."""

    vectors: int = 0  # across a tile
    deepest: int = 0  # terms of the sum in one block
    widest: int = 0  # columns in one block


class Blocks(NamedTuple):
    depth: int  # the most turns of the innermost summed axis in one block
    width: int
    narrow_width: int  # for few rows
    height: int | None  # if the sum may take several blocks: how many rows' partial sums wait for the next one


def blocks_for(
    machine: Machine, itemsize: int, columns: Index, depth: Index, segments: int, tile_width: int, choices: Choices
) -> Blocks:
    room = machine.l2 // 4 // itemsize  # the next block, the rows and the results need cache too
    grain = machine.vector_bytes // itemsize
    deepest = max(min(room // NARROWEST, choices.deepest or 1024) // segments // grain, 1) * grain
    is_deep = not isinstance(depth, int) or depth > deepest
    if isinstance(depth, int):
        deepest = min(round_up(ceil_div(depth, ceil_div(depth, deepest)), grain), depth)
    width = choices.widest or (NARROWEST if is_deep else min(room // (deepest * segments), WIDEST))
    width = round_up(min(max(width // NARROWEST, 1) * NARROWEST, capped(columns, WIDEST)), tile_width)
    height = max(machine.l2 // 16 // width // STRIP, 4) * STRIP if is_deep else None
    return Blocks(deepest, width, min(width, round_up(NARROWEST, tile_width)), height)
