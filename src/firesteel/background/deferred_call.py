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


def defer(site: Hashable, inputs: tuple[Any, ...], compile: Callable[[PastCall], None]) -> DeferredCall | None:
    if worker.has_room() and not worker.has_job((call := DeferredCall(site, inputs, compile)).key):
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
        worker.submit(self.key, worker.Job(lambda: self._context.copy().run(self._work, has_copies), self._size))
        return result

    def _save(self, result: object) -> None:
        if self._copy(saved := SavedHeap((result,))):
            self._result = saved

    def _copy(self, heap: SavedHeap) -> bool:
        if (size := self._size + heap.tensor_bytes()) > worker.spare_bytes():
            return False
        try:
            heap.copy_tensors()
        except synchronous(RuntimeError, MemoryError):  # the check is then left to the next call
            return False
        self._size = size
        return True

    def _work(self, has_copies: bool) -> None:
        with self._modes.installed():
            inputs, result = _unseen(self._inputs.restored), _unseen(self._result.restored) if self._result else None
            result_copies = self._result.copies if self._result else {}
            self._compile(PastCall(inputs, self._inputs.copies if has_copies else None, result, result_copies))


def _unseen(work: Callable[[], Result]) -> Result:
    """Keep the work from the user's `__torch_function__`s."""
    with subclasses_disabled():
        return with_modes_aside(work)
