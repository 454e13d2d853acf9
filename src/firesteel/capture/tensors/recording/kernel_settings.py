"""The settings of torch that change what operators do. A graph is guarded only on those that could affect it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from firesteel.capture.interpreter.exits import RunEagerly, RunInCPython
from firesteel.capture.tensors.recording.op_recorder import OpRecorder
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.guards import helpers
from firesteel.torch_api.tracing import SETTINGS

Reader = Callable[[], Any]


class KernelChoice(NamedTuple):
    """Settings by which torch picks the kernel of some operators, and so the strides of their results."""

    operators: re.Pattern[str]
    everywhere: Sequence[Reader]
    off_the_cpu: Sequence[Reader]


KERNEL_CHOICES = (
    KernelChoice(
        re.compile("scaled_dot_product_attention|multi_head_attention"),
        SETTINGS["attention"],
        [*SETTINGS["GPU attention"], *SETTINGS["deterministic"], helpers.attention_priorities],
    ),
    KernelChoice(re.compile("conv|lstm|gru|rnn_"), SETTINGS["CPU libraries"], SETTINGS["cuDNN"]),
    KernelChoice(re.compile("batch_norm|instance_norm|grid_sample|affine_grid|ctc_loss"), (), SETTINGS["cuDNN"]),
    KernelChoice(re.compile("einsum"), [helpers.einsum_strategy], ()),
)
# In deterministic mode these raise, warn or use another algorithm, in the forward or the backward pass.
_NONDETERMINISTIC = re.compile(r"unpool|^put_?$|resize_")
_NONDETERMINISTIC_OFF_THE_CPU = re.compile(
    r"unpool|^put_?$|resize_|pool|interpolate|upsample|pad|nll_loss|cross_entropy|ctc_loss|embedding_bag|histc|bincount"
    r"|kthvalue|median|grid_sample|cumsum|_reduce"
)
_EMPTY = re.compile(r"(new_)?empty(_like|_strided|_permuted)?")


def before_operator(graph: OpRecorder, name: str, operands: Sequence[RecordedOp]) -> None:
    on_cpu = all(op.example.device.type == "cpu" for op in operands)
    for choice in KERNEL_CHOICES:
        if choice.operators.search(name):
            for reader in (*choice.everywhere, *(() if on_cpu else choice.off_the_cpu)):
                graph.modes.initial(reader)
    if (_NONDETERMINISTIC if on_cpu else _NONDETERMINISTIC_OFF_THE_CPU).search(name) and _is_deterministic(graph):
        raise RunInCPython


def after_operator(graph: OpRecorder, name: str, op: RecordedOp) -> None:
    """In deterministic mode, fill the result of `empty` with NaN or the greatest value, as eager does."""
    if _EMPTY.fullmatch(name) and _is_deterministic(graph) and graph.modes.initial(helpers.fills_empty_tensors):
        made = op.example
        if made.is_complex() or made.requires_grad or name.endswith("strided"):
            raise RunInCPython
        marker = math.nan if made.is_floating_point() else made.dtype is torch.bool or torch.iinfo(made.dtype).max
        graph.add("fill_", (op, marker), {}, made)


def _is_deterministic(graph: OpRecorder) -> bool:
    return any(map(graph.modes.initial, SETTINGS["deterministic"]))


def guard_graph(graph: OpRecorder, ops: Sequence[RecordedOp]) -> None:
    graph.modes.initial(helpers.flushes_denormals)  # constants are folded under it
    for reader in SETTINGS["warnings"]:
        graph.modes.initial(reader)
    records_history = any(getattr(op.example, "requires_grad", False) for op in ops)
    if records_history and graph.modes.initial(torch.is_anomaly_enabled):
        if not graph.tracer.retrace.options.fullgraph:
            raise RunEagerly("anomaly mode is on, and must see each operator", "Turn it off once you have its report.")
        graph.needs_eager = True
