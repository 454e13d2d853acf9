"""An ATen graph to an artifact: the source of Triton kernels, and the Python that launches them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from firesteel.loops import ir, lowering
from firesteel.options import Options
from firesteel.report.counters import count, timed
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact
from firesteel.targets import aten
from firesteel.targets.cuda import capturable
from firesteel.targets.cuda.description import describe
from firesteel.targets.cuda.launches import CudaHost

GRAPH_MODES = ("reduce-overhead", "max-autotune")
VENDOR_WORDS = ("convolution", "attention", "cudnn")  # in the names of operators that no decomposition would beat
FALLING_BACK = "\n\nfrom firesteel.runtime.cuda.fallback import FallingBack\nrun = FallingBack(run, in_aten)\n"


def is_lowered(op: Any) -> bool:
    """Whether `op` should reach the target whole."""
    return lowering.is_lowered(op) or any(word in str(op) for word in VENDOR_WORDS)


def compile_graph(graph: fx.GraphModule, options: Options, device: torch.device) -> Artifact:
    in_aten = aten.compile_functional(graph)
    artifact = compile_program(lowering.lower(graph, options, describe(device)), options, device)
    return replace(artifact, source=artifact.source + FALLING_BACK, parts={"in_aten": in_aten})


def compile_program(program: ir.Program, options: Options, device: torch.device) -> Artifact:
    with timed("codegen"):
        host = CudaHost(program, device)
        source = host.write()
    if options.mode in GRAPH_MODES:
        if reason := capturable.obstacle(program, device):
            log("cudagraphs", lambda: f"This graph runs without a CUDA graph, since {reason}.")
        else:
            written = tuple(program.inputs.index(buffer) for buffer in program.written)
            source += "\n\nfrom firesteel.runtime.cuda.graphs import Replayed\n"
            source += f"run = Replayed(run, torch.device({str(device)!r}), written={written})\n"
    log("output_code", lambda: source)
    log("kernel_code", host.kernel_source)
    count("kernels", len(host.kernels))
    return Artifact(source, {**program.constants, **host.writer.constants}, live=host.writer.live)
