"""Inputs for a second run: copies of real ones, and random ones like them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.support.strides import span
from firesteel.torch_api.symbolic import hint_of, python_type

ALIGNMENT = 16  # bytes, which suits every dtype


def detached_copies(inputs: Sequence[Any], written: Collection[int] | None = None) -> list[Any]:
    """Detach the inputs, and copy those that are `written`, or all, keeping their strides and overlaps."""
    result = [each.detach() if isinstance(each, Tensor) else each for each in inputs]
    sharers: defaultdict[Any, list[int]] = defaultdict(list)
    for at, each in enumerate(result if written is None or written else ()):
        if isinstance(each, Tensor) and each.layout == torch.strided and each.numel():
            sharers[each.device, each.untyped_storage().data_ptr() or at].append(at)
        elif isinstance(each, Tensor):
            result[at] = each.clone()
    for positions in sharers.values():
        if written is None or any(at in written for at in positions):
            for at, copy in zip(positions, _copied_together([result[at] for at in positions])):
                result[at] = copy
    first = {id(each): at for at, each in reversed(list(enumerate(inputs)))}
    return [result[first[id(each)]] for each in inputs]


def _copied_together(tensors: list[Tensor]) -> list[Tensor]:
    starts = [each.storage_offset() * each.itemsize for each in tensors]
    end = max(start + span(each.shape, each.stride()) * each.itemsize for start, each in zip(starts, tensors))
    start = min(starts) // ALIGNMENT * ALIGNMENT
    memory = tensors[0].untyped_storage()[start:end].clone()
    return [
        each.new_empty(0).set_(memory, (own - start) // each.itemsize, each.shape, each.stride())
        for own, each in zip(starts, tensors)
    ]


def sample_like(example: Any, generator: torch.Generator) -> Any:
    """Make a real value like a fake or symbolic one. Integers are 0, the one index that is always valid."""
    if not isinstance(example, Tensor):
        return _hint(example)
    sizes, strides = [_hint(size) for size in example.shape], [_hint(stride) for stride in example.stride()]
    count = span(sizes, strides)
    if example.is_floating_point() or example.is_complex():
        flat = torch.randn(count, generator=generator)
    else:
        flat = torch.randint(2 if example.dtype is torch.bool else 1, (count,), generator=generator)
    return flat.to(example.device, example.dtype).as_strided(sizes, strides)


def _hint(scalar: Any) -> Any:
    if not isinstance(scalar, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return scalar
    return python_type(scalar)(2 if hint_of(scalar) is None else hint_of(scalar))
