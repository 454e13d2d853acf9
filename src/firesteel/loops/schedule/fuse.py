"""Decides, for each stage, which kernels compute it and whether it is stored.

Stages are taken from the last to the first, so all the readers of one are known when its turn comes. It is
inlined where that repeats no work, or little. Otherwise it is stored: by its first reader if that visits each
element once, and else by a kernel of its own. A kernel runs at the position of the stage that began it, and
inlining only ever delays pure work, so no cycle can form.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from firesteel.loops.ir.index import Symbol, stride_along
from firesteel.loops.lower import layout
from firesteel.loops.lower.axes import Indices, address, axes_of, dense, inverse, rewrite, varying
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.lazy import (
    NEAR,
    Assertion,
    Computed,
    ContractionStage,
    HostCall,
    Lazy,
    Origin,
    Read,
    Source,
    Stage,
    Strided,
    Write,
    ancestors,
    indices_in,
)
from firesteel.loops.lower.terms import Term
from firesteel.loops.schedule.group import Effect, Group
from firesteel.loops.schedule.inlining import LARGEST, SMALL, Use, can_inline, innermost, worth_inlining
from firesteel.loops.schedule.order import hoist
from firesteel.support.trees import leaves

MOST_SIBLINGS = 4


class Written(NamedTuple):
    """The new value of an input."""

    value: Lazy
    origin: Origin
    updates: Sequence[Stage] | None  # if only their writes may reach the input: the stages from it to the value


@dataclass
class Fused:
    """The kernels and calls, in no order. `commit` is the first position at which inputs are overwritten."""

    commit: int
    groups: list[Group] = field(default_factory=list)
    calls: list[HostCall] = field(default_factory=list)
    contractions: list[ContractionStage] = field(default_factory=list)  # those that have no epilogue
    homes: dict[Stage, Stage] = field(default_factory=dict)  # whose memory a stage shares
    deferred: dict[Group, Source] = field(default_factory=dict)  # writes to a copy, made again at the commit
    used: set[Stage] = field(default_factory=set)

    def home(self, stage: Stage) -> Stage:
        while stage in self.homes:
            stage = self.homes[stage]
        return stage


def fuse(cx: Context, outputs: Sequence[object], written: dict[Source, Written]) -> Fused:
    cx.events = hoist(cx.events, cx.count)
    fusion = _Fusion(cx)
    fusion.hold(outputs, math.inf)
    fusion.write_inputs(written)
    for event in reversed(cx.events):
        fusion.place(event)
    return fusion.result


class _Fusion:
    def __init__(self, cx: Context) -> None:
        self.cx = cx
        self.result = Fused(commit=len(cx.events) + 1)
        self.uses: dict[Stage, list[Use]] = {}
        self.held: dict[Stage, list[float]] = {}  # the positions at which its memory is read from outside a kernel
        self.copies: dict[Group, Computed] = {}  # the kernels that begin an update by copying its base
        self.writers: dict[Source, tuple[Group, Written]] = {}
        self.stores: dict[Stage, list[Group]] = {}  # the kernels that make a stage's writes
        self.recent: deque[tuple[Group, Computed, set[Stage]]] = deque(maxlen=MOST_SIBLINGS)

    def hold(self, values: object, position: float) -> None:
        for view in leaves(values, Strided):
            self.held.setdefault(view.stage, []).append(position)

    def begin(self, sizes: Indices, position: int, origin: Origin) -> Group:
        group = Group(sizes, position, origin, self.uses)
        if 0 not in sizes:
            self.result.groups.append(group)
        return group

    def store(self, group: Group, stage: Stage, value: Term) -> None:
        """Makes `group` store all of `stage`. The value is over the stage's axes."""
        if 0 not in stage.sizes:
            adopted = group.adopt(value, stage.sizes, group.point, depth=getattr(stage, "depth", 0))
            group.effects.append(Effect(Read(stage, group.point), adopted))

    def write_inputs(self, written: dict[Source, Written]) -> None:
        """Writes that are computed from one another share a kernel, as an optimizer's moments and weights do."""
        groups: dict[Stage, Group] = {}
        for target in sorted(written, key=lambda target: -written[target].value.stage.position):
            value, origin, _ = written[target]
            group = groups.get(value.stage)
            alone = not isinstance(value.stage, Computed) or value.stage.body is None
            if group is None or alone or group.point != axes_of(target.sizes, "i"):
                group = self.begin(target.sizes, self.result.commit + len(self.writers), origin)
                groups.update({} if alone else dict.fromkeys(ancestors(value.stage), group))
            self.store(group, target, value.at(axes_of(target.sizes)))
            self.writers[target] = group, written[target]

    def place(self, event: Stage | HostCall) -> None:
        if isinstance(event, HostCall):
            self.hold((event.args, event.kwargs), event.position)
            self.result.calls.append(event)
        elif isinstance(event, Assertion):
            if 0 not in event.sizes:
                group = self.begin(event.sizes, event.position, event.origin)
                group.divided = True
                group.effects.append(Effect(None, group.adopt(event.condition, event.sizes, group.point)))
        elif isinstance(event, ContractionStage):
            self.place_contraction(event)
        elif event in self.uses or event in self.held:
            self.result.used.add(event)
            if isinstance(event, Computed):
                self.place_computed(event)
            elif isinstance(event, Source) and event in self.writers:
                self.protect_input(event)

    def place_computed(self, stage: Computed) -> None:
        uses = self.uses.get(stage, [])
        if stage.body is not None and uses:
            if (stage not in self.held or stage.loads == 0) and worth_inlining(self.cx, stage, uses):
                self.inline(stage, uses)
                uses = self.uses[stage] = []
                if stage not in self.held:
                    return
            elif not stage.writes and (hosted := self.hosted(stage)) and can_inline(self.cx, stage, hosted):
                self.inline(stage, hosted)
                group, read = hosted[0]
                group.effects.append(Effect(Read(stage, read.coordinates), read))
                self.share_with_update(stage, [use for use in uses if use[0] is not group])
                return
        self.share_with_update(stage, uses)
        self.begin_kernels(stage)

    def inline(self, stage: Computed, uses: Sequence[Use]) -> None:
        assert stage.body is not None
        for group, read in uses:
            read.inlined = group.adopt(stage.body, stage.sizes, read.coordinates, read.mask, read.depth + stage.depth)
            group.origins[stage.origin] = None

    def first_reader(self, stage: Stage, before: float = math.inf) -> list[Use]:
        """The uses in the kernel that needs `stage` ahead of all else, if they are all of one element."""
        uses = self.uses.get(stage)
        if not uses:
            return []
        group, read = min(uses, key=lambda use: use[0].position)
        later = [other.position for other, _ in uses if other is not group] + self.held.get(stage, [])
        own = [use for use in uses if use[0] is group]
        alike = all(
            not each.mask and group.resolve(each.coordinates) == group.resolve(read.coordinates) for _, each in own
        )
        return own if alike and group.position < min([before, *later]) else []

    def hosted(self, stage: Computed) -> list[Use]:
        """The uses in a kernel that can store `stage` on its way."""
        uses = self.first_reader(stage)
        if not uses or not uses[0][0].hosts:
            return []
        group, read = uses[0]
        if stage.per_row:
            return uses
        if not group.visits_once(read, group.loops_around(read.coordinates)):
            return []
        if (nest := group.nest_of(read.coordinates)) is not None and self.cx.count(stage.sizes) > SMALL:
            return uses if innermost(group, read) in group.nests[nest] else []
        return uses

    def begin_kernels(self, stage: Computed) -> None:
        if stage.body is not None and any(_cuts_vectors(write, stage) for write in stage.writes):
            stage.writes = ()
        if stage.base is not None:
            group = self.begin(stage.sizes, stage.position, stage.origin)
            self.store(group, stage, stage.base.at(axes_of(stage.sizes)))
            group.hosts, self.copies[group] = False, stage
        shared: dict[Indices, Group] = {}
        for write in stage.writes:
            if 0 not in write.sizes:
                group = shared.get(write.sizes) or self.begin(write.sizes, stage.position, stage.origin)
                self.begin_write(group, stage, write)
                self.stores.setdefault(stage, []).append(group)
                few = len(stage.writes) <= MOST_SIBLINGS and self.cx.count(stage.sizes) <= SMALL
                if few and stage.base is None and not group.divided:  # small pieces, which cost less than a step does
                    shared[write.sizes] = group
        if stage.base is None and not stage.writes and stage.body is not None and not stage.undefined:
            operands = self.largest_operands(stage)
            group = self.sibling(stage, operands) or self.begin(stage.sizes, stage.position, stage.origin)
            group.divided |= stage.body.op == "reduce"
            group.origins[stage.origin] = None
            self.store(group, stage, stage.body)
            self.recent.append((group, stage, operands))

    def largest_operands(self, stage: Computed) -> set[Stage]:
        counts = {each: self.cx.count(each.sizes) for each in ancestors(stage, NEAR)}
        return {each for each, count in counts.items() if count == max(counts.values())}

    def sibling(self, stage: Computed, operands: set[Stage]) -> Group | None:
        """A kernel that goes through the same large operand in the same way, and runs before `stage` is needed."""
        reduces = stage not in operands
        if stage.per_row != reduces:
            return None
        needed = self.first_needed(stage)
        for group, other, shared in reversed(self.recent):
            alike = (other.sizes, other.per_row, other not in shared) == (stage.sizes, reduces, reduces)
            free = group.contraction is None and group.nest_of(group.point) is None and group.size < LARGEST // 2
            if alike and free and group.position < needed and not operands.isdisjoint(shared):
                if layout.same_strides(stage.sizes, stage.strides, other.strides):
                    return group
        return None

    def first_needed(self, stage: Stage) -> float:
        positions = [group.position for group, _ in self.uses.get(stage, [])] + self.held.get(stage, [])
        return min(positions, default=math.inf)

    def begin_write(self, group: Group, stage: Computed, write: Write) -> None:
        if ordered := varying(tuple(group.point[axis] for axis in write.ordered)):
            group.divide(frozenset(group.loops) - ordered)
        group.ordered = bool(ordered)
        group.divided |= bool(write.place.args or write.only_where is not None)
        group.hosts = stage.base is None and write.only_where is None
        place = group.adopt_place(write.place, write.sizes)
        if ordered and write.value.op != "scan":
            self.write_whole_lines(group, place)
        value = group.adopt(write.value, write.sizes, group.point)
        condition = None if write.only_where is None else group.adopt(write.only_where, write.sizes, group.point)
        group.effects.append(Effect(place, value, write.combine, condition))

    def write_whole_lines(self, group: Group, place: Read) -> None:
        """A scatter of rows takes a few cache lines of each at a time, and not one column."""
        column = innermost(group, place)
        if column in group.loops and isinstance(width := column.extent, int) and self.cx.count(group.sizes) > SMALL:
            run = next((run for run in (64, 48, 32, 16) if width % run == 0 and width > run), None)
            if run and not group.loops_of(tuple(group.lookups)) & {column}:
                group.loops.remove(low := group.split(group.loops, column, width // run, run))
                group.nests[0].append(low)

    def update_of(self, stage: Stage, uses: Sequence[Use]) -> Group | None:
        """The kernel that copies `stage` to update it, if nothing reads the old values afterwards."""
        for group, _ in uses:
            update = self.copies.get(group)
            if update and update.base and update.base.stage is stage and update.base.whole:
                others = [other.position for other, _ in uses if other is not group] + self.held.get(stage, [])
                if max(others, default=-1) < update.position:
                    return group
        return None

    def share_with_update(self, stage: Stage, uses: Sequence[Use]) -> None:
        if copy := self.update_of(stage, uses):
            update = self.copies[copy]
            if not stage.pinned or layout.same_strides(stage.sizes, stage.strides, update.strides):
                stage.strides, self.result.homes[stage] = update.strides, self.result.home(update)
                self.result.groups.remove(copy)

    def protect_input(self, source: Source) -> None:
        """Updates a written input in place, or else makes sure that no kernel reads it once it is overwritten."""
        writer, (value, _, updates) = self.writers[source]
        uses = self.uses.get(source, [])
        if (copy := self.update_of(source, uses)) and value.whole and value.stage.output is None:
            final = value.stage
            if self.result.home(self.copies[copy]) is final and len(writer.effects) == 1:
                if layout.same_strides(source.sizes, source.strides, final.strides):
                    self.result.homes[final] = source
                    self.result.groups.remove(copy)
                    self.result.groups.remove(writer)
                    return
        if updates is not None:
            self.result.groups.remove(writer)
            self.result.deferred.update((group, source) for stage in updates for group in self.stores.get(stage, ()))
            return
        point = writer.resolve(writer.point)
        stale = [
            read
            for group, read in uses
            if group.position > writer.position or (group is writer and writer.resolve(read.coordinates) != point)
        ]
        if stale:
            snapshot = Stage(source.sizes, source.dtype, dense(source.sizes))
            group = self.begin(source.sizes, self.result.commit - 1, next(iter(writer.origins)))
            self.store(group, snapshot, Read(source, axes_of(source.sizes)))
            for read in stale:
                read.stage = snapshot

    def place_contraction(self, stage: ContractionStage) -> None:
        needed = [
            position
            for extra in stage.extras
            for position in [group.position for group, _ in self.uses.get(extra, [])] + self.held.get(extra, [])
        ]
        if not needed and stage not in self.uses and stage not in self.held:
            return
        if stage.innermost is None:
            self.result.contractions.append(stage)
            self.hold(stage.operands, stage.position)
            return
        produced = Term("produced", stage.dtype)
        uses = self.first_reader(stage, before=min([self.result.commit - 1, *needed]))
        if uses and self.can_follow(stage, *uses[0]):
            group = uses[0][0]
            for _, read in uses:
                read.inlined = produced
            point = uses[0][1].coordinates
            if len(uses) < len(self.uses[stage]) or stage in self.held:
                group.effects.append(Effect(Read(stage, point), produced))
        else:
            group = self.begin(stage.sizes, stage.position, stage.origin)
            self.store(group, stage, produced)
            point = group.point
        group.contraction, group.point, group.divided = stage, point, True
        group.origins[stage.origin] = None
        self.hold(stage.operands, group.position)

    def can_follow(self, stage: ContractionStage, group: Group, read: Read) -> bool:
        """Whether `group` can be the epilogue, with each of its stores a run along the product's vectors."""
        if group.nests or group.contraction or not group.hosts or not group.visits_once(read, group.loops):
            return False
        assert stage.innermost is not None
        loops = inverse(group.resolve(read.coordinates), stage.sizes)
        lanes = axes_of(stage.sizes)[stage.innermost]
        places = [effect.place for effect in group.effects if effect.place is not None]
        stores = rewrite(tuple(address(group.resolve(each.coordinates), each.stage.strides) for each in places), loops)
        runs = not isinstance(lanes, Symbol) or all(stride_along(index, lanes) == 1 for index in stores)
        return runs and len(places) == len(group.effects)


def _cuts_vectors(write: Write, stage: Stage) -> bool:
    """Whether the mask of a write varies along the contiguous axis. Such stores are slower than masked loads."""
    mask = frozenset() if write.only_where is None else varying(tuple(indices_in(write.only_where)))
    return any(stride == 1 and axis in mask for axis, stride in zip(axes_of(stage.sizes), stage.strides, strict=True))
