"""A user's `autograd.Function` whose forward was traced. Its backward stays the user's own Python."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _UserContext:
    """What the user's backward gets as `ctx`. As in eager, only reading the saved tensors checks or recomputes them."""

    __slots__ = ("__dict__", "__node", "__present", "needs_input_grad")

    def __init__(self, custom: CustomBackward, node: Any) -> None:
        self.__dict__ = custom.attributes
        self.needs_input_grad = custom.needs
        self.__node = node
        self.__present = custom.saved

    @property
    def saved_tensors(self) -> tuple[Tensor | None, ...]:
        tensors = iter(self.__node.saved_tensors if any(self.__present) else ())
        return tuple(next(tensors) if present else None for present in self.__present)

    saved_variables = saved_tensors


class CustomBackward(NamedTuple):
    """Called as (the node that saved the tensors, *gradients), it gives a gradient for each argument that needs one."""

    function: Any  # the user's class
    attributes: dict[str, Any]  # what forward, and then each backward pass, left on ctx
    needs: tuple[bool, ...]
    saved: tuple[bool, ...]  # whether each thing saved is a tensor, and not None
    results: tuple[Any, ...]  # for each result: the (sizes, dtype, device) to materialize zeros with, or None
    fed: tuple[int, ...]  # the results whose gradients are passed

    def __call__(self, node: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        arrived = dict(zip(self.fed, given))
        gradients = [
            zeros_of(*kind) if kind and arrived.get(at) is None else arrived.get(at)
            for at, kind in enumerate(self.results)
        ]
        ctx = _UserContext(self, node)
        defines_backward = self.function.backward is not torch.autograd.Function.backward
        found = (self.function.backward if defines_backward else self.function.vjp)(ctx, *gradients)
        found = found if isinstance(found, tuple) else (found,)
        if len(found) < len(self.needs) or any(extra is not None for extra in found[len(self.needs) :]):
            raise RuntimeError(
                f"function {self.function.__name__}Backward returned an incorrect number of gradients "
                f"(expected {len(self.needs)}, got {len(found)})"
            )
        return tuple(itertools.compress(found, self.needs))


class Attached(torch.autograd.Function):
    """The node of a custom function while a graph is traced, and in a graph that runs as captured."""

    @staticmethod
    def forward(ctx: Any, finish: Callable[[Any], tuple[Any, ...]], *args: Any) -> tuple[Any, ...]:
        return finish(ctx)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        found = iter(ctx.custom(ctx, *gradients))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


def zeros_of(sizes: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(sizes, dtype=dtype, device=device)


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

    def finish(ctx: Any) -> tuple[Any, ...]:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(results[at] for at in non_differentiable))
        ctx.save_for_backward(*(each for each in saved if each is not None))
        present = tuple(each is not None for each in saved)
        types = tuple((x.shape, x.dtype, x.device) if materialize and isinstance(x, Tensor) else None for x in results)
        fed = tuple(range(len(results)))
        ctx.custom = CustomBackward(function, dict(attributes), ctx.needs_input_grad[1:], present, types, fed)
        return tuple(results)

    return tuple(Attached.apply(finish, *args))
