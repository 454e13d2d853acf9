"""Describes a processor to the code generator: its instruction set, registers and cache."""

from __future__ import annotations

import functools
import os
from dataclasses import replace

import torch
from llvmlite import binding as llvm

from firesteel.errors import CompilerError, OptionError, UnsupportedPlatformError
from firesteel.llvm.systems import SYSTEMS
from firesteel.llvm.systems.interface import System
from firesteel.platform import current_platform, planned_threads
from firesteel.self_test import require_native_code
from firesteel.support.interrupts import synchronous
from firesteel.support.records import record

KIB = 1024
AVX2_FEATURES = frozenset({"avx2", "fma", "f16c"})
AVX512_FEATURES = AVX2_FEATURES | {"avx512f", "avx512dq", "avx512bw", "avx512vl"}
# The extensions of Arm that code may use: LLVM's name for each, by Linux's.
ARM_EXTENSIONS = {"atomics": "lse", "asimdhp": "fullfp16", "asimddp": "dotprod", "i8mm": "i8mm", "bf16": "bf16"}


@record
class Machine:
    name: str  # "avx512", "avx2" or "neon"
    system: System
    cpu: str
    features: frozenset[str]  # LLVM's names
    vector_bytes: int
    registers: int  # vector registers
    l2: int = 1024 * KIB  # bytes of cache for one core
    absent: frozenset[str] = frozenset()  # features that `cpu` may imply, and that the system hides
    # Code that leaves this process has these two. Otherwise it is planned for the process's threads, and packs to suit.
    threads: int | None = None  # the size of the team that it is planned for
    packs_as: Machine | None = None  # whose layout constants get, for any number of rows, so that one copy serves all

    def lanes(self, dtype: torch.dtype = torch.float32) -> int:
        return self.vector_bytes // dtype.itemsize

    @property
    def planned_threads(self) -> int:
        return self.threads or planned_threads()

    @property
    def feature_string(self) -> str:
        """List the features for LLVM. Removing one removes those that need it too, so removals come last."""
        present, absent = sorted(self.features), sorted(self.absent - self.features)
        return ",".join([*(f"+{name}" for name in present), *(f"-{name}" for name in absent)])

    @property
    def is_x86(self) -> bool:
        return self.name != "neon"

    @property
    def architecture(self) -> str:
        return "x86_64" if self.is_x86 else "aarch64"

    @property
    def triple(self) -> str:
        return self.system.triples[self.architecture]


GENERIC = {
    "avx512": Machine("avx512", SYSTEMS["linux"], "x86-64-v4", AVX512_FEATURES, 64, 32),
    "avx2": Machine("avx2", SYSTEMS["linux"], "x86-64-v3", AVX2_FEATURES, 32, 16),
    "neon": Machine("neon", SYSTEMS["linux"], "generic", frozenset({"neon"}), 16, 32),
}


def generic(instruction_set: str, system: str) -> Machine:
    """Give the machine that stands for every processor with an instruction set, under the system of this name."""
    machine = replace(GENERIC[instruction_set], system=SYSTEMS[system])
    if machine.architecture not in machine.system.triples:
        raise CompilerError(f"firesteel makes no code for {system} on {machine.architecture}")
    return machine


def current() -> Machine:
    """Give the host, or the narrower instruction set that FIRESTEEL_CPU names."""
    machine = host()
    name = os.environ.get("FIRESTEEL_CPU") or machine.name
    if name == machine.name:
        return machine
    runnable = [each.name for each in GENERIC.values() if each.features <= machine.features]
    if name not in runnable:
        raise OptionError(f"FIRESTEEL_CPU is {name!r}, but this processor runs only: {', '.join(runnable)}")
    return replace(GENERIC[name], system=machine.system, absent=machine.absent, l2=machine.l2)


@functools.cache
def host() -> Machine:
    require_native_code()
    is_arm = llvm.get_process_triple().startswith(("aarch64", "arm64"))
    machine = _arm_host() if is_arm else _x86_host()
    return replace(machine, l2=current_platform().cache_sizes().get(2, machine.l2))


def _arm_host() -> Machine:
    """Add to the baseline what the system reports. A CPU's name would imply more, such as an SVE that is hidden."""
    machine, reported = generic("neon", current_platform().system), current_platform().processor().features
    features = machine.features | {ARM_EXTENSIONS[name] for name in reported if name in ARM_EXTENSIONS}
    if not torch.backends.mkldnn.is_available():  # eager then keeps the subnormals that BFDOT takes for zero
        features -= {"bf16"}
    return replace(machine, features=features)


def _x86_host() -> Machine:
    cpu = llvm.get_host_cpu_name()
    try:
        reported = dict(llvm.get_host_cpu_features())
    except synchronous(RuntimeError):  # some systems do not tell
        reported = {}
    if reported.get("avx512f") and not reported.get("avx512vnni"):  # as a hypervisor may have it
        reported["avxvnni"] = False  # which has no form for the widest registers
    features = frozenset(name for name, present in reported.items() if present)
    for machine in GENERIC.values():
        if machine.features <= features:
            absent = frozenset(reported) - features
            machine = generic(machine.name, current_platform().system)
            return replace(machine, cpu=cpu, features=features, absent=absent)
    raise UnsupportedPlatformError(f"firesteel needs AVX2 with FMA, or NEON, and this processor ({cpu}) has neither")
