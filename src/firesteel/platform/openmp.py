"""Carries GNU OpenMP across forks.

A forked child waits for ever for its parent's pool of threads. So the pool is ended first, and starts again by itself.
But a pool that was itself inherited cannot even be ended, so that is done only to one that is known to be alive.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from pathlib import Path

from firesteel.platform.loader import find_function
from firesteel.support.interrupts import suppress

OMP_PAUSE_SOFT = 1
FORKED_WITHOUT_EXEC = 0x40  # among the flags of a process

_libc = ctypes.PyDLL(None)


@functools.cache
def pool_key() -> int:
    """The key of a thread's own word, which is set once its pool has been seen to work."""
    key = ctypes.c_uint()
    _libc.pthread_key_create(ctypes.byref(key), None)
    if pause := find_function("omp_pause_resource_all"):
        end_pool = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int)(pause)

        def before_fork() -> None:
            if _libc.pthread_getspecific(key) or not _is_inherited():
                end_pool(OMP_PAUSE_SOFT)
                _libc.pthread_setspecific(key, ctypes.c_void_p(1))

        os.register_at_fork(before=before_fork)
    return key.value


def _is_inherited() -> bool:
    """Whether this thread came to be by a fork. Where the system does not tell, it may have."""
    if threading.get_native_id() != os.getpid():
        return False
    with suppress(OSError):
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
        return not flags or bool(flags & FORKED_WITHOUT_EXEC)
    return True
