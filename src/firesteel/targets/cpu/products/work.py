"""How a contraction is cut up: into runs for the threads, and runs into strips that stay in the nearest cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from firesteel.targets.cpu.builder import Builder
from firesteel.targets.cpu.kernel import KernelBuilder
from firesteel.targets.cpu.products.routine import ceil_div, may_be_ragged
from firesteel.targets.cpu.products.tile import STRIP, TALLEST
from firesteel.targets.cpu.values import Index, Value

STRIP_ROOM = 2 * STRIP + TALLEST  # rows that hold any strip and the tile that overhangs it


@contextmanager
def runs(
    k: KernelBuilder, jobs: Index, length: Index, grain: int, longest: Index | None
) -> Iterator[tuple[Index, Value, Value, Value]]:
    """Loop over this thread's share of `jobs` ranges of `length`, cut at multiples of `grain`.

    All ranges are laid end to end and shared out evenly, so any number of threads is in balance. A turn gives a job,
    where the run starts in it, its length (`longest` at most), and whether this thread goes on to a later job.
    """
    grains = ceil_div(length, grain)
    first, stop = k.share(jobs * grains)
    position = k.variable(first)
    with k.repeat_while(lambda: position.value < stop):
        here = position.value
        job = 0 if isinstance(jobs, int) and jobs == 1 else here // grains
        start = here - job * grains
        count = k.min(stop - here, grains - start)
        if longest is not None:
            count = k.min(count, longest // grain)
        yield job, start * grain, k.min(count * grain, length - start * grain), stop > (job + 1) * grains
        position.value = here + count


@contextmanager
def strips(b: Builder, rows: Index) -> Iterator[tuple[Index, Value]]:
    """Loop over the start and height of each strip. The last takes the remainder too, for its tiles to even out."""
    last = b.max(b.value(rows) // STRIP - 1, 0) * STRIP
    with b.loop(0, last + 1, STRIP, runs=True) as row:
        yield row, b.select(last.eq(row), rows - row, STRIP)


def unravel(position: Index, extents: Sequence[Index]) -> list[Index]:
    """The coordinates of a position in row-major order."""
    coordinates: list[Index] = []
    for axis in reversed(range(len(extents))):
        if all(isinstance(extent, int) and extent == 1 for extent in extents[:axis]):
            return [*[0] * axis, position, *coordinates]
        coordinates.insert(0, 0 if isinstance(extents[axis], int) and extents[axis] == 1 else position % extents[axis])
        position //= extents[axis]
    return coordinates


def each_vector(
    b: Builder, count: Index, total: Index, lanes: int, body: Callable[[Index, Value | None], None]
) -> None:
    """Call `body(position, mask)` over `range(count)`, which is a piece of `total` that starts at a whole vector."""
    with b.loop(0, count, lanes, runs=True) as position:
        if not may_be_ragged(total, lanes):
            body(position, None)
        elif b.machine.name == "avx512":  # where a mask costs nothing
            body(position, b.first(count - position, lanes))
        else:
            tail = lambda: body(position, b.first(count - position, lanes))
            b.either(count - position >= lanes, partial(body, position, None), tail)
