"""Factories: constant tensors and ranges."""

from __future__ import annotations

from typing import Any

import torch

from firesteel.loops.ir import INTEGERS
from firesteel.loops.ir.axes import Indices
from firesteel.loops.ir.index import Expr, at_most
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.operators.promotion import ScalarArg, element, full
from firesteel.loops.lower.rules import aten, aten_ops, lowers, require
from firesteel.loops.lower.stages import Computed, Lazy
from firesteel.loops.lower.term_math import fma
from firesteel.loops.lower.terms import Term, from_index, holds, mask_of, where


@lowers(*aten_ops("zeros zeros_like new_zeros zero"), any_sizes=True, value=0)
@lowers(*aten_ops("ones ones_like new_ones"), any_sizes=True, value=1)
@lowers(*aten_ops("full full_like new_full scalar_tensor"), aten.fill.Scalar, any_sizes=True)
def filled(cx: Context, *args: object, value: int | None = None, **options: object) -> Lazy:
    return full(cx, cx.sizes, args[-1] if value is None else value, cx.dtype)


@lowers(aten.empty.memory_format, any_sizes=True)
@lowers(*aten_ops("empty_like empty_strided empty_permuted new_empty new_empty_strided"), any_sizes=True)
def empty(cx: Context, *_: object, **options: object) -> Lazy:
    """Kernels read zeros. ATen gets memory that nothing has written, as when it draws random numbers like it."""
    tensor = filled(cx, value=0)
    assert isinstance(tensor.stage, Computed)
    tensor.stage.undefined = True
    return tensor


@lowers(aten.fill.Tensor)
def fill(cx: Context, x: Lazy, value: Lazy) -> Lazy:
    return cx.cast(value, x.dtype).expand(x.sizes)


@lowers(*aten_ops("arange", "default", "start", "start_step"), any_sizes=True)
def arange(cx: Context, *args: Any, **options: object) -> Lazy:
    start, _, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    whole = all(isinstance(arg, int | Expr) for arg in args)
    require(cx.dtype.is_floating_point or (whole and cx.dtype in INTEGERS), "it makes integers from float bounds")
    if whole:
        return cx.map(cx.sizes, lambda at: from_index(start + at[0] * step), cx.dtype)
    first, stride = element(start, torch.float64), element(step, torch.float64)
    return cx.map(cx.sizes, lambda at: first + stride * from_index(at[0]).to(torch.float64), cx.dtype)


@lowers(aten.eye.default, aten.eye.m)
def eye(cx: Context, *_: object, **options: object) -> Lazy:
    return cx.map(cx.sizes, lambda at: holds(mask_of((at[1] - at[0], 0, 1))), cx.dtype)


@lowers(aten.linspace.default)
def linspace(cx: Context, start: ScalarArg, end: ScalarArg, _: object, **options: object) -> Lazy:
    """Count each half from its own end, so that both ends are exact."""
    require(cx.dtype in (torch.float32, torch.float64), "its dtype is not float32 or float64")
    first, last = element(start, cx.dtype), element(end, cx.dtype)
    (count,) = cx.sizes
    if count == 1:
        return cx.map(cx.sizes, lambda _: first)
    require(at_most(2, count), "it may have fewer than two steps")
    step = (last - first) / element(count - 1, cx.dtype)

    def value(at: Indices) -> Term:
        rising = fma(step, element(at[0], cx.dtype), first)
        falling = fma(-step, element(count - 1 - at[0], cx.dtype), last)
        return where(holds(mask_of((at[0], None, count // 2))), rising, falling)

    return cx.map(cx.sizes, value)
