"""Arithmetic, comparison, logic and the math functions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from firesteel.loops import ir
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.lazy import Lazy
from firesteel.loops.lower.operators.promotion import (
    aten,
    element,
    elementwise,
    floating,
    overloads,
    promote,
    representable,
)
from firesteel.loops.lower.rules import lowers, require, static
from firesteel.loops.lower.terms import (
    HALVES,
    INTEGERS,
    Term,
    apply,
    constant,
    copysign,
    exp,
    expm1,
    fma,
    larger,
    log,
    log1p,
    sigmoid,
    smaller,
    sqrt,
    trunc,
    where,
    widened,
)
from firesteel.torch_api.operators import results

Function = Callable[..., Term]
_FORMS = "default", "Tensor", "Scalar", "Scalar_Tensor", "Tensor_Scalar", "Scalar_Self", "Scalar_Other"


def _table(functions: dict[str, Function], dtype_of: Callable[[torch.dtype], torch.dtype | None]) -> None:
    """`dtype_of` takes the promoted dtype to the one that is computed in, or to None if it is not supported."""
    for names, function in functions.items():

        def rule(cx: Context, *operands: Any, function: Function = function) -> Lazy:
            dtype = dtype_of(promote(*operands))
            require(dtype)
            return elementwise(cx, function, *operands, dtype=dtype)

        lowers(*[op for op in overloads(names, *_FORMS) if "Tensor" in str(results(op)[0].type)], any_sizes=True)(rule)


def _op(name: str) -> Function:
    return functools.partial(apply, name)


def _on_floats(function: Function, otherwise: Function) -> Function:
    return lambda *xs: (function if xs[0].dtype.is_floating_point else otherwise)(*xs)


def _always(value: bool) -> Function:
    return lambda _: constant(value, torch.bool)


def _sign(x: Term) -> Term:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _shift(op: str) -> Function:
    def shift(x: Term, count: Term) -> Term:
        """A count that is negative or too large shifts every bit out."""
        valid = (count >= 0) & (count < 8 * x.dtype.itemsize)
        emptied = apply("shr", x, 8 * x.dtype.itemsize - 1) if op == "shr" and x.dtype.is_signed else 0
        return where(valid, apply(op, x, where(valid, count, 0)), emptied)

    return shift


def log_add_exp(a: Term, b: Term, log_of_base: float = 1) -> Term:
    rest = log1p(exp(abs(a - b) * -log_of_base)) * (1 / log_of_base)
    return where(a.eq(b) & abs(a).eq(math.inf), a, larger(a, b) + rest)


def _times_log(logarithm: Function) -> Function:
    return lambda x, y: where(x.eq(0) & ~y.is_nan(), 0, x * logarithm(y))


_table(
    {
        **{name: _op(name) for name in ir.COMPARISONS},
        "maximum": larger,
        "minimum": smaller,
        "fmax": lambda a, b: where(a.is_nan(), b, where(b.is_nan(), a, larger(a, b))),
        "fmin": lambda a, b: where(a.is_nan(), b, where(b.is_nan(), a, smaller(a, b))),
        "sign sgn": _sign,
        "heaviside": lambda x, middle: where(x.eq(0), middle, (x > 0).to(x.dtype)),
        "signbit": _on_floats(lambda x: copysign(constant(1, x.dtype), x) < 0, lambda x: x < 0),
        "isnan": Term.is_nan,
        "isinf": _on_floats(lambda x: abs(x).eq(math.inf), _always(False)),
        "isposinf": _on_floats(lambda x: x.eq(math.inf), _always(False)),
        "isneginf": _on_floats(lambda x: x.eq(-math.inf), _always(False)),
    },
    lambda dtype: dtype,
)
_table(
    {
        "neg": operator.neg,
        "abs": abs,
        "frac": lambda x: x - trunc(x) if x.dtype.is_floating_point else constant(0, x.dtype),
        **{name: _on_floats(_op(name), lambda x: x) for name in ("floor", "ceil", "trunc", "round")},
    },
    lambda dtype: None if dtype == torch.bool else dtype,
)
_table({f"bitwise_{name}": _op(name) for name in ir.BITWISE}, lambda dtype: None if dtype.is_floating_point else dtype)
_table({f"logical_{name}": _op(name) for name in ir.BITWISE}, lambda _: torch.bool)
_table(
    {"bitwise_left_shift __lshift__": _shift("shl"), "bitwise_right_shift __rshift__": _shift("shr")},
    lambda dtype: dtype if dtype in INTEGERS else None,
)
_table(
    {
        **{name: _op(name) for name in (ir.VECTOR_MATH | ir.LIBRARY_MATH) - {"pow", "nextafter", "hypot"}},
        "log1p": log1p,
        "expm1": expm1,
        "sqrt": sqrt,
        "rsqrt": lambda x: 1 / sqrt(x),
        "reciprocal": lambda x: 1 / x,
        "sigmoid": sigmoid,
        "copysign": copysign,
        "deg2rad": lambda x: x * (math.pi / 180),
        "rad2deg": lambda x: x * (180 / math.pi),
        "sinc": lambda x: where(x.eq(0), 1, apply("sin", x * math.pi) / (x * math.pi)),
        "xlogy": _times_log(log),
        "special_xlog1py": _times_log(log1p),
        "special_entr": lambda x: where(x < 0, -math.inf, where(x.eq(0), 0, -x * log(x))),
        "angle": lambda x: where(x.is_nan(), x, (x < 0).to(x.dtype) * math.pi),
    },
    floating,
)
_table(
    {"hypot": _op("hypot"), "logaddexp": log_add_exp, "logaddexp2": lambda a, b: log_add_exp(a, b, math.log(2))},
    lambda dtype: dtype if dtype.is_floating_point else None,
)
_table({"nextafter": _op("nextafter")}, lambda dtype: dtype if dtype in (torch.float32, torch.float64) else None)


def _scaled(cx: Context, a: Any, b: Any, alpha: Any, sign: int) -> Lazy:
    dtype = promote(a, b)
    require(dtype != torch.bool or (sign > 0 and alpha == 1))
    if isinstance(alpha, int | float) and alpha == 1:
        return elementwise(cx, operator.add if sign > 0 else operator.sub, a, b)
    representable(cx, alpha, dtype)
    factor = element(alpha, dtype)
    return elementwise(cx, lambda x, y: fma(y, factor if sign > 0 else -factor, x), a, b)


@lowers(aten.add.Tensor, aten.add.Scalar, any_sizes=True)
def add(cx: Context, a: Any, b: Any, alpha: Any = 1) -> Lazy:
    return _scaled(cx, a, b, alpha, 1)


@lowers(aten.sub.Tensor, aten.sub.Scalar, any_sizes=True)
def subtract(cx: Context, a: Any, b: Any, alpha: Any = 1) -> Lazy:
    return _scaled(cx, a, b, alpha, -1)


@lowers(aten.rsub.Tensor, aten.rsub.Scalar, any_sizes=True)
def subtract_from(cx: Context, a: Any, b: Any, alpha: Any = 1) -> Lazy:
    return _scaled(cx, b, a, alpha, -1)


@lowers(aten.addcmul.default, any_sizes=True)
def add_product(cx: Context, x: Lazy, a: Lazy, b: Lazy, *, value: Any = 1) -> Lazy:
    dtype = promote(x, a, b)
    require(dtype != torch.bool)
    return elementwise(cx, lambda x, a, b: x + element(value, widened(dtype)) * a * b, x, a, b)


@lowers(aten.addcdiv.default, any_sizes=True)
def add_quotient(cx: Context, x: Lazy, a: Lazy, b: Lazy, *, value: Any = 1) -> Lazy:
    require(a.dtype.is_floating_point or b.dtype.is_floating_point)
    return elementwise(cx, lambda x, a, b: x + element(value, x.dtype) * a / b, x, a, b)


@lowers(aten.lerp.Scalar, aten.lerp.Tensor, any_sizes=True)
def interpolate(cx: Context, start: Lazy, end: Lazy, weight: Any) -> Lazy:
    """It starts from the nearer end, so that a weight of 0 or 1 gives that end exactly."""

    def between(a: Term, b: Term, w: Term) -> Term:
        near = abs(w) < 0.5
        return fma(where(near, w, w - 1), b - a, where(near, a, b))

    require(start.dtype.is_floating_point and start.dtype == end.dtype)
    return elementwise(cx, between, start, end, weight, exact=True)


@lowers(aten.clamp.default, aten.clamp.Tensor, any_sizes=True)
def clamp(cx: Context, x: Lazy, min: Any = None, max: Any = None) -> Lazy:
    steps = [(bound, function) for bound, function in ((min, larger), (max, smaller)) if bound is not None]
    bounds = [bound for bound, _ in steps]
    dtype = promote(x, *bounds)
    require(steps and dtype != torch.bool)
    for bound in bounds:
        representable(cx, bound, dtype)

    def bounded(value: Term, *limits: Term) -> Term:
        for limit, (_, function) in zip(limits, steps, strict=True):
            value = function(value, limit)
        return value

    return elementwise(cx, bounded, x, *bounds)


@lowers(aten.clamp_min.default, aten.clamp_min.Tensor, any_sizes=True)
def clamp_min(cx: Context, x: Lazy, bound: Any) -> Lazy:
    return clamp(cx, x, min=bound)


@lowers(aten.clamp_max.default, aten.clamp_max.Tensor, any_sizes=True)
def clamp_max(cx: Context, x: Lazy, bound: Any) -> Lazy:
    return clamp(cx, x, max=bound)


@lowers(aten.where.self, any_sizes=True)
def select(cx: Context, condition: Lazy, a: Any, b: Any, dtype: torch.dtype | None = None) -> Lazy:
    require(condition.dtype == torch.bool)
    common = dtype or promote(a, b)
    return cx.pointwise(lambda c, x, y: where(c, element(x, common), element(y, common)), condition, a, b, dtype=common)


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor, any_sizes=True)
def masked_fill(cx: Context, x: Lazy, mask: Lazy, value: Any) -> Lazy:
    require(not isinstance(value, Lazy) or torch.promote_types(value.dtype, x.dtype) == x.dtype)  # it may overflow
    representable(cx, value, x.dtype)
    return select(cx, mask, value, x, x.dtype)


@lowers(aten.nan_to_num.default, any_sizes=True)
def nan_to_num(cx: Context, x: Lazy, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Lazy:
    if not x.dtype.is_floating_point:
        return x
    limits = torch.finfo(x.dtype)
    given = zip((nan, posinf, neginf), (0.0, limits.max, limits.min), strict=True)

    def finite(value: Term, for_nan: Term, high: Term, low: Term) -> Term:
        return where(value.is_nan(), for_nan, where(value.eq(math.inf), high, where(value.eq(-math.inf), low, value)))

    return elementwise(cx, finite, x, *[default if value is None else value for value, default in given])


@lowers(aten.round.decimals, any_sizes=True)
def round_to(cx: Context, x: Lazy, *, decimals: int) -> Lazy:
    require(x.dtype.is_floating_point and abs(static(decimals)[0]) < 300)
    unit = constant(10.0 ** abs(decimals), widened(x.dtype))
    if decimals < 0:
        return elementwise(cx, lambda value: apply("round", value / unit) * unit, x)
    return elementwise(cx, lambda value: apply("round", value * unit) / unit, x)


@lowers(aten.logit.default, any_sizes=True)
def logit(cx: Context, x: Lazy, eps: float | None = None) -> Lazy:
    dtype = floating(x.dtype)
    require(eps is None or (dtype not in HALVES and static(eps)[0] <= 0.5))

    def log_odds(p: Term) -> Term:
        if eps is not None and eps >= 0:
            p = smaller(larger(p, eps), 1 - constant(eps, dtype))
        return log(p / (1 - p))

    return elementwise(cx, log_odds, x, dtype=dtype)


@lowers(*overloads("_assert_async", "default", "msg"))
def assert_true(cx: Context, condition: Lazy, *_: Any) -> None:
    require(all(size == 1 for size in condition.sizes))
    cx.check(lambda value: value.to(torch.bool), condition)
