"""Conversions between dtypes, with the results of `Tensor.to`."""

from __future__ import annotations

import torch

from firesteel.llvm.ssa import HALVES, UNSIGNED, SSAValue, type_suffix, type_text


def convert(x: SSAValue, dtype: torch.dtype) -> SSAValue:
    if x.dtype == dtype:
        return x
    if x.dtype in HALVES:
        return convert(_widen(x), dtype)
    if dtype in HALVES:
        return _narrow(convert(x, torch.float32), dtype)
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
    wide = torch.int64 if dtype.itemsize == 8 or dtype in UNSIGNED else torch.int32
    if b.machine.is_x86:
        lowest = torch.iinfo(wide).min
        whole = b.select(abs(x) < -float(lowest), _cast("fptosi", x, wide), lowest)
    else:
        name = f"llvm.fptosi.sat.{type_suffix(wide, x.lanes)}.{type_suffix(x.dtype, x.lanes)}"
        whole = b.intrinsic(name, wide, x.lanes, x)
    return convert(whole, dtype)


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
