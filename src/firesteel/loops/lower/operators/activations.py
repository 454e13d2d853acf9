"""Activation functions and their derivatives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from firesteel.loops import ir
from firesteel.loops.ir import HALVES, INTEGERS
from firesteel.loops.ir.index import Expr
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.construction import concatenate
from firesteel.loops.lower.operators.promotion import element, elementwise, fits, promote, require_float, times
from firesteel.loops.lower.operators.views import narrow
from firesteel.loops.lower.rules import Reason, aten, aten_ops, lowers, require, static
from firesteel.loops.lower.stages import Lazy
from firesteel.loops.lower.term_math import clamp, erf, exp, expm1, fma, larger, log1p, sigmoid, smaller, tanh
from firesteel.loops.lower.terms import Operand, Term, TermFunction, constant, where, widened
from firesteel.torch_api.dispatch_modes import real_tensors

ATEN_VECTORIZES_FROM = 16  # elements; eager takes a scalar loop for fewer
NOT_INVERTIBLE = "it works from the result, with a slope or an alpha that may be negative"
_GELU_SLOPE, _GELU_CUBE = math.sqrt(2 / math.pi), 0.044715


@functools.cache
def _has_scalar_answers() -> bool:
    """Whether ATen's scalar loops treat a NaN in their own way. In torch 2.16 they follow the vector loops."""
    with real_tensors():
        nan = torch.full([1], math.nan, dtype=torch.float32, device="cpu")
        return bool(aten.hardtanh_backward(torch.ones_like(nan), nan, 0, 1))


def activation(
    names: str, rounded: bool = False, integers: bool = False, by_loop: bool = False
) -> Callable[[TermFunction], TermFunction]:
    """Register a function of float elements, or of `integers` too. Its remaining parameters are the settings.

    Settings that are compared with 16-bit elements are `rounded` to 16 bits by some operators and not by others.
    With `by_loop`, ATen's scalar and vector loops treat a NaN differently, and `in_vectors` says which would run.
    """

    def register(function: TermFunction) -> TermFunction:
        def rule(cx: Context, *args: Any, **kwargs: Any) -> Lazy:
            tensors = [arg for arg in args if isinstance(arg, Lazy)]
            dtype = promote(*tensors)
            whole = integers and dtype in INTEGERS and len(args) == 3
            whole = whole and all(type(n) is int and fits(n, dtype) for n in args[1:])
            require(dtype.is_floating_point or whole, Reason.NOT_FLOAT)

            def setting(value: object) -> object:
                is_run_time = isinstance(value, ir.Scalar | Expr)
                if is_run_time or (rounded and dtype in HALVES and isinstance(value, float)):
                    return element(value, dtype if rounded else widened(dtype))
                return value

            settings = [setting(arg) for arg in args if not isinstance(arg, Lazy)]
            named = {name: setting(value) for name, value in kwargs.items()}
            if by_loop:
                is_long = cx.count(cx.sizes) >= ATEN_VECTORIZES_FROM
                named["in_vectors"] = cx.on_the_cpu and (is_long or not _has_scalar_answers())
            return elementwise(cx, lambda *elements: function(*elements, *settings, **named), *tensors)

        lowers(*aten_ops(names), any_sizes=True)(rule)
        return function

    return register


_FORMULAS: dict[str, TermFunction] = {  # `g` is the gradient of the result `y`
    "threshold_backward": lambda g, x, limit: where(x <= limit, 0, g),
    "leaky_relu _prelu_kernel": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "hardsigmoid": lambda x: clamp(x + 3, 0, 6) / 6,
    "hardsigmoid_backward": lambda g, x: where((x > -3) & (x < 3), g * (1 / 6), 0),
    "hardswish": lambda x: x * clamp(x + 3, 0, 6) / 6,
    "softplus": lambda x, beta=1, limit=20: where(x * beta > limit, x, log1p(exp(x * beta)) / beta),
    "softplus_backward": lambda g, x, beta, limit: where(x * beta > limit, g, g * sigmoid(x * beta)),
    "silu": lambda x: x / (1 + exp(-x)),
    "mish": lambda x: x * tanh(log1p(exp(x))),
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "native_dropout_backward": lambda g, kept, scale: g * kept * scale,
}
for _names, _formula in _FORMULAS.items():
    activation(_names)(_formula)


@lowers(aten.relu.default, any_sizes=True)
def relu(cx: Context, x: Lazy) -> Lazy:
    require(x.dtype != torch.bool, Reason.IS_BOOL)
    return elementwise(cx, lambda value: larger(value, 0), x)


@activation("threshold", integers=True)
def threshold(x: Term, limit: Operand, value: Operand) -> Term:
    return where(x <= limit, value, x)


@activation("leaky_relu_backward")
def leaky_relu_backward(gradient: Term, x: Term, slope: Operand, is_result: bool) -> Term:
    require(not is_result or (isinstance(slope, int | float) and slope >= 0), NOT_INVERTIBLE)
    return where(x > 0, gradient, gradient * slope)


@lowers(aten._prelu_kernel_backward.default, any_sizes=True)
def prelu_backward(cx: Context, gradient: Lazy, x: Lazy, weight: Lazy) -> tuple[Lazy, Lazy]:
    require_float(x)
    for_input = elementwise(cx, lambda g, value, w: where(value > 0, g, g * w), gradient, x, weight)
    return for_input, elementwise(cx, lambda g, value: where(value > 0, 0, g * value), gradient, x)


@activation("hardtanh", integers=True)
def hardtanh(x: Term, low: Operand = -1, high: Operand = 1) -> Term:
    return clamp(x, low, high)


