"""The functions that generated guards call, and SCOPE: the names that every segment may use beside the builtins."""

import functools
import itertools
import math
import operator
import struct
import threading
import types
import zlib
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from firesteel.support.interrupts import synchronous, unless_interrupted
from firesteel.support.markers import Marker
from firesteel.torch_api import unsafe
from firesteel.torch_api.functorch import in_users_dual_level
from firesteel.torch_api.overrides import set_aside
from firesteel.torch_api.tracing import (
    attention_order,
    default_device_mode,
    dispatch_mode_count,
    function_mode_count,
    jit_is_tracing,
    transforms_active,
)

NULL = Marker.NULL
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
SAMPLED_BYTES = 32  # of a frozen weight
SMALLEST_PAGE = 4096
(_DENORMAL,) = struct.unpack("<d", (1).to_bytes(8, "little"))

# The addresses of dicts that have an entry only for the time being. A snapshot of them would soon be stale.
transient_dicts: set[int] = set()

# Python objects


def same_value(left: Any, right: Any) -> bool:
    """Compare two values of one type, so that 0.0 and -0.0 differ and a NaN equals itself."""
    if isinstance(left, (float, complex)):
        return struct.pack("<2d", left.real, left.imag) == struct.pack("<2d", right.real, right.imag)
    return repr(left) == repr(right) and bool(left == right or left != left)


def _descriptor(obj: object, name: str) -> Any:
    """Find the slot or C-level attribute itself, even where a subclass covers it with something else."""
    for base in type(obj).__mro__:
        found = vars(base).get(name)
        if type(found) in (types.MemberDescriptorType, types.GetSetDescriptorType):
            return found
    return None


def read_field(obj: object, name: str) -> Any:
    """Read a slot or a C-level attribute without running any of the user's code. Return NULL if it is empty."""
    if name == "__dict__" and issubclass(type(obj), threading.local):  # each thread has its own
        return threading.local.__getattribute__(obj, name)  # type: ignore[arg-type]
    descriptor = _descriptor(obj, name)
    try:
        return getattr(obj, name) if descriptor is None else descriptor.__get__(obj, type(obj))
    except synchronous(AttributeError, ValueError):  # an empty cell raises the latter
        return NULL


def write_field(obj: object, name: str, value: object) -> None:
    if value is not NULL:
        _descriptor(obj, name).__set__(obj, value)
    elif read_field(obj, name) is not NULL:
        _descriptor(obj, name).__delete__(obj)


def copy_rows(stack: torch.Tensor, last: torch.Tensor | None) -> list[torch.Tensor]:
    """Return the items that a rolled loop has added to a list. The program may hold the last one already."""
    return [*map(torch.clone, stack)] if last is None else [*map(torch.clone, stack[:-1]), last]


# torch's state


TRANSFORM = "a torch.func transform"


def interceptor() -> str | tuple[torch.device | None, int] | None:
    """Return what else sees each operator on this thread, or None.

    That is a description, or else the default device and how many modes are set aside. Each compiled call asks, so
    the usual answer takes no call of Python.
    """
    if dispatch_mode_count():
        return "a TorchDispatchMode"
    if jit_is_tracing():
        return "torch.jit.trace"
    if forward_ad._current_level >= 0 and in_users_dual_level():
        return "forward-mode autograd"
    if transforms_active() or set_aside.has_transforms:
        return "a TorchFunctionMode" if function_mode_count() or set_aside.modes else TRANSFORM
    if function_mode_count():
        return (device, len(set_aside.modes)) if (device := default_device_mode()) else "a TorchFunctionMode"
    return (None, len(set_aside.modes)) if set_aside.modes else None


def flushes_denormals() -> bool:
    """`torch.set_flush_denormal` sets a register of the calling thread, which Python's own floats obey too."""
    return not _DENORMAL


def fills_empty_tensors() -> bool:
    return bool(torch.utils.deterministic.fill_uninitialized_memory)  # type: ignore[attr-defined]


def einsum_strategy() -> str | None:
    return str(torch.backends.opt_einsum.strategy) if torch.backends.opt_einsum.enabled else None


