"""Writes to a part of an input. Its other elements may be another thread's, or read-only, and are left alone.

In a functional graph each such write is a call of `updated`. A `copy_` of a chain of them into the input that the chain
starts from means: make these writes, and no others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.torch_api.operators import Operator

aten = torch.ops.aten

Views: TypeAlias = Sequence[tuple[Operator, Sequence[Any]]]  # each with its arguments after the tensor
Subscript: TypeAlias = Sequence[Tensor | None]


def update(whole: Tensor, views: Views, op: Operator, /, *args: Any, **kwargs: Any) -> None:
    """Call an in-place operator on a view of `whole`."""
    for view, settings in views:
        whole = view(whole, *settings)
    op(whole, *args, **kwargs)


def updated(whole: Tensor, region: Tensor, views: Views, op: Operator, /, *args: Any, **kwargs: Any) -> Tensor:
    """A copy of `whole` after `update`. `region` is what `views` make of it, and is there for lowerings to read."""
    copy = whole.new_empty_strided(whole.shape, whole.stride()).copy_(whole)
    update(copy, views, op, *args, **kwargs)
    return copy


def updates_between(given: Node, value: Node) -> list[Node] | None:
    """The calls of `updated` that lead from an input to its new value, in order. None if all of it is written."""
    chain = []
    while value.target is updated or value.target is aten.clone.default:
        chain += [value] * (value.target is updated)
        value = value.args[0]
    return chain[::-1] if value is given else None


def _given(tensor: Tensor, indices: Subscript, *_: Any, **__: Any) -> Subscript:
    return indices


def _along(tensor: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Subscript:
    return [*[None] * (dim % tensor.ndim), index]


def _scattered(tensor: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Subscript:
    index = torch.atleast_1d(index)
    grid = list(torch.meshgrid([torch.arange(size, device=index.device) for size in index.shape], indexing="ij"))
    grid[dim % len(grid)] = index
    return grid


def _flat(tensor: Tensor, index: Tensor, *_: Any, **__: Any) -> Subscript:
    return torch.unravel_index(index % max(tensor.numel(), 1), tensor.shape)


def _masked(tensor: Tensor, mask: Tensor, *_: Any, **__: Any) -> Subscript:
    return [mask.expand(tensor.shape)]


def _beyond(triangle: Callable[..., Tensor]) -> Callable[..., Subscript]:
    return lambda tensor, diagonal=0: [~triangle(tensor.new_ones(tensor.shape, dtype=torch.bool), diagonal)]


def _renormed(table: Tensor, rows: Tensor, largest: float, order: float) -> Subscript:
    return [rows[torch.linalg.vector_norm(table[rows], order, dim=-1) > largest]]


# The operators that write only some elements of their first argument. From the same arguments, these say which.
SELECTIVE: dict[str, Callable[..., Subscript]] = {
    "index_put_": _given,
    "_index_put_impl_": _given,
    "index_add_": _along,
    "index_copy_": _along,
    "index_fill_": _along,
    "index_reduce_": _along,
    "scatter_": _scattered,
    "scatter_add_": _scattered,
    "scatter_reduce_": _scattered,
    "masked_fill_": _masked,
    "masked_scatter_": _masked,
    "put_": _flat,
    "tril_": _beyond(torch.tril),
    "triu_": _beyond(torch.triu),
    "embedding_renorm_": _renormed,
}
