"""Evaluates small tensors that are made from constants alone, as in `torch.arange(2, n).tolist()`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from firesteel.capture.interpreter import folding
from firesteel.capture.interpreter.values import Symbolic, Value
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.support.interrupts import synchronous
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api.tracing import function_modes_hidden

MAX_ELEMENTS = 4096
MAX_OPS = 64
_FACTORIES = "arange linspace tensor as_tensor ones zeros full"
# These give the same bits in the graph as here, since they only move or compare elements.
_EXACT = """getitem unbind view reshape flatten squeeze unsqueeze flip cat stack clone detach contiguous to cpu long
    int float bool eq ne lt le gt ge all any max min neg abs"""
_EXACT_ON_INTS = "add sub mul floordiv mod pow sum prod cumsum"
FOLDABLE = frozenset(f"{_FACTORIES} {_EXACT} {_EXACT_ON_INTS}".split())


class _NotConstant(Exception):
    """The tensor may differ from call to call."""


def listed(tracer: TorchTracer, tensor: Value) -> Value | None:
    """Return what `tolist` gives, or None if the tensor may differ from call to call."""
    if type(tensor) is not Symbolic:
        return None
    done: dict[RecordedOp, Any] = {}
    try:
        with function_modes_hidden():
            real = _evaluate(tracer, tensor.node, done)
            return None if _may_be_written(tracer, done) else folding.adopt(tracer, real.tolist(), None)
    except _NotConstant:
        return None


def _may_be_written(tracer: TorchTracer, ops: Iterable[RecordedOp]) -> bool:
    """Tell whether any other operator uses this memory. Some, like `_foreach_add_`, write without bumping a version."""
    aliases = tracer.graph.inputs.cache.aliases
    watched = {aliases(op.example) for op in ops if isinstance(op.example, torch.Tensor)}
    others = [(op.args, op.kwargs) for op in tracer.graph.ops if _name(op) not in FOLDABLE or "out" in op.kwargs]
    operands = leaves(others, RecordedOp)
    return any(isinstance(each.example, torch.Tensor) and aliases(each.example) in watched for each in operands)


def _name(op: RecordedOp) -> str:
    return op.target if isinstance(op.target, str) else getattr(op.target, "__name__", "")


def _evaluate(tracer: TorchTracer, op: RecordedOp, done: dict[RecordedOp, Any]) -> Any:
    if op not in done:
        done[op] = None
        if len(done) > MAX_OPS or not _is_repeatable(tracer, op):
            raise _NotConstant
        args, kwargs = map_leaves(lambda operand: _evaluate(tracer, operand, done), (op.args, op.kwargs), RecordedOp)
        try:
            done[op] = op.function(*args, **kwargs)
        except synchronous(Exception):  # the graph will fail too, at the right moment
            raise _NotConstant from None
    return done[op]


def _is_repeatable(tracer: TorchTracer, op: RecordedOp) -> bool:
    if not isinstance(op.target, str) and getattr(op.target, "__module__", None) not in ("torch", "_operator"):
        return False
    results = op.example if isinstance(op.example, (tuple, list)) else [op.example]
    if "out" in op.kwargs or not all(_is_small_and_unwritten(tracer, each) for each in results):
        return False
    if _name(op) in _EXACT_ON_INTS.split():
        return not any(each.is_floating_point() for each in results)
    return _name(op) in FOLDABLE


def _is_small_and_unwritten(tracer: TorchTracer, fake: Any) -> bool:
    if not isinstance(fake, torch.Tensor) or not fake.is_cpu or fake.is_complex():
        return False
    count = fake.numel()
    return type(count) is int and count <= MAX_ELEMENTS and not tracer.graph.inputs.cache.aliases(fake).writes
