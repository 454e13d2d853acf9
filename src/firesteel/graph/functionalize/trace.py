"""Runs a captured graph on fake tensors: to record the ATen calls behind it, or only to find what it may change."""

from __future__ import annotations

import bisect
import functools
import operator
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.nn import functional

from firesteel.graph.builder import GraphBuilder, isolated
from firesteel.graph.functionalize.aliasing import Alias
from firesteel.graph.functionalize.autograd_calls import AutogradTracer, GradFn
from firesteel.graph.functionalize.functionalizer import Args, Functionalizer, Kwargs, is_strided, written_arguments
from firesteel.graph.nodes import UnsupportedError, bind_arguments, draws
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.autograd.derivative import derivative, traced_derivative
from firesteel.runtime.autograd.node import attach
from firesteel.runtime.ops.higher_order import Branch, Rerun, cond, while_loop
from firesteel.runtime.ops.transforms import autograd_grad
from firesteel.runtime.transactions.random_streams import Stream
from firesteel.support.fx_nodes import captured_value, invoke, meta, placeholders, provenance_of, run_graph, stack_of
from firesteel.support.interrupts import synchronous
from firesteel.support.lines import Stack, is_own
from firesteel.support.trees import leaves
from firesteel.torch_api import autograd, operators
from firesteel.torch_api.autograd import Modes
from firesteel.torch_api.dispatch_modes import Intercepting, eager_kernels, real_tensors
from firesteel.torch_api.fakes import mode
from firesteel.torch_api.fakes.inference import Fakes
from firesteel.torch_api.fakes.mode import is_limit_of_fakes
from firesteel.torch_api.operators import Operator
from firesteel.torch_api.symbolic import SYMBOLIC, depends_on_data, unbacked_scalars
from firesteel.torch_api.tracing import graph_module, is_fake, storage_key

_CompileBranch = Callable[[fx.GraphModule], Branch]  # the stages for a nested graph, which the caller supplies
_AsCaptured = Callable[[fx.GraphModule], Artifact]
_ONE_HOT = (functional.one_hot, torch.ops.aten.one_hot, torch.ops.aten.one_hot.default)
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
        self.ran_backward = False  # a pass inside the graph may have freed some of autograd's functions
        self.shell_edges: dict[tuple[GradFn, int], Tensor] = {}  # of a traced `Derivative`, and the inputs behind them
        self.timeline: list[tuple[int, Stack]] = []  # autograd's sequence number at each captured call

    def stack_at(self, function: GradFn) -> Stack:
        """Return the user's stack at the call that made an autograd function."""
        at = bisect.bisect_right(self.timeline, autograd.sequence_number(function), key=lambda entry: entry[0])
        return self.timeline[max(at - 1, 0)][1]


def _fakes_of(captured: fx.GraphModule) -> Fakes:
    """Return the fake mode and the symbols that a graph was captured with."""
    return Fakes(list(leaves([captured_value(node) for node in captured.graph.nodes])))


def functionalize(
    captured: fx.GraphModule, examples: list[Any], compile_branch: _CompileBranch, as_captured: _AsCaptured
) -> Trace:
    """Record the ATen calls of a captured graph, with no mutation. Raise `UnsupportedError` if that is not exact."""
    fakes = _fakes_of(captured)
    traced = Trace(fakes, Modes.current())
    builder = traced.builder
    inference = torch.is_inference_mode_enabled()
    autocast_cache = traced.start.autocast_cache

    def call(node: Node, args: Args, kwargs: Mapping[str, Any]) -> Any:
        nonlocal autocast_cache
        if node.op == "get_attr":
            return invoke(node, args, kwargs)
        builder.provenance = provenance_of(node)
        traced.timeline.append((autograd.next_sequence_number(), stack_of(node)))
        if node.target is torch.set_autocast_cache_enabled:
            (autocast_cache,) = args  # the cache stays off here: it would miss a write to a weight
            return None
        if _is_arithmetic(node, args):
            return _record_arithmetic(builder, node, args, kwargs)
        if node.target in (cond, while_loop):
            return _record_control_flow(traced.tracer, node, args, compile_branch, as_captured)
        return _record_call(traced, node, args, kwargs)

    with isolated(fakes), refusals_as_unsupported():
        for node, example in zip(placeholders(captured.graph), examples, strict=True):
            builder.provenance = {"stack": stack_of(node)}
            traced.inputs.append(_new_input(traced, captured_value(node), example))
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
    tensor = _with_autograd_state(tensor, example)
    traced.aliases[tensor] = alias
    return TracedInput(tensor, node, alias, tensor.requires_grad, tensor.grad_fn, autograd.version(tensor))


def _with_autograd_state(tensor: Tensor, example: Tensor) -> Tensor:
    """Make a fake require gradients, and be a leaf, just if `example` does and is."""
    if not example.requires_grad:
        return tensor
    with torch.inference_mode(False), torch.enable_grad():
        tensor.requires_grad_()
        return tensor if example.is_leaf else autograd.with_history(tensor)


