"""Differentiates a body as any graph is: its joint graph is optimized and cut.

The forward body gains the saved values as results, which a loop stacks. The backward node is a call, or the reversed
loop, from which code motion takes the gradients of invariants.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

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
    filled,
    has_own_sizes,
    must_run,
    needed_for,
)
from firesteel.graph.builder import GraphBuilder, ancestors
from firesteel.graph.functionalize.autograd_calls import GradFn
from firesteel.graph.geometry import dense_order, estimated_bytes
from firesteel.graph.optimize.code_motion import CodeMotion, invariant_nodes
from firesteel.graph.optimize.order import joint_passes
from firesteel.graph.regions.tracing import TracedBody
from firesteel.runtime.ops.higher_order import call
from firesteel.support.fx_nodes import (
    Body,
    UncutCall,
    args_of,
    is_backward,
    is_tensor,
    meta,
    outputs_of,
    placeholders,
    provenance_of,
    tensor_of,
)
from firesteel.torch_api import autograd
from firesteel.torch_api.autograd import saved_names

aten = torch.ops.aten
# Their derivatives are finite where the forward pass is, and code motion must see through them.
_LINEAR_FUNCTIONS = ("MulBackward", "Mm", "Addmm", "Mv", "Addmv", "Embedding", "Index", "Gather")


class Flow(NamedTuple):
    """Where gradients go in a body, by the positions of its results and operands. Carried values are both."""

    given: tuple[int, ...]  # the results that have a gradient
    wanted: tuple[int, ...]  # the operands that get one
    late: tuple[int, ...]  # the carried values that have none in some iterations, as in the last if nothing reads them


class CutBody:
    """A body's joint graph, and the values that its forward pass saves for the backward pass."""

    def __init__(self, traced: TracedBody, width: int, flow: Flow) -> None:
        self._traced, self._width, self._flow = traced, width, flow
        self._is_loop = traced.index is not None
        self._record()
        self._uncut: Body | None = None  # for verification, which looks at the calls of the graph itself
        if not self._is_loop and traced.trace.parent and not traced.trace.parent.parent:
            inputs, gradients = placeholders(self._joint.graph), list(self._gradients.values())
            self._uncut = closed(self._joint, f"{traced.body.name}_uncut", inputs, gradients)
        for edit in joint_passes(lambda op: False).values():
            edit(self._joint)
        self._saved = self._choose()

    @property
    def can_be_saved(self) -> bool:
        """A result can hold neither a number nor a tensor whose size differs from one run to the next."""
        assert self._traced.trace.parent is not None
        outer = self._traced.trace.parent.builder
        return all(is_tensor(each) and not has_own_sizes(outer, tensor_of(each)) for each in self._saved)

    @property
    def _gradients(self) -> dict[int, Node]:
        return dict(zip(self._flow.wanted, outputs_of(self._joint.graph)[2]))

    def _record(self) -> None:
        """Add the backward pass to the body's trace, and copy both passes, since the trace may serve another flow."""
        traced, flow, trace, builder = self._traced, self._flow, self._traced.trace, self._traced.builder
        builder.provenance = {"stack": trace.timeline[0][1], "backward": True}
        likes = {at: dense_like(builder.fakes, tensor_of(traced.results[at])) for at in flow.given}
        tangents = {at: builder.placeholder(f"gradient_{at}", like) for at, like in likes.items()}
        flags = {at: builder.placeholder("has_gradient", likes[at].new_empty((), dtype=torch.bool)) for at in flow.late}
        roots = [
            (traced.outputs[at], trace.aliases.fresh(tangents[at])) for at in traced.differentiable & set(tangents)
        ]
        inputs = [traced.inputs[at].value for at in flow.wanted]
        trace.aliases.touched = set()
        with self._watching({at: trace.aliases.fresh(node) for at, node in flags.items()}), trace.tracer:
            found = autograd.gradients_of(roots, inputs, retain=True)
            touched = set(trace.aliases.touched)
            filled = [torch.zeros_like(given) if each is None else each for given, each in zip(inputs, found)]
        # The positions of the operands that eager saves.
        self.read = [at for at, each in traced.inputs.items() if each.alias and each.alias.storage in touched]
        gradients = trace.tracer.read(filled)
        nodes = needed_for(
            builder.graph, [*traced.results, *filter(_must_run_forward, builder.graph.nodes), *gradients]
        )
        self._joint, copies = GraphBuilder(fx.Graph(), builder.fakes, {}), dict[Node, Node]()
        copy_nodes(
            self._joint, [*traced.placeholders, *tangents.values(), *flags.values(), *nodes], copies, builder.constants
        )
        self._joint.graph.output(([copies[each] for each in traced.results], [], [copies[each] for each in gradients]))
        self._inputs = [copies[each] for each in traced.placeholders]
        self._tangents, self._flags = ({at: copies[node] for at, node in each.items()} for each in (tangents, flags))

    @contextmanager
    def _watching(self, flags: Mapping[int, Tensor]) -> Iterator[None]:
        """Give each of autograd's functions its user line, and silence it in the iterations where eager skips it.

        It gets zeros in those, but an infinite derivative would make NaN of them.
        """
        traced = self._traced
        always = traced.functions(set(self._flow.given) - set(flags))
        behind = {at: traced.functions([at]) for at in flags}

        def enter(function: GradFn, *_: object) -> None:
            traced.builder.provenance = {"stack": traced.trace.stack_at(function), "backward": True}

        def silence(function: GradFn, found: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
            runs = functools.reduce(operator.or_, (flags[at] for at in flags if function in behind[at]))
            return tuple(None if each is None else each.where(runs, 0) for each in found)

        with ExitStack() as hooks:
            for function in traced.functions(self._flow.given):
                hooks.enter_context(function.register_prehook(functools.partial(enter, function)))
                is_linear = not saved_names(function.__class__) or function.name().startswith(_LINEAR_FUNCTIONS)
                if function not in always and not is_linear:
                    hooks.enter_context(function.register_hook(functools.partial(silence, function)))
            yield

    def _choose(self) -> list[Node]:
        """The backward node takes the forward one's operands too, and computes again what is invariant."""
        given = set(self._inputs)
        if self._is_loop:
            given = {self._inputs[0], *invariant_nodes(self._joint, self._inputs[1 + self._width :], runs=True)}
        given = {node for node in given if not is_backward(node)}
        chosen = choose_saved(self._joint, self._gradients.values(), set(), set(), given) - given
        needed = set(ancestors(self._gradients.values(), chosen | given))
        return [part for node in sorted(chosen) for part in self._parts_read(node, needed)]

    def _parts_read(self, node: Node, needed: Collection[Node]) -> list[Node]:
        """Return what to save of a node: itself, or a few small views, such as a row of a tensor that a loop fills."""
        readers = [each for each in node.users if each in needed]
        are_parts = all(
            each.target in (aten.select.int, aten.slice.Tensor) and not is_backward(each) for each in readers
        )
        if not readers or not are_parts or node in self._gradients.values():
            return [node]
        is_smaller = 2 * sum(estimated_bytes(tensor_of(each)) for each in readers) < estimated_bytes(tensor_of(node))
        return readers if is_smaller else [node]

    @functools.cached_property
    def forward(self) -> tuple[Body, list[int]]:
        """The body that also gives the saved values, and their positions among its results."""
        joint, results, positions = self._joint, list(outputs_of(self._joint.graph)[0]), []
        for node in self._saved:
            with joint.before(joint.graph.output_node()):
                joint.provenance = provenance_of(node)
                stored = joint.fit(node, dense_like(joint.fakes, tensor_of(node)))
                if self._is_loop and (order := _order(node)) != sorted(order):  # a row is contiguous
                    stored = joint.call(aten.permute.default, stored, order)
            if stored not in results[self._width :]:
                results.append(stored)
            positions.append(results.index(stored, self._width))
        return closed(joint, self._traced.body.name, self._inputs, results, _must_run_forward), positions

    def _copy_backward(self, inner: GraphBuilder, copies: dict[Node, Node]) -> dict[int, Node]:
        """Add the backward pass to a body that has `copies` of what it starts from. Recomputed values come late."""
        gradients = self._gradients
        own = set(filter(is_backward, ancestors(gradients.values(), copies)))
        nodes = ancestors([*(node for node in self._joint.graph.nodes if node in own), *gradients.values()], copies)
        copy_nodes(inner, nodes, copies, self._joint.constants)
        return {at: copies[node] for at, node in gradients.items()}

    def backward(
        self,
        outer: GraphBuilder,
        node: Node,
        saved: list[Node],
        given: Mapping[int, Node],
        states: Mapping[torch.device, Node],
    ) -> dict[int, Node]:
        """Add the backward node of a forward one, whose `saved` results it reads. Return the operands' gradients."""
        if self._is_loop:
            return self._reversed_loop(outer, node, saved, given)
        tangents = [outer.fit(given[at], tensor_of(each)) for at, each in self._tangents.items()]
        body, operands = self._backward_body, [*args_of(node)[1], *saved, *tangents]
        backward = add_region(outer, call, (body, operands), map(tensor_of, outputs_of(body.graph)))
        if self._uncut is not None:
            meta(backward)["uncut"] = UncutCall(self._uncut, [*args_of(node)[1], *tangents], states)
        return {at: outer.item(backward, position) for position, at in enumerate(self._flow.wanted)}

    def _new_body(self) -> GraphBuilder:
        inner = GraphBuilder(fx.Graph(), self._joint.fakes, {})
        inner.provenance = {"stack": self._traced.trace.timeline[0][1], "backward": True}
        return inner

    @functools.cached_property
    def _backward_body(self) -> Body:
        inner, copies = self._new_body(), dict[Node, Node]()
        copy_nodes(inner, self._inputs, copies, {})
        for node in (*self._saved, *self._tangents.values()):
            like = tensor_of(node)
            copies[node] = inner.fit(inner.placeholder(node.name, dense_like(inner.fakes, like)), like)
        gradients = self._copy_backward(inner, copies).values()
        results = [inner.fit(each, dense_like(inner.fakes, tensor_of(each))) for each in gradients]
        return closed(inner, f"{self._traced.body.name}_backward", placeholders(inner.graph), results)

    def _reversed_loop(
        self, outer: GraphBuilder, node: Node, saved: list[Node], given: Mapping[int, Node]
    ) -> dict[int, Node]:
        _, count, _, invariants, reverse = args_of(node)
        index, shared = self._inputs[0], self._inputs[1 + self._width :]
        inner, copies = self._new_body(), dict[Node, Node]()
        copy_nodes(inner, [index, *shared], copies, {})
        editor = LoopEditor(outer, f"{self._traced.body.name}_backward", count, not reverse, inner, copies[index])
        editor.invariants = {copies[each]: operand for each, operand in zip(shared, invariants, strict=True)}
        for each, stack in zip(self._saved, saved):
            row, order = editor.row(stack), _order(each)
            if order != sorted(order):
                row = inner.call(aten.permute.default, row, [order.index(axis) for axis in sorted(order)])
            copies[each] = inner.fit(row, tensor_of(each))
        carried = {}
        for at, tangent in self._tangents.items():
            like = tensor_of(tangent)
            if at < self._width:
                carried[at] = copies[tangent] = editor.carry(outer.fit(given.get(at) or filled(outer, like, 0), like))
            else:
                copies[tangent] = inner.fit(editor.row(given[at]), like)
        self._carry_flags(editor, copies, given)
        gradients = self._copy_backward(inner, copies)
        editor.following.update({placeholder: gradients.pop(at) for at, placeholder in carried.items()})
        found = {at: editor.final(placeholder) for at, placeholder in carried.items()}
        motion = CodeMotion(editor)
        # Those that stack a value go first, so that the others can sum that stack.
        for at in sorted(gradients, key=lambda at: not motion.is_better_outside(gradients[at])):
            found[at] = motion.total(gradients[at])
        editor.close(found.values())
        return found

    def _carry_flags(self, editor: LoopEditor, copies: dict[Node, Node], given: Collection[int]) -> None:
        """Carry, for each value whose gradient comes late, whether it has one yet. Most of these go unread."""
        inner = editor.inner
        for at, flag in self._flags.items():
            copies[flag] = editor.carry(filled(editor.outer, tensor_of(flag), at in given))
        for at, flag in self._flags.items():
            senders = [each for each in self._flow.given if at in self._traced.sources([each])]
            has_one = filled(inner, tensor_of(flag), not self._flags.keys() >= set(senders))
            for sender in filter(self._flags.__contains__, senders):
                has_one = inner.call(aten.logical_or.default, has_one, copies[self._flags[sender]])
            editor.following[copies[flag]] = has_one


def _must_run_forward(node: Node) -> bool:
    return must_run(node) and not is_backward(node)


def _order(node: Node) -> list[int]:
    return dense_order(tensor_of(node)) or list(range(tensor_of(node).ndim))
