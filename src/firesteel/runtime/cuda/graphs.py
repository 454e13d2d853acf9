"""Runs a compiled program as a CUDA graph: one launch in place of one for each kernel.

A graph holds addresses. An input that has been at one address on every call, as a weight is, is read where it lies,
and each replay checks that it still is. The others are copied in. Results are copied out, so they are the caller's.
What is only saved for the backward pass is *lent*: it stays in the graph's memory, which no replay touches meanwhile.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from firesteel.errors import CompilerError
from firesteel.process.collector import collector_paused
from firesteel.report.counters import count
from firesteel.report.logs import log
from firesteel.runtime.artifact import Run
from firesteel.runtime.cuda import driver, launch
from firesteel.runtime.cuda.binaries import ALIGNMENT, POINTER_TYPES
from firesteel.runtime.cuda.error_flag import RecordedFlag, recorded_flag
from firesteel.runtime.ops.host_support import KernelError, bump_versions
from firesteel.support.interrupts import suppress, synchronous
from firesteel.support.strides import flat_view
from firesteel.torch_api.autograd import has_saved_tensor_hooks, set_version, version
from firesteel.torch_api.native import copy_each, cuda_precision, forget_cublas_workspaces, storage_users

MOST_RECORDINGS = 16  # of one program; each keeps the memory of a whole call
MOST_WATCHED = 256  # sets of sizes that have been seen once

Result = TypeVar("Result")

_one_capture = threading.Lock()  # torch allows one in a process, and autograd has a thread for each GPU
_refused = threading.Event()  # each refusal may leak its memory, or leave torch's allocator broken
_lendable: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_address_of = torch.Tensor.data_ptr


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


class _InputPosition(NamedTuple):
    """Stands for an input in an undo log, which must not keep it alive."""

    position: int


class _Copies:
    """Copies between some of a graph's own tensors and others like them, with one launch for each dtype."""

    def __init__(self, own: Mapping[int, torch.Tensor]) -> None:
        self._own = own
        self._irregular = [at for at, each in own.items() if not _is_dense(each)]
        by_dtype = defaultdict(list)
        for at in own.keys() - self._irregular:
            by_dtype[own[at].dtype].append(at)
        self._dense = [(positions, [own[at] for at in positions]) for positions in by_dtype.values()]

    def fill_from(self, inputs: Sequence[Any]) -> None:
        for positions, own in self._dense:
            copy_each(own, [inputs[at] for at in positions])
        for at in self._irregular:
            _copy(self._own[at], inputs[at])

    def clone_into(self, results: list[Any]) -> None:
        for positions, own in self._dense:
            copy_each(clones := list(map(torch.empty_like, own)), own)
            for at, clone in zip(positions, clones):
                results[at] = clone
        for at in self._irregular:
            results[at] = _copy(_empty_like(self._own[at]), self._own[at])


