"""The gradients of FlashAttention. They skip hidden blocks as the forward kernel does, under the same range check."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from firesteel.llvm.ir_builder import IRBuilder, outlined
from firesteel.llvm.ssa import Condition, IntValue, SSAValue
from firesteel.loops.ir.contraction import ATTENTION_OPERANDS, AttentionGradients
from firesteel.targets.cpu.gemm import online_softmax as softmax
from firesteel.targets.cpu.gemm.flash_attention import (
    ATEN_KEY_BLOCK,
    AttentionEmitter,
    Operands,
    PackedBlock,
    Queries,
    head_of,
)
from firesteel.targets.cpu.gemm.microkernel import STRIP
from firesteel.targets.cpu.gemm.online_softmax import RangeCheck, scale_and_fill
from firesteel.targets.cpu.gemm.primitives import Matrix, capped, round_up, unravel
from firesteel.targets.cpu.gemm.skinny import clear
from firesteel.targets.cpu.kernel import KernelBuilder, KernelView
from firesteel.targets.cpu.vectorize.statements import Callback

KEY_BLOCK, QUERY_BLOCK = 128, 6 * STRIP
NARROW_KEY_VECTORS, MIN_NARROW_KEY_BLOCK = 4, 32  # little of so narrow a block lies beyond the edge of a mask


class _Job(NamedTuple):
    item: IntValue
    group: IntValue  # of query heads
    part: IntValue  # of the query's gradient


class BackwardEmitter(AttentionEmitter):
    """Recomputes the weights from each row's log-sum-exp.

    A job is a group of query heads against every n-th block of their keys. No other job adds to what it writes.
    """

    def __init__(
        self,
        k: KernelBuilder,
        node: AttentionGradients,
        operands: Operands,
        callbacks: Sequence[Callback],
        results: Sequence[KernelView],
    ) -> None:
        super().__init__(k, node.forward, operands, callbacks)
        self.skips = self.node.causal or bool(self.seen)
        self.clears_queries = node.parts > 1 or bool(self.seen)  # or else the first block of keys meets them all
        self.parts, self.shares = node.parts, node.shares
        self.grad_output, self.logsumexp, self.delta = filter(None, operands[ATTENTION_OPERANDS:])
        self.grad_query, self.grad_key, self.grad_value = results
        widths = self.width, self.value_width
        self.count_work(3 * self.width + 2 * self.value_width)

        self.narrow_block = max(NARROW_KEY_VECTORS * self.lanes, MIN_NARROW_KEY_BLOCK)
        most = self.narrow_block if self.node.causal else KEY_BLOCK
        keys = self.key_block = round_up(capped(self.keys, most), self.lanes)
        queries = self.query_block = capped(self.queries, QUERY_BLOCK)
        self.weights, self.grads = (self.scratch(queries, keys + self.lanes) for _ in range(2))
        self.dots = self.scratch(queries, keys + self.lanes) if callbacks else self.weights  # a callback keeps them
        self.query_sums = self.scratch(queries, self.width)
        self.key_sums, self.value_sums = (self.scratch(keys, each) for each in widths)
        # Rows come in counts that differ from block to block. Tiles of one height cover them, and compile sooner.
        self.key_columns, self.value_columns = (PackedBlock(self, STRIP, self.keys, each, keys) for each in widths)
        self.packed_keys = PackedBlock(self, STRIP, self.width, keys, self.width)
        self.packed_queries, self.packed_grads = (PackedBlock(self, STRIP, each, queries, each) for each in widths)

    def emit(self) -> None:
        k, batch, groups = self.k, self.key.sizes[0], self.grad_key.sizes[1]
        start, stop = k.share(batch * groups * self.parts)
        self.group_size = self.heads // groups
        with k.loop(start, stop) as position:
            job = _Job(*unravel(position, [batch, groups, self.parts]))
            if self.clears_queries:
                with k.loop(job.group * self.group_size, (job.group + 1) * self.group_size) as head:
                    clear(k, self.query_sums, 1, self.width)
                    zeros = self.query_sums._replace(row_stride=0)
                    _write_sums(k, zeros, self._query_part(job, head), self.queries, self.width, False)
            is_slow = self.skips and self._is_out_of_range(job)
            step = self._key_step(job)
            with k.loop(job.part * step, k.max(self.keys, 1), self.parts * step) as first:
                count = k.min(self.keys - first, step)
                self._begin_keys(job, first, count)
                following = _Job(*unravel(k.min(position + 1, stop - 1), [batch, groups, self.parts]))
                self._meet_queries(job, following, first, count, is_slow)
                block_of = lambda view: head_of(view, job.item, job.group).at(first)
                _write_sums(k, self.key_sums, block_of(self.grad_key), count, self.width, False)
                _write_sums(k, self.value_sums, block_of(self.grad_value), count, self.value_width, False)

    def _key_step(self, job: _Job) -> IntValue:
        """Wide blocks are faster unless they skip less. A mask is taken for dense if it shows its far corners."""
        if self.seen is None or self.key_block <= self.narrow_block:
            return self.key_block
        k, flags = self.k, head_of(self.seen, job.item, job.group * self.group_size)
        corners = flags.at(0, self.keys - 1), flags.at((self.queries - 1) // STRIP, 0)
        is_dense = functools.reduce(operator.and_, (k.load(each.start) for each in corners))
        return k.select(is_dense, self.key_block, self.narrow_block)

    def _query_part(self, job: _Job, head: IntValue) -> Matrix:
        return head_of(self.grad_query, job.item, head * self.parts + job.part)

    def _key_head(self, view: KernelView, job: _Job) -> Matrix:
        return head_of(view, job.item, job.group // self.shares)

    def _is_out_of_range(self, job: _Job) -> SSAValue:
        check = RangeCheck(self.k, self.dtype)
        check.scan(self._key_head(self.key, job), self.keys, self.width, self.query_key_limit)
        check.scan(self._key_head(self.value, job), self.keys, self.value_width)
        with self.k.loop(job.group * self.group_size, (job.group + 1) * self.group_size) as head:
            check.scan(head_of(self.query, job.item, head), self.queries, self.width, self.query_key_limit)
            check.scan(head_of(self.grad_output, job.item, head), self.queries, self.value_width)
            check.scan(head_of(self.logsumexp, job.item, head), self.queries, 1 + self.node.in_parts)
        return check.failed

    def _begin_keys(self, job: _Job, first: IntValue, count: IntValue) -> None:
        """Pack a block of keys and values, and clear their gradients."""
        keys, values = (self._key_head(each, job).at(first) for each in (self.key, self.value))
        self.key_columns.pack(keys.transposed, self.width, count)
        self.value_columns.pack(values.transposed, self.value_width, count)
        self.packed_keys.pack(keys, count, self.width)
        clear(self.k, self.key_sums, count, self.width)
        clear(self.k, self.value_sums, count, self.value_width)

    def _meet_queries(self, job: _Job, following: _Job, first: IntValue, count: IntValue, is_slow: Condition) -> None:
        """Run all queries that see a block of keys past it, while prefetching what the following job reads there."""
        k = self.k
        gemms = (self.key_columns, self.width), (self.value_columns, self.value_width)
        for (gemm, width), view in zip(gemms, (self.key, self.value)):
            gemm.prefetcher.rows(self._key_head(view, following).at(first), count, width, width)
        eager_start = 0 if self.node.as_written else first // ATEN_KEY_BLOCK * ATEN_KEY_BLOCK
        with k.loop(0, self.group_size) as member:
            start = k.pick(is_slow, eager_start, first) if self.node.causal else 0
            head = job.group * self.group_size + member
            with self._query_blocks(Queries(job.item, head, start, 0, is_slow), first, count) as (top, rows):
                wanted = k.select(k.value(first).eq(0), rows, 0)
                for (gemm, width), view in zip(gemms, (self.query, self.grad_output)):
                    block = head_of(view, following.item, following.group * self.group_size + member).at(top)
                    gemm.prefetcher.urgent.rows(block, wanted, width, width)
                self._block_gradients(job, Queries(job.item, head, top, rows, is_slow), first, count)

    @contextmanager
    def _query_blocks(self, queries: Queries, first: IntValue, count: IntValue) -> Iterator[tuple[IntValue, IntValue]]:
        """Loop over each block's top and height from `queries.top` on. Skip the strips that see none of these keys."""
        k = self.k
        if self.seen is None:
            with k.loop(queries.top, self.queries, self.query_block) as top:
                yield top, k.min(self.queries - top, self.query_block)
            return
        flags = queries.of(self.seen).at(0, first)
        start = k.variable(queries.top)

        def is_needed(row: SSAValue) -> SSAValue:
            strip = flags.row(k.min(row, self.queries - 1) // STRIP)
            columns = range(0, self.key_block, self.lanes)
            vectors = (k.load(strip + at, self.lanes, k.first(count - at, self.lanes)) for at in columns)
            return k.any(functools.reduce(operator.or_, vectors)) | queries.is_slow

        with k.repeat_while(lambda: start.value < self.queries):
            top = start.value
            end, following = k.min(top + self.query_block, self.queries), lambda row: (row // STRIP + 1) * STRIP
            stop = k.variable(top)
            with k.repeat_while(lambda: (stop.value < end) & is_needed(stop.value)):
                stop.value = k.min(following(stop.value), end)
            start.value = k.select(stop.value > top, stop.value, following(top))
            with k.when(stop.value > top):
                yield top, stop.value - top

    def _block_gradients(self, job: _Job, queries: Queries, first: IntValue, count: IntValue) -> None:
        """Emit the five GEMMs of one block of queries with one block of keys."""
        k, node, weights, grads = self.k, self.node, self.weights, self.grads
        _, head, top, rows, is_slow = queries
        here = lambda view: queries.of(view).at(top)
        self.key_columns.multiply(here(self.query), self.dots, rows, count, self.width)
        self.value_columns.multiply(here(self.grad_output), grads, rows, count, self.value_width)
        if self.callbacks:
            self.apply(self.callbacks[0], [self.dots], weights, queries, first, count)
        scores = self.scores(weights, queries, first, count)
        by_row, numbers = (here(self.logsumexp), here(self.delta)), map(self.constant, (node.scale, node.gain))
        softmax.softmax_gradient(k, scores, grads, *by_row, *numbers, in_parts=node.in_parts)
        if node.causal and not node.adds_fill:
            with k.when(is_slow):  # a fill stops the gradient, and ATen's kernel fills the weights instead
                filled = grads if node.as_written else weights
                scale_and_fill(k, filled, rows, count, self.constant(1.0), top - first + 1, self.constant(0.0), False)
        if self.callbacks:
            self.apply(self.callbacks[1], [self.dots, grads], grads, queries, first, count)
        self.packed_keys.multiply(grads, self.query_sums, rows, self.width, count)
        target = self._query_part(job, head).at(top)
        _write_sums(k, self.query_sums, target, rows, self.width, self.clears_queries or first > 0)
        self.packed_queries.pack(here(self.query), rows, self.width)
        self.packed_queries.multiply(grads.transposed, self.key_sums, count, self.width, rows, add=True)
        self.packed_grads.pack(here(self.grad_output), rows, self.value_width)
        self.packed_grads.multiply(weights.transposed, self.value_sums, count, self.value_width, rows, add=True)


@outlined
def _write_sums(
    b: IRBuilder, sums: Matrix, target: Matrix, rows: IntValue, columns: IntValue, accumulate: Condition
) -> None:
    lanes = b.machine.lanes(sums.start.dtype)
    with b.loop(0, rows) as row:

        def write(column: IntValue, mask: SSAValue | None) -> None:
            vector = b.variable(b.load(sums.row(row) + column, lanes))
            with b.when(accumulate):
                vector.value += b.load(target.row(row) + column, lanes, mask)
            b.store(target.row(row) + column, vector.value, mask)

        b.each_vector(columns, columns, lanes, write)
