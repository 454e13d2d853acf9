"""Copies part of a graph into a module of its own, in the form that targets take.

In that form each output has memory of its own, and a `copy_` for each written input comes last.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import Node
from torch.fx.node import map_arg

from firesteel.graph.builder import GraphBuilder, add_node
from firesteel.graph.geometry import is_dense, may_self_overlap
from firesteel.graph.nodes import is_view, storage_owner
from firesteel.support.fx_nodes import is_tensor, meta, stack_of, tensor_of, value_of
from firesteel.torch_api.tracing import graph_module

aten = torch.ops.aten


def ancestors(
    roots: Iterable[Node], given: Iterable[Node] = (), operands: Callable[[Node], Iterable[Node]] | None = None
) -> list[Node]:
    """Return the nodes that `roots` need beyond those `given`, each as late as the order of the roots allows."""
    done = set(given)
    order = []
    for root in roots:
        stack = [root]
        while stack:
            node = stack[-1]
            if node in done:
                stack.pop()
            elif missing := [
                each for each in (operands(node) if operands else node.all_input_nodes) if each not in done
            ]:
                stack += reversed(missing)
            else:
                done.add(node)
                order.append(stack.pop())
    return order


def extract(
    source: GraphBuilder,
    inputs: Sequence[Node],
    body: Iterable[Node],
    outputs: Sequence[Any],
    writes: Mapping[Node, Node],
) -> fx.GraphModule:
    """Return a module that computes `body` from `inputs`, stores `writes` into inputs, and gives fresh `outputs`."""
    graph = fx.Graph()
    copies: dict[Node, Node] = {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta.update(node.meta)
    for node in body:
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = add_node(graph, node.op, node.target, args, kwargs, node.name)
        copies[node].meta.update(node.meta)
    constants = {node.target: source.constants[node.target] for node in graph.find_nodes(op="get_attr")}
    builder = GraphBuilder(graph, source.fakes, constants)
    results = fresh_outputs(builder, map_arg(list(outputs), copies.__getitem__))
    stores = {copies[target]: copies[value] for target, value in writes.items()}
    for target, value in stores.items():
        if storage_owner(value).op == "placeholder":  # it must be read before any input is overwritten
            stores[target] = _copy(builder, value)
    for target, value in stores.items():
        builder.provenance = {"stack": stack_of(value)}
        meta(builder.add(aten.copy_.default, (target, value), {}, value_of(target)))["effect"] = True
    graph.output(tuple(results))
    return graph_module(graph, constants)


def fresh_outputs(builder: GraphBuilder, outputs: Sequence[Any]) -> list[Any]:
    """Copy the outputs that share memory with an input, a constant or an earlier output, and views with gaps."""
    results = []
    claimed = set()
    for node in outputs:
        if is_tensor(node):
            owner = storage_owner(node)
            if owner in claimed or owner.op != "call_function" or (owner is not node and not is_dense(tensor_of(node))):
                node = _copy(builder, node)
            claimed.add(storage_owner(node))
        results.append(node)
    return results


def _copy(builder: GraphBuilder, node: Node) -> Node:
    """Copy a tensor. Only a view loses its gaps: a whole tensor with gaps may have them in eager too."""
    builder.provenance = {"stack": stack_of(node)}
    value = tensor_of(node)
    if not is_view(node) and not is_dense(value) and not may_self_overlap(value):
        return builder.copy(node, value, value.stride())
    return builder.call(aten.clone.default, node)
