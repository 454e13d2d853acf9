"""Products of several rows with weights whose own rows are contiguous, as in the backward pass of `nn.Linear`.

So few tiles would neither repay a copy nor hide the wait for it. They read the weights in place, in shallow blocks.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from firesteel.targets.cpu.gemm import gemv
from firesteel.targets.cpu.gemm.blocking import MOST_UNPACKED, WIDEST
from firesteel.targets.cpu.gemm.microkernel import TALLEST, Panels, multiply
from firesteel.targets.cpu.gemm.outlining import Matrix, capped, may_be_ragged, round_up
from firesteel.targets.cpu.gemm.prefetch import Ahead
from firesteel.targets.cpu.gemm.work import runs

if TYPE_CHECKING:
    from firesteel.targets.cpu.gemm.loop_nest import Contraction

DEPTH = 48  # about as many rows as a block's tiles can ask for


def schedule(c: Contraction) -> None:
    k, tiling, ragged = c.k, c.plan.tiling, may_be_ragged(c.columns, c.lanes)
    longest = round_up(capped(c.columns, WIDEST), tiling.width)
    room = (capped(c.rows, MOST_UNPACKED) + TALLEST) * (longest + c.lanes)
    sums, ahead = Matrix(k.private(c.dtype, room), longest + c.lanes), Ahead.idle(k)
    depth = k.max(c.depth - 1, 0) if ragged else c.depth  # tiles read whole vectors, which would overrun the last row
    with runs(k, c.jobs, c.columns, tiling.width, longest) as (job, column, columns, _):
        left, right = c.operands(job)
        with k.loop(0, k.max(depth, 1), DEPTH, runs=True) as first:
            count, block = k.min(depth - first, DEPTH), right.at(first, column)
            ahead.rows(block.at(DEPTH), k.min(depth - first - DEPTH, DEPTH), columns, DEPTH)
            panels = Panels(block.start, block.down, tiling.width)
            multiply(k, left.at(0, first), panels, sums, c.rows, columns, count, first > 0, ahead, tiling)
        if ragged:
            last = left.at(0, depth), right.at(depth, column)
            gemv.add_rows(k, *last, sums, c.rows, columns, c.depth - depth, ragged=True)
        c.finish(job, sums, 0, c.rows, column, columns)
