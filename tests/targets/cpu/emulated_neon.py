"""A pytest plugin that makes NEON the host: kernels are compiled for AArch64, and each call runs under qemu-user.

`make test-arm` uses it for the tests of kernels. Most of their time goes to the compiler, which stays native.
"""

import ctypes
import dataclasses
import functools
import struct
import subprocess
import tempfile
import weakref
from pathlib import Path

import pytest
import torch

from firesteel.guards import native_loop as guard_loop
from firesteel.llvm import linker, machine
from firesteel.runtime.cpu import abi, binding, pools, timing

NEON = dataclasses.replace(machine.GENERIC["neon"], features=frozenset({"neon", *machine.ARM_EXTENSIONS.values()}))
QEMU = "qemu-aarch64", "-cpu", "max,sve=off,sme=off,pauth=off", "-L", "/usr/aarch64-linux-gnu"
PAGE = 4096
folder = tempfile.TemporaryDirectory(prefix="firesteel-neon-")
guest = Path(folder.name, "guest")
arenas = weakref.WeakValueDictionary()


class KnownArena(pools.Arena):
    def __init__(self, size):
        super().__init__(size)
        arenas[self.address] = self


def pytest_configure():
    source = Path(__file__).with_name("neon_guest.c")
    subprocess.run(["aarch64-linux-gnu-gcc", "-O1", "-pthread", "-rdynamic", source, "-o", guest], check=True)
    guards = guard_loop.guard_loop(machine.host())  # they read this process's objects, so they cannot be emulated
    guard_loop.guard_loop = lambda target: guards
    machine.host = lambda: NEON
    pools.Arena = KnownArena
    binding.NativeCode.load = load


def load(self, natively=binding.NativeCode.load):
    if linker.STUBS[linker.EM_AARCH64] not in self.image.code:
        return natively(self)
    runs = {name: functools.partial(call, self.image, run.table) for name, run in self.runs.items()}
    allocator = lambda dtype: functools.partial(torch.empty_strided, dtype=dtype, device="cpu")
    return {**runs, "allocator": allocator, "samplers": NoSamplers()}


class NoSamplers:
    def __getattr__(self, name):
        return None  # so ATen draws


def call(image, table, *arguments):
    if timing.timers.value:
        pytest.skip("the guest reports no times")
    file, fixups, regions = bytearray(PAGE), [], {}

    def append(data, alignment=64):
        file.extend(bytes(-len(file) % alignment) + data)
        return len(file) - len(data)

    def copy_of(address, size):
        if address not in regions:
            regions[address] = append(ctypes.string_at(address, size) if size else b""), size
        return regions[address][0]

    start, code_end = append(image.code, PAGE), append(b"", PAGE)
    torchs = binding.ALLOCATION | binding.INSPECTION
    needed = (name for name in image.imports if not name.startswith("Py") and name not in torchs)
    fixups += [(start + image.imports[name], append(name.encode() + b"\0")) for name in needed]
    occupancy = append(struct.pack("5q", *abi.Occupancy(cores=arguments[0])))
    context = append(struct.pack("6q", *abi.RunContext(start, arguments[0], occupancy, abi.BRIEF_SPINS)))
    fixups += [(context, 0), (context + 8 * abi.RunContext._fields.index("occupancy"), 0)]
    head = abi.TableHead(*struct.unpack_from(f"{len(abi.TableHead._fields)}q", table))
    slots = append(struct.pack("q", 1) + bytes(8 * len(arguments)))
    for slot, argument in enumerate(arguments, abi.THREADS_SLOT):
        if isinstance(argument, torch.Tensor):
            storage = argument.untyped_storage()
            argument = copy_of(storage.data_ptr(), storage.nbytes()) + argument.storage_offset() * argument.itemsize
            fixups.append((slots + 8 * slot, 0))
        elif slot == head.progress_slot or (type(argument) is int and argument in arenas):
            argument = copy_of(argument, 8 if slot == head.progress_slot else arenas[argument].size)
            fixups.append((slots + 8 * slot, 0))
        struct.pack_into("d" if isinstance(argument, float) else "q", file, slots + 8 * slot, argument)
    fixups_at = append(b"".join(struct.pack("2q", *fixup) for fixup in fixups))
    job = 0, code_end, start + image.exports[abi.ENTRY], context, append(table), slots, fixups_at, len(fixups)
    struct.pack_into("8q", file, 0, *job)

    with tempfile.NamedTemporaryFile(dir=folder.name) as exchange:
        Path(exchange.name).write_bytes(file)
        subprocess.run([*QEMU, guest, exchange.name], check=True)
        after = exchange.read()
    for address, (start, size) in regions.items():
        if after[start : start + size] != file[start : start + size]:
            ctypes.memmove(address, after[start : start + size], size)
    return struct.unpack_from("q", after)[0] == abi.RunStatus.CHECK_FAILED
