"""Takes jagged nested tensors apart, and puts them together. torch imports their class only when one is made."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

MODULE = "torch.nested._internal.nested_tensor"
Extremes = tuple[int | None, int | None]  # the least and the greatest length, where they are cached


def _internals() -> Any:
    from torch.nested._internal import nested_tensor

    return nested_tensor


def jagged_class() -> type:
    cls: type = _internals().NestedTensor
    return cls


def is_jagged_class(cls: type) -> bool:
    return cls.__name__ == "NestedTensor" and cls.__module__ == MODULE


def values_of(nested: Any) -> Tensor:
    """Return `nested.values()` with its history, whatever the grad mode. Without one, skip the slow dispatch."""
    with torch._C.DisableTorchFunctionSubclass():
        if not nested.requires_grad:
            return held_values(nested).detach()
        with torch.enable_grad():
            values: Tensor = nested.values()
            return values


def held_values(nested: Any) -> Tensor:
    values: Tensor = nested._values
    return values


def offsets_of(nested: Any) -> Tensor:
    offsets: Tensor = nested._offsets
    return offsets


def ragged_axis(nested: Any) -> int | None:
    """Return None if there are holes between the sequences."""
    return nested._ragged_idx if nested._lengths is None else None


def extremes_of(nested: Any) -> Extremes:
    return nested._maybe_min_seqlen, nested._maybe_max_seqlen


def longest(offsets: Tensor) -> int:
    return int(offsets.diff().max()) if len(offsets) > 1 else 0


def ragged_size(offsets: Tensor) -> torch.SymInt:
    size: torch.SymInt = _internals().get_tensor_symint(offsets)
    return size


def new_jagged(values: Tensor, offsets: Tensor, axis: int, extremes: Extremes) -> Tensor:
    internals = _internals()
    made: Tensor
    if values.requires_grad:
        with torch.enable_grad():
            made = internals.nested_view_from_values_offsets(values, offsets, axis, *extremes)
        return made
    named = zip(("min_seqlen", "max_seqlen"), extremes, strict=True)
    cache = {name: internals._store_val_in_tensor(length) for name, length in named if length is not None}
    made = internals.NestedTensor(values, offsets, _ragged_idx=axis, _metadata_cache=cache)
    return made
