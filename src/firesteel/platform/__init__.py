"""Everything that depends on the operating system, behind one value: `current_platform()`.

Start at `interface.py`, which lists what a system must provide. Each port is a file beside it. This file has portable
code on top: checks for memory, and the loader. Nothing here imports LLVM.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys
import sysconfig
from collections.abc import Callable, Mapping
from typing import Any

import torch

from firesteel.errors import CompilerError
from firesteel.platform.interface import Memory, Platform
from firesteel.support.interrupts import suppress
from firesteel.support.records import record

THREAD_BYTES = 9 << 20  # the usual stack, and thread-local data
METH_FASTCALL = 0x80

_current = Platform()
if sys.platform == "linux":
    from firesteel.platform.linux import Linux

    _current = Linux()
elif sys.platform == "darwin" and os.uname().machine == "arm64":
    from firesteel.platform.macos import MacOS

    _current = MacOS()
elif sys.platform == "win32" and sysconfig.get_platform() == "win-amd64":
    from firesteel.platform.windows import Windows

    _current = Windows()


def current_platform() -> Platform:
    return _current


def planned_threads() -> int:
    """Give the size of the team that code is compiled for: torch's thread count, unless a quota is lower."""
    platform, threads = current_platform(), torch.get_num_threads()
    return min(threads, platform.cores()) if platform.cores() < platform.processors() else threads


def unlock_after_fork(lock: Any) -> None:
    """A forked child lacks the thread that may have held a lock."""
    current_platform().register_at_fork(after_in_child=lambda: lock._at_fork_reinit())


def has_room(size: int) -> bool:
    """Whether `size` more bytes could be mapped. No page is touched."""
    with suppress(OSError):
        current_platform().map_memory(size).close()
        return True
    return False


def require_room(size: int, purpose: str) -> None:
    """Raise `MemoryError` unless `size` bytes can be mapped. LLVM and OpenMP would end the process instead."""
    if not has_room(size):
        raise MemoryError(f"{purpose} may need {size >> 20} MB, which this process cannot map")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` reports a failed allocation. torch's CPU allocator raises a plain `RuntimeError`."""
    is_from_the_cpu = type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
    return is_from_the_cpu or isinstance(error, (MemoryError, torch.OutOfMemoryError))


@record
class Image:
    """Position-independent code, which runs at any page boundary."""

    code: bytes
    imports: Mapping[str, int]  # where the address of each external function belongs
    exports: Mapping[str, int]  # where each function starts


class Library:
    """A loaded image. It is unmapped with this object, so whoever may still call it holds on to it."""

    def __init__(self, image: Image, optional: frozenset[str] = frozenset()) -> None:
        """The caller makes sure that an `optional` import is not called if it is missing."""
        code = bytearray(image.code)
        for name, place in image.imports.items():
            address = current_platform().find_function(name)
            if not address and name not in optional:
                raise CompilerError(f"compiled code needs the function {name}, which this process lacks")
            struct.pack_into("Q", code, place, address)
        self._exports = image.exports
        self._memory = current_platform().map_code(bytes(code))
        self.start = address_of(self._memory)

    def address(self, name: str) -> int:
        return self.start + self._exports[name]


class _PyMethodDef(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)]


def builtin(name: str, library: Library, symbol: str, *state: object) -> Callable[..., Any]:
    """Make a builtin function of `symbol(self, arguments, count)`, where `self` is a tuple that starts with `state`."""
    definition = _PyMethodDef(name.encode(), library.address(symbol), METH_FASTCALL, None)
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new_function = prototype(current_platform().find_function("PyCFunction_NewEx"))
    function: Callable[..., Any] = new_function(ctypes.addressof(definition), (*state, definition, library), None)
    return function


def address_of(memory: Memory) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
