"""Estimates what a segment saves against eager PyTorch. The unit is a small operator's time, a few microseconds."""

import math
import operator
from collections.abc import Sequence

from torch import Tensor

from firesteel.capture.interpreter.values import Symbolic
from firesteel.capture.tensors.arrays.traffic import CHECKED, size_of
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.support.trees import leaves

SMALL = 4096  # elements. Up to here an operator's time is that of calling it
STEPS_AN_OPERATOR = 100  # bytecode instructions
WITH_HISTORY = 3  # an operator, its autograd node and its backward pass
SEGMENT = 5  # guards, the native call and the exit
NODE = 14  # an autograd node of ours, which is Python
NUMPY_CALL = 0.25  # on tiny arrays
BYTES = 32_000  # that one core streams in the unit of time


def estimate_gain(ops: Sequence[RecordedOp], outputs: Sequence[Symbolic], steps: int) -> float:
    """The gain is infinite unless all the tensors are known to be small, or the graph is of NumPy calls."""
    saved = steps / STEPS_AN_OPERATOR
    if is_numpy(ops):
        return saved + _gain_over_numpy(ops, outputs) - SEGMENT
    for op in ops:
        results = list(leaves(op.example, Tensor))
        operands = [tensor for each in op.operands() for tensor in leaves(each.example, Tensor)]
        if _repeats(op) or not all(map(_is_small, (*results, *operands))):
            return math.inf
        saved += WITH_HISTORY if any(each.requires_grad for each in results) else bool(results)
    nodes = sum(getattr(each.node.example, "requires_grad", False) for each in outputs)
    return saved - SEGMENT - NODE * nodes


def is_numpy(ops: Sequence[RecordedOp]) -> bool:
    """Tell whether NumPy calls do all of a graph's work."""
    working = [op for op in ops if op.saved_bytes is not None or not _is_bookkeeping(op)]
    return bool(working) and all(op.saved_bytes is not None for op in working)


def _is_bookkeeping(op: RecordedOp) -> bool:
    is_item = op.target is operator.getitem and type(op.args[0]) is RecordedOp and op.args[0].saved_bytes is not None
    return is_item or op.target is None or next(leaves(op.example, Tensor), None) is None


def _gain_over_numpy(ops: Sequence[RecordedOp], outputs: Sequence[Symbolic]) -> float:
    """Where sizes vary, a graph that saves any traffic gains at some size."""
    calls = [op.saved_bytes for op in ops if op.saved_bytes is not None]
    results = leaves([each.node.example for each in outputs], Tensor)
    saved = sum(calls) - CHECKED * sum(size_of(each) or 0 for each in results)
    examples = (each.example for op in ops for each in (op, *op.operands()))
    if saved > 0 and any(type(each.numel()) is not int for each in leaves(list(examples), Tensor)):
        return math.inf
    return len(calls) * NUMPY_CALL + saved / BYTES


def _is_small(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu" and all(type(size) is int for size in tensor.shape) and tensor.numel() <= SMALL


def _repeats(op: RecordedOp) -> bool:
    """Tell whether an operator stands for many, as a region does with its body."""
    return any(map(callable, (*op.args, *op.kwargs.values())))
