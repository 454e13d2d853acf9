"""Models of the operators behind `torch.ao`'s dynamically quantized modules, as ordinary operators on their codes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from firesteel.capture.interpreter.exits import RunInCPython
from firesteel.capture.interpreter.tracer import models
from firesteel.capture.interpreter.values import Const, Known, Value
from firesteel.capture.tensors.recording.op_arguments import fake_of, is_tensor
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.torch_api import packed_weights
from firesteel.torch_api.autograd import any_autocast_enabled
from firesteel.torch_api.tracing import private

FALSE = Const(False)
GREATEST_CODE = 127  # activations get 7 bits, since fbgemm's sums of 8-bit products can saturate
SMALLEST_SCALE = 6.099999882280827e-05  # 6.1e-5 in float32
SCALE_OF_ZEROS = 0.1


def _unpacked(tracer: TorchTracer, unpack: Callable[[Any], Any], packed: Value) -> list[Value]:
    """Return the fields of a `packed_weights.Weight`."""
    if type(packed) is not Known or tracer.env.type_of(packed) is not torch.ScriptObject:
        raise RunInCPython
    weight = tracer.compute(unpack(packed.obj), unpack, packed)
    if tracer.env.is_object(weight, None):
        raise RunInCPython
    return tracer.unpack(weight)


def _linear_weight(tracer: TorchTracer, x: Value, packed: Value, dtype: torch.dtype) -> list[Value]:
    """Leave to torch what it refuses, and an input that needs gradients: its result gets a history that only warns."""
    weight = _unpacked(tracer, packed_weights.linear_weight, packed)
    if not is_tensor(tracer, x):
        raise RunInCPython
    modes, given, values = tracer.graph.modes, fake_of(tracer, x), fake_of(tracer, weight[0])
    is_usual = (given.dtype, given.device.type, values.dtype) == (torch.float32, "cpu", dtype)
    if not (is_usual and given.dim() >= 2 and given.numel() > 0 and given.shape[-1] == values.shape[1]):
        raise RunInCPython
    if given.requires_grad and modes.grad_enabled:
        raise RunInCPython
    with tracer.graph.on_fakes(symbolic=False):
        if any_autocast_enabled():
            raise RunInCPython
    *matrix, bias = weight
    return [*matrix, tracer.apply(Tensor.detach, bias) if is_tensor(tracer, bias) else bias]


@models(*private("ops.quantized.linear_dynamic"))
def linear_dynamic(tracer: TorchTracer, x: Value, packed: Value, reduce_range: Value = FALSE) -> Value:
    if not tracer.truth(reduce_range):  # what saturates then depends on the processor
        raise RunInCPython
    return tracer.run(tracer.inline(_integer_linear, x, *_linear_weight(tracer, x, packed, torch.int8)))


def _integer_linear(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None) -> Tensor:
    """The whole input has one scale and one zero point. Less that point, its codes fit in an int8."""
    rows = x.reshape(-1, x.shape[-1])
    least, greatest = rows.amin(1).amin().clamp(max=0).double(), rows.amax(1).amax().clamp(min=0).double()
    step = (greatest - least) / GREATEST_CODE
    torch.ops.aten._assert_async(step.isfinite())  # or else fbgemm decides: it may raise, or ignore the value
    step = torch.where(step.float().reciprocal().isinf(), SCALE_OF_ZEROS, step)
    zero = (-least / step).round().float()
    scale = step.clamp(min=SMALLEST_SCALE).float()
    centred = ((rows * scale.reciprocal() + zero).round().clamp(min=0) - zero).clamp(max=GREATEST_CODE).to(torch.int8)
    sums = torch.ops.aten._int_mm(centred, codes.t())
    if zeros is not None:
        sums = sums - centred.sum(1, keepdim=True, dtype=torch.int32) * zeros
    result = sums.float() * (scale * scales)
    return (result if bias is None else result + bias).view(*x.shape[:-1], codes.shape[0])


@models(*private("ops.quantized.linear_dynamic_fp16"))
def linear_dynamic_fp16(tracer: TorchTracer, x: Value, packed: Value) -> Value:
    values, _, _, bias = _linear_weight(tracer, x, packed, torch.float32)
    return tracer.apply(torch.nn.functional.linear, x, values, bias)


@models(*private("ops.quantized.embedding_byte"))
def embedding_byte(tracer: TorchTracer, packed: Value, indices: Value, pruned_weights: Value = FALSE) -> Value:
    if tracer.truth(pruned_weights) or not is_tensor(tracer, indices):
        raise RunInCPython
    given = fake_of(tracer, indices)
    if given.dim() not in (1, 2) or not given.is_contiguous():
        raise RunInCPython
    return tracer.run(tracer.inline(_look_up, indices, *_unpacked(tracer, packed_weights.embedding_weight, packed)[:3]))


def _look_up(indices: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    values = torch.embedding(codes, indices).float()
    if zeros is not None:
        values = values - torch.embedding(zeros[:, None], indices)
    return values * torch.embedding(scales[:, None], indices)
