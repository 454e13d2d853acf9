"""Matrix products and other contractions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from firesteel.capture.tensors.arrays.definitions.table import WIDE_UNSIGNED, Call, defines, require, sizes_of


def _factors(call: Call, *operands: Tensor) -> list[Tensor]:
    require(call.dtype not in (torch.bool, *WIDE_UNSIGNED), f"computes in {call.dtype}")
    return list(map(call.cast, operands))


def _dot(a: Tensor, b: Tensor) -> Tensor:
    if not (a.dim() and b.dim()):
        return a * b
    return a @ b if b.dim() <= 2 else torch.tensordot(a, b, ([-1], [-2]))


def _product(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def definition(call: Call, a: Tensor, b: Tensor, out: None = None) -> Tensor:
        return call.screen(function(*_factors(call, a, b)))

    return definition


defines("matmul", any_size=True)(_product(torch.matmul))
defines("dot", any_size=True)(_product(_dot))
defines("inner", any_size=True)(_product(torch.inner))
defines("vdot")(_product(lambda a, b: a.reshape(-1) @ b.reshape(-1)))
defines("outer", any_size=True)(_product(lambda a, b: a.reshape(-1, 1) * b.reshape(1, -1)))
defines("kron")(_product(lambda a, b: torch.kron(a.contiguous(), b.contiguous())))


@defines("tensordot", any_size=True)
def tensordot(call: Call, a: Tensor, b: Tensor, axes: Any = 2) -> Tensor:
    if not isinstance(axes, (tuple, list)):
        axes = range(-axes, 0), range(axes)
    left, right = (list(each) if isinstance(each, range) else sizes_of(each) for each in axes)
    if any(a.shape[one] != b.shape[other] for one, other in zip(left, right)):  # torch would broadcast them
        raise ValueError("the summed axes differ in size")
    first, second = _factors(call, a, b)
    return call.screen(torch.tensordot(first, second, (left, right)))


@defines("einsum", any_size=True)
def einsum(call: Call, subscripts: str, *operands: Tensor, optimize: Any = False) -> Tensor:
    """NumPy reports no floating-point error here."""
    require(isinstance(subscripts, str), "has its subscripts as lists")
    return torch.einsum(subscripts, *_factors(call, *operands))


@defines("cross")
def cross(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return call.screen(torch.linalg.cross(*torch.broadcast_tensors(*_factors(call, a, b))))


@defines("trace")
def trace(call: Call, a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return call.screen(_factors(call, a)[0].diagonal(offset, axis1, axis2).sum(-1))
