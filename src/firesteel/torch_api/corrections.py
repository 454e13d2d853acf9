"""What CPU operators give, where torch's fake kernels lay it out otherwise than eager or take no symbolic sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

Ask = Callable[[], Any]  # gives the answer of torch's fake kernel
Correction = Callable[..., Any]  # takes that, and the operator's arguments


def _in_format_of(x: Tensor, sizes: Sequence[Any], dtype: torch.dtype) -> Tensor:
    with x.fake_mode:  # type: ignore[attr-defined]
        return torch.empty(sizes, dtype=dtype, device="cpu", memory_format=suggest_memory_format(x))


def _as_first_operand(ask: Ask, x: Tensor, *_: Any, **__: Any) -> Tensor:
    result = ask()
    return _in_format_of(x, result.shape, result.dtype)


def _contiguous(ask: Ask, *_: Any, **__: Any) -> Tensor:
    result = ask()
    with result.fake_mode:
        return torch.empty(result.shape, dtype=result.dtype, device="cpu")


def _resized(ask: Ask, x: Tensor, size: Sequence[Any], *_: Any, **__: Any) -> Any:
    sizes = [*x.shape[:2], *size]
    return ask() if all(type(each) is int for each in (*sizes, *x.shape)) else _in_format_of(x, sizes, x.dtype)


def _resized_back(ask: Ask, gradient: Tensor, _: Any, sizes: Sequence[Any], *__: Any, **___: Any) -> Tensor:
    return _in_format_of(gradient, sizes, gradient.dtype)


_RESIZERS = """
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    """.split()

CORRECTIONS: dict[str, Correction] = {
    **dict.fromkeys([f"aten::{name}" for name in _RESIZERS], _resized),
    **dict.fromkeys([f"aten::{name}_backward" for name in _RESIZERS], _resized_back),
    **dict.fromkeys(["aten::grid_sampler_2d", "aten::grid_sampler_3d"], _contiguous),
    "aten::max_unpool2d": _as_first_operand,
}
