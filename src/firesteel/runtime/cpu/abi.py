"""The C ABI of the executor, which runs a table of kernels. It knows nothing of Python or of tensors.

    struct firesteel_context {
        const char *image;     // where the image is mapped
        int64_t max_threads;   // 1 keeps every kernel on the calling thread
        int64_t cores;         // a team larger than this sleeps at barriers almost at once
        int64_t spins;         // how often a thread polls a barrier before it sleeps
        int64_t thread_pool;   // the platform's handle, or 0
        int64_t *clock;        // NULL, or room for a reading in nanoseconds before each step and after the last
    };
    struct firesteel_cursor {  // all zero before the first call
        const int64_t *next_step;
        int64_t steps_done, has_failed;
    };
    enum { FIRESTEEL_DONE, FIRESTEEL_CHECK_FAILED, FIRESTEEL_PAUSED };

    int64_t firesteel_run(const struct firesteel_context *context, const int64_t *table, const int64_t *slots,
                          struct firesteel_cursor *cursor);

`slots` holds the number 1, the thread count, and then the run's arguments: integers, the bits of doubles, and
addresses. A long run returns FIRESTEEL_PAUSED now and then. Call again with the same cursor to go on, or give up.
Addresses in `slots` may change between those calls. The table is constant, and the function is reentrant.

A table is an array of int64. Each word that a kernel takes is a sum of slots times coefficients:

    table = TableHead, row (the work that threads can share), step...
    step  = StepHead, row (the kernel's words, see targets/cpu/kernel.py)
    row   = number of terms, (slot, coefficient, 1 if the term ends a word)...
"""

from __future__ import annotations

import enum
from typing import NamedTuple

ENTRY = "firesteel_run"
ONE_SLOT, THREADS_SLOT = 0, 1
CHECK = -1  # in place of a kernel: stop if the error flag is set
PATIENT_SPINS, BRIEF_SPINS = 20_000, 100  # one takes 20 to 40 ns


class RunStatus(enum.IntEnum):
    DONE = 0
    CHECK_FAILED = 1
    PAUSED = 2


class RunContext(NamedTuple):
    image: int
    max_threads: int = 1
    cores: int = 1
    spins: int = PATIENT_SPINS
    thread_pool: int = 0
    clock: int = 0


class RunCursor(NamedTuple):
    next_step: int = 0
    steps_done: int = 0
    has_failed: int = 0


class TableHead(NamedTuple):
    steps: int
    max_words: int  # in a row
    progress_slot: int  # 0, or the slot with the address of an int64 to which the executor adds the steps that it runs
    is_undo: int  # then it only reads that count


class StepHead(NamedTuple):
    kernel: int  # its offset in the image, or CHECK
    may_pause: int  # before it
    undoes: int  # it is skipped unless the progress is at least this
