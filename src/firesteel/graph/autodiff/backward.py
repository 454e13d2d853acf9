"""Records the backward pass by walking autograd's own graph of the fake run, and cuts it into regions.

A region starts at a tensor that the user can hold, or where gradients from several regions meet. It
takes in every function that only it feeds. So no work is done twice, and a region either runs whole
or, if no gradient reaches it, not at all.
"""

from __future__ import annotations

import functools
import heapq
import operator
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx import Node

from firesteel.graph.builder import plain_modes
from firesteel.graph.functionalize.aliasing import Storage
from firesteel.graph.functionalize.autograd_calls import Edge, Origin
from firesteel.graph.functionalize.refusals import calls_as_eager
from firesteel.graph.functionalize.substitutes import DERIVATIVES
from firesteel.graph.functionalize.trace import Trace
from firesteel.graph.geometry import contiguous_strides, dense_order, estimated_bytes, same_sizes
from firesteel.graph.nodes import UnsupportedError
from firesteel.report.logs import log
from firesteel.runtime.autograd.custom_function import CustomBackward
from firesteel.support.fx_nodes import value_of
from firesteel.support.trees import leaves
from firesteel.torch_api.autograd import expected_gradients, sequence_number, view_base

# A region holds all that it saved, and all its gradients, until it ends. So even one process does well to have several.
BYTES_ON_ONE_PROCESS = 128 << 20
PATIENCE = 3  # buckets


@dataclass(eq=False)
class Region:
    function: Any
    tangents: dict[int, Node] = field(default_factory=dict)  # by slot: the placeholder of the gradient that arrives
    upstream: list[Edge] = field(default_factory=list)
    gradients: list[Node | None] = field(default_factory=list)  # for each edge upstream
    saved: set[Storage] = field(default_factory=set)  # what eager keeps for it
    origins: dict[Any, Origin] = field(default_factory=dict)  # of its functions, in the order that they run
    custom: CustomBackward | None = None  # the user's own backward, which then makes up the whole region
    custom_saved: tuple[Tensor, ...] = ()
    parameter_bytes: int = 0

    def branches(self) -> list[tuple[int, ...]]:
        """Sets of positions upstream. A pass that asks for one of each runs every function that saves or acts."""
        least: list[int] = []
        for mask in sorted(
            {mask for origin, mask in self._reach.items() if mask and (origin.saves or origin.is_foreign)}
        ):
            if all(mask & each != each for each in least):
                least.append(mask)
        return list(map(_positions, least))

    def behind_reentrant(self) -> tuple[int, ...]:
        """The positions upstream to which a reentrant checkpoint leads."""
        masks = (mask for origin, mask in self._reach.items() if origin.is_reentrant)
        return _positions(functools.reduce(operator.or_, masks, 0))

    @functools.cached_property
    def _reach(self) -> dict[Origin, int]:
        """For each call, a bit for each position upstream to which it leads."""
        reach, masks = {edge: 1 << at for at, edge in enumerate(self.upstream)}, {}
        for origin in reversed(self.origins.values()):
            operands = (reach.get(each.edge, 0) for each in origin.operands if each.edge)
            masks[origin] = functools.reduce(operator.or_, operands, 0)
            reach.update((each.edge, masks[origin]) for each in origin.results if each.edge)
        return masks


def _positions(mask: int) -> tuple[int, ...]:
    return tuple(at for at in range(mask.bit_length()) if mask >> at & 1)


@dataclass
class Backward:
    """The regions, last in the forward pass first, and what each edge at their ends stands for."""

    regions: list[Region] = field(default_factory=list)
    inputs: dict[Edge, int] = field(default_factory=dict)
    held: dict[Edge, Tensor] = field(default_factory=dict)  # tensors that leave the graph, and own their history
    views: dict[Edge, Tensor] = field(default_factory=dict)  # views that leave it; real autograd handles these


def record_backward(trace: Trace, leaving: list[Tensor], bucket_bytes: int | None) -> Backward:
    """Record the gradients of the tensors that leave the graph. A region ends after `bucket_bytes` of parameters."""
    walk = _Walk(trace, bucket_bytes or BYTES_ON_ONE_PROCESS)
    with trace.recorder, plain_modes():
        for tensor in leaving:
            walk.start_at(tensor)
        walk.start_at_contexts()
        walk.run()
    if bucket_bytes is not None:
        log("ddp_graphs", lambda: _describe_buckets(trace, walk.result, bucket_bytes))
    return walk.result


def _describe_buckets(trace: Trace, backward: Backward, bucket_bytes: int) -> str:
    lines = [f"The backward pass runs in {len(backward.regions)} parts, for buckets of {bucket_bytes} bytes:"]
    for region in backward.regions:
        stack = trace.stack_of(region.function)
        lines.append(f"  {region.parameter_bytes} bytes of gradients" + (f", back from {stack[-1]}" if stack else ""))
    return "\n".join(lines)


