"""The gradient of a region, as regions. Each is one function of autograd's graph on the fakes.

A call or a loop is differentiated as a graph is: the body's joint graph is optimized and cut, the forward node gains
the saved values as results, and the backward node is a call, or the reversed loop. Anything else, and a gradient that
is to be differentiated again, is a region whose body recomputes: see `runtime/ops/derived_bodies.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.graph.autodiff.min_cut import choose_saved
from firesteel.graph.bodies import (
    LoopEditor,
    add_region,
    closed,
    copy_nodes,
    dense_like,
    has_own_sizes,
    must_run,
    needed_for,
    set_region,
    stack_like,
)
from firesteel.graph.builder import GraphBuilder, ancestors
from firesteel.graph.functionalize.autograd_calls import GradFn
from firesteel.graph.functionalize.trace import Trace
from firesteel.graph.geometry import dense_order, estimated_bytes
from firesteel.graph.nodes import UnsupportedError, drawn_devices
from firesteel.graph.optimize.code_motion import CodeMotion, invariant_nodes
from firesteel.graph.optimize.order import joint_passes
from firesteel.graph.regions.tracing import TracedBody, building
from firesteel.runtime.autograd.region_function import replay_region
from firesteel.runtime.ops import derived_bodies
from firesteel.runtime.ops.functional import random_state
from firesteel.runtime.ops.higher_order import Region, call, cond, loop, while_loop
from firesteel.runtime.transactions.random_streams import shared_generator
from firesteel.support.fx_nodes import (
    Body,
    args_of,
    is_backward,
    is_tensor,
    meta,
    outputs_of,
    provenance_of,
    tensor_of,
    value_of,
)
from firesteel.torch_api import autograd
from firesteel.torch_api.autograd import Modes
from firesteel.torch_api.dispatch_modes import real_tensors
from firesteel.torch_api.symbolic import statically_known_true

aten = torch.ops.aten
Gradients = dict[int, Tensor]  # by the position of a result, or of an operand


class _RegionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, site: Site, results: list[Tensor], *operands: Any) -> tuple[Tensor, ...]:
        ctx.site = site
        ctx.takes_absent_gradients = True
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(results[at] for at in site.constant))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        found = ctx.site.backward({at: each for at, each in enumerate(gradients) if each is not None})
        return tuple(found.get(at - 2) if is_needed else None for at, is_needed in enumerate(ctx.needs_input_grad))


class Site:
    """One call of a region, whose `args` are as the traced code gave them."""

    node: Node

    def __init__(self, outer: Trace, region: Region, args: tuple[Any, ...], bodies: list[TracedBody]) -> None:
        self.outer, self.region, self.args, self.bodies = outer, region, args, bodies
        self.operands = [each for arg in args if isinstance(arg, list) for each in arg]
        self.width = len(args[2]) if region in (loop, while_loop) else 0
        differentiable = set().union(*(each.differentiable for each in bodies))
        self.constant = [at for at in range(len(bodies[0].outputs)) if at not in differentiable]
        self._is_differentiable = torch.is_grad_enabled() and bool(differentiable)
        self._autocast = Modes.current().autocast
        self._streams = list(dict.fromkeys(each for body in bodies for each in drawn_devices(body.builder.graph)))
        self._states: dict[torch.device, Tensor] = {}
        self._saved: tuple[Derivative, list[Node]] | None = None

    def save_random_state(self) -> None:
        """Let eager's functions repeat the draws. Only the graph's own regions have those."""
        for device in self._streams if self._is_differentiable and self.outer.parent is None else ():
            with real_tensors():
                length = len(shared_generator(device).get_state())
            node = self.outer.builder.add(
                random_state, (device,), {}, torch.empty(length, dtype=torch.uint8, device="cpu")
            )
            meta(node)["effect"] = True
            self._states[device] = self.outer.aliases.fresh(node)

    def with_history(self, results: Sequence[Tensor], printable: tuple[Any, ...]) -> Sequence[Tensor]:
        if not self._is_differentiable:
            return results
        recipe = self.region, printable, self._states, self._autocast, self.constant
        results = _RegionFunction.apply(self, list(results), *self.operands)
        with building(self.outer):
            replay = self.outer.tracer.record_replay(replay_region, recipe, results)
        self._uses = {id(use.tensor): use for use in replay.operands}
        self._turns = results[0]  # of a `while_loop`
        return results

    def backward(self, given: Gradients) -> Gradients:
        wanted, reached = self._reach(set(given) - set(self.constant))
        if not wanted:
            return {}
        stacks = len(self.bodies[0].outputs) > self.width
        surely_runs = self.region is call or (
            self.region is loop and (stacks or statically_known_true(self.args[1] >= 1))
        )
        if surely_runs and not torch.is_grad_enabled():
            with building(self.outer):
                derivative = _derivative(self.bodies[0], self.width, wanted, reached)
                if derivative and (saved := self._save(derivative)) is not None:
                    self._note_saved(derivative.read)
                    arriving = self.outer.tracer.read(given)
                    make = _backward_call if self.region is call else _backward_loop
                    found = make(self.outer.builder, self.node, derivative, saved, arriving)
                    return {at: self.outer.aliases.fresh(node) for at, node in found.items()}
        if self._streams:
            raise UnsupportedError("the gradient of a region that draws random numbers would have to draw them again")
        self._note_saved(range(len(self.operands)))
        return dict(zip(wanted, self._recomputing(given, wanted, reached, surely_runs)))

    def _reach(self, given: set[int]) -> tuple[list[int], list[int]]:
        """Return the operands that get gradients, and the results that have them. Both have the same carried values."""
        while True:
            wanted = set().union(*(each.sources(given & each.differentiable) for each in self.bodies))
            if not (more := {at for at in wanted if at < self.width} - given):
                return sorted(wanted | {at for at in given if at < self.width}), sorted(given)
            given |= more

    def _note_saved(self, read: Sequence[int] | range) -> None:
        """Note the operands that the user must leave alone: those that eager saves, and parameters, to spare copies."""
        for at, operand in enumerate(self.operands):
            if isinstance(operand, Tensor):
                use = self._uses[id(operand)]
                is_intact = autograd.version(operand) == use.version
                if at in read and not is_intact and self.region is call:
                    raise UnsupportedError("a tensor is written after it was saved for the backward pass")
                use.is_saved |= is_intact and (at in read or (operand.requires_grad and operand.is_leaf))

    def _save(self, derivative: Derivative) -> list[Node] | None:
        """Have the node give what a derivative reads, unless it does so for another one already."""
        if self._saved is None:
            builder, node = self.outer.builder, self.node
            values = list(map(tensor_of, outputs_of(derivative.forward.graph)))[len(value_of(node)) :]
            if self.region is loop:
                values = [stack_like(builder.fakes, self.args[1], each) for each in values]
            set_region(node, (derivative.forward, *node.args[1:]), [*value_of(node), *map(builder.fakes.like, values)])
            backward, builder.provenance = builder.provenance, provenance_of(node)
            with builder.graph.inserting_after(node):
                self._saved = derivative, [builder.item(node, at) for at in derivative.positions]
            builder.provenance = backward
        return self._saved[1] if self._saved[0] is derivative else None

    # By recomputation

    def _as_given(self, operand: Any) -> Any:
        """Return an operand as it was, with its history if the gradient is to have one."""
        if not isinstance(operand, Tensor):
            return operand
        use = self._uses[id(operand)]
        if autograd.version(operand) == use.version:
            return operand
        if torch.is_grad_enabled() and use.requires_grad:
            raise UnsupportedError("a second derivative could not reach an operand that was written since")
        assert use.value is not None
        return self.outer.aliases.fresh(use.value)

    def _recomputing(self, given: Gradients, wanted: list[int], reached: list[int], runs: bool) -> Sequence[Tensor]:
        operands, width, autocast = list(map(self._as_given, self.operands)), self.width, self._autocast
        arriving = [given[at] if at in given else torch.zeros_like(operands[at]) for at in reached]

        def pullback(body: Any, shift: int = 0) -> Any:
            return functools.partial(derived_bodies.pullback, body, autocast, [at + shift for at in wanted], reached)

        if self.region is call:
            return call(pullback(self.args[0]), [*arriving, *operands])
        if self.region is cond:
            return cond(self._as_given(self.args[0]), *map(pullback, self.args[1:3]), [*arriving, *operands])
        if runs:
            body, count, *_, reverse = self.args
            with Modes.current()._replace(autocast=autocast).installed():
                stacking = functools.partial(derived_bodies.stacking_states, body, width)
                states = loop(stacking, count, operands[:width], operands[width:], reverse)[width:]
            moving = sum(at < width for at in reached)
            sums = [torch.zeros_like(operands[at]) for at in wanted[moving:]]
            step = functools.partial(derived_bodies.step_back, body, autocast, width, wanted, reached)
            return loop(
                step, count, [*arriving[:moving], *sums], [*arriving[moving:], *states, *operands[width:]], not reverse
            )
        # The count is data. With one of 0 there would be no row to save.
        if self.region is while_loop:
            turns, body, reverse = self._turns, functools.partial(derived_bodies.without_first, self.args[1]), False
        else:
            body, count, *_, reverse = self.args
            turns = torch.scalar_tensor(count, dtype=torch.int64, device="cpu")
        repeated = functools.partial(derived_bodies.repeated, body, width, reverse)
        skipped = functools.partial(derived_bodies.skipped, width)
        return cond(turns > 0, pullback(repeated, 1), pullback(skipped, 1), [*arriving, turns, *operands])


# With saved values


class Derivative(NamedTuple):
    """A body's joint graph and its cut. Positions are those of the body's operands and results."""

    forward: Body  # which gives the saved values after its own results
    positions: list[int]  # of the saved values among those
    joint: GraphBuilder
    inputs: list[Node]
    saved: list[Node]
    tangents: dict[int, Node]
    gradients: dict[int, Node]
    read: list[int]  # the operands that eager saves
    calls: dict[None, Body]  # the backward body, once a call has made it


def _derivative(traced: TracedBody, width: int, wanted: list[int], given: list[int]) -> Derivative | None:
    """Differentiate a body, once. Return None if it has something to save that no result could hold."""
    if tuple(given) not in traced.derivatives:
        traced.derivatives[tuple(given)] = _cut(traced, width, *_joint_graph(traced, wanted, given))
    return traced.derivatives[tuple(given)]


def _joint_graph(
    traced: TracedBody, wanted: list[int], given: list[int]
) -> tuple[GraphBuilder, list[Node], dict[int, Node], list[int], list[int]]:
    """Record a body's backward pass, and return an optimized copy of both passes."""
    trace, builder = traced.trace, traced.builder

    def enter(function: GradFn, *_: object) -> None:
        builder.provenance = {"stack": trace.stack_at(function), "backward": True}

    builder.provenance = {"stack": trace.timeline[0][1], "backward": True}
    likes = {at: dense_like(builder.fakes, tensor_of(traced.results[at])) for at in given}
    tangents = {at: builder.placeholder(f"gradient_{at}", like) for at, like in likes.items()}
    roots = [
        (traced.outputs[at], trace.aliases.fresh(node)) for at, node in tangents.items() if at in traced.differentiable
    ]
    hooks = [each.register_prehook(functools.partial(enter, each)) for each in traced.functions(given)]
    trace.aliases.touched = set()
    with trace.tracer:
        found = autograd.gradients_of(roots, [traced.inputs[at].value for at in wanted], retain=True)
        read = [at for at, each in traced.inputs.items() if each.alias and each.alias.storage in trace.aliases.touched]
        filled = [
            torch.zeros_like(traced.inputs[at].value) if each is None else each for at, each in zip(wanted, found)
        ]
    for hook in hooks:
        hook.remove()
    gradients = trace.tracer.read(filled)
    kept = [node for node in builder.graph.nodes if must_run(node) and not is_backward(node)]
    joint, copies = GraphBuilder(fx.Graph(), builder.fakes, {}), dict[Node, Node]()
    nodes = needed_for(builder.graph, [*traced.results, *kept, *gradients])
    copy_nodes(joint, [*traced.placeholders, *tangents.values(), *nodes], copies, builder.constants)
    joint.graph.output(([copies[each] for each in traced.results], [], [copies[each] for each in gradients]))
    for edit in joint_passes(lambda op: False).values():
        edit(joint)
    inputs = [copies[each] for each in traced.placeholders]
    return joint, inputs, {at: copies[node] for at, node in tangents.items()}, wanted, read


