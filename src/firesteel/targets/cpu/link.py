"""Links an ELF object into one flat, position-independent image.

Linking while compiling leaves the loader nothing to do but map the bytes, so a warm start never imports LLVM.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from firesteel.errors import CompilerError
from firesteel.runtime.loader import Image

SYMBOL_TABLE, RELOCATIONS, ALLOCATED, GLOBAL = 2, 4, 2, 1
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


def link(elf: bytes) -> Image:
    machine, table, count = (struct.unpack_from(form, elf, at)[0] for form, at in (("<H", 18), ("<Q", 40), ("<H", 60)))
    sections = [Section(*struct.unpack_from("<IIQQQQIIQQ", elf, table + 64 * i)) for i in range(count)]
    code, starts = bytearray(), {}
    for number, section in enumerate(sections):
        if section.flags & ALLOCATED:
            code += bytes(-len(code) % max(section.alignment, 1))
            starts[number] = len(code)
            code += elf[section.offset : section.offset + section.size]
    code += bytes(-len(code) % 16)

    def rows(section: Section, form: str) -> Iterator[tuple[int, ...]]:
        return struct.iter_unpack(form, elf[section.offset : section.offset + section.size])

    symbols = next(section for section in sections if section.type == SYMBOL_TABLE)
    addresses, imports, exports = [], {}, {}
    for name_at, kind, _, home, value, _ in rows(symbols, "<IBBHQQ"):
        name_at += sections[symbols.link].offset
        name = elf[name_at : elf.index(0, name_at)].decode()
        addresses.append(starts.get(home, 0) + value if home else len(code))
        if name and not home:
            imports[name] = len(code) + 8
            code += JUMPS[machine] + bytes(8)
        elif kind >> 4 == GLOBAL:
            exports[name] = addresses[-1]

    for section in sections:
        if section.type == RELOCATIONS and section.info in starts:
            for offset, kind, symbol, addend in rows(section, "<QIIq"):
                if kind not in PATCHES:
                    raise CompilerError(f"cannot link a relocation of type {kind}")
                place = starts[section.info] + offset
                (word,) = struct.unpack_from("<I", code, place)
                struct.pack_into("<I", code, place, PATCHES[kind](word, addresses[symbol] + addend, place))
    return Image(bytes(code), imports, exports)
