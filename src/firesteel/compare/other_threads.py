"""Tells whether another thread has run, and so may have changed what a check compares."""

from __future__ import annotations

import threading
from pathlib import Path

from firesteel.support.interrupts import synchronous


class OtherThreads:
    """How long, and how often, each other Python thread has been scheduled so far."""

    def __init__(self) -> None:
        self._turns = _turns()

    def have_run(self) -> bool:
        return _turns() != self._turns


def _turns() -> dict[int | None, object]:
    others = {thread.native_id for thread in threading.enumerate()} - {threading.get_native_id()}
    return {number: _scheduling_of(number) for number in others}


def _scheduling_of(thread: int | None) -> object:
    """A thread's clock would not do: on a virtual machine it can miss a short turn altogether."""
    try:
        return Path(f"/proc/self/task/{thread}/schedstat").read_bytes()
    except synchronous(OSError):
        is_gone = Path("/proc/self/schedstat").exists()  # `threading` never forgets a thread that C code started
        return None if is_gone else object()  # equal to nothing, so the thread may have run
