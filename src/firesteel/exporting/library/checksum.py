"""The checksum of the weights' file: in torch as it is written, and in native code as it is loaded.

Each 64-bit word is mixed with its position to give `x`, and adds `x + low(x) * high(x)`, as in XXH3's inner loop. The
sum is the same in any order, so threads share it, and SSE2 keeps up with memory. It finds accidents and not forgeries.
"""

from __future__ import annotations

import torch
from torch import int64

from firesteel.exporting.library.builder import LibraryBuilder
from firesteel.exporting.library.containers.shared_library import WORD
from firesteel.exporting.library.pool import POOL
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import PointerValue, SSAValue
from firesteel.targets.cpu.executor.c_entry import CStruct

KEY_STEP = 0x9E3779B97F4A7C15 - 2**64  # the golden ratio
LOW_HALF = 0xFFFFFFFF
LANES = 8  # the file is whole vectors
CHUNK_WORDS = (2 << 20) // WORD
STREAMS = 4  # parts of a chunk that are read side by side, which keeps more misses in flight
AHEAD_WORDS = 256  # the hardware's own prefetching stops at each page
CHUNKS_FOR_A_THREAD = 2
JOB = ("words", "count", "next", "sum")


def of_words(words: torch.Tensor, first: int) -> int:
    """Sum int64 words, of which the first is at this position in the file."""
    x = words ^ torch.arange(first + 1, first + 1 + len(words), dtype=int64, device="cpu") * KEY_STEP
    return int((x + (x & LOW_HALF) * (x >> 32 & LOW_HALF)).sum()) % 2**64


def emit_of_file(b: LibraryBuilder, pool: CStruct, threads: SSAValue, words: PointerValue, count: SSAValue) -> SSAValue:
    job = CStruct(JOB, b.stack(int64, len(JOB)))
    job["words"], job["count"], job["next"], job["sum"] = words.address, count, b.value(0), b.value(0)
    threads = b.min(threads, count // (CHUNKS_FOR_A_THREAD * CHUNK_WORDS) + 1)
    POOL.emit_parallel(b, pool.start.address, threads, b.subroutine("sum_chunks", _sum_chunks, "sum_chunks"), job.start)
    return job["sum"]


def _sum_chunks(b: IRBuilder) -> None:
    job, _, _ = CStruct(JOB, b.pointer_parameter(int64)), b.parameter(), b.parameter()
    words, count = job.pointer("words"), job["count"]
    start, total = b.variable(0), b.variable(b.value(0, int64, LANES))

    def claim() -> SSAValue:
        start.value = b.atomic_add(job.address("next"), CHUNK_WORDS)
        return start.value < count

    def add(first: SSAValue, length: SSAValue, streams: int) -> None:
        key = b.variable((b.iota(LANES) + (first + 1)) * KEY_STEP)
        with b.loop(first, first + length, LANES) as at:
            for offset in (length * stream for stream in range(streams)):
                b.prefetch(words + (at + offset + AHEAD_WORDS))
                x = b.load(words + (at + offset), LANES) ^ (key.value + offset * KEY_STEP)
                total.value += x + (x & LOW_HALF) * (x >> 32 & LOW_HALF)
            key.value += KEY_STEP * LANES

    with b.repeat_while(claim):
        size = b.min(count - start.value, CHUNK_WORDS)
        part = size // (STREAMS * LANES) * LANES
        add(start.value, part, STREAMS)
        add(start.value + STREAMS * part, size - STREAMS * part, 1)
    b.atomic_add(job.address("sum"), b.fold(total.value, lambda left, right: left + right))
