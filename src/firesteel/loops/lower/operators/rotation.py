"""Lowers the Hadamard rotation, and the quantizing of rotated rows. What makes a row is fused into the same kernel."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from firesteel.loops.ir.axes import Indices, axes_of, dense
from firesteel.loops.lower import layout
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.rules import lowers, require
from firesteel.loops.lower.stages import Computed, Lazy, Stage, StageWrite, reads_in
from firesteel.loops.lower.term_math import fma
from firesteel.loops.lower.terms import HadamardTerm, ReduceTerm, Term, apply
from firesteel.runtime.ops.quantized import LARGEST_CODE, LEAST_MAGNITUDE, hadamard, quantize_rows

ROUNDER = 1.5 * 2**23  # added to a small float32, it leaves the nearest even integer in the low bits


def _rotated(cx: Context, x: Lazy, point: Indices, block: int) -> Term:
    require(1 < block <= cx.target.hadamard_block, "this device has no kernel for such a rotation")
    return HadamardTerm(block, x.at(point))


@lowers(hadamard, any_sizes=True)
def rotate(cx: Context, x: Lazy, *, block: int) -> Lazy:
    point = axes_of(x.sizes)
    value = _rotated(cx, x, point, block)
    stage = Computed(x.sizes, x.dtype, dense(x.sizes))
    return cx.assemble(stage, None, lambda out: [StageWrite(x.sizes, out.place(point), value, (x.rank - 1,))])


@lowers(quantize_rows, any_sizes=True)
def rotate_and_quantize(cx: Context, x: Lazy, *, block: int) -> Sequence[Lazy]:
    require(len(cx.node.users) > 1, "one of its results is not used")
    point, length = axes_of(x.sizes), x.sizes[-1:]
    _keep_blocks_together(cx, x, block)
    # As integers, magnitudes are ordered alike and NaN is the largest, which takes one instruction in place of three.
    magnitude = _bits_as(_rotated(cx, x, (*point[:-1], *axes_of(length, "r")), block), torch.int32) & 0x7FFFFFFF
    largest = apply("max", _bits_as(ReduceTerm("max", magnitude, length), torch.float32), LEAST_MAGNITUDE)
    scale = largest / LARGEST_CODE + largest * 0
    code = _bits_as(fma(_rotated(cx, x, point, block), 1 / scale, ROUNDER), torch.int32).to(torch.int8)

    rows = (*x.sizes[:-1], 1)
    scales = Lazy.of(Stage(rows, torch.float32, dense(rows)))
    also = ((scales.place(axes_of(rows)), scale),)
    write = lambda out: [StageWrite(x.sizes, out.place(point), code, (x.rank - 1,), also=also)]
    codes = cx.assemble(Computed(x.sizes, torch.int8, dense(x.sizes)), None, write)
    codes.stage.innermost = x.rank - 1
    cx.add(scales.stage)
    return codes, scales


def _keep_blocks_together(cx: Context, x: Lazy, block: int) -> None:
    """Have attention write whole rows, if its heads are narrower than a block. One would else be gathered."""
    body = x.stage.body if x.whole and isinstance(x.stage, Computed) else None
    for read in [] if body is None else reads_in(body):
        source = Lazy(read.stage, x.sizes, read.coordinates)
        if not read.args and not read.mask and (heads := source.merged(x.rank - 1)) and heads[1] % block != 0:
            layout.pin(source, lambda view: view.strides[-1] == 1, dense(x.sizes), cx.hint)


def _bits_as(value: Term, dtype: torch.dtype) -> Term:
    return Term("bitcast", dtype, (value,))
