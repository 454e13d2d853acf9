"""Instructions that add, to each lane of `sums`, the products of the narrower lanes that lie in its place.

Each takes whole registers, and needs the feature that its row in the table of microkernels names. Integers wrap.
"""

from __future__ import annotations

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import SSAValue

PMADDUBSW = {32: "llvm.x86.avx2.pmadd.ub.sw", 64: "llvm.x86.avx512.pmaddubs.w.512"}  # by the bytes of a register
PMADDWD = {32: "llvm.x86.avx2.pmadd.wd", 64: "llvm.x86.avx512.pmaddw.d.512"}


def vdpbf16ps(b: IRBuilder, left: SSAValue, right: SSAValue, sums: SSAValue) -> SSAValue:
    """Pairs of bfloat16, into float32."""
    pairs = f"<{left.lanes} x bfloat>"
    x, y = (f"{pairs} {b.define(f'bitcast {each} to {pairs}', each)[0]}" for each in (left, right))
    name = f"llvm.x86.avx512bf16.dpbf16ps.{sums.lanes * 32}"
    b.module.declarations[name] = f"declare {sums.type} @{name}({sums.type}, {pairs}, {pairs})"
    return b.pure(sums.dtype, sums.lanes, f"call {sums.type} @{name}({sums}, {x}, {y})", sums, left, right)


def vpdpbusd(b: IRBuilder, left: SSAValue, right: SSAValue, sums: SSAValue) -> SSAValue:
    """Four unsigned bytes times four signed ones, into int32. The one intrinsic serves both kinds of VNNI."""
    # Up to version 21, LLVM declares the bytes as int32 lanes. Later ones upgrade that form as they parse it.
    unsigned, signed = (each.view(torch.int32) for each in _unsigned_first(left, right))
    return b.intrinsic(f"llvm.x86.avx512.vpdpbusd.{sums.lanes * 32}", torch.int32, sums.lanes, sums, unsigned, signed)


def vpmaddubsw(b: IRBuilder, left: SSAValue, right: SSAValue, sums: SSAValue) -> SSAValue:
    """Two unsigned bytes times two signed ones, into int16. It saturates, unless one side has at most 7 bits."""
    return _in_order(sums + b.intrinsic(PMADDUBSW[left.lanes], torch.int16, sums.lanes, *_unsigned_first(left, right)))


def vpmaddwd(b: IRBuilder, left: SSAValue, right: SSAValue, sums: SSAValue) -> SSAValue:
    """Pairs of int16, into int32."""
    return _in_order(sums + b.intrinsic(PMADDWD[2 * left.lanes], torch.int32, sums.lanes, left, right))


def bytes_by_vpmaddwd(b: IRBuilder, left: SSAValue, right: SSAValue, sums: SSAValue) -> SSAValue:
    """Four bytes of any sign, into int32: the even ones and the odd ones are each widened to pairs of int16."""

    def widened(bytes_: SSAValue) -> tuple[SSAValue, SSAValue]:
        pairs = bytes_.view(torch.int16)
        return (pairs << 8 >> 8, pairs >> 8) if bytes_.dtype.is_signed else (pairs & 255, pairs >> 8 & 255)

    for halves in zip(widened(left), widened(right)):
        sums = vpmaddwd(b, *halves, sums)
    return sums


def neon_dot(b: IRBuilder, left: SSAValue, right: SSAValue, sums: SSAValue) -> SSAValue:
    """Four bytes that are all signed, or all unsigned, into int32."""
    name = "sdot" if left.dtype.is_signed else "udot"
    return b.intrinsic(f"llvm.aarch64.neon.{name}.v4i32.v16i8", torch.int32, sums.lanes, sums, left, right)


def _unsigned_first(left: SSAValue, right: SSAValue) -> tuple[SSAValue, SSAValue]:
    return (right, left) if left.dtype.is_signed else (left, right)


def _in_order(sums: SSAValue) -> SSAValue:
    """Pin an addition with empty assembly. LLVM would make a tree of the chain and hoist its loads, and both spill."""
    return sums.builder.effect(sums.dtype, sums.lanes, f'call {sums.type} asm sideeffect "", "=v,0"({sums})')
