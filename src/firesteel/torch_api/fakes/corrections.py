"""Corrects torch's fake kernels for CPU operators, where their strides are not eager's or they take no symbols."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

Infer = Callable[[], Any]  # runs torch's fake kernel
Correction = Callable[..., Any]  # takes an Infer, and the operator's arguments


def _new(like: Any, sizes: Sequence[Any], layout: torch.memory_format) -> Tensor:
    with like.fake_mode:
        return torch.empty(sizes, dtype=like.dtype, device="cpu", memory_format=layout)


def _with_first_result_in(layout: torch.memory_format, results: Any) -> Any:
    if isinstance(results, Tensor):
        return _new(results, results.shape, layout)
    return _with_first_result_in(layout, results[0]), *results[1:]


def _contiguous(infer: Infer, *_: Any, **__: Any) -> Any:
    return _with_first_result_in(torch.contiguous_format, infer())


def _as_first_operand(infer: Infer, x: Tensor, *_: Any, **__: Any) -> Any:
    return _with_first_result_in(suggest_memory_format(x), infer())


def _rolled(infer: Infer, x: Tensor, shifts: Any, dims: Any = ()) -> Any:
    return _as_first_operand(infer, x) if dims else infer()


def _resized(infer: Infer, x: Tensor, size: Sequence[Any], *_: Any, **__: Any) -> Any:
    sizes = [*x.shape[:2], *size]
    return (
        infer() if all(type(each) is int for each in (*sizes, *x.shape)) else _new(x, sizes, suggest_memory_format(x))
    )


def _resized_backward(infer: Infer, gradient: Tensor, _: Any, sizes: Sequence[Any], *__: Any, **___: Any) -> Tensor:
    return _new(gradient, sizes, suggest_memory_format(gradient))


def _unique_along(infer: Infer, x: Any, dim: int | None, *_: Any, **__: Any) -> Any:
    """Eager stacks the slices that it keeps, and then moves that axis to its place."""
    values, inverse, counts = infer()
    if dim is None or not x.ndim:
        return values, inverse, counts
    axis = dim % x.ndim  # torch's fake kernel gives too many axes for -1
    kept, others = values.shape[axis], [*x.shape[:axis], *x.shape[axis + 1 :]]
    with x.fake_mode:
        stacked = _new(x, [kept, *others], torch.contiguous_format).movedim(0, axis)
        return x.new_empty_strided(stacked.shape, stacked.stride()), inverse, counts.new_empty([kept])


def _unique_consecutive(
    infer: Infer, x: Tensor, return_inverse: Any = 0, return_counts: Any = 0, dim: Any = None
) -> Any:
    return _unique_along(infer, x, dim)


_CONTIGUOUS = "grid_sampler_2d grid_sampler_3d log_sigmoid_forward nll_loss2d_forward"
_AS_FIRST_OPERAND = """
    _native_batch_norm_legit _native_batch_norm_legit.no_stats _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training channel_shuffle max_unpool2d native_batch_norm reflection_pad2d
    reflection_pad3d replication_pad2d replication_pad3d
    """
_RESIZED = """
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    """
_NAMES: dict[Correction, list[str]] = {
    _contiguous: _CONTIGUOUS.split(),
    _as_first_operand: _AS_FIRST_OPERAND.split(),
    _rolled: ["roll"],
    _unique_along: ["unique_dim"],
    _unique_consecutive: ["unique_consecutive"],
    _resized: _RESIZED.split(),
    _resized_backward: [f"{name}_backward" for name in _RESIZED.split()],
}
CORRECTIONS = {f"aten::{name}": correction for correction, names in _NAMES.items() for name in names}
