"""An ATen graph to an artifact: the source of Triton kernels, and the Python that launches them."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from firesteel.loops import ir, lower, walk
from firesteel.loops.context import Products
from firesteel.options import Options
from firesteel.report.counters import count, timed
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact
from firesteel.targets.cuda.host import CudaHost, is_plain, reads_values

GRAPH_MODES = ("reduce-overhead", "max-autotune")
VENDOR_WORDS = ("convolution", "attention", "cudnn")  # in the names of operators that no decomposition would beat


def is_lowered(op: Any) -> bool:
    """Whether `op` should reach the target whole."""
    return lower.is_lowered(op) or any(word in str(op) for word in VENDOR_WORDS)


def compile_graph(graph: fx.GraphModule, options: Options, device: torch.device) -> Artifact:
    return compile_program(lower.lower(graph, options, device, products=Products.IN_ATEN), options, device)


def compile_program(program: ir.Program, options: Options, device: torch.device) -> Artifact:
    with timed("codegen"):
        host = CudaHost(program, device)
        source = host.write()
    if options.mode in GRAPH_MODES:
        if reason := _why_not_capturable(program, device):
            log("cudagraphs", lambda: f"This graph runs without a CUDA graph, since {reason}.")
        else:
            written = tuple(program.inputs.index(buffer) for buffer in program.written)
            source += "\n\nfrom firesteel.runtime.cuda.graphs import Replayed\n"
            source += f"run = Replayed(run, torch.device({str(device)!r}), written={written})\n"
    log("output_code", lambda: source)
    log("kernel_code", host.kernel_source)
    count("kernels", len(host.kernels))
    return Artifact(source, {**program.constants, **host.spell.constants}, live=host.spell.live)


def _why_not_capturable(program: ir.Program, device: torch.device) -> str | None:
    """A CUDA graph repeats the work on one GPU, at the same sizes and addresses, and nothing else."""
    for call in (step for step in program.steps if isinstance(step, ir.Call)):
        name = f"{call.target}{f' ({call.stacks[0][-1]})' if call.stacks and call.stacks[0] else ''}"
        read, written = walk.reads(call), walk.writes(call)
        if elsewhere := [buffer.device for buffer in read + written if buffer.device != device]:
            return f"{name} uses a tensor on {elsewhere[0]}"
        if call.measures:
            return f"the sizes of {name} depend on data"
        if (reads_values(call) or read and call.results is None) and is_plain(call):
            return f"{name} brings a tensor's value to the host"
        if not is_plain(call) or any(walk.leaves((call.args, call.kwargs), torch.Generator)):
            return f"{name} may do more than launch kernels"
    return None if program.steps else "it computes nothing"
