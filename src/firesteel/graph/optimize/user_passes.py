"""Runs a user's pass, and brings what it gives back to the form that later stages count on."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.errors import FiresteelError, OptionError
from firesteel.graph.builder import GraphBuilder, holds_tensor, plain_modes
from firesteel.graph.geometry import same_type
from firesteel.graph.nodes import UnsupportedError, draws, format_type, op_name
from firesteel.graph.optimize.editing import add_constant, editing, move_to, recompute
from firesteel.graph.optimize.rewrite import Call, build
from firesteel.passes import Pass
from firesteel.passes.chaining import apply, keeps_shapes, name_of
from firesteel.runtime.ops.functional import on_copies
from firesteel.support.fx_nodes import has_effect, is_tensor, placeholders, value_of
from firesteel.support.interrupts import synchronous
from firesteel.torch_api import operators
from firesteel.torch_api.dispatch_modes import real_tensors
from firesteel.torch_api.fakes.inference import Fakes

aten = torch.ops.aten


def adopted(function: Pass, fakes: Fakes) -> Pass:
    """The pass may add any functional call on tensors, leave shapes stale, and return a new module."""
    title = name_of(function)

    def run(module: fx.GraphModule) -> fx.GraphModule:
        inputs = [dict(node.meta) for node in placeholders(module.graph)]
        outputs = [value_of(each) if isinstance(each, Node) else each for each in module.graph.output_node().args[0]]
        targets = {node.target for node in module.graph.nodes}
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
        for node, meta in zip(placeholders(module.graph), inputs):
            node.meta.update(meta)
        with editing(module, fakes) as builder:
            for node in list(module.graph.nodes)[len(inputs) : -1]:
                try:
                    _adopt(builder, node, targets)
                except synchronous(UnsupportedError, RuntimeError, TypeError, ValueError) as error:
                    raise OptionError(f"The pass {title} left `{node.format_node()}`, which fails: {error}") from error
            _restore_outputs(builder, outputs, title)
        return module

    run.__name__ = title
    run.__wrapped__ = function  # type: ignore[attr-defined]
    return keeps_shapes(run)


def _adopt(builder: GraphBuilder, node: Node, targets: set[Any]) -> None:
    """`targets` are those that the graph had before the pass."""
    if "stack" not in node.meta:
        neighbours = [each for each in (*node.users, *node.all_input_nodes) if "stack" in each.meta]
        node.meta["stack"] = neighbours[0].meta["stack"] if neighbours else ()
    target = _method(node.target) if node.op == "call_method" else node.target
    if node.op == "call_module":
        raise UnsupportedError("a graph calls functions, and no modules")
    if node.op == "get_attr":
        with real_tensors():
            constant = builder.constants[node.target].detach()
        with move_to(builder, node):
            _swap(builder, node, add_constant(builder, constant, builder.fakes.like(constant)))
    elif target is aten.copy_.default and target in targets and node.args[0].op == "placeholder" and not node.users:
        node.meta.update(val=value_of(node.args[0]), effect=True)
    elif (target in targets and "val" in node.meta) or (target is operator.getitem and not is_tensor(node.args[0])):
        if not has_effect(node) and (target is operator.getitem or (op_name(node) and holds_tensor(value_of(node)))):
            with move_to(builder, node):
                recompute(builder, node)
            node.meta["effect"] = draws(target, node.args, node.kwargs)
    elif target in targets and getattr(target, "__module__", None) == on_copies.__module__:
        with move_to(builder, node):
            _swap(builder, node, builder.call(target, *node.args, **node.kwargs))
    elif (isinstance(target, operators.Operator) and operators.written_parameters(target)) or _is_in_place(node):
        raise UnsupportedError("the graph is functional, so nothing in it may write a tensor")
    else:
        recorded = Call(functools.partial(target), *node.args, **node.kwargs)  # as a function, so composites expand
        _swap(builder, node, build(builder, node, recorded)[0])


def _method(method: str) -> Any:
    return lambda receiver, *args, **kwargs: getattr(receiver, method)(*args, **kwargs)


def _is_in_place(node: Node) -> bool:
    called = str(getattr(node.target, "__name__", node.target))
    return "out" in node.kwargs or (
        called.endswith("_") and not called.endswith("__") and called not in ("and_", "or_")
    )


def _swap(builder: GraphBuilder, node: Node, result: Any) -> None:
    with move_to(builder, node):
        result = fx.node.map_aggregate(result, builder.scalar)
    for user in list(node.users):
        if isinstance(result, (tuple, list)) and user.target is operator.getitem and user.args[0] is node:
            user.target, user.args = _itself, (result[user.args[1]],)
        else:
            user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), lambda n: result if n is node else n)
    builder.graph.erase_node(node)


def _itself(value: Any) -> Any:
    return value


def _restore_outputs(builder: GraphBuilder, examples: list[Any], title: str) -> None:
    end = builder.graph.output_node()
    results = list(end.args[0]) if isinstance(end.args[0], (tuple, list)) else [end.args[0]]
    if len(results) != len(examples):
        raise OptionError(f"The pass {title} changed the number of the graph's outputs.")
    writes = builder.graph.find_nodes(op="call_function", target=aten.copy_.default)
    for at, (node, example) in enumerate(zip(results, examples)):
        if isinstance(example, Tensor):
            if not is_tensor(node) or not same_type(value_of(node), example):
                given = format_type(value_of(node)) if isinstance(node, Node) else repr(node)
                raise OptionError(f"The pass {title} changed output {at} from {format_type(example)} to {given}.")
            with move_to(builder, writes[0] if writes else end):
                results[at] = builder.fit(node, example)
    end.args = (tuple(results),)
