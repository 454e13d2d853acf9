"""The tensors that eager would have saved, each computed from what compiled code saved when it is first read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from firesteel.torch_api.autograd import autocast_disabled, version


class Value:
    def get(self) -> Any:
        raise NotImplementedError


class Saved(Value):
    def __init__(self, tensor: Tensor, expected: int | None = None) -> None:
        self._tensor, self._version = tensor, version(tensor) if expected is None else expected

    def get(self) -> Tensor:
        if (present := version(self._tensor)) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"[{self._tensor.type()} {list(self._tensor.shape)}] is at version {present}; "
                f"expected version {self._version} instead."
            )
        return self._tensor.detach()


class Freed(Value):
    def __init__(self, message: str) -> None:
        self._message = message

    def get(self) -> Tensor:
        raise RuntimeError(self._message)


class Derived(Value):
    """A call on other values. A view is taken afresh for each reader, so that a write to its base is noticed."""

    def __init__(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._is_view = getattr(op, "is_view", False)
        op = torch.reshape if op is torch.ops.aten.view.default else op  # a kernel may have chosen other strides
        self._call: tuple[Any, ...] | None = op, args, kwargs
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

    def _missing(self) -> list[Derived]:
        operands: list[Derived] = []
        substitute(self._call, Derived, operands.append)
        found = [each._missing() if each._is_view else [each] for each in operands if each._call is not None]
        return [each for group in found for each in group]

    def _compute(self) -> Any:
        if (call := self._call) is None:
            return self._result
        op, args, kwargs = values_in(call)
        result = op(*args, **kwargs)
        if not self._is_view:
            self._result, self._call = result, None
        return result


def values_in(nested: Any) -> Any:
    return substitute(nested, Value, lambda value: value.get())


def substitute(nested: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Copy nested arguments, with `function` applied to those of one kind."""
    if isinstance(nested, kind):
        return function(nested)
    if type(nested) in (tuple, list):
        return type(nested)([substitute(each, kind, function) for each in nested])
    if type(nested) is dict:
        return {key: substitute(each, kind, function) for key, each in nested.items()}
    return nested
