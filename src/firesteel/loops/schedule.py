"""Orders steps so that native runs are long: a call that needs nothing from the current run goes ahead of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from firesteel.loops import ir
from firesteel.loops.walk import reads, writes

MOST_HOISTED_BYTES = 64 << 20  # results that are made early are alive for longer


def schedule(steps: Sequence[ir.Step], size_of: Callable[[ir.Buffer], int]) -> list[ir.Step]:
    """Calls keep their order among themselves, and with it the random stream."""
    done: list[ir.Step] = []
    run: list[ir.Step] = []
    written: set[str] = set()
    hoisted = 0
    for step in steps:
        if isinstance(step, ir.Call):
            hoisted += sum(map(size_of, writes(step)))
            depends = any(buffer.name in written for buffer in reads(step))
            if depends or hoisted > MOST_HOISTED_BYTES or not _harmless(step):
                done += run
                run, written, hoisted = [], set(), 0
            done.append(step)
        else:
            run.append(step)
            written.update(buffer.name for buffer in writes(step))
    return done + run


def _harmless(call: ir.Call) -> bool:
    """Whether it may run though a check before it is going to fail."""
    schema = getattr(call.target, "_schema", None)
    if schema is None:
        return getattr(call.target, "__module__", None) in ("_operator", "math", "builtins", torch.__name__)
    return schema.name.startswith("aten::") and not schema.is_mutable and "print" not in schema.name
