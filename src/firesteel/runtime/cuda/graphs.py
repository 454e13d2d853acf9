"""Runs a compiled program as a CUDA graph: one launch in place of one for each kernel.

A graph holds addresses. An input that has been at one address on every call, as a weight is, is read where it lies,
and each replay checks that it still is. The others are copied in. Results are copied out, so they are the caller's.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from firesteel.errors import CompilerError
from firesteel.process.collector import collector_paused
from firesteel.report.counters import count
from firesteel.report.logs import log
from firesteel.runtime.artifact import Run
from firesteel.runtime.cuda import launch
from firesteel.runtime.ops.host_support import KernelError, bump_versions
from firesteel.support.interrupts import suppress, synchronous
from firesteel.support.strides import flat_view
from firesteel.torch_api.autograd import set_version, version
from firesteel.torch_api.native import forget_cublas_workspaces

MOST_RECORDINGS = 16  # of one program; each keeps the memory of a whole call
MOST_WATCHED = 256  # sets of sizes that have been seen once

Result = TypeVar("Result")

_one_capture = threading.Lock()  # torch allows one in a process, and autograd has a thread for each GPU
_refused = threading.Event()  # each refusal may leak its memory, or leave torch's allocator broken


def capture(function: Callable[[], Result], device: torch.device) -> tuple[Callable[[], None], Result]:
    """Record the work of `function` on the GPU without doing it. Give its replay, and the function's result."""
    with _one_capture, collector_paused():  # CUDA ends a capture during which a graph is freed
        if _refused.is_set():
            raise RuntimeError("an earlier capture in this process has failed")
        try:
            return _capture(function, device)
        except synchronous(Exception):
            _refused.set()
            with suppress(RuntimeError):  # only one that ends well takes the random generator out of it
                _capture(lambda: torch.zeros(1, device=device), device)
            raise


def _capture(function: Callable[[], Result], device: torch.device) -> tuple[Callable[[], None], Result]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    # Streams come from a small pool, each with one workspace. A graph must not borrow another's, which may be freed.
    forget_cublas_workspaces()
    # If CUDA refuses the capture, `torch.cuda.graph` leaves its own stream current.
    with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = function()
    forget_cublas_workspaces()
    return graph.replay, result


def current_stream(device: torch.device) -> Hashable | None:
    """Identify the current stream. Give None inside the user's own capture, which records the kernels as they are."""
    return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream(device).cuda_stream


class _InputPosition(NamedTuple):
    """Stands for an input in an undo log, which must not keep it alive."""

    position: int


class _Recording(NamedTuple):
    replay: Callable[[], None]
    copied: dict[int, torch.Tensor]  # by the position of the input
    outputs: Sequence[Any]
    flag: torch.Tensor | None
    undo_log: Sequence[Sequence[Any]]


@dataclass
class _CallPattern:
    """What is known of the calls with one stream and one value of each scalar."""

    addresses: dict[int, int]  # of the inputs that have never moved
    owners: dict[int, weakref.ref[torch.UntypedStorage]]  # at the first call, of those that could be copied
    recording: _Recording | None = None

    def narrow(self, addresses: dict[int, int]) -> None:
        """An input has moved, so also give up on those that were only handed an earlier tensor's memory."""
        freed = {at for at, owner in self.owners.items() if owner() is None}
        self.addresses = {at: each for at, each in self.addresses.items() & addresses.items() if at not in freed}
        self.recording = None


