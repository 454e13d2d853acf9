"""Pointwise arithmetic, comparison, logic and the math functions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial

import torch

from firesteel.loops import ir
from firesteel.loops.ir import HALVES, INTEGERS
from firesteel.loops.lower import term_math
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.promotion import (
    Argument,
    ScalarArg,
    element,
    elementwise,
    floating,
    promote,
    representable,
    require_float,
)
from firesteel.loops.lower.rules import Declined, Reason, aten, aten_ops, lowers, require, static
from firesteel.loops.lower.stages import Lazy
from firesteel.loops.lower.term_math import copysign, floor, fma, larger, log, log_add_exp, smaller, sqrt, trunc
from firesteel.loops.lower.terms import ConstantTerm, Term, TermFunction, apply, constant, where, widened
from firesteel.torch_api.operators import results

MAX_DECIMALS = 300  # past so many, the scale overflows float64
MAX_INTEGER_EXPONENT = 127
_FORMS = "default", "Tensor", "Scalar", "Scalar_Tensor", "Tensor_Scalar", "Scalar_Self", "Scalar_Other"


def _table(functions: dict[str, TermFunction], dtype_of: Callable[[torch.dtype], torch.dtype | None]) -> None:
    """Register pointwise operators. `dtype_of` maps the promoted dtype to the one to compute in, or to None."""
    for names, function in functions.items():

        def rule(cx: Context, *operands: Argument, function: TermFunction = function) -> Lazy:
            dtype = dtype_of(promote(*operands))
            require(dtype, "it has no kernel for this dtype")
            return elementwise(cx, function, *operands, dtype=dtype)

        lowers(*[op for op in aten_ops(names, *_FORMS) if "Tensor" in str(results(op)[0].type)], any_sizes=True)(rule)


def _on_floats(function: TermFunction, otherwise: TermFunction) -> TermFunction:
    return lambda *xs: (function if xs[0].dtype.is_floating_point else otherwise)(*xs)


def _float_test(test: TermFunction) -> TermFunction:
    return _on_floats(test, lambda _: constant(False, torch.bool))


def _sign(x: Term) -> Term:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _shift(op: str) -> TermFunction:
    def shift(x: Term, count: Term) -> Term:
        """A count that is negative or too large shifts every bit out."""
        valid = (count >= 0) & (count < 8 * x.dtype.itemsize)
        emptied = apply("shr", x, 8 * x.dtype.itemsize - 1) if op == "shr" and x.dtype.is_signed else 0
        return where(valid, apply(op, x, where(valid, count, 0)), emptied)

    return shift


def _times_log(logarithm: TermFunction) -> TermFunction:
    return lambda x, y: where(x.eq(0) & ~y.is_nan(), 0, x * logarithm(y))


_table(
    {
        **{name: partial(apply, name) for name in ir.COMPARISONS},
        "maximum": larger,
        "minimum": smaller,
        "fmax": lambda a, b: where(a.is_nan(), b, where(b.is_nan(), a, larger(a, b))),
        "fmin": lambda a, b: where(a.is_nan(), b, where(b.is_nan(), a, smaller(a, b))),
        "sign sgn": _sign,
        "heaviside": lambda x, middle: where(x.eq(0), middle, (x > 0).to(x.dtype)),
        "signbit": _on_floats(lambda x: copysign(constant(1, x.dtype), x) < 0, lambda x: x < 0),
        "isnan": Term.is_nan,
        "isinf": _float_test(lambda x: abs(x).eq(math.inf)),
        "isposinf": _float_test(lambda x: x.eq(math.inf)),
        "isneginf": _float_test(lambda x: x.eq(-math.inf)),
    },
    lambda dtype: dtype,
)
_table(
    {
        "neg": operator.neg,
        "abs": abs,
        "frac": lambda x: x - trunc(x) if x.dtype.is_floating_point else constant(0, x.dtype),
        **{name: _on_floats(partial(apply, name), lambda x: x) for name in ("floor", "ceil", "trunc", "round")},
    },
    lambda dtype: None if dtype == torch.bool else dtype,
)
_table(
    {f"bitwise_{name}": partial(apply, name) for name in ir.BITWISE},
    lambda dtype: None if dtype.is_floating_point else dtype,
)
_table({f"logical_{name}": partial(apply, name) for name in ir.BITWISE}, lambda _: torch.bool)
_table(
    {"bitwise_left_shift __lshift__": _shift("shl"), "bitwise_right_shift __rshift__": _shift("shr")},
    lambda dtype: dtype if dtype in INTEGERS else None,
)
_table(
    {
        **{name: partial(apply, name) for name in (ir.VECTOR_MATH | ir.LIBRARY_MATH) - {"pow", "nextafter", "hypot"}},
        "log1p": term_math.log1p,
        "expm1": term_math.expm1,
        "sqrt": sqrt,
        "rsqrt": lambda x: 1 / sqrt(x),
        "reciprocal": lambda x: 1 / x,
        "sigmoid": term_math.sigmoid,
        "copysign": copysign,
        "deg2rad": lambda x: x * (math.pi / 180),
        "rad2deg": lambda x: x * (180 / math.pi),
        "sinc": lambda x: where(x.eq(0), 1, apply("sin", x * math.pi) / (x * math.pi)),
        "xlogy": _times_log(log),
        "special_xlog1py": _times_log(term_math.log1p),
        "special_entr": lambda x: where(x < 0, -math.inf, where(x.eq(0), 0, -x * log(x))),
        "angle": lambda x: where(x.is_nan(), x, (x < 0).to(x.dtype) * math.pi),
    },
    floating,
)
_table(
    {"hypot": term_math.hypot, "logaddexp": log_add_exp, "logaddexp2": partial(log_add_exp, log_of_base=math.log(2))},
    lambda dtype: dtype if dtype.is_floating_point else None,
)
_table(
    {"nextafter": partial(apply, "nextafter")}, lambda dtype: dtype if dtype in (torch.float32, torch.float64) else None
)


@lowers(aten.add.Tensor, aten.add.Scalar, any_sizes=True, sign=1)
@lowers(aten.sub.Tensor, aten.sub.Scalar, any_sizes=True, sign=-1)
@lowers(aten.rsub.Tensor, aten.rsub.Scalar, any_sizes=True, sign=-1, swaps=True)
def add(cx: Context, a: Argument, b: Argument, alpha: ScalarArg = 1, *, sign: int, swaps: bool = False) -> Lazy:
    a, b = (b, a) if swaps else (a, b)
    dtype = promote(a, b)
    require(dtype != torch.bool or (sign > 0 and alpha == 1), Reason.IS_BOOL)
    if isinstance(alpha, int | float) and alpha == 1:
        return elementwise(cx, operator.add if sign > 0 else operator.sub, a, b)
    representable(cx, alpha, dtype)
    factor = element(alpha, dtype)
    return elementwise(cx, lambda x, y: fma(y, factor if sign > 0 else -factor, x), a, b)


@lowers(aten.addcmul.default, any_sizes=True)
def add_product(cx: Context, x: Lazy, a: Lazy, b: Lazy, *, value: ScalarArg = 1) -> Lazy:
    require(promote(x, a, b) != torch.bool, Reason.IS_BOOL)
    return elementwise(cx, lambda x, a, b: x + element(value, x.dtype) * a * b, x, a, b)


@lowers(aten.addcdiv.default, any_sizes=True)
def add_quotient(cx: Context, x: Lazy, a: Lazy, b: Lazy, *, value: ScalarArg = 1) -> Lazy:
    require(a.dtype.is_floating_point or b.dtype.is_floating_point, Reason.NOT_FLOAT)
    return elementwise(cx, lambda x, a, b: x + element(value, x.dtype) * a / b, x, a, b)


@lowers(aten.lerp.Scalar, aten.lerp.Tensor, any_sizes=True)
def interpolate(cx: Context, start: Lazy, end: Lazy, weight: Argument) -> Lazy:
    """Start from the nearer end, so that a weight of 0 or 1 gives that end exactly."""

    def between(a: Term, b: Term, w: Term) -> Term:
        near = abs(w) < 0.5
        return fma(where(near, w, w - 1), b - a, where(near, a, b))

    require_float(start, end)
    return elementwise(cx, between, start, end, weight, exact=True)


@lowers(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.clamp_min.Tensor, any_sizes=True)
def clamp_between(cx: Context, x: Lazy, min: Argument | None = None, max: Argument | None = None) -> Lazy:
    steps = [(bound, function) for bound, function in ((min, larger), (max, smaller)) if bound is not None]
    bounds = [bound for bound, _ in steps]
    dtype = promote(x, *bounds)
    require(steps, "it has no bound")
    require(dtype != torch.bool, Reason.IS_BOOL)
    for bound in bounds:
        representable(cx, bound, dtype)

    def bounded(value: Term, *limits: Term) -> Term:
        for limit, (_, function) in zip(limits, steps, strict=True):
            value = function(value, limit)
        return value

    return elementwise(cx, bounded, x, *bounds)


@lowers(aten.clamp_max.default, aten.clamp_max.Tensor, any_sizes=True)
def clamp_max(cx: Context, x: Lazy, bound: Argument) -> Lazy:
    return clamp_between(cx, x, max=bound)


@lowers(aten.where.self, any_sizes=True)
def choose(cx: Context, condition: Lazy, a: Argument, b: Argument, dtype: torch.dtype | None = None) -> Lazy:
    require(condition.dtype == torch.bool, "its condition is not a bool tensor")
    common = dtype or promote(a, b)
    return cx.pointwise(lambda c, x, y: where(c, element(x, common), element(y, common)), condition, a, b, dtype=common)


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor, any_sizes=True)
def masked_fill(cx: Context, x: Lazy, mask: Lazy, value: Argument) -> Lazy:
    require(not isinstance(value, Lazy) or torch.promote_types(value.dtype, x.dtype) == x.dtype, Reason.OVERFLOWS)
    representable(cx, value, x.dtype)
    return choose(cx, mask, value, x, x.dtype)


@lowers(aten.nan_to_num.default, any_sizes=True)
def nan_to_num(
    cx: Context, x: Lazy, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Lazy:
    if not x.dtype.is_floating_point:
        return x
    limits = torch.finfo(x.dtype)
    given = zip((nan, posinf, neginf), (0.0, limits.max, limits.min), strict=True)

    def finite(value: Term, for_nan: Term, high: Term, low: Term) -> Term:
        return where(value.is_nan(), for_nan, where(value.eq(math.inf), high, where(value.eq(-math.inf), low, value)))

    return elementwise(cx, finite, x, *[default if value is None else value for value, default in given])


@lowers(aten.round.decimals, any_sizes=True)
def round_to(cx: Context, x: Lazy, *, decimals: int) -> Lazy:
    require_float(x)
    require(abs(static(decimals)[0]) < MAX_DECIMALS, "it rounds to too many decimals")
    unit = constant(10.0 ** abs(decimals), widened(x.dtype))
    if decimals < 0:
        return elementwise(cx, lambda value: apply("round", value / unit) * unit, x)
    return elementwise(cx, lambda value: apply("round", value * unit) / unit, x)


@lowers(aten.logit.default, any_sizes=True)
def logit(cx: Context, x: Lazy, eps: float | None = None) -> Lazy:
    dtype = floating(x.dtype)
    require(eps is None or dtype not in HALVES, Reason.IS_16_BIT)
    require(eps is None or static(eps)[0] <= 0.5, "eps is more than 0.5")

    def log_odds(p: Term) -> Term:
        if eps is not None and eps >= 0:
            p = term_math.clamp(p, eps, 1 - constant(eps, dtype))
        return log(p / (1 - p))

    return elementwise(cx, log_odds, x, dtype=dtype)


@lowers(*aten_ops("_assert_async", "default", "msg"))
def assert_true(cx: Context, condition: Lazy, *_: object) -> None:
    require(all(size == 1 for size in condition.sizes), "its condition has several elements")
    cx.check(lambda value: value.to(torch.bool), condition)


@lowers(aten.mul.Tensor, aten.mul.Scalar, any_sizes=True)
def scale(cx: Context, a: Argument, b: Argument, divides: bool = False) -> Lazy:
    """Eager does not round a factor or a divisor to 16 bits if it is one number, even in a tensor."""
    function: TermFunction = operator.truediv if divides else operator.mul
    dtype = floating(promote(a, b)) if divides else promote(a, b)
    if dtype in HALVES and isinstance(b, Lazy) and all(size == 1 for size in b.sizes):
        return cx.pointwise(lambda x, y: function(element(x, dtype), y.to(torch.float32)), a, b, dtype=dtype)
    return elementwise(cx, function, a, b, dtype=dtype, exact=True)


def _divide_integers(a: Term, b: Term) -> tuple[Term, Term]:
    """Compute C's quotient and remainder, without its traps. The caller checks for a zero divisor."""
    if isinstance(b, ConstantTerm) and b.value not in (0, -1):
        return apply("div", a, b), apply("rem", a, b)
    negates = b.eq(-1) if b.dtype.is_signed else constant(False, torch.bool)
    safe = where(b.eq(0) | negates, 1, b)
    return where(negates, -a, apply("div", a, safe)), apply("rem", a, safe)


