"""Which variants a processor can run: `cpuid` and `xgetbv` on x86, and the kernel's hardware capabilities on Arm."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from torch import int32, int64, uint8

from firesteel.errors import CompilerError
from firesteel.exporting.library.services.interface import call_word
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.machine import GENERIC, Machine
from firesteel.llvm.ssa import SSAValue

EAX, EBX, ECX, EDX = range(4)
EXTENDED = 0x80000000  # the first of its leaves
OSXSAVE = 27
AT_HWCAP, AT_HWCAP2 = 16, 26


class Cpuid(NamedTuple):
    leaf: int
    subleaf: int
    register: int


class SavedRegisters(NamedTuple):
    """XCR0: the registers that the operating system saves, and so lets a program use."""


class Capabilities(NamedTuple):
    key: int  # in the auxiliary vector


# The words that describe a processor, and the bit of each feature in them, by LLVM's names.
WORDS: dict[str, dict[Cpuid | SavedRegisters | Capabilities, dict[str, int]]] = {
    "x86_64": {
        Cpuid(1, 0, ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20}
        | {"movbe": 22, "popcnt": 23, "avx": 28, "f16c": 29},
        Cpuid(7, 0, EBX): {"bmi": 3, "avx2": 5, "bmi2": 8}
        | {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
        Cpuid(7, 0, ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11},
        Cpuid(7, 1, EAX): {"avxvnni": 4, "avx512bf16": 5},
        Cpuid(EXTENDED + 1, 0, ECX): {"sahf": 0, "lzcnt": 5},
        SavedRegisters(): {"xmm": 1, "ymm": 2, "opmask": 5, "zmm": 6, "zmm16": 7},
    },
    "aarch64": {
        Capabilities(AT_HWCAP): {"fp-armv8": 0, "neon": 1, "lse": 8, "fullfp16": 10, "dotprod": 20, "fp16fml": 23},
        Capabilities(AT_HWCAP2): {"i8mm": 13, "bf16": 14},
    },
}
_V3 = frozenset("sse3 ssse3 sse4.1 sse4.2 cx16 popcnt sahf avx avx2 bmi bmi2 f16c fma lzcnt movbe xmm ymm".split())
# What LLVM takes the name of a processor to imply.
IMPLIED = {
    "x86-64-v3": _V3,
    "x86-64-v4": _V3 | frozenset("avx512f avx512dq avx512cd avx512bw avx512vl opmask zmm zmm16".split()),
    "generic": frozenset({"fp-armv8", "neon"}),
}

# LLVM has no intrinsic for `cpuid`, and reads inline assembly only for the host. These follow the System V ABI.
CPUID = bytes.fromhex(
    "53"  # push rbx
    "4989d0"  # mov r8, rdx
    "89f8"  # mov eax, edi
    "89f1"  # mov ecx, esi
    "0fa2"  # cpuid
    "418900"  # mov [r8], eax
    "41895804"  # mov [r8 + 4], ebx
    "41894808"  # mov [r8 + 8], ecx
    "4189500c"  # mov [r8 + 12], edx
    "5b"  # pop rbx
    "c3"  # ret
)
XGETBV = bytes.fromhex("31c90f01d0c3")  # xor ecx, ecx; xgetbv; ret


def baseline(machine: Machine) -> Machine:
    """Give the machine that stands for every processor of an architecture, on which a library can at least refuse."""
    if machine.is_x86:
        return Machine("sse2", machine.system, "x86-64", frozenset({"sse2"}), 16, 16)
    return replace(GENERIC["neon"], system=machine.system)


def instruction_set(machine: Machine) -> str:
    """Name a variant, as in `avx2` or `avx512+avx512vnni`."""
    return "+".join([machine.name, *sorted(machine.features - GENERIC[machine.name].features - IMPLIED[machine.cpu])])


def required_bits(machine: Machine) -> list[int]:
    """Give the bits that a machine's code needs in each of the words that `emit_words` reads."""
    words, needed = WORDS[machine.architecture].values(), machine.features | IMPLIED[machine.cpu]
    if unknown := needed.difference(*words):
        raise CompilerError(f"an export cannot test a processor for {', '.join(sorted(unknown))}")
    return [sum(1 << bit for name, bit in bits.items() if name in needed) for bits in words]


def emit_words(b: IRBuilder) -> list[SSAValue]:
    def read(word: Cpuid | SavedRegisters | Capabilities) -> SSAValue:
        if isinstance(word, Capabilities):
            return call_word(b, "getauxval", word.key)
        value = b.variable(0)
        if isinstance(word, Cpuid):
            with b.when(_cpuid(b, Cpuid(word.leaf & EXTENDED, 0, EAX)) >= word.leaf):  # a later leaf gives rubbish
                value.value = _cpuid(b, word)
        else:
            with b.when((_cpuid(b, Cpuid(1, 0, ECX)) >> OSXSAVE & 1).ne(0)):  # or `xgetbv` traps
                value.value = _call_routine(b, XGETBV)
        return value.value

    return list(map(read, WORDS[b.machine.architecture]))


def _cpuid(b: IRBuilder, word: Cpuid) -> SSAValue:
    registers = b.stack(int32, 4)
    _call_routine(b, CPUID, b.value(word.leaf), b.value(word.subleaf), registers.address)
    return b.load(registers + word.register).to(int64) & 0xFFFFFFFF


def _call_routine(b: IRBuilder, code: bytes, *arguments: SSAValue) -> SSAValue:
    """An image keeps its constants among its code, so a table of bytes can be called."""
    routine = b.table(code, uint8)
    return b.effect(int64, 1, f"call x86_64_sysvcc i64 {routine.name}({', '.join(map(repr, arguments))})")
