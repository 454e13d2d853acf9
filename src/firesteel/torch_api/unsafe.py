"""Where torch keeps a tensor's sizes, strides, dtype, device and flags, its version and the address of its data.

Each place is found by looking at tensors of known metadata. If one is not as expected, or the release has not been
tested, it is not used.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from firesteel.support.tested import Shortcut, is_tested
from firesteel.torch_api.native import handle_offset

address_of = operator.attrgetter("_cdata")
_INLINE_RANK = 5  # more sizes than this are kept elsewhere
_STORAGE = 72  # the bytes of a StorageImpl before its Python object
_SEARCHED = 184  # a TensorImpl has 176 or 184 bytes, and its block of the heap no fewer than 184


def metadata_views(tensors: Sequence[torch.Tensor]) -> list[memoryview] | None:
    """Bytes that change if any of these does. A view may be read only while a tensor lives at its address."""
    span = _span()
    if span is None or any(tensor.dim() > _INLINE_RANK for tensor in tensors):
        return None
    offset, stretch = span[0], ctypes.c_char * span[1]
    return [memoryview(stretch.from_address(address_of(tensor) + offset)) for tensor in tensors]


@functools.cache
def _span() -> tuple[int, int] | None:
    if not is_tested(Shortcut.TENSOR_LAYOUT):
        return None
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        probe = torch.empty_strided((2, 1, 3, 1, 1), (5, 7, 1, 11, 13), dtype=torch.float64, device="cpu")
    layout = ctypes.string_at(address_of(probe), _SEARCHED)
    geometry = struct.pack("11q", probe.dim(), *probe.shape, *probe.stride())
    keys = struct.pack("Q", torch._C._dispatch_keys(probe).raw_repr())  # these tell the layout and the lazy bits
    start = layout.find(geometry)
    end = layout.find(keys, start + len(geometry))
    # Between them lie the storage offset, the count of elements, the dtype (7) and the device (0, with no index).
    between = struct.pack("qqHbb", 0, probe.numel(), 7, 0, -1)
    if not 0 < start < end or not layout.startswith(between, start + len(geometry)):
        return None
    return start, end + len(keys) - start


class _Offsets(NamedTuple):
    """Of a pointer in a `TensorImpl`, and then of fields in what it points to."""

    data: tuple[int, int]
    version: tuple[int, int]
    requires_grad: tuple[int, int, int, int]  # the table of methods, the flag and the `grad_fn`


def word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def words_behind(tensor: torch.Tensor, what: str) -> list[int] | None:
    """The addresses of words that stay the same only if `what` does: "metadata", or a field of `_Offsets`.

    A word may be read as long as the tensor lives and those before it are unchanged.
    """
    span, offsets, impl = _span(), _offsets(), address_of(tensor)
    if span is None or offsets is None or tensor.dim() > _INLINE_RANK:
        return None
    handle = id(tensor) + handle_offset()
    if what == "metadata":
        return [handle, *range(impl + span[0], impl + sum(span), 8)]
    (pointer, *fields), words = getattr(offsets, what), [handle]
    for each in [impl, address_of(tensor._base)] if what == "requires_grad" and tensor._is_view() else [impl]:
        target = word_at(each + pointer)
        words += [each + pointer, *[target + field for field in fields if target]]
    return words


def storage_state(tensor: torch.Tensor) -> memoryview | None:
    """Bytes that differ while anything else refers to its storage, even weakly, or once that has been altered.

    They are the counts of references, the data, its owner, its size and its flags. Read them only while `tensor` lives.
    """
    if (offsets := _offsets()) is None:
        return None
    return memoryview((ctypes.c_char * _STORAGE).from_address(word_at(address_of(tensor) + offsets.data[0]))).cast("B")


@functools.cache
def _offsets() -> _Offsets | None:
    """Reads nothing but objects that it knows to be there, so the offsets of pointers are given, and checked."""
    if not is_tested(Shortcut.TENSOR_LAYOUT):
        return None
    storage, meta, counter = 16, 24, 40
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
        probe, source = (torch.zeros(3, dtype=torch.float32, device="cpu") for _ in range(2))
        pointer = lambda offset: word_at(address_of(probe) + offset)
        if not handle_offset() or pointer(storage) != probe.untyped_storage()._cdata or pointer(meta):
            return None
        if pointer(meta + 8) or not pointer(counter):
            return None
        data = [at for at in range(0, 48, 8) if word_at(pointer(storage) + at) == probe.data_ptr()]
        version = _changed(pointer(counter), 24, lambda: torch._C._increment_version([probe]))
        if not probe.requires_grad_().requires_grad or not pointer(meta):
            return None
        flag = _changed(pointer(meta), _SEARCHED, lambda: probe.requires_grad_(False))
        with torch.enable_grad():
            grad_fn = _changed(pointer(meta), _SEARCHED, lambda: probe.add_(source.requires_grad_()))
    if not (data and grad_fn and len(version) == len(flag) == 1):
        return None
    return _Offsets((storage, data[0]), (counter, version[0]), (meta, 0, flag[0], grad_fn[0]))


def _changed(start: int, size: int, action: Callable[[], object]) -> list[int]:
    before = {offset: word_at(start + offset) for offset in range(0, size, 8)}
    action()
    return [offset for offset, word in before.items() if word_at(start + offset) != word]
