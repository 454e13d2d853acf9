"""Autograd's and autocast's private state. This is safe to import on a warm start."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

set_grad_enabled = torch._C._set_grad_enabled
autocast_disabled = torch._C._DisableAutocast


def any_autocast_enabled() -> bool:
    return bool(torch._C._is_any_autocast_enabled())


def version(tensor: torch.Tensor) -> int:
    """How often autograd has seen the tensor written. It does not watch inference tensors."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, count: int) -> None:
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor whose history this one shares: its base if it is a view, and otherwise itself."""
    base = tensor._base
    return tensor if base is None else base


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether the tensor is what it seems: no subclass with kernels of its own, and no wrapper of `vmap` or `grad`."""
    functorch = torch._C._functorch
    if functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor):
        return False
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not tensor._is_zerotensor()


def gradient_bucket_bytes() -> int | None:
    """How many bytes of gradients DistributedDataParallel sends at a time, or None on one process."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1):
        return None
    wrapper = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    return int(getattr(wrapper, "bucket_bytes_cap", 25 << 20))


def graph_is_retained() -> bool:
    """Whether the backward pass that is running was asked to keep its graph."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def next_sequence_number() -> int:
    return int(torch.autograd._get_sequence_nr())


def sequence_number(function: Any) -> int:
    return int(function._sequence_nr())


def expected_gradients(function: Any) -> list[tuple[list[Any], torch.dtype]]:
    """The shape and dtype of each gradient that an autograd node takes."""
    return [(expected.shape, expected.dtype) for expected in function._input_metadata]


def with_history(tensor: torch.Tensor) -> torch.Tensor:
    """An alias of a tensor that requires gradients, which is neither a leaf nor a view."""
    return torch._C._functions.DelayedError("a placeholder has no backward pass", 1)(tensor)


def views_replayed() -> AbstractContextManager[Any]:
    """Differentiate writes to views through the view operators themselves, not `as_strided`."""
    return torch.autograd._force_original_view_tracking(True)  # type: ignore[no-any-return]


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def ends_recomputation(error: Exception) -> bool:
    """Whether this is how a checkpoint's hook says that it has all it needs."""
    return type(error).__name__ == "_StopRecomputationError"


@contextmanager
def saved_tensor_hooks_hidden() -> Iterator[None]:
    """Keep the user's pack and unpack hooks (checkpointing, offloading) from seeing the compiler's own runs."""
    before = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(before)


def backward_pass_number() -> int:
    """Tells apart the calls of `backward` and `grad`."""
    return int(torch._C._current_graph_task_id())
