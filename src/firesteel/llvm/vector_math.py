"""Transcendental functions on float32 and float64 values of any number of lanes.

A lane's result depends on that lane alone, and is the same on every instruction set.
`tests/targets/cpu/test_vector_math.py` holds the error bounds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from firesteel.llvm import polynomials
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import SSAValue

LN2 = math.log(2)


class FloatFormat(NamedTuple):
    integer: torch.dtype
    fraction_bits: int
    bias: int
    ln2: tuple[float, float]  # constants as sums of floats
    pi: tuple[float, float, float]
    reducible: float  # up to here, those parts of pi are enough
    saturated: float  # from here on, erf is 1

    @property
    def rounder(self) -> float:
        """Adding this rounds to an integer, which the low bits of the sum then hold, plus twice the bias."""
        return 1.5 * 2.0**self.fraction_bits + 2 * self.bias


FORMATS = {
    torch.float32: FloatFormat(
        torch.int32, 23, 127, (0.6931471824645996, -1.904654323148236e-09),
        (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15), 1e5, 4.0,
    ),
    torch.float64: FloatFormat(
        torch.int64, 52, 1023, (0.6931471805599453, 2.3190468138462996e-17),
        (3.141592653589793, 1.2246467991473532e-16, -2.9947698097183397e-33), 1e12, 6.0,
    ),
}  # fmt: skip


def exp(x: SSAValue) -> SSAValue:
    form = FORMATS[x.dtype]
    return _scaled_exp(*_reduce_by_ln2(_clamp(x, (form.bias + form.fraction_bits + 3) * LN2)))


def exp2(x: SSAValue) -> SSAValue:
    form = FORMATS[x.dtype]
    x = _clamp(x, form.bias + form.fraction_bits + 3)
    shifted = x + form.rounder
    return _scaled_exp(shifted, (x - (shifted - form.rounder)) * LN2)


def expm1(x: SSAValue) -> SSAValue:
    b, form = x.builder, FORMATS[x.dtype]
    shifted, r = _reduce_by_ln2(b.min((form.bias + 1.25) * LN2, b.max(-50.0, x)))
    # Half the power of two, since the whole of it overflows a little before the result does.
    half = _power_of_two(shifted - 1.0)
    result = b.fma(half, _expm1_near_zero(r), half - 0.5) * 2.0
    return b.select(abs(x) < 2.0**-60, x, result)


def tanh(x: SSAValue) -> SSAValue:
    b = x.builder
    t = _expm1_in_range(b.min(20.0, abs(x)) * 2.0)
    return b.elementwise("copysign", t / (t + 2.0), x)


def sinh(x: SSAValue) -> SSAValue:
    b, size = x.builder, abs(x)
    t = _expm1_in_range(b.min(40.0, size))
    result = (t + t / (t + 1.0)) * 0.5
    return _redo_in_libm("sinh", b.elementwise("copysign", result, x), size > 40.0, x)


def cosh(x: SSAValue) -> SSAValue:
    size = abs(x)
    t = exp(size)
    return _redo_in_libm("cosh", x.builder.fma(t, 0.5, 0.5 / t), size > 80.0, x)


def erf(x: SSAValue) -> SSAValue:
    """`t / (t + 1)`, where `t + 1 = 1 / erfc(x)` is the eighth power of something close to a polynomial."""
    b = x.builder
    size = b.min(FORMATS[x.dtype].saturated, abs(x))
    first, *rest = (8 * coefficient for coefficient in polynomials.ERF[x.dtype])  # so that nothing underflows early
    square = size * size  # even and odd terms apart make two short chains of one long one
    t = b.fma(b.fma(horner(square, rest[1::2]), size, horner(square, rest[::2])), square, size * first)
    for scale in (1 / 16, 1 / 8, 1 / 4):  # each iteration squares `1 + 2 * scale * t`
        t = b.fma(t * scale, t, t)
    return b.elementwise("copysign", t / (t + 1.0), x)


def erfc(x: SSAValue) -> SSAValue:
    b = x.builder
    size = b.min(28.0, abs(x))
    flat = horner((size - 2.0) / (size + 2.0), polynomials.ERFC[x.dtype])
    ratio = (flat + 1.0) / b.fma(size, 2.0, 1.0)
    square = size * size
    result = b.fma(ratio, b.fma(-size, size, square), ratio) * exp(-square)  # with what rounding took from the square
    return b.select(x.eq(0.0), 1.0, b.select(x < 0.0, 2.0 - result, result))


def log(x: SSAValue) -> SSAValue:
    power, rest = _log_parts(x)
    high, low = FORMATS[x.dtype].ln2
    return _log_edges(x, x.builder.fma(power, high, x.builder.fma(power, low, rest)))


def log2(x: SSAValue) -> SSAValue:
    power, rest = _log_parts(x)
    return _log_edges(x, x.builder.fma(rest, 1 / LN2, power))


def log10(x: SSAValue) -> SSAValue:
    if x.dtype == torch.float64:  # only the library is exact at every power of ten, which `floor` often follows
        return library("log10", x)
    return (log(x.to(torch.float64)) * math.log10(math.e)).to(x.dtype)


def log1p(x: SSAValue) -> SSAValue:
    b, rounded = x.builder, x + 1.0
    lost = (x - (rounded - 1.0)) / rounded
    result = log(rounded) + b.select(abs(lost) < 1.0, lost, 0.0)
    return b.select(x.eq(0.0), x, result)


def sin(x: SSAValue) -> SSAValue:
    b, form, size = x.builder, FORMATS[x.dtype], abs(x)
    shifted = b.fma(size, 1 / math.pi, form.rounder)
    result = _reduced_sin(size, shifted - form.rounder, shifted)
    sign = x.view(form.integer) & torch.iinfo(form.integer).min
    return _redo_in_libm("sin", (result.view(form.integer) ^ sign).view(x.dtype), size > form.reducible, x)


def cos(x: SSAValue) -> SSAValue:
    b, form, size = x.builder, FORMATS[x.dtype], abs(x)
    shifted = b.fma(size, 1 / math.pi, 0.5) + form.rounder
    result = _reduced_sin(size, shifted - form.rounder - 0.5, shifted)
    exact = b.select(size < 2.0 ** -(form.fraction_bits // 2 + 2), 1.0, result)
    return _redo_in_libm("cos", exact, size > form.reducible, x)


def atan2(y: SSAValue, x: SSAValue) -> SSAValue:
    b, form = x.builder, FORMATS[x.dtype]
    y, x = b.alike(y, x)
    is_steep = abs(y) > abs(x)
    ratio = b.select(is_steep, abs(x), abs(y)) / b.select(is_steep, abs(y), abs(x))
    ratio = b.select(abs(x).eq(abs(y)), b.select(y.eq(0.0), b.value(0.0, x.dtype), 1.0), ratio)  # 0 / 0 and inf / inf
    z = ratio * ratio
    angle = b.fma(horner(z, polynomials.ATAN[x.dtype]) * z, ratio, ratio)
    angle = b.select(is_steep, (form.pi[1] / 2 - angle) + form.pi[0] / 2, angle)
    angle = b.select(x.view(form.integer) < 0, (form.pi[1] - angle) + form.pi[0], angle)
    return b.elementwise("copysign", angle, y)


def atanh(x: SSAValue) -> SSAValue:
    size = abs(x)
    return x.builder.elementwise("copysign", log1p((size + size) / (1.0 - size)) * 0.5, x)


def asinh(x: SSAValue) -> SSAValue:
    b, size = x.builder, abs(x)
    result = log1p(b.fma(size, size / (b.elementwise("sqrt", b.fma(x, x, 1.0)) + 1.0), size))
    return _redo_in_libm("asinh", b.elementwise("copysign", result, x), size > 1e18, x)


def acosh(x: SSAValue) -> SSAValue:
    b, excess = x.builder, x - 1.0
    result = log1p(excess + b.elementwise("sqrt", b.fma(excess, excess, excess + excess)))
    return _redo_in_libm("acosh", b.select(x < 1.0, math.nan, result), x > 1e18, x)


def hypot(x: SSAValue, y: SSAValue) -> SSAValue:
    if x.dtype == torch.float64:
        return library("hypot", x, y)
    b, wide_x, wide_y = x.builder, x.to(torch.float64), y.to(torch.float64)
    result = b.elementwise("sqrt", b.fma(wide_x, wide_x, wide_y * wide_y)).to(x.dtype)
    return b.select(abs(x).eq(math.inf) | abs(y).eq(math.inf), math.inf, result)


def fmod(x: SSAValue, y: SSAValue) -> SSAValue:
    """Exact, as the library's is: the rounded quotient is right or one too large, and the remainder is a float."""
    b, dividend, divisor = x.builder, abs(x), abs(y)
    quotient = b.elementwise("trunc", dividend / divisor)
    rest = b.fma(-quotient, divisor, dividend)
    result = b.elementwise("copysign", b.select(rest < 0.0, rest + divisor, rest), x)
    is_hard = (quotient >= 2.0 ** FORMATS[x.dtype].fraction_bits) | divisor.eq(math.inf)
    return _redo_in_libm("fmod", result, is_hard & divisor.ne(0.0), x, y)


