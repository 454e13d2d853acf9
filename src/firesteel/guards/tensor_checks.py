"""What guards on tensors and on torch's thread-local state call."""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
import zlib
from collections.abc import Sequence

import torch

from firesteel.torch_api.tracing import (
    default_device_mode,
    dispatch_mode_count,
    forward_ad,
    function_mode_count,
    jit_is_tracing,
    transforms_active,
)
from firesteel.torch_api.unsafe import address_of, metadata_views


def interceptor() -> str | torch.device | None:
    """What else sees each operator on this thread: a description, the default device if that is all, or None."""
    if dispatch_mode_count():
        return "a TorchDispatchMode"
    if transforms_active():
        return "a torch.func transform"
    if jit_is_tracing():
        return "torch.jit.trace"
    if forward_ad._current_level >= 0:
        return "forward-mode autograd"
    if function_mode_count():
        return default_device_mode() or "a TorchFunctionMode"
    return None


# For some tests and the tensors that passed them: views of the tensors' metadata, its bytes, and `requires_grad`.
_passed: dict[tuple[str, tuple[int, ...]], tuple[list[memoryview], bytes, list[bool]]] = {}
_MOST_PASSED = 256
_requires_grad = operator.attrgetter("requires_grad")


def passed_before(tests: str, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether tensors at these very addresses, with the same bytes for metadata, have passed the tests so named.

    The views are read only once the addresses have proved to be those of live tensors, so no tensor is kept alive.
    """
    entry = _passed.get((tests, tuple(map(address_of, tensors))))
    if entry is None:
        return False
    return b"".join(entry[0]) == entry[1] and list(map(_requires_grad, tensors)) == entry[2]


def note_passed(tests: str, tensors: Sequence[torch.Tensor]) -> bool:
    if (views := metadata_views(tensors)) is not None:
        if len(_passed) >= _MOST_PASSED:
            _passed.clear()
        _passed[tests, tuple(map(address_of, tensors))] = views, b"".join(views), list(map(_requires_grad, tensors))
    return True


def are_disjoint(tensors: Sequence[torch.Tensor], lengths: Sequence[int], written: int) -> bool:
    """Whether each of the first `written` tensors shares no memory with any other. Each spans `lengths` bytes."""
    starts = list(map(torch.Tensor.data_ptr, tensors))
    end = written_end = 0
    for position in sorted(range(len(starts)), key=starts.__getitem__):
        start = starts[position]
        stop = start + lengths[position]
        if position < written:
            if start < end:
                return False
            written_end = stop
        elif start < written_end:
            return False
        if stop > end:
            end = stop
    return True


SAMPLED_BYTES = 32


def sample_of(weight: torch.Tensor) -> bytes:
    """Its first bytes. They lie in one page, so they can be read while any tensor starts at its address."""
    weight = weight.data  # which holds the memory, should another thread replace it
    if not (weight.is_cpu and weight.numel() and weight.untyped_storage().nbytes()):
        return b""
    own = weight.nbytes if weight.is_contiguous() else weight.itemsize
    return ctypes.string_at(weight.data_ptr(), min(own, SAMPLED_BYTES, 4096 - weight.data_ptr() % 4096))


def are_as_frozen(
    weights: Sequence[torch.Tensor], addresses: tuple[int, ...], lengths: tuple[int, ...], checksum: int
) -> bool:
    """Batch norms, fused optimizers and `.data` write without counting a version, but seldom spare the first bytes."""
    # One call looks and reads, so that no other thread can free a weight in between.
    are_there = map(operator.eq, map(torch.Tensor.data_ptr, weights), addresses)
    samples = list(map(bytes, itertools.compress(_windows(addresses, lengths), are_there)))
    return len(samples) == len(addresses) and zlib.crc32(b"".join(samples)) == checksum


@functools.lru_cache(maxsize=256)
def _windows(addresses: tuple[int, ...], lengths: tuple[int, ...]) -> list[memoryview]:
    return [memoryview((ctypes.c_char * length).from_address(at)) for at, length in zip(addresses, lengths)]


def next_count(counter: torch.Tensor) -> float:
    """What `counter.item()` will give after `counter += 1`."""
    count: float = counter.item()
    if counter.dtype is torch.float32 and 0 <= count < 2**24 and count.is_integer():
        return count + 1
    return float((counter + 1).item())
