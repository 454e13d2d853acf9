"""Reorders a program's steps, within their dependences."""

from __future__ import annotations

from collections.abc import Sequence

from firesteel.loops import ir
from firesteel.loops.ir.analysis import calls_in, may_fail, reads, scalars_defined_by, scalars_used_by, writes
from firesteel.loops.lower.layout import Hint

MAX_HOISTED_BYTES = 64 << 20  # results that are made early are live for longer


def hoist_calls(steps: Sequence[ir.ProgramStep], hint: Hint) -> list[ir.ProgramStep]:
    """Lengthen the runs of native steps: a pure call that needs nothing from the current run goes ahead of it.

    Calls keep their order among themselves, and with it the random stream. The expansions of one body define the same
    scalars, so a call that defines one again stays behind the kernels that use the old value.
    """
    done: list[ir.ProgramStep] = []
    run: list[ir.ProgramStep] = []
    written: set[str] = set()
    defined: set[str] = set()
    hoisted_bytes = 0
    for step in steps:
        if calls_in([step]):
            hoisted_bytes += sum(hint(buffer.dense_bytes) for buffer in writes(step))
            depends = any(buffer.name in written for buffer in reads(step))
            stays = not (isinstance(step, ir.Call) and step.is_pure and defined.isdisjoint(scalars_defined_by(step)))
            defined.update(scalars_defined_by(step) if isinstance(step, ir.Call) else ())
            if depends or hoisted_bytes > MAX_HOISTED_BYTES or stays:
                done += run
                run, written, hoisted_bytes = [], set(), 0
            done.append(step)
        else:
            run.append(step)
            written.update(buffer.name for buffer in writes(step))
    return done + run


def hoist_checks(steps: Sequence[ir.ProgramStep]) -> list[ir.ProgramStep]:
    """Run first the checks that need no call, with the kernels that feed them. A host that waits for them waits least.

    A failed check runs the whole call again eagerly, so it may come early.
    """
    movable: list[int] = []
    read: set[str] = set()  # by the steps that stay
    written: set[str] = set()
    for position, step in enumerate(steps):
        if isinstance(step, ir.Launch) and not any(each.storage is ir.Storage.INPUT for each in writes(step)):
            if written.isdisjoint(_touched(step) | scalars_used_by(step)) and read.isdisjoint(_names(writes(step))):
                movable.append(position)
                continue
        if any(not call.is_pure for call in calls_in([step])):  # it may write whatever it is given
            written |= _touched(step)
        read |= _names(reads(step))
        written.update(_names(writes(step)), *map(scalars_defined_by, calls_in([step])))
    early: set[int] = set()
    read, written = set(), set()  # by the early steps
    for position in reversed(movable):
        step = steps[position]
        if may_fail(step) or _names(writes(step)) & read or _touched(step) & written:
            early.add(position)
            read |= _names(reads(step))
            written |= _names(writes(step))
    return [steps[position] for position in sorted(range(len(steps)), key=lambda position: position not in early)]


def _names(buffers: Sequence[ir.Buffer]) -> set[str]:
    return {buffer.name for buffer in buffers}


def _touched(step: ir.ProgramStep) -> set[str]:
    return _names(reads(step) + writes(step))
