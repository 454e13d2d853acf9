"""Runs a graph operator by operator, as generated Python: the target for devices that have no other."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
from torch import fx

from firesteel.runtime.artifact import Artifact
from firesteel.runtime.ops.functional import update, updates_between
from firesteel.support.fx_nodes import Body, is_tensor, operand, outputs_of, placeholders, stack_of, tensor_of
from firesteel.support.source import SourceWriter, block, function, is_name, tuple_of
from firesteel.support.strides import with_strides

aten = torch.ops.aten


def compile_captured(module: fx.GraphModule, writers: Collection[fx.Node] | None = None) -> Artifact:
    """Print the graph's calls as Python, just as they stand.

    With `writers`, `run` takes an undo journal first, and makes those calls within it.
    """
    return _GraphPrinter(module, module.graph, writers).artifact()


def compile_functional(module: fx.GraphModule) -> Artifact:
    """Print a functional ATen graph as Python. Its outputs are fresh tensors with the strides that it declares."""
    return _FunctionalGraphPrinter(module, _with_updates_in_place(module.graph)).artifact()


def _with_updates_in_place(original: fx.Graph) -> fx.Graph:
    """Reinplace: replay the partial writes to an input, in place of copying in its whole new value."""
    if not original.find_nodes(op="call_function", target=aten.copy_.default):
        return original
    graph = fx.Graph()
    graph.output(graph.graph_copy(original, {}))
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    chains = {write: chain for write in writes if (chain := updates_between(*write.args[:2])) is not None}

    def cloned(node: fx.Node) -> fx.Node:
        """An operand may lie in an input that is overwritten first."""
        if not is_tensor(node):
            return node
        with graph.inserting_before(writes[0]):
            return graph.call_function(aten.clone.default, (node,))

    for write, chain in chains.items():
        for each in chain:
            args, kwargs = fx.node.map_arg((each.args[2:], each.kwargs), cloned)
            with graph.inserting_before(graph.output_node()):
                graph.call_function(update, (write.args[0], *args), kwargs)
    for write in chains:
        graph.erase_node(write)
    return graph


class _GraphPrinter:
    def __init__(self, module: fx.GraphModule, graph: fx.Graph, writers: Collection[fx.Node] | None = None) -> None:
        self.module, self.graph, self.writers = module, graph, writers
        self.names = {node: f"v{number}" for number, node in enumerate(self.graph.nodes)}
        self.parts: dict[str, Artifact] = {}
        self._part_names: dict[int, str] = {}  # by identity, since nodes may share a body
        self.writer = SourceWriter(self._special)

    def artifact(self) -> Artifact:
        inputs = [self.names[node] for node in placeholders(self.graph)]
        run = function("run", inputs if self.writers is None else ["journal", *inputs], self._statements())
        return Artifact(f"{self.writer.header()}\n{run}", self.writer.constants, self.parts, self.writer.live)

    def _special(self, value: object) -> str | None:
        if isinstance(value, fx.Node):
            return self.names[value]
        if not isinstance(value, (fx.GraphModule, Body, Artifact)):
            return None
        name = self._part_names.setdefault(id(value), f"part_{len(self._part_names)}")
        if name not in self.parts:
            module = value.module if isinstance(value, Body) else value
            self.parts[name] = module if isinstance(module, Artifact) else type(self)(module, module.graph).artifact()
        return name

    def _statements(self) -> Iterator[str]:
        nodes = [node for node in self.graph.nodes if node.op != "placeholder"]
        last_use = {used: node for node in nodes for used in (node, *node.all_input_nodes)}
        for node in nodes:
            if node.op == "output":
                yield f"return {tuple_of(map(self._output, outputs_of(self.graph)))}"
                continue
            stack = stack_of(node)
            line = f"{self.names[node]} = {self._expression(node)}" + (f"  # {stack[-1]}" if stack else "")
            yield from block("with journal", [line]) if node in (self.writers or ()) else [line]
            if dead := [self.names[used] for used in (node, *node.all_input_nodes) if last_use[used] is node]:
                yield f"del {', '.join(dead)}"

    def _output(self, value: object) -> str:
        return self.writer.format(value)

    def _expression(self, node: fx.Node) -> str:
        if not isinstance(node.target, str):
            return self.writer.call(node.target, node.args, node.kwargs)
        if node.op == "get_attr":
            return self.writer.format(getattr(self.module, node.target))
        receiver, *args = node.args
        method = f"({self.writer.format(receiver)}).{node.target}"
        if not is_name(node.target):
            method = self.writer.call(getattr, (receiver, node.target))
        return f"{method}({self.writer.arguments(args, node.kwargs)})"


class _FunctionalGraphPrinter(_GraphPrinter):
    def _output(self, value: object) -> str:
        text = self.writer.format(value)
        if not is_tensor(value):
            return text
        if all(type(stride) is int for stride in tensor_of(value).stride()):
            text = self.writer.call(with_strides, (value, tensor_of(value).stride()))
        return f"{text}.detach()"  # so that autograd does not take it for a view

    def _expression(self, node: fx.Node) -> str:
        if node.target is aten.view.default:  # a kernel may have chosen other strides than its fake did
            return self.writer.call(torch.reshape, node.args)
        if node.target is aten.copy.default and operand(node).target is aten.empty_strided.default:
            blank, source = operand(node), node.args[1]
            target = self._expression(blank) if len(blank.users) > 1 else self.writer.format(blank)
            return f"{target}.copy_({self.writer.format(source)})"
        return super()._expression(node)
