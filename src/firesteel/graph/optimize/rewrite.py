"""The driver for rewrite rules. A rule looks at one node and returns a replacement; the driver edits the graph."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.errors import CompilerError
from firesteel.graph.builder import GraphBuilder
from firesteel.graph.functionalize.functionalizer import Recorder
from firesteel.graph.geometry import same_type
from firesteel.graph.nodes import UnsupportedError
from firesteel.graph.optimize.cleanup import supersede
from firesteel.support.fx_nodes import value_of
from firesteel.support.trees import map_leaves
from firesteel.torch_api.operators import Operator

_INHERITED = ("stack", "recompute", "backward")


class Call:
    """A call to be added. Its arguments hold nodes, other calls and constants.

    The target is an ATen operator, or any function of tensors, whose own calls are then recorded.
    """

    def __init__(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.target, self.args, self.kwargs = target, args, kwargs


Replacement: TypeAlias = Call | Node
Rule = Callable[[Node], Replacement | None]


class Rules:
    """A table of rules, by the operator that they look at."""

    def __init__(self) -> None:
        self._table: defaultdict[Any, list[Rule]] = defaultdict(list)

    def __call__(self, *targets: Any) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            for target in targets:
                self._table[target].append(rule)
            return rule

        return register

    def for_target(self, target: Any) -> Sequence[Rule]:
        return self._table.get(target, ())

    def apply(self, builder: GraphBuilder) -> None:
        """Rewrite the graph from top to bottom, and each replacement in its turn."""
        stack = list(reversed(builder.graph.nodes))
        while stack:
            node = stack.pop()
            for rule in self.for_target(node.target) if node.op == "call_function" and node.users else ():
                if (replacement := rule(node)) is not None:
                    results, made = build(builder, node, replacement)
                    if not fits(node, results):
                        raise CompilerError(
                            f"the rule {rule.__name__} changes the shape or dtype of {node.format_node()}"
                        )
                    replace(builder, node, results)
                    stack += reversed(made)
                    break


def build(builder: GraphBuilder, node: Node, replacement: Replacement) -> tuple[Any, list[Node]]:
    """Add a replacement just ahead of `node`. Gives its result, and the nodes that were made for it."""
    move_to(builder, node)
    with builder.graph.inserting_before(node):
        try:
            return _build(builder, replacement), builder.made
        except BaseException:
            builder.forget(builder.made)
            raise


def move_to(builder: GraphBuilder, node: Node) -> None:
    """Have new nodes take after `node`."""
    builder.stamp = {key: node.meta[key] for key in _INHERITED if key in node.meta}
    builder.made = []
    builder.forget_scalars()


def _build(builder: GraphBuilder, value: Any) -> Any:
    if not isinstance(value, Call):
        return value
    args, kwargs = map_leaves(lambda leaf: _build(builder, leaf), (value.args, value.kwargs))
    if isinstance(value.target, Operator):
        return builder.call(value.target, *args, **kwargs)
    if value.target is operator.getitem:
        return builder.item(*args)
    recorder = Recorder(builder)

    def fake(leaf: Any) -> Any:
        if not isinstance(leaf, Node):
            return leaf
        if isinstance(value_of(leaf), Tensor):
            return recorder.memory.fresh(leaf, position=0)
        builder.remember(leaf)
        return value_of(leaf)

    args, kwargs = map_leaves(fake, (args, kwargs))
    with recorder:
        result = value.target(*args, **kwargs)
    if result is NotImplemented:
        raise UnsupportedError(f"{value.target.__name__} does not cover these arguments")
    return recorder.read(result)


def _pairs(node: Node, results: Any) -> list[tuple[Node, Any]]:
    if isinstance(results, Sequence):
        return [(item, results[item.args[1]]) for item in node.users]
    return [(node, results)]


def fits(node: Node, results: Any) -> bool:
    """Whether `results` have the sizes and dtypes of those results of `node` that are in use."""
    for old, new in _pairs(node, results):
        if isinstance(value_of(old), torch.Tensor) and old.users:
            if not isinstance(new, Node) or not same_type(value_of(old), value_of(new)):
                return False
    return True


def replace(builder: GraphBuilder, node: Node, results: Any) -> None:
    """Put `results` in the place of `node`, under its strides, which later views rely on."""
    move_to(builder, node)
    for old, new in _pairs(node, results):
        if old.users:
            with builder.graph.inserting_before(node):
                supersede(old, builder.fit(new, value_of(old)) if isinstance(value_of(old), Tensor) else new)
        builder.graph.erase_node(old)
    if isinstance(results, Sequence):
        builder.graph.erase_node(node)
