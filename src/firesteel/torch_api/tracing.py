"""The private parts of torch that tracing calls or must recognize. This is safe to import on a warm start."""

from __future__ import annotations

import ast
import functools
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import fx

from firesteel.support.interrupts import synchronous
from firesteel.torch_api.names import private, required

_C = torch._C
TensorBase = required("_C.TensorBase")
FakeTensor = required("_subclasses.fake_tensor.FakeTensor")
_LazyGraphModule = required("fx._lazy_graph_module._LazyGraphModule")
OPERATOR_TYPES = (required("_ops.OpOverload"), required("_ops.OpOverloadPacket"))
OPERATOR_NAMESPACES = tuple(required(f"_C._{name}") for name in ("VariableFunctions", "nn", "fft", "linalg", "special"))

check = required("_check")
pack_padded, pad_packed = required("_pack_padded_sequence"), required("_pad_packed_sequence")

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


# The options and marks of torch's own compiler, recognized without the seconds that importing it takes


def is_inductor_option(name: str) -> bool:
    """Tell whether a name is one such as `max_autotune` or `triton.cudagraphs`, and not a misspelling."""
    return name in ("guard_filter_fn", "use_aoti") or name.partition(".")[0] in _configured_names()


@functools.cache
def _configured_names() -> frozenset[str]:
    try:
        source = Path(torch.__file__).with_name("_inductor").joinpath("config.py").read_bytes()
    except synchronous(OSError):
        return frozenset()
    return frozenset(_defined_in(ast.parse(source)))


def _defined_in(block: ast.AST) -> Iterator[str]:
    for node in ast.iter_child_nodes(block):
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.stmt) and not isinstance(node, ast.FunctionDef):
            yield from _defined_in(node)


def is_compile_region(function: object) -> bool:
    """Tell whether a function is under `torch.compiler.nested_compile_region`."""
    return type(function) is types.FunctionType and "__marked_compile_region_fn__" in vars(function)


def is_allowed_in_graph(function: object) -> bool:
    """Tell whether a function is marked with `allow_in_graph`. None can be until Dynamo, which keeps the set, loads."""
    marked = getattr(sys.modules.get("torch._dynamo.trace_rules"), "_allowed_callable_ids", None)
    is_users = not str(getattr(function, "__module__", "")).startswith("torch.")
    return is_users and id(function) in (getattr(marked, "function_ids", None) or ())


def dynamic_marks(tensor: torch.Tensor) -> dict[int, tuple[int | None, int | None]]:
    """Return the dimensions that torch's helpers marked as dynamic, with the least and greatest size of each."""
    if not (marks := vars(tensor)):
        return {}
    found: dict[int, tuple[int | None, int | None]] = {}
    for name in ("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices", "_dynamo_unbacked_indices"):
        found.update(dict.fromkeys(marks.get(name, ()), (None, None)))
    found.update({each.dim: (each.min, each.max) for each in marks.get("_dynamo_dynamic_range", ())})
    return {dim % tensor.dim(): limits for dim, limits in found.items() if -tensor.dim() <= dim < tensor.dim()}


def static_marks(tensor: torch.Tensor) -> set[int]:
    return {dim % max(tensor.dim(), 1) for dim in vars(tensor).get("_dynamo_static_indices", ())}
