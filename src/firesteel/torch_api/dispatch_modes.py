"""Observes ATen calls, and bypasses or restores a thread's modes. This is safe to import on a warm start."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _python_dispatch

from firesteel.torch_api.names import required

DEVICE = torch.ops.prim.device.default
CPU = torch.device("cpu")
META = torch.device("meta")

_C: Any = torch._C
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

    def suspended(self) -> Any:
        """Return a context in which this mode, the innermost, is off, as it is inside `observe`."""
        return _python_dispatch._pop_mode_temporarily()


class Intercepting(Observer):
    """An Observer that hands each call to a function."""

    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self.observe = handle  # type: ignore[assignment]


class bypassing_modes:
    """A context in which calls go straight to their kernels, whatever modes are on."""

    def __enter__(self) -> None:
        self._guards = _C._DisableTorchDispatch(), _C._DisablePythonDispatcher(), _C.DisableTorchFunction()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)


_FLAGS = [name for name in vars(_python_dispatch) if name.startswith("_is_in_")]


class DispatchFlags:
    """A snapshot of the process-wide flags that dispatch modes set."""

    def __init__(self) -> None:
        self._values = {name: getattr(_python_dispatch, name) for name in _FLAGS}

    def restore(self) -> None:
        vars(_python_dispatch).update(self._values)


class ThreadState:
    """A snapshot of a thread's modes. An interrupt that hits a context manager can leave one switched on."""

    def __init__(self) -> None:
        self._flags = DispatchFlags()
        self._keys = _keys()
        self._dispatch_modes = _dispatch_modes()
        self._function_modes = _function_modes()
        self._transforms = _C._functorch.get_dynamic_layer_stack_depth()
        self._lifts_only_cpu = _C._only_lift_cpu_tensors()

    def restore(self) -> None:
        _C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(self._transforms)
        if _dispatch_modes() != self._dispatch_modes:
            for _ in _dispatch_modes():
                _C._pop_torch_dispatch_stack(None)
            for mode in self._dispatch_modes:
                _C._push_on_torch_dispatch_stack(mode)
        for _ in _function_modes():
            _C._pop_torch_function_stack()
        for mode in self._function_modes:
            _C._push_on_torch_function_stack(mode)
        _C._set_only_lift_cpu_tensors(self._lifts_only_cpu)
        if [each.raw_repr() for each in _keys()] != [each.raw_repr() for each in self._keys]:
            # Only a guard can set them whole. It must never be freed, or it would put the wrong ones back.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(guard := _C._ForceDispatchKeyGuard(*self._keys)))
            guard.__enter__()
        self._flags.restore()


def innermost_with(method: str) -> Any:
    """Return the innermost dispatch mode that has such a method, or None."""
    return next((mode for mode in reversed(_dispatch_modes()) if hasattr(type(mode), method)), None)


def are_tensors_fake() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def _dispatch_modes() -> list[Any]:
    return [_C._get_dispatch_stack_at(at) for at in range(_C._len_torch_dispatch_stack())]


def _function_modes() -> list[Any]:
    return [_C._get_function_stack_at(at) for at in range(_C._len_torch_function_stack())]


def _keys() -> tuple[Any, Any]:
    return _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
