"""Where a program can stop for an interrupt, and leave its inputs as eager could have left them."""

from __future__ import annotations

from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.runtime.ops.partial_writes import update


class Writes:
    """A write is *final* if it has no undo. A call may stop before the first of those, and after the last.

    In between it may stop only if the writes come in eager's order.
    """

    def __init__(self, program: ir.Program) -> None:
        steps = program.steps
        at, commit = next(((at, step) for at, step in enumerate(steps) if type(step) is ir.Commit), (len(steps), None))
        final = [place for place in range(at, len(steps)) if _writes_an_input(steps[place])]
        self._final = {id(steps[place]) for place in final}
        is_in_order = not final or (commit is not None and commit.keeps_order)
        self._unbroken = set() if is_in_order else set(map(id, steps[final[0] + 1 : final[-1] + 1]))

    def is_final(self, step: ir.ProgramStep) -> bool:
        return id(step) in self._final

    def may_stop_before(self, step: ir.ProgramStep) -> bool:
        return id(step) not in self._unbroken


def _writes_an_input(step: ir.ProgramStep) -> bool:
    if isinstance(step, ir.Call):
        return step.target is update or bool(getattr(getattr(step.target, "_schema", None), "is_mutable", False))
    return any(buffer.storage is ir.Storage.INPUT for buffer in analysis.writes(step))
