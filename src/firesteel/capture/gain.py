"""Estimates what a segment saves against eager PyTorch. The unit is a small operator's time, a few microseconds."""

import math
from collections.abc import Sequence

from torch import Tensor

from firesteel.capture.interpreter.values import Symbolic
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.support.trees import leaves

SMALL = 4096  # elements. Up to here an operator's time is that of calling it
STEPS_AN_OPERATOR = 100  # bytecode instructions
WITH_HISTORY = 3  # an operator, its autograd node and its backward pass
SEGMENT = 5  # guards, the native call and the exit
NODE = 14  # an autograd node of ours, which is Python


def estimate_gain(ops: Sequence[RecordedOp], outputs: Sequence[Symbolic], steps: int) -> float:
    """The gain is infinite unless all the tensors are known to be small."""
    saved = steps / STEPS_AN_OPERATOR
    for op in ops:
        results = list(leaves(op.example, Tensor))
        operands = [tensor for each in op.operands() for tensor in leaves(each.example, Tensor)]
        if _repeats(op) or not all(map(_is_small, (*results, *operands))):
            return math.inf
        saved += WITH_HISTORY if any(each.requires_grad for each in results) else bool(results)
    nodes = sum(getattr(each.node.example, "requires_grad", False) for each in outputs)
    return saved - SEGMENT - NODE * nodes


def _is_small(tensor: Tensor) -> bool:
    return tensor.is_cpu and all(type(size) is int for size in tensor.shape) and tensor.numel() <= SMALL


def _repeats(op: RecordedOp) -> bool:
    """Tell whether an operator stands for many, as a region does with its body."""
    return any(map(callable, (*op.args, *op.kwargs.values())))
