"""Instructions that add, to each lane of `sums`, the products of the narrower lanes that lie in its place.

Each takes whole registers, and needs the feature that its row in the table of microkernels names. Integers wrap.
"""

from __future__ import annotations

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import SSAValue

PMADDUBSW = {32: "llvm.x86.avx2.pmadd.ub.sw", 64: "llvm.x86.avx512.pmaddubs.w.512"}  # by the bytes of a register
PMADDWD = {32: "llvm.x86.avx2.pmadd.wd", 64: "llvm.x86.avx512.pmaddw.d.512"}
NEON_SIGNS = {(torch.int8, torch.int8): "s", (torch.uint8, torch.uint8): "u", (torch.uint8, torch.int8): "us"}


def vdpbf16ps(b: IRBuilder, left: SSAValue, right: SSAValue, sums: SSAValue) -> SSAValue:
    """Pairs of bfloat16, into float32."""
    return _of_bfloat16(b, f"llvm.x86.avx512bf16.dpbf16ps.{sums.lanes * 32}", left, right, sums)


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
    """Four bytes into int32, or two bfloat16 into float32. That rounds to odd, and takes subnormals for zero."""
    if left.dtype == torch.bfloat16:
        return _of_bfloat16(b, "llvm.aarch64.neon.bfdot.v4f32.v8bf16", left, right, sums)
    return _of_neon_bytes(b, "dot", left, right, sums)


def bytes_by_smull(b: IRBuilder, left: SSAValue, right: SSAValue, sums: SSAValue) -> SSAValue:
    """Four signed bytes into int32, on any Arm: products in int16, and then two pairwise additions."""
    products = (x.to(torch.int16) * y.to(torch.int16) for x, y in zip(b.halves(left), b.halves(right)))
    pairs = (b.intrinsic("llvm.aarch64.neon.saddlp.v4i32.v8i16", torch.int32, 4, each) for each in products)
    return sums + b.intrinsic("llvm.aarch64.neon.addp.v4i32", torch.int32, 4, *pairs)


def neon_mmla(b: IRBuilder, left: SSAValue, right: SSAValue, sums: SSAValue) -> SSAValue:
    """Each half of `left` times each half of `right`, into a row-major 2 x 2 matrix. It rounds as two `neon_dot`s."""
    if left.dtype == torch.bfloat16:
        return _of_bfloat16(b, "llvm.aarch64.neon.bfmmla", left, right, sums)
    return _of_neon_bytes(b, "mmla", left, right, sums)


def _of_neon_bytes(b: IRBuilder, operation: str, left: SSAValue, right: SSAValue, sums: SSAValue) -> SSAValue:
    name = f"llvm.aarch64.neon.{NEON_SIGNS[left.dtype, right.dtype]}{operation}.v4i32.v16i8"
    return b.intrinsic(name, torch.int32, sums.lanes, sums, left, right)


def _of_bfloat16(b: IRBuilder, name: str, left: SSAValue, right: SSAValue, sums: SSAValue) -> SSAValue:
    """Call an intrinsic that takes LLVM's `bfloat`. Everywhere else that dtype is a 16-bit integer."""
    vector = f"<{left.lanes} x bfloat>"
    x, y = (f"{vector} {b.define(f'bitcast {each} to {vector}', each)[0]}" for each in (left, right))
    b.module.declarations[name] = f"declare {sums.type} @{name}({sums.type}, {vector}, {vector})"
    return b.pure(sums.dtype, sums.lanes, f"call {sums.type} @{name}({sums}, {x}, {y})", sums, left, right)


def _unsigned_first(left: SSAValue, right: SSAValue) -> tuple[SSAValue, SSAValue]:
    return (right, left) if left.dtype.is_signed else (left, right)


def _in_order(sums: SSAValue) -> SSAValue:
    """Pin an addition with empty assembly. LLVM would make a tree of the chain and hoist its loads, and both spill."""
    return sums.builder.effect(sums.dtype, sums.lanes, f'call {sums.type} asm sideeffect "", "=v,0"({sums})')


def scheduling_barrier(b: IRBuilder) -> None:
    """No load moves across this empty assembly."""
    b.emit('call void asm sideeffect "", "~{memory}"()')
