"""Finds the ops that make a mask which all layers read.

A shared body gets a copy of them, so that attention's rewrites can still see that the mask is causal, or hides
nothing. `graph/optimize/call_hoisting.py` takes what is then left of the copy out of the body again.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch

from firesteel.capture.tensors.recording.op_recorder import OpRecorder
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, scalars_in

MOST_OPS = 64
_PURE = frozenset(
    """arange ones zeros full tensor new_ones new_zeros ones_like zeros_like full_like getitem view reshape expand
    unsqueeze squeeze contiguous clone to bool float long type_as eq ne lt le gt ge and or invert logical_and logical_or
    logical_not add sub rsub mul neg where masked_fill tril triu""".split()
)
_WRITES_UNCOUNTED = re.compile("_foreach|_fused|batch_norm|instance_norm")  # these may bump no version


class Masks:
    """`candidates` are the ops that may be copied, out of all `ops`."""

    def __init__(self, graph: OpRecorder, candidates: Iterable[RecordedOp], ops: Iterable[RecordedOp]) -> None:
        self.graph, self._candidates = graph, set(candidates)
        self._aliases = graph.inputs.cache.aliases
        writers = [op for op in ops if _WRITES_UNCOUNTED.search(getattr(op.target, "__name__", ""))]
        fakes = [each.example for op in writers for each in op.operands() if isinstance(each.example, torch.Tensor)]
        self._written = set(map(self._aliases, fakes))

    def makers_of(self, mask: RecordedOp) -> list[RecordedOp]:
        """Return the ops that make a tensor, operands first, or none if it is no mask."""
        found: dict[RecordedOp, None] = {}

        def visit(op: RecordedOp, depth: int) -> None:
            if op not in found and depth < MOST_OPS and self._can_run_again(op):
                for operand in op.operands():
                    visit(operand, depth + 1)
                found[op] = None

        visit(mask, 0)
        is_mask = any(op.example.dtype is torch.bool or _name(op) in ("tril", "triu") for op in found)
        return list(found) if is_mask and len(found) <= MOST_OPS else []

    def _can_run_again(self, op: RecordedOp) -> bool:
        is_pure = _name(op) in _PURE and "out" not in op.kwargs and isinstance(op.example, torch.Tensor)
        return is_pure and op in self._candidates and all(map(self._is_constant, (op, *op.operands())))

    def _is_constant(self, op: RecordedOp) -> bool:
        fake = op.example
        if isinstance(fake, (tuple, list)) or not all(map(self.graph.inputs.is_backed, scalars_in(fake))):
            return False
        if not isinstance(fake, torch.Tensor):
            return True
        return not (fake.requires_grad or self._aliases(fake).writes or self._aliases(fake) in self._written)


def _name(op: RecordedOp) -> str:
    """Return the name of a method, or of one of torch's or Python's operators."""
    if isinstance(op.target, str):
        return op.target[2:-2] if op.target.startswith("__") else op.target
    name, module = (getattr(op.target, each, "") for each in ("__name__", "__module__"))
    return name.rstrip("_") if module == "_operator" else name if module == "torch" else ""
