"""Substitutes for the functions and derivatives whose code path on fake tensors is not the one that eager takes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from firesteel.torch_api.dispatch_modes import eager_kernels
from firesteel.torch_api.symbolic import unbacked_scalars

_UPSAMPLERS = {"nearest": "upsample_nearest", "nearest-exact": "_upsample_nearest_exact"}
_UPSAMPLERS |= {mode: f"upsample_{mode}" for mode in ("linear", "bilinear", "trilinear", "bicubic")}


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
    """Call ATen's kernel. For symbolic sizes torch traces a formula that rounds differently and makes NaN of inf."""
    given = None if recompute_scale_factor else scale_factor
    factors = list(given) if isinstance(given, (tuple, list)) else [given] * (input.ndim - 2)
    if mode not in _UPSAMPLERS or antialias or unbacked_scalars(sizes) or not input.is_cpu:
        return None
    if not all(each is None or type(each) in (int, float) for each in factors):
        return None
    op = getattr(torch.ops.aten, f"{_UPSAMPLERS[mode]}{input.ndim - 2}d").default
    corners = [] if mode.startswith("nearest") else [bool(align_corners)]
    with eager_kernels():
        return op(input, sizes[2:], *corners, *factors)


def _max_pool1d(function: Callable[..., Tensor], sizes: Sequence[Any], *args: Any, **kwargs: Any) -> Tensor:
    """Give a contiguous result where no gradient is needed, as eager's special kernel for that case does."""
    result = function(*args, **kwargs)
    return result.contiguous() if result.is_cpu and not result.requires_grad else result


def _check_quantiles(sizes: Sequence[Any], input: Tensor, q: object, *args: Any, **kwargs: Any) -> None:
    """Add the range check that ATen skips for fakes."""
    if isinstance(q, Tensor) and input.is_cpu:
        torch.ops.aten._assert_async(((q >= 0) & (q <= 1)).all())


# Each takes the sizes of the result and then the call's own arguments, and gives None for a call that it leaves alone.
SUBSTITUTES: dict[Any, Callable[..., Tensor | None]] = {
    functional.interpolate: _interpolate,
    functional.upsample: _interpolate,
    functional.upsample_nearest: _interpolate,
    functional.upsample_bilinear: functools.partial(_interpolate, mode="bilinear", align_corners=True),
    **{each: functools.partial(_max_pool1d, each) for each in (functional.max_pool1d, torch.max_pool1d)},
    **dict.fromkeys([torch.quantile, torch.nanquantile, "quantile", "nanquantile"], _check_quantiles),
}


def _prod_backward(function: Any, gradient: Tensor) -> Tensor:
    """Divide unless there is a zero, as eager does. On fakes, autograd always takes the way that is safe for zeros."""
    safe = function(gradient)
    x, result = function._saved_self, function._saved_result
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
DERIVATIVES: dict[str, Callable[..., Tensor]] = dict.fromkeys(["ProdBackward0", "ProdBackward1"], _prod_backward)
