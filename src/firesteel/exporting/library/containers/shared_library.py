"""A shared library as one value, and the part of linking it that ELF and PE have in common."""

from __future__ import annotations

import enum
import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from firesteel.llvm import linker
from firesteel.platform import Image
from firesteel.support.records import record

PAGE = 4096  # an image may start at any multiple
WORD = 8

# An image has no data of its own. It imports these two functions, which give the addresses of the library's.
CONSTANTS, VARIABLES = "firesteel_constants", "firesteel_variables"


class Segment(enum.Enum):
    CODE = enum.auto()
    CONSTANTS = enum.auto()


@record
class Address:
    segment: Segment
    offset: int

    def __add__(self, distance: int) -> Address:
        return Address(self.segment, self.offset + distance)


class Code:
    """Images, one after another."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.stubs: dict[int, str] = {}  # the import that each stands for

    def add(self, image: Image) -> Address:
        start = linker.append(self.data, image.code, PAGE)
        self.stubs.update({start + slot - linker.STUB_BYTES: name for name, slot in image.imports.items()})
        return Address(Segment.CODE, start)

    def imports(self) -> list[str]:
        return sorted(set(self.stubs.values()) - {CONSTANTS, VARIABLES})


class Constants:
    """Data that is read-only once the loader has filled in its pointers."""

    def __init__(self, reserved_words: int = 0) -> None:
        self.data = bytearray(reserved_words * WORD)
        self.pointers: dict[int, Address] = {}

    def add_bytes(self, data: bytes) -> Address:
        return Address(Segment.CONSTANTS, linker.append(self.data, data, 1))

    def add_words(self, words: Iterable[int | Address]) -> Address:
        start = linker.append(self.data, b"", WORD)
        self.put(start, words)
        return Address(Segment.CONSTANTS, start)

    def put(self, start: int, words: Iterable[int | Address]) -> None:
        for number, word in enumerate(words):
            at = start + number * WORD
            self.data[at : at + WORD] = struct.pack("<Q", 0 if isinstance(word, Address) else word % 2**64)
            if isinstance(word, Address):
                self.pointers[at] = word


@record(eq=False)
class SharedLibrary:
    file_name: str
    architecture: str  # as `Machine` has it
    code: Code
    constants: Constants
    variable_bytes: int  # zero at first
    exports: Mapping[str, int]  # offsets in the code, as the next two are
    initializer: int  # these run when the library is loaded and unloaded, and return 1
    finalizer: int

    def bound_code(self, start: int, slots: Mapping[str, int], constants: int, variables: int) -> bytes:
        """Give the code as it is at the address `start`, where the loader puts each import's address in a slot.

        An image's own stubs have their slots beside them, which would take writable code.
        """
        code, places = bytearray(self.code.data), {CONSTANTS: constants, VARIABLES: variables}
        for at, name in self.code.stubs.items():
            stub = (ADDRESS_OF if name in places else JUMP_THROUGH)[self.architecture]
            code[at : at + len(stub.code)] = stub.code
            target = (places.get(name) or slots[name]) + stub.addend
            for offset, kind in stub.relocations.items():
                (word,) = struct.unpack_from("<I", code, at + offset)
                struct.pack_into("<I", code, at + offset, linker.relocated(kind, word, target, start + at + offset))
        return bytes(code)


class Stub(NamedTuple):
    code: bytes
    relocations: Mapping[int, int]  # their kinds, by offset
    addend: int = 0


JUMP_THROUGH = {
    "x86_64": Stub(bytes.fromhex("ff2500000000"), {2: linker.R_X86_64_PC32}, -4),  # jmp [rip + slot]
    "aarch64": Stub(
        struct.pack("<3I", 0x90000010, 0xF9400210, 0xD61F0200),  # adrp x16, slot; ldr x16, [x16, :lo12:slot]; br x16
        {0: linker.R_AARCH64_ADR_PREL_PG_HI21, 4: linker.R_AARCH64_LDST64_ABS_LO12_NC},
    ),
}
ADDRESS_OF = {
    "x86_64": Stub(bytes.fromhex("488d0500000000c3"), {3: linker.R_X86_64_PC32}, -4),  # lea rax, [rip + place]; ret
    "aarch64": Stub(
        struct.pack("<3I", 0x90000000, 0x91000000, 0xD65F03C0),  # adrp x0, place; add x0, x0, :lo12:place; ret
        {0: linker.R_AARCH64_ADR_PREL_PG_HI21, 4: linker.R_AARCH64_ADD_ABS_LO12_NC},
    ),
}


def aligned(size: int, alignment: int) -> int:
    return size + -size % alignment
