"""Joins the results of a compiled forward pass to autograd's graph.

The forward pass is one call. Its backward pass is cut into clusters, each an autograd node of its
own, so that every tensor the user holds is a true point of the graph: a hook sees its whole gradient,
an unused result costs nothing, and saved tensors are freed cluster by cluster.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from firesteel.runtime.artifact import Run
from firesteel.runtime.autograd import taps
from firesteel.runtime.autograd.derivative import Derivative, Gradients
from firesteel.runtime.autograd.eager_graph import (
    SECOND_TIME,
    EagerGraph,
    FreedValue,
    LazyValue,
    SavedValue,
    junction,
)
from firesteel.runtime.autograd.taps import asked_for
from firesteel.runtime.ops.host_support import KernelError
from firesteel.runtime.transactions.rollback import Escaping
from firesteel.support.interrupts import synchronous
from firesteel.support.strides import copy_with_strides, same_addresses
from firesteel.torch_api import autograd
from firesteel.torch_api.autograd import autocast_disabled, graph_is_retained, is_ordinary

_NO_HOOKS = contextlib.nullcontext()
_LASTING = (type(None), autograd.node_type(taps.Tapped))  # the histories of leaves and of taps never change
_CHEAPER_TO_CLONE = 2048  # bytes. A node of torch's own runs no Python
_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]


class UseEagerBackward(Exception):
    """Raised in place of running a backward graph, to have eager's functions give the gradients."""


class ClusterInfo(NamedTuple):
    """How to call a cluster's backward graph, and when eager's functions must serve instead."""

    routes: tuple[int | None, ...]  # for each tensor upstream, a position in (*gradients, *the graph's results)
    # For each sparse embedding: its table upstream, the positions of its indices and rows, its count and padding.
    lookups: tuple[tuple[int, int, int, int, int], ...]
    saves: bool  # as in eager, what saves nothing can run again
    scalar_count: int  # the graph takes the first so many of the scalars
    tensor_count: int  # and of the saved tensors
    orders: tuple[tuple[int, ...] | None, ...]  # the order of each gradient's axes in memory, unless it is contiguous
    held: Mapping[int, int]  # where some results are among the saved tensors. Past their end, only the history is kept
    alias_pairs: Mapping[int, int]  # saved tensors that are one, until `.data` is assigned
    branches: Sequence[Sequence[int]]  # sets of positions upstream. A pass that asks for none of one set is partial
    reentrant: Sequence[int]  # the positions upstream to which a reentrant checkpoint leads
    has_custom_op: bool
    has_gaps: bool  # eager gives a gradient that is not dense
    reach: Sequence[int]  # for each result, a mask of the operands behind it, which get no gradient if it gets none


class CompiledCluster:
    """The part of a backward pass from some results up to the next tensors that autograd knows."""

    def __init__(self, backward: Run | None, derivative: Derivative, info: ClusterInfo) -> None:
        self.backward = backward  # (*scalars, *saved, *gradients) -> new gradients
        self.derivative = derivative
        self.info = info
        # How eager lays out the new gradients, for each way that gradients have been seen to arrive.
        self.eager_layouts: dict[Hashable, list[_Layout | None]] = {}


class Compiled(torch.autograd.Function):
    """Its name shows in a result's `grad_fn`, as `CompiledBackward`."""

    @staticmethod
    def forward(ctx: Any, payload: tuple[Any, ...], *upstream: Tensor) -> tuple[Tensor, ...]:
        ctx.cluster, results, ctx.scalars, saved, history_only, ctx.histories = payload  # which autograd does not see
        ctx.remainder = None  # eager's functions, which a partial pass left for later
        ctx.watched = ()  # inputs that were written, and that eager then saves where compiled code has a copy
        ctx.freed_in = None  # the passes in which a second derivative freed what eager's functions saved
        ctx.tapped = None  # a weak reference to the node that a pass with `create_graph=True` made for the taps
        if len(results) > 1:
            ctx.result_types = [(result.shape, result.dtype, result.device) for result in results]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved, *history_only)
        ctx.layouts = _layouts_of(saved)
        ctx.versions = autograd.versions(saved)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        cluster = ctx.cluster
        is_reached = not all(gradient is None for gradient in gradients)
        if ctx.tapped is not None and (partner := taps.partner_of(ctx)) is not None:
            if is_reached:
                _unpack(ctx, asked_for(ctx))  # for its errors
            return None, *taps.meet_taps(partner, gradients)
        if not is_reached:
            return (None,) * len(ctx.needs_input_grad)
        if not isinstance(cluster, CompiledCluster):
            return None, *cluster(ctx, *gradients)
        return None, *_gradients(ctx, cluster, gradients)


