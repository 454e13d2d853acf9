"""The settings of torch that change what operators do. A graph is guarded only on those that could affect it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from firesteel.capture.interpreter.exits import RunEagerly, RunInCPython
from firesteel.capture.tensors.recording.recorded_ops import Step
from firesteel.guards import helpers
from firesteel.torch_api.tracing import SETTINGS

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.tensor_tracer import Recorder

Reader = Callable[[], Any]


class Choice(NamedTuple):
    """With these settings torch picks the kernel behind some operators, and so their results' strides."""

    operators: re.Pattern[str]
    everywhere: Sequence[Reader]
    off_the_cpu: Sequence[Reader]


CHOICES = (
    Choice(
        re.compile("scaled_dot_product_attention|multi_head_attention"),
        SETTINGS["attention"],
        [*SETTINGS["GPU attention"], *SETTINGS["deterministic"], helpers.attention_priorities],
    ),
    Choice(re.compile("conv|lstm|gru|rnn_"), SETTINGS["CPU libraries"], SETTINGS["cuDNN"]),
    Choice(re.compile("batch_norm|instance_norm|grid_sample|affine_grid|ctc_loss"), (), SETTINGS["cuDNN"]),
    Choice(re.compile("einsum"), [helpers.einsum_strategy], ()),
)
# Deterministic mode refuses these, or warns, or has them take another way; each going forward or backward.
_UNORDERED = re.compile(r"unpool|^put_?$|resize_")
_UNORDERED_OFF_THE_CPU = re.compile(
    r"unpool|^put_?$|resize_|pool|interpolate|upsample|pad|nll_loss|cross_entropy|ctc_loss|embedding_bag|histc|bincount"
    r"|kthvalue|median|grid_sample|cumsum|_reduce"
)
_EMPTY = re.compile(r"(new_)?empty(_like|_strided|_permuted)?")


def before_operator(graph: Recorder, name: str, operands: Sequence[Step]) -> None:
    on_cpu = all(step.example.device.type == "cpu" for step in operands)
    for choice in CHOICES:
        if choice.operators.search(name):
            for reader in (*choice.everywhere, *(() if on_cpu else choice.off_the_cpu)):
                graph.state.initial(reader)
    if (_UNORDERED if on_cpu else _UNORDERED_OFF_THE_CPU).search(name) and _is_deterministic(graph):
        raise RunInCPython


def after_operator(graph: Recorder, name: str, step: Step) -> None:
    """Deterministic mode fills new memory with a value that stands out."""
    if _EMPTY.fullmatch(name) and _is_deterministic(graph) and graph.state.initial(helpers.fills_empty_tensors):
        made = step.example
        if made.is_complex() or made.requires_grad or name.endswith("strided"):
            raise RunInCPython
        marker = math.nan if made.is_floating_point() else made.dtype is torch.bool or torch.iinfo(made.dtype).max
        graph.add("fill_", (step, marker), {}, made)


def _is_deterministic(graph: Recorder) -> bool:
    return any(map(graph.state.initial, SETTINGS["deterministic"]))


def guard_graph(graph: Recorder, steps: Sequence[Step]) -> None:
    graph.state.initial(helpers.flushes_denormals)  # constants are folded under it
    for reader in SETTINGS["warnings"]:
        graph.state.initial(reader)
    records_history = any(getattr(step.example, "requires_grad", False) for step in steps)
    if records_history and graph.state.initial(torch.is_anomaly_enabled):
        if not graph.tracer.retrace.options.fullgraph:
            raise RunEagerly("anomaly mode is on, and must see each operator", "Turn it off once you have its report.")
        graph.needs_eager = True