def _cut(
    traced: TracedBody,
    width: int,
    joint: GraphBuilder,
    inputs: list[Node],
    tangents: dict[int, Node],
    wanted: list[int],
    read: list[int],
) -> Derivative | None:
    is_loop = traced.index is not None
    results, _, gradients = map(list, outputs_of(joint.graph))
    # The backward node takes the forward one's operands too, and works out again what is the same in each iteration.
    given = invariant_nodes(joint, inputs[1 + width :], runs=True) | {inputs[0]} if is_loop else set(inputs)
    given = {node for node in given if not is_backward(node)}
    chosen = choose_saved(joint, gradients, set(), set(), given) - given
    saved = [part for node in sorted(chosen) for part in _parts_read(node, gradients, chosen | given)]
    assert traced.trace.parent is not None
    if not all(is_tensor(each) and not has_own_sizes(traced.trace.parent.builder, tensor_of(each)) for each in saved):
        return None
    results, _, gradients = map(list, outputs_of(joint.graph))
    positions = []
    for node in saved:
        joint.provenance = provenance_of(node)
        with joint.graph.inserting_before(joint.graph.output_node()):
            stored = joint.fit(node, dense_like(joint.fakes, tensor_of(node)))
            if is_loop and (order := _order(node)) != sorted(order):  # a row is contiguous
                stored = joint.call(aten.permute.default, stored, order)
        if stored not in results[width:]:
            results.append(stored)
        positions.append(results.index(stored, width))
    forward = closed(joint, traced.body.name, inputs, results, lambda node: must_run(node) and not is_backward(node))
    return Derivative(forward, positions, joint, inputs, saved, tangents, dict(zip(wanted, gradients)), read, {})