def _record_call(traced: Trace, node: Node, args: Args, kwargs: Mapping[str, Any]) -> Any:
    if getattr(node.target, "__name__", node.target) in _AUTOGRAD_EFFECTS:
        raise UnsupportedError(f"{node.name} acts on autograd's graph")
    traced.ran_backward |= node.target is autograd_grad
    if node.target is derivative:
        gradients, traced.shell_edges = traced_derivative(*args)
        return gradients
    example = captured_value(node)
    earlier_writes = traced.aliases.input_writes
    substitute = _SUBSTITUTES.get(node.target) if isinstance(example, Tensor) else None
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


def _is_arithmetic(node: Node, args: Args) -> bool:
    if not isinstance(captured_value(node), (int, float, *SYMBOLIC)) or list(leaves(args, Tensor)):
        return False
    return any(isinstance(each, SYMBOLIC) for each in leaves(args))


def _arithmetic_value(fakes: Fakes, node: Node, args: Args, kwargs: Mapping[str, Any]) -> Any:
    """Return the value of such a node. What was read from a tensor has other symbols now than it had in capture."""
    example = captured_value(node)
    if not isinstance(example, SYMBOLIC) or not depends_on_data(example):
        return example
    if any(isinstance(each, (float, torch.SymFloat)) for each in (example, *leaves(args))):
        return fakes.unknown(example)
    return invoke(node, args, kwargs)


def _record_arithmetic(builder: GraphBuilder, node: Node, args: Args, kwargs: Mapping[str, Any]) -> Any:
    value = _arithmetic_value(builder.fakes, node, args, kwargs)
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


# `cond` and `while_loop` are one node each, whose branches are compiled on their own


def _record_control_flow(
    tracer: Functionalizer, node: Node, args: Args, compile_branch: _CompileBranch, as_captured: _AsCaptured
) -> tuple[Tensor, ...]:
    builder = tracer.builder
    examples = captured_value(node)
    branches = list(leaves(args, fx.GraphModule))
    expected = [captured_value(each) for each in placeholders(branches[0].graph)]
    if unbacked_scalars([expected, examples]):
        raise UnsupportedError("a branch or a loop takes a size that depends on data")
    with real_tensors(), torch.no_grad():
        compiled = {branch: compile_branch(_with_fresh_outputs(branch)) for branch in branches}
        may_draw = bool(_branch_streams(node))
    layouts = iter(expected)

    def argument(value: object) -> object:
        if isinstance(value, fx.GraphModule):
            return compiled[value]
        if isinstance(value, (tuple, list)):
            pairs = zip(tracer.read(value), layouts)
            return [builder.fit(each, layout) if isinstance(layout, Tensor) else each for each, layout in pairs]
        return tracer.read(value)

    with builder.fakes.unobserved(), torch.no_grad():
        called = builder.add(node.target, [*map(argument, args)], {}, tuple(map(builder.fakes.like, examples)))
    meta(called)["effect"] = may_draw
    results = tracer.results(called)
    if not (torch.is_grad_enabled() and any(example.requires_grad for example in examples)):
        return tuple(results)
    if may_draw or autograd.any_autocast_enabled():
        raise UnsupportedError("a branch or a loop needs gradients, and would not give the same if it ran again")
    operands = [each for each in leaves(args) if not isinstance(each, fx.GraphModule)]
    attributes = {
        "again": Branch(as_captured(_single_call(node, args, len(results)))),
        "scalars": [None if isinstance(each, Tensor) else each for each in operands],
    }
    saved = list(leaves(operands, Tensor))
    constant = [at for at, example in enumerate(examples) if not example.requires_grad]
    return attach(Rerun, operands, results, saved, attributes, non_differentiable=constant, materialize=False)


def _with_fresh_outputs(branch: fx.GraphModule) -> fx.GraphModule:
    """Make a branch's results contiguous and unaliased, so that all branches agree. Needless copies go later."""
    graph = fx.Graph()
    outputs = graph.graph_copy(branch.graph, {})
    layout = {"memory_format": torch.contiguous_format}
    graph.output(tuple(graph.call_function(torch.clone, (each,), layout) for each in leaves(outputs)))
    return graph_module(graph, {node.target: getattr(branch, node.target) for node in graph.find_nodes(op="get_attr")})


def _single_call(node: Node, args: Args, result_count: int) -> fx.GraphModule:
    """Return a graph of just this call, which takes its operands one by one."""
    graph = fx.Graph()
    args = map_aggregate(args, lambda each: each if isinstance(each, fx.GraphModule) else graph.placeholder("x"))
    called = graph.create_node(node.op, node.target, args)
    graph.output(tuple(graph.call_function(operator.getitem, (called, at)) for at in range(result_count)))
    return graph_module(graph, {})


# What a graph that runs as captured may change, so that a failed call of it can be undone


class Mutations(NamedTuple):
    written: tuple[int, ...]  # positions of inputs
    streams: tuple[Stream, ...]
    writers: frozenset[Node]  # the calls that may write an input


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


