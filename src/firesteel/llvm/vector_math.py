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
from firesteel.llvm.ir_builder import IRBuilder, outlined
from firesteel.llvm.ssa import PointerValue, SSAValue

LN2 = math.log(2)
TWO_THIRDS = 2 / 3, 2.0**-53 / 3
TAYLOR_DEGREE = {torch.float32: 10, torch.float64: 17}  # for a sine and a cosine up to pi / 4
STIRLING_FROM = 8  # where that series takes over from the recurrence of the gamma function
# For `vfixupimm`, a digit for each class: a positive number, a negative one, inf, -inf, 1, 0 and the two kinds of NaN.
LOG_FIXUPS = 0x0353_0422  # 0 keeps the result, 2 gives the argument, 3 NaN, 4 -inf and 5 inf

Pair = tuple[SSAValue, SSAValue]  # a double-word number: a float, and what rounding took from it


class FloatFormat(NamedTuple):
    integer: torch.dtype
    fraction_bits: int
    bias: int
    ln2: tuple[float, float]  # constants as sums of floats
    log10_of_2: tuple[float, float]  # the first is so short that its product with any exponent is exact
    log10_of_e: tuple[float, float]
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
        (0.301025390625, 4.605039066518657e-06), (0.4342944920063019, -1.0103050052231684e-08),
        (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15), 1e5, 4.0,
    ),
    torch.float64: FloatFormat(
        torch.int64, 52, 1023, (0.6931471805599453, 2.3190468138462996e-17),
        (0.3010299956640665, -8.532344317057107e-14), (0.4342944819032518, 1.098319650216765e-17),
        (3.141592653589793, 1.2246467991473532e-16, -2.9947698097183397e-33), 1e12, 6.0,
    ),
}  # fmt: skip


def exp(x: SSAValue) -> SSAValue:
    form = FORMATS[x.dtype]
    limit = (form.bias + form.fraction_bits + 3) * LN2
    return _scaled_exp(*_reduce_by_ln2(_clamp(x, limit)), is_zero=x < -limit)


def exp2(x: SSAValue) -> SSAValue:
    form = FORMATS[x.dtype]
    limit = form.bias + form.fraction_bits + 3
    inside = _clamp(x, limit)
    shifted = inside + form.rounder
    return _scaled_exp(shifted, (inside - (shifted - form.rounder)) * LN2, is_zero=x < -limit)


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
    return redo_in_libm("sinh", b.elementwise("copysign", result, x), size > 40.0, x)


def cosh(x: SSAValue) -> SSAValue:
    size = abs(x)
    t = exp(size)
    return redo_in_libm("cosh", x.builder.fma(t, 0.5, 0.5 / t), size > 80.0, x)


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
    """Nearly always rounded correctly, so exact at each power of ten, which `floor` often follows."""
    b, form = x.builder, FORMATS[x.dtype]
    (factor, factor_low), (high, low) = form.log10_of_e, form.log10_of_2
    power, f = _log_argument(x)
    s, s_low = _atanh_argument(f)
    whole = power * high
    total = b.fma(s, 2 * factor, whole)
    lost = b.fma(s, 2 * factor, whole - total)
    tail = horner(s * s, (2 * factor_low, *(each / math.log(10) for each in polynomials.LOG[x.dtype])))
    return _log_edges(x, total + b.fma(s, tail, b.fma(s_low, 2 * factor, b.fma(power, low, lost))))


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
    return _redo_large(sin, (result.view(form.integer) ^ sign).view(x.dtype), x)


