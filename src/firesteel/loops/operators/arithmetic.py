"""Arithmetic, comparison, logic and the math functions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from firesteel.loops import ir
from firesteel.loops.context import Context
from firesteel.loops.lazy import Lazy
from firesteel.loops.operators.promotion import aten, element, elementwise, floating, overloads, promote, representable
from firesteel.loops.rules import lowers, require
from firesteel.loops.terms import (
    HALVES,
    INTEGERS,
    Term,
    apply,
    constant,
    copysign,
    exp,
    expm1,
    floor,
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

Function = Callable[..., Term]
_FORMS = "default", "Tensor", "Scalar", "Scalar_Tensor", "Tensor_Scalar", "Scalar_Self", "Scalar_Other"


def _table(functions: dict[str, Function], dtype_of: Callable[[torch.dtype], torch.dtype | None]) -> None:
    """`dtype_of` takes the promoted dtype to the one that is computed in, or to None if it is not supported."""
    for names, function in functions.items():

        def rule(cx: Context, *operands: Any, function: Function = function) -> Lazy:
            dtype = dtype_of(promote(*operands))
            require(dtype)
            return elementwise(cx, function, *operands, dtype=dtype)

        lowers(
            *[op for op in overloads(names, *_FORMS) if "Tensor" in str(op._schema.returns[0].type)], any_sizes=True
        )(rule)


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


def _log_add_exp(a: Term, b: Term) -> Term:
    return where(a.eq(b) & abs(a).eq(math.inf), a, larger(a, b) + log1p(exp(-abs(a - b))))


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
    },
    floating,
)
_table({"hypot": _op("hypot"), "logaddexp": _log_add_exp}, lambda dtype: dtype if dtype.is_floating_point else None)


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


@lowers(aten.mul.Tensor, aten.mul.Scalar, any_sizes=True)
def multiply(cx: Context, a: Any, b: Any) -> Lazy:
    return _with_exact_scalar(cx, operator.mul, a, b, promote(a, b))


def _with_exact_scalar(cx: Context, function: Function, a: Any, b: Any, dtype: torch.dtype) -> Lazy:
    """Eager does not round a factor or a divisor to 16 bits if it is one number, even in a tensor."""
    if dtype in HALVES and isinstance(b, Lazy) and all(size == 1 for size in b.sizes):
        return cx.pointwise(lambda x, y: function(element(x, dtype), y.to(torch.float32)), a, b, dtype=dtype)
    return elementwise(cx, function, a, b, dtype=dtype, exact=True)


def _divide_integers(a: Term, b: Term) -> tuple[Term, Term]:
    """The quotient and remainder of C, without its traps. The caller checks for a zero divisor."""
    if b.op == "constant" and b.detail not in (0, -1):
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
    """Python's: the exact remainder is taken off first, so a quotient just below a whole number is not rounded up."""
    rest = _fmod(a, b)
    borrow = _signs_differ(rest, b).to(a.dtype)
    if not a.dtype.is_floating_point:
        return _divide_integers(a, b)[0] - borrow
    near = (a - rest) / b - borrow
    whole = floor(near) + (near - floor(near) > 0.5).to(a.dtype)
    return where(b.eq(0), a / b, where(near.eq(0), copysign(near, a / b), whole))


def _truncating_divide(a: Term, b: Term) -> Term:
    return trunc(a / b) if a.dtype.is_floating_point else _divide_integers(a, b)[0]


def _dividing(cx: Context, a: Any, b: Any) -> torch.dtype:
    dtype = promote(a, b)
    require(dtype != torch.bool and not (dtype in INTEGERS and isinstance(b, int) and b == 0))
    if dtype in INTEGERS and not isinstance(b, int):
        cx.check(lambda divisor: element(divisor, dtype).ne(0), b)
    return dtype


@lowers(*overloads("div", "Tensor", "Scalar", "Tensor_mode", "Scalar_mode"), any_sizes=True)
def divide(cx: Context, a: Any, b: Any, *, rounding_mode: str | None = None) -> Lazy:
    if rounding_mode is None:
        return _with_exact_scalar(cx, operator.truediv, a, b, floating(promote(a, b)))
    require(promote(a, b) not in HALVES)  # eager rounds its steps or not, by the layout of the operands
    function = _floor_divide if rounding_mode == "floor" else _truncating_divide
    return elementwise(cx, function, a, b, dtype=_dividing(cx, a, b))


@lowers(aten.floor_divide.default, aten.floor_divide.Scalar, any_sizes=True)
def floor_divide(cx: Context, a: Any, b: Any) -> Lazy:
    return divide(cx, a, b, rounding_mode="floor")


@lowers(*overloads("remainder", "Tensor", "Scalar", "Scalar_Tensor"), any_sizes=True)
def remainder(cx: Context, a: Any, b: Any) -> Lazy:
    return elementwise(cx, _remainder, a, b, dtype=_dividing(cx, a, b))


@lowers(aten.fmod.Tensor, aten.fmod.Scalar, any_sizes=True)
def fmod(cx: Context, a: Any, b: Any) -> Lazy:
    return elementwise(cx, _fmod, a, b, dtype=_dividing(cx, a, b))


def _whole_power(x: Term, exponent: int) -> Term:
    if exponent < 2:
        return x if exponent else constant(1, x.dtype)
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


_POWERS: dict[float, Function] = {
    **{exponent: functools.partial(_whole_power, exponent=exponent) for exponent in range(4)},
    0.5: sqrt,
    -0.5: lambda x: 1 / sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@lowers(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar, any_sizes=True)
def power(cx: Context, base: Any, exponent: Any) -> Lazy:
    dtype = promote(base, exponent)
    if not dtype.is_floating_point:
        require(dtype != torch.bool and isinstance(exponent, int) and 0 <= exponent < 128)
        return elementwise(cx, lambda x: _whole_power(x, exponent), base, dtype=dtype)
    if isinstance(exponent, int | float) and exponent in _POWERS:
        return elementwise(cx, _POWERS[exponent], base, dtype=dtype)
    return elementwise(cx, _op("pow"), base, exponent)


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
