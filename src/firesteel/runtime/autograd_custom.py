"""A user's `autograd.Function` whose forward was traced. Its backward stays the user's own Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor


class CustomBackward(NamedTuple):
    """Called as (*saved tensors, *gradients), it gives a gradient for each argument that needs one."""

    function: Any
    attributes: dict[str, Any]  # what forward, and then each backward pass, left on ctx
    needs: tuple[bool, ...]
    saved: tuple[bool, ...]  # whether each thing saved is a tensor, and not None
    results: tuple[Any, ...]  # for each result: None, or the (sizes, dtype, device) of zeros to stand in
    fed: tuple[int, ...]  # the results whose gradients are passed

    def __call__(self, *values: Any) -> tuple[Tensor | None, ...]:
        rest = iter(values)
        saved = tuple(next(rest) if present else None for present in self.saved)
        arrived = dict(zip(self.fed, rest))
        gradients = [
            torch.zeros(blank[0], dtype=blank[1], device=blank[2])
            if blank and arrived.get(at) is None
            else arrived.get(at)
            for at, blank in enumerate(self.results)
        ]
        lent = {"saved_tensors": saved, "saved_variables": saved, "needs_input_grad": self.needs}
        ctx = SimpleNamespace(**self.attributes, **lent)
        own = self.function.backward is not torch.autograd.Function.backward
        found = (self.function.backward if own else self.function.vjp)(ctx, *gradients)
        self.attributes.clear()
        self.attributes.update((name, value) for name, value in vars(ctx).items() if name not in lent)
        found = found if isinstance(found, tuple) else (found,)
        if len(found) < len(self.needs) or any(extra is not None for extra in found[len(self.needs) :]):
            raise RuntimeError(
                f"function {self.function.__name__}Backward returned an incorrect number of gradients "
                f"(expected {len(self.needs)}, got {len(found)})"
            )
        return tuple(gradient for gradient, needed in zip(found, self.needs) if needed)


class _Forward(NamedTuple):
    function: Any
    results: Sequence[Any]
    saved: Sequence[Tensor | None]
    attributes: Mapping[str, Any]
    non_differentiable: Sequence[int]
    materialize: bool


class Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, done: _Forward, *args: Any) -> tuple[Any, ...]:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(done.results[at] for at in done.non_differentiable))
        ctx.save_for_backward(*(each for each in done.saved if each is not None))
        ctx.custom = CustomBackward(
            done.function,
            dict(done.attributes),
            ctx.needs_input_grad[1:],
            tuple(each is not None for each in done.saved),
            tuple(_blank(each) if done.materialize else None for each in done.results),
            tuple(range(len(done.results))),
        )
        return tuple(done.results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        found = iter(ctx.custom(*ctx.saved_tensors, *gradients))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


def _blank(result: Any) -> Any:
    return (result.shape, result.dtype, result.device) if isinstance(result, Tensor) else None


def attach(
    function: Any,
    args: Sequence[Any],
    results: Sequence[Any],
    saved: Sequence[Tensor | None],
    attributes: Mapping[str, Any],
    *,
    non_differentiable: Sequence[int] = (),
    materialize: bool = True,
) -> tuple[Any, ...]:
    """Do what `function.apply(*args)` does once its forward, run with no gradients, has given `results`."""
    return tuple(Attached.apply(_Forward(function, results, saved, attributes, non_differentiable, materialize), *args))
