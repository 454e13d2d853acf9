"""Attention for one query, as in generation. It is bound by memory, so it reads each key and each value once.

Threads share the blocks of all key heads, and a block meets all the query heads of its group. There are three phases:
the scores; their weights and each block's total; and the sum of those totals. Any team therefore rounds alike.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from firesteel.llvm.ir_builder import IRBuilder, fixed, outlined
from firesteel.llvm.machine import Machine
from firesteel.llvm.ssa import Condition, IntValue, PointerValue, SSAValue
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import Attention
from firesteel.support.records import record
from firesteel.targets.cpu.gemm import online_softmax as softmax
from firesteel.targets.cpu.gemm.flash_attention import AttentionEmitter, Operands, head_of
from firesteel.targets.cpu.gemm.online_softmax import Scores, SoftmaxState
from firesteel.targets.cpu.gemm.prefetch import STREAM_DISTANCE
from firesteel.targets.cpu.gemm.primitives import Matrix, balanced, ceil_div, static, unravel
from firesteel.targets.cpu.kernel import CACHE_LINE, KernelBuilder, KernelView
from firesteel.targets.cpu.vectorize.statements import Epilogue

KEY_BLOCK = 64
MAX_TILE_ROWS = 4  # query heads
SLOWDOWN = 4  # it waits for memory


@record
class AppendingAttention(ir.Contraction):
    """Attention for one query that also finishes the concatenations which it reads.

    Its key and value operands are their first rows. Two further extras are the whole keys and values, where the other
    rows have been written. It copies the first rows there.
    """

    attention: Attention

    @property
    def kind(self) -> str:
        return self.attention.kind

    def __str__(self) -> str:
        return f"appending {self.attention}"


def suits(step: ir.Contract, machine: Machine) -> bool:
    if not isinstance(step.contraction, Attention) or step.contraction.causal:
        return False
    if step.callbacks or step.contraction.in_parts or any(step.operands[5:]):
        return False
    query, key, value = filter(None, step.operands[:3])
    lanes = machine.lanes(query.buffer.dtype)
    fills_vectors = all(static(each.sizes[3]) % lanes == 0 and each.sizes[3] != 0 for each in (key, value))
    has_static_heads = all(isinstance(each.sizes[1], int) and each.sizes[1] != 0 for each in (query, key))
    return query.sizes[2] == 1 and ix.at_most(1, key.sizes[2]) and fills_vectors and has_static_heads


class Rows(NamedTuple):
    """A block of keys or values. With a `source`, its first `missing` rows are still there."""

    block: Matrix
    length: IntValue
    width: IntValue  # fixed
    source: Matrix | None = None
    missing: IntValue | None = None

    def row(self, b: IRBuilder, row: IntValue) -> PointerValue:
        own = self.block.row(row)
        if self.source is None or self.missing is None:
            return own
        return b.at(b.select(row < self.missing, self.source.row(row).address, own.address), own.dtype)

    def visit(self, b: IRBuilder, row: IntValue) -> None:
        """Do what is due once for each row: prefetch a later one, and copy this one if it is missing."""
        size = static(self.width) * self.block.start.dtype.itemsize
        for matrix in filter(None, (self.source, self.block)):
            ahead = matrix.row(row + ceil_div(STREAM_DISTANCE, size)).view(torch.uint8)
            for offset in range(0, size, CACHE_LINE):
                b.prefetch(ahead + offset, level=2)
        if self.source is None or self.missing is None:
            return
        source, target = (each.row(row).view(torch.uint8) for each in (self.source, self.block))
        piece = math.gcd(size, b.machine.vector_bytes)
        with b.when(row < self.missing):
            for offset in range(0, size, piece):
                b.store(target + offset, b.load(source + offset, piece))


@contextmanager
def _row_tiles(b: IRBuilder, rows: int, mr: int) -> Iterator[tuple[IntValue, Condition]]:
    """Loop over each tile's top, and whether it is the first. The last tile overlaps the one before it."""
    with b.loop(0, rows, mr) as top:
        yield b.min(top, rows - mr), top < 1


