"""What it takes to trace an optimizer's step as one graph."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture.interpreter.exits import RunInCPython
from firesteel.capture.interpreter.frames import Outcome
from firesteel.capture.interpreter.registry import models, polyfills
from firesteel.capture.interpreter.values import NONE, Const, Known, Value, Virtual
from firesteel.capture.tensors.recording.op_arguments import is_tensor, tensor_step
from firesteel.guards.helpers import next_count
from firesteel.guards.kinds import Equals
from firesteel.torch_api.autograd import version

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer


class _StepCounts(dict[float, Known]):
    """The first step count that was read with each value."""


@models("torch.optim.optimizer._get_value")
def step_count(tracer: TorchTracer, x: Value) -> Outcome:
    """Read a parameter's step count ahead of the graph, so that no Python arithmetic comes between its kernels."""
    if not is_tensor(tracer, x):
        return x
    graph, env, counter = tracer.graph, tracer.env, tensor_step(tracer, x)
    increments = (step for step in reversed(graph.steps) if step.target is operator.iadd)
    counted = version(counter.example) == 1 and any(step.args == (counter, 1) for step in increments)
    if not (counted and counter.target is None and counter.example.is_cpu and counter.example.is_floating_point()):
        return tracer.call(Const(torch.Tensor.item), [x])
    given = graph.inputs.all[counter]
    count = tracer.compute(next_count(given.real), next_count, given.origin)
    count.typed = True
    graph.inputs.varying.add(count.source.text)
    # Parameters mostly keep in step, and then share the arithmetic on the count.
    first = tracer.scratch(_StepCounts).setdefault(count.obj, count)
    if first is not count:
        env.guard(Equals(count.source, first.source))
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
    """A graph has no place for a profiler's label. This leaves the object so that its `__exit__` does nothing."""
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
    """It only warns of a stream capture, which is never under way while tracing."""
    return NONE
