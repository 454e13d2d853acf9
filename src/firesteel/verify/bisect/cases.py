"""The ATen graph as it was before any pass, and parts of it that can be run or compiled on their own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.compare.samples import detached_copies
from firesteel.graph.builder import GraphBuilder, isolated, plain_modes
from firesteel.graph.extract import extract
from firesteel.graph.nodes import is_view, op_name
from firesteel.runtime.artifact import Artifact
from firesteel.support.fx_nodes import has_effect, is_tensor, placeholders, value_of
from firesteel.support.strides import with_strides
from firesteel.support.trees import map_leaves
from firesteel.torch_api.fakes.inference import Fakes

aten = torch.ops.aten
Values = dict[Node, Any]


class Step(NamedTuple):
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    operands: list[Node]
    value: Any


class Recording:
    """Passes give nodes other arguments, and erase them. This remembers the arguments, at little cost."""

    def __init__(self, graph: fx.Graph, constants: Mapping[str, Any]) -> None:
        self.constants = dict(constants)
        nodes = [node for node in graph.nodes if node.op != "output"]
        self.steps = {node: Step(node.args, node.kwargs, node.all_input_nodes, value_of(node)) for node in nodes}
        self._turns = {node: turn for turn, node in enumerate(nodes)}

    def needed(self, roots: Iterable[Node], given: Collection[Node]) -> list[Node]:
        """What `roots` need beyond what is `given`, in order."""
        found, pending = set(), list(roots)
        while pending:
            if (node := pending.pop()) not in found and node not in given:
                found.add(node)
                pending += self.steps[node].operands
        return sorted(found, key=self._turns.__getitem__)

    def run(
        self, nodes: Sequence[Node], fetch: Callable[[Node], Any], wanted: Collection[Node]
    ) -> Iterator[tuple[Node, Any]]:
        """Call the operators one by one. Gives each value that is `wanted`, and keeps none past its last use."""
        last_reader = {operand: node for node in nodes for operand in (node, *self.steps[node].operands)}
        values: Values = {}
        for node in nodes:
            values.update((operand, fetch(operand)) for operand in self.steps[node].operands if operand not in values)
            values[node] = self.call(node, values)
            if node in wanted:
                yield node, values[node]
            for operand in (node, *self.steps[node].operands):
                if last_reader[operand] is node:
                    del values[operand]

    def evaluate(self, nodes: Collection[Node], given: Values) -> Values:
        """What is `given`, and the values of `nodes`."""
        return given | dict(self.run(self.needed(nodes, given), given.__getitem__, set(nodes)))

    def call(self, node: Node, values: Values) -> Any:
        if node.op == "get_attr":
            return self.constants[node.target]
        step = self.steps[node]
        args, kwargs = fx.node.map_arg((step.args, step.kwargs), values.__getitem__)
        if node.target is aten.view.default:  # a kernel may have chosen other strides than its fake did
            return torch.reshape(*args)
        if has_effect(node):
            args = map_leaves(lambda leaf: leaf.load() if isinstance(leaf, Artifact) else leaf, args)
        return node.target(*args, **kwargs)


@dataclass(frozen=True)
class Case:
    """Part of a recording, with a value for each input, or None where there is none."""

    recording: Recording
    inputs: Values
    outputs: tuple[Node, ...]
    writes: Mapping[Node, Node] = field(default_factory=dict)  # the new values of inputs

    @functools.cached_property
    def body(self) -> list[Node]:
        return self.recording.needed([*self.outputs, *self.writes.values()], self.inputs)

    @functools.cached_property
    def work(self) -> list[Node]:
        """The nodes whose results can be outputs or inputs in their turn."""
        calls = [node for node in self.body if is_tensor(node) and node.op == "call_function"]
        return [node for node in calls if not is_view(node) and "empty" not in op_name(node)]

    def values(self, nodes: Sequence[Node]) -> list[Any]:
        with plain_modes():
            found = self.recording.evaluate(nodes, self.inputs)
        return [found[node] for node in nodes]

    def results(self) -> list[Any]:
        return self.values([*self.outputs, *self.writes.values()])

    def giving(self, outputs: Iterable[Node]) -> Case:
        return replace(self, outputs=tuple(outputs), writes={})._without_idle_inputs()

    def taking(self, nodes: Iterable[Node]) -> Case:
        """The case in which some nodes are inputs."""
        blank = replace(self, inputs=self.inputs | dict.fromkeys(nodes))._without_idle_inputs()
        if any(value is None for value in self.inputs.values()):
            return blank
        taken = [node for node in blank.inputs if node not in self.inputs]
        return replace(blank, inputs=blank.inputs | dict(zip(taken, map(as_declared, taken, self.values(taken)))))

    def _without_idle_inputs(self) -> Case:
        read = {operand for node in self.body for operand in self.recording.steps[node].operands}
        read.update(self.outputs, self.writes, self.writes.values())
        sizes = {node for node in self.inputs if isinstance(value_of(node), torch.SymInt)}
        return replace(self, inputs={node: value for node, value in self.inputs.items() if node in read | sizes})

    def module(self, fakes: Fakes) -> fx.GraphModule:
        """A new module, in the form that passes and targets take."""
        graph, copies = fx.Graph(), {}
        for node in (*self.inputs, *self.body):
            args, kwargs, _, value = self.recording.steps[node]
            if node in self.inputs:
                copies[node] = graph.placeholder(node.name)
            else:
                args, kwargs = fx.node.map_arg((args, kwargs), copies.__getitem__)
                copies[node] = graph.create_node(node.op, node.target, args, kwargs, node.name)
            kept = ("stack", "symbol") if node in self.inputs else ("stack", "symbol", "effect", "backward")
            copies[node].meta.update({key: node.meta[key] for key in kept if key in node.meta}, val=value)
        inputs, body, outputs = ([copies[node] for node in nodes] for nodes in (self.inputs, self.body, self.outputs))
        writes = {copies[target]: copies[value] for target, value in self.writes.items()}
        with isolated(fakes), plain_modes():
            return extract(GraphBuilder(graph, fakes, self.recording.constants), inputs, body, outputs, writes)

    def results_of(self, run: Any) -> list[Any]:
        """What something that was made from `module` gives, in the order of `results`."""
        written = [list(self.inputs).index(target) for target in self.writes]
        inputs = detached_copies(list(self.inputs.values()), written)
        with plain_modes():
            return [*run(*inputs), *(inputs[at] for at in written)]


def as_declared(node: Node, value: Any) -> Any:
    strides = value_of(node).stride() if isinstance(value, Tensor) else None
    is_static = strides is not None and all(type(stride) is int and stride for stride in strides)
    return with_strides(value, strides) if is_static and strides is not None else value


def interpreted(module: fx.GraphModule) -> Any:
    """A function that runs the module operator by operator."""
    names = [node.target for node in module.graph.find_nodes(op="get_attr")]
    recording, inputs = (
        Recording(module.graph, {key: getattr(module, key) for key in names}),
        placeholders(module.graph),
    )
    outputs = module.graph.output_node().args[0]

    def run(*given: Any) -> list[Any]:
        values = dict(zip(inputs, given))
        body = [node for node in recording.steps if node not in values]
        values |= dict(recording.run(body, values.__getitem__, set(outputs)))
        return list(fx.node.map_arg(outputs, values.__getitem__))

    return run
