"""Copies part of a recorded graph into a module of its own, in the form that targets take."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder, add_node
from firesteel.graph.geometry import dense_order, repeats_elements
from firesteel.graph.nodes import viewed
from firesteel.support.fx_nodes import is_tensor, value_of
from firesteel.torch_api.tracing import graph_module

aten = torch.ops.aten


def ancestors(roots: Iterable[Node], given: Iterable[Node]) -> list[Node]:
    """The nodes that `roots` need beyond those `given`, each as late as the order of the roots allows."""
    done, order = set(given), []
    for root in roots:
        stack = [root]
        while stack:
            missing = [operand for operand in stack[-1].all_input_nodes if operand not in done]
            if stack[-1] in done:
                stack.pop()
            elif missing:
                stack += reversed(missing)
            else:
                done.add(stack[-1])
                order.append(stack.pop())
    return order


def extract(
    source: GraphBuilder,
    inputs: Sequence[Node],
    body: Iterable[Node],
    outputs: Sequence[Any],
    writes: Mapping[Node, Node],
) -> fx.GraphModule:
    """A module that computes `body` from `inputs`, stores `writes` into inputs, and gives fresh `outputs`."""
    graph, copies, constants = fx.Graph(), {}, {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta.update(node.meta)
    for node in body:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = add_node(graph, node.op, node.target, args, kwargs, node.name)
        copies[node].meta.update(node.meta)
        if node.op == "get_attr":
            constants[node.target] = source.constants[node.target]
    builder = GraphBuilder(graph, source.fakes, constants)
    results = fresh_outputs(builder, fx.node.map_arg(list(outputs), copies.__getitem__))
    # A value that lies in an input must be read before any input is overwritten.
    stores = [(copies[target], _out_of_inputs(builder, copies[value])) for target, value in writes.items()]
    for target, value in stores:
        builder.stamp = {"stack": value.meta.get("stack", ())}
        builder.add(aten.copy_.default, (target, value), {}, value_of(target)).meta["effect"] = True
    graph.output(tuple(results))
    return graph_module(graph, constants)


def fresh_outputs(builder: GraphBuilder, outputs: Sequence[Any]) -> list[Any]:
    """Copy the outputs that share memory with an input, a constant or an earlier output."""
    results, claimed = [], set()
    for node in outputs:
        if is_tensor(node):
            owner = viewed(node)
            if owner in claimed or owner.op != "call_function" or (owner is not node and _has_gaps(node)):
                node = _copy(builder, node)
            claimed.add(viewed(node))
        results.append(node)
    return results


def _has_gaps(node: Node) -> bool:
    return dense_order(value_of(node)) is None


def _out_of_inputs(builder: GraphBuilder, node: Node) -> Node:
    return _copy(builder, node) if viewed(node).op == "placeholder" else node


def _copy(builder: GraphBuilder, node: Node) -> Node:
    """Only a view loses its gaps. A whole tensor with gaps may stand for a result that has them in eager."""
    builder.stamp, value = {"stack": node.meta.get("stack", ())}, value_of(node)
    if viewed(node) is node and _has_gaps(node) and not repeats_elements(value):
        return builder.copy(node, value, value.stride())
    return builder.call(aten.clone.default, node)
