"""Finds what a captured graph changes, so that a failed call of it can be undone."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from firesteel.graph import trace
from firesteel.graph.nodes import bind, draws, leaves
from firesteel.graph.twins import written_arguments
from firesteel.runtime.transaction import Stream
from firesteel.torch_api import operators
from firesteel.torch_api.fake_kernels import Observer, storage_key


class Effects(NamedTuple):
    written: tuple[int, ...]  # positions of inputs
    streams: tuple[Stream, ...]


class _Survey(Observer):
    def __init__(self, symbolic: bool) -> None:
        super().__init__()
        self.symbolic = symbolic
        self.written: set[int] = set()
        self.streams: dict[Stream, None] = {}

    def observe(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operators.is_composite(op):
            with self:
                return operators.expand_composite(op, args, kwargs, symbolic=self.symbolic)
        written = written_arguments(op, args, kwargs)
        if "batch_norm" in operators.name_of(op) and (named := bind(op, args, kwargs)).get("training", True):
            written += [named.get("running_mean"), named.get("running_var")]
        self.written.update(storage_key(each) for each in leaves(written) if each is not None)
        result = op(*args, **kwargs)
        if draws(op, args, kwargs) or op.namespace not in ("aten", "prim", "prims"):
            self.streams.update((each.device, None) for each in leaves(result) if isinstance(each, Tensor))
        return result


def effects_of(captured: fx.GraphModule, examples: list[Any]) -> Effects:
    nodes = list(captured.graph.nodes)
    generators = [each for each in leaves([(node.args, node.kwargs) for node in nodes]) if _is_generator(each)]
    tensors = {position: each for position, each in enumerate(examples) if isinstance(each, Tensor)}
    try:
        written, streams = _survey(captured, examples)
    except Exception:  # fakes cannot run it, so assume the worst
        written, streams = list(tensors), [torch.device("cpu"), *(each.device for each in tensors.values())]
    streams = [stream for stream in dict.fromkeys(streams) if stream.type != "meta"]
    return Effects(tuple(written), (*streams, *dict.fromkeys(generators)))


def _is_generator(value: Any) -> bool:
    return isinstance(value, torch.Generator)


def _survey(captured: fx.GraphModule, examples: list[Any]) -> tuple[list[int], list[Any]]:
    fakes = trace.fakes_of(captured)
    survey = _Survey(fakes.symbolic)

    def call(node: fx.Node, args: Any, kwargs: Any) -> Any:
        if trace.is_arithmetic(node, args):
            return trace.arithmetic(fakes, node, args, kwargs)
        return trace.invoke(node, args, kwargs)

    with trace.isolated(fakes):
        inputs, storages = [], {}
        for position, (node, example) in enumerate(zip(trace.placeholders(captured), examples)):
            value = trace.input_value(node)
            if isinstance(value, Tensor):
                value = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
                value = trace.with_autograd_state(value, example)
                storages[position] = storage_key(value)
            inputs.append(value)
        with survey:
            trace.evaluate(captured, inputs, call)
    return [position for position, key in storages.items() if key in survey.written], list(survey.streams)
