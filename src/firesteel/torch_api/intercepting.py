"""A dispatch mode that imports nothing heavy, and so is safe on a warm start."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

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
