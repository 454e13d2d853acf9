"""Gives a cluster's intermediate tensors a history, when a pass with `create_graph=True` first needs one.

Gradients that are computed from saved intermediates depend on them. One more autograd node, beside the cluster's own,
has a junction for each of these *taps*, and takes what a later pass brings them to the tensors upstream. If that pass
also reaches the cluster's results, the two nodes meet, and go through the cluster's functions once, as eager does.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.runtime.autograd.derivative import Gradients
from firesteel.runtime.autograd.eager_graph import SECOND_TIME, FreedValue, LazyValue, SavedValue, junction
from firesteel.support.interrupts import synchronous
from firesteel.torch_api import autograd
from firesteel.torch_api.functorch import is_transformed


def asked_for(ctx: Any) -> list[bool]:
    """Tell for each tensor upstream of a node whether the running pass needs its gradient."""
    if autograd.reaches_all_leaves():
        return [True] * len(ctx.cluster.info.routes)
    return [autograd.needs_gradient(function) for function, _ in ctx.next_functions]


def is_partial(ctx: Any, wanted: Sequence[bool]) -> bool:
    """Tell whether a pass leaves out a function that saves something."""
    return not all(wanted) and not all(any(wanted[at] for at in branch) for branch in ctx.cluster.info.branches)


def are_plain(gradients: Gradients) -> bool:
    """Tell whether compiled code can take these gradients, in the thread's present modes."""
    tensors = [each for each in gradients if each is not None]
    is_plain = all(autograd.is_ordinary(each) and each.layout == torch.strided for each in tensors)
    return is_plain and not autograd.in_anomaly_or_forward_mode() and not is_transformed()


class _Saved:
    """What a cluster saved. Its taps may need that after the cluster's own node has let go of it."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = [each if each.is_leaf else each.detach() for each in tensors]
        self._versions = autograd.versions(tensors)

    def free(self) -> None:
        self._tensors = []

    def intact(self) -> list[Tensor] | None:
        """Return the tensors with no history, or None if one has been written or freed."""
        if autograd.versions(self._tensors) != self._versions:
            return None
        return [each.detach() if each.requires_grad else each for each in self._tensors]

    def lazy(self) -> list[LazyValue]:
        """Return values that raise only for the functions which read a written or freed tensor."""
        if not self._tensors:
            return [FreedValue(SECOND_TIME)] * len(self._versions)
        return list(map(SavedValue, self._tensors, self._versions))


def differentiable_gradients(
    node: Any, saved: Sequence[Tensor], held: Mapping[int, Tensor], given: Gradients, wanted: Sequence[bool]
) -> Gradients | None:
    """Serve a pass with `create_graph=True` through a cluster's own node, or return None if compiled code cannot."""
    cluster = node.cluster
    histories = node.histories or ()
    if not all(each.requires_grad for each in histories):
        return None
    node.freed_in = set() if node.freed_in is None else node.freed_in
    values = _Saved(saved)
    if (tapped := node.tapped and node.tapped()) is not None:
        if (taps := _taps_of(tapped)) is None:
            return None
    elif any(tap.held is None for tap in cluster.derivative.recipe().taps):
        with autograd.saved_tensor_hooks_hidden():
            junctions = _apply_tapped((node, values, held), *histories)
        tapped = junctions[0].grad_fn  # in torch 2.11, only its results keep a custom function's node alive
        node.tapped = weakref.ref(tapped)
        taps = _taps_of(tapped) or ()
    else:
        taps = [held[tap.held] for tap in cluster.derivative.recipe().taps]
    return _run(node, values, histories, taps, given, wanted)


def _taps_of(tapped: Any) -> Sequence[Tensor] | None:
    try:
        return tapped.saved_tensors  # type: ignore[no-any-return]
    except synchronous(RuntimeError):  # a pass has freed them
        return None


def _run(
    ctx: Any,
    values: _Saved,
    histories: Sequence[Tensor],
    taps: Sequence[Tensor],
    given: Gradients,
    wanted: Sequence[bool],
) -> Gradients:
    derivative, intact = ctx.cluster.derivative, values.intact()
    function = derivative.compiled() if intact is not None and are_plain(given) else derivative
    saved = values.lazy() if intact is None else intact
    unknown = [None] * len(wanted)
    ends = (histories or unknown, taps) if torch.is_grad_enabled() else (unknown, ())
    return function(ctx.scalars, saved, derivative.recipe().constants, *ends, given, wanted, ctx.freed_in)  # type: ignore[no-any-return]


class Tapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, payload: tuple[Any, ...], *histories: Tensor) -> tuple[Tensor, ...]:
        node, ctx.values, held = payload
        ctx.cluster, ctx.scalars, ctx.freed_in, ctx.histories = node.cluster, node.scalars, node.freed_in, histories
        ctx.node = weakref.ref(node)
        ctx.waiting = {}  # by the number of a pass: what the first of the two nodes has left for the second
        ctx.set_materialize_grads(False)
        taps = ctx.cluster.derivative.recipe().taps
        junctions = tuple(junction(*kind) for kind in ctx.cluster.derivative.tap_types(ctx.scalars))
        ctx.save_for_backward(*(each if tap.held is None else held[tap.held] for tap, each in zip(taps, junctions)))
        return junctions

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        mine = gradients, ctx.saved_tensors if torch.is_grad_enabled() else ()
        theirs = [None] * len(ctx.cluster.info.orders)
        if (node := ctx.node()) is not None and partner_of(node) is ctx and autograd.needs_gradient(node):
            if (theirs := _meet(ctx, mine)) is None:
                return (None,) * len(ctx.needs_input_grad)
        return None, *_through_taps(ctx, theirs, *mine)


_apply_tapped = autograd.direct_apply(Tapped)


def partner_of(node: Any) -> Any:
    """Return the node of a cluster's taps, if it runs in this pass and the cluster's own node may meet it."""
    if (tapped := node.tapped()) is None or node.remainder is not None or not autograd.needs_gradient(tapped):
        return None
    return tapped if autograd.graph_is_retained() or not is_partial(node, asked_for(node)) else None


def meet_taps(tapped: Any, given: Gradients) -> Gradients:
    """Serve a pass through a cluster's own node together with its partner."""
    if (theirs := _meet(tapped, (*given,))) is None:
        return [None] * len(tapped.histories)
    return _through_taps(tapped, given, *theirs)


def _meet(tapped: Any, mine: Any) -> Any:
    """Return what the other node has left. If this one is the first, leave `mine` and return None."""
    number = autograd.backward_pass_number()
    return None if tapped.waiting.setdefault(number, mine) is mine else tapped.waiting.pop(number)


def _through_taps(tapped: Any, given: Gradients, at_taps: Gradients, taps: Sequence[Tensor]) -> Gradients:
    if all(each is None for each in (*given, *at_taps)):
        return [None] * len(tapped.histories)
    wanted = asked_for(tapped)
    found = _run(tapped, tapped.values, tapped.histories, taps, (*given, *at_taps), wanted)
    if not autograd.graph_is_retained() and not is_partial(tapped, wanted):
        reached = [tap for tap, each in zip(tapped.cluster.derivative.recipe().taps, at_taps) if each is not None]
        if any(tap.frees for tap in reached) or any(each is not None for each in given):
            tapped.values.free()
            tapped.freed_in.add(autograd.backward_pass_number())
    return found
