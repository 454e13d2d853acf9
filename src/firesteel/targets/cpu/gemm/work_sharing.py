"""Shares a GEMM's work among the threads: an even static split, with work stealing on top of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.outlining import outlined
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.loops.ir import index as ix
from firesteel.targets.cpu.gemm.microkernel import STRIP
from firesteel.targets.cpu.gemm.primitives import ceil_div, is_one
from firesteel.targets.cpu.kernel import CACHE_LINE, KernelBuilder

WORTH_STEALING = 1 << 20  # multiply-adds for each thread
MAX_STEALING_THREADS = 256
VICTIMS = 3  # the neighbours that a thread steals from
COUNTER_STRIDE = CACHE_LINE // 8  # int64 words


class Chunk(NamedTuple):
    job: IntValue
    start: IntValue
    length: IntValue
    has_next_job: SSAValue  # as far as the static split tells


@contextmanager
def chunks(
    k: KernelBuilder,
    jobs: IntValue,
    length: IntValue,
    grain: int,
    longest: IntValue | None,
    steal: IntValue | None = None,
) -> Iterator[Chunk]:
    """Loop over this thread's chunks of `jobs` ranges of `length`, cut at multiples of `grain`.

    All ranges are laid end to end and split evenly, so any number of threads is in balance. Cores differ in speed
    though, as when one shares its hardware with a neighbour. So given `steal`, the shortest chunk that is worth
    stealing, a thread that is done takes from the far end of another's share. Every thread must then come here.
    """
    grains = ceil_div(length, grain)
    total = jobs * grains
    most = grains if longest is None else longest // grain
    first, last = k.share(total)
    position, stop = k.variable(first), k.variable(last)
    if k.is_alone or ix.at_most(k.work, 2 * WORTH_STEALING - 1):
        steal = None
    if steal is not None:
        steals = (k.threads > 1) & (k.threads <= MAX_STEALING_THREADS) & (k.threads * WORTH_STEALING <= k.index(k.work))
        counters = k.shared(torch.int64, MAX_STEALING_THREADS * COUNTER_STRIDE)
        claimed = k.stack(torch.int64, 2)
        with k.when(steals):
            k.store(counters + k.thread * COUNTER_STRIDE, k.value(0))
            k.barrier()
            stop.value = first

    def has_work() -> SSAValue:
        if steal is not None:
            with k.when(steals & (position.value >= stop.value)):
                _claim_chunk(k, claimed, counters, k.thread, k.threads, total, grains, most, ceil_div(steal, grain))
                position.value, stop.value = k.load(claimed), k.load(claimed + 1)
        return position.value < stop.value

    with k.repeat_while(has_work):
        here = position.value
        job: IntValue = 0 if is_one(jobs) else k.divide(here, grains)
        start = here - job * grains
        count = k.min(k.min(stop.value - here, grains - start), most)
        has_next_job = (here >= first) & (last > (job + 1) * grains)
        yield Chunk(job, start * grain, k.min(count * grain, length - start * grain), has_next_job)
        position.value = here + count


@outlined
def _claim_chunk(
    b: IRBuilder,
    claimed: PointerValue,
    counters: PointerValue,
    thread: SSAValue,
    threads: SSAValue,
    total: IntValue,
    period: IntValue,
    most: IntValue,
    least: IntValue,
) -> None:
    """Store the start and the stop of the next chunk in `claimed`. It is empty once there is nothing more to take.

    The two halves of a thread's counter hold what was taken from each end of its share. Chunks shrink with what is
    left, so that the threads end together, and none crosses a multiple of `period`.
    """
    b.store(claimed, b.value(0, torch.int64, 2))
    distance = b.variable(0)
    with b.repeat_while(lambda: distance.value < b.min(threads, VICTIMS + 1)):
        is_own = distance.value.eq(0)
        owner = (thread + distance.value) % threads
        first, stop = b.divide(owner * total, threads), b.divide((owner + 1) * total, threads)
        untaken = lambda counter: (first + (counter & 0xFFFFFFFF), stop - (counter >> 32))
        low, high = untaken(b.atomic_load(counters + owner * COUNTER_STRIDE))
        distance.value += 1
        with b.when(low < high):
            to_boundary = b.select(is_own, period - low % period, (high - 1) % period + 1)
            size = b.min(b.min(to_boundary, most), high - low)
            half = b.max((high - low) >> 1, least)
            size = b.select(size < half + least, size, half)
            low, high = untaken(b.atomic_add(counters + owner * COUNTER_STRIDE, b.select(is_own, size, size << 32)))
            with b.when(low < high):
                b.store(claimed, b.select(is_own, low, b.max(low, high - size)))
                b.store(claimed + 1, b.select(is_own, b.min(low + size, high), high))
                distance.value = threads


@contextmanager
def strips(b: IRBuilder, rows: IntValue) -> Iterator[tuple[IntValue, SSAValue]]:
    """Loop over the start and height of each strip. The last takes the remainder too, for its tiles to even out."""
    last = b.max(b.value(rows) // STRIP - 1, 0) * STRIP
    with b.loop(0, last + 1, STRIP, runs=True) as row:
        yield row, b.select(last.eq(row), rows - row, STRIP)
