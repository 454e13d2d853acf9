"""`torch.func`'s transforms, as operators whose arguments are graphs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.runtime.artifact import Run


def vmap(body: Run, batched: Sequence[Tensor], shared: Sequence[Any], **options: Any) -> tuple[Tensor, ...]:
    return tuple(torch.vmap(lambda *samples: tuple(body(*samples, *shared)), **options)(*batched))


def gradients(body: Run, points: Sequence[Tensor], shared: Sequence[Any]) -> tuple[Tensor, ...]:
    """Return the gradients of the first output at `points`, and then all outputs."""

    def split(points: tuple[Tensor, ...]) -> tuple[Tensor, list[Tensor]]:
        value, *rest = body(*points, *shared)
        return value, rest

    grads, (value, rest) = torch.func.grad_and_value(split, has_aux=True)(tuple(points))
    return (*grads, value, *rest)
