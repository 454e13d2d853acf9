"""Measures this machine's roofline, for the HTML report: peak multiply-adds, and memory read bandwidth."""

from __future__ import annotations

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from firesteel.llvm import codegen, machine
from firesteel.llvm.function import Module
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.platform import Library
from firesteel.targets.cpu.gemm.microkernel import Microkernel

CHAINS = 12  # independent sums, enough to hide the latency of a multiply-add
STREAMS = 4
PIECES = 16  # for each thread. A faster core takes more of them, as it does of a GEMM
ITERATIONS = 600_000
PIECE_ALIGNMENT = 1024  # bytes: whole vectors for each stream
READ_BYTES = 512 << 20  # far more than any cache


def emit_multiply_adds(b: IRBuilder, name: str, microkernel: Microkernel) -> None:
    data, iterations, lanes = b.pointer_parameter(torch.float32), b.parameter(), b.machine.lanes()
    dtype = torch.int16 if microkernel.short_steps else microkernel.accumulator
    totals = [b.variable(b.load(data + chain * lanes, lanes).view(dtype)) for chain in range(CHAINS)]
    factor = b.load(data, lanes)
    with b.loop(0, iterations):
        for total in totals:  # LLVM would hoist a product that is an instruction of its own, if it never changed
            total.value = microkernel.step(total.value if microkernel.temporaries else factor, factor, total.value)
    for chain, total in enumerate(totals):
        b.store(data + chain * lanes, total.value.view(torch.float32))
    b.finish(name, export=True)


def emit_reads(b: IRBuilder) -> None:
    data, count, lanes = b.pointer_parameter(torch.int32), b.parameter(), b.machine.lanes()
    seen = b.variable(b.value(0, torch.int32, lanes))
    with b.loop(0, count // STREAMS, lanes) as position:
        for stream in range(STREAMS):
            seen.value ^= b.load(data + stream * (count // STREAMS) + position, lanes)
    b.store(data, seen.value)
    b.finish("reads", export=True)


class Roofline:
    """Runs the microbenchmarks on `torch.get_num_threads()` threads. Each repeat gives one sample."""

    def __init__(self) -> None:
        self.machine = machine.current()
        self.threads = torch.get_num_threads()
        module = Module(self.machine)
        rows = Microkernel.all_on(self.machine)
        self.microkernels = {"float32": next(row for row in rows if row.left == torch.float32)}
        for bits in (8, 4):  # the fastest for such codes, or else float32's
            suited = (row for row in rows if row.accumulator == torch.int32 and row.bits >= bits)
            self.microkernels[f"int{bits}"] = next(suited, self.microkernels["float32"])
        for name, microkernel in self.microkernels.items():
            emit_multiply_adds(IRBuilder(module), name, microkernel)
        emit_reads(IRBuilder(module))
        self._library = Library(codegen.machine_code(module))
        self._pieces = PIECES * self.threads
        self._pool = ThreadPoolExecutor(self.threads)

    def gflops(self, repeats: int = 15, weights: str = "float32") -> list[float]:
        """Count two operations for each multiply-add, with the instruction for `weights`, a key of `microkernels`."""
        data = torch.ones(self._pieces, CHAINS * self.machine.lanes())
        flops = 2 * data.numel() * ITERATIONS * self.microkernels[weights].kr
        return [flops / self._seconds(weights, data, ITERATIONS) / 1e9 for _ in range(repeats)]

    def gigabytes_per_second(self, repeats: int = 15) -> list[float]:
        count = READ_BYTES // self._pieces // PIECE_ALIGNMENT * PIECE_ALIGNMENT // torch.float32.itemsize
        data = torch.ones(self._pieces, count)
        return [data.nbytes / self._seconds("reads", data, count) / 1e9 for _ in range(repeats)]

    def _seconds(self, name: str, data: torch.Tensor, count: int) -> float:
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(self._library.address(name))
        start = time.perf_counter()
        list(self._pool.map(lambda row: function(row.data_ptr(), count), data))  # ctypes releases the GIL
        return time.perf_counter() - start