class _Walk:
    def __init__(self, trace: Trace, bucket_bytes: int) -> None:
        self.trace, self.bucket_bytes = trace, bucket_bytes
        self.result = Backward()
        self.result.inputs = {Edge(each.history, 0): at for at, each in enumerate(trace.inputs) if each.history}
        self.leaves = {id(each.value): at for at, each in enumerate(trace.inputs) if each.requires_grad}
        self.forward_storages = trace.memory.storages()
        self.starts: defaultdict[Any, dict[int, Tensor]] = defaultdict(dict)
        self.pending: defaultdict[Any, dict[tuple[Region, int], Tensor]] = defaultdict(dict)
        self.ends: defaultdict[Region, dict[Edge, Tensor | None]] = defaultdict(dict)

    def start_at(self, tensor: Tensor) -> None:
        base = view_base(tensor)
        if base is not tensor:
            _check_plain_view(tensor, base)
            self.result.views[Edge.of(tensor)] = tensor
        if base.grad_fn is not None and Edge.of(base) not in self.result.inputs:
            self.result.held[Edge.of(base)] = self.starts[base.grad_fn][base.output_nr] = base

    def start_at_contexts(self) -> None:
        """A tensor that a custom function keeps on its context is in the user's hands, and so has its history."""
        known: set[Any] = set()
        while fresh := [each for each in (*self.starts, *self._count_consumers()) if each not in known]:
            known.update(fresh)
            attributes = leaves([each.custom.attributes for each in fresh if hasattr(each, "custom")])
            if not (kept := [each for each in attributes if isinstance(each, Tensor) and each.grad_fn is not None]):
                return
            for tensor in kept:
                self.start_at(tensor)

    def run(self) -> None:
        waiting = self._count_consumers()
        ready = [(-sequence_number(each), id(each), each) for each in self.starts if not waiting[each]]
        heapq.heapify(ready)
        while ready:
            function = heapq.heappop(ready)[2]
            self._differentiate(function)
            for following in self._following(function):
                waiting[following] -= 1
                if not waiting[following]:
                    heapq.heappush(ready, (-sequence_number(following), id(following), following))
        for region in self.result.regions:
            if region.custom is None:
                region.upstream = list(self.ends[region])
                region.gradients = [self.trace.recorder.read(each) for each in self.ends[region].values()]

    def _count_consumers(self) -> Counter[Any]:
        counts: Counter[Any] = Counter()
        stack, seen = list(self.starts), set(self.starts)
        while stack:
            for following in self._following(stack.pop()):
                counts[following] += 1
                if following not in seen:
                    seen.add(following)
                    stack.append(following)
        return counts

    def _following(self, function: Any) -> list[Any]:
        """The functions that must wait for this one."""
        edges = [Edge(*pair) for pair in function.next_functions if pair[0] is not None]
        edges = [Edge.of(view_base(self.result.views[edge])) if edge in self.result.views else edge for edge in edges]
        return [edge.function for edge in edges if edge.function is not None and not self._is_input(edge)]

    def _is_input(self, edge: Edge) -> bool:
        if edge not in self.result.inputs and hasattr(edge.function, "variable"):
            if id(edge.function.variable) not in self.leaves:
                raise UnsupportedError("the graph makes a new leaf that requires gradients")
            self.result.inputs[edge] = self.leaves[id(edge.function.variable)]
        return edge in self.result.inputs

    def _differentiate(self, function: Any) -> None:
        arrived, starts = self.pending.pop(function, {}), self.starts.get(function, {})
        senders = {region for region, _ in arrived}
        if not senders and not starts:
            return
        self.trace.builder.stamp = {"stack": self.trace.stack_of(function), "backward": True}
        custom = getattr(function, "custom", None)
        if len(senders) == 1 and not starts and custom is None and self._has_room(next(iter(senders)), function):
            (region,) = senders
            gradients = {slot: gradient for (_, slot), gradient in arrived.items()}
        else:
            for (sender, slot), gradient in arrived.items():
                self.ends[sender][Edge(function, slot)] = gradient
            region = Region(function, custom=custom)
            self.result.regions.append(region)
            examples = {slot: gradient for (_, slot), gradient in arrived.items()} | starts
            if custom is not None:  # a second derivative reaches the results that it saves
                saved = [each for each in _saved_by(function) if each.grad_fn is function]
                examples = {each.output_nr: each for each in saved} | examples
            gradients = {slot: self._tangent(region, slot, example) for slot, example in sorted(examples.items())}
        if custom is None:
            self._record(region, function, gradients)
        else:
            self._leave_to_user(region)

    def _record(self, region: Region, function: Any, gradients: dict[int, Tensor]) -> None:
        self.trace.memory.touched = set()
        found = _call(function, gradients)
        read = self.trace.memory.touched & self.forward_storages
        origin = region.origins[function] = self.trace.recorder.origin_of(function, read)
        region.saved.update(read, (each.alias.storage for each in origin.places if each.is_saved and not each.before))
        for pair, gradient in zip(function.next_functions, found):
            if pair[0] is not None:
                self._send(region, Edge(*pair), gradient)

    def _has_room(self, region: Region, function: Any) -> bool:
        if region.custom is not None:
            return False
        if region.parameter_bytes < self.bucket_bytes or not self._following(function):
            return True  # a weight's own transpose stays with its product
        # Between two blocks, one gradient carries all, and a cut there costs no fusion. It is worth waiting for.
        has_others = any(sender is region for waiting in self.pending.values() for sender, _ in waiting)
        return has_others and region.parameter_bytes < PATIENCE * self.bucket_bytes

    def _tangent(self, region: Region, slot: int, example: Tensor) -> Tensor:
        builder = self.trace.builder
        strides = contiguous_strides(example.shape, dense_order(example))
        with builder.fakes.unobserved():
            value = torch.empty_strided(example.shape, strides, dtype=example.dtype, device=example.device)
        region.tangents[slot] = builder.placeholder(f"gradient_{len(self.result.regions)}_{slot}", value)
        return self.trace.memory.fresh(region.tangents[slot])

    def _send(self, region: Region, edge: Edge, gradient: Tensor | None) -> None:
        if gradient is not None:
            gradient = _fitted(gradient, *expected_gradients(edge.function)[edge.slot])
        if self._is_input(edge) or edge in self.result.views:
            if edge not in self.ends[region] and hasattr(edge.function, "variable"):
                region.parameter_bytes += estimated_bytes(edge.function.variable)
            self.ends[region][edge] = _sum(self.ends[region].get(edge), gradient)
        elif gradient is not None:
            pending = self.pending[edge.function]
            pending[region, edge.slot] = _sum(pending.get((region, edge.slot)), gradient)

    def _leave_to_user(self, region: Region) -> None:
        region.custom_saved = _saved_by(region.function)
        region.saved.update(self.trace.memory[each].storage for each in region.custom_saved)
        region.upstream = [Edge(*pair) for pair in region.function.next_functions if pair[0] is not None]
        device = value_of(next(iter(region.tangents.values()))).device
        for edge in region.upstream:
            if not self._is_input(edge) and edge not in self.result.views:
                sizes, dtype = expected_gradients(edge.function)[edge.slot]
                self.pending[edge.function][region, edge.slot] = torch.empty(sizes, dtype=dtype, device=device)


