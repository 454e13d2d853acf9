"""FlashAttention: two GEMMs round an online softmax, so that no more than a block of scores ever exists.

The fast path takes two shortcuts. Skipping the scores above the diagonal is exact only if they get a weight of 0, and
that times a value is 0. Dividing by the sum of the weights last is exact only if no total overflows. Both hold for
operands that are finite and not huge. So each head is range-checked first, and one that fails takes the slow path
through the same loops, which computes the hidden scores and reads every value that eager reads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from firesteel.llvm.ir_builder import IRBuilder, outlined
from firesteel.llvm.ssa import Condition, IntValue, SSAValue, may_be_ragged
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import Attention, AttentionGradients
from firesteel.targets.cpu.gemm import online_softmax as softmax
from firesteel.targets.cpu.gemm.emitter import chunks, strips
from firesteel.targets.cpu.gemm.microkernel import MAX_MR, STRIP, STRIP_CAPACITY, BlockGemm, Microkernel
from firesteel.targets.cpu.gemm.online_softmax import RangeCheck, Scores, SoftmaxState, scale_and_fill
from firesteel.targets.cpu.gemm.packing import Panels, pack
from firesteel.targets.cpu.gemm.prefetch import Prefetcher
from firesteel.targets.cpu.gemm.primitives import Matrix, capped, is_one, round_up, static, unravel
from firesteel.targets.cpu.gemm.skinny import GEMV_MR, Gemv, clear, gemv_axpy
from firesteel.targets.cpu.kernel import KernelBuilder, KernelView
from firesteel.targets.cpu.vectorize.statements import Epilogue

KEY_BLOCK, QUERY_BLOCK = 256, 20 * STRIP
WORTH_PACKING = 4 * STRIP  # queries for which a thread packs the keys again
ONE_QUERY_SLOWDOWN = 4  # it waits for memory
BACKWARD_KEY_BLOCK, BACKWARD_QUERY_BLOCK = 128, 6 * STRIP
CAUSAL_KEY_VECTORS, MIN_CAUSAL_KEY_BLOCK = 4, 32  # little of so narrow a block lies above the diagonal
SOFTMAX_COST = 16  # of one score, in multiply-adds
ATEN_KEY_BLOCK = 512  # ATen's causal kernel skips only whole blocks of keys, and weighs the rest of one by 0
SMALLEST_SCALE = 1e-3  # that the range check counts on

Operands = Sequence[KernelView | None]


def head_of(view: KernelView, item: IntValue, head: IntValue) -> Matrix:
    """One head's rows. An axis of size 1 broadcasts."""
    by_item, by_head, by_row = (0 if is_one(size) else stride for size, stride in zip(view.sizes[:3], view.strides))
    return Matrix(view.pointer + (item * by_item + head * by_head), by_row)


class _Queries(NamedTuple):
    """A chunk of one head's queries."""

    item: IntValue
    head: IntValue
    top: IntValue
    rows: IntValue
    is_slow: Condition

    def of(self, view: KernelView) -> Matrix:
        return head_of(view, self.item, self.head)


class AttentionEmitter:
    def __init__(self, k: KernelBuilder, node: Attention, operands: Operands) -> None:
        self.k, self.node = k, node
        self.query, self.key, self.value = filter(None, operands[:3])
        self.masks = operands[3:5]
        self.batch, self.heads, self.queries, _ = self.query.sizes
        self.keys = self.key.sizes[2]
        self.width, self.value_width = static(self.key.sizes[3]), static(self.value.sizes[3])
        self.dtype = self.query.pointer.dtype
        self.lanes = k.machine.lanes(self.dtype)
        # The softmax's weights are a left operand too, so each term is loaded alone.
        self.microkernel = next(each for each in Microkernel.all_for(k.machine, self.dtype, self.dtype) if each.kr == 1)

    def count_work(self, multiply_adds: int, slowdown: int = 1) -> None:
        """Set the kernel's work and flops, given those of one query with one key."""
        pairs = ix.product(self.query.symbolic_sizes[:3]) * self.key.symbolic_sizes[2]
        self.k.work = pairs * (multiply_adds + SOFTMAX_COST) * slowdown
        self.k.flops = pairs * multiply_adds * (1 if self.node.causal else 2)

    def scratch(self, rows: int, columns: int) -> Matrix:
        """Allocate a block, with room for the tiles that overhang it."""
        columns = round_up(columns, self.lanes)
        return Matrix(self.k.private(self.dtype, (rows + MAX_MR) * columns), columns)

    def constant(self, number: float) -> SSAValue:
        return self.k.value(number, self.dtype)

    def scores(
        self, dots: Matrix, queries: _Queries, first: IntValue, columns: IntValue, masks: Sequence[Matrix | None]
    ) -> Scores:
        """Describe the scores of some queries with `columns` keys from `first` on."""
        k, rows, is_slow = self.k, queries.rows, queries.is_slow
        mask, visible = masks
        lead = queries.top - first
        scale, fill = self.constant(self.node.scale), self.constant(self.node.fill)
        if not self.node.causal:
            seen = columns if may_be_ragged(self.keys, self.lanes) else None
            return Scores(dots, rows, columns, scale, mask, visible, fill, seen, 0)
        with k.when(is_slow, rarely=True):  # the scores above the diagonal are then materialized, and seen
            scale_and_fill(k, dots, rows, columns, scale, lead + 1, fill, self.node.adds_fill)
        scale = k.select(k.value(is_slow), 1.0, scale)
        return Scores(dots, rows, columns, scale, mask, visible, fill, k.pick(is_slow, columns, lead + 1), 1)

    @property
    def query_key_limit(self) -> float:
        """The magnitude up to which queries and keys give scores that count for nothing beside the fill."""
        scale = max(abs(self.node.scale), SMALLEST_SCALE)
        return math.sqrt(min(-self.node.fill, softmax.SAFE_MAGNITUDE**2) / (4 * self.width * scale))


