"""Models that let an optimizer's step be traced as one graph."""

from __future__ import annotations

import operator
from typing import Any

import torch

from firesteel.capture.interpreter.exits import RunInCPython
from firesteel.capture.interpreter.frames import Outcome
from firesteel.capture.interpreter.registry import models, polyfills
from firesteel.capture.interpreter.values import NONE, Const, Known, Value, Virtual
from firesteel.capture.tensors.recording.op_arguments import is_tensor, op_of
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.guards.helpers import next_count
from firesteel.guards.kinds import Equals
from firesteel.torch_api.autograd import version


class _StepCounts(dict[float, Known]):
    """The first step count that was read with each value."""


@models("torch.optim.optimizer._get_value")
def step_count(tracer: TorchTracer, x: Value) -> Outcome:
    """Read a parameter's step count ahead of the graph, so that no Python arithmetic comes between its kernels."""
    if not is_tensor(tracer, x):
        return x
    graph = tracer.graph
    counter = op_of(tracer, x)
    increments = (op for op in reversed(graph.ops) if op.target is operator.iadd)
    counted = version(counter.example) == 1 and any(op.args == (counter, 1) for op in increments)
    if not (counted and counter.target is None and counter.example.is_cpu and counter.example.is_floating_point()):
        return tracer.call(Const(torch.Tensor.item), [x])
    given = graph.inputs.all[counter]
    count = tracer.compute(next_count(given.real), next_count, given.origin)
    count.typed = True
    graph.inputs.varying.add(count.source.text)
    # Parameters mostly keep in step, and then share the arithmetic on the count.
    first = tracer.scratch(_StepCounts).setdefault(count.obj, count)
    if first is not count:
        tracer.env.guard(Equals(count.source, first.source))
    return first


@polyfills("torch.utils._foreach_utils._group_tensors_by_device_and_dtype")
def group_tensors(tensorlistlist: list[list[Any]], with_indices: bool = False) -> dict[Any, Any]:
    """Split parallel lists by the device and dtype of the first. Empty lists stay empty."""
    groups: dict[Any, Any] = {}
    for position, first in enumerate(tensorlistlist[0]):
        key = (first.device, first.dtype)
        if key not in groups:
            groups[key] = ([[] for _ in tensorlistlist], [])
        lists, positions = groups[key]
        for group, tensors in zip(lists, tensorlistlist, strict=True):
            if len(tensors):
                group.append(tensors[position])
        if with_indices:
            positions.append(position)
    return groups


@models("torch.autograd.profiler.record_function.__enter__")
def enter_label(tracer: TorchTracer, label: Value) -> Value:
    """Drop a profiler label, for which a graph has no place. The object is left so that `__exit__` does nothing."""
    if type(label) is not Virtual:
        raise RunInCPython
    tracer.apply(setattr, label, Const("run_callbacks_on_exit"), Const(False))
    return label


@models("torch.autograd.profiler.record_function.__exit__")
def exit_label(tracer: TorchTracer, label: Value, /, *error: Value) -> Value:
    if tracer.truth(tracer.attribute(label, "run_callbacks_on_exit")):
        raise RunInCPython
    return NONE


@models(
    "torch.optim.optimizer.Optimizer._accelerator_graph_capture_health_check",
    "torch.optim.optimizer.Optimizer._cuda_graph_capture_health_check",
)
def health_check(tracer: TorchTracer, optimizer: Value) -> Value:
    """Skip the check: it only warns of a stream capture, which is never under way while tracing."""
    return NONE
