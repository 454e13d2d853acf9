"""Comparisons of sizes and strides that add no guards. A true answer holds for all values of the symbols."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from firesteel.torch_api.symbolic import expression, hint_of, statically_known_true

Size: TypeAlias = Any  # an int or a SymInt, whose annotations allow no mixed arithmetic
_UNBACKED_HINT = 64  # stands for a size that depends on data, in estimates


def equal(a: Size, b: Size) -> bool:
    if type(a) is int and type(b) is int:
        return a == b
    if isinstance(a, torch.SymInt) and isinstance(b, torch.SymInt) and expression(a) == expression(b):
        return True
    return statically_known_true(a == b)


def same_sizes(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def same_type(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.device == b.device and same_sizes(a.shape, b.shape)


def same_strides(a: Tensor, b: Tensor) -> bool:
    """Compare the strides of two tensors of one shape, ignoring axes of size 1, and their lazy flags."""
    are_alike = all(equal(x, y) or equal(size, 1) for size, x, y in zip(a.shape, a.stride(), b.stride()))
    return are_alike and (a.is_conj(), a.is_neg()) == (b.is_conj(), b.is_neg())


def is_lazy(tensor: Tensor) -> bool:
    """Tell whether its elements are the conjugates or the negatives of what its memory holds."""
    return tensor.is_conj() or tensor.is_neg()


def same_elements(a: Tensor, b: Tensor) -> bool:
    """Tell whether two views of one storage address the same element at each position."""
    return same_type(a, b) and same_strides(a, b) and equal(a.storage_offset(), b.storage_offset())


def contiguous_strides(sizes: Sequence[Size], order: Sequence[int] | None = None) -> list[Size]:
    """Return the strides of a dense tensor whose axes lie in `order`, outermost first."""
    strides = [1] * len(sizes)
    step = 1
    for axis in reversed(range(len(sizes)) if order is None else order):
        strides[axis] = step
        step = step * torch.sym_max(sizes[axis], 1)
    return strides


def dense_order(tensor: Tensor) -> list[int] | None:
    """Return the axes from outermost to innermost, or None if there may be gaps or overlaps."""
    sizes, strides = tensor.shape, tensor.stride()
    remaining = [axis for axis in reversed(range(len(sizes))) if not equal(sizes[axis], 1)]
    order = list(range(len(sizes)))  # axes of size 1 stay where they are
    step = 1
    for position in list(remaining):
        axis = next((axis for axis in remaining if equal(strides[axis], step)), None)
        if axis is None:
            return None
        remaining.remove(axis)
        order[position] = axis
        step = step * torch.sym_max(sizes[axis], 1)
    return order


def is_dense(tensor: Tensor) -> bool:
    return dense_order(tensor) is not None


def is_contiguous(tensor: Tensor) -> bool:
    return dense_order(tensor) == list(range(tensor.ndim))


def may_self_overlap(tensor: Tensor) -> bool:
    """Tell whether two positions may address one element, as after `expand` or `unfold`."""
    if is_dense(tensor):
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape), key=lambda pair: size_hint(pair[0])):
        if not statically_known_true(size <= 1):
            if size_hint(stride) <= size_hint(reach):
                return True
            reach = reach + stride * (size - 1)
    return False


def disjoint(a: Tensor, b: Tensor) -> bool:
    """Tell whether two views of one storage are sure to share no element."""
    if a.itemsize != b.itemsize:
        return False
    # Columns of one matrix interleave, but lie apart within each row: modulo its stride.
    for period in (None, *{stride for stride in a.stride() if type(stride) is int and stride > 1}):
        (a_first, a_last), (b_first, b_last) = _bounds(a, period), _bounds(b, period)
        if period is None or (statically_known_true(a_last < period) and statically_known_true(b_last < period)):
            if statically_known_true(a_last < b_first) or statically_known_true(b_last < a_first):
                return True
    return False


def _bounds(tensor: Tensor, period: int | None) -> tuple[Size, Size]:
    """Return the offsets of the first and last elements, modulo `period`."""
    first = last = tensor.storage_offset() % period if period else tensor.storage_offset()
    for size, stride in zip(tensor.shape, tensor.stride()):
        if not (period and equal(stride % period, 0)):
            last = last + (size - 1) * stride
    return first, last


def size_hint(size: Size) -> int:
    """Return the size in the call being compiled, or a guess at one that depends on data."""
    if type(size) is int:
        return size
    if (hint := hint_of(size)) is None:
        formula = expression(size)
        hint = formula.xreplace(dict.fromkeys(formula.free_symbols, _UNBACKED_HINT))
    return int(hint)


def estimated_bytes(tensor: Tensor) -> int:
    return tensor.itemsize * math.prod(map(size_hint, tensor.shape))
