"""What guards on tensors and on torch's thread-local state call."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.torch_api.tracing import (
    default_device_mode,
    dispatch_mode_count,
    forward_ad,
    function_mode_count,
    jit_is_tracing,
    transforms_active,
)


def interceptor() -> str | torch.device | None:
    """What else sees each operator on this thread: a description, the default device if that is all, or None."""
    if dispatch_mode_count():
        return "a TorchDispatchMode"
    if transforms_active():
        return "a torch.func transform"
    if jit_is_tracing():
        return "torch.jit.trace"
    if forward_ad._current_level >= 0:
        return "forward-mode autograd"
    if function_mode_count():
        return default_device_mode() or "a TorchFunctionMode"
    return None


def autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def are_disjoint(tensors: Sequence[torch.Tensor], lengths: Sequence[int], written: int) -> bool:
    """Whether each of the first `written` tensors shares no memory with any other. Each spans `lengths` bytes."""
    starts = list(map(torch.Tensor.data_ptr, tensors))
    end = written_end = 0
    for position in sorted(range(len(starts)), key=starts.__getitem__):
        start = starts[position]
        stop = start + lengths[position]
        if position < written:
            if start < end:
                return False
            written_end = stop
        elif start < written_end:
            return False
        if stop > end:
            end = stop
    return True


def next_count(counter: torch.Tensor) -> float:
    """What `counter.item()` will give after `counter += 1`."""
    count: float = counter.item()
    if counter.dtype is torch.float32 and 0 <= count < 2**24 and count.is_integer():
        return count + 1
    return float((counter + 1).item())


_constant_results: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def constant_result(function: Callable[..., Any], key: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that is marked `assume_constant_result`, once in this process for each `key`."""
    results = _constant_results.setdefault(function, {})
    if key not in results:
        results[key] = function(*args, **kwargs)
    return results[key]
