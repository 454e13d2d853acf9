"""The values of small tensors that the program makes from constants alone, as in `torch.arange(2, n).tolist()`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture.interpreter import folding
from firesteel.capture.interpreter.values import Symbolic, Value
from firesteel.capture.tensors.recording.recorded_ops import Step, substitute
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.tracing import function_modes_hidden

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer

MOST_ELEMENTS, MOST_STEPS = 4096, 64
_MAKERS = "arange linspace tensor as_tensor ones zeros full"
# These give the same in the graph, to the bit: they move or compare elements, or else their result is whole.
_EXACT = """getitem unbind view reshape flatten squeeze unsqueeze flip cat stack clone detach contiguous to cpu long
    int float bool eq ne lt le gt ge all any max min neg abs"""
_EXACT_IF_WHOLE = "add sub mul floordiv mod pow sum prod cumsum"
_ALL = frozenset(f"{_MAKERS} {_EXACT} {_EXACT_IF_WHOLE}".split())


class _NotConstant(Exception):
    pass


def listed(tracer: TorchTracer, tensor: Value) -> Value | None:
    """What `tolist` gives, or None if the tensor may differ from call to call."""
    if type(tensor) is not Symbolic:
        return None
    done: dict[Step, Any] = {}
    try:
        with function_modes_hidden():
            real = _evaluate(tracer, tensor.node, done)
            return None if _may_be_written(tracer, done) else folding.adopt(tracer, real.tolist(), None)
    except _NotConstant:
        return None


def _may_be_written(tracer: TorchTracer, steps: Iterable[Step]) -> bool:
    """Some operators write without counting a version, as the `_foreach` ones do. So only those listed may use it."""
    memory = tracer.graph.inputs.cache.aliases
    watched = {memory(step.example) for step in steps if isinstance(step.example, torch.Tensor)}
    operands: list[Step] = []
    for step in tracer.graph.steps:
        if _name(step) not in _ALL or "out" in step.kwargs:
            substitute((step.args, step.kwargs), operands.append)
    return any(isinstance(each.example, torch.Tensor) and memory(each.example) in watched for each in operands)


def _name(step: Step) -> str:
    return step.target if isinstance(step.target, str) else getattr(step.target, "__name__", "")


def _evaluate(tracer: TorchTracer, step: Step, done: dict[Step, Any]) -> Any:
    if step not in done:
        done[step] = None
        if len(done) > MOST_STEPS or not _is_repeatable(tracer, step):
            raise _NotConstant
        args, kwargs = substitute((step.args, step.kwargs), lambda operand: _evaluate(tracer, operand, done))
        function: Any = getattr(torch.Tensor, step.target) if isinstance(step.target, str) else step.target
        try:
            done[step] = function(*args, **kwargs)
        except synchronous(Exception):  # the graph will fail too, at the right moment
            raise _NotConstant from None
    return done[step]


def _is_repeatable(tracer: TorchTracer, step: Step) -> bool:
    if not isinstance(step.target, str) and getattr(step.target, "__module__", None) not in ("torch", "_operator"):
        return False
    results = step.example if isinstance(step.example, (tuple, list)) else [step.example]
    if "out" in step.kwargs or not all(_is_small_and_unwritten(tracer, each) for each in results):
        return False
    if _name(step) in _EXACT_IF_WHOLE.split():
        return not any(each.is_floating_point() for each in results)
    return _name(step) in _ALL


def _is_small_and_unwritten(tracer: TorchTracer, fake: Any) -> bool:
    if not isinstance(fake, torch.Tensor) or not fake.is_cpu or fake.is_complex():
        return False
    count = fake.numel()
    return type(count) is int and count <= MOST_ELEMENTS and not tracer.graph.inputs.cache.aliases(fake).writes
