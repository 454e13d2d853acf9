"""Records a call of a region as one node. A body is traced once, however many calls or iterations run it.

A region that cannot be one node is inlined or unrolled where that is possible.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from firesteel.graph.bodies import add_region, blank, dense_like, stack_like
from firesteel.graph.functionalize.aliasing import may_overlap
from firesteel.graph.functionalize.trace import Trace, refusals_as_unsupported, run_captured
from firesteel.graph.geometry import is_dense, same_strides, same_type
from firesteel.graph.nodes import UnsupportedError, draws
from firesteel.graph.regions import writes
from firesteel.graph.regions.gradients import Site
from firesteel.graph.regions.tracing import TracedBody, building
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact, Run
from firesteel.runtime.ops import derived_bodies
from firesteel.runtime.ops.higher_order import Region, call, cond, loop, reference_of, while_loop
from firesteel.runtime.ops.recurrent import time_step
from firesteel.runtime.transactions.random_streams import generators_among
from firesteel.support.fx_nodes import (
    captured_value,
    defines_symbol,
    has_effect,
    nested_nodes,
    placeholders,
    tensor_of,
    value_of,
)
from firesteel.support.interrupts import synchronous
from firesteel.support.trees import map_leaves
from firesteel.torch_api import autograd
from firesteel.torch_api.autograd import Modes
from firesteel.torch_api.symbolic import SYMBOLIC, constant_of, free_symbols, statically_known_true, unbacked_scalars
from firesteel.torch_api.tracing import transforms_active

aten = torch.ops.aten
Results = Sequence[Tensor]
_MOST_UNROLLED = 256  # iterations of a loop that cannot be one node. A longer one makes its graph run as captured


class CapturedBody:
    """A captured graph as a function, whose nodes go to whichever trace is under way."""

    def __init__(self, module: fx.GraphModule, regions: RegionRecorder) -> None:
        self.module, self._regions = module, regions

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        return run_captured(Trace.current(), self.module, inputs)

    @functools.cached_property
    def artifact(self) -> Artifact:
        return self._regions.as_captured(self.module)


def _printable(value: object) -> object:
    """Put a body in the form that a recipe holds."""
    if isinstance(value, functools.partial):
        return functools.partial(value.func, *map(_printable, value.args))
    return value.artifact if isinstance(value, CapturedBody) else value


class RegionRecorder:
    """Serves one graph. `as_captured` prints a body as Python. With `inlines_calls`, the graph has no `call`."""

    def __init__(self, as_captured: Callable[[fx.GraphModule], Artifact], *, inlines_calls: bool) -> None:
        self.as_captured = as_captured
        self._inlines_calls = inlines_calls
        self._captured = functools.cache(lambda module: CapturedBody(module, self))
        self._partial = functools.cache(functools.partial)  # so that equal derived bodies are one
        self._calls: dict[Hashable, TracedBody | str] = {}  # or the reason to inline
        self._numbers = itertools.count()

    def __call__(self, outer: Trace, region: Region, args: tuple[Any, ...]) -> Results:
        args = tuple(self._captured(each) if isinstance(each, fx.GraphModule) else each for each in args)
        if outer.builder.check(outer.builder.fakes.new_checks()):
            raise UnsupportedError("something is assumed of a size that the graph cannot compute")
        # A transform of torch.func has no rule for a region, and so must see each operator.
        is_transformed = transforms_active() or autograd.in_forward_mode()
        if is_transformed or (region is call and self._inlines_calls):
            return reference_of(region)(*args)
        outer.owed = []
        try:
            return getattr(self, f"_{region.__name__}")(outer, *args)
        except synchronous(_NoRegion) as refusal:
            reason = str(refusal)
        count = constant_of(args[1]) if region is loop else 1 if region is call else None
        if type(count) is not int or count > _MOST_UNROLLED:
            raise UnsupportedError(reason)
        with building(outer):
            outer.builder.check(outer.owed)
        log("perf_hints", lambda: f"A {'loop is unrolled' if region is loop else 'call is inlined'}, since {reason}.")
        return reference_of(region)(*args)

    def _name(self, kind: str) -> str:
        return f"{kind}_{next(self._numbers)}"

    def _node(
        self, outer: Trace, region: Region, args: Any, bodies: list[TracedBody], make: Callable[[], Any]
    ) -> Results:
        """Add the node whose arguments and values `make` gives, and hand its results to autograd."""
        site = Site(outer, region, args, bodies)
        with building(outer):
            site.save_random_state()
            site.node = add_region(outer.builder, region, *make())
            results = outer.tracer.results(site.node)
        return site.with_history(results, map_leaves(_printable, args, (CapturedBody, functools.partial)))

    # Calls

    def _call(self, outer: Trace, body: Run, operands: Sequence[Any]) -> Results:
        key = outer, body, Modes.current(), *map(_signature, operands)
        if key not in self._calls:
            try:
                self._calls[key] = self._traced_call(outer, body, operands)
            except synchronous(_NoRegion) as refusal:
                self._calls[key] = str(refusal)
        if isinstance(traced := self._calls[key], str):
            raise _NoRegion(traced)
        if not traced.written:
            make = lambda: ((traced.body, traced.operands(outer, operands)), map(tensor_of, traced.results))
            return self._node(outer, call, (body, list(operands)), [traced], make)
        in_part = not all(writes.writes_whole(outer, traced, at) for at in traced.written)
        if in_part or writes.sharing(outer, traced, operands):  # the body would copy the whole, of a cache say
            raise _NoRegion("it writes a part of a tensor from outside")
        pure = self._partial(derived_bodies.on_states, body, 0, 0, tuple(traced.written))
        targets = [writes.WrittenOperand(outer, traced, at, operands[at]) for at in traced.written]
        results = self._call(outer, pure, [*(each.initial for each in targets), *operands])
        for target, new in zip(targets, results):
            target.store(new)
        return results[len(targets) :]

    def _traced_call(self, outer: Trace, body: Run, operands: Sequence[Any]) -> TracedBody:
        traced = _trace(outer, body, operands, _active(operands))
        aliases = [traced.trace.aliases[each] for each in traced.outputs]
        is_derived = isinstance(body, functools.partial)  # nobody holds its results
        if any(each.storage.input is not None for each in aliases) and not is_derived:
            raise _NoRegion("it returns memory that it was given")
        if any(itertools.starmap(may_overlap, itertools.combinations(aliases, 2))) and not is_derived:
            raise _NoRegion("two of its results share memory")
        if any(defines_symbol(node) and node.op != "placeholder" for node in traced.builder.graph.nodes):
            raise _NoRegion("it reads a number from a tensor")
        if len(traced.strands()) > 1 and not is_derived:
            raise _NoRegion("its results can be differentiated apart")
        if traced.differentiable and autograd.any_autocast_enabled() and not is_derived:
            raise _NoRegion("autocast saves only casts of its weights, so each step would have to copy them")
        with building(outer):
            traced.close(self._name("block"), [dense_like(outer.builder.fakes, each) for each in traced.outputs])
        return traced

    # Loops

    def _loop(
        self, outer: Trace, body: Run, count: Any, carried: Results, invariants: Sequence[Any], reverse: bool = False
    ) -> Results:
        fakes, width, operands = outer.builder.fakes, len(carried), [*carried, *invariants]
        count = constant_of(count)
        is_guarded = outer.parent is None and _may_need_gradients(operands) and not unbacked_scalars(count)
        if (type(count) is int and count <= 1) or (is_guarded and count <= 0):  # a gradient needs a row to start from
            return reference_of(loop)(body, count, carried, invariants, reverse)
        with building(outer):
            index = _index_of(body, count)
            index = fakes.loop_index(count) if index is None else index
            fakes.symbolic |= isinstance(index, SYMBOLIC)
        traced = _fixed_point(outer, body, carried, invariants, index)
        if not statically_known_true(count >= 1):
            _refuse_assumptions(outer, traced)
        if traced.written:
            return self._writing_loop(outer, traced, body, count, width, operands, reverse)
        if outer.parent is None and len(traced.strands(width)) > 1 and not _draws(traced):
            return self._loop_for_each_strand(outer, traced, body, count, width, operands, reverse)

        def make() -> Any:
            rows = [blank(fakes, each, each.shape) for each in traced.outputs[width:]]
            states = [tensor_of(traced.inputs[at].node) for at in range(width)]
            closed, given = traced.close(self._name("loop_body"), [*states, *rows]), traced.operands(outer, operands)
            stacks = [stack_like(fakes, count, row) for row in rows]
            return (closed, count, given[:width], given[width:], reverse), [*states, *stacks]

        return self._node(outer, loop, (body, count, list(carried), list(invariants), reverse), [traced], make)

    def _loop_for_each_strand(
        self, outer: Trace, traced: TracedBody, body: Run, count: Any, width: int, operands: list[Any], reverse: bool
    ) -> Results:
        """Loop fission, since a pass frees a loop whole. Each copy is later pruned to the results that it gives."""
        results: dict[int, Tensor] = {}
        for strand in traced.strands(width):
            others = _active(operands) - traced.sources(strand) - {at for at in strand if at < width}
            given = [each.detach() if at in others else each for at, each in enumerate(operands)]
            part = functools.partial(derived_bodies.differentiable_in, body, sorted(strand))
            found = self._loop(outer, part, count, given[:width], given[width:], reverse)
            results = dict(enumerate(found)) | results | {at: found[at] for at in strand}
        return list(results.values())

    def _writing_loop(
        self, outer: Trace, traced: TracedBody, body: Run, count: Any, width: int, operands: list[Any], reverse: bool
    ) -> Results:
        shared = writes.sharing(outer, traced, operands)
        if min(*traced.written, *shared, width) < width or writes.gives_written_memory(traced):
            raise _NoRegion("it writes a tensor that it also carries or stacks")
        if shared:
            with _refusing():
                body, operands = writes.through_bases(outer, body, operands, shared)
            return self._loop(outer, body, count, operands[:width], operands[width:], reverse)
        targets = [writes.WrittenOperand(outer, traced, at, operands[at], count) for at in traced.written]
        pure = functools.partial(
            derived_bodies.on_states, body, 1 + width, width, [at - width for at in traced.written]
        )
        carried = [*operands[:width], *(each.initial for each in targets)]
        results = self._loop(outer, pure, count, carried, operands[width:], reverse)
        for target, new in zip(targets, results[width:]):
            target.store(new)
        return [*results[:width], *results[width + len(targets) :]]

    def _while_loop(self, outer: Trace, test: Run, body: Run, carried: Results, invariants: Sequence[Any]) -> Results:
        counts = _may_need_gradients([*carried, *invariants])  # the gradient is a loop of as many iterations
        if counts:
            test, body = (
                functools.partial(derived_bodies.without_first, test),
                functools.partial(derived_bodies.counting, body),
            )
            carried = [torch.zeros((), dtype=torch.int64, device="cpu"), *carried]
        width, operands = len(carried), [*carried, *invariants]
        traced = _fixed_point(outer, body, carried, invariants)
        states = [tensor_of(traced.inputs[at].node) for at in range(width)]
        tested = _trace(outer, test, [*states, *invariants], ())
        _refuse_writes(traced, tested)
        _refuse_assumptions(outer, traced)

        def make() -> Any:
            bodies = (
                tested.close(self._name("test"), map(tensor_of, tested.results)),
                traced.close(self._name("loop_body"), states),
            )
            given = traced.operands(outer, operands)
            return (*bodies, given[:width], given[width:]), states

        return self._node(outer, while_loop, (test, body, list(carried), list(invariants)), [traced, tested], make)[
            counts:
        ]

    # Branches

    def _cond(self, outer: Trace, predicate: Tensor, if_true: Run, if_false: Run, operands: Sequence[Any]) -> Results:
        fakes = outer.builder.fakes
        yes, no = (_trace(outer, each, operands, _active(operands)) for each in (if_true, if_false))
        if len(yes.outputs) != len(no.outputs) or not all(map(same_type, yes.outputs, no.outputs)):
            raise _NoRegion("the branches of a `cond` give tensors of differing sizes or types")
        _refuse_writes(yes, no)
        _refuse_assumptions(outer, yes, no)
        predicate = predicate.detach()

        def make() -> Any:
            pairs = zip(yes.outputs, no.outputs)
            values = [dense_like(fakes, a) if same_strides(a, b) else blank(fakes, a, a.shape) for a, b in pairs]
            bodies = [each.close(self._name("branch"), values) for each in (yes, no)]
            return (outer.tracer.read(predicate), *bodies, yes.operands(outer, operands)), values

        return self._node(outer, cond, (predicate, if_true, if_false, list(operands)), [yes, no], make)


class _NoRegion(Exception):
    """The region cannot be one node. Nothing has been written yet, so its operators can still be traced one by one."""


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        with refusals_as_unsupported():
            yield
    except synchronous(UnsupportedError) as error:
        raise _NoRegion(str(error)) from error


def _active(operands: Sequence[Any]) -> set[int]:
    return {at for at, each in enumerate(operands) if isinstance(each, Tensor) and each.requires_grad}


def _may_need_gradients(operands: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and bool(_active(operands))


def _signature(operand: Any) -> Hashable:
    if isinstance(operand, Tensor):
        return str((operand.shape, operand.stride())), operand.dtype, operand.device, operand.requires_grad
    return repr(operand)


def _trace(outer: Trace, body: Run, examples: Sequence[Any], active: Collection[int], index: Any = None) -> TracedBody:
    assumed = outer.builder.fakes.assumed
    known = len(assumed)
    try:
        with _refusing():
            traced = TracedBody(outer, body, examples, active, index)
    finally:
        outer.owed += assumed[known:]
    if traced.makes_history and not torch.is_grad_enabled():
        raise _NoRegion("it turns gradients on, and its results need them")
    if traced.differentiable and any(map(_is_foreign, nested_nodes(traced.builder.graph))):
        raise _NoRegion("it calls a custom operator, which a second derivative would call again")
    if traced.differentiable and generators_among(examples):
        raise _NoRegion("it draws from an explicit generator, whose draws a second derivative could not repeat")
    has_plain_attention = any(node.target is aten._safe_softmax.default for node in nested_nodes(traced.builder.graph))
    if traced.differentiable and has_plain_attention and not torch.backends.cuda.flash_sdp_enabled():
        raise _NoRegion("its attention is under `sdpa_kernel`, which a second derivative may be outside")
    return traced


def _draws(traced: TracedBody) -> bool:
    return any(draws(node.target, node.args, node.kwargs) for node in nested_nodes(traced.builder.graph))


def _is_foreign(node: fx.Node) -> bool:
    return has_effect(node) and getattr(node.target, "namespace", "aten") != "aten"


def _index_of(body: Run, count: Any) -> Any:
    """Return the symbol that capture gave a body's index, 0 if it needs none, or None if it needs a new one."""
    if isinstance(body, CapturedBody):
        return captured_value(placeholders(body.module.graph)[0])
    if not isinstance(body, functools.partial) or body.func not in derived_bodies.KEEPING_THE_INDEX:
        return 0 if getattr(body, "func", None) is time_step and type(count) is int else None
    index = _index_of(body.args[0], count)
    return None if body.func is derived_bodies.step_back and type(index) is int else index


