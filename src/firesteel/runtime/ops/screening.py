"""An operator that fails the graph at values that only eager treats right, as where NumPy would report an error."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.runtime.ops.host_support import KernelError
from firesteel.torch_api.dispatch_modes import innermost_with
from firesteel.torch_api.tracing import is_fake


def is_clean(
    result: Any, operands: Sequence[Any], excused: Any, nans: bool, infinities: bool, limit: float = math.inf
) -> Any:
    """Tell where a result is no NaN, or no infinity, unless it inherits that. It takes tensors and terms alike."""
    if nans and infinities and not operands and excused is None:
        return abs(result) < limit
    is_number, is_bounded = result.eq(result), abs(result).ne(math.inf)
    for each in operands:
        is_number, is_bounded = is_number | each.ne(each), is_bounded | abs(each).eq(math.inf)
    if excused is not None:
        is_bounded = is_bounded | excused
    return is_number & is_bounded if nans and infinities else is_number if nans else is_bounded


def screened(result: Tensor, operands: Sequence[Tensor], excused: Tensor | None, **checks: Any) -> Tensor:
    """Return a copy of `result`, or fail if it has new `nans` or new `infinities` that are not `excused`.

    With both checks and no exceptions, a `limit` counts as infinite.
    A kernel checks each element as it computes it, so an unused one goes unchecked.
    """
    if (tracer := innermost_with("record_function")) is not None:
        recorded: Tensor = tracer.record_function(screened, (result, operands, excused), checks)
        return recorded
    if is_fake(result):
        return torch.empty_like(result)
    if not is_clean(result, operands, excused, **checks).all():
        raise KernelError
    return result.clone()
