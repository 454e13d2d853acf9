"""Subscripts, and the other functions that read or write chosen elements."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from firesteel.capture.tensors.arrays.definitions.table import Call, Data, Operand, aten, axis_of, defines, require

Indices = list[Tensor | None]


def _as_index(item: Any) -> Any:
    """torch would take uint8 for a mask."""
    if isinstance(item, (tuple, list)):
        item = torch.tensor(item, dtype=None if item else torch.int64, device="cpu")
    is_mask = isinstance(item, Tensor) and item.dtype is torch.bool
    require(type(item) is not bool and (not is_mask or item.dim()), "has a lone bool in its subscript")
    return item.to(torch.int64) if isinstance(item, Tensor) and not is_mask else item


def _width(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype is torch.bool:
        return item.dim()
    return 0 if item is None or item is ... else 1


def _sliced(x: Tensor, axis: int, part: slice, *, is_written: bool) -> Tensor:
    start, stop, step = part.start, part.stop, 1 if part.step is None else part.step
    if step < 0:
        require(not is_written, "writes through a negative step")
        x, step = x.flip(axis), -step
        start, stop = (None if each is None else -1 - each for each in (start, stop))
    return x if start is None and stop is None and step == 1 else aten.slice(x, axis, start, stop, step)


def _basic(x: Tensor, key: Any, *, is_written: bool = False) -> tuple[Tensor, Indices]:
    """Apply the basic part of a subscript. Return the view, and the advanced indices for its axes, if it has any."""
    items = list(map(_as_index, key if isinstance(key, tuple) else [key]))
    is_advanced = any(isinstance(each, Tensor) for each in items)
    skipped = x.dim() - sum(map(_width, items))
    axis = 0
    indices: Indices = []
    for position, item in enumerate(items):
        if isinstance(item, Tensor):
            indices.append(item)
        elif item is ...:
            require(skipped or not is_advanced or position in (0, len(items) - 1), "has an ellipsis for no axes")
            indices += [None] * skipped
            axis += skipped
        elif item is None:
            x = x.unsqueeze(axis)
            indices.append(None)
            axis += 1
        elif isinstance(item, slice):
            x = _sliced(x, axis, item, is_written=is_written)
            indices.append(None)
        elif is_advanced:  # beside an array, an int too decides where the indexed axes go
            indices.append(torch.full((), item, dtype=torch.int64, device="cpu"))
        else:
            x = x.select(axis, item)
            continue
        axis += _width(item)
    return x, indices if is_advanced else []


@defines("ndarray.__getitem__")
def get_item(call: Call, a: Tensor, key: Data) -> Tensor:
    view, indices = _basic(a, key)
    return aten.index.Tensor(view, indices) if indices else aten.alias(view)


def _written(call: Call, target: Tensor, value: Operand, rank: int) -> Tensor:
    """NumPy reads all of a value before it writes, and drops its leading axes of size 1."""
    new = call.cast(value, target.dtype).clone()
    while new.dim() > rank:
        new = new.view(new.shape[1:])
    return new


@defines("ndarray.__setitem__")
def set_item(call: Call, a: Tensor, key: Data, value: Operand) -> None:
    view, indices = _basic(a, key, is_written=True)
    if indices:
        unshared = [None if each is None else each.clone() for each in indices]
        aten.index_put_(view, unshared, call.cast(value, a.dtype).clone())
    else:
        view.copy_(_written(call, a, value, view.dim()))


@defines("copyto ndarray.fill")
def fill(call: Call, dst: Tensor, src: Operand) -> None:
    dst.copy_(_written(call, dst, src, dst.dim()))


@defines("add.at")
def add_at(call: Call, a: Tensor, indices: Data, b: Operand) -> None:
    view, chosen = _basic(a, indices, is_written=True)
    require(chosen, "has no array of indices")
    common = torch.promote_types(a.dtype, b.dtype) if isinstance(b, Tensor) else torch.result_type(a, b)
    require(common is a.dtype, "narrows what it adds")
    aten.index_put_(view, chosen, call.cast(b, a.dtype).clone(), True)


@defines("take")
def take(call: Call, a: Tensor, indices: Tensor, axis: int | None = None) -> Tensor:
    x, axis = (a.reshape(-1), 0) if axis is None else (a, axis_of(axis, a.dim()))
    return aten.index.Tensor(x, [*[None] * axis, indices.to(torch.int64)])


@defines("take_along_axis")
def take_along_axis(call: Call, arr: Tensor, indices: Tensor, axis: int | None = -1) -> Tensor:
    x, axis = (arr.reshape(-1), 0) if axis is None else (arr, axis_of(axis, arr.dim()))
    grid = [torch.arange(size, device="cpu").view(-1, *[1] * (x.dim() - 1 - at)) for at, size in enumerate(x.shape)]
    return aten.index.Tensor(x, [*grid[:axis], indices.to(torch.int64), *grid[axis + 1 :]])


@defines("nonzero", any_size=True)
def nonzero(call: Call, a: Tensor) -> tuple[Tensor, ...]:
    return a.nonzero().unbind(1)


@defines("flatnonzero", any_size=True)
def flatnonzero(call: Call, a: Tensor) -> Tensor:
    return a.reshape(-1).nonzero().squeeze(1)


@defines("argwhere", any_size=True)
def argwhere(call: Call, a: Tensor) -> Tensor:
    return a.nonzero()