def _order(node: Node) -> list[int]:
    return dense_order(tensor_of(node)) or list(range(tensor_of(node).ndim))


def _parts_read(node: Node, gradients: list[Node], available: set[Node]) -> list[Node]:
    """Return what to save of a node: itself, or a few small views, such as a row of a tensor that the loop fills."""
    needed = set(ancestors(gradients, available))
    readers = [each for each in node.users if each in needed]
    is_sliced = (
        readers
        and node not in gradients
        and all(each.target in (aten.select.int, aten.slice.Tensor) for each in readers)
    )
    if not is_sliced or any(map(is_backward, readers)) or not is_tensor(node):
        return [node]
    is_smaller = 2 * sum(estimated_bytes(tensor_of(each)) for each in readers) < estimated_bytes(tensor_of(node))
    return readers if is_smaller else [node]


def _copy_backward(inner: GraphBuilder, derivative: Derivative, copies: dict[Node, Node]) -> dict[int, Node]:
    """Add the backward pass to a body that has `copies` of what it starts from. Recomputed values come late."""
    joint, gradients = derivative.joint, derivative.gradients
    own = set(filter(is_backward, ancestors(gradients.values(), copies)))
    nodes = ancestors([*(node for node in joint.graph.nodes if node in own), *gradients.values()], copies)
    copy_nodes(inner, nodes, copies, joint.constants)
    return {at: copies[node] for at, node in gradients.items()}


