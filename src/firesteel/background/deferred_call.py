"""A call that runs eagerly, and then has its variant compiled on the side."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from firesteel import errors
from firesteel.background.saved_heap import SavedHeap
from firesteel.runtime import worker
from firesteel.runtime.segment import FirstCall, PastCall
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.overrides import subclasses_disabled, with_modes_aside
from firesteel.torch_api.thread_modes import ThreadModes

Result = TypeVar("Result")


def defer(
    site: Hashable, inputs: tuple[Any, ...], compile: Callable[[PastCall], None], *, is_held: bool
) -> DeferredCall | None:
    if worker.is_idle() if is_held else worker.has_room():  # a held call waits for no other's compile
        call = (HeldCall if is_held else DeferredCall)(site, inputs, compile)
        if not worker.has_job(call.key):
            return call
    worker.wake()  # a forked child has its parent's jobs, and no thread for them yet
    return None


class DeferredCall(FirstCall):
    """`compile` runs on the worker, under the caller's modes and context variables."""

    def __init__(self, site: Hashable, inputs: tuple[Any, ...], compile: Callable[[PastCall], None]) -> None:
        self._compile = compile
        self._modes = ThreadModes.current()
        self._context = contextvars.copy_context()
        self._context.run(errors.absent_caller.set, errors.AbsentCaller(*errors.users_line(), worker.errors.append))
        self._inputs = _unseen(partial(SavedHeap, inputs))
        self.key = site, self._inputs.signature, self._modes.signature
        self._result: SavedHeap | None = None
        self._size = 0

    def run(self, python: Callable[[], Any]) -> Any:
        has_copies = _unseen(partial(self._copy, self._inputs))
        result = python()
        if has_copies:
            _unseen(partial(self._save, result))
        self._submit(has_copies)
        return result

    def _submit(self, has_copies: bool, release: Callable[[], None] | None = None) -> None:
        work = lambda: self._context.copy().run(self._work, has_copies, release)
        worker.submit(self.key, worker.Job(work, self._size))

    def _save(self, result: object) -> None:
        if self._copy(saved := SavedHeap((result,))):
            self._result = saved

    def _copy(self, heap: SavedHeap) -> bool:
        if heap.has_lent_memory or (size := self._size + heap.tensor_bytes()) > worker.spare_bytes():
            return False
        try:
            heap.copy_tensors()
        except synchronous(RuntimeError, MemoryError):  # the check is then left to the next call
            return False
        self._size = size
        return True

    def _work(self, has_copies: bool, release: Callable[[], None] | None) -> None:
        with self._modes.installed():
            inputs, result = _unseen(self._inputs.restored), _unseen(self._result.restored) if self._result else None
            result_copies = self._result.copies if self._result else {}
            self._compile(PastCall(inputs, self._inputs.copies if has_copies else None, result, result_copies, release))


class HeldCall(DeferredCall):
    """Waits to be traced before it runs, for state that lasts no longer than a call, such as a step's gradients."""

    def run(self, python: Callable[[], Any]) -> Any:
        is_traced: list[bool] = []
        self._submit(has_copies=False, release=partial(is_traced.append, True))
        worker.wait_for(self.key, until=lambda: bool(is_traced))
        return python()


def _unseen(work: Callable[[], Result]) -> Result:
    """Keep the work from the user's `__torch_function__`s."""
    with subclasses_disabled():
        return with_modes_aside(work)
