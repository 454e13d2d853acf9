"""Loads and launches Triton kernels, and reads their error flag."""

from __future__ import annotations

import contextlib
import hashlib
import linecache
import struct
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from firesteel.runtime.cuda.blocks import Form, Order, choose
from firesteel.runtime.cuda.fallback import LaunchError
from firesteel.runtime.ops.host_support import KernelError
from firesteel.support.interrupts import synchronous

NARROW_REACH = 2**31 - 2**21  # up to here indices are int32, with room for the lanes that overhang a loop
# As in the IR, nothing is fused into a multiply-add, and subnormal numbers are kept.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


def load_kernels(source: str) -> dict[str, Launcher]:
    return {name: value for name, value in load_module(source).items() if isinstance(value, Launcher)}


def load_module(source: str) -> dict[str, Any]:
    """Triton compiles each function on its first launch, and keeps a disk cache of its own."""
    name = f"firesteel_kernels_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    linecache.cache[f"{name}.py"] = len(source), None, source.splitlines(keepends=True), f"{name}.py"  # Triton reads it
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(source, f"{name}.py", "exec", dont_inherit=True), namespace)
    return namespace


class Launcher:
    """`rows` and `partials` are the dtypes of the memory that the whole kernel and its phases need."""

    def __init__(
        self,
        whole: Any,
        form: Form,
        rows: Sequence[torch.dtype] = (),
        phases: Sequence[Any] = (),
        last: Any = None,
        partials: Sequence[torch.dtype] = (),
    ) -> None:
        import triton.language as tl

        self._whole, self._form, self._rows = whole, form, rows
        self._phases, self._last, self._partials = phases, last, partials
        self._index_types = tl.int32, tl.int64
        self._prepared: set[Hashable] = set()

    def __call__(self, points: int, length: int, reach: int, *arguments: Any) -> None:
        """`length` is that of the longest pass, and `reach` bounds the indices."""

        def allocate(count: int, dtype: torch.dtype) -> torch.Tensor:
            device = next(each.device for each in arguments if isinstance(each, torch.Tensor))
            return torch.empty(count, dtype=dtype, device=device)

        self._each_launch(launch, allocate, points, length, reach, arguments)

    def prepare(self, points: int, length: int, reach: int, *arguments: Any) -> None:
        """Compile what a call would launch. A dtype may stand for a tensor that is aligned."""
        self._each_launch(self._compile_once, lambda count, dtype: dtype, points, length, reach, arguments)

    def _each_launch(
        self,
        action: Callable[[Any, tuple[int, int], Sequence[Any], int], None],
        allocate: Callable[[int, torch.dtype], object],
        points: int,
        length: int,
        reach: int,
        arguments: tuple[Any, ...],
    ) -> None:
        if points <= 0:
            return
        order = self._form.order
        in_order = order is Order.STRICT or (order is Order.RELAXED and torch.are_deterministic_algorithms_enabled())
        blocks = choose(self._form, points, length, in_order, bool(self._phases))
        dtypes, count = (
            (self._rows, points * length) if blocks.shares == 1 else (self._partials, points * blocks.shares)
        )
        arguments += tuple([allocate(count, dtype) for dtype in dtypes])
        arguments += blocks.across, blocks.along, blocks.shares, self._index_types[reach >= NARROW_REACH]
        programs = -(-points // blocks.across)
        for function in [self._whole] if blocks.shares == 1 else self._phases:
            action(function, (programs, blocks.shares), arguments, blocks.warps)
        if blocks.shares > 1 and self._last is not None:
            action(self._last, (programs, 1), arguments, blocks.warps)

    def _compile_once(self, function: Any, grid: tuple[int, int], arguments: Sequence[Any], warps: int) -> None:
        *values, across, along, shares, index_type = arguments
        key = id(function), across, along, shares, id(index_type), warps, *map(_specialisation, values)
        if key not in self._prepared:
            compile_kernel(function, grid, arguments, warps)
            self._prepared.add(key)


def _specialisation(argument: Any) -> Hashable:
    """What Triton compiles a kernel apart for."""
    if isinstance(argument, int):
        return argument == 1, argument % 16 == 0, -(2**31) <= argument < 2**31
    return not isinstance(argument, torch.Tensor) or argument.data_ptr() % 16 == 0


def compile_kernel(function: Any, grid: tuple[int, int], arguments: Sequence[Any], warps: int) -> None:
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


def float_bits(number: float) -> int:
    bits: int = struct.unpack("q", struct.pack("d", number))[0]
    return bits


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current stream of the current device. The CPU is the device of its interpreter."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class _Recording(threading.local):
    """While a CUDA graph is captured, the checks that each replay has to make."""

    checks: list[tuple[torch.Tensor, Sequence[Any]]] | None = None


recording = _Recording()


class Flag:
    """One call's error flag. The host waits only for the kernels that can set it, and later ones run on meanwhile."""

    def __init__(self, device: torch.device) -> None:
        self.tensor = self._copy = torch.zeros(1, dtype=torch.int32, device=device)
        self._arrived: torch.cuda.Event | None = None
        self._is_captured = recording.checks is not None or (self.tensor.is_cuda and is_capturing())

    def send(self) -> None:
        if self.tensor.is_cuda and not self._is_captured:
            self._copy = self.tensor.to("cpu", non_blocking=True)
            self._arrived = torch.cuda.current_stream().record_event()

    def check(self, undo_log: Sequence[Any] = ()) -> None:
        if recording.checks is not None:
            recording.checks.append((self.tensor, undo_log))
        if self._arrived is not None:
            self._arrived.synchronize()
        if not self._is_captured and self._copy.item():
            raise KernelError()


def placed_seed(seed: torch.Tensor) -> torch.Tensor:
    """Efficient attention keeps its seed on the GPU if it is captured, and otherwise on the CPU.

    Its backward pass dereferences that seed by the same rule, unchecked, though only one of the two may be captured.
    """
    return seed if seed.is_cpu or is_capturing() else seed.cpu()


def is_capturing() -> bool:
    return bool(torch.cuda.is_current_stream_capturing())
