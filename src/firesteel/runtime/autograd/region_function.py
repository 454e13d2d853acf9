"""The autograd function that stands for a region among eager's functions. It runs the region again when it is asked."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.runtime.ops.derived_bodies import recomputed_gradients
from firesteel.runtime.ops.higher_order import Region
from firesteel.runtime.transactions.random_streams import RandomState
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api.autograd import Autocast
from firesteel.torch_api.tracing import is_fake

_TENSOR = object()  # marks the place of one among a region's arguments


def replay_region(
    region: Region, args: Any, states: Mapping[torch.device, Tensor], autocast: Autocast, constant: Sequence[int]
) -> tuple[Tensor, ...]:
    """Make a recipe's call of a region, on shell tensors. `states` are those of the streams that it draws from."""
    shells: list[Any] = list(leaves(args, Tensor))
    template, devices = map_leaves(lambda _: _TENSOR, args, Tensor), list(states)

    def again(*tensors: Tensor) -> tuple[Tensor, ...]:
        if devices and is_fake(tensors[-1]):
            raise NotImplementedError("a graph cannot repeat the random numbers of a region")
        given = iter(tensors)
        arguments = map_leaves(lambda each: next(given) if each is _TENSOR else each, template)
        with RandomState.of(dict(zip(devices, given))).replayed():
            return region(*arguments)

    _, answer = shells[0].answer
    return _Recomputed.apply(again, autocast, answer, constant, *shells, *states.values())


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, again: Region, autocast: Autocast, answer: Callable[[], Any], constant: Sequence[int], *shells: Tensor
    ) -> tuple[Tensor, ...]:
        results = tuple(answer())
        ctx.again, ctx.autocast = again, autocast
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(results[at] for at in constant))
        ctx.save_for_backward(*shells)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = [at for at, is_needed in enumerate(ctx.needs_input_grad[4:]) if is_needed]
        given = {at: each for at, each in enumerate(gradients) if each is not None}
        found = iter(recomputed_gradients(ctx.again, ctx.autocast, ctx.saved_tensors, wanted, given))
        return tuple(next(found) if is_needed else None for is_needed in ctx.needs_input_grad)
