"""Vector loads and stores that must leave some lanes' memory alone.

AVX-512 has them all. AVX2 has them for 32 and 64 bits, with stores that take AMD processors 20 cycles or more, and
NEON has none. Left to itself LLVM would branch on every lane, which is slow both to compile and to run.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from firesteel.llvm.ssa import Condition, PointerValue, PrefixMask, SSAValue, type_suffix, type_text


def load(pointer: PointerValue, mask: SSAValue) -> SSAValue:
    b, dtype, lanes = pointer.builder, pointer.dtype, mask.lanes
    zeros = b.value(0, dtype, lanes)
    if _has_instruction(pointer) or _static_count(mask) is not None:
        name = f"llvm.masked.load.{type_suffix(dtype, lanes)}.p0"
        return b.call_for(dtype, name, pointer, _alignment(pointer), mask, zeros, lanes=lanes, declare=True)
    result = b.variable(zeros)

    def whole() -> None:
        result.value = b.load(pointer, lanes)

    def partly() -> None:
        with b.when(b.any(mask)):
            row = b.stack(dtype, lanes)
            b.store(row, zeros)
            _copy_lanes(pointer, row, mask)
            result.value = b.load(row, lanes)

    b.either(_is_full(mask), whole, partly)
    return result.value


def store(pointer: PointerValue, value: SSAValue, mask: SSAValue) -> None:
    b = pointer.builder

    def partly() -> None:
        if _has_instruction(pointer):
            name = f"llvm.masked.store.{type_suffix(value.dtype, value.lanes)}.p0"
            b.call(name, value, pointer, _alignment(pointer), mask, declare=True)
        else:
            row = b.stack(value.dtype, value.lanes)
            b.store(row, value)
            _copy_lanes(row, pointer, mask)

    # Given a constant mask of one lane, LLVM can store a narrowed value at the width that it had before.
    if b.machine.name == "avx512" and _static_count(mask) != 1:
        partly()
    elif (count := _static_count(mask)) is not None:
        for bit in (1 << shift for shift in range(count.bit_length()) if count >> shift & 1):
            start = count & -2 * bit
            b.store(pointer + start, b.shuffle(value, value, range(start, start + bit)))
    else:
        b.either(_is_full(mask), lambda: b.store(pointer, value), partly)


def gather(pointer: PointerValue, offsets: SSAValue, mask: SSAValue | None) -> SSAValue:
    b, dtype, lanes = pointer.builder, pointer.dtype, offsets.lanes
    operands = _scattered(pointer, offsets, mask, lambda: b.table([0], dtype))
    name = f"llvm.masked.gather.{type_suffix(dtype, lanes)}.v{lanes}p0"
    return b.call_for(dtype, name, *operands, b.value(0, dtype, lanes), lanes=lanes, declare=True)


def scatter(pointer: PointerValue, offsets: SSAValue, value: SSAValue, mask: SSAValue | None) -> None:
    b, lanes = pointer.builder, offsets.lanes
    operands = _scattered(pointer, offsets, mask, lambda: b.stack(pointer.dtype, 1))
    b.call(f"llvm.masked.scatter.{type_suffix(pointer.dtype, lanes)}.v{lanes}p0", value, *operands, declare=True)


def _scattered(
    pointer: PointerValue, offsets: SSAValue, mask: SSAValue | None, harmless: Callable[[], PointerValue]
) -> tuple[SSAValue, SSAValue, SSAValue]:
    """Give the addresses, alignment and mask. Without an instruction, masked lanes go to a `harmless` element."""
    b, lanes = pointer.builder, offsets.lanes
    mask = None if mask is None else b.splat(mask, lanes)
    addresses = _addresses(pointer, offsets)
    has_instruction = b.machine.name == "avx512" and pointer.dtype.itemsize >= 4
    if mask is not None and not has_instruction and _static_count(mask) is None:
        others = _addresses(harmless(), b.value(0, torch.int32, lanes))
        addresses, mask = _pointers(f"select {mask}, {addresses}, {others}", mask, addresses, others), None
    return addresses, _alignment(pointer), b.value(True if mask is None else mask, torch.bool, lanes)


def _has_instruction(pointer: PointerValue) -> bool:
    machine = pointer.builder.machine
    return machine.name == "avx512" or (machine.name == "avx2" and pointer.dtype.itemsize >= 4)


def _static_count(mask: SSAValue) -> int | None:
    return mask.count if isinstance(mask, PrefixMask) and isinstance(mask.count, int) else None


def _is_full(mask: SSAValue) -> Condition:
    return mask.count >= mask.lanes if isinstance(mask, PrefixMask) else ~mask.builder.any(~mask)


def _copy_lanes(source: PointerValue, target: PointerValue, mask: SSAValue) -> None:
    b = source.builder
    if isinstance(mask, PrefixMask):
        with b.loop(0, mask.count) as lane:
            b.store(target + lane, b.load(source + lane))
        return
    flags = b.stack(torch.bool, mask.lanes)
    b.store(flags, mask)
    with b.loop(0, mask.lanes) as lane, b.when(b.load(flags + lane)):
        b.store(target + lane, b.load(source + lane))


def _alignment(pointer: PointerValue) -> SSAValue:
    return pointer.builder.value(pointer.dtype.itemsize, torch.int32)


def _addresses(pointer: PointerValue, offsets: SSAValue) -> SSAValue:
    return _pointers(f"getelementptr {type_text(pointer.dtype)}, {pointer}, {offsets}", offsets, pointer)


def _pointers(text: str, vector: SSAValue, *operands: SSAValue | PointerValue) -> SSAValue:
    pointers = vector.builder.pure(torch.int64, vector.lanes, text, vector, *operands)
    pointers.type = f"<{vector.lanes} x ptr>"
    return pointers
