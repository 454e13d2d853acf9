"""What attention's forward and backward kernels share: heads, packed blocks, scores and the range check."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.outlining import outlined
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import Attention
from firesteel.targets.cpu.gemm.attention.softmax import Scores, scale_and_fill
from firesteel.targets.cpu.gemm.microkernel import MAX_MR, BlockGemm, RegisterBlocking, microkernels_for
from firesteel.targets.cpu.gemm.packing import INTEGERS, Panels, pack
from firesteel.targets.cpu.gemm.prefetch import Prefetcher
from firesteel.targets.cpu.gemm.primitives import Matrix, is_one, may_be_ragged, pick, round_up, static
from firesteel.targets.cpu.kernel import KernelBuilder, KernelView

SOFTMAX_COST = 16  # of one score, in multiply-adds
ATEN_KEY_BLOCK = 512  # ATen's causal kernel skips only whole blocks of keys, and weighs the rest of one by 0
SAFE_MAGNITUDE = 1e15  # a sum of products of two such numbers is still finite
SMALLEST_SCALE = 1e-3  # that the range check counts on


def head_of(view: KernelView, item: IntValue, head: IntValue) -> Matrix:
    """One head's rows. An axis of size 1 broadcasts."""
    by_item, by_head, by_row = (0 if is_one(size) else stride for size, stride in zip(view.sizes[:3], view.strides))
    return Matrix(view.pointer + (item * by_item + head * by_head), by_row)


class PackedBlock:
    """The right operand of one of attention's GEMMs, packed in scratch."""

    def __init__(self, k: KernelBuilder, registers: RegisterBlocking, kc: int, nc: int) -> None:
        self.k, self.registers = k, registers
        self.prefetcher = Prefetcher.idle(k)
        scratch = k.private(registers.layout.word, kc * round_up(nc, registers.nr))
        self.panels = Panels(scratch, registers.nr, kc * registers.nr)

    def pack(self, block: Matrix, depth: IntValue, columns: IntValue) -> None:
        pack(self.k, self.registers.layout, block, self.panels, depth, columns)

    def multiply(
        self,
        left: Matrix,
        out: Matrix,
        rows: IntValue,
        columns: IntValue,
        depth: IntValue,
        add: SSAValue | bool = False,
    ) -> None:
        BlockGemm(left, self.panels, out, rows, columns, depth, add, self.prefetcher).emit(self.k, self.registers)


class AttentionEmitter:
    def __init__(self, k: KernelBuilder, node: Attention, operands: Sequence[KernelView | None]) -> None:
        self.k, self.node = k, node
        self.query, self.key, self.value = filter(None, operands[:3])
        self.masks = operands[3:5]
        self.batch, self.heads, self.queries, _ = self.query.sizes
        self.keys = self.key.sizes[2]
        self.width, self.value_width = static(self.key.sizes[3]), static(self.value.sizes[3])
        self.dtype = self.query.pointer.dtype
        self.lanes = k.machine.lanes(self.dtype)
        # The softmax's weights are a left operand too, so each term is loaded alone.
        self.microkernel = next(each for each in microkernels_for(k.machine, self.dtype, self.dtype) if each.kr == 1)

    def count_work(self, multiply_adds: int, slowdown: int = 1) -> None:
        """Set the kernel's work and flops, given those of one query with one key."""
        pairs = ix.product(self.query.symbolic_sizes[:3]) * self.key.symbolic_sizes[2]
        self.k.work = pairs * (multiply_adds + SOFTMAX_COST) * slowdown
        self.k.flops = pairs * multiply_adds * (1 if self.node.causal else 2)

    def scratch(self, rows: int, columns: int) -> Matrix:
        """Allocate a block, with room for the tiles that overhang it."""
        columns = round_up(columns, self.lanes)
        return Matrix(self.k.private(self.dtype, (rows + MAX_MR) * columns), columns)

    def packed_block(self, rows: object, columns: object, kc: int, nc: int) -> PackedBlock:
        return PackedBlock(self.k, self.microkernel.blocking(self.k.machine, rows, columns), kc, nc)

    def constant(self, number: float) -> SSAValue:
        return self.k.value(number, self.dtype)

    def scores(
        self,
        dots: Matrix,
        rows: IntValue,
        columns: IntValue,
        masks: Sequence[Matrix | None],
        lead: IntValue,
        is_slow: SSAValue | bool,
    ) -> Scores:
        """Describe a block whose first query lies `lead` places after its first key."""
        k, (mask, visible) = self.k, masks
        scale, fill = self.constant(self.node.scale), self.constant(self.node.fill)
        if not self.node.causal:
            seen = columns if may_be_ragged(self.keys, self.lanes) else None
            return Scores(dots, rows, columns, scale, mask, visible, fill, seen, 0)
        with k.when(is_slow, rarely=True):  # the scores above the diagonal are then materialized, and seen
            scale_and_fill(k, dots, rows, columns, scale, lead + 1, fill, self.node.adds_fill)
        scale = k.select(k.value(is_slow), 1.0, scale)
        return Scores(dots, rows, columns, scale, mask, visible, fill, pick(k, is_slow, columns, lead + 1), 1)

    @property
    def query_key_limit(self) -> float:
        """The magnitude up to which queries and keys give scores that count for nothing beside the fill."""
        scale = max(abs(self.node.scale), SMALLEST_SCALE)
        return math.sqrt(min(-self.node.fill, SAFE_MAGNITUDE**2) / (4 * self.width * scale))


class RangeCheck:
    """Looks through blocks for an element that is too large for the fast path, or NaN."""

    def __init__(self, b: IRBuilder, dtype: torch.dtype) -> None:
        self._b, self._dtype = b, dtype
        self._flag = b.stack(torch.int32, 1)
        b.store(self._flag, b.value(0, torch.int32))

    def scan(self, block: Matrix, rows: IntValue, columns: int, limit: float = SAFE_MAGNITUDE) -> None:
        _check_range(self._b, self._flag, block, rows, self._b.value(limit, self._dtype), columns=columns)

    @property
    def failed(self) -> SSAValue:
        return self._b.load(self._flag).ne(0)


@outlined
def _check_range(
    b: IRBuilder, flag: PointerValue, block: Matrix, rows: IntValue, limit: SSAValue, *, columns: int
) -> None:
    lanes = b.machine.lanes(limit.dtype) if columns > 1 else 1
    bits = INTEGERS[limit.dtype.itemsize]  # which order magnitudes, and put NaN last
    largest = b.variable(b.value(0, bits, lanes))
    with b.loop(0, rows) as row:
        masks = {at: b.first(columns - at, lanes) for at in range(0, columns, lanes)}
        sizes = [abs(b.load(block.row(row) + at, lanes, mask).to(limit.dtype)).view(bits) for at, mask in masks.items()]
        largest.value = functools.reduce(b.max, [*sizes, largest.value])
    with b.when(b.any(largest.value > limit.view(bits)), rarely=True):
        b.store(flag, b.value(1, torch.int32))
