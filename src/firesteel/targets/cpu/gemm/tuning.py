"""`mode="max-autotune"`: chooses a contraction's tiles and blocks by timing them, and remembers them on disk."""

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
from firesteel.loops.lower import layout
from firesteel.report.counters import count, timed
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact
from firesteel.targets.cpu.gemm.blocking import MOST_COMBINED, Choices, Plan, number
from firesteel.targets.cpu.gemm.depthwise import Depthwise
from firesteel.targets.cpu.gemm.narrow import Narrow
from firesteel.targets.cpu.gemm.scheduled import Scheduled, schedule_for

BLOCKS = (128, 256), (256, 64), (256, 256), (512, 128), (1024, 64), (1024, 192)  # depth and width
FEWEST_TURNS, MOST_TURNS, SECONDS = 3, 100, 0.3
MARGIN = 0.97  # a smaller gain cannot be told from noise, and the rules' choice stays


class Tuner:
    """`compile_plainly` must not tune in its turn."""

    def __init__(self, machine: Machine, compile_plainly: Callable[[ir.Program], Artifact]) -> None:
        self.machine, self.compile = machine, compile_plainly
        self._known: dict[str, Choices] = {}

    def tuned(self, step: ir.Contract, node: Scheduled) -> ir.Contract:
        views = [view for view in step.operands if view is not None]
        assert step.epilogue is not None
        is_symbolic = any(ix.symbols_of(index) for view in views for index in (*view.sizes, *view.strides))
        if len(views) > 2 or is_symbolic or node.band:
            return step
        layouts = [(view.buffer.dtype, view.sizes, view.strides) for view in views]
        is_constant = views[1].buffer.storage is ir.Storage.CONSTANT
        key = repr((node.contraction, layouts, is_constant, self.machine.name, torch.get_num_threads()))
        if key not in self._known:
            remembered = cache.get("tuning", key, label=str(node))
            if remembered is None:
                sizes = tuple(ix.extent_of(loop) for loop in step.epilogue.kernel.loops)
                with timed("autotune"):
                    remembered = tuple(self._fastest(node, views, sizes, is_constant))
                cache.put("tuning", key, remembered, label=str(node))
            self._known[key] = Choices(*remembered)
        return replace(step, contraction=replace(node, choices=self._known[key]))

    def _fastest(
        self, node: Scheduled, views: Sequence[ir.View], sizes: tuple[ix.Index, ...], is_constant: bool
    ) -> Choices:
        dtypes = [view.buffer.dtype for view in views]
        packed = replace(node, packed_from=dtypes[1] if is_constant else None)
        plans = {each: replace(packed, choices=each).plan(self.machine, views, dtypes) for each in self._variants()}
        plan = plans[Choices()]
        if schedule_for(plan) in (Depthwise, Narrow) or number(plan.rows) <= min(plan.streamed_rows, MOST_COMBINED):
            return Choices()
        distinct: dict[object, Choices] = {}
        for choices, each in plans.items():
            spares_packing = not is_constant and number(each.rows) <= max(each.flipped_rows, each.unpacked_rows)
            distinct.setdefault((schedule_for(each), spares_packing, each.tiling, each.blocks), choices)
        candidates, noise = list(distinct.values()), [_noise(view) for view in views]
        weights = noise.pop() if is_constant else None
        programs = [_alone(replace(node, choices=each), views, sizes, plan, weights) for each in candidates]
        seconds = _race([self.compile(program).load() for program in programs], noise)
        count("tuned_products")
        rows = [f"  {time * 1e6:10.1f} us  {choices}" for time, choices in zip(seconds, candidates)]
        log("perf_hints", lambda: "\n".join([f"tuned {node} of {[view.sizes for view in views]}", *rows]))
        return min(zip([seconds[0] * MARGIN, *seconds[1:]], candidates))[1]

    def _variants(self) -> list[Choices]:
        tiles = [Choices(vectors, is_plain=True) for vectors in range(2, max(self.machine.registers // 8, 3) + 1)]
        return [Choices(), *tiles, *[Choices(0, depth, width, True) for depth, width in BLOCKS]]


def _alone(
    node: Scheduled, views: Sequence[ir.View], sizes: tuple[ix.Index, ...], plan: Plan, weights: torch.Tensor | None
) -> ir.Program:
    """A program of the one step, whose epilogue only stores. `weights` is the right operand, if that is a constant."""
    device, constants = views[0].buffer.device, {} if weights is None else {"right": weights}
    kinds = ir.Storage.INPUT, ir.Storage.CONSTANT if constants else ir.Storage.INPUT
    buffers = [
        ir.Buffer(name, kind, view.buffer.dtype, device, (_span(view),), (1,))
        for name, kind, view in zip(("left", "right"), kinds, views)
    ]
    strides = layout.with_innermost(sizes, range(len(sizes)), plan.axes.column.result)
    result = ir.Buffer("result", ir.Storage.FRESH, plan.dtype, device, sizes, strides)
    value, loops = ir.Value(0, plan.dtype), tuple(ix.Symbol(f"i{axis}", size) for axis, size in enumerate(sizes))
    body = ir.ContractionResult(value), ir.Store(0, ix.dot(loops, strides), value)
    epilogue = ir.Launch(ir.Kernel((ir.Parameter(plan.dtype, True),), (), loops, body), (ir.Pointer(result),), ())
    operands = tuple(ir.View(buffer, view.sizes, view.strides) for buffer, view in zip(buffers, views))
    inputs = tuple(buffer for buffer in buffers if buffer.name not in constants)
    return ir.Program(inputs, (ir.Contract(node, operands, epilogue),), (result,), constants, {}, 0)


def _span(view: ir.View) -> int:
    return number(ix.dot([size - 1 for size in view.sizes], view.strides, 1))


def _noise(view: ir.View) -> torch.Tensor:
    """From a generator of its own, which leaves the user's random stream alone."""
    return torch.rand(_span(view), generator=torch.Generator(), dtype=view.buffer.dtype, device="cpu")


def _race(runs: Sequence[Callable[..., object]], inputs: Sequence[torch.Tensor]) -> list[float]:
    """The best time of each. They take turns, since a machine's speed drifts."""
    best, deadline = [math.inf] * len(runs), time.perf_counter() + SECONDS
    for turn in range(MOST_TURNS):
        if turn >= FEWEST_TURNS and time.perf_counter() > deadline:
            break
        for position, run in enumerate(runs):
            start = time.perf_counter()
            run(*inputs)
            best[position] = min(best[position], time.perf_counter() - start)
    return best
