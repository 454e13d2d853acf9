"""The typed SSA values of `IRBuilder`. Their operators emit instructions.

A value has a torch dtype and a number of lanes (1 for a scalar). Python numbers mix with values, and
scalars with vectors. Sizes known at compile time stay Python ints, so one piece of code serves static
and symbolic sizes. float16 and bfloat16 values are only bits: convert them with `to` before any arithmetic.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import torch

if TYPE_CHECKING:
    from firesteel.llvm.ir_builder import IRBuilder

IntValue: TypeAlias = "int | SSAValue"  # int64
Numeric: TypeAlias = "float | SSAValue"
Condition: TypeAlias = "bool | SSAValue"

HALVES = (torch.float16, torch.bfloat16)
UNSIGNED = (torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_ELEMENTS = {torch.float32: "float", torch.float64: "double", torch.bool: "i1"}


def type_text(dtype: torch.dtype, lanes: int = 1) -> str:
    element = _ELEMENTS.get(dtype) or f"i{dtype.itemsize * 8}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_suffix(dtype: torch.dtype, lanes: int = 1) -> str:
    """A type as it appears in the name of an intrinsic."""
    element = type_text(dtype).replace("float", "f32").replace("double", "f64")
    return element if lanes == 1 else f"v{lanes}{element}"


def literal(number: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if number else "false"
    if dtype in HALVES:
        return str(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).view(torch.int16).item())
    if dtype.is_floating_point:
        rounded = ctypes.c_float(number).value if dtype == torch.float32 else number
        return "0x" + struct.pack(">d", rounded).hex().upper()
    half = 1 << dtype.itemsize * 8 - 1
    return str((int(number) + half) % (2 * half) - half)


def _binary(symbol: str, *, reflected: bool = False) -> Callable[[SSAValue, Numeric], SSAValue]:
    return lambda x, y: x.builder.binary(symbol, y, x) if reflected else x.builder.binary(symbol, x, y)


def _comparison(relation: str) -> Callable[[SSAValue, Numeric], SSAValue]:
    return lambda x, y: x.builder.compare(relation, x, y)


class SSAValue:
    """A scalar or a vector. `//` and `%` truncate, as suits indices. For equality use `eq` and `ne`."""

    __slots__ = ("builder", "depth", "dtype", "lanes", "name", "number", "type")

    def __init__(
        self, builder: IRBuilder, dtype: torch.dtype, lanes: int, name: str, depth: int, number: float | None = None
    ) -> None:
        self.builder = builder
        self.dtype = dtype
        self.lanes = lanes
        self.name = name
        self.depth = depth  # of the scope that defines it
        self.number = number  # of every lane, if it is a constant
        self.type = type_text(dtype, lanes)

    def __repr__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is only known at run time: use IRBuilder.when or IRBuilder.select")

    __add__ = __radd__ = _binary("+")
    __mul__ = __rmul__ = _binary("*")
    __and__ = __rand__ = _binary("&")
    __or__ = __ror__ = _binary("|")
    __xor__ = _binary("^")
    __lshift__ = _binary("<<")
    __rshift__ = _binary(">>")
    __sub__ = _binary("-")
    __rsub__ = _binary("-", reflected=True)
    __truediv__ = _binary("/")
    __rtruediv__ = _binary("/", reflected=True)
    __floordiv__ = _binary("//")
    __rfloordiv__ = _binary("//", reflected=True)
    __mod__ = _binary("%")
    __rmod__ = _binary("%", reflected=True)
    __lt__ = _comparison("lt")
    __le__ = _comparison("le")
    __gt__ = _comparison("gt")
    __ge__ = _comparison("ge")
    eq = _comparison("eq")
    ne = _comparison("ne")

    def __neg__(self) -> SSAValue:
        if self.dtype.is_floating_point:
            return self.builder.pure(self.dtype, self.lanes, f"fneg {self}", self)
        return 0 - self

    def __invert__(self) -> SSAValue:
        return self ^ -1

    def __abs__(self) -> SSAValue:
        if self.dtype.is_floating_point:
            return self.builder.elementwise("fabs", self)
        return self if self.dtype in UNSIGNED else self.builder.select(self < 0, -self, self)

    def __getitem__(self, lane: IntValue) -> SSAValue:
        if self.lanes == 1:
            return self
        index = self.builder.value(lane)
        return self.builder.pure(self.dtype, 1, f"extractelement {self}, {index}", self, index)

    def to(self, dtype: torch.dtype) -> SSAValue:
        """Convert as `Tensor.to` does."""
        return _convert(self, dtype)

    def view(self, dtype: torch.dtype) -> SSAValue:
        """Reinterpret the bits as another dtype. The lanes change with the element's size, as in `Tensor.view`."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        if type_text(dtype, lanes) == self.type:
            return SSAValue(self.builder, dtype, lanes, self.name, self.depth)
        return self.builder.pure(dtype, lanes, f"bitcast {self} to {type_text(dtype, lanes)}", self)


