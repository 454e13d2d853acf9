"""Choices that are measured, and remembered on disk.

`mode="max-autotune"` times variants of a GEMM's blocking. In any mode, a processor's matrix unit is timed through ATen.
"""

from __future__ import annotations

import math
import operator
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from firesteel import cache
from firesteel.llvm.machine import Machine
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.axes import with_innermost
from firesteel.loops.ir.contraction import Matmul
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

# The dtypes for which ATen may use a unit that no microkernel does. A key is LLVM's name of a feature, or that of a
# system: Apple's unit has no name, and only Accelerate can reach it.
MATRIX_UNITS = {"amx-bf16": {torch.bfloat16}, "macos": {torch.float32, torch.float64}}
# The rows, depth and columns that are timed are powers of two between these, so that few classes cover a model.
SMALLEST_TIMED, LARGEST_TIMED = (16, 128, 128), (256, 1024, 1024)
MATRIX_UNIT_SECONDS = 0.05
ATEN_MARGIN = 0.8  # a call of ATen also forgoes the epilogue, and ends a run of kernels

Compile = Callable[[ir.Program], Artifact]


def tune(program: ir.Program, machine: Machine, compile_untuned: Compile) -> ir.Program:
    """Give each GEMM of static sizes the configuration that measures fastest."""
    known: dict[str, Any] = {}

    def tuned(step: ir.Contract, gemm: PlannedGemm) -> ir.Contract:
        views = list(filter(None, step.operands))
        is_symbolic = any(ix.symbols_of(index) for view in views for index in (*view.sizes, *view.strides))
        if len(views) > 2 or is_symbolic or step.consumer:
            return step
        layouts = [(view.buffer.dtype, view.sizes, view.strides) for view in views]
        is_constant = views[1].buffer.storage is ir.Storage.CONSTANT
        key = repr((gemm.contraction, layouts, is_constant, machine.name, torch.get_num_threads()))
        measure = lambda: tuple(_fastest(step, gemm, is_constant, compile_untuned))
        return replace(step, contraction=_configured(gemm, TuningConfig(*_remembered(key, str(gemm), measure, known))))

    return rewrite_gemms(program, machine, tuned)


def aten_is_faster(
    machine: Machine,
    dtype: torch.dtype,
    sizes: Sequence[int],
    is_constant: bool,
    compile_untuned: Compile,
    known: dict[str, Any],
) -> bool:
    """Whether to leave a GEMM of these rows, depth and columns to ATen, because that has a matrix unit for it."""
    has_unit = any(dtype in MATRIX_UNITS.get(name, ()) for name in (machine.system.name, *machine.features))
    if not has_unit or any(map(operator.lt, sizes, SMALLEST_TIMED)):
        return False
    rows, depth, columns = (min(1 << size.bit_length() - 1, most) for size, most in zip(sizes, LARGEST_TIMED))

    def measure() -> bool:
        buffer = ir.Buffer("", ir.Storage.INPUT, dtype, torch.device("cpu"), (), ())
        views = ir.View(buffer, (rows, depth), (depth, 1)), ir.View(buffer, (depth, columns), (1, depth))
        gemm = PlannedGemm(Matmul(), GemmPlan(machine, Matmul().axes(*views), dtype, dtype))
        left, right = map(_random, views)
        constants = {"right": right} if is_constant else {}
        ours = compile_untuned(isolated(gemm, views, (rows, columns), constants)).load()
        theirs = lambda *_: torch.mm(left.view(rows, depth), right.view(columns, depth).T)
        with torch.autocast("cpu", enabled=False):
            seconds = _best_times([ours, theirs], [left] if is_constant else [left, right], MATRIX_UNIT_SECONDS)
        log("perf_hints", lambda: f"{label} takes {seconds[0] * 1e6:.0f} us here, and {seconds[1] * 1e6:.0f} in ATen")
        return seconds[1] < seconds[0] * ATEN_MARGIN

    label = f"a {dtype} matmul of {rows} x {depth} x {columns}"
    return _remembered(repr((label, is_constant, machine.name, torch.get_num_threads())), label, measure, known)


def _remembered(key: str, label: str, measure: Callable[[], object], known: dict[str, Any]) -> Any:
    """`known` has the choices of this program, which agree with one another even if the disk cache is off."""
    if key not in known:
        known[key] = cache.get("tuning", key, label=label)
    if known[key] is None:
        with timed("autotune"):
            known[key] = measure()
        cache.put("tuning", key, known[key], label=label)
    return known[key]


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
    inputs = list(map(_random, views))
    constants = {"right": inputs.pop()} if is_constant else {}
    assert step.epilogue is not None
    sizes = tuple(ix.extent_of(loop) for loop in step.epilogue.kernel.loops)
    programs = [isolated(_configured(gemm, config), views, sizes, constants) for config in configs]
    seconds = _best_times([compile_untuned(program).load() for program in programs], inputs, SECONDS)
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


def _random(view: ir.View) -> torch.Tensor:
    generator = torch.Generator()  # leaves the user's random stream alone
    return torch.rand(_span(view), generator=generator, device="cpu").to(view.buffer.dtype)


def _best_times(runs: Sequence[Callable[..., object]], inputs: Sequence[torch.Tensor], seconds: float) -> list[float]:
    """The runs are interleaved, since a machine's speed drifts."""
    best = [math.inf] * len(runs)
    deadline = time.perf_counter() + seconds
    for round_ in range(MAX_ROUNDS):
        if round_ >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for position, run in enumerate(runs):
            start = time.perf_counter()
            run(*inputs)
            best[position] = min(best[position], time.perf_counter() - start)
    return best
