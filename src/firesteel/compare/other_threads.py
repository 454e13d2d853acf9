"""Tells whether another thread has run, and so may have changed what a check compares."""

from __future__ import annotations

import threading

from firesteel.platform import current_platform


class OtherThreads:
    """How long, and how often, each other Python thread has been scheduled so far."""

    def __init__(self) -> None:
        self._turns = _turns()

    def have_run(self) -> bool:
        return _turns() != self._turns


def _turns() -> dict[int | None, object]:
    others = {thread.native_id for thread in threading.enumerate()} - {threading.get_native_id()}
    return {number: current_platform().scheduling_record(number) for number in others}