class _Recording:
    def __init__(
        self, replay: Callable[[], None], copied: _Copies, outputs: Sequence[Any], visible: int, flag: RecordedFlag
    ) -> None:
        self._replay, self._copied, self._outputs, self._flag = replay, copied, outputs, flag
        self._results = _Copies({at: outputs[at] for at in _positions(outputs[:visible], torch.Tensor)})
        self._lent = [at for at in _positions(outputs, torch.Tensor) if at >= visible]
        self._saved = _Copies({at: outputs[at] for at in self._lent})
        self._storages = [outputs[at].untyped_storage() for at in self._lent]
        self._users = list(map(storage_users, self._storages))
        _lendable.update(self._storages)

    def is_lent(self) -> bool:
        """Whether a backward pass may still read what the last replay saved."""
        return list(map(storage_users, self._storages)) != self._users

    def run(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        self._copied.fill_from(inputs)
        self._replay()
        results = list(self._outputs)
        self._results.clone_into(results)
        if self._lent and has_saved_tensor_hooks():  # one may read its tensor on another stream, without holding it
            self._saved.clone_into(results)
        else:
            for at in self._lent:
                results[at] = results[at].detach()
        if self._flag.has_failed():
            for undo, *arguments in reversed(self._flag.undo_log or ()):
                undo(*(inputs[each.position] if isinstance(each, _InputPosition) else each for each in arguments))
            raise KernelError()
        return tuple(results)


class _CallPattern:
    """What is known of the calls with one stream and one value of each scalar."""

    def __init__(self, inputs: Sequence[Any], tensors: Sequence[int]) -> None:
        self.recording: _Recording | None = None
        self.moving: list[int] = []
        self._pin(inputs, tensors)

    def _pin(self, inputs: Sequence[Any], positions: Sequence[int]) -> None:
        self._pinned, self._addresses = positions, _addresses(inputs, positions)
        self._owners = [weakref.ref(inputs[at].untyped_storage()) for at in positions]

    def follow(self, inputs: Sequence[Any], written: Sequence[int]) -> None:
        """If an input has moved, also give up on those that were only handed an earlier tensor's memory."""
        if (addresses := _addresses(inputs, self._pinned)) == self._addresses:
            return
        staying: list[int] = []
        for at, now, before, reference in zip(self._pinned, addresses, self._addresses, self._owners):
            owner = reference()
            is_newly_lent = inputs[at].untyped_storage() in _lendable and owner not in _lendable
            stays = is_newly_lent or at in written or (now == before and owner is not None)
            (staying if stays else self.moving).append(at)
        self.recording = None
        self._pin(inputs, staying)


class CudaGraphRunner:
    """Runs the first call with some sizes plainly, which compiles the kernels, and records the second.

    The results from position `visible` on are saved for the backward pass.
    """

    def __init__(self, run: Run, device: torch.device, written: Sequence[int], visible: int) -> None:
        self._run, self._device, self._written, self._visible = run, device, written, visible
        self._scalars: Sequence[int] | None = None
        self._patterns: dict[Hashable, _CallPattern] = {}
        self._recordings_left = MOST_RECORDINGS
        self._lock = threading.Lock()

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        with launch.on_device(self._device), self._lock:
            stream = driver.current_stream(self._device)  # the user's own capture records the kernels as they are
            recording = None if stream is None else self._recording_for(stream, inputs)
            if recording is not None and not recording.is_lent():
                results = recording.run(inputs)
                bump_versions(*[inputs[at] for at in self._written])
                return results
        return self._run(*inputs)

    def _recording_for(self, stream: int, inputs: Sequence[Any]) -> _Recording | None:
        if self._scalars is None:
            self._scalars = _positions(inputs, int | float)
        scalars = [repr(inputs[at]) for at in self._scalars]
        key = stream, cuda_precision(), *scalars, *_addresses(inputs, self._written)  # a written input is never copied
        if (pattern := self._patterns.get(key)) is None:
            if len(self._patterns) > MOST_WATCHED:
                self._patterns = {key: each for key, each in self._patterns.items() if each.recording}
            self._patterns[key] = _CallPattern(inputs, _positions(inputs, torch.Tensor))
            return None
        pattern.follow(inputs, self._written)
        # Whatever fake tensors say, attention keeps its seed on the CPU unless it was captured.
        unchecked = pattern.moving if pattern.recording else _positions(inputs, torch.Tensor)
        if any(inputs[at].device != self._device for at in unchecked):
            return None
        if pattern.recording is None and self._recordings_left:
            self._recordings_left -= 1
            pattern.recording = self._record(inputs, sorted(pattern.moving))
            if not self._recordings_left and pattern.recording:
                log("cudagraphs", lambda: f"After {MOST_RECORDINGS} CUDA graphs, other sizes and addresses get none.")
        return pattern.recording

    def _record(self, inputs: Sequence[Any], moving: Sequence[int]) -> _Recording | None:
        versions = [(inputs[at], version(inputs[at])) for at in self._written]
        try:
            recorded_flag.set(flag := RecordedFlag(self._device))
            with torch.inference_mode(False), torch.no_grad():  # so that any later call may write the copies
                copies = {at: _empty_like(inputs[at]) for at in moving}
            arguments = [copies.get(at, each) for at, each in enumerate(inputs)]
            replay, outputs = capture(lambda: self._run(*arguments), self._device)
        except synchronous(RuntimeError, CompilerError) as error:  # something waits for the GPU, or memory is short
            self._recordings_left = 0
            reason = str(error).partition("\n")[0]
            log("cudagraphs", lambda: f"This graph runs without a CUDA graph, since capturing it failed: {reason}")
            return None
        finally:
            recorded_flag.set(None)
            for tensor, before in versions:
                set_version(tensor, before)
        count("cuda_graphs")
        log("cudagraphs", lambda: f"Recorded a CUDA graph. Each call copies the inputs at positions {moving}.")
        if flag.undo_log:
            positions = {id(inputs[at]): _InputPosition(at) for at in self._written}
            flag.undo_log = [[positions.get(id(each), each) for each in undo] for undo in flag.undo_log]
        return _Recording(replay, _Copies(copies), outputs, self._visible, flag)


def _positions(values: Sequence[Any], kind: Any) -> list[int]:
    return [at for at, each in enumerate(values) if isinstance(each, kind)]


def _addresses(inputs: Sequence[Any], positions: Iterable[int]) -> list[int]:
    return list(map(_address_of, map(inputs.__getitem__, positions)))


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether `empty_like` gives its strides, and a fused copy has a kernel for it."""
    is_common = tensor.dtype in POINTER_TYPES
    return is_common and torch.empty_like(tensor).stride() == tensor.stride()


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    """Allocate a tensor with the same strides, whether or not they overlap, and the same alignment."""
    skipped = tensor.data_ptr() % ALIGNMENT // tensor.itemsize
    if not skipped:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    return tensor.new_empty(skipped + len(flat_view(tensor))).as_strided(tensor.shape, tensor.stride(), skipped)


def _copy(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    flat_view(target).copy_(flat_view(source))
    return target
