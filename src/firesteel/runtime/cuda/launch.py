"""Loads and launches Triton kernels, reads their error flag, and falls back to ATen when Triton fails.

Triton compiles a kernel when it is launched, and again for new sizes and alignments. So it can fail in any call: on
code from the disk cache, or in a backward pass, which has no Python to go back to.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import linecache
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from firesteel.errors import CompilerError, environment_flag, report_fault
from firesteel.report.counters import count
from firesteel.runtime.artifact import Run
from firesteel.runtime.ops.host_support import KernelError
from firesteel.support.interrupts import synchronous

INT32_BOUND = 2**31 - 2**21  # below it indices are int32, with room for the lanes that overhang a loop
ALIGNMENT = 16  # Triton specializes a kernel on whether each pointer and integer is a multiple of it
# As in the IR, nothing is fused into a multiply-add, and subnormal numbers are kept.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}

# Block sizes. They are rules of thumb, not tuned.
WARP = 32
BLOCK = 2048  # elements that a program works on at once
SMALL_POINTWISE_BLOCK, LARGE_POINTWISE_BLOCK = 256, 1024
SHORT_ROWS = (32, 256)  # inner reductions up to these lengths take several rows in one block
ENOUGH_PROGRAMS = 512  # a few for each multiprocessor of a large GPU
SPLITS = (256, 64, 16, 4)
MIN_ITERATIONS_TO_SPLIT = 8
MAX_PARTIALS = 4096  # that one program combines


class StoreOrder(enum.IntEnum):
    """Whether two points of a serial loop may write one address."""

    FREE = 0  # never
    RELAXED = 1  # yes, and as in eager the order is open, unless deterministic algorithms are asked for
    STRICT = 2  # yes, and no atomic instruction merges the values, so the points go one at a time


class KernelForm(NamedTuple):
    is_persistent: bool  # each serial loop takes one iteration
    is_inner: bool  # memory is contiguous along the serial loops
    order: StoreOrder


class LaunchConfig(NamedTuple):
    x_block: int  # `X`
    r_block: int  # `R`
    splits: int  # `S`
    warps: int


def power_of_two(count: int) -> int:
    """Round up to a power of two."""
    return 1 << max(count - 1, 0).bit_length()


@functools.lru_cache(maxsize=4096)
def choose_config(form: KernelForm, points: int, length: int, in_order: bool, can_split: bool) -> LaunchConfig:
    """`length` is that of the longest serial loop. There are few distinct answers, since each is compiled apart."""
    if in_order:
        return LaunchConfig(WARP, 1, 1, warps=1)
    if form.is_persistent and length <= 1:
        is_large = points >= SMALL_POINTWISE_BLOCK * ENOUGH_PROGRAMS
        return LaunchConfig(LARGE_POINTWISE_BLOCK if is_large else SMALL_POINTWISE_BLOCK, 1, 1, warps=4)
    if form.is_persistent or form.is_inner:
        r_block = power_of_two(length) if form.is_persistent else next((n for n in SHORT_ROWS if length <= n), BLOCK)
        x_block = max(BLOCK // 2 // r_block, 1)
    else:
        x_block, r_block = WARP, BLOCK // WARP

    def pays(splits: int) -> bool:
        fits = splits * -(-points // x_block) <= 2 * ENOUGH_PROGRAMS and splits * x_block <= MAX_PARTIALS
        return fits and length // r_block >= max(2 * splits, MIN_ITERATIONS_TO_SPLIT)

    splits = next(filter(pays, SPLITS), 1) if can_split else 1
    elements = x_block * r_block
    return LaunchConfig(x_block, r_block, splits, warps=4 if elements < BLOCK else 8 if elements < 4 * BLOCK else 16)


def load_kernels(source: str) -> dict[str, Launcher]:
    """Triton compiles each function on its first launch, and keeps a disk cache of its own."""
    name = f"firesteel_kernels_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    linecache.cache[f"{name}.py"] = len(source), None, source.splitlines(keepends=True), f"{name}.py"  # Triton reads it
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(source, f"{name}.py", "exec", dont_inherit=True), namespace)
    return {name: value for name, value in namespace.items() if isinstance(value, Launcher)}


@dataclass
class Launcher:
    """Launches a kernel whole, or as a split reduction. `rows` and `partials` are the dtypes of their scratch."""

    whole: Any
    form: KernelForm
    rows: Sequence[torch.dtype] = ()
    stages: Sequence[Any] = ()
    last: Any = None
    partials: Sequence[torch.dtype] = ()

    def __post_init__(self) -> None:
        import triton.language as tl

        self._index_types = tl.int32, tl.int64
        self._prepared: set[Hashable] = set()

    def __call__(self, *arguments: Any) -> None:
        def allocate(count: int, dtype: torch.dtype) -> torch.Tensor:
            device = next(each.device for each in arguments if isinstance(each, torch.Tensor))
            return torch.empty(count, dtype=dtype, device=device)

        for each in self._launches(allocate, *arguments):
            launch(*each)

    def prepare(self, *arguments: Any) -> None:
        """Compile what a call would launch. A dtype may stand for a tensor that is aligned."""
        for function, grid, given, warps in self._launches(lambda count, dtype: dtype, *arguments):
            *values, x_block, r_block, splits, index_type = given
            key = id(function), x_block, r_block, splits, id(index_type), warps, *map(_specialization, values)
            if key not in self._prepared:
                _compile(function, grid, given, warps)
                self._prepared.add(key)

    def _launches(
        self, allocate: Callable[[int, torch.dtype], object], points: int, length: int, index_bound: int, *given: Any
    ) -> Iterator[tuple[Any, tuple[int, int], Sequence[Any], int]]:
        """Yield each function with its grid, its arguments and its number of warps."""
        if points <= 0:
            return
        in_order = self.form.order is StoreOrder.STRICT or (
            self.form.order is StoreOrder.RELAXED and torch.are_deterministic_algorithms_enabled()
        )
        x_block, r_block, splits, warps = choose_config(self.form, points, length, in_order, bool(self.stages))
        dtypes, per_point = (self.rows, length) if splits == 1 else (self.partials, splits)
        scratch = [allocate(points * per_point, dtype) for dtype in dtypes]
        arguments = *given, *scratch, x_block, r_block, splits, self._index_types[index_bound >= INT32_BOUND]
        programs = -(-points // x_block)
        for function in [self.whole] if splits == 1 else self.stages:
            yield function, (programs, splits), arguments, warps
        if splits > 1 and self.last is not None:
            yield self.last, (programs, 1), arguments, warps


def _specialization(argument: object) -> Hashable:
    """Give the properties of an argument for which Triton compiles a kernel apart."""
    if isinstance(argument, int):
        return argument == 1, argument % ALIGNMENT == 0, -(2**31) <= argument < 2**31
    return not isinstance(argument, torch.Tensor) or argument.data_ptr() % ALIGNMENT == 0


def _compile(function: Any, grid: tuple[int, int], arguments: Sequence[Any], warps: int) -> None:
    try:
        if (kernel := function.warmup(*arguments, grid=grid, num_warps=warps, **OPTIONS)) is not None:
            kernel[(*grid, 1)]  # this loads it, and has the C compiler build its launcher
    except synchronous(Exception) as error:
        raise LaunchError(f"Triton could not compile or launch a kernel: {error}") from error


def launch(function: Any, grid: tuple[int, int], arguments: Sequence[Any], warps: int) -> None:
    try:
        function[grid](*arguments, num_warps=warps, **OPTIONS)
    except synchronous(Exception) as error:
        raise LaunchError(f"Triton could not compile or launch a kernel: {error}") from error


class LaunchError(CompilerError):
    """Triton could not compile or launch a kernel."""

    is_too_late = False  # the call has had an effect that running it again would repeat


@contextlib.contextmanager
def irreversible() -> Iterator[None]:
    """Enclose the steps from a call's first irreversible effect on. Their kernels have been compiled ahead of it."""
    try:
        yield
    except LaunchError as error:
        error.is_too_late = True
        raise


