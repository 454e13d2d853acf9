"""From a captured graph to the Python around its compiled forward and backward graphs. Read it top to bottom."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import fx
from torch.fx import Node

from firesteel.graph.autodiff.backward import record_backward
from firesteel.graph.autodiff.dropout_masks import shrink_masks
from firesteel.graph.autodiff.training import Training
from firesteel.graph.builder import isolated, plain_modes
from firesteel.graph.extract import ancestors, extract
from firesteel.graph.functionalize.control_flow import Nested, adopt_branches
from firesteel.graph.functionalize.mutations import streams_of
from firesteel.graph.functionalize.refusals import refusals_as_unsupported
from firesteel.graph.functionalize.trace import Trace, fakes_of, trace
from firesteel.graph.functionalize.wrapper import Boundary, leaving_with_history
from firesteel.graph.nodes import can_fail, format_graph
from firesteel.graph.optimize import simplify
from firesteel.graph.optimize.attention_fusion import fuse_attention
from firesteel.graph.optimize.attention_operands import inline_numbers, simplify_operands
from firesteel.graph.optimize.cleanup import merge_equal_nodes, remove_dead_code
from firesteel.graph.optimize.decompose import decompose
from firesteel.graph.optimize.devices import move_numbers
from firesteel.graph.optimize.editing import Edit, as_pass
from firesteel.graph.optimize.freezing import weights_of
from firesteel.graph.optimize.order import late_passes
from firesteel.options import Options
from firesteel.passes import Pass
from firesteel.report.counters import timed
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact, CompiledGraph
from firesteel.runtime.modes import Modes
from firesteel.runtime.transactions.random_streams import Stream
from firesteel.support.fx_nodes import captured_value, has_effect, placeholders, value_of
from firesteel.support.trees import leaves
from firesteel.torch_api.autograd import gradient_bucket_bytes
from firesteel.torch_api.tracing import is_fake
from firesteel.verify.bisect.branches import RecordedBranch
from firesteel.verify.bisect.cases import Recording
from firesteel.verify.bisect.search import Stages
from firesteel.verify.graph.gradients import Stretch
from firesteel.verify.graph.graph_check import Trial
from firesteel.verify.graph.subject import Subject


class Target(Protocol):
    """What this stage needs of the stages after it."""

    def is_lowered(self, op: Any) -> bool: ...

    def compile(self, module: fx.GraphModule) -> Artifact: ...


def compile_functionally(
    captured: fx.GraphModule,
    examples: list[Any],
    options: Options,
    choose_target: Callable[[set[torch.device]], Target],
    as_captured: Callable[..., Artifact],
) -> CompiledGraph:
    """Raises UnsupportedError if the graph has no faithful functional form."""
    fakes, start = fakes_of(captured), Modes.current()
    nested = Nested(lambda each: _compile_branch(each, options, choose_target, as_captured), as_captured, streams_of)
    with isolated(fakes):
        with timed("graph.trace"):
            traced, boundary, training, writes = _record(captured, examples, fakes, start, nested)
        graph, inputs = traced.builder.graph, [each.node for each in traced.inputs]
        gradients = training.gradients() if training else []
        graph.output((boundary.results, list(writes.values()), gradients))
        log("aot_joint_graph" if training else "aot_graphs", lambda: format_graph(graph))
        target, streams = choose_target(_devices(graph.nodes)), _streams(graph)
    weights = weights_of(captured, examples, boundary.written, trains=bool(training)) if options.freeze else {}
    frozen, early = {inputs[at].name: weight for at, weight in weights.items()}, _early_passes(target)
    late = late_passes(options, fakes, early, frozen)
    stages = Stages(fakes, [*(as_pass(*each, fakes) for each in early.items()), *late.passes], target.compile)
    recording = Recording(graph, traced.builder.constants)
    subject = Subject(recording, inputs, [*boundary.results], writes, gradients, stages, options, frozenset(frozen))

    with subject.reproducing_crashes():
        with isolated(fakes), plain_modes(), timed("graph.passes"):
            for edit in early.values():
                edit(traced.builder)
            results, values, gradients = map(list, graph.output_node().args[0])
            boundary.results[:], writes = results, dict(zip(writes, values))
            backward = dict(training.split(gradients)) if training else {}
            modules = {"forward": _forward(traced, boundary.results, writes), **backward}
        if options.passes and not any(map(is_fake, examples)):
            modules["forward"].meta["inputs"] = examples
        stretches = {name: Stretch(*module.meta["recorded"]) for name, module in backward.items()}
        parts = {name: _finish(name, module, late, target, bool(training)) for name, module in modules.items()}
        parts |= training.rebuilders if training else {}
    artifact = adopt_branches(boundary.artifact(parts, streams))
    portable = None if weights else artifact  # weights are never stored
    compiled = CompiledGraph(artifact.load(), portable, frozenset(boundary.written), streams, frozen=frozenset(weights))
    if options.verify != "never":
        plain = partial(as_captured, captured)
        journaling = partial(plain, frozenset(traced.writers))
        compiled.trial = Trial(compiled, artifact, subject, stretches, plain, journaling)
    return compiled


def _finish(name: str, module: fx.GraphModule, late: Pass, target: Target, trains: bool) -> Artifact:
    if trains:
        log("aot_graphs", lambda: format_graph(module.graph, name))
    with timed("graph.passes"):
        finished = late(module)
    log("post_grad_graphs", lambda: format_graph(finished.graph, name))
    return target.compile(finished)


def _compile_branch(branch: fx.GraphModule, options: Options, *stages: Any) -> RecordedBranch:
    """It is checked as a part of the graph around it, so its own trial never runs."""
    examples = [captured_value(node) for node in placeholders(branch.graph)]
    compiled = compile_functionally(branch, examples, replace(options, freeze=False, verify="first"), *stages)
    assert compiled.artifact and isinstance(compiled.trial, Trial) and compiled.trial.subject
    return RecordedBranch(compiled.artifact, compiled.trial.subject)


def _record(
    captured: fx.GraphModule, examples: list[Any], fakes: Any, start: Modes, nested: Nested
) -> tuple[Trace, Boundary, Training | None, dict[Node, Node]]:
    with refusals_as_unsupported():
        traced = trace(captured, examples, fakes, start, nested)
        with traced.recorder:  # asking a view for its history may take that view again
            leaving = leaving_with_history(traced)
        backward = record_backward(traced, leaving, gradient_bucket_bytes()) if leaving else None
    traced.builder.stamp = {}
    kept = {storage for region in backward.regions for storage in region.saved} if backward else set()
    with plain_modes():
        boundary = Boundary(traced, kept)
        training = Training(boundary, backward) if backward and backward.regions else None
        return traced, boundary, training, boundary.close()


def _early_passes(target: Target) -> dict[str, Edit]:
    return {
        "remove_dead_code": lambda builder: remove_dead_code(builder.graph),
        "inline_numbers": inline_numbers,
        "shrink_masks": shrink_masks,
        "simplify": simplify.rewrites.apply,
        "decompose": lambda builder: decompose(builder, target.is_lowered),
        "move_numbers": lambda builder: move_numbers(builder, target.is_lowered),
        "merge_equal_nodes": lambda builder: merge_equal_nodes(builder.graph),
        "fuse_attention_and_gradients": lambda builder: fuse_attention(builder, with_gradients=True),
        "attention_operands": simplify_operands,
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
