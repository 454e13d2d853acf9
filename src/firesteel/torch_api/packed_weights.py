"""Reads the weights that torch keeps in opaque, packed forms. This is safe to import on a warm start."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_FBGEMM_ENGINES = ("x86", "fbgemm")  # the others quantize their activations differently
_unpacked: dict[int, tuple[weakref.ref[Any], Any]] = {}  # by the identity of the packed object, while that lives


class Weight(NamedTuple):
    """`(values - zeros) * scales`, with one scale and zero for each row or for all. Float values have neither."""

    values: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    bias: Tensor | None  # the very tensor that the layer adds, which the program may change


def _once(unpack: Callable[[Any], Weight | None]) -> Callable[[Any], tuple[Any, ...] | None]:
    """Nothing can change a packed weight, so a guard gets the same tensors from it in each call."""

    @functools.wraps(unpack)
    def cached(packed: Any) -> tuple[Any, ...] | None:
        if (entry := _unpacked.get(key := id(packed))) is None:
            with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
                weight = unpack(packed)
            entry = weakref.ref(packed, functools.partial(_unpacked.pop, key)), weight and tuple(weight)
            entry = _unpacked.setdefault(key, entry)
        return entry[1]  # type: ignore[no-any-return]

    return cached


@_once
def linear_weight(packed: Any) -> Weight | None:
    """Unpack the weight of one of `torch.ao`'s quantized linear layers."""
    if torch.backends.quantized.engine not in _FBGEMM_ENGINES:
        return None
    weight, bias = packed.unpack()
    return _of_quantized(weight, bias) if weight.is_quantized else Weight(weight, None, None, bias)


@_once
def embedding_weight(packed: Any) -> Weight | None:
    weight = torch.ops.quantized.embedding_bag_unpack(packed)
    found = _of_quantized(weight, None) if weight.dtype is torch.quint8 else None
    # A row of equal values has the scale 0, and torch then loses its offset in unpacking it.
    return found if found and (found.zeros is None or found.zeros.isfinite().all()) else None


def _of_quantized(weight: Tensor, bias: Tensor | None) -> Weight:
    if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        scales, zeros = torch.tensor([weight.q_scale()], dtype=torch.float32), torch.tensor([weight.q_zero_point()])
    else:
        scales, zeros = weight.q_per_channel_scales().float(), weight.q_per_channel_zero_points()
    zeros = zeros if zeros.is_floating_point() else zeros.int()
    return Weight(weight.int_repr(), scales, zeros if zeros.any() else None, bias)


# `_convert_weight_to_int4pack_for_cpu` cuts the rows into blocks, and lays each block out column by column.


class NibbleLayout(NamedTuple):
    rows: int  # in a block
    distance: int  # between the two rows that share a byte; in a last, smaller block they are neighbours


_LAYOUTS = {"AVX512": NibbleLayout(64, 32), "AVX2": NibbleLayout(32, 16)}
_OTHER_LAYOUT = NibbleLayout(32, 1)


def unpack_nibbles(packed: Tensor, layout: NibbleLayout) -> Tensor:
    """Return the codes in -8..7, as int8 [N, K], of a packed weight of [N, K / 2]."""
    rows, depth = packed.shape[0], packed.shape[1] * 2
    whole = rows - rows % layout.rows
    parts = []
    for start, end, (block, distance) in (0, whole, layout), (whole, rows, (rows - whole, 1)):
        if start < end:
            pairs = packed[start:end].view(-1, depth, block // 2 // distance, 1, distance).permute(0, 2, 3, 4, 1)
            shifts = torch.arange(0, 8, 4, dtype=torch.uint8, device=packed.device).view(2, 1, 1)
            parts.append((((pairs >> shifts) & 15).to(torch.int8) - 8).reshape(end - start, depth))
    return torch.cat(parts) if len(parts) > 1 else parts[0]


@functools.cache
def nibble_layout() -> NibbleLayout | None:
    """Return the layout that this process's kernels use, or None if a trial shows that it is not a known one."""
    layout = _LAYOUTS.get(torch.backends.cpu.get_cpu_capability(), _OTHER_LAYOUT)
    numbers = torch.arange(144 * 4, dtype=torch.int32, device="cpu").view(144, 4)
    codes = numbers * numbers // 7 % 16
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    return layout if unpack_nibbles(packed, layout).equal((codes - 8).to(torch.int8)) else None
