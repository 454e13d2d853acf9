"""Lets one thread compile at a time, and holds forks off meanwhile.

It is a ticket queue, and no mutex. The compiler calls the user's code (back ends, passes, log handlers, finalizers),
which may wait for the very thread that is next in line. So nobody waits for a holder that has stalled in such code.
"""

from __future__ import annotations

import itertools
import operator
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple, TypeVar

from firesteel.platform import current_platform
from firesteel.process.collector import without_collector
from firesteel.process.shield import LONGEST_WAIT, is_users, postpone
from firesteel.support.lines import is_own
from firesteel.torch_api.dispatch_modes import DispatchFlags

Result = TypeVar("Result")

POLL_SECONDS = 0.02
STALL_SECONDS = 0.25  # for which a holder may be seen in the user's code before others stop waiting for it


@dataclass(eq=False)
class _Ticket:
    purpose: object
    bottom: int  # the id of the frame that has asked for it
    thread: int = field(default_factory=threading.get_ident)
    flags: DispatchFlags | None = None  # as they were, once it has begun
    stalled_since: float | None = None

    def is_stalled(self, stacks: dict[int, list[_StackEntry]]) -> bool:
        calls = stacks.get(self.thread, [])
        depth = next((at for at, call in enumerate(calls) if call.frame == self.bottom), None)
        # Whatever an import of ours runs, it is no back end.
        inwards = itertools.takewhile(lambda call: not call.is_importlib, reversed(calls[:depth]))
        if depth is not None and not any(call.is_users for call in inwards):
            self.stalled_since = None
            return False
        self.stalled_since = self.stalled_since or time.monotonic()
        return time.monotonic() - self.stalled_since > STALL_SECONDS


_queue: list[_Ticket] = []  # those that run, and then those that wait


def with_compile_lock(purpose: object, work: Callable[[], Result]) -> Result | None:
    """Wait for the lock and do the work. Return None instead if a stalled holder has the same purpose."""
    ticket = _Ticket(purpose, id(sys._getframe()))
    try:
        try:
            _wait(ticket)
            if any(each.purpose is purpose and each.thread != ticket.thread for each in _ahead_of(ticket)):
                return None
            return work()
        finally:
            _leave(ticket)
    finally:
        _leave(ticket)  # the first time may have been cut short
        del ticket  # which holds this frame, and through it the program's objects


class _StackEntry(NamedTuple):
    frame: int  # its id
    code: CodeType
    is_users: bool

    @property
    def is_importlib(self) -> bool:
        return "importlib._bootstrap" in self.code.co_filename


def _stacks(threads: Iterable[int]) -> dict[int, list[_StackEntry]]:
    """Return each thread's stack, innermost first. No frame is kept: two threads that held each other's would leak."""
    # CPython 3.11 may collect while it makes a frame's object. A finalizer could then let the frame's thread leave it.
    return without_collector(lambda: _read_stacks(threads))


def _read_stacks(threads: Iterable[int]) -> dict[int, list[_StackEntry]]:
    stacks = {}
    for thread in threads:
        # One call into C, so no other thread's frame is held while Python runs. If that frame ended meanwhile, we
        # would free its locals, such as LLVM's objects, whose finalizers drop an interrupt.
        frame = next(map(dict.get, map(operator.call, [sys._current_frames]), [thread]))
        if frame is None:
            continue
        calls = stacks[thread] = list[_StackEntry]()
        while frame is not None:
            calls.append(_StackEntry(id(frame), frame.f_code, is_users(frame)))
            frame = frame.f_back
    return stacks


def _ahead_of(ticket: _Ticket) -> list[_Ticket]:
    queue = list(_queue)
    return queue[: queue.index(ticket)]


def _wait(ticket: _Ticket) -> None:
    _queue.append(ticket)
    is_nested = any(each.thread == ticket.thread for each in _ahead_of(ticket))
    end = time.monotonic() + LONGEST_WAIT
    while not is_nested and (ahead := _ahead_of(ticket)) and time.monotonic() < end:
        stacks = _stacks([each.thread for each in ahead])
        if sum(each.is_stalled(stacks) for each in ahead) == len(ahead):
            break
        time.sleep(POLL_SECONDS)
    ticket.flags = DispatchFlags()


def _leave(ticket: _Ticket) -> None:
    if ticket in _queue:
        _queue.remove(ticket)


_FORK = object()


def _before_fork() -> None:
    """Take the lock. A child would inherit half an import, or LLVM's locks, and not the thread that could finish."""
    caller = sys._getframe().f_back
    if caller is not None:
        try:
            _wait(_Ticket(_FORK, id(caller)))
            end = time.monotonic() + LONGEST_WAIT
            while time.monotonic() < end and _others_are_importing():
                time.sleep(POLL_SECONDS)
        except BaseException as interrupt:  # CPython would drop it
            here, parent = caller.f_lasti, os.getpid()
            postpone(interrupt, lambda *_: caller.f_lasti != here and os.getpid() == parent)


def _others_are_importing() -> bool:
    """Tell whether another thread is in one of the imports that we make without the lock."""
    others = without_collector(lambda: set(sys._current_frames())) - {threading.get_ident()}
    calls = map(itertools.pairwise, _stacks(others).values())
    return any(inner.is_importlib and is_own(outer.code) for inner, outer in itertools.chain(*calls))


def _after_fork() -> None:
    for ticket in list(_queue):
        if ticket.purpose is _FORK and ticket.thread == threading.get_ident():
            _leave(ticket)


def _in_child() -> None:
    lost = [ticket for ticket in _queue if ticket.thread != threading.get_ident()]
    if flags := next((ticket.flags for ticket in lost if ticket.flags), None):
        flags.restore()
    _queue[:] = [ticket for ticket in _queue if ticket not in lost and ticket.purpose is not _FORK]


current_platform().register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
