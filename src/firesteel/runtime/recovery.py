"""Runs a piece of the compiler so that an interrupt comes out as itself, and leaves the thread as it was."""

from __future__ import annotations

import contextvars
import logging
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from firesteel.process.collector import has_paused_collector, resume_collector
from firesteel.process.shield import InterruptShield, is_users
from firesteel.support.interrupts import interrupt_behind, suppress
from firesteel.torch_api.autograd import Modes
from firesteel.torch_api.dispatch_modes import ThreadState

Result = TypeVar("Result")


def shielded(work: Callable[[], Result]) -> Result:
    shield = InterruptShield()
    undo = ExitStack()
    before = _SavedState()
    try:
        try:
            shield.open(undo)
            return work()
        except BaseException as error:
            if (interrupt := interrupt_behind(error)) is None:
                raise
            shield.defer_to_the_end(interrupt)
            _drop_locals(error, interrupt)
            before.restore()
            raise
        finally:
            undo.close()
    finally:
        undo.close()  # the first time may have been cut short
        shield.deliver()


class _SavedState:
    """The state of a thread that the compiler changes for a while."""

    def __init__(self) -> None:
        self._torch = ThreadState()
        self._modes = Modes.current()
        self._context = contextvars.copy_context()
        self._had_paused_collector = has_paused_collector()
        self._held = {lock for lock in _locks() if lock._is_owned()}

    def restore(self) -> None:
        self._torch.restore()
        self._modes.install()
        for variable in contextvars.copy_context():
            if variable.name.startswith("firesteel"):
                variable.set(self._context.run(variable.get))
        if not self._had_paused_collector:
            resume_collector()
        for lock in set(_locks()) - self._held:
            while lock._is_owned():
                lock.release()


def _drop_locals(*errors: BaseException) -> None:
    """Clear our frames, so that a half-open context manager is freed, and so closes, now and not later."""
    for error in errors:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))[1:]):
            if not is_users(frame) and frame.f_globals.get("__name__") != InterruptShield.__module__:
                with suppress(RuntimeError):  # it has not ended
                    frame.clear()


def _locks() -> list[Any]:
    """List the locks that libraries take in Python, where an interrupt can come between `acquire` and `try`."""
    llvm = getattr(getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None), "_lock", None)
    return [lock for owner in (logging, llvm) if hasattr(lock := getattr(owner, "_lock", None), "_is_owned")]
