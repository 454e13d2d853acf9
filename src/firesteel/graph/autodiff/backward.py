"""Records the backward pass by walking autograd's own graph of the fake run, and cuts it into clusters.

A cluster starts at a tensor that the user can hold, or where gradients from several clusters meet. It
takes in every function that only it feeds. So no work is done twice, and a cluster either runs whole
or, if no gradient reaches it, not at all.
"""

from __future__ import annotations

import ctypes
import heapq
import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx import Node

from firesteel.graph.autodiff.sparse_lookups import SparseLookup, differentiate_lookup, is_sparse_lookup
from firesteel.graph.builder import plain_modes
from firesteel.graph.functionalize.aliasing import TracedStorage
from firesteel.graph.functionalize.autograd_calls import AutogradCall, Edge, GradFn, next_edges
from firesteel.graph.functionalize.trace import Trace, calls_as_eager
from firesteel.graph.geometry import Size, contiguous_strides, dense_order, estimated_bytes, same_sizes
from firesteel.graph.nodes import UnsupportedError
from firesteel.report.logs import log
from firesteel.runtime.autograd.node import CustomBackward, Freed
from firesteel.support.fx_nodes import tensor_of
from firesteel.support.trees import leaves
from firesteel.torch_api import autograd
from firesteel.torch_api.autograd import expected_gradients, sequence_number, view_base

# A cluster holds all that it saved, and all its gradients, until it ends. So even one process does well to have more.
BYTES_ON_ONE_PROCESS = 128 << 20
_MAX_BUCKETS = 3  # that a cluster may grow to, in search of a good place to end


@dataclass(eq=False)
class BackwardCluster:
    """A part of the backward pass that becomes one autograd node."""

    function: GradFn  # the first to run, which made the cluster's results in the forward pass
    tangents: dict[int, Node] = field(default_factory=dict)  # by slot: the placeholder of the gradient that arrives
    upstream: list[Edge] = field(default_factory=list)
    gradients: list[Node | None] = field(default_factory=list)  # for each edge upstream, then those of `lookups`
    lookups: list[SparseLookup] = field(default_factory=list)  # each has two `gradients`: its indices and its rows
    saved: set[TracedStorage] = field(default_factory=set)  # what eager keeps for it
    calls: list[AutogradCall] = field(default_factory=list)  # behind its functions, in the order that those run
    custom: CustomBackward | None = None  # the user's own backward, which then makes up the whole cluster
    custom_saved: tuple[Tensor, ...] = ()
    parameter_bytes: int = 0
    is_freed: bool = False  # by a pass inside the graph, so that it can only raise

    @property
    def results(self) -> list[Edge]:
        return [Edge(self.function, slot) for slot in self.tangents]


@dataclass
class BackwardPass:
    """The clusters, in the order of the forward pass, and the tensors at their ends."""

    clusters: list[BackwardCluster] = field(default_factory=list)
    inputs: dict[Edge, int] = field(default_factory=dict)  # the positions of the graph's inputs
    leaves: set[Edge] = field(default_factory=set)  # made in the graph and never seen again, so they need no gradient
    held: dict[Edge, Tensor] = field(default_factory=dict)  # tensors that leave the graph, and own their history
    views: dict[Edge, Tensor] = field(default_factory=dict)  # views that leave it; real autograd handles these

    @property
    def gradients(self) -> list[Node]:
        return [node for cluster in self.clusters for node in cluster.gradients if node is not None]

    @property
    def saved(self) -> set[TracedStorage]:
        """The storages that eager keeps for the backward pass."""
        return {storage for cluster in self.clusters for storage in cluster.saved}


def record_backward(traced: Trace) -> BackwardPass:
    """Add to the graph the gradients of the tensors that leave it. There are no clusters if none needs any."""
    with traced.tracer:  # asking a view for its history may take that view again
        roots = _differentiable_results(traced)
    if not roots:
        return BackwardPass()
    bucket_bytes = autograd.gradient_bucket_bytes()
    with traced.tracer, plain_modes():
        backward = _GraphWalk(traced, bucket_bytes or BYTES_ON_ONE_PROCESS).run(roots)
    if bucket_bytes is not None:
        log("ddp_graphs", lambda: _describe_buckets(traced, backward, bucket_bytes))
    return backward


