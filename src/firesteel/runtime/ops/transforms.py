"""Differentiation and batching, as calls in a captured graph. The graph stage traces through each of them.

The transforms of `torch.func` take a `body`, which is a graph from `(*points, *shared)` to a flat tuple.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.runtime.artifact import Run

Tensors = tuple[Tensor, ...]


def require_gradients(*inputs: Tensor) -> None:
    """A graph that calls autograd starts with this. Only the detached copies that checks run it on need it."""
    for each in inputs:
        if not each.requires_grad:
            each.requires_grad_()


def autograd_grad(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], given: Sequence[Tensor | None], **options: Any
) -> tuple[Tensor | None, ...]:
    with torch.autograd.set_multithreading_enabled(False):  # the tracer belongs to this thread
        return torch.autograd.grad(outputs, inputs, given, **options)  # type: ignore[arg-type]


def vmap(body: Run, batched: Sequence[Tensor], shared: Sequence[Any], **options: Any) -> Tensors:
    if options["randomness"] == "same" and options["chunk_size"] is not None:
        # torch rewinds the generator for each chunk, which no graph can. So there is one chunk, joined like many.
        results = vmap(body, batched, shared, **options | {"chunk_size": None})
        return tuple(torch.cat([each], dim) for each, dim in zip(results, options["out_dims"]))
    return tuple(torch.vmap(lambda *samples: tuple(body(*samples, *shared)), **options)(*batched))


def _with_aux(body: Run, shared: Sequence[Any], count: int) -> Callable[..., tuple[Tensors, Tensors]]:
    """Split a body's results into the `count` that are differentiated, and the auxiliary ones."""

    def function(*points: Tensor) -> tuple[Tensors, Tensors]:
        results = tuple(body(*points, *shared))
        return results[:count], results[count:]

    return function


def grad_and_value(body: Run, points: Sequence[Tensor], shared: Sequence[Any]) -> Tensors:
    """Return the results, and then the gradients of the first."""

    def function(points: Tensors) -> tuple[Tensor, list[Tensor]]:
        value, *aux = body(*points, *shared)
        return value, aux

    gradients, (value, aux) = torch.func.grad_and_value(function, has_aux=True)(tuple(points))
    return (value, *aux, *gradients)


def jvp(
    body: Run, points: Sequence[Tensor], shared: Sequence[Any], tangents: Sequence[Tensor], count: int, strict: bool
) -> Tensors:
    """Return the results, and then the tangents of the first `count`."""
    function = _with_aux(body, shared, count)
    values, pushed, *aux = torch.func.jvp(function, tuple(points), tuple(tangents), strict=strict, has_aux=True)
    return (*values, *aux[0], *pushed)


def vjp(body: Run, points: Sequence[Tensor], shared: Sequence[Any], count: int) -> tuple[Any, ...]:
    """Return the results, and then the pullback of the first `count`, for `pull_back`."""
    values, pullback, *aux = torch.func.vjp(_with_aux(body, shared, count), *points, has_aux=True)
    return (*values, *aux[0], pullback)


def pull_back(pullback: Any, cotangents: Sequence[Tensor], retain_graph: bool, create_graph: bool | None) -> Tensors:
    with torch.autograd.set_multithreading_enabled(False):
        return tuple(pullback(tuple(cotangents), retain_graph, create_graph))


class Linearization:
    """As torch's, it reads its operands at its first call, and autograd takes them for leaves of its own."""

    def __init__(self, body: Run, points: Sequence[Tensor], shared: Sequence[Any], count: int) -> None:
        self._body = body
        self._operands = [points, shared]
        self._count = count
        self._is_fixed = False

    def push_forward(self, tangents: Sequence[Tensor]) -> Tensors:
        if not self._is_fixed:
            self._operands = [list(map(_private_copy, each)) for each in self._operands]
            self._is_fixed = True
        points, shared = self._operands
        return jvp(self._body, points, shared, tangents, self._count, strict=False)[self._count :]


def _private_copy(value: Any) -> Any:
    return value.detach().clone().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value


def push_forward(linearization: Linearization, tangents: Sequence[Tensor]) -> Tensors:
    return linearization.push_forward(tangents)
