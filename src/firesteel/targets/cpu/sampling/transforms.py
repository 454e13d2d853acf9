"""Turns a stride of the twister's words into numbers, bit for bit as ATen's kernels do.

So every rounding here is ATen's, down to which multiply-adds its compiler fuses. The self-check has the last word.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from firesteel.llvm import vector_math
from firesteel.llvm.ssa import SSAValue
from firesteel.runtime.ops.sampling import aten_fuses_multiply_add

GROUP = 16  # Box-Muller pairs each of the first 8 numbers of a group with one of the last 8
_DIGITS = {torch.float32: 24, torch.float64: 53}
_LOG1P_ERROR = 2.0**-48  # bounds the relative distance between our float64 `log1p` and the C library's, many times over


class AtenBuild(NamedTuple):
    """How the kernels that torch has chosen for this processor were compiled."""

    fuses_multiply_add: bool
    has_vector_box_muller: bool
    excludes_upper_bound: bool  # where a uniform number rounds to it

    @staticmethod
    def current() -> AtenBuild:
        has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        return AtenBuild(aten_fuses_multiply_add(), has_avx, not torch.__version__.startswith("2.11."))

    def multiply_add(self, x: SSAValue, y: SSAValue | float, z: SSAValue | float) -> SSAValue:
        return x.builder.fma(x, y, z) if self.fuses_multiply_add else x * y + z

    def is_worth_a_sampler(self, distribution: str, dtype: torch.dtype) -> bool:
        """The scalar Box-Muller spends its time in the C library, whose bits only that has."""
        return distribution != "normal" or (self.has_vector_box_muller and dtype != torch.float64)


class Request(NamedTuple):
    dtype: torch.dtype
    a: SSAValue
    b: SSAValue
    build: AtenBuild


class Method(NamedTuple):
    words_each: Callable[[torch.dtype], int]
    transform: Callable[[Request, SSAValue], SSAValue]


def _computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _pairs(words: SSAValue) -> SSAValue:
    """Join words two by two. The first is the high half."""
    return words.builder.shuffle(words, words, [lane ^ 1 for lane in range(words.lanes)]).view(torch.uint64)


def _numerator(words: SSAValue, dtype: torch.dtype) -> SSAValue:
    bits = _pairs(words).view(torch.int64) if dtype == torch.float64 else words.view(torch.int32)
    return bits & (1 << _DIGITS[dtype]) - 1


def _fraction(words: SSAValue, dtype: torch.dtype) -> SSAValue:
    """Uniform in [0, 1)."""
    return _numerator(words, dtype).to(dtype) * 2.0 ** -_DIGITS[dtype]


def _uniform(request: Request, words: SSAValue) -> SSAValue:
    b, dtype, wide = words.builder, request.dtype, _computed_in(request.dtype)
    low, high, fraction = request.a.to(wide), request.b.to(wide), _fraction(words, wide)
    value = request.build.multiply_add(fraction, high - low, low)
    if not request.build.excludes_upper_bound:
        return value
    return b.select(value.to(dtype).to(wide).eq(high.to(dtype).to(wide)), low, value)


def _bernoulli(request: Request, words: SSAValue) -> SSAValue:
    """`fraction < p`, with both sides scaled to integers."""
    threshold = words.builder.elementwise("ceil", request.a * 2.0 ** _DIGITS[torch.float64]).to(torch.int64)
    return _numerator(words, torch.float64) < threshold


def _exponential(request: Request, words: SSAValue) -> SSAValue:
    """By Ziv's strategy: the C library is asked only where its last bits could change the rounded result."""
    scale, x = -1.0 / request.a, -_fraction(words, torch.float64)
    estimate, rounded = vector_math.log1p(x), _computed_in(request.dtype)
    below, above = ((scale * estimate * (1 + sign * _LOG1P_ERROR)).to(rounded) for sign in (-1, 1))
    return scale * vector_math.redo_in_libm("log1p", estimate, below.ne(above), x)


def _integers(request: Request, words: SSAValue) -> SSAValue:
    """The remainder in float64. Half a unit keeps the quotient off every integer, by far more than its error."""
    b = words.builder
    word, span = words.to(torch.float64), (request.b - request.a).to(torch.float64)
    quotient = b.elementwise("floor", (word + 0.5) * (1.0 / span))
    return (word - quotient * span).to(torch.int32).to(torch.int64) + request.a


