"""Emits a sampler for each kind of draw in a program, and hands it to the calls that make those draws."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from firesteel.llvm.function import Module
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import HALVES
from firesteel.loops import ir
from firesteel.loops.ir.index import at_most, product
from firesteel.loops.ir.rewrite import map_steps
from firesteel.platform import current_platform
from firesteel.runtime.ops.functional import draw_mask, mask_from
from firesteel.runtime.ops.sampling import DISTRIBUTIONS, FEWEST, draw
from firesteel.targets.cpu.sampling.transforms import GROUP, METHODS, AtenBuild, Request
from firesteel.targets.cpu.sampling.twister import Twister
from firesteel.targets.host import HostVariable


def attach_samplers(program: ir.Program, module: Module) -> ir.Program:
    def attach(step: ir.ProgramStep) -> ir.ProgramStep:
        if not isinstance(step, ir.Call):
            return step
        if step.target in (draw_mask, mask_from):
            key = "bernoulli", torch.bool
        elif step.target is draw and not at_most(product(step.args[2]) + 1, FEWEST):
            key = step.args[0], step.args[1]
        else:
            return step
        if not AtenBuild.current().is_worth_a_sampler(*key):
            return step
        if key not in module.subroutines:
            module.subroutines[key] = emit_sampler(module, *key)
        return replace(step, kwargs={"sampler": HostVariable("samplers", module.subroutines[key])})

    return replace(program, steps=map_steps(program.steps, attach))


def emit_sampler(module: Module, distribution: str, dtype: torch.dtype) -> str:
    """Return its name. `runtime/cpu/samplers.py` has the signature."""
    b = IRBuilder(module)
    mutex, engine, out = map(b.pointer_parameter, (torch.uint8, torch.uint8, dtype))
    count = b.parameter()
    parameters = torch.int64 if DISTRIBUTIONS[distribution].has_integer_parameters else torch.float64
    request = Request(dtype, b.parameter(parameters), b.parameter(parameters), AtenBuild.current())
    method = METHODS[distribution]
    lock, unlock = current_platform().mutex_functions

    b.call(lock, mutex, declare=True)
    twister = Twister(b, engine)
    fill = partial(twister.fill, words_each=method.words_each(dtype), transform=partial(method.transform, request))
    if distribution == "normal":
        # A ragged end is the last of one more group, which overwrites what it overlaps. Before that, eager spends
        # words on the ragged end itself, unless the dtype has 16 bits.
        ragged = count % GROUP
        with b.loop(0, 1 + ragged.ne(0).to(torch.int64)) as part:
            is_first, whole = b.value(part).eq(0), count - ragged if dtype in HALVES else count
            fill(out + b.select(is_first, 0, count - GROUP), b.select(is_first, whole, GROUP))
    else:
        fill(out, count)
    twister.write_back()
    b.call(unlock, mutex, declare=True)
    return b.finish(f"{distribution}_{str(dtype).removeprefix('torch.')}", visible=True)