def _differentiable_results(traced: Trace) -> list[Tensor]:
    """Return the tensors from which a backward pass through the graph can start."""
    inputs = {id(each.value) for each in traced.inputs}
    outputs = [each for each in traced.outputs if isinstance(each, Tensor) and id(each) not in inputs]
    for output in outputs:
        if output.requires_grad and view_base(output).is_leaf and id(view_base(output)) not in inputs:
            raise UnsupportedError("the graph makes a new leaf that requires gradients")
    for given in traced.inputs:
        if given.alias is not None and given.value.is_leaf and given.value.requires_grad != given.requires_grad:
            raise UnsupportedError("the graph changes whether an input requires gradients")
    rewritten = [each.value for each in traced.inputs if each.gains_history]
    return rewritten + [each for each in outputs if each.grad_fn is not None]


def _describe_buckets(traced: Trace, backward: BackwardPass, bucket_bytes: int) -> str:
    lines = [f"The backward pass runs in {len(backward.clusters)} parts, for buckets of {bucket_bytes} bytes:"]
    for cluster in reversed(backward.clusters):
        stack = traced.stack_at(cluster.function)
        lines.append(f"  {cluster.parameter_bytes} bytes of gradients" + (f", back from {stack[-1]}" if stack else ""))
    return "\n".join(lines)


