"""Recorded operations, and the FX graph that they become once the segment's end is known."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from firesteel.support.lines import Stack
from firesteel.torch_api.symbolic import SYMBOLIC_TYPES, constant_of


@dataclass(eq=False, slots=True)
class Step:
    """A call whose arguments may hold other steps. A string names a method, and an input has no target."""

    target: Callable[..., Any] | str | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    example: Any
    stack: Stack
    optional: bool = False  # it cannot fail and has no effects, so it is left out unless something reads it
    meta: dict[str, Any] = field(default_factory=dict)


def substitute(tree: Any, replace: Callable[[Step], Any]) -> Any:
    """Copy an argument, with something else in the place of each step."""
    cls = type(tree)
    if cls is Step:
        return replace(tree)
    if cls is tuple or cls is list:
        return cls([substitute(item, replace) for item in tree])
    if cls is dict:
        return {key: substitute(item, replace) for key, item in tree.items()}
    if cls is slice:
        return slice(*substitute((tree.start, tree.stop, tree.step), replace))
    return tree


def settled(step: Step) -> Any:
    """The step, or its value if it is a number that guards have fixed in the meantime."""
    if type(step.example) is torch.SymInt and (step.optional or step.target is None):
        if type(number := constant_of(step.example)) is int:
            return number
    return step


def needed(steps: Sequence[Step], outputs: Iterable[Step]) -> tuple[list[Step], list[Step]]:
    """The steps that must run, and the steps from outside that they read, both in order of first use."""
    read = dict.fromkeys(outputs)

    def note(step: Step) -> None:
        if settled(step) is step:
            read.pop(step, None)
            read[step] = None

    kept = []
    for step in reversed(steps):
        if step in read or not step.optional:
            read.pop(step, None)
            kept.append(step)
            substitute((step.kwargs, step.args[::-1]), note)
    return kept[::-1], list(read)[::-1]


def build(inputs: Sequence[Step], steps: Sequence[Step], outputs: Sequence[Step]) -> fx.GraphModule:
    from firesteel.torch_api.tracing import graph_module

    graph, nodes, inner = fx.Graph(), dict[Step, fx.Node](), dict[str, fx.GraphModule]()

    def node_of(step: Step) -> Any:
        return nodes[step] if step in nodes else settled(step)

    def named(argument: Any) -> Any:
        if not isinstance(argument, fx.GraphModule):
            return argument
        inner[name := f"graph_{len(inner)}"] = argument
        return graph.get_attr(name)

    for step in inputs:
        nodes[step] = node = graph.placeholder(f"input_{len(nodes)}")
        node.meta.update(step.meta, example_value=step.example, stack=step.stack)
    for step in steps:
        kind = "call_method" if isinstance(step.target, str) else "call_function"
        args, kwargs = substitute((tuple(map(named, step.args)), step.kwargs), node_of)
        nodes[step] = node = graph.create_node(kind, step.target, args, kwargs)
        node.meta.update(step.meta, example_value=step.example, stack=step.stack)
    graph.output(tuple(map(node_of, outputs)))
    return graph_module(graph, inner)


def scalars_in(example: Any) -> list[Any]:
    """The symbolic scalars that an example is, or that describe it."""
    parts = (*example.shape, *example.stride()) if isinstance(example, torch.Tensor) else (example,)
    return [part for part in parts if type(part) in SYMBOLIC_TYPES]
