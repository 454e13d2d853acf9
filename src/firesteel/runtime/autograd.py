"""Joins the results of a compiled forward pass to autograd's graph.

The forward pass is one call. Its backward pass is cut into stretches, each an autograd node of its
own, so that every tensor the user holds is a true point of the graph: a hook sees its whole gradient,
an unused result costs nothing, and saved tensors are freed stretch by stretch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel.runtime.artifact import Run
from firesteel.runtime.autograd_replay import Replay
from firesteel.runtime.transaction import Escaping
from firesteel.torch_api.autograd import autocast_disabled, graph_is_retained, has_saved_tensor_hooks, is_ordinary


class Stretch(NamedTuple):
    """The part of a backward pass from some results up to the next tensors that autograd knows."""

    backward: Run | None  # (*scalars, *saved, *gradients) -> new gradients
    reads: int  # how many saved tensors it takes; the others are there to have their versions checked
    orders: tuple[tuple[int, ...] | None, ...] | None  # how each gradient must lie; None takes them as they come
    routes: tuple[int | None, ...]  # for each tensor upstream, a position in (*gradients, *new gradients)
    result_points: tuple[int | None, ...]  # where a Replay finds each result; None for one that nobody can hold
    upstream_points: tuple[int | None, ...]


class _Parcel(NamedTuple):
    """Carries tensors into `forward` without autograd taking them for inputs."""

    stretch: Stretch
    results: tuple[Tensor, ...]
    scalars: tuple[Any, ...]
    saved: tuple[Tensor, ...]
    replay: Replay | None


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parcel: _Parcel, *upstream: Tensor) -> tuple[Tensor, ...]:
        ctx.stretch, ctx.scalars, ctx.replay = parcel.stretch, parcel.scalars, parcel.replay
        if len(parcel.results) > 1:
            ctx.blanks = [(result.shape, result.dtype, result.device) for result in parcel.results]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*parcel.saved)
        ctx.layouts = [None if parcel.stretch.orders is None else _layout(each) for each in parcel.saved]
        return parcel.results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        stretch, replay = ctx.stretch, ctx.replay
        saved = ctx.saved_tensors if ctx.layouts else ()  # as in eager, what saves nothing can run again
        if not graph_is_retained():
            ctx.replay = None
        present = [gradient for gradient in gradients if gradient is not None]
        if not present:
            return (None,) * (1 + len(stretch.routes))
        if torch.is_grad_enabled() or not all(map(is_ordinary, present)) or (replay and replay.is_preferred()):
            if replay is None:
                raise RuntimeError("Trying to backward through the graph a second time, but it was not retained")
            return None, *replay.gradients(stretch.result_points, gradients, stretch.upstream_points)
        if stretch.orders is not None:
            gradients = tuple(
                _laid_out(_zeros(*ctx.blanks[at]) if gradient is None else gradient, order)
                for at, (gradient, order) in enumerate(zip(gradients, stretch.orders))
            )
        if stretch.backward is not None:
            read = map(_as_it_was, saved[: stretch.reads], ctx.layouts)
            with autocast_disabled():
                gradients += stretch.backward(*ctx.scalars, *read, *gradients)
        return None, *(None if route is None else gradients[route] for route in stretch.routes)


def link(
    stretch: Stretch,
    results: tuple[Tensor, ...],
    scalars: tuple[Any, ...],
    saved: tuple[Tensor, ...],
    upstream: tuple[Tensor, ...],
    replay: Replay | None,
) -> tuple[Tensor, ...]:
    """Give `results`, which are already computed, a history that leads to `upstream`."""
    try:
        linked: tuple[Tensor, ...] = Compiled.apply(_Parcel(stretch, results, scalars, saved, replay), *upstream)
    except Exception as error:
        if has_saved_tensor_hooks():  # a checkpoint ends its recomputation by raising from one
            raise Escaping(error) from None
        raise
    return linked


def junction(sizes: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Stands for an intermediate at which gradients from several stretches meet. Nobody reads its values."""
    return torch.empty_strided(sizes, [0] * len(sizes), dtype=dtype, device=device)


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return junction(tensor.shape, tensor.dtype, tensor.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


def present_history(tensor: Tensor) -> Tensor:
    """A junction that keeps the history which a tensor has now, before a write gives it another."""
    return _Identity.apply(tensor)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _as_it_was(saved: Tensor, layout: tuple[Any, ...] | None) -> Tensor:
    """Kernels rely on a saved tensor's layout, which an unpack hook or an assignment to `.data` may have changed."""
    if layout is None or _layout(saved) == layout:
        return saved
    sizes, strides, dtype, device = layout
    if saved.shape != sizes:
        raise RuntimeError(f"a tensor of shape {tuple(sizes)} was saved for backward, and is now {tuple(saved.shape)}")
    restored = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    restored[distinct] = saved[distinct]
    return restored


def _laid_out(gradient: Tensor, order: tuple[int, ...] | None) -> Tensor:
    if gradient.layout != torch.strided:
        gradient = gradient.to_dense()
    gradient = gradient.resolve_conj().resolve_neg()
    if order is None:
        return gradient.contiguous()
    return gradient.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def _zeros(sizes: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(sizes, dtype=dtype, device=device)
