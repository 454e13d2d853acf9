"""Polyfills of `flex_attention`: the steps that it stands for, which the graph stage then fuses like any attention.

Like eager, they take the mask from `mask_mod` alone, and never from the tables of a `BlockMask`.
"""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from firesteel.capture.interpreter.tracer import models, polyfills
from firesteel.capture.interpreter.values import NONE, Value
from firesteel.capture.tensors.models.higher_order_ops import polyfills_if
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer

_MODULE = "torch.nn.attention.flex_attention"  # which takes a while to import, so only the user's program does
_ANY_LENGTHS = 1 << 30  # the block size of a mask that fits all queries and keys


def _is_valid(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> bool:
    """Tell whether eager takes these arguments. It has no backward pass on the CPU, but that is no fault of theirs."""
    if not all(isinstance(each, Tensor) and not each.is_nested and each.ndim == 4 for each in (query, key, value)):
        return False
    (batch, heads, queries, width), (key_batch, key_heads, keys, key_width) = query.shape, key.shape
    if not query.device == key.device == value.device or query.device.type == "meta":
        return False
    if 0 in query.shape or 0 in key.shape:
        return False
    if width != key_width or key.shape[:3] != value.shape[:3] or (return_lse and return_aux is not None):
        return False
    if heads % key_heads != 0 if enable_gqa else heads != key_heads:
        return False
    if kernel_options is not None or return_aux is not None:  # they only tune a GPU's kernels, but torch checks them
        sys.modules[_MODULE]._apply_kernel_options(query, key, value, return_lse, kernel_options, return_aux)
    if block_mask is None:
        return batch == key_batch
    if block_mask.mask_mod is sys.modules[_MODULE]._sliced_mask_mod_error:
        return False
    tables = block_mask.kv_num_blocks
    if tables.device != query.device or (batch != key_batch and (key_batch != 1 or tables.shape[0] != batch)):
        return False
    return tuple(block_mask.BLOCK_SIZE) == (_ANY_LENGTHS,) * 2 or tuple(block_mask.seq_lengths) == (queries, keys)


@polyfills_if(_is_valid, f"{_MODULE}.flex_attention")
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    _specialize(query.shape[1], query.shape[3], key.shape[1], value.shape[3])
    device = query.device.type
    if torch.is_autocast_enabled(device):
        narrow = torch.get_autocast_dtype(device)
        query, key, value = (each if each.dtype is torch.float64 else each.to(narrow) for each in (query, key, value))
        settings = score_mod, block_mask, scale, enable_gqa, return_lse
        with torch.autocast(device, enabled=False):
            return flex_attention(query, key, value, *settings, return_aux=return_aux)

    dtype = torch.float64 if query.dtype is torch.float64 else torch.float32
    key, value = (_for_each_head(each.to(dtype), query) for each in (key, value.to(query.dtype)))
    scores = query.to(dtype) @ key.mT * (1 / math.sqrt(query.shape[3]) if scale is None else scale)
    indices = _indices(scores.shape, query.device)
    shown = None if block_mask is None else _for_each_score(block_mask.mask_mod, 0)(*indices)  # first, as in eager
    if score_mod is not None:
        on_a_copy = lambda score, *at: score_mod(score.clone(), *at)  # it may write to its argument
        scores = _for_each_score(on_a_copy, 1)(scores, *indices)
        scores = scores if scores.dtype is dtype or scores.is_floating_point() else scores.to(dtype)
    scores = scores if shown is None else torch.where(shown, scores, -math.inf)
    result = _laid_out_like(query, torch.ops.aten._safe_softmax.default(scores, -1).to(dtype) @ value)
    if return_aux is None:
        return (result, _via_base_2(scores.logsumexp(-1))) if return_lse else result
    logsumexp = _via_base_2(scores.logsumexp(-1)) if return_aux.lse else None
    highest = _via_base_2(scores.amax(-1)) if return_aux.max_scores else None
    return result, sys.modules[_MODULE].AuxOutput(logsumexp, highest)


def _specialize(*sizes: int) -> None:
    """Make these sizes static, as the kernel needs the widths to be, and the number of heads that share a key."""


@models(_specialize)
def specialize(tracer: TorchTracer, *sizes: Value) -> Value:
    for size in sizes:
        tracer.constant(size)
    return NONE


def _via_base_2(logarithm: Tensor) -> Tensor:
    """Eager's detour makes the lowest floats -inf."""
    return logarithm / math.log(2) * math.log(2)


@polyfills(f"{_MODULE}.create_mask")
def create_mask(mod_fn: Any, B: Any, H: Any, Q_LEN: int, KV_LEN: int, device: Any = None) -> Tensor:
    """torch's own imports its compiler."""
    sizes = 1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN
    device = device if device is not None else torch.accelerator.current_accelerator() or "cpu"
    if sys.modules[_MODULE]._get_mod_type(mod_fn).name == "MASK_MOD":
        return _for_each_score(mod_fn, 0)(*_indices(sizes, device))
    return ~_for_each_score(mod_fn, 1)(torch.zeros(sizes, device=device), *_indices(sizes, device)).isneginf()


@polyfills(f"{_MODULE}._create_sparse_block_from_block_mask")
def block_mask_from(
    blocks: Any, mask_mod: Any, seq_lengths: Any, Q_BLOCK_SIZE: int = 128, KV_BLOCK_SIZE: int = 128
) -> Any:
    """torch transposes the tables by a scatter. That may fail, so it would run even if nobody read them."""
    by_query, by_key = ([part for each in blocks for part in _table(each, axis)] for axis in (-1, -2))
    sizes = Q_BLOCK_SIZE, KV_BLOCK_SIZE
    return sys.modules[_MODULE].BlockMask(seq_lengths, *by_query, *by_key, sizes, mask_mod)


def _table(blocks: Tensor | None, axis: int) -> tuple[Tensor | None, Tensor | None]:
    """Return how many blocks are set along an axis, and its positions with those blocks' first."""
    if blocks is None:
        return None, None
    blocks = blocks.transpose(axis, -1).int()
    return blocks.sum(-1).int().contiguous(), blocks.argsort(dim=-1, descending=True, stable=True).int().contiguous()


def _indices(sizes: Any, device: Any) -> list[Tensor]:
    return [torch.arange(size, device=device) for size in sizes]


def _for_each_score(function: Any, scores: int) -> Any:
    """Map a function of so many scores, and of their item, head, query and key, over those four axes."""
    for axis in (3, 2, 1, 0):
        function = torch.vmap(function, (0,) * scores + tuple([0 if at == axis else None for at in range(4)]))
    return function


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    """Repeat keys or values in the way that fusion undoes."""
    batch, heads = query.shape[:2]
    shared = shared.expand(batch, -1, -1, -1)
    if heads == shared.shape[1]:
        return shared
    return shared[:, :, None].expand(-1, -1, heads // shared.shape[1], -1, -1).flatten(1, 2)


def _laid_out_like(query: Tensor, result: Tensor) -> Tensor:
    """The result has the query's dtype, and its axes lie in the query's order. The last one is innermost."""
    order = [3]
    for axis in (2, 1, 0):
        order.insert(1 + sum([1 for other in order[1:] if query.stride(other) <= query.stride(axis)]), axis)
    strides, step = [0] * 4, 1
    for axis in order:
        strides[axis], step = step, step * result.shape[axis]
    return query.new_empty_strided(result.shape, strides).copy_(result)
