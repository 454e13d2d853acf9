"""Describes a GPU to the loop stage."""

from __future__ import annotations

import torch

from firesteel.loops.ir.target import ReductionSplit, Target


def describe(device: torch.device) -> Target:
    """It has no contractions, so cuBLAS and cuDNN run those. The thresholds of fusion are not tuned for a GPU."""
    return Target(
        device=device,
        threads=1,  # only contractions are divided by their number
        vector_bytes=16,
        cache_line_bytes=64,
        cache_bytes=256 << 10,
        spill_bytes=1 << 20,
        min_parallel_rows=4,
        reduction_split=ReductionSplit(length=1 << 17, results=4, parts=64),
    )
