"""Recorded operations, and the FX graph that is built from them once the segment's end is known."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from firesteel.support.lines import Stack
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api.symbolic import SYMBOLIC_TYPES, constant_of
from firesteel.torch_api.tracing import graph_module


@dataclass(eq=False, slots=True)
class RecordedOp:
    """A call whose arguments may hold other ops. A string target names a method, and a placeholder has none."""

    target: Callable[..., Any] | str | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    example: Any  # the result on fakes
    stack: Stack
    optional: bool = False  # it cannot fail and has no effects, so it is left out unless something reads it
    meta: dict[str, Any] = field(default_factory=dict)
    saved_bytes: float | None = None  # of memory traffic, if it stands for a NumPy call

    @staticmethod
    def placeholder(example: Any, stack: Stack) -> RecordedOp:
        return RecordedOp(None, (), {}, example, stack)

    def operands(self) -> list[RecordedOp]:
        """List the ops that it reads, without the ints that have become constants."""
        return [each for each in leaves((self.args, self.kwargs), RecordedOp) if folded(each) is each]

    @property
    def function(self) -> Any:
        return getattr(torch.Tensor, self.target) if isinstance(self.target, str) else self.target


def examples_of(arguments: Any) -> Any:
    """Copy nested arguments, replacing each op by its example."""
    return map_leaves(lambda op: op.example, arguments, RecordedOp)


def folded(op: RecordedOp) -> Any:
    """Return the op, or its value if it is an int that guards have fixed since it was recorded."""
    if type(op.example) is torch.SymInt and (op.optional or op.target is None):
        if type(number := constant_of(op.example)) is int:
            return number
    return op


def live_ops(ops: Sequence[RecordedOp], outputs: Iterable[RecordedOp]) -> tuple[list[RecordedOp], list[RecordedOp]]:
    """Drop dead ops. Return the rest, and the outside ops that they read, both in order of first use."""
    read = dict.fromkeys(outputs)
    kept = []
    for op in reversed(ops):
        if op in read or not op.optional:
            read.pop(op, None)
            kept.append(op)
            for operand in leaves((op.kwargs, op.args[::-1]), RecordedOp):
                if folded(operand) is operand:
                    read.pop(operand, None)
                    read[operand] = None
    return kept[::-1], list(read)[::-1]


def build_graph(
    inputs: Sequence[RecordedOp], ops: Sequence[RecordedOp], outputs: Sequence[RecordedOp]
) -> fx.GraphModule:
    graph = fx.Graph()
    nodes: dict[RecordedOp, fx.Node] = {}
    bodies: dict[fx.GraphModule, fx.Node] = {}  # which nodes may share

    def node_of(op: RecordedOp) -> Any:
        return nodes[op] if op in nodes else folded(op)

    def named(argument: Any) -> Any:
        if not isinstance(argument, fx.GraphModule):
            return argument
        if argument not in bodies:
            bodies[argument] = graph.get_attr(f"graph_{len(bodies)}")
        return bodies[argument]

    for op in inputs:
        nodes[op] = node = graph.placeholder(f"input_{len(nodes)}")
        node.meta.update(op.meta, example_value=op.example, stack=op.stack)
    for op in ops:
        kind = "call_method" if isinstance(op.target, str) else "call_function"
        args = map_leaves(node_of, tuple(map(named, op.args)), RecordedOp)
        nodes[op] = node = graph.create_node(kind, op.target, kwargs=map_leaves(node_of, op.kwargs, RecordedOp))
        node.args = args  # `create_node` would take three times as long to scan them
        node.meta.update(op.meta, example_value=op.example, stack=op.stack)
    graph.output(tuple(map(node_of, outputs)))
    return graph_module(graph, {str(node.target): body for body, node in bodies.items()})


def scalars_in(example: Any) -> list[Any]:
    """List the symbolic sizes and strides of a fake, or the example itself if it is a symbolic scalar."""
    parts = (*example.shape, *example.stride()) if isinstance(example, torch.Tensor) else (example,)
    return [part for part in parts if type(part) in SYMBOLIC_TYPES]
