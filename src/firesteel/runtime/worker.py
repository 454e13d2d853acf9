"""The thread that compiles for `background=True`, and its bounded queue.

It takes no lock of its own, so no interrupt and no fork can leave one held. The thread lives only while it has work.
"""

from __future__ import annotations

import atexit
import ctypes
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

from firesteel.errors import CompilerError
from firesteel.platform import current_platform
from firesteel.process.shield import LONGEST_WAIT, run_in_thread
from firesteel.runtime.compile_lock import STALL_SECONDS, with_compile_lock
from firesteel.runtime.recovery import shielded
from firesteel.support.interrupts import synchronous

MOST_JOBS = 64
MOST_BYTES = 256 << 20  # of the tensors that the jobs hold copies of
MOST_ERRORS = 16
POLL_SECONDS = 0.005
# A caller lets go of the GIL in each operator. At Python's 5 ms, taking it back would cost a model a second a call.
SWITCH_SECONDS = 50e-6


class Job(NamedTuple):
    work: Callable[[], None]
    size: int  # in bytes


class _Exit(BaseException):
    """Interrupts the worker when the program ends."""


errors: deque[BaseException] = deque(maxlen=MOST_ERRORS)  # for `wait` to raise
_jobs: dict[Hashable, Job] = {}  # oldest first. One stays here while it runs
_worker: dict[None, threading.Thread] = {}  # `setdefault` makes it one at most
_usual_switch: list[float] = []
_has_ended = False


def has_room() -> bool:
    return not _has_ended and len(_jobs) < MOST_JOBS


def is_idle() -> bool:
    return not _has_ended and not _jobs


def has_job(key: Hashable) -> bool:
    return key in _jobs


def spare_bytes() -> int:
    return MOST_BYTES - sum(job.size for job in list(_jobs.values()))


def submit(key: Hashable, job: Job) -> None:
    """Queue a job, unless an equal one is there or the queue is full. A later call then asks again."""
    if has_room() and job.size <= spare_bytes():
        _jobs.setdefault(key, job)
    wake()


def wake() -> None:
    if _jobs and not _worker and not _has_ended:
        shielded(lambda: run_in_thread(lambda _: _start()))  # where no interrupt can land inside `Thread.start`


def _start() -> None:
    thread = threading.Thread(target=_serve, name="firesteel background", daemon=True)
    if _worker.setdefault(None, thread) is thread:
        try:
            thread.start()
        except synchronous(RuntimeError) as error:
            _worker.clear()
            _jobs.clear()
            errors.append(CompilerError("No thread could be started to compile in the background").caused_by(error))


def _serve() -> None:
    try:
        while True:
            _switch_quickly()
            try:
                while oldest := list(_jobs.items())[:1]:
                    _run(*oldest.pop())
            finally:
                _switch_as_usual()
                _worker.clear()
            # A job that came just now has seen this thread, and has started no other.
            if not _jobs or _worker.setdefault(None, threading.current_thread()) is not threading.current_thread():
                return
    except _Exit:
        return


def _run(key: Hashable, job: Job) -> None:
    try:
        with_compile_lock(job, lambda: _jobs.get(key) is job and shielded(job.work))
    except _Exit:
        raise
    except BaseException as error:  # signals go to the main thread, so even a SystemExit is the job's own
        errors.append(error)
    finally:
        if _jobs.get(key) is job:  # and not cancelled
            _jobs.pop(key, None)
    for kept in list(errors):  # their frames hold a request's tensors
        for each in filter(None, (kept, kept.__cause__, kept.__context__)):
            traceback.clear_frames(each.__traceback__)


def _switch_quickly() -> None:
    if (usual := sys.getswitchinterval()) > SWITCH_SECONDS:
        sys.setswitchinterval(SWITCH_SECONDS)
        _usual_switch[:] = usual, sys.getswitchinterval()


def _switch_as_usual() -> None:
    if _usual_switch and sys.getswitchinterval() == _usual_switch[1]:  # or else the program has set its own
        sys.setswitchinterval(_usual_switch[0])
    _usual_switch.clear()


def wait() -> None:
    """Return once all that `background=True` has queued is compiled and verified.

    Raise the first error of that work since the last `wait`: what a call would have raised under FIRESTEEL_STRICT=1.
    """
    while (_jobs or _worker) and not _has_ended and _worker.get(None) is not threading.current_thread():
        wake()
        time.sleep(POLL_SECONDS)
    if found := list(errors):
        errors.clear()
        raise found[0]


def wait_for(key: Hashable, until: Callable[[], bool]) -> None:
    """Wait while a job is the first in the queue, and has not come so far."""
    end = time.monotonic() + LONGEST_WAIT
    while list(_jobs)[:1] == [key] and not until() and time.monotonic() < end:
        time.sleep(POLL_SECONDS)


def cancel() -> None:
    """Drop the jobs and the errors, once the job that is running has ended."""
    _jobs.clear()
    if _worker:
        with_compile_lock(cancel, lambda: None)
    errors.clear()


@atexit.register
def _end() -> None:
    """Stop the worker. CPython would end it wherever it next took the GIL, and C++ frames do not survive that."""
    global _has_ended
    _has_ended = True
    _jobs.clear()
    if (thread := _worker.get(None)) is not None and thread.ident is not None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(_Exit))
        cancel()
        thread.join(STALL_SECONDS)


def _in_child() -> None:
    """The jobs stay, for a worker of the child's own."""
    if _worker.get(None) is not threading.current_thread():
        _worker.clear()
        _switch_as_usual()


current_platform().register_at_fork(after_in_child=_in_child)