class _GraphWalk:
    """Runs autograd's functions on fakes, in the order of autograd's engine."""

    def __init__(self, traced: Trace, bucket_bytes: int) -> None:
        self.traced = traced
        self.bucket_bytes = bucket_bytes
        histories = {Edge(each.history, 0): at for at, each in enumerate(traced.inputs) if each.history}
        self.result = BackwardPass(inputs=histories)
        self.leaves = {id(each.value): at for at, each in enumerate(traced.inputs) if each.requires_grad}
        self.forward_storages = traced.aliases.storages()
        self.roots: defaultdict[GradFn, dict[int, Tensor]] = defaultdict(dict)  # by slot
        # The gradients that wait at each function, by sender and slot, and those that leave each cluster.
        self.pending: defaultdict[GradFn, dict[tuple[BackwardCluster, int], Tensor]] = defaultdict(dict)
        self.outgoing: defaultdict[BackwardCluster, dict[Edge, Tensor | None]] = defaultdict(dict)

    def run(self, roots: list[Tensor]) -> BackwardPass:
        for tensor in roots:
            self._add_root(tensor)
        self._add_context_roots()
        waiting = self._count_consumers()
        ready = [(-sequence_number(each), id(each), each) for each in self.roots if not waiting[each]]
        heapq.heapify(ready)
        while ready:
            *_, function = heapq.heappop(ready)
            self._differentiate(function)
            for successor in self._successors(function):
                waiting[successor] -= 1
                if not waiting[successor]:
                    heapq.heappush(ready, (-sequence_number(successor), id(successor), successor))
        for cluster in self.result.clusters:
            if cluster.is_freed:
                cluster.upstream = list(self.outgoing[cluster])
                cluster.custom = CustomBackward(Freed, {}, (), (), (), ())
            elif cluster.custom is None:
                cluster.upstream = list(self.outgoing[cluster])
                parts = [part for each in cluster.lookups for part in (each.indices, each.rows)]
                cluster.gradients = self.traced.tracer.read([*self.outgoing[cluster].values(), *parts])
        self.result.clusters.reverse()
        return self.result

    def _add_root(self, tensor: Tensor) -> None:
        base = view_base(tensor)
        if base is not tensor:
            _check_plain_view(tensor, base)
            self.result.views[Edge.of(tensor)] = tensor
        if base.grad_fn is not None and Edge.of(base) not in self.result.inputs:
            self.result.held[Edge.of(base)] = self.roots[base.grad_fn][base.output_nr] = base

    def _add_context_roots(self) -> None:
        """Add the tensors that custom functions keep on their contexts, since the user can reach their histories."""
        known: set[GradFn] = set()
        while fresh := [each for each in (*self.roots, *self._count_consumers()) if each not in known]:
            known.update(fresh)
            attributes = [each.custom.attributes for each in fresh if hasattr(each, "custom")]
            if not (kept := [each for each in leaves(attributes, Tensor) if each.grad_fn is not None]):
                return
            for tensor in kept:
                self._add_root(tensor)

    def _count_consumers(self) -> Counter[GradFn]:
        counts: Counter[GradFn] = Counter()
        stack = list(self.roots)
        while stack:
            for successor in self._successors(stack.pop()):
                if successor not in counts and successor not in self.roots:
                    stack.append(successor)
                counts[successor] += 1
        return counts

    def _successors(self, function: GradFn) -> list[GradFn]:
        """Return the functions that must wait for this one."""
        views = self.result.views
        edges = [Edge.of(view_base(views[edge])) if edge in views else edge for edge in next_edges(function)]
        return [edge.function for edge in edges if edge.function is not None and not self._is_input(edge)]

    def _is_input(self, edge: Edge) -> bool:
        if self.traced.shell_edges and edge not in self.result.inputs and (tensor := self._behind(edge)) is not None:
            self.result.inputs[edge] = self.leaves[id(tensor)]
        if edge not in self.result.inputs and hasattr(edge.function, "variable"):
            if id(edge.function.variable) not in self.leaves:
                self.result.leaves.add(edge)
                return True
            self.result.inputs[edge] = self.leaves[id(edge.function.variable)]
        return edge in self.result.inputs

    def _behind(self, edge: Edge) -> Tensor | None:
        """Return the input that the edge of a shell stands for. An in-place call saves a clone of its shell."""
        known = self.traced.shell_edges
        while edge not in known and edge.function.name() == "CloneBackward0":
            if self.traced.tracer.has_seen(edge.function):
                return None
            (edge,) = next_edges(edge.function)
        return known.get(edge)

    def _differentiate(self, function: GradFn) -> None:
        """Add a function to the one cluster that feeds it, or start a cluster with it."""
        arrived = self.pending.pop(function, {})
        roots = self.roots.get(function, {})
        senders = {cluster for cluster, _ in arrived}
        if not senders and not roots:
            return
        self.traced.builder.provenance = {"stack": self.traced.stack_at(function), "backward": True}
        custom = getattr(function, "custom", None)
        gradients = {slot: gradient for (_, slot), gradient in arrived.items()}
        is_freed = self.traced.ran_backward and autograd.is_freed(function)
        if len(senders) == 1 and not roots and custom is None:
            if (cluster := senders.pop()).is_freed or (not is_freed and self._has_room(cluster, function)):
                return self._record(cluster, function, gradients)
        for (sender, slot), gradient in arrived.items():
            self.outgoing[sender][Edge(function, slot)] = gradient
        cluster = BackwardCluster(function, custom=custom, is_freed=is_freed)
        self.result.clusters.append(cluster)
        if custom is not None:
            cluster.custom_saved = _saved_by(function)
        # A second derivative reaches the results that a custom function saves.
        examples = {each.output_nr: each for each in cluster.custom_saved if each.grad_fn is function}
        examples |= gradients | roots
        tangents = {slot: self._tangent(cluster, slot, examples[slot]) for slot in sorted(examples)}
        if custom is None:
            self._record(cluster, function, tangents)
        else:
            self._leave_to_user(cluster)

    def _record(self, cluster: BackwardCluster, function: GradFn, gradients: dict[int, Tensor]) -> None:
        if cluster.is_freed:
            return self._send_blanks(cluster, function)
        self.traced.aliases.touched = set()
        if self._is_sparse_lookup(function):
            lookup, found = differentiate_lookup(function, gradients[0])
            cluster.lookups.append(lookup)
        else:
            found = _call_backward(function, gradients)
        read = self.traced.aliases.touched & self.forward_storages
        call = self.traced.tracer.call_behind(function, read)
        cluster.calls.append(call)
        cluster.saved.update(read, (use.alias.storage for use in call.uses if use.is_saved and not use.before))
        for pair, gradient in zip(function.next_functions, found):
            if pair[0] is not None:
                self._send(cluster, Edge(*pair), gradient)

    def _is_sparse_lookup(self, function: GradFn) -> bool:
        """Only a gradient that goes straight to an input may be sparse. Any other is refused when it is recorded."""
        if not is_sparse_lookup(function):
            return False
        table = Edge(*function.next_functions[0])
        return self._is_input(table) and table not in self.result.leaves

    def _has_room(self, cluster: BackwardCluster, function: GradFn) -> bool:
        if cluster.custom is not None:
            return False
        if cluster.parameter_bytes < self.bucket_bytes or not self._successors(function):
            return True  # a weight's own transpose stays with its GEMM
        # Between two blocks, one gradient carries all, and a cut there costs no fusion. It is worth waiting for.
        has_others = any(sender is cluster for waiting in self.pending.values() for sender, _ in waiting)
        return has_others and cluster.parameter_bytes < _MAX_BUCKETS * self.bucket_bytes

    def _tangent(self, cluster: BackwardCluster, slot: int, example: Tensor) -> Tensor:
        builder = self.traced.builder
        strides = contiguous_strides(example.shape, dense_order(example))
        with builder.fakes.unobserved():
            value = torch.empty_strided(example.shape, strides, dtype=example.dtype, device=example.device)
        cluster.tangents[slot] = builder.placeholder(f"gradient_{len(self.result.clusters)}_{slot}", value)
        return self.traced.aliases.fresh(cluster.tangents[slot])

    def _send(self, cluster: BackwardCluster, edge: Edge, gradient: Tensor | None) -> None:
        if self._is_input(edge) and edge in self.result.leaves:
            gradient = None
        if gradient is not None:
            gradient = _conform(gradient, *expected_gradients(edge.function)[edge.slot])
        if self._is_input(edge) or edge in self.result.views:
            outgoing = self.outgoing[cluster]
            if edge not in outgoing and hasattr(edge.function, "variable"):
                cluster.parameter_bytes += estimated_bytes(edge.function.variable)
            _accumulate(outgoing, edge, gradient)
        elif gradient is not None:
            _accumulate(self.pending[edge.function], (cluster, edge.slot), gradient)

    def _leave_to_user(self, cluster: BackwardCluster) -> None:
        cluster.saved.update(self.traced.aliases[each].storage for each in cluster.custom_saved)
        cluster.upstream = next_edges(cluster.function)
        self._send_blanks(cluster, cluster.function)

    def _send_blanks(self, cluster: BackwardCluster, function: GradFn) -> None:
        """Send on gradients of the right shapes, for a function that has no compiled code."""
        device = tensor_of(next(iter(cluster.tangents.values()))).device
        for edge in next_edges(function):
            if self._is_input(edge) or edge in self.result.views:
                self.outgoing[cluster][edge] = None
            else:
                sizes, dtype = expected_gradients(edge.function)[edge.slot]
                self.pending[edge.function][cluster, edge.slot] = torch.empty(sizes, dtype=dtype, device=device)


