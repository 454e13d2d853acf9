"""Takes back the writes of a graph that runs operator by operator, and leaves all other elements alone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from firesteel.runtime.ops.partial_writes import SELECTIVE, Subscript
from firesteel.torch_api import operators
from firesteel.torch_api.autograd import is_ordinary
from firesteel.torch_api.dispatch_modes import Observer
from firesteel.torch_api.operators import Operator
from firesteel.torch_api.tracing import storage_key

aten = torch.ops.aten
_STATISTICS = "running_mean", "running_var"  # which norms write, whatever their schemas say


def can_journal(tensor: Any) -> bool:
    """Whether each write to it is an ATen call that names its storage."""
    is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_nested or tensor.is_quantized) and is_ordinary(tensor)


class UndoLog(Observer):
    """While it is active, it notes the old values of the elements that ATen calls write in some tensors' storages."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self._storages = set(map(storage_key, tensors))
        self._undo: list[Callable[[], object]] = []

    def observe(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operators.written_parameters(op) and operators.is_composite(op):  # as inference mode leaves them
            with self:
                return operators.expand_composite(op, args, kwargs, symbolic=False)
        for position, name in _written(op):
            value = args[position] if position < len(args) else kwargs.get(name)
            for tensor in value if isinstance(value, (list, tuple)) else [value]:
                if can_journal(tensor) and storage_key(tensor) in self._storages:
                    self._note(aten.alias.default(tensor), op, args, kwargs)
        return op(*args, **kwargs)

    def _note(self, view: Tensor, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (select := _selection(op, view, args)) is None:
            view = view[tuple(slice(None if stride else 1) for stride in view.stride())]
            self._undo.append(functools.partial(view.copy_, view.clone()))
            return
        options = {name: value for name, value in kwargs.items() if name != "out"}
        subscript = [None if each is None else each.clone() for each in select(view, *args[1:], **options)]
        if all(each is None or each.numel() for each in subscript):  # a bad index raises here, ahead of any write
            old = aten.index.Tensor(view, subscript)
            self._undo.append(functools.partial(aten.index_put_.default, view, subscript, old))

    def roll_back(self) -> None:
        with torch.inference_mode():
            while self._undo:
                self._undo.pop()()


def _selection(op: Operator, written: Tensor, args: tuple[Any, ...]) -> Callable[..., Subscript] | None:
    """With its first operand as `out`, an operator writes what its in-place form does."""
    select = SELECTIVE.get(operators.name_of(op).removesuffix("_") + "_") if op.namespace == "aten" else None
    return select if select and written.ndim and written.is_set_to(args[0]) else None


@functools.cache
def _written(op: Operator) -> tuple[tuple[int, str], ...]:
    """The position and name of each parameter whose elements the operator may write."""
    if torch.Tag.inplace_view in op.tags:
        return ()
    named = [(position, each.name) for position, each in enumerate(operators.parameters(op))]
    return tuple(each for each in named if each in operators.written_parameters(op) or each[1] in _STATISTICS)
