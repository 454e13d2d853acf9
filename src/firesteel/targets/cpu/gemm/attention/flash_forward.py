"""Attention's forward kernel. A job is one head, and each block of its keys meets its queries strip by strip."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from firesteel.llvm.ssa import IntValue, SSAValue
from firesteel.loops.ir.contraction import Attention
from firesteel.targets.cpu.gemm.attention.heads import ATEN_KEY_BLOCK, AttentionEmitter, RangeCheck, head_of
from firesteel.targets.cpu.gemm.attention.softmax import SoftmaxState, normalize, online_softmax, scale_and_fill
from firesteel.targets.cpu.gemm.gemv import GEMV_MR, Gemv, clear, gemv_axpy
from firesteel.targets.cpu.gemm.microkernel import STRIP, STRIP_CAPACITY
from firesteel.targets.cpu.gemm.primitives import (
    Matrix,
    capped,
    each_vector,
    is_one,
    may_be_ragged,
    pick,
    round_up,
    unravel,
)
from firesteel.targets.cpu.gemm.work_sharing import chunks, strips
from firesteel.targets.cpu.kernel import KernelBuilder, KernelView
from firesteel.targets.cpu.vectorize.statements import Epilogue

KEY_BLOCK, QUERY_BLOCK = 256, 20 * STRIP
WORTH_PACKING = 4 * STRIP  # queries for which a thread packs the keys again
ONE_QUERY_SLOWDOWN = 4  # it waits for memory


class _Queries(NamedTuple):
    """A chunk of one head's queries."""

    item: IntValue
    head: IntValue
    top: IntValue
    rows: IntValue
    is_slow: SSAValue | bool

    def of(self, view: KernelView) -> Matrix:
        return head_of(view, self.item, self.head)


class _Keys(NamedTuple):
    """A block of keys and their values."""

    first: IntValue
    length: IntValue
    keys: Matrix
    values: Matrix


