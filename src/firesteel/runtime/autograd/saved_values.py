"""The tensors that eager would have saved, each computed from what compiled code saved when it is first read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api.autograd import autocast_disabled, version


class LazyValue:
    def get(self) -> Any:
        raise NotImplementedError


def force(tree: Any) -> Any:
    """Replace each lazy value in nested arguments by what it stands for."""
    return map_leaves(lambda value: value.get(), tree, LazyValue)


class SavedValue(LazyValue):
    """A tensor whose version is checked on each read, as autograd checks those that it saves."""

    def __init__(self, tensor: Tensor, expected: int | None = None) -> None:
        self._tensor = tensor
        self._version = version(tensor) if expected is None else expected

    def get(self) -> Tensor:
        if (current := version(self._tensor)) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"[{self._tensor.type()} {list(self._tensor.shape)}] is at version {current}; "
                f"expected version {self._version} instead."
            )
        return self._tensor.detach()


class FreedValue(LazyValue):
    def __init__(self, message: str) -> None:
        self._message = message

    def get(self) -> Tensor:
        raise RuntimeError(self._message)


class DerivedValue(LazyValue):
    """A call on other values. A view is regenerated for each reader, so that a write to its base is noticed."""

    def __init__(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._is_view = getattr(op, "is_view", False)
        op = torch.reshape if op is torch.ops.aten.view.default else op  # a kernel may have chosen other strides
        self._call: tuple[Any, ...] | None = op, args, kwargs  # None once the result is known
        self._result: Any = None

    def get(self) -> Any:
        if self._call is None:
            return self._result
        with torch.no_grad(), autocast_disabled():
            stack = self._missing()
            while stack:  # a chain may be longer than Python's stack is deep
                if missing := stack[-1]._missing():
                    stack += missing
                else:
                    stack.pop()._compute()
            return self._compute()

    def _missing(self) -> list[DerivedValue]:
        pending = [each for each in leaves(self._call, DerivedValue) if each._call is not None]
        return [missing for each in pending for missing in (each._missing() if each._is_view else [each])]

    def _compute(self) -> Any:
        if self._call is None:
            return self._result
        op, args, kwargs = force(self._call)
        result = op(*args, **kwargs)
        if not self._is_view:
            self._result = result
            self._call = None
        return result
