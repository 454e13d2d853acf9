"""Estimates how many bytes of memory traffic the graph saves on one NumPy call, for `capture/gain.py`.

Every compile imports this, so it must not import NumPy.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.support.trees import leaves
from firesteel.torch_api.symbolic import hint_of

# NumPy runs these at the speed of memory, unless they broadcast or reduce along an axis. Only fusion can gain on them.
_STREAMING = frozenset(
    """add subtract multiply divide negative absolute square sqrt exp log maximum minimum equal not_equal less
    less_equal greater greater_equal bitwise_and bitwise_or invert logical_and logical_or logical_not isnan isfinite
    sum mean max min any all cumsum astype copy flatten array asarray ascontiguousarray zeros ones empty full zeros_like
    ones_like empty_like full_like""".split()
)
_MOVING = frozenset("concatenate stack vstack hstack append ndarray.__setitem__ ndarray.fill copyto".split())
SLOWER = 4  # NumPy's other functions, against streaming their operands
# In passes over an array:
CHECKED = 1.25  # a kernel's read of an input or write of a result, with the checks for floating-point errors
STAGED = 2  # an update of an input, which is computed and checked in full before it is written
COMPACTED = 5  # what a result whose size depends on data loses against NumPy


class _Read(set[RecordedOp]):
    """The inputs, and the views of them, that earlier calls have paid for."""


def size_of(tensor: Tensor) -> int | None:
    """Return the bytes that a tensor has in this call, or None if that depends on data."""
    count = hint_of(tensor.numel())
    return None if count is None else int(count) * tensor.itemsize


def saved_by(tracer: TorchTracer, name: str, op: RecordedOp, *, gives_views: bool) -> float:
    """That is NumPy's traffic, less that of the inputs which the graph reads or writes for this call."""
    operands = [each for each in dict.fromkeys(op.operands()) if isinstance(each.example, Tensor)]
    results = list(leaves(op.example, Tensor))
    known = [size for each in operands if (size := size_of(each.example)) is not None]
    if gives_views:
        return 0
    if len(known) < len(operands):
        return 0 if name in _STREAMING | _MOVING else math.inf
    if None in map(size_of, results):
        return -COMPACTED * max(known, default=0)
    if name in ("ndarray.__getitem__", "ndarray.__setitem__") and not _is_masked(operands):
        operands = operands[1:]  # of the array, only the chosen elements are touched
    tensors = [*(each.example for each in operands), *results]
    counts = {(size_of(each) or 0) // each.itemsize for each in tensors} - {1}
    is_dot = name in ("matmul", "dot", "inner", "vdot") and not results[0].dim()
    is_streaming = is_dot or name in _MOVING or (name in _STREAMING and len(counts) <= 1)
    traffic: float = sum(size_of(each) or 0 for each in tensors) * (1 if is_streaming else SLOWER)

    read = tracer.scratch(_Read)
    unread = {each for each in operands if tracer.graph.inputs.aliased_by(each.example)} - read
    read |= unread
    traffic -= CHECKED * sum(size_of(each.example) or 0 for each in unread)
    return traffic - (staging(tracer, operands[0].example) if operands and not results else 0)


def staging(tracer: TorchTracer, target: Tensor) -> float:
    return STAGED * (size_of(target) or 0) if tracer.graph.inputs.aliased_by(target) else 0


def _is_masked(operands: list[RecordedOp]) -> bool:
    return any(each.example.dtype is torch.bool for each in operands[1:])
