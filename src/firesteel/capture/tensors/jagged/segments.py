"""What works along the ragged axis, in terms of dense tensors. Each of these is one node of the captured graph.

Rows are the values with their ragged axis first. Offsets that do not tile the rows fail the graph, and eager decides.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

aten = torch.ops.aten


def _sequence_of_rows(offsets: Tensor, total: int) -> Tensor:
    aten._assert_async((offsets[0] == 0) & (offsets[-1] == total) & (offsets.diff() >= 0).all())
    rows = torch.arange(total, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets, rows, right=True) - 1


def _spread(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (like.dim() - 1))


def _reduced(rows: Tensor, offsets: Tensor, sequences: Tensor, how: str) -> Tensor:
    shape, lengths = (offsets.shape[0] - 1, *rows.shape[1:]), offsets.diff()
    if how in ("amax", "amin"):
        aten._assert_async((lengths > 0).all())
        places = _spread(sequences, rows).expand(rows.shape)
        return rows.new_zeros(shape).scatter_reduce(0, places, rows, how, include_self=False)
    dtype = torch.promote_types(rows.dtype, torch.float32) if rows.is_floating_point() else torch.int64
    sums = rows.new_zeros(shape, dtype=dtype).index_add(0, sequences, rows.to(dtype))
    result = sums / _spread(lengths, sums) if how == "mean" else sums
    return result.to(rows.dtype) if rows.is_floating_point() else result


def reduce_ragged(values: Tensor, offsets: Tensor, axis: int, how: str, keepdim: bool) -> Tensor:
    rows = values.movedim(axis - 1, 0)
    result = _reduced(rows, offsets, _sequence_of_rows(offsets, rows.shape[0]), how)
    return result.unsqueeze(axis) if keepdim else result


def softmax_ragged(rows: Tensor, offsets: Tensor) -> Tensor:
    sequences = _sequence_of_rows(offsets, rows.shape[0])
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    weights = (wide - _reduced(wide.detach(), offsets, sequences, "amax")[sequences]).exp()
    return (weights / _reduced(weights, offsets, sequences, "sum")[sequences]).to(rows.dtype)


def broadcast_ragged(dense: Tensor, values: Tensor, offsets: Tensor, axis: int) -> Tensor:
    """Make a dense operand, which has size 1 along the ragged axis, one that broadcasts against the values."""
    dense = dense[(None,) * (values.dim() + 1 - dense.dim())]
    if dense.shape[axis] != 1 or (dense.shape[0] != 1 and dense.shape[0] != offsets.shape[0] - 1):
        raise ValueError("a dense operand does not broadcast against a jagged one")
    if dense.shape[0] == 1:
        return dense[0]
    return dense.squeeze(axis)[_sequence_of_rows(offsets, values.shape[axis - 1])].movedim(0, axis - 1)


def _padded(rows: Tensor, offsets: Tensor, length: Any) -> tuple[Tensor, Tensor]:
    """Pad each sequence with its own last row, so that a NaN stays in its sequence. Also tell which rows are real."""
    places = offsets[:-1, None] + torch.arange(length, device=offsets.device)
    ends = offsets[1:, None]
    return rows[torch.minimum(places, ends - 1).clamp_min(0)], places < ends


def pad_ragged(values: Tensor, offsets: Tensor, axis: int, length: Any, padding: float) -> Tensor:
    padded, is_real = _padded(values.movedim(axis - 1, 0), offsets, length)
    filled = padded.masked_fill(~is_real.view(*is_real.shape, *[1] * (values.dim() - 1)), padding)
    return filled.movedim(1, axis)


def attend_ragged(
    query: Tensor, key: Tensor, value: Tensor, offsets: Any, lengths: Any, scale: float | None = None
) -> Tensor:
    """Attend within each sequence, for values of [heads, rows, width]. `offsets` and `lengths` are pairs."""
    if 0 in (query.shape[1], key.shape[1]):
        raise ValueError("all the sequences are empty")
    for each, length in zip(offsets, lengths, strict=True):
        aten._assert_async((each.diff() <= length).all())
    queries, _ = _padded(query.transpose(0, 1), offsets[0], lengths[0])
    keys, is_real = _padded(key.transpose(0, 1), offsets[1], lengths[1])
    values, _ = _padded(value.transpose(0, 1), offsets[1], lengths[1])
    heads_first = [each.transpose(1, 2) for each in (queries, keys, values)]
    attended = F.scaled_dot_product_attention(*heads_first, attn_mask=is_real[:, None, None], scale=scale)
    sequences = _sequence_of_rows(offsets[0], query.shape[1])
    places = torch.arange(query.shape[1], device=query.device) - offsets[0][sequences]
    return attended.transpose(1, 2)[sequences, places].contiguous().transpose(0, 1)
