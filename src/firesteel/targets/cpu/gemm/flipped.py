"""Products of several rows with weights that are contiguous along the sum, as in `nn.Linear`.

Packing such weights would cost as much as eight rows of arithmetic. So the operands change roles: tiles broadcast
from the weights where they lie, the few rows are packed, and the small result is transposed back.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from firesteel.targets.cpu.gemm.blocking import DEEPEST, Plan, is_even, number
from firesteel.targets.cpu.gemm.microkernel import STRIP, Panels, multiply, tiling_for
from firesteel.targets.cpu.gemm.outlining import Matrix, capped, ceil_div, round_up
from firesteel.targets.cpu.gemm.pack import as_pairs, pack
from firesteel.targets.cpu.gemm.prefetch import Ahead
from firesteel.targets.cpu.gemm.work import runs

if TYPE_CHECKING:
    from firesteel.targets.cpu.gemm.loop_nest import Contraction

LONGEST_RUN = 48  # columns of the result


def lanes_for_a_row(plan: Plan) -> int:
    """2 if a row takes two lanes, for the even and the odd terms. Half as many rows then fill a vector."""
    strides = plan.inner.extent, plan.row_axes[0].left, plan.axes.column.right
    if plan.factors != torch.float32 or not plan.is_bare or plan.copies_strips or not all(map(is_even, strides)):
        return 1
    if not isinstance(plan.rows, int):
        return 2

    def cycles(lanes: int) -> float:
        whole, edge = divmod(ceil_div(lanes, plan.tiling.lanes), plan.machine.registers // 8)
        return whole * (plan.machine.registers // 8) + (edge and max(edge, 1.7))  # one vector cannot keep a core busy

    return 2 if cycles(2 * plan.rows) / 2 * 1.05 < cycles(plan.rows) else 1


def schedule(c: Contraction) -> None:
    k, plan, lanes = c.k, c.plan, c.lanes
    spread = lanes_for_a_row(plan)
    factors, per_step = (torch.int64, 2) if spread == 2 else (plan.factors, plan.per_step)
    tiling = tiling_for(k.machine, c.dtype, STRIP, plan.rows * spread)
    width, steps = tiling.width // spread, number(plan.inner.extent) // per_step
    most = round_up(capped(c.rows, plan.flipped_rows), width)
    left, _ = c.operands(0)

    # Each thread packs all the rows. A shared copy would take longer to pass from core to core.
    panels = Panels(k.private(factors, steps * most), width, steps * width)
    pack(k, left.transposed, panels, steps * per_step, c.rows, width)

    grain = math.lcm(tiling.height, lanes)
    longest, across = round_up(LONGEST_RUN, grain), c.rows * spread
    depth = ceil_div(steps, ceil_div(steps, min(k.machine.l2 // 2 // factors.itemsize // most, 2 * DEEPEST)))
    depth = round_up(depth, lanes)
    sums = Matrix(k.private(c.dtype, longest * (most * spread + lanes)), most * spread + lanes)
    out, ahead = Matrix(k.private(c.dtype, most * spread * longest), longest), Ahead.idle(k)
    with runs(k, c.jobs, c.columns, grain, longest, grain) as (job, column, columns, _):
        _, right = c.operands(job)
        weights = (as_pairs(right) if per_step == 2 else right).transposed
        tiles = ceil_div(columns, tiling.height) * k.max(across // tiling.width, 1)  # an edge finds them in cache
        following = k.min(column + (tiling.height if depth >= steps else columns), c.columns)
        wanted = k.min(c.columns - following, columns)
        with k.loop(0, steps, depth) as first:
            count, block = k.min(steps - first, depth), panels._replace(start=panels.start + first * width)
            ahead.span(weights.row(following) + first * wanted, count * wanted, tiles, count)
            multiply(k, weights.at(column, first), block, sums, columns, across, count, first > 0, ahead, tiling)
        turned = Panels(out.start, out.down, tiling.width)
        pack(k, sums.transposed, turned, round_up(across, lanes), columns, tiling.width)
        c.finish(job, out._replace(down=spread * longest), 0, c.rows, column, columns, longest * (spread - 1))
