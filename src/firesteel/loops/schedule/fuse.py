"""Decides, for each stage, which kernels compute it and whether it is stored.

Stages are placed from the last to the first, so all the readers of one are known by then. It is inlined where that
repeats no work, or little. Otherwise it is stored: by its first reader if that visits each element once, and else by a
kernel of its own. A kernel runs at the position of the stage that began it, and inlining only ever delays pure work,
so no cycle can form.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from firesteel.loops.ir.axes import Indices, address, axes_of, dense, inverse, rewrite, varying
from firesteel.loops.ir.index import Symbol, stride_along, trip_count
from firesteel.loops.ir.target import WORD_BYTES
from firesteel.loops.lower import layout
from firesteel.loops.lower.context import CHEAP, Context
from firesteel.loops.lower.graph_lowering import InputWrite, LoweredGraph
from firesteel.loops.lower.stages import (
    NEAR,
    Assertion,
    BufferStage,
    Computed,
    ContractionStage,
    Event,
    Expansion,
    HostCall,
    NodeOrigin,
    Read,
    Stage,
    StageWrite,
    StridedView,
    ancestors,
    indices_in,
    reads_in,
)
from firesteel.loops.lower.terms import ContractionTerm, ReduceTerm, ScanTerm, Term
from firesteel.loops.schedule.group import FusionGroup, Sink, Use
from firesteel.support.trees import leaves

MAX_DEPTH = 120  # bounds the recursion over a kernel's terms
MAX_TERMS = 400  # in a kernel; past this, compiling it costs more than the fusion saves
MAX_CALLBACK_TERMS = 64  # up to which a callback computes again what several heads or layers share
MAX_COPIES = 8  # of one stage's code
MAX_MASKED_REPEATS = 2  # evaluations of each element of a cheap stage that is only read under masks
THIN_SLICE = 8  # a part that is so many times smaller than its stage
MAX_SIBLINGS = 4  # recent kernels that a stage may join, and small writes that may share one
MAX_SCATTERED_LINES = 4  # cache lines of a row that a scatter writes at a time
MAX_STREAMS = 12  # columns of up to so many rows are as good as a stream: a prefetcher follows each row
_ANY_OPERAND = Stage((), torch.bool, ())


@dataclass
class Fused:
    """The kernels and calls, in no order."""

    commit: int  # the first position at which inputs are overwritten
    groups: list[FusionGroup] = field(default_factory=list)
    calls: list[HostCall] = field(default_factory=list)
    expansions: list[Expansion] = field(default_factory=list)
    contractions: list[ContractionStage] = field(default_factory=list)  # those that have no epilogue
    callbacks: dict[ContractionStage, list[FusionGroup]] = field(default_factory=dict)
    homes: dict[Stage, Stage] = field(default_factory=dict)  # whose memory a stage shares
    deferred: dict[FusionGroup, BufferStage] = field(default_factory=dict)  # writes to a copy, replayed at the commit
    used: set[Stage] = field(default_factory=set)

    def home(self, stage: Stage) -> Stage:
        while stage in self.homes:
            stage = self.homes[stage]
        return stage


def fuse(cx: Context, graph: LoweredGraph) -> Fused:
    cx.events = _hoist_stages(cx)
    fuser = _Fuser(cx)
    fuser.hold([graph.outputs, [(call.args, call.kwargs) for call in graph.aten_writes]], math.inf)
    fuser.write_inputs(graph.kernel_writes)
    for event in reversed(cx.events):
        fuser.place(event)
    for call in graph.aten_writes:
        call.position = fuser.result.commit + len(graph.kernel_writes)
    fuser.result.calls += graph.aten_writes
    return fuser.result


def _hoist_stages(cx: Context) -> list[Event]:
    """Move each stage up to just after its last operand, if that is no smaller, and renumber the positions.

    The readers of an array then stand together, so they can share a kernel or an epilogue, and it dies sooner.
    Checks move up too, with what they need, since a write that no check follows needs no undo log.
    Nothing passes a call, whose scalar results a stage may use.
    """
    checked: set[Stage] = set()
    for event in cx.events:
        if isinstance(event, Assertion):
            needed = {each for read in reads_in(event.condition) for each in ancestors(read.stage, NEAR)}
            checked.update([event], (each for each in needed if cx.count(each.sizes) <= cx.count(event.sizes)))
    anchors: dict[Event, int] = {}
    last_call = -1
    for event in cx.events:
        anchors[event] = event.position
        if isinstance(event, HostCall):
            last_call = event.position
        elif isinstance(event, Stage) and (term := _definition(event)) is not None:
            operands = [read.stage for read in reads_in(term)]
            largest = max((cx.count(each.sizes) for each in operands if not isinstance(each, BufferStage)), default=-1)
            if event in checked or largest >= cx.count(event.sizes):
                anchors[event] = max([last_call, *(anchors[each] for each in operands)])
    ordered = sorted(cx.events, key=lambda event: (anchors[event], event.position))
    for position, event in enumerate(ordered):
        event.position = position
    return ordered


def _definition(stage: Stage) -> Term | None:
    if isinstance(stage, Assertion):
        return stage.condition
    return stage.body if isinstance(stage, Computed) and not stage.writes else None


class _Fuser:
    def __init__(self, cx: Context) -> None:
        self.cx = cx
        self.result = Fused(commit=len(cx.events) + 1)
        self.uses: dict[Stage, list[Use]] = {}
        self.held: dict[Stage, list[float]] = {}  # the positions at which its memory is read from outside a kernel
        self.copies: dict[FusionGroup, Computed] = {}  # the kernels that begin an update by copying its base
        self.writers: dict[BufferStage, tuple[FusionGroup, InputWrite]] = {}
        self.stores: dict[Stage, list[FusionGroup]] = {}  # the kernels that make a stage's writes
        self.recent: deque[tuple[FusionGroup, Computed, set[Stage]]] = deque(maxlen=MAX_SIBLINGS)

    def place(self, event: Event) -> None:
        if self.result.callbacks and isinstance(event, Stage) and event in self.uses:
            self.serve_callbacks(event)
        if isinstance(event, HostCall):
            self.hold((event.args, event.kwargs), event.position)
            self.result.calls.append(event)
        elif isinstance(event, Expansion):
            self.hold([*event.arguments.values(), *(each.memory for each in event.initial)], event.position)
            self.result.homes.update(event.initial)
            self.result.expansions.append(event)
        elif isinstance(event, Assertion):
            if 0 not in event.sizes:
                group = self.begin(event.sizes, event.position, event.origin)
                group.divided = True
                group.sinks.append(Sink(None, group.adopt(event.condition, event.sizes, group.point)))
        elif isinstance(event, ContractionStage):
            self.place_contraction(event)
        elif event in self.uses or event in self.held:
            self.result.used.add(event)
            if isinstance(event, Computed):
                self.place_computed(event)
            elif isinstance(event, BufferStage) and event in self.writers:
                self.protect_input(event)

    def place_computed(self, stage: Computed) -> None:
        uses = self.uses.get(stage, [])
        if stage.body is not None and uses and (stage.body.op != "checked" or all(map(self.may_check, uses))):
            if (stage not in self.held or stage.loads == 0) and _worth_inlining(self.cx, stage, uses):
                self.inline(stage, uses)
                uses = self.uses[stage] = []
                if stage not in self.held:
                    return
            elif not stage.writes and (hosted := self.hosted(stage)) and _can_inline(self.cx, stage, hosted):
                self.inline(stage, hosted)
                group, read = hosted[0]
                group.sinks.append(Sink(Read(stage, read.coordinates), read))
                self.share_with_update(stage, [use for use in uses if use[0] is not group])
                return
        self.share_with_update(stage, uses)
        self.begin_kernels(stage)

    def may_check(self, use: Use) -> bool:
        """A mask would feed a check with zeros. An epilogue must not fail, and nor must a kernel that overwrites."""
        group, read = use
        return not read.mask and group.contraction is None and group.hosts and group.position < self.result.commit

    # Readers

    def hold(self, values: object, position: float) -> None:
        """Note that the host or a contraction reads the memory of these views."""
        for view in leaves(values, StridedView):
            self.held.setdefault(view.stage, []).append(position)

    def needed_at(self, stage: Stage, uses: Sequence[Use], apart_from: FusionGroup | None = None) -> list[float]:
        """The positions of those `uses`, and of all that hold the stage."""
        return [*(group.position for group, _ in uses if group is not apart_from), *self.held.get(stage, ())]

    def first_reader(self, stage: Stage, before: float = math.inf) -> list[Use]:
        """The uses in the kernel that needs `stage` ahead of all else, if they are all of one element."""
        uses = self.uses.get(stage)
        if not uses:
            return []
        group, read = min(uses, key=lambda use: use[0].position)
        own = [use for use in uses if use[0] is group]
        element = group.resolve(read.coordinates)
        is_one = all(not each.mask and group.resolve(each.coordinates) == element for _, each in own)
        return own if is_one and group.position < min([before, *self.needed_at(stage, uses, group)]) else []

    def hosted(self, stage: Computed) -> list[Use]:
        """The uses in a kernel that can store `stage` as it computes it."""
        uses = self.first_reader(stage)
        if not uses or not uses[0][0].hosts:
            return []
        group, read = uses[0]
        if stage.per_row:
            return uses
        if not group.visits_once(read, group.loops_around(read.coordinates)):
            return []
        if (nest := group.nest_of(read.coordinates)) is not None and not self.is_small(stage.sizes):
            return uses if group.innermost(read) in group.nests[nest] else []
        return uses

    def inline(self, stage: Computed, uses: Sequence[Use]) -> None:
        assert stage.body is not None
        for group, read in uses:
            read.inlined = group.adopt(stage.body, stage.sizes, read.coordinates, read.mask, read.depth + stage.depth)
            group.origins[stage.origin] = None

    def is_small(self, sizes: Indices) -> bool:
        return self.cx.target.fits_cache(self.cx.count(sizes))

    # Kernels of a stage's own

    def begin(self, sizes: Indices, position: int, origin: NodeOrigin) -> FusionGroup:
        group = FusionGroup(sizes, position, origin, self.uses)
        if 0 not in sizes:
            self.result.groups.append(group)
        return group

    def store(self, group: FusionGroup, stage: Stage, value: Term) -> None:
        """Make `group` store all of `stage`. The value is over the stage's axes."""
        if 0 not in stage.sizes:
            depth = stage.depth if isinstance(stage, Computed) else 0
            adopted = group.adopt(value, stage.sizes, group.point, depth=depth)
            group.sinks.append(Sink(Read(stage, group.point), adopted))

    def begin_kernels(self, stage: Computed) -> None:
        if stage.body is not None and any(_cuts_vectors(write, stage) for write in stage.writes):
            stage.writes = ()
        if stage.base is not None:
            if self.cx.is_repeated:  # a read that moved past an update would keep it from being made in place
                self.recent.clear()
            group = self.begin(stage.sizes, stage.position, stage.origin)
            self.store(group, stage, stage.base.at(axes_of(stage.sizes)))
            group.hosts = False
            self.copies[group] = stage
        shared: dict[Indices, FusionGroup] = {}
        for write in stage.writes:
            if 0 not in write.sizes:
                group = shared.get(write.sizes) or self.begin(write.sizes, stage.position, stage.origin)
                self.begin_write(group, stage, write)
                self.stores.setdefault(stage, []).append(group)
                are_few = len(stage.writes) <= MAX_SIBLINGS and self.is_small(stage.sizes)
                if are_few and stage.base is None and not group.divided:  # each costs less than a step does
                    shared[write.sizes] = group
        if stage.base is None and not stage.writes and stage.body is not None and not stage.undefined:
            operands = self.largest_operands(stage)
            group = self.sibling(stage, operands) or self.begin(stage.sizes, stage.position, stage.origin)
            group.divided |= isinstance(stage.body, ReduceTerm)
            group.origins[stage.origin] = None
            self.store(group, stage, stage.body)
            self.recent.append((group, stage, operands))

    def largest_operands(self, stage: Computed) -> set[Stage]:
        """In a loop, pointwise stages are siblings whatever they read: a body of one kernel can take in its loop."""
        if self.cx.is_repeated and not stage.per_row:
            return {stage, _ANY_OPERAND}
        counts = {each: self.cx.count(each.sizes) for each in ancestors(stage, NEAR)}
        return {each for each, count in counts.items() if count == max(counts.values())}

    def sibling(self, stage: Computed, operands: set[Stage]) -> FusionGroup | None:
        """Find a kernel for horizontal fusion: it traverses the same large operand alike, and runs soon enough."""
        reduces = stage not in operands
        if stage.per_row != reduces:
            return None
        needed = min(self.needed_at(stage, self.uses.get(stage, ())), default=math.inf)
        for group, other, shared in reversed(self.recent):
            is_alike = (other.sizes, other.per_row, other not in shared) == (stage.sizes, reduces, reduces)
            has_room = group.contraction is None and group.nest_of(group.point) is None and group.size < MAX_TERMS // 2
            if is_alike and has_room and group.position < needed and not operands.isdisjoint(shared):
                if layout.same_strides(stage.sizes, stage.strides, other.strides):
                    return group
        return None

    def begin_write(self, group: FusionGroup, stage: Computed, write: StageWrite) -> None:
        if ordered := varying(tuple(group.point[axis] for axis in write.ordered)):
            group.divide(frozenset(group.loops) - ordered)
        group.ordered = bool(ordered)
        group.divided |= bool(write.place.args or write.only_where is not None)
        group.hosts = stage.base is None and write.only_where is None
        place = group.adopt_place(write.place, write.sizes)
        if ordered and not isinstance(write.value, ScanTerm):
            self.scatter_whole_lines(group, place)
        value = group.adopt(write.value, write.sizes, group.point)
        condition = None if write.only_where is None else group.adopt(write.only_where, write.sizes, group.point)
        group.sinks.append(Sink(place, value, write.combine, condition))
        for place, value in write.also:
            group.sinks.append(
                Sink(group.adopt_place(place, write.sizes), group.adopt(value, write.sizes, group.point))
            )

    def scatter_whole_lines(self, group: FusionGroup, place: Read) -> None:
        """Strip-mine a scatter of rows, so that it takes a few cache lines of each at a time, and not one column."""
        column = group.innermost(place)
        if column in group.loops and isinstance(width := column.extent, int) and not self.is_small(group.sizes):
            line = max(self.cx.target.cache_line_bytes, self.cx.target.vector_bytes) // WORD_BYTES
            lines = min(MAX_SCATTERED_LINES, max(width // line // self.cx.target.threads, 1))  # a run for each thread
            runs = range(lines * line, 0, -line)
            run = next((run for run in runs if width % run == 0 and width > run), None)
            others = self.cx.hint(trip_count(loop for loop in group.loops if loop != column))
            is_shared_out = others >= max(self.cx.target.threads, self.cx.target.min_parallel_rows)
            if (width < line or is_shared_out) and column in group.loops_of(tuple(group.indirect)):
                group.loops.remove(column)  # each element has its own index, so read them all in one stream
                group.nests[0].append(column)
            elif run:
                group.loops.remove(low := group.split(group.loops, column, width // run, run))
                group.nests[0].append(low)

    # Updates in place

    def write_inputs(self, writes: dict[BufferStage, InputWrite]) -> None:
        """Writes that are computed from one another share a kernel, as an optimizer's moments and weights do."""
        groups: dict[Stage, FusionGroup] = {}
        for target in sorted(writes, key=lambda target: -writes[target].value.stage.position):
            value, origin, _ = writes[target]
            group = groups.get(value.stage)
            is_alone = not isinstance(value.stage, Computed) or value.stage.body is None
            if group is None or is_alone or group.point != axes_of(target.sizes, "i"):
                group = self.begin(target.sizes, self.result.commit + len(self.writers), origin)
                groups.update({} if is_alone else dict.fromkeys(ancestors(value.stage), group))
            self.store(group, target, value.at(axes_of(target.sizes)))
            self.writers[target] = group, writes[target]

    def needless_copy(self, stage: Stage, uses: Sequence[Use]) -> FusionGroup | None:
        """Find the kernel that copies `stage` to update it, if nothing reads the old values afterwards."""
        for group, _ in uses:
            update = self.copies.get(group)
            if update and update.base and update.base.stage is stage and update.base.whole:
                if max(self.needed_at(stage, uses, group), default=-1) < update.position:
                    return group
        return None

    def share_with_update(self, stage: Stage, uses: Sequence[Use]) -> None:
        """Store `stage` straight into the memory of its update, where that saves the copy."""
        if copy := self.needless_copy(stage, uses):
            update = self.copies[copy]
            if not stage.pinned or layout.same_strides(stage.sizes, stage.strides, update.strides):
                stage.strides = update.strides
                self.result.homes[stage] = self.result.home(update)
                self.result.groups.remove(copy)

    def protect_input(self, source: BufferStage) -> None:
        """Update a written input in place, or else make sure that no kernel reads it once it is overwritten."""
        writer, (value, _, updates) = self.writers[source]
        uses = self.uses.get(source, [])
        if (copy := self.needless_copy(source, uses)) and value.whole and value.stage.output is None:
            final = value.stage
            if self.result.home(self.copies[copy]) is final and len(writer.sinks) == 1:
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

        def is_stale(group: FusionGroup, read: Read) -> bool:
            return group.position > writer.position or (group is writer and writer.resolve(read.coordinates) != point)

        if stale := [read for group, read in uses if is_stale(group, read)]:
            snapshot = Stage(source.sizes, source.dtype, dense(source.sizes))
            group = self.begin(source.sizes, self.result.commit - 1, next(iter(writer.origins)))
            self.store(group, snapshot, Read(source, axes_of(source.sizes)))
            for read in stale:
                read.stage = snapshot

    # Epilogues

    def place_contraction(self, stage: ContractionStage) -> None:
        needed = [position for extra in stage.extras for position in self.needed_at(extra, self.uses.get(extra, ()))]
        if not needed and stage not in self.uses and stage not in self.held:
            return
        if stage.innermost is None:
            self.result.contractions.append(stage)
            self.place_operands(stage, stage.position)
            return
        result = ContractionTerm(stage.dtype)
        uses = self.first_reader(stage, before=min([self.result.commit - 1, *needed]))
        if uses and _can_be_epilogue(stage, *uses[0]):
            group, first = uses[0]
            for _, read in uses:
                read.inlined = result
            if len(uses) < len(self.uses[stage]) or stage in self.held:
                group.sinks.append(Sink(Read(stage, first.coordinates), result))
            group.point = first.coordinates
        else:
            group = self.begin(stage.sizes, stage.position, stage.origin)
            self.store(group, stage, result)
        group.contraction = stage
        group.divided = True
        group.origins[stage.origin] = None
        self.place_operands(stage, group.position)

    def place_operands(self, stage: ContractionStage, position: int) -> None:
        self.hold(stage.operands, position)
        for callback in stage.callbacks:
            group = FusionGroup(callback.sizes, position, stage.origin, self.uses)
            group.contraction, group.callback, group.divided, group.hosts = stage, callback, True, False
            group.sinks.append(Sink(None, group.adopt(callback.value, callback.sizes, group.point)))
            self.result.callbacks.setdefault(stage, []).append(group)

    def serve_callbacks(self, stage: Stage) -> None:
        """Take the reads of a stage out of the callbacks that are passed its elements, or had better compute them."""
        rest = []
        for group, read in self.uses.pop(stage):
            if group.callback and group.contraction and stage in group.callback.arguments:
                passed = ContractionTerm(group.contraction.dtype, group.callback.arguments.index(stage))
                read.inlined = passed.stored_as(stage.dtype)
            elif group.callback and isinstance(stage, Computed) and self.belongs_in(group, stage):
                self.inline(stage, [(group, read)])
            else:
                rest.append((group, read))
        if rest:
            self.uses[stage] = rest

    def belongs_in(self, group: FusionGroup, stage: Computed) -> bool:
        """Whether it follows from a callback's arguments, or is a large matrix that is cheaper computed than stored."""
        if group.callback is None or stage.body is None or stage.body.op in ("reduce", "checked") or stage in self.held:
            return False
        if not ancestors(stage, MAX_TERMS).isdisjoint(group.callback.arguments):
            return group.size <= MAX_TERMS
        is_large = self.cx.count(stage.sizes) >= self.cx.count(group.sizes[-2:]) and not self.is_small(stage.sizes)
        is_cheap = stage.own_cost <= CHEAP and not any(read.args for read in reads_in(stage.body))
        return is_large and is_cheap and not stage.per_row and group.size <= MAX_CALLBACK_TERMS


def _can_be_epilogue(stage: ContractionStage, group: FusionGroup, read: Read) -> bool:
    """Whether `group` reads each element of the contraction once, and only stores, contiguously along its vectors."""
    if group.nests or group.contraction or group.can_fail or not group.hosts:
        return False
    if not group.visits_once(read, group.loops):
        return False
    loops = inverse(group.resolve(read.coordinates), stage.sizes)
    assert stage.innermost is not None
    lanes = axes_of(stage.sizes)[stage.innermost]
    places = [sink.place for sink in group.sinks if sink.place is not None]
    stores = rewrite(tuple(address(group.resolve(each.coordinates), each.stage.strides) for each in places), loops)
    is_contiguous = not isinstance(lanes, Symbol) or all(stride_along(index, lanes) == 1 for index in stores)
    return is_contiguous and len(places) == len(group.sinks)


def _cuts_vectors(write: StageWrite, stage: Stage) -> bool:
    """Whether the mask of a write varies along the contiguous axis. Such stores are slower than masked loads."""
    mask = frozenset() if write.only_where is None else varying(indices_in(write.only_where))
    return any(stride == 1 and axis in mask for axis, stride in zip(axes_of(stage.sizes), stage.strides, strict=True))


def _worth_inlining(cx: Context, stage: Computed, uses: Sequence[Use]) -> bool:
    if stage.cost is not None:
        return True
    distinct = {(group, group.resolve(read.coordinates), read.mask): (group, read) for group, read in uses}
    if len(distinct) > MAX_COPIES:
        return False
    if stage.per_row:
        return len(distinct) == 1 and _can_inline(cx, stage, uses)
    evaluations = sum(cx.hint(trip_count(group.loops_around(read.indices))) for group, read in distinct.values())
    # Each piece of a concatenation is computed over all of it, under a mask.
    # A piece that is a thin slice needs no mask, and to store the stage would be to compute all the rest too.
    reached = sum(cx.hint(trip_count(group.loops_of(read.indices))) for group, read in distinct.values())
    is_partial = all(read.mask for _, read in uses) or THIN_SLICE * reached <= cx.count(stage.sizes)
    repeats = MAX_MASKED_REPEATS if stage.own_cost <= CHEAP and is_partial else 1
    saves_a_launch = len(distinct) == 1 and evaluations * max(stage.own_cost, 1) < cx.target.launch_work
    return (saves_a_launch or evaluations <= repeats * cx.count(stage.sizes)) and _can_inline(cx, stage, uses)


def _can_inline(cx: Context, stage: Computed, uses: Sequence[Use]) -> bool:
    """This may divide a kernel's loops, so that a value that it needs once for each row is computed once."""
    if any(read.depth > MAX_DEPTH or group.size > MAX_TERMS for group, read in uses):
        return False
    if not stage.per_row:
        return True
    group, read = uses[0]
    if not group.divided:
        rows = [loop for loop in group.loops if loop in varying(group.resolve(read.coordinates))]
        if not group.visits_once(read, rows) or not _worth_dividing(cx, group, rows):
            return False
        group.divide(frozenset(rows))
    reduces = isinstance(stage.body, ReduceTerm)
    if group.visits_once(read, group.loops):
        return group.contraction is None or not reduces
    return group.visits_once(read, group.loops_around(read.coordinates)) and not reduces


def _worth_dividing(cx: Context, group: FusionGroup, rows: Sequence[Symbol]) -> bool:
    """Dividing does not pay if it leaves threads idle, or turns a stream through memory into a walk down columns."""
    if len(rows) == len(group.loops) or cx.target.fits_cache(cx.hint(trip_count(group.loops))):
        return True
    is_parallel = cx.hint(trip_count(rows)) >= cx.target.min_parallel_rows
    streams = cx.hint(trip_count(loop for loop in group.loops if loop not in rows))
    return is_parallel and (streams <= MAX_STREAMS or group.innermost(group.sinks[0].place) not in rows)
