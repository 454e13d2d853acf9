"""Records `torch.cond` and `torch.while_loop` as one node each, whose branches are compiled on their own."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.graph.functionalize.functionalizer import Args, Functionalizer
from firesteel.graph.nodes import UnsupportedError
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.autograd.custom_function import attach
from firesteel.runtime.ops.higher_order import Branch, Rerun, cond, while_loop
from firesteel.runtime.transactions.random_streams import Stream
from firesteel.support.fx_nodes import captured_value, meta, placeholders, target_of
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api import autograd
from firesteel.torch_api.dispatch_modes import real_tensors
from firesteel.torch_api.symbolic import SYMBOLIC, depends_on_data
from firesteel.torch_api.tracing import graph_module

OPERATORS = (cond, while_loop)


class BranchCompiler(NamedTuple):
    """The stages that a nested graph goes through, which the caller supplies."""

    compile: Callable[[fx.GraphModule], Branch]
    as_captured: Callable[[fx.GraphModule], Artifact]
    streams: Callable[[Node], Collection[Stream]]  # that a call's branches may draw from


def record_control_flow(tracer: Functionalizer, node: Node, args: Args, compiler: BranchCompiler) -> tuple[Tensor, ...]:
    builder = tracer.builder
    examples = captured_value(node)
    branches = list(leaves(args, fx.GraphModule))
    expected = [captured_value(each) for each in placeholders(branches[0].graph)]
    if any(map(depends_on_data, _symbolic_scalars([expected, examples]))):
        raise UnsupportedError("a branch or a loop takes a size that depends on data")
    with real_tensors(), torch.no_grad():
        compiled = {branch: compiler.compile(_with_fresh_outputs(branch)) for branch in branches}
        may_draw = bool(compiler.streams(node))
    layouts = iter(expected)

    def argument(value: object) -> object:
        if isinstance(value, fx.GraphModule):
            return compiled[value]
        if isinstance(value, (tuple, list)):
            pairs = zip(tracer.read(value), layouts)
            return [builder.fit(each, layout) if isinstance(layout, Tensor) else each for each, layout in pairs]
        return tracer.read(value)

    with builder.fakes.unobserved(), torch.no_grad():
        called = builder.add(node.target, [*map(argument, args)], {}, tuple(map(builder.fakes.like, examples)))
    meta(called)["effect"] = may_draw
    results = tracer.results(called)
    if not (torch.is_grad_enabled() and any(example.requires_grad for example in examples)):
        return tuple(results)
    if may_draw or autograd.any_autocast_enabled():
        raise UnsupportedError("a branch or a loop needs gradients, and would not give the same if it ran again")
    operands = [each for each in leaves(args) if not isinstance(each, fx.GraphModule)]
    attributes = {
        "again": Branch(compiler.as_captured(_single_call(target_of(node), args, len(results)))),
        "scalars": [None if isinstance(each, Tensor) else each for each in operands],
    }
    saved = list(leaves(operands, Tensor))
    constant = [at for at, example in enumerate(examples) if not example.requires_grad]
    return attach(Rerun, operands, results, saved, attributes, non_differentiable=constant, materialize=False)


def _with_fresh_outputs(branch: fx.GraphModule) -> fx.GraphModule:
    """Make a branch's results contiguous and unaliased, so that all branches agree. Needless copies go later."""
    graph = fx.Graph()
    outputs = graph.graph_copy(branch.graph, {})
    layout = {"memory_format": torch.contiguous_format}
    graph.output(tuple(graph.call_function(torch.clone, (each,), layout) for each in leaves(outputs)))
    return graph_module(graph, {node.target: getattr(branch, node.target) for node in graph.find_nodes(op="get_attr")})


def _single_call(target: Callable[..., Any], args: Args, result_count: int) -> fx.GraphModule:
    """Return a graph of just this call, which takes its operands one by one."""
    graph = fx.Graph()
    args = fx.node.map_aggregate(
        args, lambda each: each if isinstance(each, fx.GraphModule) else graph.placeholder("x")
    )
    called = graph.call_function(target, args)
    graph.output(tuple(graph.call_function(operator.getitem, (called, at)) for at in range(result_count)))
    return graph_module(graph, {})


def _symbolic_scalars(values: object) -> list[Any]:
    """Return the symbolic scalars among some fake values, and in the tensors' sizes."""
    found = leaves(map_leaves(lambda tensor: tensor.shape, values, Tensor))
    return [each for each in found if isinstance(each, SYMBOLIC)]
