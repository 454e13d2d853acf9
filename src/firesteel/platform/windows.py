"""Windows on x86-64: `VirtualProtect`, the OpenMP runtime that torch ships, access control lists and job objects."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p, c_wchar_p
from pathlib import Path
from typing import Any

import torch

from firesteel.errors import CompilerError
from firesteel.platform import security_descriptors
from firesteel.platform.interface import Memory, OpenMP, Platform, Processor
from firesteel.support.interrupts import suppress, when_freed

assert sys.platform == "win32"

import msvcrt  # noqa: E402

# Where imports are looked for, after Python's own library. torch has loaded all of these that it uses.
LIBRARIES = (
    "torch_cpu", "torch_python", "libiomp5md", "libomp", "libomp140.x86_64", "msvcp140", "vcruntime140", "ucrtbase",
    "kernel32", "kernelbase",
)  # fmt: skip
# The C++ functions that code imports by their Itanium names, as MSVC names them.
DECORATED = {"_Z16THPVariable_WrapRKN2at10TensorBaseE": "?THPVariable_Wrap@@YAPEAU_object@@AEBVTensorBase@at@@@Z"}

# The UNWIND_INFO of `push rbp; mov rbp, rsp`. torch walks the stack for each error, and would stray without it.
FRAME_ON_RBP = bytes.fromhex("01040205 0403 0150")

MEM_COMMIT_AND_RESERVE, MEM_RELEASE = 0x3000, 0x8000
PAGE_READWRITE, PAGE_EXECUTE_READ = 0x04, 0x20
THIS_PROCESS = -1
THREAD_QUERY_LIMITED_INFORMATION, ERROR_INVALID_PARAMETER = 0x800, 87
TOKEN_QUERY, TOKEN_USER = 8, 1
OWNER_AND_ACCESS_LIST = 1 | 4
LONGEST_DESCRIPTOR = 1 << 17
JOB_CPU_RATE, IS_HARD_CAP = 15, 1 | 4
SIG_GET = 2
RETRY_SECONDS = 0.001, 0.004, 0.015, 0.06


def _function(library: str, name: str, returns: Any, *arguments: Any) -> Callable[..., Any]:
    """The shared `ctypes.windll` would not do: other packages set their own types on its functions."""
    return ctypes.WINFUNCTYPE(returns, *arguments, use_last_error=True)((name, ctypes.WinDLL(library)))


_kernel, _security = functools.partial(_function, "kernel32"), functools.partial(_function, "advapi32")
AddFunctionTable = _kernel("RtlAddFunctionTable", c_int, c_void_p, c_uint32, c_uint64)
CloseHandle = _kernel("CloseHandle", c_int, c_void_p)
DeleteFunctionTable = _kernel("RtlDeleteFunctionTable", c_int, c_void_p)
FlushInstructionCache = _kernel("FlushInstructionCache", c_int, c_void_p, c_void_p, c_size_t)
GetModuleHandle = _kernel("GetModuleHandleW", c_void_p, c_wchar_p)
GetProcAddress = _kernel("GetProcAddress", c_void_p, c_void_p, c_char_p)
GetSystemTimes = _kernel("GetSystemTimes", c_int, c_void_p, c_void_p, c_void_p)
GlobalMemoryStatus = _kernel("GlobalMemoryStatusEx", c_int, c_void_p)
OpenThread = _kernel("OpenThread", c_void_p, c_uint32, c_int, c_uint32)
QueryJob = _kernel("QueryInformationJobObject", c_int, c_void_p, c_int, c_void_p, c_uint32, c_void_p)
QueryThreadCycleTime = _kernel("QueryThreadCycleTime", c_int, c_void_p, c_void_p)
VirtualAlloc = _kernel("VirtualAlloc", c_void_p, c_void_p, c_size_t, c_uint32, c_uint32)
VirtualFree = _kernel("VirtualFree", c_int, c_void_p, c_size_t, c_uint32)
VirtualProtect = _kernel("VirtualProtect", c_int, c_void_p, c_size_t, c_uint32, c_void_p)
GetFileSecurity = _security("GetFileSecurityW", c_int, c_wchar_p, c_uint32, c_void_p, c_uint32, c_void_p)
GetHandleSecurity = _security("GetKernelObjectSecurity", c_int, c_void_p, c_uint32, c_void_p, c_uint32, c_void_p)
GetTokenInformation = _security("GetTokenInformation", c_int, c_void_p, c_int, c_void_p, c_uint32, c_void_p)
OpenProcessToken = _security("OpenProcessToken", c_int, c_void_p, c_uint32, c_void_p)
c_signal = _function("ucrtbase", "signal", c_void_p, c_int, c_void_p)


class Windows(Platform):
    system = "windows"
    refusal = None
    openmp = OpenMP.LLVM
    mutex_functions = "_Mtx_lock", "_Mtx_unlock"
    unlocked_mutexes = (struct.pack("i68xii", 2, -1, 0),)  # its kind, its lock, the thread that holds it, and how often
    mutex_padding = range(4, 8)
    way_to_privacy = 'icacls FOLDER /inheritance:r /grant:r "USER:(OI)(CI)F"'

    # Machine code

    def map_code(self, code: bytes) -> Memory:
        """Pages of `mmap` can never be made executable."""
        code = code.ljust(-(-len(code) // 4) * 4, b"\0")
        table = len(code)  # which has one entry: the start and end of all the code, and where its frames are described
        code += struct.pack("<3I", 0, table, table + 12) + FRAME_ON_RBP
        size = len(code)
        if not (start := VirtualAlloc(None, size, MEM_COMMIT_AND_RESERVE, PAGE_READWRITE)):
            raise MemoryError(f"cannot map {size:,} bytes for machine code")
        memory = (ctypes.c_char * size).from_address(start)
        when_freed(memory, VirtualFree, start, 0, MEM_RELEASE)
        memory.raw = code
        if not VirtualProtect(start, size, PAGE_EXECUTE_READ, byref(c_uint32())):
            raise CompilerError("the system does not allow this process to make memory executable")
        FlushInstructionCache(THIS_PROCESS, start, size)
        when_freed(memory, DeleteFunctionTable, start + table)  # first: the last callback to be added is called first
        AddFunctionTable(start + table, 1, start)
        return memory

    @staticmethod
    @functools.cache
    def find_function(name: str) -> int:
        """Load no library: a second OpenMP runtime would end the process."""
        loaded = [sys.dllhandle, *filter(None, (GetModuleHandle(f"{library}.dll") for library in LIBRARIES))]
        return next(filter(None, (GetProcAddress(each, DECORATED.get(name, name).encode()) for each in loaded)), 0)

    # Memory

    def physical_memory(self) -> int:
        status = (c_uint64 * 8)(64)  # it starts with its own size
        return status[1] if GlobalMemoryStatus(status) else super().physical_memory()

    # The processor

    def processor(self) -> Processor:
        features = [name for name, value in torch.cpu.get_capabilities().items() if value is True]
        return Processor(os.environ.get("PROCESSOR_IDENTIFIER") or super().processor().model, features)

    def cache_sizes(self) -> dict[int, int]:
        found = torch.cpu.get_capabilities()
        return {level: size for level, name in ((1, "l1d"), (2, "l2")) if (size := found.get(f"{name}_cache_size"))}

    def processors(self) -> int:
        """OpenMP knows of affinity masks, and of the groups into which more than 64 processors are divided."""
        if address := self.find_function("omp_get_num_procs"):
            return int(ctypes.CFUNCTYPE(c_int)(address)())
        return super().processors()

    def cores(self) -> int:
        """A container's limit is that of its job, in ten-thousandths of the whole machine."""
        control = (c_uint32 * 2)()
        if QueryJob(None, JOB_CPU_RATE, control, ctypes.sizeof(control), None) and control[0] == IS_HARD_CAP:
            return max(1, min(self.processors(), round(control[1] * super().processors() / 10_000)))
        return self.processors()

    def cpu_time_of_others(self) -> float:
        """The system's times are those of the whole machine, which say little to a process that has only a part."""
        idle, kernel, user = c_uint64(), c_uint64(), c_uint64()
        if self.processors() < super().processors() or not GetSystemTimes(byref(idle), byref(kernel), byref(user)):
            return 0.0
        return (kernel.value - idle.value + user.value) / 1e7 - time.process_time()

    # Threads

    def scheduling_record(self, thread: int | None) -> object:
        if not (handle := OpenThread(THREAD_QUERY_LIMITED_INFORMATION, False, thread or 0)):
            has_ended = ctypes.get_last_error() == ERROR_INVALID_PARAMETER
            return None if has_ended else object()
        try:
            return cycles.value if QueryThreadCycleTime(handle, byref(cycles := c_uint64())) else object()
        finally:
            CloseHandle(handle)

    # The process

    def save_signal_action(self, number: int) -> Callable[[], object]:
        return functools.partial(c_signal, number, c_signal(number, SIG_GET))

    # Files

    def cache_home(self) -> Path:
        return Path(os.environ.get("LOCALAPPDATA") or os.path.expanduser(r"~\AppData\Local"))

    def is_private(self, file: Path | int) -> bool:
        descriptor, size = ctypes.create_string_buffer(LONGEST_DESCRIPTOR), c_uint32()
        request = OWNER_AND_ACCESS_LIST, descriptor, LONGEST_DESCRIPTOR, byref(size)
        if isinstance(file, int):
            is_known = GetHandleSecurity(msvcrt.get_osfhandle(file), *request)
        elif not (is_known := GetFileSecurity(os.path.realpath(file), *request)):
            file.stat()  # to raise if it is absent
        return bool(is_known) and security_descriptors.is_private(descriptor.raw, _user())

    def change_file(self, change: Callable[[], object]) -> None:
        """A file cannot be replaced or removed while it is open. Other processes and virus scanners soon close it."""
        for seconds in RETRY_SECONDS:
            with suppress(PermissionError):
                change()
                return
            time.sleep(seconds)
        change()


@functools.cache
def _user() -> bytes:
    """Give the security identifier of this process's user."""
    token, answer = c_void_p(), ctypes.create_string_buffer(256)
    OpenProcessToken(THIS_PROCESS, TOKEN_QUERY, byref(token))
    try:
        if not GetTokenInformation(token, TOKEN_USER, answer, len(answer), byref(c_uint32())):
            return b""
        return security_descriptors.sid_at(answer.raw, c_size_t.from_buffer(answer).value - ctypes.addressof(answer))
    finally:
        CloseHandle(token)
