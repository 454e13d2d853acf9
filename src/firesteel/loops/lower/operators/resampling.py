"""Nearest, linear and cubic resizing, as a filter along each axis, with source positions computed as eager does."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from firesteel.loops.ir import HALVES
from firesteel.loops.ir.axes import Indices
from firesteel.loops.ir.index import Index, divide_exactly, maximum, minimum
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.filters import MAX_UNROLLED, Filter, band, filtered, transposed
from firesteel.loops.lower.operators.promotion import element
from firesteel.loops.lower.operators.reductions import reduce
from firesteel.loops.lower.rules import Reason, aten_ops, lowers, require, static
from firesteel.loops.lower.stages import Indirect, Lazy
from firesteel.loops.lower.term_math import clamp, floor, fma, larger, one_of, smaller
from firesteel.loops.lower.terms import Term, constant, from_index, where, widened

Weights = Callable[[Term], dict[int, Term]]

LONGEST = 1 << 23  # past so many outputs, eager's float32 positions are no longer exact
SHARP = 1 << 20  # among so many pixels, rounding moves no position by a whole one
AMBIGUOUS = "eager's choice of pixel depends on its kernel"


class Resizing(NamedTuple):
    """The filter along one axis, and how to make that of its gradient."""

    forward: Filter
    backward: Callable[[], Filter]


def _readers(width: float, size: Index, count: Index, factor: float | None, corners: bool) -> Index:
    """Bound how many outputs have their positions within any `width` of inputs."""
    inputs, outputs = (maximum(size - 1, 1), count - 1) if corners else (size, count + 1)
    if not (isinstance(size, int) and isinstance(count, int)):
        return math.ceil(width) * outputs // inputs + count // SHARP + 2
    density = (count - 1) / max(size - 1, 1) if corners else factor if factor and factor > 0 else count / size
    require(corners or count <= size * density + 0.5, "its scale factor does not fit its sizes")
    rounding = 0 if math.frexp(density)[0] == 0.5 and count <= SHARP else (count + 1) / SHARP
    return max(1, min(math.ceil(width * density + rounding), count))


def _step(size: Index, count: Index, factor: float | None, corners: bool, dtype: torch.dtype) -> Term:
    """The distance between two outputs, in inputs."""
    if corners:
        return constant(0, dtype) if count == 1 else element(size - 1, dtype) / larger(element(count - 1, dtype), 1)
    return constant(1 / factor, dtype) if factor and factor > 0 else element(size, dtype) / element(count, dtype)


def _nearest(shift: float, cx: Context, size: Index, count: Index, factor: float | None) -> Resizing:
    times = divide_exactly(count, size)
    if times in (1, 2, 4, 8, 16) and factor in (None, times):
        require(cx.hint(count) <= LONGEST, "its output is too long for exact float32 positions")
        cx.check(lambda: from_index(count) <= LONGEST)
        return Resizing(
            Filter(count, 1, lambda i, _: i // times), lambda: Filter(size, times, lambda j, n: j * times + n)
        )
    # Eager ignores the factor where the sizes stay or double, but only in some layouts.
    require(factor is None or not 1 <= factor < 3 or (isinstance(size, int) and times not in (1, 2)), AMBIGUOUS)
    require(cx.dtype != torch.float64, AMBIGUOUS)  # there the precision of the position depends on the layout too
    step = _step(size, count, factor, False, torch.float32)
    last = element(size - 1, torch.int64)
    if shift and cx.on_the_cpu and "backward" not in cx.origin.operator:
        inputs, outputs = static(size, count)
        require(_is_one_choice(inputs, outputs, factor), AMBIGUOUS)
    table = cx.map([count], lambda i: smaller(floor((element(i[0], step.dtype) + shift) * step).to(torch.int64), last))
    forward = Filter(count, 1, lambda i, _: Indirect(table.at([i]), size))
    return Resizing(forward, lambda: transposed(cx, forward, size, _readers(1, size, count, factor, False)))


def _is_one_choice(size: int, count: int, factor: float | None) -> bool:
    """Some of eager's kernels take a half off a position and add it again, which may round across a whole number."""
    options: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
    step = torch.tensor(1 / factor, **options) if factor else torch.tensor(size, **options) / count
    exact = (torch.arange(count, **options) + 0.5).double() * step.item()
    again = (exact - 0.5).float().double() + 0.5
    chosen = exact.float().floor()
    return count <= LONGEST and all(torch.equal(chosen, each.floor().float()) for each in (again, again.float()))


def _linear(t: Term) -> dict[int, Term]:
    return {0: 1 - t, 1: t}


def _cubic_kernel(a: float) -> tuple[Callable[[Term], Term], Callable[[Term], Term]]:
    """Keys' kernel at distances below 1, and from 1 to 2."""
    return (lambda d: ((a + 2) * d - (a + 3)) * d * d + 1), (lambda d: ((a * d - 5 * a) * d + 8 * a) * d - 4 * a)


def _cubic(t: Term) -> dict[int, Term]:
    near, far = _cubic_kernel(-0.75)
    return {-1: far(t + 1), 0: near(t), 1: near(1 - t), 2: far(2 - t)}


