"""Code for any system can be generated on this one."""

import ctypes
import mmap

import pytest

from firesteel.errors import CompilerError
from firesteel.llvm import machine
from firesteel.llvm.codegen import machine_code
from firesteel.llvm.systems.windows import STACK_PROBE
from firesteel.platform import Image, Library, address_of, current_platform
from firesteel.platform.interface import OpenMP
from firesteel.targets.cpu.executor.c_entry import executor
from firesteel.targets.cpu.executor.thread_pools import POOLS


def test_the_executor_for_windows_probes_its_stack_and_imports_only_what_windows_has():
    image = machine_code(executor(machine.generic("avx2", "windows"), POOLS[OpenMP.LLVM]))
    system = {"QueryPerformanceCounter", "QueryPerformanceFrequency", "SwitchToThread"}
    assert set(image.imports) == {*system, "WaitOnAddress", "WakeByAddressAll", *OpenMP.LLVM.value}
    assert image.code.count(STACK_PROBE) == 1


@pytest.mark.linux  # which tells what has been touched. Wine would not miss a probe, since its stacks are whole at once
@pytest.mark.skipif(not machine.host().is_x86, reason="the probe is x86 code")
@pytest.mark.parametrize("size, pages", [(0, 1), (2048, 1), (2049, 2), (4096, 2), (10_000, 3), (100_000, 25)])
def test_the_stack_probe_touches_every_page_of_a_frame_and_no_other(size, pages):
    # mov rdx, rsp; mov rsp, rdi; mov rax, rsi; call the probe; mov rsp, rdx; ret
    on_another_stack = bytes.fromhex("4889e2 4889fc 4889f0 e804000000 4889d4 c3")
    library = Library(Image(on_another_stack + STACK_PROBE, {}, {}))
    stack, resident = current_platform().map_memory(32 * mmap.PAGESIZE), (ctypes.c_uint8 * 32)()
    top = address_of(stack) + len(stack) - 2048
    assert ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(library.start)(top, size) == size
    assert not ctypes.CDLL(None).mincore(ctypes.c_void_p(address_of(stack)), len(stack), resident)
    assert [each & 1 for each in resident] == [0] * (32 - pages) + [1] * pages


def test_an_architecture_that_a_system_has_no_port_for_is_refused():
    with pytest.raises(CompilerError, match="no code for windows on aarch64"):
        machine.generic("neon", "windows")
