"""The gradient of a region, as regions. Each is one function of autograd's graph on the fakes.

A call or a loop saves values for its backward node. Any other region, and a gradient that is to be differentiated
again, has a body that recomputes: see `runtime/ops/derived_bodies.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from firesteel.graph.bodies import set_region, stack_like
from firesteel.graph.functionalize.trace import Trace
from firesteel.graph.nodes import UnsupportedError, drawn_devices
from firesteel.graph.regions.saved_values import CutBody, Flow
from firesteel.graph.regions.tracing import TracedBody, building
from firesteel.runtime.autograd.region_function import replay_region
from firesteel.runtime.ops import derived_bodies
from firesteel.runtime.ops.functional import random_state
from firesteel.runtime.ops.higher_order import Region, call, cond, loop, while_loop
from firesteel.runtime.transactions.random_streams import shared_generator
from firesteel.support.fx_nodes import Body, meta, outputs_of, provenance_of, tensor_of, value_of
from firesteel.torch_api import autograd
from firesteel.torch_api.autograd import Modes
from firesteel.torch_api.dispatch_modes import real_tensors
from firesteel.torch_api.symbolic import statically_known_true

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
        self.outer, self.region, self.args = outer, region, args
        self.bodies = bodies[:1] if region is while_loop else bodies  # those that give its results
        self.operands = [each for arg in args if isinstance(arg, list) for each in arg]
        self.width = len(args[2]) if region in (loop, while_loop) else 0
        differentiable = set().union(*(each.differentiable for each in self.bodies))
        self.constant = [at for at in range(len(bodies[0].outputs)) if at not in differentiable]
        self._is_differentiable = torch.is_grad_enabled() and bool(differentiable)
        self._autocast = Modes.current().autocast
        self._streams = list(dict.fromkeys(each for body in bodies for each in drawn_devices(body.builder.graph)))
        self._states: dict[torch.device, Tensor] = {}
        self._saved: tuple[CutBody, list[Node]] | None = None

    def save_random_state(self) -> None:
        """Let eager's functions repeat the draws. Only the graph's own regions have those."""
        for device in self._streams if self._is_differentiable and self.outer.parent is None else ():
            with real_tensors():
                length = len(shared_generator(device).get_state())
            state = torch.empty(length, dtype=torch.uint8, device="cpu")
            node = self.outer.builder.add(random_state, (device,), {}, state)
            meta(node)["effect"] = True
            self._states[device] = self.outer.aliases.fresh(node)

    def with_history(self, results: Sequence[Tensor], printable: tuple[Any, ...]) -> Sequence[Tensor]:
        if not self._is_differentiable:
            return results
        recipe = self.region, printable, self._states, self._autocast, self.constant
        results = _RegionFunction.apply(self, list(results), *self.operands)
        with building(self.outer):
            self._replay = self.outer.tracer.record_replay(replay_region, recipe, results)
        self._uses = {id(use.tensor): use for use in self._replay.operands}
        self._turns = results[0]  # of a `while_loop`
        return results

    def backward(self, given: Gradients) -> Gradients:
        flow = self._flow(given.keys() - self.constant)
        self._replay.reach = {at: sum(1 << each for each in self._flow({at}).wanted) for at in given}
        if not flow.wanted:
            return {}
        stacks = self.region is loop and len(self.bodies[0].outputs) > self.width
        runs = self.region is call or stacks or (self.region is loop and statically_known_true(self.args[1] >= 1))
        if runs and not torch.is_grad_enabled():
            with building(self.outer):
                if (found := self._from_saved_values(flow, given)) is not None:
                    return found
        if self._streams:
            raise UnsupportedError("the gradient of a region that draws random numbers would have to draw them again")
        self._note_saved(range(len(self.operands)))
        return dict(zip(flow.wanted, self._recomputing(flow, given, runs)))

    def _sources(self, results: Iterable[int]) -> set[int]:
        return {at for each in self.bodies for at in each.sources(results)}

    def _flow(self, arriving: set[int]) -> Flow:
        carried, steady = set(range(self.width)), set(arriving)
        given = self.bodies[0].with_carried_sources(arriving, self.width)
        while fewer := (steady & carried) - self._sources(steady):
            steady -= fewer
        return Flow(
            *(tuple(sorted(each)) for each in (given, self._sources(given) | (given & carried), given - steady))
        )

    def _note_saved(self, read: Sequence[int]) -> None:
        """Note the operands that the user must leave alone: those that eager saves. The rest are saved as copies."""
        for at, operand in enumerate(self.operands):
            if isinstance(operand, Tensor):
                use = self._uses[id(operand)]
                is_intact = autograd.version(operand) == use.version
                if at in read and not is_intact and self.region is call:
                    raise UnsupportedError("a tensor is written after it was saved for the backward pass")
                use.is_saved |= is_intact and at in read

    def _from_saved_values(self, flow: Flow, given: Gradients) -> Gradients | None:
        """Return None if the node cannot save what is needed, or saves for another flow already."""
        outer, (traced,) = self.outer, self.bodies
        if flow not in traced.cuts:
            traced.cuts[flow] = CutBody(traced, self.width, flow)
        cut = traced.cuts[flow]
        if self._saved is None and cut.can_be_saved:
            self._saved = cut, self._save(*cut.forward)
        if self._saved is None or self._saved[0] is not cut:
            return None
        self._note_saved(cut.read)
        found = cut.backward(outer.builder, self.node, self._saved[1], *outer.tracer.read((given, self._states)))
        return {at: outer.aliases.fresh(node) for at, node in found.items()}

    def _save(self, body: Body, positions: list[int]) -> list[Node]:
        """Give the node a body that has more results, and return those at some positions."""
        builder, node = self.outer.builder, self.node
        values = list(map(tensor_of, outputs_of(body.graph)))[len(value_of(node)) :]
        if self.region is loop:
            values = [stack_like(builder.fakes, self.args[1], each) for each in values]
        set_region(node, (body, *node.args[1:]), [*value_of(node), *map(builder.fakes.like, values)])
        backward, builder.provenance = builder.provenance, provenance_of(node)
        with builder.graph.inserting_after(node):
            items = [builder.item(node, at) for at in positions]
        builder.provenance = backward
        return items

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

    def _recomputing(self, flow: Flow, given: Gradients, runs: bool) -> Sequence[Tensor]:
        reached, wanted, _ = flow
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
            invariants = [*arriving[moving:], *states, *operands[width:]]
            return loop(step, count, [*arriving[:moving], *sums], invariants, not reverse)
        # The count is data. With one of 0 there would be no row to save.
        if self.region is while_loop:
            turns, body, reverse = self._turns, functools.partial(derived_bodies.without_first, self.args[1]), False
        else:
            body, count, *_, reverse = self.args
            turns = torch.scalar_tensor(count, dtype=torch.int64, device="cpu")
        repeated = functools.partial(derived_bodies.repeated, body, width, reverse)
        skipped = functools.partial(derived_bodies.skipped, width)
        return cond(turns > 0, pullback(repeated, 1), pullback(skipped, 1), [*arriving, turns, *operands])
