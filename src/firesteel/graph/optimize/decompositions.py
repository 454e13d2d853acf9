"""Definitions of operators in terms of simpler ones, for targets that lack them.

Each is exact but for the order of sums. It gives NotImplemented for arguments that it does not cover.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

aten = torch.ops.aten
Definition = TypeVar("Definition", bound=Callable[..., Any])

_DEFINITIONS: dict[Any, Callable[..., Any]] = {}


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    return _DEFINITIONS.get(op)


def _defines(*operators: Any) -> Callable[[Definition], Definition]:
    def register(definition: Definition) -> Definition:
        _DEFINITIONS.update(dict.fromkeys(operators, definition))
        return definition

    return register


# Sums of products


@_defines(aten.dot.default, aten.vdot.default)
def dot(x: Tensor, y: Tensor) -> Any:
    return x.unsqueeze(0).mv(y).squeeze(0) if x.is_floating_point() else NotImplemented


@_defines(aten.addbmm.default)
def addbmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return torch.addmm(bias, left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha)


@_defines(aten._addmm_activation.default)
def addmm_activation(*operands: Tensor, use_gelu: bool = False, **scales: Any) -> Tensor:
    product = aten.addmm(*operands, **scales)
    return torch.nn.functional.gelu(product) if use_gelu else torch.relu(product)


# Reductions


@_defines(aten.trace.default)
def trace(matrix: Tensor) -> Tensor:
    return matrix.diagonal().sum()


@_defines(aten.aminmax.default)
def aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    axes = [] if dim is None else [dim]
    return x.amin(axes, keepdim), x.amax(axes, keepdim)


@_defines(aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
def count_nonzero(x: Tensor, dim: Any = None) -> Tensor:
    return (x != 0).sum(dim)


@_defines(aten.nansum.default)
def nansum(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return x.masked_fill(x.isnan(), 0).sum(dim, keepdim, dtype=dtype)


def _all_but(axis: int, x: Tensor) -> list[int]:
    return [each for each in range(x.ndim) if each != axis]


@_defines(aten._weight_norm_interface.default)
def weight_norm(direction: Tensor, gain: Tensor, dim: int = 0) -> Any:
    if direction.ndim < 2 or direction.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    norm = torch.linalg.vector_norm(direction, dim=_all_but(dim, direction), keepdim=True)
    return direction * (gain / norm), norm


@_defines(aten._weight_norm_interface_backward.default)
def weight_norm_backward(gradient: Tensor, direction: Tensor, gain: Tensor, norm: Tensor, dim: int) -> Any:
    if direction.ndim < 2 or direction.dtype != norm.dtype:
        return NotImplemented
    along = (gradient * direction).sum(_all_but(dim, direction), keepdim=True) / norm
    return (gain / norm) * (gradient - direction * (along / norm)), along


# Moving elements


@_defines(aten.pixel_shuffle.default)
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    blocks = x.reshape(-1, channels // factor**2, factor, factor, height, width).permute(0, 1, 4, 2, 5, 3)
    return blocks.reshape(*batch, channels // factor**2, height * factor, width * factor)


@_defines(aten.pixel_unshuffle.default)
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    blocks = x.reshape(-1, channels, height // factor, factor, width // factor, factor).permute(0, 1, 3, 5, 2, 4)
    return blocks.reshape(*batch, channels * factor**2, height // factor, width // factor)


@_defines(aten.channel_shuffle.default)
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


@_defines(aten.rot90.default)
def rot90(x: Tensor, k: int = 1, dims: Any = (0, 1)) -> Tensor:
    for _ in range(k % 4):
        x = x.flip(dims[1]).transpose(*dims)
    return x


@_defines(aten.diagonal_backward.default)
def diagonal_backward(gradient: Tensor, sizes: Any, offset: int, first: int, second: int) -> Tensor:
    return gradient.new_zeros(sizes).diagonal_scatter(gradient, offset, first, second)


@_defines(aten.diag_embed.default)
def diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    side = x.shape[-1] + abs(offset)
    return diagonal_backward(x, [*x.shape[:-1], side, side], offset, -2, -1).movedim((-2, -1), (dim1, dim2))


@_defines(aten.linalg_cross.default)
def cross(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    return x.roll(-1, dim) * y.roll(1, dim) - x.roll(1, dim) * y.roll(-1, dim)
