"""A program of the loop IR to an artifact: native kernels, and the Python that calls them."""

from __future__ import annotations

from dataclasses import replace

from firesteel.llvm import machine
from firesteel.llvm.codegen import machine_code
from firesteel.loops import ir
from firesteel.options import Options
from firesteel.report.counters import count, timed
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.cpu.binding import Native
from firesteel.targets.cpu.executor.driver import driver
from firesteel.targets.cpu.gemm.prepack import pack_constants, tune
from firesteel.targets.cpu.host_code import CpuHost
from firesteel.targets.cpu.kernels import Kernels


def compile_program(program: ir.Program, options: Options, target: machine.Machine | None = None) -> Artifact:
    target = target or machine.current()
    if options.mode.startswith("max-autotune"):
        program = tune(program, target, lambda trial: compile_program(trial, replace(options, mode="default"), target))
    program = pack_constants(program, target)
    kernels = Kernels(target, options)
    with timed("codegen"):
        host = CpuHost(program, kernels)
        source = host.write()
    log("output_code", lambda: source + "".join(plan.describe(name) for name, plan in host.plans.items()))
    log("kernel_code", lambda: str(kernels.module))
    count("kernels", len(kernels.names))
    kernels.module.include(driver(target))
    image = machine_code(kernels.module)
    plans = {name: plan.encode(image.exports) for name, plan in host.plans.items()}
    constants = {**program.constants, **host.writer.constants}
    return Artifact(source, constants, live=host.writer.live, native=Native(image, plans, host.notes.encode()))
