"""Joins the results of a compiled forward pass to autograd's graph.

The forward pass is one call. Its backward pass is cut into stretches, each an autograd node of its
own, so that every tensor the user holds is a true point of the graph: a hook sees its whole gradient,
an unused result costs nothing, and saved tensors are freed stretch by stretch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel.runtime.artifact import Run
from firesteel.runtime.autograd.eager_graph import EagerGraph
from firesteel.runtime.autograd.gradient_layouts import Arrangement, as_it_was, laid_out, layout_of, pattern_of
from firesteel.runtime.autograd.saved_values import Freed, Saved, Value
from firesteel.runtime.transactions.rollback import Escaping
from firesteel.support.interrupts import synchronous
from firesteel.torch_api import autograd
from firesteel.torch_api.autograd import autocast_disabled, graph_is_retained, is_ordinary, version

_NO_HOOKS = contextlib.nullcontext()


class UseEagerBackward(Exception):
    """Raised in place of running a backward graph, to have eager's functions give the gradients."""


@dataclass
class Fallback:
    """How to make eager's own functions for a stretch, and when they are needed."""

    rebuild: Callable[..., Any]
    branches: Sequence[Sequence[int]]  # a pass that asks for none of one set upstream leaves a branch out
    acts: bool  # it calls a custom operator
    held: Mapping[int, int]  # where among the saved tensors some results are. Past their end, only the history is kept
    twins: Sequence[tuple[int, int]]  # saved tensors that are one, until `.data` is assigned
    has_gaps: bool  # eager gives a gradient that is not dense
    is_separable: bool  # each result has operands of its own, which get no gradient if it gets none
    reentrant: Sequence[int]  # the positions upstream to which a reentrant checkpoint leads
    # How eager lays out the gradients, for each way that they have been seen to arrive.
    arrangements: dict[Hashable, list[Arrangement | None]] = field(default_factory=dict)


class Stretch(NamedTuple):
    """The part of a backward pass from some results up to the next tensors that autograd knows."""

    backward: Run | None  # (*scalars, *saved, *gradients) -> new gradients
    routes: tuple[int | None, ...]  # for each tensor upstream, a position in (*gradients, *new gradients)
    saves: bool  # as in eager, what saves nothing can run again
    fallback: Fallback | None = None  # None for the user's own backward, which needs none
    reads: tuple[int, int] = 0, 0  # how many of the scalars and of the saved tensors the compiled code takes
    orders: tuple[tuple[int, ...] | None, ...] = ()  # how each gradient must lie for it


class _Parcel(NamedTuple):
    """Carries tensors into `forward` without autograd taking them for inputs."""

    stretch: Stretch
    results: tuple[Tensor, ...]
    scalars: tuple[Any, ...]
    saved: tuple[Tensor, ...]
    hollow: list[Tensor]  # results that are saved for their history alone
    histories: list[Tensor] | None  # of the tensors upstream, for a second derivative to reach


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parcel: _Parcel, *upstream: Tensor) -> tuple[Tensor, ...]:
        ctx.stretch, ctx.scalars, ctx.histories = parcel.stretch, parcel.scalars, parcel.histories
        ctx.remainder = None  # the functions that an earlier pass left for later
        ctx.watched = ()  # inputs that were written, and that eager then saves where compiled code has a copy
        ctx.freed_in = None  # the passes in which a second derivative freed what eager's functions saved
        if len(parcel.results) > 1:
            ctx.blanks = [(result.shape, result.dtype, result.device) for result in parcel.results]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*parcel.saved, *parcel.hollow)
        ctx.layouts, ctx.versions = list(map(layout_of, parcel.saved)), list(map(version, parcel.saved))
        return parcel.results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        stretch = ctx.stretch
        if all(gradient is None for gradient in gradients):
            return (None,) * (1 + len(stretch.routes))
        if stretch.fallback is None:
            gradients += stretch.backward(ctx, *gradients)
        elif isinstance(way := ctx.remainder or _choose(ctx, gradients), EagerGraph):
            return None, *way.gradients(gradients, _asked_for(ctx))
        elif stretch.backward is not None:
            try:
                return None, *_run_compiled(ctx, way, gradients)
            except UseEagerBackward:
                return None, *_rebuild(ctx, _values(way), {}, False).gradients(gradients, _asked_for(ctx))
        return None, *_routed(stretch, gradients)


