"""How a contraction is cut up: into runs for the threads, and runs into strips that stay in the nearest cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.loops.ir import index as ix
from firesteel.targets.cpu.gemm.microkernel import STRIP, TALLEST
from firesteel.targets.cpu.gemm.outlining import ceil_div, is_one, may_be_ragged, routine
from firesteel.targets.cpu.kernel import CACHE_LINE, KernelBuilder

STRIP_ROOM = 2 * STRIP + TALLEST  # rows that hold any strip and the tile that overhangs it
WORTH_STEALING = 1 << 20  # multiply-adds for each thread
MOST_THIEVES, NEIGHBOURS = 256, 3
LINE = CACHE_LINE // 8


@contextmanager
def runs(
    k: KernelBuilder,
    jobs: IntValue,
    length: IntValue,
    grain: int,
    longest: IntValue | None,
    shortest: IntValue | None = None,
) -> Iterator[tuple[IntValue, SSAValue, SSAValue, SSAValue]]:
    """Loop over this thread's part of `jobs` ranges of `length`, cut at multiples of `grain`.

    All ranges are laid end to end and shared out evenly, so any number of threads is in balance. Cores differ in
    speed though, as when one shares its hardware with a neighbour. So given `shortest`, which is the least that is
    worth a run of its own, a thread that is done takes from the far end of another's share. Every thread must then
    come here. A turn gives a job, where the run starts in it, its length (`longest` at most), and whether this
    thread expects to go on to a later job.
    """
    grains = ceil_div(length, grain)
    total, most = jobs * grains, grains if longest is None else longest // grain
    first, last = k.share(total)
    position, stop = k.variable(first), k.variable(last)
    steals = shortest is not None and not k.is_alone and not ix.at_most(k.work, 2 * WORTH_STEALING - 1)
    if shortest is not None and steals:
        is_open = (k.threads > 1) & (k.threads <= MOST_THIEVES) & (k.threads * WORTH_STEALING <= k.index(k.work))
        ledger, claim = k.shared(torch.int64, MOST_THIEVES * LINE), k.stack(torch.int64, 2)
        with k.when(is_open):
            k.store(ledger + k.thread * LINE, k.value(0))
            k.barrier()
            stop.value = first

    def has_work() -> SSAValue:
        if shortest is not None and steals:
            with k.when(is_open & (position.value >= stop.value)):
                _claim(k, claim, ledger, k.thread, k.threads, total, grains, most, ceil_div(shortest, grain))
                position.value, stop.value = k.load(claim), k.load(claim + 1)
        return position.value < stop.value

    with k.repeat_while(has_work):
        here = position.value
        job = 0 if is_one(jobs) else k.divide(here, grains)
        start = here - job * grains
        count = k.min(k.min(stop.value - here, grains - start), most)
        goes_on = (here >= first) & (last > (job + 1) * grains)
        yield job, start * grain, k.min(count * grain, length - start * grain), goes_on
        position.value = here + count


@routine
def _claim(
    b: IRBuilder,
    claim: PointerValue,
    ledger: PointerValue,
    thread: SSAValue,
    threads: SSAValue,
    total: IntValue,
    period: IntValue,
    most: IntValue,
    least: IntValue,
) -> None:
    """Store the start and the stop of the next piece. It is empty once there is nothing more to take.

    A thread's word of the ledger counts, in its two halves, what was taken from each end of its share. Pieces shrink
    with what is left, so that the threads end together.
    """
    b.store(claim, b.value(0, torch.int64, 2))
    distance = b.variable(0)
    with b.repeat_while(lambda: distance.value < b.min(threads, NEIGHBOURS + 1)):
        is_own, owner = distance.value.eq(0), (thread + distance.value) % threads
        first, stop = b.divide(owner * total, threads), b.divide((owner + 1) * total, threads)
        untaken = lambda word: (first + (word & 0xFFFFFFFF), stop - (word >> 32))
        low, high = untaken(b.atomic_load(ledger + owner * LINE))
        distance.value += 1
        with b.when(low < high):
            to_boundary = b.select(is_own, period - low % period, (high - 1) % period + 1)
            piece, half = b.min(b.min(to_boundary, most), high - low), b.max((high - low) >> 1, least)
            piece = b.select(piece < half + least, piece, half)
            low, high = untaken(b.atomic_add(ledger + owner * LINE, b.select(is_own, piece, piece << 32)))
            with b.when(low < high):
                b.store(claim, b.select(is_own, low, b.max(low, high - piece)))
                b.store(claim + 1, b.select(is_own, b.min(low + piece, high), high))
                distance.value = threads


@contextmanager
def strips(b: IRBuilder, rows: IntValue) -> Iterator[tuple[IntValue, SSAValue]]:
    """Loop over the start and height of each strip. The last takes the remainder too, for its tiles to even out."""
    last = b.max(b.value(rows) // STRIP - 1, 0) * STRIP
    with b.loop(0, last + 1, STRIP, runs=True) as row:
        yield row, b.select(last.eq(row), rows - row, STRIP)


def unravel(position: IntValue, extents: Sequence[IntValue]) -> list[IntValue]:
    """The coordinates of a position in row-major order."""
    coordinates: list[IntValue] = []
    for axis in reversed(range(len(extents))):
        if all(isinstance(extent, int) and extent == 1 for extent in extents[:axis]):
            return [*[0] * axis, position, *coordinates]
        coordinates.insert(0, 0 if isinstance(extents[axis], int) and extents[axis] == 1 else position % extents[axis])
        position //= extents[axis]
    return coordinates


def each_vector(
    b: IRBuilder,
    count: IntValue,
    total: IntValue,
    lanes: int,
    body: Callable[[IntValue, SSAValue | None], None],
    start: IntValue = 0,
) -> None:
    """Call `body(position, mask)` up to `count`, within a piece of `total` that starts at a whole vector."""
    with b.loop(start, count, lanes, runs=isinstance(start, int) and start == 0) as position:
        if not may_be_ragged(total, lanes):
            body(position, None)
        elif b.machine.name == "avx512":  # where a mask costs nothing
            body(position, b.first(count - position, lanes))
        else:
            tail = lambda: body(position, b.first(count - position, lanes))
            b.either(count - position >= lanes, partial(body, position, None), tail)