@outlined
def _dots(b: IRBuilder, queries: Matrix, keys: Rows, out: Matrix, *, rows: int) -> None:
    dtype, mr = out.start.dtype, balanced(rows, MAX_TILE_ROWS)
    lanes = b.machine.lanes(dtype)
    nr = min(4 if (mr + 1) * 4 <= b.machine.registers else 2, lanes)
    with b.loop(0, keys.length, nr, runs=True) as first:
        with b.loop(first, b.min(first + nr, keys.length), runs=True) as key:
            keys.visit(b, key)
        starts = [keys.row(b, b.min(first + each, keys.length - 1)) for each in range(nr)]
        with _row_tiles(b, rows, mr) as (top, _):
            sums = [[b.variable(b.value(0, dtype, lanes)) for _ in starts] for _ in range(mr)]
            with b.loop(0, keys.width, lanes) as term:
                factors = [b.load(queries.row(top + row) + term, lanes) for row in range(mr)]
                for start, column in zip(starts, zip(*sums)):
                    vector = b.load(start + term, lanes).to(dtype)
                    for factor, total in zip(factors, column):
                        total.value = b.fma(factor, vector, total.value)
            for row, totals in enumerate(sums):
                (dots,) = b.fold_each([total.value for total in totals], operator.add)
                b.store(out.row(top + row) + first, b.shuffle(dots, dots, range(nr)))


