"""Rolls back the writes of a graph that runs operator by operator, and leaves all other elements alone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from firesteel.support.trees import leaves
from firesteel.torch_api import operators
from firesteel.torch_api.autograd import is_ordinary
from firesteel.torch_api.dispatch_modes import Observer
from firesteel.torch_api.operators import Operator
from firesteel.torch_api.tracing import storage_key

aten = torch.ops.aten
Subscript: TypeAlias = Sequence[Tensor | None]
_STATISTICS = "running_mean", "running_var"  # which norms write, whatever their schemas say


def is_loggable(tensor: object) -> bool:
    """Tell whether each write to a tensor is an ATen call that names its storage."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_quantized) and is_ordinary(tensor)


class UndoLog(Observer):
    """While it is active, it logs the old values of the elements that ATen calls write in some tensors' storages."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self._storages = set(map(storage_key, tensors))
        self._undo: list[Callable[[], object]] = []

    def observe(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operators.written_parameters(op) and operators.is_composite(op):  # as inference mode leaves them
            with self:
                return operators.expand_composite(op, args, kwargs, symbolic=False)
        for position, name in _written_parameters(op):
            value = args[position] if position < len(args) else kwargs.get(name)
            for tensor in leaves(value, Tensor):
                if is_loggable(tensor) and storage_key(tensor) in self._storages:
                    self._log(aten.alias.default(tensor), op, args, kwargs)
        return op(*args, **kwargs)

    def _log(self, view: Tensor, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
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
    """Find the rule for the elements that a call writes. With `out` as its first operand, it counts as in-place."""
    select = SELECTIVE.get(operators.name_of(op).removesuffix("_") + "_") if op.namespace == "aten" else None
    return select if select and written.ndim and written.is_set_to(args[0]) else None


@functools.cache
def _written_parameters(op: Operator) -> tuple[tuple[int, str], ...]:
    """Return the position and name of each parameter whose elements the operator may write."""
    if torch.Tag.inplace_view in op.tags:
        return ()
    named = [(position, each.name) for position, each in enumerate(operators.parameters(op))]
    return tuple(each for each in named if each in operators.written_parameters(op) or each[1] in _STATISTICS)


# Which elements a call writes


def _by_indices(tensor: Tensor, indices: Subscript, *_: Any, **__: Any) -> Subscript:
    return indices


def _along_axis(tensor: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Subscript:
    return [*[None] * (dim % tensor.ndim), index]


def _scattered(tensor: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Subscript:
    index = torch.atleast_1d(index)
    grid = list(torch.meshgrid([torch.arange(size, device=index.device) for size in index.shape], indexing="ij"))
    grid[dim % len(grid)] = index
    return grid


def _flat(tensor: Tensor, index: Tensor, *_: Any, **__: Any) -> Subscript:
    return torch.unravel_index(index % max(tensor.numel(), 1), tensor.shape)


def _masked(tensor: Tensor, mask: Tensor, *_: Any, **__: Any) -> Subscript:
    return [mask.expand(tensor.shape)]


def _outside(triangle: Callable[..., Tensor]) -> Callable[..., Subscript]:
    return lambda tensor, diagonal=0: [~triangle(tensor.new_ones(tensor.shape, dtype=torch.bool), diagonal)]


def _renormed(table: Tensor, rows: Tensor, largest: float, order: float) -> Subscript:
    return [rows[torch.linalg.vector_norm(table[rows], order, dim=-1) > largest]]


# The operators that write only some elements of their first argument. Each function takes the same arguments,
# and returns the subscript of those elements.
SELECTIVE: dict[str, Callable[..., Subscript]] = {
    "index_put_": _by_indices,
    "_index_put_impl_": _by_indices,
    "index_add_": _along_axis,
    "index_copy_": _along_axis,
    "index_fill_": _along_axis,
    "index_reduce_": _along_axis,
    "scatter_": _scattered,
    "scatter_add_": _scattered,
    "scatter_reduce_": _scattered,
    "masked_fill_": _masked,
    "masked_scatter_": _masked,
    "put_": _flat,
    "tril_": _outside(torch.tril),
    "triu_": _outside(torch.triu),
    "embedding_renorm_": _renormed,
}