def power(x: SSAValue, y: SSAValue) -> SSAValue:
    if x.dtype == torch.float64:
        return library("pow", x, y)
    b = x.builder
    size = exp(log(abs(x).to(torch.float64)) * y.to(torch.float64)).to(x.dtype)
    is_whole = b.elementwise("trunc", y).eq(y)
    is_odd = is_whole & b.elementwise("trunc", y * 0.5).ne(y * 0.5)
    result = b.select(is_odd, b.elementwise("copysign", size, x), size)
    result = b.select((x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, result)
    return b.select(y.eq(0.0) | x.eq(1.0) | (x.eq(-1.0) & abs(y).eq(math.inf)), 1.0, result)


def library(name: str, *operands: SSAValue) -> SSAValue:
    """Call the C library, lane by lane."""
    values = operands[0].builder.alike(*operands)
    b, dtype, lanes = values[0].builder, values[0].dtype, values[0].lanes
    symbol = name + "f" * (dtype == torch.float32)

    def each_lane(inner: IRBuilder) -> None:
        rows = [inner.pointer_parameter(dtype) for _ in values]
        with inner.loop(0, inner.parameter()) as lane:
            arguments = [inner.load(row + lane) for row in rows]
            inner.store(rows[0] + lane, inner.call_for(dtype, symbol, *arguments, declare=True))

    rows = [b.stack(dtype, lanes) for _ in values]
    for row, value in zip(rows, values):
        b.store(row, value)
    b.call(b.subroutine(symbol, each_lane, symbol), *rows, lanes)
    return b.load(rows[0], lanes)


def _redo_in_libm(name: str, result: SSAValue, is_hard: SSAValue, *operands: SSAValue) -> SSAValue:
    """Let the library redo the rare lanes that are beyond an algorithm."""
    b = result.builder
    patched = b.variable(result)
    with b.when(b.any(is_hard), rarely=True):
        patched.value = b.select(is_hard, library(name, *operands), result)
    return patched.value


def _other_leg(x: SSAValue) -> SSAValue:
    return x.builder.elementwise("sqrt", x.builder.fma(-x, x, 1.0))


def horner(x: SSAValue, coefficients: Sequence[float]) -> SSAValue:
    *lower, highest = coefficients
    result = x.builder.value(highest, x.dtype, x.lanes)
    for coefficient in reversed(lower):
        result = x.builder.fma(result, x, coefficient)
    return result


def _clamp(x: SSAValue, limit: float) -> SSAValue:
    """Clamp to within `limit` of 0. A NaN passes."""
    return x.builder.min(float(limit), x.builder.max(-float(limit), x))


def _reduce_by_ln2(x: SSAValue) -> tuple[SSAValue, SSAValue]:
    """`n + rounder` and `r`, where `x = n * ln 2 + r`."""
    b, form = x.builder, FORMATS[x.dtype]
    shifted = b.fma(x, 1 / LN2, form.rounder)
    n = shifted - form.rounder
    return shifted, b.fma(n, -form.ln2[1], b.fma(n, -form.ln2[0], x))


def _scaled_exp(shifted: SSAValue, r: SSAValue) -> SSAValue:
    """`exp(r) * 2**n`, where `shifted` is `n + rounder`. Scaling rounds once, even where the result is subnormal."""
    b, form = r.builder, FORMATS[r.dtype]
    x = horner(r, (1.0, 1.0, *polynomials.EXPM1[r.dtype]))
    if "avx512f" in b.machine.features and x.lanes >= b.machine.lanes(x.dtype):
        return _scale_at_once(x, shifted - form.rounder)
    both = shifted.view(form.integer)  # the sum of two factors' exponents, under bits that are shifted out
    first, second = ((part << form.fraction_bits).view(x.dtype) for part in (both >> 1, both - (both >> 1)))
    return x * first * second


def _scale_at_once(x: SSAValue, n: SSAValue) -> SSAValue:
    b = x.builder
    if x.lanes > b.machine.lanes(x.dtype):
        low, high = map(_scale_at_once, b.halves(x), b.halves(n))
        return b.shuffle(low, high, range(x.lanes))
    kind, mask = ("ps", torch.int16) if x.dtype == torch.float32 else ("pd", torch.int8)
    flags = b.value(-1, mask), b.value(4, torch.int32)  # all lanes, in the current rounding mode
    return b.intrinsic(f"llvm.x86.avx512.mask.scalef.{kind}.512", x.dtype, x.lanes, x, n, x, *flags)


def _expm1_near_zero(r: SSAValue) -> SSAValue:
    return r.builder.fma(horner(r, polynomials.EXPM1[r.dtype]), r * r, r)


def _expm1_in_range(x: SSAValue) -> SSAValue:
    shifted, r = _reduce_by_ln2(x)
    scale = _power_of_two(shifted)
    return x.builder.fma(scale, _expm1_near_zero(r), scale - 1.0)


def _power_of_two(shifted: SSAValue) -> SSAValue:
    form = FORMATS[shifted.dtype]
    return ((shifted.view(form.integer) - form.bias) << form.fraction_bits).view(shifted.dtype)


def _log_parts(x: SSAValue) -> tuple[SSAValue, SSAValue]:
    """`n` and `log(m)`, where `x = m * 2**n` and `m` is within a factor of sqrt(2) from 1."""
    b, form = x.builder, FORMATS[x.dtype]
    is_subnormal = x < torch.finfo(x.dtype).tiny
    bits = b.select(is_subnormal, x * 2.0**64, x).view(form.integer)
    n = (bits - b.value(math.sqrt(0.5), x.dtype).view(form.integer)) >> form.fraction_bits
    f = (bits - (n << form.fraction_bits)).view(x.dtype) - 1.0
    s = f / (f + 2.0)
    z = s * s
    power = n.to(torch.int32).to(x.dtype)
    return b.select(is_subnormal, power - 64.0, power), b.fma(b.fma(z, horner(z, polynomials.LOG[z.dtype]), -f), s, f)


def _log_edges(x: SSAValue, result: SSAValue) -> SSAValue:
    b = x.builder
    edge = b.select(x.eq(0.0), -math.inf, b.select(x < 0.0, math.nan, x))
    return b.select((x > 0.0) & (x < math.inf), result, edge)


def _reduced_sin(x: SSAValue, multiple: SSAValue, shifted: SSAValue) -> SSAValue:
    """sin(x - multiple * pi), negated if the integer in `shifted` is odd."""
    b, form = x.builder, FORMATS[x.dtype]
    for part in form.pi:
        x = b.fma(multiple, -part, x)
    z = x * x
    result = _clamp(b.fma(horner(z, polynomials.SIN[z.dtype]) * z, x, x), 1.0)
    odd = shifted.view(form.integer) << x.dtype.itemsize * 8 - 1
    return (result.view(form.integer) ^ odd).view(x.dtype)


VECTORIZED: Mapping[str, Callable[..., SSAValue]] = {
    **{each.__name__: each for each in (exp, exp2, expm1, log, log2, log10, log1p, erf, erfc, hypot, fmod)},
    **{each.__name__: each for each in (sin, cos, atan2, sinh, cosh, tanh, asinh, acosh, atanh)},
    "tan": lambda x: sin(x) / cos(x),
    "asin": lambda x: atan2(x, _other_leg(x)),
    "acos": lambda x: atan2(_other_leg(x), x),
    "atan": lambda x: atan2(x, x.builder.value(1.0, x.dtype)),
    "pow": power,
}
