"""Turns float weights into codes, from the weights alone. A warm start runs this again, so it is kept quick.

A matrix `W` is stored as `hadamard(W / (factors * block))`, and its input becomes `hadamard(x * factors)`, which leaves
the product as it was. The rotation spreads outliers over a block, and the `factors` even out the input channels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from firesteel.runtime.ops.quantized import LARGEST_CODE, dequantize, hadamard, scale_for, sylvester
from firesteel.torch_api.tracing import is_fake

GRAIN, BLOCK = 32, 64  # a depth is padded to a multiple of the first, and rotated in blocks of one of the two
CHUNK = 1 << 18  # weights at a time, which stay in cache
STRONG = 8  # times the median. Channels up to this are left alone, since strong weights often meet strong inputs
LEAST_LIFT = 2  # times a norm's median gain. Channels beyond this are scaled back
WEAKEST = 2.0**-40  # times the median: what a channel of zeros counts as
TRIED_EXTREMES = -7.7, -8.4  # the codes that a 4-bit group's extreme weight is tried at
SAMPLE_ROWS = 32
ERROR_LIMITS = {4: 0.2, 8: 0.03}  # by bits. Weights with a normal distribution have 0.09 and 0.007


def padded_depth(depth: int) -> int:
    return -(-depth // GRAIN) * GRAIN


def block_for(depth: int) -> int:
    return GRAIN if padded_depth(depth) % BLOCK else BLOCK


# Matrices, of [..., outputs, depth]


def input_factors(*weights: Tensor, gain: Tensor | None = None) -> Tensor:
    """Return what the input of these matrices is multiplied by, once it is padded. It may be a norm's, with `gain`."""
    depth = weights[0].shape[-1]
    padded = padded_depth(depth)
    if is_fake(weights[0]):
        return weights[0].new_empty(padded, dtype=torch.float32)
    squares = (torch.square(rows.float(), out=spare) for rows, (spare,) in _chunks(weights, depth, buffers=1))
    power = functools.reduce(torch.add, map(_channel_power, squares))
    factors = F.pad(_equalizing(power, gain), [0, padded - depth], value=1.0)
    return factors * factors.new_tensor(_signs(padded)) / block_for(depth)


def quantize_matrices(weights: Sequence[Tensor], factors: Tensor, *, bits: int) -> tuple[Tensor, Tensor]:
    """Return the codes of weights that are laid end to end, and their scales.

    A row of 8 bits has one float32 scale, and a row of 4 bits has a bfloat16 scale for each block.
    """
    _, *outer, depth = weights[0].shape
    outer = [sum(map(len, weights)), *outer]
    padded, block = padded_depth(depth), block_for(depth)
    groups, dtype = (1, torch.float32) if bits == 8 else (padded // block, torch.bfloat16)
    codes = weights[0].new_empty((*outer, padded), dtype=torch.int8)
    scales = weights[0].new_empty((*outer, groups), dtype=dtype)
    if not is_fake(codes):
        done, inverse = 0, (factors * block).reciprocal()
        for rows, (spare, rotated) in _chunks(weights, padded, buffers=2):
            torch.mul(F.pad(rows, [0, padded - depth]) if padded > depth else rows, inverse, out=spare)
            blocks = torch.mm(spare.view(-1, block), sylvester(block), out=rotated.view(-1, block))
            results = _to_bytes(rotated) if bits == 8 else _to_nibbles(blocks, spare.view_as(blocks))
            for whole, part in zip((codes, scales), results):
                whole.flatten(0, -2)[done : done + len(rows)] = part.view(len(rows), -1)
            done += len(rows)
    return codes, scales


@functools.cache
def _signs(count: int) -> list[int]:
    """Return signs that are arbitrary but fixed. Without them, a row's mean would be rotated into one large element."""
    return [1 - 2 * (pow(channel + 2, 65537, 2**31 - 1) & 1) for channel in range(count)]


def _chunks(weights: Sequence[Tensor], width: int, buffers: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield some rows at a time, with float32 buffers to work in. Fresh memory would cost more than the arithmetic."""
    matrices = [matrix for weight in weights for matrix in (weight.unbind() if weight.ndim > 2 else [weight])]
    height = min(max(1, CHUNK // width), max(map(len, matrices)))
    memory = matrices[0].new_empty((buffers, height, width), dtype=torch.float32)
    return ((rows, memory[:, : len(rows)]) for matrix in matrices for rows in matrix.split(height))


def _channel_power(squares: Tensor) -> Tensor:
    """Each row has a scale of its own, so all rows count alike."""
    return (scale_for(squares.sum(-1), 1).reciprocal().unsqueeze(-2) @ squares).squeeze(-2)


def _equalizing(power: Tensor, gain: Tensor | None = None) -> Tensor:
    """A channel with weak weights may have a huge input, which would take all the codes and add little to the sum."""
    strength = power.nan_to_num(0).sqrt()
    ratio = (strength / strength.masked_fill(strength == 0, math.nan).nanmedian(-1, keepdim=True)[0]).nan_to_num(1)
    factors = ratio.clamp(WEAKEST, 1) * (ratio / STRONG).clamp(min=1)
    if gain is not None:  # a channel that a norm singles out holds outliers far larger than its gain
        gain = gain.float().abs()
        lift = (gain / gain.median()).nan_to_num(1).clamp(max=STRONG)
        factors = factors / (lift.where(lift > LEAST_LIFT, 1) * factors.clamp(max=1)).clamp(min=1)
    return factors / factors.amax(-1, keepdim=True)  # so that no input overflows


def _to_bytes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Round the rows in place, and return them with their scales."""
    scales = scale_for(torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)), LARGEST_CODE)
    return rows.mul_(scales.reciprocal()).round_(), scales


