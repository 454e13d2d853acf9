"""What lowering and scheduling are told about the machine that will run a program.

Nothing else in `loops/` knows a number of the hardware. A target fills in the fields, and overrides the methods where
its own kernels decide the answer. Whatever it says, a program computes the same values, up to rounding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field
from typing import NamedTuple

import torch

from firesteel.loops import ir
from firesteel.loops.ir.contraction import Convolution
from firesteel.loops.ir.index import Index
from firesteel.support.records import record

WORD_BYTES = 4  # what heuristics take an element to be, whatever its dtype


class ReductionSplit(NamedTuple):
    """A reduction of over `length` elements into fewer than `results` is cut into `parts` that run in parallel."""

    length: int
    results: int
    parts: int
    columns: int = 1  # so many results that are neighbours in memory count as one, since a thread takes them together


class SplitK(NamedTuple):
    """A GEMM with M and N of up to `side` has its K cut into a power of two of parts, each at least `depth` deep."""

    side: int
    depth: int
    min_parts: int
    max_parts: int


class DotProduct(NamedTuple):
    """An instruction that multiplies `depth` adjacent elements of a narrow dtype, and accumulates their sum."""

    dtype: torch.dtype
    depth: int
    min_work: int = 0  # it is inexact, and eager uses it only in a GEMM of at least so many multiply-adds


class IntegerDot(NamedTuple):
    """An instruction that multiplies `depth` adjacent integers by as many codes, and accumulates their exact sum."""

    left: torch.dtype
    depth: int
    bits: int  # the most that a code may have
    is_unsigned: bool  # it needs the codes with an offset


@record(kw_only=True)
class GemmThresholds:
    """The sizes at which contractions are lowered in a special way. The defaults turn each way off."""

    split_k: SplitK | None = None
    # A batch of GEMMs with up to so many columns, and elements in a right operand, is an ordinary reduction.
    tiny_columns: int = 0
    tiny_elements: int = 0
    thin_depth: int = 0  # a GEMM with a K of up to this is pointwise
    # Linear layers with one input of up to so many rows are merged, if their widths share a factor of at least this.
    sibling_rows: int = 0
    sibling_width: int = 1
    few_channels: int = 0  # an image with fewer is convolved in the layout that it has, and not channels-last
    padded_side: int = 0  # a convolution is told where the padding lies, if no side of the image is longer


@record(kw_only=True)
class Target:
    device: torch.device  # operators on any other are called in ATen
    threads: int  # a guess at those of later calls
    vector_bytes: int
    cache_line_bytes: int
    cache_bytes: int  # an array of up to this size stays in cache, and is not worth a second thread
    spill_bytes: int  # the longest row in which one serial loop may keep values for a later one
    min_parallel_rows: int  # fewer would leave threads idle
    reduction_split: ReductionSplit | None = None
    ordered_split: ReductionSplit | None = None  # the same for scans and scatters, whose parts take more work in all
    hadamard_block: int = 0  # the largest that a `Hadamard` statement may have
    attention_strip: int = 0  # the queries for which attention skips keys together, if it does
    launch_work: int = 0  # so many operations take as long as one more kernel does
    is_asynchronous: bool = False  # the host runs ahead of the kernels, until it has to know that their checks held
    has_aten: bool = True  # without it, no operator is declined for speed, or for sizes that can be assumed
    contractions: frozenset[type] = frozenset()  # the kinds that it has kernels for
    dot_products: tuple[DotProduct, ...] = ()
    integer_dots: tuple[IntegerDot, ...] = ()  # fastest first
    gemm: GemmThresholds = field(default_factory=GemmThresholds)

    def fits_cache(self, elements: int) -> bool:
        return elements * WORD_BYTES <= self.cache_bytes

    def dot_product(self, dtype: torch.dtype) -> DotProduct | None:
        return next((each for each in self.dot_products if each.dtype == dtype), None)

    def integer_dot(self, dtype: torch.dtype, bits: int) -> IntegerDot | None:
        """The best instruction for codes of so many bits, whose left operand holds every value of `dtype`."""
        holds = lambda each: torch.promote_types(dtype, each.left) == each.left
        return next((each for each in self.integer_dots if holds(each) and each.bits >= bits), None)

    def refusal(self, contraction: ir.Contraction, operand_sizes: Sequence[Sequence[Index]]) -> str | None:
        """Tell the user why this contraction is left to ATen. None accepts it."""
        return None if type(contraction) in self.contractions else "on this device, ATen has the kernels for it"

    def prefers_aten(self, dtype: torch.dtype, sizes: Sequence[int], is_constant: bool) -> bool:
        """Whether ATen is faster at a matmul of about these rows, depth and columns. Its weight may be a constant."""
        return False

    def may_mix(self, convolution: Convolution, window: Sequence[int]) -> bool:
        """Whether it has a faster algorithm for this convolution, which needs the licence `Convolution.may_mix`."""
        return False

    def prefers_dot_product(self, convolution: Convolution, pixels: int, channels: int, weights_ready: bool) -> bool:
        """Whether a convolution that can use a `DotProduct` is faster with it than with a widened image.

        Unless `weights_ready`, each call has to copy the weights into the instruction's layout.
        """
        return True

    def split_attention_gradients(self, key_heads: int, group: int, keys: int) -> tuple[int, int]:
        """Choose `AttentionGradients.parts` and `shares`. Each of the batch's `key_heads` serves `group` of queries."""
        return 1, 1

    def fuse_consumers(self, steps: Sequence[ir.ProgramStep]) -> Sequence[ir.ProgramStep]:
        """Give contractions a `FusedConsumer` where that pays. The steps are in order, with no memory plan yet."""
        return steps
