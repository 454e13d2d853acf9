"""Finds what a captured graph changes, so that a failed call of it can be undone."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from firesteel.graph.builder import isolated
from firesteel.graph.functionalize import control_flow, trace
from firesteel.graph.functionalize.functional_variants import written_arguments
from firesteel.graph.functionalize.refusals import calls_as_eager, refusals_as_unsupported
from firesteel.graph.nodes import UnsupportedError, bind, draws
from firesteel.runtime.transactions.random_streams import Stream
from firesteel.support.fx_nodes import captured_value, placeholders
from firesteel.support.trees import leaves
from firesteel.torch_api import operators
from firesteel.torch_api.dispatch_modes import Observer, real_tensors
from firesteel.torch_api.tracing import storage_key


class Mutations(NamedTuple):
    written: tuple[int, ...]  # positions of inputs
    streams: tuple[Stream, ...]
    writers: frozenset[fx.Node]  # the calls that may write an input


class _Survey(Observer):
    def __init__(self, symbolic: bool) -> None:
        super().__init__()
        self.symbolic = symbolic
        self.written: set[int] = set()
        self.streams: dict[Stream, None] = {}

    @calls_as_eager
    def observe(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operators.is_composite(op):
            with self:
                return operators.expand_composite(op, args, kwargs, symbolic=self.symbolic)
        written = written_arguments(op, args, kwargs)
        if "batch_norm" in operators.name_of(op) and (named := bind(op, args, kwargs)).get("training", True):
            written += [named.get("running_mean"), named.get("running_var")]
        self.written.update(storage_key(each) for each in leaves(written) if each is not None)
        result = op(*args, **kwargs)
        if draws(op, args, kwargs) or op.namespace not in operators.COMPUTING_NAMESPACES:
            self.streams.update((each.device, None) for each in leaves(result) if isinstance(each, Tensor))
        return result


def find_mutations(captured: fx.GraphModule, examples: list[Any]) -> Mutations:
    nodes = list(captured.graph.nodes)
    generators = [each for each in leaves([(node.args, node.kwargs) for node in nodes]) if _is_generator(each)]
    tensors = {position: each for position, each in enumerate(examples) if isinstance(each, Tensor)}
    try:
        with refusals_as_unsupported(Exception):
            written, streams, writers = _survey(captured, examples)
    except UnsupportedError:  # fakes cannot run it, so assume the worst
        written, writers = list(tensors), set(nodes)
        streams = [torch.device("cpu"), *(each.device for each in tensors.values())]
    streams = [stream for stream in dict.fromkeys(streams) if stream.type != "meta"]
    return Mutations(tuple(written), (*streams, *dict.fromkeys(generators)), frozenset(writers))


def streams_of(node: fx.Node) -> list[Stream]:
    """What the branches of a `cond` or a `while_loop` may draw from."""
    named = [each.target for each in node.all_input_nodes if each.op == "get_attr"]
    attributes = [getattr(node.graph.owning_module, name) for name in named]
    branches = [each for each in (*node.args, *attributes) if isinstance(each, fx.GraphModule)]
    effects = [find_mutations(each, [captured_value(given) for given in placeholders(each.graph)]) for each in branches]
    return [stream for each in effects for stream in each.streams]


def _like(fake: Tensor) -> Tensor:
    return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)


def _is_generator(value: Any) -> bool:
    return isinstance(value, torch.Generator)


def _survey(captured: fx.GraphModule, examples: list[Any]) -> tuple[list[int], list[Any], set[fx.Node]]:
    fakes = trace.fakes_of(captured)
    survey, storages = _Survey(fakes.symbolic), dict[int, int]()
    written, writers = set[int](), set[fx.Node]()

    def call(node: fx.Node, args: Any, kwargs: Any) -> Any:
        if trace.is_arithmetic(node, args):
            return trace.arithmetic(fakes, node, args, kwargs)
        if node.target in control_flow.OPERATORS:  # capture lets no branch write, but one may draw
            with real_tensors():
                survey.streams.update(dict.fromkeys(streams_of(node)))
            return tuple(trace.with_autograd_state(_like(each), each) for each in node.meta["example_value"])
        survey.written.clear()
        result = trace.invoke(node, args, kwargs)
        if survey.written and (positions := [at for at, key in storages.items() if key in survey.written]):
            written.update(positions)
            writers.add(node)
        return result

    with isolated(fakes):
        inputs = []
        for position, (node, example) in enumerate(zip(placeholders(captured.graph), examples)):
            value = captured_value(node)
            if isinstance(value, Tensor):
                value = trace.with_autograd_state(_like(value), example)
                storages[position] = storage_key(value)
            inputs.append(value)
        with survey:
            trace.evaluate(captured, inputs, call)
    return sorted(written), list(survey.streams), writers
