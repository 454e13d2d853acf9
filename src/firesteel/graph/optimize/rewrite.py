"""Runs passes: edits of a whole graph, rules that each rewrite one node, and the user's own."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.node import map_arg

from firesteel.errors import CompilerError, FiresteelError, OptionError
from firesteel.graph.builder import GraphBuilder, input_stores, isolated, plain_modes, unalias_results
from firesteel.graph.functionalize.functionalizer import Functionalizer
from firesteel.graph.geometry import equal, same_type, size_hint
from firesteel.graph.nodes import UnsupportedError, draws, format_type, op_name
from firesteel.passes import Pass, apply, is_decided_by_data, keeps_shapes, name_of
from firesteel.runtime.ops.experts import expert_mm
from firesteel.runtime.ops.functional import lstm_layer, on_copies
from firesteel.runtime.ops.quantized import quantized_mm
from firesteel.support.fx_nodes import (
    Body,
    args_of,
    bodies_of,
    has_effect,
    invoke,
    is_tensor,
    meta,
    operand,
    outputs_of,
    placeholders,
    stack_of,
    tensor_of,
    value_of,
)
from firesteel.support.interrupts import synchronous
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api import operators
from firesteel.torch_api.dispatch_modes import real_tensors
from firesteel.torch_api.fakes.inference import Fakes
from firesteel.torch_api.operators import Operator

aten = torch.ops.aten
Edit: TypeAlias = Callable[[GraphBuilder], None]  # a pass that changes the builder's graph in place


def as_pass(name: str, edit: Edit, fakes: Fakes) -> Pass:
    def run(module: fx.GraphModule) -> fx.GraphModule:
        with _editing(module, fakes) as builder:
            edit(builder)
        return module

    run.__name__ = name
    return keeps_shapes(run)


@contextmanager
def _editing(module: fx.GraphModule, fakes: Fakes) -> Iterator[GraphBuilder]:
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


def _can_stand_for(new: Tensor, old: Tensor) -> bool:
    """A size that guards have fixed at 1, such as `(n - 5) // 2 + 1`, is a plain 1 in some fakes and not in others."""
    if same_type(new, old):
        return True
    return (new.dtype, new.device, new.ndim) == (old.dtype, old.device, old.ndim) and all(
        equal(a, b) or (size_hint(a) == size_hint(b) == 1 and bool(a == b)) for a, b in zip(new.shape, old.shape)
    )


def _pairs(node: Node, results: Any) -> list[tuple[Node, Any]]:
    if isinstance(results, Sequence):
        return [(item, results[args_of(item)[1]]) for item in node.users]
    return [(node, results)]


# Rules


class NewCall:
    """A call to be added. Its arguments hold nodes, other new calls and constants.

    The target is an ATen operator, `quantized_mm` or `expert_mm`, or any function of tensors, whose calls are recorded.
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
                    read = [(old, new) for old, new in _pairs(node, results) if old.users and is_tensor(old)]
                    if not all(is_tensor(new) and _can_stand_for(tensor_of(new), tensor_of(old)) for old, new in read):
                        raise CompilerError(f"the rule {rule.__name__} changes the type of {node.format_node()}")
                    stack += reversed(builder.added)
                    replace(builder, node, results)
                    break


def build(builder: GraphBuilder, node: Node, replacement: NewCall | Node) -> Any:
    """Add a replacement just ahead of `node`, and return its result: a node, or nested ones."""
    with builder.before(node):
        return _build(builder, replacement) if isinstance(replacement, NewCall) else replacement


def _build(builder: GraphBuilder, call: NewCall) -> Any:
    args, kwargs = map_leaves(lambda inner: _build(builder, inner), (call.args, call.kwargs), NewCall)
    if isinstance(call.target, Operator) or call.target in (quantized_mm, expert_mm):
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


# A user's pass, whose result is brought back to the form that later stages rely on


def as_user_pass(function: Pass, fakes: Fakes) -> Pass:
    """Wrap a pass that may add any functional call on tensors, leave shapes stale, and return a new module."""
    title = name_of(function)

    def run(module: fx.GraphModule) -> fx.GraphModule:
        inputs = [dict(node.meta) for node in placeholders(module.graph)]
        outputs = list(map_arg(outputs_of(module.graph), value_of))
        old_targets = {node.target for node in module.graph.nodes}
        module.meta["functional"] = True
        try:
            with plain_modes():
                module = _bodies_as_arguments(apply(function, _bodies_as_attributes(module)))
        except FiresteelError:
            raise
        except synchronous(Exception) as error:
            raise OptionError(f"The pass {title} raised {error!r}") from error
        if len(placeholders(module.graph)) != len(inputs):
            raise OptionError(f"The pass {title} changed the number of the graph's inputs.")
        for node, original in zip(placeholders(module.graph), inputs):
            node.meta.update(original)
        with _editing(module, fakes) as builder:
            for node in list(module.graph.nodes)[len(inputs) : -1]:
                try:
                    _normalize(builder, node, old_targets)
                except synchronous(UnsupportedError, RuntimeError, TypeError, ValueError) as error:
                    raise OptionError(f"The pass {title} left `{node.format_node()}`, which fails: {error}") from error
            _restore_outputs(builder, outputs, title)
        return module

    run.__name__ = title
    run.__wrapped__ = function  # type: ignore[attr-defined]
    return keeps_shapes(run)


