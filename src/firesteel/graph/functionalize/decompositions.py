"""Functions that are recorded as the simpler operators that they amount to, so that they fuse.

Each takes the sizes of the result and then the call's own arguments, and gives None for a call that it leaves alone.
Capture has run the real function on fakes, so only the errors that depend on data are left to assert.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.torch_api.symbolic import statically_known_true

_assert = torch.ops.aten._assert_async
MAX_CATEGORIES = 1 << 24


def multinomial(
    sizes: Sequence[Any], input: Tensor, num_samples: Any, replacement: bool = False, **options: Any
) -> Tensor | None:
    """Without replacement, ATen races exponential clocks. The quotients of 16-bit floats would have other ties."""
    if type(num_samples) is not int or (replacement and num_samples != 1) or options.get("out") is not None:
        return None
    if not input.is_cpu or input.dtype not in (torch.float32, torch.float64):
        return None
    if input.ndim not in (1, 2) or not all(statically_known_true(size > 0) for size in input.shape):
        return None
    if not 0 < num_samples <= input.shape[-1] <= MAX_CATEGORIES:
        return None
    weights = input.detach()
    _assert(((weights >= 0) & (weights < math.inf)).all())
    _assert((weights.amax(-1) > 0).all())
    speeds = weights / torch.empty_like(weights).exponential_(1, generator=options.get("generator"))
    return speeds.argmax(-1, keepdim=True) if num_samples == 1 else speeds.topk(num_samples).indices


def circular_pad(
    sizes: Sequence[Any], input: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = None
) -> Tensor | None:
    """ATen copies parts of its result to other parts, which could not be shown to lie apart."""
    if mode != "circular" or not all(type(side) is int and side >= 0 for side in pad):
        return None
    for axis, before, after in zip(reversed(range(input.ndim)), pad[::2], pad[1::2]):
        head = [input.narrow(axis, -before, before)] if before else []
        tail = [input.narrow(axis, 0, after)] if after else []
        input = torch.cat([*head, input, *tail], axis)
    return input.contiguous()


DECOMPOSITIONS: dict[Any, Callable[..., Tensor | None]] = {
    torch.multinomial: multinomial,
    "multinomial": multinomial,
    torch.nn.functional.pad: circular_pad,
}
