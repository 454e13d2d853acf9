"""Links functions from ELF objects into one flat, position-independent image.

Linking while compiling leaves the loader nothing to do but map the bytes, so a warm start never imports LLVM.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from firesteel.errors import CompilerError
from firesteel.platform.loader import Image

SYMBOL_TABLE, RELOCATIONS = 2, 4
X86_64, AARCH64 = 62, 183

# An import is 8 bytes that jump to the address in the 8 bytes after them, which the loader fills in.
JUMPS = {X86_64: bytes.fromhex("ff2502000000cccc"), AARCH64: struct.pack("<II", 0x58000050, 0xD61F0200)}


class Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def _page(word: int, target: int, place: int) -> int:
    pages = (target >> 12) - (place >> 12)
    return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _within_page(shift: int) -> Callable[[int, int, int], int]:
    return lambda word, target, place: word | (target & 0xFFF) >> shift << 10


# The new 32-bit word, from the old one, the target and the word's own place. The keys are the ABIs' numbers.
PATCHES: dict[int, Callable[[int, int, int], int]] = {
    **dict.fromkeys((2, 4, 261), lambda word, target, place: (target - place) & 0xFFFFFFFF),
    **dict.fromkeys((282, 283), lambda word, target, place: word | (target - place) >> 2 & 0x3FFFFFF),
    275: _page,
    **{kind: _within_page(shift) for kind, shift in ((277, 0), (278, 0), (284, 1), (285, 2), (286, 3), (299, 4))},
}


class Symbol(NamedTuple):
    name: str
    section: int  # 0 if the file does not define it
    offset: int


class ObjectFile:
    def __init__(self, elf: bytes) -> None:
        self._elf = elf
        self.machine, table, count = struct.unpack_from("<18xH20xQ12xH", elf)
        self.sections = [Section(*struct.unpack_from("<IIQQQQIIQQ", elf, table + 64 * i)) for i in range(count)]
        self._relocations = {section.info: section for section in self.sections if section.type == RELOCATIONS}
        symbols = next(section for section in self.sections if section.type == SYMBOL_TABLE)
        names = self.contents(self.sections[symbols.link])
        self.symbols = [
            Symbol(names[at : names.index(0, at)].decode(), section, offset)
            for at, _, _, section, offset, _ in struct.iter_unpack("<IBBHQQ", self.contents(symbols))
        ]
        self.named = {symbol.name: symbol for symbol in self.symbols}

    def contents(self, section: Section) -> bytes:
        return self._elf[section.offset : section.offset + section.size]

    def relocations(self, number: int) -> Iterator[tuple[int, int, int, int]]:
        """The offset, kind, symbol and addend of each, in one section."""
        table = self._relocations.get(number)
        return struct.iter_unpack("<QIIq", self.contents(table) if table else b"")


def link(files: Mapping[str, ObjectFile], exports: Mapping[str, str]) -> Image:
    """`files` has each function's own. Only the sections that the exports reach are kept."""
    code, imports = bytearray(), dict[str, int]()
    starts: dict[tuple[ObjectFile, int], int] = {}

    def append(data: bytes, alignment: int) -> int:
        code.extend(bytes(-len(code) % max(alignment, 1)) + data)
        return len(code) - len(data)

    def place_of(file: ObjectFile, symbol: Symbol) -> int:
        if symbol.name in files:
            file = files[symbol.name]
            symbol = file.named[symbol.name]
        if symbol.section:
            return start_of(file, symbol.section) + symbol.offset
        if symbol.name not in imports:
            imports[symbol.name] = append(JUMPS[file.machine] + bytes(8), 16) + 8
        return imports[symbol.name] - 8

    def start_of(file: ObjectFile, number: int) -> int:
        if (file, number) not in starts:
            section = file.sections[number]
            start = starts[file, number] = append(file.contents(section), section.alignment)
            for offset, kind, symbol, addend in file.relocations(number):
                if kind not in PATCHES:
                    raise CompilerError(f"cannot link a relocation of type {kind}")
                target, place = place_of(file, file.symbols[symbol]) + addend, start + offset
                (word,) = struct.unpack_from("<I", code, place)
                struct.pack_into("<I", code, place, PATCHES[kind](word, target, place))
        return starts[file, number]

    places = {public: place_of(files[name], files[name].named[name]) for public, name in exports.items()}
    return Image(bytes(code), imports, places)
