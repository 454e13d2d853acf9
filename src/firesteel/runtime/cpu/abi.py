"""The C ABI of the executor, which runs a table of kernels. It knows nothing of Python or of tensors.

    struct firesteel_occupancy {  // one for all calls in a process
        int64_t cores;         // that they may use. It can be changed at any time
        int64_t callers, threads, peak, peak_ends;  // the executor's own, zero at first
    };
    struct firesteel_context {
        const char *image;     // where the image is mapped
        int64_t max_threads;   // 1 keeps every kernel on the calling thread
        struct firesteel_occupancy *occupancy;  // may be NULL if max_threads is 1
        int64_t spins;         // how often a waiting thread polls before it sleeps
        int64_t thread_pool;   // the platform's handle, or 0
        int64_t *clock;        // NULL, or a zeroed pair for each step and one more: its nanoseconds, and its runs
    };
    struct firesteel_cursor {  // all zero before the first call
        int64_t next_step, has_failed;
        int64_t registers[];   // as many as the table's head says
    };
    enum { FIRESTEEL_DONE, FIRESTEEL_CHECK_FAILED, FIRESTEEL_PAUSED };

    int64_t firesteel_run(const struct firesteel_context *context, const int64_t *table, const int64_t *slots,
                          struct firesteel_cursor *cursor);

`slots` holds the number 1, the most threads to use, and then the run's arguments: integers, the bits of doubles, and
addresses. A long run returns FIRESTEEL_PAUSED now and then. Call again with the same cursor to go on, or give up.
Addresses in `slots` may change between those calls. The table is constant, and the function is reentrant.

A table is an array of int64. Each word that a step takes is a sum of slots times registers times coefficients. The
registers hold the indices of loops and what follows from them. Register 0 holds the number 1.

    table = TableHead, StepHead..., row (the work that threads can share), row...
    row   = number of terms, (slot, register, coefficient, 1 if the term ends a word)...

A step's first word is its work. A kernel's other words are in targets/cpu/kernel.py, and an instruction's are `a, b`.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

ENTRY = "firesteel_run"
ONE_SLOT, THREADS_SLOT = 0, 1
ONE_REGISTER = 0
TERM_WORDS = 4
PATIENT_SPINS, BRIEF_SPINS = 20_000, 100  # one takes 20 to 40 ns


class Instruction(enum.IntEnum):
    """What a step does in place of a kernel. It sets one of the registers."""

    CHECK = -1  # stop if the error flag is set
    READ = -2  # the same, and then take the byte at the address `a`
    JUMP = -3  # take `a`, and go to the step's target if `a < b`
    MULTIPLY = -4
    MINIMUM = -5
    MAXIMUM = -6
    QUOTIENT = -7  # these two are Python's, where `b` counts as 1 at least
    REMAINDER = -8


class RunStatus(enum.IntEnum):
    DONE = 0
    CHECK_FAILED = 1
    PAUSED = 2


class Occupancy(NamedTuple):
    cores: int
    callers: int = 0  # calls that are running, and are worth a team
    threads: int = 0  # in their teams
    peak: int = 0  # the most callers of late
    peak_ends: int = 0  # when that is forgotten, on the platform's clock


class RunContext(NamedTuple):
    image: int
    max_threads: int = 1
    occupancy: int = 0
    spins: int = PATIENT_SPINS
    thread_pool: int = 0
    clock: int = 0


class RunCursor(NamedTuple):
    next_step: int = 0
    has_failed: int = 0


class TableHead(NamedTuple):
    steps: int
    max_words: int  # in a row
    registers: int
    progress_slot: int  # 0, or the slot with the address of an int64 to which the executor adds how far it comes
    is_undo: int  # then it only reads that count


class StepHead(NamedTuple):
    operation: int  # a kernel's offset in the image, or an `Instruction`
    row: int  # its offset in the table
    register: int
    target: int  # the number of a step
    may_pause: int  # before it
    undoes: int  # it is skipped unless the progress is at least this
    team: int  # 0, or the size of the team in which it runs side by side with the steps that follow
    overlap: int  # the number of those steps, with itself
    threads: int  # that it then gets
