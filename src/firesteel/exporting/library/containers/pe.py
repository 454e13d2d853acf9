"""Writes a PE dynamic-link library, for x86-64 Windows.

.text    the code, and the entry point
.rdata   the constants, the imports' addresses, the import directory and the export directory
.data    the variables
.reloc   where the constants hold pointers
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from firesteel.exporting.library.containers.shared_library import PAGE, WORD, Segment, SharedLibrary, aligned
from firesteel.llvm.linker import append

DOS_HEADER = struct.pack("<2s58xI", b"MZ", 64)
FILE_HEADER = struct.Struct("<4sHH12xHH")
OPTIONAL_HEADER = struct.Struct("<H2xIIIIIQIIHH4xHH4xII4xHHQQQQ4xI")
DIRECTORY = struct.Struct("<II")
SECTION_HEADER = struct.Struct("<8sIIII12xI")
IMPORT_DESCRIPTOR = struct.Struct("<I8xII")
EXPORT_DIRECTORY = struct.Struct("<12xIIIIIII")

AMD64, PE32_PLUS, CONSOLE = 0x8664, 0x20B, 3
LARGE_ADDRESS_DLL = 0x2022  # an executable image too
RANDOMIZED_NO_EXECUTE = 0x160  # high-entropy addresses, a dynamic base, and no execution of data
WINDOWS_VERSION = 6, 2  # Windows 8 has `WaitOnAddress`
STACK_AND_HEAP = 1 << 20, PAGE, 1 << 20, PAGE  # to reserve and to commit, which only a program's header decides
IMAGE_BASE = 0x180000000
FILE_ALIGNMENT = 512
DIRECTORIES = 16
EXPORTS, IMPORTS, BASE_RELOCATIONS, IMPORT_ADDRESSES = 0, 1, 5, 12
CODE, READ_ONLY, ZEROED, DISCARDABLE = 0x60000020, 0x40000040, 0xC0000080, 0x42000040  # a section's flags
DIR64 = 10 << 12  # the relocation of a 64-bit address

ENTRY_BYTES = 32
SYNCHRONIZATION = frozenset({"WaitOnAddress", "WakeByAddressAll", "WakeByAddressSingle"})


class Section(NamedTuple):
    name: bytes
    address: int  # relative to the image's base, as all addresses here are
    size: int
    data: bytes | bytearray
    flags: int


class Range(NamedTuple):
    address: int = 0
    size: int = 0


class _Tables:
    """The read-only section, as it grows."""

    def __init__(self, address: int, data: bytearray) -> None:
        self.address, self.data = address, bytearray(data)

    def add(self, data: bytes, alignment: int = WORD) -> Range:
        return Range(self.address + append(self.data, data, alignment), len(data))

    def add_text(self, text: str, prefix: bytes = b"") -> int:
        return self.add(prefix + text.encode() + b"\0", 2).address

    def add_array(self, code: str, numbers: Sequence[int]) -> Range:
        return self.add(struct.pack(f"<{len(numbers)}{code}", *numbers))


def write(library: SharedLibrary) -> bytes:
    code, entry = PAGE, aligned(len(library.code.data), 16)
    tables = _Tables(aligned(code + entry + ENTRY_BYTES, PAGE), library.constants.data)
    starts = {Segment.CODE: code, Segment.CONSTANTS: tables.address}
    for at, target in library.constants.pointers.items():
        struct.pack_into("<Q", tables.data, at, IMAGE_BASE + starts[target.segment] + target.offset)
    slots, directories = _add_imports(tables, library.code.imports())
    exports = {name: code + offset for name, offset in library.exports.items()}
    directories[EXPORTS] = _add_exports(tables, library.file_name, exports)

    variables = aligned(tables.address + len(tables.data), PAGE)
    relocations = _base_relocations(tables.address + at for at in library.constants.pointers)
    directories[BASE_RELOCATIONS] = Range(aligned(variables + library.variable_bytes, PAGE), len(relocations))
    text = library.bound_code(code, slots, tables.address, variables).ljust(entry, b"\0") + _entry_point(library, entry)
    sections = [
        Section(b".text", code, len(text), text, CODE),
        Section(b".rdata", tables.address, len(tables.data), tables.data, READ_ONLY),
        Section(b".data", variables, library.variable_bytes, b"", ZEROED),
        Section(b".reloc", *directories[BASE_RELOCATIONS], relocations, DISCARDABLE),
    ]
    return _file(sections, directories, code + entry)


def _entry_point(library: SharedLibrary, at: int) -> bytes:
    """`DllMain`, whose second argument is 1 as the library is loaded, 0 as it is unloaded, and more for a thread."""
    code = b""
    for reason, target in ((1, library.initializer), (0, library.finalizer)):
        code += bytes.fromhex(f"83fa{reason:02x}0f84")  # cmp edx, reason; je target
        code += struct.pack("<i", target - (at + len(code) + 4))
    return code + bytes.fromhex("b801000000c3")  # mov eax, 1; ret


def _provider(function: str) -> str:
    """Windows capitalizes its own functions, and the C runtime does not."""
    if function in SYNCHRONIZATION:
        return "api-ms-win-core-synch-l1-2-0.dll"
    return "kernel32.dll" if function[0].isupper() else "ucrtbase.dll"


def _add_imports(tables: _Tables, functions: Sequence[str]) -> tuple[dict[str, int], dict[int, Range]]:
    """Give the slot of each function, and the directories."""
    groups = {dll: list(names) for dll, names in itertools.groupby(sorted(functions, key=_provider), _provider)}
    rows = [name for names in groups.values() for name in (*names, "")]  # a zero ends each library's
    entries = [tables.add_text(name, prefix=bytes(2)) if name else 0 for name in rows]  # with no hint of its ordinal
    lookups, addresses = tables.add_array("Q", entries), tables.add_array("Q", entries)
    descriptors = b""
    for dll, names in groups.items():
        first = rows.index(names[0]) * WORD
        descriptors += IMPORT_DESCRIPTOR.pack(lookups.address + first, tables.add_text(dll), addresses.address + first)
    slots = {name: addresses.address + number * WORD for number, name in enumerate(rows) if name}
    return slots, {IMPORTS: tables.add(descriptors + bytes(IMPORT_DESCRIPTOR.size)), IMPORT_ADDRESSES: addresses}


def _add_exports(tables: _Tables, file_name: str, exports: Mapping[str, int]) -> Range:
    """Linkers read the names and arrays only if they lie in the directory's range, after its head."""
    head, names = tables.add(bytes(EXPORT_DIRECTORY.size)), sorted(exports)  # for the loader's binary search
    arrays = (
        tables.add_array("I", [exports[name] for name in names]),
        tables.add_array("I", [tables.add_text(name) for name in names]),
        tables.add_array("H", range(len(names))),
    )
    fields = tables.add_text(file_name), 1, len(names), len(names), *(each.address for each in arrays)
    EXPORT_DIRECTORY.pack_into(tables.data, head.address - tables.address, *fields)
    return Range(head.address, tables.address + len(tables.data) - head.address)


