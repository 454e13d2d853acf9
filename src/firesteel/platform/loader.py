"""Makes machine code callable in this process."""

from __future__ import annotations

import ctypes
import functools
import mmap
import struct
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from firesteel.errors import CompilerError


@dataclass(frozen=True)
class Image:
    """Code that runs at any page boundary."""

    code: bytes
    imports: Mapping[str, int]  # where the address of each outside function belongs
    exports: Mapping[str, int]  # where each function starts


class Library:
    """A loaded image. It is unmapped with this object, so whoever may still call it holds on to it."""

    def __init__(self, image: Image, optional: frozenset[str] = frozenset()) -> None:
        """The caller sees to it that an `optional` import is not called if it is missing."""
        self._exports = image.exports
        self._memory = mmap.mmap(-1, max(len(image.code), 1), flags=mmap.MAP_PRIVATE)
        self._memory.write(image.code)
        for name, place in image.imports.items():
            address = find_function(name)
            if not address and name not in optional:
                raise CompilerError(f"compiled code needs the function {name}, which this process lacks")
            struct.pack_into("Q", self._memory, place, address)
        self.start = address_of(self._memory)
        protect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
        if protect(find_function("mprotect"))(self.start, len(self._memory), mmap.PROT_READ | mmap.PROT_EXEC):
            raise CompilerError("the system does not allow this process to make memory executable")

    def address(self, name: str) -> int:
        return self.start + self._exports[name]


@functools.cache
def find_function(name: str) -> int:
    """Search as the dynamic linker did for torch, so that OpenMP is the one that torch uses. 0 if there is none."""
    for path in (None, torch._C.__file__):
        function = getattr(ctypes.CDLL(path), name, None)
        if function is not None:
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
