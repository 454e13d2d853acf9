"""The names and codes by which native code reaches tensors, and the bookkeeping that a native call owes torch."""

from typing import Any

import torch

_C: Any = torch._C

# From libtorch's stable C interface. A handle is the address of an `at::Tensor`.
DATA_POINTER = "aoti_torch_get_data_ptr"
EMPTY_STRIDED = "aoti_torch_empty_strided"
DELETE_HANDLE = "aoti_torch_delete_tensor_object"
ALIAS = "aoti_torch__reinterpret_tensor"
GETTERS = {
    name: f"aoti_torch_get_{name}"
    for name in ("numel", "dim", "strides", "dtype", "device_type", "storage_offset", "storage_size")
}
WRAP = "_Z16THPVariable_WrapRKN2at10TensorBaseE"  # a handle to a Python object

DTYPE_CODES = {
    torch.uint8: 0,
    torch.int8: 1,
    torch.int16: 2,
    torch.int32: 3,
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bool: 11,
    torch.bfloat16: 15,
}


def bump_versions(*tensors: torch.Tensor) -> None:
    _C._increment_version(tensors)


profiler = torch.autograd.profiler  # its `_is_profiler_enabled` is the cheapest way to ask


def begin_span(name: str) -> Any:
    """Open a range in `torch.profiler`. One that an exception leaves open ends when it is freed."""
    span = _C._profiler._RecordFunctionFast(name)
    span.__enter__()
    return span


def end_span(span: Any) -> None:
    span.__exit__(None, None, None)


def forget_cublas_workspaces() -> None:
    """Make the next GEMM on each stream allocate a new workspace, which a CUDA graph's capture puts in its pool."""
    _C._cuda_clearCublasWorkspaces()
