"""Gives each stored stage a buffer, and makes the steps of the program from fused groups and calls."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from firesteel.loops import ir
from firesteel.loops.ir.analysis import writes
from firesteel.loops.ir.index import Symbol, dot, extent_of, symbols_of
from firesteel.loops.lower.axes import address, bindings, dense, inverse, rewrite, varying
from firesteel.loops.lower.layout import Hint
from firesteel.loops.lower.lazy import NEAR, ContractionStage, HostCall, Origin, Read, Source, Stage, Strided
from firesteel.loops.lower.terms import Term, position
from firesteel.loops.schedule.fuse import Fused
from firesteel.loops.schedule.group import Effect, Group
from firesteel.loops.schedule.linearize import emit
from firesteel.loops.schedule.loop_order import Arranged, arrange
from firesteel.support.trees import leaves, map_leaves


class Steps:
    """`inputs` names the scalars that are known before the first step, which the arena's size may depend on."""

    def __init__(self, fused: Fused, hint: Hint, device: torch.device, inputs: set[str]) -> None:
        self.fused, self.hint, self.device, self.inputs = fused, hint, device, inputs
        self.buffers: dict[Stage, ir.Buffer] = {}
        self.arranged: dict[object, Arranged] = {}  # equal layers give equal drafts
        arguments = [(call.args, call.kwargs) for call in fused.calls]
        self.seen_by_host = {fused.home(view.stage) for view in leaves(arguments, Strided)}
        checks = [group.position for group in fused.groups if group.effects[0].place is None]
        calls = [call.position for call in fused.calls if call.position < fused.commit]
        self.last_failure = max([*checks, *calls], default=-1)

    def build(self) -> list[ir.ProgramStep]:
        fused = self.fused
        events: list[Group | HostCall | ContractionStage] = [*fused.groups, *fused.calls, *fused.contractions]
        steps: list[ir.ProgramStep] = []
        redo: list[ir.ProgramStep] = []
        committed, keeps_order = False, not fused.deferred and all(each.position < fused.commit for each in events)
        for event in sorted(events, key=lambda event: event.position):
            place = self.input_written_by(event) if isinstance(event, Group) else None
            final = event.position >= fused.commit or (place is not None and event.position > self.last_failure)
            if final and not committed:
                steps.append(ir.Commit(keeps_order))
                committed = True
            if isinstance(event, HostCall):
                steps.append(self.call(event))
            elif isinstance(event, ContractionStage):
                steps.append(self.contract(event, None))
            elif event.contraction is not None:
                steps.append(self.contract(event.contraction, self.launch(event, event.effects)))
            elif place is not None and not committed:
                log, undo = self.logged(event, place.stage)
                steps += [log, dataclasses.replace(self.launch(event, event.effects), undo=undo)]
            elif event in fused.deferred:
                log, replay = self.logged(event, fused.deferred[event])
                steps += [self.launch(event, event.effects), log]
                redo.append(replay)
            else:
                launch = self.launch(event, event.effects)
                if event.effects[0].place is not None or not _repeats_a_check(launch, steps):
                    steps.append(launch)
        return steps + [ir.Commit()] * bool(redo and not committed) + redo

    def buffer(self, stage: Stage) -> ir.Buffer:
        stage = self.fused.home(stage)
        if isinstance(stage, Source):
            return stage.buffer
        if stage not in self.buffers:
            sizes, strides = stage.output or (stage.sizes, stage.strides)
            planned = all(symbol.name in self.inputs for size in sizes for symbol in symbols_of(size))
            private = planned and stage.output is None and stage not in self.seen_by_host
            storage = ir.Storage.ARENA if private else ir.Storage.FRESH
            self.buffers[stage] = ir.Buffer(f"t{len(self.buffers)}", storage, stage.dtype, self.device, sizes, strides)
        return self.buffers[stage]

    def view(self, view: Strided) -> ir.View:
        return ir.View(self.buffer(view.stage), view.sizes, view.strides, view.offset)

    def for_host(self, values: Any) -> Any:
        def tensor(view: Strided) -> ir.Buffer | ir.View:
            buffer = self.buffer(view.stage)
            whole = (view.sizes, view.strides, view.offset) == (buffer.sizes, buffer.strides, 0)
            return buffer if whole or buffer.strides is None else self.view(view)

        return map_leaves(tensor, values, Strided)

    def call(self, call: HostCall) -> ir.Call:
        needed = self.fused.used | {source for _, source, _ in call.measures} if call.measures else self.fused.used
        results = map_leaves(lambda source: source.buffer if source in needed else None, call.results, Source)
        measures = tuple((name, source.buffer, axis) for name, source, axis in call.measures)
        stacks = (call.origin.stack,) if call.origin.stack else ()
        return ir.Call(call.target, self.for_host(call.args), self.for_host(call.kwargs), results, measures, stacks)

    def contract(self, stage: ContractionStage, epilogue: ir.Launch | None) -> ir.Contract:
        operands = tuple(None if each is None else self.view(each) for each in stage.operands)
        extras = tuple(ir.View(self.buffer(extra), extra.sizes, extra.strides) for extra in stage.extras)
        stacks = epilogue.stacks if epilogue else (stage.origin.stack,) if stage.origin.stack else ()
        return ir.Contract(stage.contraction, operands, epilogue, extras, stacks)

    def launch(self, group: Group, effects: Sequence[Effect]) -> ir.Launch:
        epilogue = None
        if stage := group.contraction:
            loops = inverse(group.resolve(group.point), stage.sizes)
            assert loops is not None
            epilogue = stage.sizes, loops
        draft = emit(group, effects, self.buffer)
        key = tuple(draft.loops), tuple(draft.ordered), tuple(draft.body), epilogue, *[b.dtype for b in draft.buffers]
        if (done := self.arranged.get(key)) is None:
            done = self.arranged[key] = arrange(draft, self.hint, epilogue)
        pointers = tuple(map(ir.Pointer, draft.buffers, done.offsets))
        stacks = tuple(dict.fromkeys(origin.stack for origin in group.origins if origin.stack))
        operators = tuple(origin.operator for origin in sorted(group.origins) if origin.operator)
        return ir.Launch(done.kernel, pointers, done.scalars, stacks=stacks, operators=operators)

    def input_written_by(self, group: Group) -> Read | None:
        place = group.effects[0].place
        return place if place is not None and isinstance(self.fused.home(place.stage), Source) else None

    def logged(self, group: Group, target: Stage) -> tuple[ir.Launch, ir.Launch]:
        """A kernel that logs the elements that a write stores to, and one that stores the logged values to `target`.

        Ahead of a write to an input, that is an undo log. After a write to a copy of an input, it is a redo log.
        """
        place, _, _, condition = group.effects[0]
        assert place is not None
        loops = tuple(group.loops_around(group.point))
        sizes = tuple(map(extent_of, loops))
        log, replay = list[Effect](), Group(sizes, group.position, Origin(), {})

        def noted(term: Term) -> Read:
            entries = Stage(sizes, term.dtype, dense(sizes))
            log.append(Effect(Read(entries, loops), term))
            return Read(entries, replay.point)

        span = dot([size - 1 for size in target.sizes], target.strides, 1)
        index = address(group.resolve(place.coordinates), target.strides)
        if varying((index,)).isdisjoint(group.lookups):
            (index,) = rewrite((index,), bindings(loops, replay.point))
        else:
            addresses, index = noted(position(index)), Symbol("k0", span)
            replay.divide(frozenset())
            replay.ordered, replay.lookups[index] = bool(sizes), (addresses, replay.point)
        flat = Source((span,), place.dtype, (1,), buffer=self.buffer(target))
        values, chosen = noted(Read(place.stage, place.coordinates)), None if condition is None else noted(condition)
        replay.effects.append(Effect(Read(flat, (index,)), values, only_where=chosen))
        return self.launch(group, log), self.launch(replay, replay.effects)


def _repeats_a_check(check: ir.Launch, steps: Sequence[ir.ProgramStep]) -> bool:
    for step in itertools.islice(reversed(steps), NEAR):
        if not isinstance(step, ir.Launch) or writes(step):
            break
        if (step.pointers, step.scalars, step.kernel) == (check.pointers, check.scalars, check.kernel):
            return True
    return False
