"""Launches kernels, and falls back to ATen when that fails.

A kernel is compiled when it is first launched, and again for other block sizes and alignments. So Triton can fail in
any call: on code from the disk cache, or in a backward pass, which has no Python to go back to.
"""

from __future__ import annotations

import contextlib
import functools
import struct
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from firesteel.errors import environment_flag, report_fault
from firesteel.platform import current_platform
from firesteel.process.shield import run_in_thread
from firesteel.report.counters import count
from firesteel.runtime.artifact import Run
from firesteel.runtime.cuda import binaries
from firesteel.runtime.cuda.binaries import ALIGNMENT, Specialization
from firesteel.runtime.cuda.blocks import KernelForm, StoreOrder, choose_config
from firesteel.runtime.cuda.driver import Launch, LaunchError
from firesteel.support.interrupts import suppress

INT32_BOUND = 2**31 - 2**21  # below it indices are int32, with room for the lanes that overhang a loop
MOST_THREADS = 8  # that compile
MOST_PLANS = 1024  # of one kernel

_address_of = torch.Tensor.data_ptr


class _Plan(NamedTuple):
    launches: Sequence[tuple[Launch, int, int]]  # with their grids
    scratch: Sequence[tuple[int, torch.dtype]]


@dataclass
class Launcher:
    """Launches a kernel whole, or as a split reduction.

    A call gives the number of points, the length of the longest serial loop, a bound on indices, a tensor for each of
    `pointers`, and integers. `whole`, `stages` and `last` are sources. `rows` and `partials` are the dtypes of scratch.
    `floats` are the positions of the parameters that hold a float's bits, on which nothing is specialized.
    """

    device: torch.device
    form: KernelForm
    pointers: Sequence[torch.dtype]
    whole: str
    rows: Sequence[torch.dtype] = ()
    stages: Sequence[str] = ()
    last: str | None = None
    partials: Sequence[torch.dtype] = ()
    floats: Sequence[int] = ()

    def __post_init__(self) -> None:
        self._plans: dict[Hashable, _Plan] = {}
        self._tensors = len(self.pointers)
        self._is_relaxed = self.form.order is StoreOrder.RELAXED

    def __call__(self, points: int, length: int, index_bound: int, *given: Any) -> None:
        words = [*map(_address_of, given[: self._tensors]), *given[self._tensors :]]
        launches, scratch = self._plan(points, length, index_bound, words)
        if scratch:
            held = [torch.empty(size, dtype=dtype, device=self.device) for size, dtype in scratch]
            words += map(_address_of, held)
        for launch, width, height in launches:
            launch(width, height, words)

    def prepare(self, points: int, length: int, index_bound: int, *given: Any) -> None:
        """Compile what a call would launch. A 0 may stand for a tensor that is aligned."""
        self._plan(points, length, index_bound, [x if isinstance(x, int) else x.data_ptr() for x in given])

    def _plan(self, points: int, length: int, index_bound: int, words: Sequence[int]) -> _Plan:
        is_deterministic = self._is_relaxed and torch.are_deterministic_algorithms_enabled()
        key: tuple[Any, ...] = (
            points,
            length,
            index_bound,
            is_deterministic,
            *[not word % ALIGNMENT for word in words],
        )
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) > MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._new_plan(*key)
        return plan

    def _new_plan(self, points: int, length: int, index_bound: int, is_deterministic: bool, *aligned: bool) -> _Plan:
        if points <= 0:
            return _Plan((), ())
        in_order = is_deterministic or self.form.order is StoreOrder.STRICT
        config = choose_config(self.form, points, length, in_order, bool(self.stages))
        programs, splits = -(-points // config.x_block), config.splits
        if splits == 1:
            grids, scratch = [(self.whole, 1)], [(points * length, dtype) for dtype in self.rows]
        else:
            grids = [*((stage, splits) for stage in self.stages), *([(self.last, 1)] if self.last else [])]
            scratch = [(points * splits, dtype) for dtype in self.partials]
        parameters = *self.pointers, *[None] * (len(aligned) - self._tensors), *(dtype for _, dtype in scratch)
        aligned = tuple(each and at not in self.floats for at, each in enumerate(aligned))
        common = parameters, aligned + (True,) * len(scratch), config, index_bound >= INT32_BOUND
        launches = [(binaries.load(Specialization(text, *common), self.device), programs, y) for text, y in grids]
        return _Plan(launches, scratch)


@contextlib.contextmanager
def irreversible() -> Iterator[None]:
    """Enclose the steps from a call's first irreversible effect on. Their kernels have been compiled ahead of it."""
    try:
        yield
    except LaunchError as error:
        error.is_too_late = True
        raise


def _prepare_all(launches: Sequence[tuple[Any, ...]], stop: threading.Event) -> None:
    """Triton's passes and NVIDIA's assembler run without the GIL. Launches of one kernel share a thread.

    What fails here is left to its launch, which compiles alone: before 3.11.8, Python's parser is not thread-safe.
    """
    by_kernel = defaultdict(list)
    for launcher, *arguments in launches:
        by_kernel[id(launcher)].append(functools.partial(launcher.prepare, *arguments))
    # A pool refuses work with `RuntimeError` if no thread is to be had, or once the main thread has ended.
    with suppress(LaunchError, RuntimeError), ThreadPoolExecutor(min(current_platform().cores(), MOST_THREADS)) as pool:
        list(pool.map(lambda jobs: [job() for job in jobs if not stop.is_set()], by_kernel.values()))


_reported: set[str] = set()  # a broken installation fails every graph alike


class TritonOrAten:
    """Runs a graph's kernels until Triton fails, and from then on its ATen calls.

    Its first call compiles the `expected` launches side by side. Each is a `Launcher` and its arguments.
    """

    def __init__(self, kernels: Run, in_aten: Run, expected: Sequence[tuple[Any, ...]]) -> None:
        self._run, self._in_aten, self._expected = kernels, in_aten, expected

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        try:
            if self._expected:
                expected, self._expected = self._expected, ()
                run_in_thread(functools.partial(_prepare_all, expected))
            return self._run(*inputs)
        except LaunchError as error:
            self._run = self._in_aten
            count("faults")
            if error.is_too_late:
                raise
            if str(error) not in _reported or environment_flag("FIRESTEEL_STRICT"):
                _reported.add(str(error))
                report_fault(error, "Each graph that this befalls runs operator by operator instead.")
        return self._in_aten(*inputs)


def float_bits(number: float) -> int:
    return int.from_bytes(struct.pack("<d", number), "little", signed=True)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current stream of the current device. The CPU is the device of its interpreter."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def placed_seed(seed: torch.Tensor) -> torch.Tensor:
    """Move efficient attention's seed to where its backward pass dereferences it, unchecked.

    Each pass has it on the GPU if it is captured and otherwise on the CPU, though only one of the two may be captured.
    """
    return seed if seed.is_cpu or torch.cuda.is_current_stream_capturing() else seed.cpu()