def _routed(stretch: Stretch, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if route is None else gradients[route] for route in stretch.routes]


def _choose(ctx: Any, gradients: Sequence[Tensor | None]) -> EagerGraph | Sequence[Tensor]:
    """The saved tensors, if compiled code can serve this pass, and otherwise eager's functions."""
    stretch, fallback = ctx.stretch, ctx.stretch.fallback
    is_partial = not autograd.asks_for_all() and _leaves_out_a_branch(ctx)
    if fallback.reentrant:
        _check_reentrant(ctx)
    if (ctx.watched or ctx.freed_in) and not is_partial:
        _check_as_saved(ctx)
    try:
        unpacked = ctx.saved_tensors if stretch.saves else ()
    except synchronous(RuntimeError) as error:
        if not is_partial or (values := _salvage(ctx, error)) is None:
            raise
        return _rebuild(ctx, values, {}, is_partial)
    saved = list(map(as_it_was, unpacked, ctx.layouts))
    if not (
        torch.is_grad_enabled()
        or autograd.watches_each_operator()
        or (is_partial and (fallback.acts or not graph_is_retained()))
        or (fallback.is_separable and any(gradient is None for gradient in gradients))
        or not all(gradient is None or is_ordinary(gradient) for gradient in gradients)
        or not all(saved[view].is_set_to(saved[tensor]) for view, tensor in fallback.twins)
    ):
        return saved
    held = {at: unpacked[position] for at, position in fallback.held.items()} if torch.is_grad_enabled() else {}
    return _rebuild(ctx, _values(saved), held, is_partial)


def _check_reentrant(ctx: Any) -> None:
    upstream = [ctx.next_functions[at][0] for at in ctx.stretch.fallback.reentrant]
    if not autograd.asks_for_all() and any(map(autograd.is_asked_for, upstream)):
        raise RuntimeError(
            "When use_reentrant=True, torch.utils.checkpoint is incompatible with .grad() or passing an `inputs` "
            "parameter to .backward(). Pass use_reentrant=False, or call .backward() with no `inputs`."
        )


def _check_as_saved(ctx: Any) -> None:
    """Raise where eager finds a saved tensor written or freed, though what compiled code saved is intact."""
    if any(each != autograd.backward_pass_number() for each in ctx.freed_in or ()):
        raise RuntimeError(
            "Trying to backward through the graph a second time, after a second derivative has freed its saved "
            "tensors. Pass retain_graph=True to the earlier call of .backward() or autograd.grad()."
        )
    for each in ctx.watched:
        each.get()
    if not graph_is_retained():
        ctx.watched = ()


def _values(saved: Sequence[Tensor]) -> list[Value]:
    return [Saved(each if each.is_leaf else each.detach()) for each in saved]


def _leaves_out_a_branch(ctx: Any) -> bool:
    upstream = ctx.next_functions
    branches = ctx.stretch.fallback.branches
    return not all(any(autograd.is_asked_for(upstream[at][0]) for at in branch) for branch in branches)


def _asked_for(ctx: Any) -> list[bool]:
    return [autograd.asks_for_all() or autograd.is_asked_for(function) for function, _ in ctx.next_functions]


def _salvage(ctx: Any, error: RuntimeError) -> list[Value] | None:
    """Saved tensors that were written or freed are an error only to the functions that read them."""
    try:
        unchecked = autograd.saved_unchecked(ctx)
    except synchronous(RuntimeError):
        return [Freed(str(error))] * len(ctx.versions)
    return unchecked and [Saved(each.detach(), expected) for each, expected in zip(unchecked, ctx.versions)]


def _rebuild(ctx: Any, saved: Sequence[Value], held: Mapping[int, Tensor], is_partial: bool) -> EagerGraph:
    histories = ctx.histories or [None] * len(ctx.stretch.routes)
    freed_in: set[int] = set()
    if torch.is_grad_enabled() and graph_is_retained():
        freed_in = ctx.freed_in = freed_in if ctx.freed_in is None else ctx.freed_in
    graph = EagerGraph(ctx.stretch.fallback.rebuild, ctx.scalars, saved, histories, held, freed_in)
    if is_partial and not graph_is_retained() and not held:  # autograd is about to free what this node saved
        ctx.remainder = graph
    return graph


