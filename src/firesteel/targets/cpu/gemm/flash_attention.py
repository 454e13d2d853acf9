"""FlashAttention: two GEMMs round an online softmax, so that no more than a block of scores ever exists.

The fast path takes two shortcuts. Skipping the scores above the diagonal, or those that a mask hides, is exact only if
they get a weight of 0, and that times a value is 0. Dividing by the sum of the weights last is exact only if no total
overflows. Both hold for operands that are finite and not huge. So each head is range-checked first, and one that fails
takes the slow path through the same loops, which computes the hidden scores and reads every value that eager reads.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from firesteel.llvm.ir_builder import IRBuilder, outlined
from firesteel.llvm.ssa import Condition, IntValue, PointerValue, SSAValue, may_be_ragged
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import MASKING_GAP, Attention
from firesteel.targets.cpu.gemm import online_softmax as softmax
from firesteel.targets.cpu.gemm.emitter import LONG_EPILOGUE, chunks, strips
from firesteel.targets.cpu.gemm.microkernel import MAX_MR, STRIP, STRIP_CAPACITY, BlockGemm, Microkernel
from firesteel.targets.cpu.gemm.online_softmax import RangeCheck, Scores, SoftmaxState, scale_and_fill
from firesteel.targets.cpu.gemm.packing import Panels, pack
from firesteel.targets.cpu.gemm.prefetch import Prefetcher
from firesteel.targets.cpu.gemm.primitives import Matrix, capped, is_one, round_up, static, unravel
from firesteel.targets.cpu.gemm.skinny import GEMV_MR, Gemv, clear, gemv_axpy
from firesteel.targets.cpu.kernel import KernelBuilder, KernelView
from firesteel.targets.cpu.vectorize.statements import Callback, Epilogue

KEY_BLOCK, QUERY_BLOCK = 256, 20 * STRIP
WORTH_PACKING = 4 * STRIP  # queries for which a thread packs the keys again
ONE_QUERY_SLOWDOWN = 4  # it waits for memory
SOFTMAX_COST = 16  # of one score, in multiply-adds
ATEN_KEY_BLOCK = 512  # ATen's causal kernel skips only whole blocks of keys, and weighs the rest of one by 0
SMALLEST_SCALE = 1e-3  # that the range check counts on

Operands = Sequence[KernelView | None]


def head_of(view: KernelView, item: IntValue, head: IntValue) -> Matrix:
    """One head's rows. An axis of size 1 broadcasts."""
    by_item, by_head, by_row = (0 if is_one(size) else stride for size, stride in zip(view.sizes[:3], view.strides))
    return Matrix(view.pointer + (item * by_item + head * by_head), by_row)


class Queries(NamedTuple):
    """A chunk of one head's queries."""

    item: IntValue
    head: IntValue
    top: IntValue
    rows: IntValue
    is_slow: Condition

    def of(self, view: KernelView) -> Matrix:
        return head_of(view, self.item, self.head)