def _branch_streams(node: Node) -> list[Stream]:
    """Return the random streams that the branches of a `cond` or a `while_loop` may draw from."""
    attributes = [invoke(each, (), {}) for each in node.all_input_nodes if each.op == "get_attr"]
    branches = leaves((node.args, attributes), fx.GraphModule)
    found = [find_mutations(each, list(map(captured_value, placeholders(each.graph)))) for each in branches]
    return [stream for each in found for stream in each.streams]


def _like(fake: Tensor, example: Tensor) -> Tensor:
    with torch.inference_mode(False):  # an inference tensor cannot require gradients
        blank = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
    return _with_autograd_state(blank, example)


def _observe(captured: fx.GraphModule, examples: list[Any]) -> Mutations:
    fakes = _fakes_of(captured)
    written: set[int] = set()
    writers: set[Node] = set()
    streams: list[Stream] = []
    touched: set[int] = set()  # the keys of the storages that the current call writes

    @calls_as_eager
    def observe(op: Operator, args: Args, kwargs: Kwargs) -> Any:
        if operators.is_composite(op):
            with Intercepting(observe):
                return operators.expand_composite(op, args, kwargs, symbolic=fakes.symbolic)
        targets = written_arguments(op, args, kwargs)
        if "batch_norm" in operators.name_of(op) and (named := bind_arguments(op, args, kwargs)).get("training", True):
            targets += [named.get("running_mean"), named.get("running_var")]
        touched.update(map(storage_key, leaves(targets, Tensor)))
        result = op(*args, **kwargs)
        if draws(op, args, kwargs) or op.namespace not in operators.COMPUTING_NAMESPACES:
            streams.extend(each.device for each in leaves(result, Tensor))
        return result

    def call(node: Node, args: Args, kwargs: Mapping[str, Any]) -> Any:
        if _is_arithmetic(node, args):
            return _arithmetic_value(fakes, node, args, kwargs)
        if node.target in (cond, while_loop):  # capture lets no branch write, but one may draw
            with real_tensors():
                streams.extend(_branch_streams(node))
            return tuple(_like(each, each) for each in captured_value(node))
        touched.clear()
        result = invoke(node, args, kwargs)
        if touched and (positions := [at for at, key in storages.items() if key in touched]):
            written.update(positions)
            writers.add(node)
        return result

    with isolated(fakes):
        given = zip(map(captured_value, placeholders(captured.graph)), examples)
        inputs = [_like(value, example) if isinstance(value, Tensor) else value for value, example in given]
        storages = {at: storage_key(each) for at, each in enumerate(inputs) if isinstance(each, Tensor)}
        with Intercepting(observe):
            run_graph(captured.graph, inputs, call)
    return Mutations(tuple(sorted(written)), tuple(streams), frozenset(writers))


# Substitutes for the functions whose code path on fake tensors is not the one that eager takes


_UPSAMPLERS = {"nearest": "upsample_nearest", "nearest-exact": "_upsample_nearest_exact"}
_UPSAMPLERS |= {mode: f"upsample_{mode}" for mode in ("linear", "bilinear", "trilinear", "bicubic")}


def _interpolate(
    sizes: Sequence[Any],
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | None:
    """Call ATen's kernel. For symbolic sizes torch traces a formula that rounds differently and makes NaN of inf."""
    given = None if recompute_scale_factor else scale_factor
    factors = list(given) if isinstance(given, (tuple, list)) else [given] * (input.ndim - 2)
    if mode not in _UPSAMPLERS or antialias or unbacked_scalars(sizes) or not input.is_cpu:
        return None
    if not all(each is None or type(each) in (int, float) for each in factors):
        return None
    op = getattr(torch.ops.aten, f"{_UPSAMPLERS[mode]}{input.ndim - 2}d").default
    corners = [] if mode.startswith("nearest") else [bool(align_corners)]
    with eager_kernels():
        return op(input, sizes[2:], *corners, *factors)


def _max_pool1d(function: Callable[..., Tensor], sizes: Sequence[Any], *args: Any, **kwargs: Any) -> Tensor:
    """Give a contiguous result where no gradient is needed, as eager's special kernel for that case does."""
    result = function(*args, **kwargs)
    return result.contiguous() if result.is_cpu and not result.requires_grad else result


def _check_quantiles(sizes: Sequence[Any], input: Tensor, q: object, *args: Any, **kwargs: Any) -> None:
    """Add the range check that ATen skips for fakes."""
    if isinstance(q, Tensor) and input.is_cpu:
        torch.ops.aten._assert_async(((q >= 0) & (q <= 1)).all())


# Each takes the sizes of the result and then the call's own arguments, and gives None for a call that it leaves alone.
_SUBSTITUTES: dict[Any, Callable[..., Tensor | None]] = {
    functional.interpolate: _interpolate,
    functional.upsample: _interpolate,
    functional.upsample_nearest: _interpolate,
    functional.upsample_bilinear: functools.partial(_interpolate, mode="bilinear", align_corners=True),
    **{each: functools.partial(_max_pool1d, each) for each in (functional.max_pool1d, torch.max_pool1d)},
    **dict.fromkeys([torch.quantile, torch.nanquantile, "quantile", "nanquantile"], _check_quantiles),
}