class CudaGraphRunner:
    """Runs the first call with some sizes plainly, which compiles the kernels, and records the second."""

    def __init__(self, run: Run, device: torch.device, written: Sequence[int]) -> None:
        self._run, self._device, self._written = run, device, written
        self._patterns: dict[Hashable, _CallPattern] = {}
        self._recordings_left = MOST_RECORDINGS
        self._lock = threading.Lock()

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        with launch.on_device(self._device), self._lock:
            stream = current_stream(self._device)
            recording = None if stream is None else self._recording_for(stream, inputs)
            if recording is not None:
                return self._replay(recording, inputs)
        return self._run(*inputs)

    def _recording_for(self, stream: Hashable, inputs: Sequence[Any]) -> _Recording | None:
        tensors = {at: each for at, each in enumerate(inputs) if isinstance(each, torch.Tensor)}
        if any(each.device != self._device for each in tensors.values()):
            return None  # whatever fake tensors say, attention keeps its seed on the CPU unless it was captured
        addresses = {at: each.data_ptr() for at, each in tensors.items()}
        scalars = [repr(each) for each in inputs if isinstance(each, int | float)]
        key = stream, *scalars, *(addresses.get(at) for at in self._written)  # a written input is never copied
        pattern = self._patterns.get(key)
        if pattern is None:
            if len(self._patterns) > MOST_WATCHED:
                self._patterns = {key: each for key, each in self._patterns.items() if each.recording}
            owners = {at: weakref.ref(tensors[at].untyped_storage()) for at in tensors.keys() - self._written}
            self._patterns[key] = _CallPattern(addresses, owners)
            return None
        if not pattern.addresses.items() <= addresses.items():
            pattern.narrow(addresses)
        if pattern.recording is None and self._recordings_left:
            self._recordings_left -= 1
            pattern.recording = self._record(inputs, addresses.keys() - pattern.addresses.keys())
            if not self._recordings_left and pattern.recording:
                log("cudagraphs", lambda: f"After {MOST_RECORDINGS} CUDA graphs, other sizes and addresses get none.")
        return pattern.recording

    def _record(self, inputs: Sequence[Any], moving: set[int]) -> _Recording | None:
        versions = [(inputs[at], version(inputs[at])) for at in self._written]
        checks: list[tuple[torch.Tensor, Sequence[Any]]] = []
        launch.deferred_checks.set(checks)
        try:
            with torch.inference_mode(False), torch.no_grad():  # so that any later call may write the copies
                copies = {at: _empty_like(inputs[at]) for at in sorted(moving)}
            arguments = [copies.get(at, each) for at, each in enumerate(inputs)]
            replay, outputs = capture(lambda: self._run(*arguments), self._device)
        except synchronous(RuntimeError, CompilerError) as error:  # something waits for the GPU, or memory is short
            self._recordings_left = 0
            reason = str(error).partition("\n")[0]
            log("cudagraphs", lambda: f"This graph runs without a CUDA graph, since capturing it failed: {reason}")
            return None
        finally:
            launch.deferred_checks.set(None)
            for tensor, before in versions:
                set_version(tensor, before)
        count("cuda_graphs")
        log("cudagraphs", lambda: f"Recorded a CUDA graph. Each call copies the inputs at positions {sorted(moving)}.")
        flag, undo_log = checks[-1] if checks else (None, ())
        positions = {id(inputs[at]): _InputPosition(at) for at in self._written}
        undo_log = [[positions.get(id(each), each) for each in undo] for undo in undo_log]
        return _Recording(replay, copies, outputs, flag, undo_log)

    def _replay(self, recording: _Recording, inputs: Sequence[Any]) -> tuple[Any, ...]:
        for at, copy in recording.copied.items():
            _copy(copy, inputs[at])
        recording.replay()
        results = [_copy(_empty_like(out), out) if isinstance(out, torch.Tensor) else out for out in recording.outputs]
        if recording.flag is not None and recording.flag.item():
            for undo, *arguments in reversed(recording.undo_log):
                undo(*(inputs[each.position] if isinstance(each, _InputPosition) else each for each in arguments))
            raise KernelError()
        bump_versions(*(inputs[at] for at in self._written))
        return tuple(results)


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    """Allocate a tensor with the same strides, whether or not they overlap, and the same alignment."""
    skipped = tensor.data_ptr() % launch.ALIGNMENT // tensor.itemsize
    if not skipped:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    return tensor.new_empty(skipped + len(flat_view(tensor))).as_strided(tensor.shape, tensor.stride(), skipped)


def _copy(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    flat_view(target).copy_(flat_view(source))
    return target