def cos(x: SSAValue) -> SSAValue:
    b, form, size = x.builder, FORMATS[x.dtype], abs(x)
    shifted = b.fma(size, 1 / math.pi, 0.5) + form.rounder
    result = _reduced_sin(size, shifted - form.rounder - 0.5, shifted)
    exact = b.select(size < 2.0 ** -(form.fraction_bits // 2 + 2), 1.0, result)
    return _redo_large(cos, exact, x)


def tan(x: SSAValue) -> SSAValue:
    """Within pi / 4 of a multiple of pi / 2, where Taylor's series of the sine and the cosine are short."""
    b, form, r = x.builder, FORMATS[x.dtype], abs(x)
    shifted = b.fma(r, 2 / math.pi, form.rounder)
    for part in form.pi:
        r = b.fma(shifted - form.rounder, -part / 2, r)
    z, terms = r * r, [(-1) ** (n // 2) / math.factorial(n) for n in range(TAYLOR_DEGREE[x.dtype] + 1)]
    sine, cosine = b.fma(horner(z, terms[3::2]) * z, r, r), horner(z, terms[::2])
    is_odd = (shifted.view(form.integer) & 1).ne(0)
    result = b.select(is_odd, -cosine, sine) / b.select(is_odd, sine, cosine)
    sign = x.view(form.integer) & torch.iinfo(form.integer).min
    return _redo_large(tan, (result.view(form.integer) ^ sign).view(x.dtype), x)


def asin(x: SSAValue) -> SSAValue:
    b, (high, low, _) = x.builder, FORMATS[x.dtype].pi
    is_small, r, rest = _asin_parts(x)
    large = b.fma(r, -2.0, high / 2) + b.fma(rest, -2.0, low / 2)
    return b.elementwise("copysign", b.select(is_small, r + rest, large), x)


def acos(x: SSAValue) -> SSAValue:
    b, (high, low, _) = x.builder, FORMATS[x.dtype].pi
    is_small, r, rest = _asin_parts(x)
    angle = b.elementwise("copysign", r + rest, x)
    large = b.select(x < 0.0, b.fma(angle, 2.0, low) + high, angle + angle)
    return b.select(is_small, (low / 2 - angle) + high / 2, large)


def _asin_parts(x: SSAValue) -> tuple[SSAValue, SSAValue, SSAValue]:
    """Whether `|x| <= 1/2`; that or else the sine of half of `acos |x|`; and what its arcsine adds to it."""
    b, is_small = x.builder, abs(x) <= 0.5
    z = b.select(is_small, x * x, b.fma(abs(x), -0.5, 0.5))
    r = b.select(is_small, abs(x), b.elementwise("sqrt", z))
    return is_small, r, horner(z, polynomials.ASIN[x.dtype]) * z * r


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
    return redo_in_libm("asinh", b.elementwise("copysign", result, x), size > 1e18, x)


def acosh(x: SSAValue) -> SSAValue:
    b, excess = x.builder, x - 1.0
    result = log1p(excess + b.elementwise("sqrt", b.fma(excess, excess, excess + excess)))
    return redo_in_libm("acosh", b.select(x < 1.0, math.nan, result), x > 1e18, x)


def hypot(x: SSAValue, y: SSAValue) -> SSAValue:
    """The squares neither overflow nor vanish in a wider type, or else after scaling by a power of two."""
    b, wide_x, wide_y = x.builder, x.to(torch.float64), y.to(torch.float64)
    length = lambda p, q: b.elementwise("sqrt", b.fma(p, p, q * q))
    if x.dtype == torch.float32:
        result = length(wide_x, wide_y).to(x.dtype)
    else:
        size = b.max(abs(x), abs(y))
        scale = lambda by: b.select(size > 2.0**500, 1 / by, b.select(size < 2.0**-400, by, b.value(1.0, x.dtype)))
        result = length(x * scale(2.0**600), y * scale(2.0**600)) * scale(2.0**-600)
    return b.select(abs(x).eq(math.inf) | abs(y).eq(math.inf), math.inf, result)


def nextafter(x: SSAValue, y: SSAValue) -> SSAValue:
    b, integer = x.builder, FORMATS[x.dtype].integer
    x, y = b.alike(x, y)
    bits = x.view(integer)
    moved = b.select((x < y) ^ (x > 0.0), bits - 1, bits + 1)
    least = y.view(integer) & torch.iinfo(integer).min | 1
    result = b.select(x.eq(y), y, b.select(x.eq(0.0), least, moved).view(x.dtype))
    return b.select(x.ne(x) | y.ne(y), x + y, result)


def lgamma(x: SSAValue) -> SSAValue:
    """Negative arguments are reflected. Near the zeros that lie among them, the two terms would cancel."""
    b, size, is_reflected = x.builder, abs(x), x <= -0.75
    direct = _lgamma_to_the_right(b.select(is_reflected, size, x))
    result = b.variable(direct)
    with b.when(b.any(is_reflected)):
        angle = abs(size - b.elementwise("roundeven", size)) * math.pi
        z = angle * angle
        sine = b.fma(horner(z, polynomials.SIN[x.dtype]) * z, angle, angle)
        reflected = b.select(sine > 0.0, -log(size * sine * (1 / math.pi)) - direct, math.inf)
        cancels = is_reflected & (abs(reflected) < b.max(direct * 0.5, 0.75))
        result.value = redo_in_libm("lgamma", b.select(is_reflected, reflected, direct), cancels, x)
    return result.value


def _lgamma_to_the_right(x: SSAValue) -> SSAValue:
    """Above -0.75. A small `x` is moved by whole steps to within reach of a polynomial about the zero at 2."""
    b = x.builder
    steps = b.elementwise("ceil", x - 0.25)
    t = x - steps
    factors = b.select(steps < 1.0, abs(b.fma(x, x, x)), b.select(steps.eq(2.0), 1.0, x))
    factors = b.select(steps > 2.0, t + 2.0, factors)
    for step in range(3, STIRLING_FROM):
        factors = b.select(steps > float(step), factors * (t + float(step)), factors)
    is_large = x > float(STIRLING_FROM)
    logarithm = log(b.select(is_large, x, factors))
    small = b.fma(t, horner(t, polynomials.LGAMMA[x.dtype]), b.select(steps < 2.0, -logarithm, logarithm))
    inverse = 1.0 / x
    rest = b.fma(horner(inverse * inverse, polynomials.STIRLING[x.dtype]), inverse, (math.log(math.tau) - 1) / 2)
    return b.select(is_large, b.fma(x - 0.5, logarithm - 1.0, rest), small)


def fmod(x: SSAValue, y: SSAValue) -> SSAValue:
    """Exact, as the library's is: the rounded quotient is right or one too large, and the remainder is a float."""
    b, dividend, divisor = x.builder, abs(x), abs(y)
    quotient = b.elementwise("trunc", dividend / divisor)
    rest = b.fma(-quotient, divisor, dividend)
    result = b.elementwise("copysign", b.select(rest < 0.0, rest + divisor, rest), x)
    is_hard = (quotient >= 2.0 ** FORMATS[x.dtype].fraction_bits) | divisor.eq(math.inf)
    return redo_in_libm("fmod", result, is_hard & divisor.ne(0.0), x, y)


def power(x: SSAValue, y: SSAValue) -> SSAValue:
    b = x.builder
    if x.dtype == torch.float64:
        size = _exp_of_product(_double_word_log(abs(x)), y)
    else:
        size = exp(log(abs(x).to(torch.float64)) * y.to(torch.float64)).to(x.dtype)
    is_whole = b.elementwise("trunc", y).eq(y)
    is_odd = is_whole & b.elementwise("trunc", y * 0.5).ne(y * 0.5)
    result = b.select(is_odd, b.elementwise("copysign", size, x), size)
    result = b.select((x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, result)
    return b.select(y.eq(0.0) | x.eq(1.0) | (x.eq(-1.0) & abs(y).eq(math.inf)), 1.0, result)


def _double_word_log(x: SSAValue) -> Pair:
    """The logarithm of a float64, to about 64 bits: a power magnifies its error by up to 745."""
    b, (high, low) = x.builder, FORMATS[x.dtype].ln2
    power, f = _log_argument(x)
    s, s_low = _atanh_argument(f)
    z, z_low = _exact_product(s, s)
    cube, cube_low = _exact_product(z, s)
    third, third_low = _exact_product(cube, TWO_THIRDS[0])
    rest = b.fma(cube, b.fma(z, horner(z, polynomials.LOG_TAIL[x.dtype]), TWO_THIRDS[1]), third_low)
    rest = b.fma(b.fma(z_low, s, cube_low), TWO_THIRDS[0], b.fma(horner(z, (2.0, 2.0, 2.0)), s_low, rest))
    whole, whole_low = _exact_product(power, high)
    part, part_low = _exact_sum(s + s, third)
    total, lost = _exact_sum(whole, part)
    total, lost = _exact_sum(total, (b.fma(power, low, whole_low) + lost) + (part_low + rest))
    return _log_edges(x, total), lost


def _exp_of_product(x: Pair, y: SSAValue) -> SSAValue:
    """Only the last addition loses a noticeable part of a unit, so a result that is representable is exact."""
    b, form = y.builder, FORMATS[y.dtype]
    limit = (form.bias + form.fraction_bits + 3) * LN2
    product, product_low = _exact_product(x[0], y)
    product_low = b.select(abs(product) < limit, b.fma(x[1], y, product_low), 0.0)
    product = _clamp(product, limit)
    shifted = b.fma(product, 1 / LN2, form.rounder)
    n = shifted - form.rounder
    r, r_low = _exact_sum(b.fma(n, -form.ln2[0], product), b.fma(n, -form.ln2[1], product_low))
    linear, lost = _exact_sum(b.value(1.0, y.dtype), r)
    return _scaled(linear + b.fma(r * r, horner(r, polynomials.EXPM1[y.dtype]), b.fma(r_low, linear, lost)), shifted)


def _exact_product(x: SSAValue, y: SSAValue | float) -> Pair:
    return x * y, x.builder.fma(x, y, -(x * y))


def _exact_sum(larger: SSAValue, smaller: SSAValue) -> Pair:
    total = larger + smaller
    return total, (larger - total) + smaller


def redo_in_libm(name: str, result: SSAValue, is_hard: SSAValue, *operands: SSAValue) -> SSAValue:
    """Let the C library redo the rare lanes that are beyond an algorithm, and those alone.

    It works in float64, since some libraries' float32 functions are loose: Microsoft's `lgammaf` is 9 ULP off.
    """
    b, dtype, lanes = result.builder, result.dtype, result.lanes

    def each_lane(inner: IRBuilder) -> None:
        flags = inner.pointer_parameter(torch.bool)
        results, *rows = [inner.pointer_parameter(dtype) for _ in (result, *operands)]
        with inner.loop(0, inner.parameter()) as lane, inner.when(inner.load(flags + lane)):
            arguments = [inner.load(row + lane).to(torch.float64) for row in rows]
            inner.store(results + lane, inner.call_for(torch.float64, name, *arguments, declare=True).to(dtype))

    patched = b.variable(result)
    with b.when(b.any(is_hard), rarely=True):
        rows = [b.spill(b.splat(each, lanes)) for each in (is_hard, result, *operands)]
        b.call(b.subroutine((name, dtype), each_lane, name), *rows, lanes)
        patched.value = b.load(rows[1], lanes)
    return patched.value


def _redo_large(function: Callable[[SSAValue], SSAValue], result: SSAValue, x: SSAValue) -> SSAValue:
    """Redo a trigonometric function of what is too large to reduce: a float32 in float64, and that in the library."""
    b, is_large = x.builder, abs(x) > FORMATS[x.dtype].reducible
    if x.dtype == torch.float64:
        return redo_in_libm(function.__name__, result, is_large, x)
    patched = b.variable(result)
    with b.when(b.any(is_large), rarely=True):
        _in_float64(b, row := b.spill(x), function=function, lanes=x.lanes)
        patched.value = b.select(is_large, b.load(row, x.lanes), result)
    return patched.value


@outlined
def _in_float64(b: IRBuilder, row: PointerValue, *, function: Callable[[SSAValue], SSAValue], lanes: int) -> None:
    step = min(lanes, b.machine.lanes(torch.float64))
    with b.loop(0, lanes, step) as first:
        b.store(row + first, function(b.load(row + first, step).to(torch.float64)))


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


def _scaled_exp(shifted: SSAValue, r: SSAValue, is_zero: SSAValue) -> SSAValue:
    """An underflow takes Intel's cores a microcode assist, which a softmax would pay for each masked score."""
    return _scaled(r.builder.select(is_zero, 0.0, horner(r, (1.0, 1.0, *polynomials.EXPM1[r.dtype]))), shifted)


def _scaled(x: SSAValue, shifted: SSAValue) -> SSAValue:
    """`x * 2**n`, where `shifted` is `n + rounder`. It rounds once, even where the result is subnormal."""
    form = FORMATS[x.dtype]
    if _fills_avx512(x):
        return _avx512("scalef", x, shifted - form.rounder, x)
    both = shifted.view(form.integer)  # the sum of two factors' exponents, under bits that are shifted out
    first, second = ((part << form.fraction_bits).view(x.dtype) for part in (both >> 1, both - (both >> 1)))
    return x * first * second


def _fills_avx512(x: SSAValue) -> bool:
    machine = x.builder.machine
    return "avx512f" in machine.features and x.lanes >= machine.lanes(x.dtype)


def _avx512(name: str, x: SSAValue, *others: SSAValue | int) -> SSAValue:
    """Apply an instruction to each register of some vectors. An `int` is an immediate."""
    b = x.builder
    if x.lanes > b.machine.lanes(x.dtype):
        halves = [(each, each) if isinstance(each, int) else b.halves(each) for each in (x, *others)]
        low, high = (_avx512(name, *operands) for operands in zip(*halves))
        return b.shuffle(low, high, range(x.lanes))
    kind, mask = ("ps", torch.int16) if x.dtype == torch.float32 else ("pd", torch.int8)
    operands = [b.value(each, torch.int32) if isinstance(each, int) else each for each in (x, *others)]
    flags = b.value(-1, mask), b.value(4, torch.int32)  # all lanes, in the current rounding mode
    return b.intrinsic(f"llvm.x86.avx512.mask.{name}.{kind}.512", x.dtype, x.lanes, *operands, *flags)


def _expm1_near_zero(r: SSAValue) -> SSAValue:
    return r.builder.fma(horner(r, polynomials.EXPM1[r.dtype]), r * r, r)


def _expm1_in_range(x: SSAValue) -> SSAValue:
    shifted, r = _reduce_by_ln2(x)
    scale = _power_of_two(shifted)
    return x.builder.fma(scale, _expm1_near_zero(r), scale - 1.0)


def _power_of_two(shifted: SSAValue) -> SSAValue:
    form = FORMATS[shifted.dtype]
    return ((shifted.view(form.integer) - form.bias) << form.fraction_bits).view(shifted.dtype)


def _log_argument(x: SSAValue) -> Pair:
    """`n` and `f`, where `x = (1 + f) * 2**n` and `1 + f` is within a factor of sqrt(2) from 1."""
    b, form = x.builder, FORMATS[x.dtype]
    if _fills_avx512(x):
        n, mantissa = _avx512("getexp", x, x), _avx512("getmant", x, 0, x)
        is_large = mantissa >= math.sqrt(2)
        return b.select(is_large, n + 1.0, n), b.select(is_large, mantissa * 0.5, mantissa) - 1.0
    is_subnormal = x < torch.finfo(x.dtype).tiny
    bits = b.select(is_subnormal, x * 2.0**64, x).view(form.integer)
    n = (bits - b.value(math.sqrt(0.5), x.dtype).view(form.integer)) >> form.fraction_bits
    power = n.to(torch.int32).to(x.dtype)
    return b.select(is_subnormal, power - 64.0, power), (bits - (n << form.fraction_bits)).view(x.dtype) - 1.0


def _log_parts(x: SSAValue) -> Pair:
    """That `n`, and `log(1 + f)`."""
    b, (power, f) = x.builder, _log_argument(x)
    s = f / (f + 2.0)
    z = s * s
    return power, b.fma(b.fma(z, horner(z, polynomials.LOG[z.dtype]), -f), s, f)


def _atanh_argument(f: SSAValue) -> Pair:
    """`s = f / (f + 2)`, for which `log(1 + f) = 2 * atanh(s)`."""
    b, inverse = f.builder, 1.0 / (f + 2.0)
    s = f * inverse
    return s, b.fma(-s, f, b.fma(s, -2.0, f)) * inverse


def _log_edges(x: SSAValue, result: SSAValue) -> SSAValue:
    b = x.builder
    if _fills_avx512(x):
        return _avx512("fixupimm", result, x, b.value(LOG_FIXUPS, FORMATS[x.dtype].integer, x.lanes), 0)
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
    **{each.__name__: each for each in (exp, exp2, expm1, log, log2, log10, log1p, erf, erfc, lgamma, hypot, fmod)},
    **{each.__name__: each for each in (sin, cos, asin, acos, atan2, sinh, cosh, tanh, asinh, acosh, atanh, nextafter)},
    "tan": tan,
    "atan": lambda x: atan2(x, x.builder.value(1.0, x.dtype)),
    "pow": power,
}