def _weighted(
    weights: Weights, cx: Context, size: Index, count: Index, factor: float | None, corners: bool
) -> Resizing:
    may_ignore_factor = factor is not None and 1 < factor < 2 and not corners
    require(not may_ignore_factor or (isinstance(size, int) and count != size), AMBIGUOUS)
    dtype = widened(cx.dtype)
    if count == size and weights is _linear:  # as in eager, an infinity meets a weight of 0
        same = Filter(count, 2, lambda i, _: i, lambda _, n: [constant(int(n == 0), dtype)])
        return Resizing(same, lambda: same)
    step = _step(size, count, factor, corners, dtype)
    last = element(size - 1, torch.int64)

    def source(point: Indices) -> Term:
        i = from_index(point[0]).to(dtype)
        real = step * i if corners else fma(step, i + 0.5, -0.5)
        return where(real < 0, 0, real) if weights is _linear else real

    real = cx.map([count], source)
    coarse = torch.float32 if cx.on_the_cpu else dtype  # eager's CPU kernels call `floorf` on a float64 too
    below = cx.pointwise(lambda value: smaller(floor(value.to(coarse)).to(torch.int64), last), real)
    offsets = list(weights(constant(0, dtype)))

    def weight(at: Indices) -> Term:
        fraction = clamp(real.at(at[1:]) - below.at(at[1:]).to(dtype), 0, 1)
        return one_of(at[0], list(weights(fraction).values()))

    table = cx.map([len(offsets), count], weight)
    side_by_side = band(below, size)
    apart: Index = 1
    if weights is _linear and not isinstance(count - size, int):  # where they turn out equal, both taps are one
        apart = minimum(maximum(count - size, size - count), 1)
    sources = lambda i, n: side_by_side(i, (n + offsets[0]) * apart)
    forward = Filter(count, len(offsets), sources, lambda i, n: [table.at([n, i])])
    # Linear positions before the first input are moved up to it, so they read the second one too.
    width = len(offsets) + 0.5 * (weights is _linear and not corners)
    return Resizing(forward, lambda: transposed(cx, forward, size, _readers(width, size, count, factor, corners)))


def _antialiased(reach: int, cx: Context, size: int, count: int, factor: float | None, corners: bool) -> Resizing:
    """Make a filter that reaches `reach` inputs to each side, and widens by as much as the image shrinks."""
    static(size, count)
    require(cx.dtype not in HALVES, Reason.IS_16_BIT)
    require(factor is None or size != count, AMBIGUOUS)
    step = _step(size, count, factor, corners, cx.dtype)
    longest = (size - 1) / max(count - 1, 1) if corners else 1 / factor if factor else size / count
    width = 2 * reach * max(longest, 1)
    taps = math.floor(width + (size + 1) / SHARP) + 1  # with what rounding may add
    support = larger(step, 1)
    require(taps <= MAX_UNROLLED, "the image shrinks by too much")
    centers = cx.map([count], lambda at: step * (element(at[0], cx.dtype) + 0.5))
    firsts = cx.pointwise(lambda center: larger((center - reach * support + 0.5).to(torch.int64), 0), centers)
    ends = cx.pointwise(lambda center: smaller((center + reach * support + 0.5).to(torch.int64), size), centers)

    def weight(at: Indices) -> Term:
        source = firsts.at(at[1:]) + from_index(at[0])
        near, far = _cubic_kernel(-0.5)
        d = abs((source.to(cx.dtype) - centers.at(at[1:]) + 0.5) / support)
        return where((source < size) & (d < reach), 1 - d if reach == 1 else where(d < 1, near(d), far(d)), 0)

    raw = cx.map([taps, count], weight)
    totals = reduce(cx, "add", raw, [0])

    def normalized(at: Indices) -> Term:
        w, total = raw.at(at), totals.at([0, at[1]])
        is_tap = firsts.at(at[1:]) + from_index(at[0]) < ends.at(at[1:])
        return where(is_tap, where(total.eq(0), w, w / total), math.nan)

    table = cx.map([taps, count], normalized)
    forward = Filter(count, taps, band(firsts, size), lambda i, n: [table.at([n, i])], is_ragged=True)
    readers = _readers(width, size, count, factor, corners)
    return Resizing(forward, lambda: transposed(cx, forward, size, readers, cx.pointwise(lambda end: end - 1, ends)))


def _register(names: str, resizing: Callable[..., Resizing], has_corners: bool) -> None:
    def by_axis(cx: Context, small: Indices, large: Indices, settings: Sequence[Any]) -> dict[int, Resizing]:
        require(cx.dtype.is_floating_point, Reason.NOT_FLOAT)
        cx.require_nonempty(*small, *large)
        corners = settings[:has_corners]
        factors = [*settings[has_corners:], *[None] * len(small)]
        static(*[factor for factor in factors if factor is not None])
        return {a: resizing(cx, small[a], large[a], factors[a - 2], *corners) for a in range(2, len(small))}

    @lowers(*aten_ops(names))
    def forward(cx: Context, x: Lazy, _: object, *settings: Any) -> Lazy:
        axes = by_axis(cx, x.sizes, cx.sizes, settings)
        is_skipped = lambda axis: x.sizes[axis] == cx.sizes[axis] and names.endswith("_aa")  # only there does eager
        return filtered(cx, x, {axis: each.forward for axis, each in axes.items() if not is_skipped(axis)})

    @lowers(*aten_ops(" ".join(f"{name}_backward" for name in names.split())))
    def backward(cx: Context, gradient: Lazy, _: object, __: object, *settings: Any) -> Lazy:
        if names == "upsample_bicubic2d" and gradient.sizes == cx.sizes:  # only this one is a copy in eager
            return gradient
        axes = by_axis(cx, cx.sizes, gradient.sizes, settings)
        return filtered(cx, gradient, {axis: each.backward() for axis, each in axes.items()})


_register("upsample_nearest1d upsample_nearest2d upsample_nearest3d", functools.partial(_nearest, 0.0), False)
_register(" ".join(f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)), functools.partial(_nearest, 0.5), False)
_register("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", functools.partial(_weighted, _linear), True)
_register("upsample_bicubic2d", functools.partial(_weighted, _cubic), True)
_register("_upsample_bilinear2d_aa", functools.partial(_antialiased, 1), True)
_register("_upsample_bicubic2d_aa", functools.partial(_antialiased, 2), True)
