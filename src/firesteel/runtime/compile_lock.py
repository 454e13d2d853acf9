"""One thread compiles at a time, and no fork happens meanwhile.

A turn is no lock. The compiler calls the user's code (back ends, passes, log handlers, finalizers), which may wait
for the very thread that wants the next turn. So nobody waits for a turn that is spent in such code.
"""

from __future__ import annotations

import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple, TypeVar

from firesteel.platform import current_platform
from firesteel.support.collector import without_collector
from firesteel.support.lines import is_own
from firesteel.support.shield import LONGEST_WAIT, is_users, postpone
from firesteel.torch_api.thread_state import DispatchFlags

Result = TypeVar("Result")

POLL, PATIENCE = 0.02, 0.25  # seconds: between two looks, and for which a turn may be seen in the user's code


@dataclass(eq=False)
class _Turn:
    subject: object
    bottom: int  # the id of the frame that has asked for it
    thread: int = field(default_factory=threading.get_ident)
    flags: DispatchFlags | None = None  # as they were, once it has begun
    stalled_since: float | None = None

    def is_stalled(self, stacks: dict[int, list[_Call]]) -> bool:
        calls = stacks.get(self.thread, [])
        depth = next((at for at, call in enumerate(calls) if call.frame == self.bottom), None)
        # Whatever an import of ours runs, it is no back end.
        inwards = itertools.takewhile(lambda call: not call.is_importlib, reversed(calls[:depth]))
        if depth is not None and not any(call.is_users for call in inwards):
            self.stalled_since = None
            return False
        self.stalled_since = self.stalled_since or time.monotonic()
        return time.monotonic() - self.stalled_since > PATIENCE


_queue: list[_Turn] = []  # those that run, and then those that wait


def with_compile_lock(subject: object, work: Callable[[], Result]) -> Result | None:
    """Do the work when this thread's turn has come. None if a stalled turn has the same subject."""
    turn = _Turn(subject, id(sys._getframe()))
    try:
        try:
            _wait(turn)
            if any(each.subject is subject and each.thread != turn.thread for each in _ahead_of(turn)):
                return None
            return work()
        finally:
            _leave(turn)
    finally:
        _leave(turn)  # the first time may have been cut short
        del turn  # which holds this frame, and through it the program's objects


class _Call(NamedTuple):
    frame: int  # its id
    code: CodeType
    is_users: bool

    @property
    def is_importlib(self) -> bool:
        return "importlib._bootstrap" in self.code.co_filename


def _stacks() -> dict[int, list[_Call]]:
    """Each thread's calls, innermost first. No frame is kept: two threads that held each other's would leak both."""
    # CPython 3.11 may collect while it makes a frame's object. A finalizer could then let the frame's thread leave it.
    return without_collector(_read_stacks)


def _read_stacks() -> dict[int, list[_Call]]:
    stacks, tops = {}, sys._current_frames()
    while tops:
        thread, frame = tops.popitem()
        calls = stacks[thread] = list[_Call]()
        while frame is not None:
            calls.append(_Call(id(frame), frame.f_code, is_users(frame)))
            frame = frame.f_back  # type: ignore[assignment]
    return stacks


def _ahead_of(turn: _Turn) -> list[_Turn]:
    queue = list(_queue)
    return queue[: queue.index(turn)]


def _wait(turn: _Turn) -> None:
    _queue.append(turn)
    is_nested, end = any(each.thread == turn.thread for each in _ahead_of(turn)), time.monotonic() + LONGEST_WAIT
    while not is_nested and (ahead := _ahead_of(turn)) and time.monotonic() < end:
        stacks = _stacks()
        if sum(each.is_stalled(stacks) for each in ahead) == len(ahead):
            break
        time.sleep(POLL)
    turn.flags = DispatchFlags()


def _leave(turn: _Turn) -> None:
    if turn in _queue:
        _queue.remove(turn)


_FORK = object()


def _before_fork() -> None:
    """A child would inherit half an import, or LLVM's locks, and not the thread that could finish with them."""
    caller = sys._getframe().f_back
    if caller is not None:
        try:
            _wait(_Turn(_FORK, id(caller)))
            _wait_for_imports()
        except BaseException as interrupt:  # CPython would drop it
            here, parent = caller.f_lasti, os.getpid()
            postpone(interrupt, lambda *_: caller.f_lasti != here and os.getpid() == parent)


def _wait_for_imports() -> None:
    """Those of ours that need no turn, such as verification's."""

    def is_importing(calls: list[_Call]) -> bool:
        return any(inner.is_importlib and is_own(outer.code) for inner, outer in itertools.pairwise(calls))

    me, end = threading.get_ident(), time.monotonic() + LONGEST_WAIT
    while time.monotonic() < end and any(is_importing(calls) for at, calls in _stacks().items() if at != me):
        time.sleep(POLL)


def _after_fork() -> None:
    for turn in list(_queue):
        if turn.subject is _FORK and turn.thread == threading.get_ident():
            _leave(turn)


def _in_child() -> None:
    lost = [turn for turn in _queue if turn.thread != threading.get_ident()]
    if flags := next((turn.flags for turn in lost if turn.flags), None):
        flags.restore()
    _queue[:] = [turn for turn in _queue if turn not in lost and turn.subject is not _FORK]


current_platform().register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
