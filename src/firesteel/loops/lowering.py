"""The driver of the loop stage: lower each node, fuse, order the steps, and plan the arena."""

from __future__ import annotations

from torch import fx

from firesteel.errors import environment_flag
from firesteel.loops import ir
from firesteel.loops.ir.analysis import buffers_in, reads
from firesteel.loops.ir.printer import format_fusion, format_program
from firesteel.loops.ir.rewrite import Steps, with_blocks
from firesteel.loops.ir.target import Target
from firesteel.loops.ir.validate import validate
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.rules import RULES
from firesteel.loops.regions import Regions
from firesteel.loops.schedule.fuse import fuse
from firesteel.loops.schedule.memory_plan import plan_arena
from firesteel.loops.schedule.step_builder import StepBuilder
from firesteel.loops.schedule.step_order import hoist_calls, hoist_checks
from firesteel.options import Options
from firesteel.report.counters import timed
from firesteel.report.logs import log


def is_lowered(op: object) -> bool:
    """Whether `op` has a rule. A use of it that the rule declines is still called in ATen."""
    return op in RULES


def lower(graph: fx.GraphModule, options: Options, target: Target) -> ir.Program:
    """Turn the operators on the target's device into kernels, and all others into ATen calls."""
    with timed("lower"):
        cx = Context(target, options.trades_exactness)
        lowered = Regions(cx, graph).run()
        builder = StepBuilder(cx, fuse(cx, lowered), lowered.inputs, "t")
        ordered = hoist_calls(builder.build(), cx.hint)
        steps = _fuse_consumers(hoist_checks(ordered) if target.is_asynchronous else ordered, target)
        offsets, arena_bytes = plan_arena(steps, cx.hint)

        outputs = builder.for_host(lowered.outputs)
        used = {buffer.name for buffers in (*map(reads, steps), buffers_in(outputs)) for buffer in buffers}
        constants = {name: tensor for name, tensor in cx.constants.items() if name in used}
        assumed = tuple(dict.fromkeys(cx.symbols.assumptions))
        program = ir.Program(
            lowered.inputs, tuple(steps), outputs, constants, offsets, arena_bytes, lowered.written, assumed
        )
    log("fusion", lambda: format_fusion(program))
    log("schedule", lambda: format_program(program))
    if environment_flag("FIRESTEEL_STRICT"):
        validate(program, cx.symbols.traced)
    return program


def _fuse_consumers(steps: Steps, target: Target) -> Steps:
    return target.fuse_consumers([with_blocks(step, lambda block: _fuse_consumers(block, target)) for step in steps])
