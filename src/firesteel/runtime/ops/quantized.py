"""Products of quantized tensors. The CPU has kernels for them, and these definitions serve everywhere else.

A quantized tensor is integer `codes`, float32 `scales`, and optional `zeros` with the shape of the scales. It stands
for `(codes - zeros) * scales`. The scales divide the summed axis into equal groups. Nothing here is packed: `bits` only
promises that a weight's codes lie in -8..7, so that a target may store two in a byte.

A kernel sums each group exactly in int32, and scales in float32. The definitions compute in float64, which holds every
such sum exactly. All results are float32, and a scale that is NaN makes NaN of all that it scales.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from firesteel.torch_api.tracing import is_fake

aten = torch.ops.aten
LARGEST_CODE = 127
LEAST_MAGNITUDE = 2.0**-110  # what a row of zeros is scaled for; a smaller scale would have no reciprocal


def quantized_mm(
    x: Tensor,
    x_scales: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    *,
    bits: int,
    x_zeros: Tensor | None = None,
    zeros: Tensor | None = None,
    experts: Tensor | None = None,
) -> Tensor:
    """Return `x @ weight.T`, for `x` of [M, K] and int8 `codes` of [N, K] with `scales` of [N, groups].

    `x` is int8 or uint8, with `x_scales` of [M, 1] or [M, groups]. Without `x_scales` it is float.
    With `experts`, int64 [M], the weight has a leading axis, and each row names its matrix there.
    """
    if is_fake(x):
        return x.new_empty((x.shape[0], codes.shape[-2]), dtype=torch.float32)
    rows = x.double() if x_scales is None else dequantize(x, x_scales, x_zeros, torch.float64)
    if experts is None:
        return (rows @ dequantize(codes, scales, zeros, torch.float64).T).float()
    result = rows.new_empty(len(rows), codes.shape[1])
    for expert in experts.unique().tolist():
        weight = dequantize(codes[expert], scales[expert], None if zeros is None else zeros[expert], torch.float64)
        result[experts == expert] = rows[experts == expert] @ weight.T
    return result.float()


def quantized_convolution(
    x: Tensor,
    x_scales: Tensor,
    codes: Tensor,
    scales: Tensor,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """Convolve int8 or uint8 images with int8 filters, as `aten.convolution` does. The result is contiguous.

    `x_scales` is [images, 1] and `scales` is [filters, 1], so each sum has its full depth. Padding is the code 0.
    """
    settings = list(stride), list(padding), list(dilation), False, [0] * len(stride), groups
    if is_fake(x):
        return x.new_empty(aten.convolution(x.float(), codes.float(), None, *settings).shape, dtype=torch.float32)
    sums = aten.convolution(x.double(), codes.double(), None, *settings)
    factors = x_scales.double() * scales.double().T
    return (sums * factors.view(*factors.shape, *[1] * len(stride))).float().contiguous()


def quantize_rows(x: Tensor, *, block: int) -> tuple[Tensor, Tensor]:
    """Return the int8 codes of `hadamard(x)`, and a scale for each row. A row that is not finite has the scale NaN."""
    if is_fake(x):
        return x.new_empty(x.shape, dtype=torch.int8), x.new_empty((*x.shape[:-1], 1))
    steps, scales = unrounded_rows(x, block=block)
    return steps.round_().to(torch.int8), scales


def unrounded_rows(x: Tensor, *, block: int) -> tuple[Tensor, Tensor]:
    rotated = hadamard(x, block=block)
    scales = scale_for(rotated.abs().amax(-1, keepdim=True), LARGEST_CODE)
    return rotated.mul_(scales.reciprocal()), scales


def scale_for(magnitude: Tensor, code: int) -> Tensor:
    """Return the scale at which `magnitude` becomes `code`, or NaN if it is infinite."""
    return magnitude.clamp(min=LEAST_MAGNITUDE) / code + magnitude * 0


def hadamard(x: Tensor, *, block: int) -> Tensor:
    """Multiply each `block` of the last axis of a float32 tensor by Sylvester's matrix of 1 and -1.

    `block` is a power of two that divides the axis. Doing this twice multiplies by `block`.
    """
    if is_fake(x):
        return x.new_empty(x.shape)
    return (x.reshape(-1, block) @ sylvester(block).to(x.device)).view(x.shape)


@functools.cache
def sylvester(size: int) -> Tensor:
    if size == 1:
        return torch.ones(1, 1, dtype=torch.float32, device="cpu")
    half = sylvester(size // 2)
    return torch.cat([torch.cat([half, half], 1), torch.cat([half, -half], 1)])


def dequantize(
    codes: Tensor, scales: Tensor, zeros: Tensor | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    groups = scales.shape[-1]
    values = codes.to(dtype).unflatten(-1, (groups, codes.shape[-1] // groups))
    return (values if zeros is None else values - zeros[..., None]).mul_(scales[..., None]).flatten(-2)


def fewest_bits(codes: Tensor) -> int:
    least, greatest = codes.aminmax()
    return 4 if least >= -8 and greatest <= 7 else 8


def is_all_zero(zeros: Tensor) -> bool:
    return not zeros.any()
