"""Which programs are recorded as CUDA graphs.

A capture that CUDA refuses can leave torch's allocator broken, or leak the capture's memory (pytorch pull requests
180395 and 190348). So only operators that are known never to wait for the device are tried.
"""

from __future__ import annotations

import operator

import torch

from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.support.trees import leaves
from firesteel.targets.cuda.launches import reads_values
from firesteel.torch_api import aten_properties
from firesteel.torch_api.operators import Operator, name_of

KNOWN_PREFIXES = tuple(f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn"))


def obstacle(program: ir.Program, device: torch.device) -> str | None:
    """A CUDA graph repeats the work on one GPU, at the same sizes and addresses, and nothing else."""
    for call in (step for step in program.steps if isinstance(step, ir.Call)):
        name = f"{call.target}{f' ({call.stacks[0][-1]})' if call.stacks and call.stacks[0] else ''}"
        read, written = analysis.reads(call), analysis.writes(call)
        if elsewhere := [buffer.device for buffer in read + written if buffer.device != device]:
            return f"{name} uses a tensor on {elsewhere[0]}"
        if call.measures:
            return f"the sizes of {name} depend on data"
        if (reads_values(call) or read and call.results is None) and call.is_pure:
            return f"{name} brings a tensor's value to the host"
        if not call.is_pure or any(leaves((call.args, call.kwargs), torch.Generator)):
            return f"{name} may do more than launch kernels"
        if (read or written) and not _is_known(call.target):
            return f"{name} is not known to be capturable"
    return None if program.steps else "it computes nothing"


def _is_known(op: object) -> bool:
    if not isinstance(op, Operator):
        return op is operator.getitem
    name = name_of(op)
    return (
        op.is_view
        or torch.Tag.pointwise in op.tags
        or name in aten_properties.CUDA_CAPTURABLE
        or name.startswith(KNOWN_PREFIXES)
    )
