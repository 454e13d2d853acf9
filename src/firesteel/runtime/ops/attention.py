"""Fused attention, as the passes emit it. Unlike ATen's fused operator, it means just what the separate steps do.

The CPU has a kernel for it. These definitions serve wherever a graph runs in ATen.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from firesteel.torch_api.tracing import is_fake

aten = torch.ops.aten
FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default
FLASH_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def attend(query: Tensor, key: Tensor, value: Tensor, *, is_safe: bool, **masking: Any) -> tuple[Tensor, Tensor]:
    """Return `softmax(scores_of(...)) @ value`, and each row's log-sum-exp.

    A row whose scores are all -inf gives NaN. If it `is_safe` it gives zeros, and 0 as its log-sum-exp.
    """
    if is_fake(query):
        return tuple(FLASH(query, key, value))
    scores = scores_of(query, key, **masking)
    empty = (scores == -math.inf).all(-1) & is_safe
    result = scores.softmax(-1).masked_fill(empty[..., None], 0) @ _repeat_heads(value, query)
    return result.to(query.dtype), scores.logsumexp(-1).masked_fill(empty, 0)


def attend_backward(
    grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, logsumexp: Tensor, **settings: Any
) -> tuple[Tensor, ...]:
    """Return the gradients of the query, the key and the value."""
    if is_fake(query):
        return tuple(FLASH_BACKWARD(grad_out, query, key, value, out, logsumexp, 0.0, False))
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
) -> Tensor:
    """Return `scale * query @ key.mT + attn_mask`, with `fill` in the place of what is hidden, or added to it."""
    scores = _upcast(query) @ _repeat_heads(key, query).mT * scale
    scores = scores if attn_mask is None else scores + attn_mask.to(scores.dtype)
    return scores.where(_visibility(scores, visible, is_causal), scores + fill if adds_fill else fill)


def gradients_by_head(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, logsumexp: Tensor, delta: Tensor, **masking: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the three gradients, not summed over grouped heads. `delta` is each row's `result . gradient`."""
    del masking["is_safe"]  # the log-sum-exp has it already
    weights = (scores_of(query, key, **masking) - logsumexp[..., None]).exp()
    gradient = _upcast(gradient)
    grad_scores = weights * (gradient @ _repeat_heads(value, query).mT - delta[..., None]) * masking["scale"]
    if not masking["adds_fill"]:
        grad_scores = grad_scores.where(_visibility(grad_scores, masking["visible"], masking["is_causal"]), 0)
    return grad_scores @ _repeat_heads(key, query), grad_scores.mT @ _upcast(query), weights.mT @ gradient


def _visibility(scores: Tensor, visible: Tensor | None, is_causal: bool) -> Tensor:
    shown = scores.new_ones(scores.shape[-2:], dtype=torch.bool)
    shown = shown.tril() if is_causal else shown
    return shown if visible is None else shown & visible


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _repeat_heads(shared: Tensor, query: Tensor) -> Tensor:
    return _upcast(shared).repeat_interleave(query.shape[1] // shared.shape[1], 1)
