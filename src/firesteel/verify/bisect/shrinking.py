"""Cuts a failing case down to a few operators that still fail."""

from __future__ import annotations

import bisect
import time
from collections.abc import Callable

from firesteel.verify.bisect.cases import Case

SECONDS = 15  # of this thread's own time, so that a busy machine finds as much; the user is waiting for a result
FEW = 12


def shrink(case: Case, fails: Callable[[Case], bool]) -> Case:
    deadline = time.thread_time() + SECONDS

    def still_fails(make: Callable[[], Case]) -> Case | None:
        if time.thread_time() > deadline:
            return None
        smaller = make()
        return smaller if fails(smaller) else None

    def shortest(count: int, make: Callable[[int], Case]) -> Case | None:
        """Small cases compile fastest, so this doubles the length before it bisects."""
        failing: dict[int, Case] = {}

        def tried(length: int) -> bool:
            if (smaller := still_fails(lambda: make(length))) is not None:
                failing[length] = smaller
            return smaller is not None

        length = 1
        while length < count and not tried(length):
            length *= 2
        bisect.bisect_left(range(min(length, count)), True, length // 2 + 1, key=tried)
        return failing[min(failing)] if failing else None

    case = shortest(len(case.work) + bool(case.writes), lambda length: _start_of(case, length)) or case
    if len(case.outputs) + len(case.writes) > 1:
        case = still_fails(lambda: case.giving(case.work[-1:])) or case
    case = shortest(len(case.work), lambda length: case.taking(case.work[:-length])) or case
    for node in case.work[:-1] if len(case.work) <= FEW else ():
        if node in case.work:
            case = still_fails(lambda: case.taking([node])) or case  # noqa: B023 - called at once
    return case


def _start_of(case: Case, length: int) -> Case:
    """The first few operators, and as outputs all of theirs that the rest would read."""
    steps, start = case.recording.steps, set(case.work[:length])
    needed = {*case.outputs, *case.writes.values()}
    for node in reversed(case.body):
        if node in needed and node not in start:
            needed.update(steps[node].operands)
    return case.giving(node for node in case.work[:length] if node in needed)
