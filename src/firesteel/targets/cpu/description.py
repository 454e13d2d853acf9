"""Describes a processor to the loop stage: its sizes, and what suits the CPU's GEMM kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any

import torch

from firesteel.llvm import machine as machines
from firesteel.llvm.machine import KIB, Machine
from firesteel.loops import ir
from firesteel.loops.ir.bags import Bags
from firesteel.loops.ir.contraction import (
    Attention,
    AttentionGradients,
    Convolution,
    ExpertGradient,
    ExpertMatmul,
    FilterGradient,
    Matmul,
    QuantizedMatmul,
    SiblingMatmuls,
)
from firesteel.loops.ir.index import Index, at_most, product
from firesteel.loops.ir.sorting import Sort
from firesteel.loops.ir.target import DotProduct, GemmThresholds, IntegerDot, ReductionSplit, SplitK, Target
from firesteel.options import Options
from firesteel.support.records import record
from firesteel.targets.cpu.band_fusion import fuse_bands
from firesteel.targets.cpu.compile import compile_program
from firesteel.targets.cpu.consumer_fusion import TileBudget, fuse_consumers
from firesteel.targets.cpu.gemm import autotune, winograd
from firesteel.targets.cpu.gemm.microkernel import STRIP, Microkernel
from firesteel.targets.cpu.gemm.primitives import round_up
from firesteel.targets.cpu.kernel import LARGE_TEAM

CONTRACTIONS = frozenset(
    {Matmul, QuantizedMatmul, SiblingMatmuls, Convolution, FilterGradient, Attention, AttentionGradients, Sort}
    | {ExpertMatmul, ExpertGradient, Bags}
)
THRESHOLDS = GemmThresholds(
    tiny_columns=4,
    tiny_elements=48,
    thin_depth=8,
    sibling_rows=128,
    sibling_width=64,
    few_channels=8,
    padded_side=64,
)
MIN_REDUCTION_PARTS, MAX_REDUCTION_PARTS = 64, 256  # the sum of the parts must be too short to be split again
MAX_TAPS = 512
MAX_HEAD_WIDTH = 512
ONEDNN_MIN_WORK = 16**3 + 1  # multiply-adds from which eager, too, uses an instruction that flushes subnormals
MEMORY_BOUND_PIXELS = 150  # a convolution with fewer outputs spends its time fetching the weights
MIN_KEYS_PER_PART = 128
MAX_QUERY_PARTS = 8
BALANCED_JOBS_PER_THREAD = 4  # with so many, a remainder matters little


@record(kw_only=True)
class CpuTarget(Target):
    tiles: TileBudget
    machine: Machine
    measured: dict[str, Any] = field(default_factory=dict, compare=False)

    def refusal(self, contraction: ir.Contraction, operand_sizes: Sequence[Sequence[Index]]) -> str | None:
        match contraction, operand_sizes:
            case Convolution(), (_, (_, _, *window)) if not at_most(product(window), MAX_TAPS):
                return f"its window has more than {MAX_TAPS} taps"
            case Attention() | AttentionGradients(), (query, _, value, *_):
                if not (at_most(query[-1], MAX_HEAD_WIDTH) and at_most(value[-1], MAX_HEAD_WIDTH)):
                    return f"its heads are wider than {MAX_HEAD_WIDTH}"
        return super().refusal(contraction, operand_sizes)

    def prefers_aten(self, dtype: torch.dtype, sizes: Sequence[int], is_constant: bool) -> bool:
        if not self.has_aten:
            return False
        compile_untuned = partial(compile_program, options=Options(), target=self.machine)
        return autotune.aten_is_faster(self.machine, dtype, sizes, is_constant, compile_untuned, self.measured)

    def may_mix(self, convolution: Convolution, window: Sequence[int]) -> bool:
        """Winograd's algorithm is for dense 3x3 windows."""
        return tuple(window) == (winograd.WINDOW,) * 2 and convolution.stride == convolution.dilation == (1, 1)

    def prefers_dot_product(self, convolution: Convolution, pixels: int, channels: int, weights_ready: bool) -> bool:
        if pixels < MEMORY_BOUND_PIXELS:
            return weights_ready
        return not (convolution.may_mix and channels >= winograd.MIN_CHANNELS)  # which is faster, in float32

    def split_attention_gradients(self, key_heads: int, group: int, keys: int) -> tuple[int, int]:
        """A thread takes whole key heads, unless there are too few to go round and each is much work."""
        if keys < 2 * MIN_KEYS_PER_PART:
            return 1, 1
        divisors = (each for each in range(1, group + 1) if group % each == 0)
        shares = next((each for each in divisors if self._is_balanced(key_heads * each)), group)
        jobs = key_heads * shares
        if self._is_balanced(jobs):
            return 1, shares
        return min(self.threads // math.gcd(jobs, self.threads), keys // MIN_KEYS_PER_PART, MAX_QUERY_PARTS), shares

    def _is_balanced(self, jobs: int) -> bool:
        return jobs % self.threads == 0 or jobs >= BALANCED_JOBS_PER_THREAD * self.threads

    def fuse_consumers(self, steps: Sequence[ir.ProgramStep]) -> Sequence[ir.ProgramStep]:
        return fuse_consumers(fuse_bands(steps, self.tiles, self.threads), self.tiles, self.threads)


def _reduction_split(threads: int) -> ReductionSplit:
    if threads < LARGE_TEAM:
        return ReductionSplit(length=1 << 17, results=4, parts=MIN_REDUCTION_PARTS)
    parts = min(round_up(MIN_REDUCTION_PARTS, threads), MAX_REDUCTION_PARTS)
    return ReductionSplit(length=1 << 15, results=max(threads // 2 + 1, 4), parts=parts, columns=64)


def _ordered_split(threads: int) -> ReductionSplit | None:
    """The parts do over twice the work, so it takes four times the threads to gain."""
    return ReductionSplit(length=1 << 14, results=threads // 4 + 1, parts=threads, columns=16) if threads >= 4 else None


def _split_k(threads: int) -> SplitK:
    return SplitK(side=128, depth=1024, min_parts=4, max_parts=max(1 << (threads - 1).bit_length(), 32))


def describe(machine: Machine | None = None) -> CpuTarget:
    """Describe `machine`, or the current one. The cache budgets are fixed, and do not follow its own caches."""
    machine = machine or machines.current()
    threads = machine.planned_threads
    dots = [each for each in Microkernel.all_on(machine) if each.kr > 1 and not each.lanewise]  # the least depth
    floats = [each for each in dots if each.left.is_floating_point]
    integers = [each for each in dots if not each.left.is_floating_point]
    return CpuTarget(
        device=torch.device("cpu"),
        threads=threads,
        vector_bytes=machine.vector_bytes,
        cache_line_bytes=64,
        cache_bytes=256 * KIB,
        spill_bytes=1024 * KIB,
        min_parallel_rows=max(threads // 2, 4),
        hadamard_block=64,
        attention_strip=STRIP,
        reduction_split=_reduction_split(threads),
        ordered_split=_ordered_split(threads),
        contractions=CONTRACTIONS,
        dot_products=tuple(DotProduct(each.left, each.kr, ONEDNN_MIN_WORK) for each in floats),
        integer_dots=tuple(IntegerDot(each.left, each.kr, each.bits, not each.right.is_signed) for each in integers),
        gemm=replace(THRESHOLDS, split_k=_split_k(threads)),
        tiles=TileBudget(),
        machine=machine,
    )
