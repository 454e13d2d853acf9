"""Tensors that are made from nothing."""

from __future__ import annotations

from typing import Any

import torch

from firesteel.loops.ir.index import Expr, at_most
from firesteel.loops.lower.axes import Indices
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.lazy import Computed, Lazy
from firesteel.loops.lower.operators.promotion import aten, element, overloads, representable
from firesteel.loops.lower.rules import lowers, require
from firesteel.loops.lower.terms import INTEGERS, Term, fma, holds, mask_of, position, where


def filled(cx: Context, value: Any, options: dict[str, Any]) -> Lazy:
    require(not options.get("pin_memory"))
    representable(cx, value, cx.dtype)
    return cx.map(cx.sizes, lambda _: element(value, cx.dtype), cx.dtype)


@lowers(aten.empty.memory_format, any_sizes=True)
@lowers(*overloads("empty_like empty_strided empty_permuted new_empty new_empty_strided"), any_sizes=True)
def empty(cx: Context, *_: Any, **options: Any) -> Lazy:
    """Kernels read zeros. ATen gets memory that nothing has written, as when it draws random numbers like it."""
    tensor = filled(cx, 0, options)
    assert isinstance(tensor.stage, Computed)
    tensor.stage.undefined = True
    return tensor


@lowers(*overloads("zeros zeros_like new_zeros zero"), any_sizes=True)
def zeros(cx: Context, *_: Any, **options: Any) -> Lazy:
    return filled(cx, 0, options)


@lowers(*overloads("ones ones_like new_ones"), any_sizes=True)
def ones(cx: Context, *_: Any, **options: Any) -> Lazy:
    return filled(cx, 1, options)


@lowers(*overloads("full full_like new_full scalar_tensor"), aten.fill.Scalar, any_sizes=True)
def full(cx: Context, *args: Any, **options: Any) -> Lazy:
    return filled(cx, args[-1], options)


@lowers(aten.fill.Tensor)
def fill(cx: Context, x: Lazy, value: Lazy) -> Lazy:
    return cx.cast(value, x.dtype).expand(x.sizes)


@lowers(*overloads("arange", "default", "start", "start_step"), any_sizes=True)
def arange(cx: Context, *args: Any, **options: Any) -> Lazy:
    start, _, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    whole = all(isinstance(arg, int | Expr) for arg in args)
    require(not options.get("pin_memory") and (cx.dtype.is_floating_point or (whole and cx.dtype in INTEGERS)))
    if whole:
        return cx.map(cx.sizes, lambda at: position(start + at[0] * step), cx.dtype)
    first, stride = element(start, torch.float64), element(step, torch.float64)
    return cx.map(cx.sizes, lambda at: first + stride * position(at[0]).to(torch.float64), cx.dtype)


@lowers(aten.eye.default, aten.eye.m)
def identity(cx: Context, *_: Any, **options: Any) -> Lazy:
    require(not options.get("pin_memory"))
    return cx.map(cx.sizes, lambda at: holds(mask_of((at[1] - at[0], 0, 1))), cx.dtype)


@lowers(aten.linspace.default)
def evenly_spaced(cx: Context, start: Any, end: Any, _: Any, **options: Any) -> Lazy:
    """Each half is counted from its own end, so that both ends are exact."""
    require(not options.get("pin_memory") and cx.dtype in (torch.float32, torch.float64))
    first, last, (count,) = element(start, cx.dtype), element(end, cx.dtype), cx.sizes
    if count == 1:
        return cx.map(cx.sizes, lambda _: first)
    require(at_most(2, count))
    step = (last - first) / element(count - 1, cx.dtype)

    def value(at: Indices) -> Term:
        rising, falling = (
            fma(step, element(at[0], cx.dtype), first),
            fma(-step, element(count - 1 - at[0], cx.dtype), last),
        )
        return where(holds(mask_of((at[0], None, count // 2))), rising, falling)

    return cx.map(cx.sizes, value)
