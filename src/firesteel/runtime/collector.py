"""Holds off Python's cycle collector."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_paused_by: set[int] = set()  # the thread that switched it off


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    try:
        _paused_by.add(threading.get_ident())
        gc.disable()
        yield
    finally:
        resume_collector()


def has_paused_collector() -> bool:
    return threading.get_ident() in _paused_by


def resume_collector() -> None:
    """End this thread's pause, if it has one."""
    if has_paused_collector():
        gc.enable()
        _paused_by.discard(threading.get_ident())


def _in_child() -> None:
    if _paused_by and not has_paused_collector():
        gc.enable()
        _paused_by.clear()


os.register_at_fork(after_in_child=_in_child)
