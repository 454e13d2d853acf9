"""Runs a captured graph once, on fake tensors, to learn the ATen calls behind it."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder, holds_tensor
from firesteel.graph.functionalize import control_flow
from firesteel.graph.functionalize.aliasing import Alias, Memory
from firesteel.graph.functionalize.autograd_calls import OriginRecorder
from firesteel.graph.functionalize.functionalizer import is_plain
from firesteel.graph.functionalize.refusals import calls_as_eager
from firesteel.graph.functionalize.substitutes import SUBSTITUTES
from firesteel.graph.nodes import UnsupportedError
from firesteel.runtime.modes import Modes
from firesteel.support.fx_nodes import captured_value, placeholders
from firesteel.support.trees import leaves
from firesteel.torch_api import autograd
from firesteel.torch_api.fakes.inference import Fakes
from firesteel.torch_api.symbolic import SYMBOLIC, depends_on_data
from firesteel.torch_api.tracing import is_fake

_STAMPS = ("stack", "recompute", "reentrant")
_ONE_HOT = (torch.nn.functional.one_hot, torch.ops.aten.one_hot, torch.ops.aten.one_hot.default)
# These act on autograd's own graph, which no ATen call shows.
_UNSEEN_EFFECTS = frozenset("backward grad register_hook register_post_accumulate_grad_hook retain_grad".split())


@dataclass
class Input:
    value: Any  # what the traced code was given
    node: Node
    alias: Alias | None = None  # as it was at the start
    requires_grad: bool = False
    history: Any = None  # its grad_fn at the start
    version: int = 0


@dataclass
class Trace:
    """A captured graph's effect on fake tensors, and the ATen graph that is being recorded of it."""

    recorder: OriginRecorder
    start: Modes
    end: Modes
    inputs: list[Input] = field(default_factory=list)
    outputs: tuple[Any, ...] = ()
    timeline: list[tuple[int, dict[str, Any]]] = field(default_factory=list)  # autograd's count at each stamp
    writers: set[Node] = field(default_factory=set)  # the captured calls that write an input

    @property
    def builder(self) -> GraphBuilder:
        return self.recorder.builder

    @property
    def memory(self) -> Memory:
        return self.recorder.memory

    def stack_of(self, function: Any) -> Any:
        """The user's stack at the call that made an autograd node."""
        at = bisect.bisect_right(self.timeline, autograd.sequence_number(function), key=lambda entry: entry[0])
        return self.timeline[max(at - 1, 0)][1].get("stack", ())


def fakes_of(captured: fx.GraphModule) -> Fakes:
    """The fake mode and symbols that the graph was captured with."""
    return Fakes(list(leaves([node.meta.get("example_value") for node in captured.graph.nodes])))


def evaluate(module: fx.GraphModule, inputs: list[Any], call: Callable[[Node, Any, Any], Any]) -> tuple[Any, ...]:
    """Go through a graph, with `call(node, args, kwargs)` giving the value of each call."""
    values = dict(zip(placeholders(module.graph), inputs, strict=True))
    for node in module.graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "output":
            return tuple(args[0])
        if node.op == "get_attr":
            values[node] = getattr(module, node.target)
        elif node.op != "placeholder":
            values[node] = call(node, args, kwargs)
    raise AssertionError("a graph ends with its output")


@calls_as_eager
def invoke(node: Node, args: Any, kwargs: Any) -> Any:
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def is_arithmetic(node: Node, args: Any) -> bool:
    """Whether a captured node is Python's own work on numbers."""
    if not isinstance(node.meta.get("example_value"), (int, float, *SYMBOLIC)) or holds_tensor(args):
        return False
    return any(isinstance(each, SYMBOLIC) for each in leaves(args))


def arithmetic(fakes: Fakes, node: Node, args: Any, kwargs: Any) -> Any:
    """The value of such a node. What was read from a tensor has other symbols now than it had in capture."""
    example = node.meta["example_value"]
    if not isinstance(example, SYMBOLIC) or not depends_on_data(example):
        return example
    if any(isinstance(each, (float, torch.SymFloat)) for each in (example, *leaves(args))):
        return fakes.unknown(example)
    return invoke(node, args, kwargs)


