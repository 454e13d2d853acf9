"""A dispatch mode that imports nothing heavy, and so is safe on a warm start."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import _C

from firesteel.torch_api.names import required

_Mode: Any = required("utils._python_dispatch.TorchDispatchMode")


class Intercepting(_Mode):
    """Hands each ATen call to a function, after autograd has had its turn."""

    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(op, args, kwargs)


DEVICE = torch.ops.prim.device.default
CPU, META = torch.device("cpu"), torch.device("meta")

real_tensors = required("utils._python_dispatch._disable_current_modes")
eager_kernels = required(
    "_C._DisablePythonDispatcher"
)  # within this, no definition in Python stands in for an operator


class Observer(_Mode):
    """Sees each ATen call, after autocast and autograd have had their turn."""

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


class bare:
    """Within this, calls go straight to their kernels, whatever modes are on."""

    def __enter__(self) -> None:
        self._guards = _C._DisableTorchDispatch(), _C._DisablePythonDispatcher(), _C.DisableTorchFunction()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)
