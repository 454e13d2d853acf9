"""Compiles a loop program to an artifact: native kernels, and the Python that calls them."""

from __future__ import annotations

from dataclasses import replace

from firesteel.llvm import machine
from firesteel.llvm.codegen import machine_code
from firesteel.loops import ir
from firesteel.options import Options
from firesteel.platform import current_platform
from firesteel.report.counters import count, timed
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.cpu.binding import NativeCode
from firesteel.targets.cpu.executor.cpython_entry import cpython_binding
from firesteel.targets.cpu.executor.launch_table import LaunchTable
from firesteel.targets.cpu.gemm.autotune import tune
from firesteel.targets.cpu.gemm.prepack import pack_constants
from firesteel.targets.cpu.kernel_set import KernelSet
from firesteel.targets.cpu.launches import CpuLaunches
from firesteel.targets.host.build import build_host_program
from firesteel.targets.host.to_python import comment, to_python


def compile_program(program: ir.Program, options: Options, target: machine.Machine | None = None) -> Artifact:
    target = target or machine.current()
    if options.mode.startswith("max-autotune"):
        program = tune(program, target, lambda trial: compile_program(trial, replace(options, mode="default"), target))
    program = pack_constants(program, target)
    kernels = KernelSet(target, options)
    with timed("codegen"):
        launches = CpuLaunches(program, kernels)
        artifact = to_python(build_host_program(program, launches), program.constants, has_native_allocator=True)
    log("output_code", lambda: artifact.source + "".join(_listing(*each) for each in launches.tables.items()))
    log("kernel_code", lambda: str(kernels.module))
    count("kernels", len(kernels.names))
    kernels.module.include(cpython_binding(target, current_platform()))
    image = machine_code(kernels.module)
    runs = {entry: table.encode(image.exports) for entry, table in launches.tables.items()}
    return replace(artifact, native=NativeCode(image, runs, launches.profile_info.encode()))


def _listing(entry: str, table: LaunchTable) -> str:
    """List a table's steps as a comment. The `kernel_code` log has the functions of these names."""
    steps = (f"#     {step.kernel or 'stop if a check has failed'}{comment(step.stacks)}\n" for step in table.steps)
    return f"\n# {entry} runs:\n{''.join(steps)}"
