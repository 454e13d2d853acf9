"""Holds off Python's cycle collector, until the last thread that asked for that has finished."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from firesteel.platform import current_platform

Result = TypeVar("Result")

_paused_by: set[int] = set()  # threads


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    if has_paused_collector() or not (_paused_by or gc.isenabled()):  # the program itself may have switched it off
        yield
        return
    try:
        _paused_by.add(threading.get_ident())
        gc.disable()
        yield
    finally:
        resume_collector()


def without_collector(work: Callable[[], Result]) -> Result:
    """Pause the collector in unshielded code, where an interrupt may keep a `with` block from ever ending."""
    if has_paused_collector():
        return work()
    try:
        with collector_paused():
            return work()
    finally:
        resume_collector()


def has_paused_collector() -> bool:
    return threading.get_ident() in _paused_by


def resume_collector() -> None:
    """End this thread's pause, if it has one."""
    _end_pauses({threading.get_ident()})


def _end_pauses(threads: set[int]) -> None:
    """End these threads' pauses. Only the last line makes a call, so no thread or interrupt comes in between."""
    global _paused_by
    if _paused_by & threads:
        _paused_by -= threads
        if not _paused_by:
            gc.enable()


current_platform().register_at_fork(after_in_child=lambda: _end_pauses(_paused_by - {threading.get_ident()}))