_apply_compiled = autograd.direct_apply(Compiled)


def _gradients(ctx: Any, cluster: CompiledCluster, gradients: Gradients) -> Gradients:
    """Serve a pass with the backward graph, with the compiled derivative, or else with eager's functions."""
    info = cluster.info
    wanted = asked_for(ctx)
    if ctx.remainder is not None:
        return ctx.remainder.gradients(gradients, wanted)  # type: ignore[no-any-return]
    is_partial = taps.is_partial(ctx, wanted)
    if isinstance(unpacked := _unpack(ctx, wanted), list):
        return _eager_graph(ctx, unpacked, is_partial).gradients(gradients, wanted)
    saved: Sequence[Tensor] = unpacked[: len(ctx.layouts)]
    if _layouts_of(saved) != ctx.layouts:
        saved = list(map(_restore_layout, saved, ctx.layouts))
    held = {}
    if torch.is_grad_enabled():
        held = {at: unpacked[position] for at, position in info.held.items()}
        if cluster.derivative.compile is not None and graph_is_retained() and taps.are_plain(gradients):
            if cluster.backward is None and not info.saves:
                return _routed(info, gradients)
            if (found := taps.differentiable_gradients(ctx, saved, held, gradients, wanted)) is not None:
                return found
    elif not _needs_eager(info, saved, gradients, is_partial):
        if cluster.backward is None:
            return _routed(info, gradients)
        try:
            return _run_compiled(ctx, cluster.backward, saved, gradients)
        except (UseEagerBackward, KernelError):
            is_partial = False
    return _eager_graph(ctx, saved, is_partial, held).gradients(gradients, wanted)


def _routed(info: ClusterInfo, gradients: Gradients) -> Gradients:
    found = [None if route is None else gradients[route] for route in info.routes]
    for table, indices, rows, count, padding in info.lookups:
        sparse = torch.ops.aten.embedding_sparse_backward(gradients[rows], gradients[indices], count, padding, False)
        found[table] = sparse if (earlier := found[table]) is None else earlier + sparse
    return found


def _unpack(ctx: Any, wanted: Sequence[bool]) -> tuple[Tensor, ...] | list[LazyValue]:
    """Return the saved tensors, or raise as eager would. Where a partial pass may not need a bad one, defer that."""
    info = ctx.cluster.info
    if info.reentrant and not autograd.reaches_all_leaves() and any(wanted[at] for at in info.reentrant):
        raise RuntimeError(
            "When use_reentrant=True, torch.utils.checkpoint is incompatible with .grad() or passing an `inputs` "
            "parameter to .backward(). Pass use_reentrant=False, or call .backward() with no `inputs`."
        )
    if (ctx.watched or ctx.freed_in) and not taps.is_partial(ctx, wanted):
        _check_as_saved(ctx)
    try:
        return ctx.saved_tensors if info.saves else ()  # type: ignore[no-any-return]
    except synchronous(RuntimeError) as error:
        if not taps.is_partial(ctx, wanted) or (values := _salvage(ctx, error)) is None:
            raise
        return values


def _needs_eager(info: ClusterInfo, saved: Sequence[Tensor], gradients: Gradients, is_partial: bool) -> bool:
    return (
        autograd.in_anomaly_or_forward_mode()
        or (is_partial and (info.has_custom_op or not graph_is_retained()))
        or (len(info.reach) > 1 and _leaves_out_an_operand(info.reach, gradients))
        or not all(gradient is None or is_ordinary(gradient) for gradient in gradients)
        or not all(saved[view].is_set_to(saved[tensor]) for view, tensor in info.alias_pairs.items())
    )


def _leaves_out_an_operand(reach: Sequence[int], gradients: Gradients) -> bool:
    reached = functools.reduce(operator.or_, (mask for mask, each in zip(reach, gradients) if each is not None), 0)
    return any(mask & ~reached for mask in reach)


def _check_as_saved(ctx: Any) -> None:
    """Raise where eager finds a saved tensor written or freed, though what compiled code saved is intact."""
    if any(each != autograd.backward_pass_number() for each in ctx.freed_in or ()):
        raise RuntimeError(SECOND_TIME)
    for each in ctx.watched:
        each.get()
    if not graph_is_retained():
        ctx.watched = ()


