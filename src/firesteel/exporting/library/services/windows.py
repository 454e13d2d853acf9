"""Windows, through kernel32."""

from __future__ import annotations

from torch import int16, int64, uint8

from firesteel.exporting.library.services.interface import (
    PATH_BYTES,
    STACK_BYTES,
    MappedFile,
    Services,
    call_int,
    call_word,
)
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue

CP_UTF8 = 65001
GENERIC_READ, SHARE_READ_AND_DELETE, OPEN_EXISTING, INVALID_HANDLE = 0x80000000, 5, 3, -1
PAGE_READONLY, PAGE_READWRITE, FILE_MAP_READ = 2, 4, 4
MEM_RESERVE_AND_COMMIT, MEM_RELEASE = 0x3000, 0x8000
MESSAGE_FLAGS = 0x12FF  # from the system, with no inserts, on one line
MESSAGE_BYTES = 256
STACK_SIZE_IS_A_RESERVATION = 0x10000
INFINITE = 0xFFFFFFFF
THIS_PROCESS, ALL_PROCESSOR_GROUPS = -1, 0xFFFF


class Windows(Services):
    out_of_memory = (8, 14, 1455)  # not enough memory, out of memory, and the commitment limit

    def map_file(self, b: IRBuilder, path: PointerValue) -> MappedFile:
        """The path is in UTF-8, whatever the program's code page is."""
        wide, size = b.stack(int16, PATH_BYTES), b.spill(b.value(0))
        address, error = b.variable(0), b.variable(0)

        def fail() -> None:
            error.value = call_int(b, "GetLastError")

        def view_and_close(mapping: SSAValue) -> None:
            address.value = call_word(b, "MapViewOfFile", mapping, FILE_MAP_READ, 0, 0, 0)
            with b.when(address.value.eq(0)):
                fail()
            call_int(b, "CloseHandle", mapping)

        def map_and_close() -> None:
            call_int(b, "GetFileSizeEx", file, size)
            with b.when(b.load(size) > 0):
                mapping = call_word(b, "CreateFileMappingW", file, 0, PAGE_READONLY, 0, 0, 0)
                b.either(mapping.eq(0), fail, lambda: view_and_close(mapping))
            call_int(b, "CloseHandle", file)

        call_int(b, "MultiByteToWideChar", CP_UTF8, 0, path, -1, wide, PATH_BYTES)
        file = call_word(b, "CreateFileW", wide, GENERIC_READ, SHARE_READ_AND_DELETE, 0, OPEN_EXISTING, 0, 0)
        b.either(file.eq(INVALID_HANDLE), fail, map_and_close)
        return MappedFile(address.value, b.load(size), error.value)

    def unmap_file(self, b: IRBuilder, address: SSAValue, size: SSAValue) -> None:
        call_int(b, "UnmapViewOfFile", address)

    def error_text(self, b: IRBuilder, error: SSAValue) -> PointerValue:
        buffer = b.stack(uint8, MESSAGE_BYTES)
        b.store(
            buffer + call_int(b, "FormatMessageA", MESSAGE_FLAGS, 0, error, 0, buffer, MESSAGE_BYTES, 0), b.value(0)
        )
        return buffer

    def map_memory(self, b: IRBuilder, size: IntValue) -> SSAValue:
        return call_word(b, "VirtualAlloc", 0, size, MEM_RESERVE_AND_COMMIT, PAGE_READWRITE)

    def unmap_memory(self, b: IRBuilder, address: SSAValue, size: IntValue) -> None:
        call_int(b, "VirtualFree", address, 0, MEM_RELEASE)

    def processors(self, b: IRBuilder) -> SSAValue:
        """A process that spans groups of processors has no mask."""
        mask = b.spill(b.value(0))
        call_int(b, "GetProcessAffinityMask", THIS_PROCESS, mask, b.stack(int64, 1))
        count = b.elementwise("ctpop", b.load(mask))
        return b.select(count > 0, count, b.max(call_int(b, "GetActiveProcessorCount", ALL_PROCESSOR_GROUPS), 1))

    def process_id(self, b: IRBuilder) -> SSAValue:
        return b.value(1)  # it cannot fork

    def start_thread(self, b: IRBuilder, function: str, argument: PointerValue) -> SSAValue:
        start = b.symbol(function)
        return call_word(b, "CreateThread", 0, STACK_BYTES, start, argument, STACK_SIZE_IS_A_RESERVATION, 0)

    def join_thread(self, b: IRBuilder, thread: SSAValue) -> None:
        call_int(b, "WaitForSingleObject", thread, INFINITE)
        call_int(b, "CloseHandle", thread)

    def create_key(self, b: IRBuilder, destructor: str) -> SSAValue:
        return call_int(b, "FlsAlloc", b.symbol(destructor)) + 1  # it gives -1 if there are none left

    def delete_key(self, b: IRBuilder, key: SSAValue) -> None:
        call_int(b, "FlsFree", key - 1)

    def read_key(self, b: IRBuilder, key: SSAValue) -> SSAValue:
        return call_word(b, "FlsGetValue", key - 1)

    def write_key(self, b: IRBuilder, key: SSAValue, value: SSAValue) -> SSAValue:
        return call_int(b, "FlsSetValue", key - 1, value).ne(0)