def _base_relocations(addresses: Iterable[int]) -> bytes:
    blocks = b""
    for page, group in itertools.groupby(sorted(addresses), lambda address: address & -PAGE):
        entries = [DIR64 | address - page for address in group]
        entries += [0] * (len(entries) % 2)
        blocks += struct.pack(f"<II{len(entries)}H", page, 8 + 2 * len(entries), *entries)
    return blocks


def _file(sections: Sequence[Section], directories: Mapping[int, Range], entry: int) -> bytes:
    optional_bytes = OPTIONAL_HEADER.size + DIRECTORIES * DIRECTORY.size
    head = DOS_HEADER + FILE_HEADER.pack(b"PE", AMD64, len(sections), optional_bytes, LARGE_ADDRESS_DLL)
    head_bytes = aligned(len(head) + optional_bytes + len(sections) * SECTION_HEADER.size, FILE_ALIGNMENT)
    body, section_headers = b"", b""
    for name, address, size, data, flags in sections:
        stored = aligned(len(data), FILE_ALIGNMENT)
        offset = head_bytes + len(body) if data else 0
        section_headers += SECTION_HEADER.pack(name, size, address, stored, offset, flags)
        body += data.ljust(stored, b"\0")
    code, last = sections[0], sections[-1]
    code_bytes = aligned(code.size, FILE_ALIGNMENT)
    head += OPTIONAL_HEADER.pack(
        *(PE32_PLUS, code_bytes, len(body) - code_bytes, FILE_ALIGNMENT, entry, code.address),
        *(IMAGE_BASE, PAGE, FILE_ALIGNMENT, *WINDOWS_VERSION, *WINDOWS_VERSION),
        *(aligned(last.address + last.size, PAGE), head_bytes, CONSOLE, RANDOMIZED_NO_EXECUTE),
        *(*STACK_AND_HEAP, DIRECTORIES),
    )
    head += b"".join(DIRECTORY.pack(*directories.get(number, Range())) for number in range(DIRECTORIES))
    return (head + section_headers).ljust(head_bytes, b"\0") + body
