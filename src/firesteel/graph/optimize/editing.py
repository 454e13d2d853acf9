"""Makes passes of functions that edit a graph through a `Builder`, and rebuilds graphs node by node."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder, isolated, plain_modes
from firesteel.graph.extract import fresh_outputs
from firesteel.graph.nodes import viewed
from firesteel.passes import Pass
from firesteel.passes.chaining import keeps_shapes
from firesteel.passes.shapes import is_decided_by_data
from firesteel.support.fx_nodes import value_of
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.fakes.inference import Fakes

aten = torch.ops.aten
Edit: TypeAlias = Callable[[GraphBuilder], None]


def as_pass(name: str, edit: Edit, fakes: Fakes) -> Pass:
    def run(module: fx.GraphModule) -> fx.GraphModule:
        with editing(module, fakes) as builder:
            edit(builder)
        return module

    run.__name__ = name
    return keeps_shapes(run)


@contextmanager
def editing(module: fx.GraphModule, fakes: Fakes) -> Iterator[GraphBuilder]:
    """Edit a module in the form that targets take, and leave it in that form."""
    graph = module.graph
    before = {node.target: _attribute(module, node.target) for node in graph.find_nodes(op="get_attr")}
    builder = GraphBuilder(graph, fakes, dict(before))
    with isolated(fakes), plain_modes():
        yield builder
        _separate_results(builder)
    after = {node.target: builder.constants[node.target] for node in graph.find_nodes(op="get_attr")}
    for name in before.keys() - after.keys():
        if "." not in name:
            delattr(module, name)
    for name in after.keys() - before.keys():
        setattr(module, name, after[name])
    module.recompile()


def _attribute(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name)
    return module


def _separate_results(builder: GraphBuilder) -> None:
    """An edit may have found that an output, or the new value of an input, is something that exists already."""
    graph, writes = builder.graph, builder.graph.find_nodes(op="call_function", target=aten.copy_.default)
    end = graph.output_node()
    with graph.inserting_before(writes[0] if writes else end):
        end.args = (tuple(fresh_outputs(builder, end.args[0])),)
        for write in writes:
            if viewed(write.args[1]).op == "placeholder":
                write.update_arg(1, builder.call(aten.clone.default, write.args[1]))


def add_constant(builder: GraphBuilder, tensor: Tensor, example: Any) -> Node:
    """Like `Builder.constant`, for a graph whose constants are not numbered from 0."""
    number = len(builder.constants)
    while (name := f"constant_{number}") in builder.constants:
        number += 1
    builder.constants[name] = tensor
    node = builder.graph.create_node("get_attr", name)
    node.meta["val"] = example
    return node


def move_to(builder: GraphBuilder, node: Node) -> Any:
    """A context in which new nodes go just ahead of `node`, and stand for its line."""
    builder.stamp = {key: node.meta[key] for key in ("stack", "recompute", "backward") if key in node.meta}
    builder.forget_scalars()
    return builder.graph.inserting_before(node)


def recompute(builder: GraphBuilder, node: Node) -> None:
    """Work out a node's value again, after its operands have changed. The builder must stand ahead of it."""
    if node.target is aten.view.default and not _can_view(builder, node):
        node.update_arg(0, builder.contiguous(node.args[0]))
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
    if not hasattr(node.target, "namespace"):  # not an operator
        node.meta["val"] = node.target(*args, **kwargs)
    elif "val" not in node.meta or not is_decided_by_data(builder.fakes, node):
        node.meta["val"] = builder.fakes.run(node.target, args, kwargs)


def _can_view(builder: GraphBuilder, node: Node) -> bool:
    try:
        builder.fakes.run(node.target, fx.node.map_arg(node.args, value_of), {})
    except synchronous(RuntimeError, ValueError):
        return False
    return True
