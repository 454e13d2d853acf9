"""Activation functions and their derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from firesteel.loops import ir
from firesteel.loops.ir.index import Expr
from firesteel.loops.lower.axes import replaced
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.lazy import Lazy
from firesteel.loops.lower.operators.joins import concatenate
from firesteel.loops.lower.operators.promotion import aten, element, elementwise, fits, on_the_cpu, overloads, promote
from firesteel.loops.lower.operators.views import narrow
from firesteel.loops.lower.rules import lowers, require, static
from firesteel.loops.lower.terms import (
    HALVES,
    INTEGERS,
    Term,
    clamp,
    constant,
    erf,
    exp,
    expm1,
    fma,
    larger,
    log1p,
    sigmoid,
    smaller,
    tanh,
    where,
    widened,
)

Function = Callable[..., Term]

FEWEST_IN_VECTORS = 16
_GELU_SLOPE, _GELU_CUBE = math.sqrt(2 / math.pi), 0.044715


def activation(
    names: str, rounded: bool = False, integers: bool = False, by_loop: bool = False
) -> Callable[[Function], Function]:
    """Registers a function of floats, or of `integers` too. Its other parameters, which follow those, are the settings.

    Settings that are compared with 16-bit elements are `rounded` to 16 bits by some operators and not by others.
    What ATen makes of a NaN may differ `by_loop`. The function is then told whether ATen would work `in_vectors`.
    """

    def register(function: Function) -> Function:
        def rule(cx: Context, *args: Any, **kwargs: Any) -> Lazy:
            tensors = [arg for arg in args if isinstance(arg, Lazy)]
            dtype = promote(*tensors)
            whole = integers and dtype in INTEGERS and len(args) == 3
            require(dtype.is_floating_point or (whole and all(type(n) is int and fits(n, dtype) for n in args[1:])))

            def setting(value: Any) -> Any:
                is_run_time = isinstance(value, ir.Scalar | Expr)
                if is_run_time or (rounded and dtype in HALVES and isinstance(value, float)):
                    return element(value, dtype if rounded else widened(dtype))
                return value

            settings, named = (
                [setting(arg) for arg in args if not isinstance(arg, Lazy)],
                {k: setting(v) for k, v in kwargs.items()},
            )
            named |= {"in_vectors": on_the_cpu(cx) and cx.count(cx.sizes) >= FEWEST_IN_VECTORS} if by_loop else {}
            return elementwise(cx, lambda *elements: function(*elements, *settings, **named), *tensors)

        lowers(*overloads(names), any_sizes=True)(rule)
        return function

    return register


@lowers(aten.relu.default, any_sizes=True)
def relu(cx: Context, x: Lazy) -> Lazy:
    require(x.dtype != torch.bool)
    return elementwise(cx, lambda value: larger(value, 0), x)


@activation("threshold", integers=True)
def threshold(x: Term, limit: Any, value: Any) -> Term:
    return where(x <= limit, value, x)


@activation("threshold_backward")
def threshold_backward(gradient: Term, x: Term, limit: Any) -> Term:
    return where(x <= limit, 0, gradient)


@activation("leaky_relu")
def leaky_relu(x: Term, slope: Any = 0.01) -> Term:
    return where(x > 0, x, x * slope)


@activation("leaky_relu_backward")
def leaky_relu_backward(gradient: Term, x: Term, slope: Any, is_result: bool) -> Term:
    require(not is_result or (isinstance(slope, int | float) and slope >= 0))
    return where(x > 0, gradient, gradient * slope)


@activation("_prelu_kernel")
def prelu(x: Term, weight: Term) -> Term:
    return where(x > 0, x, x * weight)


@lowers(aten._prelu_kernel_backward.default, any_sizes=True)
def prelu_backward(cx: Context, gradient: Lazy, x: Lazy, weight: Lazy) -> tuple[Lazy, Lazy]:
    require(x.dtype.is_floating_point)
    for_input = elementwise(cx, lambda g, value, w: where(value > 0, g, g * w), gradient, x, weight)
    return for_input, elementwise(cx, lambda g, value: where(value > 0, 0, g * value), gradient, x)


@activation("hardtanh", integers=True)
def hardtanh(x: Term, low: Any = -1, high: Any = 1) -> Term:
    return clamp(x, low, high)


@activation("hardtanh_backward", by_loop=True)
def hardtanh_backward(gradient: Term, x: Term, low: Any, high: Any, *, in_vectors: bool) -> Term:
    return where((x > low) & (x < high), gradient, 0) if in_vectors else where((x <= low) | (x >= high), 0, gradient)


@activation("hardsigmoid")
def hardsigmoid(x: Term) -> Term:
    return clamp(x + 3, 0, 6) / 6


@activation("hardsigmoid_backward")
def hardsigmoid_backward(gradient: Term, x: Term) -> Term:
    return where((x > -3) & (x < 3), gradient * (1 / 6), 0)


@activation("hardswish")
def hardswish(x: Term) -> Term:
    return x * clamp(x + 3, 0, 6) / 6


@activation("hardswish_backward", by_loop=True)
def hardswish_backward(gradient: Term, x: Term, *, in_vectors: bool) -> Term:
    return where(x <= -3, 0, where(x >= 3 if in_vectors else ~(x < 3), gradient, gradient * (x / 3 + 0.5)))


@activation("hardshrink", rounded=True)
def hardshrink(x: Term, width: Any = 0.5) -> Term:
    return where(abs(x) <= width, 0, x)


@activation("softshrink")
def softshrink(x: Term, width: Any = 0.5) -> Term:
    require(0 <= static(width)[0] <= torch.finfo(torch.float16).max)
    return where(x > width, x - width, where(x < -width, x + width, x * 0))


@activation("hardshrink_backward softshrink_backward", rounded=True, by_loop=True)
def shrink_backward(gradient: Term, x: Term, width: Any, *, in_vectors: bool) -> Term:
    return where(abs(x) > width, gradient, 0) if in_vectors else where(abs(x) <= width, 0, gradient)


@activation("elu")
def elu(x: Term, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Term:
    return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


@activation("celu")
def celu(x: Term, alpha: Any = 1.0) -> Term:
    require(isinstance(alpha, int | float) and alpha != 0)
    return elu(x, alpha, 1, 1 / alpha)


@activation("elu_backward")
def elu_backward(gradient: Term, x: Term, alpha: Any, scale: Any, input_scale: Any, is_result: bool) -> Term:
    require(not is_result or (isinstance(alpha, int | float) and alpha >= 0))
    below = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return where(x <= 0, gradient * input_scale * below, gradient * scale)


@activation("softplus")
def softplus(x: Term, beta: Any = 1, limit: Any = 20) -> Term:
    return where(x * beta > limit, x, log1p(exp(x * beta)) / beta)


@activation("softplus_backward")
def softplus_backward(gradient: Term, x: Term, beta: Any, limit: Any) -> Term:
    return where(x * beta > limit, gradient, gradient * sigmoid(x * beta))


@activation("silu")
def silu(x: Term) -> Term:
    return x / (1 + exp(-x))


@activation("silu_backward")
def silu_backward(gradient: Term, x: Term) -> Term:
    gate = sigmoid(x)
    return gradient * gate * fma(x, 1 - gate, 1)


@activation("mish")
def mish(x: Term) -> Term:
    return x * tanh(log1p(exp(x)))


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


@activation("sigmoid_backward")
def sigmoid_backward(gradient: Term, result: Term) -> Term:
    return gradient * (1 - result) * result


@activation("tanh_backward")
def tanh_backward(gradient: Term, result: Term) -> Term:
    return gradient * (1 - result * result)


@lowers(aten.log_sigmoid_forward.default, any_sizes=True)
def log_sigmoid(cx: Context, x: Lazy) -> tuple[Lazy, Lazy]:
    require(x.dtype.is_floating_point and x.dtype not in HALVES)
    decay = elementwise(cx, lambda value: exp(-abs(value)), x)
    result = elementwise(cx, lambda value, small: smaller(value, 0) - log1p(small), x, decay)
    kept = cx.symbols.indices(cx.node.meta["val"][1].shape)  # a GPU keeps nothing for the backward pass
    return result, cx.map(kept, lambda _: constant(0, x.dtype)) if kept == (0,) else decay


@lowers(aten.log_sigmoid_backward.default, any_sizes=True)
def log_sigmoid_backward(cx: Context, gradient: Lazy, x: Lazy, _: Lazy) -> Lazy:
    require(promote(gradient, x).is_floating_point)
    return elementwise(cx, lambda slope, value: slope * sigmoid(-value), gradient, x)


@activation("native_dropout_backward")
def dropout_backward(gradient: Term, kept: Term, scale: Any) -> Term:
    return gradient * kept * scale


@lowers(aten.glu.default)
def gated(cx: Context, x: Lazy, dim: int = -1) -> Lazy:
    require(x.dtype.is_floating_point)
    axis = dim % x.rank
    gate = x.view(cx.sizes, lambda point: replaced(point, axis, point[axis] + cx.sizes[axis]))
    return elementwise(cx, lambda a, b: a * sigmoid(b), x.view(cx.sizes, lambda point: point), gate)


@lowers(aten.glu_backward.default)
def gated_backward(cx: Context, gradient: Lazy, x: Lazy, dim: int) -> Lazy:
    require(x.dtype.is_floating_point and x.dtype == gradient.dtype)
    axis = dim % x.rank
    value, gate = (narrow(x, axis, first, gradient.sizes[axis]) for first in (0, gradient.sizes[axis]))
    opening = cx.pointwise(sigmoid, gate)
    for_value = cx.pointwise(Term.__mul__, gradient, opening)
    for_gate = cx.pointwise(lambda g, a, s: (1 - s) * s * a * g, gradient, value, opening)
    return concatenate(cx, [for_value, for_gate], axis)


@activation("logit_backward")
def logit_backward(gradient: Term, x: Term, eps: Any = None) -> Term:
    low, outside = (0, math.nan) if eps is None or static(eps)[0] < 0 else (eps, 0)
    return where((x < low) | (x > 1 - constant(low, x.dtype)), outside, gradient / (x * (1 - x)))
