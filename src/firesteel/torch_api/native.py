"""The names and codes by which native code reaches tensors, and the bookkeeping that a native call owes torch."""

from collections.abc import Sequence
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


def raw_cuda_stream(index: int) -> int:
    """Give the driver's handle of a GPU's current stream."""
    return _C._cuda_getCurrentRawStream(index)  # type: ignore[no-any-return]


def cuda_precision() -> tuple[object, ...]:
    """Give the settings by which ATen chooses among cuBLAS's and cuDNN's kernels."""
    return (
        _C._get_fp32_precision_getter("cuda", "matmul"),
        _C._get_fp32_precision_getter("cuda", "conv"),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
        _C._get_cublas_allow_fp16_accumulation(),
        _C._get_cudnn_deterministic(),
        _C._get_deterministic_algorithms(),
    )


def storage_users(storage: torch.UntypedStorage) -> int:
    return _C._storage_Use_Count(storage._cdata)  # type: ignore[no-any-return]


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copy tensors of one dtype, in one launch if they are dense."""
    torch._foreach_copy_(list(targets), list(sources))