def _sum(total: Tensor | None, gradient: Tensor | None) -> Any:
    return gradient if total is None else total if gradient is None else total + gradient


@calls_as_eager
def _fitted(gradient: Tensor, sizes: list[Any], dtype: torch.dtype) -> Tensor:
    """As autograd's engine gives a gradient the shape and the dtype of its tensor."""
    if not same_sizes(gradient.shape, sizes):
        gradient = gradient.sum_to_size(sizes)
    return gradient if gradient.dtype == dtype else (gradient if dtype.is_complex else gradient.real).to(dtype)


@calls_as_eager
def _saved_by(function: Any) -> tuple[Tensor, ...]:
    return tuple(function.saved_tensors)


@calls_as_eager
def _call(function: Any, gradients: dict[int, Tensor]) -> list[Tensor | None]:
    """Run one autograd function, and give a gradient for each of its `next_functions`."""
    expected = expected_gradients(function)
    given = [gradients.get(slot) for slot in range(len(expected))]
    if not isinstance(function, BackwardCFunction):
        substitute = DERIVATIVES.get(function.name())
        found = substitute(function, *given) if substitute else function(*given)
        return list(found) if isinstance(found, tuple) else [found]
    # That of a custom operator, in Python.
    device = next(iter(gradients.values())).device
    given = [
        torch.zeros(sizes, dtype=dtype, device=device) if gradient is None else gradient
        for gradient, (sizes, dtype) in zip(given, expected)
    ]
    found = function.apply(*given)
    found = found if isinstance(found, tuple) else (found,)
    needed = (gradient for gradient, needs in zip(found, function.needs_input_grad) if needs)
    return [None if following is None else next(needed) for following, _ in function.next_functions]


def _check_plain_view(view: Tensor, base: Tensor) -> None:
    """A view is taken afresh from its base, outside the graph. That must give it the same gradient."""
    function = view.grad_fn
    while function is not base.grad_fn and getattr(function, "variable", None) is not base:
        if function is None or isinstance(function, BackwardCFunction) or len(function.next_functions) != 1:
            raise UnsupportedError("a view that leaves the graph has a backward pass of its own")
        function = function.next_functions[0][0]
