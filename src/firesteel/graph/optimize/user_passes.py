"""Runs a user's pass, and brings its result back to the form that later stages rely on."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.node import map_arg

from firesteel.errors import FiresteelError, OptionError
from firesteel.graph.builder import GraphBuilder, input_stores, plain_modes
from firesteel.graph.geometry import same_type
from firesteel.graph.nodes import UnsupportedError, draws, format_type, op_name
from firesteel.graph.optimize.rewrite import NewCall, build, editing, reinfer
from firesteel.passes import Pass, apply, keeps_shapes, name_of
from firesteel.runtime.ops.functional import lstm_layer, on_copies
from firesteel.support.fx_nodes import (
    args_of,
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
from firesteel.support.trees import leaves
from firesteel.torch_api import operators
from firesteel.torch_api.dispatch_modes import real_tensors
from firesteel.torch_api.fakes.inference import Fakes
from firesteel.torch_api.operators import Operator

aten = torch.ops.aten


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
                module = apply(function, module)
        except FiresteelError:
            raise
        except synchronous(Exception) as error:
            raise OptionError(f"The pass {title} raised {error!r}") from error
        if len(placeholders(module.graph)) != len(inputs):
            raise OptionError(f"The pass {title} changed the number of the graph's inputs.")
        for node, original in zip(placeholders(module.graph), inputs):
            node.meta.update(original)
        with editing(module, fakes) as builder:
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
        else:
            user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda each: result if each is node else each)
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