def _fixed_point(outer: Trace, body: Run, carried: Results, invariants: Sequence[Any], index: Any = None) -> TracedBody:
    """Trace a loop's body until the carried values have the strides, and need the gradients, that it gives them."""
    fakes, active = outer.builder.fakes, _active([*carried, *invariants])
    with building(outer):
        states = first = [dense_like(fakes, each) for each in carried]
    while True:
        traced = _trace(outer, body, [*states, *invariants], active, index)
        following = traced.outputs[: len(carried)]
        if not all(map(same_type, states, following)):
            raise _NoRegion("a value that it carries changes its size or type")
        gained = {at for at in traced.differentiable if at < len(carried)} - active
        is_relaid = states is first and any(
            is_dense(new) and not same_strides(old, new) for old, new in zip(states, following)
        )
        if not gained and not is_relaid:
            return traced
        if is_relaid:
            if _draws(traced):
                raise _NoRegion("it draws random numbers, and its first iteration has other strides than the rest")
            with building(outer):
                states = [dense_like(fakes, each) for each in following]
        active |= gained


def _refuse_writes(*bodies: TracedBody) -> None:
    if any(each.written for each in bodies):
        raise _NoRegion("a branch or a `while_loop` writes a tensor from outside")


def _refuse_assumptions(outer: Trace, *bodies: TracedBody) -> None:
    """What a body checks of an outer size is taken to hold everywhere, so the body must be sure to run."""
    for each in bodies:
        for check in each.builder.graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
            symbols = free_symbols(map_leaves(value_of, check.args[0], fx.Node))
            if symbols and symbols <= outer.builder.symbols.keys():
                raise _NoRegion("a body that may not run assumes something of a size that depends on data")
