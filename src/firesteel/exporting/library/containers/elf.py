"""Writes an ELF shared object, for x86-64 or AArch64 Linux.

    read-only    the headers, .hash, .dynsym, .dynstr, .rela.dyn
    executable   .text
    writable     .data.rel.ro, .init_array, .fini_array, .got and .dynamic, all read-only once relocated; then .bss

Imports have no symbol versions, so the file suits any release of glibc, and musl. The loader reads only the segments.
The section headers are for a linker that is given the file, and for debuggers.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from firesteel.exporting.library.containers.shared_library import (
    PAGE,
    WORD,
    Address,
    Segment,
    SharedLibrary,
    aligned,
)
from firesteel.llvm.linker import EM_AARCH64, EM_X86_64, append

LARGEST_PAGE = 64 << 10  # of an Arm kernel
# All three are parts of glibc, which had threads apart until 2.34. musl takes each name to mean itself.
NEEDED = ("libc.so.6", "libm.so.6", "libpthread.so.0")

FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
PROGRAM_HEADER = struct.Struct("<IIQQQQQQ")
SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
RELOCATION = struct.Struct("<QIIq")
DYNAMIC_ENTRY = struct.Struct("<QQ")

IDENTITY = b"\x7fELF\x02\x01\x01"  # 64 bits, little-endian, version 1
ET_DYN = 3
GLOBAL_FUNCTION = 0x12
PT_LOAD, PT_DYNAMIC, PT_GNU_STACK, PT_GNU_RELRO = 1, 2, 0x6474E551, 0x6474E552
PROGRAM_HEADERS = 6
PF_X, PF_W, PF_R = 1, 2, 4
SHT_PROGBITS, SHT_STRTAB, SHT_RELA, SHT_HASH, SHT_DYNAMIC, SHT_NOBITS, SHT_DYNSYM = 1, 3, 4, 5, 6, 8, 11
SHT_INIT_ARRAY, SHT_FINI_ARRAY = 14, 15
READ_ONLY, WRITABLE, EXECUTABLE = 2, 3, 6  # SHF_ALLOC, with SHF_WRITE or SHF_EXECINSTR
DT_NULL, DT_NEEDED, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_RELA, DT_RELASZ, DT_RELAENT = 0, 1, 4, 5, 6, 7, 8, 9
DT_STRSZ, DT_SYMENT, DT_SONAME, DT_INIT_ARRAY, DT_FINI_ARRAY, DT_INIT_ARRAYSZ, DT_FINI_ARRAYSZ = (
    10,
    11,
    14,
    25,
    26,
    27,
    28,
)
DT_FLAGS, DF_BIND_NOW = 30, 8
MOST_DYNAMIC_ENTRIES = 20


class Architecture(NamedTuple):
    machine: int
    glob_dat: int  # the relocation that gives a symbol's address
    relative: int  # and the one that adds the library's


ARCHITECTURES = {"x86_64": Architecture(EM_X86_64, 6, 8), "aarch64": Architecture(EM_AARCH64, 1025, 1027)}


class Kind(NamedTuple):
    type: int
    flags: int
    alignment: int = WORD
    entry_bytes: int = 0
    link: str = ""
    info: int = 0


SECTIONS = {
    ".hash": Kind(SHT_HASH, READ_ONLY, entry_bytes=4, link=".dynsym"),
    ".dynsym": Kind(SHT_DYNSYM, READ_ONLY, entry_bytes=SYMBOL.size, link=".dynstr", info=1),
    ".dynstr": Kind(SHT_STRTAB, READ_ONLY, 1),
    ".rela.dyn": Kind(SHT_RELA, READ_ONLY, entry_bytes=RELOCATION.size, link=".dynsym"),
    ".text": Kind(SHT_PROGBITS, EXECUTABLE, PAGE),
    ".data.rel.ro": Kind(SHT_PROGBITS, WRITABLE, PAGE),
    ".init_array": Kind(SHT_INIT_ARRAY, WRITABLE, entry_bytes=WORD),
    ".fini_array": Kind(SHT_FINI_ARRAY, WRITABLE, entry_bytes=WORD),
    ".got": Kind(SHT_PROGBITS, WRITABLE, entry_bytes=WORD),
    ".dynamic": Kind(SHT_DYNAMIC, WRITABLE, entry_bytes=DYNAMIC_ENTRY.size, link=".dynstr"),
    ".bss": Kind(SHT_NOBITS, WRITABLE),
    ".shstrtab": Kind(SHT_STRTAB, 0, 1),
}
NUMBERS = {name: number for number, name in enumerate(["", *SECTIONS])}


class Place(NamedTuple):
    offset: int  # in the file
    address: int
    size: int

    @property
    def end(self) -> int:
        return self.address + self.size


class Strings:
    def __init__(self, strings: Sequence[str]) -> None:
        self.data = bytearray(1)
        self.offsets = {string: append(self.data, string.encode() + b"\0", 1) for string in strings}


def write(library: SharedLibrary) -> bytes:
    architecture, imports = ARCHITECTURES[library.architecture], library.code.imports()
    names = [*imports, *library.exports]
    strings, section_names = Strings([library.file_name, *NEEDED, *names]), Strings(list(SECTIONS))
    contents: dict[str, bytes | bytearray] = {
        ".hash": _hash_table(names),
        ".dynstr": strings.data,
        ".data.rel.ro": library.constants.data,
        ".shstrtab": section_names.data,
    }
    sizes = {name: len(data) for name, data in contents.items()} | {
        ".dynsym": (1 + len(names)) * SYMBOL.size,
        ".rela.dyn": (len(library.constants.pointers) + 2 + len(imports)) * RELOCATION.size,
        ".text": len(library.code.data),
        ".init_array": WORD,
        ".fini_array": WORD,
        ".got": len(imports) * WORD,
        ".dynamic": MOST_DYNAMIC_ENTRIES * DYNAMIC_ENTRY.size,
        ".bss": library.variable_bytes,
    }
    places = _lay_out(sizes)
    code, constants = places[".text"].address, places[".data.rel.ro"].address
    variables = aligned(places[".dynamic"].end, LARGEST_PAGE)  # past the last page that becomes read-only
    places[".bss"] = places[".bss"]._replace(size=variables + library.variable_bytes - places[".bss"].address)
    slots = {name: places[".got"].address + number * WORD for number, name in enumerate(imports)}

    symbols = [(0, 0, 0, 0, 0, 0), *((strings.offsets[name], GLOBAL_FUNCTION, 0, 0, 0, 0) for name in imports)]
    for name, offset in library.exports.items():
        symbols.append((strings.offsets[name], GLOBAL_FUNCTION, 0, NUMBERS[".text"], code + offset, 0))
    pointers = {constants + at: target for at, target in library.constants.pointers.items()}
    pointers[places[".init_array"].address] = Address(Segment.CODE, library.initializer)
    pointers[places[".fini_array"].address] = Address(Segment.CODE, library.finalizer)
    starts = {Segment.CODE: code, Segment.CONSTANTS: constants}
    relocations = [(at, architecture.relative, 0, starts[to.segment] + to.offset) for at, to in pointers.items()]
    relocations += [(slots[name], architecture.glob_dat, number, 0) for number, name in enumerate(imports, 1)]

    contents[".text"] = library.bound_code(code, slots, constants, variables)
    contents[".dynsym"] = _table(SYMBOL, symbols)
    contents[".rela.dyn"] = _table(RELOCATION, relocations)
    contents[".dynamic"] = _table(DYNAMIC_ENTRY, _dynamic_entries(library, strings, places))
    return _file(architecture, places, contents, _segments(places, variables), section_names)


def _lay_out(sizes: Mapping[str, int]) -> dict[str, Place]:
    """Each segment is a largest page further from its offset than the last, so no two share a page in memory."""
    places = {}
    offset, shift, flags = FILE_HEADER.size + PROGRAM_HEADERS * PROGRAM_HEADER.size, 0, READ_ONLY
    for name, kind in SECTIONS.items():
        shift += LARGEST_PAGE * (kind.flags != flags)
        offset, flags = aligned(offset, kind.alignment), kind.flags
        places[name] = Place(offset, offset + shift if flags else 0, sizes[name])
        offset += sizes[name] * (kind.type != SHT_NOBITS)
    return places


def _segments(places: Mapping[str, Place], variables: int) -> list[tuple[int, ...]]:
    def segment(kind: int, flags: int, first: Place, stored_end: int, end: int, alignment: int) -> tuple[int, ...]:
        start = first.address
        return kind, flags, first.offset, start, start, stored_end - start, end - start, alignment

    start, tables = Place(0, 0, 0), places[".rela.dyn"]
    code, data, dynamic = places[".text"], places[".data.rel.ro"], places[".dynamic"]
    return [
        segment(PT_LOAD, PF_R, start, tables.end, tables.end, LARGEST_PAGE),
        segment(PT_LOAD, PF_R | PF_X, code, code.end, code.end, LARGEST_PAGE),
        segment(PT_LOAD, PF_R | PF_W, data, dynamic.end, places[".bss"].end, LARGEST_PAGE),
        segment(PT_DYNAMIC, PF_R | PF_W, dynamic, dynamic.end, dynamic.end, WORD),
        segment(PT_GNU_RELRO, PF_R, data, dynamic.end, variables, 1),
        segment(PT_GNU_STACK, PF_R | PF_W, start, 0, 0, 16),
    ]


def _dynamic_entries(library: SharedLibrary, strings: Strings, places: Mapping[str, Place]) -> list[tuple[int, int]]:
    addresses = {DT_HASH: ".hash", DT_SYMTAB: ".dynsym", DT_STRTAB: ".dynstr", DT_RELA: ".rela.dyn"}
    addresses |= {DT_INIT_ARRAY: ".init_array", DT_FINI_ARRAY: ".fini_array"}
    sizes = {
        DT_STRSZ: ".dynstr",
        DT_RELASZ: ".rela.dyn",
        DT_INIT_ARRAYSZ: ".init_array",
        DT_FINI_ARRAYSZ: ".fini_array",
    }
    return [
        *((DT_NEEDED, strings.offsets[name]) for name in NEEDED),
        (DT_SONAME, strings.offsets[library.file_name]),
        *((tag, places[name].address) for tag, name in addresses.items()),
        *((tag, places[name].size) for tag, name in sizes.items()),
        (DT_SYMENT, SYMBOL.size),
        (DT_RELAENT, RELOCATION.size),
        (DT_FLAGS, DF_BIND_NOW),
        (DT_NULL, 0),
    ]


def _hash_table(names: Sequence[str]) -> bytes:
    """A System V hash table of one bucket, whose chain is all the symbols: there are only a few dozen."""
    chain = [0, *range(len(names))]
    return struct.pack(f"<{3 + len(chain)}I", 1, len(chain), len(names), *chain)


def _file(
    architecture: Architecture,
    places: Mapping[str, Place],
    contents: Mapping[str, bytes | bytearray],
    segments: Sequence[tuple[int, ...]],
    names: Strings,
) -> bytes:
    file = bytearray(places[".shstrtab"].offset)
    for name, data in contents.items():
        assert len(data) <= places[name].size, name
        file[places[name].offset : places[name].offset + len(data)] = data
    headers = [(0,) * 10]
    for name, kind in SECTIONS.items():
        offset, address, size = places[name]
        details = NUMBERS[kind.link], kind.info, kind.alignment, kind.entry_bytes
        headers.append((names.offsets[name], kind.type, kind.flags, address, offset, size, *details))
    sections = append(file, _table(SECTION_HEADER, headers), WORD)
    counts = PROGRAM_HEADER.size, len(segments), SECTION_HEADER.size, len(headers), NUMBERS[".shstrtab"]
    head = IDENTITY, ET_DYN, architecture.machine, 1, 0, FILE_HEADER.size, sections, 0, FILE_HEADER.size, *counts
    start = FILE_HEADER.pack(*head) + _table(PROGRAM_HEADER, segments)
    return start + file[len(start) :]


def _table(row: struct.Struct, rows: Sequence[tuple[int, ...]]) -> bytes:
    return b"".join(row.pack(*each) for each in rows)
