"""The functions that make arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.capture.tensors.arrays.definitions.table import Call, Data, Operand, defines, require, sizes_of
from firesteel.support.trees import leaves


def _assembled(call: Call, data: Any) -> Tensor:
    if not isinstance(data, (tuple, list)):
        return call.cast(data)
    if all(type(each) in (bool, int, float) for each in leaves(data)):
        return torch.tensor(data, dtype=call.dtype, device="cpu")
    return torch.stack([_assembled(call, each) for each in data])


@defines("array asarray asanyarray ascontiguousarray asfortranarray")
def array(call: Call, object: Data, dtype: None = None, order: str | None = None, *, ndmin: int = 0) -> Tensor:
    made = _assembled(call, object)
    rank = max(ndmin, len(call.orders[0] or ()))
    return made[(None,) * (rank - made.dim())] if rank > made.dim() else made


def _filled(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def definition(call: Call, shape: Any, dtype: None = None, order: str = "C") -> Tensor:
        return factory(sizes_of(shape), dtype=call.dtype, device="cpu")

    return definition


def _filled_like(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def definition(call: Call, a: Tensor, dtype: None = None, order: str = "K") -> Tensor:
        return factory(a.shape, dtype=call.dtype, device="cpu")

    return definition


for _name in ("zeros", "ones", "empty"):
    defines(_name)(_filled(getattr(torch, _name)))
    defines(f"{_name}_like", any_size=True)(_filled_like(getattr(torch, _name)))


@defines("full")
def full(call: Call, shape: Any, fill_value: Operand, dtype: None = None, order: str = "C") -> Tensor:
    return call.cast(fill_value).expand(sizes_of(shape))


@defines("full_like", any_size=True)
def full_like(call: Call, a: Tensor, fill_value: Operand, dtype: None = None, order: str = "K") -> Tensor:
    return call.cast(fill_value).expand(a.shape)


def _count_up(count: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.arange(count, dtype=dtype, device="cpu")


@defines("arange")
def arange(call: Call, start: Any = None, stop: Any = None, step: Any = None, dtype: None = None) -> Tensor:
    start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
    step = 1 if step is None else step
    if all(isinstance(each, (int, torch.SymInt)) for each in (start, stop, step)):
        return _count_up(torch.sym_max(-((start - stop) // step), 0)) * step + start
    require(call.dtype in (torch.float32, torch.float64), "has float bounds and a narrow dtype")
    start, stop, step = float(start), float(stop), float(step)
    first, second = call.cast(start), call.cast(start + step)
    places = _count_up(max(math.ceil((stop - start) / step), 0), call.dtype)
    return torch.where(places == 1, second, first + places * (second - first))


@defines("linspace")
def linspace(call: Call, start: Operand, stop: Operand, num: Any = 50, endpoint: bool = True) -> Tensor:
    require(not any(isinstance(each, Tensor) and each.dim() for each in (start, stop)), "has arrays for its ends")
    require(call.common is None or call.common.itemsize == 8 or not call.common.is_floating_point, "has narrow ends")
    first, last, places = call.cast(start, torch.float64), call.cast(stop, torch.float64), _count_up(num)
    points = places * ((last - first) / torch.sym_max(num - int(endpoint), 1)) + first
    points = call.screen(torch.where((places == num - 1) & (places > 0), last, points) if endpoint else points)
    return call.cast(points if call.dtype.is_floating_point else points.floor())


def _offsets(rows: Any, columns: Any) -> Tensor:
    """Return the number of each element's diagonal."""
    return _count_up(rows if columns is None else columns) - _count_up(rows)[:, None]


@defines("eye")
def eye(call: Call, N: Any, M: Any = None, k: int = 0, dtype: None = None) -> Tensor:
    return _offsets(N, M) == k


@defines("identity")
def identity(call: Call, n: Any, dtype: None = None) -> Tensor:
    return _offsets(n, n) == 0


@defines("tri")
def tri(call: Call, N: Any, M: Any = None, k: int = 0, dtype: None = None) -> Tensor:
    return _offsets(N, M) <= k


@defines("tril", any_size=True)
def tril(call: Call, m: Tensor, k: int = 0) -> Tensor:
    return m.tril(k)


@defines("triu", any_size=True)
def triu(call: Call, m: Tensor, k: int = 0) -> Tensor:
    return m.triu(k)


@defines("diag")
def diag(call: Call, v: Tensor, k: int = 0) -> Tensor:
    return v.diagonal(k) if v.dim() == 2 else v.diag_embed(k)


@defines("meshgrid", any_size=True)
def meshgrid(call: Call, *xi: Tensor, indexing: str = "xy") -> Sequence[Tensor]:
    require(None not in call.orders, "gives views")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [x.reshape([-1 if each == axis else 1 for each in range(len(xi))]) for x, axis in zip(xi, axes)]
    return torch.broadcast_tensors(*lines)