def attention_priorities() -> tuple[int, ...]:
    return tuple(attention_order())


# Tensors


class TensorPattern(bytearray):
    """The tensors whose metadata pass `test`, with an inline cache for the native loop.

    Its bytes are words: the two classes of plain tensors, the offset of their `TensorImpl`, a count, and that many
    `unsafe.metadata_fields` of the first tensor that passed. A tensor that has the same fields passes without a test.
    """

    def __init__(self, test: Callable[[Any], bool]) -> None:
        super().__init__(4 * unsafe.WORD)  # no object's class lies at address 0
        self._test = test
        self._is_filled = False

    @classmethod
    def like(cls, peer: torch.Tensor) -> "TensorPattern":
        wanted = _metadata(peer)
        return cls(lambda tensor: _metadata(tensor) == wanted)

    def __contains__(self, tensor: Any) -> bool:
        if self._is_filled or type(tensor) not in PLAIN_TENSORS:
            return self._test(tensor)
        fields = unsafe.metadata_fields(tensor)
        if not self._test(tensor):
            return False
        if fields and fields == unsafe.metadata_fields(tensor):  # no other thread has changed it under the test
            header = (*map(id, PLAIN_TENSORS), unsafe.handle_offset(), len(fields))
            self[:] = array("Q", itertools.chain(header, *fields)).tobytes()
            self._is_filled = True
        return True


def _metadata(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.layout, tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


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


def sample_of(weight: torch.Tensor) -> bytes:
    """Return a weight's first bytes. They lie in one page, so they can be read while any tensor starts there."""
    weight = weight.data  # which holds the memory, should another thread replace it
    if not (weight.is_cpu and weight.numel() and weight.untyped_storage().nbytes()):
        return b""
    own = weight.nbytes if weight.is_contiguous() else weight.itemsize
    return unsafe.read_data(weight, min(own, SAMPLED_BYTES, SMALLEST_PAGE - weight.data_ptr() % SMALLEST_PAGE))


class Samples(NamedTuple):
    """Where frozen weights lie in this process, and what their first bytes are."""

    addresses: tuple[int, ...]
    lengths: tuple[int, ...]
    checksum: int
    owners: frozenset[int] = frozenset()  # the ids of the objects that other guards pin for them

    @classmethod
    def of(cls, weights: Sequence[torch.Tensor]) -> "Samples":
        samples = list(map(sample_of, weights))
        return cls(tuple(map(torch.Tensor.data_ptr, weights)), tuple(map(len, samples)), zlib.crc32(b"".join(samples)))


def are_as_frozen(weights: Sequence[torch.Tensor], known: Samples | list[torch.Tensor]) -> bool:
    """Whether the weights lie where they did, and their samples have the same checksum.

    Batch norms, fused optimizers and `.data` write without counting a version, but seldom spare the first bytes.
    A segment from the disk cache has no samples yet, but a list, in which it is given its weights.
    """
    if isinstance(known, list):
        known[:] = weights
        return True
    addresses, lengths, checksum, _ = known
    # One call looks and reads, so that no other thread can free a weight in between.
    are_there = map(operator.eq, map(torch.Tensor.data_ptr, weights), addresses)
    samples = list(map(bytes, itertools.compress(_windows(addresses, lengths), are_there)))
    return len(samples) == len(addresses) and zlib.crc32(b"".join(samples)) == checksum


@functools.lru_cache(maxsize=256)
def _windows(addresses: tuple[int, ...], lengths: tuple[int, ...]) -> list[memoryview]:
    return list(map(unsafe.window, addresses, lengths))


def next_count(counter: torch.Tensor) -> float:
    """Return what `counter.item()` will give after `counter += 1`."""
    count: float = counter.item()
    if counter.dtype is torch.float32 and 0 <= count < 2**24 and count.is_integer():
        return count + 1
    return float((counter + 1).item())


_IN_SCOPE = (
    torch, math, operator, same_value, read_field, write_field, copy_rows, TensorPattern, synchronous,
    unless_interrupted,
)  # fmt: skip
SCOPE: dict[str, object] = {**Marker.__members__, **{each.__name__: each for each in _IN_SCOPE}}