def _accumulate(totals: dict[Any, Any], key: object, gradient: Tensor | None) -> None:
    total = totals.get(key)
    totals[key] = gradient if total is None else total if gradient is None else total + gradient


@calls_as_eager
def _conform(gradient: Tensor, sizes: list[Size], dtype: torch.dtype) -> Tensor:
    """Give a gradient the shape and the dtype of its tensor, as autograd's engine does."""
    if not same_sizes(gradient.shape, sizes):
        gradient = gradient.sum_to_size(sizes)
    return gradient if gradient.dtype == dtype else (gradient if dtype.is_complex else gradient.real).to(dtype)


@calls_as_eager
def _saved_by(function: GradFn) -> tuple[Tensor, ...]:
    return tuple(function.saved_tensors)


@calls_as_eager
def _call_backward(function: GradFn, gradients: dict[int, Tensor]) -> list[Tensor | None]:
    """Run one autograd function, and return a gradient for each of its `next_functions`."""
    expected = expected_gradients(function)
    given = [gradients.get(slot) for slot in range(len(expected))]
    if not isinstance(function, BackwardCFunction):
        is_prod = function.name() in ("ProdBackward0", "ProdBackward1")
        found = _prod_backward(function, gradients[0]) if is_prod else function(*given)
        return list(found) if isinstance(found, tuple) else [found]
    # It is the Python backward of a region, or of a custom operator.
    device = next(iter(gradients.values())).device
    if not hasattr(function, "takes_absent_gradients"):
        given = [
            torch.zeros(sizes, dtype=dtype, device=device) if gradient is None else gradient
            for gradient, (sizes, dtype) in zip(given, expected)
        ]
    found = function.apply(*given)
    needed = itertools.compress(found if isinstance(found, tuple) else (found,), function.needs_input_grad)
    return [None if successor is None else next(needed) for successor, _ in function.next_functions]


def _check_plain_view(view: Tensor, base: Tensor) -> None:
    """Refuse a view that would get another gradient if the wrapper regenerated it from its base."""
    function: GradFn = view.grad_fn
    while function is not base.grad_fn and getattr(function, "variable", None) is not base:
        if function is None or isinstance(function, BackwardCFunction) or len(function.next_functions) != 1:
            raise UnsupportedError("a view that leaves the graph has a backward pass of its own")
        function = function.next_functions[0][0]


def _prod_backward(function: GradFn, gradient: Tensor) -> Tensor:
    """Divide unless there is a zero, as eager does. On fakes, autograd always takes the way that is safe for zeros."""
    safe = function(gradient)
    x, result = function._saved_self, function._saved_result
    if x.ndim == 0 or not x.is_floating_point():
        return safe
    zeros = (x == 0).sum()
    if function.name() == "ProdBackward0":
        safe = safe.where(zeros == 1, 0)
    elif not function._saved_keepdim:
        axis = ctypes.c_int64(function._saved_dim).value  # it comes unsigned
        gradient, result = gradient.unsqueeze(axis), result.unsqueeze(axis)
    return safe.where(zeros > 0, (gradient * (result / x)).to(safe.dtype))
