"""Code for any system can be generated on this one."""

import pytest

from firesteel.errors import CompilerError
from firesteel.llvm import machine
from firesteel.llvm.codegen import machine_code
from firesteel.llvm.systems.windows import STACK_PROBE
from firesteel.platform.interface import OpenMP
from firesteel.targets.cpu.executor.c_entry import executor
from firesteel.targets.cpu.executor.thread_pools import POOLS


def test_the_executor_for_windows_probes_its_stack_and_imports_only_what_windows_has():
    image = machine_code(executor(machine.generic("avx2", "windows"), POOLS[OpenMP.LLVM]))
    system = {"QueryPerformanceCounter", "QueryPerformanceFrequency", "SwitchToThread"}
    assert set(image.imports) == {*system, "WaitOnAddress", "WakeByAddressAll", *OpenMP.LLVM.value}
    assert image.code.count(STACK_PROBE) == 1


def test_an_architecture_that_a_system_has_no_port_for_is_refused():
    with pytest.raises(CompilerError, match="no code for windows on aarch64"):
        machine.generic("neon", "windows")
