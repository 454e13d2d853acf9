"""Attention's backward kernel, which recomputes the weights from each row's log-sum-exp.

A job is a group of query heads against every n-th block of their keys. No other job adds to what it writes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.outlining import outlined
from firesteel.llvm.ssa import IntValue, SSAValue
from firesteel.loops.ir.contraction import AttentionGradients
from firesteel.targets.cpu.gemm.attention.heads import ATEN_KEY_BLOCK, AttentionEmitter, RangeCheck, head_of
from firesteel.targets.cpu.gemm.attention.softmax import scale_and_fill, softmax_gradient
from firesteel.targets.cpu.gemm.gemv import clear
from firesteel.targets.cpu.gemm.microkernel import STRIP
from firesteel.targets.cpu.gemm.primitives import Matrix, capped, each_vector, pick, round_up, unravel
from firesteel.targets.cpu.kernel import KernelBuilder, KernelView

KEY_BLOCK, QUERY_BLOCK = 128, 6 * STRIP
CAUSAL_KEY_VECTORS, MIN_CAUSAL_KEY_BLOCK = 4, 32  # little of so narrow a block lies above the diagonal


class _Job(NamedTuple):
    item: IntValue
    group: IntValue  # of query heads
    part: IntValue  # of the query's gradient


class BackwardEmitter(AttentionEmitter):
    def __init__(
        self,
        k: KernelBuilder,
        node: AttentionGradients,
        operands: Sequence[KernelView | None],
        results: Sequence[KernelView],
    ) -> None:
        super().__init__(k, node.forward, operands)
        self.parts, self.shares = node.parts, node.shares
        self.grad_output, self.logsumexp, self.delta = filter(None, operands[5:])
        self.grad_query, self.grad_key, self.grad_value = results
        widths = self.width, self.value_width
        self.count_work(3 * self.width + 2 * self.value_width)

        causal_block = max(CAUSAL_KEY_VECTORS * self.lanes, MIN_CAUSAL_KEY_BLOCK)
        keys = self.key_block = round_up(capped(self.keys, causal_block if self.node.causal else KEY_BLOCK), self.lanes)
        queries = self.query_block = capped(self.queries, QUERY_BLOCK)
        self.weights, self.grads = (self.scratch(queries, keys + self.lanes) for _ in range(2))
        self.query_sums = self.scratch(queries, self.width)
        self.key_sums, self.value_sums = (self.scratch(keys, each) for each in widths)
        # Rows come in counts that differ from block to block. Tiles of one height cover them, and compile sooner.
        self.keys_t, self.values_t = (self.packed_block(STRIP, self.keys, each, keys) for each in widths)
        self.packed_keys = self.packed_block(STRIP, self.width, keys, self.width)
        self.packed_queries, self.packed_grads = (self.packed_block(STRIP, each, queries, each) for each in widths)

    def emit(self) -> None:
        k, batch, groups = self.k, self.key.sizes[0], self.grad_key.sizes[1]
        start, stop = k.share(batch * groups * self.parts)
        self.group_size = self.heads // groups
        with k.loop(start, stop) as position:
            job = _Job(*unravel(position, [batch, groups, self.parts]))
            if self.parts > 1:
                with k.loop(job.group * self.group_size, (job.group + 1) * self.group_size) as head:
                    clear(k, self.query_sums, 1, self.width)
                    zeros = self.query_sums._replace(row_stride=0)
                    _write_sums(k, zeros, self._query_part(job, head), self.queries, self.width, False)
            is_slow = self.node.causal and self._is_out_of_range(job)
            with k.loop(job.part * self.key_block, k.max(self.keys, 1), self.parts * self.key_block) as first:
                count = k.min(self.keys - first, self.key_block)
                self._begin_keys(job, first, count)
                following = _Job(*unravel(k.min(position + 1, stop - 1), [batch, groups, self.parts]))
                self._meet_queries(job, following, first, count, is_slow)
                for sums, view, width in (
                    (self.key_sums, self.grad_key, self.width),
                    (self.value_sums, self.grad_value, self.value_width),
                ):
                    _write_sums(k, sums, head_of(view, job.item, job.group).at(first), count, width, False)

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
            check.scan(head_of(self.logsumexp, job.item, head), self.queries, 1)
        return check.failed

    def _begin_keys(self, job: _Job, first: IntValue, count: IntValue) -> None:
        """Pack a block of keys and values, and clear their gradients."""
        keys, values = (self._key_head(each, job).at(first) for each in (self.key, self.value))
        self.keys_t.pack(keys.transposed, self.width, count)
        self.values_t.pack(values.transposed, self.value_width, count)
        self.packed_keys.pack(keys, count, self.width)
        clear(self.k, self.key_sums, count, self.width)
        clear(self.k, self.value_sums, count, self.value_width)

    def _meet_queries(
        self, job: _Job, following: _Job, first: IntValue, count: IntValue, is_slow: SSAValue | bool
    ) -> None:
        """Run all queries that see a block of keys past it, while prefetching what the following job reads there."""
        k = self.k
        gemms = (self.keys_t, self.width), (self.values_t, self.value_width)
        for (gemm, width), view in zip(gemms, (self.key, self.value)):
            gemm.prefetcher.rows(self._key_head(view, following).at(first), count, width, width)
        eager_start = 0 if self.node.as_written else first // ATEN_KEY_BLOCK * ATEN_KEY_BLOCK
        with k.loop(0, self.group_size) as member:
            start = pick(k, is_slow, eager_start, first) if self.node.causal else 0
            with k.loop(start, self.queries, self.query_block) as top:
                head = job.group * self.group_size + member
                rows = k.min(self.queries - top, self.query_block)
                wanted = k.select(k.value(first).eq(0), rows, 0)
                for (gemm, width), view in zip(gemms, (self.query, self.grad_output)):
                    block = head_of(view, following.item, following.group * self.group_size + member).at(top)
                    gemm.prefetcher.urgent.rows(block, wanted, width, width)
                self._block_gradients(job, head, top, rows, first, count, is_slow)

    def _block_gradients(
        self,
        job: _Job,
        head: IntValue,
        top: IntValue,
        rows: IntValue,
        first: IntValue,
        count: IntValue,
        is_slow: SSAValue | bool,
    ) -> None:
        """Emit the five GEMMs of one block of queries with one block of keys."""
        k, node, weights, grads = self.k, self.node, self.weights, self.grads
        here = lambda view: head_of(view, job.item, head).at(top)
        self.keys_t.multiply(here(self.query), weights, rows, count, self.width)
        self.values_t.multiply(here(self.grad_output), grads, rows, count, self.value_width)
        masks = [each and here(each).at(0, first) for each in self.masks]
        scores = self.scores(weights, rows, count, masks, top - first, is_slow)
        softmax_gradient(k, scores, grads, here(self.logsumexp), here(self.delta), self.constant(node.scale))
        if node.causal and not node.adds_fill:
            with k.when(is_slow):  # a fill stops the gradient, and ATen's kernel fills the weights instead
                filled = grads if node.as_written else weights
                scale_and_fill(k, filled, rows, count, self.constant(1.0), top - first + 1, self.constant(0.0), False)
        self.packed_keys.multiply(grads, self.query_sums, rows, self.width, count)
        _write_sums(
            k, self.query_sums, self._query_part(job, head).at(top), rows, self.width, self.parts > 1 or first > 0
        )
        self.packed_queries.pack(here(self.query), rows, self.width)
        self.packed_queries.multiply(grads.transposed, self.key_sums, count, self.width, rows, add=True)
        self.packed_grads.pack(here(self.grad_output), rows, self.value_width)
        self.packed_grads.multiply(weights.transposed, self.value_sums, count, self.value_width, rows, add=True)


@outlined
def _write_sums(
    b: IRBuilder, sums: Matrix, target: Matrix, rows: IntValue, columns: IntValue, accumulate: SSAValue | bool
) -> None:
    lanes = b.machine.lanes(sums.start.dtype)
    with b.loop(0, rows) as row:

        def write(column: IntValue, mask: SSAValue | None) -> None:
            vector = b.variable(b.load(sums.row(row) + column, lanes))
            with b.when(accumulate):
                vector.value += b.load(target.row(row) + column, lanes, mask)
            b.store(target.row(row) + column, vector.value, mask)

        each_vector(b, columns, columns, lanes, write)