@activation("hardtanh_backward", by_loop=True)
def hardtanh_backward(gradient: Term, x: Term, low: Operand, high: Operand, *, in_vectors: bool) -> Term:
    return where((x > low) & (x < high), gradient, 0) if in_vectors else where((x <= low) | (x >= high), 0, gradient)


@activation("hardswish_backward", by_loop=True)
def hardswish_backward(gradient: Term, x: Term, *, in_vectors: bool) -> Term:
    return where(x <= -3, 0, where(x >= 3 if in_vectors else ~(x < 3), gradient, gradient * (x / 3 + 0.5)))


@activation("hardshrink", rounded=True)
def hardshrink(x: Term, width: Operand = 0.5) -> Term:
    return where(abs(x) <= width, 0, x)


@activation("softshrink")
def softshrink(x: Term, width: Operand = 0.5) -> Term:
    require(0 <= static(width)[0] <= torch.finfo(torch.float16).max, "lambda is negative, or too large for float16")
    return where(x > width, x - width, where(x < -width, x + width, x * 0))


@activation("hardshrink_backward softshrink_backward", rounded=True, by_loop=True)
def shrink_backward(gradient: Term, x: Term, width: Operand, *, in_vectors: bool) -> Term:
    return where(abs(x) > width, gradient, 0) if in_vectors else where(abs(x) <= width, 0, gradient)


@activation("elu")
def elu(x: Term, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Term:
    return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


@activation("celu")
def celu(x: Term, alpha: Operand = 1.0) -> Term:
    require(static(alpha)[0] != 0, "alpha is 0")
    return elu(x, alpha, 1, 1 / alpha)


@activation("elu_backward", by_loop=True)
def elu_backward(
    gradient: Term, x: Term, alpha: Operand, scale: Operand, input_scale: Operand, is_result: bool, *, in_vectors: bool
) -> Term:
    require(not is_result or (isinstance(alpha, int | float) and alpha >= 0), NOT_INVERTIBLE)
    below = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return where(~(x > 0) if in_vectors else x <= 0, gradient * input_scale * below, gradient * scale)


@activation("silu_backward")
def silu_backward(gradient: Term, x: Term) -> Term:
    gate = sigmoid(x)
    return gradient * gate * fma(x, 1 - gate, 1)


@activation("mish_backward")
def mish_backward(gradient: Term, x: Term) -> Term:
    gate = tanh(log1p(exp(x)))
    return gradient * (gate + x * sigmoid(x) * (1 - gate * gate))


def _gelu_gate(x: Term, approximate: str) -> Term:
    if approximate == "tanh":
        return tanh(_GELU_SLOPE * fma(x * x * x, _GELU_CUBE, x))
    return erf(x * math.sqrt(0.5))


@activation("gelu")
def gelu(x: Term, *, approximate: str = "none") -> Term:
    return x * 0.5 * (1 + _gelu_gate(x, approximate))


@activation("gelu_backward")
def gelu_backward(gradient: Term, x: Term, *, approximate: str = "none") -> Term:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        density = 0.5 * (1 - gate * gate) * (_GELU_SLOPE * fma(x * x, 3 * _GELU_CUBE, 1))
    else:
        density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return gradient * fma(x, density, 0.5 * (1 + gate))


@lowers(aten.log_sigmoid_forward.default, any_sizes=True)
def log_sigmoid(cx: Context, x: Lazy) -> tuple[Lazy, Lazy]:
    require(x.dtype in (torch.float32, torch.float64), "its input is not float32 or float64")
    decay = elementwise(cx, lambda value: exp(-abs(value)), x)
    result = elementwise(cx, lambda value, small: smaller(value, 0) - log1p(small), x, decay)
    kept = cx.symbols.indices(cx.example[1].shape)  # a GPU keeps nothing for the backward pass
    return result, cx.map(kept, lambda _: constant(0, x.dtype)) if kept == (0,) else decay


@lowers(aten.log_sigmoid_backward.default, any_sizes=True)
def log_sigmoid_backward(cx: Context, gradient: Lazy, x: Lazy, _: Lazy) -> Lazy:
    require(promote(gradient, x).is_floating_point, Reason.NOT_FLOAT)
    return elementwise(cx, lambda slope, value: slope * sigmoid(-value), gradient, x)


@lowers(aten.glu.default)
def glu(cx: Context, x: Lazy, dim: int = -1) -> Lazy:
    require_float(x)
    axis = dim % x.rank
    value, gate = (narrow(x, axis, first, cx.sizes[axis]) for first in (0, cx.sizes[axis]))
    return elementwise(cx, lambda a, b: a * sigmoid(b), value, gate)


@lowers(aten.glu_backward.default)
def glu_backward(cx: Context, gradient: Lazy, x: Lazy, dim: int) -> Lazy:
    require_float(x, gradient)
    axis = dim % x.rank
    value, gate = (narrow(x, axis, first, gradient.sizes[axis]) for first in (0, gradient.sizes[axis]))
    opening = cx.pointwise(sigmoid, gate)
    for_value = times(cx, gradient, opening)
    for_gate = cx.pointwise(lambda g, a, s: (1 - s) * s * a * g, gradient, value, opening)
    return concatenate(cx, [for_value, for_gate], axis)


@activation("logit_backward")
def logit_backward(gradient: Term, x: Term, eps: float | None = None) -> Term:
    low, outside = (0, math.nan) if eps is None or static(eps)[0] < 0 else (eps, 0)
    return where((x < low) | (x > 1 - constant(low, x.dtype)), outside, gradient / (x * (1 - x)))
