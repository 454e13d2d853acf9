"""Joins a norm or a pooling to the product before it, so that the array between them never leaves the cache.

Such a kernel needs several results at once, so it cannot be an epilogue. But each turn of its outer loop reads only a
few lines of them, and a thread can make a band of lines and use it up at once.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence

from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir.contraction import Convolution, Matmul
from firesteel.loops.ir.index import Index, Symbol, at_most, extent_of, maximum, minimum
from firesteel.loops.schedule.footprint import Lines, Reach, lines_of, reach_of
from firesteel.loops.schedule.memory_plan import bytes_of

BAND_BYTES = 384 << 10  # and as many for the weights, which each band reads
FEWEST_ROWS = 96  # in a band; three times as many if it packs the weights too
BANDS_FOR_A_THREAD = 4
MOST_REPEATED = 0.08  # the share of lines that two bands both make, where windows overlap
PATCH = 4  # lines that Winograd's convolution makes at a time
NEAR = 3  # steps


def join_followers(steps: Sequence[ir.ProgramStep], threads: int) -> list[ir.ProgramStep]:
    """A product moves down to its consumer. `threads` only decides what is worth it."""
    mentions = Counter(buffer.name for step in steps for buffer in (*analysis.reads(step), *analysis.writes(step)))
    joined: list[ir.ProgramStep | None] = list(steps)
    for position, step in enumerate(steps):
        if not (isinstance(step, ir.Contract) and isinstance(step.contraction, Matmul | Convolution)):
            continue
        between, operands = analysis.writes(step)[0], analysis.reads(step)
        if between.storage is not ir.Storage.ARENA or mentions[between.name] != 2:
            continue
        for later in range(position + 1, min(position + 1 + NEAR, len(steps))):
            launch = joined[later]
            if not isinstance(launch, ir.Launch) or any(each in operands for each in analysis.writes(launch)):
                break
            if between in analysis.reads(launch) and (consumer := _follower(step, between, launch, threads)):
                stacks = tuple(dict.fromkeys(step.stacks + launch.stacks))
                joined[position], joined[later] = None, dataclasses.replace(step, consumer=consumer, stacks=stacks)
                break
    return [step for step in joined if step is not None]


def _follower(step: ir.Contract, between: ir.Buffer, launch: ir.Launch, threads: int) -> ir.FusedConsumer | None:
    weights, body = step.operands[1], analysis.statements(launch.kernel.body)
    assert weights is not None and step.epilogue is not None
    if launch.scalars or not at_most(bytes_of(weights.buffer), BAND_BYTES):
        return None
    if any(each.storage is ir.Storage.INPUT for each in analysis.writes(launch)) or ir.Check in map(type, body):
        return None
    if not (lines := lines_of(step, between, BAND_BYTES)) or not (reach := reach_of(launch, between, lines)):
        return None
    in_patches = isinstance(step.contraction, Convolution) and step.contraction.may_mix and lines.axis == 2
    units = _units_in_a_band(lines, reach, BAND_BYTES // between.dtype.itemsize, threads, in_patches)
    bands, height = math.ceil(reach.units / units), min(reach.lines(units), lines.height)
    is_worth_it = (
        height * lines.size * between.dtype.itemsize <= BAND_BYTES
        and height * lines.rows >= FEWEST_ROWS * (1 if weights.buffer.storage is ir.Storage.CONSTANT else 3)
        and bands * height <= (1 + MOST_REPEATED) * lines.height
        and bands * lines.images >= BANDS_FOR_A_THREAD * threads
    )
    if not is_worth_it:
        return None

    band = Symbol("band", bands * lines.images)
    image, unit = band // bands, band % bands * units
    sizes = [extent_of(loop) for loop in step.epilogue.kernel.loops]
    corner: list[Index] = [0] * len(sizes)
    corner[lines.axis] = minimum(maximum(unit * reach.step + reach.first, 0), lines.height - height)
    sizes[lines.axis] = height
    if lines.images > 1:
        corner[0], sizes[0] = image, 1
    before = 0 if reach.counts_images else image * reach.units
    start, stop = ((before + each) * reach.turns for each in (unit, minimum(unit + units, reach.units)))
    turns = (*[(image, image + 1)] * reach.counts_images, (start, stop))
    return ir.FusedConsumer(launch, between, band, tuple(corner), tuple(sizes), turns)


def _units_in_a_band(lines: Lines, reach: Reach, room: int, threads: int, in_patches: bool) -> int:
    fitting = max((room // lines.size - reach.lines(0)) // reach.step, 1)
    wanted = max(math.ceil(reach.units / fitting) * lines.images, BANDS_FOR_A_THREAD * threads)
    units = math.ceil(reach.units / math.ceil(math.ceil(wanted / threads) * threads / lines.images))
    whole = (each for each in range(units, 0, -1) if -reach.lines(each) % PATCH <= (reach.lines(0) > 0))
    return next(whole, units) if in_patches else units
