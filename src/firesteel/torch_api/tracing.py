"""The private names that the tracer meets in torch's own Python code. This is safe to import on a warm start."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from firesteel.torch_api.names import private, required

_C = torch._C
TensorBase = required("_C.TensorBase")
SYMBOLIC_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
OPERATOR_TYPES = (required("_ops.OpOverload"), required("_ops.OpOverloadPacket"))
OPERATOR_NAMESPACES = tuple(required(f"_C._{name}") for name in ("VariableFunctions", "nn", "fft", "linalg", "special"))

check = required("_check")
disabled_torch_function = required("_C._disabled_torch_function_impl")
disabled_torch_dispatch = required("_C._disabled_torch_dispatch_impl")
has_torch_function = required("_C._has_torch_function")
has_torch_function_unary = required("_C._has_torch_function_unary")
has_torch_function_variadic = required("_C._has_torch_function_variadic")

function_mode_count = required("_C._len_torch_function_stack")
dispatch_mode_count = required("_C._len_torch_dispatch_stack")
transforms_active = required("_C._are_functorch_transforms_active")
jit_is_tracing = required("_C._is_tracing")
jit_tracing_state = required("_C._get_tracing_state")
any_autocast_enabled = required("_C._is_any_autocast_enabled")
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


def is_allowed_in_graph(function: object) -> bool:
    """torch's compiler keeps that mark in a set of its own, so nothing has it until that is imported."""
    marked = getattr(sys.modules.get("torch._dynamo.trace_rules"), "_allowed_callable_ids", None)
    is_users = not str(getattr(function, "__module__", "")).startswith("torch.")
    return is_users and id(function) in (getattr(marked, "function_ids", None) or ())


def default_device_mode() -> torch.device | None:
    """The default device, if setting it is all that the thread's function modes do."""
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


def has_symbolic_geometry(fake: torch.Tensor) -> bool:
    return bool(fake._has_symbolic_sizes_strides)


def storage_of(fake: torch.Tensor) -> int:
    """Equal for tensors that share memory, while any of them lives."""
    return int(_C._storage_address(fake))


def expression(scalar: Any) -> Any:
    """The sympy form of a symbolic scalar, in the light of the equalities known so far."""
    return scalar.node.expr


def divisions_in(form: Any) -> list[Any]:
    """Each floor division and remainder in a sympy expression, as often as it occurs."""
    own = [form] if type(form).__name__ in ("FloorDiv", "CleanDiv", "Mod", "PythonMod") else []
    return own + [each for operand in form.args for each in divisions_in(operand)]


def constant_of(scalar: Any) -> Any:
    """The number that a symbolic scalar has turned out to be, or the scalar itself."""
    if type(scalar) is torch.SymInt and (form := expression(scalar)).is_Integer:
        return int(form)
    if type(scalar) is torch.SymBool and not (form := expression(scalar)).free_symbols:
        return bool(form)
    return scalar


def dynamic_marks(tensor: torch.Tensor) -> dict[int, tuple[int | None, int | None]]:
    """The dimensions that torch's own helpers marked as dynamic, with the least and greatest size of each."""
    marks, found = vars(tensor), {}
    if marks:
        for name in ("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices", "_dynamo_unbacked_indices"):
            found.update(dict.fromkeys(marks.get(name, ()), (None, None)))
        found.update({each.dim: (each.min, each.max) for each in marks.get("_dynamo_dynamic_range", ())})
    return {dim % tensor.dim(): limits for dim, limits in found.items() if -tensor.dim() <= dim < tensor.dim()}


def static_marks(tensor: torch.Tensor) -> set[int]:
    return {dim % max(tensor.dim(), 1) for dim in vars(tensor).get("_dynamo_static_indices", ())}


def hint_of(scalar: Any) -> Any:
    """The value that a symbolic scalar has in the call being traced, or None if it depends on data."""
    return scalar.node.hint


def forget_data(fake: torch.Tensor) -> None:
    """Drop the symbols that torch notes on a fake for `item`, `nonzero` and `unique`."""
    for name in ("item_memo", "nonzero_memo", "unique_memo", "unique_consecutive_memo"):
        setattr(fake, name, None)
