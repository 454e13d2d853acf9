"""Dispatch modes that observe ATen calls, and contexts that bypass modes. This is safe to import on a warm start."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import _C

from firesteel.torch_api.names import required

DEVICE = torch.ops.prim.device.default
CPU = torch.device("cpu")
META = torch.device("meta")

_Mode: Any = required("utils._python_dispatch.TorchDispatchMode")
real_tensors = required("utils._python_dispatch._disable_current_modes")  # a context that leaves the fake mode
eager_kernels = required("_C._DisablePythonDispatcher")  # a context in which no Python kernel replaces a C++ one


class Observer(_Mode):
    """Sees each ATen call, below autocast and autograd."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is DEVICE:  # more than half of all calls
            tensor = args[0]
            return META if tensor.fake_mode.in_kernel_invocation else tensor.fake_device
        return self.observe(op, args, kwargs or {})

    def observe(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class Intercepting(Observer):
    """An Observer that hands each call to a function."""

    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self.observe = handle  # type: ignore[assignment]


class bare:
    """A context in which calls go straight to their kernels, whatever modes are on."""

    def __enter__(self) -> None:
        self._guards = _C._DisableTorchDispatch(), _C._DisablePythonDispatcher(), _C.DisableTorchFunction()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)