def with_autograd_state(tensor: Tensor, example: Any) -> Tensor:
    if not example.requires_grad:
        return tensor
    with torch.inference_mode(False), torch.enable_grad():
        tensor.requires_grad_()
        return tensor if example.is_leaf else autograd.with_history(tensor)


def trace(
    captured: fx.GraphModule, examples: list[Any], fakes: Fakes, start: Modes, nested: control_flow.Nested
) -> Trace:
    """Record a captured graph. This must run inside `isolated`."""
    builder = GraphBuilder(fx.Graph(), fakes, {})
    result = Trace(OriginRecorder(builder), start, start)
    for position, (node, example) in enumerate(zip(placeholders(captured.graph), examples, strict=True)):
        builder.stamp = {"stack": node.meta.get("stack", ())}
        result.inputs.append(_input(result, position, captured_value(node), example))
    inference, cache = torch.is_inference_mode_enabled(), start.autocast_cache

    def call(node: Node, args: Any, kwargs: Any) -> Any:
        nonlocal cache
        builder.stamp = {key: node.meta[key] for key in _STAMPS if key in node.meta}
        result.timeline.append((autograd.next_sequence_number(), builder.stamp))
        if node.target is torch.set_autocast_cache_enabled:
            (cache,) = args  # the cache stays off here: it would miss a write to a weight
            return None
        if is_arithmetic(node, args):
            return _record_arithmetic(builder, node, args, kwargs)
        if node.target in control_flow.OPERATORS:
            return control_flow.record_control(result.recorder, node, args, nested)
        if getattr(node.target, "__name__", node.target) in _UNSEEN_EFFECTS:
            raise UnsupportedError(f"{node.name} acts on autograd's graph")
        example, earlier_writes = node.meta.get("example_value"), result.memory.input_writes
        substitute = SUBSTITUTES.get(node.target) if isinstance(example, Tensor) else None
        if substitute is None or (value := substitute(node.meta["example_value"].shape, *args, **kwargs)) is None:
            value = invoke(node, args, kwargs)
        if result.memory.input_writes > earlier_writes:
            result.writers.add(node)
        if node.target in _ONE_HOT:  # ATen leaves this check out for fakes
            labels = args[0] if args else next(each for each in kwargs.values() if isinstance(each, Tensor))
            torch.ops.aten._assert_async(((labels >= 0) & (labels < value.shape[-1])).all())
        if builder.check(fakes.new_checks()):
            raise UnsupportedError(f"{node.name} assumes something of a size that the graph cannot compute")
        return value

    with result.recorder:
        result.outputs = evaluate(captured, [each.value for each in result.inputs], call)
    result.end = Modes.current()._replace(autocast_cache=cache)
    if torch.is_inference_mode_enabled() != inference:
        raise UnsupportedError("the graph enters or leaves inference mode")
    return result


def _input(trace: Trace, position: int, fake: Any, example: Any) -> Input:
    builder, name = trace.builder, f"input_{position}"
    if isinstance(fake, (int, float, *SYMBOLIC)):
        return Input(fake, builder.placeholder(name, fake))
    if not is_plain(example) or not (is_fake(example) or autograd.is_ordinary(example)):
        raise UnsupportedError(f"an input of type {type(example).__name__} is not a plain dense tensor")
    with torch.inference_mode(False):
        node = builder.placeholder(name, builder.fakes.like(fake))
        tensor = trace.memory.fresh(node, position)
    alias = trace.memory[tensor]
    tensor = with_autograd_state(tensor, example)
    trace.memory[tensor] = alias
    return Input(tensor, node, alias, tensor.requires_grad, tensor.grad_fn, autograd.version(tensor))


def _record_arithmetic(builder: GraphBuilder, node: Node, args: Any, kwargs: Any) -> Any:
    value = arithmetic(builder.fakes, node, args, kwargs)
    if isinstance(value, SYMBOLIC) and node.target is not operator.getitem:
        if node.op == "call_method":
            raise UnsupportedError(f"the method {node.target} is called on a number")
        builder.add(node.target, args, kwargs, value)
    return value
