"""Turns fused groups and calls into the steps of a transaction over buffers."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from firesteel.loops import ir
from firesteel.loops.ir.analysis import writes
from firesteel.loops.ir.axes import address, bindings, dense, inverse, rewrite, varying
from firesteel.loops.ir.index import Symbol, dot, extent_of, symbols_of
from firesteel.loops.ir.rewrite import relocated
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.stages import (
    BufferStage,
    Computed,
    ContractionStage,
    Expansion,
    HostCall,
    NodeOrigin,
    Read,
    Stage,
    StridedView,
    subterms,
)
from firesteel.loops.lower.terms import ReduceTerm, ScanTerm, Term, from_index
from firesteel.loops.schedule.fuse import Fused
from firesteel.loops.schedule.group import FusionGroup, Sink
from firesteel.loops.schedule.linearize import CanonicalKernel, EpilogueLoops, Linearizer, canonicalize
from firesteel.support.trees import leaves, map_leaves

RECENT_CHECKS = 8  # how far back a check is compared with others, to drop a repeat


class StepBuilder:
    def __init__(self, cx: Context, fused: Fused, inputs: Sequence[ir.Buffer | ir.Scalar | None], stem: str) -> None:
        """`inputs` are those of the whole program. The names of its buffers begin with `stem`."""
        self.cx = cx
        self.stem = stem
        self.fused = fused
        self.scalar_inputs = {each.name for each in inputs if isinstance(each, ir.Scalar)}
        self.buffers: dict[Stage, ir.Buffer] = {}
        self.kernels: dict[object, CanonicalKernel] = {}  # equal layers give equal drafts
        arguments: list[object] = [(call.args, call.kwargs) for call in fused.calls]
        arguments += [each.arguments[name] for each in fused.expansions for name in each.exposed]
        self.seen_by_host = {fused.home(view.stage) for view in leaves(arguments, StridedView)}

    def build(self) -> list[ir.ProgramStep]:
        """A write to an input goes after the commit if nothing later can fail, and otherwise keeps an undo log."""
        fused = self.fused
        events: list[FusionGroup | HostCall | ContractionStage | Expansion] = [*fused.groups, *fused.calls]
        events += [*fused.contractions, *fused.expansions]
        checks = [group.position for group in fused.groups if group.can_fail or group.sinks[0].place is None]
        checks += [each.position for each in fused.expansions]
        last_failure = max([*checks, *(c.position for c in fused.calls if c.position < fused.commit)], default=-1)
        keeps_order = not fused.deferred and all(each.position < fused.commit for each in events)
        steps: list[ir.ProgramStep] = []
        redo: list[ir.ProgramStep] = []
        committed = False
        for event in sorted(events, key=lambda event: event.position):
            place = self.input_written_by(event) if isinstance(event, FusionGroup) else None
            is_final = event.position >= fused.commit or (place is not None and event.position > last_failure)
            if is_final and not committed:
                steps.append(ir.Commit(keeps_order))
                committed = True
            if isinstance(event, HostCall):
                steps.append(self.call(event))
            elif isinstance(event, Expansion):
                steps += self.expand(event)
            elif isinstance(event, ContractionStage):
                steps.append(self.contract(event, None))
            elif event.contraction is not None:
                steps.append(self.contract(event.contraction, self.launch(event, event.sinks)))
            elif place is not None and not committed:
                log, undo = self.logged(event, place.stage)
                steps += [*log, dataclasses.replace(self.launch(event, event.sinks), undo=undo)]
            elif event in fused.deferred:
                log, replay = self.logged(event, fused.deferred[event])
                steps += [self.launch(event, event.sinks), *log]
                redo.append(replay)
            else:
                launch = self.launch(event, event.sinks)
                if event.sinks[0].place is not None or not _repeats_a_check(launch, steps):
                    steps.append(launch)
        if redo and not committed:
            steps.append(ir.Commit())
        return steps + redo

    def buffer(self, stage: Stage) -> ir.Buffer:
        """A stage lives in the arena if its size follows from the inputs, and only kernels see it."""
        stage = self.fused.home(stage)
        if isinstance(stage, BufferStage):
            return stage.buffer
        if stage not in self.buffers:
            sizes, strides = stage.output or (stage.sizes, stage.strides)
            is_planned = all(symbol.name in self.scalar_inputs for size in sizes for symbol in symbols_of(size))
            is_private = stage.output is None and stage not in self.seen_by_host
            storage = ir.Storage.ARENA if is_planned and is_private else ir.Storage.FRESH
            name = f"{self.stem}{len(self.buffers)}"
            undefined = isinstance(stage, Computed) and stage.undefined
            device = self.cx.target.device
            self.buffers[stage] = ir.Buffer(name, storage, stage.dtype, device, sizes, strides, undefined)
        return self.buffers[stage]

    def view(self, view: StridedView) -> ir.View:
        return ir.View(self.buffer(view.stage), view.sizes, view.strides, view.offset)

    def for_host(self, values: object) -> Any:
        """Replace each `StridedView` among the arguments of a call, or the outputs."""

        def tensor(view: StridedView) -> ir.Buffer | ir.View:
            buffer = self.buffer(view.stage)
            is_whole = (view.sizes, view.strides, view.offset) == (buffer.sizes, buffer.strides, 0)
            return buffer if is_whole or buffer.strides is None else self.view(view)

        return map_leaves(tensor, values, StridedView)

    def call(self, call: HostCall) -> ir.Call:
        needed = self.fused.used | {stage for _, stage, _ in call.measures} if call.measures else self.fused.used
        results = map_leaves(lambda stage: stage.buffer if stage in needed else None, call.results, BufferStage)
        measures = tuple((name, stage.buffer, axis) for name, stage, axis in call.measures)
        stacks = (call.origin.stack,) if call.origin.stack else ()
        return ir.Call(call.target, self.for_host(call.args), self.for_host(call.kwargs), results, measures, stacks)

    def expand(self, expansion: Expansion) -> Sequence[ir.ProgramStep]:
        """Give a body's parameters their memory, and its temporaries names of their own."""
        suffix = self.cx.fresh_name("_")
        places = {name: ir.Pointer(self.buffer(view.stage), view.offset) for name, view in expansion.arguments.items()}

        def locate(buffer: ir.Buffer) -> ir.Pointer:
            if buffer.name not in places:
                is_shared = buffer.storage is ir.Storage.CONSTANT
                places[buffer.name] = ir.Pointer(
                    dataclasses.replace(buffer, name=buffer.name + suffix * (not is_shared))
                )
            return places[buffer.name]

        return relocated(expansion.steps, locate)

    def contract(self, stage: ContractionStage, epilogue: ir.Launch | None) -> ir.Contract:
        operands = tuple(self.view(each) if each else None for each in stage.operands)
        extras = tuple(self.view(extra.memory) for extra in stage.extras)
        stacks = epilogue.stacks if epilogue else (stage.origin.stack,) if stage.origin.stack else ()
        callbacks = tuple(self.launch(group, group.sinks) for group in self.fused.callbacks.get(stage, ()))
        return ir.Contract(stage.contraction, operands, epilogue, extras, stacks, callbacks=callbacks)

    def launch(self, group: FusionGroup, sinks: Sequence[Sink]) -> ir.Launch:
        epilogue = None
        if spanned := group.callback or group.contraction:
            loops = inverse(group.resolve(group.point), spanned.sizes)
            assert loops is not None
            epilogue = EpilogueLoops(spanned.sizes, loops)
        draft = Linearizer(group, self.buffer, self.cx.target).run(sinks)
        key = tuple(draft.loops), tuple(draft.ordered), tuple(draft.body), epilogue, *[b.dtype for b in draft.buffers]
        if (done := self.kernels.get(key)) is None:
            done = self.kernels[key] = canonicalize(draft, self.cx.hint, epilogue)
        pointers = tuple(map(ir.Pointer, draft.buffers, done.offsets))
        stacks = tuple(dict.fromkeys(origin.stack for origin in group.origins if origin.stack))
        operators = tuple(origin.operator for origin in sorted(group.origins) if origin.operator)
        return ir.Launch(done.kernel, pointers, done.scalars, stacks=stacks, operators=operators)

    def input_written_by(self, group: FusionGroup) -> Read | None:
        place = group.sinks[0].place
        return place if place is not None and isinstance(self.fused.home(place.stage), BufferStage) else None

    def logged(self, group: FusionGroup, target: Stage) -> tuple[list[ir.Launch], ir.Launch]:
        """Make kernels that log the elements that a write stores to, and one that stores the log to `target`.

        Ahead of a write to an input, that is an undo log. After a write to a copy of an input, it is a redo log.
        """
        place, _, _, condition = group.sinks[0]
        assert place is not None
        column = group.innermost(place)
        loops = tuple(sorted(group.loops_around(group.point), key=lambda loop: loop == column))
        sizes = tuple(map(extent_of, loops))
        logs: dict[tuple[Symbol, ...], list[Sink]] = {}  # by the loops that they vary with
        replay = FusionGroup(sizes, group.position, NodeOrigin(), {})
        is_plain = group.ordered and condition is None and len(group.nests) == 1 and not _computes_in_order(group)

        def record(term: Term, over: tuple[Symbol, ...] = loops) -> Read:
            shape = tuple(map(extent_of, over))
            entries = Stage(shape, term.dtype, dense(shape))
            logs.setdefault(over, []).append(Sink(Read(entries, over), term))
            return Read(entries, rewrite(over, bindings(loops, replay.point)))

        span = dot([size - 1 for size in target.sizes], target.strides, 1)
        index = address(group.resolve(place.coordinates), target.strides)
        for symbol in (each for each in group.indirect if each in varying((index,))):  # they are logged too
            own = tuple(loop for loop in loops if not is_plain or loop in group.loops_of((symbol,)))
            entry = record(from_index(symbol), own)
            replay.indirect[symbol] = entry, entry.coordinates
        if replay.indirect:
            replay.divide(frozenset())
            replay.ordered = bool(sizes)
        flat = BufferStage((span,), place.dtype, (1,), buffer=self.buffer(target))
        values = record(Read(place.stage, place.coordinates))
        chosen = None if condition is None else record(condition)
        replay.sinks.append(
            Sink(Read(flat, rewrite((index,), bindings(loops, replay.point))), values, only_where=chosen)
        )
        launches = [self.launch(_unordered(group, over) if is_plain else group, sinks) for over, sinks in logs.items()]
        return launches, self.launch(replay, replay.sinks)


def _unordered(group: FusionGroup, loops: Sequence[Symbol]) -> FusionGroup:
    """A scatter's writes need their order, but the entries of its log do not."""
    parallel = copy.copy(group)
    parallel.loops, parallel.nests, parallel.ordered = list(loops), [], False
    return parallel


def _computes_in_order(group: FusionGroup) -> bool:
    """Whether fusion has put a reduction or a scan into what gives its indirect indices."""
    waiting, seen = [term for term, _ in group.indirect.values()], set[Term]()
    while waiting:
        seen.update(fresh := set(subterms(waiting.pop())) - seen)
        waiting += [each.inlined for each in fresh if isinstance(each, Read) and each.inlined is not None]
    return any(isinstance(each, ReduceTerm | ScanTerm) for each in seen)


def _repeats_a_check(check: ir.Launch, steps: Sequence[ir.ProgramStep]) -> bool:
    for step in itertools.islice(reversed(steps), RECENT_CHECKS):
        if not isinstance(step, ir.Launch) or writes(step):
            break
        if (step.pointers, step.scalars, step.kernel) == (check.pointers, check.scalars, check.kernel):
            return True
    return False
