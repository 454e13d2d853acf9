"""The graph stage as the driver calls it: `functionalize`, `differentiate`, `optimize` and `partition`, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.graph.autodiff.backward import record_backward
from firesteel.graph.autodiff.training import Training
from firesteel.graph.builder import isolated, plain_modes
from firesteel.graph.extract import ancestors, extract
from firesteel.graph.functionalize.control_flow import Nested
from firesteel.graph.functionalize.mutations import streams_of
from firesteel.graph.functionalize.refusals import refusals_as_unsupported
from firesteel.graph.functionalize.trace import Trace, fakes_of, trace
from firesteel.graph.functionalize.wrapper import Boundary, leaving_with_history
from firesteel.graph.nodes import can_fail
from firesteel.graph.optimize.editing import Edit
from firesteel.graph.wrapper.ir import Wrapper
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.modes import Modes
from firesteel.runtime.ops.higher_order import Branch
from firesteel.runtime.transactions.random_streams import Stream
from firesteel.support.fx_nodes import defines_symbol, has_effect, is_backward, outputs_of, value_of
from firesteel.support.trees import leaves
from firesteel.torch_api.autograd import gradient_bucket_bytes
from firesteel.torch_api.fakes.inference import Fakes
from firesteel.torch_api.tracing import is_fake


@dataclass(frozen=True)
class JointGraph:
    """The forward and backward passes as one ATen graph. The lists of nodes are as recorded, before any pass."""

    graph: fx.Graph
    constants: dict[str, Tensor]
    fakes: Fakes
    inputs: list[Node]
    results: list[Node]
    writes: dict[Node, Node]  # the new value of each input that the graph stores itself
    gradients: list[Node]
    written: list[int]  # the positions of all inputs that the call writes
    writers: frozenset[Node]  # the nodes of the captured graph that write an input
    devices: set[torch.device]
    streams: tuple[Stream, ...]  # the random streams that the forward pass may draw from
    boundary: Boundary
    training: Training | None

    @property
    def trains(self) -> bool:
        return self.training is not None


class BackwardGraph(NamedTuple):
    """The backward pass of one region, and how it corresponds to the joint graph as recorded."""

    module: fx.GraphModule  # (*saved scalars, *saved tensors, *tangents) -> gradients
    tangents: Sequence[Node]
    gradients: Sequence[Node]
    live: Mapping[int, int]  # its inputs that the user holds, and their positions in the forward (*inputs, *results)


class Partition(NamedTuple):
    forward: fx.GraphModule
    backward: dict[str, BackwardGraph]  # by the names that the wrapper calls them by
    wrapper: Wrapper


def functionalize(
    captured: fx.GraphModule,
    examples: list[Any],
    compile_branch: Callable[[fx.GraphModule], Branch],
    as_captured: Callable[[fx.GraphModule], Artifact],
) -> Trace:
    """Record the ATen calls of a captured graph, with no mutation. Raise `UnsupportedError` if that is not exact."""
    fakes, start = fakes_of(captured), Modes.current()
    with isolated(fakes), refusals_as_unsupported():
        return trace(captured, examples, fakes, start, Nested(compile_branch, as_captured, streams_of))


def differentiate(traced: Trace) -> JointGraph:
    """Add the backward pass, if any result needs gradients, and decide what the graph returns to its wrapper."""
    builder = traced.builder
    with isolated(builder.fakes), traced.end._replace(autocast_cache=False).installed():
        with refusals_as_unsupported():
            with traced.recorder:  # asking a view for its history may take that view again
                leaving = leaving_with_history(traced)
            backward = record_backward(traced, leaving, gradient_bucket_bytes()) if leaving else None
        builder.stamp = {}
        kept = {storage for region in backward.regions for storage in region.saved} if backward else set()
        with plain_modes():
            boundary = Boundary(traced, kept)
            training = Training(boundary, backward) if backward and backward.regions else None
            writes = boundary.close()
    graph, gradients = builder.graph, training.gradients() if training else []
    graph.output((boundary.results, list(writes.values()), gradients))
    effects = _devices(node for node in graph.nodes if has_effect(node) and not is_backward(node))
    return JointGraph(
        graph=graph,
        constants=builder.constants,
        fakes=builder.fakes,
        inputs=[each.node for each in traced.inputs],
        results=list(boundary.results),
        writes=writes,
        gradients=gradients,
        written=boundary.written,
        writers=frozenset(traced.writers),
        devices=_devices(graph.nodes),
        streams=tuple(sorted((device for device in effects if device.type != "meta"), key=str)),
        boundary=boundary,
        training=training,
    )


def optimize(joint: JointGraph, passes: Mapping[str, Edit]) -> None:
    """Run passes over the joint graph, in place."""
    with isolated(joint.fakes), plain_modes():
        for edit in passes.values():
            edit(joint.boundary.trace.builder)


def partition(joint: JointGraph) -> Partition:
    """Split the joint graph into a forward graph and backward graphs, and finish the wrapper that joins them."""
    boundary, training, builder = joint.boundary, joint.training, joint.boundary.trace.builder
    with isolated(joint.fakes), plain_modes():
        results, values, gradients = map(list, outputs_of(joint.graph))
        boundary.results[:] = results
        writes = dict(zip(joint.writes, values))
        backward = dict(training.split(gradients)) if training else {}
        calls = [node for node in joint.graph.nodes if node.op == "call_function" and not is_backward(node)]
        unread = [node for node in calls if has_effect(node) or can_fail(node) or defines_symbol(node)]
        needed = set(ancestors([*boundary.results, *values, *unread], joint.inputs))
        body = [node for node in joint.graph.nodes if node in needed]
        forward = extract(builder, joint.inputs, body, boundary.results, writes)
    graphs = {name: BackwardGraph(module, *module.meta["recorded"]) for name, module in backward.items()}
    return Partition(forward, graphs, Wrapper(boundary, training.rebuilders if training else {}, joint.streams))


def _devices(nodes: Iterable[Node]) -> set[torch.device]:
    return {value.device for value in leaves([value_of(node) for node in nodes]) if is_fake(value)}