def _run_compiled(ctx: Any, saved: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    stretch, fallback = ctx.stretch, ctx.stretch.fallback
    given = [
        laid_out(_zeros(*ctx.blanks[at]) if gradient is None else gradient, order)
        for at, (gradient, order) in enumerate(zip(gradients, stretch.orders))
    ]
    arrangements = None
    if (fallback.has_gaps or not all(map(_is_same, gradients, given))) and _shows_layouts(ctx):
        patterns = tuple(map(pattern_of, gradients))
        if (arrangements := fallback.arrangements.get(patterns)) is None:  # only eager's kernels can tell
            eager = _rebuild(ctx, _values(saved), {}, False).gradients(gradients, [True] * len(stretch.routes))
            arrangements = fallback.arrangements[patterns] = list(map(Arrangement.of, eager))
            if fallback.acts:
                return eager
            del eager
    scalars, tensors = stretch.reads
    with autocast_disabled():
        found = _routed(stretch, (*gradients, *stretch.backward(*ctx.scalars[:scalars], *saved[:tensors], *given)))
    if arrangements is None:
        return found
    return [each if each is None or not wanted else wanted.apply(each) for each, wanted in zip(found, arrangements)]


def _is_same(gradient: Tensor | None, given: Tensor) -> bool:
    return gradient is None or gradient is given or (gradient.layout == torch.strided and gradient.is_set_to(given))


def _shows_layouts(ctx: Any) -> bool:
    """Whether anyone sees these gradients before they are in a `.grad`, which has a layout of its own."""
    leaves = [getattr(function, "variable", None) for function, _ in ctx.next_functions]
    return not autograd.asks_for_all() or any(leaf is None or autograd.has_hooks(leaf) for leaf in leaves)


def link(
    stretch: Stretch,
    results: tuple[Tensor, ...],
    scalars: tuple[Any, ...],
    saved: tuple[Tensor, ...],
    upstream: tuple[Tensor, ...],
) -> tuple[Tensor, ...]:
    """Give `results`, which are already computed, a history that leads to `upstream`."""
    histories, hollow = None, []
    if stretch.saves and stretch.fallback:
        histories = [each if each.is_leaf else present_history(each) for each in upstream]
        hollow = [results[at] for at, position in stretch.fallback.held.items() if position >= len(saved)]
    parcel = _Parcel(stretch, results, scalars, saved, hollow, histories)
    try:
        with _without_memory(hollow) if hollow else _NO_HOOKS:
            linked: tuple[Tensor, ...] = Compiled.apply(parcel, *upstream)
    except synchronous(Exception) as error:
        if autograd.has_saved_tensor_hooks():  # a checkpoint ends its recomputation by raising from one
            raise Escaping(error) from None
        raise
    return linked


def watch(result: Tensor, *inputs: Tensor) -> None:
    """Have the stretch that gave `result` refuse to run after a further write to one of these inputs."""
    node: Any = result.grad_fn  # a rehearsal on copies may have none
    if node is not None and not autograd.has_saved_tensor_hooks():  # eager checks no version of what a hook packs
        node.watched = [Saved(each.detach()) for each in inputs]


def _without_memory(hollow: Sequence[Tensor]) -> Any:
    """A node can keep the history of its own result only by saving it, and a checkpoint must not save its result."""
    pack, unpack = autograd.saved_tensor_hooks() or (Saved, Saved.get)

    def pack_others(tensor: Tensor) -> tuple[bool, Any]:
        if any(tensor is each for each in hollow):
            return False, junction(tensor.shape, tensor.dtype, tensor.device)
        return True, pack(tensor)

    return torch.autograd.graph.saved_tensors_hooks(pack_others, lambda pair: unpack(pair[1]) if pair[0] else pair[1])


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
    """A junction that keeps the history which a tensor has now, and neither its memory nor a later history."""
    return _Identity.apply(tensor)


def _zeros(sizes: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(sizes, dtype=dtype, device=device)
