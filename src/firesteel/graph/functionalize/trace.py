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
from torch.fx.node import map_arg
from torch.nn import functional

from firesteel.graph.builder import GraphBuilder, isolated
from firesteel.graph.functionalize.aliasing import Alias
from firesteel.graph.functionalize.autograd_calls import AutogradTracer, GradFn
from firesteel.graph.functionalize.decompositions import DECOMPOSITIONS
from firesteel.graph.functionalize.functionalizer import Args, Functionalizer, Kwargs, is_strided, written_arguments
from firesteel.graph.nodes import UnsupportedError, bind_arguments, draws
from firesteel.runtime.autograd.derivative import derivative, traced_derivative
from firesteel.runtime.ops.higher_order import Region
from firesteel.runtime.ops.recurrent import as_traced
from firesteel.runtime.ops.transforms import autograd_grad
from firesteel.runtime.transactions.random_streams import Stream, generators_among
from firesteel.support.fx_nodes import captured_value, invoke, placeholders, provenance_of, run_graph, stack_of
from firesteel.support.interrupts import synchronous
from firesteel.support.lines import Stack, is_own
from firesteel.support.trees import leaves
from firesteel.torch_api import autograd, operators
from firesteel.torch_api.autograd import Modes
from firesteel.torch_api.dispatch_modes import Intercepting, eager_kernels, innermost_with
from firesteel.torch_api.fakes import mode
from firesteel.torch_api.fakes.inference import Fakes
from firesteel.torch_api.fakes.mode import is_limit_of_fakes
from firesteel.torch_api.operators import Operator
from firesteel.torch_api.symbolic import SYMBOLIC, depends_on_data, expression, unbacked_scalars
from firesteel.torch_api.tracing import is_fake, storage_key

RecordRegion = Callable[["Trace", Region, Args], Sequence[Tensor]]  # `graph/regions/`, which the caller supplies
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

    def __init__(self, fakes: Fakes, start: Modes, record_region: RecordRegion, parent: Trace | None = None) -> None:
        self.builder = GraphBuilder(fx.Graph(), fakes, {})
        self.record_region = record_region
        self.parent = parent  # if this is the trace of a body
        self.owed: list[Any] = []  # what the traces of the current region have assumed. None would assume it again
        self.tracer = _Tracer(self)
        self.aliases = self.tracer.aliases
        self.start = self.end = start  # the thread's modes
        self.inputs: list[TracedInput] = []
        self.outputs: tuple[Any, ...] = ()
        self.writers: set[Node] = set()  # the captured calls that write an input
        self.ran_backward = False  # a pass inside the graph may have freed some of autograd's functions
        self.shell_edges: dict[tuple[GradFn, int], Tensor] = {}  # of a traced `Derivative`, and the inputs behind them
        self.private: set[int] = set()  # the ids of its inputs that nothing can write, even after the call
        self.timeline: list[tuple[int, Stack]] = []  # autograd's sequence number at each captured call

    @staticmethod
    def current() -> Trace:
        """Return the trace whose tracer is on."""
        return innermost_with("record_region").trace

    def stack_at(self, function: GradFn) -> Stack:
        """Return the user's stack at the call that made an autograd function."""
        at = bisect.bisect_right(self.timeline, autograd.sequence_number(function), key=lambda entry: entry[0])
        return self.timeline[max(at - 1, 0)][1]


class _Tracer(AutogradTracer):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace.builder)
        self.trace = trace

    def record_region(self, region: Region, args: Args) -> Sequence[Tensor]:
        return self.trace.record_region(self.trace, region, args)


def _fakes_of(captured: fx.GraphModule) -> Fakes:
    """Return the fake mode and the symbols that a graph was captured with."""
    return Fakes(list(leaves([captured_value(node) for node in captured.graph.nodes])))


def functionalize(captured: fx.GraphModule, examples: list[Any], record_region: RecordRegion) -> Trace:
    """Record the ATen calls of a captured graph, with no mutation. Raise `UnsupportedError` if that is not exact."""
    fakes = _fakes_of(captured)
    traced = Trace(fakes, Modes.current(), record_region)
    builder = traced.builder
    inference = torch.is_inference_mode_enabled()
    with isolated(fakes), refusals_as_unsupported():
        for node, example in zip(placeholders(captured.graph), examples, strict=True):
            builder.provenance = {"stack": stack_of(node)}
            traced.inputs.append(_new_input(traced, captured_value(node), example))
        with traced.tracer:
            traced.outputs = run_captured(traced, captured, [each.value for each in traced.inputs])
        traced.end = Modes.current()._replace(autocast_cache=traced.end.autocast_cache)
        if torch.is_inference_mode_enabled() != inference:
            raise UnsupportedError("the graph enters or leaves inference mode")
    return traced


