"""Functions that take another way through fakes than through real tensors, and how to trace eager's way."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from firesteel.torch_api.dispatch_modes import eager_kernels
from firesteel.torch_api.symbolic import SYMBOLIC, depends_on_data

_NAMES = {"nearest": "upsample_nearest", "nearest-exact": "_upsample_nearest_exact"}
_NAMES |= {mode: f"upsample_{mode}" for mode in ("linear", "bilinear", "trilinear", "bicubic")}


def _interpolate(
    sizes: Sequence[Any],
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | None:
    """With symbolic sizes torch would trace a formula, which rounds integers otherwise and makes NaN of infinities."""
    given = None if recompute_scale_factor else scale_factor
    factors = list(given) if isinstance(given, (tuple, list)) else [given] * (input.ndim - 2)
    is_unknown = any(isinstance(each, SYMBOLIC) and depends_on_data(each) for each in sizes)
    if mode not in _NAMES or antialias or is_unknown or not input.is_cpu:
        return None
    if not all(each is None or type(each) in (int, float) for each in factors):
        return None
    op = getattr(torch.ops.aten, f"{_NAMES[mode]}{input.ndim - 2}d").default
    corners = [] if mode.startswith("nearest") else [bool(align_corners)]
    with eager_kernels():
        result: Tensor = op(input, sizes[2:], *corners, *factors)
    return result


def _max_pool1d(function: Callable[..., Tensor], sizes: Sequence[Any], *args: Any, **kwargs: Any) -> Tensor:
    """Where no gradient is needed, eager has a kernel of its own, whose result is contiguous."""
    result = function(*args, **kwargs)
    return result.contiguous() if result.is_cpu and not result.requires_grad else result


def _check_fractions(sizes: Sequence[Any], input: Tensor, q: Any, *args: Any, **kwargs: Any) -> None:
    """ATen leaves this check out for fakes."""
    if isinstance(q, Tensor) and input.is_cpu:
        torch.ops.aten._assert_async(((q >= 0) & (q <= 1)).all())


# Each takes the sizes of the result and then the call's own arguments, and gives None for a call that it leaves alone.
SUBSTITUTES: dict[Any, Callable[..., Tensor | None]] = {
    functional.interpolate: _interpolate,
    functional.upsample: _interpolate,
    functional.upsample_nearest: _interpolate,
    functional.upsample_bilinear: functools.partial(_interpolate, mode="bilinear", align_corners=True),
    **{each: functools.partial(_max_pool1d, each) for each in (functional.max_pool1d, torch.max_pool1d)},
    **dict.fromkeys([torch.quantile, torch.nanquantile, "quantile", "nanquantile"], _check_fractions),
}


def _product_gradient(function: Any, gradient: Tensor) -> Tensor:
    """Through fakes, autograd takes the way that is safe for zeros. Eager divides, unless it finds a zero."""
    safe, x, result = function(gradient), function._saved_self, function._saved_result
    if x.ndim == 0 or not x.is_floating_point():
        return safe
    zeros = (x == 0).sum()
    if function.name() == "ProdBackward0":
        safe = safe.where(zeros == 1, 0)
    elif not function._saved_keepdim:
        axis = ctypes.c_int64(function._saved_dim).value  # it comes unsigned
        gradient, result = gradient.unsqueeze(axis), result.unsqueeze(axis)
    return safe.where(zeros > 0, (gradient * (result / x)).to(safe.dtype))


# By the name of an autograd function. Each takes that function, and then its gradients.
DERIVATIVES: dict[str, Callable[..., Tensor]] = dict.fromkeys(["ProdBackward0", "ProdBackward1"], _product_gradient)
