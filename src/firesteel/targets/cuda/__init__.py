"""The CUDA target: the loop IR's kernels as Triton, with GEMM, convolution and attention left to ATen.

Start at `compile.py`, which has the target's part of the host program. `triton_kernel.py` prints kernels.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Collection

import torch

from firesteel.report.logs import log

OLDEST_GPU = (8, 0)  # that Triton supports


def device_for(devices: Collection[torch.device]) -> torch.device | None:
    """Choose the device to make kernels for. Operators on the others are called in ATen, and with None all are."""
    device = min((each for each in devices if each.type == "cuda"), key=lambda each: each.index or 0, default=None)
    if reason := _obstacle(device, devices):
        log("perf_hints", lambda: f"This graph runs operator by operator, since {reason}.")
    return None if reason else device


def _obstacle(device: torch.device | None, devices: Collection[torch.device]) -> str | None:
    if device is None:
        kinds = sorted({each.type for each in devices} - {"cpu"})
        return f"firesteel makes kernels for the CPU and for CUDA, and not for {', '.join(kinds)}"
    if torch.version.hip:
        return "firesteel's GPU kernels are for NVIDIA's GPUs only"
    if importlib.util.find_spec("triton") is None:
        return "CUDA kernels need Triton, which the extra firesteel[cuda] installs"
    if (capability := torch.cuda.get_device_capability(device)) < OLDEST_GPU:
        return f"Triton needs a GPU of compute capability 8.0 or more, and {device} has {capability[0]}.{capability[1]}"
    return None