def _to_nibbles(groups: Tensor, spare: Tensor) -> tuple[Tensor, Tensor]:
    """Round in place, at the best scale that least squares fits to a trial. Its sign lets the extreme use -8."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    extreme = scale_for(torch.maximum(high, -low), 1).copysign(high + low)
    unit = groups.mul_(extreme.reciprocal())
    best, step = torch.zeros_like(extreme), torch.ones_like(extreme)
    for code in TRIED_EXTREMES:
        trial = torch.mul(unit, code, out=spare).round_().clamp_(-8, 7)
        power = torch.linalg.vector_norm(trial, dim=-1, keepdim=True).square_()
        overlap = trial.mul_(unit).sum(-1, keepdim=True)
        fitted = overlap / power
        best, step = torch.fmax(best, overlap * fitted), fitted.where(overlap * fitted > best, step)
    scales = (step * extreme).bfloat16()
    return unit.mul_(extreme / scales).round_().clamp_(-8, 7), scales


# Filters, of [outputs, channels of a group, ...]. They are not rotated, so that an image can stay unsigned


def channel_factors(filters: Tensor, *, groups: int) -> Tensor:
    """Return what each channel of the image is multiplied by."""
    if is_fake(filters):
        return filters.new_empty(groups * filters.shape[1], dtype=torch.float32)
    power = _channel_power(filters.reshape(groups, len(filters) // groups, -1).float().square())
    return _equalizing(power.view(groups, filters.shape[1], -1).sum(-1)).flatten()


def quantize_filters(filters: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    codes = filters.new_empty(filters.shape, dtype=torch.int8)
    if is_fake(filters):
        return codes, filters.new_empty((len(filters), 1), dtype=torch.float32)
    steps, scales = _to_bytes(_equalized(filters, factors))
    return codes.copy_(steps.view(filters.shape)), scales


def _equalized(filters: Tensor, factors: Tensor) -> Tensor:
    by_channel = factors.view(-1, 1, filters.shape[1], 1)
    by_group = filters.float().reshape(len(by_channel), -1, filters.shape[1], math.prod(filters.shape[2:]))
    return (by_group / by_channel).reshape(len(filters), -1)


# Which weights suffer


def bits_needed(weight: Tensor, *, least: int, groups: int | None) -> int | None:
    """Return the fewest bits, from `least` on, that keep the weight's error within its limit, or None if none do."""
    if not weight.sum(dtype=torch.float32).isfinite():
        return None
    fits = lambda bits: rounding_error(weight, bits=bits, groups=groups) <= ERROR_LIMITS[bits]
    return next((bits for bits in ERROR_LIMITS if bits >= least and fits(bits)), None)


def rounding_error(weight: Tensor, *, bits: int, groups: int | None) -> float:
    """Return the error of some rows, relative to their typical weight. Only a convolution's filters have `groups`.

    The typical weight follows from the mean magnitude, which an outlier raises far less than it does the RMS.
    """
    if groups is None:
        matrix = weight if weight.ndim == 2 else weight[:, :: len(weight)].flatten(0, 1)
        rows = matrix[:: -(-len(matrix) // SAMPLE_ROWS)].float()
        factors, depth = input_factors(weight), rows.shape[1]
        exact = rows / factors[:depth]
        rounded = hadamard(dequantize(*quantize_matrices([rows], factors, bits=bits)), block=block_for(depth))
        error = rounded[:, :depth] - exact
    else:
        exact = _equalized(weight, channel_factors(weight, groups=groups))
        error = dequantize(*_to_bytes(exact.clone())) - exact
    typical = exact.abs().mean(-1, keepdim=True) * math.sqrt(math.pi / 2)
    return float((error / scale_for(typical, 1)).square_().mean().sqrt())
