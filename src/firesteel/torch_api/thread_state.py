"""The modes that torch keeps for each thread. An interrupt that hits a context manager can leave one switched on."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch.utils import _python_dispatch

_C: Any = torch._C
_FLAGS = [name for name in vars(_python_dispatch) if name.startswith("_is_in_")]  # for the whole process


class DispatchFlags:
    def __init__(self) -> None:
        self._values = {name: getattr(_python_dispatch, name) for name in _FLAGS}

    def restore(self) -> None:
        vars(_python_dispatch).update(self._values)


class ThreadState:
    def __init__(self) -> None:
        self._flags = DispatchFlags()
        self._keys = _keys()
        self._dispatch_modes, self._function_modes = _dispatch_modes(), _function_modes()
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


def _dispatch_modes() -> list[Any]:
    return [_C._get_dispatch_stack_at(at) for at in range(_C._len_torch_dispatch_stack())]


def _function_modes() -> list[Any]:
    return [_C._get_function_stack_at(at) for at in range(_C._len_torch_function_stack())]


def _keys() -> tuple[Any, Any]:
    return _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
