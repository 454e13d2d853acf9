"""The operators that forward-mode differentiation calls, for a dispatch mode over fakes.

A tangent that is known to be zero is a *zero tensor*, which eager has a dispatch key for: a product with one is zero
even where the other factor is NaN. Fakes cannot have that key, so they are marked, and its kernels are mirrored here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from firesteel.support.strides import last_offset
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api import operators
from firesteel.torch_api.operators import Operator

aten = torch.ops.aten
_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar, aten.dot.default, aten.vdot.default, aten.linalg_cross.default)
_SIGNS = {aten.add.Tensor: 1, aten.add.Scalar: 1, aten.sub.Tensor: -1}
_READ_AS_THEY_ARE = (aten.clone.default, aten.copy_.default, aten.zeros_like.default)


@dataclass
class _Zeros:
    """The mark on a zero tensor and on its views."""

    is_intact: bool = True


def _is_zero(value: object) -> bool:
    return isinstance(value, Tensor) and (mark := vars(value).get("firesteel_zeros")) is not None and mark.is_intact


class ForwardMode:
    """Answers such calls for a mode, whose `proceed` handles any other call."""

    def __init__(self) -> None:
        self._has_zeros = False

    def takes(self, op: Operator, args: Any, kwargs: Any) -> bool:
        return op in _ANSWERS or (self._has_zeros and any(map(_is_zero, leaves((args, kwargs), Tensor))))

    def call(self, mode: Any, proceed: Callable[..., Any], op: Operator, args: Any, kwargs: Any) -> Any:
        if op in _ANSWERS:
            self._has_zeros |= op is aten._efficientzerotensor.default
            with mode:
                return _ANSWERS[op](*args, **kwargs)
        if not isinstance(op, Operator) or op in _READ_AS_THEY_ARE or operators.is_composite(op):
            return _unmarking_writes(proceed, op, args, kwargs)
        if op.is_view:
            views = proceed(op, args, kwargs)
            for view in leaves(views, Tensor):
                vars(view)["firesteel_zeros"] = vars(args[0]).get("firesteel_zeros")
            return views
        if op in _PRODUCTS or (op is aten.div.Tensor and not _is_zero(args[1])):
            like = proceed(op, args, kwargs)
            with mode:
                return _zero_tensor(like.shape, dtype=like.dtype, device=like.device)
        if op in _SIGNS and isinstance(args[1], Tensor):
            like = proceed(op, args, kwargs)
            with mode:
                return _sum(like, args[0], args[1], _SIGNS[op] * kwargs.get("alpha", 1))
        if not operators.written_parameters(op):
            with mode:
                args, kwargs = map_leaves(_materialized, (args, kwargs), Tensor)
        return _unmarking_writes(proceed, op, args, kwargs)


def _unmarking_writes(proceed: Callable[..., Any], op: Operator, args: Any, kwargs: Any) -> Any:
    if isinstance(op, Operator) and operators.works_in_place(op) and _is_zero(args[0]):
        vars(args[0])["firesteel_zeros"].is_intact = False
    return proceed(op, args, kwargs)


def _materialized(tensor: Tensor) -> Tensor:
    return (
        torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape) if _is_zero(tensor) else tensor
    )


def _sum(like: Tensor, first: Tensor, second: Tensor, alpha: Any) -> Tensor:
    if _is_zero(first) and _is_zero(second):
        return _zero_tensor(like.shape, dtype=like.dtype, device=like.device)
    kept = first if _is_zero(second) else second if alpha == 1 else second * alpha
    return aten._to_copy(kept.expand(like.shape), dtype=like.dtype)  # type: ignore[no-any-return]


def _zero_tensor(sizes: Sequence[Any], **options: Any) -> Tensor:
    zeros = torch.zeros(sizes, dtype=options.get("dtype"), device=options.get("device"))
    vars(zeros)["firesteel_zeros"] = _Zeros()
    return zeros


def _zeros_laid_out_as(batch: Tensor, other: Tensor, *, self_num_batch_dims: int = 0) -> Tensor:
    """Make a tangent with its primal's strides and offset, behind the batch dimensions of `batch`."""
    offset = other.storage_offset()
    sizes: list[Any] = list(other.shape)
    strides: list[Any] = list(other.stride())
    extent = offset + last_offset(sizes, strides) + 1 if other.numel() != 0 else offset
    for size in reversed(batch.shape[:self_num_batch_dims]):
        sizes, strides, extent = [size, *sizes], [extent, *strides], extent * size
    options: dict[str, Any] = {"dtype": other.dtype, "device": other.device}
    if offset == 0 and extent == math.prod(sizes):
        return torch.empty_strided(sizes, strides, **options).zero_()
    return torch.zeros(extent, **options).as_strided(sizes, strides, offset)


_ANSWERS: dict[Operator, Callable[..., Any]] = {
    aten._efficientzerotensor.default: _zero_tensor,
    aten._new_zeros_with_same_feature_meta.default: _zeros_laid_out_as,
    aten.is_same_size.default: lambda first, second: bool(first.shape == second.shape),
    aten._has_same_storage_numel.default: lambda first, second: True,  # a graph sees only a tensor's own elements
}
