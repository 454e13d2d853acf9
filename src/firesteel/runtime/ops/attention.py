"""Fused attention, as the passes emit it. Unlike ATen's fused operator, it means just what the separate steps do.

The CPU has a kernel for it. These definitions serve wherever a graph runs in ATen.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.torch_api.tracing import is_fake

aten = torch.ops.aten
FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default
FLASH_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
NO_KEY = -1.0  # the second part of the log-sum-exp of an empty row. No other's is negative


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    is_safe: bool,
    keep: Tensor | None = None,
    gain: float = 1.0,
    in_parts: bool = False,
    **masking: Any,
) -> tuple[Tensor, Tensor]:
    """Return `softmax(scores_of(...)) @ value`, and each row's log-sum-exp.

    A row whose scores are all -inf gives NaN. If it `is_safe` it gives zeros, and 0 as its log-sum-exp.
    Dropout multiplies the weights that it is to `keep` by `gain`, and the others by 0.
    Beside a huge score, the logarithm of a sum is lost to rounding. So the log-sum-exp may come `in_parts`, along a
    last axis: the highest score, and the rest.
    """
    if is_fake(query):
        result, logsumexp = FLASH(query, key, key)
        if query.shape[3] != value.shape[3]:
            result = _by_position(value, (*query.shape[:3], value.shape[3]))
        return result, logsumexp.new_empty(*logsumexp.shape, 2) if in_parts else logsumexp
    scores = scores_of(query, key, **masking)
    empty = (scores == -math.inf).all(-1, keepdim=True) & is_safe
    result = _dropped(scores.softmax(-1).masked_fill(empty, 0), keep, gain) @ _repeat_heads(value, query)
    if not in_parts:
        return result.to(query.dtype), scores.logsumexp(-1).masked_fill(empty[..., 0], 0)
    highest = scores.amax(-1, keepdim=True)
    rest = (scores - highest).masked_fill(scores == highest.clamp(min=torch.finfo(scores.dtype).min), 0)
    rest = rest.masked_fill(scores == -math.inf, -math.inf).logsumexp(-1, keepdim=True)
    return result.to(query.dtype), torch.cat([highest.masked_fill(empty, 0), rest.masked_fill(empty, NO_KEY)], -1)


def logsumexp_from(parts: Tensor) -> Tensor:
    """Return what `torch.logsumexp` gives, which is -inf for an empty row."""
    highest, rest = parts[..., 0], parts[..., 1]
    return (highest + rest).masked_fill(rest == NO_KEY, -math.inf)


def attend_backward(
    grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, logsumexp: Tensor, **settings: Any
) -> tuple[Tensor, ...]:
    """Return the gradients of the query, the key and the value."""
    if is_fake(query):
        return tuple(_by_position(each, each.shape) for each in (query, key, value))
    delta = (_upcast(grad_out) * _upcast(out)).sum(-1)
    of_query, *shared = gradients_by_head(grad_out, query, key, value, logsumexp, delta, **settings)
    summed = [each.unflatten(1, (key.shape[1], -1)).sum(2) for each in shared]
    return tuple(each.to(query.dtype) for each in (of_query, *summed))


def scores_of(
    query: Tensor,
    key: Tensor,
    *,
    scale: float,
    attn_mask: Tensor | None,
    visible: Tensor | None,
    is_causal: bool,
    fill: float,
    adds_fill: bool,
    dots: Tensor | None = None,
    modified: Tensor | None = None,
    slope: float | None = None,
) -> Tensor:
    """Return `scale * query @ key.mT + attn_mask`, with `fill` in the place of what is hidden, or added to it.

    `modified` stands in for the product. The graph computes it element by element from `dots`, which is that product
    in any shape. A kernel does the same to each block of its own, and so needs neither tensor. A `slope` promises
    that this function takes 0 to 0 and is nowhere steeper, which lets a kernel skip more.
    """
    scores = (_upcast(query) @ _repeat_heads(key, query).mT if modified is None else _upcast(modified)) * scale
    scores = scores if attn_mask is None else scores + attn_mask.to(scores.dtype)
    return scores.where(_visibility(scores, visible, is_causal), scores + fill if adds_fill else fill)


def gradients_by_head(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    *others: Tensor,
    grad_modified: Tensor | None = None,
    grad_dots: Tensor | None = None,
    **settings: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the three gradients, not summed over grouped heads.

    With modified scores, the graph computes `grad_dots` element by element from `dots` and `grad_modified`.
    """
    weights, grad_scores = gradients_of_scores(gradient, query, key, *others, **settings)
    grad_dots = grad_scores if grad_dots is None else _upcast(grad_dots)
    return grad_dots @ _repeat_heads(key, query), grad_dots.mT @ _upcast(query), weights.mT @ _upcast(gradient)


def gradients_of_scores(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    logsumexp: Tensor,
    delta: Tensor,
    *,
    is_safe: bool,  # the log-sum-exp has it already
    keep: Tensor | None = None,
    gain: float = 1.0,
    in_parts: bool = False,
    **masking: Any,
) -> tuple[Tensor, Tensor]:
    """Return the weights after dropout, and the gradient of what is scaled. `delta` is each `result . gradient`."""
    scores = scores_of(query, key, **masking)
    shift, rest = logsumexp.split(1, -1) if in_parts else (logsumexp[..., None], 0)
    weights = (scores - shift - (rest + shift * 0)).exp()  # beside +inf, all are NaN
    grad_weights = _dropped(_upcast(gradient) @ _repeat_heads(value, query).mT, keep, gain)
    grad_scores = weights * (grad_weights - delta[..., None]) * masking["scale"]
    if not masking["adds_fill"]:
        grad_scores = grad_scores.where(_visibility(grad_scores, masking["visible"], masking["is_causal"]), 0)
    return _dropped(weights, keep, gain), grad_scores


def _by_position(like: Tensor, sizes: Sequence[int]) -> Tensor:
    """Allocate a result as ATen's operator does, with the heads of each position together."""
    batch, heads, length, width = sizes
    return like.new_empty(batch, length, heads, width).transpose(1, 2)


def _dropped(weights: Tensor, keep: Tensor | None, gain: float) -> Tensor:
    return weights if keep is None else weights * (keep.to(weights.dtype) * gain)


def _visibility(scores: Tensor, visible: Tensor | None, is_causal: bool) -> Tensor:
    shown = scores.new_ones(scores.shape[-2:], dtype=torch.bool)
    shown = shown.tril() if is_causal else shown
    return shown if visible is None else shown & visible


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _repeat_heads(shared: Tensor, query: Tensor) -> Tensor:
    return _upcast(shared).repeat_interleave(query.shape[1] // shared.shape[1], 1)
