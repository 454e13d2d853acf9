"""The table of definitions, what each is told of its call, and the one function by which a graph calls them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from firesteel.capture.interpreter.exits import GraphBreak
from firesteel.runtime.ops.screening import is_clean, screened
from firesteel.torch_api.autograd import autocast_disabled

aten = torch.ops.aten
T = TypeVar("T")

# A parameter's annotation says how an array-like argument is converted.
Operand: TypeAlias = Tensor | float  # a Python number stays one, since it does not widen an array's dtype
Tensors: TypeAlias = Sequence[Tensor]
Data: TypeAlias = Operand | Sequence[Any] | slice  # nested in any way, and taken as it is
Axes: TypeAlias = int | Sequence[int] | None

WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # torch can hold and convert these, and little else


class Uncovered(GraphBreak):
    """A definition does not cover this use. The reason is to follow the function's name."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Uncovered(reason)


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    any_size: bool  # its dtypes and layouts follow from which sizes are 0, 1 or more

    @cached_property
    def signature(self) -> inspect.Signature:
        """NumPy's parameters, as far as they are covered."""
        whole = inspect.signature(self.function, eval_str=True)
        return whole.replace(parameters=list(whole.parameters.values())[1:])


DEFINITIONS: dict[str, Definition] = {}


def defines(names: str, *, any_size: bool = False) -> Callable[[T], T]:
    """Register `function(call, *arguments)` for NumPy's functions and for the methods of the same names."""

    def register(function: Any) -> Any:
        DEFINITIONS.update(dict.fromkeys(names.split(), Definition(function, any_size)))
        return function

    return register


class Call(NamedTuple):
    """What NumPy has said of a call in its dry run, and the error state under which it is made."""

    dtypes: Sequence[torch.dtype]  # of the results
    orders: Sequence[Sequence[int] | None]  # each result's axes, outermost first; None for a view
    common: torch.dtype | None  # the promoted type of the operands
    reported: Sequence[str]  # the floating-point errors that are not ignored
    raises: bool  # some of those do more than warn

    @property
    def dtype(self) -> torch.dtype:
        return self.dtypes[0]

    def cast(self, x: Operand, dtype: torch.dtype | None = None) -> Tensor:
        """Convert to `dtype`, or else to that of the result."""
        dtype = dtype or self.dtype
        if not isinstance(x, Tensor):
            return torch.full((), x, dtype=dtype, device="cpu")
        if not x.is_floating_point() or dtype in (x.dtype, torch.bool):
            return x.to(dtype)
        if dtype.is_floating_point:
            return x.to(dtype) if dtype.itemsize > x.itemsize else self.screen(x.to(dtype), [x], nans=False)
        limits = torch.iinfo(dtype)  # beyond which each library has its own answer, whatever the error state
        wide = x.float() if x.itemsize < 4 else x
        fitting = torch.where((wide > float(limits.min - 1)) & (wide < float(limits.max + 1)), wide, torch.nan)
        return self._check(fitting, [], None, nans=True, infinities=False).to(dtype)

    def screen(
        self, result: Tensor, operands: Tensors = (), *, nans: bool = True, over: bool = True, pole: Any = None
    ) -> Tensor:
        """Fail where NumPy reports an error. An infinity is a division by zero where `pole()` holds, or an overflow."""
        if not result.is_floating_point():
            return result
        nans &= "invalid" in self.reported
        overflows, divides = over and "over" in self.reported, pole is not None and "divide" in self.reported
        if not (nans or overflows or divides):
            return result
        excused = None
        if pole is not None and over and overflows != divides:
            excused = pole() if overflows else ~pole()
        return self._check(result, operands, excused, nans=nans, infinities=overflows or divides)

    def _check(self, result: Tensor, operands: Tensors, excused: Tensor | None, **checks: bool) -> Tensor:
        if not self.raises:
            return screened(result, list(operands), excused, **checks)
        assert_all(is_clean(result, operands, excused, **checks))
        return result


def assert_all(condition: Tensor) -> None:
    """Leave the segment to NumPy unless this holds."""
    aten._assert_async(condition.all())


def axis_of(axis: int, rank: int) -> int:
    return int(axis) % max(rank, 1)


def with_axis(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """Return an array and the axis to work along. Without an axis, NumPy flattens the array."""
    return (x.reshape(-1), 0) if axis is None or not x.dim() else (x, axis_of(axis, x.dim()))


def sizes_of(shape: Any) -> list[Any]:
    return list(shape) if isinstance(shape, (tuple, list)) else [shape]


def axes_of(axes: Axes, rank: int) -> list[int]:
    return list(range(rank)) if axes is None else [axis_of(axis, rank) for axis in sizes_of(axes)]


def numpy_call(name: str, facts: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a definition, and give each new result NumPy's dtype and layout. `facts` are the fields of a `Call`."""
    call = Call(*facts)
    with autocast_disabled():
        found = DEFINITIONS[name].function(call, *args, **kwargs)
    if found is None:
        return None
    results = [found] if isinstance(found, Tensor) else found
    require(len(results) == len(call.orders), "has another number of results")
    return tuple(map(_as_numpy_has_it, results, call.dtypes, call.orders))


def _as_numpy_has_it(result: Tensor, dtype: torch.dtype, order: Sequence[int] | None) -> Tensor:
    if order is None:
        return result
    require(result.dim() == len(order), "has another number of dimensions")
    if list(order) == sorted(order):
        return result.to(dtype, memory_format=torch.contiguous_format, copy=True)
    dense = result.permute(list(order)).to(dtype, memory_format=torch.contiguous_format, copy=True)
    return dense.permute([list(order).index(axis) for axis in range(len(order))])