def _salvage(ctx: Any, error: RuntimeError) -> list[LazyValue] | None:
    """Defer the error about saved tensors that were written or freed to the functions that read them."""
    try:
        unchecked = autograd.saved_unchecked(ctx)
    except synchronous(RuntimeError):
        return [FreedValue(str(error))] * len(ctx.versions)
    if unchecked is None:
        return None
    return [SavedValue(each.detach(), expected) for each, expected in zip(unchecked, ctx.versions)]


def _eager_graph(
    ctx: Any, saved: Sequence[Tensor | LazyValue], is_partial: bool = False, held: Mapping[int, Tensor] | None = None
) -> EagerGraph:
    values = [SavedValue(x if x.is_leaf else x.detach()) if isinstance(x, Tensor) else x for x in saved]
    histories = ctx.histories or [None] * len(ctx.cluster.info.routes)
    freed_in: set[int] = set()
    if torch.is_grad_enabled() and graph_is_retained():
        freed_in = ctx.freed_in = freed_in if ctx.freed_in is None else ctx.freed_in
    graph = EagerGraph(ctx.cluster.derivative.recipe(), ctx.scalars, values, histories, held or {}, freed_in)
    if is_partial and not graph_is_retained() and not held:  # autograd is about to free what this node saved
        ctx.remainder = graph
    return graph


def _run_compiled(ctx: Any, backward: Run, saved: Sequence[Tensor], gradients: Gradients) -> Gradients:
    cluster: CompiledCluster = ctx.cluster
    info = cluster.info
    given = [
        _dense_in_order(_zeros_of(*ctx.result_types[at]) if gradient is None else gradient, order)
        for at, (gradient, order) in enumerate(zip(gradients, info.orders))
    ]
    layouts = None
    if (info.has_gaps or not all(map(_is_unchanged, gradients, given))) and _layouts_are_visible(ctx):
        patterns = tuple(map(_stride_pattern, gradients))
        if (layouts := cluster.eager_layouts.get(patterns)) is None:  # only eager's kernels can tell
            eager = _eager_graph(ctx, saved).gradients(gradients, [True] * len(info.routes))
            layouts = [_layouts_of([x])[0] if x is not None and x.layout == torch.strided else None for x in eager]
            cluster.eager_layouts[patterns] = layouts
            if info.has_custom_op:  # which must not be called twice
                return eager
            del eager
    with autocast_disabled():
        computed = backward(*ctx.scalars[: info.scalar_count], *saved[: info.tensor_count], *given)
    found = _routed(info, (*gradients, *computed))
    if layouts is None:
        return found
    return [each if each is None or not layout else _relaid(each, layout) for each, layout in zip(found, layouts)]


def _is_unchanged(gradient: Tensor | None, given: Tensor) -> bool:
    return gradient is None or gradient is given or (gradient.layout == torch.strided and gradient.is_set_to(given))


def _layouts_are_visible(ctx: Any) -> bool:
    """Tell whether anyone sees these gradients before they are in a `.grad`, which has a layout of its own."""
    variables = [getattr(function, "variable", None) for function, _ in ctx.next_functions]
    return not autograd.reaches_all_leaves() or any(leaf is None or autograd.has_hooks(leaf) for leaf in variables)


# What a graph's wrapper calls


def attach_backward(
    cluster: CompiledCluster | CustomBackward,
    results: tuple[Tensor, ...],
    scalars: tuple[Any, ...],
    saved: tuple[Tensor, ...],
    upstream: tuple[Tensor, ...],
) -> tuple[Tensor, ...]:
    """Give `results`, which are already computed, a history that leads to `upstream`."""
    histories = None  # of the tensors upstream, for a second derivative to reach
    history_only = []  # results that are saved without their memory
    if isinstance(cluster, CompiledCluster) and cluster.info.saves:
        histories = [each if type(each.grad_fn) in _LASTING else current_history(each) for each in upstream]
        history_only = [results[at] for at, position in cluster.info.held.items() if position >= len(saved)]
    try:
        with _saving_without_memory(history_only) if history_only else _NO_HOOKS:
            return _apply_compiled((cluster, results, scalars, saved, history_only, histories), *upstream)
    except synchronous(Exception) as error:
        if autograd.has_saved_tensor_hooks():  # a checkpoint ends its recomputation by raising from one
            raise Escaping(error) from None
        raise


