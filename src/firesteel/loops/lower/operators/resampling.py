"""Nearest, linear and cubic resampling, one axis after another, with source positions computed as eager does."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.loops.ir import HALVES
from firesteel.loops.ir.axes import Indices, axes_of, replaced
from firesteel.loops.ir.index import Index, divide_exactly
from firesteel.loops.lower.context import Context, Contribution
from firesteel.loops.lower.operators.promotion import element
from firesteel.loops.lower.operators.reductions import reduce
from firesteel.loops.lower.rules import Reason, aten, aten_ops, lowers, require, require_nonempty, static
from firesteel.loops.lower.stages import Indirect, Lazy
from firesteel.loops.lower.term_math import clamp, floor, fma, larger, smaller
from firesteel.loops.lower.terms import Term, constant, from_index, where, widened

Weights = Callable[[Term], dict[int, Term]]
Weigh = Callable[[Term], Term]
Taps = Callable[[Index], list[tuple[Index | Indirect, Weigh]]]  # the inputs of an output, and how to weigh each

MAX_TAPS = 33
LONGEST = 1 << 23  # past so many outputs, eager's float32 positions are no longer exact
AMBIGUOUS = "eager's choice of pixel depends on its kernel"
BILINEAR, ZEROS, BORDER = 0, 0, 1  # modes of a grid sampler


def _step(size: Index, count: Index, factor: float | None, corners: bool, dtype: torch.dtype) -> Term:
    """The distance between two outputs, in inputs."""
    if corners:
        return constant(0, dtype) if count == 1 else element(size - 1, dtype) / larger(element(count - 1, dtype), 1)
    return constant(1 / factor, dtype) if factor and factor > 0 else element(size, dtype) / element(count, dtype)


def _unweighted(value: Term) -> Term:
    return value


def _nearest(shift: float, cx: Context, size: Index, count: Index, factor: float | None) -> Taps:
    times = divide_exactly(count, size)
    if times in (1, 2, 4, 8, 16) and factor in (None, times):
        require(cx.hint(count) <= LONGEST, "its output is too long for exact float32 positions")
        cx.check(lambda: from_index(count) <= LONGEST)
        return lambda i: [(i // times, _unweighted)]
    # Eager ignores the factor where the sizes stay or double, but only in some layouts.
    require(factor is None or not 1 <= factor < 3 or (isinstance(size, int) and times not in (1, 2)), AMBIGUOUS)
    require(cx.dtype != torch.float64, AMBIGUOUS)  # there the precision of the position depends on the layout too
    step = _step(size, count, factor, False, torch.float32)
    last = element(size - 1, torch.int64)
    if shift and cx.on_the_cpu and "backward" not in cx.origin.operator:
        inputs, outputs = static(size, count)
        require(_is_one_choice(inputs, outputs, factor), AMBIGUOUS)
    table = cx.map([count], lambda i: smaller(floor((element(i[0], step.dtype) + shift) * step).to(torch.int64), last))
    return lambda i: [(Indirect(table.at([i]), size), _unweighted)]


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


def _weighted(weights: Weights, cx: Context, size: Index, count: Index, factor: float | None, corners: bool) -> Taps:
    may_ignore_factor = factor is not None and 1 < factor < 2 and not corners
    require(not may_ignore_factor or (isinstance(size, int) and count != size), AMBIGUOUS)
    if count == size and weights is _linear:
        return lambda i: [(i, lambda value: value + value * 0)]  # as in eager, an infinity meets a weight of 0
    dtype = widened(cx.dtype)
    step = _step(size, count, factor, corners, dtype)
    last = element(size - 1, torch.int64)

    def source(point: Indices) -> Term:
        i = from_index(point[0]).to(dtype)
        real = step * i if corners else fma(step, i + 0.5, -0.5)
        return where(real < 0, 0, real) if weights is _linear else real

    real = cx.map([count], source)
    below = cx.pointwise(lambda value: smaller(floor(value).to(torch.int64), last), real)
    fraction = cx.pointwise(lambda value, whole: clamp(value - whole.to(dtype), 0, 1), real, below)
    apart = constant(1, torch.int64)
    if weights is _linear and not isinstance(count - size, int):  # where they turn out equal, both taps are one
        apart = from_index(count).ne(from_index(size)).to(torch.int64)
    return lambda i: [
        (Indirect(clamp(below.at([i]) + apart * n, 0, last), size), weight.__mul__)
        for n, weight in weights(fraction.at([i])).items()
    ]


def _antialiased(reach: int, cx: Context, size: int, count: int, factor: float | None, corners: bool) -> Taps:
    """Make a filter that reaches `reach` inputs to each side, and widens by as much as the image shrinks."""
    static(size, count)
    require(cx.dtype not in HALVES, Reason.IS_16_BIT)
    require(factor is None or size != count, AMBIGUOUS)
    step = _step(size, count, factor, corners, cx.dtype)
    longest = (size - 1) / max(count - 1, 1) if corners else 1 / factor if factor else size / count
    taps = 2 * math.ceil(reach * max(longest, 1)) + 1
    support = larger(step, 1)
    require(taps <= MAX_TAPS, "the image shrinks by too much")
    centers = cx.map([count], lambda at: step * (element(at[0], cx.dtype) + 0.5))
    firsts = cx.pointwise(lambda center: larger((center - reach * support + 0.5).to(torch.int64), 0), centers)
    ends = cx.pointwise(lambda center: smaller((center + reach * support + 0.5).to(torch.int64), size), centers)

    def weight(at: Indices) -> Term:
        source = firsts.at(at[:1]) + from_index(at[1])
        near, far = _cubic_kernel(-0.5)
        d = abs((source.to(cx.dtype) - centers.at(at[:1]) + 0.5) / support)
        return where((source < size) & (d < reach), 1 - d if reach == 1 else where(d < 1, near(d), far(d)), 0)

    raw = cx.map([count, taps], weight)
    table = cx.pointwise(lambda w, total: where(total.eq(0), w, w / total), raw, reduce(cx, "add", raw, [1]))

    def tap(i: Index, n: int) -> tuple[Indirect, Weigh]:
        source = firsts.at([i]) + n  # a NaN beyond the filter must not get in
        return Indirect(source, size), lambda value: where(source < ends.at([i]), value * table.at([i, n]), 0)

    return lambda i: [tap(i, n) for n in range(taps)]


def _gathered(cx: Context, x: Lazy, axis: int, count: Index, taps: Taps) -> Lazy:
    def blend(at: Indices) -> Term:
        terms = [weigh(x.at(replaced(at, axis, source))) for source, weigh in taps(at[axis])]
        return functools.reduce(operator.add, terms)

    return cx.map(replaced(x.sizes, axis, count), blend)


def _scattered(cx: Context, gradient: Lazy, axis: int, size: Index, taps: Taps) -> Lazy:
    sizes = replaced(gradient.sizes, axis, size)
    i = axes_of(gradient.sizes)[axis]
    if (times := divide_exactly(gradient.sizes[axis], size)) and taps(i) == [(i // times, _unweighted)]:
        return cx.fold("add", sizes, [times], lambda at, n: gradient.at(replaced(at, axis, at[axis] * times + n[0])))

    def spread(at: Indices, g: Term) -> list[Contribution]:
        return [(replaced(at, axis, source), weigh(g)) for source, weigh in taps(at[axis])]

    return cx.scatter_add(gradient, sizes, [axis], spread)


def _register(names: str, taps_for: Callable[..., Taps], has_corners: bool) -> None:
    def by_axis(cx: Context, small: Indices, large: Indices, settings: Sequence[Any]) -> dict[int, Taps]:
        require(cx.dtype.is_floating_point, Reason.NOT_FLOAT)
        require_nonempty(*small, *large)
        corners = settings[:has_corners]
        factors = [*settings[has_corners:], *[None] * len(small)]
        static(*[factor for factor in factors if factor is not None])
        return {a: taps_for(cx, small[a], large[a], factors[a - 2], *corners) for a in range(2, len(small))}

    @lowers(*aten_ops(names))
    def forward(cx: Context, x: Lazy, _: object, *settings: Any) -> Lazy:
        for axis, taps in reversed(by_axis(cx, x.sizes, cx.sizes, settings).items()):
            if x.sizes[axis] != cx.sizes[axis] or not names.endswith("_aa"):  # only there does eager skip an axis
                x = _gathered(cx, x, axis, cx.sizes[axis], taps)
        return x

    @lowers(*aten_ops(" ".join(f"{name}_backward" for name in names.split())))
    def backward(cx: Context, gradient: Lazy, _: object, __: object, *settings: Any) -> Lazy:
        if names == "upsample_bicubic2d" and gradient.sizes == cx.sizes:  # only this one is a copy in eager
            return gradient
        for axis, taps in by_axis(cx, cx.sizes, gradient.sizes, settings).items():
            gradient = _scattered(cx, gradient, axis, cx.sizes[axis], taps)
        return gradient


_register("upsample_nearest1d upsample_nearest2d upsample_nearest3d", functools.partial(_nearest, 0.0), False)
_register(" ".join(f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)), functools.partial(_nearest, 0.5), False)
_register("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", functools.partial(_weighted, _linear), True)
_register("upsample_bicubic2d", functools.partial(_weighted, _cubic), True)
_register("_upsample_bilinear2d_aa", functools.partial(_antialiased, 1), True)
_register("_upsample_bicubic2d_aa", functools.partial(_antialiased, 2), True)


@lowers(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def sample_grid(cx: Context, x: Lazy, grid: Lazy, mode: int, padding: int, corners: bool) -> Lazy:
    require(x.dtype == grid.dtype in (torch.float32, torch.float64), "its operands are not both float32 or float64")
    require_nonempty(*x.sizes)
    require(mode == BILINEAR and padding in (ZEROS, BORDER), "it is not bilinear, with zero or border padding")
    # The CPU's kernel for images weighs what lies outside as 0, so a coordinate that is not finite gives NaN.
    # The others leave it out.
    weighs_all = x.rank == 4 and cx.on_the_cpu

    def taps(at: Indices, axis: int) -> list[tuple[Indirect, Term, Term]]:
        """List each neighbor along an axis, its weight, and whether it is inside."""
        size = element(x.sizes[axis], x.dtype)
        unit = grid.at([at[0], *at[2:], x.rank - 1 - axis]) + 1
        if corners:
            real = unit * ((size - 1) * 0.5)
        else:  # rounded as in eager, since that decides which neighbors are read
            real = fma(unit, size * 0.5, -0.5) if weighs_all else (unit * size - 1) * 0.5
        if padding == BORDER:
            for_nan = size - 1 if x.rank == 5 and cx.on_the_cpu else 0
            real = where(real.is_nan(), for_nan, clamp(real, 0, size - 1))
        places = [(floor(real) + n, weight) for n, weight in _linear(real - floor(real)).items()]
        inside = [(place >= 0) & (place < size) for place, _ in places]
        return [(Indirect(where(ok, p, 0).to(torch.int64), x.sizes[axis]), w, ok) for (p, w), ok in zip(places, inside)]

    def blend(at: Indices) -> Term:
        terms = []
        for corner in itertools.product(*[taps(at, axis) for axis in range(2, x.rank)]):
            places, weights, inside = zip(*corner)
            is_inside = functools.reduce(operator.and_, inside)
            weight = functools.reduce(operator.mul, weights)
            value = x.at([*at[:2], *places])
            terms.append(where(is_inside, value, 0) * weight if weighs_all else where(is_inside, value * weight, 0))
        return functools.reduce(operator.add, terms)

    return cx.map(cx.sizes, blend)
