"""Writes to a part of an input. Its other elements may be another thread's, or read-only, and are left alone.

In a functional graph each such write is a call of `updated`. A `copy_` of a chain of them into the input that the chain
starts from means: make these writes, and no others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.support.fx_nodes import operand
from firesteel.torch_api.operators import Operator

aten = torch.ops.aten

Views: TypeAlias = Sequence[tuple[Operator, Sequence[Any]]]  # each with its arguments after the tensor


def update(whole: Tensor, views: Views, op: Operator, /, *args: Any, **kwargs: Any) -> None:
    """Call an in-place operator on a view of `whole`."""
    for view, settings in views:
        whole = view(whole, *settings)
    op(whole, *args, **kwargs)


def updated(whole: Tensor, region: Tensor, views: Views, op: Operator, /, *args: Any, **kwargs: Any) -> Tensor:
    """Return a copy of `whole` after `update`. `region` is what `views` make of it, for lowerings to read."""
    copy = whole.new_empty_strided(whole.shape, whole.stride()).copy_(whole)
    update(copy, views, op, *args, **kwargs)
    return copy


def updates_between(given: Node, value: Node) -> list[Node] | None:
    """Return the calls of `updated` from an input to its new value, in order, or None if all of it is written."""
    chain = []
    while value.target is updated or value.target is aten.clone.default:
        if value.target is updated:
            chain.append(value)
        value = operand(value)
    return chain[::-1] if value is given else None