def run_captured(traced: Trace, captured: fx.GraphModule, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Run a captured graph under a trace's tracer: the whole graph, or a body."""
    builder = traced.builder

    def call(node: Node, args: Args, kwargs: Mapping[str, Any]) -> Any:
        if node.op == "get_attr":
            return invoke(node, args, kwargs)
        builder.provenance = provenance_of(node)
        traced.timeline.append((autograd.next_sequence_number(), stack_of(node)))
        if node.target is torch.set_autocast_cache_enabled:  # the cache stays off here: it would miss a write
            traced.end = traced.end._replace(autocast_cache=args[0])
            return None
        if _is_arithmetic(node, args):
            return _record_arithmetic(builder, node, args, kwargs)
        return _record_call(traced, node, args, kwargs)

    return tuple(run_graph(captured.graph, inputs, call))


def _new_input(traced: Trace, fake: Any, example: Any) -> TracedInput:
    builder = traced.builder
    position = len(traced.inputs)
    if isinstance(fake, (int, float, torch.Generator, *SYMBOLIC)):
        return TracedInput(fake, builder.placeholder(f"input_{position}", fake))
    if not is_strided(example) or not (is_fake(example) or autograd.is_ordinary(example)):
        raise UnsupportedError(f"an input of type {type(example).__name__} is not a plain dense tensor")
    with torch.inference_mode(False):
        node = builder.placeholder(f"input_{position}", builder.fakes.input_like(fake))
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


def _invoke_traced(node: Node, args: Args, kwargs: Mapping[str, Any]) -> Any:
    function = as_traced(node.target)
    return invoke(node, args, kwargs) if function is node.target else function(*args, **kwargs)


def _record_call(traced: Trace, node: Node, args: Args, kwargs: Mapping[str, Any]) -> Any:
    if getattr(node.target, "__name__", node.target) in _AUTOGRAD_EFFECTS:
        raise UnsupportedError(f"{node.name} acts on autograd's graph")
    traced.ran_backward |= node.target is autograd_grad
    if node.target is derivative:
        function, _, saved, *_ = args
        traced.private = {id(saved[at]) for at in function.recipe().private}
        gradients, traced.shell_edges = traced_derivative(*args)
        return gradients
    example = captured_value(node)
    earlier_writes = len(traced.aliases.written)
    substitute = _SUBSTITUTES.get(node.target) if isinstance(example, Tensor) else None
    if substitute is None or (value := substitute(example.shape, *args, **kwargs)) is None:
        value = _invoke_traced(node, args, kwargs)
    if len(traced.aliases.written) > earlier_writes:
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


def _formula(scalar: Any) -> Any:
    return expression(scalar) if isinstance(scalar, SYMBOLIC) else scalar


def _arithmetic_value(fakes: Fakes, node: Node, args: Args, kwargs: Mapping[str, Any]) -> Any:
    """Return the value of such a node. What was read from a tensor has other symbols now than it had in capture."""
    example = captured_value(node)
    now, then = (list(map(_formula, leaves(each))) for each in (args, map_arg(node.args, captured_value)))
    if not isinstance(example, SYMBOLIC) or (now == then and not depends_on_data(example)):  # a body's may differ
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
    streams += generators_among(examples)
    return found._replace(streams=tuple(dict.fromkeys(streams)))


def _like(fake: Tensor, example: Tensor) -> Tensor:
    with torch.inference_mode(False):  # an inference tensor cannot require gradients
        blank = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
    return _with_autograd_state(mode.with_lazy_flags(blank, fake), example)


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
        touched.clear()
        result = _invoke_traced(node, args, kwargs)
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


def _dropout(
    sizes: Sequence[Any], input: Tensor, p: object = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | None:
    """Take ATen's steps, which fuse. For symbolic sizes torch traces `native_dropout`, which only a GPU runs."""
    if inplace or not training or type(p) is not float or not 0 < p < 1:
        return None
    with eager_kernels():
        return torch.dropout(input, p, True)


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
    functional.dropout: _dropout,
    **dict.fromkeys([torch.quantile, torch.nanquantile, "quantile", "nanquantile"], _check_quantiles),
    **DECOMPOSITIONS,
}
