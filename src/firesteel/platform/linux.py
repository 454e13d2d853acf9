"""Linux: the GNU OpenMP runtime that torch ships, /proc and control groups."""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import os
import platform
import re
import threading
import time
from pathlib import Path

from firesteel.platform.interface import OpenMP, Processor
from firesteel.platform.posix import TORCH_EXTENSION, Posix, libc, libc_with_gil
from firesteel.support.interrupts import suppress, synchronous

MADV_HUGEPAGE = 14
OMP_PAUSE_SOFT = 1
PF_FORKNOEXEC = 0x40  # among the flags of a process: it has forked, and not called exec since
# The lines of /proc/cpuinfo that name a model, on x86 and on Arm, and those that list its features.
MODEL_LINES = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
FEATURE_LINES = ("flags", "Features")
BUSY_COLUMNS = (1, 3, 6, 7)  # of /proc/stat: user, system and interrupts. What is niced gives way to us
VERSION_1_QUOTA, VERSION_2_QUOTA = ("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",)  # a control group's files


class Linux(Posix):
    system = "linux"
    has_run_on_hardware = platform.machine() == "x86_64"
    openmp = OpenMP.GNU
    unlocked_mutexes = bytes(40), bytes(48)  # on x86-64 and on AArch64
    search_order = None, TORCH_EXTENSION  # the dynamic linker's for torch, so OpenMP is the runtime that torch uses

    # Machine code

    def flush_instruction_cache(self, start: int, size: int) -> None:
        """libgcc has the function. Without it, the kernel flushes pages as they become executable."""
        if address := self.find_function("__clear_cache"):
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(address)(start, start + size)

    # Memory

    def map_memory(self, size: int, huge_pages: bool = False) -> mmap.mmap:
        memory = super().map_memory(size)
        if huge_pages:
            with suppress(OSError):
                memory.madvise(MADV_HUGEPAGE)
        return memory

    def trim_heap(self) -> None:
        with suppress(AttributeError):  # only glibc has it, and needs it
            libc.malloc_trim(0)

    # The processor

    def processor(self) -> Processor:
        try:
            with open("/proc/cpuinfo") as file:
                lines = [line.partition(":") for line in itertools.takewhile(str.strip, file)]
        except synchronous(OSError):
            return super().processor()
        fields = {name.strip(): value.strip() for name, _, value in lines}
        model = " ".join([platform.machine(), *(fields[line] for line in MODEL_LINES if line in fields)])
        return Processor(model, " ".join(fields.get(line, "") for line in FEATURE_LINES).split())

    def cache_sizes(self) -> dict[int, int]:
        sizes = {}
        for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
            with suppress(OSError, ValueError):
                level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
                if kind != "Instruction" and (kibibytes := int(size.removesuffix("K"))):
                    sizes[int(level)] = kibibytes << 10
        return sizes

    def processors(self) -> int:
        return _processors()

    def cores(self) -> int:
        return max(1, min([self.processors(), *_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))]))

    def cpu_time_of_others(self) -> float:
        with suppress(OSError, ValueError, IndexError):
            processors = os.sched_getaffinity(os.getpid())  # the same for any thread that asks, pinned or not
            return _busy_seconds(Path("/proc/stat"), processors) - time.process_time()
        return 0.0

    # Threads

    def thread_pool(self) -> int | None:
        """The handle is one more than the key of `_pool_key`."""
        return None if super().thread_pool() is None else _pool_key() + 1

    def scheduling_record(self, thread: int | None) -> object:
        """A thread's CPU clock would not do: on a virtual machine it can miss a short time slice altogether."""
        try:
            return Path(f"/proc/self/task/{thread}/schedstat").read_bytes()
        except synchronous(OSError):
            has_ended = Path("/proc/self/schedstat").exists()  # `threading` never forgets a thread that C code started
            return None if has_ended else object()


@functools.cache
def _pool_key() -> int:
    """Make OpenMP's thread pool survive forks. Give the key of a thread-local flag: its pool is known to be alive.

    A forked child waits for ever for its parent's pool. So the pool is ended before each fork, and restarts by itself.
    But a pool that was itself inherited cannot even be ended, so only one that is known to be alive is.
    """
    key = ctypes.c_uint()
    libc_with_gil.pthread_key_create(ctypes.byref(key), None)
    if address := Linux.find_function("omp_pause_resource_all"):
        end_pool = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int)(address)

        def before_fork() -> None:
            if libc_with_gil.pthread_getspecific(key) or not _may_be_forked():
                end_pool(OMP_PAUSE_SOFT)
                libc_with_gil.pthread_setspecific(key, ctypes.c_void_p(1))

        os.register_at_fork(before=before_fork)
    return key.value


def _may_be_forked() -> bool:
    """Whether a fork made this thread, or the system does not tell."""
    if threading.get_native_id() != os.getpid():
        return False
    with suppress(OSError):
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
        return not flags or bool(flags & PF_FORKNOEXEC)
    return True


def _processors() -> int:
    """Ask OpenMP first: under OMP_PROC_BIND it has bound this thread to one core, but remembers the process's set."""
    if address := Linux.find_function("omp_get_num_procs"):
        return int(ctypes.CFUNCTYPE(ctypes.c_int)(address)())
    return len(os.sched_getaffinity(0))


def _busy_seconds(statistics: Path, processors: set[int]) -> float:
    with open(statistics, "rb") as file:
        _, *rows = map(bytes.split, itertools.takewhile(lambda line: line.startswith(b"cpu"), file))
    ticks = sum(int(row[column]) for row in rows if int(row[0][3:]) in processors for column in BUSY_COLUMNS)
    return ticks / os.sysconf("SC_CLK_TCK")


@functools.cache
def _quotas(membership: Path, mounts: Path) -> list[int]:
    """Give the CPU quotas of the process's control group and of its ancestors, in whole cores."""
    try:
        text = os.fsdecode(membership.read_bytes())
    except synchronous(OSError):
        return []
    found = []
    for controllers, group in re.findall(r"^\d+:(.*?):(.*)", text, re.MULTILINE):
        if controllers and "cpu" not in controllers.split(","):
            continue
        root, names = (mounts / "cpu", VERSION_1_QUOTA) if controllers else (mounts, VERSION_2_QUOTA)
        own = Path(group.lstrip("/"))
        for each in (own, *own.parents):  # a container may see its own group as the root
            with suppress(OSError, ValueError):  # a group with no quota has "max", or no such file
                quota, period = map(int, " ".join((root / each / name).read_text() for name in names).split())
                found += [quota // period] if quota > 0 else []
    return found