def _wide_integers(request: Request, words: SSAValue) -> SSAValue:
    return (_pairs(words) % (request.b - request.a).view(torch.uint64)).view(torch.int64) + request.a


def _normal(request: Request, words: SSAValue) -> SSAValue:
    b, wide, half = words.builder, torch.float32, GROUP // 2
    fractions = _fraction(words, wide)
    firsts = [lane for lane in range(fractions.lanes) if lane % GROUP < half]
    seconds = [lane + half for lane in firsts]
    u, v = 1.0 - b.shuffle(fractions, fractions, firsts), b.shuffle(fractions, fractions, seconds)
    radius = b.elementwise("sqrt", _cephes_log(u, request.build) * -2.0)
    mean, std = request.a.to(wide), request.b.to(wide)
    cosines, sines = (b.fma(radius * side, std, mean) for side in _cephes_cos_sin(v * math.tau, request.build))
    return b.shuffle(cosines, sines, [(firsts + seconds).index(lane) for lane in range(fractions.lanes)])


# ATen's vector Box-Muller has the single-precision approximations of Moshier's Cephes library. Highest power first.

_LOG = (7.0376836292e-2, -1.1514610310e-1, 1.1676998740e-1, -1.2420140846e-1, 1.4249322787e-1, -1.6668057665e-1,
        2.0000714765e-1, -2.4999993993e-1, 3.3333331174e-1)  # fmt: skip
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4
_COS = 2.443315711809948e-5, -1.388731625493765e-3, 4.166664568298827e-2
_SIN = -1.9515295891e-4, 8.3321608736e-3, -1.6666654611e-1
_QUARTER_PI = 0.78515625, 2.4187564849853515625e-4, 3.77489497744594108e-8


def _polynomial(x: SSAValue, coefficients: tuple[float, ...], build: AtenBuild) -> SSAValue:
    total = x.builder.value(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        total = build.multiply_add(total, x, coefficient)
    return total


def _cephes_log(x: SSAValue, build: AtenBuild) -> SSAValue:
    """For a positive normal number, as a power of two times a mantissa between the square roots of 1/2 and 2."""
    madd, least = build.multiply_add, x.builder.value(math.sqrt(0.5), torch.float32).view(torch.int32)
    power = (x.view(torch.int32) - least) >> 23
    exponent, m = power.to(torch.float32), (x.view(torch.int32) - (power << 23)).view(torch.float32) - 1.0
    square = m * m
    rest = madd(square, -0.5, madd(_polynomial(m, _LOG, build) * m, square, exponent * _LN2_LOW))
    return madd(exponent, _LN2_HIGH, m + rest)


def _cephes_cos_sin(angle: SSAValue, build: AtenBuild) -> list[SSAValue]:
    """For an angle of up to one turn."""
    b, madd = angle.builder, build.multiply_add
    truncated = b.pure(torch.int32, angle.lanes, f"fptosi {angle * (4 / math.pi)} to <{angle.lanes} x i32>", angle)
    octant, x = (truncated + 1) & ~1, angle
    for part in _QUARTER_PI:
        x = madd(octant.to(torch.float32), -part, x)
    square = x * x
    cosine = madd(_polynomial(square, _COS, build) * square, square, square * -0.5) + 1.0
    sine = madd(_polynomial(square, _SIN, build) * square, x, x)
    is_swapped = (octant & 2).ne(0)

    def signed(value: SSAValue, eighths: SSAValue) -> SSAValue:
        return (value.view(torch.int32) ^ ((eighths & 4) << 29)).view(torch.float32)

    return [signed(b.select(is_swapped, sine, cosine), octant + 2), signed(b.select(is_swapped, cosine, sine), octant)]


METHODS = {
    "uniform": Method(lambda dtype: 2 if dtype == torch.float64 else 1, _uniform),
    "normal": Method(lambda _: 1, _normal),
    "exponential": Method(lambda _: 2, _exponential),
    "bernoulli": Method(lambda _: 2, _bernoulli),
    "integers": Method(lambda _: 1, _integers),
    "wide_integers": Method(lambda _: 2, _wide_integers),
}
