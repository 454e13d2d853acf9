"""Tracks how many cores are free for this process. The executor divides them among the calls that are running.

Time is looked at in calls: a thread of ours to watch the clock would be in the way of forks.
"""

from __future__ import annotations

import ctypes
import operator
from time import monotonic, process_time

from torch import get_num_threads

from firesteel.platform import current_platform
from firesteel.runtime.cpu import abi

SURVEY_SECONDS = 0.1  # the system counts in hundredths
STALE_SECONDS = 0.3


class _Shared(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in abi.Occupancy._fields]


shared = _Shared(cores=1)
_due = 0.0
_last: tuple[float, float, float] | None = None  # the last survey's time, and others' CPU time and ours by then


def thread_limit() -> int:
    """Give the most threads that a call may use, and keep the count of free cores fresh."""
    threads = get_num_threads()
    if threads > 1 and monotonic() >= _due:
        survey()
    return threads


def survey() -> None:
    """Take it that other processes will go on using as many cores as they have since the last survey."""
    global _due, _last
    platform, last = current_platform(), _last
    _last = now = monotonic(), platform.cpu_time_of_others(), process_time()
    _due = now[0] + SURVEY_SECONDS
    elapsed, theirs, ours = map(operator.sub, now, last or now)
    processors = platform.processors()
    # After a pause, their work may be long over. A long call would then run on too few threads, from start to end.
    may_be_over = elapsed > STALE_SECONDS and elapsed - (theirs + ours) / processors > SURVEY_SECONDS
    taken = 0 if may_be_over else round(theirs / max(elapsed, SURVEY_SECONDS))
    shared.cores = max(min(platform.cores(), processors - taken), 1)


def _forget() -> None:
    """A forked child has none of its parent's calls, and a CPU clock of its own."""
    global _due, _last
    shared.callers = shared.threads = 0
    _due, _last = 0.0, None


current_platform().register_at_fork(after_in_child=_forget)