class AttentionEmitter:
    def __init__(self, k: KernelBuilder, node: Attention, operands: Operands, callbacks: Sequence[Callback]) -> None:
        self.k, self.node, self.callbacks = k, node, callbacks
        self.query, self.key, self.value = filter(None, operands[:3])
        self.masks, self.seen = operands[3:6], operands[6]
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

    def apply(
        self,
        callback: Callback,
        blocks: Sequence[Matrix],
        out: Matrix,
        queries: Queries,
        first: IntValue,
        count: IntValue,
    ) -> None:
        """Run a callback over blocks that have its arguments for some queries, with `count` keys from `first` on."""
        k = self.k
        with k.loop(0, queries.rows) as row:

            def apply_to_vector(column: IntValue, mask: SSAValue | None, lanes: int = self.lanes) -> None:
                point = [queries.item, queries.head, queries.top + row, first + column]
                arguments = [k.load(block.row(row) + column, lanes) for block in blocks]
                k.store(out.row(row) + column, callback(point, arguments, mask))

            done: IntValue = 0
            if callback.cost >= LONG_EPILOGUE:
                done = count & -(2 * self.lanes)
                with k.loop(0, done, 2 * self.lanes) as column:
                    apply_to_vector(column, None, 2 * self.lanes)
            k.each_vector(count, count if self.node.causal else self.keys, self.lanes, apply_to_vector, done)

    def scores(self, dots: Matrix, queries: Queries, first: IntValue, columns: IntValue) -> Scores:
        """Describe the scores of some queries with `columns` keys from `first` on."""
        k, rows, is_slow = self.k, queries.rows, queries.is_slow
        mask, visible, keep = (each and queries.of(each).at(queries.top, first) for each in self.masks)
        lead = queries.top - first
        scale, fill = self.constant(1.0 if self.node.is_prescaled else self.node.scale), self.constant(self.node.fill)
        if not self.node.causal:
            seen = columns if may_be_ragged(self.keys, self.lanes) else None
            return Scores(dots, rows, columns, scale, mask, visible, fill, seen, 0, keep)
        if self.node.as_written and not self.node.adds_fill and self.node.fill == -math.inf:
            # It replaces the sum with the mask, which may be NaN there, as the logarithm of a distance is.
            return Scores(dots, rows, columns, scale, mask, visible, fill, lead + 1, 1, keep)
        with k.when(is_slow, rarely=True):  # the scores above the diagonal are then materialized, and seen
            scale_and_fill(k, dots, rows, columns, scale, lead + 1, fill, self.node.adds_fill)
        scale = k.select(k.value(is_slow), 1.0, scale)
        return Scores(dots, rows, columns, scale, mask, visible, fill, k.pick(is_slow, columns, lead + 1), 1, keep)

    @property
    def query_key_limit(self) -> float:
        """The magnitude up to which queries and keys give scores that count for nothing beside the fill."""
        scale = max(abs(self.node.scale) * (self.node.slope or 1), SMALLEST_SCALE)
        gap = MASKING_GAP / 2 if self.node.hides_by_adding else softmax.SAFE_MAGNITUDE**2
        return math.sqrt(min(-self.node.fill, gap) / (4 * self.width * scale))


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

    def panel_of(self, column: IntValue) -> IntValue:
        """The first column of the panel that has this one."""
        return column // self.registers.nr * self.registers.nr

    def part(self, step: IntValue, column: IntValue) -> PackedBlock:
        """What is left of it from a step on, and from the first column of a panel."""
        part = copy.copy(self)
        part.panels = self.panels.at(column // self.registers.nr, step)
        return part

    def multiply(
        self, left: Matrix, out: Matrix, rows: IntValue, columns: IntValue, depth: IntValue, add: Condition = False
    ) -> None:
        BlockGemm(left, self.panels, out, rows, columns, depth, add, self.prefetcher).emit(self.k, self.registers)


class _Keys(NamedTuple):
    first: IntValue
    length: IntValue
    keys: Matrix
    values: Matrix
    resumes: Condition  # the rows have a state already


class ForwardEmitter(AttentionEmitter):
    """A job is one head. Each block of its keys meets its queries strip by strip."""

    def __init__(
        self,
        k: KernelBuilder,
        node: Attention,
        operands: Operands,
        callbacks: Sequence[Callback],
        epilogue: Epilogue,
        logsumexp: KernelView,
    ) -> None:
        super().__init__(k, node, operands, callbacks)
        self.epilogue, self.logsumexp = epilogue, logsumexp
        self.count_work(self.width + self.value_width, ONE_QUERY_SLOWDOWN if is_one(self.queries) else 1)
        nr = self.microkernel.blocking(k.machine, self.queries, None).nr  # only the last block may end in a narrow tile
        self.key_block = round_up(capped(self.keys, KEY_BLOCK // nr * nr), self.lanes)
        query_block = capped(self.queries, QUERY_BLOCK)
        self.dots = self.scratch(STRIP_CAPACITY, self.key_block + self.lanes)
        self.totals = self.scratch(query_block, self.value_width)
        maxima, self.factors = (k.private(self.dtype, query_block + self.lanes) for _ in range(2))
        self.state = SoftmaxState(maxima, self.scratch(query_block + self.lanes, self.lanes), self.totals)
        columns = None if node.causal or self.seen else self.keys
        self.packed_keys = PackedBlock(self, self.queries, columns, self.width, self.key_block)
        self.packed_values = PackedBlock(self, self.queries, self.value_width, self.key_block, self.value_width)
        self.is_gemv = self.queries <= GEMV_MR  # so few queries read keys and values in place

    def emit(self) -> None:
        k = self.k
        self._checked_job, self._job_failed = k.variable(-1), k.variable(False)
        with chunks(k, self.batch * self.heads, self.queries, STRIP, QUERY_BLOCK, WORTH_PACKING) as (job, top, rows, _):
            item, head, key_head = self._locate(job)
            queries = Queries(item, head, top, rows, self.node.causal or self.node.as_written or bool(self.seen))
            if queries.is_slow and self.is_gemv is not True:  # GEMV gains less from a shortcut than the check costs
                queries = queries._replace(is_slow=self._is_out_of_range(job, queries) | self.is_gemv)
            if self.seen:
                softmax.reset(k, self.state, rows, self.value_width)
            seen = self.keys
            if self.node.causal:
                seen = k.pick(queries.is_slow, self._keys_eager_reads(top + rows), k.min(top + rows, self.keys))
            with k.loop(0, k.max(seen, 1), self.key_block, runs=True) as first:
                length = k.min(seen - first, self.key_block)
                keys, values = (head_of(each, item, key_head).at(first) for each in (self.key, self.value))
                block = _Keys(first, length, keys, values, bool(self.seen) or first > 0)

                def pack_block() -> None:
                    self._prefetch_after(job, queries, block, is_last=first + self.key_block >= seen)
                    self.packed_keys.pack(keys.transposed, self.width, length)
                    self.packed_values.pack(values, length, self.value_width)

                by_gemm = partial(
                    self._attend_to_seen if self.seen else self._attend_to_all, queries, block, pack_block
                )
                k.either(self.is_gemv, lambda: self._attend_by_gemv(queries, block), by_gemm)
            self._finish(queries)

    def _locate(self, job: IntValue) -> tuple[IntValue, IntValue, IntValue]:
        """A job's item of the batch, query head and key head."""
        item, head = unravel(job, [self.batch, self.heads])
        return item, head, head // (self.heads // self.key.sizes[1])

    def _is_out_of_range(self, job: IntValue, queries: Queries) -> SSAValue:
        """A thread checks a job's keys and values once, for all the chunks that it takes in a row."""
        k, node = self.k, self.node
        checks_scores = node.hides_by_adding or (node.causal and (node.adds_fill or node.fill != -math.inf))
        with k.when(self._checked_job.value.ne(job)):
            check, keys = RangeCheck(k, self.dtype), k.pick(self.is_gemv, 0, self.keys)
            item, _, key_head = self._locate(job)
            check.scan(head_of(self.value, item, key_head), keys, self.value_width)
            if checks_scores:
                check.scan(head_of(self.key, item, key_head), keys, self.width, self.query_key_limit)
            self._checked_job.value, self._job_failed.value = k.value(job), check.failed
        if not checks_scores:
            return self._job_failed.value
        check = RangeCheck(k, self.dtype)
        check.scan(queries.of(self.query).at(queries.top), queries.rows, self.width, self.query_key_limit)
        return self._job_failed.value | check.failed

    def _keys_eager_reads(self, queries: IntValue) -> IntValue:
        """The number of keys whose values eager reads for the first so many queries."""
        skips_blocks = self.node.causal and not self.node.as_written
        return self.k.min(round_up(queries, ATEN_KEY_BLOCK), self.keys) if skips_blocks else self.keys

    def _attend_by_gemv(self, queries: Queries, block: _Keys) -> None:
        rows = self.queries if isinstance(self.queries, int) else queries.rows
        gemv = Gemv(queries.of(self.query), block.keys.transposed, self.dots, rows, block.length, self.width)
        gemv.emit(self.k, self.microkernel)
        self._softmax(queries, block, 0, rows, 0, block.length)
        self._add_values_exactly(queries, block, 0, rows)

    def _attend_to_all(self, queries: Queries, block: _Keys, pack_block: Callable[[], None]) -> None:
        pack_block()
        with strips(self.k, queries.rows) as (row, rows):
            self._attend_by_gemm(queries, block, row, rows, 0, self._up_to_diagonal(queries, block, row + rows))

    def _attend_to_seen(self, queries: Queries, block: _Keys, pack_block: Callable[[], None]) -> None:
        """A strip meets the keys from the first that it sees to the last. A block that none sees is not packed."""
        assert self.seen is not None
        k, is_packed, bounds = self.k, self.k.variable(False), self.k.stack(torch.int64, 2)
        with strips(k, queries.rows) as (row, rows):
            flags = queries.of(self.seen).at((queries.top + row) // STRIP, block.first)
            _find_seen(k, bounds, flags, rows > STRIP, block.length, lanes=self.lanes)
            start = k.pick(queries.is_slow, 0, k.load(bounds))
            stop = k.pick(queries.is_slow, block.length, k.load(bounds + 1))
            stop = k.min(stop, self._up_to_diagonal(queries, block, row + rows))
            with k.when(start < stop):
                with k.when(~is_packed.value):
                    pack_block()
                    is_packed.value = k.value(True)
                self._attend_by_gemm(queries, block, row, rows, start, stop)

    def _up_to_diagonal(self, queries: Queries, block: _Keys, rows: IntValue) -> IntValue:
        """The number of a block's keys that the first rows of a chunk must meet."""
        if not self.node.causal:
            return block.length
        k = self.k
        return k.pick(queries.is_slow, block.length, k.max(k.min(queries.top + rows - block.first, block.length), 0))

    def _attend_by_gemm(
        self, queries: Queries, block: _Keys, row: IntValue, rows: IntValue, start: IntValue, stop: IntValue
    ) -> None:
        """Run a strip past the keys of a block from `start`, which is a whole number of vectors, to `stop`."""
        left = self.packed_keys.panel_of(start)
        strip = queries.of(self.query).at(queries.top + row)
        self.packed_keys.part(0, left).multiply(strip, self.dots.at(0, left), rows, stop - left, self.width)
        self._softmax(queries, block, row, rows, start, stop)

        def add_values() -> None:
            values, weights, totals = self.packed_values.part(start, 0), self.dots.at(0, start), self.totals.at(row)
            values.multiply(weights, totals, rows, self.value_width, stop - start, block.resumes)

        self.k.either(queries.is_slow, lambda: self._add_values_exactly(queries, block, row, rows), add_values)

    def _softmax(
        self, queries: Queries, block: _Keys, row: IntValue, rows: IntValue, start: IntValue, stop: IntValue
    ) -> None:
        strip, dots = queries._replace(top=queries.top + row, rows=rows), self.dots.at(0, start)
        for callback in self.callbacks:
            self.apply(callback, [dots], dots, strip, block.first + start, stop - start)
        scores, state = self.scores(dots, strip, block.first + start, stop - start), self.state.at(row)
        softmax.online_softmax(self.k, scores, state, self.value_width, block.resumes, in_parts=self.node.in_parts)

    def _add_values_exactly(self, queries: Queries, block: _Keys, row: IntValue, rows: IntValue) -> None:
        """Read the values in place, and just those that eager reads."""
        k = self.k
        if self.node.as_written:  # weights that add up to 1 at most, as eager's do, cannot overflow the totals
            share = 1.0 / k.value(self.keys).to(self.dtype)
            scale_and_fill(k, self.dots, rows, block.length, share, block.length, self.constant(0.0), False)
        k.either(block.resumes, lambda: None, lambda: clear(k, self.totals.at(row), rows, self.value_width))
        with k.loop(0, rows, GEMV_MR) as at:
            depth = k.max(k.min(self._keys_eager_reads(queries.top + row + at + 1) - block.first, block.length), 0)
            height = k.min(rows - at, GEMV_MR)
            gemv = Gemv(self.dots.at(at), block.values, self.totals.at(row + at), height, self.value_width, depth)
            gemv_axpy(k, gemv, ragged=may_be_ragged(self.value_width, self.lanes))

    def _prefetch_after(self, job: IntValue, queries: Queries, block: _Keys, is_last: Condition) -> None:
        """A head is a little of each of many rows, which the hardware prefetcher does not foresee."""
        k, width = self.k, self.width
        item, head, key_head = self._locate(k.select(is_last, k.min(job + 1, self.batch * self.heads - 1), job))
        first = k.select(is_last, 0, block.first + self.key_block)
        length = k.min(self.keys - first, self.key_block)
        with_keys, with_values = self.packed_keys.prefetcher, self.packed_values.prefetcher
        with_keys.urgent.rows(head_of(self.key, item, key_head).at(first), length, width, width)
        with_keys.rows(head_of(self.query, item, head), k.select(is_last, queries.rows, 0), width, width)
        with_values.rows(head_of(self.value, item, key_head).at(first), length, self.value_width, block.length)

    def _finish(self, queries: Queries) -> None:
        """Divide the totals by the sums of the weights, and run the epilogue."""
        k, (item, head, top, rows, is_slow) = self.k, queries
        node, logsumexp = self.node, queries.of(self.logsumexp).at(top)
        softmax.normalize(k, self.state, logsumexp, rows, self.factors, is_safe=node.is_safe, in_parts=node.in_parts)
        shares = k.value(k.pick(is_slow, self.keys, 1) if node.as_written else 1).to(self.dtype) * node.gain
        with k.loop(0, rows, runs=True) as row:
            factor = k.load(self.factors + row) * shares

            def finish_vector(column: IntValue, mask: SSAValue | None) -> None:
                point = [item, head, top + row, column]
                self.epilogue.emit(point, k.load(self.totals.row(row) + column, self.lanes) * factor, mask)

            k.each_vector(self.value_width, self.value_width, self.lanes, finish_vector)


@outlined
def _find_seen(
    b: IRBuilder, bounds: PointerValue, flags: Matrix, has_two_rows: SSAValue, columns: IntValue, *, lanes: int
) -> None:
    """Store the start and the stop of the vectors that have a flag set. With none, the start is not below the stop."""
    start, stop = b.variable(columns), b.variable(0)
    rows = flags.start, flags.row(b.select(has_two_rows, 1, 0))
    with b.loop(0, columns, lanes) as column:
        one, other = (b.load(row + column, lanes, b.first(columns - column, lanes)) for row in rows)
        is_seen = b.any(one | other)
        start.value = b.min(start.value, b.select(is_seen, column, columns))
        stop.value = b.select(is_seen, column + lanes, stop.value)
    b.store(bounds, start.value)
    b.store(bounds + 1, b.min(stop.value, columns))
