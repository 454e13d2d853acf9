"""Finds neighbouring steps that a large team does better to run side by side, each on some of its threads.

Steps that are too small for the team then share one barrier. GEMMs of equal size get half as many threads each, whose
shares are twice as large, and so fetch and pack less for each result.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence

from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.targets.cpu.executor.launch_table import WORK_FOR_A_THREAD
from firesteel.targets.cpu.executor.team import MAX_KERNELS
from firesteel.targets.cpu.gemm.primitives import static
from firesteel.targets.cpu.kernel import LARGE_TEAM
from firesteel.targets.cpu.kernel_set import EmittedKernel

MIN_SAVING = 2 * WORK_FOR_A_THREAD
MAX_GEMM_SHARE = 1 << 25  # multiply-adds for each thread. Beside more, fetching and packing count for little
MAX_IMBALANCE = 1.05
GEMM_KINDS = ("matmul", "convolution")

Group = tuple[int, Sequence[int]]  # the position of its first step, and the threads of each


def find_overlaps(
    steps: Sequence[ir.ProgramStep], kernels: Mapping[int, EmittedKernel], program: ir.Program, threads: int
) -> Iterator[Group]:
    """`kernels` is keyed by the id of a step. Take the longest group that pays at each place."""
    start = 0
    while threads >= LARGE_TEAM and start < len(steps):
        movable = lambda step: _can_overlap(step, kernels.get(id(step)))
        run = list(itertools.takewhile(movable, steps[start : start + MAX_KERNELS]))
        for count in range(len(run), 1, -1):
            own = [kernels[id(step)] for step in run[:count]]
            shares = _shares_of_small_steps(own, threads) or _shares_of_gemms(own, threads)
            if shares and _are_independent(run[:count], program):
                yield start, shares
                start += count - 1
                break
        start += 1


def _can_overlap(step: ir.ProgramStep, kernel: EmittedKernel | None) -> bool:
    """Inputs and the results of ATen may be one memory under two names."""
    if kernel is None or not isinstance(step, ir.Launch | ir.Contract) or kernel.needs_whole_team:
        return False
    writes_its_own = all(each.storage in (ir.Storage.ARENA, ir.Storage.FRESH) for each in analysis.writes(step))
    return writes_its_own and isinstance(kernel.work + kernel.serial_work, int)


def _shares_of_small_steps(kernels: Sequence[EmittedKernel], threads: int) -> list[int] | None:
    """Each gets the threads that it would have had alone."""
    shares = [max(static(each.work) // WORK_FOR_A_THREAD, 1) for each in kernels]
    spans = [static(each.work + each.serial_work) // share for each, share in zip(kernels, shares)]
    barriers = sum(share > 1 for share in shares) - 1
    saving = sum(spans) - max(spans) + barriers * WORK_FOR_A_THREAD
    return shares if sum(shares) <= threads and saving >= MIN_SAVING else None


def _shares_of_gemms(kernels: Sequence[EmittedKernel], threads: int) -> list[int] | None:
    works = [static(each.work) for each in kernels]
    is_small = all(each.info.kind in GEMM_KINDS for each in kernels) and max(works) <= MAX_GEMM_SHARE * threads
    is_even = threads % len(works) == 0 and max(works) <= MAX_IMBALANCE * min(works)
    share = threads // len(works)
    return [share] * len(works) if is_small and is_even and min(works) >= share * WORK_FOR_A_THREAD else None


def _are_independent(steps: Sequence[ir.ProgramStep], program: ir.Program) -> bool:
    def memory(buffer: ir.Buffer) -> Hashable:
        """Buffers share a slot of the arena if they have one offset."""
        return program.offsets.get(buffer.name, buffer.name)

    for writer, other in itertools.permutations(steps, 2):
        written, used = analysis.writes(writer), analysis.reads(other) + analysis.writes(other)
        may_be_a_view = any(each.storage is ir.Storage.RESULT for each in used)
        if may_be_a_view and any(each.storage is ir.Storage.FRESH for each in written):
            return False
        if not set(map(memory, written)).isdisjoint(map(memory, used)):
            return False
    return True