@outlined
def _weighted_sums(b: IRBuilder, weights: Matrix, values: Rows, out: Matrix, *, rows: int) -> None:
    dtype, mr = out.start.dtype, balanced(rows, MAX_TILE_ROWS)
    lanes, width = b.machine.lanes(dtype), static(values.width)
    nr = balanced(width // lanes, min((b.machine.registers - 1) // mr - 1, 8)) * lanes
    with _row_tiles(b, rows, mr) as (top, is_first), b.loop(0, width, nr) as position:
        left = b.min(position, width - nr)
        sums = [[b.variable(b.value(0, dtype, lanes)) for _ in range(mr)] for _ in range(0, nr, lanes)]
        with b.loop(0, values.length, runs=True) as key:
            with b.when(b.value(is_first) & b.value(position < 1)):
                values.visit(b, key)
            start = values.row(b, key) + left
            factors = [b.splat(b.load(weights.row(top + row) + key), lanes) for row in range(mr)]
            for column, totals in enumerate(sums):
                vector = b.load(start + column * lanes, lanes).to(dtype)
                for factor, total in zip(factors, totals):
                    total.value = b.fma(factor, vector, total.value)
        for column, totals in enumerate(sums):
            for row, total in enumerate(totals):
                b.store(out.row(top + row) + (left + column * lanes), total.value)


class _Block(NamedTuple):
    item: IntValue
    key_head: IntValue
    number: IntValue
    length: IntValue  # of its keys
    is_first: Condition  # of this key head's blocks that the thread has


class DecodingEmitter(AttentionEmitter):
    def __init__(
        self,
        k: KernelBuilder,
        node: Attention | AppendingAttention,
        operands: Operands,
        epilogue: Epilogue,
        extras: Sequence[KernelView],
    ) -> None:
        self.logsumexp, *wholes = extras
        self.sources: Operands = operands[1:3] if wholes else (None, None)
        attention = node.attention if isinstance(node, AppendingAttention) else node
        super().__init__(k, attention, [operands[0], *(wholes or operands[1:3]), *operands[3:]], ())
        self.epilogue = epilogue
        self.count_work(self.width + self.value_width, SLOWDOWN)
        self.group = static(self.heads) // static(self.key.sizes[1])
        self.blocks = ceil_div(self.keys, KEY_BLOCK)

        # Each has a row for each head of each item.
        heads = ix.product(self.query.symbolic_sizes[:2])
        blocks = (self.key.symbolic_sizes[2] + KEY_BLOCK - 1) // KEY_BLOCK
        shared = lambda width: Matrix(k.shared(self.dtype, heads * blocks * width), self.blocks * width, width)
        self.dots, self.totals, self.weights, self.maxima = map(
            shared, (KEY_BLOCK, self.value_width, *[self.lanes] * 2)
        )

    def emit(self) -> None:
        k = self.k
        start, stop = k.share(self.batch * self.key.sizes[1] * self.blocks)

        def each_block(visit: Callable[[_Block], None]) -> None:
            with k.loop(start, stop) as position:
                item, key_head, number = unravel(position, [self.batch, self.key.sizes[1], self.blocks])
                count = k.min(self.keys - number * KEY_BLOCK, KEY_BLOCK)
                visit(_Block(item, key_head, number, count, start.eq(position) | (number < 1)))

        def each_head() -> None:
            with k.loop(*k.share(self.batch * self.heads)) as head:
                self._finish(head)

        k.in_phases(lambda: each_block(self._score), lambda: each_block(self._weigh), each_head)

    def _first_head(self, block: _Block) -> IntValue:
        return block.item * self.heads + block.key_head * self.group

    def _part(self, shared: Matrix, block: _Block) -> Matrix:
        return Matrix(shared.at(self._first_head(block), block.number).start, shared.row_stride)

    def _by_head(self, view: KernelView, block: _Block) -> Matrix:
        """The rows that the heads of a group have in a query or a mask."""
        first = head_of(view, block.item, block.key_head * self.group)
        return Matrix(first.start, 0 if view.symbolic_sizes[1] == 1 else view.strides[1])

    def _rows(self, view: KernelView, source: KernelView | None, block: _Block) -> Rows:
        first = block.number * KEY_BLOCK
        of = lambda each: head_of(each, block.item, block.key_head).at(first)
        rows = Rows(of(view), block.length, fixed(view.sizes[3]))
        if source is None:
            return rows
        return Rows(*rows[:3], of(source), source.sizes[2] - first)

    def _scores(self, block: _Block) -> Scores:
        masks = [each and self._by_head(each, block).at(0, block.number * KEY_BLOCK) for each in self.masks]
        scale, fill = self.constant(self.node.scale), self.constant(self.node.fill)
        dots = self._part(self.dots, block)
        return Scores(dots, self.group, block.length, scale, masks[0], masks[1], fill, block.length, 0)

    def _score(self, block: _Block) -> None:
        keys, scores = self._rows(self.key, self.sources[0], block), self._scores(block)
        _dots(self.k, self._by_head(self.query, block), keys, scores.dots, rows=self.group)
        softmax.lane_maxima(self.k, scores, self._part(self.maxima, block))

    def _maximum(self, head: IntValue) -> SSAValue:
        k = self.k
        maximum = k.variable(k.value(-math.inf, self.dtype, self.lanes))
        with k.loop(0, self.blocks, runs=True) as number:
            maximum.value = k.max(k.load(self.maxima.at(head, number).start, self.lanes), maximum.value)
        return k.fold(maximum.value, k.max)

    def _weigh(self, block: _Block) -> None:
        k, scores = self.k, self._scores(block)
        values = self._rows(self.value, self.sources[1], block)
        maxima, head = k.private(self.dtype, self.group), self._first_head(block)
        with k.when(block.is_first), k.loop(0, self.group) as row:
            k.store(maxima + row, self._maximum(head + row))
        softmax.exponentiate(k, scores, maxima, self._part(self.weights, block))
        if self.node.as_written:  # weights that add up to 1 at most, as eager's do, cannot overflow the totals
            share, zero = 1.0 / k.value(self.keys).to(self.dtype), self.constant(0.0)
            softmax.scale_and_fill(k, scores.dots, self.group, block.length, share, block.length, zero, False)
        _weighted_sums(k, scores.dots, values, self._part(self.totals, block), rows=self.group)

    def _summed(self, shared: Matrix, head: IntValue, column: IntValue) -> SSAValue:
        total = self.k.variable(self.k.value(0, self.dtype, self.lanes))
        with self.k.loop(0, self.blocks, runs=True) as number:
            total.value += self.k.load(shared.at(head, number).start + column, self.lanes)
        return total.value

    def _finish(self, position: IntValue) -> None:
        k, lanes = self.k, self.lanes
        item, head = unravel(position, [self.batch, self.heads])
        maximum, weights, factor = (k.stack(self.dtype, lanes) for _ in range(3))
        k.store(maximum, k.splat(self._maximum(position), lanes))
        k.store(weights, self._summed(self.weights, position, 0))
        state = SoftmaxState(maximum, Matrix(weights, 0), self.totals)
        softmax.normalize(k, state, head_of(self.logsumexp, item, head), 1, factor, is_safe=self.node.is_safe)
        shares = k.value(self.keys if self.node.as_written else 1).to(self.dtype)
        with k.loop(0, self.value_width, lanes) as column:
            result = self._summed(self.totals, position, column) * (k.load(factor) * shares)
            self.epilogue.emit([item, head, 0, column], result)
