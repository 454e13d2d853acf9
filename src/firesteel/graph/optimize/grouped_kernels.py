"""Recognizes a custom operator that is `grouped_mm`, by symbolic execution of its Python.

Its loop over `offsets.tolist()` cannot be traced. So it runs on stand-ins that have no values: rows can only be sliced
and multiplied, and offsets only compared. Whatever else it tries raises, and the operator then stays as it is.
"""

from __future__ import annotations

import dis
import itertools
from dataclasses import dataclass, field
from functools import total_ordering
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

from firesteel.support.interrupts import suppress


class _Opaque:
    def __bool__(self) -> bool:
        raise TypeError("it has no value")

    def __eq__(self, other: object) -> bool:
        raise TypeError("it has no value")

    __hash__ = None  # type: ignore[assignment]


_ROWS = _Opaque()  # their number


@total_ordering
@dataclass(eq=False)
class _Offset(_Opaque):
    groups: int  # how many that have rows lie before it

    def __eq__(self, other: object) -> bool:
        return self.groups == _groups_before(other)

    def __lt__(self, other: object) -> bool:
        return self.groups < _groups_before(other)


def _groups_before(offset: Any) -> int:
    return 0 if type(offset) is int and offset == 0 else offset.groups


@dataclass(eq=False)
class _Tensor(_Opaque):
    expression: tuple[Any, ...]  # such as ("rows of", "x", 0, 1), for the first group that has rows
    shape: tuple[Any, ...]
    dtype: torch.dtype
    writes: list[tuple[Any, ...]] = field(default_factory=list)  # to the tensor that it is a slice of
    device = torch.device("cpu")

    def size(self, axis: int) -> Any:
        return self.shape[axis]

    def __getitem__(self, key: Any) -> _Tensor:
        (name,) = self.expression
        if name == "stack" and type(key) is int:
            return _Tensor(("expert", range(self.shape[0])[key]), (), self.dtype)
        if name == "stack" or key.step is not None:
            raise TypeError("it is no run of rows")
        bounds = _groups_before(key.start), _groups_before(key.stop)
        return _Tensor(("rows of", name, *bounds), (), self.dtype, self.writes)

    def __setitem__(self, key: Any, value: _Tensor) -> None:
        self[key].copy_(value)

    def copy_(self, value: _Tensor) -> None:
        self.writes.append((self.expression, value.expression))

    def mm(self, other: _Tensor, *, out: _Tensor | None = None) -> _Tensor:
        product = _Tensor(("product", self.expression, other.expression), (), self.dtype)
        if out is not None:
            out.copy_(product)
        return product

    matmul = __matmul__ = mm

    def new_zeros(self, *sizes: Any) -> _Tensor:
        return _zeros(*sizes, dtype=self.dtype)


def _zeros(*sizes: Any, dtype: torch.dtype | None = None, device: torch.device = _Tensor.device) -> _Tensor:
    if device is not _Tensor.device:
        raise TypeError("it is on another device")
    return _Tensor(("zeros",), sizes if sizes[1:] else tuple(sizes[0]), dtype or torch.get_default_dtype())


def is_grouped_mm(kernel: FunctionType, stack: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Whether `kernel(x, stack, offsets)` is each group's product, and zeros past the last, for ascending offsets."""
    stand_in = SimpleNamespace(zeros=_zeros, mm=_Tensor.mm, matmul=_Tensor.mm)
    if kernel.__closure__ or any(kernel.__globals__.get(name, torch) is not torch for name in _globals_of(kernel)):
        return False
    names = {name: stand_in for name in _globals_of(kernel) if name in kernel.__globals__}
    function = FunctionType(kernel.__code__, names)
    count, depth, outputs = stack

    def holds(has_rows: list[bool]) -> bool:
        x, weights = _Tensor(("x",), (_ROWS, depth), dtype), _Tensor(("stack",), stack, dtype)
        ends = list(itertools.accumulate(map(int, has_rows)))
        result = function(x, weights, SimpleNamespace(tolist=lambda: list(map(_Offset, ends))))

        def write(start: int, stop: int, expert: int) -> tuple[Any, ...]:
            return ("rows of", "zeros", start, stop), ("product", ("rows of", "x", start, stop), ("expert", expert))

        wanted = [write(start, stop, expert) for expert, (start, stop) in enumerate(zip([0, *ends], ends))]
        rows, columns = result.shape
        is_zeros = (result.expression, columns, result.dtype) == (("zeros",), outputs, dtype) and rows is _ROWS
        return is_zeros and not x.writes and result.writes in (wanted, list(itertools.compress(wanted, has_rows)))

    patterns = [True], [False], [True, False], [False, True], [False, False, True, True]
    with suppress(Exception):
        return all(holds((pattern * count)[:count]) for pattern in patterns)
    return False


def _globals_of(function: FunctionType) -> set[str]:
    return {each.argval for each in dis.get_instructions(function) if each.opname == "LOAD_GLOBAL"}
