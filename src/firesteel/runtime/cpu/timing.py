"""Times each CPU kernel of the compiled calls in a `with` block. Loaded code needs no recompiling for it."""

from __future__ import annotations

import ctypes
import functools
import itertools
import json
import math
import operator
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from firesteel.platform import unlock_after_fork
from firesteel.support.lines import Stack, UserLine

# An integer expression as JSON: a number, the name of a scalar, or a key of OPERATIONS with its operands.
Formula: TypeAlias = "int | str | tuple[str, tuple[Formula, ...]]"
OPERATIONS: Mapping[str, Callable[[list[int]], int]] = {
    "+": sum,
    "*": math.prod,
    "min": min,
    "max": max,
    "//": lambda pair: operator.floordiv(*pair),
    "%": lambda pair: operator.mod(*pair),
}

timers = ctypes.c_int64(0)  # how many blocks are open. Each native call reads it
_lock = threading.RLock()  # a signal's handler may call compiled code
unlock_after_fork(_lock)
_open: list[tuple[list[KernelTime], dict[tuple[RunProfile, int], KernelTime]]] = []


@dataclass
class KernelTime:
    """One step of a compiled program. The last four fields are sums over its runs, as in a loop."""

    name: str  # equal steps have one name, which is that of their function in the `kernel_code` log
    kind: str  # "loops", "matmul", "convolution", "attention", ...
    stacks: tuple[Stack, ...]
    code: str
    calls: int = 0
    seconds: float = 0.0  # until the next step starts, so with the wait for the slowest thread
    flops: int = 0
    bytes: int = 0  # each element that it reads or writes, counted once


class KernelInfo(NamedTuple):
    name: str
    kind: str
    code: str
    flops: Formula
    bytes: Formula


class RunInfo(NamedTuple):
    steps: Sequence[tuple[KernelInfo, tuple[Stack, ...]] | None]  # None is not reported
    scalars: Mapping[str, int]  # the position of each among the run's arguments


def encode(runs: Mapping[str, RunInfo]) -> bytes:
    """Give compressed JSON, which a start from the disk cache need not read. It has each distinct step once."""
    numbers: dict[object, int] = {}
    steps = {name: [numbers.setdefault(step, len(numbers)) for step in run.steps] for name, run in runs.items()}
    scalars = {name: run.scalars for name, run in runs.items()}
    return zlib.compress(json.dumps([list(numbers), steps, scalars]).encode(), 1)


@contextmanager
def time_kernels() -> Iterator[list[KernelTime]]:
    """Give a list that gains each step when it first runs, on any thread."""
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


@dataclass(eq=False)
class RunProfile:
    """Turns the clock readings of one run of kernels into `KernelTime`s."""

    encoded: bytes
    name: str

    @contextmanager
    def clock(self, arguments: Sequence[Any]) -> Iterator[int]:
        """Give the address for `RunContext.clock` in a call with these arguments, and record its readings after."""
        readings = (ctypes.c_int64 * (2 * len(self._info.steps) + 2))()
        yield ctypes.addressof(readings)
        scalars = {name: arguments[position] for name, position in self._info.scalars.items()}
        with _lock:
            for (times, known), (position, step) in itertools.product(_open, enumerate(self._info.steps)):
                nanoseconds, runs = readings[2 * position : 2 * position + 2]
                if step is None or not runs:
                    continue
                kernel, stacks = step
                if (time := known.get((self, position))) is None:
                    time = known[self, position] = KernelTime(kernel.name, kernel.kind, stacks, kernel.code)
                    times.append(time)
                time.calls += runs
                time.seconds += nanoseconds / 1e9
                time.flops += runs * _evaluate(kernel.flops, scalars)
                time.bytes += runs * _evaluate(kernel.bytes, scalars)

    @functools.cached_property
    def _info(self) -> RunInfo:
        def decode(kernel: list[Any], stacks: list[Any]) -> tuple[KernelInfo, tuple[Stack, ...]]:
            return KernelInfo(*kernel), tuple(tuple(UserLine(*line) for line in stack) for stack in stacks)

        distinct, steps, scalars = json.loads(zlib.decompress(self.encoded))
        return RunInfo([distinct[at] and decode(*distinct[at]) for at in steps[self.name]], scalars[self.name])


def _evaluate(formula: Formula, scalars: Mapping[str, int]) -> int:
    if isinstance(formula, int):
        return formula
    if isinstance(formula, str):
        return scalars.get(formula, 0)  # the index of a native loop is not among them
    operation, operands = formula
    return OPERATIONS[operation]([_evaluate(each, scalars) for each in operands])
