"""Compiles an ATen graph to an artifact: the source of Triton kernels, and the Python that launches them."""

from __future__ import annotations

import operator
from dataclasses import replace

import torch
from torch import fx

from firesteel.loops import ir, lowering
from firesteel.loops.ir import analysis
from firesteel.options import Options
from firesteel.report.counters import count, timed
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact
from firesteel.support.trees import leaves
from firesteel.targets import aten
from firesteel.targets.cuda.description import describe
from firesteel.targets.cuda.launches import CudaLaunches, is_among, reads_values
from firesteel.targets.host.build import build_host_program
from firesteel.targets.host.to_python import to_python
from firesteel.torch_api import aten_properties
from firesteel.torch_api.operators import Operator

GRAPH_MODES = ("reduce-overhead", "max-autotune")

LOAD_KERNELS = '''from firesteel.runtime.cuda.launch import load_kernels

globals().update(load_kernels("""
{}"""))

'''
WITH_CUDA_GRAPHS = """

from firesteel.runtime.cuda.graphs import CudaGraphRunner
run = CudaGraphRunner(run, torch.device({!r}), written={})
"""
WITH_FALLBACK = """

from firesteel.runtime.cuda.launch import AtenFallback
run = AtenFallback(run, in_aten)
"""


def is_lowered(op: Operator) -> bool:
    """Whether `op` should reach the target whole, and not be decomposed."""
    return lowering.is_lowered(op) or is_among(op, aten_properties.VENDOR_TUNED)


def compile_graph(graph: fx.GraphModule, options: Options, device: torch.device) -> Artifact:
    in_aten = aten.compile_functional(graph)
    artifact = compile_program(lowering.lower(graph, options, describe(device)), options, device)
    return replace(artifact, source=artifact.source + WITH_FALLBACK, parts={"in_aten": in_aten})


def compile_program(program: ir.Program, options: Options, device: torch.device) -> Artifact:
    with timed("codegen"):
        launches = CudaLaunches(program, device)
        artifact = to_python(build_host_program(program, launches), program.constants)
        kernel_source = launches.kernel_source()
    source = (LOAD_KERNELS.format(kernel_source) if launches.kernels else "") + artifact.source
    if options.mode in GRAPH_MODES:
        if reason := _capture_obstacle(program, device):
            log("cudagraphs", lambda: f"This graph runs without a CUDA graph, since {reason}.")
        else:
            source += WITH_CUDA_GRAPHS.format(str(device), tuple(map(program.inputs.index, program.written)))
    log("output_code", lambda: source)
    log("kernel_code", lambda: kernel_source)
    count("kernels", len(launches.kernels))
    return replace(artifact, source=source)


def _capture_obstacle(program: ir.Program, device: torch.device) -> str | None:
    """Give the reason why a program cannot be a CUDA graph, which repeats work on one GPU and does nothing else.

    A capture that CUDA refuses can leave torch's allocator broken, or leak the capture's memory (pytorch pull requests
    180395 and 190348). So only operators that are known never to wait for the device are tried.
    """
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
        if (read or written) and not _is_capturable(call.target):
            return f"{name} is not known to be capturable"
    return None if program.steps else "it computes nothing"


def _is_capturable(op: object) -> bool:
    if not isinstance(op, Operator):
        return op is operator.getitem
    return op.is_view or torch.Tag.pointwise in op.tags or is_among(op, aten_properties.CUDA_CAPTURABLE)
