"""Reductions, scans and sorting. A sum that is not finite leaves the segment to NumPy, which knows whether to warn."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from firesteel.capture.interpreter.exits import RunInCPython
from firesteel.capture.tensors.arrays.definitions.table import (
    WIDE_UNSIGNED,
    Axes,
    Call,
    Operand,
    assert_all,
    axes_of,
    axis_of,
    defines,
    require,
    with_axis,
)
from firesteel.torch_api.symbolic import hint_of

SHORT = 4  # elements of an axis that is added up slice by slice, so that the sum fuses as a pointwise operator
# NumPy sums in pairs only along the innermost axes. Past so many other terms, its error shows against a good sum.
MOST_IN_A_ROW = {torch.float16: 1 << 4, torch.float32: 1 << 14}
MOST_SORTED = 1 << 14  # elements, past which NumPy's own vector sort wins


def _is_known_over(count: Any, limit: float) -> bool:
    return hint_of(count) is not None and bool(count > limit)


def _require_accuracy(dtype: torch.dtype, terms: Any) -> None:
    if dtype in MOST_IN_A_ROW and _is_known_over(terms, MOST_IN_A_ROW[dtype]):
        raise RunInCPython


def _terms_in_a_row(x: Tensor, axes: list[int]) -> Any:
    strides = [math.inf if stride is None else stride for stride in map(hint_of, x.stride())]
    outwards = [axis for axis in sorted(range(x.dim()), key=strides.__getitem__) if _is_known_over(x.shape[axis], 1)]
    return math.prod(x.shape[axis] for axis in itertools.dropwhile(axes.__contains__, outwards) if axis in axes)


def _reduce(function: Callable[..., Tensor], x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """torch takes no axes to mean all of them, so those get one of size 1."""
    axes = axes_of(axis, x.dim()) if x.dim() else []
    return function(x, axes, bool(keepdims)) if axes else function(x.unsqueeze(-1), [-1], False)


def _add_up(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    if x.dtype in MOST_IN_A_ROW:
        _require_accuracy(x.dtype, _terms_in_a_row(x, axes))
    size = x.shape[axes[0]]
    if len(axes) > 1 or type(size) is not int or not 1 < size <= SHORT or x.itemsize < 4:
        return x.sum(axes, keepdims, dtype=x.dtype)
    total = sum(x.unbind(axes[0]), start=x.new_zeros(()))
    return total.unsqueeze(axes[0]) if keepdims else total


def _multiply_out(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, keepdims, dtype=x.dtype)
    return x


def _count(x: Tensor, axis: Axes) -> Any:
    return math.prod(x.shape[each] for each in axes_of(axis, x.dim())) if x.dim() else 1


def _accumulating(call: Call, x: Tensor) -> Tensor:
    """An unsigned sum has the bits of a signed one."""
    return call.cast(x, torch.int64 if call.dtype in WIDE_UNSIGNED else call.dtype)


def _averaging(call: Call, x: Tensor) -> Tensor:
    require(call.dtype.is_floating_point, "is to compute in integers")
    return call.cast(x, torch.promote_types(call.dtype, torch.float32))


def _mean(x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return _reduce(_add_up, x, axis, keepdims) / _count(x, axis)


def _filled(x: Tensor, value: float) -> Tensor:
    return torch.where(x.isnan(), value, x) if x.is_floating_point() else x


@defines("sum", any_size=True)
def total(
    call: Call, a: Tensor, axis: Axes = None, dtype: None = None, out: None = None, keepdims: bool = False
) -> Any:
    return call.screen(_reduce(_add_up, _accumulating(call, a), axis, keepdims))


@defines("prod", any_size=True)
def prod(call: Call, a: Tensor, axis: Axes = None, dtype: None = None, out: None = None, keepdims: bool = False) -> Any:
    return call.screen(_reduce(_multiply_out, _accumulating(call, a), axis, keepdims))


@defines("mean", any_size=True)
def mean(call: Call, a: Tensor, axis: Axes = None, dtype: None = None, out: None = None, keepdims: bool = False) -> Any:
    return call.screen(_mean(_averaging(call, a), axis, keepdims))


@defines("nansum", any_size=True)
def nansum(call: Call, a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return total(call, _filled(a, 0), axis, keepdims=keepdims)


@defines("nanmean", any_size=True)
def nanmean(call: Call, a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    x = _averaging(call, a)
    counts = _reduce(torch.sum, x == x, axis, keepdims)
    assert_all(counts > 0)
    return call.screen(_reduce(_add_up, _filled(x, 0), axis, keepdims) / counts)


@defines("average", any_size=True)
def average(call: Call, a: Tensor, axis: Axes = None, weights: Tensor | None = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return mean(call, a, axis, keepdims=keepdims)
    if weights.dim() != a.dim():
        require(weights.dim() == 1, "has weights for several axes")
        (along,) = axes_of(axis, a.dim())
        weights = weights.reshape([-1 if each == along else 1 for each in range(a.dim())])
    scale = _reduce(_add_up, call.cast(weights), axis, keepdims)
    assert_all(scale != 0)
    return call.screen(_reduce(_add_up, call.cast(a) * call.cast(weights), axis, keepdims) / scale)


def _spread(finish: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def definition(
        call: Call,
        a: Tensor,
        axis: Axes = None,
        dtype: None = None,
        out: None = None,
        ddof: int = 0,
        keepdims: bool = False,
    ) -> Tensor:
        x = _averaging(call, a)
        deviations = x - _mean(x, axis, keepdims=True)
        freedom = torch.sym_max(_count(x, axis) - ddof, 0)
        return call.screen(finish(_reduce(_add_up, deviations * deviations, axis, keepdims) / freedom))

    return definition


defines("var", any_size=True)(_spread(lambda variance: variance))
defines("std", any_size=True)(_spread(torch.sqrt))


def _selecting(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def definition(call: Call, a: Tensor, axis: Axes = None, out: None = None, keepdims: bool = False) -> Tensor:
        return _reduce(function, call.cast(a), axis, keepdims)

    return definition


def _ignoring_nans(function: Callable[..., Tensor], fill: float) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
        assert_all((x == x).any(axes))
        return function(_filled(x, fill), axes, keepdims)

    return reduce


_SELECTIONS: dict[str, Callable[..., Tensor]] = {
    "max amax": torch.amax,
    "min amin": torch.amin,
    "any": torch.any,
    "all": torch.all,
    "nanmax": _ignoring_nans(torch.amax, -math.inf),
    "nanmin": _ignoring_nans(torch.amin, math.inf),
}
for _names, _function in _SELECTIONS.items():
    defines(_names, any_size=True)(_selecting(_function))


@defines("ptp", any_size=True)
def ptp(call: Call, a: Tensor, axis: Axes = None, out: None = None, keepdims: bool = False) -> Tensor:
    largest, least = (_reduce(function, a, axis, keepdims) for function in (torch.amax, torch.amin))
    return call.screen(largest - least, [largest, least])


@defines("count_nonzero", any_size=True)
def count_nonzero(call: Call, a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(torch.sum, a.to(torch.bool), axis, keepdims)


def _locating(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def definition(call: Call, a: Tensor, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> Any:
        x = a.to(torch.uint8) if a.dtype is torch.bool else a
        return function(x, axis if axis is None else int(axis), bool(keepdims))

    return definition


defines("argmax", any_size=True)(_locating(torch.argmax))
defines("argmin", any_size=True)(_locating(torch.argmin))


@defines("linalg.norm", any_size=True)
def norm(call: Call, x: Tensor, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x, axes = call.cast(x), axes_of(axis, x.dim())
    if ord in (None, "fro", "f") or (len(axes) == 1 and ord == 2):
        return call.screen(_reduce(_add_up, x * x, axes, keepdims).sqrt())
    require(len(axes) == 1, f"takes the {ord}-norm of a matrix")
    if ord in (math.inf, -math.inf):
        return _reduce(torch.amax if ord > 0 else torch.amin, x.abs(), axes, keepdims)
    require(ord >= 0, "has a negative order")
    if ord in (0, 1):
        return call.screen(_reduce(_add_up, x.abs() if ord else call.cast(x != 0), axes, keepdims))
    return call.screen(_reduce(_add_up, x.abs() ** ord, axes, keepdims) ** (1 / ord))


# Scans and differences


def _scanning(function: Callable[[Tensor, int], Tensor], *, rounds: bool) -> Callable[..., Tensor]:
    def definition(call: Call, a: Tensor, axis: int | None = None, dtype: None = None, out: None = None) -> Tensor:
        x, along = with_axis(_accumulating(call, a), axis)
        if not rounds:
            return function(x, along)
        _require_accuracy(x.dtype, x.shape[along])
        return call.screen(function(x, along))

    return definition


def _running_sum(x: Tensor, axis: int) -> Tensor:
    """NumPy starts at the first element and torch at 0, so a run that starts with -0 is left to NumPy."""
    if x.is_floating_point():
        first = x[*(slice(None),) * axis, :1]
        assert_all((first != 0) | ~first.signbit())
    return x.cumsum(axis)


defines("cumsum", any_size=True)(_scanning(_running_sum, rounds=True))
defines("cumprod", any_size=True)(_scanning(torch.cumprod, rounds=True))
defines("maximum.accumulate", any_size=True)(_scanning(lambda x, axis: x.cummax(axis).values, rounds=False))
defines("minimum.accumulate", any_size=True)(_scanning(lambda x, axis: x.cummin(axis).values, rounds=False))


@defines("diff")
def diff(call: Call, a: Tensor, n: int = 1, axis: int = -1) -> Tensor:
    before = (slice(None),) * axis_of(axis, a.dim())
    for _ in range(n):
        later, earlier = a[*before, 1:], a[*before, :-1]
        a = later != earlier if a.dtype is torch.bool else call.screen(later - earlier, [later, earlier])
    return a


# Order


def _sorted(x: Tensor, axis: int) -> Any:
    if _is_known_over(x.numel(), MOST_SORTED):
        raise RunInCPython
    return torch.sort(x, dim=axis, stable=True)


@defines("sort", any_size=True)
def sort(call: Call, a: Tensor, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Any:
    return _sorted(*with_axis(a, axis)).values


@defines("argsort", any_size=True)
def argsort(
    call: Call, a: Tensor, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Any:
    x, axis = with_axis(a, axis)
    if stable or kind in ("stable", "mergesort"):
        return torch.argsort(x, dim=axis, stable=True)
    require(x.is_floating_point(), "is not stable, and integers have ties")
    values, places = _sorted(x, axis)
    rows = values.movedim(axis, 0)
    assert_all(rows[:-1] < rows[1:])  # only NumPy knows how it orders ties
    return places


@defines("median", any_size=True)
def median(call: Call, a: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    require(not isinstance(axis, tuple), "has several axes")
    x, along = with_axis(call.cast(a), axis)
    rows = _sorted(x, along).values.movedim(along, 0)
    count = rows.shape[0]
    lower, upper = rows.select(0, (count - 1) // 2), rows.select(0, count // 2)
    middle = call.screen(torch.where(rows[-1].isnan(), rows[-1], (lower + upper) / 2))
    if not keepdims:
        return middle
    return middle.reshape([1] * a.dim()) if axis is None else middle.unsqueeze(along)


@defines("searchsorted", any_size=True)
def searchsorted(call: Call, a: Tensor, v: Tensor, side: str = "left") -> Tensor:
    edges, values = call.cast(a, call.common), call.cast(v, call.common)
    assert_all(edges[:-1] <= edges[1:])  # or else the answer depends on the steps of the search
    assert_all(edges == edges)
    return torch.searchsorted(edges.contiguous(), values.contiguous(), side=side)


@defines("bincount")
def bincount(call: Call, x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    bins = x.to(torch.int64)
    assert_all(bins >= 0)
    length = torch.sym_max(bins.max().item() + 1, minlength)
    added: Operand = 1 if weights is None else weights
    return torch.zeros(length, dtype=call.dtype, device="cpu").index_add(0, bins, call.cast(added).expand(bins.shape))