class PackedBlock:
    """The right operand of one of attention's GEMMs, packed in scratch."""

    def __init__(self, attention: AttentionEmitter, rows: object, columns: object, kc: int, nc: int) -> None:
        k = self.k = attention.k
        registers = self.registers = attention.microkernel.blocking(k.machine, rows, columns)
        self.prefetcher = Prefetcher.idle(k)
        scratch = k.private(registers.layout.word, kc * round_up(nc, registers.nr))
        self.panels = Panels(scratch, registers.nr, kc * registers.nr)

    def pack(self, block: Matrix, depth: IntValue, columns: IntValue) -> None:
        pack(self.k, self.registers.layout, block, self.panels, depth, columns)

    def multiply(
        self, left: Matrix, out: Matrix, rows: IntValue, columns: IntValue, depth: IntValue, add: Condition = False
    ) -> None:
        BlockGemm(left, self.panels, out, rows, columns, depth, add, self.prefetcher).emit(self.k, self.registers)


class _Keys(NamedTuple):
    first: IntValue
    length: IntValue
    keys: Matrix
    values: Matrix


class ForwardEmitter(AttentionEmitter):
    """A job is one head. Each block of its keys meets its queries strip by strip."""

    def __init__(
        self, k: KernelBuilder, node: Attention, operands: Operands, epilogue: Epilogue, logsumexp: KernelView
    ) -> None:
        super().__init__(k, node, operands)
        self.epilogue, self.logsumexp = epilogue, logsumexp
        self.count_work(self.width + self.value_width, ONE_QUERY_SLOWDOWN if is_one(self.queries) else 1)
        nr = self.microkernel.blocking(k.machine, self.queries, None).nr  # only the last block may end in a narrow tile
        self.key_block = round_up(capped(self.keys, KEY_BLOCK // nr * nr), self.lanes)
        query_block = capped(self.queries, QUERY_BLOCK)
        self.dots = self.scratch(STRIP_CAPACITY, self.key_block + self.lanes)
        self.totals = self.scratch(query_block, self.value_width)
        maxima, self.factors = (k.private(self.dtype, query_block + self.lanes) for _ in range(2))
        self.state = SoftmaxState(maxima, self.scratch(query_block + self.lanes, self.lanes), self.totals)
        columns = None if node.causal else self.keys
        self.packed_keys = PackedBlock(self, self.queries, columns, self.width, self.key_block)
        self.packed_values = PackedBlock(self, self.queries, self.value_width, self.key_block, self.value_width)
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
                seen = k.pick(queries.is_slow, self._keys_eager_reads(top + rows), k.min(top + rows, self.keys))
            with k.loop(0, k.max(seen, 1), self.key_block, runs=True) as first:
                length = k.min(seen - first, self.key_block)
                keys, values = (head_of(each, item, key_head).at(first) for each in (self.key, self.value))
                block = _Keys(first, length, keys, values)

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
        keys = self.k.pick(self.is_gemv, 0, self.keys)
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
                columns = k.pick(queries.is_slow, block.length, up_to_diagonal)
            self.packed_keys.multiply(queries.of(self.query).at(top + row), self.dots, rows, columns, self.width)
            self._softmax(queries, block, row, rows, columns)

            def add_values() -> None:
                totals = self.totals.at(row)
                self.packed_values.multiply(self.dots, totals, rows, self.value_width, columns, block.first > 0)

            k.either(queries.is_slow, lambda: self._add_values_exactly(queries, block, row, rows), add_values)

    def _softmax(self, queries: _Queries, block: _Keys, row: IntValue, rows: IntValue, columns: IntValue) -> None:
        masks = [each and queries.of(each).at(queries.top + row, block.first) for each in self.masks]
        scores = self.scores(self.dots, queries._replace(top=queries.top + row, rows=rows), block.first, columns, masks)
        softmax.online_softmax(self.k, scores, self.state.at(row), self.value_width, block.first > 0)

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

    def _prefetch_after(self, job: IntValue, queries: _Queries, block: _Keys, is_last: Condition) -> None:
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
        softmax.normalize(
            k, self.state, queries.of(self.logsumexp).at(top), rows, self.factors, is_safe=self.node.is_safe
        )
        shares = k.value(k.pick(is_slow, self.keys, 1) if self.node.as_written else 1).to(self.dtype)
        with k.loop(0, rows, runs=True) as row:
            factor = k.load(self.factors + row) * shares

            def finish_vector(column: IntValue, mask: SSAValue | None) -> None:
                point = [item, head, top + row, column]
                self.epilogue.emit(point, k.load(self.totals.row(row) + column, self.lanes) * factor, mask)

            k.each_vector(self.value_width, self.value_width, self.lanes, finish_vector)


class _Job(NamedTuple):
    item: IntValue
    group: IntValue  # of query heads
    part: IntValue  # of the query's gradient


class BackwardEmitter(AttentionEmitter):
    """Recomputes the weights from each row's log-sum-exp.

    A job is a group of query heads against every n-th block of their keys. No other job adds to what it writes.
    """

    def __init__(
        self, k: KernelBuilder, node: AttentionGradients, operands: Operands, results: Sequence[KernelView]
    ) -> None:
        super().__init__(k, node.forward, operands)
        self.parts, self.shares = node.parts, node.shares
        self.grad_output, self.logsumexp, self.delta = filter(None, operands[5:])
        self.grad_query, self.grad_key, self.grad_value = results
        widths = self.width, self.value_width
        self.count_work(3 * self.width + 2 * self.value_width)

        most = max(CAUSAL_KEY_VECTORS * self.lanes, MIN_CAUSAL_KEY_BLOCK) if self.node.causal else BACKWARD_KEY_BLOCK
        keys = self.key_block = round_up(capped(self.keys, most), self.lanes)
        queries = self.query_block = capped(self.queries, BACKWARD_QUERY_BLOCK)
        self.weights, self.grads = (self.scratch(queries, keys + self.lanes) for _ in range(2))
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
                block_of = lambda view: head_of(view, job.item, job.group).at(first)
                _write_sums(k, self.key_sums, block_of(self.grad_key), count, self.width, False)
                _write_sums(k, self.value_sums, block_of(self.grad_value), count, self.value_width, False)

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
            with k.loop(start, self.queries, self.query_block) as top:
                head = job.group * self.group_size + member
                rows = k.min(self.queries - top, self.query_block)
                wanted = k.select(k.value(first).eq(0), rows, 0)
                for (gemm, width), view in zip(gemms, (self.query, self.grad_output)):
                    block = head_of(view, following.item, following.group * self.group_size + member).at(top)
                    gemm.prefetcher.urgent.rows(block, wanted, width, width)
                self._block_gradients(job, _Queries(job.item, head, top, rows, is_slow), first, count)

    def _block_gradients(self, job: _Job, queries: _Queries, first: IntValue, count: IntValue) -> None:
        """Emit the five GEMMs of one block of queries with one block of keys."""
        k, node, weights, grads = self.k, self.node, self.weights, self.grads
        _, head, top, rows, is_slow = queries
        here = lambda view: queries.of(view).at(top)
        self.key_columns.multiply(here(self.query), weights, rows, count, self.width)
        self.value_columns.multiply(here(self.grad_output), grads, rows, count, self.value_width)
        masks = [each and here(each).at(0, first) for each in self.masks]
        scores = self.scores(weights, queries, first, count, masks)
        softmax.softmax_gradient(k, scores, grads, here(self.logsumexp), here(self.delta), self.constant(node.scale))
        if node.causal and not node.adds_fill:
            with k.when(is_slow):  # a fill stops the gradient, and ATen's kernel fills the weights instead
                filled = grads if node.as_written else weights
                scale_and_fill(k, filled, rows, count, self.constant(1.0), top - first + 1, self.constant(0.0), False)
        self.packed_keys.multiply(grads, self.query_sums, rows, self.width, count)
        target = self._query_part(job, head).at(top)
        _write_sums(k, self.query_sums, target, rows, self.width, self.parts > 1 or first > 0)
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
