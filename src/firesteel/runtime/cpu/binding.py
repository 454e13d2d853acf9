"""Loads a program's machine code, binds each run of kernels to a Python function, and validates its tensors.

The native half is `targets/cpu/executor/cpython_entry.py`. It has CPython's own calling convention, so a call costs
what a builtin's does. The records here are what the two halves share.

Guards cannot vouch for a tensor that other code can reach: its storage may have been released, and another thread may
change it after they have run. So the binding looks once more, and holds the storage while kernels run.
"""

from __future__ import annotations

import ctypes
import functools
import os
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from firesteel.platform import THREAD_BYTES, Image, Library, builtin, current_platform, require_room
from firesteel.runtime.cpu import abi, occupancy, timing
from firesteel.runtime.cpu.samplers import Samplers
from firesteel.support.records import record
from firesteel.support.strides import span
from firesteel.torch_api import native as torch_native
from firesteel.torch_api.native import DTYPE_CODES
from firesteel.torch_api.unsafe import handle_offset

# An image may import these although the process lacks them. Each has a slower substitute.
ALLOCATION = {torch_native.EMPTY_STRIDED, torch_native.DELETE_HANDLE, torch_native.WRAP, torch_native.DATA_POINTER}
INSPECTION = {torch_native.DATA_POINTER, torch_native.DELETE_HANDLE, torch_native.ALIAS, *torch_native.GETTERS.values()}
UNLIMITED_THREADS = 2**31 - 1
ANY = -1  # in place of a stride or a dtype
LOWEST_ON_A_GPU = 1 << 36


class BindingHead(NamedTuple):
    """What the native entry needs to know of this process."""

    handle_offset: int  # of the `at::Tensor` in a Python tensor
    tensor_type: int  # the types whose handle may be read directly; 0 if none may
    parameter_type: int
    timers: int  # the address of `timing.timers`


class SignatureHead(NamedTuple):
    """The start of a signature. A row with the run's total work follows, and then an `Expected` row for each tensor."""

    first_float: int  # among the arguments, which are integers, then floats, then tensors
    first_tensor: int
    max_words: int  # in a row
    length: int  # of the whole signature, in words


class Expected(NamedTuple):
    """The start of a tensor's row in a signature. Its strides follow. The compiler fills it with index expressions."""

    elements: Any
    span: Any  # elements, from the first to the last
    itemsize: int
    dtype: int
    rank: int


class BoundState(NamedTuple):
    """The `self` of the native entry."""

    words: bytes  # a `BindingHead`, a `RunContext`, the signature and the table
    timed: object  # is called in its place while kernels are being timed
    hold: object
    pause: object


class EncodedRun(NamedTuple):
    signature: bytes  # for the binding
    table: bytes  # for the executor


@record
class NativeCode:
    """The machine code of one program."""

    image: Image  # its kernels, the executor and the CPython entries
    runs: Mapping[str, EncodedRun]  # by the name that the host program calls each
    profile_info: bytes  # for `timing`

    def load(self) -> dict[str, object]:
        """Give the global names that the host program needs."""
        require_room(torch.get_num_threads() * THREAD_BYTES, "OpenMP's threads")
        platform = current_platform()
        library = Library(self.image, optional=platform.openmp.value | ALLOCATION | INSPECTION)
        offset = handle_offset() if all(map(platform.find_function, INSPECTION)) else 0
        types = (id(torch.Tensor), id(torch.nn.Parameter)) if offset else (0, 0)
        head = BindingHead(offset, *types, ctypes.addressof(timing.timers))
        pool = platform.thread_pool()
        is_passive = os.environ.get("OMP_WAIT_POLICY", "").lower() == "passive"
        context = abi.RunContext(
            image=library.start,
            max_threads=1 if pool is None else UNLIMITED_THREADS,
            occupancy=ctypes.addressof(occupancy.shared),
            spins=abi.BRIEF_SPINS if is_passive else abi.PATIENT_SPINS,
            thread_pool=pool or 0,
        )
        runs = {name: self._bind(name, library, head, context) for name in self.runs}
        return {**runs, "allocator": functools.partial(_allocator, library), "samplers": Samplers(library)}

    def _bind(self, name: str, library: Library, head: BindingHead, context: abi.RunContext) -> Callable[..., bool]:
        run, profile = self.runs[name], timing.RunProfile(self.profile_info, name)

        def bound(context: abi.RunContext, timed: object) -> Callable[..., bool]:
            words = array("q", [*head, *context]).tobytes() + run.signature + run.table
            return builtin(name, library, "run", *BoundState(words, timed, hold, _pause))

        def timed(*arguments: object) -> bool:
            with profile.clock(arguments) as clock:
                return bound(context._replace(clock=clock), None)(*arguments)

        return bound(context, timed)


def _pause() -> None:
    """On entering a Python function, CPython runs signal handlers and raises what other threads have sent."""


def _allocator(library: Library, dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    """Give `empty_strided(sizes, strides)` for CPU tensors of one dtype."""
    if dtype in DTYPE_CODES and handle_offset() and all(map(current_platform().find_function, ALLOCATION)):
        return builtin("empty_strided", library, "allocate", DTYPE_CODES[dtype], dtype.itemsize)
    return functools.partial(torch.empty_strided, dtype=dtype, device="cpu")


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether a tensor's elements exist: not if its storage was released or shrunk, or it is autograd's lazy zeros."""
    return tensor.is_meta or not tensor.numel() or _covers(tensor, span(tensor.shape, tensor.stride()))


def have_memory(tensors: Sequence[torch.Tensor]) -> bool:
    """Guard a GPU's tensors, which no binding of ours validates. Without memory, an address is only an offset."""
    return min(map(torch.Tensor.data_ptr, tensors)) >= LOWEST_ON_A_GPU or all(map(has_memory, tensors))


def _covers(tensor: torch.Tensor, elements: int) -> bool:
    start = tensor.storage_offset() * tensor.itemsize
    return start + elements * tensor.itemsize <= tensor.untyped_storage().nbytes() and tensor.data_ptr() > start


def hold(tensor: torch.Tensor, row: bytes) -> tuple[int, torch.Tensor]:
    """The slow path: give the first element's address, and an alias that keeps it alive. Raise if it has changed."""
    words = array("q", row)
    alias = tensor.data
    if not words:  # it is the host's own
        return alias.data_ptr(), alias
    expected, strides = Expected(*words[: len(Expected._fields)]), words[len(Expected._fields) :]
    is_alike = alias.is_cpu and alias.numel() == expected.elements
    if is_alike and not expected.elements:
        return 0, alias
    is_alike &= expected.dtype in (ANY, DTYPE_CODES.get(alias.dtype)) and expected.rank == alias.dim()
    if not is_alike or any(wanted not in (ANY, actual) for wanted, actual in zip(strides, alias.stride())):
        raise RuntimeError(f"a tensor has become {alias.dtype} {tuple(alias.shape)} while compiled code was using it")
    if not _covers(alias, expected.span):
        raise RuntimeError(f"a tensor of shape {tuple(alias.shape)} has no memory: its storage may have been released")
    return alias.data_ptr(), alias
