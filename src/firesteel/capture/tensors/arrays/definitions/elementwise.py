"""Ufuncs, and the other functions that work element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel.capture.tensors.arrays.definitions.table import (
    WIDE_UNSIGNED,
    Call,
    Operand,
    assert_all,
    defines,
    require,
)


class Ufunc(NamedTuple):
    """A function of operands that have the result's dtype, and the floating-point errors that it can have."""

    function: Callable[..., Tensor]
    nans: bool = False
    over: bool = False
    pole: Callable[..., Tensor] | None = None  # where an infinity is a division by zero

    def __call__(self, call: Call, *operands: Operand) -> Tensor:
        require(call.dtype not in WIDE_UNSIGNED, f"computes in {call.dtype}")
        given = [call.cast(each) for each in operands]
        pole = self.pole and partial(self.pole, *given)
        result = self.function(*given)
        if self.over and "over" in call.reported and not (result.is_floating_point() or result.dtype is torch.bool):
            self._screen_integers(result, given, operands[-1])
        return call.screen(result, given, nans=self.nans, over=self.over, pole=pole)

    def _screen_integers(self, result: Tensor, given: list[Tensor], last: Operand) -> None:
        """NumPy reports that a scalar wraps round. Of arrays it reports only the least number divided by -1."""
        limits = torch.iinfo(result.dtype)
        if not result.dim():
            unbounded = self.function(*[each.double() for each in given])
            assert_all((unbounded - result.double()).abs() < limits.max / 2)
        elif self.pole and limits.min and (type(last) is not int or last == -1):
            assert_all((given[0] != limits.min) | (given[1] != -1))


