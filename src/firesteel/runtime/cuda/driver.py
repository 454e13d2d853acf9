"""Loads and launches machine code through CUDA's driver.

Triton's own launcher needs a C compiler, and works out a kernel's specialization anew in each launch.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from firesteel.errors import CompilerError
from firesteel.torch_api.native import raw_cuda_stream

WARP = 32
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # a `CUfunction_attribute`
CONFIG = "<7I4xQ16x"  # `CUlaunchConfig`: the grid, the block, shared memory, the stream, and no attributes
MOST_PARAMETERS = 4100  # the assembler refuses a kernel with 32 KB of them
TRITONS_PARAMETERS = 4  # room for the scratch pointers that it appends, which our kernels do not use

Launch = Callable[[int, int, Sequence[int]], None]  # the grid's two sizes, and a word for each parameter


class Binary(NamedTuple):
    cubin: bytes
    entry: str
    warps: int
    shared_bytes: int


class LaunchError(CompilerError):
    """A kernel could not be compiled, loaded or launched."""

    is_too_late = False  # the call has had an effect that running it again would repeat


class _Frame:
    """The memory from which the driver reads one launch."""

    def __init__(self) -> None:
        self.memory = ctypes.create_string_buffer(struct.calcsize(CONFIG) + 8 * MOST_PARAMETERS)
        first = ctypes.addressof(self.memory) + struct.calcsize(CONFIG)
        self.parameters = (ctypes.c_void_p * MOST_PARAMETERS)(*range(first, first + 8 * MOST_PARAMETERS, 8))


_idle_frames: list[_Frame] = []


def load(binary: Binary, device: torch.device, parameters: int) -> Launch:
    """Give the function that launches a kernel on the current stream. The code stays loaded for good."""
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    _enter_context(device)
    _call("cuModuleLoadData", ctypes.byref(module), binary.cubin)
    _call("cuModuleGetFunction", ctypes.byref(function), module, binary.entry.encode())
    _call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes)
    pack = struct.Struct(f"{CONFIG}{parameters}q{8 * TRITONS_PARAMETERS}x").pack_into
    start, threads, shared, index = _driver().cuLaunchKernelEx, binary.warps * WARP, binary.shared_bytes, device.index

    def launch(width: int, height: int, words: Sequence[int]) -> None:
        try:
            frame = _idle_frames.pop()
        except IndexError:
            frame = _Frame()
        pack(frame.memory, 0, width, height, 1, threads, 1, 1, shared, raw_cuda_stream(index), *words)
        if start(frame.memory, function, frame.parameters, None):
            _enter_context(device)  # which a thread lacks until it has called CUDA's runtime
            _call("cuLaunchKernelEx", frame.memory, function, frame.parameters, None)
        _idle_frames.append(frame)

    return launch


def capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return int(10 * major + minor)


def current_stream(device: torch.device) -> int | None:
    """Identify the current stream. Give None during a capture."""
    return None if torch.cuda.is_current_stream_capturing() else raw_cuda_stream(device.index)


class Readback:
    """An int32 that is copied to the host in stream order. A CUDA graph can repeat `send`."""

    def __init__(self) -> None:
        self._pinned = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
        self._word = ctypes.c_int32.from_address(self._pinned.data_ptr())
        self._events: list[torch.cuda.Event] = []  # a graph refers to each that it has recorded

    def send(self, source: torch.Tensor) -> None:
        self._pinned.copy_(source, non_blocking=True)
        if not self._events or torch.cuda.is_current_stream_capturing():
            self._events.append(torch.cuda.Event(external=True))
        self._events[-1].record()

    def receive(self) -> int:
        """Wait for the latest copy, and for nothing that follows it."""
        self._events[-1].synchronize()
        return self._word.value


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")  # which torch has loaded


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p(b"an unknown error")
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise LaunchError(f"CUDA's {name} failed: {(text.value or b'').decode()}")


def _enter_context(device: torch.device) -> None:
    """Make the device's primary context, which is torch's, the thread's current one."""
    _call("cuCtxSetCurrent", _primary_context(device.index))


@functools.cache
def _primary_context(index: int) -> ctypes.c_void_p:
    handle, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(handle), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
    return context
