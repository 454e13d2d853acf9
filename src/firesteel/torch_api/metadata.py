"""Where torch keeps a tensor's sizes, strides, dtype, device and flags: one stretch of its `TensorImpl`.

The stretch is found by looking at tensors of known metadata. If it is not as expected, it is not used.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
from collections.abc import Sequence

import torch

address_of = operator.attrgetter("_cdata")
_INLINE_RANK = 5  # more sizes than this are kept elsewhere
_SEARCHED = 176  # no more than the size of a TensorImpl


def metadata_views(tensors: Sequence[torch.Tensor]) -> list[memoryview] | None:
    """Bytes that change if any of these does. A view may be read only while a tensor lives at its address."""
    span = _span()
    if span is None or any(tensor.dim() > _INLINE_RANK for tensor in tensors):
        return None
    offset, stretch = span[0], ctypes.c_char * span[1]
    return [memoryview(stretch.from_address(address_of(tensor) + offset)) for tensor in tensors]


@functools.cache
def _span() -> tuple[int, int] | None:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        probe = torch.empty_strided((2, 1, 3, 1, 1), (5, 7, 1, 11, 13), dtype=torch.float64, device="cpu")
    layout = ctypes.string_at(address_of(probe), _SEARCHED)
    geometry = struct.pack("11q", probe.dim(), *probe.shape, *probe.stride())
    keys = struct.pack("Q", torch._C._dispatch_keys(probe).raw_repr())  # these tell the layout and the lazy bits
    start, end = layout.find(geometry), layout.rfind(keys)
    # Between them lie the storage offset, the count of elements, the dtype (7) and the device (0, with no index).
    between = struct.pack("qqHbb", 0, probe.numel(), 7, 0, -1)
    if not 0 < start < end or not layout.startswith(between, start + len(geometry)):
        return None
    return start, end + len(keys) - start
