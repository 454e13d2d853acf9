"""The private parts of torch that tracing calls or must recognize. This is safe to import on a warm start."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from firesteel.torch_api.names import private, required

_C = torch._C
TensorBase = required("_C.TensorBase")
FakeTensor = required("_subclasses.fake_tensor.FakeTensor")
_LazyGraphModule = required("fx._lazy_graph_module._LazyGraphModule")
OPERATOR_TYPES = (required("_ops.OpOverload"), required("_ops.OpOverloadPacket"))
OPERATOR_NAMESPACES = tuple(required(f"_C._{name}") for name in ("VariableFunctions", "nn", "fft", "linalg", "special"))

check = required("_check")

function_mode_count = required("_C._len_torch_function_stack")
dispatch_mode_count = required("_C._len_torch_dispatch_stack")
transforms_active = required("_C._are_functorch_transforms_active")
jit_is_tracing = required("_C._is_tracing")
jit_tracing_state = required("_C._get_tracing_state")
forward_ad = torch.autograd.forward_ad


def _getters(*names: str) -> list[Any]:
    return [getter for name in names for getter in private(f"_C._get_{name}")]


SETTINGS = {
    "attention": _getters("flash_sdp_enabled", "math_sdp_enabled", "math_sdp_allow_fp16_bf16_reduction"),
    "GPU attention": _getters("mem_efficient_sdp_enabled", "cudnn_sdp_enabled", "overrideable_sdp_enabled"),
    "CPU libraries": _getters("mkldnn_enabled", "nnpack_enabled"),
    "cuDNN": _getters("cudnn_enabled"),
    "deterministic": _getters("deterministic_algorithms"),
    "warnings": _getters("warnAlways"),
}


def attention_order() -> list[int]:
    return [backend for getter in _getters("sdp_priority_order") for backend in getter()]


def default_device_mode() -> torch.device | None:
    """Return the default device, if setting it is all that the thread's function modes do."""
    module = sys.modules.get("torch.utils._device")
    modes = [_C._get_function_stack_at(position) for position in range(function_mode_count())]
    if module is None or not modes or any(type(mode) is not module.DeviceContext for mode in modes):
        return None
    device: torch.device = modes[-1].device
    return device


def takes_default_device(function: object) -> bool:
    return function in sys.modules["torch.utils._device"]._device_constructors()


@contextmanager
def function_modes_hidden() -> Iterator[None]:
    modes = [_C._pop_torch_function_stack() for _ in range(function_mode_count())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _C._push_on_torch_function_stack(mode)


def is_aten_name(name: str) -> bool:
    return bool(_C._jit_get_schemas_for_operator(f"aten::{name}"))


def has_symbolic_geometry(fake: Any) -> bool:
    return bool(fake._has_symbolic_sizes_strides)


def device_of(fake: Any) -> torch.device:
    """Return `fake.device` without a trip through the dispatcher."""
    device: torch.device = fake.fake_device
    return device


def forget_data(fake: torch.Tensor) -> None:
    """Drop the symbols that torch has memoized on a fake for `item`, `nonzero` and `unique`."""
    for name in ("item_memo", "nonzero_memo", "unique_memo", "unique_consecutive_memo"):
        setattr(fake, name, None)


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


def graph_module(graph: fx.Graph, attributes: dict[str, Any]) -> fx.GraphModule:
    """Make a module that generates its Python only if someone calls or prints it."""
    return _LazyGraphModule(attributes, graph)


def storage_key(tensor: torch.Tensor) -> int:
    """Return a number that is equal for tensors that share memory, while any of them lives."""
    return int(tensor.untyped_storage()._cdata)