def _keeping_nans(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *rest: torch.where(x != x, x, function(x, *rest))


def _on_floats(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x) if x.is_floating_point() else x


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    """A zero too has the sign of the divisor."""
    return torch.remainder(a, b).copysign(b) if a.is_floating_point() else torch.remainder(a, b)


def _reciprocal(x: Tensor) -> Tensor:
    require(x.is_floating_point(), "is given integers")
    return x.reciprocal()


def _by_zero(*operands: Tensor) -> Tensor:
    return operands[-1] == 0


_ARITHMETIC = partial(Ufunc, nans=True, over=True)
UFUNCS: dict[str, Ufunc] = {
    "add": _ARITHMETIC(torch.add),
    "subtract": _ARITHMETIC(torch.sub),
    "multiply": _ARITHMETIC(torch.mul),
    "divide": _ARITHMETIC(torch.div, pole=_by_zero),
    "floor_divide": _ARITHMETIC(torch.floor_divide, pole=_by_zero),
    "reciprocal": _ARITHMETIC(_reciprocal, pole=_by_zero),
    "remainder": Ufunc(_remainder, nans=True),
    "square": Ufunc(lambda x: x * x, over=True),
    "absolute": Ufunc(lambda x: x if x.dtype is torch.bool else x.abs()),
    "fabs": Ufunc(torch.abs),
    "positive": Ufunc(lambda x: x),
    "conjugate": Ufunc(lambda x: x),
    "sign": Ufunc(_keeping_nans(torch.sign)),
    "heaviside": Ufunc(_keeping_nans(torch.heaviside)),
    "rint": Ufunc(torch.round),
    "invert": Ufunc(torch.bitwise_not),
    "left_shift": Ufunc(torch.bitwise_left_shift),
    "right_shift": Ufunc(torch.bitwise_right_shift),
    "radians": Ufunc(torch.deg2rad),
    "degrees": Ufunc(torch.rad2deg, over=True),
    "log1p": Ufunc(torch.log1p, nans=True, pole=lambda x: x == -1),
    "arctanh": Ufunc(torch.atanh, nans=True, pole=lambda x: x.abs() == 1),
    **{name: Ufunc(_on_floats(getattr(torch, name))) for name in ("floor", "ceil", "trunc")},
    **{name: Ufunc(getattr(torch, name), nans=True, pole=_by_zero) for name in ("log", "log2", "log10")},
    **{name: Ufunc(getattr(torch, name), over=True) for name in "exp exp2 expm1 sinh cosh hypot rad2deg".split()},
    **{name: Ufunc(getattr(torch, name), nans=True) for name in "sqrt sin cos tan arcsin arccos arccosh fmod".split()},
    **{
        name: Ufunc(getattr(torch, name))
        for name in """negative maximum minimum fmax fmin copysign tanh arctan arctan2 arcsinh deg2rad logaddexp
        logaddexp2 bitwise_and bitwise_or bitwise_xor""".split()
    },
}


def _ufunc(ufunc: Ufunc | Callable[..., Tensor]) -> Callable[..., Tensor]:
    def definition(call: Call, *operands: Operand) -> Tensor:
        return ufunc(call, *operands)

    return definition


def _compare(function: Callable[..., Tensor], call: Call, *operands: Operand) -> Tensor:
    dtype = call.common
    assert dtype is not None
    require(torch.uint64 not in (getattr(each, "dtype", None) for each in operands), "is given uint64")
    is_narrow = dtype in WIDE_UNSIGNED or not all(isinstance(each, Tensor) for each in operands)
    if is_narrow and not dtype.is_floating_point:  # a Python int need not fit the array's dtype here
        dtype = torch.int64
    return function(*[call.cast(each, dtype) for each in operands])


def _logical(function: Callable[..., Tensor], call: Call, *operands: Operand) -> Tensor:
    return function(*[call.cast(each, torch.bool) for each in operands])


for _name, _each in UFUNCS.items():
    defines(_name, any_size=True)(_ufunc(_each))
for _name in "not_equal less less_equal greater greater_equal isnan isinf isfinite isposinf isneginf signbit".split():
    defines(_name, any_size=True)(_ufunc(partial(_compare, getattr(torch, _name))))
defines("equal", any_size=True)(_ufunc(partial(_compare, torch.eq)))
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    defines(_name, any_size=True)(_ufunc(partial(_logical, getattr(torch, _name))))


@defines("power float_power", any_size=True)
def power(call: Call, base: Operand, exponent: Operand) -> Tensor:
    require(call.dtype not in WIDE_UNSIGNED, f"computes in {call.dtype}")
    x, y = call.cast(base), call.cast(exponent)
    is_constant = type(exponent) in (int, float)  # of which torch makes products and roots, as NumPy does
    if not (is_constant or x.is_floating_point()):
        assert_all(y >= 0)
    if is_constant and exponent == -0.5:  # torch takes a root, which keeps the sign of these two
        x = torch.where((x == 0) | (x == -math.inf), x.abs(), x)
    is_exact = is_constant and (x.itemsize == 8 or exponent * 2 % 1 == 0)
    return call.screen(torch.pow(x, exponent if is_exact else y), [x, y], pole=lambda: x == 0)


@defines("divmod", any_size=True)
def divide_with_remainder(call: Call, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    return UFUNCS["floor_divide"](call, a, b), UFUNCS["remainder"](call, a, b)


@defines("where", any_size=True)
def where(call: Call, condition: Tensor, x: Operand | None = None, y: Operand | None = None) -> Any:
    if x is None or y is None:
        return condition.nonzero().unbind(1)
    return torch.where(condition.to(torch.bool), call.cast(x), call.cast(y))


@defines("clip", any_size=True)
def clip(
    call: Call,
    a: Tensor,
    a_min: Operand | None = None,
    a_max: Operand | None = None,
    out: None = None,
    *,
    min: Operand | None = None,
    max: Operand | None = None,
) -> Tensor:
    x = call.cast(a)
    for bound, apply in ((a_min, torch.maximum), (min, torch.maximum), (a_max, torch.minimum), (max, torch.minimum)):
        x = x if bound is None else apply(x, call.cast(bound))
    return x


@defines("round around", any_size=True)
def round_to(call: Call, a: Tensor, decimals: int = 0, out: None = None) -> Tensor:
    if not a.is_floating_point():
        require(decimals >= 0, "rounds integers")
        return a
    require(decimals == 0 or a.itemsize > 2, "rounds float16 to decimals")
    return call.screen(torch.round(a, decimals=int(decimals)), [a], nans=False) if decimals else a.round()


@defines("nan_to_num", any_size=True)
def nan_to_num(call: Call, x: Tensor, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    require(call.orders[0] is not None, "works in place")
    return torch.nan_to_num(x, nan, posinf, neginf)


@defines("isclose", any_size=True)
def isclose(call: Call, a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Any:
    dtypes = {each.dtype for each in (a, b) if isinstance(each, Tensor)}
    require(len(dtypes) == 1 and call.common in dtypes & {torch.float32, torch.float64}, "is given mixed dtypes")
    x, y = call.cast(a, call.common), call.cast(b, call.common)
    close = ((x - y).abs() <= atol + rtol * y.abs()) & (y.abs() < math.inf) | (x == y)
    return close | (x.isnan() & y.isnan()) if equal_nan else close


@defines("astype")
def astype(call: Call, x: Tensor, dtype: None = None, order: str = "K") -> Tensor:
    return call.cast(x)
