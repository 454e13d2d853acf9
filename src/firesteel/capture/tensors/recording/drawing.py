"""Tells whether some recorded steps take numbers from a random stream."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from firesteel.capture.tensors.recording.recorded_ops import Step, substitute
from firesteel.runtime.autograd.custom_function import attach
from firesteel.support.interrupts import synchronous
from firesteel.torch_api import operators
from firesteel.torch_api.dispatch_modes import Observer

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.tensor_tracer import Recorder


class _Watch(Observer):
    may_draw = False

    def observe(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.may_draw |= operators.draws(op, args, kwargs) or op.namespace not in operators.COMPUTING_NAMESPACES
        return op(*args, **kwargs)


def may_draw(graph: Recorder, steps: Sequence[Step]) -> bool:
    """Each step that gives tensors is made again, on new fakes, to see its ATen calls."""
    calls = [step for step in steps if isinstance(step.example, (Tensor, tuple, list)) and not step.optional]
    try:
        with graph.faking(symbolic=bool(graph.inputs.symbols)), torch.no_grad(), _Watch() as watch:
            for step in (each for each in calls if each.target is not attach):
                args, kwargs = substitute((step.args, step.kwargs), _blank)
                call: Any = getattr(Tensor, step.target) if isinstance(step.target, str) else step.target
                call(*args, **kwargs)
    except synchronous(Exception):  # so assume the worst
        return True
    return bool(watch.may_draw)


def _blank(step: Step) -> Any:
    fake = step.example
    if not isinstance(fake, Tensor):
        return fake
    return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
