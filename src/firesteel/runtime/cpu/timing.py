"""Times each CPU kernel of the compiled calls in a block. Code that is already loaded needs no recompiling for it."""

from __future__ import annotations

import ctypes
import functools
import itertools
import json
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from firesteel.platform import current_platform
from firesteel.support.lines import Stack, UserLine

timers = ctypes.c_int64(0)  # how many blocks are open. Each native call reads it
_lock = threading.RLock()  # a signal's handler may call compiled code
current_platform().register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
_open: list[tuple[list[KernelTime], dict[tuple[Steps, int], KernelTime]]] = []


@dataclass
class KernelTime:
    """One step of a compiled program. The last four fields are sums over its calls."""

    name: str  # equal steps have one name, which is that of their function in the `kernel_code` log
    kind: str  # "loops", "matmul", "convolution", "attention", ...
    stacks: tuple[Stack, ...]
    code: str
    calls: int = 0
    seconds: float = 0.0  # until the next step starts, so with the wait for the slowest thread
    flops: int = 0
    bytes: int = 0  # each element that it reads or writes, counted once


@contextmanager
def time_kernels() -> Iterator[list[KernelTime]]:
    """Gives a list that gains each step when it first runs, on any thread."""
    times: list[KernelTime] = []
    with _lock:
        _open.append((times, {}))
        timers.value = len(_open)
    try:
        yield times
    finally:
        with _lock:
            _open[:] = [each for each in _open if each[0] is not times]
            timers.value = len(_open)


class Steps:
    """Those of one native function, as `targets/cpu/profile_info.py` describes them."""

    def __init__(self, notes: bytes, name: str) -> None:
        self._notes, self._name = notes, name

    @contextmanager
    def clock(self, scalars: Mapping[str, Any]) -> Iterator[int]:
        """Gives the address at which the driver writes a `timespec` before each step, and one after the last."""
        readings = (ctypes.c_int64 * 2 * (len(self._rows) + 1))()
        yield ctypes.addressof(readings)
        instants = [seconds * 10**9 + nanoseconds for seconds, nanoseconds in readings]
        with _lock:
            for position, (row, (start, end)) in enumerate(zip(self._rows, itertools.pairwise(instants))):
                if row is not None and start and end:
                    description, costs = row
                    self._add(position, description, (end - start) / 1e9, *eval(costs, {}, scalars))

    def _add(self, position: int, description: tuple[Any, ...], seconds: float, flops: int, size: int) -> None:
        for times, known in _open:
            time = known.get((self, position))
            if time is None:
                time = known[self, position] = KernelTime(*description)
                times.append(time)
            time.calls += 1
            time.seconds += seconds
            time.flops += flops
            time.bytes += size

    @functools.cached_property
    def _rows(self) -> list[tuple[tuple[Any, ...], Any] | None]:
        notes = json.loads(zlib.decompress(self._notes))

        def row(kernel: int, numbers: list[int]) -> tuple[tuple[Any, ...], Any]:
            name, kind, code, flops, size = notes["kernels"][kernel]
            stacks = tuple(tuple(UserLine(*notes["lines"][line]) for line in notes["stacks"][n]) for n in numbers)
            return (name, kind, stacks, code), compile(f"{flops}, {size}", "<firesteel costs>", "eval")

        return [step and row(*step) for step in notes["plans"][self._name]]
