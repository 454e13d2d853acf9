"""Sizes and strides, compared without adding guards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.torch_api.symbolic import statically_known_true


def equal(a: Any, b: Any) -> bool:
    """Whether two sizes are sure to be equal."""
    if type(a) is int and type(b) is int:
        return a == b
    if isinstance(a, torch.SymInt) and isinstance(b, torch.SymInt) and a.node.expr == b.node.expr:
        return True
    return bool(statically_known_true(a == b))


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def same_type(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.device == b.device and same_sizes(a.shape, b.shape)


def same_strides(a: Tensor, b: Tensor) -> bool:
    """Whether tensors of one shape lie alike in memory. The stride of a dimension of size one has no say."""
    return all(equal(x, y) or equal(size, 1) for size, x, y in zip(a.shape, a.stride(), b.stride()))


def contiguous_strides(sizes: Sequence[Any], order: Sequence[int] | None = None) -> list[Any]:
    """The strides of a dense tensor whose dimensions lie in `order`, outermost first."""
    strides, step = [1] * len(sizes), 1
    for axis in reversed(range(len(sizes)) if order is None else order):
        strides[axis] = step
        step = step * torch.sym_max(sizes[axis], 1)
    return strides


def dense_order(tensor: Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, or None if there may be gaps or overlaps."""
    sizes, strides = tensor.shape, tensor.stride()
    left = [axis for axis in reversed(range(len(sizes))) if not equal(sizes[axis], 1)]
    places, order, step = left[:], list(range(len(sizes))), 1
    for place in places:
        axis = next((axis for axis in left if equal(strides[axis], step)), None)
        if axis is None:
            return None
        left.remove(axis)
        order[place], step = axis, step * torch.sym_max(sizes[axis], 1)
    return order


def is_contiguous(tensor: Tensor) -> bool:
    return dense_order(tensor) == list(range(tensor.ndim))


def repeats_elements(tensor: Tensor) -> bool:
    """Whether two positions may name one element, as after `expand` or `unfold`."""
    if dense_order(tensor) is not None:
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape), key=lambda pair: estimate(pair[0])):
        if not statically_known_true(size <= 1):
            if estimate(stride) <= estimate(reach):
                return True
            reach = reach + stride * (size - 1)
    return False


def same_elements(a: Tensor, b: Tensor) -> bool:
    """Whether two views of one storage name the same element at each position."""
    return same_type(a, b) and same_strides(a, b) and equal(a.storage_offset(), b.storage_offset())


def disjoint(a: Tensor, b: Tensor) -> bool:
    """Whether two views of one storage are sure to share no element."""
    if a.itemsize != b.itemsize:
        return False
    if _apart(_extent(a), _extent(b)):
        return True
    # Columns of one matrix interleave, but lie apart within each row.
    for period in {stride for stride in a.stride() if type(stride) is int and stride > 1}:
        first, second = _extent(a, period), _extent(b, period)
        if statically_known_true(first[1] < period) and statically_known_true(second[1] < period):
            if _apart(first, second):
                return True
    return False


def _extent(tensor: Tensor, period: int | None = None) -> tuple[Any, Any]:
    """The first and last address, counted from the last multiple of `period`."""
    first = last = tensor.storage_offset() % period if period else tensor.storage_offset()
    for size, stride in zip(tensor.shape, tensor.stride()):
        if not (period and equal(stride % period, 0)):
            last = last + (size - 1) * stride
    return first, last


def _apart(a: tuple[Any, Any], b: tuple[Any, Any]) -> bool:
    return bool(statically_known_true(a[1] < b[0]) or statically_known_true(b[1] < a[0]))


def estimate(size: Any) -> int:
    """The size in the call being compiled, or a guess at one that depends on data."""
    if type(size) is int:
        return size
    hint = size.node.hint
    if hint is None:
        expression = size.node.expr
        hint = expression.xreplace(dict.fromkeys(expression.free_symbols, 64))
    return int(hint)


def estimated_bytes(tensor: Tensor) -> int:
    total = tensor.itemsize
    for size in tensor.shape:
        total *= estimate(size)
    return int(total)
