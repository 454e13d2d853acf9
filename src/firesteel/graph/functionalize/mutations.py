"""Finds what a graph that runs as captured may change, so that a failed call of it can be undone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.graph.builder import isolated
from firesteel.graph.functionalize.control_flow import OPERATORS
from firesteel.graph.functionalize.functionalizer import Args, Kwargs, written_arguments
from firesteel.graph.functionalize.trace import (
    arithmetic_value,
    calls_as_eager,
    fakes_of,
    is_arithmetic,
    refusals_as_unsupported,
    with_autograd_state,
)
from firesteel.graph.nodes import UnsupportedError, bind_arguments, draws
from firesteel.runtime.transactions.random_streams import Stream
from firesteel.support.fx_nodes import captured_value, invoke, placeholders, run_graph
from firesteel.support.trees import leaves
from firesteel.torch_api import operators
from firesteel.torch_api.dispatch_modes import Observer, real_tensors
from firesteel.torch_api.operators import Operator
from firesteel.torch_api.tracing import storage_key


class Mutations(NamedTuple):
    written: tuple[int, ...]  # positions of inputs
    streams: tuple[Stream, ...]
    writers: frozenset[Node]  # the calls that may write an input


class _MutationObserver(Observer):
    def __init__(self, symbolic: bool) -> None:
        super().__init__()
        self.symbolic = symbolic
        self.written: set[int] = set()  # storage keys
        self.streams: list[Stream] = []

    @calls_as_eager
    def observe(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        if operators.is_composite(op):
            with self:
                return operators.expand_composite(op, args, kwargs, symbolic=self.symbolic)
        written = written_arguments(op, args, kwargs)
        if "batch_norm" in operators.name_of(op) and (named := bind_arguments(op, args, kwargs)).get("training", True):
            written += [named.get("running_mean"), named.get("running_var")]
        self.written.update(map(storage_key, leaves(written, Tensor)))
        result = op(*args, **kwargs)
        if draws(op, args, kwargs) or op.namespace not in operators.COMPUTING_NAMESPACES:
            self.streams += [each.device for each in leaves(result, Tensor)]
        return result


def find_mutations(captured: fx.GraphModule, examples: list[Any]) -> Mutations:
    nodes = list(captured.graph.nodes)
    try:
        with refusals_as_unsupported(Exception):
            found = _observe(captured, examples)
    except UnsupportedError:  # fakes cannot run it, so assume the worst
        devices = {position: each.device for position, each in enumerate(examples) if isinstance(each, Tensor)}
        found = Mutations(tuple(devices), (torch.device("cpu"), *devices.values()), frozenset(nodes))
    streams = [each for each in found.streams if not (isinstance(each, torch.device) and each.type == "meta")]
    streams += leaves([(node.args, node.kwargs) for node in nodes], torch.Generator)
    return found._replace(streams=tuple(dict.fromkeys(streams)))


def branch_streams(node: Node) -> list[Stream]:
    """Return the random streams that the branches of a `cond` or a `while_loop` may draw from."""
    attributes = [invoke(each, (), {}) for each in node.all_input_nodes if each.op == "get_attr"]
    streams: list[Stream] = []
    for branch in leaves((node.args, attributes), fx.GraphModule):
        streams += find_mutations(branch, list(map(captured_value, placeholders(branch.graph)))).streams
    return streams


def _like(fake: Tensor) -> Tensor:
    return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)


def _observe(captured: fx.GraphModule, examples: list[Any]) -> Mutations:
    fakes = fakes_of(captured)
    observer = _MutationObserver(fakes.symbolic)
    written: set[int] = set()
    writers: set[Node] = set()

    def call(node: Node, args: Args, kwargs: Mapping[str, Any]) -> Any:
        if is_arithmetic(node, args):
            return arithmetic_value(fakes, node, args, kwargs)
        if node.target in OPERATORS:  # capture lets no branch write, but one may draw
            with real_tensors():
                observer.streams += branch_streams(node)
            return tuple(with_autograd_state(_like(each), each) for each in captured_value(node))
        observer.written.clear()
        result = invoke(node, args, kwargs)
        if observer.written and (positions := [at for at, key in storages.items() if key in observer.written]):
            written.update(positions)
            writers.add(node)
        return result

    with isolated(fakes):
        inputs = [
            with_autograd_state(_like(value), example) if isinstance(value, Tensor) else value
            for value, example in zip(map(captured_value, placeholders(captured.graph)), examples)
        ]
        storages = {at: storage_key(each) for at, each in enumerate(inputs) if isinstance(each, Tensor)}
        with observer:
            run_graph(captured.graph, inputs, call)
    return Mutations(tuple(sorted(written)), tuple(observer.streams), frozenset(writers))
