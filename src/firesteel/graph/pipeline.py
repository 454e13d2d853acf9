"""From a captured graph to the Python around its compiled forward and backward graphs. Read it top to bottom."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import fx
from torch.fx import Node

from firesteel.graph import simplify
from firesteel.graph.backward import record_backward
from firesteel.graph.boundary import Boundary, leaving_with_history
from firesteel.graph.cleanup import merge_equal_nodes, remove_dead_code
from firesteel.graph.decompose import decompose
from firesteel.graph.extract import ancestors, extract
from firesteel.graph.nodes import UnsupportedError, can_fail, has_effect, leaves, value_of
from firesteel.graph.optimize.editing import Edit
from firesteel.graph.optimize.freezing import weights_of
from firesteel.graph.optimize.stages import late_passes
from firesteel.graph.printing import format_graph
from firesteel.graph.trace import Trace, fakes_of, isolated, plain_modes, trace
from firesteel.graph.training import Training
from firesteel.options import Options
from firesteel.report.counters import timed
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact, CompiledGraph
from firesteel.runtime.modes import Modes
from firesteel.runtime.transaction import Stream
from firesteel.torch_api.autograd import gradient_bucket_bytes
from firesteel.torch_api.fake_kernels import is_fake


class Target(Protocol):
    """What this stage needs of the stages after it."""

    def is_lowered(self, op: Any) -> bool: ...

    def compile(self, module: fx.GraphModule) -> Artifact: ...


def compile_functionally(
    captured: fx.GraphModule,
    examples: list[Any],
    options: Options,
    choose_target: Callable[[set[torch.device]], Target],
    as_captured: Callable[[], Artifact],
) -> CompiledGraph:
    """Raises UnsupportedError if the graph has no faithful functional form."""
    fakes, start = fakes_of(captured), Modes.current()
    with isolated(fakes):
        with timed("graph.trace"):
            traced, boundary, training, writes = _record(captured, examples, fakes, start)
        builder = traced.builder
        gradients = training.gradients() if training else []
        end = builder.graph.output((boundary.results, list(writes.values()), gradients))
        log("aot_joint_graph" if training else "aot_graphs", lambda: format_graph(builder.graph))
        target = choose_target(_devices(builder.graph.nodes))
        streams = _streams(builder.graph)
        with plain_modes(), timed("graph.passes"):
            for edit in (early := _early_passes(target)).values():
                edit(builder)
            results, values, gradients = map(list, end.args[0])
            boundary.results[:], writes = results, dict(zip(writes, values))
            backward = dict(training.split(gradients, streams)) if training else {}
            modules = {"forward": _forward(traced, boundary.results, writes), **backward}
    weights = weights_of(captured, examples, boundary.written) if options.freeze and not training else {}
    late = late_passes(options, fakes, early, {traced.inputs[at].node.name: each for at, each in weights.items()})
    parts = {"captured": as_captured()} if training else {}
    for name, module in modules.items():
        if training:
            log("aot_graphs", lambda name=name, module=module: format_graph(module.graph, name))  # type: ignore[misc]
        with timed("graph.passes"):
            module = late(module)
        log("post_grad_graphs", lambda name=name, module=module: format_graph(module.graph, name))  # type: ignore[misc]
        parts[name] = target.compile(module)
    artifact = boundary.artifact(parts, streams)
    portable = None if weights else artifact  # weights are never stored
    return CompiledGraph(artifact.load(), portable, frozenset(boundary.written), frozen=frozenset(weights))


def _record(
    captured: fx.GraphModule, examples: list[Any], fakes: Any, start: Modes
) -> tuple[Trace, Boundary, Training | None, dict[Node, Node]]:
    try:
        traced = trace(captured, examples, fakes, start)
        with traced.recorder:  # asking a view for its history may take that view again
            leaving = leaving_with_history(traced)
        backward = record_backward(traced, leaving, gradient_bucket_bytes()) if leaving else None
    except (RuntimeError, NotImplementedError) as error:  # fakes lack an operator, or eager's backward would raise
        raise UnsupportedError(str(error).partition("\n")[0]) from error
    traced.builder.stamp = {}
    kept = {storage for region in backward.regions for storage in region.saved} if backward else set()
    with plain_modes():
        boundary = Boundary(traced, kept)
        training = Training(boundary, backward) if backward and backward.regions else None
        return traced, boundary, training, boundary.close()


def _early_passes(target: Target) -> dict[str, Edit]:
    return {
        "remove_dead_code": lambda builder: remove_dead_code(builder.graph),
        "simplify": simplify.rewrites.apply,
        "decompose": lambda builder: decompose(builder, target.is_lowered),
        "merge_equal_nodes": lambda builder: merge_equal_nodes(builder.graph),
        "remove_leftovers": lambda builder: remove_dead_code(builder.graph),
    }


def _forward(traced: Trace, results: list[Node], writes: dict[Node, Node]) -> fx.GraphModule:
    nodes, inputs = traced.builder.graph.nodes, [each.node for each in traced.inputs]
    forward = [node for node in nodes if node.op == "call_function" and not node.meta.get("backward")]
    unread = [node for node in forward if has_effect(node) or can_fail(node) or "symbol" in node.meta]
    needed = set(ancestors([*results, *writes.values(), *unread], inputs))
    return extract(traced.builder, inputs, [node for node in nodes if node in needed], results, writes)


def _devices(nodes: Any) -> set[torch.device]:
    return {value.device for value in leaves([value_of(node) for node in nodes]) if is_fake(value)}


def _streams(graph: fx.Graph) -> tuple[Stream, ...]:
    devices = _devices(node for node in graph.nodes if has_effect(node) and not node.meta.get("backward"))
    return tuple(sorted((device for device in devices if device.type != "meta"), key=str))
