"""Convolutions that never materialize the im2col matrix. A row of their GEMM is a pixel, and a column is a filter.

The direct convolution reads its windows through an indirection buffer. A filter's gradient has them as its right
operand, and gathers them a block at a time while it packs: implicit im2col.
"""

from __future__ import annotations

import functools
import itertools
import math

import torch

from firesteel.llvm.ir_builder import IRBuilder, outlined
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.targets.cpu.gemm import blocked
from firesteel.targets.cpu.gemm.blocked import CacheBlock, StridedOperand
from firesteel.targets.cpu.gemm.blocking import GemmPlan, merged
from firesteel.targets.cpu.gemm.emitter import GemmEmitter
from firesteel.targets.cpu.gemm.microkernel import STRIP_CAPACITY, Indirection
from firesteel.targets.cpu.gemm.packing import Panels, Recoding, pack, pack_transposed
from firesteel.targets.cpu.gemm.prefetch import Prefetcher
from firesteel.targets.cpu.gemm.primitives import Matrix, round_up, static

MAX_REORDERED_ROWS = 4096
MAX_MASKED_TAPS = 63  # the bits of an int64
MIN_SAVING = 0.03  # of the multiply-adds


def emit_direct(g: GemmEmitter) -> None:
    k, plan = g.k, g.plan
    tap_masks = None
    if order := _borders_first(plan):
        g.row_order, tap_masks = (k.table(each, torch.int64) for each in order)

    def indirect(top: IntValue, rows: IntValue, tap_stride: IntValue) -> Indirection:
        offsets = k.stack(torch.int64, STRIP_CAPACITY)
        with g.each_row(top, rows, plan.row_axes) as (row, point):
            k.store(offsets + row, k.value(sum(at * k.index(axis.left) for at, axis in zip(point, plan.row_axes))))
        masks = tap_masks and tap_masks + top
        return Indirection(offsets, g.offset_table(plan.tap_axes, "left"), plan.taps, tap_stride, masks)

    blocked.emit(g, FilterOperand if plan.tap_axes else StridedOperand, indirect)


class FilterOperand(StridedOperand):
    def pack(self, source: Matrix, panels: Panels, block: CacheBlock, tap_stride: IntValue) -> None:
        k, taps, layout = self.k, self.plan.taps, self.plan.registers.layout

        def at_once() -> None:
            columns, depth = source._replace(row_stride=1), block.depth * taps
            recode = Recoding(source.start.dtype, layout.dtype)
            pack_transposed(k, columns, panels, depth, block.columns, nr=layout.nr, recode=recode, taps=taps)

        def tap_by_tap() -> None:
            offsets = self.g.offset_table(self.plan.tap_axes, "right")
            with k.loop(0, taps) as tap:
                one_tap = source._replace(start=source.start + k.load(offsets + tap))
                pack(k, layout, one_tap, panels.skip(tap * tap_stride), block.depth, block.columns)

        run, *others = merged([axis._replace(left=0) for axis in (self.plan.k_axis, *self.plan.tap_axes)])
        is_one_run = not others and run.right == layout.kr == 1  # as in the usual filters
        k.either(is_one_run and block.depth * taps >= self.g.lanes, at_once, tap_by_tap)


def _borders_first(plan: GemmPlan) -> tuple[list[int], list[int]] | None:
    """Order the pixels so that tiles skip the taps on the padding, which on a 7x7 image are over a sixth of all.

    A tile's rows can be any pixels, so those along one border get tiles of their own. The result is the order, and
    for each pixel in it a bit for every tap that it needs. It is None if too little would be saved.
    """
    axes, mr = plan.axes, plan.registers.mr
    if not axes.inside or not isinstance(plan.rows, int) or plan.rows > MAX_REORDERED_ROWS:
        return None
    if plan.tap_axes != [tap for tap in axes.sums[1:] if tap.extent != 1] or plan.taps > MAX_MASKED_TAPS:
        return None
    image_masks = list(map(_tap_mask, itertools.product(*axes.inside)))
    masks = image_masks * (plan.rows // len(image_masks))
    unplaced: dict[int, list[int]] = {}
    for row, mask in enumerate(masks):
        unplaced.setdefault(mask, []).append(row)

    def served_by(mask: int) -> list[list[int]]:
        """Corners need fewer taps still, and fill up the tiles of their borders."""
        return [unplaced[mask], *(rows for each, rows in unplaced.items() if each != mask and not each & ~mask)]

    borders = sorted(unplaced.keys() - {(1 << plan.taps) - 1})
    order: list[int] = []
    saved = 0
    while borders:  # the longest first, and of those the one that has the fewest corners left
        mask = min(borders, key=lambda each: (-len(unplaced[each]), sum(map(len, served_by(each)))))
        borders.remove(mask)
        wanted = sum(map(len, served_by(mask))) // mr * mr
        saved += wanted * (plan.taps - mask.bit_count())
        for rows in served_by(mask):
            taken, rows[:] = rows[:wanted], rows[wanted:]
            order += taken
            wanted -= len(taken)
    order += sorted(itertools.chain(*unplaced.values()))
    return (order, [masks[row] for row in order]) if saved >= MIN_SAVING * plan.rows * plan.taps else None


@functools.cache
def _tap_mask(inside: tuple[tuple[bool, ...], ...]) -> int:
    """Combine the taps that a window needs along each axis."""
    return sum(all(along) << tap for tap, along in enumerate(itertools.product(*inside)))


class Im2colOperand(StridedOperand):
    """The windows of an image, with a row for each pixel."""

    def panels(self, block: CacheBlock, tap_stride: IntValue) -> Panels:
        g, k, nr = self.g, self.k, self.plan.registers.nr
        assert g.axes.im2col is not None
        pixels, window = map(merged, g.axes.im2col)
        piece = math.gcd(static(window[-1].extent), g.lanes) if window[-1].right == 1 else 1
        row_offsets = k.private(torch.int64, self.plan.blocks.largest.kc)
        piece_offsets = k.private(torch.int64, self.plan.blocks.largest.nc // piece)
        with k.loop(0, block.depth) as row:
            k.store(row_offsets + row, k.value(g.offset(block.first + row, pixels, "right")))
        with k.loop(0, round_up(block.columns, nr), piece) as each:
            column = k.min(block.column + each, g.columns - piece)
            k.store(piece_offsets + each // piece, k.value(g.offset(column, window, "right")))
        panels, image = self.allocate(block.depth), self.matrix.start
        _pack_windows(k, image, row_offsets, piece_offsets, panels, block.depth, block.columns, nr=nr, piece=piece)
        return panels

    def prefetch_after(self, block: CacheBlock, prefetcher: Prefetcher, tiles: IntValue, goes_on: SSAValue) -> None:
        """Windows overlap, so most of the next block has just been read."""


@outlined
def _pack_windows(
    b: IRBuilder,
    image: PointerValue,
    row_offsets: PointerValue,
    piece_offsets: PointerValue,
    panels: Panels,
    depth: IntValue,
    columns: IntValue,
    *,
    nr: int,
    piece: int,
) -> None:
    """Pack a matrix whose rows, and pieces of `piece` contiguous columns, lie at the offsets in two tables."""
    with b.loop(0, columns, nr) as column, b.loop(0, depth) as k:
        source = image + b.load(row_offsets + k)
        target = panels.column(column, nr) + k * panels.step_stride
        for each in range(nr // piece):
            offset = b.load(piece_offsets + (column // piece + each))
            b.store(target + each * piece, b.load(source + offset, piece))
