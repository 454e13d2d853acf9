"""Runs a captured graph once, on fake tensors, to record the ATen calls behind it."""

from __future__ import annotations

import bisect
import operator
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.graph.builder import GraphBuilder, holds_tensor
from firesteel.graph.functionalize.aliasing import Alias
from firesteel.graph.functionalize.autograd_calls import AutogradTracer, GradFn
from firesteel.graph.functionalize.control_flow import OPERATORS, BranchCompiler, record_control_flow
from firesteel.graph.functionalize.functionalizer import Args, Functionalizer, is_strided
from firesteel.graph.functionalize.substitutes import SUBSTITUTES
from firesteel.graph.nodes import UnsupportedError
from firesteel.runtime.modes import Modes
from firesteel.support.fx_nodes import captured_value, invoke, placeholders, provenance_of, run_graph, stack_of
from firesteel.support.interrupts import synchronous
from firesteel.support.lines import Stack, is_own
from firesteel.support.trees import leaves
from firesteel.torch_api import autograd
from firesteel.torch_api.fakes import mode
from firesteel.torch_api.fakes.inference import Fakes
from firesteel.torch_api.fakes.mode import is_limit_of_fakes
from firesteel.torch_api.symbolic import SYMBOLIC, depends_on_data
from firesteel.torch_api.tracing import is_fake

_ONE_HOT = (torch.nn.functional.one_hot, torch.ops.aten.one_hot, torch.ops.aten.one_hot.default)
# These act on autograd's own graph, which no ATen call shows.
_AUTOGRAD_EFFECTS = frozenset("backward grad register_hook register_post_accumulate_grad_hook retain_grad".split())


@dataclass
class TracedInput:
    """An input of the graph. All but `value` describe it as it was at the start."""

    value: Any  # the fake tensor or the scalar that the traced code was given
    node: Node
    alias: Alias | None = None  # None for a scalar
    requires_grad: bool = False
    history: GradFn = None
    version: int = 0

    @property
    def is_written(self) -> bool:
        return self.alias is not None and bool(self.alias.storage.writes)

    @property
    def counts_a_write(self) -> bool:
        """Whether its version has changed. A write through `.data`, or by a batch norm, does not change it."""
        return autograd.version(self.value) != self.version

    @property
    def gains_history(self) -> bool:
        """Whether autograd recorded a write to it."""
        return self.alias is not None and self.value.grad_fn is not self.history


class Trace:
    """A captured graph's effect on fake tensors, and the ATen graph that is being recorded of it."""

    def __init__(self, fakes: Fakes, start: Modes) -> None:
        self.builder = GraphBuilder(fx.Graph(), fakes, {})
        self.tracer = AutogradTracer(self.builder)
        self.aliases = self.tracer.aliases
        self.start = self.end = start  # the thread's modes
        self.inputs: list[TracedInput] = []
        self.outputs: tuple[Any, ...] = ()
        self.writers: set[Node] = set()  # the captured calls that write an input
        self.timeline: list[tuple[int, Stack]] = []  # autograd's sequence number at each captured call

    def stack_at(self, function: GradFn) -> Stack:
        """Return the user's stack at the call that made an autograd function."""
        at = bisect.bisect_right(self.timeline, autograd.sequence_number(function), key=lambda entry: entry[0])
        return self.timeline[max(at - 1, 0)][1]


def fakes_of(captured: fx.GraphModule) -> Fakes:
    """Return the fake mode and the symbols that a graph was captured with."""
    return Fakes(list(leaves([captured_value(node) for node in captured.graph.nodes])))


def trace(captured: fx.GraphModule, examples: list[Any], fakes: Fakes, start: Modes, branches: BranchCompiler) -> Trace:
    """Record a captured graph. This must run inside `isolated`."""
    traced = Trace(fakes, start)
    builder = traced.builder
    for node, example in zip(placeholders(captured.graph), examples, strict=True):
        builder.provenance = {"stack": stack_of(node)}
        traced.inputs.append(_new_input(traced, captured_value(node), example))
    inference = torch.is_inference_mode_enabled()
    autocast_cache = start.autocast_cache

    def call(node: Node, args: Args, kwargs: Mapping[str, Any]) -> Any:
        nonlocal autocast_cache
        if node.op == "get_attr":
            return invoke(node, args, kwargs)
        builder.provenance = provenance_of(node)
        traced.timeline.append((autograd.next_sequence_number(), stack_of(node)))
        if node.target is torch.set_autocast_cache_enabled:
            (autocast_cache,) = args  # the cache stays off here: it would miss a write to a weight
            return None
        if is_arithmetic(node, args):
            return _record_arithmetic(builder, node, args, kwargs)
        if node.target in OPERATORS:
            return record_control_flow(traced.tracer, node, args, branches)
        return _record_call(traced, node, args, kwargs)

    with traced.tracer:
        traced.outputs = tuple(run_graph(captured.graph, [each.value for each in traced.inputs], call))
    traced.end = Modes.current()._replace(autocast_cache=autocast_cache)
    if torch.is_inference_mode_enabled() != inference:
        raise UnsupportedError("the graph enters or leaves inference mode")
    return traced


