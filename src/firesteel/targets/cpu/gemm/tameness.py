"""Tells when attention may take its shortcuts, and holds the steps that it takes when it may not.

Skipping what lies above the diagonal is exact only if those scores get a weight of 0, and that times a value is 0.
Dividing by the sum of the weights last is exact only if no total overflows. Both hold for *tame* operands, which are
finite and not huge. A head that has others is computed with care, by the same loops.
"""

from __future__ import annotations

import functools
import math

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.loops.ir.contraction import Attention
from firesteel.targets.cpu.gemm.outlining import Matrix, routine

TAME = 1e15  # a sum of products of two such numbers is still finite
ATEN_KEY_BLOCK = 512  # ATen's causal kernel skips only whole blocks of keys, and weighs the rest of one by 0


def limit_of_factors(node: Attention, width: int) -> float:
    """Up to this size, queries and keys give scores that count for nothing beside the fill."""
    return math.sqrt(min(-node.fill, TAME**2) / (4 * width * max(abs(node.scale), 1e-3)))


class Scan:
    """Looks through blocks for an element that is not tame."""

    def __init__(self, b: IRBuilder, dtype: torch.dtype) -> None:
        self._b, self._dtype, self._found = b, dtype, b.stack(torch.int32, 1)
        b.store(self._found, b.value(0, torch.int32))

    def look_at(self, block: Matrix, rows: IntValue, columns: int, limit: float = TAME) -> None:
        _scan(self._b, self._found, block, rows, self._b.value(limit, self._dtype), columns=columns)

    @property
    def found(self) -> SSAValue:
        return self._b.load(self._found).ne(0)


@routine
def _scan(b: IRBuilder, found: PointerValue, block: Matrix, rows: IntValue, limit: SSAValue, *, columns: int) -> None:
    lanes = b.machine.lanes(limit.dtype) if columns > 1 else 1
    bits = torch.int32 if limit.dtype == torch.float32 else torch.int64  # which order sizes, and put NaN last
    largest = b.variable(b.value(0, bits, lanes))
    with b.loop(0, rows) as row:
        masks = {at: b.first(columns - at, lanes) if at + lanes > columns else None for at in range(0, columns, lanes)}
        sizes = [abs(b.load(block.row(row) + at, lanes, mask).to(limit.dtype)).view(bits) for at, mask in masks.items()]
        largest.value = functools.reduce(b.max, [*sizes, largest.value])
    with b.when(b.any(largest.value > limit.view(bits)), rarely=True):
        b.store(found, b.value(1, torch.int32))


@routine
def scale_and_fill(
    b: IRBuilder,
    block: Matrix,
    rows: IntValue,
    columns: IntValue,
    scale: SSAValue,
    lead: IntValue,
    fill: SSAValue,
    adds: SSAValue | bool,
) -> None:
    """Scale a block of scratch. Past the first `lead + row` columns, put `fill` in an element's place, or add it."""
    lanes = b.machine.lanes(scale.dtype)
    with b.loop(0, rows) as row, b.loop(0, columns, lanes) as column:
        scaled = b.load(block.row(row) + column, lanes) * scale
        kept = b.iota(lanes, torch.int32) < b.value(b.min(lead + row, columns) - column).to(torch.int32)
        b.store(block.row(row) + column, b.select(kept, scaled, b.select(adds, scaled + fill, b.splat(fill, lanes))))
