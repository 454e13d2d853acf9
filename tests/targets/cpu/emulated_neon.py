"""A pytest plugin that makes NEON the host: kernels are compiled for AArch64, and each call runs under qemu-user.

`make test-neon` uses it. It needs qemu-aarch64 and aarch64-linux-gnu-gcc (Debian: qemu-user, gcc-aarch64-linux-gnu).
"""

import ctypes
import functools
import struct
import subprocess
import tempfile
import weakref
from pathlib import Path

import torch

from firesteel.guards import native as guard_loop
from firesteel.llvm import linker, machine
from firesteel.runtime.cpu import binding
from firesteel.runtime.ops import host_support
from firesteel.targets.cpu.executor import launch_table, team

NEON = machine.GENERIC["neon"]
PAGE = 4096
folder = tempfile.TemporaryDirectory(prefix="firesteel-neon-")
guest = Path(folder.name, "guest")
blocks = weakref.WeakValueDictionary()


class KnownBlock(host_support.Block):
    def __init__(self, size):
        super().__init__(size)
        blocks[self.address] = self


def pytest_configure():
    source = Path(__file__).with_name("neon_guest.c")
    subprocess.run(["aarch64-linux-gnu-gcc", "-O1", "-pthread", source, "-o", guest], check=True)
    guards = guard_loop.guard_loop(machine.host())  # they read this process's objects, so they cannot be emulated
    guard_loop.guard_loop = lambda target: guards
    machine.host = lambda: NEON
    host_support.Block = KnownBlock
    binding.Native.load = load


def load(self, natively=binding.Native.load):
    if linker.JUMPS[linker.AARCH64] not in self.image.code:
        return natively(self)
    runs = {name: functools.partial(call, self.image, table) for name, table in self.plans.items()}
    return {**runs, "allocator": lambda dtype: functools.partial(torch.empty_strided, dtype=dtype, device="cpu")}


def call(image, table, *arguments):
    file, fixups, regions = bytearray(PAGE), [], {}

    def append(data, alignment=64):
        file.extend(bytes(-len(file) % alignment) + data)
        return len(file) - len(data)

    def copy_of(address, size):
        if address not in regions:
            regions[address] = append(ctypes.string_at(address, size) if size else b""), size
        return regions[address][0]

    start, code_end = append(image.code, PAGE), append(b"", PAGE)
    needed = (name for name in image.imports if not name.startswith("Py") and name not in binding.OPTIONAL)
    fixups += [(start + image.imports[name], append(name.encode() + b"\0")) for name in needed]
    header = dict.fromkeys(binding.Header._fields, 0) | {"kernels": start}
    table_at = append(struct.pack(f"{len(header)}q", *header.values()) + table)
    fixups.append((table_at + 8 * list(header).index("kernels"), 0))
    counts = launch_table.Counts(*struct.unpack_from(f"{len(launch_table.Counts._fields)}q", table))
    progress = (
        ctypes.c_int64.from_address(arguments[counts.progress - launch_table.THREADS]) if counts.progress else None
    )
    slots = append(struct.pack("q", 1) + bytes(8 * len(arguments)))
    for slot, argument in enumerate(arguments, launch_table.THREADS):
        if isinstance(argument, torch.Tensor):
            storage = argument.untyped_storage()
            argument = copy_of(storage.data_ptr(), storage.nbytes()) + argument.storage_offset() * argument.itemsize
            fixups.append((slots + 8 * slot, 0))
        elif type(argument) is int and argument in blocks:
            argument = copy_of(argument, blocks[argument].size)
            fixups.append((slots + 8 * slot, 0))
        struct.pack_into("d" if isinstance(argument, float) else "q", file, slots + 8 * slot, argument)
    shared = append(bytes(4 * team.WORDS))
    struct.pack_into("i", file, shared + 4 * team.PROGRESS, progress.value if counts.is_undo else 0)
    fixups_at = append(b"".join(struct.pack("2q", *fixup) for fixup in fixups))
    job = code_end, start + image.exports["steps"], table_at, slots, shared, arguments[0], fixups_at, len(fixups)
    struct.pack_into("8q", file, 0, *job)

    with tempfile.NamedTemporaryFile(dir=folder.name) as exchange:
        Path(exchange.name).write_bytes(file)
        subprocess.run(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", guest, exchange.name], check=True)
        after = exchange.read()
    for address, (start, size) in regions.items():
        if after[start : start + size] != file[start : start + size]:
            ctypes.memmove(address, after[start : start + size], size)
    if counts.progress and not counts.is_undo:
        progress.value += struct.unpack_from("2q", after, shared + 4 * team.END)[1]
    return bool(after[shared + 4 * team.FAILED])