def _fmod(a: Term, b: Term) -> Term:
    return apply("rem", a, b) if a.dtype.is_floating_point else _divide_integers(a, b)[1]


def _signs_differ(rest: Term, b: Term) -> Term:
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


def _remainder(a: Term, b: Term) -> Term:
    rest = _fmod(a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


def _floor_divide(a: Term, b: Term) -> Term:
    """Subtract the exact remainder first, as Python does, so a quotient just below an integer is not rounded up."""
    rest = _fmod(a, b)
    borrow = _signs_differ(rest, b).to(a.dtype)
    if not a.dtype.is_floating_point:
        return _divide_integers(a, b)[0] - borrow
    near = (a - rest) / b - borrow
    whole = floor(near) + (near - floor(near) > 0.5).to(a.dtype)
    return where(b.eq(0), a / b, where(near.eq(0), copysign(near, a / b), whole))


def _truncating_divide(a: Term, b: Term) -> Term:
    return trunc(a / b) if a.dtype.is_floating_point else _divide_integers(a, b)[0]


@lowers(*aten_ops("remainder", "Tensor", "Scalar", "Scalar_Tensor"), any_sizes=True, function=_remainder)
@lowers(aten.fmod.Tensor, aten.fmod.Scalar, any_sizes=True, function=_fmod)
def checked_division(cx: Context, a: Argument, b: Argument, *, function: TermFunction) -> Lazy:
    dtype = promote(a, b)
    require(dtype != torch.bool, Reason.IS_BOOL)
    require(not (dtype in INTEGERS and isinstance(b, int) and b == 0), "it divides an integer by 0")
    if dtype in INTEGERS and not isinstance(b, int):
        cx.check(lambda divisor: element(divisor, dtype).ne(0), b)
    return elementwise(cx, function, a, b, dtype=dtype)


@lowers(*aten_ops("div", "Tensor", "Scalar", "Tensor_mode", "Scalar_mode"), any_sizes=True)
@lowers(aten.floor_divide.default, aten.floor_divide.Scalar, any_sizes=True, rounding_mode="floor")
def divide(cx: Context, a: Argument, b: Argument, *, rounding_mode: str | None = None) -> Lazy:
    if rounding_mode is None:
        return scale(cx, a, b, divides=True)
    require(promote(a, b) not in HALVES, "in 16 bits, how eager rounds it depends on the layout")
    return checked_division(cx, a, b, function=_floor_divide if rounding_mode == "floor" else _truncating_divide)


def _whole_power(x: Term, exponent: int) -> Term:
    if exponent < 2:
        return x if exponent else constant(1, x.dtype)
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


_POWERS: dict[float, TermFunction] = {
    **{exponent: partial(_whole_power, exponent=exponent) for exponent in range(7)},
    0.5: sqrt,
    -0.5: lambda x: 1 / sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@lowers(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar, any_sizes=True)
def power(cx: Context, base: Argument, exponent: Argument) -> Lazy:
    dtype = promote(base, exponent)
    if not dtype.is_floating_point:
        if dtype == torch.bool or not isinstance(exponent, int) or not 0 <= exponent <= MAX_INTEGER_EXPONENT:
            raise Declined("a power of integers needs a small exponent that is known at compile time")
        return elementwise(cx, lambda x: _whole_power(x, exponent), base, dtype=dtype)
    if isinstance(exponent, int | float) and exponent in _POWERS:
        return elementwise(cx, _POWERS[exponent], base, dtype=dtype)
    return elementwise(cx, partial(apply, "pow"), base, exponent)
