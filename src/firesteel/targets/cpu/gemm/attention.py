"""Fused attention: two products round an online softmax, so that no more than a strip of scores ever exists."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, SSAValue
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.contraction import Attention, AttentionGradients
from firesteel.targets.cpu.gemm import gemv
from firesteel.targets.cpu.gemm.microkernel import STRIP, TALLEST, Panels, multiply, tiling_for
from firesteel.targets.cpu.gemm.outlining import Matrix, capped, is_one, may_be_ragged, pick, round_up, routine
from firesteel.targets.cpu.gemm.pack import pack
from firesteel.targets.cpu.gemm.prefetch import Ahead
from firesteel.targets.cpu.gemm.softmax import Running, Scores, normalise, online_softmax, softmax_gradient
from firesteel.targets.cpu.gemm.tameness import ATEN_KEY_BLOCK, Scan, limit_of_factors, scale_and_fill
from firesteel.targets.cpu.gemm.work import STRIP_ROOM, each_vector, runs, strips, unravel
from firesteel.targets.cpu.kernel import KernelBuilder, Strided

if TYPE_CHECKING:
    from firesteel.targets.cpu.vectorize.statements import Epilogue

KEY_BLOCK, QUERY_BLOCK = 256, 20 * STRIP
GRADIENT_KEY_BLOCK, GRADIENT_QUERY_BLOCK = 128, 6 * STRIP
FEW_QUERIES = 4  # so few read keys and values where they lie
SOFTMAX_COST = 16  # of one score, in multiply-adds


class Factor:
    """The right operand of a product, packed in scratch. The sizes are those of the whole, the limits of a block."""

    def __init__(
        self, k: KernelBuilder, dtype: torch.dtype, rows: IntValue, columns: IntValue, limits: tuple[int, int]
    ):
        self.k, self.tiling = k, tiling_for(k.machine, dtype, rows, columns)
        self.ahead = Ahead.idle(k)
        depth, width = limits[0], self.tiling.width
        self.panels = Panels(k.private(dtype, depth * round_up(limits[1], width)), width, depth * width)

    def pack(self, block: Matrix, depth: IntValue, columns: IntValue) -> None:
        pack(self.k, block, self.panels, depth, columns, self.tiling.width)

    def multiply(
        self,
        left: Matrix,
        out: Matrix,
        rows: IntValue,
        columns: IntValue,
        depth: IntValue,
        accumulate: SSAValue | bool = False,
    ) -> None:
        multiply(self.k, left, self.panels, out, rows, columns, depth, accumulate, self.ahead, self.tiling)


def emit_attention(
    k: KernelBuilder, node: Attention, operands: Sequence[Strided], epilogue: Epilogue, logsumexp: Strided
) -> None:
    query, key, value, *masks = operands
    dtype, lanes = query.pointer.dtype, k.machine.lanes(query.pointer.dtype)
    (batch, heads, queries, _), keys, (width, value_width) = query.sizes, key.sizes[2], _widths(key, value)
    k.work = _pairs(query, key) * (width + value_width + SOFTMAX_COST) * (4 if is_one(queries) else 1)
    k.flops = _pairs(query, key) * (width + value_width) * (1 if node.causal else 2)

    tile = tiling_for(k.machine, dtype, queries, None).width  # only the last block of keys may end in a narrower one
    key_block, query_block = round_up(capped(keys, KEY_BLOCK // tile * tile), lanes), capped(queries, QUERY_BLOCK)
    products = _scratch(k, dtype, STRIP_ROOM, key_block + lanes)
    totals = _scratch(k, dtype, query_block, value_width)
    peaks, factors = (k.private(dtype, query_block + lanes) for _ in range(2))
    running = Running(peaks, _scratch(k, dtype, query_block + lanes, lanes), totals)
    packed_keys = Factor(k, dtype, queries, keys if not node.causal else k.value(keys), (width, key_block))
    packed_values = Factor(k, dtype, queries, value_width, (key_block, value_width))
    few = queries <= FEW_QUERIES

    with runs(k, batch * heads, queries, STRIP, QUERY_BLOCK, 4 * STRIP) as (job, top, rows, _):
        item, head = unravel(job, [batch, heads])
        shared = head // (heads // key.sizes[1])
        careful: SSAValue | bool = node.causal or node.as_written
        if careful and few is not True:  # a few queries gain less from a shortcut than its scan costs
            scan, scanned = Scan(k, dtype), pick(k, few, 0, keys)
            scan.look_at(_head(value, item, shared), scanned, value_width)
            if node.causal and (node.adds_fill or node.fill != -math.inf):
                scan.look_at(_head(query, item, head).at(top), rows, width, limit_of_factors(node, width))
                scan.look_at(_head(key, item, shared), scanned, width, limit_of_factors(node, width))
            careful = scan.found | few
        seen = keys
        if node.causal:
            seen = pick(k, careful, _reach(k, node, top + rows, keys), k.min(top + rows, keys))
        with k.loop(0, k.max(seen, 1), key_block, runs=True) as first:
            count = k.min(seen - first, key_block)
            these_keys, these_values = (_head(each, item, shared).at(first) for each in (key, value))

            def softmax(row: IntValue, height: IntValue, columns: IntValue) -> None:
                parts = [each and _head(each, item, head).at(top + row, first) for each in masks]
                scores = _scores(k, node, products, height, columns, parts, top + row - first, keys, careful)
                online_softmax(k, scores, running.at(row), value_width, first > 0)

            def mix_with_care(row: IntValue, height: IntValue) -> None:
                """Reads the values where they lie, and just those that eager reads."""
                if node.as_written:
                    share = 1.0 / k.value(keys).to(dtype)
                    scale_and_fill(k, products, height, count, share, count, k.value(0.0, dtype), False)
                k.either(first > 0, lambda: None, lambda: gemv.clear(k, totals.at(row), height, value_width))
                with k.loop(0, height, FEW_QUERIES) as at:
                    depth = k.max(k.min(_reach(k, node, top + row + at + 1, keys) - first, count), 0)
                    sizes, ragged = (
                        (k.min(height - at, FEW_QUERIES), value_width, depth),
                        may_be_ragged(value_width, lanes),
                    )
                    gemv.add_rows(k, products.at(at), these_values, totals.at(row + at), *sizes, ragged=ragged)

            def in_place() -> None:
                height = queries if isinstance(queries, int) else rows
                gemv.stream(k, _head(query, item, head), these_keys.transposed, products, height, count, width)
                softmax(0, height, count)
                mix_with_care(0, height)

            def ask_for_next() -> None:
                """A head is a little of each of many rows, which the hardware does not foresee."""
                is_last = first + key_block >= seen
                item, head = unravel(k.select(is_last, k.min(job + 1, batch * heads - 1), job), [batch, heads])
                shared, start = head // (heads // key.sizes[1]), k.select(is_last, 0, first + key_block)
                wanted = k.min(keys - start, key_block)
                packed_keys.ahead.urgent.rows(_head(key, item, shared).at(start), wanted, width, width)
                packed_keys.ahead.rows(_head(query, item, head), k.select(is_last, rows, 0), width, width)
                packed_values.ahead.rows(_head(value, item, shared).at(start), wanted, value_width, count)

            def packed() -> None:
                ask_for_next()
                packed_keys.pack(these_keys.transposed, width, count)
                packed_values.pack(these_values, count, value_width)
                with strips(k, rows) as (row, height):
                    columns = count
                    if node.causal:
                        columns = pick(k, careful, count, k.max(k.min(top + row + height - first, count), 0))
                    packed_keys.multiply(_head(query, item, head).at(top + row), products, height, columns, width)
                    softmax(row, height, columns)
                    sizes = height, value_width, columns
                    mix = lambda: packed_values.multiply(products, totals.at(row), *sizes, first > 0)
                    k.either(careful, lambda: mix_with_care(row, height), mix)

            k.either(few, in_place, packed)

        normalise(k, running, _head(logsumexp, item, head).at(top), rows, factors, is_safe=node.is_safe)
        shares = k.value(pick(k, careful, keys, 1) if node.as_written else 1).to(dtype)
        with k.loop(0, rows, runs=True) as row:
            factor = k.load(factors + row) * shares

            def finish(column: IntValue, edge: SSAValue | None) -> None:
                epilogue.emit([item, head, top + row, column], k.load(totals.row(row) + column, lanes) * factor, edge)

            each_vector(k, value_width, value_width, lanes, finish)


def emit_attention_gradients(
    k: KernelBuilder, node: AttentionGradients, operands: Sequence[Strided], results: Sequence[Strided]
) -> None:
    """A job is a run of query heads against every n-th block of their keys. No other adds to what it writes."""
    query, key, value, *masks, gradient, logsumexp, overlap = operands
    dtype, lanes, causal = query.pointer.dtype, k.machine.lanes(query.pointer.dtype), node.forward.causal
    (batch, _, keys, _), queries, (width, value_width) = key.sizes, query.sizes[2], _widths(key, value)
    jobs = [batch, results[1].sizes[1], node.parts]
    k.work = _pairs(query, key) * (3 * width + 2 * value_width + SOFTMAX_COST)
    k.flops = _pairs(query, key) * (3 * width + 2 * value_width) * (1 if causal else 2)

    narrow = max(4 * lanes, 32)  # little of such a block lies above the diagonal
    key_block = round_up(capped(keys, narrow if causal else GRADIENT_KEY_BLOCK), lanes)
    query_block = capped(queries, GRADIENT_QUERY_BLOCK)
    weights, slopes = (_scratch(k, dtype, query_block, key_block + lanes) for _ in range(2))
    query_sums = _scratch(k, dtype, query_block, width)
    key_sums, value_sums = (_scratch(k, dtype, key_block, each) for each in (width, value_width))
    # Rows come in counts that differ from block to block. Tiles of one height cover them, and compile sooner.
    keys_across, values_across = (Factor(k, dtype, STRIP, keys, (each, key_block)) for each in (width, value_width))
    keys_down = Factor(k, dtype, STRIP, width, (key_block, width))
    queries_down, gradients_down = (Factor(k, dtype, STRIP, each, (query_block, each)) for each in (width, value_width))

    (start, stop), group = k.share(jobs[0] * jobs[1] * jobs[2]), query.sizes[1] // jobs[1]
    with k.loop(start, stop) as job, ExitStack() as blocks:
        item, run, part = unravel(job, jobs)
        own_sums = lambda head: _head(results[0], item, head * node.parts + part)
        if node.parts > 1:
            with k.loop(run * group, (run + 1) * group) as head:
                gemv.clear(k, query_sums, 1, width)
                _write(k, query_sums._replace(down=0), own_sums(head), queries, width, False)
        careful = causal and _is_wild(k, node, operands, item, run, group)
        first = blocks.enter_context(k.loop(part * key_block, k.max(keys, 1), node.parts * key_block))
        count, shared = k.min(keys - first, key_block), run // node.shares
        these_keys, these_values = (_head(each, item, shared).at(first) for each in (key, value))
        keys_across.pack(these_keys.transposed, width, count)
        values_across.pack(these_values.transposed, value_width, count)
        keys_down.pack(these_keys, count, width)
        gemv.clear(k, key_sums, count, width)
        gemv.clear(k, value_sums, count, value_width)
        next_item, next_run, _ = unravel(k.min(job + 1, stop - 1), jobs)
        next_shared = next_run // node.shares
        keys_across.ahead.rows(_head(key, next_item, next_shared).at(first), count, width, width)
        values_across.ahead.rows(_head(value, next_item, next_shared).at(first), count, value_width, value_width)
        earliest = 0 if node.forward.as_written else first // ATEN_KEY_BLOCK * ATEN_KEY_BLOCK
        with (
            k.loop(0, group) as member,
            k.loop(pick(k, careful, earliest, first) if causal else 0, queries, query_block) as top,
        ):
            head, rows = run * group + member, k.min(queries - top, query_block)
            here = lambda view: _head(view, item, head).at(top)
            wanted = k.select(k.value(first).eq(0), rows, 0)
            for factor, view, columns in ((keys_across, query, width), (values_across, gradient, value_width)):
                following = _head(view, next_item, next_run * group + member).at(top)
                factor.ahead.urgent.rows(following, wanted, columns, columns)
            keys_across.multiply(here(query), weights, rows, count, width)
            values_across.multiply(here(gradient), slopes, rows, count, value_width)
            parts = [each and here(each).at(0, first) for each in masks]
            scores = _scores(k, node.forward, weights, rows, count, parts, top - first, keys, careful)
            softmax_gradient(k, scores, slopes, here(logsumexp), here(overlap), k.value(node.forward.scale, dtype))
            if causal and not node.forward.adds_fill:
                with k.when(careful):  # a fill stops the gradient, and ATen's kernel fills the weights instead
                    one, zero, filled = (
                        k.value(1.0, dtype),
                        k.value(0.0, dtype),
                        slopes if node.forward.as_written else weights,
                    )
                    scale_and_fill(k, filled, rows, count, one, top - first + 1, zero, False)
            keys_down.multiply(slopes, query_sums, rows, width, count)
            _write(k, query_sums, own_sums(head).at(top), rows, width, node.parts > 1 or first > 0)
            queries_down.pack(here(query), rows, width)
            queries_down.multiply(slopes.transposed, key_sums, count, width, rows, True)
            gradients_down.pack(here(gradient), rows, value_width)
            gradients_down.multiply(weights.transposed, value_sums, count, value_width, rows, True)
        _write(k, key_sums, _head(results[1], item, run).at(first), count, width, False)
        _write(k, value_sums, _head(results[2], item, run).at(first), count, value_width, False)


def _is_wild(
    k: IRBuilder, node: AttentionGradients, operands: Sequence[Strided], item: IntValue, run: IntValue, group: IntValue
) -> SSAValue:
    """Whether anything that a run of query heads reads is not tame."""
    query, key, value, *_, gradient, logsumexp, _ = operands
    (width, value_width), scan = _widths(key, value), Scan(k, query.pointer.dtype)
    limit, queries, keys = limit_of_factors(node.forward, width), query.sizes[2], key.sizes[2]
    scan.look_at(_head(key, item, run // node.shares), keys, width, limit)
    scan.look_at(_head(value, item, run // node.shares), keys, value_width)
    with k.loop(run * group, (run + 1) * group) as head:
        scan.look_at(_head(query, item, head), queries, width, limit)
        scan.look_at(_head(gradient, item, head), queries, value_width)
        scan.look_at(_head(logsumexp, item, head), queries, 1)
    return scan.found


def _reach(k: IRBuilder, node: Attention, queries: IntValue, keys: IntValue) -> IntValue:
    """How many values eager reads for the first so many queries."""
    return k.min(round_up(queries, ATEN_KEY_BLOCK), keys) if node.causal and not node.as_written else keys


@routine
def _write(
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


def _scores(
    k: IRBuilder,
    node: Attention,
    products: Matrix,
    rows: IntValue,
    columns: IntValue,
    masks: Sequence[Matrix | None],
    lead: IntValue,
    keys: IntValue,
    careful: SSAValue | bool,
) -> Scores:
    """For a block whose first query lies `lead` places after its first key."""
    dtype, (mask, visible) = products.start.dtype, masks
    scale, fill = k.value(node.scale, dtype), k.value(node.fill, dtype)
    if not node.causal:
        seen = columns if may_be_ragged(keys, k.machine.lanes(dtype)) else None
        return Scores(products, rows, columns, scale, mask, visible, fill, seen, 0)
    with k.when(careful, rarely=True):  # the scores above the diagonal are then spelled out, and seen
        scale_and_fill(k, products, rows, columns, scale, lead + 1, fill, node.adds_fill)
    scale = k.select(k.value(careful), 1.0, scale)
    return Scores(products, rows, columns, scale, mask, visible, fill, pick(k, careful, columns, lead + 1), 1)


def _head(view: Strided, item: IntValue, head: IntValue) -> Matrix:
    """One head's rows. An axis of size 1 broadcasts."""
    by_item, by_head, by_row = (0 if is_one(size) else stride for size, stride in zip(view.sizes[:3], view.strides))
    return Matrix(view.pointer + (item * by_item + head * by_head), by_row)


def _widths(key: Strided, value: Strided) -> tuple[int, int]:
    width, value_width = key.sizes[3], value.sizes[3]
    assert isinstance(width, int) and isinstance(value_width, int), "lowering admits only static widths"
    return width, value_width


def _pairs(query: Strided, key: Strided) -> ix.Index:
    return ix.product(query.symbolic_sizes[:3]) * key.symbolic_sizes[2]


def _scratch(k: KernelBuilder, dtype: torch.dtype, rows: int, columns: int) -> Matrix:
    """With room for the tiles that overhang it."""
    columns = round_up(columns, k.machine.lanes(dtype))
    return Matrix(k.private(dtype, (rows + TALLEST) * columns), columns)