def _new_input(traced: Trace, fake: Any, example: Any) -> TracedInput:
    builder = traced.builder
    position = len(traced.inputs)
    if isinstance(fake, (int, float, *SYMBOLIC)):
        return TracedInput(fake, builder.placeholder(f"input_{position}", fake))
    if not is_strided(example) or not (is_fake(example) or autograd.is_ordinary(example)):
        raise UnsupportedError(f"an input of type {type(example).__name__} is not a plain dense tensor")
    with torch.inference_mode(False):
        node = builder.placeholder(f"input_{position}", builder.fakes.like(fake))
        tensor = traced.aliases.fresh(node, position)
    alias = traced.aliases[tensor]
    tensor = with_autograd_state(tensor, example)
    traced.aliases[tensor] = alias
    return TracedInput(tensor, node, alias, tensor.requires_grad, tensor.grad_fn, autograd.version(tensor))


def with_autograd_state(tensor: Tensor, example: Tensor) -> Tensor:
    """Make a fake require gradients, and be a leaf, just if `example` does and is."""
    if not example.requires_grad:
        return tensor
    with torch.inference_mode(False), torch.enable_grad():
        tensor.requires_grad_()
        return tensor if example.is_leaf else autograd.with_history(tensor)


def _record_call(traced: Trace, node: Node, args: Args, kwargs: Mapping[str, Any]) -> Any:
    if getattr(node.target, "__name__", node.target) in _AUTOGRAD_EFFECTS:
        raise UnsupportedError(f"{node.name} acts on autograd's graph")
    example = captured_value(node)
    earlier_writes = traced.aliases.input_writes
    substitute = SUBSTITUTES.get(node.target) if isinstance(example, Tensor) else None
    if substitute is None or (value := substitute(example.shape, *args, **kwargs)) is None:
        value = invoke(node, args, kwargs)
    if traced.aliases.input_writes > earlier_writes:
        traced.writers.add(node)
    if node.target in _ONE_HOT:  # ATen skips this check for fakes
        labels = next(leaves((args, kwargs), Tensor))
        torch.ops.aten._assert_async(((labels >= 0) & (labels < value.shape[-1])).all())
    if traced.builder.check(traced.builder.fakes.new_checks()):
        raise UnsupportedError(f"{node.name} assumes something of a size that the graph cannot compute")
    return value


# Python's arithmetic on symbolic scalars


def is_arithmetic(node: Node, args: Args) -> bool:
    if not isinstance(captured_value(node), (int, float, *SYMBOLIC)) or holds_tensor(args):
        return False
    return any(isinstance(each, SYMBOLIC) for each in leaves(args))


def arithmetic_value(fakes: Fakes, node: Node, args: Args, kwargs: Mapping[str, Any]) -> Any:
    """Return the value of such a node. What was read from a tensor has other symbols now than it had in capture."""
    example = captured_value(node)
    if not isinstance(example, SYMBOLIC) or not depends_on_data(example):
        return example
    if any(isinstance(each, (float, torch.SymFloat)) for each in (example, *leaves(args))):
        return fakes.unknown(example)
    return invoke(node, args, kwargs)


def _record_arithmetic(builder: GraphBuilder, node: Node, args: Args, kwargs: Mapping[str, Any]) -> Any:
    value = arithmetic_value(builder.fakes, node, args, kwargs)
    if isinstance(value, SYMBOLIC) and node.target is not operator.getitem:
        if node.op == "call_method":
            raise UnsupportedError(f"the method {node.target} is called on a number")
        builder.add(node.target, args, kwargs, value)
    return value


# Telling torch's refusals to record a graph from faults of ours

_Function = TypeVar("_Function", bound=Callable[..., Any])
_eager_callers: set[CodeType] = {invoke.__code__}


def calls_as_eager(function: _Function) -> _Function:
    """Mark a function that makes the very call that eager makes, so that an error straight out of it is eager's too."""
    _eager_callers.add(function.__code__)
    return function


@contextmanager
def refusals_as_unsupported(kind: type[Exception] = RuntimeError) -> Iterator[None]:
    """Raise `UnsupportedError` if fakes lack an operator or eager would raise. Other errors are faults, and pass."""
    try:
        yield
    except synchronous(kind) as error:
        if _eager_would_raise(error) or is_limit_of_fakes(error) or autograd.refuses_history_of_view(error):
            raise UnsupportedError(str(error).partition("\n")[0]) from error
        raise


def _eager_would_raise(error: Exception) -> bool:
    """Tell whether an error came straight out of a marked function, or from the fake kernel of an unchanged call."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    innermost = next(filter(is_own, reversed(codes)))
    in_fake_kernel = innermost.co_filename == mode.__file__ and Functionalizer.compute.__code__ in codes
    return innermost in _eager_callers or in_fake_kernel
