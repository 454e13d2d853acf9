"""Depthwise convolution, and groups of a few channels. Both operands are vectors over the channels."""

from __future__ import annotations

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.outlining import fixed, outlined
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.targets.cpu.gemm.blocking import MAX_NC, points
from firesteel.targets.cpu.gemm.emitter import GemmEmitter
from firesteel.targets.cpu.gemm.microkernel import MAX_MR
from firesteel.targets.cpu.gemm.primitives import Matrix, balanced, capped, each_vector, may_be_ragged, round_up, static
from firesteel.targets.cpu.gemm.work_sharing import chunks

MAX_UNROLLED_TAPS = 7  # along a line
RELATIVE_COST = 4  # of a multiply-add, against one in the microkernel


def emit(g: GemmEmitter) -> None:
    """Take a few neighbouring pixels of a line at once, since their windows share most of what they load."""
    k = g.k
    *lines, line = g.axes.rows
    group, *taps, along = g.axes.sums
    group_size = static(group.extent)
    if group_size == 1:
        k.work *= RELATIVE_COST
    if static(along.extent) > MAX_UNROLLED_TAPS:
        taps, along = [*taps, along], along._replace(extent=1)
    lanes = max(g.lanes, group_size)
    length = k.index(line.extent)
    nc = round_up(capped(g.columns, MAX_NC), lanes)
    mr = balanced(length, MAX_MR) if isinstance(length, int) else MAX_MR - 1
    sums = g.scratch(mr, nc)
    tap_offsets = g.offset_table(taps, "left"), g.offset_table(taps, "right")
    pixel_stride, tap_stride = fixed(k.index(line.left)), fixed(k.index(along.left))
    ragged = may_be_ragged(g.columns, lanes)

    with chunks(k, k.index(points(lines)), length, mr, None, steal=length) as (job, start, count, _):
        image = g.left + g.offset(job, lines, "left")
        line_point = g.coordinates(job, lines)
        with k.loop(start, start + count, mr) as x, k.loop(0, g.columns, nc) as column:
            columns = k.min(g.columns - column, nc)
            first = k.max(k.min(x, length - mr), 0)  # the last tile overlaps the one before it
            weights = Matrix(g.right + column, fixed(k.index(along.right)), fixed(k.index(group.right)))

            def convolve(at: IntValue, pixels: int) -> None:
                windows = Matrix(image + (at * pixel_stride + column), pixel_stride, tap_stride)
                arguments = windows, weights, sums.at(at - first), *tap_offsets, static(points(taps)), columns
                _depthwise(k, *arguments, mr=pixels, along=static(along.extent), group_size=group_size, ragged=ragged)

            def one_by_one() -> None:
                with k.loop(0, length) as at:
                    convolve(at, 1)

            k.either(length >= mr, lambda: convolve(first, mr), one_by_one)
            with k.loop(x, k.min(x + mr, length)) as at:
                g.finish_row(0, sums.row(at - first), [*line_point, at], column, columns)


@outlined
def _depthwise(
    b: IRBuilder,
    image: Matrix,
    weights: Matrix,
    out: Matrix,
    image_offsets: PointerValue,
    weight_offsets: PointerValue,
    taps: IntValue,
    columns: IntValue,
    *,
    mr: int,
    along: int,
    group_size: int,
    ragged: bool,
) -> None:
    """`image` has a row for each pixel, and a column for each tap `along` the line. The offsets are the other taps'.

    `weights` has a row for each tap along the line, and a column for each channel of a group.
    """
    dtype = image.start.dtype
    lanes = max(b.machine.lanes(dtype), group_size)

    def convolve(column: IntValue, mask: SSAValue | None) -> None:
        totals = [b.variable(b.value(0, dtype, lanes)) for _ in range(mr)]
        with b.loop(0, taps, runs=True) as tap:
            line = image.start + (b.load(image_offsets + tap) + column)
            offset = b.load(weight_offsets + tap) + column
            for member in range(group_size):
                factors = [b.load(weights.at(x, member).start + offset, lanes, mask).to(dtype) for x in range(along)]
                picks = [lane - lane % group_size + member for lane in range(lanes)]
                for pixel, total in enumerate(totals):
                    for x, factor in enumerate(factors):  # LLVM merges the loads of one address
                        element = b.load(line + (pixel * image.row_stride + x * image.column_stride), lanes, mask)
                        element = b.shuffle(element, element, picks) if group_size > 1 else element
                        total.value = b.fma(element, factor, total.value)
        for pixel, total in enumerate(totals):
            b.store(out.row(pixel) + column, total.value)

    each_vector(b, columns, columns if ragged else lanes, lanes, convolve)
