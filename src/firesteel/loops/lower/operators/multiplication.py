"""Products, quotients, remainders and powers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from firesteel.loops.lower.context import Context
from firesteel.loops.lower.lazy import Lazy
from firesteel.loops.lower.operators.promotion import aten, element, elementwise, floating, overloads, promote
from firesteel.loops.lower.rules import lowers, require
from firesteel.loops.lower.terms import HALVES, INTEGERS, Term, apply, constant, copysign, floor, sqrt, trunc, where

Function = Callable[..., Term]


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
    **{exponent: functools.partial(_whole_power, exponent=exponent) for exponent in range(7)},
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
    return elementwise(cx, functools.partial(apply, "pow"), base, exponent)
