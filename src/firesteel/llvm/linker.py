"""Links ELF objects into one position-independent image.

The loader then has only to map the bytes, so a warm start never imports LLVM.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import NamedTuple

from firesteel.errors import CompilerError
from firesteel.platform import Image

SHT_SYMTAB, SHT_RELA = 2, 4
EM_X86_64, EM_AARCH64 = 62, 183
SECTION_HEADER_BYTES = 64

# An import is a stub of 8 bytes that jumps to the address in the next 8, which the loader fills in.
STUB_BYTES = 8
STUBS = {
    EM_X86_64: bytes.fromhex("ff2502000000cccc"),  # jmp [rip + 2]; int3; int3
    EM_AARCH64: struct.pack("<II", 0x58000050, 0xD61F0200),  # ldr x16, #8; br x16
}


# The relocation types of the two ELF ABIs that LLVM emits for our code.
R_X86_64_PC32, R_X86_64_PLT32 = 2, 4
R_AARCH64_PREL32, R_AARCH64_ADR_PREL_PG_HI21, R_AARCH64_JUMP26, R_AARCH64_CALL26 = 261, 275, 282, 283
# R_AARCH64_{ADD,LDST8,...,LDST128}_ABS_LO12_NC give the target's offset in its page, in units of so many bytes.
R_AARCH64_ADD_ABS_LO12_NC, R_AARCH64_LDST64_ABS_LO12_NC = 277, 286
LO12_SCALES = {R_AARCH64_ADD_ABS_LO12_NC: 1, 278: 1, 284: 2, 285: 4, R_AARCH64_LDST64_ABS_LO12_NC: 8, 299: 16}


class Section(NamedTuple):
    type: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


def relocated(kind: int, word: int, target: int, place: int) -> int:
    """Give the 32-bit word at `place`, patched to refer to `target`."""
    if kind in (R_X86_64_PC32, R_X86_64_PLT32, R_AARCH64_PREL32):
        return (target - place) & 0xFFFFFFFF
    if kind in (R_AARCH64_JUMP26, R_AARCH64_CALL26):
        return word | (target - place) >> 2 & 0x3FFFFFF
    if kind == R_AARCH64_ADR_PREL_PG_HI21:
        pages = (target >> 12) - (place >> 12)
        return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    if kind in LO12_SCALES:
        return word | (target & 0xFFF) // LO12_SCALES[kind] << 10
    raise CompilerError(f"cannot link a relocation of type {kind}")


class ElfSymbol(NamedTuple):
    name: str
    section: int  # 0 if the file does not define it
    offset: int


class ObjectFile:
    def __init__(self, elf: bytes) -> None:
        self._elf = elf
        self.machine, table, count = struct.unpack_from("<18xH20xQ12xH", elf)
        headers = elf[table : table + count * SECTION_HEADER_BYTES]
        self.sections = [Section(*fields) for fields in struct.iter_unpack("<4xI16xQQIIQ8x", headers)]
        self.relocations = {each.info: self.contents(each) for each in self.sections if each.type == SHT_RELA}
        symbols = next(section for section in self.sections if section.type == SHT_SYMTAB)
        names = self.contents(self.sections[symbols.link])
        self.symbols = [
            ElfSymbol(names[at : names.index(0, at)].decode(), section, offset)
            for at, _, _, section, offset, _ in struct.iter_unpack("<IBBHQQ", self.contents(symbols))
        ]
        self.named = {symbol.name: symbol for symbol in self.symbols}

    def contents(self, section: Section) -> bytes:
        return self._elf[section.offset : section.offset + section.size]


def append(buffer: bytearray, data: bytes | bytearray, alignment: int) -> int:
    """Give the offset at which `data` has been put."""
    buffer += bytes(-len(buffer) % alignment) + data
    return len(buffer) - len(data)


def link(files: Mapping[str, ObjectFile], exports: Mapping[str, str], routines: Mapping[str, bytes]) -> Image:
    """Link the sections that `exports` reach. `files` has the object file that defines each function.

    Any other function is one of `routines`, which are raw machine code, or else an import.
    """
    code = bytearray()
    imports: dict[str, int] = {}
    supplied: dict[str, int] = {}
    starts: dict[tuple[ObjectFile, int], int] = {}

    def place_of(file: ObjectFile, symbol: ElfSymbol) -> int:
        if symbol.name in files:
            file = files[symbol.name]
            symbol = file.named[symbol.name]
        if symbol.section:
            return start_of(file, symbol.section) + symbol.offset
        if symbol.name in routines:
            if symbol.name not in supplied:
                supplied[symbol.name] = append(code, routines[symbol.name], 16)
            return supplied[symbol.name]
        if symbol.name not in imports:
            imports[symbol.name] = append(code, STUBS[file.machine] + bytes(8), 16) + STUB_BYTES
        return imports[symbol.name] - STUB_BYTES

    def start_of(file: ObjectFile, number: int) -> int:
        if (file, number) not in starts:
            section = file.sections[number]
            start = starts[file, number] = append(code, file.contents(section), max(section.alignment, 1))
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", file.relocations.get(number, b"")):
                target, place = place_of(file, file.symbols[symbol]) + addend, start + offset
                (word,) = struct.unpack_from("<I", code, place)
                struct.pack_into("<I", code, place, relocated(kind, word, target, place))
        return starts[file, number]

    places = {public: place_of(files[name], files[name].named[name]) for public, name in exports.items()}
    return Image(bytes(code), imports, places)
