"""Moves work earlier: stages before fusion, so that more of them fuse, and ATen calls after it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from firesteel.loops import ir
from firesteel.loops.ir.analysis import reads, writes
from firesteel.loops.ir.axes import Indices
from firesteel.loops.lower.layout import Hint
from firesteel.loops.lower.stages import NEAR, Assertion, BufferStage, Computed, HostCall, Stage, ancestors, reads_in
from firesteel.loops.lower.terms import Term

MAX_HOISTED_BYTES = 64 << 20  # results that are made early are live for longer


def hoist_stages(events: Sequence[Stage | HostCall], count: Callable[[Indices], int]) -> list[Stage | HostCall]:
    """Move each stage up to just after its last operand, if that is no smaller, and renumber the positions.

    The readers of an array then stand together, so they can share a kernel or an epilogue, and it dies sooner.
    Checks move up too, with what they need, since a write that no check follows needs no undo log.
    Nothing passes a call, whose scalar results a stage may use.
    """
    checked: set[Stage] = set()
    for event in events:
        if isinstance(event, Assertion):
            needed = {each for read in reads_in(event.condition) for each in ancestors(read.stage, NEAR)}
            checked.update([event], (each for each in needed if count(each.sizes) <= count(event.sizes)))
    anchors: dict[Stage | HostCall, int] = {}
    last_call = -1
    for event in events:
        anchors[event] = event.position
        if isinstance(event, HostCall):
            last_call = event.position
        elif (term := _definition(event)) is not None:
            operands = [read.stage for read in reads_in(term)]
            largest = max((count(each.sizes) for each in operands if not isinstance(each, BufferStage)), default=-1)
            if event in checked or largest >= count(event.sizes):
                anchors[event] = max([last_call, *(anchors[each] for each in operands)])
    ordered = sorted(events, key=lambda event: (anchors[event], event.position))
    for position, event in enumerate(ordered):
        event.position = position
    return ordered


def _definition(stage: Stage) -> Term | None:
    if isinstance(stage, Assertion):
        return stage.condition
    return stage.body if isinstance(stage, Computed) and not stage.writes else None


def hoist_calls(steps: Sequence[ir.ProgramStep], hint: Hint) -> list[ir.ProgramStep]:
    """Lengthen the runs of native steps: a pure call that needs nothing from the current run goes ahead of it.

    Calls keep their order among themselves, and with it the random stream.
    """
    done: list[ir.ProgramStep] = []
    run: list[ir.ProgramStep] = []
    written: set[str] = set()
    hoisted_bytes = 0
    for step in steps:
        if isinstance(step, ir.Call):
            hoisted_bytes += sum(hint(buffer.dense_bytes) for buffer in writes(step))
            depends = any(buffer.name in written for buffer in reads(step))
            if depends or hoisted_bytes > MAX_HOISTED_BYTES or not step.is_pure:
                done += run
                run, written, hoisted_bytes = [], set(), 0
            done.append(step)
        else:
            run.append(step)
            written.update(buffer.name for buffer in writes(step))
    return done + run