_reported: set[str] = set()  # a missing C compiler fails every graph alike


class TritonOrAten:
    """Runs a graph's kernels until Triton fails, and from then on its ATen calls."""

    def __init__(self, kernels: Run, in_aten: Run) -> None:
        self._run, self._in_aten = kernels, in_aten

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        try:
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


# While a CUDA graph is captured: the checks that each replay has to make, as a flag and an undo log.
deferred_checks: ContextVar[list[tuple[torch.Tensor, Sequence[Any]]] | None] = ContextVar("checks", default=None)


class ErrorFlag:
    """One call's error flag. The host waits only for the kernels that can set it, and later ones run on meanwhile."""

    def __init__(self, device: torch.device) -> None:
        self.tensor = self._copy = torch.zeros(1, dtype=torch.int32, device=device)
        self._arrived: torch.cuda.Event | None = None
        self._deferred = deferred_checks.get()
        is_capturing = self.tensor.is_cuda and torch.cuda.is_current_stream_capturing()
        self._is_captured = is_capturing or self._deferred is not None

    def send(self) -> None:
        if self.tensor.is_cuda and not self._is_captured:
            self._copy = self.tensor.to("cpu", non_blocking=True)
            self._arrived = torch.cuda.current_stream().record_event()

    def check(self, undo_log: Sequence[Any] = ()) -> None:
        if self._deferred is not None:
            self._deferred.append((self.tensor, undo_log))
        if self._arrived is not None:
            self._arrived.synchronize()
        if not self._is_captured and self._copy.item():
            raise KernelError()


def placed_seed(seed: torch.Tensor) -> torch.Tensor:
    """Move efficient attention's seed to where its backward pass dereferences it, unchecked.

    Each pass has it on the GPU if it is captured and otherwise on the CPU, though only one of the two may be captured.
    """
    return seed if seed.is_cpu or torch.cuda.is_current_stream_capturing() else seed.cpu()