class ForwardEmitter(AttentionEmitter):
    def __init__(
        self,
        k: KernelBuilder,
        node: Attention,
        operands: Sequence[KernelView | None],
        epilogue: Epilogue,
        lse: KernelView,
    ) -> None:
        super().__init__(k, node, operands)
        self.epilogue, self.logsumexp = epilogue, lse
        self.count_work(self.width + self.value_width, ONE_QUERY_SLOWDOWN if is_one(self.queries) else 1)
        nr = self.microkernel.blocking(k.machine, self.queries, None).nr  # only the last block may end in a narrow tile
        self.key_block = round_up(capped(self.keys, KEY_BLOCK // nr * nr), self.lanes)
        query_block = capped(self.queries, QUERY_BLOCK)
        self.dots = self.scratch(STRIP_CAPACITY, self.key_block + self.lanes)
        self.totals = self.scratch(query_block, self.value_width)
        maxima, self.factors = (k.private(self.dtype, query_block + self.lanes) for _ in range(2))
        self.state = SoftmaxState(maxima, self.scratch(query_block + self.lanes, self.lanes), self.totals)
        self.packed_keys = self.packed_block(
            self.queries, None if node.causal else self.keys, self.width, self.key_block
        )
        self.packed_values = self.packed_block(self.queries, self.value_width, self.key_block, self.value_width)
        self.is_gemv = self.queries <= GEMV_MR  # so few queries read keys and values in place

    def emit(self) -> None:
        k = self.k
        with chunks(k, self.batch * self.heads, self.queries, STRIP, QUERY_BLOCK, WORTH_PACKING) as (job, top, rows, _):
            item, head, key_head = self._locate(job)
            queries = _Queries(item, head, top, rows, self.node.causal or self.node.as_written)
            if queries.is_slow and self.is_gemv is not True:  # GEMV gains less from a shortcut than the check costs
                queries = queries._replace(is_slow=self._is_out_of_range(queries, key_head) | self.is_gemv)
            seen = self.keys
            if self.node.causal:
                seen = pick(k, queries.is_slow, self._keys_eager_reads(top + rows), k.min(top + rows, self.keys))
            with k.loop(0, k.max(seen, 1), self.key_block, runs=True) as first:
                length = k.min(seen - first, self.key_block)
                block = _Keys(
                    first, length, *(head_of(each, item, key_head).at(first) for each in (self.key, self.value))
                )

                def by_gemm() -> None:
                    self._prefetch_after(job, queries, block, is_last=first + self.key_block >= seen)
                    self._attend_by_gemm(queries, block)

                k.either(self.is_gemv, lambda: self._attend_by_gemv(queries, block), by_gemm)
            self._finish(queries)

    def _locate(self, job: IntValue) -> tuple[IntValue, IntValue, IntValue]:
        """A job's item of the batch, query head and key head."""
        item, head = unravel(job, [self.batch, self.heads])
        return item, head, head // (self.heads // self.key.sizes[1])

    def _is_out_of_range(self, queries: _Queries, key_head: IntValue) -> SSAValue:
        check = RangeCheck(self.k, self.dtype)
        keys = pick(self.k, self.is_gemv, 0, self.keys)
        check.scan(head_of(self.value, queries.item, key_head), keys, self.value_width)
        if self.node.causal and (self.node.adds_fill or self.node.fill != -math.inf):
            check.scan(queries.of(self.query).at(queries.top), queries.rows, self.width, self.query_key_limit)
            check.scan(head_of(self.key, queries.item, key_head), keys, self.width, self.query_key_limit)
        return check.failed

    def _keys_eager_reads(self, queries: IntValue) -> IntValue:
        """The number of keys whose values eager reads for the first so many queries."""
        skips_blocks = self.node.causal and not self.node.as_written
        return self.k.min(round_up(queries, ATEN_KEY_BLOCK), self.keys) if skips_blocks else self.keys

    def _attend_by_gemv(self, queries: _Queries, block: _Keys) -> None:
        rows = self.queries if isinstance(self.queries, int) else queries.rows
        gemv = Gemv(queries.of(self.query), block.keys.transposed, self.dots, rows, block.length, self.width)
        gemv.emit(self.k, self.microkernel)
        self._softmax(queries, block, 0, rows, block.length)
        self._add_values_exactly(queries, block, 0, rows)

    def _attend_by_gemm(self, queries: _Queries, block: _Keys) -> None:
        k, top = self.k, queries.top
        self.packed_keys.pack(block.keys.transposed, self.width, block.length)
        self.packed_values.pack(block.values, block.length, self.value_width)
        with strips(k, queries.rows) as (row, rows):
            columns = block.length
            if self.node.causal:
                up_to_diagonal = k.max(k.min(top + row + rows - block.first, block.length), 0)
                columns = pick(k, queries.is_slow, block.length, up_to_diagonal)
            self.packed_keys.multiply(queries.of(self.query).at(top + row), self.dots, rows, columns, self.width)
            self._softmax(queries, block, row, rows, columns)

            def add_values() -> None:
                totals = self.totals.at(row)
                self.packed_values.multiply(self.dots, totals, rows, self.value_width, columns, block.first > 0)

            k.either(queries.is_slow, lambda: self._add_values_exactly(queries, block, row, rows), add_values)

    def _softmax(self, queries: _Queries, block: _Keys, row: IntValue, rows: IntValue, columns: IntValue) -> None:
        masks = [each and queries.of(each).at(queries.top + row, block.first) for each in self.masks]
        scores = self.scores(self.dots, rows, columns, masks, queries.top + row - block.first, queries.is_slow)
        online_softmax(self.k, scores, self.state.at(row), self.value_width, block.first > 0)

    def _add_values_exactly(self, queries: _Queries, block: _Keys, row: IntValue, rows: IntValue) -> None:
        """Read the values in place, and just those that eager reads."""
        k = self.k
        if self.node.as_written:  # weights that add up to 1 at most, as eager's do, cannot overflow the totals
            share = 1.0 / k.value(self.keys).to(self.dtype)
            scale_and_fill(k, self.dots, rows, block.length, share, block.length, self.constant(0.0), False)
        k.either(block.first > 0, lambda: None, lambda: clear(k, self.totals.at(row), rows, self.value_width))
        with k.loop(0, rows, GEMV_MR) as at:
            depth = k.max(k.min(self._keys_eager_reads(queries.top + row + at + 1) - block.first, block.length), 0)
            height = k.min(rows - at, GEMV_MR)
            gemv = Gemv(self.dots.at(at), block.values, self.totals.at(row + at), height, self.value_width, depth)
            gemv_axpy(k, gemv, ragged=may_be_ragged(self.value_width, self.lanes))

    def _prefetch_after(self, job: IntValue, queries: _Queries, block: _Keys, is_last: SSAValue | bool) -> None:
        """A head is a little of each of many rows, which the hardware prefetcher does not foresee."""
        k, width = self.k, self.width
        item, head, key_head = self._locate(k.select(is_last, k.min(job + 1, self.batch * self.heads - 1), job))
        first = k.select(is_last, 0, block.first + self.key_block)
        length = k.min(self.keys - first, self.key_block)
        with_keys, with_values = self.packed_keys.prefetcher, self.packed_values.prefetcher
        with_keys.urgent.rows(head_of(self.key, item, key_head).at(first), length, width, width)
        with_keys.rows(head_of(self.query, item, head), k.select(is_last, queries.rows, 0), width, width)
        with_values.rows(head_of(self.value, item, key_head).at(first), length, self.value_width, block.length)

    def _finish(self, queries: _Queries) -> None:
        """Divide the totals by the sums of the weights, and run the epilogue."""
        k, (item, head, top, rows, is_slow) = self.k, queries
        normalize(k, self.state, queries.of(self.logsumexp).at(top), rows, self.factors, is_safe=self.node.is_safe)
        shares = k.value(pick(k, is_slow, self.keys, 1) if self.node.as_written else 1).to(self.dtype)
        with k.loop(0, rows, runs=True) as row:
            factor = k.load(self.factors + row) * shares

            def finish_vector(column: IntValue, mask: SSAValue | None) -> None:
                point = [item, head, top + row, column]
                self.epilogue.emit(point, k.load(self.totals.row(row) + column, self.lanes) * factor, mask)

            each_vector(k, self.value_width, self.value_width, self.lanes, finish_vector)
