"""The graph stage as the driver calls it: `functionalize`, `differentiate`, `optimize` and `partition`, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.graph.autodiff.backward import BackwardPass, record_backward
from firesteel.graph.autodiff.split import BackwardGraph, split_backward
from firesteel.graph.builder import isolated, plain_modes
from firesteel.graph.extract import ancestors, extract
from firesteel.graph.functionalize.control_flow import BranchCompiler
from firesteel.graph.functionalize.mutations import branch_streams
from firesteel.graph.functionalize.trace import Trace, fakes_of, refusals_as_unsupported, trace
from firesteel.graph.nodes import can_fail
from firesteel.graph.optimize.rewrite import Edit
from firesteel.graph.wrapper.ir import Wrapper
from firesteel.graph.wrapper.planner import WrapperPlanner, backward_name
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.modes import Modes
from firesteel.runtime.ops.higher_order import Branch
from firesteel.runtime.transactions.random_streams import Stream
from firesteel.support.fx_nodes import Arguments, defines_symbol, has_effect, is_backward, outputs_of, value_of
from firesteel.support.trees import leaves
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
    # For the later steps of this stage
    traced: Trace
    backward: BackwardPass
    planner: WrapperPlanner
    recorded: dict[Node, Arguments]

    @property
    def trains(self) -> bool:
        return bool(self.backward.regions)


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
    fakes = fakes_of(captured)
    start = Modes.current()
    with isolated(fakes), refusals_as_unsupported():
        return trace(captured, examples, fakes, start, BranchCompiler(compile_branch, as_captured, branch_streams))


def differentiate(traced: Trace) -> JointGraph:
    """Add the backward pass, if any result needs gradients, and decide what the graph returns to its wrapper."""
    builder = traced.builder
    graph = builder.graph
    with isolated(builder.fakes), traced.end._replace(autocast_cache=False).installed():
        with refusals_as_unsupported():
            backward = record_backward(traced)
        builder.provenance = {}
        with plain_modes():
            planner = WrapperPlanner(traced, backward)
    graph.output((planner.results, list(planner.writes.values()), backward.gradients))
    with_effects = _devices(node for node in graph.nodes if has_effect(node) and not is_backward(node))
    return JointGraph(
        graph=graph,
        constants=builder.constants,
        fakes=builder.fakes,
        inputs=[each.node for each in traced.inputs],
        results=list(planner.results),
        writes=planner.writes,
        gradients=backward.gradients,
        written=[at for at, each in enumerate(traced.inputs) if each.is_written],
        writers=frozenset(traced.writers),
        devices=_devices(graph.nodes),
        streams=tuple(sorted((device for device in with_effects if device.type != "meta"), key=str)),
        traced=traced,
        backward=backward,
        planner=planner,
        recorded={node: Arguments.of(node) for node in graph.nodes} if backward.regions else {},
    )


def optimize(joint: JointGraph, passes: Mapping[str, Edit]) -> None:
    """Run passes over the joint graph, in place."""
    with isolated(joint.fakes), plain_modes():
        for edit in passes.values():
            edit(joint.traced.builder)


def partition(joint: JointGraph) -> Partition:
    """Split the joint graph into a forward graph and backward graphs, and finish the wrapper that joins them."""
    planner = joint.planner
    results, new_values, gradients = map(list, outputs_of(joint.graph))
    planner.results = results  # as the passes left them
    regions = {}
    with isolated(joint.fakes), plain_modes():
        if joint.trains:
            regions = split_backward(
                joint.traced, joint.backward, joint.recorded, gradients, results, planner.result_storages
            )
        wrapper = planner.finish(regions, joint.streams)
        forward = _forward_graph(joint, planner.results, dict(zip(joint.writes, new_values)))
    return Partition(forward, {backward_name(at): each.graph for at, each in regions.items() if each.graph}, wrapper)


def _forward_graph(joint: JointGraph, results: list[Node], writes: dict[Node, Node]) -> fx.GraphModule:
    calls = [node for node in joint.graph.nodes if node.op == "call_function" and not is_backward(node)]
    kept = [node for node in calls if has_effect(node) or can_fail(node) or defines_symbol(node)]
    needed = set(ancestors([*results, *writes.values(), *kept], joint.inputs))
    body = [node for node in joint.graph.nodes if node in needed]
    return extract(joint.traced.builder, joint.inputs, body, results, writes)


def _devices(nodes: Iterable[Node]) -> set[torch.device]:
    return {value.device for value in leaves([value_of(node) for node in nodes]) if is_fake(value)}
