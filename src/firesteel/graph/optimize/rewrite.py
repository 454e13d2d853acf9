"""The tools that passes are written with: edits of a whole graph, and rules that each rewrite one node."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import fx
from torch.fx import Node
from torch.fx.node import map_arg

from firesteel.errors import CompilerError
from firesteel.graph.builder import GraphBuilder, isolated, plain_modes, unalias_results
from firesteel.graph.functionalize.functionalizer import Functionalizer
from firesteel.graph.geometry import same_type
from firesteel.passes import Pass, keeps_shapes
from firesteel.passes.shapes import is_decided_by_data
from firesteel.support.fx_nodes import args_of, invoke, is_tensor, meta, operand, tensor_of, value_of
from firesteel.support.interrupts import synchronous
from firesteel.support.trees import map_leaves
from firesteel.torch_api.fakes.inference import Fakes
from firesteel.torch_api.operators import Operator

aten = torch.ops.aten
Edit: TypeAlias = Callable[[GraphBuilder], None]  # a pass that changes the builder's graph in place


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
    before = {node.target: operator.attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")}
    builder = GraphBuilder(graph, fakes, dict(before))
    with isolated(fakes), plain_modes():
        yield builder
        unalias_results(builder)
    after = {node.target for node in graph.find_nodes(op="get_attr")}
    for name in before.keys() - after:
        if "." not in name:
            delattr(module, name)
    for name in after - before.keys():
        setattr(module, name, builder.constants[name])
    module.recompile()


def reinfer(builder: GraphBuilder, node: Node) -> None:
    """Infer a node's value again, after its operands have changed. The builder must stand ahead of it."""
    if node.target is aten.view.default:
        try:
            builder.fakes.run(node.target, map_arg(node.args, value_of), {})
        except synchronous(RuntimeError, ValueError):  # the new strides allow no such view
            node.update_arg(0, builder.contiguous(operand(node)))
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    if not hasattr(node.target, "namespace"):  # not an operator
        meta(node)["val"] = invoke(node, args, kwargs)
    elif "val" not in meta(node) or not is_decided_by_data(node):
        meta(node)["val"] = builder.fakes.run(node.target, args, kwargs)


def supersede(old: Node, new: Node) -> None:
    """Put `new` in the place of `old`, and leave a note, since a second derivative may ask for the old value."""
    old.replace_all_uses_with(new)
    meta(old)["replaced_by"] = new


def replace(builder: GraphBuilder, node: Node, results: Any) -> None:
    """Put a node, or one for each item, in the place of `node`. They get its strides, which later views rely on."""
    with builder.before(node):
        for old, new in _pairs(node, results):
            if old.users:
                supersede(old, builder.fit(new, tensor_of(old)) if is_tensor(old) else new)
            if old is not node:
                builder.graph.erase_node(old)
    builder.graph.erase_node(node)


def _pairs(node: Node, results: Any) -> list[tuple[Node, Any]]:
    if isinstance(results, Sequence):
        return [(item, results[args_of(item)[1]]) for item in node.users]
    return [(node, results)]


# Rules


class NewCall:
    """A call to be added. Its arguments hold nodes, other new calls and constants.

    The target is an ATen operator, or any function of tensors, whose own calls are then recorded.
    """

    def __init__(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.target = target
        self.args = args
        self.kwargs = kwargs


RewriteRule = Callable[[Node], NewCall | Node | None]  # gives a node's replacement, or None to leave it


class RuleSet:
    """A table of rules, by the operator that they look at. Call it to make a decorator that adds one."""

    def __init__(self) -> None:
        self._table: defaultdict[object, list[RewriteRule]] = defaultdict(list)

    def __call__(self, *targets: object) -> Callable[[RewriteRule], RewriteRule]:
        def register(rule: RewriteRule) -> RewriteRule:
            for target in targets:
                self._table[target].append(rule)
            return rule

        return register

    def apply(self, builder: GraphBuilder) -> None:
        """Rewrite the graph from top to bottom, and each replacement as soon as it is made."""
        stack = list(reversed(builder.graph.nodes))
        while stack:
            node = stack.pop()
            for rule in self._table.get(node.target, ()) if node.op == "call_function" and node.users else ():
                if (replacement := rule(node)) is not None:
                    results = build(builder, node, replacement)
                    if not all(_has_same_type(old, new) for old, new in _pairs(node, results) if old.users):
                        raise CompilerError(f"the rule {rule.__name__} changes the type of {node.format_node()}")
                    stack += reversed(builder.added)
                    replace(builder, node, results)
                    break


def _has_same_type(old: Node, new: object) -> bool:
    return not is_tensor(old) or (is_tensor(new) and same_type(tensor_of(old), tensor_of(new)))


def build(builder: GraphBuilder, node: Node, replacement: NewCall | Node) -> Any:
    """Add a replacement just ahead of `node`, and return its result: a node, or nested ones."""
    with builder.before(node):
        return _build(builder, replacement) if isinstance(replacement, NewCall) else replacement


def _build(builder: GraphBuilder, call: NewCall) -> Any:
    args, kwargs = map_leaves(lambda inner: _build(builder, inner), (call.args, call.kwargs), NewCall)
    if isinstance(call.target, Operator):
        return builder.call(call.target, *args, **kwargs)
    functionalizer = Functionalizer(builder)

    def fake(node: Node) -> object:
        if is_tensor(node):
            return functionalizer.aliases.fresh(node, position=0)
        builder.remember(node)
        return value_of(node)

    args, kwargs = map_leaves(fake, (args, kwargs), Node)
    with functionalizer:
        result = call.target(*args, **kwargs)
    return functionalizer.read(result)
