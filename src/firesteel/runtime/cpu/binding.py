"""Binds runs of CPU kernels to Python functions.

The native entry has CPython's own calling convention, so a call costs what a builtin's does.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from firesteel.platform import current_platform, resources
from firesteel.platform.loader import Image, Library, builtin, find_function
from firesteel.runtime.cpu import operands, timing
from firesteel.torch_api import native as torch_native

OPENMP = frozenset({"GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"})
ALLOCATION = {torch_native.EMPTY_STRIDED, torch_native.DELETE_HANDLE, torch_native.WRAP, torch_native.DATA_POINTER}
INSPECTION = {torch_native.DATA_POINTER, torch_native.DELETE_HANDLE, torch_native.ALIAS, *torch_native.GETTERS.values()}
OPTIONAL = OPENMP | ALLOCATION | INSPECTION
PATIENT_SPINS, BRIEF_SPINS = 20_000, 100  # at a barrier, before sleeping; one takes 20 to 40 ns


class Header(NamedTuple):
    """The int64 words that the loader puts before a plan."""

    kernels: int  # the address of their image
    most_threads: int
    cores: int
    spins: int
    handle_offset: int
    tensor_type: int  # of the types whose handle may be read directly; 0 if none may
    parameter_type: int
    timers: int  # the address of `timing.timers`
    pool_key: int  # see openmp.py
    clock: int = 0  # where to write the time at which each step starts, if anywhere

    def pack(self) -> bytes:
        return struct.pack(f"{len(self)}q", *self)


class State(NamedTuple):
    """What the driver has of its own in each call."""

    table: bytes  # a header, and a plan
    timed: object  # takes its place while kernels are being timed
    hold: object
    pause: object


@dataclass(frozen=True)
class Native:
    """The machine code of one program."""

    image: Image  # its kernels, and the driver
    plans: Mapping[str, bytes]  # the driver's table for each run, by the name that the host code calls it
    notes: bytes  # for `timing`

    def load(self) -> dict[str, Any]:
        resources.require_room(torch.get_num_threads() * resources.THREAD_BYTES, "OpenMP's threads")
        library = Library(self.image, OPTIONAL)
        header = _header(library)
        runs = {name: self._bind(name, library, header) for name in self.plans}
        return {**runs, "allocator": functools.partial(_allocator, library)}

    def _bind(self, name: str, library: Library, header: Header) -> Callable[..., bool]:
        plan, steps = self.plans[name], timing.Steps(self.notes, name)

        def bound(header: Header, instead: object) -> Callable[..., bool]:
            return builtin(name, library, "run", *State(header.pack() + plan, instead, operands.hold, _pause))

        def timed(*arguments: Any) -> bool:
            with steps.clock(scalars=sys._getframe(1).f_locals) as clock:
                return bound(header._replace(clock=clock), None)(*arguments)

        return bound(header, timed)


def _pause() -> None:
    """On entering a Python function, CPython runs signal handlers and raises what other threads have sent."""


def _header(kernels: Library) -> Header:
    is_passive = os.environ.get("OMP_WAIT_POLICY", "").lower() == "passive"
    offset = torch_native.handle_offset() if all(map(find_function, INSPECTION)) else 0
    return Header(
        kernels=kernels.start,
        most_threads=2**31 - 1 if all(map(find_function, OPENMP)) else 1,
        cores=current_platform().cores(),
        spins=BRIEF_SPINS if is_passive else PATIENT_SPINS,
        handle_offset=offset,
        tensor_type=id(torch.Tensor) if offset else 0,
        parameter_type=id(torch.nn.Parameter) if offset else 0,
        timers=ctypes.addressof(timing.timers),
        pool_key=(current_platform().thread_pool() or 1) - 1,
    )


def _allocator(driver: Library, dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    """`empty_strided(sizes, strides)` for CPU tensors of one dtype."""
    if dtype in torch_native.DTYPE_CODES and torch_native.handle_offset() and all(map(find_function, ALLOCATION)):
        return builtin("empty_strided", driver, "allocate", torch_native.DTYPE_CODES[dtype], dtype.itemsize)
    return functools.partial(torch.empty_strided, dtype=dtype, device="cpu")