def _bodies_as_attributes(module: fx.GraphModule) -> fx.GraphModule:
    """FX can print and run a graph only if its bodies are attributes of the module."""
    for node in module.graph.nodes:
        for body in bodies_of(node):
            setattr(module, body.name, body)
            with module.graph.inserting_before(node):
                node.update_arg(node.args.index(body), module.graph.create_node("get_attr", body.name))  # type: ignore[arg-type]
    return module


def _bodies_as_arguments(module: fx.GraphModule) -> fx.GraphModule:
    for node in module.graph.find_nodes(op="get_attr"):
        if type(body := invoke(node, (), {})) is Body:
            _substitute_in_users(node, body)
            module.graph.erase_node(node)
    return module


def _substitute_in_users(node: Node, value: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda each: value if each is node else each)


def _normalize(builder: GraphBuilder, node: Node, old_targets: set[object]) -> None:
    """Give a node a user line and a fresh value, or replace it by the ATen calls that it makes."""
    if "stack" not in meta(node):
        neighbours = [each for each in (*node.users, *node.all_input_nodes) if "stack" in meta(each)]
        meta(node)["stack"] = stack_of(neighbours[0]) if neighbours else ()
    target = node.target
    was_there = node.op == "call_function" and target in old_targets
    if node.op == "call_module":
        raise UnsupportedError("a graph calls functions, and no modules")
    if node.op == "get_attr":
        with real_tensors():
            constant = builder.constants[str(target)].detach()
        with builder.before(node):
            replacement = builder.constant(constant, builder.fakes.like(constant))
        _substitute(builder, node, replacement)
    elif was_there and target is aten.copy_.default and operand(node).op == "placeholder" and not node.users:
        meta(node).update({"val": value_of(operand(node)), "effect": True})
    elif (was_there and "val" in meta(node)) or (target is operator.getitem and not is_tensor(node.args[0])):
        gives_tensors = op_name(node) and list(leaves(value_of(node), Tensor))
        if not has_effect(node) and (target is operator.getitem or gives_tensors):
            with builder.before(node):
                reinfer(builder, node)
            meta(node)["effect"] = draws(target, node.args, node.kwargs)
    elif was_there and target in (on_copies, lstm_layer):
        with builder.before(node):
            replacement = builder.call(target, *node.args, **node.kwargs)
        _substitute(builder, node, replacement)
    elif _writes_a_tensor(node):
        raise UnsupportedError("the graph is functional, so nothing in it may write a tensor")
    else:  # as a function even if it is an operator, so that composites expand
        call = NewCall(lambda args, kwargs: invoke(node, args, kwargs), node.args, node.kwargs)
        _substitute(builder, node, build(builder, node, call))


def _writes_a_tensor(node: Node) -> bool:
    if "out" in node.kwargs or (isinstance(node.target, Operator) and operators.written_parameters(node.target)):
        return True
    name = str(getattr(node.target, "__name__", node.target))
    return name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")


def _substitute(builder: GraphBuilder, node: Node, result: Any) -> None:
    """Replace a node by a nested value, which may hold nodes, symbolic scalars and constants."""
    with builder.before(node):
        result = fx.node.map_aggregate(result, builder.scalar)
    for user in list(node.users):
        if isinstance(result, (tuple, list)) and user.target is operator.getitem and user.args[0] is node:
            user.args = (result[args_of(user)[1]],)
            user.target = _identity
    _substitute_in_users(node, result)
    builder.graph.erase_node(node)


def _identity(value: object) -> object:
    return value


def _restore_outputs(builder: GraphBuilder, examples: list[Any], title: str) -> None:
    """Check the outputs' types against those from before the pass, and restore their strides."""
    graph = builder.graph
    returned = outputs_of(graph)
    results = list(returned) if isinstance(returned, (tuple, list)) else [returned]
    if len(results) != len(examples):
        raise OptionError(f"The pass {title} changed the number of the graph's outputs.")
    end = [*input_stores(graph), graph.output_node()][0]
    for at, (node, example) in enumerate(zip(results, examples)):
        if isinstance(example, Tensor):
            if not is_tensor(node) or not same_type(tensor_of(node), example):
                given = format_type(value_of(node)) if isinstance(node, Node) else repr(node)
                raise OptionError(f"The pass {title} changed output {at} from {format_type(example)} to {given}.")
            with builder.before(end):
                results[at] = builder.fit(node, example)
    graph.output_node().args = (tuple(results),)
