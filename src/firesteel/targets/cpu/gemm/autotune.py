"""`mode="max-autotune"`: times variants of a GEMM's blocking, and remembers the winner on disk."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from firesteel import cache
from firesteel.llvm.machine import Machine
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.axes import with_innermost
from firesteel.report.counters import count, timed
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact
from firesteel.support.strides import last_offset
from firesteel.targets.cpu.gemm import skinny
from firesteel.targets.cpu.gemm.algorithms import PlannedGemm, algorithms_for
from firesteel.targets.cpu.gemm.blocking import GemmPlan, TuningConfig
from firesteel.targets.cpu.gemm.prepack import rewrite_gemms
from firesteel.targets.cpu.gemm.primitives import static

BLOCKS = (128, 256), (256, 64), (256, 256), (512, 128), (1024, 64), (1024, 192)  # KC and NC
MIN_ROUNDS, MAX_ROUNDS = 3, 100
SECONDS = 0.3
MARGIN = 0.97  # a smaller gain cannot be told from noise, and the heuristics' choice stays

Compile = Callable[[ir.Program], Artifact]


def tune(program: ir.Program, machine: Machine, compile_untuned: Compile) -> ir.Program:
    """Give each GEMM of static sizes the configuration that measures fastest."""
    known: dict[str, TuningConfig] = {}

    def tuned(step: ir.Contract, gemm: PlannedGemm) -> ir.Contract:
        views = list(filter(None, step.operands))
        is_symbolic = any(ix.symbols_of(index) for view in views for index in (*view.sizes, *view.strides))
        if len(views) > 2 or is_symbolic or step.consumer:
            return step
        layouts = [(view.buffer.dtype, view.sizes, view.strides) for view in views]
        is_constant = views[1].buffer.storage is ir.Storage.CONSTANT
        key = repr((gemm.contraction, layouts, is_constant, machine.name, torch.get_num_threads()))
        if key not in known:
            remembered = cache.get("tuning", key, label=str(gemm))
            if remembered is None:
                with timed("autotune"):
                    remembered = tuple(_fastest(step, gemm, is_constant, compile_untuned))
                cache.put("tuning", key, remembered, label=str(gemm))
            known[key] = TuningConfig(*remembered)
        return replace(step, contraction=_configured(gemm, known[key]))

    return rewrite_gemms(program, machine, tuned)


def _configured(gemm: PlannedGemm, config: TuningConfig) -> PlannedGemm:
    return replace(gemm, plan=replace(gemm.plan, config=config))


def _distinct_configs(plan: GemmPlan) -> list[TuningConfig]:
    """The default, and then each variant that gives another kernel."""
    widest = max(plan.microkernel.nr_vectors(plan.machine), 3)
    tiles = [TuningConfig(vectors, blocked_only=True) for vectors in range(2, widest + 1)]
    blocks = [TuningConfig(kc=kc, nc=nc, blocked_only=True) for kc, nc in BLOCKS]
    distinct: dict[object, TuningConfig] = {}
    for config in (TuningConfig(), *tiles, *blocks):
        each = replace(plan, config=config)
        chosen = next(it for it in algorithms_for(each) if not it.suits_rows or it.suits_rows(each, static(each.rows)))
        distinct.setdefault((chosen.name, each.registers, each.blocks), config)
    return list(distinct.values())


def _fastest(step: ir.Contract, gemm: PlannedGemm, is_constant: bool, compile_untuned: Compile) -> TuningConfig:
    plan = replace(gemm.plan, is_prepacked=is_constant)
    is_tunable = algorithms_for(plan)[-1].is_tunable and not skinny.is_always_gemv(gemm.plan)
    if not is_tunable or len(configs := _distinct_configs(plan)) == 1:
        return TuningConfig()
    views = list(filter(None, step.operands))
    generator = torch.Generator()  # leaves the user's random stream alone
    inputs = [torch.rand(_span(view), generator=generator, device="cpu").to(view.buffer.dtype) for view in views]
    constants = {"right": inputs.pop()} if is_constant else {}
    assert step.epilogue is not None
    sizes = tuple(ix.extent_of(loop) for loop in step.epilogue.kernel.loops)
    programs = [isolated(_configured(gemm, config), views, sizes, constants) for config in configs]
    seconds = _best_times([compile_untuned(program).load() for program in programs], inputs)
    count("tuned_gemms")
    rows = [f"  {time * 1e6:10.1f} us  {config}" for time, config in zip(seconds, configs)]
    log("perf_hints", lambda: "\n".join([f"tuned {gemm} of {[view.sizes for view in views]}", *rows]))
    return min(zip([seconds[0] * MARGIN, *seconds[1:]], configs))[1]


def isolated(
    gemm: PlannedGemm, views: Sequence[ir.View], sizes: tuple[ix.Index, ...], constants: dict[str, torch.Tensor]
) -> ir.Program:
    """Build a program of one GEMM, whose epilogue only stores. Its flat operands are named "left" and "right"."""
    device, dtype = views[0].buffer.device, gemm.plan.microkernel.accumulator
    operands = []
    for name, view in zip(("left", "right"), views):
        storage = ir.Storage.CONSTANT if name in constants else ir.Storage.INPUT
        buffer = ir.Buffer(name, storage, view.buffer.dtype, device, (_span(view),), (1,))
        operands.append(ir.View(buffer, view.sizes, view.strides))
    strides = with_innermost(sizes, gemm.plan.axes.column.result)
    result = ir.Buffer("result", ir.Storage.FRESH, dtype, device, sizes, strides)
    value = ir.Value(0, dtype)
    loops = tuple(ix.Symbol(f"i{axis}", size) for axis, size in enumerate(sizes))
    body = ir.ContractionResult(value), ir.Store(0, ix.dot(loops, strides), value)
    epilogue = ir.Launch(ir.Kernel((ir.Parameter(dtype, True),), (), loops, body), (ir.Pointer(result),), ())
    inputs = tuple(view.buffer for view in operands if view.buffer.name not in constants)
    return ir.Program(inputs, (ir.Contract(gemm, tuple(operands), epilogue),), (result,), constants, {}, 0)


def _span(view: ir.View) -> int:
    return static(last_offset(view.sizes, view.strides) + 1)


def _best_times(runs: Sequence[Callable[..., object]], inputs: Sequence[torch.Tensor]) -> list[float]:
    """The runs are interleaved, since a machine's speed drifts."""
    best = [math.inf] * len(runs)
    deadline = time.perf_counter() + SECONDS
    for round_ in range(MAX_ROUNDS):
        if round_ >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for position, run in enumerate(runs):
            start = time.perf_counter()
            run(*inputs)
            best[position] = min(best[position], time.perf_counter() - start)
    return best
