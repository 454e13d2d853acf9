"""A user's `autograd.Function` whose forward was traced. Its backward stays the user's own Python."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _UserContext:
    """What the user's backward gets as `ctx`. As in eager, only reading the saved tensors checks or recomputes them."""

    __slots__ = ("__dict__", "__unpack", "needs_input_grad")

    def __init__(
        self, attributes: dict[str, Any], needs: tuple[bool, ...], unpack: Callable[[], tuple[Tensor | None, ...]]
    ) -> None:
        self.__dict__ = attributes
        self.needs_input_grad = needs
        self.__unpack = unpack

    @property
    def saved_tensors(self) -> tuple[Tensor | None, ...]:
        return self.__unpack()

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
        ctx = _UserContext(self.attributes, self.needs, lambda: self._unpack(node))
        defines_backward = self.function.backward is not torch.autograd.Function.backward
        found = (self.function.backward if defines_backward else self.function.vjp)(ctx, *gradients)
        found = found if isinstance(found, tuple) else (found,)
        if len(found) < len(self.needs) or any(extra is not None for extra in found[len(self.needs) :]):
            raise RuntimeError(
                f"function {self.function.__name__}Backward returned an incorrect number of gradients "
                f"(expected {len(self.needs)}, got {len(found)})"
            )
        return tuple(itertools.compress(found, self.needs))

    def _unpack(self, node: Any) -> tuple[Tensor | None, ...]:
        tensors = iter(node.saved_tensors if any(self.saved) else ())
        return tuple(next(tensors) if present else None for present in self.saved)


class _ForwardState(NamedTuple):
    function: Any
    results: Sequence[Any]
    saved: Sequence[Tensor | None]
    attributes: Mapping[str, Any]
    non_differentiable: Sequence[int]
    materialize: bool


class Attached(torch.autograd.Function):
    """The node of a custom function while a graph is traced, and in a graph that runs as captured."""

    @staticmethod
    def forward(ctx: Any, done: _ForwardState, *args: Any) -> tuple[Any, ...]:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(done.results[at] for at in done.non_differentiable))
        ctx.save_for_backward(*(each for each in done.saved if each is not None))
        ctx.custom = CustomBackward(
            done.function,
            dict(done.attributes),
            ctx.needs_input_grad[1:],
            tuple(each is not None for each in done.saved),
            tuple(
                (each.shape, each.dtype, each.device) if done.materialize and isinstance(each, Tensor) else None
                for each in done.results
            ),
            tuple(range(len(done.results))),
        )
        return tuple(done.results)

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
    return tuple(
        Attached.apply(_ForwardState(function, results, saved, attributes, non_differentiable, materialize), *args)
    )