def _backward_call(
    outer: GraphBuilder, node: Node, derivative: Derivative, saved: list[Node], arriving: Mapping[int, Node]
) -> dict[int, Node]:
    if not derivative.calls:
        inner = GraphBuilder(fx.Graph(), outer.fakes, {})
        inner.provenance = outer.provenance
        sources = [*derivative.inputs, *derivative.saved, *derivative.tangents.values()]
        likes = [
            dense_like(outer.fakes, tensor_of(each)) if each in derivative.saved else value_of(each) for each in sources
        ]
        inputs = [inner.placeholder(each.name, like) for each, like in zip(sources, likes)]
        copies = {
            each: inner.fit(new, tensor_of(each)) if is_tensor(each) else new for each, new in zip(sources, inputs)
        }
        found = _copy_backward(inner, derivative, copies).values()
        results = [inner.fit(each, dense_like(outer.fakes, tensor_of(each))) for each in found]
        derivative.calls[None] = closed(inner, f"{derivative.forward.name}_backward", inputs, results)
    body = derivative.calls[None]
    tangents = [outer.fit(arriving[at], tensor_of(each)) for at, each in derivative.tangents.items()]
    values = map(tensor_of, outputs_of(body.graph))
    backward = add_region(outer, call, (body, [*args_of(node)[1], *saved, *tangents]), values)
    return {at: outer.item(backward, position) for position, at in enumerate(derivative.gradients)}


def _backward_loop(
    outer: GraphBuilder, node: Node, derivative: Derivative, saved: list[Node], arriving: Mapping[int, Node]
) -> dict[int, Node]:
    _, count, carried, invariants, reverse = args_of(node)
    width, (index, *inputs) = len(carried), derivative.inputs
    inner, copies = GraphBuilder(fx.Graph(), outer.fakes, {}), dict[Node, Node]()
    inner.provenance = outer.provenance
    copy_nodes(inner, [index, *inputs[width:]], copies, {})
    editor = LoopEditor(outer, f"{derivative.forward.name}_backward", count, not reverse, inner, copies[index])
    editor.invariants = {copies[each]: given for each, given in zip(inputs[width:], invariants, strict=True)}
    for each, stack in zip(derivative.saved, saved):
        row, order = editor.row(stack), _order(each)
        if order != sorted(order):
            row = inner.call(aten.permute.default, row, [order.index(axis) for axis in sorted(order)])
        copies[each] = inner.fit(row, tensor_of(each))
    moving = {}
    for at, tangent in derivative.tangents.items():
        like = tensor_of(tangent)
        if at >= width:
            copies[tangent] = inner.fit(editor.row(arriving[at]), like)
        else:
            last = arriving.get(at) or outer.call(
                aten.full.default, list(like.shape), 0, dtype=like.dtype, device=like.device
            )
            moving[at] = copies[tangent] = editor.carry(outer.fit(last, like))
    gradients = _copy_backward(inner, derivative, copies)
    editor.following.update({placeholder: gradients[at] for at, placeholder in moving.items()})
    found = {at: editor.final(placeholder) for at, placeholder in moving.items()}
    motion = CodeMotion(editor)
    # Those that stack a value go first, so that the others can sum that stack.
    for at in sorted(
        gradients.keys() - moving.keys(), key=lambda at: (not motion.is_better_outside(gradients[at]), at)
    ):
        found[at] = motion.total(gradients[at])
    editor.close(found.values())
    return found
