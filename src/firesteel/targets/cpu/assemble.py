"""LLVM's text to object code."""

from __future__ import annotations

import functools

from llvmlite import binding as llvm

from firesteel.report.counters import timed
from firesteel.runtime.loader import Image
from firesteel.targets.cpu.function import Module
from firesteel.targets.cpu.link import link
from firesteel.targets.cpu.machine import Machine


def machine_code(module: Module) -> Image:
    return link(object_code(module)) if module.declarations or module.definitions else Image(b"", {}, {})


def object_code(module: Module) -> bytes:
    with timed("llvm"):
        return bytes(_target(module.machine).emit_object(_prepared(module)))


def assembly(module: Module) -> str:
    return str(_target(module.machine).emit_assembly(_prepared(module)))


def _prepared(module: Module) -> llvm.ModuleRef:
    """Parse, and turn variables into registers. The builder has done what other passes would."""
    target = _target(module.machine)
    header = f'target datalayout = "{target.target_data}"\ntarget triple = "{module.machine.triple}"\n'
    parsed = llvm.parse_assembly(header + str(module), llvm.create_context())
    parsed.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_aggressive_dce_pass()
    passes.run(parsed, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return parsed


@functools.cache
def _target(machine: Machine) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{name}" for name in sorted(machine.features))
    if machine.is_x86 and "avx512f" not in machine.features:
        features += ",-avx512f"  # the processor's name may promise what a hypervisor has switched off
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, features, opt=2, reloc="pic", codemodel="small")
