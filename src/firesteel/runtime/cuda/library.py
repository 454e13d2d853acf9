"""Triton functions that generated kernels call."""

import triton
import triton.language as tl


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def row_max(block: tl.tensor) -> tl.tensor:
    """`tl.max` ignores NaN. So reduce integers that are ordered as the floats are, with NaN the greatest."""
    if block.dtype == tl.float64:
        return _row_max(block, tl.int64, 0x7FFFFFFFFFFFFFFF)
    else:
        return _row_max(block, tl.int32, 0x7FFFFFFF)


@triton.jit
def _row_max(block: tl.tensor, integer: tl.constexpr, greatest: tl.constexpr) -> tl.tensor:
    bits = block.to(integer, bitcast=True)
    key = tl.max(tl.where(block != block, greatest, tl.where(bits < 0, bits ^ greatest, bits)), 1)[:, None]
    return tl.where(key < 0, key ^ greatest, key).to(block.dtype, bitcast=True)


@triton.jit
def row_min(block: tl.tensor) -> tl.tensor:
    return row_max(block * -1.0) * -1.0


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Divide as C does.

    Triton's compiler takes a run of consecutive dividends to be positive, and would share one quotient among -8, -7, -6
    and -5 over 4. Its interpreter does not. The least integer is its own `abs`, and so is right too.
    """
    magnitude = tl.abs(a)
    quotient = magnitude // b
    return tl.where(magnitude == a, quotient, -quotient)


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a - divide(a, b) * b


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    quotient = divide(a, b)
    return tl.where((quotient * b != a) & ((a < 0) != (b < 0)), quotient - 1, quotient)


@triton.jit
def floor_remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a - floor_divide(a, b) * b
