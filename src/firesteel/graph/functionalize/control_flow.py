"""Records `torch.cond` and `torch.while_loop` as one node each, whose branches are compiled on their own."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder
from firesteel.graph.functionalize.functionalizer import Recorder
from firesteel.graph.nodes import UnsupportedError
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.autograd.custom_function import attach
from firesteel.runtime.ops import higher_order
from firesteel.runtime.transactions.random_streams import Stream
from firesteel.support.fx_nodes import captured_value, has_effect, placeholders
from firesteel.support.trees import leaves
from firesteel.torch_api.autograd import any_autocast_enabled
from firesteel.torch_api.dispatch_modes import real_tensors
from firesteel.torch_api.symbolic import SYMBOLIC, depends_on_data
from firesteel.torch_api.tracing import graph_module

OPERATORS = (higher_order.cond, higher_order.while_loop)


class Nested(NamedTuple):
    """How to compile a captured graph that lies within another."""

    compile: Callable[[fx.GraphModule], higher_order.Branch]
    as_captured: Callable[[fx.GraphModule], Artifact]
    streams_of: Callable[[Node], Collection[Stream]]


def record_control(recorder: Recorder, node: Node, args: Any, nested: Nested) -> tuple[Tensor, ...]:
    builder, examples = recorder.builder, node.meta["example_value"]
    branches = [each for each in args if isinstance(each, fx.GraphModule)]
    expected = [captured_value(each) for each in placeholders(branches[0].graph)]
    if any(map(depends_on_data, _scalars([*expected, *examples]))):
        raise UnsupportedError("a branch or a loop takes a size that depends on data")
    with real_tensors(), torch.no_grad():
        compiled = {branch: nested.compile(_with_new_outputs(branch)) for branch in branches}
        acts = bool(nested.streams_of(node))
    layouts = iter(expected)

    def argument(value: Any) -> Any:
        if isinstance(value, fx.GraphModule):
            return compiled[value]
        if isinstance(value, (tuple, list)):
            return [_laid_out(builder, operand, next(layouts)) for operand in recorder.read(value)]
        return recorder.read(value)

    with builder.fakes.unobserved(), torch.no_grad():
        called = builder.add(node.target, [*map(argument, args)], {}, tuple(map(builder.fakes.like, examples)))
    called.meta["effect"] = acts
    results = recorder.results(called)
    operands = [each for each in leaves(args) if not isinstance(each, fx.GraphModule)]
    if not (torch.is_grad_enabled() and any(example.requires_grad for example in examples)):
        return tuple(results)
    if has_effect(called) or any_autocast_enabled():
        raise UnsupportedError("a branch or a loop needs gradients, and would not give the same if it ran again")
    attributes = {
        "again": higher_order.Branch(nested.as_captured(_alone(node.target, args, len(results)))),
        "scalars": [None if isinstance(each, Tensor) else each for each in operands],
    }
    saved = [each for each in operands if isinstance(each, Tensor)]
    constant = [at for at, example in enumerate(examples) if not example.requires_grad]
    return attach(
        higher_order.Rerun, operands, results, saved, attributes, non_differentiable=constant, materialize=False
    )


def adopt_branches(artifact: Artifact) -> Artifact:
    """Make parts of the branches that some generated code refers to, so that it can be stored."""
    branches = {name: each.artifact for name, each in artifact.live.items() if isinstance(each, higher_order.Branch)}
    live = {name: each for name, each in artifact.live.items() if name not in branches}
    parts = {name: adopt_branches(part) for name, part in artifact.parts.items()}
    return dataclasses.replace(artifact, parts=parts | branches, live=live)


def _scalars(values: list[Any]) -> list[Any]:
    found = leaves([tuple(each.shape) if isinstance(each, Tensor) else each for each in values])
    return [each for each in found if isinstance(each, SYMBOLIC)]


def _laid_out(builder: GraphBuilder, operand: Any, expected: Any) -> Any:
    return builder.fit(operand, expected) if isinstance(expected, Tensor) else operand


def _with_new_outputs(branch: fx.GraphModule) -> fx.GraphModule:
    """Whichever branch runs, its results are contiguous and share no memory. Copies that change nothing are dropped."""
    graph = fx.Graph()
    outputs = graph.graph_copy(branch.graph, {})
    layout = {"memory_format": torch.contiguous_format}
    graph.output(tuple(graph.call_function(torch.clone, (each,), layout) for each in leaves(outputs)))
    return graph_module(graph, {node.target: getattr(branch, node.target) for node in graph.find_nodes(op="get_attr")})


def _alone(target: Any, args: Any, count: int) -> fx.GraphModule:
    """A graph of just this call, which takes its operands one by one."""
    graph = fx.Graph()
    args = fx.node.map_aggregate(
        args, lambda each: each if isinstance(each, fx.GraphModule) else graph.placeholder("x")
    )
    called = graph.call_function(target, args)
    graph.output(tuple(graph.call_function(operator.getitem, (called, at)) for at in range(count)))
    return graph_module(graph, {})
