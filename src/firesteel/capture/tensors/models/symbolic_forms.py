"""Other ways to write the operators that would fix a changing number, or need it from a tensor's data."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from firesteel.capture.interpreter.frames import Outcome
from firesteel.capture.interpreter.registry import models
from firesteel.capture.interpreter.values import Const, Value
from firesteel.capture.tensors.recording.op_arguments import is_tensor
from firesteel.capture.tensors.recording.operator_calls import record
from firesteel.capture.tensors.recording.symbolic_numbers import is_changing
from firesteel.torch_api.tracing import check

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer


def _eye(n: int, m: int | None = None, *, dtype: Any = None, device: Any = None) -> Tensor:
    rows, columns = torch.arange(n, device=device), torch.arange(n if m is None else m, device=device)
    return (rows[:, None] == columns).to(dtype or torch.get_default_dtype())


def _linspace(start: float, end: float, steps: int, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Each half counts from its own end, so that both ends are exact."""
    dtype = dtype or torch.get_default_dtype()
    places = torch.arange(steps, dtype=torch.float64, device=device)
    if steps == 1:
        return (places + start).to(dtype)
    step = (end - start) / (steps - 1)
    return torch.where(places < steps // 2, start + step * places, end - step * (steps - 1 - places)).to(dtype)


def _when_changing(
    function: Any, form: Callable[..., Any], tracer: TorchTracer, /, *args: Value, **kwargs: Value
) -> Outcome:
    numbers = [*args, *(value for name, value in kwargs.items() if name not in ("dtype", "device"))]
    dtype = tracer.constant(kwargs.get("dtype", Const(None)))
    is_usual = all(tracer.env.type_of(each) in (int, float) for each in numbers) and (
        function is torch.eye or dtype in (None, torch.float32, torch.float64)
    )
    if is_usual and any(is_changing(tracer.graph, each) for each in numbers):
        return tracer.inline(form, *args, **kwargs)
    return record(tracer, function, args, kwargs)


for _function, _form in ((torch.eye, _eye), (torch.linspace, _linspace)):
    models(_function)(partial(_when_changing, _function, _form))


def _one_hot_of_all_classes(input: Tensor) -> Tensor:
    check((input.min() >= 0).item())
    return (input.unsqueeze(-1) == torch.arange(input.max().item() + 1, device=input.device)).long()


@models(torch.nn.functional.one_hot)
def one_hot(tracer: TorchTracer, input: Value, num_classes: Value = Const(-1)) -> Outcome:
    is_labels = is_tensor(tracer, input) and tracer.constant(tracer.attribute(input, "dtype")) is torch.int64
    if is_labels and not is_changing(tracer.graph, num_classes) and tracer.constant(num_classes) == -1:
        return tracer.inline(_one_hot_of_all_classes, input)
    return record(tracer, torch.nn.functional.one_hot, (input, num_classes))
