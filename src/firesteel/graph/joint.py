"""The steps that follow `functionalize`, in the order of their calls: `differentiate`, `optimize` and `partition`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import fx
from torch.fx import Node

from firesteel.graph.autodiff.backward import BackwardPass, record_backward
from firesteel.graph.autodiff.split import BackwardGraph, Splitter
from firesteel.graph.builder import ancestors, extract, isolated, plain_modes
from firesteel.graph.functionalize.trace import Trace, refusals_as_unsupported
from firesteel.graph.nodes import can_fail
from firesteel.graph.optimize.rewrite import Edit
from firesteel.graph.wrapper.ir import Wrapper
from firesteel.graph.wrapper.planner import WrapperPlanner, backward_name
from firesteel.runtime.transactions.random_streams import Stream, generators_among
from firesteel.support.fx_nodes import Arguments, defines_symbol, has_effect, is_backward, outputs_of, value_of
from firesteel.support.trees import leaves
from firesteel.torch_api.autograd import in_a_full_pass
from firesteel.torch_api.tracing import is_fake


class JointGraph:
    """The forward and backward passes as one ATen graph. The lists of nodes are as recorded, before any pass."""

    def __init__(self, traced: Trace, backward: BackwardPass, planner: WrapperPlanner) -> None:
        self.traced = traced
        self.backward = backward
        self.planner = planner
        self.graph = graph = traced.builder.graph
        self.constants = traced.builder.constants
        self.fakes = traced.builder.fakes
        self.inputs = [each.node for each in traced.inputs]
        self.results = list(planner.results)
        self.writes = planner.writes  # the new value of each input that the graph stores itself
        self.gradients = backward.gradients
        self.trains = bool(backward.clusters)
        self.written = [at for at, each in enumerate(traced.inputs) if each.is_written]
        self.writers = frozenset(traced.writers)  # the nodes of the captured graph that write an input
        self.devices = _devices(graph.nodes)
        # The random streams that the forward pass may draw from.
        with_effects = _devices(node for node in graph.nodes if has_effect(node) and not is_backward(node))
        defaults = sorted((device for device in with_effects if device.type != "meta"), key=str)
        self.streams: tuple[Stream, ...] = (*defaults, *generators_among(map(value_of, self.inputs)))
        self.recorded = {node: Arguments.of(node) for node in graph.nodes} if self.trains else {}


def differentiate(traced: Trace) -> JointGraph:
    """Add the backward pass, if any result needs gradients, and decide what the graph returns to its wrapper."""
    return in_a_full_pass(lambda: _differentiate(traced))


def _differentiate(traced: Trace) -> JointGraph:
    builder = traced.builder
    with isolated(builder.fakes), traced.end._replace(autocast_cache=False).installed():
        with refusals_as_unsupported():
            backward = record_backward(traced)
        builder.provenance = {}
        with plain_modes():
            planner = WrapperPlanner(traced, backward)
    builder.graph.output((planner.results, list(planner.writes.values()), backward.gradients))
    return JointGraph(traced, backward, planner)


def optimize(joint: JointGraph, passes: Mapping[str, Edit]) -> None:
    with isolated(joint.fakes), plain_modes():
        for edit in passes.values():
            edit(joint.traced.builder)


def partition(joint: JointGraph) -> tuple[fx.GraphModule, dict[str, BackwardGraph], Wrapper]:
    """Split the joint graph into a forward graph and backward graphs by name, and finish the wrapper around them."""
    planner = joint.planner
    results, new_values, gradients = map(list, outputs_of(joint.graph))
    planner.results = results  # as the passes left them
    clusters, visible = {}, len(results)
    with isolated(joint.fakes), plain_modes():
        if joint.trains:
            splitter = Splitter(joint.traced, joint.backward, results, planner.result_storages)
            clusters = splitter.split(gradients, joint.recorded)
        wrapper = planner.finish(clusters, joint.streams)
        calls = [node for node in joint.graph.nodes if node.op == "call_function" and not is_backward(node)]
        kept = [node for node in calls if has_effect(node) or can_fail(node) or defines_symbol(node)]
        needed = set(ancestors([*planner.results, *new_values, *kept], joint.inputs))
        body = [node for node in joint.graph.nodes if node in needed]
        writes = dict(zip(joint.writes, new_values))
        forward = extract(joint.traced.builder, joint.inputs, body, planner.results, writes)
    forward.meta["visible"] = visible  # the results after these are only saved for the backward pass
    return forward, {backward_name(at): each.graph for at, each in clusters.items() if each.graph}, wrapper


def _devices(nodes: Iterable[Node]) -> set[torch.device]:
    return {value.device for value in leaves([value_of(node) for node in nodes]) if is_fake(value)}
