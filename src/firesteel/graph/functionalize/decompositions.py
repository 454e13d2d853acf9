"""Functions that are recorded as the simpler operators that they amount to, so that they fuse and differentiate.

Each takes the sizes of the result and then the call's own arguments, and gives None for a call that it leaves alone.
Capture has run the real function on fakes, so only the errors that depend on data are left to assert.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from firesteel.torch_api.symbolic import statically_known_true

_assert = torch.ops.aten._assert_async
_INDICES = torch.int32, torch.int64
MAX_CATEGORIES = 1 << 24


def _has_elements(*tensors: Tensor) -> bool:
    return all(statically_known_true(size > 0) for each in tensors for size in each.shape)


def multinomial(
    sizes: Sequence[Any], input: Tensor, num_samples: Any, replacement: bool = False, **options: Any
) -> Tensor | None:
    """Without replacement, ATen races exponential clocks. The quotients of 16-bit floats would have other ties."""
    if type(num_samples) is not int or (replacement and num_samples != 1) or options.get("out") is not None:
        return None
    if not input.is_cpu or input.dtype not in (torch.float32, torch.float64) or not _has_elements(input):
        return None
    if input.ndim not in (1, 2) or not 0 < num_samples <= input.shape[-1] <= MAX_CATEGORIES:
        return None
    weights = input.detach()
    _assert(((weights >= 0) & (weights < math.inf)).all())
    _assert((weights.amax(-1) > 0).all())
    speeds = weights / torch.empty_like(weights).exponential_(1, generator=options.get("generator"))
    return speeds.argmax(-1, keepdim=True) if num_samples == 1 else speeds.topk(num_samples).indices


def embedding_bag(
    sizes: Sequence[Any],
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor | None:
    """A lookup and a reduction. The rows between them are never stored, and the gradient is the lookup's."""
    indices = [each for each in (input, offsets) if each is not None]
    if max_norm is not None or scale_grad_by_freq or not weight.is_cpu or not weight.is_floating_point():
        return None
    if any(each.dtype not in _INDICES for each in indices) or not _has_elements(weight, *indices):
        return None
    if not statically_known_true(sizes[0] > 0) or type(padding_idx) not in (int, type(None)):
        return None
    if per_sample_weights is not None and per_sample_weights.dtype != weight.dtype:
        return None
    wide = torch.promote_types(weight.dtype, torch.float32)
    rows = functional.embedding(input, weight, padding_idx, sparse=sparse).to(wide)
    is_kept = None if padding_idx is None else (input != padding_idx % weight.shape[0])[..., None]
    kept: Callable[[Tensor], Tensor] = lambda values: values if is_kept is None else values.where(is_kept, 0)
    bags = _EqualBags() if offsets is None else _Bags(offsets, input.shape[0], sizes[0])
    if mode == "max":
        return _first_greatest(bags, rows, is_kept).to(weight.dtype)
    rows = kept(rows) if per_sample_weights is None else kept(rows) * kept(per_sample_weights[..., None].to(wide))
    total = bags.sum(rows)
    if mode == "mean":
        total = total / bags.sum(kept(torch.ones_like(input)[..., None])).clamp(min=1)
    return total.to(weight.dtype)


class _EqualBags:
    """The entries are [bags, length, width]."""

    axis = 1

    def sum(self, entries: Tensor) -> Tensor:
        return entries.sum(1)

    def greatest(self, entries: Tensor, least: float) -> Tensor:
        return entries.amax(1)

    def spread(self, results: Tensor) -> Tensor:
        return results[:, None]

    def take(self, entries: Tensor, places: Tensor) -> Tensor:
        return entries.gather(1, places[:, None]).squeeze(1)


class _Bags:
    """The entries are [length, width], and each bag starts at an offset."""

    axis = 0

    def __init__(self, offsets: Tensor, length: Any, count: Any) -> None:
        starts, ends = offsets[:count].long(), functional.pad(offsets[1:], (0, 1), value=length)[:count]
        _assert((starts <= ends).all() & (starts[0] == 0) & (ends[-1] == length))
        self.count = count
        self.of_entry = starts.new_zeros(length + 1).index_add(0, starts, torch.ones_like(starts))[:-1].cumsum(0) - 1

    def sum(self, entries: Tensor) -> Tensor:
        return entries.new_zeros(self.count, entries.shape[1]).index_add(0, self.of_entry, entries)

    def greatest(self, entries: Tensor, least: float) -> Tensor:
        places = self.of_entry[:, None].expand(entries.shape)
        return entries.new_full((self.count, entries.shape[1]), least).scatter_reduce(0, places, entries, "amax")

    def spread(self, results: Tensor) -> Tensor:
        return results.index_select(0, self.of_entry)

    def take(self, entries: Tensor, places: Tensor) -> Tensor:
        return entries.gather(0, places)


def _first_greatest(bags: _Bags | _EqualBags, rows: Tensor, is_kept: Tensor | None) -> Tensor:
    """ATen starts from a bag's first row and takes what is greater. So a NaN wins if it is first, and else never."""
    length = rows.shape[bags.axis]
    to_go = torch.arange(length, 0, -1, device="cpu")[:, None].expand(*rows.shape[:-1], 1)  # 0 stands for no entry
    to_go = to_go if is_kept is None else to_go.where(is_kept, 0)
    is_first = to_go == bags.spread(bags.greatest(to_go, 0))
    values = rows.detach()
    keys = values.masked_fill(values.isnan() & is_first, math.inf)
    keys = keys.masked_fill(keys.isnan() | (to_go == 0), -math.inf)
    winners = bags.greatest(to_go.where(keys == bags.spread(bags.greatest(keys, -math.inf)), 0), 0)
    return bags.take(rows, length - winners.clamp(min=1)).where(winners > 0, 0)


DECOMPOSITIONS: dict[Any, Callable[..., Tensor | None]] = {
    functional.embedding_bag: embedding_bag,
    torch.multinomial: multinomial,
    "multinomial": multinomial,
}
