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

from firesteel.runtime import host, native
from firesteel.targets.cpu import driver, machine, plan, team
from firesteel.targets.cpu.assemble import machine_code
from firesteel.targets.cpu.builder import Builder
from firesteel.targets.cpu.function import Module

NEON = machine.GENERIC["neon"]
PAGE = 4096
folder = tempfile.TemporaryDirectory(prefix="firesteel-neon-")
guest = Path(folder.name, "guest")
blocks = weakref.WeakValueDictionary()


class KnownBlock(host.Block):
    def __init__(self, size):
        super().__init__(size)
        blocks[self.address] = self


def pytest_configure():
    source = Path(__file__).with_name("neon_guest.c")
    subprocess.run(["aarch64-linux-gnu-gcc", "-O1", "-pthread", source, "-o", guest], check=True)
    machine.host = lambda: NEON
    host.Block = KnownBlock
    native.Native.load = load


def load(self):
    runs = {name: functools.partial(call, self.kernels, table) for name, table in self.plans.items()}
    return {**runs, "allocator": lambda dtype: functools.partial(torch.empty_strided, dtype=dtype, device="cpu")}


@functools.cache
def steps_image():
    b = Builder(Module(NEON))
    b.finish("steps", driver.run_steps(b), export=True)
    return machine_code(b.module)


def call(kernels, table, *arguments):
    file, fixups, regions = bytearray(PAGE), [], {}

    def append(data, alignment=64):
        file.extend(bytes(-len(file) % alignment) + data)
        return len(file) - len(data)

    def copy_of(address, size):
        if address not in regions:
            regions[address] = append(ctypes.string_at(address, size) if size else b""), size
        return regions[address][0]

    images = steps_image(), kernels
    starts = [append(image.code, PAGE) for image in images]
    code_end = append(b"", PAGE)
    for image, start in zip(images, starts):
        fixups += [(start + place, append(name.encode() + b"\0")) for name, place in image.imports.items()]
    header = dict.fromkeys(native.Header._fields, 0) | {"kernels": starts[1]}
    table_at = append(struct.pack(f"{len(header)}q", *header.values()) + table)
    fixups.append((table_at + 8 * list(header).index("kernels"), 0))
    slots = append(struct.pack("q", 1) + bytes(8 * len(arguments)))
    for slot, argument in enumerate(arguments, plan.THREADS):
        if isinstance(argument, torch.Tensor):
            storage = argument.untyped_storage()
            argument = copy_of(storage.data_ptr(), storage.nbytes()) + argument.storage_offset() * argument.itemsize
            fixups.append((slots + 8 * slot, 0))
        elif type(argument) is int and argument in blocks:
            argument = copy_of(argument, blocks[argument].size)
            fixups.append((slots + 8 * slot, 0))
        struct.pack_into("d" if isinstance(argument, float) else "q", file, slots + 8 * slot, argument)
    shared = append(bytes(4 * team.WORDS))
    fixups_at = append(b"".join(struct.pack("2q", *fixup) for fixup in fixups))
    job = code_end, starts[0] + images[0].exports["steps"], table_at, slots, shared, arguments[0], fixups_at, len(fixups)
    struct.pack_into("8q", file, 0, *job)

    with tempfile.NamedTemporaryFile(dir=folder.name) as exchange:
        Path(exchange.name).write_bytes(file)
        subprocess.run(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", guest, exchange.name], check=True)
        after = exchange.read()
    for address, (start, size) in regions.items():
        if after[start : start + size] != file[start : start + size]:
            ctypes.memmove(address, after[start : start + size], size)
    return bool(after[shared + 4 * team.FAILED])