class PrefixMask(SSAValue):
    """The mask of the first `count` lanes."""

    __slots__ = ("count",)

    def __init__(self, mask: SSAValue, count: IntValue) -> None:
        super().__init__(mask.builder, mask.dtype, mask.lanes, mask.name, mask.depth)
        self.count = count


@dataclass(slots=True, eq=False, repr=False)
class PointerValue:
    """An address and the dtype of its elements. Adding to it counts in elements."""

    builder: IRBuilder
    dtype: torch.dtype
    name: str
    depth: int
    type = "ptr"

    def __repr__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, elements: IntValue) -> PointerValue:
        if isinstance(elements, int) and elements == 0:
            return self
        offset = self.builder.value(elements)
        text = f"getelementptr {type_text(stored_as(self.dtype))}, {self}, {offset}"
        return PointerValue(self.builder, self.dtype, *self.builder.define(text, self, offset))

    def view(self, dtype: torch.dtype) -> PointerValue:
        return PointerValue(self.builder, dtype, self.name, self.depth)

    @property
    def address(self) -> SSAValue:
        return self.builder.pure(torch.int64, 1, f"ptrtoint {self} to i64", self)


class Variable:
    """A value that changes, such as an accumulator that a loop carries. It lives in a register."""

    def __init__(self, builder: IRBuilder, initial: SSAValue) -> None:
        self._builder = builder
        self._like = initial
        self._slot = builder.allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> SSAValue:
        like = self._like
        return self._builder.effect(like.dtype, like.lanes, f"load {like.type}, ptr {self._slot}")

    @value.setter
    def value(self, new: Numeric) -> None:
        value = self._builder.value(new, self._like.dtype, self._like.lanes)
        self._builder.emit(f"store {value}, ptr {self._slot}")


def may_be_ragged(count: object, size: int) -> bool:
    return not isinstance(count, int) or count % size != 0


def stored_as(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype == torch.bool else dtype


# Conversions, with the results of `Tensor.to`


def _convert(x: SSAValue, dtype: torch.dtype) -> SSAValue:
    if x.dtype == dtype:
        return x
    if x.dtype in HALVES:
        return _widen(x).to(dtype)
    if dtype in HALVES:
        return _narrow(x.to(torch.float32), dtype)
    if dtype == torch.bool:
        return x.ne(0)
    if x.dtype.is_floating_point:
        if dtype.is_floating_point:
            return _cast("fpext" if dtype == torch.float64 else "fptrunc", x, dtype)
        return _truncate(x, dtype)
    if dtype.is_floating_point:
        return _cast("uitofp" if x.dtype in UNSIGNED else "sitofp", x, dtype)
    if x.dtype == torch.bool or x.dtype.itemsize < dtype.itemsize:
        return _cast("zext" if x.dtype in UNSIGNED else "sext", x, dtype)
    return x.view(dtype) if x.dtype.itemsize == dtype.itemsize else _cast("trunc", x, dtype)


def _cast(instruction: str, x: SSAValue, dtype: torch.dtype) -> SSAValue:
    return x.builder.pure(dtype, x.lanes, f"{instruction} {x} to {type_text(dtype, x.lanes)}", x)


def _truncate(x: SSAValue, dtype: torch.dtype) -> SSAValue:
    """C leaves values out of range undefined, so eager gives what the processor's instruction gives."""
    b = x.builder
    # A float32 beyond int32 is a multiple of 256, and so is x86's result for it. Vectors of int64 would be far slower.
    is_same_in_int32 = b.machine.is_x86 and (x.dtype, dtype) == (torch.float32, torch.uint8)
    wide = torch.int64 if dtype.itemsize == 8 or (dtype in UNSIGNED and not is_same_in_int32) else torch.int32
    if b.machine.is_x86:
        lowest = torch.iinfo(wide).min
        whole = b.select(abs(x) < -float(lowest), _cast("fptosi", x, wide), lowest)
    else:
        name = f"llvm.fptosi.sat.{type_suffix(wide, x.lanes)}.{type_suffix(x.dtype, x.lanes)}"
        whole = b.intrinsic(name, wide, x.lanes, x)
    return whole.to(dtype)


def _half_type(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"


def _widen(x: SSAValue) -> SSAValue:
    if x.dtype == torch.bfloat16:
        return (x.view(torch.uint16).to(torch.uint32) << 16).view(torch.float32)
    half = _half_type(x.lanes)
    name, _ = x.builder.define(f"bitcast {x} to {half}", x)
    return x.builder.pure(torch.float32, x.lanes, f"fpext {half} {name} to {type_text(torch.float32, x.lanes)}", x)


def _narrow(x: SSAValue, dtype: torch.dtype) -> SSAValue:
    b = x.builder
    if dtype == torch.bfloat16:
        # Round to even in integers: for LLVM's own bfloat type it would call a helper that the host may lack.
        bits = x.view(torch.uint32)
        rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
        return b.select(x.ne(x), 0x7FC0, rounded).to(torch.uint16).view(dtype)
    half = _half_type(x.lanes)
    name, _ = b.define(f"fptrunc {x} to {half}", x)
    return b.pure(dtype, x.lanes, f"bitcast {half} {name} to {type_text(dtype, x.lanes)}", x)