def _saving_without_memory(results: Sequence[Tensor]) -> torch.autograd.graph.saved_tensors_hooks:
    """A node can keep the history of its own result only by saving it, and a checkpoint must not save its result."""
    pack, unpack = autograd.saved_tensor_hooks() or (SavedValue, SavedValue.get)

    def pack_others(tensor: Tensor) -> tuple[bool, Any]:
        if any(tensor is each for each in results):
            return False, junction(tensor.shape, tensor.dtype, tensor.device)
        return True, pack(tensor)

    return torch.autograd.graph.saved_tensors_hooks(pack_others, lambda pair: unpack(pair[1]) if pair[0] else pair[1])


def watch_versions(result: Tensor, *inputs: Tensor) -> None:
    """Have the cluster that gave `result` refuse to run after a further write to one of these inputs."""
    ctx: Any = result.grad_fn  # a run on copies, for verification, may have none
    if ctx is not None and not autograd.has_saved_tensor_hooks():  # eager checks no version of what a hook packs
        ctx.watched = [SavedValue(each.detach()) for each in inputs]


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return junction(tensor.shape, tensor.dtype, tensor.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


_apply_identity = autograd.direct_apply(_Identity)


def current_history(tensor: Tensor) -> Tensor:
    """Make a tensor that keeps the history which one has now, and neither its memory nor a later history."""
    return tensor.clone() if tensor.nbytes <= _CHEAPER_TO_CLONE else _apply_identity(tensor)


# Backward graphs have fixed layouts, while those of eager follow the gradients that arrive


def _layouts_of(tensors: Sequence[Tensor]) -> list[_Layout]:
    return [(each.shape, each.stride(), each.dtype, each.device) for each in tensors]


def _restore_layout(saved: Tensor, layout: _Layout) -> Tensor:
    """Give a saved tensor the layout that kernels rely on, after an unpack hook or an assignment to `.data`."""
    if _layouts_of([saved]) == [layout]:
        return saved
    sizes, strides, dtype, device = layout
    if saved.shape != sizes:
        raise RuntimeError(f"a tensor of shape {tuple(sizes)} was saved for backward, and is now {tuple(saved.shape)}")
    return copy_with_strides(saved.to(device, dtype), strides)


def _dense_in_order(gradient: Tensor, order: list[int] | tuple[int, ...] | None) -> Tensor:
    """Make a gradient dense, with its axes in this order from the outermost. None means contiguous."""
    if gradient.layout != torch.strided:
        gradient = gradient.to_dense()
    if gradient.is_conj() or gradient.is_neg():
        gradient = gradient.resolve_conj().resolve_neg()
    if order is None:
        return gradient.contiguous()
    return gradient.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def _stride_pattern(gradient: Tensor | None) -> Hashable:
    """Return the part of a gradient's layout that decides the layouts of those made from it, whatever its sizes."""
    if gradient is None or gradient.layout != torch.strided:
        return None
    return tuple(_axis_order(gradient.stride())), tuple(map(bool, gradient.stride())), gradient.is_contiguous()


def _relaid(gradient: Tensor, layout: _Layout) -> Tensor:
    """Lay out a gradient as eager once did, perhaps for other sizes."""
    sizes, strides, *_ = layout
    if gradient.shape == sizes:
        return gradient if same_addresses(sizes, strides, gradient.stride()) else copy_with_strides(gradient, strides)
    distinct = gradient[tuple(slice(1 if size > 1 and not stride else None) for size, stride in zip(sizes, strides))]
    return _dense_in_order(distinct, _axis_order(strides)).expand(gradient.shape)


def _axis_order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


# A user's `autograd.Function` whose forward was traced. Its backward stays the user's own Python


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
            _zeros_of(*kind) if kind and arrived.get(at) is None else arrived.get(at)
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


class Freed(torch.autograd.Function):
    """Stands for functions whose saved tensors `autograd.grad` has freed, inside the compiled code."""

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> NoReturn:
        raise RuntimeError(SECOND_TIME)


class Attached(torch.autograd.Function):
    """The node of a custom function while a graph is traced, and in a graph that runs as captured."""

    @staticmethod
    def forward(ctx: Any, finish: Callable[[Any], tuple[Any, ...]], *args: Any) -> tuple[Any, ...]:
        return finish(ctx)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        found = iter(ctx.custom(ctx, *gradients))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


def _zeros_of(sizes: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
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
